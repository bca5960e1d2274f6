import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tinygrad_nn import Optimizer, Tensor, grad, gradcheck, no_grad, sigmoid, softmax, train


def make_parameter(values, **options):
    return Tensor(values, requires_grad=True, **options)


def test_reused_value_accumulates_both_gradients():
    a = make_parameter(1)
    b = a + a
    (b + b).backward()
    assert a.grad == 4


def test_second_backward_pass_accumulates():
    a = make_parameter(1)
    cost = (a + 2) * 1
    cost.backward()
    cost.backward()
    assert a.grad == 2


def test_deep_graph_needs_no_recursion():
    start = x = make_parameter(0)
    for _ in range(100_000):
        x = x + 1
    x.backward()
    del x
    assert start.grad == 1


def test_broadcast_gradient_is_summed():
    a, b = make_parameter([[1], [2]]), make_parameter([[1, 2, 3]])
    (a * b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([[6], [6]], [[3, 3, 3]])


def test_repeated_indices_accumulate():
    x = make_parameter([1, 2, 3])
    x[[0, 0, 1]].sum().backward()
    assert x.grad.tolist() == [2, 1, 0]


BINARY_OPS = [
    lambda a, b: a + b,
    lambda a, b: a * np.sin(b),
    lambda a, b: np.tanh(a @ b),
    lambda a, b: a.T - b[::-1],
    lambda a, b: a[[1, 1]] / (2 + np.cos(b)),
    lambda a, b: a - b.mean(axis=0),
    lambda a, b: np.concatenate([a[:1], b[:1]]),
]


@given(st.lists(st.tuples(st.sampled_from(BINARY_OPS), st.integers(0, 9), st.integers(0, 9)), max_size=7))
def test_random_graphs_with_shared_values(program):
    def run_program(*values):
        values = list(values)
        for op, first, second in program:
            values.append(op(values[-1 - first % len(values)], values[-1 - second % len(values)]))
        return sum(values)

    assert gradcheck(run_program, *np.random.default_rng(0).uniform(-1, 1, (2, 2, 2)))


def test_gradients_are_not_aliased():
    x, y, upstream = make_parameter([1, 2]), make_parameter([3, 4]), np.ones(2)
    (x + y).backward(upstream)
    x.grad *= 5
    assert (y.grad.tolist(), upstream.tolist()) == ([1, 1], [1, 1])
    upstream[:] = 7
    assert y.grad.tolist() == [1, 1]


def test_in_place_write_in_update_changes_no_other_gradient():
    class Doubling(Optimizer):
        def update(self, param, grad, state):
            grad *= 2
            return param - self.lr * grad, state

    a, b = make_parameter([1, 1]), make_parameter([1, 1])
    train(lambda x: np.sum((a + b) * x), None, (np.ones((1, 2)),), Doubling([a, b], 0.25), backend="numpy")
    assert a.data.tolist() == b.data.tolist() == [0.5, 0.5]


def test_accumulation_does_not_mutate_an_earlier_gradient():
    x = make_parameter([1, 2])
    x.sum().backward()
    first_grad = x.grad
    x.sum().backward()
    assert (first_grad.tolist(), x.grad.tolist()) == ([1, 1], [2, 2])


def test_gradient_has_the_dtype_of_its_tensor():
    x = make_parameter(np.float32([1, 2]))
    x.grad = np.zeros(2)
    (x * np.array([3.0, 4.0])).sum().backward()
    assert_array_equal(x.grad, np.float32([3, 4]), strict=True)


@pytest.mark.parametrize(
    "function",
    [np.exp, np.std, lambda h: sigmoid(h)[0], lambda h: softmax(h).T, grad(lambda h: np.sum(h**3))],
)
def test_the_graph_is_freed_without_the_garbage_collector(function):
    gc.disable()
    try:
        x = make_parameter([1, 2])
        hidden = x * 2
        node, cost = weakref.ref(hidden.node), function(hidden).sum()
        cost.backward()
        del hidden
        assert node() is not None
        del cost
        assert node() is None
    finally:
        gc.enable()


def test_threads_that_share_a_parameter_lose_no_gradient():
    w = make_parameter(np.zeros(20_000))  # large enough that NumPy lets other threads run while it adds
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: w.sum().backward(), range(400)))
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(w.grad, 400)


def test_invalid_backward_call_raises_with_a_hint():
    x = make_parameter([1, 2])
    with pytest.raises(ValueError, match=r"\.sum\(\)"):
        x.backward()
    with pytest.raises(ValueError, match="upstream gradient has shape"):
        x.backward([1.0])
    with pytest.raises(TypeError, match="detach"):
        x.backward(x * 2)
    with no_grad():
        cost = x.sum()
    with pytest.raises(RuntimeError, match="no_grad"):
        cost.backward()
    assert x.grad is None
