"""Checks of the arguments and results of layers."""

from typing import Any

import numpy as np

from .traversal import TreeNode


def make_missing_return_error(function_name: str) -> TypeError:
    return TypeError(f"{function_name} returned None. End it with `return` and its result.")


def require_function(owner: str, function: Any) -> None:
    if isinstance(function, type) and issubclass(function, TreeNode):
        raise TypeError(
            f"{owner}: got the class {function.__name__}. Pass an instance: {function.__name__}(...)."
        )
    if not callable(function):
        hint = " Unpack a list with *." if isinstance(function, list | tuple) else ""
        raise TypeError(f"{owner}: expected a function or a layer, such as relu, got {function!r}.{hint}")


def require_sizes(owner: str, minimum: int = 1, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < minimum:
            raise ValueError(f"{owner}: {name} must be an integer >= {minimum}, got {size!r}.")
