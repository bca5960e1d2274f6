import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.transforms.looping import batched
from tinygrad_nn import (
    GRU,
    BatchNorm,
    BCELoss,
    Conv2d,
    CrossEntropy,
    Dense,
    Embedding,
    Flatten,
    LayerNorm,
    MaxPool2d,
    Sequential,
    Tensor,
    grad,
    gradient,
    relu,
    sigmoid,
    softmax,
)
from tinygrad_nn.autograd.transactions import transaction
from tinygrad_nn.nn.functional import functional_call
from tinygrad_nn.transforms.vmap import vmap

X = np.arange(6.0).reshape(3, 2)


def models(rng):
    head = {"activation": softmax, "rng": rng}
    yield Sequential(Dense(2, 4, relu, rng=rng), BatchNorm(4), Dense(4, 3, **head)), rng.normal(size=(3, 2))
    convolution = Sequential(Conv2d(1, 2, 2, rng=rng), relu, MaxPool2d(2), Flatten(), Dense(8, 3, **head))
    yield convolution, rng.normal(size=(3, 1, 5, 5))
    recurrent = Sequential(
        Embedding(5, 2, rng=rng), GRU(2, 4, last=True, rng=rng), LayerNorm(4), Dense(4, 3, **head)
    )
    yield recurrent, rng.integers(0, 5, (3, 3))


@pytest.mark.parametrize("model_index", range(3))
def test_per_sample_gradients_and_ensembles(model_index):
    (model, x), (other, _) = (list(models(np.random.default_rng(seed)))[model_index] for seed in (0, 1))
    model.eval(), other.eval()
    y = np.array([2, 0, 1])

    def cost(state, x, y):
        return CrossEntropy()(functional_call(model, state, x[None]), y[None])

    each = batched(grad(cost), (None, 0, 0))(other.state_dict(), x, y)
    for k in range(3):
        expected = gradient(lambda k=k: CrossEntropy()(other(x[[k]]), y[[k]]), other.parameters())
        for name, parameter in other.named_parameters():
            assert_allclose(each[name].data[k], expected[parameter], rtol=1e-4, atol=1e-6)

    both = {name: np.stack([value, other.state_dict()[name]]) for name, value in model.state_dict().items()}
    outputs = batched(lambda state: functional_call(model, state, x), 0)(both)
    assert_allclose(outputs.data, [model.predict(x), other.predict(x)], rtol=1e-5)


def test_the_model_is_unchanged_even_after_an_error():
    model = Sequential(Dense(2, 2), BatchNorm(2))
    before, writable_copy = model.state_dict(), model[0].weight.data
    state = {name: value + 1 for name, value in before.items()}
    with pytest.raises(ValueError, match="Dense"), transaction():
        functional_call(model, state, X)
        functional_call(model, state, X.T)
    for name, value in model.state_dict().items():
        assert_array_equal(value, before[name])
    writable_copy[...] = 7
    assert model[0].weight.tolist() == [[7, 7], [7, 7]]


def test_omitted_names_use_the_models_tensors_and_closures_see_the_state():
    layer = Dense(2, 2, dtype=np.float64)
    model = Sequential(layer, lambda h: h @ layer.weight)
    w = Tensor([[1, 2], [3, 4]], requires_grad=True)
    functional_call(model, {"0.weight": w}, X).sum().backward()
    assert_allclose(w.grad, grad(lambda w: np.sum((X @ w.T + layer.bias) @ w))(w).data)
    assert_allclose(layer.bias.grad, [9, 21])
    assert layer.weight.grad is None


def test_the_models_own_tensors_can_be_swapped():
    a, b = Dense(2, 2, rng=0), Dense(2, 2, rng=1)
    swapped = functional_call(Sequential(a, b), Sequential(b, a).named_tensors(), X)
    assert_array_equal(swapped.data, a(b(X)).data)


def test_each_name_of_a_shared_tensor_gets_the_full_gradient():
    layer = Dense(2, 2, rng=0)
    model = Sequential(layer, layer)
    derivatives = grad(lambda state: functional_call(model, state, X).sum())(model.state_dict())
    expected = gradient(lambda: model(X).sum(), layer.weight)[layer.weight]
    assert_allclose(
        [derivatives["0.weight"].data, derivatives["1.weight"].data], [expected, expected], rtol=1e-6
    )
    with pytest.raises(ValueError, match=r"1\.bias differs"):
        functional_call(model, model.state_dict() | {"1.bias": [1.0, 2.0]}, X)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weights": X}, "does not have: weights"),
        ({"weight": X}, r"weight must have shape \(1, 2\), got \(3, 2\)"),
        ({"weight": None}, "Give weight an array"),
        ([X], "state_dict"),
    ],
)
def test_misuse_names_the_fix(state, message):
    with pytest.raises((TypeError, ValueError), match=message):
        functional_call(Dense(2, 1), state, X)


@pytest.mark.parametrize(
    "cost",
    [
        lambda z, y: batched(lambda z, y: CrossEntropy()(softmax(z), y), [0, 0])(z, y).mean(),
        lambda z, y: batched(CrossEntropy(), [0, 0])(softmax(z), y).mean(),
        lambda z, y: batched(CrossEntropy(), [1, 0])(softmax(z.T, axis=0), y).mean(),
        lambda z, y: CrossEntropy()(batched(softmax, [0])(z), y),
        lambda z, y: CrossEntropy()(vmap(vmap(softmax))(z[None])[0], y),
        lambda z, y: vmap(CrossEntropy())(vmap(softmax)(z), y).mean(),
        lambda z, y: BCELoss()(batched(lambda z: sigmoid(z[1] - z[0]), [0])(z), y),
    ],
)
def test_losses_stay_exact_where_probabilities_round_to_zero(cost):
    z = Tensor([[0.0, 2000.0], [0.0, 0.0]], requires_grad=True)
    value = cost(z, np.array([0, 1]))
    value.backward()
    assert value.item() == pytest.approx((2000 + np.log(2)) / 2)
    assert_allclose(z.grad, [[-0.5, 0.5], [0.25, -0.25]])


def test_held_probabilities_get_their_gradient():
    p = softmax(Tensor([[0.0, np.log(3)], [0.0, 0.0]], requires_grad=True))
    vmap(CrossEntropy())(p, [0, 1]).sum().backward()
    assert_allclose(p.grad, [[-4, 0], [0, -2]])


def test_a_forward_pass_finds_its_parameters():
    class Penalised(Dense):
        def forward(self, x):
            return sum(np.sum(p * p) for p in self.parameters())

    layer = Penalised(2, 1)
    derivatives = grad(lambda state: functional_call(layer, state, X))(layer.state_dict())
    assert_allclose(derivatives["weight"].data, 2 * layer.weight.data)
