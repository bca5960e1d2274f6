"""Layer settings that change a model's output but not the shapes of its weights, such as `dilation`."""

import reprlib
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..nn.layers import Dropout, Sequential
from ..nn.module import Module
from .activation_checks import ACTIVATION_NAMES, MAX_LISTED_DIFFERENCES, iter_operations
from .registry import LAYERS, SIZE_ARGUMENTS

type LayerSettings = dict[str, list[dict[str, Any]]]  # by location, in call order

_SPECS_BY_CLASS = {spec.layer_class: spec for spec in LAYERS.values()}
# Every other constructor argument is compared, so a new argument is covered by default.
_IGNORED_ARGUMENTS = {
    *SIZE_ARGUMENTS.split(),  # these, and the next four, show in the keys and shapes of the weights
    *("bias", "affine", "elementwise_affine", "bidirectional"),
    *("momentum", "padding_idx"),  # these affect training only
    "dtype",  # `load` casts
} - {"num_heads"}


def get_layer_settings(model: Module) -> LayerSettings:
    """The settings of the library's layers in `model`, subclasses included, in JSON's types.

    Activations are listed too, because their order relative to a pooling layer changes the output.
    """
    operations = list(iter_operations(model))
    located_ids = {id(item) for _, item in operations}
    operations += [
        (f"at {name}", item)
        for name, item in model.members()
        if isinstance(item, Module) and id(item) not in located_ids and type(item) not in ACTIVATION_NAMES
    ]
    settings: LayerSettings = {}
    for location, item in operations:
        if entry := {"layer": item} if isinstance(item, str) else _serialize_layer(item):
            settings.setdefault(location, []).append(entry)
    return settings


def _serialize_layer(layer: Module) -> dict[str, Any] | None:
    spec = next((_SPECS_BY_CLASS[base] for base in type(layer).__mro__ if base in _SPECS_BY_CLASS), None)
    if spec is None or spec.layer_class in (Sequential, Dropout):
        return None
    entry = {"layer": spec.layer_class.__name__}
    for name in spec.arguments.split():
        if name not in _IGNORED_ARGUMENTS:
            # "same", 1 and (1, 1) can all denote one padding, and `margins` is its normal form.
            entry[name] = _serialize_value(getattr(layer, "margins" if name == "padding" else name, None))
    return entry


def _serialize_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    if value is None or isinstance(value, Integral | str):
        return value
    # Six digits, so that a float32 equals the literal that it was rounded from.
    return float(f"{float(value):.6g}") if isinstance(value, Real) else type(value).__name__


def require_same_settings(saved: LayerSettings, model: Module, override_call: str) -> None:
    if differences := list(_iter_differences(saved, get_layer_settings(model))):
        raise ValueError(
            f"the layer settings differ: {'; '.join(differences[:MAX_LISTED_DIFFERENCES])}. Build the "
            f"model as it was saved. To use these weights with other settings, call {override_call}."
        )


def _iter_differences(saved: LayerSettings, actual: LayerSettings) -> Iterator[str]:
    absent: Mapping[str, Any] = {"layer": "none"}
    for location in saved | actual:
        pairs = zip_longest(saved.get(location, ()), actual.get(location, ()), fillvalue=absent)
        for in_file, in_model in pairs:
            layer = in_model["layer"]
            if in_file["layer"] != layer:
                yield f"{location} the file has {in_file['layer']} and the model {layer}"
                break
            for name, value in in_file.items():
                if value != in_model.get(name):
                    yield (
                        f"{layer} has {name}={reprlib.repr(value)} in the file and "
                        f"{name}={in_model.get(name)!r} in the model (location: {location})"
                    )
