"""Every op in the table, against NumPy and against finite differences."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

from tests.ops.op_table import TABLE
from tinygrad_nn import Tensor, grad
from tinygrad_nn.autograd.core import Primitive
from tinygrad_nn.autograd.numpy_dispatch import IMPLEMENTATIONS, SCIPY_IMPLEMENTATIONS

TOLERANCE = {"float64": 1e-12, "float32": 2e-5}
# The ops with the most ways to call them get more examples.
MANY_SIGNATURES = ("getitem", "einsum", "matmul", "pad", "norm", "sum", "prod", "max", "std", "cumsum")


def assert_close(actual, expected, tolerance):
    """The same shape and dtype, and values that differ by `tolerance` of the largest at most."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        assert np.array_equal(actual, expected)
    else:
        assert np.all(abs(actual - expected) <= tolerance * abs(expected).max(initial=1))


def check_directional_derivatives(function, arrays, gradients, rng):
    """Each gradient predicts the derivative of `function` in a random direction."""
    step = 1e-5
    for k, gradient in enumerate(gradients):
        direction = rng.uniform(-1, 1, arrays[k].shape)
        minus_two, minus_one, plus_one, plus_two = (
            function(*arrays[:k], np.asarray(arrays[k] + n * step * direction), *arrays[k + 1 :])
            for n in (-2, -1, 1, 2)
        )
        derivative = (8 * (plus_one - minus_one) - (plus_two - minus_two)) / (12 * step)
        assert gradient.shape == direction.shape
        assert abs(np.sum(gradient * direction) - derivative) <= 1e-7 * (1 + abs(derivative) + abs(plus_one))


def run_backward(function, arrays, upstream):
    leaves = [Tensor(array, requires_grad=True) for array in arrays]
    out = function(*leaves)
    if out.requires_grad:
        out.backward(upstream)
    return [np.zeros(x.shape, x.dtype) if x.grad is None else x.grad for x in leaves]


def check_values(case):
    for dtype in case.dtypes:
        arrays = case.inputs(dtype)
        expected = np.asarray(case.reference(*arrays))
        tolerance = TOLERANCE.get(expected.dtype.name)
        assert_close(case.function(*map(Tensor, arrays)).data, expected, tolerance)
        if len(arrays) > 1:  # an operand may be a plain array
            assert_close(case.function(*map(Tensor, arrays[:-1]), arrays[-1]).data, expected, tolerance)


def check_derivatives(case):
    rng, arrays = np.random.default_rng(case.seed), case.inputs(np.float64)
    upstream = rng.normal(size=np.shape(case.reference(*arrays)))
    first = run_backward(case.function, arrays, upstream)
    check_directional_derivatives(lambda *xs: np.sum(case.reference(*xs) * upstream), arrays, first, rng)

    for narrow, wide in zip(
        run_backward(case.function, case.inputs(np.float32), upstream), first, strict=True
    ):
        assert_close(narrow, wide.astype(np.float32), TOLERANCE["float32"])

    # The same VJPs on Tensors. The upstream gradient is a variable too, as it is inside a network.
    compute_vjp = grad(lambda *xs: np.sum(case.function(*xs[:-1]) * xs[-1]), tuple(range(len(arrays))))
    for on_tensors, on_arrays in zip(compute_vjp(*arrays, upstream), first, strict=True):
        assert_close(on_tensors.data, on_arrays, TOLERANCE["float64"])

    weights = [rng.normal(size=array.shape) for array in arrays]

    def sum_weighted(gradients):
        return sum(np.sum(g * w) for g, w in zip(gradients, weights, strict=True))

    variables = [*arrays, upstream]
    second = grad(lambda *xs: sum_weighted(compute_vjp(*xs)), tuple(range(len(variables))))(*variables)
    check_directional_derivatives(
        lambda *xs: sum_weighted(run_backward(case.function, xs[:-1], xs[-1])),
        variables,
        [g.data for g in second],
        rng,
    )


@pytest.mark.parametrize("name", TABLE)
def test_op(name):
    @settings(max_examples=50 if name.split()[0] in MANY_SIGNATURES else 10)
    @given(TABLE[name])
    def check_case(case):
        check_values(case)
        if np.float64 in case.dtypes:
            check_derivatives(case)

    check_case()


def test_every_numpy_function_has_an_entry():
    assert {function.__name__ for function in IMPLEMENTATIONS} - TABLE.keys() == set()
    assert {name.rpartition(".")[2] for name in SCIPY_IMPLEMENTATIONS} - TABLE.keys() == set()


def test_every_primitive_is_applied_by_an_entry(monkeypatch):
    # A fresh interpreter holds the library's primitives, wherever they are kept, and no other test's.
    listing = (
        "import gc; from tinygrad_nn.autograd.core import Primitive\n"
        "for op in gc.get_objects():\n"
        "    if isinstance(op, Primitive) and op.kind.name not in ('SOURCE', 'CHECK'):\n"
        "        print(op.name)"
    )
    process = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True)
    # Never evaluated: "jit" marks a compiled result, and "elementwise" is a placeholder for shape inference.
    missing = set(process.stdout.splitlines()) - {"jit", "elementwise"}
    missing -= {"unique_rows", "sum_rows", "gather_rows", "write_rows"}  # only optimisers apply these
    missing -= {"loop", "result", "scan"}  # `record_apply` has a side effect, so a body runs in a Python loop
    assert "contract" in missing
    apply = Primitive.apply

    def record_apply(self, operands, params):
        missing.discard(self.name)
        return apply(self, operands, params)

    monkeypatch.setattr(Primitive, "apply", record_apply)
    for cases in TABLE.values():

        @settings(max_examples=3)
        @given(cases)
        def run_case(case):
            case.function(*map(Tensor, case.inputs(case.dtypes[-1])))

        run_case()
    assert missing == set()
