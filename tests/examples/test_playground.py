"""The playground's widgets control its network, and no combination of settings raises."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from matplotlib.backend_bases import MouseEvent

from examples import playground
from examples.playground import (
    ACTIVATIONS,
    BATCH_SIZES,
    DATASETS,
    FEATURES,
    LEARNING_RATES,
    NOISE_LEVELS,
    PENALTIES,
    STRENGTHS,
    Experiment,
    Settings,
    Window,
)


@pytest.fixture
def window(monkeypatch):
    window = Window(Settings())
    monkeypatch.setattr(window.figure.canvas, "draw_idle", lambda: None)  # Agg would draw synchronously
    window.figure.canvas.draw()
    yield window
    plt.close("all")


def click(window, name):
    canvas, box = window.figure.canvas, window.controls[name].ax.bbox
    for action in "button_press_event", "button_release_event":
        canvas.callbacks.process(action, MouseEvent(action, canvas, *(box.p0 + box.p1) / 2, button=1))


def test_default_settings_learn_the_circles():
    experiment = Experiment(Settings(), 0)
    experiment.train_steps(600)
    assert min(experiment.scores) > 0.99 and not experiment.advice
    assert not np.isin(experiment.held_out[0], experiment.training[0]).any()


@pytest.mark.parametrize(
    "chosen",
    [
        Settings("XOR", (), learning_rate=1, features=("x₁x₂",)),
        Settings("spiral", (8,), learning_rate=0.3, features=tuple(FEATURES)),
    ],
)
def test_features_make_xor_and_the_spiral_easy(chosen):
    experiment = Experiment(chosen, 0)
    experiment.train_steps(800)
    assert min(experiment.scores) > 0.95 and not experiment.advice


def test_noise_has_its_standard_deviation():
    clean, noisy = (Experiment(Settings("spiral", noise=noise), 0).training[0] for noise in (0, 0.3))
    assert clean.std() == pytest.approx(1, abs=0.02) and (noisy - clean).std() == pytest.approx(0.3, rel=0.1)


def test_visible_sliders_are_named_as_the_columns_of_the_diagram(window):
    sliders = [window.controls[name] for name in playground.LAYERS]
    for layer_count in range(4):
        window.controls["layers"].set_val(layer_count)
        names = [slider.label.get_text() for slider in sliders if slider.ax.get_visible()]
        assert names == [label.get_text() for label in window.units.get_xticklabels()[1:-1]]
        assert len(names) == layer_count


def test_loss_axis_contains_every_loss(window):
    window.change_settings(activation="none", learning_rate=10)
    window.advance_frame()
    losses, (low, high) = np.array(window.experiment.curve)[:, 1:], window.losses.get_ylim()
    assert low <= losses.min() and 10 < losses.max() <= high
    assert np.array_equal(window.lines[0].get_ydata(), losses[:, 0])


def test_controls_update_the_experiment(window):
    window.advance_frame()
    window.controls["learning rate"].set_val(LEARNING_RATES.index(1))
    window.controls["penalty"].set_active(1)
    window.advance_frame()
    assert (window.experiment.steps, window.experiment.optimizer.lr) == (10, 1)
    window.controls["batch size"].set_val(BATCH_SIZES.index(10))
    assert window.experiment.steps == len(window.experiment.sample_batch()[0]) == 10
    window.controls["layers"].set_val(3)
    window.controls["layer 2"].set_val(4)
    window.controls["data"].set_active(3)
    window.controls["noise"].set_val(NOISE_LEVELS.index(0.2))
    for index in 0, 1, 4:  # the second would leave no feature
        window.controls["features"].set_active(index)
    assert [layer.weight.shape for layer in window.experiment.model] == [(4, 2), (2, 4), (5, 2), (1, 5)]
    assert window.experiment.settings == Settings(
        "moons",
        (4, 2, 5),
        learning_rate=1,
        penalty="ridge",
        batch_size=10,
        noise=0.2,
        features=("x₂", "x₁x₂"),
    )
    click(window, "step")
    window.advance_frame()
    assert window.experiment.steps == 1
    click(window, "pause")
    window.advance_frame()
    assert window.experiment.steps == 6
    click(window, "restart")
    assert window.experiment.steps == 0


def test_blitted_redraw_equals_a_full_redraw(window):
    canvas = window.figure.canvas
    before = np.array(canvas.buffer_rgba())
    window.figure.savefig(BytesIO(), dpi=20)  # saving must not overwrite the cached background
    canvas.draw()
    window.advance_frame()
    blitted = np.array(canvas.buffer_rgba())
    canvas.draw()
    assert (blitted == np.array(canvas.buffer_rgba())).all() and (blitted != before).any()


def test_divergence_is_reported_and_a_lower_learning_rate_restarts(window):
    window.change_settings(activation="none", learning_rate=100, penalty="ridge", strength=0.1)
    for _ in range(10):
        window.advance_frame()
    assert "diverged" in window.advice.get_text()
    window.controls["learning rate"].set_val(LEARNING_RATES.index(0.1))
    window.advance_frame()
    assert window.experiment.steps == 5 and not window.advice.get_text()


@settings(max_examples=12)
@given(
    st.builds(
        Settings,
        st.sampled_from(DATASETS),
        st.lists(st.integers(1, 8), max_size=3).map(tuple),
        *map(st.sampled_from, [list(ACTIVATIONS), LEARNING_RATES[::-1], list(PENALTIES), STRENGTHS[::-1]]),
        *map(st.sampled_from, [BATCH_SIZES, NOISE_LEVELS]),
        st.lists(st.sampled_from(list(FEATURES)), min_size=1, unique=True).map(tuple),
    )
)
def test_any_settings_run_or_say_that_they_diverged(sampled_settings):
    experiment = Experiment(sampled_settings, 0)
    experiment.train_steps(100)
    assert experiment.steps == 100 or "diverged" in experiment.advice
    assert all(
        np.isfinite(array).all() for array in experiment.compute_layer_outputs(experiment.datasets[1][0])
    )


def test_missing_display_is_reported(capsys):
    with pytest.raises(SystemExit):
        playground.main([])
    plt.close("all")
    assert "cannot open a window" in capsys.readouterr().err


@pytest.mark.skipif(not (shutil.which("xvfb-run") and find_spec("_tkinter")), reason="needs Xvfb and tkinter")
def test_it_redraws_in_a_real_window():
    command = ["xvfb-run", "-a", sys.executable, playground.__file__, "--measure", "1"]
    process = subprocess.run(
        command, env=os.environ | {"MPLBACKEND": "TkAgg"}, capture_output=True, text=True
    )
    assert "Traceback" not in process.stderr and float(process.stdout.split()[0]) > 0
