"""A small GAN: a generator learns to sample points on a ring, and a discriminator to tell them from data."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt

from tinygrad_nn import (
    Adam,
    BCELoss,
    Dense,
    Random,
    Sequential,
    cosine_schedule,
    jit,
    leaky_relu,
    manual_seed,
)

BATCH_SIZE, NOISE_SIZE, WIDTH = 128, 4, 48
RADIUS, THICKNESS = 2.0, 0.1


def sample_ring(rng: np.random.Generator, count: int) -> Any:
    angle, radius = rng.uniform(0, 2 * np.pi, count), rng.normal(RADIUS, THICKNESS, count)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]).astype(np.float32)


def build_network(in_features: int, out_features: int) -> Sequential:
    return Sequential(
        Dense(in_features, WIDTH, leaky_relu), Dense(WIDTH, WIDTH, leaky_relu), Dense(WIDTH, out_features)
    )


def fit(steps: int, seed: int) -> tuple[Sequential, str]:
    manual_seed(seed)
    generator, discriminator, noise = build_network(NOISE_SIZE, 2), build_network(2, 1), Random(seed)
    generator_optimizer, discriminator_optimizer = (
        Adam(model.parameters(), lr=cosine_schedule(0.001, steps), betas=(0.5, 0.999))
        for model in (generator, discriminator)
    )
    loss, real, fake = BCELoss(from_logits=True), np.ones(BATCH_SIZE), np.zeros(BATCH_SIZE)

    @jit
    def step(points: Any) -> None:
        generated = generator(noise.normal(size=(BATCH_SIZE, NOISE_SIZE)))

        discriminator_optimizer.zero_grad()
        (loss(discriminator(points), real) + loss(discriminator(generated.detach()), fake)).backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        loss(discriminator(generated), real).backward()  # the non-saturating generator loss
        generator_optimizer.step()

    rng = np.random.default_rng(seed)
    for _ in range(steps):
        step(sample_ring(rng, BATCH_SIZE))
    return generator, step.backend


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)

    generator, backend = fit(args.steps, args.seed)
    rng = np.random.default_rng(args.seed)
    generated = generator.predict(rng.normal(size=(1000, NOISE_SIZE)))
    radii = np.linalg.norm(generated, axis=1)
    print(f"Back end: {backend}")
    print(f"Radius {radii.mean():.2f} and spread {radii.std():.2f}, against {RADIUS} and {THICKNESS}")

    figure, ax = plt.subplots(figsize=(5, 5), layout="constrained")
    ax.scatter(*sample_ring(rng, 1000).T, s=6, label="real")
    ax.scatter(*generated.T, s=6, label="generated")
    ax.set(aspect="equal", title=f"After {args.steps:,} steps")
    ax.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "gan.png")
    print(f"Saved {args.out / 'gan.png'}")


if __name__ == "__main__":
    main()
