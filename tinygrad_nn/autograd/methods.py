"""The operators and ndarray methods that are not in the core. Each dispatches to a NumPy function."""
# mypy: disable-error-code="no-any-return"

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Value
from .context import context
from .numpy_dispatch import IMPLEMENTATIONS, DispatchMixin
from .state import assign

if TYPE_CHECKING:
    from .core import Tensor

# Method name of `t.at[key]` -> its implementation. numpy_api/updates.py fills it.
UPDATE_IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}


def rejects_arrays(operand: Value) -> bool:
    """By NumPy's protocol, `__array_ufunc__ = None` makes an operator defer to the operand's own method."""
    return getattr(operand, "__array_ufunc__", True) is None


def _make_method(function: Any) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return DispatchMixin.__array_function__(self, function, (), (self, *args), kwargs)
        return self.dispatch(function, self)

    return method


def _make_operator(function: Any) -> Callable[..., Tensor]:
    return lambda self, *other: self.dispatch(function, self, *other)


def _make_binary(function: Any) -> Callable[..., Tensor]:
    return lambda self, other: (
        NotImplemented if rejects_arrays(other) else self.dispatch(function, self, other)
    )


def _make_reflected(function: Any) -> Callable[..., Any]:
    """`x + t`, where `x` is not a Tensor."""
    return lambda self, other: (
        NotImplemented if rejects_arrays(other) else IMPLEMENTATIONS[function](other, self)
    )


def _make_in_place(function: Any) -> Callable[..., Any]:
    """`t += x`."""

    def apply_in_place(self: Any, other: Value) -> Any:
        if not rejects_arrays(other):
            return self.apply_in_place(IMPLEMENTATIONS[function](self, other), other)
        if self.is_parameter:  # deferring would rebind the variable and leave the parameter unchanged
            raise TypeError(
                f"a parameter cannot be updated in place with a {type(other).__name__}, whose "
                "__array_ufunc__ is None. Convert that operand to an array."
            )
        return NotImplemented

    return apply_in_place


def _make_variants(function: Any) -> tuple[Callable[..., Any], ...]:
    """The plain, reflected and in-place methods of one operator."""
    return _make_binary(function), _make_reflected(function), _make_in_place(function)


def _make_equality(function: Any) -> Callable[..., Any]:
    def compare(self: Tensor, other: object) -> Any:
        if other is None or isinstance(other, str) or rejects_arrays(other):
            return NotImplemented
        return IMPLEMENTATIONS[function](self, other)

    return compare


class IndexedUpdate:
    """`t.at[key]`. Its methods return a new tensor with the shape and dtype of `t`."""

    def __init__(self, tensor: Any, key: Any) -> None:
        self.tensor, self.key = tensor, key

    def set(self, values: Value) -> Value:
        """A copy after `copy[key] = values`. For a repeated index, only the last value is used."""
        return UPDATE_IMPLEMENTATIONS["set"](self.tensor, self.key, values)

    def add(self, values: Value) -> Value:
        """A copy after `np.add.at(copy, key, values)`, which accumulates over repeated indices."""
        return UPDATE_IMPLEMENTATIONS["add"](self.tensor, self.key, values)


class UpdateIndexer:
    """`t.at`."""

    __iter__ = None  # `__getitem__` never raises IndexError, so iteration would not terminate

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __getitem__(self, key: Any) -> IndexedUpdate:
        return IndexedUpdate(self.tensor, key)


class ArrayMethodsMixin(DispatchMixin):
    __iadd__, __isub__ = _make_in_place(np.add), _make_in_place(np.subtract)
    __imul__, __itruediv__ = _make_in_place(np.multiply), _make_in_place(np.divide)
    __rpow__, __ipow__ = _make_reflected(np.power), _make_in_place(np.power)
    __rmatmul__, __imatmul__ = _make_reflected(np.matmul), _make_in_place(np.matmul)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_variants(np.floor_divide)
    __mod__, __rmod__, __imod__ = _make_variants(np.remainder)
    __and__, __rand__, __iand__ = _make_variants(np.bitwise_and)
    __or__, __ror__, __ior__ = _make_variants(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _make_variants(np.bitwise_xor)
    __pos__, __abs__ = _make_operator(np.positive), _make_operator(np.absolute)
    __invert__ = _make_operator(np.invert)
    __lt__, __le__ = _make_binary(np.less), _make_binary(np.less_equal)
    __gt__, __ge__ = _make_binary(np.greater), _make_binary(np.greater_equal)
    __eq__, __ne__ = _make_equality(np.equal), _make_equality(np.not_equal)
    __hash__ = object.__hash__  # by identity, so that `grads[W1]` works
    __getitem__ = _make_operator(operator.getitem)
    __pandas_priority__ = 5000  # so that `frame * tensor` defers to the tensor

    mean, var, std = _make_method(np.mean), _make_method(np.var), _make_method(np.std)
    prod, max = _make_method(np.prod), _make_method(np.max)
    min, cumsum = _make_method(np.min), _make_method(np.cumsum)
    any, all = _make_method(np.any), _make_method(np.all)
    argmax, argmin = _make_method(np.argmax), _make_method(np.argmin)
    dot, take, copy = _make_method(np.dot), _make_method(np.take), _make_method(np.copy)
    squeeze, swapaxes, repeat = _make_method(np.squeeze), _make_method(np.swapaxes), _make_method(np.repeat)
    round, cumprod = _make_method(np.round), _make_method(np.cumprod)
    diagonal, trace, ravel = _make_method(np.diagonal), _make_method(np.trace), _make_method(np.ravel)
    mT = property(_make_method(np.matrix_transpose))

    @property
    def at(self) -> UpdateIndexer:
        """Differentiable indexed updates: `t.at[key].set(values)` and `.add(values)` return a new tensor.

        >>> from tinygrad_nn import Tensor
        >>> Tensor([1, 2, 3]).at[[0, 0]].add(10)
        Tensor([21,  2,  3])
        """
        return UpdateIndexer(self)

    def astype(self: Any, dtype: Any, order: Any = "K", *, copy: bool = True) -> Tensor:
        return self.dispatch(np.astype, self, dtype)  # `order` and `copy` have no observable effect

    def flatten(self: Any, order: Any = "C", **options: Any) -> Any:
        if not isinstance(order, str):
            raise TypeError("flatten merges all axes. To keep the first axis, write t.reshape(len(t), -1).")
        return self.ravel(order, **options) if options or order != "C" else self.dispatch(np.ravel, self)

    def clip(self: Any, min: Value = None, max: Value = None, *args: Any, **options: Any) -> Any:
        return self.__array_function__(np.clip, (), (self, min, max, *args), options)

    def reshape(self: Any, *shape: Any, **options: Any) -> Tensor:
        args = (self, shape[0] if len(shape) == 1 else shape)
        if options:
            return self.__array_function__(np.reshape, (), args, options)
        return self.dispatch(np.reshape, *args)

    def transpose(self: Any, *axes: Any) -> Tensor:
        return self.dispatch(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def apply_in_place(self: Any, result: Tensor, other: Value) -> Any:
        """`p -= x` updates a parameter. On any other tensor it means `p = p - x`."""
        if not self.is_parameter:
            return result
        if context.grad_enabled and (context.differentiating or getattr(other, "requires_grad", False)):
            raise RuntimeError(
                "an in-place operator on a parameter is an update, and no gradient flows through it. "
                "Write `x = x + y` to compute with it, or update it inside `with no_grad():`."
            )
        if self.pre_update_hook:
            self.pre_update_hook.check_update()
        assign(self, result)
        return self
