"""`predict`: a model's outputs as an array, computed in chunks and compiled when the cost is amortised."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..autograd.arrays import Array, is_sparse
from ..autograd.checks import require_finite
from ..autograd.context import context, override_context
from ..autograd.core import Node, Tensor, as_tensor, wrap
from ..autograd.locks import call_with_read_lock
from ..autograd.python315 import DICTS
from ..compiler import Batches, BatchLoop, CompileRequest, Jitted, select_rows
from .batch_analysis import BatchAnalysis
from .columns import reorder_columns
from .tables import MIN_CHUNK_SIZE, Table, as_table, get_row_count, split_into_chunks
from .traversal import iter_unique

_FAST_PATH_DTYPES = (np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64))
_MIN_CHUNKS_TO_OVERLAP = 8  # with this many chunks, recomputing some rows costs little


class _NonFiniteInputError(Exception):
    pass


def _predict_batch(model: Callable[..., Any], names: tuple[str, ...], *batch: Any) -> Any:
    """The output for one chunk. The last `len(names)` items of `batch` are keyword arguments."""
    inputs = [wrap(Node(x)) if type(x) is np.ndarray else x for x in batch]
    for x in inputs:
        if isinstance(x, Tensor):
            require_finite(x, _NonFiniteInputError)
    with override_context(grad_enabled=False, inference_mode=True):
        result = _call_model(model, names, *inputs)
    if isinstance(result, (tuple, list, *DICTS)):
        raise TypeError("predict: the model must have one output. Call this model under no_grad().")
    return as_tensor(result).numpy()


def _call_model(model: Callable[..., Any], names: tuple[str, ...], *inputs: Any) -> Any:
    positional_count = len(inputs) - len(names)
    return model(*inputs[:positional_count], **dict(zip(names, inputs[positional_count:], strict=True)))


class Predictor:
    """A model's `predict`. It is compiled once repeated calls or a large input amortise the cost."""

    def __init__(self, model: Callable[..., Any], names: tuple[str, ...] = ()) -> None:
        self.model, self.names = model, names
        self.function = partial(_predict_batch, model, names)
        self.get_tensors = partial(list_tensors, model)
        self.analysis = BatchAnalysis(partial(_call_model, model, names))
        self.jitted_function = Jitted(self.function)
        self._loops: list[BatchLoop] = []  # a pool, with one loop per concurrent caller

    def __call__(self, inputs: Sequence[Any]) -> Array:
        x = inputs[0]
        try:
            if (
                len(inputs) == 1
                and type(x) is np.ndarray
                and x.dtype in _FAST_PATH_DTYPES
                and x.ndim
                and len(x) <= MIN_CHUNK_SIZE
            ):
                output: Array = self.jitted_function(x)
                return output
            return self._predict_in_chunks(self._make_tables(inputs, check_values=False))
        except _NonFiniteInputError:
            pass
        self._make_tables(inputs, check_values=True)  # raises with the index of the value
        raise ValueError("the input has NaN or infinity. Fill it in, or drop the row.")

    def _make_tables(self, inputs: Sequence[Any], check_values: bool) -> list[Table]:
        positional_count = len(inputs) - len(self.names)
        names = [f"input {k}" if positional_count > 1 else "X" for k in range(positional_count)]
        positional = reorder_columns(inputs[:positional_count], getattr(self.model, "input_columns", None))
        return [
            as_table(data, name, check_values or is_sparse(data))
            for data, name in zip(
                [*positional, *inputs[positional_count:]], [*names, *self.names], strict=True
            )
        ]

    def _predict_in_chunks(self, tables: list[Table]) -> Array:
        row_count = get_row_count(tables, "X")
        slices = split_into_chunks(tables, row_count)
        if len(slices) == 1 or not self.analysis.is_per_sample(tables, slices):
            return self._predict_unchunked(tables)
        starts = np.array([rows.start for rows in slices])
        sizes = np.array([rows.stop for rows in slices]) - starts
        if len(slices) >= _MIN_CHUNKS_TO_OVERLAP and sizes[-1] < sizes[0]:
            # The last chunk repeats some rows, and so needs no compiled code for its own size.
            starts[-1], sizes[-1] = row_count - sizes[0], sizes[0]
        batches = Batches(tables, np.arange(row_count), starts, sizes, True)
        loop = self._loops.pop() if self._loops else BatchLoop(self.function, "auto")
        output = None
        try:
            results = chain.from_iterable(loop.run(batches, row_count, CompileRequest(len(starts))))
            for start, result in zip(starts, results, strict=True):
                output = np.empty((row_count, *result.shape[1:]), result.dtype) if output is None else output
                output[start : start + len(result)] = result
        finally:
            loop.release_tables()
            self._loops.append(loop)
        assert output is not None
        return output

    def _predict_unchunked(self, tables: list[Table]) -> Array:
        if all(isinstance(table, np.ndarray) for table in tables):
            output: Array = self.jitted_function(*tables)
        else:
            output = self.function(*[select_rows(table, slice(None)) for table in tables])
        return output


def predict(model: Any, inputs: Sequence[Any], keyword_inputs: Mapping[str, Any] = {}) -> Array:
    """`model(*inputs, **keyword_inputs)` as an array. See `Module.predict`."""
    names, inputs = (
        (tuple(keyword_inputs), [*inputs, *keyword_inputs.values()]) if keyword_inputs else ((), inputs)
    )
    if context.tracer:
        traced: Array = _predict_batch(model, names, *inputs)
        return traced
    predictor: Predictor | None = getattr(model, "_predictor", None)
    if predictor is None or predictor.names != names:
        predictor = Predictor(model, names)
        if hasattr(type(model), "_predictor"):
            object.__setattr__(model, "_predictor", predictor)
    return call_with_read_lock(predictor.get_tensors, predictor, inputs)


def list_tensors(model: Any) -> list[Tensor]:
    return [item for _, item in iter_unique(model) if isinstance(item, Tensor)]


def get_batch_analysis(model: Any) -> BatchAnalysis:
    """The analysis of `model(*batch)`, shared with `predict` if the model has a `Predictor`.

    It attaches none: a `Predictor` and its guards reference the model, so only the cyclic garbage collector
    could free a trained model.
    """
    predictor: Predictor | None = getattr(model, "_predictor", None)
    if predictor is not None and predictor.model is model and not predictor.names:
        return predictor.analysis
    return BatchAnalysis(model)
