"""Train a network of 20, 15 and 10 units to read 8 by 8 handwritten digits.

The images, by E. Alpaydin and C. Kaynak, come with scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tinygrad_nn import (
    SGD,
    CrossEntropy,
    Dense,
    History,
    Sequential,
    accuracy,
    manual_seed,
    onecold,
    onehot,
    plot,
    relu,
    softmax,
    train,
)

type Array = NDArray[np.float32]


def split_digits(seed: int) -> list[Array]:
    """X_train, X_test, Y_train and Y_test: unscaled pixels and one-hot labels, one row per sample."""
    X, y = load_digits(return_X_y=True)
    return list(
        train_test_split(X.astype(np.float32), onehot(y, 10), test_size=0.2, stratify=y, random_state=seed)
    )


def fit(X: Array, Y: Array, seed: int, steps: int = 2000) -> tuple[Sequential, History]:
    manual_seed(seed)
    model = Sequential(Dense(64, 20, relu), Dense(20, 15, relu), Dense(15, 10), softmax)
    history = train(model, CrossEntropy(), (X, Y), SGD(model.parameters(), lr=0.005), epochs=steps)
    return model, history


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="number of splits and initialisations")
    parser.add_argument("--steps", type=int, default=2000, help="full-batch steps")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if min(args.seeds, args.steps) < 1:
        parser.error("--seeds and --steps must be at least 1")

    accuracies = []
    for seed in range(args.seeds):
        X_train, X_test, Y_train, Y_test = split_digits(seed)
        model, history = fit(X_train, Y_train, seed, args.steps)
        scores = model.predict(X_test)
        accuracies.append(accuracy(scores, Y_test))
        if seed == 0:
            print(model)
        print(
            f"seed {seed}: loss {history.loss[0]:.3f} -> {history.loss[-1]:.3f}, "
            f"test accuracy {accuracies[-1]:.1%}, backend {history.backend}"
        )
    if args.seeds > 1:
        print(f"median test accuracy over {args.seeds} seeds: {np.median(accuracies):.1%}")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    plot.history(history, ax=left).set(title="Training", yscale="log")
    plot.confusion_matrix(scores, Y_test, ax=middle).set_title(f"Test set: {accuracies[-1]:.1%} right")
    order = np.argsort(onecold(scores) == onecold(Y_test), stable=True)
    plot.image_grid(X_test[order], scores[order], Y_test[order], ax=right).set_title("Mistakes first")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "digits.png")
    print(f"Saved {args.out / 'digits.png'}")


if __name__ == "__main__":
    main()
