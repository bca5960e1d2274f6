"""A list of conditions on Python objects, and a fast test of whether they all still hold."""

import operator
from collections.abc import Callable, Collection
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Tensor
from .allowlist import ATOMS
from .classes import MISSING, get_instance_dict, lookup_member
from .errors import SourceLocation
from .frames import is_from_signal_handler

_MAX_INLINED_ITEMS = 12
_SECONDS_PER_TEST, _SECONDS_PER_BYTE = 3e-8, 1e-10


class Subject(NamedTuple):
    """An object as the code names it, and the line that does."""

    name: str
    location: SourceLocation | None
    is_library_state: bool = False  # one of the library's own flags, such as a module's mode


class GuardCondition(NamedTuple):
    expression: str
    subject: Subject
    seconds: float  # an estimate of what evaluating it costs


def is_same_value(a: Any, b: Any) -> bool:
    """Equal numbers and strings are interchangeable. The repr tells 0.0 from -0.0."""
    return a is b or (type(a) is type(b) and type(a) in ATOMS and repr(a) == repr(b))


def has_same_items(current: Collection[Any], expected: list[Any]) -> bool:
    return len(current) == len(expected) and (
        all(map(operator.is_, current, expected, strict=True))
        or all(map(is_same_value, current, expected, strict=True))
    )


def _has_same_bytes(array: Array, expected: bytes) -> bool:
    return expected.startswith(array if array.flags.c_contiguous else array.tobytes())


def get_cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is unbound
        return MISSING


@lru_cache(maxsize=32)
def _compile_source(source: str) -> CodeType:
    """Objects are named by index, so models of one structure share a guard's code."""
    return compile(source, "<guard>", "exec")


class Guard:
    """Conditions are Python expressions, since one flat function tests them several times as fast."""

    def __init__(self) -> None:
        self.conditions: dict[str, GuardCondition] = {}
        self._namespace: dict[str, Any] = {"__name__": __name__}
        self._variable_by_id: dict[int, str] = {}
        self._ids_with_guarded_keys: set[int] = set()

    def bind(self, item: Any) -> str:
        """The variable that holds `item` in expressions. That keeps it alive, so its id is not reused."""
        if (variable := self._variable_by_id.get(id(item))) is None:
            variable = self._variable_by_id[id(item)] = f"o{len(self._variable_by_id)}"
            self._namespace[variable] = item
        return variable

    def require(self, expression: str, subject: Subject, test_count: float = 1) -> None:
        if expression not in self.conditions:
            self.conditions[expression] = GuardCondition(expression, subject, test_count * _SECONDS_PER_TEST)

    def require_value(self, expression: str, value: Any, subject: Subject) -> None:
        test = f"{expression} is {self.bind(value)}"
        if type(value) in (int, float, complex, str, bytes, range):
            test = f"({test} or {self.bind(is_same_value)}({expression}, {self.bind(value)}))"
        self.require(test, subject)

    def require_instance_dict(self, item: Any, subject: Subject) -> dict[str, Any] | None:
        """`item.__dict__`, if it has one, which must stay the same object."""
        if (attributes := get_instance_dict(item)) is not None:
            is_intercepted = type(lookup_member(type(item).__mro__, "__getattribute__")) is FunctionType
            variable = self.bind(item)
            expression = (
                f"{self.bind(get_instance_dict)}({variable})" if is_intercepted else f"{variable}.__dict__"
            )
            self.require_value(expression, attributes, subject)
        return attributes

    def require_entry(self, mapping: Any, key: Any, subject: Subject) -> Any:
        """`mapping[key]`, or MISSING, which must stay so."""
        value, key_expression = mapping.get(key, MISSING), repr(key) if type(key) is str else self.bind(key)
        if value is MISSING:
            if id(mapping) not in self._ids_with_guarded_keys:
                self.require(f"{key_expression} not in {self.bind(mapping)}", subject)
        else:
            self.require_value(f"{self.bind(mapping)}[{key_expression}]", value, subject)
        return value

    def require_cell(self, cell: CellType, subject: Subject) -> Any:
        if (value := get_cell_contents(cell)) is MISSING:
            self.require_value(f"{self.bind(get_cell_contents)}({self.bind(cell)})", value, subject)
        else:
            self.require_value(f"{self.bind(cell)}.cell_contents", value, subject)
        return value

    def require_length(self, items: Any, subject: Subject) -> None:
        self.require(f"len({self.bind(items)}) == {len(items)}", subject)

    def require_keys(self, mapping: Any, subject: Subject, has_entry_guards: bool = False) -> None:
        """If every entry has its own guard and their order is irrelevant, the length is enough."""
        if id(mapping) not in self._ids_with_guarded_keys:
            self._ids_with_guarded_keys.add(id(mapping))
            if has_entry_guards:
                self.require_length(mapping, subject)
            else:
                self.require(f"[*{self.bind(mapping)}] == {self.bind([*mapping])}", subject, 4)

    def require_mapping(self, mapping: Any, base: Any, subject: Subject) -> None:
        """`base` is the class written in C whose methods read `mapping`, so that no user code runs."""
        is_small_dict = type(mapping) is dict and len(mapping) <= _MAX_INLINED_ITEMS
        if is_small_dict and all(type(key) is str or type(key) is Tensor for key in mapping):
            self.require_keys(mapping, subject)
            for key in mapping:
                self.require_entry(mapping, key, subject)
        else:
            self.require_items(mapping, base.keys, subject)
            self.require_items(mapping, base.values, subject)

    def require_items(self, container: Any, read: Callable[[Any], Any], subject: Subject) -> None:
        """`read(container)` must keep giving the same items. It is a C method, so no user code runs."""
        items, variable = list(read(container)), self.bind(container)
        if type(container) is list and len(items) <= _MAX_INLINED_ITEMS:
            self.require_length(container, subject)
            for index, item in enumerate(items):
                self.require_value(f"{variable}[{index}]", item, subject)
        else:
            current = f"[*{self.bind(read)}({variable})]"
            self.require(
                f"{self.bind(has_same_items)}({current}, {self.bind(items)})", subject, 6 + len(items)
            )

    def require_array_metadata(self, array: Array, subject: Subject) -> None:
        variable = self.bind(array)
        self.require(
            f"{variable}.shape == {array.shape} and {variable}.dtype is {self.bind(array.dtype)}", subject, 2
        )

    def require_array_values(self, array: Array, subject: Subject) -> None:
        expression = (
            f"{self.bind(_has_same_bytes)}({self.bind(array)}, {self.bind(np.ndarray.tobytes(array))})"
        )
        self.require(expression, subject, 5 + array.nbytes * _SECONDS_PER_BYTE / _SECONDS_PER_TEST)

    @property
    def seconds(self) -> float:
        return sum(condition.seconds for condition in self.conditions.values())

    def get_costliest_subject(self) -> Subject:
        return max(self.conditions.values(), key=lambda condition: condition.seconds).subject

    def get_failed_guards(self) -> list[Subject]:
        if self.compile()():
            return []
        conditions = self.conditions.values()
        return [condition.subject for condition in conditions if not self._compile([condition.expression])()]

    def compile(self) -> Callable[[], bool]:
        return self._compile(list(self.conditions))

    def _compile(self, expressions: list[str]) -> Callable[[], bool]:
        source = "def holds():\n    try:\n"
        source += "".join(f"        if not ({expression}): return False\n" for expression in expressions)
        source += "        return True\n"
        source += f"    except Exception as error:\n        return {self.bind(_fail)}(error)"
        definitions: dict[str, Any] = {}
        exec(_compile_source(source), self._namespace, definitions)
        holds: Callable[[], bool] = definitions["holds"]
        return holds


def _fail(error: Exception) -> bool:
    """A condition raises if, for example, a key has been deleted."""
    if is_from_signal_handler(error):
        raise error
    return False
