"""A two-layer tanh network on four planar data sets, against logistic regression and published results."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.linear_model import LogisticRegression

from tinygrad_nn import SGD, BCELoss, Dense, History, Sequential, accuracy, plot, sigmoid, tanh, train

# Training accuracies in percent, as the lesson gives them: by set with 4 hidden units, and by size on set 2.
PUBLISHED_BY_SET = [56.08, 100.00, 87.06, 100.00]
PUBLISHED_BY_SIZE = {1: 79.22, 2: 85.49, 3: 85.49, 4: 87.06, 5: 87.84, 10: 90.59, 15: 90.59, 20: 90.59}


def make_overlapping_blobs(sample_count: int = 255, seed: int = 0) -> Any:
    return make_blobs(sample_count, centers=[[1, 1], [0, 0]], cluster_std=[0.7, 2.0], random_state=seed)


def planar_sets(seed_offset: int = 0) -> list[Any]:
    """The lesson's four sets. A non-zero `seed_offset` gives new samples from the same distributions."""
    return [
        make_blobs(255, centers=[[0, 0], [0, 0]], cluster_std=0.3, random_state=seed_offset),
        make_circles(400, factor=0.3, noise=0.05, random_state=10 + seed_offset),
        make_overlapping_blobs(seed=seed_offset),
        make_moons(300, noise=0.05, random_state=seed_offset),
    ]


def build_tanh_network(hidden: int, seed: int = 2) -> Sequential:
    random = np.random.RandomState(seed)  # the published figures need NumPy's older generator

    def init(shape: tuple[int, ...], rng: object) -> Any:
        return 0.01 * random.randn(*shape)

    return Sequential(
        Dense(2, hidden, tanh, init=init, dtype=np.float64),
        Dense(hidden, 1, sigmoid, init=init, dtype=np.float64),
    )


def fit(X: Any, y: Any, hidden: int, steps: int = 10_000) -> tuple[Sequential, History]:
    model = build_tanh_network(hidden)
    return model, train(model, BCELoss(), (X, y), SGD(model.parameters(), lr=1.2), epochs=steps)


def compare_datasets(steps: int) -> Figure:
    print("Training accuracy with 4 hidden units\nset  logistic   network  published  backend")
    figure, rows = plt.subplots(4, 4, figsize=(13, 11), layout="constrained")
    for index, ((X, y), published, row) in enumerate(zip(planar_sets(), PUBLISHED_BY_SET, rows, strict=True)):
        linear_model, (model, history) = LogisticRegression().fit(X, y), fit(X, y, 4, steps)
        baseline, score = linear_model.score(X, y), accuracy(model.predict(X), y)
        print(f"{index:3} {baseline:9.2%} {score:9.2%} {published:9.2f}%  {history.backend}")
        row[0].scatter(*X.T, c=[f"C{label}" for label in y], s=10)
        row[0].set_title(f"Set {index}")
        plot.decision_boundary(linear_model, X, y, ax=row[1]).set_title(
            f"Logistic regression: {baseline:.1%}"
        )
        plot.decision_boundary(model, X, y, ax=row[2]).set_title(f"Network: {score:.1%}")
        plot.history(history, ax=row[3]).set_title("The network's cost")
    return figure


def compare_hidden_sizes(steps: int) -> Figure:
    print("\nTraining accuracy on set 2\nhidden   network  published  backend")
    X, y = make_overlapping_blobs()
    figure, grid = plt.subplots(2, 4, figsize=(13, 6), layout="constrained", sharex=True, sharey=True)
    for (hidden, published), ax in zip(PUBLISHED_BY_SIZE.items(), grid.flat, strict=True):
        model, history = fit(X, y, hidden, steps)
        score = accuracy(model.predict(X), y)
        print(f"{hidden:6} {score:9.2%} {published:9.2f}%  {history.backend}")
        plot.decision_boundary(model, X, y, ax=ax).set_title(f"{hidden} hidden: {score:.1%}")
    print("At learning rate 1.2 the runs with 2, 4, 10, 15 and 20 units are chaotic: rounding changes them.")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="full-batch steps for each network")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figures")
    args = parser.parse_args(argv)

    args.out.mkdir(parents=True, exist_ok=True)
    figures = {
        "planar_sets.png": compare_datasets(args.steps),
        "planar_sizes.png": compare_hidden_sizes(args.steps),
    }
    for name, figure in figures.items():
        figure.savefig(args.out / name)
        print(f"Saved {args.out / name}")


if __name__ == "__main__":
    main()
