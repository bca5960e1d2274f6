"""An ensemble with error bars: networks fit one curve on threads, and disagree where there is no data."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt

from tinygrad_nn import Adam, Dense, MSELoss, Sequential, tanh, train

SAMPLE_COUNT, NOISE_STD, WIDTH = 120, 0.1, 32


def make_data(rng: np.random.Generator) -> tuple[Any, Any]:
    """Noisy values of a sine, with none between -1 and 1, or beyond 3."""
    x = rng.uniform(1, 3, (SAMPLE_COUNT, 1)) * rng.choice([-1, 1], (SAMPLE_COUNT, 1))
    return x, np.sin(2 * x) + rng.normal(0, NOISE_STD, x.shape)


def fit_member(x: Any, y: Any, epochs: int, rng: np.random.Generator) -> Sequential:
    """Each member has its own generator, so the result does not depend on which thread runs first."""
    model = Sequential(
        Dense(1, WIDTH, tanh, rng=rng), Dense(WIDTH, WIDTH, tanh, rng=rng), Dense(WIDTH, 1, rng=rng)
    )
    indices = rng.integers(len(x), size=len(x))  # a bootstrap sample, drawn with replacement
    optimizer = Adam(model.parameters(), lr=0.01)
    train(model, MSELoss(), (x[indices], y[indices]), optimizer, epochs=epochs, progress=False, rng=rng)
    return model


def fit(x: Any, y: Any, member_count: int, epochs: int, thread_count: int, seed: int) -> list[Sequential]:
    # Compiled steps run without the global interpreter lock, so the threads train in parallel.
    with ThreadPoolExecutor(thread_count) as pool:
        return list(
            pool.map(partial(fit_member, x, y, epochs), np.random.default_rng(seed).spawn(member_count))
        )


def predict_mean_and_std(models: list[Sequential], x: Any) -> tuple[Any, Any]:
    predictions = np.stack([model.predict(x)[:, 0] for model in models])
    return predictions.mean(axis=0), predictions.std(axis=0, ddof=1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if args.members < 2:
        parser.error("--members must be at least 2 to estimate a standard deviation")

    x, y = make_data(np.random.default_rng(args.seed))
    models = fit(x, y, args.members, args.epochs, args.threads, args.seed)
    grid = np.linspace(-4.5, 4.5, 300)
    mean, std = predict_mean_and_std(models, grid[:, None])
    print(f"Spread at the data {predict_mean_and_std(models, x)[1].mean():.3f}")
    print(f"Spread beyond it {std[abs(grid) > 3.5].mean():.3f}")

    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    ax.fill_between(grid, mean - 2 * std, mean + 2 * std, alpha=0.3, label="two standard deviations")
    ax.plot(grid, mean, label=f"mean of {args.members} networks")
    ax.plot(grid, np.sin(2 * grid), "k--", linewidth=1, label="true curve")
    ax.scatter(x, y, s=8, color="C1", label="data")
    ax.set(xlabel="x", ylabel="y", title="The band shows disagreement, which can be smaller than the error")
    ax.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "ensemble.png")
    print(f"Saved {args.out / 'ensemble.png'}")


if __name__ == "__main__":
    main()
