import numpy as np
import pytest

from tinygrad_nn import BatchNorm, Dense, Dropout, MSELoss, Sequential, Tensor, grad, gradcheck, primitive

cube = primitive(lambda x: x**3, lambda g, out, x: g * 3 * x**2, name="cube")


@pytest.mark.parametrize(
    "vjp",
    [
        lambda g, out, x: g * out * 1.00001,
        lambda g, out, x: g * (out + 1e-5),
        lambda g, out, x: out,
        lambda g, out, x: abs(g) * out,
        lambda g, out, x: g * np.nan,
    ],
)
@pytest.mark.parametrize("x", [0.3, [0.3, -1.0]])
def test_slightly_wrong_vjp_is_rejected(vjp, x):
    assert gradcheck(primitive(np.exp, lambda g, out, x: g * out), x)
    with pytest.raises(AssertionError, match="finite differences give"):
        gradcheck(primitive(np.exp, vjp), x)


def test_wrong_input_and_detached_graph_are_reported():
    product = primitive(np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * b)
    with pytest.raises(AssertionError, match="input 1"):
        gradcheck(product, 2.0, 3.0)
    with pytest.raises(AssertionError, match="the rules give 0"):
        gradcheck(lambda x: x.detach() * 2, 1.0)


def test_missing_inputs_and_float32_result_raise():
    with pytest.raises(ValueError, match="nothing to check"):
        gradcheck(np.sin)
    with pytest.raises(TypeError, match="float64"):
        gradcheck(lambda x: x.astype(np.float32), 1.0)


def make_tanh_with_scaled_vjp(factor):
    return primitive(np.tanh, lambda g, out, x: factor * g * (1 - out**2))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_closed_over_parameters_are_perturbed_in_place(dtype, frozen):
    X, y = np.random.default_rng(0).normal(size=(2, 4, 2))
    model = Sequential(Dense(2, 3, dtype=dtype), Dropout(), Dense(3, 2, dtype=dtype)).freeze(frozen)
    before = model.state_dict()
    model[0].activation = make_tanh_with_scaled_vjp(1)
    assert gradcheck(lambda *_: MSELoss()(model(X), y), *model.parameters())
    model[0].activation = make_tanh_with_scaled_vjp(100)
    with pytest.raises(AssertionError, match="finite differences give"):
        gradcheck(lambda *_: MSELoss()(model(X), y), *model.parameters())
    np.testing.assert_equal(model.state_dict(), before)
    assert all((p.dtype, p.requires_grad, p.grad) == (dtype, not frozen, None) for p in model.parameters())


def test_argument_and_closure_paths_are_checked_and_buffers_restored():
    w, norm = Tensor([[0.5], [1.0], [3.0]]), BatchNorm(1, dtype=np.float64)
    assert gradcheck(lambda x: x * norm(w), w)
    with pytest.raises(AssertionError):
        gradcheck(lambda x: x * make_tanh_with_scaled_vjp(100)(w), w)
    assert norm.num_batches_tracked.item() == 0 and not w.requires_grad


def test_ignored_inputs_raise_but_zero_derivative_passes():
    layer, x = Dense(2, 2, dtype=np.float64), np.ones(2)
    for inputs in ([x], [p.data for p in layer.parameters()], Dense(2, 2).parameters(), [2 * layer.bias]):
        with pytest.raises(ValueError, match="ignores its inputs"):
            gradcheck(lambda *_: layer(x), *inputs)
    with pytest.raises(ValueError, match="ignores its inputs"):
        gradcheck(lambda _: cube(x), x)
    assert gradcheck(grad(np.sum), x)


def test_float32_intermediate_raises():
    with pytest.raises(TypeError, match="computed in float32"):
        gradcheck(lambda x: Dense(2, 2, rng=0)(x) * np.ones(2), [1.0, 2.0])
