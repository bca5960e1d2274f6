"""Layer specifications, each with its shapes and its implementation in each library.

Shapes are those of one sample with its channels last, as JAX has them. Our convolutions and PyTorch's have
the channels first. Weights come in the shapes and the order of our `parameters()`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

type Shape = tuple[int, ...]
type SpecTuple = tuple[tuple[Any, ...], ...]  # the `specs` of `stack_layers`

# `xp` is NumPy or `jax.numpy`. The activations that no library provides represent user-defined ones.
ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "tanh": lambda xp, x: xp.tanh(x),
    "softsign": lambda xp, x: x / (1 + abs(x)),
    "swish": lambda xp, x: x / (1 + xp.exp(-x)),
    "elu": lambda xp, x: xp.where(x > 0, x, xp.expm1(x)),
    "snake": lambda xp, x: x + xp.sin(x) ** 2 / 2,
    "squareplus": lambda xp, x: (x + xp.sqrt(x * x + 4)) / 2,
    "gaussian": lambda xp, x: xp.exp(-x * x),
}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _get_our_activation(nn: Any, name: str | None) -> Any:
    return name and (getattr(nn, name) if name in ("relu", "tanh") else partial(ACTIVATIONS[name], np))


def _apply_jax_activation(jax: Any, name: str | None, x: Any) -> Any:
    if name is None:
        return x
    return jax.nn.relu(x) if name == "relu" else ACTIVATIONS[name](jax.numpy, x)


def _build_pytorch_activation(nn: Any, name: str | None) -> list[Any]:
    return [{"relu": nn.ReLU, "tanh": nn.Tanh, "swish": nn.SiLU}[name]()] if name else []


@dataclass(frozen=True)
class Layer:
    """Subclasses define `build_ours` and `apply_jax`, and `build_pytorch` if a workload needs it."""

    shape: Shape  # of the input

    def get_output_shape(self) -> Shape:
        return self.shape

    def get_weight_shapes(self) -> list[Shape]:
        return []

    def count_multiplications(self) -> int:
        """The multiplications in the forward pass's matrix products, for one sample."""
        return 0

    def count_input_multiplications(self) -> int:
        """The multiplications that read the layer's input, whose gradient a first layer does not need."""
        return self.count_multiplications()

    def init_weights(self, rng: np.random.Generator) -> list[Any]:
        """Glorot-uniform weights and zero biases."""
        arrays = []
        for shape in self.get_weight_shapes():
            limit = np.sqrt(6 / (sum(shape[:2]) * math.prod(shape[2:])))
            arrays.append(rng.uniform(-limit, limit, shape) if len(shape) > 1 else np.zeros(shape))
        return arrays

    def to_jax_layout(self, weights: list[Any]) -> list[Any]:
        """(out, in, *kernel) becomes (*kernel, in, out)."""
        return [np.moveaxis(w, (0, 1), (-1, -2)) if w.ndim > 1 else w for w in weights]

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, list(vars(self).values())[1:]))})"


def stack_layers(shape: Shape, *specs: tuple[Any, ...]) -> tuple[Layer, ...]:
    """Layers from `specs` such as (Dense, 10). Each receives the output shape of the previous layer."""
    layers = []
    for kind, *settings in specs:
        layers.append(kind(shape, *settings))
        shape = layers[-1].get_output_shape()
    return tuple(layers)


def zip_weights(layers: Sequence[Any], weights: Iterable[Any]) -> list[tuple[Any, list[Any]]]:
    remaining = iter(weights)
    return [(layer, [next(remaining) for _ in layer.get_weight_shapes()]) for layer in layers]


def build_our_model(nn: Any, layers: Sequence[Any], dtype: str) -> Any:
    return nn.Sequential(*[part for layer in layers for part in layer.build_ours(nn, dtype)])


def build_pytorch_layers(nn: Any, layers: Sequence[Any]) -> Any:
    return nn.Sequential(*[part for layer in layers for part in layer.build_pytorch(nn)])


def convert_weights_to_jax(layers: Sequence[Layer], weights: Sequence[Any]) -> list[Any]:
    return [
        array
        for layer, layer_weights in zip_weights(layers, weights)
        for array in layer.to_jax_layout(layer_weights)
    ]


def jax_forward(jax: Any, layers: Sequence[Layer], weights: Iterable[Any], key: Any, x: Any) -> Any:
    for layer, layer_weights in zip_weights(layers, weights):
        x = layer.apply_jax(jax, layer_weights, key, x)
    return x


@dataclass(frozen=True)
class Dense(Layer):
    width: int
    activation: str | None = None

    def get_output_shape(self) -> Shape:
        return (*self.shape[:-1], self.width)

    def get_weight_shapes(self) -> list[Shape]:
        return [(self.width, self.shape[-1]), (self.width,)]

    def count_multiplications(self) -> int:
        return math.prod(self.shape) * self.width

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [
            nn.Dense(
                *self.get_weight_shapes()[0][::-1], _get_our_activation(nn, self.activation), dtype=dtype
            )
        ]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        return _apply_jax_activation(jax, self.activation, x @ weights[0] + weights[1])

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [
            nn.Linear(*self.get_weight_shapes()[0][::-1]),
            *_build_pytorch_activation(nn, self.activation),
        ]


class FlatDense(Dense):
    """A dense layer on flattened feature maps. JAX's weights are reordered to avoid a transpose."""

    def get_output_shape(self) -> Shape:
        return (self.width,)

    def get_weight_shapes(self) -> list[Shape]:
        return [(self.width, math.prod(self.shape)), (self.width,)]

    def to_jax_layout(self, weights: list[Any]) -> list[Any]:
        kernel, bias = super().to_jax_layout([weights[0].reshape(self.width, self.shape[-1], -1), weights[1]])
        return [kernel.reshape(-1, self.width), bias]

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [nn.Flatten(), *super().build_ours(nn, dtype)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        return super().apply_jax(jax, weights, key, x.reshape(len(x), -1))

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [nn.Flatten(), *super().build_pytorch(nn)]


@dataclass(frozen=True)
class Conv(Layer):
    channels: int
    kernel: int
    stride: int
    padding: int
    activation: str | None = None

    def get_output_shape(self) -> Shape:
        lengths = [(n + 2 * self.padding - self.kernel) // self.stride + 1 for n in self.shape[:-1]]
        return (*lengths, self.channels)

    def get_weight_shapes(self) -> list[Shape]:
        return [(self.channels, self.shape[-1], *[self.kernel] * (len(self.shape) - 1)), (self.channels,)]

    def count_multiplications(self) -> int:
        return math.prod(self.get_output_shape()[:-1]) * math.prod(self.get_weight_shapes()[0])

    def _build_module(self, nn: Any, **options: Any) -> Any:
        kind = getattr(nn, f"Conv{len(self.shape) - 1}d")
        return kind(self.shape[-1], self.channels, self.kernel, self.stride, self.padding, **options)

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [self._build_module(nn, dtype=dtype, activation=_get_our_activation(nn, self.activation))]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        axes = "HW"[: x.ndim - 2]
        x = jax.lax.conv_general_dilated(
            x,
            weights[0],
            [self.stride] * len(axes),
            [(self.padding, self.padding)] * len(axes),
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        )
        return _apply_jax_activation(jax, self.activation, x + weights[1])

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [self._build_module(nn), *_build_pytorch_activation(nn, self.activation)]


@dataclass(frozen=True)
class UpConv(Layer):
    """A transposed convolution with a 2 × 2 kernel and stride 2, which doubles the height and the width."""

    channels: int

    def get_output_shape(self) -> Shape:
        return (2 * self.shape[0], 2 * self.shape[1], self.channels)

    def get_weight_shapes(self) -> list[Shape]:
        return [(self.shape[-1], self.channels, 2, 2), (self.channels,)]

    def count_multiplications(self) -> int:
        return math.prod(self.get_output_shape()) * self.shape[-1]

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [nn.ConvTranspose2d(self.shape[-1], self.channels, 2, 2, dtype=dtype)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        # The windows are disjoint, so one product avoids the zeros that `conv_transpose` inserts.
        blocks = jax.numpy.einsum("nhwc,ijoc->nhiwjo", x, weights[0])
        return blocks.reshape(len(x), *self.get_output_shape()) + weights[1]

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [nn.ConvTranspose2d(self.shape[-1], self.channels, 2, 2)]


@dataclass(frozen=True)
class Activation(Layer):
    name: str

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [_get_our_activation(nn, self.name)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        return _apply_jax_activation(jax, self.name, x)

    def build_pytorch(self, nn: Any) -> list[Any]:
        return _build_pytorch_activation(nn, self.name)


@dataclass(frozen=True)
class Pool(Layer):
    """Halves each length."""

    kind: str  # "Max" or "Avg"

    def get_output_shape(self) -> Shape:
        return (*[n // 2 for n in self.shape[:-1]], self.shape[-1])

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return self.build_pytorch(nn)

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        # A reshape avoids the gradient of `reduce_window`, which XLA runs as a scatter on a CPU.
        *lengths, channels = self.get_output_shape()
        x = x[:, *[slice(2 * n) for n in lengths]]
        x = x.reshape(len(x), *[size for n in lengths for size in (n, 2)], channels)
        return (x.max if self.kind == "Max" else x.mean)(tuple(range(2, x.ndim - 1, 2)))

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [getattr(nn, f"{self.kind}Pool{len(self.shape) - 1}d")(2)]


class ChannelsLast(Layer):
    """Transposes the output of a 1-D convolution to (time, features), which is already JAX's layout."""

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [lambda x: x.swapaxes(1, 2)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        return x


class GlobalAvgPool(Layer):
    def get_output_shape(self) -> Shape:
        return self.shape[-1:]

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [lambda x: x.mean(axis=(2, 3))]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        return x.mean(axis=(1, 2))

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


class MeanOverTime(Layer):
    def get_output_shape(self) -> Shape:
        return self.shape[1:]

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [lambda x: x.mean(axis=1)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        return x.mean(axis=1)


@dataclass(frozen=True)
class Norm(Layer):
    """The JAX version omits the running statistics of a BatchNorm, which training does not read."""

    kind: str  # "Layer" or "Batch"

    def get_weight_shapes(self) -> list[Shape]:
        return [self.shape[-1:]] * 2

    def init_weights(self, rng: np.random.Generator) -> list[Any]:
        return [np.ones(self.shape[-1]), np.zeros(self.shape[-1])]

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [getattr(nn, f"{self.kind}Norm")(self.shape[-1], dtype=dtype)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        axes = -1 if self.kind == "Layer" else tuple(range(x.ndim - 1))
        return jax.nn.standardize(x, axes, epsilon=1e-5) * weights[0] + weights[1]

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [(nn.LayerNorm if self.kind == "Layer" else nn.BatchNorm2d)(self.shape[-1])]


@dataclass(frozen=True)
class GroupNorm(Norm):
    kind: str = "Group"
    groups: int = 4

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [nn.GroupNorm(self.groups, self.shape[-1], dtype=dtype)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        grouped = x.reshape(len(x), -1, self.groups, self.shape[-1] // self.groups)
        return jax.nn.standardize(grouped, (1, 3), epsilon=1e-5).reshape(x.shape) * weights[0] + weights[1]

    def build_pytorch(self, nn: Any) -> list[Any]:
        return [nn.GroupNorm(self.groups, self.shape[-1])]


@dataclass(frozen=True)
class Recurrent(Layer):
    kind: str  # one of GATES
    width: int
    last: bool

    def get_output_shape(self) -> Shape:
        return (self.width,) if self.last else (self.shape[0], self.width)

    def get_weight_shapes(self) -> list[Shape]:
        gate_units = GATES[self.kind] * self.width
        return [(gate_units, self.shape[1]), (gate_units, self.width), (gate_units,), (gate_units,)]

    def count_multiplications(self) -> int:
        return self.count_input_multiplications() + self.shape[0] * math.prod(self.get_weight_shapes()[1])

    def count_input_multiplications(self) -> int:
        return self.shape[0] * math.prod(self.get_weight_shapes()[0])

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [getattr(nn, self.kind)(self.shape[1], self.width, last=self.last, dtype=dtype)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        jnp, sigmoid = jax.numpy, jax.nn.sigmoid
        weight_ih, weight_hh, bias_ih, bias_hh = weights

        def cell(state: list[Any], from_input: Any) -> tuple[list[Any], Any]:
            from_hidden = state[0] @ weight_hh
            if self.kind == "RNN":
                state = [jnp.tanh(from_input + from_hidden)]
            elif self.kind == "GRU":
                x_reset, x_update, x_new = jnp.split(from_input, 3, 1)
                h_reset, h_update, h_new = jnp.split(from_hidden + bias_hh, 3, 1)
                new = jnp.tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
                state = [new + sigmoid(x_update + h_update) * (state[0] - new)]
            else:
                input_gate, forget_gate, candidate, output_gate = jnp.split(from_input + from_hidden, 4, 1)
                cell_state = sigmoid(forget_gate) * state[1] + sigmoid(input_gate) * jnp.tanh(candidate)
                state = [sigmoid(output_gate) * jnp.tanh(cell_state), cell_state]
            return state, None if self.last else state[0]

        # The input projection does not depend on the state, so it is hoisted out of the loop.
        from_inputs = x.swapaxes(0, 1) @ weight_ih + (bias_ih if self.kind == "GRU" else bias_ih + bias_hh)
        zeros = [jnp.zeros((len(x), self.width), x.dtype)] * (2 if self.kind == "LSTM" else 1)
        state, outputs = jax.lax.scan(cell, zeros, from_inputs)
        return state[0] if self.last else outputs.swapaxes(0, 1)

    def build_pytorch(self, nn: Any) -> list[Any]:
        layer = getattr(nn, self.kind)(self.shape[1], self.width, batch_first=True)
        layer.register_forward_hook(lambda _, x, result: result[0][:, -1] if self.last else result[0])
        return [layer]


@dataclass(frozen=True)
class Attention(Layer):
    heads: int
    causal: bool

    def get_weight_shapes(self) -> list[Shape]:
        width = self.shape[1]
        return [(3 * width, width), (3 * width,), (width, width), (width,)]

    def count_multiplications(self) -> int:
        time, width = self.shape
        return 4 * time * width**2 + 2 * time**2 * width

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        return [nn.MultiheadAttention(self.shape[1], self.heads, self.causal, dtype=dtype)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        jnp = jax.numpy
        projected = (x @ weights[0] + weights[1]).reshape(*x.shape[:2], 3, self.heads, -1)
        queries, keys, values = jnp.unstack(projected, axis=2)
        scores = jnp.einsum("nqhd,nkhd->nhqk", queries * queries.shape[-1] ** -0.5, keys)
        if self.causal:
            scores = jnp.where(np.tri(self.shape[0], dtype=bool), scores, -jnp.inf)
        attended = jnp.einsum("nhqk,nkhd->nqhd", jax.nn.softmax(scores), values)
        return attended.reshape(x.shape) @ weights[2] + weights[3]
