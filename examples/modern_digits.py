"""Train the network of 20, 15 and 10 units on the 8 by 8 digits, with a modern recipe.

The recipe is scaled pixels, data augmentation with distorted copies, AdamW and a cosine schedule.
The data is scikit-learn's copy of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
To tune the recipe, pass --validate, which scores a fifth of the training split and ignores the test split.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tinygrad_nn import (
    AdamW,
    CrossEntropy,
    Dense,
    History,
    Sequential,
    accuracy,
    cosine_schedule,
    manual_seed,
    onecold,
    plot,
    relu,
    softmax,
    train,
)

type Array = NDArray[Any]


@dataclass(frozen=True)
class Recipe:
    copies: int = 100  # of each image, distorted
    shift: float = 0.3  # standard deviation, in pixels
    warp: float = 0.05  # standard deviation of the stretch and the shear along each axis
    lr: float = 0.01
    weight_decay: float = 0.2
    batch_size: int = 128
    epochs: int = 30


def split_data(X: Array, y: Array, seed: int) -> list[Array]:
    return list(train_test_split(X, y, test_size=0.2, stratify=y, random_state=seed))


def sample_distortion(recipe: Recipe, rng: np.random.Generator) -> Array:
    """A matrix that applies a small random affine map to flattened images, with bilinear interpolation."""
    pixels = np.indices((8, 8)).reshape(2, 64).T - 3.5
    sources = pixels + pixels @ rng.normal(0, recipe.warp, (2, 2)) + rng.normal(0, recipe.shift, 2)
    interpolation_weights: Array = np.maximum(1 - abs(pixels[:, None] - sources), 0).prod(axis=-1)
    return interpolation_weights.astype(np.float32)


def fit(X: Array, y: Array, recipe: Recipe, seed: int) -> tuple[Sequential, History]:
    manual_seed(seed)
    rng = np.random.default_rng(seed)
    copies = np.concatenate([X, *[X @ sample_distortion(recipe, rng) for _ in range(recipe.copies)]])
    data = copies, np.tile(y, 1 + recipe.copies)

    model = Sequential(Dense(64, 20, relu), Dense(20, 15, relu), Dense(15, 10), softmax)
    steps = recipe.epochs * math.ceil(len(copies) / recipe.batch_size)
    optimizer = AdamW(model.parameters(), cosine_schedule(recipe.lr, steps), weight_decay=recipe.weight_decay)
    loss = CrossEntropy()
    return model, train(model, loss, data, optimizer, epochs=recipe.epochs, batch_size=recipe.batch_size)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="number of splits and initialisations")
    parser.add_argument("--epochs", type=int, default=Recipe.epochs, help="passes over the distorted copies")
    parser.add_argument("--validate", action="store_true", help="score a fifth of the training split")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if min(args.seeds, args.epochs) < 1:
        parser.error("--seeds and --epochs must be at least 1")

    X, y = load_digits(return_X_y=True)
    X = X.astype(np.float32) / 16
    split_name, accuracies = "validation" if args.validate else "test", []
    for seed in range(args.seeds):
        X_train, X_held_out, y_train, y_held_out = split_data(X, y, seed)
        if args.validate:
            X_train, X_held_out, y_train, y_held_out = split_data(X_train, y_train, seed)
        model, history = fit(X_train, y_train, Recipe(epochs=args.epochs), seed)
        scores = model.predict(X_held_out)
        accuracies.append(accuracy(scores, y_held_out))
        print(
            f"seed {seed}: {split_name} accuracy {accuracies[-1]:.2%}, backend {history.backend}", flush=True
        )
    print(f"median {split_name} accuracy: {np.median(accuracies):.2%}")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    plot.history(history, ax=left).set_title(f"Training, seed {seed}")
    plot.confusion_matrix(scores, y_held_out, ax=middle).set_title(f"The {split_name} set")
    order = np.argsort(onecold(scores) == y_held_out, stable=True)
    plot.image_grid(X_held_out[order], scores[order], y_held_out[order], ax=right).set_title("Mistakes first")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "modern_digits.png")
    plt.close(figure)
    print(f"Saved {args.out / 'modern_digits.png'}")


if __name__ == "__main__":
    main()
