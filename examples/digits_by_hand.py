"""The digits without layers, losses or an optimiser: six tensors, a few functions and a loop.

Samples are in columns here, so each W is (out, in) and each b is (out, 1).
"""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot as plt

from tinygrad_nn import Tensor, accuracy, glorot_uniform, gradient, jit, no_grad, plot

if TYPE_CHECKING or __package__:
    from . import digits
else:  # run as a script
    import digits


def relu(z: Any) -> Any:
    return np.maximum(z, 0)


def logistic(z: Any) -> Any:
    return 1 / (1 + np.exp(-z))


def linear(W: Tensor, b: Tensor, x: Any) -> Any:
    return W @ x + b


def logits(params: list[Tensor], x: Any) -> Any:
    W1, b1, W2, b2, W3, b3 = params
    return linear(W3, b3, relu(linear(W2, b2, relu(linear(W1, b1, x)))))


def model(params: list[Tensor], x: Any) -> Any:
    return logistic(logits(params, x))


def textbook_cost(params: list[Tensor], x: Any, y: Any) -> Any:
    """In float32, `a` rounds to 1 once z passes about 17, and log(1 - a) is then -inf."""
    a = model(params, x)
    return -np.mean(y * np.log(a) + (1 - y) * np.log(1 - a))


def cost(params: list[Tensor], x: Any, y: Any) -> Any:
    """The same cost with a = logistic(z) substituted: log(1 + eᶻ) - yz, which cannot overflow."""
    z = logits(params, x)
    return np.mean(np.logaddexp(0, z) - y * z)


def make_initial_parameters(seed: int) -> list[Tensor]:
    rng, params = np.random.default_rng(seed), []
    for layer, (outputs, inputs) in enumerate([(20, 64), (15, 20), (10, 15)], start=1):
        for name, values in ("W", glorot_uniform((outputs, inputs), rng)), ("b", np.zeros((outputs, 1))):
            params.append(Tensor(values, requires_grad=True, dtype=np.float32, name=f"{name}{layer}"))
    return params


def run_gradient_descent(
    params: list[Tensor], x: Any, y: Any, steps: int, learning_rate: float = 0.1
) -> dict[int, float]:
    """Update `params` `steps` times, and return the cost before every tenth step."""

    @jit  # without this line the results are the same, but the loop is slower
    def take_step() -> None:
        grads = gradient(lambda: cost(params, x, y), params)
        for p in params:
            p -= learning_rate * grads[p]

    costs, current_cost = {}, jit(lambda: cost(params, x, y).item())
    for step in range(steps):
        if step % 10 == 0:
            costs[step] = current_cost()
        take_step()
    print(f"the steps by hand ran on the {take_step.backend} back end")
    return costs


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="number of runs for the median")
    parser.add_argument("--steps", type=int, default=3000, help="by hand; the layers take two thirds as many")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if args.seeds < 1 or args.steps < 2:
        parser.error("--seeds must be at least 1, and --steps at least 2")

    results = []
    for seed in range(args.seeds):
        X_train, X_test, Y_train, Y_test = digits.split_digits(seed)
        params, x, y = make_initial_parameters(seed), Tensor(X_train.T), Tensor(Y_train.T)
        if seed == 0:
            W1 = params[0]
            grads = gradient(partial(cost, params, x, y), params)
            print(
                f"grads[W1] has the shape of W1, {grads[W1].shape}, and norm {np.linalg.norm(grads[W1]):.3f}"
            )
        try:
            gradient(partial(textbook_cost, params, x, y), params)
        except FloatingPointError as error:
            print(f"seed {seed}: the textbook formula would stop at step 0 with: {error}")
        costs = run_gradient_descent(params, x, y, args.steps)
        with no_grad():
            by_hand = accuracy(model(params, X_test.T), Y_test.T, axis=0)
        layers, history = digits.fit(X_train, Y_train, seed, 2 * args.steps // 3)
        with_layers = accuracy(layers.predict(X_test), Y_test)
        print(
            f"seed {seed}: by hand {by_hand:.1%}, with layers {with_layers:.1%} (backend {history.backend})"
        )
        results.append((by_hand, with_layers))
    print("median test accuracy: by hand {:.1%}, with layers {:.1%}".format(*np.median(results, axis=0)))

    figure, panels = plt.subplot_mosaic("ab;gg", figsize=(14, 6), layout="constrained")
    panels["a"].semilogy(list(costs), list(costs.values()))
    panels["a"].set(title="By hand: logistic cost", xlabel="step", ylabel="cost")
    plot.history(history, ax=panels["b"]).set(title="With layers: cross-entropy", yscale="log")
    x.name = "x"
    plot.graph(logits(params, x), ax=panels["g"]).set_title("The logits, by hand")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "digits_by_hand.png")
    print(f"Saved {args.out / 'digits_by_hand.png'}")


if __name__ == "__main__":
    main()
