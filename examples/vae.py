"""Generate digits with a variational autoencoder.

An encoder maps each 8 x 8 digit to a Gaussian over a few latent variables, and a decoder reconstructs the
digit from a sample of them. The cost is the reconstruction loss plus the Gaussian's Kullback-Leibler
divergence from N(0, 1). After training, the decoder maps N(0, 1) noise to digits.

    python examples/vae.py
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tinygrad_nn import (
    Adam,
    Dense,
    Module,
    Random,
    Sequential,
    manual_seed,
    plot,
    relu,
    sigmoid,
    softplus,
    train,
)

PIXELS, HIDDEN_SIZE, PLOTTED_COUNT = 64, 128, 32


class VAE(Module):
    def __init__(self, latent: int) -> None:
        self.encoder = Sequential(Dense(PIXELS, HIDDEN_SIZE, relu), Dense(HIDDEN_SIZE, 2 * latent))
        self.decoder = Sequential(Dense(latent, HIDDEN_SIZE, relu), Dense(HIDDEN_SIZE, PIXELS))
        self.noise = Random()

    def forward(self, x: Any) -> Any:
        """Each digit's cost in nats, which is the negative evidence lower bound."""
        mean, log_std = np.split(self.encoder(x), 2, axis=1)
        std = np.exp(log_std)
        code = self.noise.normal(mean, std, dtype=np.float32)  # the reparameterisation trick
        divergence = np.sum((mean**2 + std**2 - 1) / 2 - log_std, axis=1)
        return compute_reconstruction_loss(self.decoder(code), x) + divergence


def compute_reconstruction_loss(logits: Any, x: Any) -> Any:
    """The binary cross-entropy of sigmoid(logits) against the pixels, summed over each digit."""
    return np.sum(softplus(logits) - x * logits, axis=1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=300, help="passes over the training digits")
    parser.add_argument("--latent", type=int, default=8, help="number of latent variables")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights, the noise and the split")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if min(args.epochs, args.latent) < 1:
        parser.error("--epochs and --latent must be at least 1")

    digits = load_digits().data.astype(np.float32) / 16
    training, test = train_test_split(digits, test_size=0.2, random_state=args.seed)

    manual_seed(args.seed)
    model = VAE(args.latent)
    optimizer = Adam(model.parameters(), lr=0.002)
    history = train(model, np.mean, (training,), optimizer, epochs=args.epochs, batch_size=64)

    mean_image = np.clip(training.mean(axis=0), 0.001, 0.999)
    baseline = compute_reconstruction_loss(np.log(mean_image / (1 - mean_image)), test).mean().item()
    print(f"Back end: {history.backend} ({history.backend_reason})")
    print(f"Test cost: {model.predict(test).mean():.2f} nats a digit; the average digit gives {baseline:.2f}")

    generated = sigmoid(model.decoder(model.noise.normal(size=(PLOTTED_COUNT, args.latent))))
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    plot.image_grid(test, limit=PLOTTED_COUNT, ax=left).set_title("Real digits")
    plot.image_grid(generated.data, limit=PLOTTED_COUNT, ax=right).set_title("Decoded from noise")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "vae.png")
    print(f"Saved {args.out / 'vae.png'}")


if __name__ == "__main__":
    main()
