"""The activations of a model, by location. Weight shapes alone would match a model with any others."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from ..autograd.core import Tensor
from ..autograd.python315 import DICTS
from ..nn.activations import LeakyReLU, ReLU, Sigmoid, Softmax, Tanh
from ..nn.layers import RNN, Sequential
from ..nn.module import Module
from ..numpy_api.random import Random
from .registry import FUNCTION_OPTIONS, get_layer_spec, identify_function, join_name
from .serialize import get_item_name

ACTIVATION_NAMES = {
    ReLU: "relu",
    LeakyReLU: "leaky_relu",
    Tanh: "tanh",
    Sigmoid: "sigmoid",
    Softmax: "softmax",
}
MAX_LISTED_DIFFERENCES = 5


def get_activations(model: Module) -> dict[str, str]:
    """For example {"after 0": "relu"}. Equivalent forms, such as `relu` and `ReLU()`, compare equal."""
    names_by_location: dict[str, list[str]] = {}
    for location, item in iter_operations(model):
        if isinstance(item, str):
            names_by_location.setdefault(location, []).append(item)
    return {location: ", ".join(names) for location, names in names_by_location.items()}


@dataclass
class _Chain:
    """Items that run one after another. `location` names the latest layer with weights among them."""

    location: str


class _Member(NamedTuple):
    item: Any
    is_called: bool  # whether a forward pass calls `item`, as opposed to only storing it
    chain: _Chain


def iter_operations(model: Module) -> Iterator[tuple[str, str | Module]]:
    """(location, name) for each activation and (location, module) for each other module, in call order.

    Locations are keys of saved files. Adding a layer without weights, such as dropout, changes none.
    """
    # Each parent adds its children. A jitted function stays opaque here, although `members` unwraps it.
    pending = {"": _Member(model, False, _Chain("at the start"))}
    for name, _ in model.members():
        if name not in pending:
            continue
        item, is_called, chain = pending.pop(name)
        if activation := _get_activation_name(item, is_called):
            yield chain.location, activation
        elif isinstance(item, (Module, DICTS)):
            children = dict(item.children() if isinstance(item, Module) else item)
            has_weights = any(isinstance(child, Tensor) for child in children.values())
            if has_weights or not (get_layer_spec(item) or isinstance(item, Sequential)):
                chain.location = f"after {name}" if name else "at the end"
            if isinstance(item, Module):
                yield chain.location, item
            if isinstance(item, RNN):
                yield f"inside {name or 'the layer'}", item.nonlinearity
            for key, child in children.items():
                child_name = join_name(name, key)
                pending[child_name] = _Member(child, False, _Chain(f"at {child_name}"))
        steps = _get_chain(item)
        are_called = isinstance(item, Module) or any(isinstance(step, Module) for step in steps.values())
        pending |= {join_name(name, key): _Member(step, are_called, chain) for key, step in steps.items()}


def _get_chain(item: Any) -> dict[str, Any]:
    """The children of `item` that continue its chain, by key."""
    if isinstance(item, Sequential | list | tuple):
        return {str(index): step for index, step in enumerate(item)}
    if isinstance(item, Module) and callable(activation := vars(item).get("activation")):
        return {"activation": activation}
    return {}


def _get_activation_name(item: Any, is_called: bool) -> str | None:
    """None unless `item` is an activation. A user-defined callable is one only if `is_called`."""
    if name := ACTIVATION_NAMES.get(type(item)):
        return _format_activation(name, vars(item))
    if identified := identify_function(item):
        return _format_activation("tanh" if identified[0] == "np.tanh" else identified[0], identified[1])
    if not is_called or not callable(item) or get_layer_spec(item):
        return None
    if isinstance(item, Module) and any(
        isinstance(member, Tensor | Random | Module) for key, member in item.members() if key
    ):
        return None
    return get_item_name(item)


def _format_activation(name: str, options: Any) -> str:
    for option, default in FUNCTION_OPTIONS.get(name, {}).items():
        value = options.get(option, default)
        # Six digits, so that a float32 is formatted as the literal that it was rounded from.
        text = f"{float(value):.6g}" if isinstance(value, Real) else type(value).__name__
        if text != str(default):
            name += f"({option}={text})"
    return name


def require_same_activations(saved: dict[str, str], model: Module, override_call: str) -> None:
    actual = get_activations(model)
    differences = [
        f"{location} the file has {saved.get(location, 'none')} and the model {actual.get(location, 'none')}"
        for location in saved | actual
        if saved.get(location) != actual.get(location)
    ]
    if differences:
        raise ValueError(
            f"the activations differ: {'; '.join(differences[:MAX_LISTED_DIFFERENCES])}. "
            f"Build the model as it was saved. To load with other activations, call {override_call}."
        )
