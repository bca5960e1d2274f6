"""A user's classes and functions. The archived pickles name this module, so its path and names are fixed."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import tinygrad_nn as nn


def mish(x):
    return x * np.tanh(nn.softplus(x))


def sum_cubes(x):
    return np.sum(x**3)


def compute_inverse_time_rate(step):
    return 0.05 / (1 + step)


if hasattr(nn, "jit"):

    @nn.jit
    def decorated_mish(x):
        return mish(x)


class ResidualNetwork(nn.Module):
    """Has parameters as attributes, in a list and in a dict, a constant, and a setting."""

    def __init__(self):
        self.gain = nn.Tensor(np.ones(4), requires_grad=True, name="gain")
        self.offset = nn.Tensor(np.arange(4.0))
        self.blocks = [nn.Dense(4, 4, mish, dtype=float), nn.Dropout(0.25)]
        self.heads = {"main": nn.Dense(4, 2, dtype=float), "bias": [nn.Tensor(0.5, requires_grad=True)]}
        self.scale = 0.5

    def forward(self, x):
        hidden = self.gain * x + self.offset
        for block in self.blocks:
            hidden = hidden + self.scale * block(hidden)
        return self.heads["main"](hidden) * self.heads["bias"][0]


class ScaledDense(nn.Dense):
    __slots__ = ("scale",)

    def __init__(self):
        super().__init__(4, 2, dtype=float)
        self.scale = 3

    def forward(self, x):
        return self.scale * super().forward(x)


class GaussianNoise(nn.Module):
    def __init__(self):
        self.random = nn.Random()

    def forward(self, x):
        return x + 0.1 * self.random.normal(size=x.shape) if self.training else x


class RunningCenter(nn.Module):
    """Replaces a Tensor attribute and a NumPy attribute in `forward`, and keeps an activation."""

    def __init__(self):
        self.mean, self.peak = nn.Tensor(np.zeros(4)), np.zeros(4)

    def forward(self, x):
        with nn.no_grad():
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.peak = self.peak + x.data.max(0)
        self.output = (x - self.mean).detach()
        return x - self.mean + self.peak


@dataclass
class LayerHolder:
    layer: nn.Module


def add_residual(layer, x):
    return x + layer(x)


class IndirectLayers(nn.Module):
    """Holds layers only through a dataclass and a partial."""

    def __init__(self):
        self.holder = LayerHolder(nn.Dense(4, 4, dtype=float))
        self.block = partial(add_residual, nn.Dense(4, 4, dtype=float))

    def forward(self, x):
        return self.block(self.holder.layer(x))


class PReLU(nn.Module):
    def __init__(self):
        self.slope = nn.Tensor(0.25, requires_grad=True)

    def forward(self, x):
        return np.where(x > 0, x, self.slope * x)


class RMSProp(nn.Optimizer):
    def __init__(self, params, lr, decay=0.9):
        super().__init__(params, lr)
        self.decay = decay

    def initial_state(self, param):
        return {"mean_square": np.zeros_like(param)}

    def update(self, param, grad, state):
        mean_square = self.decay * state["mean_square"] + (1 - self.decay) * grad * grad
        return param - self.lr * grad / np.sqrt(mean_square + 1e-4), {"mean_square": mean_square}
