"""Tensor's public operations, none of which may make a gradient wrong."""

import copy
import math
import operator
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import special

from tinygrad_nn import Tensor, grad, gradient, no_grad
from tinygrad_nn.autograd.core import Node, wrap

COPIERS = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


def make_parameter(values, **options):
    return Tensor(values, requires_grad=True, **options)


def test_dtypes_follow_numpy():
    assert Tensor([1, 2]).dtype == np.int64
    assert make_parameter([1, 2]).dtype == make_parameter([True]).dtype == np.float64
    assert make_parameter(np.float32([1])).dtype == make_parameter([1], dtype=np.float32).dtype == np.float32
    with pytest.raises(TypeError, match="float dtype"):
        make_parameter([1], dtype=int)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1j], "complex128"),
        (["a"], "text"),
        ([[1, None]], "None in row 0, column 1"),
        (pd.DataFrame({"age": [1.0], "town": ["x"]}), "column 'town'"),
        (np.ma.masked_less([1, 2], 2), "masked"),
    ],
)
def test_non_real_data_is_rejected(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Tensor(data)


# Writes after the forward pass


@pytest.mark.parametrize(
    "write",
    [
        lambda x, source, view: source.fill(5),
        lambda x, source, view: view.fill(5),
        lambda x, source, view: x.data.fill(5),
        lambda x, source, view: setattr(x, "data", [5.0]),
        lambda x, source, view: operator.iadd(x, 2),
        lambda x, source, view: x.detach().data.fill(5),
        lambda x, source, view: np.asarray(x.detach()).fill(5),
    ],
)
def test_later_write_does_not_change_the_graph(write):
    source = np.array([3.0])
    x = make_parameter(source)
    view = x.data[:]
    cost = x * x
    write(x, source, view)
    x + 0  # detects the write
    cost.backward()
    assert x.grad == 6


@pytest.mark.parametrize(
    ("function", "operand"),
    [
        (lambda x, a: x * a, np.array([2.0, 3.0])),
        (lambda x, a: x * a, np.array(2.0)),
        (lambda x, a: x * a, [2.0, 3.0]),
        (lambda x, a: x @ a, np.array([2.0, 3.0])),
        (lambda x, a: np.einsum("i,i", x, a), np.array([2.0, 3.0])),
        (lambda x, a: np.concatenate([x, a]).prod(), np.array([2.0, 3.0])),
        (lambda x, a: x[a], np.array([1, 1])),
        (lambda x, a: x[a], [1, 1]),
        (lambda x, a: x[a], np.array([False, True])),
        (lambda x, a: np.take(x, a), np.array([1, 1])),
        (lambda x, a: np.where(a, x, 0), np.array([False, True])),
        (lambda x, a: np.outer(x, [1, 2]).transpose(a)[0], [1, 0]),
    ],
)
def test_later_write_to_an_operand_does_not_change_the_graph(function, operand):
    before, after, operand = make_parameter([1, 2]), make_parameter([1, 2]), copy.copy(operand)
    function(before, operand).sum().backward()
    cost = function(after, operand).sum()
    operand[... if isinstance(operand, np.ndarray) else slice(None)] = np.zeros_like(operand).tolist()
    cost.backward()
    assert_array_equal(after.grad, before.grad)


def test_a_result_cannot_be_changed():
    x = make_parameter([0.0])
    y = np.exp(x)
    cost = y.sum()
    with pytest.raises(RuntimeError, match="result of exp"):
        y.data = [5.0]
    with pytest.raises(RuntimeError, match="detach"):
        y.requires_grad = False
    with pytest.raises(TypeError, match=r"np\.where"):
        y[0] = 5
    y.data[0] = 5
    with pytest.raises(RuntimeError, match=r"changed through \.data"):
        y * 2
    cost.backward()
    assert x.grad == 1


@pytest.mark.parametrize("write", [lambda x: x.data.fill(5), lambda x: setattr(x, "data", 5.0)])
def test_the_argument_of_grad_cannot_be_changed(write):
    def f(x):
        write(x)
        return x * x

    with pytest.raises(RuntimeError, match="argument of a differentiated function"):
        grad(f)(3.0)


@pytest.mark.parametrize(
    "write", [lambda t: np.copyto(t, 5), lambda t: np.add(1, 4, out=t), lambda t: np.add.at(t, 0, 4)]
)
def test_numpy_cannot_write_into_a_tensor(write):
    with pytest.raises((TypeError, ValueError), match="read-only"):
        write(Tensor([1.0]))


# Updates


def test_parameter_update_forms():
    w = make_parameter(np.float32([1, 2]))
    w.data = np.array([3.0, 4.0])
    w.data -= 1
    w.data[0] = 10
    for p in [w]:
        p -= np.array([1.0, 1.0])
    (w * w).sum().backward()
    assert_array_equal(w.grad, np.float32([18, 4]), strict=True)
    with pytest.raises(ValueError, match="shape"):
        w.data = [1.0]


def test_assigned_value_is_copied():
    source, from_array, from_batch = np.zeros(2), make_parameter([1, 2]), make_parameter([1, 2])
    from_array.data = source
    from_batch.data = wrap(Node(source[:]))  # as a batch is passed to a model
    source[:] = 5
    assert from_array.data.tolist() == from_batch.data.tolist() == [0, 0]


@pytest.mark.parametrize(
    "identity", [np.copy, np.positive, np.ravel, lambda x: x[:], lambda x: x.astype(float)]
)
@pytest.mark.parametrize("just_written", [False, True])
def test_an_op_never_returns_its_argument(identity, just_written):
    w = make_parameter([1.0])
    if just_written:
        w.data[0] = 2
    result = identity(w)
    w -= 10
    assert result.item() == (2 if just_written else 1)


def test_in_place_operators_on_results_keep_the_graph():
    x = make_parameter(3)
    y = earlier = x * x
    y *= x
    y.backward()
    assert (x.grad, earlier.item()) == (27, 9)


def test_differentiable_in_place_op_on_a_parameter_raises():
    w, total = make_parameter(1), make_parameter(0)
    with pytest.raises(RuntimeError, match="no_grad"):
        total += w * w
    with pytest.raises(RuntimeError, match="in-place"):
        gradient(lambda: operator.imul(w, 2), [w])
    assert (w.item(), total.item()) == (1, 0)


# Conversions that leave the graph


@pytest.mark.parametrize(
    "cut",
    [
        np.asarray,
        Tensor,
        float,
        math.exp,
        lambda t: np.array([t, t]),
        lambda t: np.sum([t, t]),
        lambda t: Tensor(1.0) * [t, t],
        lambda t: np.zeros(2).dot(t),
        lambda t: np.zeros(2).fill(t),
        lambda t: np.full(2, t),
        lambda t: np.vectorize(math.exp)(t),
        lambda t: operator.iadd(np.zeros(2), t),
        lambda t: operator.setitem(np.zeros(2), slice(None), t),
        lambda t: np.pad(Tensor([1.0]), 1, constant_values=t),
        *COPIERS,
    ],
)
def test_the_graph_is_never_cut_silently(cut):
    result = make_parameter(1.0) * 2
    with pytest.raises((TypeError, ValueError)) as error_info:
        cut(result)
    assert ".detach()" in f"{error_info.value} {error_info.value.__cause__}"
    cut(result.detach())


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.ptp, "ptp"),
        (np.cbrt, "cbrt"),
        (np.linalg.pinv, "linalg.pinv"),
        (np.add.reduce, "add.reduce"),
        (lambda t: np.block([t, t]), "block"),
        (lambda t: np.interp(0.5, [0, 1], fp=t[0], period=3), "interp with period="),
        (lambda t: t.reshape(4, order="F"), "reshape with order="),
        (lambda t: np.sum(t, 0, None, None, False, 5), "sum with initial="),
        (special.gamma, r"scipy\.special\.gamma has"),
        (lambda t: np.exp(t, dtype=np.float32), "exp with dtype="),
    ],
)
def test_error_names_the_function_without_a_vjp(call, name):
    values = np.array([[1.0, 2.0], [4.0, 3.0]])
    with pytest.raises(TypeError, match=name):
        call(make_parameter(values))
    assert_array_equal(call(Tensor(values)), call(values))
    with no_grad():
        assert_array_equal(call(make_parameter(values)), call(values))


@pytest.mark.parametrize("copier", COPIERS)
def test_copy_of_a_parameter_is_a_separate_parameter(copier):
    w = make_parameter(np.float32([1, 2]), name="w")
    w.sum().backward()
    w.data[0] = 3
    duplicate = copier(w)
    duplicate.grad *= 10
    (duplicate * duplicate).sum().backward()
    duplicate -= 1
    assert (duplicate.name, duplicate.dtype, duplicate.data.tolist(), duplicate.grad.tolist()) == (
        "w",
        "f4",
        [2, 1],
        [16, 14],
    )
    assert (w.data.tolist(), w.grad.tolist()) == ([3, 2], [1, 1])
    with pytest.raises(TypeError, match="cut the graph"):
        gradient(lambda: (copier(w) * w).sum(), [w])


@pytest.mark.parametrize("copier", COPIERS)
def test_copy_of_a_result_under_no_grad_is_a_constant(copier):
    result = make_parameter(1.0) * 2
    with no_grad():
        assert not copier(result).requires_grad


# NumPy's arrays and scalars as operands


@pytest.mark.parametrize("container", [np.array, list, pd.Series])
def test_an_array_on_the_left_gives_a_tensor(container):
    t = make_parameter([1, 1])
    (container([2.0, 3.0]) * t).sum().backward()
    assert t.grad.tolist() == [2, 3]


@pytest.mark.parametrize("scalar", [2.0, 2, np.float64(2), np.int64(2), np.array(2.0)], ids=repr)
@pytest.mark.parametrize(
    "function",
    [
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow),
        *(np.maximum, np.arctan2, np.hypot, np.logaddexp, np.dot, np.outer),
        lambda a, b: np.where(True, a, b) + np.where(False, a, b),
        lambda a, b: np.clip(a, b, 5),
        lambda a, b: np.stack([a, b]),
        lambda a, b: np.hstack([a, b]),
        lambda a, b: np.einsum(",", a, b),
    ],
)
def test_scalars_never_widen_float32(function, scalar):
    for order in (1, -1):
        t = make_parameter(np.float32(3))
        result = function(*[t, scalar][::order])
        result.sum().backward()
        assert result.dtype == t.grad.dtype == np.float32
        assert result.data == pytest.approx(function(*[3.0, 2.0][::order]), rel=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0) * np.float32(0.5),
        lambda x: np.where(x > 0, np.float32(1), 0.5),
        lambda x: np.where(x > 0, 1, 0.5),
        lambda x: x.astype(np.uint8) + 1,
        lambda x: x.astype(np.uint8) + np.int64(255),
        lambda x: x.astype(np.uint8) < -1,
        lambda x: x.astype(np.int32) * 0.5,
    ],
)
def test_scalars_beside_masks_and_integers_follow_numpy(function):
    x = np.float32([0, 2])
    assert_array_equal(function(Tensor(x)).data, function(x), strict=True)


@pytest.mark.parametrize(
    "call",
    [
        *(operator.neg, operator.pos, abs, lambda x: x.T, lambda x: x @ x.T, lambda x: list(x)[1]),
        lambda x: (x > 1) & (x <= 4) | ~(x != 6) ^ (x < 2) ^ (x >= 5) ^ (x == 3),
        *map(operator.methodcaller, ("sum", "mean", "var", "std", "prod", "max", "min", "cumsum", "copy")),
        *map(operator.methodcaller, ("any", "all", "argmax", "argmin", "squeeze", "ravel", "flatten")),
        lambda x: x.reshape(3, 1, 2).transpose(2, 0, 1).swapaxes(0, 1).reshape((-1, 3)),
        lambda x: x.clip(2, 4).dot([1, 2, 3]).take([1, 0]).repeat(2).astype(np.float32),
    ],
)
def test_operators_and_methods_match_ndarray(call):
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_allclose(call(make_parameter(x)).data, call(x), rtol=1e-15, strict=True)


def test_repr_and_format():
    assert (
        repr(make_parameter(np.float32([1]), name="w"))
        == "Tensor([1.], dtype=float32, requires_grad=True, name='w')"
    )
    assert f"{make_parameter(1) / 3:.2f}" == "0.33"
