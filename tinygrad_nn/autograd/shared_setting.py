"""Settings of the whole process, which several threads may need at overlapping times."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .locks import Mutex, ThreadState, call_with_lock, current


class SharedSetting:
    """The first thread in calls `enable`, and the last one out calls `disable`.

    `disable` must be idempotent: it runs again if an exception from a signal handler interrupts it.
    """

    def __init__(self, enable: Callable[[], object], disable: Callable[[], None]) -> None:
        self._enable, self._disable = enable, disable
        self._mutex, self._holders = Mutex(), dict[object, ThreadState]()
        _settings.add(self)

    def call[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """`function(*args)` with the setting enabled. Unlike a `with` block, Ctrl-C cannot skip the end."""
        holder = object()
        try:
            call_with_lock(self._mutex, self._add_holder, holder)
            return function(*args)
        finally:
            try:
                call_with_lock(self._mutex, self._remove_holder, holder)
            except BaseException:
                call_with_lock(self._mutex, self._remove_holder, holder)
                raise

    @contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        try:
            call_with_lock(self._mutex, self._add_holder, holder)
            yield
        finally:
            call_with_lock(self._mutex, self._remove_holder, holder)

    def _add_holder(self, holder: object) -> None:
        if not self._holders:
            self._enable()
        self._holders[holder] = current.thread

    def _remove_holder(self, holder: object) -> None:
        self._holders.pop(holder, None)
        if not self._holders:
            self._disable()


_settings: weakref.WeakSet[SharedSetting] = weakref.WeakSet()


def _remove_other_threads() -> None:
    for setting in _settings:
        for holder, thread in list(setting._holders.items()):
            if thread is not current.thread:
                setting._remove_holder(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_other_threads)
