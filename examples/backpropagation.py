"""The tanh network's gradients, derived by hand and by automatic differentiation, with samples in columns."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from sklearn.datasets import make_moons

from tinygrad_nn import BCELoss, Tensor, plot, sigmoid, tanh


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    points, labels = make_moons(300, noise=0.05, random_state=0)
    X, Y, m = points.T, labels[None], len(labels)
    rng = np.random.default_rng(0)
    shapes = {"W1": (5, 2), "b1": (5, 1), "W2": (1, 5), "b2": (1, 1)}  # W is (out, in), and b is (out, 1)
    W1, b1, W2, b2 = (Tensor(rng.normal(size=shapes[name]), requires_grad=True, name=name) for name in shapes)

    Z1 = W1 @ Tensor(X, name="X") + b1
    A1 = tanh(Z1)
    Z2 = W2 @ A1 + b2
    A2 = sigmoid(Z2)
    J = BCELoss()(A2, Tensor(Y, name="Y"))
    Z1.name, A1.name, Z2.name, A2.name, J.name = "Z1", "A1", "Z2", "A2", "J"
    J.backward()

    dZ2 = A2.data - Y
    dZ1 = W2.data.T @ dZ2 * (1 - A1.data**2)
    by_hand = {
        # `backward` also sets `.grad` on intermediate tensors. J is a mean, hence the factor 1 / m.
        A2: ((1 - Y) / (1 - A2.data) - Y / A2.data) / m,
        Z2: dZ2 / m,
        Z1: dZ1 / m,
        W1: dZ1 @ X.T / m,
        b1: dZ1.sum(axis=1, keepdims=True) / m,
        W2: dZ2 @ A1.data.T / m,
        b2: dZ2.sum(axis=1, keepdims=True) / m,
    }
    for p, derived in by_hand.items():
        print(f"d{p.name} {p.shape}: autograd and the formula differ by {np.abs(p.grad - derived).max():.1e}")

    # The formula evaluates 0 · log 0 when a saturated sigmoid predicts the label. BCELoss stays finite.
    saturated, y = sigmoid([40.0]), 1
    formula = -(y * np.log(saturated) + (1 - y) * np.log(1 - saturated))
    stable = BCELoss()(saturated, [y])
    print(f"cost at a saturated output: formula {formula.item()}, BCELoss {stable.item():.1e}")

    plot.graph(J)
    args.out.mkdir(parents=True, exist_ok=True)
    plt.savefig(args.out / "backpropagation.png")
    print(f"Saved {args.out / 'backpropagation.png'}")


if __name__ == "__main__":
    main()
