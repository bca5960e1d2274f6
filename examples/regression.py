"""A regression has no output activation: a sigmoid or a ReLU there cannot reach every target."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt

from tinygrad_nn import Adam, Dense, MSELoss, Sequential, manual_seed, relu, sigmoid, tanh, train

NOISE_STD = 0.3


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="full-batch steps for each network")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (400, 1))
    y = 2 * np.sin(2 * x) + x + rng.normal(0, NOISE_STD, x.shape)
    (x_train, x_test), (y_train, y_test) = np.split(x, 2), np.split(y, 2)

    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    ax.scatter(x_test, y_test, s=10, color="0.6", label="held-out points")
    grid = np.linspace(-3, 3, 300)[:, None]
    print(f"Root mean squared error on held-out points, where the noise alone is {NOISE_STD}")
    for name, output in {"no activation": None, "sigmoid": sigmoid, "relu": relu}.items():
        manual_seed(0)
        model = Sequential(Dense(1, 16, tanh), Dense(16, 1, output))
        optimizer = Adam(model.parameters(), lr=0.02)
        history = train(model, MSELoss(), (x_train, y_train), optimizer, epochs=args.steps)
        error = MSELoss()(model.predict(x_test), y_test).item() ** 0.5
        print(f"{name} at the output: {error:.3f}, backend {history.backend}")
        ax.plot(grid, model.predict(grid), label=f"{name} at the output")
    ax.set(xlabel="x", ylabel="y")
    ax.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "regression.png")
    print(f"Saved {args.out / 'regression.png'}")


if __name__ == "__main__":
    main()
