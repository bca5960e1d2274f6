"""`primitive`, which declares a user-defined op from a NumPy function and its vector-Jacobian products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.arrays import Array, Shape, as_numeric_array
from ..autograd.core import VJP, Primitive, Tensor, Value, as_tensor
from ..autograd.python315 import DICTS
from ..autograd.tree_util import tree_map


def primitive(
    forward: Callable[..., Any], *rules: VJP | None, name: str | None = None
) -> Callable[..., Tensor]:
    """Declare an op from a NumPy `forward(*inputs)` and one `rule(g, out, *inputs)` for each input.

    A rule is a vector-Jacobian product (VJP): it returns g · d out / d input, where `g` is the gradient of
    `out`. `None` marks an input without a derivative. Keyword arguments are passed to `forward` and `rules`.
    Rules written with functions that Tensors support also give higher derivatives. Compiled code runs
    `forward` as a Python callback. Check `rules` with `gradcheck`.

    >>> from tinygrad_nn import gradcheck
    >>> cbrt = primitive(np.cbrt, lambda g, out, x: g / (3 * out**2))
    >>> gradcheck(cbrt, [1.0, 8.0])
    True
    """
    op_name = name or getattr(forward, "__name__", "primitive")

    def run_forward(*inputs: Array, **params: Any) -> Array:
        result = forward(*map(_copy_array, inputs), **_copy_params(params))
        return np.array(as_numeric_array(result, f"the result of {op_name}"))

    run_forward.__wrapped__ = forward  # type: ignore[attr-defined]

    def wrap_vjp(position: int, vjp: VJP | None) -> VJP:
        def run_vjp(g: Value, out: Value, *inputs: Value, **params: Any) -> Value:
            result = (
                None if vjp is None else vjp(*map(_copy_array, (g, out, *inputs)), **_copy_params(params))
            )
            if result is None:
                raise TypeError(
                    f"{op_name} has no derivative for input {position}. Add a rule, or .detach() that input."
                )
            result = as_tensor(result) if isinstance(g, Tensor) else np.array(result)
            shape = inputs[position].shape
            if result.shape != shape and not (result.shape == out.shape and _can_broadcast(shape, out.shape)):
                raise ValueError(
                    f"{op_name}: the rule for input {position} returned shape {result.shape}, not {shape}."
                )
            return result

        return run_vjp

    op = Primitive(op_name, run_forward, *(wrap_vjp(position, vjp) for position, vjp in enumerate(rules)))

    def apply_op(*inputs: Value, **params: Any) -> Tensor:
        if len(inputs) != len(rules):
            raise TypeError(
                f"{op_name} has {len(rules)} rules and got {len(inputs)} inputs. Declare one rule, or None, "
                "for each input, and pass options by keyword."
            )
        if any(isinstance(value, Tensor) for value in params.values()):
            raise TypeError(
                f"{op_name}: a Tensor that is passed by keyword gets no gradient. Pass it by position."
            )
        return op.apply(inputs, _copy_params(params))

    return apply_op


def _copy_array(value: Value) -> Value:
    """User code may modify its arguments in place, so it shares no array with the computation graph."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _copy_params(params: dict[str, Any]) -> Any:
    """Copies the arrays in built-in containers. `tree_map` could change the type of another container."""
    return params and tree_map(_copy_array, params, lambda item: type(item) not in (list, tuple, *DICTS))


def _can_broadcast(shape: Shape, target_shape: Shape) -> bool:
    lengths = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(length in (1, target) for length, target in lengths)
