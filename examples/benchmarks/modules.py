"""The tinygrad_nn implementations of the layers in blocks.py."""

from functools import partial
from typing import Any

import numpy as np

from tinygrad_nn import Embedding, Module, Random, Sequential, grad, softplus

from .blocks import VISCOSITY, compute_negative_elbo, compute_velocity


class Tokens(Module):
    def __init__(self, token: Embedding, position: Embedding) -> None:
        self.token, self.position = token, position

    def forward(self, tokens: Any) -> Any:
        return self.token(tokens) + self.position.weight


class Transformer(Module):
    def __init__(self, layers: Sequential) -> None:
        self.attention, self.feed_forward = layers[:2], layers[2:]

    def forward(self, x: Any) -> Any:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class Branches(Module):
    def __init__(self, main: Sequential, shortcut: Sequential, concatenates: bool) -> None:
        self.main, self.shortcut, self.concatenates = main, shortcut, concatenates

    def forward(self, x: Any) -> Any:
        main, shortcut = self.main(x), self.shortcut(x)
        return np.concatenate([main, shortcut], 1) if self.concatenates else main + shortcut


class Autoencoder(Module):
    def __init__(self, layers: Sequential) -> None:
        self.encoder, self.decoder, self.stream = layers[:2], layers[2:], Random(0)

    def noise(self, like: Any) -> Any:
        return self.stream.normal(size=like.shape, dtype=like.dtype)

    def forward(self, x: Any) -> Any:
        return compute_negative_elbo(np, softplus, self.encoder, self.decoder, self.noise, x)


class Burgers(Module):
    def __init__(self, network: Sequential) -> None:
        self.network = network

    def forward(self, points: Any) -> Any:
        """Samples are independent, so the gradient of a sum contains the derivative for each sample."""
        u, x, t = partial(compute_velocity, np, self.network), points[:, :1], points[:, 1:]
        u_x = grad(lambda x: u(x, t).sum())
        u_xx = grad(lambda x: u_x(x).sum())
        u_t = grad(lambda t: u(x, t).sum())
        return u_t(t) + u(x, t) * u_x(x) - VISCOSITY * u_xx(x)
