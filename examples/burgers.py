"""Solve Burgers' equation, in which a sine wave steepens into a shock, with a network and no data.

    u_t + u u_x = viscosity u_xx,    u(x, 0) = -sin(pi x),    u(-1, t) = u(1, t) = 0,    t from 0 to 1.

Adam trains on new random collocation points at every step. L-BFGS then fine-tunes on a fixed set.

    python examples/burgers.py
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tinygrad_nn import (
    Adam,
    Dense,
    Module,
    Random,
    Sequential,
    cosine_schedule,
    grad,
    jit,
    manual_seed,
    minimize,
    tanh,
)

VISCOSITY = 0.01 / np.pi
WIDTH = 20


def exact_solution(x: Any, t: Any) -> Any:
    """The Cole–Hopf solution for columns x and t, with its two integrals done by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    angle = np.pi * (x - np.sqrt(4 * VISCOSITY * t) * nodes)
    kernel = weights * np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY))
    return -np.sum(np.sin(angle) * kernel, axis=1, keepdims=True) / np.sum(kernel, axis=1, keepdims=True)


class Velocity(Module):
    """u = -sin(πx) + t (1 - x²) · network(x, t), which satisfies the initial and boundary conditions."""

    def __init__(self) -> None:
        hidden = [Dense(inputs, WIDTH, tanh, dtype=np.float64) for inputs in (2, WIDTH, WIDTH, WIDTH)]
        self.network = Sequential(*hidden, Dense(WIDTH, 1, dtype=np.float64))

    def forward(self, x: Any, t: Any) -> Any:
        return t * (1 - x**2) * self.network(np.hstack([x, 2 * t - 1])) - np.sin(np.pi * x)


def compute_residual_loss(u: Callable[[Any, Any], Any], x: Any, t: Any) -> Any:
    """The mean squared residual. Samples are independent, so the gradient of a sum has each derivative."""
    u_x = grad(lambda x: u(x, t).sum())
    u_xx = grad(lambda x: u_x(x).sum())
    u_t = grad(lambda t: u(x, t).sum())
    return np.mean((u_t(t) + u(x, t) * u_x(x) - VISCOSITY * u_xx(x)) ** 2)


def sample_points(noise: Random, count: int) -> tuple[Any, Any]:
    """Columns x and t."""
    return noise.uniform(-1, 1, (count, 1)), noise.random((count, 1))


def compute_relative_error(u: Velocity) -> float:
    x, t = (grid.reshape(-1, 1) for grid in np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101)))
    expected = exact_solution(x, t)
    return float(np.linalg.norm(u.predict(x, t) - expected) / np.linalg.norm(expected))


def plot_solution(path: Path, u: Velocity) -> None:
    figure, x = Figure(figsize=(10, 3.5), layout="constrained"), np.linspace(-1, 1, 801)[:, None]
    for ax, time in zip(figure.subplots(1, 3, sharey=True), (0.25, 0.5, 1.0), strict=True):
        t = np.full_like(x, time)
        ax.plot(x, exact_solution(x, t), color="0.75", linewidth=5, label="exact")
        ax.plot(x, u.predict(x, t), label="network")
        ax.set(title=f"t = {time}", xlabel="x")
    ax.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000, help="steps of Adam")
    parser.add_argument("--iterations", type=int, default=1000, help="iterations of L-BFGS")
    parser.add_argument(
        "--points", type=int, default=256, help="collocation points per step; L-BFGS gets 20 times as many"
    )
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights and the points")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if min(args.steps, args.iterations, args.points) < 1:
        parser.error("--steps, --iterations and --points must be at least 1")

    manual_seed(args.seed)
    u, noise = Velocity(), Random()
    # A point inside the shock has a very large gradient, which `clip_norm` bounds.
    optimizer = Adam(u.parameters(), lr=cosine_schedule(0.01, args.steps), clip_norm=0.1)

    @jit
    def step() -> None:
        optimizer.zero_grad()
        compute_residual_loss(u, *sample_points(noise, args.points)).backward()
        optimizer.step()

    for _ in range(args.steps):
        step()
    print(f"Back end: {step.backend} ({step.backend_reason})")
    print(f"Relative error after Adam: {compute_relative_error(u):.2e}")

    x, t = sample_points(noise, 20 * args.points)  # L-BFGS needs a deterministic cost
    x = x * abs(x)  # a fixed set must be dense at x = 0, or no point samples the shock
    minimize(
        lambda: compute_residual_loss(u, x, t), u.parameters(), maxiter=args.iterations, maxcor=50, ftol=0
    )
    print(f"Relative error after L-BFGS: {compute_relative_error(u):.2e}")
    plot_solution(args.out / "burgers.png", u)
    print(f"Saved {args.out / 'burgers.png'}")


if __name__ == "__main__":
    main()
