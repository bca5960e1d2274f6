"""`save`, `load` and `load_model`."""

import copy
import math
import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..autograd.arrays import Array, Shape
from ..autograd.core import Tensor
from ..autograd.locks import call_with_read_lock
from ..autograd.state import assign
from ..autograd.transactions import transaction
from ..nn.module import Module
from ..nn.state_dicts import collect_tensors
from ..numpy_api.random import Random
from ..optim import Optimizer
from . import container, optimizer_state
from .activation_checks import get_activations, require_same_activations
from .atomic import FilePath
from .deserialize import deserialize_model
from .layer_settings import get_layer_settings, require_same_settings
from .serialize import serialize_model

_MAX_MESSAGE_LENGTH = 1200


class _TrainingState(Module):
    """A model and its optimiser as one module, so that one call checks and loads all their tensors."""

    def __init__(self, caller: str, model: Module, optimizer: Optimizer | None) -> None:
        if not isinstance(model, Module) or not isinstance(optimizer, Optimizer | None):
            raise TypeError(
                f"{caller} takes (path, model, optimizer), and got {type(model).__name__} and "
                f"{type(optimizer).__name__} after the path. Store other tensors in a Module."
            )
        self.model_tensors = collect_tensors(model, require_complete=caller == "save")
        self.tensors: dict[str, Tensor] = copy.copy(self.model_tensors)  # with its `formerly_omitted`
        if optimizer is not None:
            self.tensors |= optimizer_state.get_named_tensors(optimizer, self.model_tensors)
        self.streams = {name: item for name, item in model.members() if isinstance(item, Random)}

    def named_tensors(self) -> dict[str, Tensor]:
        return self.tensors

    def get_all_tensors(self) -> list[Tensor]:
        """`tensors`, and the counters of the random streams, which are saved in the header."""
        return [*self.tensors.values(), *(stream.draws for stream in self.streams.values())]


def save(
    path: FilePath,
    model: Module,
    optimizer: Optimizer | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write the model to a safetensors file, atomically. With `optimizer`, `load` can resume the run.

    `metadata` is a dict of numbers, strings, lists and dicts. Without an optimiser the file's keys are
    those of `model.state_dict()`, so it loads into the matching PyTorch module.

    >>> import tempfile
    >>> from tinygrad_nn import Dense
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(f"{directory}/net.safetensors", Dense(3, 2), metadata={"epoch": 5})
    ...     load(f"{directory}/net.safetensors", Dense(3, 2))
    {'epoch': 5}
    """
    state = _TrainingState("save", model, optimizer)
    metadata = container.to_json_types({} if metadata is None else metadata, "metadata")
    # One lock spans all reads, so that the file holds a whole step even while another thread trains.
    arrays, header = call_with_read_lock(state.get_all_tensors, _serialize_state, state, model, optimizer)
    container.write_file(path, arrays, {"metadata": metadata, **header})


def _serialize_state(
    state: _TrainingState, model: Module, optimizer: Optimizer | None
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Copies of the tensors, and the header without its metadata."""
    columns, seed = model.input_columns, model.split_seed
    header = {
        # In the header, because PyTorch's Dropout has no such keys and would reject them.
        "streams": {
            name: {"seed": stream.seed.item(), "draws": stream.draws.item()}
            for name, stream in state.streams.items()
        },
        "optimizer": optimizer and optimizer_state.serialize_optimizer(optimizer, state.model_tensors),
        "model": serialize_model(model),
        "activations": get_activations(model),
        "layer_settings": get_layer_settings(model),
        "input_columns": None if columns is None else [str(name) for name in columns],
        "split_seed": None if seed is None else operator.index(seed),
    }
    return {name: tensor.numpy() for name, tensor in state.tensors.items()}, header


def load(path: FilePath, model: Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Read a file from `save`, or from PyTorch's safetensors, into `model`. Returns the metadata.

    `optimizer` gets the saved state, learning rate and settings. The model is left in eval mode. A file
    that was saved with other activations or layer settings is rejected. A failed load changes nothing.
    Nothing is unpickled.

    >>> import tempfile
    >>> from tinygrad_nn import SGD, Dense
    >>> old, new = Dense(3, 2), Dense(3, 2)
    >>> optimizer = SGD(new.parameters())
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(f"{directory}/run.safetensors", old, SGD(old.parameters(), lr=0.5))
    ...     _ = load(f"{directory}/run.safetensors", new, optimizer)
    >>> bool((new.weight.data == old.weight.data).all()), optimizer.lr
    (True, 0.5)
    """
    state = _TrainingState("load", model, optimizer)
    with _add_path_to_errors(path), container.open_file(os.fspath(path)) as file:
        return _restore_state(state, model, optimizer, file)


def load_model(path: FilePath) -> Module:
    """The model that `save` wrote, from the file alone. It is in eval mode, and can be trained further.

    It must be made of the library's layers and activations, since a file holds no code and none is run.
    `load(path, model, optimizer)` gives the metadata and the optimiser's state as well.

    >>> import tempfile
    >>> from tinygrad_nn import Dense, Sequential, relu
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(f"{directory}/net.safetensors", Sequential(Dense(4, 3, relu), Dense(3, 2)))
    ...     load_model(f"{directory}/net.safetensors")
    Sequential(
      0: Dense(4, 3, relu)  # 15 parameters
      1: Dense(3, 2)  # 8 parameters
    )  # 23 parameters
    """
    path = os.fspath(path)
    with _add_path_to_errors(path), container.open_file(path) as file:
        header, model = file.header, _build_saved_model(file)
        state, settings = _TrainingState("load_model", model, None), get_layer_settings(model)
        if (
            header["activations"] != get_activations(model)
            or header.setdefault("layer_settings", settings) != settings
            or header["streams"].keys() != state.streams.keys()
        ):
            raise ValueError(container.DAMAGED_HEADER_MESSAGE)
        _restore_state(state, model, None, file)
    return model


@contextmanager
def _add_path_to_errors(path: FilePath) -> Iterator[None]:
    name = os.fspath(path)
    try:
        yield
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot load {name}: {container.DAMAGED_HEADER_MESSAGE}") from error
    except ValueError as error:
        reason = str(error)
        if len(reason) > _MAX_MESSAGE_LENGTH:  # it quotes names from the file, which can have any length
            reason = f"{reason[: _MAX_MESSAGE_LENGTH // 2]} ... {reason[-_MAX_MESSAGE_LENGTH // 2 :]}"
        raise ValueError(f"cannot load {name}: {reason}") from None


def _restore_state(
    state: _TrainingState, model: Module, optimizer: Optimizer | None, file: container.SavedFile
) -> dict[str, Any]:
    """Restore everything that `file` holds, atomically. Returns the metadata."""
    header = file.header
    metadata: dict[str, Any] = header["metadata"]
    data_attributes = _parse_data_attributes(header)
    if optimizer is None:
        restore_optimizer, shapes = None, _get_model_shapes(file)
    else:
        entry, shapes = header.get("optimizer"), file.shapes
        restore_optimizer = optimizer_state.parse_optimizer(optimizer, entry, state.model_tensors)
    with transaction():
        _load_tensors(state, shapes, file)
        if "activations" in header:
            require_same_activations(header["activations"], model, _format_override_call(header))
        if (settings := _get_saved_settings(file)) is not None:
            require_same_settings(settings, model, _format_override_call(header))
        for name, stream in state.streams.items():
            if name in header["streams"]:
                assign(stream.seed, np.uint32(_parse_unsigned(header["streams"][name]["seed"])))
                assign(stream.draws, np.uint32(_parse_unsigned(header["streams"][name]["draws"])))
        if restore_optimizer:
            restore_optimizer()
    for name, value in data_attributes.items():
        setattr(model, name, value)
    model.leave_in_eval()
    return metadata


def _load_tensors(state: _TrainingState, shapes: Mapping[str, Shape], file: container.SavedFile) -> None:
    """Load the tensors that `shapes` names. A file of another model is rejected before its data is read."""
    # PyTorch's save_model keeps a shared weight under only one of its names.
    stored_names = {tensor: name for name, tensor in state.tensors.items() if name in shapes}
    sources = {name: stored_names[tensor] for name, tensor in state.tensors.items() if tensor in stored_names}
    sources |= {name: name for name in shapes}
    model_sizes = {name: tensor.size for name, tensor in state.tensors.items()}
    if any(math.prod(shape) != model_sizes.get(name) for name, shape in shapes.items()):
        # Zero-stride placeholders take no memory, and let `load_state_dict` report the mismatches.
        zero = np.uint8(0)
        state.load_state_dict(
            {name: np.broadcast_to(zero, shapes[source]) for name, source in sources.items()}
        )
    arrays: dict[str, Array] = {name: file.read_array(name) for name in shapes}
    state.load_state_dict({name: arrays[source] for name, source in sources.items()})


def _get_model_shapes(file: container.SavedFile) -> dict[str, Shape]:
    return {name: shape for name, shape in file.shapes.items() if not name.startswith(optimizer_state.PREFIX)}


def _build_saved_model(file: container.SavedFile) -> Module:
    return deserialize_model(file.header.get("model"), _get_model_shapes(file), file.read_array)


def _get_saved_settings(file: container.SavedFile) -> Any:
    """The layer settings of the saved model, or None if the file does not record them."""
    if "layer_settings" in file.header:
        return file.header["layer_settings"]
    if "layer" in file.header.get("model", ()):  # version 0.2.0 recorded them only in the description
        return get_layer_settings(_build_saved_model(file))
    return None


def _parse_data_attributes(header: Mapping[str, Any]) -> dict[str, Any]:
    """The model's attributes that describe its training data."""
    if header.get("version", 1) == 1:  # the optimiser's seed chose the validation split
        seed = (header.get("optimizer") or {}).get("seed")
        return {} if seed is None else {"split_seed": _parse_unsigned(seed)}
    columns, seed = header["input_columns"], header["split_seed"]
    if columns is not None and (type(columns) is not list or any(type(name) is not str for name in columns)):
        raise ValueError(container.DAMAGED_HEADER_MESSAGE)
    return {
        "input_columns": None if columns is None else tuple(columns),
        "split_seed": None if seed is None else _parse_unsigned(seed),
    }


def _parse_unsigned(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(container.DAMAGED_HEADER_MESSAGE)
    return value


def _format_override_call(header: Mapping[str, Any]) -> str:
    """Code that reads the file's weights, whatever its activations and layer settings."""
    weights = "safetensors.numpy.load_file(path)"
    if header["optimizer"] is not None:
        weights = f"{{k: v for k, v in {weights}.items() if not k.startswith({optimizer_state.PREFIX!r})}}"
    return f"model.load_state_dict({weights})"
