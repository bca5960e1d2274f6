"""Sample the weights of a Bayesian neural network by Hamiltonian Monte Carlo (HMC).

Each proposal follows the gradient of the log posterior for some leapfrog steps, which are one `scan`. The
chain of proposals is another, and is long enough to compile itself. Steps that are too large make the energy
diverge, even to NaN, and their proposal is rejected.

    python examples/bayesian_network.py
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tinygrad_nn import Random, scan, value_and_grad, vmap

WIDTH, LEAPFROG_STEPS = 12, 100
MAX_ENERGY_ERROR = 1000  # a trajectory with a larger one has diverged


def predict_mean(weights: Any, x: Any) -> Any:
    """A 1-12-1 network. Of the two last weights, one is its bias and one the log of the noise's deviation."""
    input_weight, bias, output_weight = weights[:-2].reshape(3, WIDTH)
    return np.tanh(2 * (x[:, None] * input_weight + bias)) @ output_weight / WIDTH**0.5 + weights[-2]


def compute_potential(weights: Any, x: Any, y: Any) -> Any:
    """The negative log posterior, for standard normal priors and normal noise."""
    log_deviation = weights[-1] - 2
    residuals = (y - predict_mean(weights, x)) * np.exp(-log_deviation)
    return (np.sum(weights**2) + np.sum(residuals**2)) / 2 + len(x) * log_deviation


def sample_chain(
    potential: Callable[[Any], Any], start: Any, step_size: Any, count: int, noise: Random
) -> Any:
    """`count` samples, and for each whether its proposal was accepted and whether it diverged."""
    evaluate = value_and_grad(potential, check_finite=False)

    def propose(current: Any, _: None) -> Any:
        dt = step_size * noise.uniform(0.2, 1.8)  # a fixed step could resonate with the target

        def leapfrog(state: Any, _: None) -> Any:
            (position, _, gradient), momentum = state
            momentum = momentum - dt / 2 * gradient
            position = position + dt * momentum
            energy, gradient = evaluate(position)
            return ((position, energy, gradient), momentum - dt / 2 * gradient), None

        momentum = noise.normal(size=start.shape)
        (proposal, last_momentum), _ = scan(leapfrog, (current, momentum), length=LEAPFROG_STEPS)
        error = proposal[1] - current[1] + np.sum(last_momentum**2 - momentum**2) / 2
        is_divergent = ~(abs(error) < MAX_ENERGY_ERROR)  # true for NaN too
        is_accepted = ~is_divergent & (np.log(noise.random()) < -error)
        chosen = tuple([np.where(is_accepted, new, old) for new, old in zip(proposal, current, strict=True)])
        return chosen, (chosen[0], is_accepted, is_divergent)

    return scan(propose, (start, *evaluate(start)), length=count)[1]


def plot_posterior(path: Path, x: Any, y: Any, samples: Any, is_divergent: Any) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    fit_ax, chain_ax = figure.subplots(1, 2)
    grid = np.linspace(-3, 3, 200)
    curves = vmap(predict_mean, (0, None))(samples[len(samples) // 5 :], grid).numpy()  # after the burn-in
    fit_ax.fill_between(grid, *np.quantile(curves, [0.025, 0.975], axis=0), alpha=0.25, label="95% interval")
    fit_ax.plot(grid, curves.mean(0), label="posterior mean")
    fit_ax.plot(x, y, "k.", label="data")
    fit_ax.set(title="Uncertain where there is no data", xlabel="x", ylabel="y")
    fit_ax.legend()
    deviations = np.exp(samples[:, -1] - 2)
    chain_ax.plot(deviations, linewidth=0.5, label="sample")
    chain_ax.plot(np.flatnonzero(is_divergent), deviations[is_divergent], "r.", label="divergent proposal")
    chain_ax.axhline(0.1, color="black", linestyle="--", label="true value")
    chain_ax.set(title="The chain", xlabel="iteration", ylabel="deviation of the noise", ylim=(0, 0.25))
    chain_ax.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=2000, help="length of the chain")
    parser.add_argument("--step-size", type=float, default=0.008, help="mean size of a leapfrog step")
    parser.add_argument("--seed", type=int, default=0, help="seed of the data and the chain")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    rng, noise = np.random.default_rng(args.seed), Random(args.seed)
    x = rng.uniform(0.6, 2, 40) * rng.choice([-1, 1], 40)
    y = np.sin(2 * x) + rng.normal(0, 0.1, 40)

    start = np.append(rng.normal(size=3 * WIDTH + 1), 2)  # at first, all of y is noise
    chain = sample_chain(lambda w: compute_potential(w, x, y), start, args.step_size, args.samples, noise)
    samples, is_accepted, is_divergent = (result.numpy() for result in chain)
    print(
        f"Accepted {is_accepted.mean():.0%} of the proposals, and rejected {is_divergent.sum()} as divergent"
    )
    print(f"Deviation of the noise: {np.exp(samples[len(samples) // 5 :, -1] - 2).mean():.3f} (true: 0.1)")
    plot_posterior(args.out / "bayesian_network.png", x, y, samples, is_divergent)
    print(f"Saved {args.out / 'bayesian_network.png'}")


if __name__ == "__main__":
    main()
