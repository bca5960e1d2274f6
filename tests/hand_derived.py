"""A two-layer tanh network and its gradients, derived by hand. Plain NumPy, with samples in columns."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

NAMES = ("W1", "b1", "W2", "b2")


class Problem(NamedTuple):
    X: np.ndarray  # (features, samples)
    Y: np.ndarray  # (1, samples), of zeros and ones
    parameters: dict  # W1 (hidden, features), b1 (hidden, 1), W2 (1, hidden), b2 (1, 1)


def forward(X, parameters):
    A1 = np.tanh(parameters["W1"] @ X + parameters["b1"])
    A2 = 1 / (1 + np.exp(-(parameters["W2"] @ A1 + parameters["b2"])))
    return A1, A2


def cost(X, Y, parameters):
    _, A2 = forward(X, parameters)
    return -np.mean(Y * np.log(A2) + (1 - Y) * np.log(1 - A2))


def gradients(X, Y, parameters):
    """dW1, db1, dW2 and db2, by the name of their parameter."""
    m = X.shape[1]
    A1, A2 = forward(X, parameters)
    dZ2 = A2 - Y
    dZ1 = parameters["W2"].T @ dZ2 * (1 - A1**2)
    return {
        "W1": dZ1 @ X.T / m,
        "b1": dZ1.sum(axis=1, keepdims=True) / m,
        "W2": dZ2 @ A1.T / m,
        "b2": dZ2.sum(axis=1, keepdims=True) / m,
    }


@st.composite
def problems(draw):
    """Sizes from 1 up, so that they often coincide and a transposed matrix would still fit."""
    features, hidden, samples = draw(st.integers(1, 4)), draw(st.integers(1, 10)), draw(st.integers(1, 20))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    # At most 1, so a logit is at most 11 and 1 - A2 keeps the digits that the plain cost needs.
    scale = draw(st.sampled_from([1.0, 0.3, 0.01]))
    shapes = [(hidden, features), (hidden, 1), (1, hidden), (1, 1)]
    return Problem(
        rng.normal(0, 2, (features, samples)),
        rng.integers(0, 2, (1, samples)).astype(np.float64),
        {name: rng.uniform(-scale, scale, shape) for name, shape in zip(NAMES, shapes, strict=True)},
    )
