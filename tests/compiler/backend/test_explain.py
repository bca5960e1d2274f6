import itertools
import re

import numpy as np
import pytest

from tests.compiler.backend.helpers import capture_plan
from tinygrad_nn import SGD, Adam, Dense, Tensor, jit


def test_every_computed_op_appears_in_a_phase():
    layer = Dense(3, 2, np.tanh, rng=0)
    optimizer = SGD(layer.parameters())

    @jit(backend="native")
    def step(x):
        optimizer.zero_grad()
        cost = np.sort(layer(x))[:, 0].sum()
        cost.backward()
        optimizer.step()
        return cost

    step(np.ones((40, 3), np.float32))
    graph, *phases = step.explain().split("\n\n")
    computed = re.findall(
        r"%\d+ = (?:contract|tanh|sum|argsort|take|scatter|subtract|multiply)\(.*?\)", graph
    )
    assert len(computed) > 8
    assert [formula for formula in computed if formula not in "".join(phases)] == []
    assert "40 samples" in phases[0]
    (in_python,) = [phase for phase in phases if "in Python" in phase]
    assert "argsort" in in_python
    assert "as output 0" in phases[-1]


@pytest.mark.parametrize("in_columns", [False, True])
@pytest.mark.parametrize("widths", [(64, 20, 10), (784, 10), (16, 64), (4, 200, 3)])
def test_batch_axis_is_inferred_when_features_outnumber_samples(widths, in_columns):
    weights = [Tensor(np.zeros(shape), requires_grad=True) for shape in itertools.pairwise(widths)]
    optimizer = Adam(weights)

    @jit(backend="native")
    def step(x, y):
        optimizer.zero_grad()
        for w in weights:
            x = np.tanh(w.T @ x if in_columns else x @ w)
        ((x - y) ** 2).sum().backward()
        optimizer.step()

    batch = [np.ones((24, width)) for width in (widths[0], widths[-1])]
    plan = capture_plan(step, *[table.T.copy() if in_columns else table for table in batch])
    assert plan.tiling.batch_size == 24
