"""Why initial weights are random: equal units stay equal, and at scale 0.01 deep activations vanish."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from sklearn.datasets import make_moons

from tinygrad_nn import (
    SGD,
    BCELoss,
    Dense,
    Sequential,
    accuracy,
    diagnose,
    glorot_uniform,
    manual_seed,
    normal,
    plot,
    sigmoid,
    tanh,
    train,
    zeros,
)

INITIALISATIONS = [
    ("all zero", zeros, 1),
    ("all 0.5", lambda shape, rng: np.full(shape, 0.5), 1),
    ("scale 0.01", normal(0.01), 1),
    ("scale 0.01", normal(0.01), 6),
    ("Glorot", glorot_uniform, 6),
]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="full-batch steps for each network")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    X, y = make_moons(300, noise=0.05, random_state=0)
    figure, row = plt.subplots(1, len(INITIALISATIONS), figsize=(15, 3.3), layout="constrained", sharey=True)
    findings = []
    print("weights     hidden layers  first signal  distinct units  accuracy  backend")
    for (name, init, depth), ax in zip(INITIALISATIONS, row, strict=True):
        manual_seed(0)
        hidden = [Dense(8 if layer else 2, 8, tanh, init=init) for layer in range(depth)]
        model = Sequential(*hidden, Dense(8, 1, sigmoid, init=init))
        signal = model[:-1].predict(X).std()  # of the output layer's input, before training
        findings += [f"{name}, depth {depth}: {text}" for text in diagnose(model, BCELoss(), (X, y)).findings]
        history = train(model, BCELoss(), (X, y), SGD(model.parameters(), lr=0.5), epochs=args.steps)
        distinct = len(np.unique(hidden[0].weight.data, axis=0))
        score = accuracy(model.predict(X), y)
        print(f"{name:11} {depth:13} {signal:13.1e} {distinct:15} {score:9.1%}  {history.backend}")
        plot.decision_boundary(model, X, y, ax=ax).set_title(f"{name}, depth {depth}: {score:.0%}")
    print("\nWhat diagnose finds before training", *findings, sep="\n")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "initial_weights.png")
    print(f"Saved {args.out / 'initial_weights.png'}")


if __name__ == "__main__":
    main()
