"""Fallback messages. Each names the construct that prevents compilation, and a hint."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ...autograd.core import Tensor
from ...introspection import Guard
from ...introspection.opcodes import Instruction, OpcodeClass
from .signature import get_argument_names

_BRANCH_HINT = "Use np.where."
_HINTS_BY_CALLEE = {
    "float": "Use .item().",
    "int": "Use .astype(int).",
    "bool": _BRANCH_HINT,
    "min": "Use np.minimum.",
    "max": "Use np.maximum.",
    "range": "Loop a fixed number of times, and mask the extra iterations with np.where.",
    "array": "Use np.stack to join values, or .astype to convert one.",
    "asarray": "Use np.stack to join values, or .astype to convert one.",
    "roll": "Index with (np.arange(n) - shift) % n.",
    "round": "Use np.round.",
    "sorted": "Use np.sort.",
    "tolist": "Return the array, and convert it outside.",
}


def describe_value_read(last_instruction: tuple[Instruction, list[Any]] | None) -> tuple[str, str]:
    """(reason, hint) for the instruction of user code during which a traced value was read."""
    default = (
        "it reads a tensor's value",
        "Return the tensor, and read it outside the function.",
    )
    if last_instruction is None:
        return default
    instruction, operands = last_instruction
    if instruction.opcode_class is OpcodeClass.TRUTH or instruction.opname == "COMPARE_OP":
        if instruction.in_while_condition:
            return "it reads a tensor's value to end a `while` loop", _HINTS_BY_CALLEE["range"]
        return "it reads a tensor's value to choose a branch", _BRANCH_HINT
    if instruction.opcode_class is OpcodeClass.BINARY and instruction.argument == "[]":
        return _describe_index(*operands)
    if instruction.opcode_class is OpcodeClass.BINARY and instruction.argument.endswith("="):
        operator = instruction.argument
        return (
            f"it reads a tensor's value for `array {operator} t`",
            f"Write `array = array {operator[:-1]} t`.",
        )
    if instruction.opcode_class is OpcodeClass.STORE_ITEM:
        return (
            "it reads a tensor's value to write it into an array",
            "Build the array with np.stack or np.where.",
        )
    if (
        instruction.opcode_class is OpcodeClass.CALL
        and type(name := getattr(operands[0], "__name__", 0)) is str
    ):
        hint = f"Use np.{name}." if getattr(operands[0], "__module__", "") == "math" else default[1]
        return f"it reads a tensor's value in {name}()", _HINTS_BY_CALLEE.get(name, hint)
    return default


def _describe_index(container: Any, key: Any) -> tuple[str, str]:
    keys = key if type(key) is tuple else (key,)
    if any(isinstance(part, Tensor) and part.dtype == bool for part in keys):
        return "it reads a tensor's value to select by a mask", "Use np.where, which keeps the shape."
    if any(type(part) is slice for part in keys) and not any(isinstance(part, Tensor) for part in keys):
        return "it reads a tensor's value as a slice bound", "Index with start + np.arange(length)."
    if isinstance(container, np.ndarray):
        return "it reads a tensor's value to index a NumPy array", "Write Tensor(table)[index]."
    return f"it reads a tensor's value to index a {type(container).__name__}", "Index a Tensor instead."


def describe_failed_guard(guard: Guard) -> str:
    failed = guard.get_failed_guards()
    subject = (
        f"{failed[0].location}: {failed[0].name}"
        if failed and failed[0].location
        else "something that it reads"
    )
    return (
        f"{subject} changes between calls, for example in callbacks, too often to amortise compilation. "
        "Pass it as an argument, or keep it in a Tensor and assign to its .data."
    )


def describe_call_count(call_count: int, break_even_count: int) -> str:
    calls = f"{call_count} calls with this signature"
    return f"not compiled: {calls}, and the break-even count is {break_even_count}"


def describe_varying_argument(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    key: Sequence[Hashable],
    previous_key: Sequence[Hashable],
) -> str | None:
    """Names the first argument whose entry in `key` differs from that in `previous_key`."""
    names = get_argument_names(function, args, kwargs)
    for name, value, signature, previous in zip(
        names, (*args, *kwargs.values()), key, previous_key, strict=False
    ):
        if signature != previous:
            if type(signature) is int:
                return f"{name} is a new object at each call. Pass the same one, or its arrays and numbers."
            if isinstance(value, np.ndarray | Tensor | tuple | list | dict):
                return (
                    f"the shape of {name} keeps changing, and each needs its own code. Pad it to a few sizes."
                )
            return f"{name} keeps changing, and each value needs its own code. Pass an array or a number."
    return None
