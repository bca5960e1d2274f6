"""Read each 8 by 8 digit as a sequence of eight rows, with a GRU or an LSTM.

The data is scikit-learn's copy of Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tinygrad_nn import (
    GRU,
    LSTM,
    Adam,
    CrossEntropy,
    Dense,
    Sequential,
    accuracy,
    manual_seed,
    plot,
    softmax,
    train,
)

LAYERS = {"gru": GRU, "lstm": LSTM}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", choices=LAYERS, default="gru")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    digits = load_digits()
    X, y = digits.images.astype(np.float32) / 16, digits.target  # (batch, time, features) is (n, 8, 8)
    X_train, X_test, y_train, y_test = train_test_split(
        X, y, test_size=0.2, stratify=y, random_state=args.seed
    )

    manual_seed(args.seed)
    model = Sequential(LAYERS[args.layer](8, 32, last=True), Dense(32, 10), softmax)
    print(model)
    optimizer = Adam(model.parameters(), lr=0.01, clip_norm=1)
    history = train(model, CrossEntropy(), (X_train, y_train), optimizer, epochs=args.epochs, batch_size=32)
    scores = model.predict(X_test)
    print(f"loss {history.epoch_loss[0]:.3f} -> {history.epoch_loss[-1]:.3f}")
    print(f"test accuracy {accuracy(scores, y_test):.1%}, backend {history.backend}")

    # `lengths` truncates the sequences, which shows the accuracy after each time step.
    lengths = range(1, 9)
    accuracies = [accuracy(model.predict(X_test, lengths=np.full(len(X_test), n)), y_test) for n in lengths]

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    plot.history(history, ax=left).set(title="Training", yscale="log")
    middle.plot(lengths, accuracies, marker="o")
    middle.set(title="Stopping early", xlabel="rows read", ylabel="test accuracy", ylim=(0, 1.02))
    plot.confusion_matrix(scores, y_test, ax=right).set_title("Test set")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "recurrent_digits.png")
    plt.close(figure)
    print(f"Saved {args.out / 'recurrent_digits.png'}")


if __name__ == "__main__":
    main()
