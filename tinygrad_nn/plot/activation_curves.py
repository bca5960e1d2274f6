"""Activation functions and their derivatives."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..autograd.core import as_tensor
from ..nn.activations import relu, sigmoid, tanh
from ..nn.formatting import get_display_name
from ..transforms.grad import grad
from .canvas import add_legend, get_or_create_axes, get_palette

type Activation = Callable[[Any], Any]


def activations(
    functions: Activation | Iterable[Activation] | Mapping[str, Activation] = (tanh, sigmoid, relu),
    *,
    limits: tuple[float, float] = (-3, 3),
    ax: Axes | None = None,
) -> Axes:
    """Draw elementwise functions between `limits`, each with its derivative as a dashed line.

    `functions` is one function, several, or a dict that names them.

    >>> ax = activations({"square": lambda x: x * x}, limits=(0, 2))
    >>> [float(line.get_ydata()[-1]) for line in ax.lines]
    [4.0, 4.0]
    """
    if isinstance(functions, Mapping):
        named_functions = [(str(name), function) for name, function in functions.items()]
    else:
        named_functions = [
            (get_display_name(f), f) for f in ([functions] if callable(functions) else functions)
        ]
    if not named_functions or not all(callable(function) for _, function in named_functions):
        raise TypeError(f"activations: functions must be callables, such as [relu, tanh], got {functions!r}.")
    x = np.linspace(*limits, 600)  # an even count skips the midpoint, often a nondifferentiable point
    curves = [_evaluate_with_derivative(name, function, x) for name, function in named_functions]

    ax, handles = get_or_create_axes(ax), []
    for (values, derivatives), color in zip(curves, get_palette(len(curves)), strict=True):
        handles += ax.plot(x, values, color=color)
        ax.plot(x, derivatives, color=color, linestyle="--", linewidth=1)
    ax.grid(True, alpha=0.3)
    derivative_handle = Line2D([], [], color="0.3", linestyle="--", linewidth=1)
    add_legend(ax, [*handles, derivative_handle], [*(name for name, _ in named_functions), "derivative"])
    return ax


def _evaluate_with_derivative(name: str, function: Activation, x: Any) -> tuple[Any, Any]:
    values = as_tensor(function(as_tensor(x))).read()
    if values.shape != x.shape:
        raise ValueError(f"{name} mapped shape {x.shape} to {values.shape}. Pass an elementwise function.")
    return values, grad(lambda t: as_tensor(function(t)).astype(float).sum())(x).read()
