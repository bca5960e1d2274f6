"""The activations and their derivatives, and what each does as the hidden layer of a network."""

import argparse
from pathlib import Path

from matplotlib import pyplot as plt
from sklearn.datasets import make_circles

from tinygrad_nn import (
    SGD,
    BCELoss,
    Dense,
    Sequential,
    Tensor,
    accuracy,
    leaky_relu,
    manual_seed,
    plot,
    relu,
    sigmoid,
    step,
    tanh,
    train,
)


def linear(z: Tensor) -> Tensor:
    return z


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="full-batch steps for each network")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    X, y = make_circles(400, factor=0.3, noise=0.05, random_state=10)
    figure, (top, bottom) = plt.subplots(2, 6, figsize=(15, 5), layout="constrained")
    print("hidden activation  accuracy    cost  backend")
    for column, function in enumerate([tanh, sigmoid, step, linear, relu, leaky_relu]):
        manual_seed(0)
        # The output is a sigmoid in every case, as it has to be a probability.
        model = Sequential(Dense(2, 8, function), Dense(8, 1, sigmoid))
        history = train(model, BCELoss(), (X, y), SGD(model.parameters(), lr=1.0), epochs=args.steps)
        score = accuracy(model.predict(X), y)
        print(f"{function.__name__:17} {score:9.1%} {history.loss[-1]:7.3f}  {history.backend}")
        plot.activations(function, ax=top[column]).set_title(function.__name__)
        plot.decision_boundary(model, X, y, ax=bottom[column]).set_title(f"trained: {score:.0%}")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "activations.png")
    print(f"Saved {args.out / 'activations.png'}")


if __name__ == "__main__":
    main()
