"""The `__array_ufunc__` and `__array_function__` protocols, which dispatch NumPy's functions."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .arrays import Value
from .context import context
from .conversions import ConversionMixin
from .frames import is_called_by_scipy_optimizer
from .migration_hints import KEYWORD_HINTS, get_workaround

# NumPy's function -> its implementation for Tensors. The `numpy_api` package fills it.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
# The same for SciPy's ufuncs. The keys are names, so that SciPy need not be imported.
SCIPY_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}

_ATLEAST_FUNCTIONS: set[Any] = {np.atleast_1d, np.atleast_2d, np.atleast_3d}  # one result for each argument
_NO_VALUE = vars(np)["_NoValue"]  # NumPy's default where None is a valid argument
_UFUNC_DEFAULTS = {"dtype": None, "where": True, "casting": "same_kind", "order": "K", "subok": True}
_READ_ONLY_MESSAGE = (
    "a Tensor's elements are read-only. Write t = t.at[key].set(value) or t = t.at[key].add(value), "
    "use np.where, or write to .data to change a parameter."
)


class DispatchMixin:
    def dispatch(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the implementation of NumPy's `function`. Subclasses override this to intercept calls."""
        return IMPLEMENTATIONS[function](*args, **kwargs)

    def __setitem__(self, key: Any, value: Value) -> None:
        raise TypeError(_READ_ONLY_MESSAGE)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Value, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and ufunc in IMPLEMENTATIONS:
            return IMPLEMENTATIONS[ufunc](*inputs)
        if method == "at" and isinstance(inputs[0], DispatchMixin):  # `at` writes even to a read-only array
            raise TypeError(_READ_ONLY_MESSAGE)
        name = _get_qualified_name(ufunc)
        options = [key for key, value in kwargs.items() if not _is_default(value, _UFUNC_DEFAULTS.get(key))]
        implementation = IMPLEMENTATIONS.get(ufunc) or SCIPY_IMPLEMENTATIONS.get(name)
        if method == "__call__" and not options and implementation:
            return implementation(*inputs)
        name += ("" if method == "__call__" else f".{method}") + _format_options(options)
        name += " (as in `array += tensor`; write `array = array + tensor`)" if "out" in kwargs else ""
        return _call_on_constants(name, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _ATLEAST_FUNCTIONS:
            if (
                function is not np.atleast_3d
                and not context.differentiating
                and is_called_by_scipy_optimizer()
            ):
                return function(*[x.numpy() if isinstance(x, ConversionMixin) else x for x in args])
            if len(args) > 1:
                return tuple(map(function, args))
        unsupported: list[str] = []
        if implementation := IMPLEMENTATIONS.get(function):
            own_args, own_kwargs, unsupported = _bind_arguments(function, implementation, args, kwargs)
            if not unsupported:
                return self.dispatch(function, *own_args, **own_kwargs)
        name = _get_qualified_name(function) + _format_options(unsupported)
        return _call_on_constants(name, function, args, kwargs)


def _call_on_constants(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function`, which has no VJP, on arrays. Raises if a gradient would be lost."""

    def unwrap(argument: Any) -> Any:
        # Not `tree_map`: NumPy searches only lists and tuples, and any other container must reach it as is.
        if isinstance(argument, list | tuple):
            return (list if isinstance(argument, list) else tuple)(map(unwrap, argument))
        if isinstance(argument, ConversionMixin):
            action = f"{name} has no derivative rule, so it"
            value = argument.read_as_constant(action, get_workaround(name)).copy()
            value.flags.writeable = False  # a write to this copy would be lost
            return value
        return argument

    return function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()})


def _format_options(options: list[str]) -> str:
    return "".join(f" with {name}=" for name in options)


def _get_qualified_name(function: Any) -> str:
    """The module and name of `function`. A ufunc may have no `__module__`."""
    name: str = function.__name__
    for module in ("numpy", "scipy.special"):
        if getattr(sys.modules.get(module), name, None) is function:
            return f"{module}.{name}"
    return f"{function.__module__}.{name}" if hasattr(function, "__module__") else name


class _Parameters(NamedTuple):
    positional: list[str]
    max_positional_count: int
    names: set[str]


@cache
def _get_parameters(function: Callable[..., Any]) -> _Parameters:
    parameters = inspect.signature(function).parameters
    positional = [
        name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
    return _Parameters(positional, sys.maxsize if is_variadic else len(positional), set(parameters))


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str) and value == default)


def _bind_arguments(
    function: Callable[..., Any], implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any], list[str]]:
    """The arguments for `implementation`, and the non-default options that it does not support.

    Its positional parameters are the first ones of `function`, under any names. Keywords match NumPy's.
    """
    own = _get_parameters(implementation)
    if 0 < len(args) <= own.max_positional_count and args[-1] is not _NO_VALUE:
        for name, value in kwargs.items():
            if name not in own.names or value is _NO_VALUE:
                break
        else:
            return args, kwargs, []

    if hints := [f"{KEYWORD_HINTS[name]} for {name}=" for name in kwargs if name in KEYWORD_HINTS]:
        raise TypeError(f"{function.__name__} on a Tensor follows NumPy. Write {', and '.join(hints)}.")
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__} on a Tensor: {error}.") from None
    names = _get_parameters(function).positional
    positional_count = len(args) if own.max_positional_count == sys.maxsize else 1
    keywords = dict(zip(names[positional_count:], args[positional_count:], strict=False)) | kwargs
    args = list(args[:positional_count])
    if not args:  # the array was passed by keyword
        args.append(keywords.pop(names[0]))
    renamed = dict(zip(names, own.positional, strict=False))
    defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not _NO_VALUE}
    defaults = _UFUNC_DEFAULTS | {"reflect_type": "even"} | defaults  # NumPy takes these as **kwargs
    options, unsupported = {}, []
    for name, value in keywords.items():
        if value is _NO_VALUE:
            continue
        if name in renamed or name in own.names:
            options[renamed.get(name, name)] = value
        elif not _is_default(value, defaults.get(name)):
            unsupported.append(name)
    return args, options, unsupported
