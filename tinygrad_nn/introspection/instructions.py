"""The rule for each class of opcode. A rule guards what the instruction will read, or raises `GuardError`."""

import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ..autograd.core import Tensor
from . import allowlist, classes
from .attributes import is_tensor_update, read_attribute, read_super_attribute, store_attribute
from .calls import CallChecker, Outcome
from .classes import MISSING
from .errors import GuardError, StoreError
from .frames import NULL, get_function
from .guard import Subject
from .observations import ARRAY_LIKE
from .opcodes import Instruction, OpcodeClass

type Rule = Callable[[InstructionChecker, Instruction, types.FrameType, list[Any]], Outcome]

_RULES: dict[OpcodeClass, Rule] = {}
_MUTABLE = (np.ndarray, dict, set, *allowlist.SEQUENCES)


def _rule(opcode_class: OpcodeClass) -> Callable[[Rule], Rule]:
    return lambda rule: _RULES.setdefault(opcode_class, rule)


class InstructionChecker(CallChecker):
    def check_instruction(
        self, instruction: Instruction, frame: types.FrameType, operands: list[Any]
    ) -> Outcome:
        if rule := _RULES.get(instruction.opcode_class):
            return rule(self, instruction, frame, operands)
        if instruction.opname == "LOAD_BUILD_CLASS":
            raise GuardError("it defines a class", "Define it outside the function.")
        raise GuardError(
            f"it runs the unsupported instruction {instruction.opname}", "Move that statement outside."
        )

    def start_function(self, function: types.FunctionType) -> None:
        """An external function's code, defaults and closure are external too."""
        builder, code = self.builder, function.__code__
        subject, variable = Subject(function.__name__, builder.location), builder.guard.bind(function)
        builder.guard.require_value(f"{variable}.__code__", code, subject)
        if defaults := function.__defaults__:
            builder.guard.require_value(f"{variable}.__defaults__", defaults, subject)
            for name, value in zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False):
                builder.add(value, name)
        if keyword_defaults := function.__kwdefaults__:
            builder.guard.require_value(f"{variable}.__kwdefaults__", keyword_defaults, subject)
            for name in keyword_defaults:
                builder.add(builder.guard.require_entry(keyword_defaults, name, subject), name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            builder.add(cell, name)

    def read_global(self, function: types.FunctionType, name: str) -> Any:
        builder, subject = self.builder, Subject(name, self.builder.location)
        if type(function.__globals__) is not dict:
            raise GuardError("its globals are not a plain dict", "Define the function in a module.")
        value = builder.guard.require_entry(function.__globals__, name, subject)
        if value is MISSING:
            value = builder.guard.require_entry(cast(Any, function).__builtins__, name, subject)
        builder.add(value, name)
        return value

    def read_cell(self, function: types.FunctionType, name: str) -> Any:
        """The value of an external closure variable. MISSING for a variable of this call."""
        if (cell := self._get_external_cell(function, name)) is None:
            return MISSING
        value = self.builder.guard.require_cell(cell, Subject(name, self.builder.location))
        self.builder.add(value, name)
        return value

    def _get_external_cell(self, function: types.FunctionType, name: str) -> types.CellType | None:
        names = function.__code__.co_freevars
        cell = (function.__closure__ or ())[names.index(name)] if name in names else None
        return cell if id(cell) in self.builder.externals else None

    @_rule(OpcodeClass.USE)
    def _use(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        self.use(*operands)

    @_rule(OpcodeClass.ITERATE)
    def _iterate(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        self.use(operands[0])
        self.observations.record_shape_read(operands[0], 0)

    @_rule(OpcodeClass.TRUTH)
    def _truth(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        cls = type(operands[0])
        if cls in (tuple, list, dict, set):
            self.check_call(len, operands, {})
        elif hasattr(cls, "__bool__") or hasattr(cls, "__len__") or classes.is_python_class(cls):
            self.use(operands[0])

    @_rule(OpcodeClass.BINARY)
    def _binary(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        if instruction.argument == "[]":
            self.read_item(*operands)
            return
        if instruction.argument.endswith("=") and issubclass(type(operands[0]), _MUTABLE):
            self.builder.require_local(operands[0])
        if any(issubclass(type(operand), np.ndarray | np.generic) for operand in operands):
            self.observations.check_error_settings(operands)
        self.use(*operands)

    @_rule(OpcodeClass.IDENTITY)
    def _identity(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> Outcome:
        self.observations.check_identity_test(*operands)
        return bool if all(issubclass(type(item), Tensor | np.ndarray) for item in operands) else None

    @_rule(OpcodeClass.CALL)
    def _call(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> Outcome:
        callee, receiver, *args = operands
        kwargs: dict[str, Any] = {}
        if instruction.opname == "CALL_KW":
            names = args.pop()
            kwargs = dict(zip(names, args[-len(names) :], strict=True))
            del args[-len(names) :]
        elif instruction.opname == "CALL_FUNCTION_EX":
            packed, kwargs = args[0], {} if args[1] is NULL else args[1]
            self.use(packed, kwargs)
            self.observations.record_shape_read(packed, 0)
            if type(packed) not in (tuple, list) or type(kwargs) is not dict:
                self.use(callee)  # the arguments do not exist yet
                return None
            args = list(packed)
        return self.check_call(callee, args if receiver is NULL else [receiver, *args], kwargs)

    @_rule(OpcodeClass.LOAD_GLOBAL)
    def _load_global(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        self.read_global(get_function(frame), instruction.argument)

    @_rule(OpcodeClass.LOAD_CELL)
    def _load_cell(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        self.read_cell(get_function(frame), instruction.argument)

    @_rule(OpcodeClass.LOAD_ATTRIBUTE)
    def _load_attribute(
        self, instruction: Instruction, frame: types.FrameType, operands: list[Any]
    ) -> Outcome:
        return self.check_attribute_read(operands[0], instruction.argument, instruction.subscript)

    @_rule(OpcodeClass.LOAD_SUPER_ATTRIBUTE)
    def _load_super(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        if operands[0] is not super:
            raise self.builder.reject(operands[0])
        read_super_attribute(self.builder, operands[1], operands[2], instruction.argument)

    @_rule(OpcodeClass.MATCH_CLASS)
    def _match_class(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> Outcome:
        subject, cls, keywords = operands
        self.check_type_test(subject, cls)
        positional = read_attribute(self.builder, cls, "__match_args__") if instruction.argument else ()
        for name in (*(positional if type(positional) is tuple else ())[: instruction.argument], *keywords):
            self.check_attribute_read(subject, name)
        return (lambda result: result is None) if issubclass(type(subject), ARRAY_LIKE) else None

    @_rule(OpcodeClass.IMPORT)
    def _import(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        level, _ = operands
        name = importlib.util.resolve_name(
            "." * level + instruction.argument, frame.f_globals.get("__package__")
        )
        if name not in sys.modules:
            raise GuardError(f"it imports {name} for the first time", "Import it outside.", is_transient=True)
        for module_name in dict.fromkeys([name, name.partition(".")[0]]):
            subject = Subject(module_name, self.builder.location)
            self.builder.add(self.builder.guard.require_entry(sys.modules, module_name, subject), module_name)

    @_rule(OpcodeClass.STORE_GLOBAL)
    def _store_global(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        name = instruction.argument
        if not operands or not is_tensor_update(self.read_global(get_function(frame), name), operands[0]):
            raise StoreError(name)

    @_rule(OpcodeClass.STORE_CELL)
    def _store_cell(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        function, name = get_function(frame), instruction.argument
        if self._get_external_cell(function, name) is None:
            return
        if not operands or not is_tensor_update(self.read_cell(function, name), operands[0]):
            raise StoreError(name)

    @_rule(OpcodeClass.STORE_ATTRIBUTE)
    def _store_attribute(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        value, owner = (MISSING, *operands)[-2:]
        store_attribute(self.builder, owner, instruction.argument, value, False, self.allow_buffers)

    @_rule(OpcodeClass.STORE_ITEM)
    def _store_item(self, instruction: Instruction, frame: types.FrameType, operands: list[Any]) -> None:
        if instruction.opname == "STORE_SLICE":
            value, container, start, stop = operands
            self.store_item(container, slice(start, stop), value)
        else:
            value, container, key = (MISSING, *operands)[-3:]
            self.store_item(container, key, value)
