"""Inspects the signature of a layer or function in a Sequential."""

import inspect
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from ...ir.base_tracer import call_unmonitored
from ..module import Module

_NN_PREFIX = __package__.removesuffix("padding")


class _Parameters(NamedTuple):
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...] = ()
    is_variadic: bool = False


def _get_parameters(layer: Any) -> _Parameters:
    function = layer.forward if isinstance(layer, Module) else layer
    if not isinstance(function, FunctionType | MethodType) or hasattr(function, "__wrapped__"):
        parameters: _Parameters = call_unmonitored(_inspect_parameters, function)
        return parameters
    code: CodeType = function.__code__  # `inspect.signature` is too slow for every forward pass
    start, end = isinstance(function, MethodType), code.co_argcount
    names = code.co_varnames[: end + code.co_kwonlyargcount]
    return _Parameters(names[start:end], names[end:], bool(code.co_flags & inspect.CO_VARARGS))


def _inspect_parameters(function: Any) -> _Parameters:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return _Parameters((), is_variadic=True)
    return _Parameters(
        tuple(p.name for p in parameters if p.kind < p.VAR_POSITIONAL),
        tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
        any(p.kind is p.VAR_POSITIONAL for p in parameters),
    )


def accepts_inputs(layer: Any, input_count: int) -> bool:
    """Whether `layer` takes `input_count` positional arguments, of which the last is not `lengths`."""
    positional, _, is_variadic = _get_parameters(layer)
    return positional[input_count - 1] != "lengths" if input_count <= len(positional) else is_variadic


def handles_lengths(layer: Any) -> bool:
    """Whether `layer` is user code with a `lengths` parameter."""
    if isinstance(layer, Module) and getattr(layer.forward, "__module__", "").startswith(_NN_PREFIX):
        return False
    positional, keyword_only, _ = _get_parameters(layer)
    return "lengths" in positional + keyword_only or getattr(layer, "takes_lengths", False)
