"""Solve a differential equation with a network, which is given the equation and no solution.

A mass on a damped spring is released from u = 1:

    u'' + 2 DAMPING u' + FREQUENCY^2 u = 0,    u(0) = 1,    u'(0) = 0.

The loss is the mean squared residual of that equation. Training therefore differentiates a function
that already contains second derivatives.

    python examples/physics.py
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tinygrad_nn import Adam, Dense, Module, Sequential, cosine_schedule, grad, manual_seed, tanh, train

DAMPING, FREQUENCY, DURATION = 0.4, 3.0, 4.0


def exact_solution(t: Any) -> Any:
    damped_frequency = np.sqrt(FREQUENCY**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (
        np.cos(damped_frequency * t) + DAMPING / damped_frequency * np.sin(damped_frequency * t)
    )


class Position(Module):
    """u(t) = 1 + tanh²(t) · network(t), which satisfies the initial conditions for any weights."""

    def __init__(self, width: int) -> None:
        self.network = Sequential(Dense(1, width, tanh), Dense(width, width, tanh), Dense(width, 1))

    def forward(self, t: Any) -> Any:
        return 1 + tanh(t) ** 2 * self.network(t - DURATION / 2)


def derivative(f: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """t ↦ f'(t) for a column of times. Samples are independent, so one gradient of a sum suffices."""
    return grad(lambda t: f(t).sum())


def violation(u: Callable[[Any], Any], t: Any) -> Any:
    """The mean squared residual, which is the left side of the equation."""
    velocity = derivative(u)
    acceleration = derivative(velocity)
    return np.mean((acceleration(t) + 2 * DAMPING * velocity(t) + FREQUENCY**2 * u(t)) ** 2)


def plot_solution(path: Path, t: Any, predicted: Any, losses: Sequence[float]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    solution_ax, loss_ax = figure.subplots(1, 2)
    solution_ax.plot(t, exact_solution(t), color="0.75", linewidth=5, label="exact")
    solution_ax.plot(t, predicted, label="network")
    solution_ax.set(title="A damped spring", xlabel="time", ylabel="position")
    solution_ax.legend()
    loss_ax.semilogy(losses)
    loss_ax.set(title="Violation of the equation", xlabel="step", ylabel="mean square")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=4000, help="steps of Adam")
    parser.add_argument("--points", type=int, default=64, help="number of collocation points")
    parser.add_argument("--width", type=int, default=16, help="units in each hidden layer")
    parser.add_argument("--seed", type=int, default=0, help="seed of the initial weights")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    manual_seed(args.seed)
    u = Position(args.width)
    times = np.linspace(0, DURATION, args.points, dtype=np.float32)[:, None]
    optimizer = Adam(u.parameters(), lr=cosine_schedule(0.02, args.steps))
    # With no loss function, `train` minimises what the first argument returns.
    history = train(lambda t: violation(u, t), None, (times,), optimizer, epochs=args.steps)

    t = np.linspace(0, DURATION, 401, dtype=np.float32)[:, None]
    predicted = u.predict(t)
    print(f"Back end: {history.backend} ({history.backend_reason})")
    print(f"Violation of the equation: {history.loss[0]:.3g} at first, {history.loss[-1]:.3g} at last")
    print(f"Largest error against the exact solution: {np.abs(predicted - exact_solution(t)).max():.2e}")
    plot_solution(args.out / "physics.png", t, predicted, history.loss)
    print(f"Saved {args.out / 'physics.png'}")


if __name__ == "__main__":
    main()
