"""Learn a vector field from trajectories: a neural ordinary differential equation (ODE).

A network gives dy/dt, and an adaptive Dormand-Prince solver integrates it. The solver is a `while_loop`
inside a `scan` over the observation times, and training differentiates through both.

    python examples/neural_ode.py
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tinygrad_nn import Adam, Dense, Sequential, cosine_schedule, manual_seed, scan, tanh, train, while_loop

# The Butcher tableau. Its last row gives the solution of order 5, and ERROR the difference from order 4.
TABLEAU = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

type Field = Callable[[Any], Any]


def combine_stages(weights: Sequence[float], stages: Sequence[Any]) -> Any:
    first, *others = [weight * stage for weight, stage in zip(weights, stages, strict=True) if weight]
    return sum(others, first)


def integrate(field: Field, y: Any, duration: Any, step_size: Any, tolerance: float) -> tuple[Any, Any, Any]:
    """y after `duration`, the next step size, and the number of steps that were tried."""

    def try_step(state: Any) -> Any:
        remaining, step_size, y, derivative, step_count = state
        dt, stages = np.minimum(step_size, remaining), [derivative]
        for weights in TABLEAU:
            candidate = y + dt * combine_stages(weights, stages)
            stages.append(field(candidate))
        scale = tolerance * (1 + np.maximum(abs(y), abs(candidate)))
        # The step size is a choice of the solver, so it has no gradient.
        error = np.sqrt(np.mean((dt * combine_stages(ERROR, stages) / scale) ** 2)).detach()
        is_accepted = error < 1
        return (
            np.where(is_accepted, remaining - dt, remaining),
            dt * np.clip(0.9 * error**-0.2, 0.2, 10),
            np.where(is_accepted, candidate, y),
            np.where(is_accepted, stages[-1], derivative),
            step_count + 1,
        )

    start = duration, step_size, y, field(y), 0
    _, step_size, y, _, step_count = while_loop(lambda state: state[0] > 0, try_step, start, max_steps=500)
    return y, step_size, step_count


def solve_ode(field: Field, start: Any, times: Any, tolerance: float = 1e-4) -> tuple[Any, Any]:
    """The solution at `times[1:]`, as (time, batch, state), and the number of steps in each interval."""

    def advance(carry: Any, duration: Any) -> Any:
        y, step_size, step_count = integrate(field, carry[0], duration, carry[1], tolerance)
        return (y, step_size), (y, step_count)

    return scan(advance, (start, np.float32(0.1)), np.diff(times))[1]


def apply_van_der_pol(y: Any) -> Any:
    """The true field: an oscillator whose trajectories all approach one cycle."""
    position, velocity = y[:, 0], y[:, 1]
    return np.stack([velocity, (1 - position**2) * velocity - position], axis=1)


def plot_results(path: Path, model: Sequential, times: Any, true: Any, predicted: Any, losses: Any) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    phase_ax, time_ax, loss_ax = figure.subplots(1, 3)
    grid = np.linspace(-3, 3, 31)
    arrows = model.predict(np.stack(np.meshgrid(grid, grid), -1).reshape(-1, 2)).reshape(31, 31, 2)
    phase_ax.streamplot(grid, grid, arrows[..., 0], arrows[..., 1], color="0.85", zorder=0)
    for states, style in ((true, {"color": "0.6", "linewidth": 5}), (predicted, {"color": "C0"})):
        phase_ax.plot(*states.T, **style)
        time_ax.plot(times, states[:, 0], **style)
    phase_ax.set(title="The learnt field, and a new trajectory", xlabel="position", ylabel="velocity")
    time_ax.set(title="Ten times the training horizon", xlabel="time", ylabel="position")
    time_ax.legend(["true", "neural ODE"], loc="lower right")
    loss_ax.semilogy(losses)
    loss_ax.set(title="Training loss", xlabel="step", ylabel="mean squared error")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000, help="steps of Adam")
    parser.add_argument("--seed", type=int, default=0, help="seed of the data and the initial weights")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    manual_seed(args.seed)
    starts = np.random.default_rng(args.seed).uniform(-3, 3, (64, 2)).astype(np.float32)
    times = np.linspace(0, 2, 6, dtype=np.float32)
    observed = solve_ode(apply_van_der_pol, starts, times, 1e-6)[0].numpy().swapaxes(0, 1)

    model = Sequential(Dense(2, 32, tanh), Dense(32, 32, tanh), Dense(32, 2))

    def compute_loss(starts: Any, observed: Any) -> Any:
        return np.mean((solve_ode(model, starts, times)[0].swapaxes(0, 1) - observed) ** 2)

    optimizer = Adam(model.parameters(), lr=cosine_schedule(0.02, args.steps))
    history = train(compute_loss, None, (starts, observed), optimizer, epochs=args.steps)
    print(f"Back end: {history.backend} ({history.backend_reason})")
    print(f"Loss: {history.loss[0]:.3g} at first, {history.loss[-1]:.3g} at last")

    start, long_times = np.float32([[0.5, 0]]), np.linspace(0, 20, 401, dtype=np.float32)
    true, predicted = (solve_ode(f, start, long_times)[0].numpy()[:, 0] for f in (apply_van_der_pol, model))
    print(f"Largest error on a new trajectory: {np.abs(predicted - true).max():.3f}")
    plot_results(args.out / "neural_ode.png", model, long_times[1:], true, predicted, history.loss)
    print(f"Saved {args.out / 'neural_ode.png'}")


if __name__ == "__main__":
    main()
