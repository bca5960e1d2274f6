"""Calling a function under a mutex, or under a read-write lock on a set of tensors. See lock_table.py."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from .lock_table import NO_WRITES, READ_ALL_LOCK, Lock, Tensors, has_conflict
from .lock_table import Mutex as Mutex
from .lock_table import ThreadState as ThreadState
from .lock_table import acquire_lock as acquire_lock
from .lock_table import current as current
from .lock_table import threads as threads
from .lock_table import wait_for_grant as wait_for_grant

if TYPE_CHECKING:
    from .core import Tensor


def call_with_lock[Result](lock: Lock, function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)` while holding `lock`. Unlike a `with` block, Ctrl-C cannot skip the release."""
    thread = current.thread
    outer_locks = thread.locks
    try:
        thread.locks = (*outer_locks, lock)
        if len(threads) > 1:
            wait_for_grant(thread)
        return function(*args)
    finally:
        thread.locks = outer_locks


def call_with_write_lock[Result](tensors: Tensors, function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)` with exclusive access to `tensors`. An open transaction keeps them locked."""
    thread = current.thread
    outer_locks = thread.locks
    try:
        thread.locks = (*outer_locks, ((), tensors))
        if len(threads) > 1:
            wait_for_grant(thread)
        if thread.write_set is not None:
            thread.write_set.update(tensors)
        return function(*args)
    finally:
        thread.locks = outer_locks


def call_with_read_lock[Result](
    get_tensors: Callable[[], Iterable[Tensor]], function: Callable[..., Result], *args: Any
) -> Result:
    """`function(*args)`, between two steps of any other thread that writes the tensors of `get_tensors()`.

    Listing a model's tensors can cost more than `function`, so a thread locks all tensors until that
    first causes contention.
    """
    thread = current.thread
    outer_locks = thread.locks
    try:
        thread.locks = (*outer_locks, READ_ALL_LOCK)
        if len(threads) > 1 and (thread.has_blocked_others or has_conflict(thread)):
            thread.locks = outer_locks
            return call_with_lock((frozenset(get_tensors()), NO_WRITES), function, *args)
        return function(*args)
    finally:
        thread.locks = outer_locks


def is_concurrent_reader() -> bool:
    """Whether this thread is inside `call_with_read_lock`, and other threads use tensors too."""
    locks = current.thread.locks
    return len(threads) > 1 and any(isinstance(lock, tuple) and lock[1] is NO_WRITES for lock in locks)
