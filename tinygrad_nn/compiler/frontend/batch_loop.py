"""Calls a function on consecutive batches. Once compiled, many calls run in one multi-step launch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...autograd.arrays import Array
from ...autograd.context import context
from ...autograd.core import Node, Value, wrap
from ...ops.sparse import SparseRows
from ..runtime.blas import limit_blas_threads
from .function_compiler import FunctionCompiler
from .policy import CompileRequest

if TYPE_CHECKING:
    from ..backend import Batching
    from .multi_step import MultiStepLauncher
    from .specialization import Specialization


def select_rows(table: Any, rows: slice | Array) -> Value:
    """`table[rows]` as a model's input. A slice is a view, so the result must not outlive the call."""
    return wrap(Node(table[rows])) if isinstance(table, np.ndarray) else SparseRows(table[rows])


class Batches(NamedTuple):
    """Call k gets the rows `order[starts[k] : starts[k] + sizes[k]]` of each table."""

    tables: Sequence[Any]  # NumPy arrays, or SciPy's CSR arrays
    order: Array
    starts: Array
    sizes: Array
    is_consecutive: bool  # `order` is 0, 1, 2, ..., so a batch is a view
    validation_call: ValidationCall | None = None  # runs wherever `sizes` is 0

    def truncate(self, call_count: int) -> Batches:
        return self._replace(starts=self.starts[:call_count], sizes=self.sizes[:call_count])

    def get_batch(self, step: int) -> list[Value]:
        rows = slice(self.starts[step], self.starts[step] + self.sizes[step])
        return [
            select_rows(table, rows if self.is_consecutive else self.order[rows]) for table in self.tables
        ]

    def get_validation_call(self) -> ValidationCall:
        assert self.validation_call
        return self.validation_call


class ValidationCall(NamedTuple):
    """A call of `loop`'s function between the steps of another loop. Both functions return a Python float."""

    loop: BatchLoop
    batches: Batches  # exactly one batch
    row_count: int
    expected_call_count: int

    def run(self) -> Iterator[Sequence[Any]]:
        request = CompileRequest(self.expected_call_count)
        return self.loop.run(self.batches, self.row_count, request, reuse_full_batch=False)

    def can_run_natively(self) -> bool:
        """Whether the call can be part of a multi-step launch."""
        return self.get_specialization() is not None

    def get_specialization(self) -> Specialization | None:
        """The call's compiled code, if it is valid and changes no state."""
        compiler = self.loop._compiler
        latest = compiler.latest
        if latest is None or compiler.backend != "native" or latest.bindings.changes_state:
            return None
        if latest.plan.outputs[0].dtype != float:
            return None
        entry = compiler.cache.entries.get((int(self.batches.sizes[0]), False, _get_signature(self.batches)))
        is_valid = (
            entry
            and latest in entry.specializations
            and latest.check_guard()
            and latest.bindings.load_state()
        )
        return latest if is_valid and _are_tables_readable(self.batches.tables, self.row_count) else None


def _get_layout(table: Any) -> tuple[Any, ...]:
    """What compiled code assumes of `table`: its strides, or if it is sparse the dtypes of its arrays."""
    if isinstance(table, np.ndarray):
        return tuple(table.strides)
    return table.data.dtype, table.indices.dtype, table.indptr.dtype


def _get_signature(batches: Batches) -> tuple[Any, ...]:
    table_signatures = [(table.shape[1:], table.dtype, _get_layout(table)) for table in batches.tables]
    return context.grad_enabled, context.inference_mode, *table_signatures


def _are_tables_readable(tables: Sequence[Any], row_count: int) -> bool:
    return all(_is_table_readable(table, row_count) for table in tables)


def _is_table_readable(table: Any, row_count: int) -> bool:
    """Whether compiled code can read `table` within bounds. A callback may have resized it."""
    if isinstance(table, np.ndarray):
        return len(table) == row_count
    data, indices, indptr = arrays = table.data, table.indices, table.indptr
    is_consistent = len(indptr) == row_count + 1 and indptr[-1] <= len(data) == len(indices)
    return bool(is_consistent) and all(array.flags.c_contiguous for array in arrays)


class BatchLoop:
    """`function(*batch)` must return one number or one array. An instance is not thread-safe."""

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        self._compiler = FunctionCompiler(function, backend)
        self._launcher: MultiStepLauncher | None = None
        self._max_batch_size = 0  # at the last capture

    @property
    def backend(self) -> str:
        """How the last call ran: "native" or "numpy"."""
        return self._compiler.backend

    @property
    def backend_reason(self) -> str:
        return self._compiler.backend_reason

    @property
    def signature_count(self) -> int:
        return len(self._compiler.cache.entries)

    def run(
        self, batches: Batches, row_count: int, request: CompileRequest, reuse_full_batch: bool = True
    ) -> Iterator[Sequence[Any]]:
        """Yield the results in order, in chunks. A chunk is valid until the next one is requested.

        Each table has `row_count` rows. `request.expected_call_count` includes these calls. With
        `reuse_full_batch`, a batch of all the rows is packed only at the first step of a launch.
        """
        compiler, step, step_count = self._compiler, 0, len(batches.sizes)
        if context.in_jit or context.differentiating or context.tracer:
            yield from self._run_nested(batches)
            return
        if compiler.latest is None:
            compiler.policy.estimate_from_request(request)
        signature = _get_signature(batches)
        can_compile = compiler.policy.backend != "numpy" and _are_tables_readable(batches.tables, row_count)
        while step < step_count:
            size = int(batches.sizes[step])
            if not size:
                validation_call = batches.get_validation_call()
                with limit_blas_threads(compiler.backend == "native" != validation_call.loop.backend):
                    (results,) = validation_call.run()
                step += 1
                yield results
                continue
            is_full_batch = reuse_full_batch and size == row_count
            entry = compiler.cache.get_or_add_entry((size, is_full_batch, signature))
            for specialization in entry.specializations if can_compile else ():
                if specialization.check_guard():
                    find_compatible = partial(
                        self._find_compatible, specialization, batches, row_count, signature
                    )
                    results, attempted_count = self._get_launcher().launch(
                        specialization, find_compatible, batches, step, max(self._max_batch_size, size)
                    )
                    if attempted_count:
                        break
            else:
                results, attempted_count = (), 0
            if len(results):
                compiler.record_native_calls(specialization, len(results))
                step += len(results)
                yield results
            has_failed = len(results) < attempted_count
            if attempted_count and (not has_failed or not batches.sizes[step]):
                continue
            batch, total_count = batches.get_batch(step), request.expected_call_count
            remaining_count = total_count and max(total_count - entry.call_count, 1)
            if has_failed or not can_compile or not compiler.policy.should_capture(entry, remaining_count):
                with limit_blas_threads(compiler.backend == "native"):  # such as a short last batch
                    result = compiler.call_eagerly(batch, {}, compiler.get_fallback_reason(entry))
            else:
                self._max_batch_size = int(batches.sizes.max())
                make_batching = partial(self._make_batching, batches, size, is_full_batch)
                compiled, result, _ = compiler.capture_call(entry, batch, {}, remaining_count, make_batching)
                if compiled:
                    compiler.cache.add_specialization(entry, compiled)
                    continue
            step += 1
            yield [result]

    def reset_policy(self) -> None:
        """Start a new run: keep the compiled code and the call counts, and clear budget and rejections."""
        self._compiler.policy.reset(self._compiler.cache.entries.values())

    def stop_workers(self) -> None:
        """Stop the worker threads now, rather than at their idle timeout."""
        if self._launcher:
            self._launcher.stop_workers()

    def release_tables(self) -> None:
        if self._launcher:
            self._launcher.release_tables()

    def _run_nested(self, batches: Batches) -> Iterator[Sequence[Any]]:
        """Inside `jit` or a transform, the calls belong to the enclosing function."""
        for step, size in enumerate(batches.sizes):
            if size:
                yield [self._compiler.function(*batches.get_batch(step))]
            else:
                yield from batches.get_validation_call().run()

    def _find_compatible(
        self, specialization: Specialization, batches: Batches, row_count: int, signature: Any, size: int
    ) -> Specialization | None:
        """The code for batches of `size` that can share a launch with `specialization`."""
        if not size:
            return batches.get_validation_call().get_specialization()
        entry = self._compiler.cache.entries.get((size, size == row_count, signature))
        for candidate in entry.specializations if entry else ():
            if candidate.state_signature == specialization.state_signature and candidate.check_guard():
                return candidate
        return None

    def _make_batching(self, batches: Batches, size: int, is_full_batch: bool) -> Batching:
        from ..backend import Batching

        return Batching(tuple(map(_get_layout, batches.tables)), size, self._max_batch_size, is_full_batch)

    def _get_launcher(self) -> MultiStepLauncher:
        if self._launcher is None:
            from .multi_step import MultiStepLauncher  # imported late, since it needs llvmlite

            self._launcher = MultiStepLauncher()
        return self._launcher
