"""Contract tests: each assumption that the monitor makes about CPython's frames and events."""

import signal
import sys
from sys import monitoring

import pytest

from tinygrad_nn.introspection import frames
from tinygrad_nn.introspection.opcodes import decode

A, B, C = object(), object(), object()
TOOL_ID = monitoring.PROFILER_ID  # Hypothesis takes 3


class Anything:
    """Accepts every operation, so that each instruction can run on it."""

    def accept(self, *args, **kwargs):
        return self

    __call__ = __add__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = __lt__ = accept


OWNER = Anything()


def record_operands(function):
    """For each opname, the operands and the function of its last execution."""
    records, instructions = {}, decode(function.__code__)

    def on_instruction(code, offset):
        frame, instruction = sys._getframe(1), instructions[offset]
        operands = frames.get_operands(frame, instruction.operand_count)
        records[instruction.opname] = operands, frames.get_function(frame)

    monitoring.use_tool_id(TOOL_ID, "test")
    try:
        monitoring.register_callback(TOOL_ID, monitoring.events.INSTRUCTION, on_instruction)
        monitoring.set_local_events(TOOL_ID, function.__code__, monitoring.events.INSTRUCTION)
        function()
    finally:
        monitoring.set_local_events(TOOL_ID, function.__code__, 0)
        monitoring.free_tool_id(TOOL_ID)
    return records


def test_the_layout_is_supported():
    assert frames.is_layout_supported()


@pytest.mark.parametrize(
    ("statement", "opname", "expected"),
    [
        ("OWNER + A", "BINARY_OP", [OWNER, A]),
        ("OWNER[A]", "BINARY_OP", [OWNER, A]),
        ("OWNER[A:B]", "BINARY_SLICE", [OWNER, A, B]),
        ("OWNER < A", "COMPARE_OP", [OWNER, A]),
        ("A in OWNER", "CONTAINS_OP", [A, OWNER]),
        ("A is B", "IS_OP", [A, B]),
        ("OWNER[A] = B", "STORE_SUBSCR", [B, OWNER, A]),
        ("OWNER[A:B] = C", "STORE_SLICE", [C, OWNER, A, B]),
        ("del OWNER[A]", "DELETE_SUBSCR", [OWNER, A]),
        ("OWNER.name = A", "STORE_ATTR", [A, OWNER]),
        ("OWNER.accept", "LOAD_ATTR", [OWNER]),
        ("OWNER(A, B)", "CALL", [OWNER, frames.NULL, A, B]),
        ("(lambda: OWNER)().accept(A)", "CALL", [Anything.accept, OWNER, A]),
        ("OWNER(A, name=B)", "CALL_KW", [OWNER, frames.NULL, A, B, ("name",)]),
        ("OWNER(*[A], **{'name': B})", "CALL_FUNCTION_EX", [OWNER, frames.NULL, [A], {"name": B}]),
        ("result = A, B, C", "BUILD_TUPLE", [A, B, C]),
        ("{A: B}", "BUILD_MAP", [A, B]),
        ("{item: B for item in [A]}", "MAP_ADD", [A, B]),
        ("[A for _ in 'x']", "LIST_APPEND", [A]),
        ("for _ in (A, B): pass", "GET_ITER", [(A, B)]),
        ("return A", "RETURN_VALUE", [A]),
        ("import os", "IMPORT_NAME", [0, None]),
        ("match A:\n  case Anything(name=1): pass", "MATCH_CLASS", [A, Anything, ("name",)]),
        ("try: raise ERROR\n except KeyError: pass", "PUSH_EXC_INFO", ["ERROR"]),
    ],
)
def test_operands_are_in_the_documented_order(statement, opname, expected):
    namespace = globals() | {"ERROR": KeyError()}
    exec(f"def function():\n {statement}", namespace)
    operands, function = record_operands(namespace["function"])[opname]
    assert operands == [namespace["ERROR"] if item == "ERROR" else item for item in expected]
    assert function is namespace["function"]


@pytest.mark.parametrize("make_handler", [lambda fail: lambda number, frame: fail(), lambda fail: fail])
def test_an_exception_from_a_signal_handler_is_recognised(make_handler):
    def fail(*args):
        raise TimeoutError

    previous = signal.signal(signal.SIGINT, make_handler(fail))
    try:
        with pytest.raises(TimeoutError) as from_handler:
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)
    with pytest.raises(TimeoutError) as from_call:
        fail(2, None)
    assert frames.is_from_signal_handler(from_handler.value)
    assert not frames.is_from_signal_handler(from_call.value)
