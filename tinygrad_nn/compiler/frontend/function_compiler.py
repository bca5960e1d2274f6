"""Takes one function from eager calls to compiled code: capture, compile, or fall back with a reason."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ...autograd.context import context, override_context
from ...autograd.transactions import restore_nodes, transaction
from ...introspection import GuardError, SourceLocation, is_from_signal_handler
from ...introspection.classes import PACKAGE_DIRECTORY
from ...introspection.errors import HandledExceptionError
from ..runtime.blas import limit_blas_threads
from .abstract_capture import capture_abstractly
from .cache import CacheEntry, CompileCache
from .capture import Capture, CapturedGraph
from .fallback_reasons import describe_call_count, describe_failed_guard
from .policy import CompilePolicy, settings

if TYPE_CHECKING:
    from ..backend import Batching
    from .specialization import Specialization

_MAX_OPS = 150_000

type BatchingFactory = Callable[[], Batching] | None  # lazy, since `Batching` needs llvmlite


class CaptureOutcome(NamedTuple):
    """With a `specialization`, the call has been undone. Without one, it ran eagerly and gave `result`."""

    specialization: Specialization | None
    result: Any
    static_inputs: dict[int, str]


class FunctionCompiler:
    """`backend` and `backend_reason` say how the last call of `function` ran, and why."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: str,
        keeps_graphs: bool = False,
        should_warn: bool = False,
    ) -> None:
        self.function = function
        self.policy = CompilePolicy(backend)
        self.cache = CompileCache()
        self.keeps_graphs = keeps_graphs  # whether a call stays eager if its result has a graph
        self.should_warn = should_warn  # once, if the function cannot be compiled
        self.backend = "numpy"
        self.backend_reason = (
            'backend="numpy" was requested' if backend == "numpy" else "it has not been called"
        )
        self.latest: Specialization | None = None  # the compiled code that ran last

    def record_native_calls(self, specialization: Specialization, call_count: int) -> None:
        self.policy.compile_budget += call_count
        self.backend, self.backend_reason, self.latest = (
            "native",
            "it was traced and compiled",
            specialization,
        )

    def call_eagerly(self, args: Any, kwargs: Any, reason: str | None) -> Any:
        self.backend = "numpy"
        self.backend_reason = reason or self.backend_reason
        self.policy.compile_budget += settings.budget_per_eager_call
        context.in_jit, context.may_compile = True, self.policy.backend != "numpy"
        loop_op_count = context.loop_op_count
        try:
            with transaction(undo_on=KeyboardInterrupt):
                return self.function(*args, **kwargs)
        finally:
            context.in_jit, context.may_compile = False, True
            if context.loop_op_count != loop_op_count:
                self.policy.estimate_from_loops(context.loop_op_count - loop_op_count)

    def get_fallback_reason(self, entry: CacheEntry) -> str:
        if entry.specializations and not entry.rejection_count and entry.call_count == 1:
            entry.fallback_reason = describe_failed_guard(entry.specializations[0].graph.guard)
        break_even_count = max(entry.break_even_count, entry.min_call_count)
        return entry.fallback_reason or describe_call_count(entry.call_count, break_even_count)

    def warn_once(self, reason: str) -> None:
        if self.should_warn:
            self.should_warn, name = False, getattr(self.function, "__name__", "this function")
            message = f"jit cannot compile {name}, so it runs as plain Python. {reason}"
            warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))

    def capture_call(
        self,
        entry: CacheEntry,
        args: Any,
        kwargs: Any,
        expected_call_count: float,
        make_batching: BatchingFactory = None,
    ) -> CaptureOutcome:
        """Capture the call, and compile it if the policy agrees. The caller adds the code to the cache."""
        if settings.on_capture:
            settings.on_capture(self)
        if entry.rejection_count or self.latest:
            self.policy.charge_recapture()
        outcome = None
        if make_batching and (graph := capture_abstractly(self.function, args)):
            with suppress(GuardError):  # `_capture_with_monitor` repeats and reports the rejection
                compiled = self._compile_if_amortised(entry, graph, expected_call_count, make_batching, None)
                result = None if compiled else self.call_eagerly(args, {}, self.get_fallback_reason(entry))
                outcome = CaptureOutcome(compiled, result, {})
        outcome = outcome or self._capture_with_monitor(
            entry, args, kwargs, expected_call_count, make_batching
        )
        if outcome.specialization is None:
            return outcome
        entry.fallback_reason, entry.call_count, entry.rejection_count = None, 0, 0
        entry.compile_count += 1
        if settings.on_compile:
            settings.on_compile(self)
        return outcome

    def _capture_with_monitor(
        self,
        entry: CacheEntry,
        args: Any,
        kwargs: Any,
        expected_call_count: float,
        make_batching: BatchingFactory,
    ) -> CaptureOutcome:
        capture, specialization = Capture(self.function, args, kwargs), None
        # One transaction spans the capture, so no other thread sees the step that is undone.
        with transaction(undo_on=KeyboardInterrupt) as journal:
            try:
                specialization = self._capture_and_compile(entry, capture, expected_call_count, make_batching)
            except GuardError as error:
                self._handle_rejection(entry, capture, error.with_traceback(None), journal)
        if specialization is None:
            self.backend, self.backend_reason = "numpy", self.get_fallback_reason(entry)
            return CaptureOutcome(None, capture.result, capture.static_inputs)
        return CaptureOutcome(specialization, None, capture.static_inputs)

    def _capture_and_compile(
        self, entry: CacheEntry, capture: Capture, expected_call_count: float, make_batching: BatchingFactory
    ) -> Specialization | None:
        policy, has_result = self.policy, False
        try:
            with limit_blas_threads(bool(expected_call_count)), override_context(in_jit=True):
                capture.run_eagerly()
                has_result, entry.fallback_reason = True, None
                if self.keeps_graphs:
                    capture.require_no_graph()
                if not policy.should_trace(entry, capture.state_bytes, expected_call_count):
                    return None
                graph = capture.trace_call()
            location = capture.monitor.location
            specialization = self._compile_if_amortised(
                entry, graph, expected_call_count, make_batching, location
            )
            if specialization:
                capture.undo_call()
            return specialization
        except GuardError:
            raise
        except BaseException as error:
            if has_result or isinstance(error, KeyboardInterrupt):  # the caller will not get the result
                capture.undo_call()
            raise

    def _compile_if_amortised(
        self,
        entry: CacheEntry,
        graph: CapturedGraph,
        expected_call_count: float,
        make_batching: BatchingFactory,
        location: SourceLocation | None,
    ) -> Specialization | None:
        if (op_count := len(graph.trace.ops)) > _MAX_OPS:
            reason = f"the graph is too large to compile quickly ({op_count:,} ops)"
            raise GuardError(reason, "Use shorter sequences or fewer steps per call.", location)
        if not self.policy.should_compile(entry, graph, expected_call_count):
            return None
        self.policy.charge_compilation(entry, len(self.cache.entries), expected_call_count)
        return _compile_graph(graph, make_batching, location)

    def _handle_rejection(self, entry: CacheEntry, capture: Capture, error: GuardError, journal: Any) -> None:
        is_transient = error.is_transient and not entry.rejection_count
        is_permanent = not is_transient and not isinstance(error, HandledExceptionError)
        self.policy.schedule_retry(entry, is_transient)
        if self.policy.backend == "native" and is_permanent:
            restore_nodes(journal)  # the monitor has taken no snapshots since the error
            capture.undo_call()
            raise make_compile_error(error) from None
        entry.fallback_reason = str(error)
        if is_permanent:
            self.warn_once(entry.fallback_reason)


def _compile_graph(
    graph: CapturedGraph, make_batching: BatchingFactory, location: SourceLocation | None
) -> Specialization:
    try:
        from ..backend import UnsupportedOpError
        from .specialization import Specialization
    except (ImportError, OSError) as error:  # OSError: llvmlite's shared library does not load
        if is_from_signal_handler(error):
            raise
        reason = f"llvmlite cannot be loaded ({error})"
        raise GuardError(reason, "Install it, if it has a wheel for this platform.", None) from None
    try:
        return Specialization(graph, make_batching() if make_batching else None)
    except UnsupportedOpError as error:
        raise GuardError(str(error), "Compute that part outside, or with other ops.", location) from None


def make_compile_error(reason: object) -> RuntimeError:
    return RuntimeError(f'this cannot be compiled: {reason} Or pass backend="auto" to run it on NumPy.')
