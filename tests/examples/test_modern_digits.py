import re

import numpy as np
import pytest
from sklearn.datasets import load_digits

from examples import modern_digits
from examples.modern_digits import Recipe, sample_distortion


def test_a_short_run_learns_and_saves_a_figure(tmp_path, capsys):
    modern_digits.main(["--seeds", "1", "--epochs", "2", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert float(re.search(r"median test accuracy: (\S+)%", printed)[1]) > 95
    assert "backend" in printed and str(tmp_path / "modern_digits.png") in printed
    assert (tmp_path / "modern_digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("validate", [False, True])
def test_scored_and_test_samples_do_not_leak_into_training(validate, tmp_path, monkeypatch):
    fit, recorded = modern_digits.fit, {}

    def to_sample_set(X):
        return {row.tobytes() for row in X}

    def recording_fit(X, y, recipe, seed):
        model, history = fit(X, y, Recipe(copies=0, epochs=1), seed)
        recorded["trained"], predict = to_sample_set(X), model.predict

        def recording_predict(X):
            recorded["scored"] = to_sample_set(X)
            return predict(X)

        model.predict = recording_predict
        return model, history

    monkeypatch.setattr(modern_digits, "fit", recording_fit)
    modern_digits.main(["--seeds", "1", "--out", str(tmp_path), *["--validate"] * validate])
    X, y = load_digits(return_X_y=True)
    test_samples = to_sample_set(modern_digits.split_data(X.astype(np.float32) / 16, y, 0)[1])
    assert recorded["trained"].isdisjoint(recorded["scored"] | test_samples)
    assert recorded["scored"].isdisjoint(test_samples) if validate else recorded["scored"] == test_samples


def test_shift_interpolates_and_preserves_total_intensity():
    rng, image = np.random.default_rng(0), np.pad(np.ones((2, 2)), 3).ravel()
    np.testing.assert_array_equal(sample_distortion(Recipe(shift=0, warp=0), rng), np.eye(64))
    moved = image @ sample_distortion(Recipe(warp=0), rng)
    assert moved.sum() == pytest.approx(4) and np.count_nonzero(moved) == 9
