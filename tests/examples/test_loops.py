"""The two examples of loops, and the costs of the loop benchmarks."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import integrate, special, stats

from examples import bayesian_network, neural_ode
from examples.benchmarks import loops
from tests.transforms.random_loops import scan_in_python
from tinygrad_nn import Random, grad, sigmoid
from tinygrad_nn.autograd.tree_util import tree_leaves


def test_the_adaptive_solver_matches_scipy():
    start, times = np.float32([[2, -1]]), np.linspace(0, 5, 4, dtype=np.float32)
    solution, step_counts = neural_ode.solve_ode(neural_ode.apply_van_der_pol, start, times, 1e-6)
    expected = integrate.solve_ivp(
        lambda t, y: neural_ode.apply_van_der_pol(y[None])[0], (0, 5), start[0], t_eval=times[1:], rtol=1e-9
    )
    np.testing.assert_allclose(solution.data[:, 0], expected.y.T, atol=1e-4)
    assert len(set(step_counts.data)) > 1


def test_the_neural_ode_compiles_and_learns(tmp_path, capsys):
    neural_ode.main(["--steps", "150", "--out", str(tmp_path)])
    report = capsys.readouterr().out
    first, last = map(float, re.search(r"Loss: (\S+) at first, (\S+) at last", report).groups())
    assert "Back end: native" in report and last < first / 10
    assert (tmp_path / "neural_ode.png").exists()


def test_hmc_samples_a_normal_distribution_and_rejects_divergent_trajectories():
    deviations = np.array([1.0, 0.1])  # leapfrog steps above 0.2 are unstable
    chain = bayesian_network.sample_chain(
        lambda w: np.sum((w / deviations) ** 2) / 2, np.zeros(2), 0.15, 4000, Random(0)
    )
    samples, is_accepted, is_divergent = (result.data for result in chain)
    np.testing.assert_allclose(samples.std(0), deviations, rtol=0.1)
    assert is_divergent.mean() == pytest.approx((1.8 - 0.2 / 0.15) / 1.6, abs=0.05)
    assert not (is_accepted & is_divergent).any()


def test_the_bayesian_network_finds_the_noise_level(tmp_path, capsys):
    bayesian_network.main(["--samples", "300", "--out", str(tmp_path)])
    assert 0.07 < float(re.search(r"noise: (\S+)", capsys.readouterr().out)[1]) < 0.15
    assert (tmp_path / "bayesian_network.png").exists()


@pytest.mark.parametrize("name", ["RK4", "cell", "Kalman"])
def test_a_benchmark_has_the_gradient_of_its_python_loop(name):
    (case,) = [case for title, case in loops.make_cases(0.5).items() if name in title]
    if name == "RK4":
        case = case._replace(cost=partial(loops.compute_rk4_cost, step_count=5))
    lib = SimpleNamespace(xp=np, scan=scan_in_python, sigmoid=sigmoid)
    expected = tree_leaves(grad(partial(case.cost, lib))(*case.arguments))
    for actual, reference in zip(loops.prepare_ours(case)(), expected, strict=True):
        np.testing.assert_allclose(actual, reference.data, atol=1e-4 * np.abs(reference.data).max())


def test_the_count_cost_is_the_negative_binomial_likelihood():
    *_, (_, (params, x, counts)) = loops.make_cases(0.1).values()
    dispersion, mean = np.exp(params[-1]), np.exp(x @ params[:-1])
    expected = -stats.nbinom.logpmf(counts, dispersion, dispersion / (dispersion + mean)).mean()
    lib = SimpleNamespace(xp=np, gammaln=special.gammaln)
    assert loops.compute_count_cost(lib, params, x, counts) == pytest.approx(expected, rel=1e-5)
