import re

import numpy as np
from matplotlib import pyplot as plt
from scipy import integrate, special, stats

from examples import vae
from tinygrad_nn import Adam, manual_seed, train


def test_cost_is_the_negative_evidence_lower_bound():
    model, x = vae.VAE(1), np.random.default_rng(0).random((1, vae.PIXELS))
    mean, log_std = model.encoder.predict(x)[0]
    posterior, codes = (
        stats.norm(mean, np.exp(log_std)),
        mean + np.exp(log_std) * np.linspace(-7, 7, 401),
    )
    p = special.expit(model.decoder.predict(codes[:, None]).astype(float))
    joint = np.sum(x * np.log(p) + (1 - x) * np.log1p(-p), axis=1) + stats.norm.logpdf(codes)
    bound = integrate.trapezoid(posterior.pdf(codes) * (joint - posterior.logpdf(codes)), codes)
    costs = model.predict(x.repeat(4000, axis=0))
    assert abs(costs.mean() + bound) < 5 * stats.sem(costs) < 0.1


def test_the_step_compiles_and_agrees_with_numpy():
    losses, x = {}, np.random.default_rng(0).random((8, vae.PIXELS), np.float32)
    for backend in ("numpy", "native"):
        manual_seed(0)
        model = vae.VAE(2)
        history = train(model, np.mean, (x,), Adam(model.parameters()), epochs=5, backend=backend)
        losses[history.backend] = history.loss
    np.testing.assert_allclose(losses["native"], losses["numpy"], rtol=1e-4)


def test_short_run_outperforms_the_mean_image(tmp_path, capsys):
    vae.main(["--epochs", "30", "--out", str(tmp_path / "new")])
    plt.close("all")
    cost, baseline = map(float, re.findall(r"\d+\.\d+", re.search("Test cost.*", capsys.readouterr().out)[0]))
    assert cost < baseline - 1
    assert (tmp_path / "new" / "vae.png").read_bytes().startswith(b"\x89PNG")
