"""`vmap` equals a Python loop, for every op in the table and for random programs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.ops.op_table import TABLE
from tests.transforms.looping import batched, draw_matrices, map_in_loop, programs
from tinygrad_nn import Tensor, grad
from tinygrad_nn.autograd.core import as_tensor


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = 1e-5 if expected.dtype == np.float32 else 1e-10
    scale = np.abs(np.nan_to_num(expected.numpy().astype(float))).max(initial=1)
    assert_allclose(actual.numpy(), expected.numpy(), rtol=0, atol=tolerance * scale)


def make_weighted_cost(f):
    def cost(*args):
        out = f(*args)
        return np.sum(out * np.cos(np.arange(out.size)).reshape(out.shape))

    return cost


def make_gradient(f, count):
    """A function that gives the gradients for all `count` arguments, as one vector."""
    return lambda *args: np.concatenate(grad(make_weighted_cost(f), tuple(range(count)))(*args), axis=None)


def run_backward(f, arrays):
    leaves = [Tensor(array, requires_grad=True) for array in arrays]
    if (cost := make_weighted_cost(f)(*leaves)).requires_grad:
        cost.backward()
    return Tensor(
        np.concatenate([np.zeros(x.shape) if x.grad is None else x.grad for x in leaves], axis=None)
    )


def draw_in_axes(rng, shapes):
    """For each input, an axis for the examples or None. At least one is mapped."""
    axes = [int(rng.integers(len(shape) + 1)) if rng.random() < 0.6 else None for shape in shapes]
    axes[rng.integers(len(axes))] = 0
    return tuple(axes)


def draw_batches(draw, axes, count):
    examples = [draw() for _ in range(count)]
    return [
        examples[0][k] if axis is None else np.stack([example[k] for example in examples], axis)
        for k, axis in enumerate(axes)
    ]


def check_vmap(f, draw, rng, differentiable):
    inner = draw_in_axes(rng, [x.shape for x in draw()])
    arrays = draw_batches(draw, inner, rng.integers(1, 4))
    assert_same(batched(f, inner)(*arrays), map_in_loop(f, inner)(*arrays))

    outer = draw_in_axes(rng, [x.shape for x in arrays])
    nested = draw_batches(lambda: draw_batches(draw, inner, 2), outer, 2)
    assert_same(
        batched(batched(f, inner), outer)(*nested), map_in_loop(map_in_loop(f, inner), outer)(*nested)
    )
    if differentiable:
        expected = run_backward(map_in_loop(f, inner), arrays)
        assert_same(run_backward(batched(f, inner), arrays), expected)
        assert_same(make_gradient(batched(f, inner), len(inner))(*arrays), expected)
        per_example = make_gradient(f, len(inner))
        assert_same(batched(per_example, inner)(*arrays), map_in_loop(per_example, inner)(*arrays))
    return inner, outer, nested


@pytest.mark.parametrize("name", TABLE)
def test_op(name):
    @settings(max_examples=2)
    @given(TABLE[name])
    def check_case(case):
        rng = np.random.default_rng(case.seed)
        dtype = np.float64 if np.float64 in case.dtypes else case.dtypes[0]

        def draw(dtype=dtype):
            return case._replace(seed=rng.integers(2**32)).inputs(dtype)

        check_vmap(lambda *xs: case.function(*map(as_tensor, xs)), draw, rng, dtype is np.float64)
        narrow, axes = (
            draw_batches(lambda: draw(case.dtypes[-1]), (0,) * len(case.shapes), 2),
            (0,) * len(case.shapes),
        )
        assert_same(batched(case.function, axes)(*narrow), map_in_loop(case.function, axes)(*narrow))

    check_case()


@settings(max_examples=20)
@given(programs(), st.integers(0, 2**32 - 1))
def test_random_programs(program, seed):
    rng = np.random.default_rng(seed)
    inner, outer, nested = check_vmap(program, lambda: list(draw_matrices(rng, 2)), rng, True)

    def grad_vmap_grad_vmap(map_function):
        return make_gradient(map_function(make_gradient(map_function(program, inner), 2), outer), 2)(*nested)

    assert_same(grad_vmap_grad_vmap(batched), grad_vmap_grad_vmap(map_in_loop))
