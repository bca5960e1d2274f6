import weakref

import numpy as np
import pytest

from tinygrad_nn import Dense, jit


@pytest.mark.parametrize("index", [(0, 0), (250, 17), (-1, -1)])
def test_each_graph_keeps_the_values_of_a_mutated_operand(index):
    layer, x = Dense(40, 1, dtype=float), np.random.default_rng(0).normal(size=(500, 40))
    before, first = x.sum(axis=0), layer(x).sum()
    x[index] += 1
    after, second = x.sum(axis=0), layer(x).sum()
    x[...] = 0
    for cost, expected in ((first, before), (second, after)):
        layer.zero_grad()
        cost.backward()
        np.testing.assert_allclose(layer.weight.grad[0], expected, atol=1e-12)


def test_graphs_share_a_copy_of_equal_data_that_is_freed_with_them():
    layer, x = Dense(40, 1, dtype=float), np.random.default_rng(0).normal(size=(500, 40))
    first, second = layer(x), layer(x.copy())
    copy = weakref.ref(first.node.inputs[0].value)
    assert copy() is second.node.inputs[0].value
    del first, second
    assert copy() is None


def test_copy_freed_inside_a_call_does_not_disable_compilation():
    layer, x = Dense(40, 1, dtype=float), np.random.default_rng(0).normal(size=(500, 40))

    @jit(backend="native")
    def compute_sum(x):
        value = layer(x).sum().detach()
        return value + 1

    assert compute_sum(x).item() == pytest.approx(layer.predict(x).sum() + 1)
