"""Each lesson example runs, saves its figures at the printed paths, and reproduces its documented result."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot as plt

from examples import digits, digits_by_hand, planar, planar_held_out
from tinygrad_nn import SGD, accuracy, train

needs_compiler = pytest.mark.skipif(not find_spec("llvmlite"), reason="llvmlite is not installed")


@pytest.fixture
def run_example(tmp_path, capsys):
    def run_example(name, *arguments):
        import_module(f"examples.{name}").main([*arguments, "--out", str(tmp_path / "new" / "directory")])
        printed = capsys.readouterr().out
        saved = {Path(path) for path in re.findall("Saved (.*)", printed)}
        assert saved and saved == set(tmp_path.rglob("*.png"))
        return printed

    yield run_example
    plt.close("all")


def parse_numbers(printed, prefix):
    """The numbers in the rest of the first line that contains `prefix`."""
    rest = printed.split(prefix, 1)[1].splitlines()[0]
    return [float(text) for text in re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", rest)]


@pytest.mark.parametrize("name", ["digits", "digits_by_hand"])
def test_digits_examples_run_small(run_example, name):
    printed = run_example(name, "--seeds", "2", "--steps", "6")
    assert "seed 1" in printed and "backend" in printed
    assert 0 < parse_numbers(printed, "median test accuracy")[0] < 60  # six steps learn little


def test_planar_examples_run_small(run_example):
    *measured, published = parse_numbers(run_example("planar", "--steps", "3"), "\n  2 ")
    assert published == 87.06
    assert 40 < measured[-1] < published  # three steps do not reach it


def test_held_out_example_runs_small(run_example):
    assert "lasso 0.001" in run_example("planar_held_out", "--steps", "3")


def test_an_example_that_imports_another_runs_as_a_script(tmp_path):
    command = [sys.executable, "-W", "error", digits_by_hand.__file__, "--steps", "2"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "pictures" / "digits_by_hand.png").exists()


@pytest.mark.parametrize(
    "name",
    [
        "activations",
        "backpropagation",
        "initial_weights",
        "linear_layers",
        "neuron",
        "planar",
        "planar_held_out",
        "playground",
    ],
)
def test_help_can_be_printed_in_any_encoding(name, capsys):
    """On Windows, piped output is in a local code page."""
    with pytest.raises(SystemExit):
        import_module(f"examples.{name}").main(["--help"])
    assert (text := capsys.readouterr().out).isascii() and "usage" in text


def test_one_neuron_is_logistic_regression(run_example):
    printed = run_example("neuron", "--steps", "500")
    for ours, reference in [
        ("backward:", "by hand:"),
        ("gradient of the mean cost", "mean of each sample's gradient"),
        ("weights of the neuron", "logistic regression:"),
    ]:
        assert len(parse_numbers(printed, ours)) >= 2 and parse_numbers(printed, ours) == parse_numbers(
            printed, reference
        )


def test_autograd_matches_the_derivation(run_example):
    printed = run_example("backpropagation")
    differences = [float(text) for text in re.findall(r"differ by (\S+)", printed)]
    assert len(differences) == 7 and max(differences) < 1e-12
    assert "formula nan" in printed and parse_numbers(printed, "BCELoss")[0] < 1e-15


def test_only_a_nonlinear_activation_with_nonzero_derivative_learns_the_circles(run_example):
    printed = run_example("activations")
    score = {
        name: parse_numbers(printed, f"\n{name}")[0] for name in ("tanh", "relu", "sigmoid", "step", "linear")
    }
    assert min(score["tanh"], score["relu"]) > 99 > score["sigmoid"] > max(score["step"], score["linear"])


def test_equal_units_stay_equal_and_small_activations_vanish_with_depth(run_example):
    printed = run_example("initial_weights", "--steps", "300")
    rows = [line[11:].replace("%", "").split()[:4] for line in printed.splitlines()[1:6]]
    assert re.findall(r"^(.*?):.*(copies|vanishing)", printed, re.MULTILINE) == [
        ("all zero, depth 1", "copies"),
        ("all 0.5, depth 1", "copies"),
        ("scale 0.01, depth 6", "vanishing"),
    ]
    _, signal, distinct, score = np.array(rows, float).T
    assert distinct.tolist() == [1, 1, 8, 8, 8]
    assert signal[3] < 1e-6 * signal[2] and score[3] < 90 < score[4]


def test_linear_layers_collapse(run_example):
    printed = run_example("linear_layers", "--steps", "150")
    assert parse_numbers(printed, "differ by")[0] < 1e-5
    assert (
        parse_numbers(printed, "three linear layers")[1] < 90 < parse_numbers(printed, "with tanh between")[1]
    )


def test_regression_needs_a_linear_output(run_example):
    printed = run_example("regression", "--steps", "500")
    assert (
        parse_numbers(printed, "no activation")[0]
        < 0.5
        < 1
        < min(parse_numbers(printed, "sigmoid") + parse_numbers(printed, "relu"))
    )


@pytest.mark.parametrize(
    ("set_index", "hidden", "published", "chaotic"),
    [
        (0, 4, 56.08, False),
        (1, 4, 100.0, False),
        (3, 4, 100.0, False),
        (2, 1, 79.22, False),
        (2, 2, 85.49, True),
        (2, 3, 85.49, False),
        (2, 4, 87.06, True),
        (2, 5, 87.84, False),
        (2, 10, 90.59, True),
        (2, 15, 90.59, True),
        (2, 20, 90.59, True),
    ],
)
@needs_compiler
def test_published_planar_accuracies_are_reproduced(set_index, hidden, published, chaotic):
    X, y = planar.planar_sets()[set_index]
    model, history = planar.fit(X, y, hidden)
    assert history.backend == "native" and np.isfinite(history.loss).all()
    assert round(100 * accuracy(model.predict(X), y), 2) == pytest.approx(published, abs=2 if chaotic else 0)


def test_ridge_shrinks_lasso_sparsifies_and_batching_changes_the_weights():
    def train_weights(name):
        model, history = planar_held_out.fit(20, 2000, **planar_held_out.TRAINING_VARIANTS[name])
        assert len(history.loss) == 2000
        return np.concatenate([model[0].weight.data.ravel(), model[1].weight.data.ravel()])

    plain, ridge, lasso, batched = map(
        train_weights, ["plain", "ridge 0.001", "lasso 0.001", "batches of 32"]
    )
    assert np.linalg.norm(ridge) < np.linalg.norm(plain)
    assert np.sum(abs(lasso) < 0.01) > np.sum(abs(plain) < 0.01)
    assert not np.allclose(batched, plain)


@needs_compiler
def test_the_digits_with_layers_reach_93_percent_in_compiled_code():
    scores = []
    for seed in range(10):
        X_train, X_test, Y_train, Y_test = digits.split_digits(seed)
        model, history = digits.fit(X_train, Y_train, seed)
        assert history.backend == "native" and len(history.loss) == 2000
        scores.append(accuracy(model.predict(X_test), Y_test))
    assert np.median(scores) >= 0.93


def test_the_hand_written_cost_is_the_textbook_one_without_its_overflow():
    overflows = 0
    for seed in range(10):
        X, _, Y, _ = digits.split_digits(seed)
        params = digits_by_hand.make_initial_parameters(seed)
        costs = [
            cost(params, X.T / 16, Y.T).item() for cost in (digits_by_hand.cost, digits_by_hand.textbook_cost)
        ]
        assert costs[0] == pytest.approx(costs[1], rel=1e-5)
        overflows += not np.isfinite(digits_by_hand.textbook_cost(params, X.T, Y.T).item())
        costs_by_step = digits_by_hand.run_gradient_descent(params, X.T, Y.T, 11)
        assert costs_by_step[10] < costs_by_step[0] < np.inf
    assert overflows


@needs_compiler
def test_the_hand_written_loop_takes_the_steps_of_train_which_reach_95_percent():
    """Ten full runs of the loop are slow, so `train` replaces it after a check that their steps agree."""

    def fit_with_train(seed, X, Y, steps):
        params = digits_by_hand.make_initial_parameters(seed)
        train(
            lambda x, y: digits_by_hand.cost(params, x.T, y.T),
            None,
            (X, Y),
            SGD(params, lr=0.1),
            epochs=steps,
        )
        return params

    scores = []
    for seed in range(10):
        X_train, X_test, Y_train, Y_test = digits.split_digits(seed)
        looped = digits_by_hand.make_initial_parameters(seed)
        digits_by_hand.run_gradient_descent(looped, X_train.T, Y_train.T, 5)
        for p, q in zip(looped, fit_with_train(seed, X_train, Y_train, 5), strict=True):
            np.testing.assert_allclose(p.data, q.data, atol=1e-4)
        outputs = digits_by_hand.model(fit_with_train(seed, X_train, Y_train, 3000), X_test.T)
        scores.append(accuracy(outputs, Y_test.T, axis=0))
    assert np.median(scores) >= 0.95
