"""The table of all threads' locks: conflict detection, waiting, deadlock avoidance and fork safety.

A thread acquires a lock by pushing it on its own stack, and then waits until no other thread's stack has a
conflicting one. It releases the lock by restoring the stack. So a program with one thread never synchronises,
and threads that use different tensors never block each other.
"""

import itertools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .core import Tensor

type Tensors = Collection[Tensor]
type Lock = tuple[Tensors | None, Tensors] | Mutex  # (read set or None for all tensors, write set)

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 5e-5, 1e-3
_STALL_POLL_COUNT = 2000  # about two seconds. A count, unlike a clock, stops while the process is suspended.
_MAX_IDLE_CPU_SECONDS = 0.1  # in that time, for each waiting thread. Below it the process is idle.


class _Request(NamedTuple):
    """A lock that is on its thread's stack, but is not granted yet."""

    ticket: int
    stack_index: int
    lock: Lock


class ThreadState:
    def __init__(self) -> None:
        self.locks: tuple[Lock, ...] = ()
        self.write_set: set[Tensor] | None = None  # of the outermost open transaction
        self.open_transaction: object = None  # a weak reference to that transaction
        self.request: _Request | None = None
        self.has_blocked_others = False
        self.stalled_locks: tuple[Lock, ...] | None = None  # while `locks` is this object, it blocks nobody


class _Current(threading.local):
    def __init__(self) -> None:
        self.thread = ThreadState()
        threads.add(self.thread)
        self.exit_marker = marker = set[None]()  # freed with the thread's other local data
        weakref.finalize(marker, threads.discard, self.thread).atexit = False


threads: set[ThreadState] = set()  # the live threads that have accessed `current`
current = _Current()
_grant_lock, _next_ticket = threading.RLock(), itertools.count().__next__


class Mutex:
    """A reentrant lock for a short critical section. Unlike `threading.RLock`, it is never held at a fork."""

    def __enter__(self) -> None:
        acquire_lock(self)

    def __exit__(self, *exception_info: object) -> None:
        thread = current.thread
        thread.locks = thread.locks[:-1]


_FORK_LOCK = Mutex()  # conflicts with every other lock
NO_WRITES: Tensors = []  # its identity marks the locks of `call_with_read_lock`
READ_ALL_LOCK = (None, NO_WRITES)


def acquire_lock(lock: Lock) -> tuple[Lock, ...]:
    """Returns the previous stack. Assign it to `current.thread.locks` to release `lock`."""
    thread = current.thread
    outer_locks = thread.locks
    try:
        thread.locks = (*outer_locks, lock)
        if len(threads) > 1:
            wait_for_grant(thread)
    except BaseException:
        thread.locks = outer_locks
        raise
    return outer_locks


def _has_overlap(tensors: Tensors | None, write_set: Tensors) -> bool:
    return bool(write_set) and (tensors is None or not frozenset(tensors).isdisjoint(write_set))


def _are_conflicting(a: Lock, b: Lock) -> bool:
    if isinstance(a, Mutex) or isinstance(b, Mutex):
        return a is b or a is _FORK_LOCK or b is _FORK_LOCK
    return _has_overlap(a[0], b[1]) or _has_overlap(b[0], a[1]) or _has_overlap(a[1], b[1])


def has_conflict(thread: ThreadState) -> bool:
    lock = thread.locks[-1]
    for other in list(threads):
        if other is not thread:
            for other_lock in other.locks:
                if _are_conflicting(lock, other_lock):
                    return True
    return False


def _find_blockers(thread: ThreadState) -> Iterator[tuple[ThreadState, bool]]:
    """The threads that `thread` waits for, each with whether its lock is granted or only queued earlier."""
    if (request := thread.request) is None:
        return
    for other in list(threads):
        locks, other_request = other.locks, other.request
        if other is thread or locks is other.stalled_locks:
            continue
        for index, lock in enumerate(locks):
            if _are_conflicting(request.lock, lock):
                if other_request is None or other_request.stack_index != index:
                    yield other, True
                elif other_request.ticket < request.ticket:
                    yield other, False


def _is_waiting_for(waiter: ThreadState, holder: ThreadState, granted_only: bool) -> bool:
    """Whether the wait-for graph has a path from `waiter` to `holder`."""
    visited, stack = {waiter}, [waiter]
    while stack:
        for blocker, is_granted in _find_blockers(stack.pop()):
            if blocker not in visited and (is_granted or not granted_only):
                visited.add(blocker)
                stack.append(blocker)
    return holder in visited


def _try_grant(thread: ThreadState) -> list[ThreadState]:
    """Grant the request of `thread`, or return its blockers. One that would cause a deadlock is ignored."""
    with _grant_lock:
        blockers = [
            blocker
            for blocker, is_granted in _find_blockers(thread)
            if not _is_waiting_for(blocker, thread, granted_only=is_granted)
        ]
        if not blockers:
            thread.request = None
        for blocker in blockers:
            blocker.has_blocked_others |= any(lock is READ_ALL_LOCK for lock in blocker.locks)
        return blockers


def wait_for_grant(thread: ThreadState) -> None:
    """Block until the lock on top of the stack of `thread` is granted, in first-come, first-served order.

    It polls, so that a release needs no notification.
    """
    if not has_conflict(thread):
        return
    outer_request = thread.request  # a signal handler or a finaliser can run during a wait
    try:
        with _grant_lock:
            thread.request = _Request(_next_ticket(), len(thread.locks) - 1, thread.locks[-1])
        interval, poll_count, cpu_seconds = _MIN_POLL_SECONDS, 0, _get_other_threads_cpu_seconds()
        while blockers := _try_grant(thread):
            time.sleep(interval)
            interval, poll_count = min(2 * interval, _MAX_POLL_SECONDS), poll_count + 1
            if poll_count % _STALL_POLL_COUNT == 0:
                previous, cpu_seconds = cpu_seconds, _get_other_threads_cpu_seconds()
                _break_stall(blockers, cpu_seconds - previous)
    finally:
        thread.request = outer_request


def _get_other_threads_cpu_seconds() -> float:
    return time.process_time() - time.thread_time()


def _break_stall(blockers: list[ThreadState], cpu_seconds: float) -> None:
    """A holder that waits for this thread through a queue or a future is not in the wait-for graph."""
    holders = [blocker for blocker in blockers if blocker.request is None]
    waiter_count = sum(other.request is not None for other in list(threads))
    if holders and cpu_seconds < _MAX_IDLE_CPU_SECONDS * waiter_count:
        for holder in holders:
            holder.stalled_locks = holder.locks
        warnings.warn(
            "another thread has been blocked for 2 seconds in the middle of a step, so this thread continues "
            "without waiting for the end of that step. If the step waits for threads that use its tensors, "
            "move that code out of the function given to jit, grad or train.",
            RuntimeWarning,
            stacklevel=2,
        )


def _lock_before_fork() -> None:
    acquire_lock(_FORK_LOCK)


def _unlock_after_fork() -> None:
    thread = current.thread
    thread.locks = tuple(lock for lock in thread.locks if lock is not _FORK_LOCK)


def _reset_in_child() -> None:
    global _grant_lock
    _grant_lock = threading.RLock()
    threads.intersection_update([current.thread])
    _unlock_after_fork()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_lock_before_fork, after_in_parent=_unlock_after_fork, after_in_child=_reset_in_child
    )
