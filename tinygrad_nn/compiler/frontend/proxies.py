"""Proxies: Tensors that replace arrays and numbers during tracing, with NumPy's and Python's semantics."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from ...autograd import core
from ...autograd.checks import require, require_finite
from ...autograd.context import context, override_context
from ...autograd.core import Primitive, Tensor, Value, as_tensor
from ...autograd.tree_util import tree_leaves, tree_map
from ...introspection import is_from_signal_handler
from ...ir.base_tracer import call_unmonitored
from ...ops import elementwise

_MAX_SAFE_INTEGER = 2.0**62
_OVERFLOWING_OPS = (
    core.add,
    core.subtract,
    core.multiply,
    core.negative,
    elementwise.absolute,
    elementwise.power,
    elementwise.floor_divide,
)
_BOOLEAN_OPS = (
    elementwise.bitwise_and,
    elementwise.bitwise_or,
    elementwise.bitwise_xor,
    elementwise.where,
    core.cast,
)


class ArrayProxy(Tensor):
    """An array: an argument, a `.grad`, a `.data`, or something computed only from arrays."""

    is_aliased = False  # it shares memory with an argument or a view, which a write would change too
    is_writable = False  # it is an ndarray even with no axes, and not a NumPy scalar
    may_be_strided_view = False  # of a non-contiguous argument, so the eager run may have copied it

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        proxy = object.__new__(cls)
        proxy.node = (tensor.detach() if tensor.node.requires_grad else tensor).node
        return proxy

    @property
    def eager_type(self) -> type:
        """The type of the value that this replaces."""
        return np.ndarray

    @property
    def conversion_source(self) -> Any:
        """The concrete value, for `Tensor(proxy)`. The tracer records that conversion."""
        return self.node.value

    def dispatch(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return _require_numpy_dtype(super().dispatch(function, *args, **kwargs), function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        result = super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        return _require_numpy_dtype(result, getattr(ufunc, method), inputs, kwargs)

    def __pow__(self, exponent: Value) -> Any:
        """An array's operator has fast paths that np.power lacks."""
        return _require_numpy_dtype(super().__pow__(exponent), pow, (self, exponent), {})

    def __hash__(self) -> int:
        """A number's hash depends on its value."""
        return id(self) if self.ndim or self.is_writable else hash(self.read().item())

    def __mul__(self, other: Value) -> Any:
        return other * self.__index__() if self._is_sequence_repetition(other) else super().__mul__(other)

    def __rmul__(self, other: Value) -> Any:
        return other * self.__index__() if self._is_sequence_repetition(other) else super().__rmul__(other)

    def _is_sequence_repetition(self, other: Value) -> bool:
        """`[0] * n` repeats the list."""
        is_integer = not self.ndim and not self.is_writable and self.dtype.kind in "biu"
        return is_integer and isinstance(other, list | tuple | str | bytes)

    def copy(self) -> ArrayProxy:
        return ArrayProxy.from_tensor(self)

    def apply_in_place(self, result: Tensor, other: Value) -> Tensor:
        """`a += b` mutates the proxy, so that every reference sees the result."""
        if not self.ndim and not self.is_writable:
            return result
        if self.is_aliased or result.shape != self.shape:
            _reject_write()
        self.node = result.astype(self.dtype).detach().node
        context.tracer.on_write(self)
        return self

    def __setitem__(self, key: Any, value: Value) -> None:
        if key is not ... and not (isinstance(key, slice) and key == slice(None)):
            _reject_write()
        self.is_writable = True
        self.apply_in_place(as_tensor(np.broadcast_to(value, self.shape)), value)

    def fill(self, value: Value) -> None:
        self[...] = value


def _require_numpy_dtype(result: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`result`, if it has NumPy's dtype. Integers wrap around, so another dtype would give other values.

    NumPy's functions differ in whether a number widens small integers, so `function` is run on the arrays.
    """
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    has_integers = any(x.dtype.kind != "f" and not isinstance(x, NumberProxy) for x in tensors)
    if not has_integers or not all(isinstance(x, ArrayProxy) for x in (result, *tensors)):
        return result
    args, kwargs = tree_map(_get_concrete_value, (args, kwargs))
    try:
        with override_context(tracer=None), np.errstate(all="ignore"):
            dtype = call_unmonitored(partial(function, *args, **kwargs)).dtype
    except Exception as error:  # the eager run passed this call, so its operands were Tensors there
        if is_from_signal_handler(error):
            raise
        return result
    if dtype != result.dtype and not {dtype.char, result.dtype.char} <= {"f", "d"}:
        context.tracer.abort_trace(
            f"NumPy gives {dtype} here, and compiled code would give {result.dtype}",
            "Convert the integers first, with .astype(int) or .astype(float).",
        )
    return result


def _get_concrete_value(item: Any) -> Any:
    if isinstance(item, NumberProxy):
        return item.node.value.item()
    return item.node.value if isinstance(item, ArrayProxy) else item


def _reject_write() -> None:
    context.tracer.abort_trace(
        "it writes into an array that is an argument or may have a view, or into part of one",
        "Compute a new array instead, as in `x = x + 1` or with np.where.",
    )


class NumberProxy(ArrayProxy):
    """A Python number: an argument, or the result of `.item()`."""

    @property
    def eager_type(self) -> type:
        return type(self.node.value.item())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        """A ufunc returns a NumPy scalar, for which ~True is False."""
        return _as_numpy_scalar(super().__array_ufunc__(ufunc, method, *inputs, **kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _as_numpy_scalar(super().__array_function__(function, types, args, kwargs))

    def __pow__(self, exponent: Value) -> Tensor:
        if isinstance(exponent, float):  # not as a root, since a negative number's is complex
            return elementwise.power.apply((self, exponent), {})
        power: Tensor = super().__pow__(exponent)
        return power

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.read().item(), digits)


def _as_numpy_scalar(value: Value) -> Value:
    return ArrayProxy.from_tensor(value) if isinstance(value, NumberProxy) else value


def promote_weak_scalars(operands: Sequence[Value], has_only_arrays: bool) -> list[Value]:
    """The operands of an elementwise op, with each weak scalar proxy cast to the dtype of the others.

    No scalar widens a Tensor. With `has_only_arrays`, only Python numbers are weak, as in NumPy.
    """
    if has_only_arrays:
        operands = [as_tensor(x) if isinstance(x, np.generic | np.ndarray) else x for x in operands]
    weak_class = NumberProxy if has_only_arrays else ArrayProxy
    weak_flags = [isinstance(x, weak_class) and not x.ndim and x.dtype != bool for x in operands]
    strong_dtypes = [
        x.dtype
        for x, is_weak in zip(operands, weak_flags, strict=True)
        if not is_weak and (isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.ndim))
    ]
    if not any(weak_flags) or not strong_dtypes:
        return list(operands)
    dtype = np.result_type(*strong_dtypes)
    return [
        _cast_weak_scalar(x, dtype) if is_weak else x for x, is_weak in zip(operands, weak_flags, strict=True)
    ]


def _cast_weak_scalar(scalar: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if scalar.dtype == dtype:
        return scalar
    if dtype.kind in "iu" and scalar.dtype.kind == "i" and isinstance(scalar, NumberProxy):
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
        require((scalar >= low) & (scalar <= high), OverflowError)
    elif dtype.kind != "f":
        return scalar
    return core.cast.apply((scalar,), {"dtype": dtype})


def apply_python_semantics(primitive: Primitive, numbers: list[Tensor]) -> list[Tensor]:
    """The operands of an op on Python numbers, with checks that fail where NumPy's result would differ."""
    operands = [core.wrap(number.node) for number in numbers]
    if primitive not in _BOOLEAN_OPS:  # True + True is 2
        operands = [number.astype(np.int64) if number.dtype == bool else number for number in operands]
    if primitive in (core.divide, elementwise.floor_divide, elementwise.remainder):
        require(operands[1] != 0, ZeroDivisionError)
    if primitive is elementwise.power:  # Python raises, or gives a complex number
        require_finite(primitive(*[number.astype(np.float64) for number in operands]), OverflowError)
    if primitive in _OVERFLOWING_OPS and all(number.dtype.kind != "f" for number in operands):
        if primitive is elementwise.power:  # Python gives a float
            require(operands[1] >= 0, ValueError)
        magnitude = abs(primitive(*[number.astype(np.float64) for number in operands]))
        require(magnitude < _MAX_SAFE_INTEGER, OverflowError)
    return operands
