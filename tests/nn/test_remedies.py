"""A PyTorch habit raises an error that names the remedy, and the remedy works."""

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import GRU, LSTM, SGD, Tensor, grad, gradient, no_grad

X = np.random.default_rng(0).normal(size=(4, 6, 3))


def test_truncated_backpropagation_needs_detach():
    def run_chunks(carry):
        layer, state = GRU(3, 5), None
        optimizer = SGD(layer.parameters())
        for chunk in np.split(X, 3, axis=1):
            outputs, state = layer.unroll(chunk, state)
            optimizer.zero_grad()
            (outputs**2).mean().backward()
            optimizer.step()
            state = carry(state)
        return optimizer.steps

    with pytest.raises(RuntimeError, match=r"state = state\.detach\(\)"):
        run_chunks(lambda state: state)
    assert run_chunks(Tensor.detach) == 3


def update_in_place(weight):
    for _ in range(2):
        (weight**2).sum().backward()
        with no_grad():
            weight -= 0.1 * weight.grad


def update_data(weight):
    weight.data -= 0.1


@pytest.mark.parametrize(
    "use", [SGD, lambda weight: gradient(weight.sum, weight), update_in_place, update_data]
)
def test_parameter_must_be_scaled_before_its_creation(use):
    with pytest.raises((ValueError, RuntimeError), match=r"Tensor\(0\.1 \* values, requires_grad=True\)"):
        use(Tensor(X, requires_grad=True) * 0.1)
    use(Tensor(0.1 * X, requires_grad=True))


@pytest.mark.parametrize("state", [np.zeros((1, 4, 5)), Tensor(np.zeros((1, 4, 5)), requires_grad=True)])
def test_initial_state_goes_to_unroll(state):
    for layer, initial_state in (GRU(3, 5), state), (LSTM(3, 5), (state, state)):
        with pytest.raises(ValueError, match=r"layer\.unroll\(x, state\)"):
            layer(X, initial_state)
        assert np.allclose(layer.unroll(X, initial_state)[0].data, layer(X).data)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda x: (x**3).backward(retain_graph=True), "never frees the graph.*detach"),
        (lambda x: (x**3).backward(create_graph=True), r"grad\(f\)\(x\)"),
        (lambda x: grad(x**3, x, retain_graph=True, create_graph=True), r"grad\(f\)\(x\)"),
        (lambda x: (x**3).backward(inputs=[x]), "takes no inputs="),
        (lambda x: grad(x**3, x), r"grad\(f\)\(x\)"),
    ],
)
def test_graph_keywords_name_their_replacements(call, remedy):
    with pytest.raises(TypeError, match=remedy):
        call(Tensor(2.0, requires_grad=True))


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: nn.pad_sequences([[4, 7], [9]], True), "batch axis is always first"),
        (lambda: nn.MultiheadAttention(3, 1, batch_first=True), "batch axis is always first"),
        (lambda: nn.MultiheadAttention(3, 1)(X, attn_mask=np.tri(6) == 0), "mask=.*inverse"),
        (lambda: nn.MultiheadAttention(3, 1)(X, memroy=X), "takes no memroy="),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode="reflect"), "np.pad"),
        (lambda: nn.accuracy(X, np.zeros((4, 3), int)), "axis=1"),
    ],
)
def test_layer_arguments_name_their_replacements(call, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        call()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Conv1d", (3, 2, 1, 2, 3, False)), ("ConvTranspose1d", (3, 2, 1, 1, 3, False, 2))],
)
def test_convolutions_take_positional_arguments_in_pytorch_order(name, arguments):
    torch = pytest.importorskip("torch")
    layer, peer = (getattr(package, name)(6, 3, *arguments) for package in (nn, torch.nn))
    layer.load_state_dict(peer.state_dict())
    assert np.allclose(layer(X).data, peer(torch.tensor(X).float()).detach().numpy(), atol=1e-5)
