"""Logistic regression as one neuron: its computation graph, its gradient, and its training."""

import argparse
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib import pyplot as plt
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

from tinygrad_nn import SGD, BCELoss, Dense, Tensor, accuracy, gradient, plot, sigmoid, train


def differentiate_one_sample() -> Tensor:
    """The cost of one sample of class 1, which is -log a."""
    x = Tensor([1.0, 2.0], name="x")
    w, b = Tensor([0.5, -1.0], requires_grad=True, name="w"), Tensor(1.0, requires_grad=True, name="b")
    z = w @ x + b
    a = sigmoid(z)
    cost: Any = -np.log(a)
    z.name, a.name, cost.name = "z", "a", "cost"
    cost.backward()
    print(f"forward: z = {z:.3f}, a = {a:.3f}, cost = {cost:.3f}")
    print(f"backward: da = {a.grad:.8f}, dz = {z.grad:.8f}, dw = {w.grad}, db = {b.grad:.8f}")
    da, dz = -1 / a.item(), a.item() - 1
    print(f"by hand: -y / a = {da:.8f}, a - y = {dz:.8f}, (a - y) x = {dz * x.data}, a - y = {dz:.8f}")
    return cast(Tensor, cost)


def compute_weight_gradient(neuron: Dense, X: Any, y: Any) -> Any:
    return gradient(lambda: BCELoss()(neuron(X), y), neuron.parameters())[neuron.weight][0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="steps of gradient descent")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figures")
    args = parser.parse_args(argv)

    cost = differentiate_one_sample()
    graph_figure, (top, bottom) = plt.subplots(2, figsize=(10, 4.6), layout="constrained")
    plot.graph(cost, gradients=False, ax=top).set_title("Forward: values, from left to right")
    plot.graph(cost, ax=bottom).set_title("Backward: the cost's gradients, from right to left")

    X, y = make_blobs(200, centers=[[-1, -1], [1, 1]], random_state=0)
    neuron = Dense(2, 1, sigmoid, dtype=np.float64, rng=0)
    per_sample = [compute_weight_gradient(neuron, X[[index]], y[[index]]) for index in range(len(X))]
    print(f"\ngradient of the mean cost: {compute_weight_gradient(neuron, X, y)}")
    print(f"mean of each sample's gradient: {np.mean(per_sample, axis=0)}")

    history = train(neuron, BCELoss(), (X, y), SGD(neuron.parameters(), lr=1.0), epochs=args.steps)
    print(f"\ntraining accuracy {accuracy(neuron.predict(X), y):.1%}, backend {history.backend}")
    print(f"weights of the neuron: {neuron.weight.data[0].round(3)}")
    reference = LogisticRegression(tol=1e-8).fit(X, y, sample_weight=1e12)  # makes the penalty negligible
    print(f"weights of scikit-learn's logistic regression: {reference.coef_[0].round(3)}")
    boundary_figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    plot.decision_boundary(neuron, X, y, ax=left).set_title("One neuron draws one line")
    plot.history(history, ax=right).set(title="Its cost", xscale="log")

    args.out.mkdir(parents=True, exist_ok=True)
    for name, figure in ("neuron_graph.png", graph_figure), ("neuron_boundary.png", boundary_figure):
        figure.savefig(args.out / name)
        print(f"Saved {args.out / name}")


if __name__ == "__main__":
    main()
