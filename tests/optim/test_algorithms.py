import numpy as np
import pytest

from tinygrad_nn import SGD, Adam, AdamW, Optimizer, Tensor


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("optimizer_class", "options", "trajectory"),
    [
        (SGD, {}, [0.8, 0.9]),
        (SGD, {"weight_decay": 0.5}, [0.75, 0.8125]),
        (SGD, {"momentum": 0.9}, [0.8, 0.72]),
        (SGD, {"momentum": 0.9, "nesterov": True}, [0.62, 0.648]),
        # With betas of 1/2, the second step has corrected moments of 0 and 2.
        (Adam, {"betas": (0.5, 0.5)}, [0.9, 0.9]),
        (Adam, {"betas": (0, 0.5), "eps": 2}, [0.95, 0.95 + 0.1 / (2**0.5 + 2)]),
        (Adam, {"betas": (0, 0), "weight_decay": 2}, [0.9, 0.8]),
        (AdamW, {"betas": (0, 0), "weight_decay": 2}, [0.7, 0.66]),
    ],
)
def test_two_steps_by_hand(optimizer_class, options, trajectory, dtype):
    w = Tensor(1, requires_grad=True, dtype=dtype)
    optimizer = optimizer_class([w], lr=np.float64(0.1), **options)
    for gradient, expected in zip([2, -1], trajectory, strict=True):
        optimizer.zero_grad()
        (gradient * w).backward()
        optimizer.step()
        assert w.dtype == dtype and w.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [
        (SGD, {"nesterov": True}, "needs momentum"),
        (SGD, {"momentum": -0.1}, "momentum must be"),
        (Adam, {"betas": (0.9, 1)}, r"betas\[1\] must be"),
        (Adam, {"betas": 0.9}, "betas must be a pair"),
        (AdamW, {"weight_decay": np.nan}, "weight_decay must be"),
    ],
)
def test_invalid_arguments(optimizer_class, options, message):
    with pytest.raises(ValueError, match=message):
        optimizer_class([Tensor(1.0, requires_grad=True)], **options)


@pytest.mark.parametrize("gradient", [1e-6, 1e-4, 5e-3, 1.0, 3e4])
@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [(Adam, {"lr": 0.01}), (AdamW, {"lr": 0.01}), (SGD, {"lr": 0.05, "momentum": 0.9})],
)
def test_float16_parameters_take_the_steps_of_float64_ones(optimizer_class, options, gradient):
    results = []
    for dtype in (np.float16, np.float64):
        w = Tensor([0, 0], requires_grad=True, dtype=dtype)
        optimizer = optimizer_class([w], **options)
        for _ in range(4):
            w.grad = np.float16([gradient, 0]).astype(dtype)
            optimizer.step()
        assert w.dtype == dtype
        results.append(w.data)
    # Each of the four steps rounds the parameter to float16.
    np.testing.assert_allclose(*results, rtol=2e-3, atol=2 * np.finfo(np.float16).smallest_subnormal)


class Adagrad(Optimizer):
    def initial_state(self, param):
        return {"sum": np.zeros_like(param)}

    def update(self, param, grad, state):
        square_sum = state["sum"] + grad * grad
        return param - self.lr * grad / np.sqrt(square_sum), {"sum": square_sum}


@pytest.mark.parametrize(
    ("optimizer_class", "options", "gradient", "expected"),
    [
        (Adagrad, {"lr": 0.5}, 1e-5, -0.5),  # the squared gradient underflows in float16
        (SGD, {"lr": 1e-8}, 1e4, -1e-4),  # lr underflows
        (SGD, {"lr": 1, "clip_norm": 1e-4}, 1e4, -1e-4),  # the clipping scale underflows
    ],
)
def test_a_float16_step_is_computed_in_float32(optimizer_class, options, gradient, expected):
    w = Tensor([0], requires_grad=True, dtype=np.float16)
    w.grad = np.float16([gradient])
    optimizer_class([w], **options).step()
    assert w.dtype == np.float16
    np.testing.assert_allclose(w.data, [expected], rtol=np.finfo(np.float16).eps)
