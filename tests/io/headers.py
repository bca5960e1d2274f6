"""Reading and changing the JSON header of a saved file, without the library."""

import json

from safetensors import safe_open
from safetensors.numpy import load_file, save_file


def read_header(path):
    with safe_open(str(path), "np") as file:
        return json.loads(file.metadata()["tinygrad_nn"])


def write_header(path, header):
    """`header` is JSON text, or an object to encode."""
    arrays = {name: array.copy() for name, array in load_file(path).items()}
    save_file(arrays, path, {"tinygrad_nn": header if isinstance(header, str) else json.dumps(header)})
