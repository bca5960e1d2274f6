"""The Python loop that `vmap` must equal, and random programs to try it on."""

import numpy as np
from hypothesis import strategies as st

from tinygrad_nn import BCELoss, CrossEntropy, no_grad, relu, sigmoid, softmax
from tinygrad_nn.autograd.core import as_tensor
from tinygrad_nn.ir.base_tracer import call_unmonitored
from tinygrad_nn.transforms.grad import grad
from tinygrad_nn.transforms.vmap import vmap


def map_in_loop(f, in_axes):
    def call_in_loop(*args):
        pairs = [(as_tensor(x), axis) for x, axis in zip(args, in_axes, strict=True)]
        batch_size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        rows = [[x if axis is None else np.take(x, k, axis) for x, axis in pairs] for k in range(batch_size)]
        return np.stack([as_tensor(f(*row)) for row in rows])

    return call_in_loop


def batched(f, in_axes):
    """`vmap`, with an assertion that it did not fall back to a loop."""

    def call_mapped(*args):
        calls = []
        # A monitored append is a side effect, which would itself cause the loop.
        result = vmap(lambda *rows: call_unmonitored(lambda: calls.append(None)) or f(*rows), in_axes)(*args)
        assert len(calls) == 1
        return result

    return call_mapped


def _add_no_grad_product(a, b):
    with no_grad():
        constant = a * b
    return a + constant


MATRIX_SIZE = 3
# Each takes two square matrices and gives one. Ties and zeros in the inputs test subgradients.
STEPS = {
    "arithmetic": lambda a, b: a * b - b / (1 + a * a),
    "product": lambda a, b: np.tanh(a @ b.T),
    "relu": lambda a, b: relu(a - b),
    "maximum": lambda a, b: np.maximum(a, b[0]) + a.max(axis=1, keepdims=True),
    "detach": lambda a, b: a.detach() * b + a,
    "no_grad": _add_no_grad_product,
    "mask": lambda a, b: np.where(a > 0, np.sqrt(np.where(a > 0, a + 1, -1)), b),
    "slices": lambda a, b: np.concatenate([a[::-1][:1], b[:, 1:].T]),
    "index": lambda a, b: a[np.argmax(np.round(b, 6), axis=0)],
    "mean": lambda a, b: a - b.mean(axis=0) + b[1, 2],
    "softmax": lambda a, b: softmax(a, axis=0) * b,
    "cross entropy": lambda a, b: a * CrossEntropy()(softmax(b), [0, 2, 1]),
    "binary": lambda a, b: a + BCELoss()(sigmoid(b), sigmoid(a)),
    "grad": lambda a, b: grad(lambda c: np.sum(np.sin(c * b) * relu(c)))(a),
    "vmap": lambda a, b: vmap(lambda row, column: row * column.sum() + a[0], (0, 1))(a, b),
}


@st.composite
def programs(draw):
    """A function of two square matrices, in which each step takes any two earlier values."""
    names = draw(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=5))
    steps = [(name, draw(st.integers(0, k + 1)), draw(st.integers(0, k + 1))) for k, name in enumerate(names)]

    def program(a, b):
        values = [as_tensor(a), as_tensor(b)]
        for name, first, second in steps:
            values.append(STEPS[name](values[first], values[second]))
        return sum(values[2:])

    program.__qualname__ = str(steps)
    return program


def draw_matrices(rng, *counts):
    return rng.integers(-2, 3, (*counts, MATRIX_SIZE, MATRIX_SIZE)) / 2
