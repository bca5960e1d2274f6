"""Generate digits with a diffusion model, whose denoiser is a small U-Net.

Training mixes each 8 x 8 digit with Gaussian noise, as cos(angle) * digit + sin(angle) * noise for a random
angle from 0 to 90 degrees. The U-Net gets the mixture, the angle and the label, and estimates the digit.
Sampling starts from pure noise, and lowers the angle in small steps, in a loop that `scan` compiles once.

    python examples/diffusion.py
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from tinygrad_nn import (
    Adam,
    Conv2d,
    ConvTranspose2d,
    Dense,
    Embedding,
    GroupNorm,
    Module,
    MSELoss,
    Random,
    Sequential,
    cosine_schedule,
    jit,
    manual_seed,
    no_grad,
    plot,
    scan,
    silu,
    train,
)

CLASS_COUNT, CONDITION_SIZE, GROUP_COUNT, BATCH_SIZE = 10, 32, 4, 32
SAMPLING_STEPS, SAMPLES_PER_CLASS, PLOTTED_ROWS = 50, 10, 6


class Block(Module):
    """A convolution whose normalised channels are shifted by the condition."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        self.conv = Conv2d(in_channels, out_channels, 3, stride, padding=1)
        self.norm, self.shift = GroupNorm(GROUP_COUNT, out_channels), Dense(CONDITION_SIZE, out_channels)

    def forward(self, x: Any, condition: Any) -> Any:
        return silu(self.norm(self.conv(x)) + self.shift(condition)[:, :, None, None])


class UNet(Module):
    """Halves the resolution and restores it. A skip connection carries the fine detail."""

    def __init__(self, width: int) -> None:
        self.label = Embedding(CLASS_COUNT, CONDITION_SIZE)
        self.angle = Sequential(Dense(1, CONDITION_SIZE, np.sin), Dense(CONDITION_SIZE, CONDITION_SIZE))
        self.encode, self.down = Block(1, width), Block(width, 2 * width, stride=2)
        self.middle = Block(2 * width, 2 * width)
        self.up = ConvTranspose2d(2 * width, width, 2, stride=2)
        self.decode, self.head = Block(2 * width, width), Conv2d(width, 1, 3, padding=1)

    def forward(self, noisy: Any, angles: Any, labels: Any) -> Any:
        condition = self.label(labels) + self.angle(angles.reshape(-1, 1))
        fine = self.encode(noisy, condition)
        coarse = self.middle(self.down(fine, condition), condition)
        return self.head(self.decode(np.concatenate([fine, self.up(coarse)], axis=1), condition))


class Diffusion(Module):
    def __init__(self, width: int) -> None:
        self.unet, self.random = UNet(width), Random()

    def forward(self, images: Any, labels: Any) -> Any:
        """The U-Net's estimate of `images`, from a copy with a random amount of noise."""
        angles = self.random.uniform(0, np.pi / 2, (len(images), 1, 1, 1), dtype=np.float32)
        noise = self.random.normal(size=images.shape, dtype=np.float32)
        return self.unet(np.cos(angles) * images + np.sin(angles) * noise, angles, labels)

    @no_grad()
    def sample_images(self, labels: Any) -> Any:
        """The images after each step, of shape (steps, batch, 1, 8, 8). The last have no noise."""

        def denoise(x: Any, angle_pair: Any) -> tuple[Any, Any]:
            """Draw the less noisy images from their Gaussian posterior, given `x` and the estimate."""
            angle, next_angle = angle_pair
            estimate = np.clip(self.unet(x, angle, labels), -1, 1)
            old_noise = (x - np.cos(angle) * estimate) / np.sin(angle)
            new_noise = self.random.normal(size=x.shape, dtype=np.float32)
            correlation = np.tan(next_angle) / np.tan(angle)
            noise = correlation * old_noise + np.sqrt(1 - correlation**2) * new_noise
            x = np.cos(next_angle) * estimate + np.sin(next_angle) * noise
            return x, x

        angles = np.linspace(np.pi / 2, 0, SAMPLING_STEPS + 1, dtype=np.float32)
        pure_noise = self.random.normal(size=(len(labels), 1, 8, 8), dtype=np.float32)
        _, steps = scan(denoise, pure_noise, (angles[:-1], angles[1:]))
        return steps


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=120, help="passes over the digits")
    parser.add_argument("--width", type=int, default=16, help=f"channels, a multiple of {GROUP_COUNT}")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights and the noise")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if min(args.epochs, args.width) < 1 or args.width % GROUP_COUNT:
        parser.error(f"--epochs must be at least 1, and --width a positive multiple of {GROUP_COUNT}")

    digits = load_digits()
    images = digits.images[:, None].astype(np.float32) / 8 - 1  # from -1 to 1

    manual_seed(args.seed)
    model, step_count = Diffusion(args.width), args.epochs * -(-len(images) // BATCH_SIZE)
    optimizer = Adam(model.parameters(), lr=cosine_schedule(0.01, step_count))
    data = (images, digits.target), images
    history = train(model, MSELoss(), data, optimizer, epochs=args.epochs, batch_size=BATCH_SIZE)
    print(f"Training back end: {history.backend} ({history.backend_reason})")

    labels = np.tile(np.arange(CLASS_COUNT), SAMPLES_PER_CLASS)
    sampler = jit(model.sample_images, backend=history.backend)
    steps = np.clip((sampler(labels).data + 1) / 2, 0, 1)
    print(f"Sampling back end: {sampler.backend}")
    classifier = KNeighborsClassifier().fit(digits.data / 16, digits.target)
    accuracy = classifier.score(steps[-1].reshape(len(labels), -1), labels)
    print(f"A nearest-neighbour classifier reads {accuracy:.0%} of the samples as the requested digit")

    figure, (left, right) = plt.subplots(
        1, 2, figsize=(10, 3.6), layout="constrained", gridspec_kw={"wspace": 0.08}
    )
    plotted_steps = np.linspace(0, SAMPLING_STEPS - 1, PLOTTED_ROWS).astype(int)
    grid = {"columns": CLASS_COUNT, "limit": PLOTTED_ROWS * CLASS_COUNT}
    plot.image_grid(np.concatenate(steps[plotted_steps, :CLASS_COUNT]), ax=left, **grid)
    left.set_title(f"From noise (top) to digits in {SAMPLING_STEPS} steps")
    plot.image_grid(steps[-1], ax=right, **grid).set_title("Generated digits")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "diffusion.png")
    print(f"Saved {args.out / 'diffusion.png'}")


if __name__ == "__main__":
    main()
