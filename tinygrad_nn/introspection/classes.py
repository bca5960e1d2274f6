"""Static facts about classes and code: who defines them, and what their methods can name."""

import os
import sys
import types
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from . import allowlist

MISSING: Any = object()

PACKAGE_DIRECTORY = f"{Path(__file__).parent.parent}{os.sep}"
# These packages report to the tracer what they do, so their instructions are not monitored.
_TRUSTED_PACKAGES = (
    "autograd",
    "compiler",
    "introspection",
    "ir",
    "nn",
    "numpy_api",
    "ops",
    "optim",
    "transforms",
)
_TRUSTED_DIRECTORIES = tuple(f"{PACKAGE_DIRECTORY}{name}{os.sep}" for name in _TRUSTED_PACKAGES)
_TRUSTED_MODULES = tuple(f"tinygrad_nn.{name}" for name in _TRUSTED_PACKAGES)
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
# No accepted instruction calls these, or ABCMeta caches their results.
_UNCALLED_METHODS = frozenset(
    {
        "__annotate_func__",
        "__init_subclass__",
        "__subclasshook__",
        "__reduce_ex__",
        "__getstate__",
        "__setstate__",
    }
)


def _cache_by_class[Result](function: Callable[[type], Result]) -> Callable[[type], Result]:
    return lru_cache(maxsize=1024)(function)


def is_library_code(code: types.CodeType) -> bool:
    return code.co_filename.startswith(PACKAGE_DIRECTORY)


def is_trusted_code(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_TRUSTED_DIRECTORIES)


def is_trusted_module(name: object) -> bool:
    if not isinstance(name, str) or not name.startswith("tinygrad_nn."):
        return False
    # A public object's `__module__` is an alias of its defining module: see io/pickling.py.
    return getattr(sys.modules.get(name), "__name__", name).startswith(_TRUSTED_MODULES)


def get_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_standard_library(module_name: object) -> bool:
    return get_package(module_name) in sys.stdlib_module_names


@_cache_by_class
def is_python_class(cls: type) -> bool:
    """Whether `cls` is written in Python on listed bases, so that its state is in attributes and items."""
    return all(
        base in allowlist.BASES
        or (
            base.__flags__ & _HEAP_TYPE_FLAG
            and type(vars(base).get("__new__")) is not types.BuiltinFunctionType
            and not any(type(item) in C_METHODS and item.__objclass__ is base for item in vars(base).values())
        )
        for base in cls.__mro__
    )


def get_user_bases(cls: type) -> list[type]:
    return [
        base
        for base in cls.__mro__
        if base is not type and not allowlist.is_pure(base) and not is_trusted_module(base.__module__)
    ]


def lookup_member(bases: tuple[type, ...], name: str) -> Any:
    """The attribute `name` of the first of `bases` that has one, without running a descriptor."""
    for base in bases:
        if name in (members := vars(base)):
            return members[name]
    return MISSING


def get_instance_dict(item: Any) -> dict[str, Any] | None:
    if not type(item).__dictoffset__:
        return None
    attributes: dict[str, Any] = object.__getattribute__(item, "__dict__")
    return attributes


def is_data_descriptor(member: Any) -> bool:
    return any(lookup_member(type(member).__mro__, name) is not MISSING for name in ("__set__", "__delete__"))


def get_member_functions(member: Any) -> list[Any]:
    """What runs when a class attribute is used."""
    if type(member) is property:
        return [function for function in (member.fget, member.fset, member.fdel) if function]
    return [member.__func__ if type(member) in (staticmethod, classmethod) else member]


def is_special_method(name: str, member: Any) -> bool:
    is_function = callable(member) or type(member) in (staticmethod, classmethod, property)
    return name.startswith("__") and name.endswith("__") and is_function and name not in _UNCALLED_METHODS


def get_nested_code(code: types.CodeType) -> list[types.CodeType]:
    """`code`, and that of the functions and generators that are defined inside it."""
    nested = [get_nested_code(item) for item in code.co_consts if type(item) is types.CodeType]
    return [code, *[item for items in nested for item in items]]


@_cache_by_class
def get_trusted_names(cls: type) -> frozenset[str]:
    """The attributes that the trusted methods of `cls` can use after construction."""
    names: set[str] = set()
    for base in cls.__mro__:
        for name, member in vars(base).items() if is_trusted_module(base.__module__) else ():
            for function in (
                [member.func] if type(member) is cached_property else get_member_functions(member)
            ):
                function = getattr(function, "__wrapped__", function)
                if type(function) is types.FunctionType and name not in ("__init__", "__setstate__"):
                    names.update(*[code.co_names for code in get_nested_code(function.__code__)])
    return frozenset(names)


@_cache_by_class
def get_instance_members(cls: type) -> list[str]:
    """The slots and cached properties of `cls`, whose values are each instance's own."""
    return [
        name
        for base in cls.__mro__
        if base not in allowlist.BASES
        for name, member in vars(base).items()
        if type(member) in (types.MemberDescriptorType, cached_property)
    ]
