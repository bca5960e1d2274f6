"""Builds a model from its description. The file is untrusted, so every entry is validated before use."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ..autograd.arrays import Array, Shape
from ..autograd.core import Tensor
from ..nn.layers import Sequential
from ..nn.module import Module
from .registry import (
    FUNCTION_OPTIONS,
    FUNCTIONS,
    LAYERS,
    MAX_LAYER_COUNT,
    MAX_NESTING_DEPTH,
    LayerSpec,
    format_location,
    join_name,
    validate_arguments,
)
from .serialize import list_state_keys

_LOAD_HINT = "Build the model in your code, and call load(path, model)."
_MAX_QUOTE_LENGTH = 300


class _DescriptionError(Exception):
    """The description is invalid. The message starts with the location of the entry."""


def deserialize_model(
    description: Any, shapes: Mapping[str, Shape], read_array: Callable[[str], Array]
) -> Module:
    """The model, with tensors from `read_array`. Each is checked against `shapes` before it is allocated."""
    if description is None:
        raise ValueError(
            f"it holds weights without their model, as files from PyTorch or 0.1.0 do. {_LOAD_HINT}"
        )
    if type(description) is dict and type(reason := description.get("needs_code")) is str:
        printable = repr(reason[:_MAX_QUOTE_LENGTH])[1:-1]
        raise ValueError(f"its model has {printable}, which only your code can build. {_LOAD_HINT}")
    try:
        model: Module = _Deserializer(shapes, read_array).deserialize_item(description, "", 0, Module).item
        with _locate_errors(""):
            _require_same_keys(model.named_tensors().keys(), shapes.keys())
    except _DescriptionError as error:
        raise ValueError(f"its description of the model is damaged {error}. Use another copy.") from None
    return model


def _require_same_keys(expected: Set[str], actual: Set[str]) -> None:
    if missing := expected - actual:
        raise ValueError(f"it requires {min(missing)}, which the file lacks")
    if extra := actual - expected:
        raise ValueError(f"the file has {min(extra)[:_MAX_QUOTE_LENGTH]}, which the model lacks")


@contextmanager
def _locate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise _DescriptionError(f"{format_location(name)}: {str(error).rstrip('.')}") from None


def _require_fields(entry: Any, names: Any, subject: str) -> None:
    if type(entry) is not dict or entry.keys() != set(names):
        raise ValueError(f"{subject} should have the fields {list(names)}, and is {reprlib.repr(entry)}")


def _look_up(table: Mapping[str, Any], name: Any, subject: str) -> Any:
    if type(name) is not str or name not in table:
        raise ValueError(f"{reprlib.repr(name)} is not {subject}")
    return table[name]


class _Subtree(NamedTuple):
    """A layer or function, with its size when each shared part is counted at every use."""

    item: Any
    layer_count: int = 1
    tensor_count: int = 0
    height: int = 0


class _Deserializer:
    def __init__(self, shapes: Mapping[str, Shape], read_array: Callable[[str], Array]) -> None:
        self.shapes, self.read_array = shapes, read_array
        self.subtrees: dict[str, _Subtree] = {}
        self.states: dict[str, Any] = {}
        self.layer_count = self.tensor_count = 0

    def deserialize_item(self, entry: Any, name: str, depth: int, expected_type: type) -> _Subtree:
        with _locate_errors(name):
            if type(entry) is dict and "same_as" in entry:
                subtree: _Subtree = _look_up(self.subtrees, entry["same_as"], "an earlier layer")
                self.add_counts(subtree.layer_count, subtree.tensor_count, depth + subtree.height)
            elif type(entry) is dict and "function" in entry:
                self.add_counts(1, 0, depth)
                subtree = _Subtree(_deserialize_function(entry))
            else:
                self.add_counts(1, 0, depth)
                subtree = self.subtrees[name] = self.deserialize_layer(entry, name, depth)
            if not isinstance(subtree.item, expected_type):
                raise ValueError(f"expected a {expected_type.__name__}")
            return subtree

    def add_counts(self, layer_count: int, tensor_count: int, depth: int) -> None:
        """A few `same_as` entries can describe an exponentially large model, so each use is counted."""
        self.layer_count += layer_count
        self.tensor_count += tensor_count
        if self.layer_count > MAX_LAYER_COUNT:
            raise ValueError(f"it has more than {MAX_LAYER_COUNT:,} layers")
        if self.tensor_count > len(self.shapes):
            raise ValueError("it requires more tensors than the file has")
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(f"its layers are nested more than {MAX_NESTING_DEPTH} deep")

    def deserialize_layer(self, entry: Any, name: str, depth: int) -> _Subtree:
        _require_fields(entry, ("layer", "arguments", "frozen", "parts", "state"), "a layer")
        spec: LayerSpec = _look_up(LAYERS, entry["layer"], "a layer that this version of tinygrad_nn has")
        if type(arguments := entry["arguments"]) is dict:
            arguments = {**spec.added_arguments, **arguments}
        _require_fields(arguments, spec.arguments.split(), "arguments")
        arguments = validate_arguments(arguments)
        for key, shape in spec.get_weight_shapes(arguments):
            self.require_shape(join_name(name, key), shape)
        layer = spec.build_layer(arguments)
        if type(entry["frozen"]) is not bool:
            raise ValueError("frozen must be true or false")
        layer._frozen = entry["frozen"]

        parts = self.set_parts(layer, spec, entry["parts"], name, depth + 1)
        _require_fields(entry["state"], list_state_keys(layer), "state")
        for key, role in entry["state"].items():
            state = self.deserialize_state(role, join_name(name, key), getattr(layer, key))
            self.states[join_name(name, key)] = vars(layer)[key] = state
        tensor_count = sum(isinstance(getattr(layer, key), Tensor) for key in entry["state"])
        self.add_counts(0, tensor_count, depth)
        return _Subtree(
            layer,
            1 + sum(part.layer_count for part in parts),
            tensor_count + sum(part.tensor_count for part in parts),
            max((1 + part.height for part in parts), default=0),
        )

    def set_parts(
        self, layer: Module, spec: LayerSpec, entries: Any, name: str, depth: int
    ) -> list[_Subtree]:
        if isinstance(layer, Sequential) and type(entries) is list:
            parts = [
                self.deserialize_item(entry, join_name(name, index), depth, object)
                for index, entry in enumerate(entries)
            ]
            layer.layers = [part.item for part in parts]
            return parts
        if isinstance(layer, Sequential) or type(entries) is not dict:
            raise ValueError(f"parts cannot be {reprlib.repr(entries)}")
        parts = []
        for key, entry in entries.items():
            expected_type = _look_up(spec.parts, key, f"a part of {type(layer).__name__}")
            parts.append(self.deserialize_item(entry, join_name(name, key), depth, expected_type))
            setattr(layer, key, parts[-1].item)
        return parts

    def deserialize_state(self, role: Any, name: str, placeholder: Any) -> Any:
        """The tensor or random stream that replaces `placeholder`."""
        if isinstance(placeholder, Tensor):
            self.require_shape(name, placeholder.shape)
            array = self.read_array(name)
            if array.dtype.kind != placeholder.dtype.kind:
                raise ValueError(f"{name} cannot be {array.dtype}")
        if type(role) is dict:
            shared = _look_up(self.states, role.get("same_as"), "an earlier tensor")
            if type(shared) is not type(placeholder) or getattr(shared, "shape", ()) != getattr(
                placeholder, "shape", ()
            ):
                raise ValueError(f"{name} cannot be the same as {role['same_as']}")
            return shared
        if role not in (
            ("trainable", "frozen", "constant") if isinstance(placeholder, Tensor) else ("random",)
        ):
            raise ValueError(f"{name} cannot be {reprlib.repr(role)}")
        if role == "random":
            return placeholder
        if role != "constant" and array.dtype.kind != "f":
            raise ValueError(f"{name} is {array.dtype}, and so cannot be {role}")
        tensor = Tensor(array, requires_grad=role != "constant", name=placeholder.name)
        tensor.requires_grad = role == "trainable"
        return tensor

    def require_shape(self, name: str, shape: Shape) -> None:
        if self.shapes.get(name) != shape:
            actual = f"one of shape {self.shapes[name]}" if name in self.shapes else "none"
            raise ValueError(f"it requires a {name} of shape {shape}, and the file has {actual}")


def _deserialize_function(entry: Mapping[str, Any]) -> Any:
    _require_fields(entry, ("function", "arguments"), "a function")
    function = _look_up(FUNCTIONS, entry["function"], "a function that this version of tinygrad_nn has")
    if entry["arguments"] == {}:
        return function
    _require_fields(entry["arguments"], FUNCTION_OPTIONS.get(entry["function"], ()), "arguments")
    return partial(function, **validate_arguments(entry["arguments"]))
