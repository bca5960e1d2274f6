"""Models under the transforms: `functional_call`, and probabilities that pass through `vmap`."""

import weakref
from collections.abc import Mapping
from typing import Any

from ..autograd.checks import require
from ..autograd.core import Node, Tensor
from ..autograd.tensor_util import identity, is_leaf
from ..autograd.transactions import override_nodes
from ..transforms.arguments import as_leaf_tensor
from ..transforms.batching import TensorConverter, convert_across_vmap
from .module import Module
from .probabilities import Probabilities, attach_origin, get_origin
from .state_dicts import collect_tensors, format_names


def functional_call(model: Module, state: Mapping[str, Any], /, *inputs: Any, **kwargs: Any) -> Any:
    """`model(*inputs)` with the values of `state` in place of its own, and differentiable in them.

    `state` has the keys of `model.state_dict()`. For an omitted name, the model's own tensor is used.

    >>> from tinygrad_nn import Dense, grad
    >>> layer = Dense(2, 1)
    >>> grad(lambda state: functional_call(layer, state, [[3.0, 4.0]]).sum())(layer.state_dict())["weight"]
    Tensor([[3., 4.]], dtype=float32)
    """
    if not isinstance(model, Module) or not isinstance(state, Mapping):
        raise TypeError(
            "functional_call: expected a model and then a dict such as model.state_dict(), "
            f"got {type(model).__name__} and {type(state).__name__}."
        )
    # The tensors themselves are rebound, so that functions which close over them also see `state`.
    with override_nodes(_get_replacement_nodes(model, state)):
        return model(*inputs, **kwargs)


def _get_replacement_nodes(model: Module, state: Mapping[str, Any]) -> dict[Tensor, Node]:
    tensors = collect_tensors(model, require_complete=False)
    if extra_names := [str(name) for name in state if name not in tensors]:
        raise ValueError(
            f"functional_call: state has keys that the model does not have: {format_names(extra_names)}. "
            "Use the names in model.state_dict()."
        )
    values: dict[Tensor, Tensor] = {}
    for name, state_value in state.items():
        tensor, value = (
            tensors[name],
            as_leaf_tensor(state_value, "functional_call", f"Give {name} an array."),
        )
        if value.shape != tensor.shape:
            raise ValueError(
                f"functional_call: {name} must have shape {tensor.shape}, got {value.shape}. "
                "For a stack of weights, use vmap."
            )
        if value.dtype.kind != "f" or tensor.dtype.kind != "f":  # `grad` casts integer buffers to float
            value = value.astype(tensor.dtype)
        values[tensor] = _tie_values(values[tensor], value, name) if tensor in values else value
    # A leaf gets a new node, since it may itself be one of the tensors to be replaced.
    return {tensor: (identity(x) if is_leaf(x.node) else x).node for tensor, x in values.items()}


def _tie_values(first: Tensor, second: Tensor, name: str) -> Tensor:
    """Merge two values of a shared tensor. Each gets the full gradient, so an update keeps them equal."""
    message = f"{name} differs from another name for the same tensor. Give them one value, or leave one out."
    require((first == second) | (first != first), lambda: ValueError(message))
    if first.node is second.node or first.dtype.kind != "f":
        return first
    return first + (second - second.detach())


@convert_across_vmap.register
def _move_with_origin(tensor: Probabilities, move: TensorConverter) -> Tensor:
    """Preserve the origin across a `vmap` boundary, so that a loss can still use the logits."""
    result = move(lambda: tensor)
    if (origin := get_origin(tensor)) is None:
        return result
    return attach_origin(
        result,
        origin._replace(
            get_logs=lambda as_log_odds: move(lambda: origin.get_logs(as_log_odds)),
            axis=None,
            sources=(weakref.ref(tensor), *origin.sources),
        ),
    )
