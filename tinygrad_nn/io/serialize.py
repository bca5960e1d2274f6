"""Serialises a model's current structure to JSON's types. docs/files.md specifies the format."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..autograd.core import Tensor
from ..autograd.tensor_util import is_leaf
from ..nn.formatting import get_display_name
from ..nn.layers import Sequential
from ..nn.module import Module
from ..numpy_api.random import Random
from .container import to_json_types
from .registry import (
    MAX_LAYER_COUNT,
    MAX_NESTING_DEPTH,
    LayerSpec,
    format_location,
    get_layer_spec,
    identify_function,
    join_name,
    validate_arguments,
)


class _NeedsCodeError(Exception):
    """Names a part of the model that only the user's code can build."""


def serialize_model(model: Module) -> dict[str, Any]:
    """The input of `deserialize_model`. If `model` cannot be deserialised, it holds only the reason."""
    try:
        return _Serializer().serialize_item(model, "", ())
    except _NeedsCodeError as error:
        return {"needs_code": str(error)}


class _Serializer:
    def __init__(self) -> None:
        self.first_names: dict[int, str] = {}  # of layers, tensors and random streams, by their id
        self.layer_count = 0

    def serialize_item(self, item: Any, name: str, parents: tuple[Module, ...]) -> dict[str, Any]:
        self.layer_count += 1
        if self.layer_count > MAX_LAYER_COUNT:
            raise _NeedsCodeError(f"more than {MAX_LAYER_COUNT:,} layers")
        if len(parents) > MAX_NESTING_DEPTH:
            raise _NeedsCodeError(f"layers nested more than {MAX_NESTING_DEPTH} deep")
        try:
            if spec := get_layer_spec(item):
                return self.serialize_layer(item, spec, name, parents)
            if identified := identify_function(item):
                return {
                    "function": identified[0],
                    "arguments": validate_arguments(to_json_types(identified[1], "an argument")),
                }
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise _NeedsCodeError(
                f"{get_item_name(item)} {format_location(name)}, modified after construction ({error})"
            ) from None
        category = "layer" if isinstance(item, Module) else "function"
        raise _NeedsCodeError(f"the {category} {get_item_name(item)} {format_location(name)}")

    def serialize_layer(
        self, layer: Module, spec: LayerSpec, name: str, parents: tuple[Module, ...]
    ) -> dict[str, Any]:
        if layer._forward_hooks:  # a hook may replace the output
            raise _NeedsCodeError(f"a forward hook on {get_item_name(layer)} {format_location(name)}")
        first_name = self.first_names.setdefault(id(layer), name)
        # The parts of a shared layer are visited again, so that they count towards the limits.
        parts = {
            key: self.serialize_item(part, join_name(name, key), (*parents, layer))
            for key, part in _iter_parts(layer, spec)
        }
        if first_name != name:
            return {"same_as": first_name}
        derived = spec.get_derived_arguments(layer)
        values = {
            key: derived[key] if key in derived else getattr(layer, key) for key in spec.arguments.split()
        }
        arguments = validate_arguments({key: to_json_types(value, key) for key, value in values.items()})
        reference = spec.build_layer(arguments)
        _require_matches_reference(layer, reference, spec)
        entry = {"layer": type(layer).__name__, "arguments": arguments, "frozen": bool(layer._frozen)}
        entry["parts"] = list(parts.values()) if isinstance(layer, Sequential) else parts
        entry["state"] = {
            key: self.serialize_state(getattr(layer, key), join_name(name, key))
            for key in list_state_keys(reference)
        }
        return entry

    def serialize_state(self, item: Tensor | Random, name: str) -> Any:
        first_name = self.first_names.setdefault(id(item), name)
        if first_name != name:
            return {"same_as": first_name}
        if isinstance(item, Random):
            return "random"
        if not item.is_parameter:
            return "constant"
        return "trainable" if item.requires_grad else "frozen"


def _iter_parts(layer: Module, spec: LayerSpec) -> Iterator[tuple[str, Any]]:
    if isinstance(layer, Sequential):
        yield from ((str(index), part) for index, part in enumerate(layer.layers))
    for key, expected_type in spec.parts.items():
        if (part := getattr(layer, key)) is not None:
            if not isinstance(part, expected_type):
                raise TypeError(f"its {key} is not a {expected_type.__name__}")
            yield key, part


def list_state_keys(layer: Module) -> list[str]:
    return [key for key, item in vars(layer).copy().items() if isinstance(item, Tensor | Random)]


def get_item_name(item: Any) -> str:
    return type(item).__name__ if isinstance(item, Module) else get_display_name(getattr(item, "func", item))


def _require_matches_reference(layer: Module, reference: Module, spec: LayerSpec) -> None:
    """Reject changes to `layer` that its arguments do not record. `reference` was built from them."""
    serialized_keys = {*spec.arguments.split(), *spec.parts, "layers"}
    for key, expected in vars(reference).items():
        actual: Any = getattr(layer, key, None)
        if isinstance(expected, Tensor):
            matches = _is_saved(actual) and (actual.shape, actual.dtype.kind) == (
                expected.shape,
                expected.dtype.kind,
            )
        elif isinstance(expected, Random):
            matches = type(actual) is type(expected)
        else:
            matches = key in serialized_keys or np.array_equal(actual, expected)
        if not matches:
            raise ValueError(f"its {key} is inconsistent with its arguments")
    for key in sorted(vars(layer).keys() - vars(reference).keys()):
        wrapper = Module()
        vars(wrapper)["item"] = item = getattr(layer, key)
        overrides_method = callable(getattr(type(layer), key, None)) and item is not None
        if overrides_method or any(_is_saved(member) for _, member in wrapper.members()):
            raise ValueError(f"it has the additional attribute {key}")


def _is_saved(item: Any) -> bool:
    return isinstance(item, Random) or (isinstance(item, Tensor) and is_leaf(item.node))
