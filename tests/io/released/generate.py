"""Write the archive of one release: `python tests/io/released/generate.py path/to/its/checkout`.

| Member of `<version>.zip` | Holds |
|---|---|
| `<case>.pickle` | the object that the case builds |
| `<case>.safetensors` | for a training run, the file that `save` writes |
| `<case>.json` | what the release computes from the object after saving it |
| `<name>.reference` | the pickle of a public function or class, which holds its import path |
"""

import importlib
import json
import pickle
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).resolve().parent
# Released docs show these, although no `__all__` lists them.
DOCUMENTED_NAMES = {"0.2.0": ["autograd.require", "autograd.core.Primitive", "autograd.core.chain"]}


def to_json(value):
    """JSON text for numbers, strings and arrays, nested in lists and dicts."""
    return json.dumps(value, default=lambda array: np.asarray(array).tolist())


def iter_pickles(objects):
    for name, value in objects:
        try:
            yield name, value, pickle.dumps(value)
        except pickle.PicklingError as error:
            print(f"{name} cannot be pickled: {error}")


def iter_members(version):
    import tinygrad_nn as nn
    from tests.io.released.cases import CASES, METADATA, RUNS, get_public_name

    def build(case):
        nn.manual_seed(0)
        return case.build()

    objects = (
        (name, build(case))
        for name, case in CASES.items()
        if parse_version(case.since) <= parse_version(version)
    )
    for name, value, pickled in iter_pickles(objects):
        yield f"{name}.pickle", pickled
        if name in RUNS:
            with tempfile.TemporaryDirectory() as directory:
                nn.save(path := Path(directory, name), *value, METADATA)
                yield f"{name}.safetensors", path.read_bytes()
        yield f"{name}.json", to_json(CASES[name].observe(value))

    names = [*nn.__all__, *DOCUMENTED_NAMES.get(version, ())]
    for package in ("plot", "sklearn"):
        names += [f"{package}.{name}" for name in importlib.import_module(f"tinygrad_nn.{package}").__all__]
    for name, _, pickled in iter_pickles((name, get_public_name(name)) for name in names):
        yield f"{name}.reference", pickled


def parse_version(version):
    return tuple(map(int, version.split(".")))


def main(checkout):
    sys.path[:0] = [str(checkout), str(DIRECTORY.parents[2])]
    project = tomllib.loads((checkout / "pyproject.toml").read_text("utf-8"))["project"]
    version = project.get("version") or __import__("tinygrad_nn").__version__  # dynamic since 0.3.0
    members = dict(iter_members(version))
    assert Path(sys.modules["tinygrad_nn"].__file__).is_relative_to(checkout)
    with zipfile.ZipFile(DIRECTORY / f"{version}.zip", "w") as archive:
        for name, contents in members.items():
            archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
