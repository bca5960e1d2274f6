"""A class for every opcode of Python 3.14 and 3.15. An instruction without one is rejected."""

import dis
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from .errors import SourceLocation


class OpcodeClass(Enum):
    LOCAL = auto()  # touches only the frame, or objects that an earlier instruction was checked for
    USE = auto()  # C code may read all that its operands hold, and call their special methods
    ITERATE = auto()  # the same, and it shows an array's length
    TRUTH = auto()
    BINARY = auto()
    IDENTITY = auto()
    LOOP = auto()
    MAKE_FUNCTION = auto()
    CALL = auto()
    LOAD_GLOBAL = auto()
    LOAD_CELL = auto()
    LOAD_ATTRIBUTE = auto()
    LOAD_SUPER_ATTRIBUTE = auto()
    MATCH_CLASS = auto()
    IMPORT = auto()
    STORE_GLOBAL = auto()
    STORE_CELL = auto()
    STORE_ATTRIBUTE = auto()
    STORE_ITEM = auto()
    HANDLE_EXCEPTION = auto()
    UNSUPPORTED = auto()  # class and module bodies, coroutines, exception groups
    INTERNAL = auto()  # never in `co_code`: pseudo-instructions and the interpreter's own


_NAMES = {
    OpcodeClass.LOCAL: """
        COPY COPY_FREE_VARS DELETE_FAST END_FOR END_SEND EXTENDED_ARG FOR_ITER JUMP_BACKWARD_NO_INTERRUPT
        JUMP_FORWARD LOAD_COMMON_CONSTANT LOAD_CONST LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
        LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_SMALL_INT MAKE_CELL NOP
        NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
        POP_JUMP_IF_TRUE POP_TOP PUSH_NULL RERAISE RESUME RETURN_GENERATOR SEND CLEANUP_THROW
        SET_FUNCTION_ATTRIBUTE STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SWAP UNARY_NOT
        WITH_EXCEPT_START BUILD_STRING""",
    OpcodeClass.USE: """
        BINARY_SLICE BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_TUPLE CALL_INTRINSIC_1 CHECK_EXC_MATCH
        COMPARE_OP CONTAINS_OP CONVERT_VALUE DICT_MERGE DICT_UPDATE FORMAT_SIMPLE FORMAT_WITH_SPEC GET_LEN
        LIST_APPEND LOAD_SPECIAL MAP_ADD MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE RAISE_VARARGS RETURN_VALUE
        SET_ADD UNARY_INVERT UNARY_NEGATIVE YIELD_VALUE""",
    OpcodeClass.ITERATE: "GET_ITER GET_YIELD_FROM_ITER LIST_EXTEND SET_UPDATE UNPACK_EX UNPACK_SEQUENCE",
    OpcodeClass.TRUTH: "TO_BOOL",
    OpcodeClass.BINARY: "BINARY_OP",
    OpcodeClass.IDENTITY: "IS_OP",
    OpcodeClass.LOOP: "JUMP_BACKWARD",
    OpcodeClass.MAKE_FUNCTION: "MAKE_FUNCTION",
    OpcodeClass.CALL: "CALL CALL_FUNCTION_EX CALL_KW",
    OpcodeClass.LOAD_GLOBAL: "LOAD_GLOBAL",
    OpcodeClass.LOAD_CELL: "LOAD_DEREF",
    OpcodeClass.LOAD_ATTRIBUTE: "IMPORT_FROM LOAD_ATTR",
    OpcodeClass.LOAD_SUPER_ATTRIBUTE: "LOAD_SUPER_ATTR",
    OpcodeClass.MATCH_CLASS: "MATCH_CLASS",
    OpcodeClass.IMPORT: "IMPORT_NAME",
    OpcodeClass.STORE_GLOBAL: "DELETE_GLOBAL STORE_GLOBAL",
    OpcodeClass.STORE_CELL: "DELETE_DEREF STORE_DEREF",
    OpcodeClass.STORE_ATTRIBUTE: "DELETE_ATTR STORE_ATTR",
    OpcodeClass.STORE_ITEM: "DELETE_SUBSCR STORE_SLICE STORE_SUBSCR",
    OpcodeClass.HANDLE_EXCEPTION: "PUSH_EXC_INFO",
    OpcodeClass.UNSUPPORTED: """
        BUILD_INTERPOLATION BUILD_TEMPLATE CALL_INTRINSIC_2 CHECK_EG_MATCH DELETE_NAME END_ASYNC_FOR GET_AITER
        GET_ANEXT GET_AWAITABLE LOAD_BUILD_CLASS LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS
        LOAD_NAME SETUP_ANNOTATIONS STORE_NAME""",
    OpcodeClass.INTERNAL: """
        ANNOTATIONS_PLACEHOLDER CACHE ENTER_EXECUTOR EXIT_INIT_CHECK INSTRUMENTED_CALL
        INSTRUMENTED_CALL_FUNCTION_EX INSTRUMENTED_CALL_KW INSTRUMENTED_END_ASYNC_FOR INSTRUMENTED_END_FOR
        INSTRUMENTED_END_SEND INSTRUMENTED_FOR_ITER INSTRUMENTED_INSTRUCTION INSTRUMENTED_JUMP_BACKWARD
        INSTRUMENTED_JUMP_FORWARD INSTRUMENTED_LINE INSTRUMENTED_LOAD_SUPER_ATTR INSTRUMENTED_NOT_TAKEN
        INSTRUMENTED_POP_ITER INSTRUMENTED_POP_JUMP_IF_FALSE INSTRUMENTED_POP_JUMP_IF_NONE
        INSTRUMENTED_POP_JUMP_IF_NOT_NONE INSTRUMENTED_POP_JUMP_IF_TRUE INSTRUMENTED_RESUME
        INSTRUMENTED_RETURN_VALUE INSTRUMENTED_YIELD_VALUE INTERPRETER_EXIT JUMP JUMP_IF_FALSE JUMP_IF_TRUE
        JUMP_NO_INTERRUPT LOAD_CLOSURE POP_BLOCK RESERVED SETUP_CLEANUP SETUP_FINALLY SETUP_WITH
        STORE_FAST_MAYBE_NULL TRACE_RECORD""",
}
OPCODE_CLASSES = {name: opcode_class for opcode_class, names in _NAMES.items() for name in names.split()}

# How many stack values an instruction's rule reads: (a constant, a multiple of the instruction's argument).
_OPERAND_COUNTS = {
    (0, 0): "DELETE_DEREF DELETE_GLOBAL JUMP_BACKWARD LOAD_DEREF LOAD_GLOBAL",
    (0, 1): "BUILD_LIST BUILD_SET BUILD_SLICE BUILD_TUPLE RAISE_VARARGS",
    (0, 2): "BUILD_MAP",
    (2, 0): """BINARY_OP COMPARE_OP CONTAINS_OP DELETE_SUBSCR FORMAT_WITH_SPEC IMPORT_NAME IS_OP MAP_ADD
        MATCH_KEYS STORE_ATTR""",
    (2, 1): "CALL",
    (3, 0): "BINARY_SLICE LOAD_SUPER_ATTR MATCH_CLASS STORE_SUBSCR",
    (3, 1): "CALL_KW",
    (4, 0): "CALL_FUNCTION_EX STORE_SLICE",
}
_OPERAND_COUNT_BY_NAME = {name: count for count, names in _OPERAND_COUNTS.items() for name in names.split()}
_WITHOUT_OPERANDS = (OpcodeClass.LOCAL, OpcodeClass.UNSUPPORTED, OpcodeClass.INTERNAL)
_PURE_INTRINSICS = ("INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR", "INTRINSIC_UNARY_POSITIVE")
_CONSTANT_LOADS = ("LOAD_COMMON_CONSTANT", "LOAD_CONST", "LOAD_SMALL_INT")


class Instruction(NamedTuple):
    opname: str
    opcode_class: OpcodeClass
    argument: Any  # a name, a constant, or the symbol of a BINARY_OP
    operand_count: int
    location: SourceLocation
    is_jump_target: bool
    in_while_condition: bool
    subscript: int | slice | str | None  # the constant with which the result is indexed at once


def get_unclassified_opcodes() -> set[str]:
    return dis.opmap.keys() - OPCODE_CLASSES.keys()


def decode(code: CodeType) -> dict[int, Instruction]:
    """The instructions by offset. Python may report one at the offset of its EXTENDED_ARG prefix."""
    return _decode(code, code.co_filename)  # equal code objects may differ in their files


@lru_cache(maxsize=1024)
def _decode(code: CodeType, filename: str) -> dict[int, Instruction]:
    instructions: list[dis.Instruction] = []
    offsets: list[list[int]] = [[]]
    for raw in dis.get_instructions(code):
        offsets[-1].append(raw.offset)
        if raw.opname != "EXTENDED_ARG":
            instructions.append(raw)
            offsets.append([])
    jump_targets = {raw.jump_target for raw in instructions}
    loop_starts = {raw.jump_target for raw in instructions if raw.opname == "JUMP_BACKWARD"}
    while_lines = {
        raw.line_number
        for raw, own_offsets in zip(instructions, offsets, strict=False)
        if own_offsets[0] in loop_starts and raw.opname != "FOR_ITER"
    }
    decoded: dict[int, Instruction] = {}
    for index, raw in enumerate(instructions):
        opcode_class = OPCODE_CLASSES.get(raw.opname, OpcodeClass.UNSUPPORTED)
        if raw.opname == "CALL_INTRINSIC_1" and raw.argrepr not in _PURE_INTRINSICS:
            opcode_class = OpcodeClass.UNSUPPORTED
        constant, multiple = _OPERAND_COUNT_BY_NAME.get(raw.opname, (1, 0))
        instruction = Instruction(
            raw.opname,
            opcode_class,
            raw.argrepr if raw.opname == "BINARY_OP" else raw.argval,
            0 if opcode_class in _WITHOUT_OPERANDS else constant + multiple * (raw.arg or 0),
            SourceLocation(filename, raw.line_number or code.co_firstlineno),
            offsets[index][0] in jump_targets,
            raw.line_number in while_lines,
            _get_subscript(instructions[index + 1 : index + 3]),
        )
        decoded |= dict.fromkeys(offsets[index], instruction)
    return decoded


def _get_subscript(following: list[dis.Instruction]) -> int | slice | str | None:
    if len(following) == 2 and following[0].opname in _CONSTANT_LOADS and following[1].argrepr == "[]":
        key = following[0].argval
        return key if type(key) in (int, slice, str) and following[1].opname == "BINARY_OP" else None
    return None
