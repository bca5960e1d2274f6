import re

import numpy as np
import pytest
from matplotlib import pyplot as plt

from examples import diffusion


def test_sampler_recovers_a_gaussian_from_its_exact_denoiser():
    mean, std, model = 0.3, 0.15, diffusion.Diffusion(4)

    def compute_posterior_mean(x, angle, labels):
        gain = np.cos(angle) * std**2 / ((np.cos(angle) * std) ** 2 + np.sin(angle) ** 2)
        return mean + gain * (x - np.cos(angle) * mean)

    vars(model)["unet"] = compute_posterior_mean
    samples = model.sample_images(np.zeros(50, int)).data[-1]
    assert samples.mean() == pytest.approx(mean, abs=0.01)
    assert 0.75 * std < samples.std() < std  # finite steps omit the variance of the estimate


def test_short_run_generates_recognisable_digits(tmp_path, capsys):
    diffusion.main(["--epochs", "8", "--width", "8", "--out", str(tmp_path)])
    plt.close("all")
    report = capsys.readouterr().out
    assert "back end: numpy" not in report and "back end: native" in report
    assert int(re.search(r"reads (\d+)%", report)[1]) > 30  # chance is 10%
    assert (tmp_path / "diffusion.png").read_bytes().startswith(b"\x89PNG")
