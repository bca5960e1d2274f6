"""The lessons' notebooks run in a real kernel, and their checks grade correct and incorrect answers."""

import copy
import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[2] / "examples"
PLANAR, DIGITS = "lesson_1_planar.ipynb", "lesson_2_digits.ipynb"
STEP = "cost = loss(model(X), y); cost.backward(); optimizer.step(); return cost"

# For each exercise, pairs of (replacements for each `...` or for other text, expected feedback).
ANSWERS = {
    PLANAR: {
        "tanh_derivative": [
            (["1 - a**2"], "Right."),
            (["1 - np.tanh(a) ** 2"], "do not apply tanh again"),
            (["a * (1 - a)"], "other values"),
            (["None"], "return"),
        ],
        "forward": [
            (["tanh(W1 @ X + b1)", "sigmoid(W2 @ A1 + b2)"], "Right."),
            (["np.tanh(W1 @ X + b1)", "1 / (1 + np.exp(-W2 @ A1 - b2))"], "Right."),
            (["tanh(W1 @ X) + b1", "sigmoid(W2 @ A1 + b2)"], "A1 has other values"),
            (["tanh(W1 @ X + b1)", "tanh(W2 @ A1 + b2)"], "A2 has other values"),
            (["tanh(W1 * X + b1)", "A1"], "raised ValueError"),
        ],
        "cost": [
            (["-np.mean(Y * np.log(A2) + (1 - Y) * np.log(1 - A2))"], "Right."),
            (["np.mean(Y * np.log(A2) + (1 - Y) * np.log(1 - A2))"], "sign"),
            (["-np.sum(Y * np.log(A2) + (1 - Y) * np.log(1 - A2))"], "Take the mean"),
            (["-np.mean(Y * np.log(A2))"], "other values"),
            (["-np.log(A2)"], "should have shape ()"),
        ],
        "hidden_error": [(["W2.T @ dZ2 * (1 - A1**2)"], "Right."), (["W2.T @ dZ2"], "through tanh")],
        "weight_gradient": [(["dZ1 @ X.T / X.shape[1]"], "Right."), (["dZ1 @ X.T"], "Divide")],
        "circles": [({"hidden = 1": "hidden = 4"}, "Right."), ({"hidden = 1": "hidden = 2"}, "goal is 98%")],
        "ridge": [
            (["sum((W**2).sum() for W in weights)"], "Right."),
            (["sum(abs(W).sum() for W in weights)"], "lasso"),
            (["sum((W.data**2).sum() for W in weights)"], "no gradient"),
        ],
    },
    DIGITS: {
        "logistic": [(["1 / (1 + np.exp(-z))"], "Right."), (["1 / (1 + np.exp(z))"], "sign of z")],
        "neuron_gradient": [
            (["(a - y) * x"], "Right."),
            (["(y - a) * x"], "negative gradient"),
            (["(a - 1) * x"], "other values"),
        ],
        "training_step": [
            ({"return ...": f"optimizer.zero_grad(); {STEP}"}, "Right."),
            ({"return ...": STEP}, "zero_grad"),
            (["loss(model(X), y)"], "Call backward"),
        ],
        "collapse": [(["W2 @ W1", "W2 @ b1 + b2"], "Right."), (["W2 @ W1", "b2"], "when x is 0")],
        "parameter_count": [(["1775"], "Right."), (["1730"], "biases"), (["'many'"], "raised")],
        "fix_network": [
            (
                {"normal(0.001)": "he_normal", "import normal": "import he_normal", "sigmoid": "relu"},
                "Right.",
            ),
            ({"sigmoid": "relu"}, "goal is 93%"),
        ],
    },
}


def fill_in_answer(cell, answer):
    cell = copy.deepcopy(cell)
    for old, new in answer.items() if isinstance(answer, dict) else [("...", text) for text in answer]:
        assert old in cell.source
        cell.source = cell.source.replace(old, new, 1 if old == "..." else -1)
    return cell


def execute_notebook(name):
    """The notebook as a student first runs it, and then each exercise again with each answer."""
    notebook = nbformat.read(EXAMPLES / name, 4)
    nbformat.validate(notebook)
    blank = list(notebook.cells)
    exercises = {cell.id: cell for cell in blank if "exercise" in cell.metadata.get("tags", [])}
    assert list(exercises) == list(ANSWERS[name]) and not any(cell.get("outputs") for cell in blank)
    attempts = {
        key: [fill_in_answer(cell, answer) for answer, _ in ANSWERS[name][key]]
        for key, cell in exercises.items()
    }
    notebook.cells += [cell for cells in attempts.values() for cell in cells]
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
    environment.pop("MPLBACKEND", None)
    NotebookClient(notebook, timeout=300).execute(cwd=EXAMPLES, env=environment)
    return blank, attempts


def get_stream_text(cell, stream="stdout"):
    return "".join(output.text for output in cell.get("outputs", []) if output.get("name") == stream)


def get_display_data(cells, mime_type):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return [output.data[mime_type] for output in outputs if mime_type in output.get("data", {})]


@pytest.mark.parametrize("name", ANSWERS)
def test_notebook_runs_without_warnings_and_exercises_grade_answers(name):
    blank, attempts = execute_notebook(name)
    assert [text for cell in blank if (text := get_stream_text(cell, "stderr"))] == []
    for cell in blank:
        if cell.id in attempts:
            assert get_stream_text(cell).startswith("Not answered" if "..." in cell.source else "Not yet"), (
                cell.id
            )
    for key, cells in attempts.items():
        for cell, (_, expected_feedback) in zip(cells, ANSWERS[name][key], strict=True):
            assert expected_feedback in get_stream_text(cell) and (
                expected_feedback == "Right."
            ) != get_stream_text(cell).startswith("Not yet")

    assert any("100%|" in get_stream_text(cell) for cell in blank)  # the progress bar is on stdout
    assert len(get_display_data(blank, "image/png")) >= 6
    text, html = (
        "\n".join(get_display_data(blank, "text/plain")),
        "\n".join(get_display_data(blank, "text/html")),
    )
    assert "requires_grad=True" in text and " object at 0x" not in text
    if name == PLANAR:
        assert '<img src="data:image/gif' in html
    else:
        assert "learnt next to nothing" in text
        assert "<table>" in html and "copies" in html and "vanishing" in html
