"""Layers that need a custom `Module` in tinygrad_nn. The modules are in modules.py, imported lazily."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .layers import (
    Attention,
    Dense,
    Layer,
    Norm,
    Shape,
    SpecTuple,
    build_our_model,
    build_pytorch_layers,
    convert_weights_to_jax,
    jax_forward,
    stack_layers,
)

VISCOSITY = 0.01 / np.pi


@dataclass(frozen=True)
class Tokens(Layer):
    """A learned vector for each token, plus one for each position."""

    vocabulary: int
    width: int

    def get_output_shape(self) -> Shape:
        return (*self.shape, self.width)

    def get_weight_shapes(self) -> list[Shape]:
        return [(self.vocabulary, self.width), self.get_output_shape()]

    def to_jax_layout(self, weights: list[Any]) -> list[Any]:
        return weights

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        from . import modules

        return [modules.Tokens(*[nn.Embedding(*shape, dtype=dtype) for shape in self.get_weight_shapes()])]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        return weights[0][x] + weights[1]


class Block(Layer):
    """A composite layer. Its tinygrad_nn implementation is the class of the same name in modules.py."""

    def get_sublayers(self) -> tuple[Layer, ...]:
        raise NotImplementedError

    def get_weight_shapes(self) -> list[Shape]:
        return [shape for layer in self.get_sublayers() for shape in layer.get_weight_shapes()]

    def count_multiplications(self) -> int:
        return sum(layer.count_multiplications() for layer in self.get_sublayers())

    def count_input_multiplications(self) -> int:
        return self.get_sublayers()[0].count_input_multiplications()

    def init_weights(self, rng: np.random.Generator) -> list[Any]:
        return [array for layer in self.get_sublayers() for array in layer.init_weights(rng)]

    def to_jax_layout(self, weights: list[Any]) -> list[Any]:
        return convert_weights_to_jax(self.get_sublayers(), weights)

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        from . import modules

        return [getattr(modules, type(self).__name__)(build_our_model(nn, self.get_sublayers(), dtype))]


@dataclass(frozen=True)
class Transformer(Block):
    """Attention and then two dense layers, each after a LayerNorm and added to its input."""

    heads: int
    causal: bool
    hidden: int
    activation: str

    def get_sublayers(self) -> tuple[Layer, ...]:
        attention = (Norm, "Layer"), (Attention, self.heads, self.causal)
        feed_forward = (Norm, "Layer"), (Dense, self.hidden, self.activation), (Dense, self.shape[-1])
        return stack_layers(self.shape, *attention, *feed_forward)

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        x = x + jax_forward(jax, self.get_sublayers()[:2], weights[:6], key, x)
        return x + jax_forward(jax, self.get_sublayers()[2:], weights[6:], key, x)


@dataclass(frozen=True)
class Branches(Block):
    """Two sequences of layers on one image. Their outputs are added, or concatenated along the channels."""

    main: SpecTuple
    shortcut: SpecTuple = ()
    concatenates: bool = False

    def get_branches(self) -> list[tuple[Layer, ...]]:
        return [stack_layers(self.shape, *specs) for specs in (self.main, self.shortcut)]

    def get_sublayers(self) -> tuple[Layer, ...]:
        return sum(self.get_branches(), ())

    def get_output_shape(self) -> Shape:
        main, shortcut = (
            layers[-1].get_output_shape() if layers else self.shape for layers in self.get_branches()
        )
        return (*main[:-1], main[-1] + shortcut[-1]) if self.concatenates else main

    def _merge_outputs(self, xp: Any, channel_axis: int, main: Any, shortcut: Any) -> Any:
        return xp.concatenate([main, shortcut], channel_axis) if self.concatenates else main + shortcut

    def build_ours(self, nn: Any, dtype: str) -> list[Any]:
        from . import modules

        branches = [build_our_model(nn, layers, dtype) for layers in self.get_branches()]
        return [modules.Branches(*branches, self.concatenates)]

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        remaining = iter(weights)  # each branch consumes its own weights
        outputs = [jax_forward(jax, layers, remaining, key, x) for layers in self.get_branches()]
        return self._merge_outputs(jax.numpy, -1, *outputs)

    def build_pytorch(self, nn: Any) -> list[Any]:
        import torch

        branches = nn.ModuleList(build_pytorch_layers(nn, layers) for layers in self.get_branches())
        branches.forward = lambda x: self._merge_outputs(torch, 1, *[branch(x) for branch in branches])
        return [branches]


def compute_negative_elbo(xp: Any, softplus: Any, encoder: Any, decoder: Any, noise: Any, x: Any) -> Any:
    """The negative evidence lower bound (ELBO) of each sample, as in examples/vae.py."""
    mean, log_std = xp.split(encoder(x), 2, axis=1)
    std = xp.exp(log_std)
    logits = decoder(mean + std * noise(mean))
    divergence = xp.sum((mean**2 + std**2 - 1) / 2 - log_std, axis=1)
    return xp.sum(softplus(logits) - x * logits, axis=1) + divergence


@dataclass(frozen=True)
class Autoencoder(Block):
    """A variational autoencoder. Its output is the loss of each sample."""

    hidden: int
    latent: int

    def get_output_shape(self) -> Shape:
        return ()

    def get_sublayers(self) -> tuple[Layer, ...]:
        encoder = stack_layers(self.shape, (Dense, self.hidden, "relu"), (Dense, 2 * self.latent))
        return encoder + stack_layers((self.latent,), (Dense, self.hidden, "relu"), (Dense, *self.shape))

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, x: Any) -> Any:
        encoder = partial(jax_forward, jax, self.get_sublayers()[:2], weights[:4], key)
        decoder = partial(jax_forward, jax, self.get_sublayers()[2:], weights[4:], key)
        noise = lambda like: jax.random.normal(key, like.shape, like.dtype)  # noqa: E731
        return compute_negative_elbo(jax.numpy, jax.nn.softplus, encoder, decoder, noise, x)


def compute_velocity(xp: Any, network: Callable[[Any], Any], x: Any, t: Any) -> Any:
    """Satisfies the initial and boundary conditions for any `network`, as in examples/burgers.py."""
    return t * (1 - x**2) * network(xp.hstack([x, 2 * t - 1])) - xp.sin(np.pi * x)


@dataclass(frozen=True)
class Burgers(Block):
    """For samples (x, t), the residual u_t + u u_x - viscosity u_xx of a tanh network's velocity u."""

    width: int
    depth: int

    def get_output_shape(self) -> Shape:
        return (1,)

    def get_sublayers(self) -> tuple[Layer, ...]:
        return stack_layers(self.shape, *[(Dense, self.width, "tanh")] * self.depth, (Dense, 1))

    def count_multiplications(self) -> int:
        return 4 * super().count_multiplications()  # the minimum for u and its three derivatives

    def apply_jax(self, jax: Any, weights: list[Any], key: Any, points: Any) -> Any:
        """Uses forward-mode differentiation, which needs the fewest matrix products."""
        u = partial(
            compute_velocity, jax.numpy, partial(jax_forward, jax, self.get_sublayers(), weights, key)
        )
        x, t = points[:, :1], points[:, 1:]

        def value_and_derivative(function: Any, point: Any) -> Any:
            return jax.jvp(function, [point], [jax.numpy.ones_like(point)])

        (value, u_x), (_, u_xx) = value_and_derivative(partial(value_and_derivative, lambda x: u(x, t)), x)
        return value_and_derivative(partial(u, x), t)[1] + value * u_x - VISCOSITY * u_xx
