"""Under `jit`, `vmap` and the derivatives built on it compile, and equal a Python loop."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.ops.op_table import TABLE
from tests.transforms.looping import batched, draw_matrices, map_in_loop, programs
from tinygrad_nn import (
    BatchNorm,
    CrossEntropy,
    Dense,
    Dropout,
    Sequential,
    Tensor,
    grad,
    jacobian,
    relu,
    softmax,
)
from tinygrad_nn.autograd.core import as_tensor
from tinygrad_nn.compiler import jit
from tinygrad_nn.nn.functional import functional_call
from tinygrad_nn.transforms.jacobian import settings as jacobian_settings
from tinygrad_nn.transforms.vmap import vmap

pytest.importorskip("llvmlite")


def compile_native(f):
    return jit(f, backend="native")


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize("name", TABLE)
def test_op(name):
    @settings(max_examples=1, phases=[Phase.generate])
    @given(TABLE[name])
    def check_case(case):
        def make_batch(seed):
            examples = [case._replace(seed=seed + k).inputs(case.dtypes[0]) for k in range(2)]
            return [np.stack(inputs) for inputs in zip(*examples, strict=True)]

        mapped = compile_native(vmap(case.function))
        try:
            mapped(*make_batch(0))
        except RuntimeError:  # as for an empty array. vmap is not the cause if one example fails too.
            with pytest.raises(RuntimeError, match="cannot be compiled"):
                compile_native(case.function)(*[Tensor(x) for x in case.inputs(case.dtypes[0])])
            mapped = jit(vmap(case.function))
        for given_arrays in (make_batch(0), make_batch(2)):
            expected = map_in_loop(case.function, [0] * len(case.shapes))(*given_arrays)
            assert_allclose(
                mapped(*given_arrays).numpy(), expected.numpy(), rtol=1e-9, atol=1e-12, strict=True
            )

    check_case()


@settings(max_examples=4, phases=[Phase.generate])
@given(programs(), st.integers(0, 2**32 - 1))
def test_random_programs(program, seed):
    def make_derivatives(map_function):
        def compute_derivatives(a, b):
            per_example = map_function(grad(lambda a, b: program(a, b).sum()), (0, None))(a, b)
            return per_example, grad(lambda b: np.sin(map_function(program, (0, None))(a, b)).sum())(b)

        return compute_derivatives

    rng, compiled = np.random.default_rng(seed), compile_native(make_derivatives(vmap))
    for _ in range(2):
        a, b = rng.normal(size=(2, 3, 3)), rng.normal(size=(3, 3))
        for actual, expected in zip(compiled(a, b), make_derivatives(map_in_loop)(a, b), strict=True):
            assert_allclose(actual.numpy(), expected.numpy(), atol=1e-9)


def test_per_sample_gradients_follow_the_state_and_check_the_labels():
    model, rng = Sequential(Dense(2, 4, relu), Dense(4, 3, softmax)), np.random.default_rng(0)
    before = model.state_dict()

    def cost(state, x, y):
        return CrossEntropy()(functional_call(model, state, x[None]), y[None])

    per_example = vmap(grad(cost), (None, 0, 0))
    compiled = compile_native(per_example)
    for _ in range(3):
        state = {name: rng.normal(size=value.shape).astype(np.float32) for name, value in before.items()}
        x, y = rng.normal(size=(5, 2)), rng.integers(0, 3, 5)
        for name, expected in per_example(state, x, y).items():
            assert_allclose(compiled(state, x, y)[name].numpy(), expected.numpy(), atol=1e-5)
    assert compiled.backend == "native"
    with pytest.raises(ValueError, match=r"(?s)label 3.*example 4"):
        compiled(state, x, np.array([0, 0, 0, 0, 3]))
    assert_allclose(model[0].weight.data, before["0.weight"], rtol=0)


@pytest.mark.parametrize("pass_overhead", [0, 10**9])
def test_a_jacobian_follows_the_weights(pass_overhead, monkeypatch):
    monkeypatch.setattr(jacobian_settings, "pass_overhead", pass_overhead)
    layer = Dense(2, 5, np.tanh, dtype=np.float64)
    compiled = compile_native(jacobian(layer))
    for x in np.array([[0.1, 0.2], [0.3, -0.4]]):
        layer.weight.data += 0.25
        assert_allclose(compiled(x).numpy(), (1 - layer.predict(x)[:, None] ** 2) * layer.weight.data)


def test_batch_norm_under_other_state_changes_nothing_in_the_model():
    model, x = BatchNorm(2), np.array([[0.0, 1.0], [2.0, 5.0]])
    model(x)
    before = model.state_dict()
    compiled = compile_native(
        lambda state: functional_call(model, state, x) + functional_call(model, state, 2 * x)
    )
    for _ in range(3):
        assert_allclose(
            compiled({name: value + 1 for name, value in before.items()}).data[1], [6, 6], rtol=1e-4
        )
    for name, value in model.state_dict().items():
        assert_allclose(value, before[name], rtol=0)


def test_compiled_dropout_draws_for_each_example_and_each_call():
    compiled, looped, ones = (
        compile_native(vmap(Dropout(rng=0))),
        map_in_loop(Dropout(rng=0), [0]),
        np.ones((2, 30)),
    )
    for _ in range(3):
        assert_allclose(compiled(ones).numpy(), looped(ones).numpy())


def test_inside_vmap_a_compiled_function_is_an_ordinary_one():
    double = compile_native(lambda x: 2 * as_tensor(x))
    double(np.ones(3))
    a = draw_matrices(np.random.default_rng(0))
    assert_allclose(batched(double, [0])(a).numpy(), 2 * a)
