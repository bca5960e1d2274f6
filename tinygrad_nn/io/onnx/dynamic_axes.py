"""Selects the axes that a file leaves dynamic, and proves that one symbolic trace is valid along them."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from ...autograd.arrays import Array
from ...autograd.core import Tensor
from ...introspection import Monitor, is_from_signal_handler
from ...ir.export_tracer import ExportTracer
from ...ir.shape_tracer import make_placeholder
from .errors import ExportError
from .graph_builder import name_values
from .sizes import Axis, Point, evaluate_size, get_axes
from .symbolic_trace import SymbolicTrace, TraceMerger
from .tracing import run_model, trace_model

type DynamicAxes = Mapping[str, Mapping[int, str]]  # input name -> axis index -> axis name

_BATCH_NAME = "batch"
_MAX_TRACED_BATCH_SIZE = 1024
_MAX_INFERRED_AXES = 3
_MAX_CANDIDATES = 64
_MAX_PERIOD = 256


def build_symbolic_trace(
    model: Callable[..., Any],
    example: Sequence[Array],
    dynamic_batch: bool | None,
    dynamic_axes: DynamicAxes | None,
) -> SymbolicTrace:
    batch = Axis(_BATCH_NAME, tuple([(index, 0) for index in range(len(example))]))
    axes = [batch] * (dynamic_batch is not False) + _parse_axes(dynamic_axes or {}, example)
    prover = _Prover(model, example, batch, [axis for axis in axes if axis is not batch or dynamic_batch])
    symbolic_trace = prover.prove(axes)
    if dynamic_axes is not None:
        return symbolic_trace
    inferred: list[Axis] = []
    for locations in itertools.islice(_iter_candidates(example), _MAX_CANDIDATES):
        is_free = all(set(locations).isdisjoint(axis.locations) for axis in inferred)
        if is_free and len(inferred) < _MAX_INFERRED_AXES:
            axis = Axis(f"length_{len(inferred)}" if inferred else "length", locations)
            with suppress(ExportError):  # the axis stays fixed
                symbolic_trace = prover.prove([*axes, *inferred, axis])
                inferred.append(axis)
    return symbolic_trace


def _parse_axes(dynamic_axes: DynamicAxes, example: Sequence[Array]) -> list[Axis]:
    input_indices = name_values("input", range(len(example)))
    usage = f'dynamic_axes must map names in {list(input_indices)} to dicts such as {{1: "time"}}'
    if not isinstance(dynamic_axes, Mapping):
        raise TypeError(f"export_onnx: {usage}, got {dynamic_axes!r}.")
    locations: dict[str, list[tuple[int, int]]] = {}
    for input_name, names in dynamic_axes.items():
        if input_name not in input_indices or not isinstance(names, Mapping):
            raise ValueError(f"export_onnx: {usage}, got {input_name!r}: {names!r}.")
        index = input_indices[input_name]
        for axis, name in names.items():
            if (
                axis not in range(1, example[index].ndim)
                or not isinstance(name, str)
                or name in ("", _BATCH_NAME)
            ):
                raise ValueError(
                    f"export_onnx: dynamic_axes must name axes from 1 to {example[index].ndim - 1} of "
                    f"{input_name}, got {axis!r}: {name!r}. For the batch axis, use dynamic_batch."
                )
            locations.setdefault(name, []).append((index, int(axis)))
    for name, items in locations.items():
        if len(lengths := {example[index].shape[axis] for index, axis in items}) > 1:
            raise ValueError(
                f"export_onnx: the axes named {name!r} have lengths {sorted(lengths)} in example_input. "
                "Give them different names in dynamic_axes."
            )
    return [Axis(name, tuple(items)) for name, items in locations.items()]


def _iter_candidates(example: Sequence[Array]) -> Iterator[tuple[tuple[int, int], ...]]:
    """The sets of equally long axes, smallest first. An axis of length 1 may broadcast, so it is fixed."""
    groups: dict[int, list[tuple[int, int]]] = {}
    for index, x in enumerate(example):
        for axis in range(1, x.ndim):
            if x.shape[axis] > 1:
                groups.setdefault(x.shape[axis], []).append((index, axis))
    for count in range(1, max(map(len, groups.values()), default=0) + 1):
        for group in groups.values():
            yield from itertools.combinations(group, count)


@contextmanager
def _reject_errors(point: Point) -> Iterator[None]:
    """The model accepts the example, so an error at `point` means that it needs other lengths."""
    try:
        yield
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        lengths = ", ".join(f"{axis}={length}" for axis, length in point.items())
        raise ExportError(
            "it fails at another batch size or length. The first axis of each input must be the batch. If "
            "the forward pass fixes its length, pass dynamic_batch=False. Leave any other fixed axis out of "
            f"dynamic_axes. At {lengths}: {error}"
        ) from None


class _Prover:
    """For `declared_axes`, the user states that their lengths only reach shapes."""

    def __init__(
        self, model: Callable[..., Any], example: Sequence[Array], batch: Axis, declared_axes: Sequence[Axis]
    ) -> None:
        self._model, self._example, self._batch, self._declared_axes = model, example, batch, declared_axes
        # An error for the example's shapes or values is raised as it is.
        self._divisors = [divisor for _, divisor in trace_model(model, self._make_placeholders({})).quotients]
        run_model(model, example)

    def prove(self, axes: Sequence[Axis]) -> SymbolicTrace:
        """The trace in which `axes` are dynamic. Raises `ExportError` if there is none."""
        monitored_axes = set(axes).difference(self._declared_axes)
        monitors: list[Monitor] = []

        def trace_at(point: Point) -> ExportTracer:
            model = self._model
            if monitored_axes:
                monitors.append(Monitor(abort=False, allow_stores=True))
                monitors[-1].add_root(model, "the model")
                model = partial(monitors[-1].run, model)
            with _reject_errors(point):
                return trace_model(model, self._make_placeholders(point))

        merger = TraceMerger({axis: self._choose_range(axis) for axis in axes}, trace_at)
        symbolic_trace = merger.merge()
        self._require_valid_bounds(symbolic_trace, axes)
        _require_no_length_reads(monitors, merger, monitored_axes)
        for axis in axes:
            for point in itertools.islice(self._iter_short_points(symbolic_trace, axes, axis), 2):
                self._check_point(symbolic_trace, axis, point)
        return symbolic_trace

    def _get_example_point(self, axes: Sequence[Axis]) -> dict[Axis, int]:
        return {axis: self._example[index].shape[k] for axis in axes for index, k in axis.locations}

    def _get_shapes(self, point: Point) -> list[list[int]]:
        shapes = [list(x.shape) for x in self._example]
        for axis, length in point.items():
            for index, k in axis.locations:
                shapes[index][k] = length
        return shapes

    def _make_placeholders(self, point: Point) -> list[Array]:
        shapes = self._get_shapes(point)
        return [
            make_placeholder(tuple(shape), x.dtype) for shape, x in zip(shapes, self._example, strict=True)
        ]

    def _is_rejected(self, axis: Axis, length: int) -> bool:
        with suppress(ExportError), _reject_errors({axis: length}):
            trace_model(self._model, self._make_placeholders({axis: length}))
            return False
        return True

    def _choose_period(self, axis: Axis, example_length: int) -> int:
        """The step between the lengths that the model accepts, such as 4 for a U-Net that halves twice."""
        periods = {1}
        for divisor in self._divisors:
            periods |= {period * divisor for period in periods if period * divisor <= _MAX_PERIOD}
        if axis is not self._batch and len(periods) > 1:
            for period in sorted(periods):
                if not any(self._is_rejected(axis, example_length + count * period) for count in (1, 2, 3)):
                    return period
        return 1

    def _choose_range(self, axis: Axis) -> range:
        """The lengths to trace. Counted in periods, their ends differ in parity and in binary logarithm."""
        example_length = self._get_example_point([axis])[axis]
        period = self._choose_period(axis, example_length)
        example_count, remainder = divmod(example_length, period)

        def is_rejected(count: int) -> bool:
            return self._is_rejected(axis, count * period + remainder)

        longest = (
            _MAX_TRACED_BATCH_SIZE if axis is self._batch else 2 * example_count + max(128 // period, 16)
        )
        if axis in self._declared_axes and is_rejected(longest):  # as with a table of positions
            longest = (
                bisect.bisect_left(range(longest), True, min(example_count, longest), key=is_rejected) - 1
            )
        longest = max(longest - 1, 4)  # a slice of a whole table would leave no op
        shortest = min(longest // 2, 8) if axis is self._batch else longest // 2
        shortest -= (longest - shortest) % 2 == 0
        return range(shortest * period + remainder, longest * period + remainder + 1, period)

    def _require_valid_bounds(self, symbolic_trace: SymbolicTrace, axes: Sequence[Axis]) -> None:
        """NumPy clamps a slice such as x[:3] to a short axis, and the graph's index arithmetic does not.

        The file checks each bound when it runs. It must accept the example, and any batch size.
        """
        point = self._get_example_point(axes)
        for bound in symbolic_trace.bounds:
            batch_sizes = (1, 2**62) if self._batch in get_axes(bound) else (1,)
            if any(evaluate_size(bound, point | {self._batch: size}) < 0 for size in batch_sizes):
                raise ExportError(
                    f"it slices the {' or '.join(sorted(map(str, get_axes(bound))))} axis with bounds that "
                    f"need {bound} >= 0, which must hold for example_input at every batch size. To export "
                    "for one batch size, pass dynamic_batch=False."
                )

    def _iter_short_points(
        self, symbolic_trace: SymbolicTrace, axes: Sequence[Axis], axis: Axis
    ) -> Iterator[Point]:
        """The points that the file accepts along `axis`, from the shortest up to that of the example."""
        start = self._get_example_point(axes) | ({self._batch: 2} if self._batch in axes else {})
        for length in range(1, start[axis] + 1):
            point = start | {axis: length}
            if all(
                evaluate_size(size, point) >= 0 for size in symbolic_trace.bounds + symbolic_trace.constraints
            ):
                yield point

    @np.errstate(all="ignore")
    def _check_point(self, symbolic_trace: SymbolicTrace, axis: Axis, point: Point) -> None:
        """`squeeze` removes an axis of length 1, which renumbers the axes for the ops that follow."""
        batch = [
            x[np.ix_(*[np.arange(new) % old for new, old in zip(shape, x.shape, strict=True)])]
            for shape, x in zip(self._get_shapes(point), self._example, strict=True)
        ]
        if axis is not self._batch:  # an input of lengths must stay in range
            batch = [x.clip(max=point[axis]) if x.dtype.kind in "iu" else x for x in batch]
        rng = np.random.default_rng(0)  # zeros or equal samples could hide a difference
        noisy = [x + rng.random(x.shape).astype(x.dtype) if x.dtype.kind == "f" else x for x in batch]
        for inputs in (batch, noisy):
            try:
                with _reject_errors(point):
                    expected = run_model(self._model, inputs)
            except ExportError:
                continue  # a model may need a longer axis, or integer values
            with _reject_errors(point):
                actual = symbolic_trace.evaluate(inputs, point)
            # A final `squeeze` may drop a batch axis of length 1, which the file keeps.
            has_shapes = axis is self._batch or [x.shape for x in actual] == [x.shape for x in expected]
            if not has_shapes or not all(map(_is_close, actual, expected, strict=True)):
                raise ExportError(
                    f"it treats a {axis} of {point[axis]} unlike others, and one graph cannot. Give squeeze "
                    "an axis, remove any branch on that length, or fix the axis, as dynamic_batch=False does."
                )


def _require_no_length_reads(monitors: Sequence[Monitor], merger: TraceMerger, axes: set[Axis]) -> None:
    """Each monitor ran one trace of `merger`. Only the batch can fail an export, so the errors name it."""
    hint = (
        "If the batch length only reaches shapes, as in x.reshape(len(x), -1), pass dynamic_batch=True. "
        "To export for the example's batch size alone, pass dynamic_batch=False."
    )
    for monitor in monitors:
        if (error := monitor.error) is not None:
            raise ExportError(
                f"{error.location}: {error.reason}, so a batch length read cannot be ruled out. {hint}"
            )
    # The runs take the same path up to the first read that differs.
    for reads in zip(*[monitor.shape_reads for monitor in monitors], strict=False):
        if all(read.value is not None for read in reads):  # it is None in map(len, arrays)
            lengths = [tuple([read.value.shape[axis] for axis in read.axes]) for read in reads]
            if axes.isdisjoint(get_axes(*merger.fit(lengths, "a length that it reads"))):
                continue
        raise ExportError(f"{reads[0].location}: it reads the batch length, and may branch on it. {hint}")


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Loose equality of the flattened values."""
    x, y = (tensor.read().astype(float).ravel() for tensor in (actual, expected))
    tolerance = np.abs(y[np.isfinite(y)]).max(initial=0.01) / 100
    return x.size == y.size and np.allclose(x, y, 0, tolerance, equal_nan=True)
