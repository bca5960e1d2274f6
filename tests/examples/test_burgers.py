import re

import numpy as np

from examples import burgers
from tinygrad_nn import Adam, Random, Tensor, manual_seed, train


def test_the_exact_solution_and_no_other_satisfies_the_equation():
    x, t = burgers.sample_points(Random(0), 200)
    assert burgers.compute_residual_loss(burgers.exact_solution, x, t).item() < 1e-12
    assert burgers.compute_residual_loss(lambda x, t: burgers.exact_solution(x, 1.1 * t), x, t).item() > 1e-3


def test_both_solutions_satisfy_initial_and_boundary_conditions():
    grid = np.linspace(0, 1, 7)[:, None]
    for u in (burgers.exact_solution, burgers.Velocity()):
        np.testing.assert_allclose(u(Tensor(grid), Tensor(0 * grid)).data, -np.sin(np.pi * grid), atol=1e-12)
        for edge in (-1, 1):
            np.testing.assert_allclose(u(Tensor(0 * grid + edge), Tensor(grid)).data, 0, atol=1e-12)


def test_compiled_step_resamples_its_points():
    losses = {}
    for backend in ("numpy", "native"):
        manual_seed(0)
        u, noise = burgers.Velocity(), Random()

        def cost(batch, u=u, noise=noise):
            return burgers.compute_residual_loss(u, *burgers.sample_points(noise, len(batch)))

        history = train(cost, None, (np.zeros(8),), Adam(u.parameters(), lr=0), epochs=5, backend=backend)
        losses[history.backend] = history.loss
    np.testing.assert_allclose(losses["native"], losses["numpy"], rtol=1e-9)
    assert len(set(losses["native"])) == 5  # lr=0, so only the points change


def test_a_short_run_reduces_the_error(tmp_path, capsys):
    untrained = burgers.compute_relative_error(burgers.Velocity())
    burgers.main(["--steps", "100", "--iterations", "20", "--points", "32", "--out", str(tmp_path / "new")])
    after_adam, after_lbfgs = map(float, re.findall(r"Relative error.*: (\S+)", capsys.readouterr().out))
    assert max(after_adam, after_lbfgs) < untrained and after_lbfgs != after_adam
    assert (tmp_path / "new" / "burgers.png").read_bytes().startswith(b"\x89PNG")
