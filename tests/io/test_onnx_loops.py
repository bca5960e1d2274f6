"""`scan` is exported as `Scan`, and `while_loop` as `Loop`."""

import numpy as np
import pytest

import tinygrad_nn as nn
from tests.io.onnx_sessions import (
    assert_session_fails,
    assert_session_matches,
    draw_floats,
    export_session,
    get_op_types,
)

CELL, TABLE = nn.Dense(2, 2, nn.sigmoid, rng=0), nn.Embedding(5, 2, rng=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def run_cell(x, reverse=False):
    def step(carry, row):
        state = CELL(row + carry["state"]) - row.mean(0)
        return {"state": state, "count": carry["count"] + 1}, (state * carry["count"], state[:, 0] > 0)

    init = {"state": np.zeros_like(x[:, 0]), "count": 0}
    carry, outputs = nn.scan(step, init, x.swapaxes(0, 1), reverse=reverse)
    return carry["state"], carry["count"], *outputs


def run_nested_scans(x):
    def step(total, row):
        return nn.scan(lambda state, _: (np.tanh(state + row), None), total, length=3)[0], None

    return nn.scan(step, x[:, -1], x.swapaxes(0, 1))[0]


def halve_until_small(x):
    return nn.while_loop(lambda y: (y * y).sum() > 3, lambda y: np.tanh(y) * 0.8, x, max_steps=50)


MODELS = {
    "pytrees": (run_cell, "Scan"),
    "reverse": (lambda x: run_cell(x, reverse=True), "Scan"),
    "nested": (run_nested_scans, "Scan"),
    "no sequence": (lambda x: nn.scan(lambda y, _: (CELL(y), y), x, length=4), "Scan"),
    "derivative": (nn.grad(lambda x: (run_cell(x)[2] ** 2).mean()), "Scan"),
    "mapped": (nn.vmap(lambda x: nn.scan(lambda y, row: (np.sin(y) + row, y), x[0], x)[1]), "Scan"),
    "while_loop": (halve_until_small, "Loop"),
    "derivative of while_loop": (nn.grad(lambda x: (halve_until_small(x) ** 2).sum()), "Loop"),
}


@pytest.mark.parametrize("name", MODELS)
def test_loops_at_other_shapes(path, name):
    model, op_type = MODELS[name]
    session = export_session(model, draw_floats(2, 5, 2), path)
    assert op_type in get_op_types(path)
    for batch_size, step_count in [(1, 1), (3, 2), (2, 23)]:
        assert_session_matches(session, model, draw_floats(batch_size, step_count, 2))


def test_a_check_in_the_body_fails_the_run(path):
    def model(tokens):
        return nn.scan(lambda total, row: (total + TABLE(row), None), TABLE(tokens[:, 0]), tokens.T)[0]

    session = export_session(model, np.ones((1, 3), int), path)
    assert_session_matches(session, model, np.array([[0, 4, 2, 1]]))
    assert_session_fails(session, np.array([[0, 4, -1, 1]]))


def test_exceeding_max_steps_fails_the_run(path):
    session = export_session(
        lambda x: nn.while_loop(lambda y: y.sum() < 8, lambda y: 2 * y, x, 3), [[4.0]], path
    )
    assert session.run(None, {"input": np.array([[1.0]])})[0].tolist() == [[8]]
    assert_session_fails(session, np.array([[0.9]]))


def test_a_body_that_reads_the_batch_length_is_rejected(path):
    def model(x):
        return nn.scan(lambda y, _: (-y if len(y) > 5000 else y + 1, None), x, length=3)[0]

    with pytest.raises(ValueError, match="reads the batch length"):
        nn.export_onnx(model, draw_floats(2, 3), path)


def test_a_body_that_slices_the_batch_is_rejected(path):
    def model(x):
        return nn.scan(lambda y, _: (y + y[:3].sum(), None), x, length=3)[0]

    with pytest.raises(ValueError, match="slices the batch axis"):
        nn.export_onnx(model, draw_floats(4, 3), path)
