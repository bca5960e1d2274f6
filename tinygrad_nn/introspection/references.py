"""The static walk over what a function or an object references. It calls no function that it visits.

Closures, defaults and instance attributes are followed for any code. Globals and methods are followed for
application code: code outside the interpreter's installation directories, or a package that imports this one.
"""

import dis
import inspect
import os
import site
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import takewhile
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..autograd.python315 import resolve_lazy_import
from ..autograd.tree_util import get_children, is_record
from .allowlist import ATOMS
from .classes import MISSING, is_library_code

type Keys = tuple[Any, ...]
type Reference = tuple[Keys, Any]  # a wrapper such as `partial` references its function with no keys

SET_ELEMENT = "<set element>"  # the key of an item that has neither a name nor an index

_PACKAGE = __name__.partition(".")[0]
_CONTAINER_TYPES = (list, tuple, deque, Mapping, set, frozenset, np.ndarray)
_INSTALLATION_DIRECTORIES = (
    os.path.dirname(os.__file__),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


def find_references(
    roots: Iterable[Reference],
    is_target: Callable[[Any], bool],
    visited: dict[Any, Any],
    include_owners: bool = False,
) -> Iterator[Reference]:
    """The targets reachable from `roots`, depth first. Targets and the items in `visited` are not entered.

    Code that reads `model.encoder` references the encoder, and with `include_owners` also the model.
    """
    stack = [(keys, item, False) for keys, item in reversed(list(roots))]
    while stack:
        keys, item, is_in_external_object = stack.pop()
        item = resolve_lazy_import(item)
        identity = (id(item.__func__), id(item.__self__)) if type(item) is MethodType else id(item)
        if type(item) in ATOMS or identity in visited:
            continue
        if is_target(item):
            yield keys, item
            continue
        # The objects of other packages link to the whole process: a logger, its stream, a notebook's globals.
        is_external = _is_external_object(item)
        if is_external and is_in_external_object:
            continue
        visited[identity] = item  # the reference keeps the id unique
        is_external = is_external or (is_in_external_object and not _is_application_item(item))
        references = get_references(item, include_owners)
        stack += [((*keys, *more_keys), child, is_external) for more_keys, child in reversed(references)]


def get_references(item: Any, include_owners: bool = False) -> list[Reference]:
    """What `item` references directly."""
    cls = type(item)
    if cls is FunctionType:
        return _get_function_references(item, MISSING, include_owners)
    if cls is MethodType:
        if type(item.__func__) is not FunctionType:
            return [((), item.__self__), ((), item.__func__)]
        return [((), item.__self__), *_get_function_references(item.__func__, item.__self__, include_owners)]
    if issubclass(cls, ModuleType):
        return []
    if issubclass(cls, type):
        return [((name,), function) for name, function in _get_functions(item) if name == "__call__"]
    if is_library_class(cls):
        return [((), _unwrap(item))]
    children, references = get_children(item), list[Reference]()
    if issubclass(cls, partial):
        children, references = [*enumerate(item.args), *item.keywords.items()], [((), item.func)]
    elif issubclass(cls, set | frozenset):
        children = [(SET_ELEMENT, element) for element in item]
    elif issubclass(cls, np.ndarray):
        children = list(enumerate(item.flat)) if item.dtype == object else []
    elif children is None:
        children = _get_attributes(item)
    references += [((key,), child) for key, child in children if type(child) not in ATOMS]
    return references + get_methods(item)


def get_methods(instance: Any, names: tuple[str, ...] | None = None) -> list[Reference]:
    """The methods that application code defines for `instance`, overridden ones too, except `__init__`."""
    return [
        ((name,), MethodType(function, instance))
        for name, function in _get_functions(type(instance))
        if (name != "__init__" if names is None else name in names)
    ]


def is_library_class(cls: type) -> bool:
    return _is_in_library(cls.__module__)


def is_library_function(item: Any) -> bool:
    """Whether `item` is a global function of this library, such as `relu`, and so references no model."""
    if type(item) is not FunctionType or not is_library_code(item.__code__):
        return False
    return _is_in_library(item.__module__) and (
        getattr(sys.modules.get(item.__module__), item.__name__, None) is item
    )


def _is_in_library(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] == _PACKAGE


def _is_external_object(item: Any) -> bool:
    """Whether `item` is an instance of another package's class, and neither a container nor callable."""
    cls = type(item)
    if issubclass(cls, _CONTAINER_TYPES) or is_record(item) or callable(item):
        return False
    return not (_is_application_class(cls) or is_library_class(cls))


def _is_application_item(item: Any) -> bool:
    function = item.__func__ if type(item) is MethodType else item
    if type(function) is FunctionType:
        return _is_application_module(str(function.__globals__.get("__name__")))
    return _is_application_class(type(item))


def _is_application_class(cls: type) -> bool:
    return _is_application_module(str(cls.__module__))


@cache
def _is_application_module(name: str) -> bool:
    if _is_in_library(name) or name in sys.builtin_module_names:
        return False
    namespace = getattr(sys.modules.get(name), "__dict__", {})
    if name == "__main__" or not str(namespace.get("__file__")).startswith(_INSTALLATION_DIRECTORIES):
        return True
    return any(_is_in_library(_get_module_name(value)) for value in list(namespace.values()))


def _get_module_name(value: Any) -> object:
    if type(value) is ModuleType:
        return value.__name__
    return (value if issubclass(type(value), type | FunctionType) else type(value)).__module__


def _get_functions(cls: type) -> list[tuple[str, FunctionType]]:
    members = [item for base in cls.__mro__ if _is_application_class(base) for item in vars(base).items()]
    functions = [
        (name, _unwrap(member) if is_library_class(type(member)) else member) for name, member in members
    ]
    return [(name, function) for name, function in functions if type(function) is FunctionType]


def _unwrap(library_object: Any) -> Any:
    """The function inside a result of `jit` or `vmap`. Other library objects hold no part of a model."""
    return getattr(library_object, "__dict__", {}).get("__wrapped__")


def _get_attributes(instance: Any) -> list[tuple[str, Any]]:
    attributes = {}
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(instance, "__dict__"))
    for base in type(instance).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # the slot is empty
                    attributes[name] = member.__get__(instance)
    return list(attributes.items())


def _get_function_references(function: FunctionType, instance: Any, include_owners: bool) -> list[Reference]:
    """`instance` is the first argument of a bound method, or `MISSING`."""
    code, variables = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            variables[name] = cell.cell_contents
    module_name = str(function.__globals__.get("__name__"))
    if _is_in_library(module_name):  # its variable names must not become keys of saved files
        return [((), value) for value in variables.values()]
    parameter_names = code.co_varnames[: code.co_argcount]
    defaults = zip(reversed(parameter_names), reversed(function.__defaults__ or ()), strict=False)
    named_values = [*defaults, *(function.__kwdefaults__ or {}).items(), *vars(function).items()]
    references: list[Reference] = [((name,), value) for name, value in named_values]
    if not _is_application_module(module_name):
        return [((name,), value) for name, value in variables.items()] + references
    if instance is not MISSING and parameter_names:
        variables[parameter_names[0]] = instance
    for is_global, name, attributes in _get_name_reads(code):
        value = (function.__globals__ if is_global else variables).get(name)
        if type(value) not in ATOMS:
            chain = _resolve_attributes(name, resolve_lazy_import(value), attributes)
            references += chain if include_owners else chain[-1:]
    return references


def _resolve_attributes(name: str, value: Any, attributes: tuple[str, ...]) -> list[Reference]:
    """The values along `name.a.b`, as far as they are known without running a descriptor."""
    chain: list[Reference] = [((name,), value)]
    for attribute in attributes:
        keys, owner = chain[-1]
        is_class = issubclass(type(owner), type)
        if type(owner) is ModuleType:
            value = resolve_lazy_import(vars(owner).get(attribute))
        else:
            value = inspect.getattr_static(owner, attribute, MISSING)
        if type(value) in (property, cached_property):
            value = value.fget if type(value) is property else value.func
        if type(value) is staticmethod:
            value = value.__func__
        elif type(value) is classmethod:
            value = MethodType(value.__func__, owner if is_class else type(owner))
        elif value is MISSING or hasattr(type(value), "__get__"):
            is_stored = is_class or getattr(owner, "__dict__", {}).get(attribute, MISSING) is value
            if value is MISSING or not (is_stored or callable(value)):
                break
            if not is_stored:
                return [*chain, (keys, MethodType(value, owner))]
        chain.append(((*keys, attribute), value))
    return chain


@lru_cache(maxsize=4096)
def _get_name_reads(code: CodeType) -> tuple[tuple[bool, str, tuple[str, ...]], ...]:
    """(is_global, name, attributes) for each expression `name.a.b` in `code` and in its nested code."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    reads = []
    for index, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        is_global = opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        if "LOAD_FAST" in opname:
            name = name[-1] if isinstance(name, tuple) else name  # a superinstruction has two operands
            if name in code.co_freevars:  # it loads the cell for a nested function, not the value
                continue
        elif not is_global and opname not in ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF"):
            continue
        following = (instructions[later] for later in range(index + 1, len(instructions)))
        loads = takewhile(lambda item: item.opname == "LOAD_ATTR", following)
        reads.append((is_global, name, tuple(load.argval for load in loads)))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            reads += _get_name_reads(constant)
    return tuple(dict.fromkeys(reads))
