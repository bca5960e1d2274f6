"""A static proof that a function of numbers is pure on every path.

The monitor sees only the path that a call takes. A learning-rate schedule is evaluated for many steps ahead,
so all its paths must be covered.
"""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import allowlist, classes
from .attributes import read_attribute
from .classes import MISSING
from .errors import GuardError
from .guard_builder import GuardBuilder
from .instructions import InstructionChecker
from .observations import Observations
from .opcodes import Instruction, OpcodeClass, decode

# These compute on values of the frame, which the proof restricts to numbers and pure functions.
_COMPUTING = {
    *(OpcodeClass.LOCAL, OpcodeClass.USE, OpcodeClass.ITERATE, OpcodeClass.TRUTH, OpcodeClass.BINARY),
    *(OpcodeClass.IDENTITY, OpcodeClass.LOOP, OpcodeClass.MAKE_FUNCTION, OpcodeClass.CALL),
    OpcodeClass.HANDLE_EXCEPTION,
}
_NON_OPERATORS = {"__annotate_func__", "__call__", "__init__", "__post_init__", "__repr__"}
_NOT_PROVEN = "it is not a pure function", ""


class PurityProof:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._guard: Callable[[], bool] = bool
        self.is_proven = self._prove()

    def holds(self) -> bool:
        """The function may read a number that has changed since, and still be pure."""
        return self._guard() or self._prove()

    def _prove(self) -> bool:
        analysis = _Analysis()
        try:
            analysis.builder.add(self._function, "the function")
            analysis.require_inert(self._function)
        except GuardError:
            return False
        if analysis.builder.size_error or (analysis.reaches_mutable and analysis.can_write):
            return False
        self._guard = analysis.builder.guard.compile()
        return True


class _Analysis:
    def __init__(self) -> None:
        self.builder = GuardBuilder()
        self.reaches_mutable = self.can_write = False
        self._checker = InstructionChecker(self.builder, Observations(self.builder))
        self._visited: set[tuple[int, int]] = set()

    def require_inert(self, value: Any, receiver: Any = MISSING) -> None:
        """`value` is data that the function may read, or a function that is pure itself."""
        cls = type(value)
        if cls in allowlist.ATOMS or (id(value), id(receiver)) in self._visited:
            return
        if cls is types.MethodType:
            self.builder.add(value.__self__, "self")
            return self.require_inert(value.__func__, value.__self__)
        self._visited.add((id(value), id(receiver)))
        self.builder.add(value, "a value")
        if allowlist.is_pure(value) or allowlist.is_listed(value, (callable, isinstance)):
            self.can_write |= allowlist.is_numpy_function(value) and value is not np.interp  # through `out`
        elif cls in (tuple, list, dict, frozenset, np.ndarray, partial):
            self.builder.use(value)
            self.reaches_mutable |= cls in (list, dict, np.ndarray)
            for part in _get_parts(value):
                self.require_inert(part)
        elif cls is types.FunctionType:
            self._checker.start_function(value)
            for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
                self.require_inert(default)
            for code in classes.get_nested_code(value.__code__):
                self._check_code(value, code, receiver)
        elif _is_functor(value):
            self.builder.guard_type(value)
            self.require_inert(classes.lookup_member(cls.__mro__, "__call__"), value)
        else:
            raise GuardError(*_NOT_PROVEN)

    def _check_code(self, function: types.FunctionType, code: types.CodeType, receiver: Any) -> None:
        instructions = list({id(item): item for item in decode(code).values()}.values())
        receiver_name = None if receiver is MISSING else function.__code__.co_varnames[0]
        index = 0
        while index < len(instructions):
            instruction, value = instructions[index], MISSING
            names = instruction.argument if type(instruction.argument) is tuple else (instruction.argument,)
            is_variable = "FAST" in instruction.opname or "DEREF" in instruction.opname
            if is_variable and receiver_name in names:
                if not instruction.opname.startswith("LOAD") or receiver_name in names[:-1]:
                    raise GuardError(*_NOT_PROVEN)
                value = receiver
            elif instruction.opcode_class is OpcodeClass.LOAD_GLOBAL:
                value = self._checker.read_global(function, instruction.argument)
            elif instruction.opcode_class is OpcodeClass.LOAD_CELL:
                value = self._checker.read_cell(function, instruction.argument)
            elif instruction.opcode_class is OpcodeClass.STORE_CELL:
                if instruction.argument in function.__code__.co_freevars:
                    raise GuardError(*_NOT_PROVEN)
            elif instruction.opcode_class not in _COMPUTING:
                raise GuardError(*_NOT_PROVEN)
            self.can_write |= (
                instruction.opcode_class is OpcodeClass.BINARY and instruction.argument[-1] == "="
            )
            index = index + 1 if value is MISSING else self._follow_accesses(value, instructions, index)

    def _follow_accesses(self, value: Any, instructions: list[Instruction], index: int) -> int:
        """Resolve `a.b["c"]`, where `instructions[index]` loads `a`. Returns the index after it."""
        while not instructions[index + 1].is_jump_target:
            key = instructions[index].subscript
            if instructions[index + 1].opname == "LOAD_ATTR":
                value, index = (
                    read_attribute(self.builder, value, instructions[index + 1].argument),
                    index + 1,
                )
            elif type(value) is dict and type(key) is str and not instructions[index + 2].is_jump_target:
                value, index = self._checker.read_item(value, key), index + 2
            else:
                break
            if value is MISSING:
                raise GuardError(*_NOT_PROVEN)
        self.require_inert(value)
        return index + 1


def _is_functor(item: Any) -> bool:
    """Whether `item` is a callable object on which no operator runs code that its author wrote."""
    cls = type(item)
    if not classes.is_python_class(cls) or classes.get_trusted_names(cls):
        return False
    special_methods = {
        name
        for base in classes.get_user_bases(cls)
        for name, member in vars(base).items()
        if name.startswith("__") and type(member) is types.FunctionType
        if not member.__code__.co_qualname.startswith("__create_fn__") and member.__module__ != "dataclasses"
    }
    is_callable = type(classes.lookup_member(cls.__mro__, "__call__")) is types.FunctionType
    return is_callable and special_methods <= _NON_OPERATORS


def _get_parts(value: Any) -> list[Any]:
    if type(value) is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is dict:
        return [*value, *value.values()]
    return [] if type(value) is np.ndarray else list(value)
