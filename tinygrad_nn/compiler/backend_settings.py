"""Overrides for testing and debugging the back end. They apply to the current thread or task."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .codegen.target import Target
from .passes.cost_model import Thresholds


class BackendSettings(NamedTuple):
    target: Target | None = None  # replaces the host CPU and TINYGRAD_NN_CPU
    thresholds: Thresholds = Thresholds()
    thread_count: int | None = None  # replaces the number of available CPUs, and may exceed it
    force_parallel: bool = False  # use the workers even if a serial run is measured to be faster
    on_launch: Callable[[Any, int], None] | None = None  # gets (executor, step_count) after `Executor.run`


_settings = ContextVar("backend_settings", default=BackendSettings())  # noqa: B039  (it is immutable)
get_settings = _settings.get


def override_settings(**overrides: Any) -> AbstractContextManager[Any]:
    """Replace the named fields of `BackendSettings` for the duration of a `with` block."""
    return _settings.set(get_settings()._replace(**overrides))
