"""Delivers one thread's function starts and instructions to its monitors.

This uses `sys.monitoring`. With `sys.settrace`, another thread that runs the same code could switch its
instruction events off.
"""

import gc
import sys
from sys import monitoring
from types import CodeType, FrameType
from typing import Any, Protocol

from ..autograd.context import context
from ..autograd.shared_setting import SharedSetting
from .classes import is_trusted_code


class Listener(Protocol):
    """`context.monitor` is the innermost one."""

    outer: Listener | None

    def on_start(self, frame: FrameType) -> bool:
        """Returns whether it needs the instructions of this frame's code."""

    def on_reflection(self, frame: FrameType) -> None:
        """Trusted code that reads attributes by computed names is starting."""

    def on_instruction(self, frame: FrameType, offset: int) -> None: ...


_TOOL_NAME = "tinygrad_nn"
_TOOL_IDS = range(5, -1, -1)  # debuggers and profilers take the lowest of Python's six
_REFLECTIVE_NAMES = frozenset({"vars", "getattr", "__dict__"})
_instrumented: dict[int, CodeType] = {}
_tool_id, _has_paused_gc = 0, False


def _on_start(code: CodeType, offset: int) -> Any:
    is_trusted = is_trusted_code(code) and code is not probe.__code__
    if is_trusted and _REFLECTIVE_NAMES.isdisjoint(code.co_names):
        return monitoring.DISABLE
    listener, frame = context.monitor, sys._getframe(1)
    while listener:
        if is_trusted:
            listener.on_reflection(frame)
        elif listener.on_start(frame) and id(code) not in _instrumented:
            monitoring.set_local_events(_tool_id, code, monitoring.events.INSTRUCTION)
            _instrumented[id(code)] = code
        listener = listener.outer
    return None


def _on_instruction(code: CodeType, offset: int) -> None:
    listener = context.monitor
    while listener:  # innermost first: if that one aborts, the instruction never runs
        listener.on_instruction(sys._getframe(1), offset)
        listener = listener.outer


def probe() -> None:
    """A listener calls this to learn whether it receives events. Inside a debugger's hook it does not."""


def _enable_events() -> None:
    global _tool_id, _has_paused_gc
    free_ids = [tool_id for tool_id in _TOOL_IDS if monitoring.get_tool(tool_id) in (None, _TOOL_NAME)]
    if not free_ids:  # monitors then receive nothing, and reject their calls
        return
    _tool_id, _has_paused_gc = free_ids[0], _has_paused_gc or gc.isenabled()
    gc.disable()  # a collection could run any finaliser inside a monitored call
    if monitoring.get_tool(_tool_id) is None:
        monitoring.use_tool_id(_tool_id, _TOOL_NAME)
    monitoring.register_callback(_tool_id, monitoring.events.PY_START, _on_start)
    monitoring.register_callback(_tool_id, monitoring.events.INSTRUCTION, _on_instruction)
    monitoring.set_events(_tool_id, monitoring.events.PY_START)


def _disable_events() -> None:
    global _has_paused_gc
    if _has_paused_gc:
        gc.enable()
        _has_paused_gc = False
    if monitoring.get_tool(_tool_id) == _TOOL_NAME:
        monitoring.set_events(_tool_id, 0)
        for code in _instrumented.values():
            monitoring.set_local_events(_tool_id, code, 0)
        _instrumented.clear()
        monitoring.free_tool_id(_tool_id)


events_enabled = SharedSetting(_enable_events, _disable_events)
