"""What a running frame holds: its function, and the operands on its value stack.

Python has no API for either, so they are read through ctypes, and only on the versions whose layout
tests/introspection/test_frames.py checks. Nothing is ever written.
"""

import ctypes
import inspect
import sys
import traceback
from functools import cache
from itertools import pairwise
from types import FrameType, FunctionType
from typing import Any

SUPPORTED_VERSIONS = ((3, 14), (3, 15))
NULL: Any = object()  # a stack slot that holds no object

_WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)
_INTERPRETER_FRAME_OFFSET = object.__basicsize__ + _WORD_BYTES  # PyFrameObject.f_frame
# Word indices in _PyInterpreterFrame (Include/internal/pycore_interpframe_structs.h).
_CODE, _FUNCTION, _GLOBALS, _FRAME_OBJECT, _STACK_POINTER = 0, 2, 3, 6, 8
_TAG_MASK = 3  # the low bits of a _PyStackRef. With both set, it is an integer and not a pointer.

_word_at = ctypes.c_size_t.from_address


def _read_field(frame: FrameType, index: int) -> int:
    return _word_at(_word_at(id(frame) + _INTERPRETER_FRAME_OFFSET).value + index * _WORD_BYTES).value


def _dereference(stack_reference: int) -> Any:
    address = stack_reference & ~_TAG_MASK
    if not address or stack_reference & _TAG_MASK == _TAG_MASK:
        return NULL
    return ctypes.cast(address, ctypes.py_object).value


@cache
def is_layout_supported() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in SUPPORTED_VERSIONS:
        return False
    frame = sys._getframe()
    expected = {_CODE: frame.f_code, _GLOBALS: frame.f_globals, _FRAME_OBJECT: frame}
    try:
        return all(_read_field(frame, index) & ~_TAG_MASK == id(item) for index, item in expected.items())
    finally:
        del frame, expected  # they would form a cycle with this frame


def get_function(frame: FrameType) -> FunctionType:
    function: FunctionType = _dereference(_read_field(frame, _FUNCTION))
    return function


def get_operands(frame: FrameType, count: int) -> list[Any]:
    """The top `count` stack values, topmost last. Valid only during an INSTRUCTION event of `frame`."""
    top = _read_field(frame, _STACK_POINTER)
    addresses = range(top - count * _WORD_BYTES, top, _WORD_BYTES)
    return [_dereference(_word_at(address).value) for address in addresses]


def get_variadic_arguments(frame: FrameType) -> list[Any]:
    """The values that a starting frame has packed into *args and **kwargs."""
    code = frame.f_code
    names, values = iter(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]), list[Any]()
    if code.co_flags & inspect.CO_VARARGS and type(args := frame.f_locals.get(next(names))) is tuple:
        values += args
    if code.co_flags & inspect.CO_VARKEYWORDS and type(kwargs := frame.f_locals.get(next(names))) is dict:
        values += kwargs.values()
    return values


def is_signal_handler(frame: FrameType) -> bool:
    """Python calls a signal handler with the signal number and the frame that it interrupted."""
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    arguments += get_variadic_arguments(frame)
    return any(
        type(number) is int and interrupted is frame.f_back is not None
        for number, interrupted in pairwise(arguments)
    )


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether `error` interrupted the code that it passed through, and so says nothing about that code."""
    return any(is_signal_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
