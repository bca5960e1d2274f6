"""The saved file: named arrays in a safetensors container, with one versioned JSON header."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..autograd.arrays import Array, Shape
from .atomic import FilePath, write_atomically

FORMAT_VERSION = 3
DAMAGED_HEADER_MESSAGE = "its header is damaged. Use another copy."
_HEADER_KEY = "tinygrad_nn"
_DTYPES = {"BOOL", "BF16", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"}


def to_json_types(value: Any, name: str) -> Any:
    """`value` in JSON's types. Rejects what would not round-trip, such as a dict with integer keys."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        if keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"{name} has the key {keys[0]!r}. Use strings as keys, or a list.")
        return {key: to_json_types(item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item, f"{name}[{index}]") for index, item in enumerate(value)]
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"{name} is a {type(value).__name__}, and nothing is pickled. Use numbers, strings, lists and dicts."
    )


def write_file(path: FilePath, arrays: Mapping[str, Array], header: Mapping[str, Any]) -> None:
    import safetensors.numpy

    # safetensors copies raw memory, so every array must be C-contiguous.
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps({"version": FORMAT_VERSION, **header})
    write_atomically(path, safetensors.numpy.save(contiguous_arrays, {_HEADER_KEY: text}))


class SavedFile:
    """An open file. `shapes` and `header` come from its header, and only `read_array` reads tensor data."""

    def __init__(self, path: str, handle: Any) -> None:
        self._path, self._handle = path, handle
        self.header = _parse_header(handle.metadata() or {})
        self.shapes: dict[str, Shape] = {}
        for name in handle.offset_keys():
            entry = handle.get_slice(name)
            if (dtype := entry.get_dtype()) not in _DTYPES:
                raise ValueError(f"{name} is {dtype}, which a Tensor cannot hold. Save it as float32.")
            self.shapes[name] = tuple(entry.get_shape())

    def read_array(self, name: str) -> Array:
        if self._handle.get_slice(name).get_dtype() != "BF16":
            return np.asarray(self._handle.get_tensor(name))
        # NumPy has no bfloat16. Its bits are the upper half of a float32, so widening is exact.
        bits = np.frombuffer(self._raw_tensors[name]["data"], "<u2").astype(np.uint32) << 16
        return bits.view(np.float32).reshape(self.shapes[name])

    @cached_property
    def _raw_tensors(self) -> dict[str, Any]:
        from safetensors import deserialize

        return dict(deserialize(Path(self._path).read_bytes()))  # type: ignore[no-untyped-call]


@contextmanager
def open_file(path: str) -> Iterator[SavedFile]:
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # raises the specific OSError for a missing, unreadable or directory path
    try:
        with safe_open(path, "np") as handle:
            yield SavedFile(path, handle)
    except SafetensorError as error:
        raise ValueError(
            f"it is truncated, or is not a safetensors file ({error}). Copy it again; from PyTorch, "
            "write it with safetensors.torch.save_model, as pickles are never opened."
        ) from None


def _parse_header(strings: dict[str, str]) -> dict[str, Any]:
    """The JSON header. For a file from another library, `strings` becomes the metadata."""
    if _HEADER_KEY not in strings:
        return {"metadata": strings, "streams": {}}
    try:
        header = json.loads(strings[_HEADER_KEY])
    except ValueError, RecursionError, MemoryError:
        header = None
    if type(header) is not dict or type(version := header.get("version")) is not int or version < 1:
        raise ValueError(DAMAGED_HEADER_MESSAGE)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this tinygrad_nn reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if type(header.get("metadata")) is not dict or type(header.get("streams")) is not dict:
        raise ValueError(DAMAGED_HEADER_MESSAGE)
    return header
