"""The rule for a call, by the type of the callee."""

import abc
import inspect
import string
import types
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from ..autograd.core import Tensor
from . import allowlist, classes
from .attributes import is_tensor_update, read_attribute, store_attribute
from .classes import MISSING
from .errors import GuardError
from .guard import Subject
from .guard_builder import Depth, GuardBuilder
from .observations import ARRAY_LIKE, Observations

type Outcome = Callable[[Any], Any] | None  # for a type test: what of its result the two runs must agree on


class CallChecker:
    def __init__(self, builder: GuardBuilder, observations: Observations) -> None:
        self.builder, self.observations = builder, observations
        self.allow_buffers = False

    def use(self, *values: Any) -> None:
        for value in values:
            self.builder.use(value)
            if value is len or value is np.shape or value is np.size:
                self.observations.record_shape_read(None)

    def check_call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Outcome:
        builder, cls = self.builder, type(callee)
        if cls is types.MethodType:
            self._add_parts(callee, callee.__self__, callee.__func__)
            return self.check_call(callee.__func__, [callee.__self__, *args], kwargs)
        if cls is partial:
            builder.use(callee)
            return self.check_call(callee.func, [*callee.args, *args], callee.keywords | kwargs)
        if allowlist.is_reflective(callee) and args and not kwargs:
            return self._check_reflective(callee, *args)
        if callee is len and len(args) == 1:
            self._check_len(args[0])
        elif allowlist.is_pure(callee):
            self._check_pure(callee, args, kwargs)
        elif cls in (types.BuiltinFunctionType, types.MethodWrapperType):
            if callee.__self__ is None or type(callee.__self__) is types.ModuleType:
                raise builder.reject(callee)
            self._add_parts(callee, callee.__self__)
            return self._check_c_method(callee, callee.__self__, args, kwargs)
        elif cls in classes.C_METHODS and args:
            return self._check_c_method(callee, args[0], args[1:], kwargs)
        elif cls is not types.FunctionType or not is_monitored(callee):
            self.use(callee, *args, *kwargs.values())
        return None

    def _add_parts(self, callee: Any, *parts: Any) -> None:
        for part in parts if id(callee) in self.builder.externals else ():
            self.builder.add(part, self.builder.get_subject(callee).name)

    def _check_pure(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.use(*args, *kwargs.values())
        if callee is np.shape or callee is np.size:
            axis = (args[1:] or [kwargs.get("axis")])[0]
            self.observations.record_shape_read(args[0] if args else None, axis)
        elif allowlist.is_listed(callee, allowlist.ITERATING):
            for argument in args:
                self.observations.record_shape_read(argument, 0)
        if callee is sum or callee is reduce or any(map(allowlist.is_numpy_function, args)):
            self.observations.check_error_settings(args)
        if allowlist.is_numpy_function(callee):
            self._check_numpy_arguments(callee, args, kwargs)

    def _check_numpy_arguments(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.observations.check_error_settings(args)
        out = kwargs.get("out")
        for array in (*args[_get_out_indices(callee)], *(out if type(out) is tuple else [out])):
            self.builder.require_local(array)
        for argument in (*args, *kwargs.values()):  # NumPy reads .shape, .dtype and others of any object
            is_instance = classes.is_python_class(type(argument)) and not issubclass(type(argument), Tensor)
            if is_instance and self.builder.needs_guards(argument) and not callable(argument):
                self.builder.use_all_attributes(argument, Depth.CONTENTS)

    def _check_len(self, item: Any) -> None:
        builder = self.builder
        self.observations.record_shape_read(item, 0)
        if type(item) in allowlist.ARRAYS:
            read_attribute(builder, item, "shape")
        elif type(item) not in (tuple, list, dict, set):
            self.use(item)
        elif builder.needs_guards(item):
            builder.guard.require_length(item, builder.get_subject(item))

    def read_item(self, container: Any, key: Any) -> Any:
        """Guard one item of a plain container where that is possible, and else all that the two hold."""
        builder, cls = self.builder, type(container)
        is_entry = cls is dict and (type(key) in allowlist.ATOMS or type(key) is Tensor)
        is_element = cls in (list, tuple) and type(key) is int and -len(container) <= key < len(container)
        if not builder.needs_guards(container) or not (is_entry or is_element):
            self.use(container, key)
            inserts = issubclass(cls, defaultdict) and type(cls.__missing__) in classes.C_METHODS
            if inserts and (type(key) not in allowlist.ATOMS or not dict.__contains__(container, key)):
                builder.require_local(container)
            return MISSING
        subject = builder.get_subject(container, f"[{repr(key) if type(key) in allowlist.ATOMS else '...'}]")
        if is_entry:
            value = builder.guard.require_entry(container, key, subject)
        else:
            value = container[key]
            if cls is list:
                builder.guard.require_value(f"{builder.guard.bind(container)}[{key}]", value, subject)
        builder.add(value, subject.name)
        return value

    def store_item(self, container: Any, key: Any, value: Any) -> None:
        """`container[key] = value`, or `del container[key]` if `value` is MISSING."""
        self.use(key, value)
        name = "__delitem__" if value is MISSING else "__setitem__"
        if type(classes.lookup_member(type(container).__mro__, name)) is types.FunctionType:
            self.use(container)
        elif not is_tensor_update(self._get_stored_item(container, key), value):
            self.builder.require_local(container)
            self.use(container)
        else:
            self.read_item(container, key)

    def _get_stored_item(self, container: Any, key: Any) -> Any:
        if type(container) is dict and (type(key) in allowlist.ATOMS or type(key) is Tensor):
            return container.get(key)
        is_element = type(container) is list and type(key) is int and -len(container) <= key < len(container)
        return container[key] if is_element else None

    def _check_c_method(self, method: Any, receiver: Any, args: list[Any], kwargs: dict[str, Any]) -> Outcome:
        builder, name = self.builder, method.__name__
        if name == "__getattribute__" and len(args) == 1 and type(args[0]) is str:
            read_attribute(builder, receiver, args[0], type(receiver).__mro__)
            return None
        if name in ("__setattr__", "__delattr__") and args and type(args[0]) is str:
            store_attribute(builder, receiver, args[0], (*args, MISSING)[1], True, self.allow_buffers)
            return None
        if name == "get" and type(receiver) is dict and args:
            self.read_item(receiver, args[0])
            return None
        effect = allowlist.get_method_effect(
            receiver if issubclass(type(receiver), type) else type(receiver), name
        )
        if effect is None or (name.startswith("format") and _reads_attributes(receiver)):
            raise builder.reject(method)
        if effect == "write":
            builder.require_local(receiver)
        self.use(receiver, *args, *kwargs.values())
        if issubclass(type(receiver), np.ndarray | np.ufunc):
            self._check_numpy_arguments(getattr(type(receiver), name), [receiver, *args], kwargs)
        return None

    def _check_reflective(self, callee: Any, item: Any, *rest: Any) -> Outcome:
        builder = self.builder
        outcome: Outcome = None
        if allowlist.is_listed(callee, allowlist.WRITERS):
            builder.require_local(item)
            self.use(item, *rest)
        elif callee is hash and (type(item) in (str, int, tuple) or builder.needs_guards(item)):
            self.use(item)  # a new object's hash is its address, which changes from call to call
        elif callee is vars:
            read_attribute(builder, item, "__dict__")
        elif callee is type and rest:
            raise GuardError("it defines a class", "Define it outside the function.")
        elif allowlist.is_listed(callee, allowlist.TYPE_TESTS):
            self.check_type_test(item, rest[0] if rest else object)
            if callee is np.iterable:
                self.use(item)
            outcome = _get_result
        elif not rest or type(rest[0]) is not str:
            raise builder.reject(callee)
        elif callee is setattr or callee is delattr:
            store_attribute(builder, item, rest[0], (*rest, MISSING)[1], False, self.allow_buffers)
        else:
            outcome = self.check_attribute_read(item, rest[0])
            if callee is hasattr:
                outcome = _get_result
            elif len(rest) > 1 and not outcome:
                outcome = lambda result: result is rest[1]  # noqa: E731
        return outcome if issubclass(type(item), ARRAY_LIKE) else None

    def check_type_test(self, item: Any, cls: Any) -> None:
        self.builder.guard_type(item)
        if type(cls) is tuple:
            self.use(cls)
        elif isinstance(cls, type) and classes.is_python_class(cls):
            self.builder.guard_class(cls)
        for candidate in cls if type(cls) is tuple else [cls]:
            if issubclass(type(candidate), abc.ABCMeta):  # `register` changes the token
                expression = f"{self.builder.guard.bind(abc.get_cache_token)}() == {abc.get_cache_token()}"
                self.builder.guard.require(
                    expression, Subject("an abstract base class", self.builder.location)
                )

    def check_attribute_read(self, owner: Any, name: str, subscript: Any = None) -> Outcome:
        read_attribute(self.builder, owner, name)
        if name in ("shape", "size", "nbytes"):
            self.observations.record_shape_read(owner, subscript if name == "shape" else None)
        self.observations.reads_requires_grad |= name == "requires_grad"
        return _get_result if name == "__class__" and issubclass(type(owner), ARRAY_LIKE) else None


def _get_result(result: Any) -> Any:
    return result


def is_monitored(function: types.FunctionType) -> bool:
    code = function.__code__
    return not (
        classes.is_trusted_code(code)
        or code is allowlist.ERRSTATE_WRAPPER
        or allowlist.is_pure(function)
        or allowlist.is_reflective(function)
    )


@lru_cache(maxsize=1024)
def _get_out_indices(function: Any) -> slice:
    """The positional arguments that a NumPy function writes its result into."""
    if isinstance(function, np.ufunc):
        return slice(function.nin, None)
    try:
        parameters = inspect.signature(function).parameters
    except TypeError, ValueError:
        return slice(0)
    if "out" not in parameters or parameters["out"].kind is inspect.Parameter.KEYWORD_ONLY:
        return slice(0)
    index = list(parameters).index("out")
    return slice(index, index + 1)


def _reads_attributes(template: Any) -> bool:
    """Whether a format string has a field such as {0.rate}."""
    return any(
        field and ("." in field or _reads_attributes(spec))
        for _, field, spec, _ in string.Formatter().parse(template)
    )
