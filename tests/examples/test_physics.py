import re

import numpy as np
import pytest

from examples import physics
from tinygrad_nn import Adam, Tensor, train


def test_the_exact_solution_and_no_other_satisfies_the_equation():
    t = Tensor(np.linspace(0, physics.DURATION, 9)[:, None])
    assert physics.violation(physics.exact_solution, t).item() < 1e-25
    assert physics.violation(lambda t: physics.exact_solution(1.01 * t), t).item() > 1e-3


@pytest.mark.parametrize("u", [physics.exact_solution, physics.Position(4)])
def test_initial_conditions_hold(u):
    start = Tensor([[0.0]])
    assert u(start).item() == 1
    assert physics.derivative(u)(start).item() == pytest.approx(0, abs=1e-15)


def test_the_step_compiles_and_agrees_with_numpy():
    pytest.importorskip("llvmlite")
    losses = {}
    for backend in ("numpy", "native"):
        physics.manual_seed(0)
        u, times = physics.Position(4), np.linspace(0, 4, 8, dtype=np.float32)[:, None]
        optimizer = Adam(u.parameters(), lr=0.01)
        history = train(
            lambda t, u=u: physics.violation(u, t), None, (times,), optimizer, epochs=5, backend=backend
        )
        losses[history.backend] = history.loss
    np.testing.assert_allclose(losses["native"], losses["numpy"], rtol=1e-4)


def test_a_short_run_learns_the_solution(tmp_path, capsys):
    physics.main(["--steps", "4000", "--points", "32", "--out", str(tmp_path / "new")])
    printed = capsys.readouterr().out
    # The solution swings between 1 and -0.66, and an untrained network is off by more than 1.
    assert float(re.search(r"exact solution: (\S+)", printed)[1]) < 0.1
    assert "Back end: native" in printed
    assert str(tmp_path / "new" / "physics.png") in printed
    assert (tmp_path / "new" / "physics.png").read_bytes().startswith(b"\x89PNG")
