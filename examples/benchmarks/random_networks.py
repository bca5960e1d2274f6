"""Networks generated from a seed, to benchmark the compiler on models that it was not tuned for."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from .blocks import Transformer
from .layers import (
    ACTIVATIONS,
    GATES,
    ChannelsLast,
    Conv,
    Dense,
    FlatDense,
    Layer,
    MeanOverTime,
    Norm,
    Pool,
    Recurrent,
    Shape,
    stack_layers,
)
from .workloads import CUSTOM_LOSSES, JAX, JAX_SCAN_AND_STEP, Workload

type Specs = list[tuple[Any, ...]]


def make_random_mlp(seed: int) -> Workload:
    """Widths from 3 to 128, one to five layers, any batch size, with a user-defined activation and loss."""
    rng = np.random.default_rng(seed)
    sizes = tuple(
        round(float(width)) for width in np.exp(rng.uniform(np.log(3), np.log(128), rng.integers(2, 7)))
    )
    batch = round(2 ** rng.uniform(0, 11))
    batch_count = max(1, round(2048 / batch))
    weight_count = sum(a * b for a, b in itertools.pairwise(sizes))
    steps = 5e9 / ((batch + 16) * (weight_count + 20 * sum(sizes)) + 4e4)  # about 1 s for the fastest peer
    return Workload(
        f"random {seed}",
        sizes,
        str(rng.choice(list(ACTIVATIONS))),
        str(rng.choice(list(CUSTOM_LOSSES))),
        batch * batch_count,
        batch,
        str(rng.choice(["sgd", "adam"])),
        1e-4,
        max(1, round(steps / batch_count)),
        3.8,
        JAX,
        str(rng.choice(["float32", "float64"])),
    )


def _sample_size(rng: np.random.Generator, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _choose(rng: np.random.Generator, *options: Any) -> Any:
    return options[rng.integers(len(options))]


def _sample_conv_specs(rng: np.random.Generator, shape: Shape, activation: str, count: int) -> Specs:
    specs: Specs = []
    for _ in range(count):
        kernel = _choose(rng, 3, 3, 5)
        length = stack_layers(shape, *specs)[-1].get_output_shape()[0] if specs else shape[0]
        can_downsample = length >= 12
        padding = _choose(rng, 0, kernel // 2) if can_downsample else kernel // 2
        downsampling = _choose(rng, "Max", "Max", "Avg", "stride", None) if can_downsample else None
        specs.append(
            (
                Conv,
                _sample_size(rng, 4, 32),
                kernel,
                2 if downsampling == "stride" else 1,
                padding,
                activation,
            )
        )
        if rng.random() < 0.4:
            specs.append((Norm, "Batch"))
        if downsampling in ("Max", "Avg"):
            specs.append((Pool, downsampling))
    return specs


def _sample_conv_body(rng: np.random.Generator, activation: str, shape: Shape) -> tuple[Layer, ...]:
    specs = _sample_conv_specs(rng, shape, activation, _choose(rng, 1, 2, 3))
    return stack_layers(shape, *specs, (FlatDense, _sample_size(rng, 8, 64), activation))


def _sample_image_body(rng: np.random.Generator, activation: str) -> tuple[Layer, ...]:
    side = _sample_size(rng, 8, 32)
    return _sample_conv_body(rng, activation, (side, side, _choose(rng, 1, 3)))


def _sample_signal_body(rng: np.random.Generator, activation: str) -> tuple[Layer, ...]:
    return _sample_conv_body(rng, activation, (_sample_size(rng, 24, 256), _sample_size(rng, 1, 8)))


def _sample_recurrent_body(rng: np.random.Generator, activation: str) -> tuple[Layer, ...]:
    specs: Specs = []
    if rng.random() < 0.3:
        specs += [(Recurrent, _choose(rng, *GATES), _sample_size(rng, 8, 64), False), (Norm, "Layer")]
    specs.append((Recurrent, _choose(rng, *GATES), _sample_size(rng, 8, 96), True))
    return stack_layers((_sample_size(rng, 8, 100), _sample_size(rng, 1, 16)), *specs)


def _sample_attention_body(rng: np.random.Generator, activation: str) -> tuple[Layer, ...]:
    heads = _choose(rng, 1, 2, 4)
    width = heads * _sample_size(rng, 6, 20)
    block = Transformer, heads, _choose(rng, False, True), width * _choose(rng, 1, 2, 4), activation
    shape = _sample_size(rng, 8, 64), _sample_size(rng, 2, 16)
    return stack_layers(shape, (Dense, width), *[block] * _choose(rng, 1, 2), (MeanOverTime,))


def _sample_mixed_body(rng: np.random.Generator, activation: str) -> tuple[Layer, ...]:
    """Dense layers with normalisation between them, or a convolution that feeds a recurrent layer."""
    if rng.random() < 0.5:
        norm = Norm, _choose(rng, "Layer", "Batch")
        pairs = [((Dense, _sample_size(rng, 8, 128), activation), norm) for _ in range(_choose(rng, 1, 2, 3))]
        return stack_layers((_sample_size(rng, 4, 128),), *itertools.chain(*pairs))
    shape = _sample_size(rng, 16, 100), _sample_size(rng, 1, 8)
    last = Recurrent, _choose(rng, *GATES), _sample_size(rng, 8, 64), True
    return stack_layers(shape, *_sample_conv_specs(rng, shape, activation, 1), (ChannelsLast,), last)


FAMILIES = (
    _sample_image_body,
    _sample_signal_body,
    _sample_recurrent_body,
    _sample_attention_body,
    _sample_mixed_body,
)


def make_random_layered_network(seed: int) -> Workload:
    """Convolutions, recurrence, attention and normalisation. `seed` modulo 5 selects the family."""
    rng = np.random.default_rng(seed)
    activation = _choose(rng, "relu", _choose(rng, *ACTIVATIONS))
    body, batch = FAMILIES[seed % len(FAMILIES)](rng, activation), _sample_size(rng, 8, 128)
    workload = Workload(
        f"layers {seed}",
        (*body[-1].get_output_shape(), _sample_size(rng, 2, 10)),
        activation,
        _choose(rng, "cross-entropy", "mse"),
        batch * round(1024 / batch),
        batch,
        _choose(rng, "sgd", "adam", "adam"),
        1e-4,
        1,
        2,
        JAX_SCAN_AND_STEP if isinstance(body[0], Conv) else JAX,
        _choose(rng, "float32", "float32", "float32", "float64"),
        body,
    )
    # An estimate of JAX's time per epoch, so that its run takes about 1 s.
    activation_count = workload.sample_count * sum(
        math.prod(layer.get_output_shape()) for layer in workload.layers
    )
    seconds = workload.flops / 2e10 + activation_count * 1e-8 + workload.steps * 5e-5
    return replace(workload, epochs=max(1, round(1 / seconds)))


RANDOM_GENERATORS = {"random": make_random_mlp, "layers": make_random_layered_network}
