"""When to compile. Shapes and call counts decide, never a clock or a cache, so one seed gives one result."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ...autograd.core import Tensor
from ...autograd.state import peek_value
from ...introspection import GuardError
from ...ir.loop import count_op_evaluations
from ...ir.trace import Trace
from .cache import CacheEntry

if TYPE_CHECKING:
    from .capture import CapturedGraph
    from .function_compiler import FunctionCompiler

BACKENDS = ("auto", "native", "numpy")

_EAGER_SECONDS_PER_OP = 3e-6
_EAGER_SECONDS_PER_ELEMENT = 1e-9
_EAGER_SECONDS_PER_STEP = 4e-4
_EAGER_SECONDS_PER_WEIGHT_USE = 1.2e-10
_COLD_COMPILE_SECONDS = 0.08  # with no kernel cached. A shorter training run is faster on NumPy.
_COLD_COMPILE_FACTOR = 5  # over `settings.compile_seconds`, which assumes cached kernels
_REMAINING_COST_FRACTION = 0.75  # of the compile cost, once the capture is done
_LARGE_STATE_BYTES = 2**24
_MIN_LARGE_STATE_CALLS = 24
_MAX_STABLE_SIGNATURES = 4  # with more, shapes are assumed to keep changing
_MAX_TRUSTED_FORECASTS = 3  # compilations of one entry, after which `expected_call_count` is ignored
_BACKOFF_FACTOR = 4


@dataclass(slots=True)
class CompileSettings:
    """The process-wide parameters of the policy, and its hooks. Set them before creating a function."""

    auto_backend: str = "auto"  # the backend that a request for "auto" gets
    min_call_count: int = 8  # the lower bound of every break-even count
    compile_seconds: float = 0.04
    compile_seconds_per_op: float = 1e-4
    capture_cost: int = 10  # in eager calls
    budget_per_eager_call: float = 0.08  # the fraction of eager time that unamortised compilation may take
    on_capture: Callable[[FunctionCompiler], object] | None = None  # called before each capture
    on_compile: Callable[[FunctionCompiler], object] | None = None  # called after each compilation


settings = CompileSettings()


class CompileRequest(NamedTuple):
    """What a caller knows of its calls. `parameters` gives a cost estimate before anything is traced."""

    expected_call_count: float = 0  # 0 if unknown
    parameters: Sequence[Tensor] = ()
    uses_per_weight: int = 0  # in one call: the batch size times the positions in a sample


def forecast_call_count(call_count: int, earlier_call_count: int = 0) -> int:
    """The `expected_call_count` for a run of `call_count` calls. A short run predicts nothing.

    Consecutive runs share their compiled code, so `earlier_call_count` counts towards a longer run.
    """
    return call_count + earlier_call_count if call_count >= settings.min_call_count else 0


def estimate_eager_seconds(trace: Trace) -> float:
    element_count = sum(math.prod(op.shape) for op in trace.ops if op.inputs)
    op_count = 1 + count_op_evaluations(trace.ops)
    return _EAGER_SECONDS_PER_OP * op_count + _EAGER_SECONDS_PER_ELEMENT * element_count


def _estimate_break_even_count(compile_seconds: float, eager_seconds: float) -> int:
    """The number of eager calls that take as long as one compilation."""
    return max(settings.min_call_count, math.ceil(compile_seconds / eager_seconds))


class CompilePolicy:
    """Decides for one function, at three stages: `should_capture`, `should_trace` and `should_compile`."""

    def __init__(self, backend: str) -> None:
        if backend not in BACKENDS:
            raise ValueError(f'backend must be "auto", "native" or "numpy", got {backend!r}.')
        self.backend = settings.auto_backend if backend == "auto" else backend
        self.compile_budget = 0.0  # in eager calls: the time that compiled code has saved, less its cost
        self._min_call_count = settings.min_call_count  # before any capture
        self._last_break_even_count = settings.min_call_count  # the estimate for an untraced signature

    def estimate_from_request(self, request: CompileRequest) -> None:
        """Estimate a training step's break-even count, since even a capture would slow a shorter run."""
        if self.backend == "auto" and request.parameters:
            weight_count = sum(peek_value(parameter).size for parameter in request.parameters)
            weight_uses = weight_count * request.uses_per_weight
            eager_seconds = _EAGER_SECONDS_PER_STEP + _EAGER_SECONDS_PER_WEIGHT_USE * weight_uses
            self._min_call_count = _estimate_break_even_count(_COLD_COMPILE_SECONDS, eager_seconds)

    def estimate_from_loops(self, op_count: int) -> None:
        """An eager call's loops have evaluated `op_count` ops, which its weights do not reveal."""
        break_even_count = _estimate_break_even_count(_COLD_COMPILE_SECONDS, _EAGER_SECONDS_PER_OP * op_count)
        self._min_call_count = min(self._min_call_count, break_even_count)

    def should_capture(self, entry: CacheEntry, expected_call_count: float) -> bool:
        """Count a call that has no compiled code. `expected_call_count` more with its signature follow."""
        entry.call_count += 1
        if self.backend != "auto":
            return self.backend == "native"
        if entry.compile_count >= _MAX_TRUSTED_FORECASTS or entry.rejection_count:
            expected_call_count = 0
        entry.break_even_count = entry.min_call_count or max(
            self._min_call_count, 0 if expected_call_count else self._last_break_even_count
        )
        is_amortised = entry.call_count + expected_call_count >= entry.break_even_count
        return is_amortised and self.compile_budget + expected_call_count >= 0

    def should_trace(self, entry: CacheEntry, state_bytes: int, expected_call_count: float) -> bool:
        """Decide after a monitored capture's first run, which finds the size of the state.

        With large weights, matrix products dominate. NumPy does those well, and such a capture repeats them.
        """
        is_large = state_bytes > _LARGE_STATE_BYTES and settings.min_call_count < _MIN_LARGE_STATE_CALLS
        if self.backend == "auto" and is_large:
            entry.min_call_count = _MIN_LARGE_STATE_CALLS
            return entry.call_count + expected_call_count >= _MIN_LARGE_STATE_CALLS
        return True

    def should_compile(self, entry: CacheEntry, graph: CapturedGraph, expected_call_count: float) -> bool:
        """Decide from the trace. Raises `GuardError` if no call count would amortise the compilation."""
        eager_seconds, guard = graph.eager_seconds, graph.guard
        compile_seconds = settings.compile_seconds + settings.compile_seconds_per_op * len(graph.trace.ops)
        break_even_count = _estimate_break_even_count(compile_seconds, eager_seconds)
        entry.min_call_count = self._last_break_even_count = break_even_count
        if self.backend != "auto":
            return True
        if guard.seconds > eager_seconds:
            subject = guard.get_costliest_subject()
            reason = f"checking {subject.name} for changes would take longer than running the Python"
            raise GuardError(reason, "Pass the part that it needs as an argument.", subject.location)
        fraction = _REMAINING_COST_FRACTION if expected_call_count else 1
        return entry.call_count + expected_call_count >= break_even_count * fraction

    def charge_recapture(self) -> None:
        self.compile_budget -= settings.capture_cost

    def charge_compilation(self, entry: CacheEntry, signature_count: int, expected_call_count: float) -> None:
        shapes_keep_changing = not expected_call_count and signature_count > _MAX_STABLE_SIGNATURES
        self.compile_budget -= entry.min_call_count * (_COLD_COMPILE_FACTOR if shapes_keep_changing else 1)

    def schedule_retry(self, entry: CacheEntry, is_transient: bool) -> None:
        """The cause of a rejection may disappear, so the capture is repeated with exponential backoff."""
        entry.rejection_count += 1
        if is_transient:
            entry.min_call_count = entry.call_count + 1
        else:
            entry.min_call_count = _BACKOFF_FACTOR * max(entry.call_count, 2 * settings.capture_cost)

    def reset(self, entries: Iterable[CacheEntry]) -> None:
        """Clear the budget and the rejections. Compiled code and call counts remain."""
        self.compile_budget = 0.0
        for entry in entries:
            if entry.rejection_count:
                entry.min_call_count, entry.fallback_reason = 0, None
            entry.compile_count, entry.rejection_count = 0, 0
