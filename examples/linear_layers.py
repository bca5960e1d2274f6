"""Stacked linear layers are one linear layer: W2 (W1 x + b1) + b2 = (W2 W1) x + (W2 b1 + b2)."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from sklearn.datasets import make_moons

from tinygrad_nn import Adam, BCELoss, Dense, Sequential, accuracy, manual_seed, plot, sigmoid, tanh, train


def collapse_layers(layers: Sequential) -> Dense:
    """The single layer that is equivalent to `layers`, which must have no activations."""
    W, b = np.eye(layers[0].in_features), np.zeros(layers[0].in_features)
    for k in range(len(layers)):
        W, b = layers[k].weight.data @ W, layers[k].weight.data @ b + layers[k].bias.data
    single = Dense(W.shape[1], W.shape[0])
    single.load_state_dict({"weight": W, "bias": b})
    return single


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="full-batch steps for each network")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    X, y = make_moons(300, noise=0.1, random_state=0)
    manual_seed(0)
    linear = Sequential(Dense(2, 16), Dense(16, 16), Dense(16, 1), sigmoid)
    nonlinear = Sequential(Dense(2, 16, tanh), Dense(16, 16, tanh), Dense(16, 1), sigmoid)
    for model in linear, nonlinear:
        history = train(model, BCELoss(), (X, y), Adam(model.parameters(), lr=0.01), epochs=args.steps)
    single = Sequential(collapse_layers(linear[:-1]), sigmoid)

    models = {"three linear layers": linear, "their product": single, "with tanh between": nonlinear}
    figure, row = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained", sharey=True)
    for (name, model), ax in zip(models.items(), row, strict=True):
        count, score = sum(p.size for p in model.parameters()), accuracy(model.predict(X), y)
        print(f"{name}: {count} parameters, accuracy {score:.1%}")
        plot.decision_boundary(model, X, y, ax=ax).set_title(f"{name}: {score:.1%}")
    print(f"the stack and its product differ by {np.abs(linear.predict(X) - single.predict(X)).max():.1e}")
    print(f"backend {history.backend}")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "linear_layers.png")
    print(f"Saved {args.out / 'linear_layers.png'}")


if __name__ == "__main__":
    main()
