"""Attribute reads and stores. A read follows Python's lookup, and is guarded where it resolves."""

import types
from typing import Any

import numpy as np

from ..autograd.core import Tensor
from ..autograd.state import is_value_in_python
from . import allowlist, classes
from .classes import MISSING
from .errors import GuardError, StoreError
from .guard_builder import GuardBuilder

_C_ATTRIBUTES = (types.GetSetDescriptorType, types.MemberDescriptorType)
_TENSOR_INTERNALS = (
    "node",
    "state_buffer",
    "writable_copies",
    "stored_grad",
    "conversion_source",
    "__dict__",
)


def read_attribute(
    builder: GuardBuilder, owner: Any, name: str, bases: tuple[type, ...] | None = None
) -> Any:
    """Guard `owner.name`, and return it, or MISSING if code must run to compute it.

    `bases` are the classes to search, as for `super()`. Given them, a `__getattribute__` method is bypassed.
    """
    cls = type(owner)
    if cls is super:
        return read_super_attribute(builder, owner.__thisclass__, owner.__self__, name)
    if name == "__class__":
        builder.guard_type(owner)
    elif cls in allowlist.ATOMS or (allowlist.is_pure(owner) and not issubclass(cls, type)):
        return _read_of_constant(owner, name)
    elif issubclass(cls, np.ndarray | np.generic):
        _read_of_array(builder, owner, name)
    elif issubclass(cls, type):
        return _read_of_class(builder, owner, name, bases)
    elif cls is types.ModuleType:
        return _read_of_module(builder, owner, name)
    elif cls is types.MethodType and not hasattr(cls, name):
        if builder.needs_guards(owner):
            builder.use(owner)
        return read_attribute(builder, owner.__func__, name)
    elif issubclass(cls, Tensor) and _is_library_member(cls, name):
        _read_of_tensor(builder, owner, name)
    else:
        return _read_of_instance(builder, owner, name, bases)
    return MISSING


def read_super_attribute(builder: GuardBuilder, after: type, owner: Any, name: str) -> Any:
    order = (owner if issubclass(type(owner), type) and issubclass(owner, after) else type(owner)).__mro__
    builder.guard_type(owner)
    return _read_member(builder, owner, order[0], name, order[order.index(after) + 1 :])


def _read_of_constant(owner: Any, name: str) -> Any:
    if name.startswith("_") and name not in ("__name__", "__doc__") and not hasattr(type(owner), name):
        raise _reject(name)
    return MISSING


def _read_of_array(builder: GuardBuilder, array: Any, name: str) -> None:
    if name in allowlist.ARRAY_METADATA and type(array) in allowlist.ARRAYS:
        if builder.needs_guards(array):
            builder.guard.require_array_metadata(array, builder.get_subject(array))
    elif hasattr(type(array), name):
        if name not in allowlist.COMPUTED_ATTRIBUTES and not allowlist.get_method_effect(type(array), name):
            raise _reject(name)
        builder.use(array)


def _is_library_member(cls: type, name: str) -> bool:
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    return owner is not None and classes.is_trusted_module(owner.__module__) and name != "is_parameter"


def _read_of_tensor(builder: GuardBuilder, tensor: Tensor, name: str) -> None:
    """Its properties and methods report to the tracer."""
    if name in _TENSOR_INTERNALS:
        raise _reject(name)
    if name == "name" and builder.needs_guards(tensor):
        expression = f"{builder.guard.bind(_get_name)}({builder.guard.bind(tensor)})"
        builder.guard.require_value(expression, _get_name(tensor), builder.get_subject(tensor, ".name"))
    elif name == "name" and id(tensor) in builder.externals:
        raise GuardError("it reads the name of a Tensor argument", "Pass the name as a string.")


def _get_name(tensor: Tensor) -> str | None:
    name: str | None = (tensor.node if is_value_in_python(tensor) else tensor.state_buffer).name
    return name


def _read_of_module(builder: GuardBuilder, module: types.ModuleType, name: str) -> Any:
    subject, members = builder.get_subject(module, f".{name}"), vars(module)
    if name == "__dict__":
        builder.add(members, subject.name)
        return members
    if module is np and name in np.__all__:
        getattr(np, name)  # NumPy imports `random` and others on first use
    value = builder.guard.require_entry(members, name, subject)
    if value is MISSING:
        builder.use_part(builder.guard.require_entry(members, "__getattr__", subject), subject.name)
    builder.add(value, subject.name)
    return value


def _read_of_class(builder: GuardBuilder, cls: type, name: str, bases: tuple[type, ...] | None) -> Any:
    if not (classes.is_python_class(cls) or allowlist.is_pure(cls)) and name not in (
        "__name__",
        "__module__",
    ):
        raise builder.reject(cls)
    builder.guard_class(cls)
    metaclass_member = classes.lookup_member(type(cls).__mro__, name)
    if type(metaclass_member) in _C_ATTRIBUTES:
        return _read_computed_attribute(builder, cls, name, is_external=True)
    if not classes.is_data_descriptor(metaclass_member):
        value = _read_member(builder, cls, cls, name, bases)
        if classes.lookup_member(cls.__mro__, name) is not MISSING:
            return value
    return _read_member(builder, cls, type(cls), name, None)


def _read_of_instance(builder: GuardBuilder, owner: Any, name: str, bases: tuple[type, ...] | None) -> Any:
    cls, is_external = type(owner), builder.needs_guards(owner)
    is_function = cls is types.FunctionType or (cls.__name__ == "partial" and allowlist.is_pure(cls))
    if is_external and not is_function and not classes.is_python_class(cls):
        builder.use(owner)
    builder.guard_type(owner)
    for hook_name in ("__getattribute__", "__getattr__"):
        hook = classes.lookup_member(tuple(classes.get_user_bases(cls)), hook_name)
        if hook is not MISSING and type(hook) is not types.FunctionType and classes.is_python_class(cls):
            builder.use(hook)  # not monitored, as with `__getattr__ = dict.get`
            builder.use(owner)
    if bases is None and type(classes.lookup_member(cls.__mro__, "__getattribute__")) is types.FunctionType:
        return MISSING  # that method is monitored
    if name == "__dict__":
        if is_external:
            subject = builder.get_subject(owner, ".__dict__")
            builder.add(builder.guard.require_instance_dict(owner, subject), subject.name)
        elif id(owner) in builder.externals:
            builder.add(classes.get_instance_dict(owner), builder.get_subject(owner).name, is_input=True)
        return MISSING
    member = classes.lookup_member(cls.__mro__, name)
    is_slot = type(member) is types.MemberDescriptorType and member.__objclass__ not in allowlist.BASES
    if is_slot and classes.is_python_class(cls):
        builder.guard_member(cls, name)
        return builder.guard_instance_attribute(owner, name) if is_external else MISSING
    if type(member) in _C_ATTRIBUTES:
        return _read_computed_attribute(builder, owner, name, is_external)
    if not classes.is_data_descriptor(member):
        value = builder.guard_instance_attribute(owner, name) if is_external else MISSING
        if name in (classes.get_instance_dict(owner) or ()):
            if member is not MISSING:
                builder.guard_member(cls, name)
            return value
    if member is MISSING and hasattr(cls, "is_function_wrapper"):
        return read_attribute(builder, builder.guard_instance_attribute(owner, "function"), name)
    return _read_member(builder, owner, cls, name, None)


def _read_member(
    builder: GuardBuilder, owner: Any, cls: type, name: str, bases: tuple[type, ...] | None
) -> Any:
    """The attribute is looked up in a class, and may be a descriptor."""
    member = classes.lookup_member(bases or cls.__mro__, name)
    if not classes.is_python_class(cls) or allowlist.is_pure(cls):
        if type(member) in _C_ATTRIBUTES:
            raise _reject(name)
        return MISSING  # a C method is checked when it is used
    if member is MISSING and bases is None and not classes.get_trusted_names(cls):
        return MISSING  # `guard_class` has fixed the names of all members
    function = builder.guard_member(cls, name, bases)
    if type(member) in classes.C_METHODS or type(member) is types.BuiltinFunctionType:
        return MISSING
    if type(member) is types.FunctionType and not issubclass(type(owner), type):
        return types.MethodType(member, owner)
    if type(member) is property:
        builder.use(function)
        if type(function) is not types.FunctionType or classes.is_trusted_code(function.__code__):
            builder.use(owner)
    elif type(member).__name__ == "_tuplegetter" and type(member).__module__ == "collections":
        builder.use(owner)
    elif type(member) in (staticmethod, types.FunctionType) or not hasattr(type(member), "__get__"):
        return function
    elif type(member) is not classmethod:
        builder.use(member)
    return MISSING


def _read_computed_attribute(builder: GuardBuilder, owner: Any, name: str, is_external: bool) -> Any:
    if name not in allowlist.COMPUTED_ATTRIBUTES:
        raise _reject(name)
    if not is_external:
        return MISSING
    getter = type.__getattribute__ if issubclass(type(owner), type) else object.__getattribute__
    value, subject, bind = getter(owner, name), builder.get_subject(owner, f".{name}"), builder.guard.bind
    builder.guard.require_value(f"{bind(getter)}({bind(owner)}, {name!r})", value, subject)
    builder.add(value, subject.name)
    return value


def _reject(name: str) -> GuardError:
    return GuardError(f"it uses .{name}", "Do that outside the function.")


def store_attribute(
    builder: GuardBuilder, owner: Any, name: str, value: Any, is_direct: bool, allow_buffers: bool
) -> None:
    """Accept `owner.name = value`, or `del owner.name` if `value` is MISSING, unless it is a side effect.

    `is_direct` bypasses a `__setattr__` method. With `allow_buffers`, a module may be given a value for a
    Tensor that it holds, and the guard on that attribute shows afterwards whether it kept the Tensor.
    """
    cls = type(owner)
    builder.guard_type(owner)
    builder.use(value)
    hook = classes.lookup_member(cls.__mro__, "__delattr__" if value is MISSING else "__setattr__")
    has_hook = not is_direct and type(hook) is types.FunctionType
    if has_hook and not classes.is_trusted_code(hook.__code__):
        return  # that method is monitored
    member = classes.lookup_member(cls.__mro__, name)
    if classes.is_data_descriptor(member) and type(member) not in _C_ATTRIBUTES:
        if not issubclass(cls, Tensor) or not _is_library_member(cls, name):
            _read_member(builder, owner, cls, name, None)
            return
        if name != "name":
            return
    if builder.needs_guards(owner) and not issubclass(cls, type):
        current = builder.guard_instance_attribute(owner, name)
        if is_tensor_update(current, value) or (
            has_hook and allow_buffers and issubclass(type(current), Tensor)
        ):
            return
    elif is_tensor_update((classes.get_instance_dict(owner) or {}).get(name), value):
        return
    if name in ("__class__", "__dict__"):
        raise StoreError(builder.get_subject(owner, f".{name}").name)
    builder.require_local(owner, f".{name}")


def is_tensor_update(current: Any, value: Any) -> bool:
    """`w -= step` updates the Tensor, and then stores that same object under its name."""
    return current is value and issubclass(type(value), Tensor)
