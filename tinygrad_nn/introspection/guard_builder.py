"""The external objects of a call, which existed before it, and the guards on what the call reads of them.

An external object is `add`ed when the call obtains it, which guards nothing. It is `use`d when code that is
not monitored may look inside it. Every other object was created by the call.
"""

import operator
import types
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..autograd.core import Tensor
from ..autograd.python315 import LAZY_IMPORT, MARKERS
from ..autograd.tree_util import get_children, is_record
from . import allowlist, classes
from .classes import MISSING
from .errors import GuardError, SourceLocation, StoreError
from .guard import Guard, Subject, get_cell_contents

_MAX_ITEMS = 50_000
_MAX_BYTES = 2**26
_BOUND_C_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_PARTS: dict[type, Callable[[Any], Any]] = {  # of the immutable objects that hold others
    types.MethodType: lambda method: (method.__self__, method.__func__),
    partial: lambda function: (function.func, function.args, function.keywords),
    slice: lambda item: (item.start, item.stop, item.step),
    operator.itemgetter: lambda getter: getter.__reduce__()[1],
    types.UnionType: lambda union: union.__args__,
    types.GenericAlias: lambda alias: (alias.__origin__,),
}


class Depth(IntEnum):
    """How much of an object is guarded."""

    IDENTITY = 0
    STRUCTURE = 1  # which tensors and layers it holds, as a traversal finds them
    CONTENTS = 2


@dataclass(slots=True)
class External:
    item: Any
    name: str
    is_input: bool  # the call's signature covers it, and the next call passes another object
    depth: Depth = Depth.IDENTITY


class GuardBuilder:
    def __init__(self, on_tensor: Callable[[Tensor], None] | None = None) -> None:
        self.guard, self._on_tensor = Guard(), on_tensor
        self.externals: dict[int, External] = {}
        self.external_code_ids: set[int] = set()  # of the external functions
        self.inputs_reached_by_name: set[int] = set()
        self.location: SourceLocation | None = None  # the line of user code that is running
        self.size_error: GuardError | None = None  # set if something is too large to guard
        self._array_owners: dict[int, str] = {}  # the arrays that own the memory of external ones
        self._classes: set[type] = set()
        self._members: dict[type, Any] = {}

    def get_subject(self, item: Any, suffix: str = "") -> Subject:
        external = self.externals.get(id(item))
        name = external.name if external else getattr(item, "__name__", type(item).__name__)
        return Subject(name + suffix, self.location)

    def needs_guards(self, item: Any) -> bool:
        return (external := self.externals.get(id(item))) is not None and not external.is_input

    def add(self, item: Any, name: str, is_input: bool = False) -> None:
        cls = type(item)
        if cls in allowlist.ATOMS or item is MISSING:
            return
        if external := self.externals.get(id(item)):
            if external.is_input and not is_input:
                self.inputs_reached_by_name.add(id(item))
            return
        self.externals[id(item)] = External(item, name, is_input)
        if issubclass(cls, np.ndarray):
            self._array_owners.setdefault(get_owner_id(item), name)
        elif issubclass(cls, Tensor) and not is_input:
            if self._on_tensor:
                self._on_tensor(item)
            if item.is_parameter:
                subject = Subject(name, self.location, is_library_state=True)
                self.guard.require_value(
                    f"{self.guard.bind(item)}.pre_update_hook", item.pre_update_hook, subject
                )
        elif cls is types.FunctionType:
            self.external_code_ids.add(id(item.__code__))
        elif cls is LAZY_IMPORT:
            raise GuardError(f"{name} is imported lazily", "Call it again.", is_transient=True)

    def remove_inputs(self) -> None:
        self.externals = {key: external for key, external in self.externals.items() if not external.is_input}

    def require_local(self, item: Any, suffix: str = "") -> None:
        """Reject a write to `item`, unless the call created it."""
        if id(item) in self.externals or issubclass(type(item), (type, types.ModuleType)):
            raise StoreError(self.get_subject(item, suffix).name)
        if issubclass(type(item), np.ndarray) and (name := self._array_owners.get(id(item.base))):
            raise StoreError(name)

    def use(self, item: Any, depth: Depth = Depth.CONTENTS) -> None:
        """Guard all that C code or trusted code can learn from `item`."""
        cls = type(item)
        if cls in allowlist.ATOMS or item is MISSING:
            return
        if external := self.externals.get(id(item)):
            if external.depth >= depth:
                return
            external.depth = depth
        elif cls is Tensor or cls in allowlist.CONTAINERS:  # items were used when they were inserted
            return
        try:
            self._use(item, external, depth)
        except GuardError:
            if external:
                external.depth = Depth.IDENTITY
            if depth is Depth.CONTENTS:  # a traversal passes over what it does not know
                raise

    def use_part(self, part: Any, name: str, depth: Depth = Depth.CONTENTS) -> None:
        """`part` is held by an external object."""
        self.add(part, name)
        self.use(part, depth)

    def _use(self, item: Any, external: External | None, depth: Depth) -> None:
        cls = type(item)
        if allowlist.is_pure(item) or cls in MARKERS or cls is types.CellType:
            return
        if issubclass(cls, np.ndarray | np.generic):
            self._use_array(item, depth)
        elif cls in _PARTS:
            for part in _PARTS[cls](item):
                if external:
                    self.add(part, external.name)
                self.use(part, depth)
        elif cls in _BOUND_C_METHODS or cls in classes.C_METHODS:
            self._use_c_method(item, external)
        elif cls is types.FunctionType and not allowlist.is_reflective(item):
            if external:
                self._use_function(item, external.name, depth)
        elif issubclass(cls, type):
            if item is type or not classes.is_python_class(item):
                raise self.reject(item)
            self.guard_class(item)
        elif classes.is_python_class(cls) and cls is not types.FunctionType:
            self.guard_type(item)
            if external:
                self._use_instance(item, external, depth)
        elif (external or callable(item)) and not issubclass(cls, types.ModuleType):
            raise self.reject(item)

    def _use_array(self, array: Any, depth: Depth) -> None:
        if depth is not Depth.CONTENTS:
            return
        if array.dtype.kind in "mMV":  # making one from "now" or "today" reads the clock
            raise GuardError(f"it computes with {array.dtype} values", "Do that outside, and pass numbers.")
        if id(array) in self.externals and (type(array) not in allowlist.ARRAYS or array.dtype.hasobject):
            raise self.reject(array)
        if self.needs_guards(array):
            subject = self.get_subject(array)
            self.guard.require_array_metadata(array, subject)
            if self._fits(subject, array.nbytes <= _MAX_BYTES):
                self.guard.require_array_values(array, subject)

    def _use_c_method(self, method: Any, external: External | None) -> None:
        """C code may call `method` with any arguments, so it must be harmless with all."""
        is_bound = type(method) in _BOUND_C_METHODS
        receiver = method.__self__ if is_bound else method.__objclass__
        is_class = issubclass(type(receiver), type)
        effect = allowlist.get_method_effect(receiver if is_class else type(receiver), method.__name__)
        if effect is None or (effect == "write" and is_class) or method.__name__.startswith("format"):
            raise self.reject(method)
        if external:
            self.add(receiver, external.name)
        if effect == "write":
            self.require_local(receiver)
        self.use(receiver)

    def _use_function(self, function: types.FunctionType, name: str, depth: Depth) -> None:
        """A monitored function reports its own reads. A trusted one, such as `grad(f)`, does not."""
        code = function.__code__
        if classes.is_trusted_code(code) or code is allowlist.ERRSTATE_WRAPPER:
            for cell in function.__closure__ or ():
                self.use_part(get_cell_contents(cell), name, depth)

    def _use_instance(self, item: Any, external: External, depth: Depth) -> None:
        cls = type(item)
        if issubclass(cls, allowlist.CONTAINERS):
            self._use_container(item, external, depth)
        if external.is_input:
            for _, child in (get_children(item) or ()) if is_record(item) else ():
                self.use(child, depth)
        elif hasattr(cls, "is_function_wrapper"):  # inside a monitored call, a jitted function is its own
            self.use(self.guard_instance_attribute(item, "function"), depth)
        elif classes.get_trusted_names(cls) and not issubclass(cls, Tensor):
            self._use_library_object(item, depth)
        elif classes.get_package(cls.__module__) in ("numpy", "scipy") or cls is types.SimpleNamespace:
            self.use_all_attributes(item, depth)

    def _use_container(self, container: Any, external: External, depth: Depth) -> None:
        base: Any = next(base for base in type(container).__mro__ if base in allowlist.CONTAINERS)
        if base is types.MappingProxyType:
            raise self.reject(container)  # it may wrap any mapping
        is_mapping, subject = base in allowlist.MAPPINGS, self.get_subject(container)
        is_mutable = base.__hash__ is None
        if (
            is_mutable
            and not external.is_input
            and self._fits(subject, base.__len__(container) <= _MAX_ITEMS)
        ):
            if is_mapping:
                self.guard.require_mapping(container, base, subject)
            else:
                self.guard.require_items(container, base.__iter__, subject)
        if base is defaultdict:
            factory = container.default_factory
            self.guard.require_value(f"{self.guard.bind(container)}.default_factory", factory, subject)
            self.use_part(factory, external.name, depth)
        for key, item in list(base.items(container) if is_mapping else enumerate(base.__iter__(container))):
            if type(key) not in allowlist.ATOMS:
                self.use_part(key, f"a key of {external.name}", depth)
            if external.is_input:
                self.use(item, depth)
            elif type(item) not in allowlist.ATOMS:
                self.use_part(
                    item, f"{external.name}[{repr(key) if type(key) in allowlist.ATOMS else '...'}]", depth
                )

    def _use_library_object(self, item: Any, depth: Depth) -> None:
        cls = type(item)
        names = classes.get_trusted_names(cls)
        for name in classes.get_instance_members(cls):
            if name in names and type(classes.lookup_member(cls.__mro__, name)) is cached_property:
                getattr(item, name)  # computing it on first use would count as a store
        for name in self._guard_attribute_names(item):
            if name in names or classes.is_trusted_module(cls.__module__):
                value = self.guard_instance_attribute(item, name)
                self.use(value, depth if name in names else Depth.STRUCTURE)

    def use_all_attributes(self, item: Any, depth: Depth) -> None:
        for name in self._guard_attribute_names(item):
            self.use(self.guard_instance_attribute(item, name), depth)

    def _guard_attribute_names(self, item: Any) -> list[str]:
        is_library_object = bool(classes.get_trusted_names(type(item)))
        subject = self.get_subject(item, "'s attributes")._replace(is_library_state=is_library_object)
        if (attributes := self.guard.require_instance_dict(item, subject)) is not None:
            self.guard.require_keys(attributes, subject, classes.is_trusted_module(type(item).__module__))
        return [*dict.fromkeys([*(attributes or ()), *classes.get_instance_members(type(item))])]

    def guard_instance_attribute(self, item: Any, name: str) -> Any:
        """The value in the slot or `__dict__` of `item`. MISSING if there is none, or it is a cache."""
        cls, subject = type(item), self.get_subject(item, f".{name}")
        if name.startswith("_") and name in classes.get_trusted_names(cls):
            subject = subject._replace(is_library_state=True)
        member = classes.lookup_member(cls.__mro__, name)
        if type(member) is types.MemberDescriptorType:
            if classes.is_trusted_module(member.__objclass__.__module__) and name.startswith("_"):
                return MISSING  # a cache of the library's
            value, bind = _get_slot(member, item), self.guard.bind
            self.guard.require_value(f"{bind(_get_slot)}({bind(member)}, {bind(item)})", value, subject)
        elif (attributes := self.guard.require_instance_dict(item, subject)) is not None:
            value = attributes.get(name, MISSING)
            # The buffer behind a temporary is already external only if this call made the assignment.
            if issubclass(type(value), Tensor) and id(value.temporary_for) in self.externals:
                return value
            value = self.guard.require_entry(attributes, name, subject)
        else:
            return MISSING
        if name in getattr(cls, "unguarded_attributes", ()):
            return MISSING
        self.add(value, subject.name)
        return value

    def guard_type(self, item: Any) -> None:
        cls = type(item)
        if cls not in allowlist.BASES and classes.is_python_class(cls) and not allowlist.is_pure(cls):
            if self.needs_guards(item) and not issubclass(cls, Tensor):
                self.guard.require_value(f"type({self.guard.bind(item)})", cls, self.get_subject(item))
            self.guard_class(cls)

    def guard_class(self, cls: type) -> None:
        """Guard the members that Python and trusted code call without naming them in monitored code."""
        if cls in self._classes or cls is type or allowlist.is_pure(cls):
            return
        self._classes.add(cls)
        self.guard_class(type(cls))
        subject, trusted_names = self.get_subject(cls), classes.get_trusted_names(cls)
        for base in classes.get_user_bases(cls):
            is_guarded = not classes.is_standard_library(base.__module__)
            if is_guarded:
                self.guard.require_value(f"{self.guard.bind(base)}.__bases__", base.__bases__, subject)
                self.guard.require_keys(self._get_members(base), subject)
            for name, member in list(vars(base).items()):
                if name in trusted_names and not name.startswith("__"):
                    self.use(self.guard_member(cls, name), Depth.CONTENTS)
                elif classes.is_special_method(name, member):
                    if is_guarded:
                        self.guard.require_entry(self._get_members(base), name, subject)
                    for function in classes.get_member_functions(member):
                        self.use_part(function, f"{subject.name}.{name}", Depth.STRUCTURE)
        for name in ("forward", "update") if trusted_names else ():  # which users replace on library classes
            if name in trusted_names and hasattr(cls, name) and not issubclass(cls, Tensor):
                self.use(self.guard_member(cls, name))

    def guard_member(self, cls: type, name: str, bases: tuple[type, ...] | None = None) -> Any:
        """The function or value that `name` resolves to among `bases`, by default all those of `cls`."""
        member = classes.lookup_member(bases or cls.__mro__, name)
        subject = self.get_subject(cls, f".{name}")
        is_returned_as_is = type(member) in (types.FunctionType, property, *allowlist.ATOMS)
        if (
            bases is None
            and is_returned_as_is
            and type(cls) is type
            and name.isidentifier()
            and name[:2] != "__"
        ):
            self.guard.require_value(f"{self.guard.bind(cls)}.{name}", member, subject)
        else:
            for base in bases or cls.__mro__:
                if base not in allowlist.BASES:
                    self.guard.require_entry(self._get_members(base), name, subject)
                if name in vars(base):
                    break
        functions = classes.get_member_functions(member)
        for function in functions:
            self.add(function, subject.name)
        return functions[0] if functions else MISSING

    def _get_members(self, cls: type) -> Any:
        """`vars(cls)` makes a new view each time, which would defeat the removal of repeated conditions."""
        return self._members.setdefault(cls, vars(cls))

    def _fits(self, subject: Subject, is_within_limit: bool) -> bool:
        if not is_within_limit and self.size_error is None:
            self.size_error = GuardError(
                f"it reads {subject.name}, which is too large to check for changes at every call",
                "Pass the part that it needs as an argument, or make it a Tensor.",
                subject.location,
            )
        return is_within_limit

    def reject(self, item: Any) -> GuardError:
        """The error for an object that is not listed."""
        name, modules = self.get_subject(item).name, [type(item).__module__]
        if callable(item):
            modules += getattr(item, "__module__", ""), type(getattr(item, "__self__", None)).__module__
        if allowlist.is_reflective(item) and item is not hash:
            return GuardError(f"it passes {name} to other code", "Call it directly, as in a comprehension.")
        if "random" in str(modules):
            hint = "Draw from tinygrad_nn's Random, or pass the random numbers as an argument."
        elif item is print or item is open:
            hint = "Return the values, and do that outside the function."
        else:
            hint = "Use it outside the function, and pass the result as an argument or keep it in a Tensor."
        type_name = "" if callable(item) else f" ({type(item).__name__})"
        return GuardError(
            f"it uses {name}{type_name}, whose changes and side effects cannot be guarded", hint
        )


def get_owner_id(array: np.ndarray) -> int:
    """The id of the object that owns the memory of `array`."""
    return id(array if array.base is None else array.base)


def _get_slot(descriptor: Any, item: Any) -> Any:
    try:
        return descriptor.__get__(item)
    except AttributeError:
        return MISSING
