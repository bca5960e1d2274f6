"""`vmap`: which axes of which arguments to map over. batching.py does the mapping."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..autograd.context import context
from ..autograd.core import Tensor
from ..autograd.tree_util import build_node, get_children, tree_map
from ..introspection import GuardError, Monitor
from ..introspection.guard import has_same_items
from .arguments import as_leaf_tensor, is_argument_leaf
from .batching import BatchTracer, map_examples

_MAX_PROOFS = 4


def vmap(f: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
    """The function xs ↦ np.stack([f(x) for x in xs]), computed for all the examples at once.

    `in_axes` is the axis that holds the examples, or a tuple with one for each argument, in which None marks
    an argument that all examples share. Arguments and results may be tuples, lists and dicts of arrays.
    If `f` reads an example's value, draws random numbers or has a side effect, it runs in a plain loop.

    >>> import numpy as np
    >>> vmap(np.dot, in_axes=(0, None))([[1.0, 2.0], [3.0, 4.0]], [1.0, 10.0])
    Tensor([21., 43.])
    """
    if not callable(f):
        raise TypeError(f"vmap: f must be callable, got {type(f).__name__}. Call it as vmap(f)(xs).")

    proofs = _ProofCache()

    def call_mapped(*args: Any, **kwargs: Any) -> Any:
        batches: list[Tensor] = []
        signature: list[Any] = [context.grad_enabled, context.inference_mode, context.differentiating]
        axes = in_axes if _is_container(in_axes) else (in_axes,) * len(args)
        rebuild = _flatten_arguments((args, kwargs), (axes, 0), batches, signature)
        _require_equal_lengths(batches)

        def call_in_loop(*examples: Tensor) -> Any:
            example_args, example_kwargs = rebuild(examples)
            return tree_map(_as_result_tensor, f(*example_args, **example_kwargs))

        def call_batched(*examples: Tensor) -> Any:
            return tree_map(_as_result_tensor, proofs.call(f, rebuild(examples), signature))

        return map_examples(call_in_loop, batches, [True] * len(batches), call_batched)

    return call_mapped


class _ProofCache:
    """One call represents all examples only if the monitor finds no side effect, such as a random draw."""

    unguarded_attributes = ("_proofs",)

    def __init__(self) -> None:
        self._proofs: list[tuple[list[Any], Callable[[], bool]]] = []

    def call(self, f: Callable[..., Any], arguments: Any, signature: list[Any]) -> Any:
        args, kwargs = arguments
        for proven_signature, is_valid in self._proofs:
            if has_same_items(signature, proven_signature) and is_valid():
                return f(*args, **kwargs)
        tracer: BatchTracer = context.tracer
        monitor = Monitor(abort=True)
        for item in (f, *signature):
            monitor.add_root(item, "an argument")
        try:
            result = monitor.run(f, *args, **kwargs)
        except GuardError:
            if monitor.error is None:  # the error comes from the monitor of an enclosing call
                raise
            tracer.abort_trace()
        # Guards cover neither the values of tensors nor proxies, so a path that read one may change.
        is_general = not (tracer.has_read_values or monitor.observations.reads_requires_grad or tracer.outer)
        if is_general and (guard := monitor.compile_guard()):
            self._proofs[:] = [(signature, guard), *self._proofs[: _MAX_PROOFS - 1]]
        return result


def _is_container(axes: Any) -> bool:
    return isinstance(axes, tuple | list | Mapping)


def _flatten_arguments(
    item: Any, axes: Any, batches: list[Tensor], signature: list[Any]
) -> Callable[[Any], Any]:
    """Add the mapped arrays of `item` to `batches`, and all else that `f` can see of it to `signature`.

    Returns a function that rebuilds `item` from a row of each batch.
    """
    if axes is None or item is None:
        signature += [None, item]
        return lambda examples: item
    if _is_container(axes):
        _require_same_structure(item, axes)
    elif is_argument_leaf(item):
        index, batch = len(batches), _move_batch_axis(item, axes)
        batches.append(batch)
        signature += [type(batch), batch.dtype, batch.ndim, *batch.shape[1:]]
        return lambda examples: examples[index]
    children = get_children(item) or []
    signature += [type(item), len(children), *[key for key, _ in children]]
    rebuilders = [
        (key, _flatten_arguments(child, axes[key] if _is_container(axes) else axes, batches, signature))
        for key, child in children
    ]
    return lambda examples: build_node(type(item), [(key, rebuild(examples)) for key, rebuild in rebuilders])


def _require_same_structure(item: Any, axes: Any) -> None:
    if isinstance(axes, Mapping):
        is_match = isinstance(item, Mapping) and item.keys() == axes.keys()
    else:
        is_match = isinstance(item, tuple | list) and len(item) == len(axes)
    if not is_match:
        description = f"a {type(item).__name__} of {len(item)}" if _is_container(item) else "one array"
        description = f"the keys {list(item)}" if isinstance(item, Mapping) else description
        raise ValueError(
            f"in_axes has {axes} where vmap got {description}. Give in_axes one axis, or None, for each "
            "positional argument, with the same structure."
        )


def _move_batch_axis(argument: Any, axis: Any) -> Tensor:
    hint = "Mark an argument that all examples share with None in in_axes, and pass it by position."
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"vmap: in_axes must contain integers or None, got {axis!r}.")
    tensor = as_leaf_tensor(argument, "vmap", hint)
    if not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(f"vmap cannot map over axis {axis} of an argument of shape {tensor.shape}. {hint}")
    batch: Tensor = tensor.dispatch(np.moveaxis, tensor, axis, 0) if axis else tensor
    return batch


def _require_equal_lengths(batches: list[Tensor]) -> None:
    lengths = [batch.shape[0] for batch in batches]
    if not lengths:
        raise ValueError("vmap has nothing to map over. Give at least one argument an axis in in_axes.")
    if len(set(lengths)) > 1:
        raise ValueError(
            f"vmap: mapped arrays must have the same number of examples, got {lengths}. "
            "Mark an argument that all examples share with None in in_axes."
        )
    if not lengths[0]:
        raise ValueError("vmap got no examples, so it cannot infer the shape of a result. Pass at least one.")


def _as_result_tensor(leaf: Any) -> Tensor:
    return as_leaf_tensor(leaf, "vmap", "Return only such values from the mapped function.")
