"""The structure of a callable that consists only of the library's objects: all its state but tensor values.

`Structure.key` lists every attribute of every reachable object, so it needs no list of settings. Code that is
given only `build_replica(key)` computes a function of the key, which can be cached for all equal models.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy as np

from ..autograd.core import Tensor
from ..autograd.migration_hints import MissingAttribute
from ..autograd.state import is_value_in_python, make_leaf, peek_value
from ..ir.shape_tracer import make_placeholder
from . import allowlist, classes
from .classes import MISSING
from .errors import SourceLocation
from .guard import Guard, Subject, has_same_items, is_same_value
from .references import is_library_class, is_library_function

type Key = tuple[Any, ...]  # a tag, followed by constants and the keys of the object's parts

_MAX_ITEMS = 20_000
_OPAQUE = ("opaque",)
_TENSOR_FLAGS = ("is_parameter", "is_buffer", "sparse_axis")
# All that a supported Tensor has: its flags, the locations of its values, and what no trace depends on.
_TENSOR_ATTRIBUTES = frozenset(
    {*_TENSOR_FLAGS, "pre_update_hook", "stale_for", "node", "writable_copies", "state_buffer", "stored_grad"}
    | {"is_captured", "split_seed", "backward_called", "conversion_source"}
)
# `sparse_axis` needs no guard, since a layer sets it in each call.
_get_flags, _get_update_hook = attrgetter(*_TENSOR_FLAGS), attrgetter("pre_update_hook")


class _UnsupportedObjectError(Exception):
    """An object is not the library's own, or holds data."""


class _ClassMembers:
    """A snapshot of the values in the `vars` of some classes."""

    def __init__(self, bases: Iterable[type]) -> None:
        self._views = [vars(base).values() for base in bases]
        self.values = [*chain(*self._views)]

    def is_current(self) -> bool:
        try:  # several times as fast as `has_same_items`, and `==` is called only for a replaced member
            return self.values == [*chain(*self._views)]
        except TypeError, ValueError:  # the new member is an array or a Tensor
            return False


class _ClassInfo(NamedTuple):
    members: _ClassMembers
    key: Key
    attribute_names: frozenset[str]  # those that the library assigns to instances
    cached_properties: tuple[str, ...]


_class_infos: dict[type, _ClassInfo] = {}  # at most one for each of the library's classes


def _get_class_info(cls: type) -> _ClassInfo:
    if (info := _class_infos.get(cls)) is None or not info.members.is_current():
        info = _class_infos[cls] = _inspect_class(cls)
    return info


def _inspect_class(cls: type) -> _ClassInfo:
    """Users can patch a class, so its members are part of the key, and must be the library's own."""
    bases = cls.__mro__[:-1]
    if not bases or not all(map(is_library_class, bases)) or hasattr(cls, "is_function_wrapper"):
        raise _UnsupportedObjectError
    members = _ClassMembers(bases)
    items = [item for base in bases for item in vars(base).copy().items()]
    # Python adds such members as `__slotnames__` on first use, and a replica is never initialised or copied.
    items = [
        (name, member)
        for name, member in items
        if name not in ("__init__", "__replace__")
        and (not name.startswith("__") or classes.is_special_method(name, member))
    ]
    if not all(_is_library_member(name, member) for name, member in items):
        raise _UnsupportedObjectError
    names = [
        vars(base).get(name, ()) for base in bases for name in ("__static_attributes__", "__match_args__")
    ]
    return _ClassInfo(
        members,
        tuple([(name, member, repr(member)) for name, member in items]),
        frozenset(chain(dict(items), *names)),
        tuple([name for name, member in items if type(member) is cached_property]),
    )


def _is_library_member(name: str, member: Any) -> bool:
    cls = type(member)
    if cls is tuple:
        return all(_is_library_member(name, item) for item in member)
    if cls is MemberDescriptorType:  # the library's private slots hold caches
        return name.startswith("_")
    if cls is FunctionType:
        code = getattr(member, "__wrapped__", member).__code__ if name == "__repr__" else member.__code__
        return classes.is_library_code(code) or code.co_qualname.startswith("__create_fn__")  # a dataclass's
    if cls in (property, staticmethod, classmethod, cached_property):
        functions = [member.func] if cls is cached_property else classes.get_member_functions(member)
        return all(_is_library_member(name, function) for function in functions)
    return cls in allowlist.ATOMS or cls in (GetSetDescriptorType, MissingAttribute) or _is_constant(member)


def _is_constant(item: Any) -> bool:
    return allowlist.is_pure(item) or is_library_function(item)


class Structure:
    """`objects` are the mutable objects that `root` references, in the order of their first occurrence.

    A class lists in `opaque_attributes` those of which only `is None` affects what its instances compute.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self.objects: list[Any] = []
        self.tensors: list[Tensor] = []
        self.instances: list[Any] = []
        self.views: list[Iterable[Any]] = []  # live views of the contents of all containers
        self._indices: dict[int, int] = {}  # into `objects`, by id
        self._classes: dict[type, _ClassInfo] = {}
        self._item_count = 0
        self.key: Key = self._describe(root), *[info.key for info in self._classes.values()]
        bases = {base for cls in self._classes for base in cls.__mro__[:-1]}
        self.class_members = _ClassMembers(bases)

    def _describe(self, item: Any) -> Key:
        cls = type(item)
        if cls in allowlist.ATOMS or issubclass(cls, np.number | np.bool):
            return "constant", item, cls, repr(item)  # the repr tells 0.0 from -0.0
        if (index := self._indices.get(id(item))) is not None:
            return "reference", index
        if cls is Tensor:
            return self._describe_tensor(item)
        if cls is tuple:
            return "tuple", self._describe_all(item)
        if cls is list:
            self._add_object(item, item)
            return "list", self._describe_all(item)
        if cls is dict:
            self._add_object(item, item, item.values())
            return "dict", self._describe_all(item), self._describe_all(item.values())
        if cls is MethodType:
            owner = self._describe(item.__self__)
            if not any(
                member is item.__func__ for member in _get_class_info(type(item.__self__)).members.values
            ):
                raise _UnsupportedObjectError
            return "method", item.__func__, owner
        if cls is partial:
            return "partial", self._describe_all((item.func, item.args, item.keywords))
        if cls not in _class_infos and _is_constant(item):
            return "constant", item, cls
        return self._describe_instance(item)

    def _describe_all(self, items: Any) -> Key:
        self._item_count += len(items)
        if self._item_count > _MAX_ITEMS:
            raise _UnsupportedObjectError
        return tuple(map(self._describe, [*items]))

    def _add_object(self, item: Any, *views: Iterable[Any]) -> None:
        self._indices[id(item)] = len(self.objects)
        self.objects.append(item)
        if views:
            self.views += *views, (MISSING,)  # the separator reveals an item that moves to the next container

    def _describe_tensor(self, tensor: Tensor) -> Key:
        storage = tensor.node if is_value_in_python(tensor) else tensor.state_buffer
        is_leaf = storage is tensor.state_buffer or (
            storage.op is None
            and (not storage.requires_grad or (storage.owner and storage.owner() is tensor))
        )
        value = peek_value(tensor)
        if not is_leaf or type(value) is not np.ndarray or tensor.stale_for:
            raise _UnsupportedObjectError
        if not _TENSOR_ATTRIBUTES.issuperset(vars(tensor)):
            raise _UnsupportedObjectError
        self._add_object(tensor)
        self.tensors.append(tensor)
        has_hook = tensor.pre_update_hook is not None
        return "tensor", value.shape, value.dtype, storage.requires_grad, has_hook, _get_flags(tensor)

    def _describe_instance(self, item: Any) -> Key:
        cls = type(item)
        if (info := self._classes.get(cls)) is None:
            info = self._classes[cls] = _get_class_info(cls)
        for name in info.cached_properties:  # computing it on first use would change the structure
            getattr(item, name)
        attributes, opaque_names = vars(item), getattr(cls, "opaque_attributes", ())
        self._add_object(item, attributes, attributes.values())
        self.instances.append(item)
        keys: list[tuple[str, Key]] = []
        for name, value in attributes.copy().items():
            if name in opaque_names and value is not None:
                keys.append((name, _OPAQUE))
            elif name in info.attribute_names or type(value) is Tensor:
                keys.append((name, self._describe(value)))
            else:  # the user has added it, so it may be data
                raise _UnsupportedObjectError
        return "instance", cls, tuple(keys)


def get_structure(root: Any) -> Structure | None:
    """The structure of `root`, or None if it references user code, an array or another unknown object."""
    try:
        return Structure(root)
    except _UnsupportedObjectError, RecursionError:
        return None


def build_replica(key: Key) -> Any:
    """A new object whose structure has this `key`. Its tensors hold placeholders."""
    return _build_object(key[0], [])


def _build_object(key: Key, objects: list[Any]) -> Any:
    def build_all(keys: Key) -> list[Any]:
        return [_build_object(part, objects) for part in keys]

    item: Any
    match key:
        case "constant", item, *_:
            pass
        case ("opaque",):
            item = object()  # code that uses it raises
        case "reference", index:
            item = objects[index]
        case "tuple", items:
            item = tuple(build_all(items))
        case "method", function, owner:
            item = MethodType(function, _build_object(owner, objects))
        case "partial", parts:
            function, args, keywords = build_all(parts)
            item = partial(function, *args, **keywords)
        case "list", items:
            objects.append(item := [])
            item += build_all(items)
        case "dict", keys, values:
            objects.append(item := {})
            item.update(zip(build_all(keys), build_all(values), strict=True))
        case "tensor", shape, dtype, requires_grad, has_hook, flags:
            objects.append(item := object.__new__(Tensor))
            item.node = make_leaf(item, make_placeholder(shape, dtype), requires_grad, None)
            vars(item).update(zip(_TENSOR_FLAGS, flags, strict=True))
            item.pre_update_hook = object() if has_hook else None
        case "instance", cls, attributes:
            objects.append(item := cls.__new__(cls))
            vars(item).update({name: _build_object(value, objects) for name, value in attributes})
    return item


class StructureGuard(Guard):
    """Holds while the root has the same key, tensors and instances, apart from `requires_grad`."""

    def __init__(self, structure: Structure, location: SourceLocation | None = None) -> None:
        super().__init__()
        self._location = location
        self._attributes = [(item, vars(item).copy()) for item in structure.instances]
        self._snapshot = structure, _list_contents(structure)

    def compile(self) -> Callable[[], bool]:
        return self._holds

    def _holds(self) -> bool:
        structure, contents = self._snapshot
        if has_same_items(_list_contents(structure), contents) and structure.class_members.is_current():
            return True
        current = get_structure(structure.root)  # the change may be to an opaque attribute
        if current is None or current.key != structure.key:
            return False
        if not has_same_items(current.tensors + current.instances, structure.tensors + structure.instances):
            return False
        self._snapshot = current, _list_contents(current)
        return True

    def get_failed_guards(self) -> list[Subject]:
        return [
            Subject(f"{type(item).__name__}.{name}", self._location)
            for item, attributes in self._attributes
            for name, value in vars(item).copy().items()
            if name not in getattr(item, "opaque_attributes", ())
            and not is_same_value(value, attributes.get(name, MISSING))
        ]


def _list_contents(structure: Structure) -> list[Any]:
    instances = structure.instances
    return [
        *chain.from_iterable(structure.views),
        *map(type, instances),
        *map(vars, instances),
        *map(_get_update_hook, structure.tensors),
    ]
