"""Does the tanh network overfit? Score it on held-out samples, by hidden size, penalty and batch size."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot as plt

from tinygrad_nn import (
    SGD,
    BCELoss,
    History,
    Sequential,
    Tensor,
    accuracy,
    l1_penalty,
    l2_penalty,
    plot,
    train,
)

if TYPE_CHECKING or __package__:
    from . import planar
else:  # run as a script
    import planar

TRAINING_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "ridge 0.0001": {"penalty": l2_penalty, "strength": 0.0001},
    "ridge 0.001": {"penalty": l2_penalty, "strength": 0.001},
    "lasso 0.0001": {"penalty": l1_penalty, "strength": 0.0001},
    "lasso 0.001": {"penalty": l1_penalty, "strength": 0.001},
    "batches of 32": {"batch_size": 32},
    "batches of 32, rate 0.1": {"batch_size": 32, "learning_rate": 0.1},
    "rate 0.1": {"learning_rate": 0.1},
}


def fit(
    hidden: int,
    steps: int,
    penalty: Callable[[list[Tensor]], Tensor] | None = None,
    strength: float = 0,
    batch_size: int | None = None,
    learning_rate: float = 1.2,
) -> tuple[Sequential, History]:
    (X, y), model, bce = planar.make_overlapping_blobs(), planar.build_tanh_network(hidden), BCELoss()
    weights = [model[0].weight, model[1].weight]  # biases are not penalised

    def loss(prediction: Tensor, target: Tensor) -> Tensor:
        return bce(prediction, target) + strength * penalty(weights) if penalty else bce(prediction, target)

    epochs = math.ceil(steps / math.ceil(len(X) / (batch_size or len(X))))  # equal update counts
    optimizer = SGD(model.parameters(), lr=learning_rate)
    return model, train(model, loss, (X, y), optimizer, epochs=epochs, batch_size=batch_size, rng=0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="updates for each network")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    training, held_out = planar.make_overlapping_blobs(), planar.make_overlapping_blobs(20_000, seed=1)

    def print_scores(name: object, model: Sequential, history: History) -> list[float]:
        scores = [100 * accuracy(model.predict(X), y) for X, y in (training, held_out)]
        small_weight_count = sum(np.sum(abs(model[layer].weight.data) < 0.01) for layer in (0, 1))
        print(f"{name!s:24} {scores[0]:7.2f}% {scores[1]:8.2f}% {small_weight_count:15}  {history.backend}")
        return scores

    header = "training  held-out  |w| below 0.01  backend"
    print(f"Set 2: {len(training[1])} training points, and {len(held_out[1]):,} new ones")
    print(f"{'hidden units':24} {header}")
    sizes = list(planar.PUBLISHED_BY_SIZE)
    by_size = [print_scores(hidden, *fit(hidden, args.steps)) for hidden in sizes]
    figure, panels = plt.subplot_mosaic("SSabcd;SSefgh", figsize=(16, 5.5), layout="constrained")
    panels["S"].plot(sizes, by_size, marker="o", label=["training", "held-out"])
    panels["S"].set(xlabel="hidden units", ylabel="accuracy, %", xticks=sizes, title="By hidden size")
    panels["S"].legend()

    print(f"\n{'with 20 hidden units':24} {header}")
    for (name, options), key in zip(TRAINING_VARIANTS.items(), "abcdefgh", strict=True):
        model, history = fit(20, args.steps, **options)
        held_out_score = print_scores(name, model, history)[1]
        plot.decision_boundary(model, *training, ax=panels[key]).set_title(
            f"{name}\nheld-out {held_out_score:.1f}%"
        )
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "planar_held_out.png")
    print(f"Saved {args.out / 'planar_held_out.png'}")


if __name__ == "__main__":
    main()
