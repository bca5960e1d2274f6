"""The public `vmap`, `jacobian` and `hessian`, which compile once enough calls amortise the cost."""

import functools
from collections.abc import Callable
from typing import Any

from ...transforms import jacobian as jacobians
from ...transforms import vmap as mapping
from .jit import Jitted


def _add_auto_jit[**Options](transform: Callable[Options, Any]) -> Callable[Options, Callable[..., Any]]:
    @functools.wraps(transform)
    def jitted_transform(*args: Options.args, **kwargs: Options.kwargs) -> Callable[..., Any]:
        return Jitted(transform(*args, **kwargs), keeps_graphs=True)

    jitted_transform.__module__ = "tinygrad_nn"  # where pickle finds it
    return jitted_transform


jacobian = _add_auto_jit(jacobians.jacobian)
hessian = _add_auto_jit(jacobians.hessian)
vmap = _add_auto_jit(mapping.vmap)
