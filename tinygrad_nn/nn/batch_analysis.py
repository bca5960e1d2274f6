"""Decides whether a function may run on chunks of a batch. Without a proof, it gets the whole batch."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ..autograd.arrays import Shape
from ..autograd.context import override_context
from ..autograd.core import Tensor, as_tensor
from ..autograd.tree_util import tree_leaves
from ..introspection import GuardError, Monitor, is_from_signal_handler
from ..introspection.structure import Key, StructureGuard, build_replica, get_structure
from ..ir.base_tracer import TraceError
from ..ir.sample_independence import BatchTrace, is_batch_mean, is_per_sample
from ..ir.shape_tracer import InputType, ShapeTracer, get_input_type
from .tables import Table

_MAX_CACHE_ENTRIES = 32

type _Property = Callable[[BatchTrace, BatchTrace], bool]
type _InputTypes = tuple[InputType, ...]
type _TraceFunction = Callable[[_InputTypes], BatchTrace]
type _Query = tuple[Any, ...]  # an analysis, and its arguments after the `_TraceFunction`


class _CacheEntry(NamedTuple):
    result: Any
    guard: Callable[[], bool] | None  # None if `result` cannot be reused


class BatchAnalysis:
    """Proofs about `function(*batch)` in eval mode, each cached until the Python state that it read changes.

    Only the row shapes and dtypes of `tables` are used. `slices` must cover the batch, without overlap.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._cache: dict[_Query, _CacheEntry] = {}

    def is_per_sample(self, tables: Sequence[Table], slices: Sequence[slice]) -> bool:
        """Whether the outputs for `slices`, concatenated, are the outputs for the whole batch."""
        return self._prove(is_per_sample, tables, slices)

    def is_batch_mean(self, tables: Sequence[Table], slices: Sequence[slice]) -> bool:
        """Whether the size-weighted mean of the outputs for `slices` is the output for the whole batch."""
        return self._prove(is_batch_mean, tables, slices)

    def infer_output_shapes(self, tables: Sequence[Table], batch_size: int) -> list[Shape] | None:
        """The shapes of the outputs, or None if the function cannot be traced."""
        shapes: list[Shape] | None = self._run_cached((_infer_shapes, _get_input_types(tables, batch_size)))
        return shapes

    def _prove(self, holds: _Property, tables: Sequence[Table], slices: Sequence[slice]) -> bool:
        sizes = [slices[-1].stop, *sorted({rows.stop - rows.start for rows in slices})]
        input_types = [_get_input_types(tables, size) for size in sizes]
        return bool(self._run_cached((_compare_traces, holds, *input_types)))

    def _run_cached(self, query: _Query) -> Any:
        if (entry := self._cache.get(query)) and entry.guard and entry.guard():
            return entry.result
        structure = get_structure(self.function)
        if structure and (result := _analyze_replica(structure.key, query)) is not None:
            entry = _CacheEntry(result, StructureGuard(structure).compile())
        else:
            entry = _analyze_function(self.function, query)
        if entry.guard is not None:
            if len(self._cache) >= _MAX_CACHE_ENTRIES:
                self._cache.clear()
            self._cache[query] = entry
        return entry.result


@lru_cache(maxsize=_MAX_CACHE_ENTRIES)
def _analyze_replica(key: Key, query: _Query) -> Any:
    """The result for all models of one structure."""
    return _analyze_function(build_replica(key), query).result


def _analyze_function(function: Callable[..., Any], query: _Query) -> _CacheEntry:
    analyze, *arguments = query
    monitor = Monitor(abort=True)
    monitor.add_root(function, "the model")
    try:
        result = analyze(partial(_trace_function, function, monitor), *arguments)
    except (GuardError, TraceError, Exception) as error:
        if is_from_signal_handler(error):
            raise
        result = None  # if the model also fails on the whole batch, the unchunked call raises that error
        if isinstance(error, GuardError) and error.is_transient:
            return _CacheEntry(None, None)
    return _CacheEntry(result, monitor.compile_guard())


def _infer_shapes(trace_function: _TraceFunction, input_types: _InputTypes) -> list[Shape]:
    trace = trace_function(input_types).trace
    return [trace.ops[value_id].shape for value_id in trace.outputs]


def _compare_traces(
    trace_function: _TraceFunction, holds: _Property, batch_types: _InputTypes, *chunk_types: _InputTypes
) -> bool:
    full = trace_function(batch_types)
    return all(holds(full, trace_function(input_types)) for input_types in chunk_types)


def _trace_function(function: Callable[..., Any], monitor: Monitor, input_types: _InputTypes) -> BatchTrace:
    tracer, inputs = ShapeTracer(), [input_type.make_input() for input_type in input_types]
    for index, x in enumerate(inputs):
        tracer.add_input(x if isinstance(x, Tensor) else x.tensor, index)
    with override_context(tracer=tracer, grad_enabled=False, inference_mode=True, in_jit=True):
        outputs = tree_leaves(monitor.run(function, *inputs))
        return BatchTrace(tracer.finish([as_tensor(output) for output in outputs]), input_types[0].shape[0])


def _get_input_types(tables: Sequence[Table], batch_size: int) -> _InputTypes:
    return tuple([get_input_type(table, batch_size) for table in tables])
