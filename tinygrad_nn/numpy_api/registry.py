"""The decorator that registers a function as NumPy's implementation for Tensors."""

from collections.abc import Callable
from typing import Any

from ..autograd.numpy_dispatch import IMPLEMENTATIONS
from ..autograd.tensor_util import composite


def implements[Function: Callable[..., Any]](*numpy_functions: Any) -> Callable[[Function], Function]:
    """Make NumPy call the decorated function when one of the arguments is a Tensor.

    The function's positional parameters are a prefix of NumPy's, and later options are keyword-only.
    autograd/numpy_dispatch.py adapts the arguments.
    """

    def register(function: Function) -> Function:
        name = numpy_functions[0].__name__
        function.__qualname__ = f"{name} on a Tensor"  # Python's error for a wrong argument quotes this
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, composite(function, name)))
        return function

    return register
