"""Makes pickles independent of the package's file layout.

`pickle` stores a class or function as its `__module__` and `__qualname__`. `Dense.__module__` is therefore
set to "tinygrad_nn.api.Dense", a key of `sys.modules` that is an alias of the defining module. With plain
"tinygrad_nn", `inspect.getsource` and `doctest` would search the wrong file.

An import loads the parent packages and then checks `sys.modules` again, so a new process finds these aliases,
and the module paths of released pickles, without having imported anything.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .pickle_migration import INTERNAL_NAMES, RELEASED_NAMES

_ROOT = "tinygrad_nn"


def register_pickle_names(package_name: str) -> None:
    """Give the package's classes and functions their stable names, and define their released names."""
    package = sys.modules[package_name]
    key = package_name.removeprefix(_ROOT).removeprefix(".")
    objects = {name: getattr(package, name) for name in package.__all__}
    for name, location in INTERNAL_NAMES[key].items():
        module_path, _, attribute = location.partition(":")
        if hasattr(module := sys.modules.get(f"{_ROOT}.{module_path}"), attribute):
            objects[name] = getattr(module, attribute)
    api = _get_or_create_module(f"{package_name}.api")
    for name, value in objects.items():
        if callable(value):
            _set_stable_name(value, api, name)
    for module_path, entries in RELEASED_NAMES[key].items():
        namespace = vars(_get_or_create_module(f"{_ROOT}.{module_path}"))
        for entry in entries.split():
            released_name, _, stable_name = entry.partition("=")
            if (stable_name or released_name) in objects:
                namespace.setdefault(released_name, objects[stable_name or released_name])


def _set_stable_name(value: Any, api: ModuleType, name: str) -> None:
    defining_module = sys.modules[value.__module__]
    if defining_module.__name__ == api.__name__.rpartition(".")[0]:
        return  # `value.__module__` is the public package already
    vars(defining_module).setdefault(name, value)
    alias = f"{api.__name__}.{name}"
    sys.modules[alias] = defining_module
    line_number = vars(value).get("__firstlineno__")
    value.__module__, value.__qualname__ = alias, name
    if line_number is not None:  # assigning a class's `__module__` deletes it, and `inspect` needs it
        value.__firstlineno__ = line_number


def _get_or_create_module(name: str) -> ModuleType:
    """The module `name`, or an empty one if it has no file.

    An empty module is not bound in its parent, so "tinygrad_nn.jit" does not replace the function `jit`.
    """
    if name not in sys.modules:
        parent = _get_or_create_module(name.rpartition(".")[0])
        spec = importlib.util.find_spec(name) if hasattr(parent, "__path__") else None
        if spec is not None and spec.origin is not None:  # a directory with only `__pycache__` has no origin
            return importlib.import_module(name)
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    return sys.modules[name]
