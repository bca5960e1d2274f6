"""Masked values affect neither the loss nor its gradient."""

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import Dense, Module, Tensor, log_softmax, softmax

LOSSES = {
    "softmax": lambda z, y, w: nn.CrossEntropy()(softmax(z), y, w),
    "reshaped": lambda z, y, w: nn.CrossEntropy()(softmax(z[None]).reshape(z.shape), y, w),
    "logits": lambda z, y, w: nn.CrossEntropy(from_logits=True, class_weight=[1, 2, 3])(z, y, w),
    "log_softmax": lambda z, y, w: nn.CrossEntropy(from_logits=True)(log_softmax(z), y, w),
    "by hand": lambda z, y, w: -np.where(w > 0, log_softmax(z)[:, 0], 0).sum(),
    "indexed": lambda z, y, w: -np.log(softmax(z))[w > 0, 0].sum(),
    "bce": lambda z, y, w: nn.BCELoss()(softmax(z)[:, 0], y, w),
    "bce of logits": lambda z, y, w: nn.BCELoss(from_logits=True)(z[:, 0], y, w),
    "mse": lambda z, y, w: nn.MSELoss()(z[:, 0], y, w),
    "mae": lambda z, y, w: nn.MAELoss()(z[:, 0], y, w),
    "huber": lambda z, y, w: nn.HuberLoss()(z[:, 0], y, w),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", LOSSES)
def test_a_row_of_minus_infinity_with_zero_weight_is_ignored(name, dtype):
    rows, y, w = [[0.5, -np.inf, 2], [1, 2, 0], [-np.inf] * 3], np.array([0, 1, 1]), np.array([1, 2, 0])
    full, short = Tensor(rows, True, dtype), Tensor(rows[:2], True, dtype)
    costs = LOSSES[name](full, y, w), LOSSES[name](short, y[:2], w[:2])
    for cost in costs:
        cost.backward()
    assert costs[0].item() == pytest.approx(costs[1].item())
    np.testing.assert_allclose(full.grad, [*short.grad, [0, 0, 0]], rtol=1e-6, equal_nan=False)


def test_a_missing_target_with_zero_weight_is_ignored():
    z = Tensor([1.0, 2.0], requires_grad=True)
    nn.MSELoss()(z, [4, np.nan], [1, 0]).backward()
    assert z.grad.tolist() == [-6, 0]


def test_a_masked_row_with_nonzero_weight_is_not_ignored():
    z = Tensor([[-np.inf, -np.inf]], requires_grad=True)
    assert softmax(z).tolist() == [[0, 0]]
    with pytest.raises(FloatingPointError, match="not finite"):
        nn.CrossEntropy()(softmax(z), [0]).backward()


class Attention(Module):
    def __init__(self, fill):
        self.fill, self.query, self.out = fill, Dense(3, 3, rng=0), Dense(3, 1, rng=1)

    def forward(self, x, real):
        scores = self.query(x) @ x.swapaxes(1, 2)
        return self.out(softmax(np.where(real[:, :, None] & real[:, None], scores, self.fill)) @ x)[..., 0]


def test_padded_attention_trains_as_it_does_with_a_finite_mask(backend, rng):
    x, y = np.float32(rng.normal(size=(4, 5, 3))), rng.normal(size=(4, 5))
    real = np.arange(5) < np.array([5, 3, 1, 0])[:, None]
    models = Attention(-np.inf), Attention(-1e9)
    for model in models:
        history = nn.train(
            model, nn.MSELoss(), ((x, real), y, real), nn.SGD(model.parameters()), epochs=3, backend=backend
        )
        assert history.backend == backend
    for name, expected in models[1].state_dict().items():
        np.testing.assert_allclose(models[0].state_dict()[name], expected, rtol=1e-5, equal_nan=False)
