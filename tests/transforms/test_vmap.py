import random
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from tests.transforms.looping import batched, map_in_loop
from tinygrad_nn import (
    BatchNorm,
    CrossEntropy,
    Dense,
    Dropout,
    Module,
    Sequential,
    Tensor,
    grad,
    gradient,
    primitive,
    relu,
    softmax,
)
from tinygrad_nn.autograd.core import OpKind, Primitive
from tinygrad_nn.numpy_api.random import Random
from tinygrad_nn.transforms.vmap import vmap

X = np.arange(6.0).reshape(3, 2) - 2


def make_parameter(values):
    return Tensor(values, requires_grad=True)


def test_containers_keywords_and_shared_arguments():
    Pair = namedtuple("Pair", "low high")

    def f(p, mode, *, shift):
        assert mode == "anything"
        return {
            "range": Pair(p["x"].min(), p["x"].max()),
            "rest": [p["more"][0] * p["more"][1] + shift, 7, None],
        }

    in_axes = ({"x": 0, "more": [-1, None]}, None)
    result = vmap(f, in_axes)({"x": X, "more": [X.T, 2.0]}, "anything", shift=[10, 20, 30])
    assert (result["range"].low.tolist(), result["range"].high.tolist()) == ([-2, 0, 2], [-1, 1, 3])
    scaled, constant, nothing = result["rest"]
    assert (scaled.tolist(), constant.tolist(), nothing) == ([[6, 8], [20, 22], [34, 36]], [7, 7, 7], None)


def test_result_does_not_alias_the_argument():
    w = make_parameter(X)
    same = vmap(lambda row: row)(w)
    w.data = 0 * X
    assert_array_equal(same.data, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vmap(X), r"vmap\(f\)\(xs\)"),
        (lambda: vmap(np.add)(X, X.T), r"same number of examples.*\[3, 2\]"),
        (lambda: vmap(np.add)(X, 1.0), r"axis 0 of an argument of shape \(\).*None"),
        (lambda: vmap(np.add)(X, "sum"), "got str.*None"),
        (lambda: vmap(np.add, (0,))(X, X), "for each positional argument"),
        (lambda: vmap(len, ({"b": 0},))({"a": X}), r"the keys \['a'\]"),
        (lambda: vmap(np.sin, 2)(X), "axis 2"),
        (lambda: vmap(np.sin, 0.5)(X), "integers or None"),
        (lambda: vmap(np.sin, None)(X), "nothing to map"),
        (lambda: vmap(np.sin)(X[:0]), "no examples"),
        (lambda: vmap(lambda x: "text")(X), "got str.*Return"),
        (lambda: vmap(lambda x: x[x > 0])(X), r"\(0,\) for example 0 and \(1,\) for example 1.*np\.where"),
        (lambda: vmap(lambda x: x + np.ones(5))(X), r"\(2,\) \(5,\)"),
    ],
)
def test_invalid_usage_raises_with_hint(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def suppress_exceptions(x):
    try:
        return x * x.sum().item()
    except BaseException:
        return x


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if x.sum() > 0 else -3 * x,
        lambda x: x * x.data[0],
        lambda x: x * special.erf(x.numpy()),
        lambda x: x * X[x[0].astype(int)],
        lambda x: x * Tensor(x.detach()),
        lambda x: x[x > -9],
        lambda x: vmap(lambda v: v * x.sum().item())(x),
        lambda x: vmap(lambda v: x * v.item())(x),
        suppress_exceptions,
    ],
)
def test_value_reads_fall_back_to_a_loop(f):
    w = make_parameter(X)
    assert_array_equal(vmap(f)(w).data, map_in_loop(f, [0])(w).data)
    assert_allclose(*[gradient(lambda g=g: np.sin(g(w)).sum(), w)[w] for g in (vmap(f), map_in_loop(f, [0]))])


def test_reading_an_unmapped_tensor_stays_vectorised():
    scale = make_parameter(2.0)
    result = batched(lambda x: x * scale.item() * scale.numpy() if scale > 0 else x, [0])(X)
    assert_array_equal(result.data, 4 * X)


def test_assignments_happen_once_for_each_example():
    rows = np.random.default_rng(0).normal(size=(3, 4, 2))
    mapped_layer, looped_layer = BatchNorm(2), BatchNorm(2)
    assert_array_equal(vmap(mapped_layer)(rows).data, map_in_loop(looped_layer, [0])(rows).data)
    for name, value in looped_layer.state_dict().items():
        assert_array_equal(mapped_layer.state_dict()[name], value)

    w = make_parameter([1.0, 1.0])
    vmap(lambda x: (w @ x).backward())(X)
    assert_array_equal(w.grad, X.sum(axis=0))


def test_each_example_gets_its_own_dropout_mask():
    ones = np.ones((2, 2, 40))
    masks = vmap(vmap(Dropout(rng=0)))(ones).data
    assert_array_equal(masks, map_in_loop(map_in_loop(Dropout(rng=0), [0]), [0])(ones).data)
    assert len(np.unique(masks.reshape(4, 40), axis=0)) == 4


class Noisy(Module):
    def __init__(self, rng):
        self.rng = rng

    def forward(self, x):
        return x + self.draw()

    def draw(self):
        return self.rng.random()


def make_global_rng_function(seed):
    np.random.seed(seed)
    random.seed(seed)
    return lambda x: x + np.random.normal() + random.random()


def seed_scipy_normal(seed):
    np.random.seed(seed)
    return stats.norm


def make_closure_rng_function(seed):
    rng = np.random.default_rng(seed)
    return grad(lambda x: x * rng.normal())


@pytest.mark.parametrize(
    "noisy",
    [
        make_global_rng_function,
        make_closure_rng_function,
        lambda seed: Sequential(np.sin, Noisy(np.random.default_rng(seed))),
        lambda seed: partial(lambda x, f: x + f.rvs(), f=seed_scipy_normal(seed)),
        lambda seed: Noisy(Random(seed)).forward,
        lambda seed: partial(lambda x, draw: x + draw(), draw=np.random.RandomState(seed).rand),
    ],
)
def test_each_example_draws_what_it_would_in_a_loop(noisy):
    samples = vmap(vmap(noisy(0)))(np.zeros((2, 3))).data
    assert_array_equal(samples, map_in_loop(map_in_loop(noisy(0), [0]), [0])(np.zeros((2, 3))).data)
    assert len(np.unique(samples)) == 6


def test_unused_generator_stays_vectorised():
    class Fresh(Noisy):
        def draw(self):
            return np.random.default_rng().random()

    assert len(set(vmap(Fresh(None))(np.zeros(3)).tolist())) == 3

    class Shifted(Module):
        def __init__(self):
            self.reset()

        def reset(self):
            self.shift = np.random.default_rng(0).random()

        def forward(self, x):
            return x + self.shift

    layer = Shifted()
    vars(layer)["gone"] = weakref.proxy(Shifted())  # any use of it raises
    assert_array_equal(batched(layer, [0])(X).data, X + layer.shift)
    unused_rng = np.random.default_rng(0)
    assert_array_equal(batched(lambda x: x if unused_rng else None, [0])(X).data, X)


def test_side_effects_happen_once_for_each_example():
    results = []
    vmap(lambda x: results.append(2 * x))(X)
    assert_array_equal(np.stack(results).data, 2 * X)
    with ThreadPoolExecutor(1) as pool:
        assert_allclose(vmap(lambda x: pool.submit(np.sin, x).result())(X).data, np.sin(X))


def test_a_module_that_stores_an_activation_can_be_mapped_again():
    class ActivationStoringDense(Dense):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    layer = ActivationStoringDense(2, 1)
    assert_allclose(vmap(layer)(X).data, vmap(layer)(X).data)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert_allclose(vmap(layer)(X).data, layer(X).data, rtol=1e-6)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda k: CrossEntropy()(softmax([[0.0, 1.0]]), k[None]), ValueError, "label 5 with 2 classes"),
        (lambda k: Tensor([1.0, 2.0])[k], IndexError, "index 5 is out of range"),
        (lambda k: grad(lambda x: np.log(5 - x))(k), FloatingPointError, "log turned"),
    ],
)
def test_failed_check_reports_the_example_index(f, error, message, depth):
    mapped, values = (vmap(f), [0, 1, 5]) if depth == 1 else (vmap(vmap(f)), [[0, 0, 0], [0, 1, 5]])
    with pytest.raises(error, match=f"(?s){message}.*example 2 of vmap"):
        mapped(values)


def test_composite_primitive_keeps_its_own_vjp():
    assert grad(lambda x: vmap(relu)(x).sum())([0.0, 1.0]).tolist() == [0, 1]
    # Its forward alone would have a derivative of 0.
    rounded = Primitive(
        "rounded", lambda x, s: np.rint(x * s), lambda g, y, x, s: g * s, None, kind=OpKind.COMPOSITE
    )
    gradient_function = grad(lambda x: batched(batched(rounded, [None, 0]), [0, None])(x, [2.0, 3.0]).sum())
    assert gradient_function(X).tolist() == [[5, 5]] * 3


def test_linalg_errors_match_a_loop():
    matrices = np.array([[[2.0, 0.0], [0.0, 1.0]], np.eye(2)])
    with pytest.raises(np.linalg.LinAlgError, match=r"(?s)singular.*example 1 of vmap"):
        vmap(np.linalg.inv)(matrices - [[0, 0], [0, 1]] * np.arange(2)[:, None, None])

    def entry(a):
        return np.linalg.eigh(a)[1][0, 1]

    for derivative in (vmap(grad(entry)), grad(lambda a: vmap(entry)(a).sum())):
        with pytest.raises(np.linalg.LinAlgError, match="repeated"):
            derivative(matrices)


def test_a_users_primitive_sees_one_example_at_a_time():
    matrix_log = primitive(
        lambda x, scale: scale * np.log(x.sum()), lambda g, y, x, scale: g * scale / x.sum() + 0 * x
    )
    x = np.exp(X)
    assert_allclose(batched(lambda x: matrix_log(x, scale=2), [0])(x).data, 2 * np.log(x.sum(axis=1)))
    expected = np.broadcast_to(2 / x.sum(axis=1, keepdims=True), x.shape)
    assert_allclose(vmap(grad(lambda x: matrix_log(x, scale=2)))(x).data, expected)
    assert_allclose(grad(lambda x: vmap(lambda x: matrix_log(x, scale=2))(x).sum())(x).data, expected)

    on_arrays = primitive(special.j0, lambda g, y, x: -np.asarray(g) * special.j1(np.asarray(x)))
    assert_allclose(vmap(vmap(grad(on_arrays)))(X).data, -special.j1(X))


def test_gradient_inside_vmap_is_per_example():
    first, second = Dense(2, 2, np.tanh, rng=0), Dense(2, 1, rng=1)
    params, hidden = first.parameters() + second.parameters(), first(X)
    per_example = batched(lambda h: gradient(lambda: second(h).sum() ** 2, params), [0])(hidden)
    for k, x in enumerate(X):
        for p, expected in gradient(lambda x=x: second(first(x)).sum() ** 2, params).items():
            assert_allclose(per_example[p].data[k], expected, rtol=1e-5, atol=1e-7)
