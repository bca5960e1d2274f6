"""The data of a run: validated tables, a stratified split, and streams of batches."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Value
from ..compiler import select_rows
from ..nn.columns import get_column_names, reorder_columns
from ..nn.module import Module
from ..nn.tables import as_table, get_row_count


class Dataset:
    """Tables with one row per sample. The first `input_count` go to the model, and the rest to the loss."""

    def __init__(self, data: tuple[Any, ...], name: str) -> None:
        if not data or (isinstance(data[0], tuple) and not data[0]):
            raise ValueError(f"{name} is empty. Pass a tuple of arrays, such as (X, y).")
        has_input_tuple = isinstance(data[0], tuple)
        inputs = data[0] if has_input_tuple else data[:1]
        labels = [f"input {index}" for index in range(len(inputs))] if has_input_tuple else ["X"]
        labels += ["y" if index == 1 else f"array {index}" for index in range(1, len(data))]
        self.input_count = len(inputs)
        self.tables = [
            as_table(table, f"{label} of {name}")
            for label, table in zip(labels, (*inputs, *data[1:]), strict=True)
        ]
        self.sample_count = self.table_length = get_row_count(self.tables, name)
        if not self.sample_count:
            raise ValueError(f"{name} has no rows. Pass at least one sample.")
        self.indices: Array | None = None  # into `tables`, if this dataset is a subset

    @cached_property
    def position_count(self) -> int:
        """An estimate of the positions per sample, such as time steps or pixels, that share the weights."""
        shape, dtype = self.tables[0].shape, self.tables[0].dtype
        if len(shape) == 2 and dtype.kind in "iu":  # tokens
            return int(shape[1])
        return int(math.prod(shape[1:]) // max(min(shape[1:], default=1), 1))

    def get_table_indices(self, samples: slice) -> slice | Array:
        """Convert a slice of this dataset to indices into `tables`."""
        return samples if self.indices is None else self.indices[samples]

    def get_batch(self, table_indices: slice | Array) -> list[Value]:
        return [select_rows(table, table_indices) for table in self.tables]

    def split(self, fraction: float, rng: np.random.Generator) -> tuple[Dataset, Dataset]:
        """A stratified split into training and validation sets. Each class keeps a training sample."""
        target_count = min(max(round(fraction * self.sample_count), 1), self.sample_count - 1)
        if not 0 < fraction < 1 or not target_count:
            raise ValueError(
                f"validation={fraction} cannot split {self.sample_count} samples. "
                "Pass a fraction such as 0.1."
            )
        classes = self._get_class_indices()
        class_sizes = np.bincount(classes)
        # Apportion `target_count` among the classes by the largest remainder method.
        exact_quotas = class_sizes * (target_count / self.sample_count)
        quotas = exact_quotas.astype(int)
        eligible = np.flatnonzero(quotas + 1 < class_sizes)
        by_remainder = np.argsort((quotas - exact_quotas)[eligible], kind="stable")
        leftover_count = target_count - int(quotas.sum())
        rounded_up: Any = eligible[by_remainder[:leftover_count]]  # nested, mypy takes a minute on this
        quotas[rounded_up] += 1
        shuffled = rng.permutation(self.sample_count)
        by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
        ranks = np.arange(self.sample_count) - np.repeat(np.cumsum(class_sizes) - class_sizes, class_sizes)
        is_held_out = ranks < np.repeat(quotas, class_sizes)
        return self._make_subset(by_class[~is_held_out]), self._make_subset(by_class[is_held_out])

    def _make_subset(self, indices: Array) -> Dataset:
        subset = copy.copy(self)
        subset.indices, subset.sample_count = np.sort(indices), len(indices)
        return subset

    def _get_class_indices(self) -> Array:
        """Each sample's class index. Targets that are not class labels count as a single class."""
        target = self.tables[self.input_count] if len(self.tables) > self.input_count else None
        if isinstance(target, np.ndarray) and target.ndim <= 2:
            columns = target.reshape(self.sample_count, -1)
            labels = columns[:, 0] if columns.shape[1] == 1 else columns.argmax(axis=1)
            values, classes = np.unique(labels, return_inverse=True)
            if len(values) <= self.sample_count // 2:
                return np.asarray(classes)
        return np.zeros(self.sample_count, int)


class BatchStream:
    """Wraps the user's iterable of batches, and yields each batch as a `Dataset`."""

    def __init__(self, batches: Iterable[Any], align_columns: Callable[[Any], Any]) -> None:
        self.batches, self.align_columns = batches, align_columns
        self.is_single_pass = isinstance(batches, Iterator)

    def __iter__(self) -> Iterator[Dataset]:
        index = -1
        for index, batch in enumerate(self.batches):
            if not (isinstance(batch, tuple) or (isinstance(batch, list) and hasattr(batch[0], "shape"))):
                raise TypeError(
                    "train: data must be a tuple of arrays, such as (X, y), or an iterable of such tuples."
                )
            yield Dataset(self.align_columns(tuple(batch)), f"batch {index} of the data")
        if index < 0:
            raise ValueError("train: data yielded no batches. It must restart each time that it is iterated.")


class ColumnOrder:
    """The order of named input columns: the model's if it has the same names, or else the first batch's."""

    def __init__(self, model: Any) -> None:
        self.model = model if isinstance(model, Module) else None
        self.names: tuple[str, ...] | None = None

    def align_columns(self, data: tuple[Any, ...]) -> tuple[Any, ...]:
        if not data:
            return data
        has_input_tuple = isinstance(data[0], tuple)
        inputs = data[0] if has_input_tuple else data[:1]
        if self.names is None and (names := get_column_names(inputs)):
            model_names = None if self.model is None else self.model.input_columns
            self.names = model_names if model_names and sorted(model_names) == sorted(names) else names
        inputs = reorder_columns(inputs, self.names)
        return (tuple(inputs) if has_input_tuple else inputs[0], *data[1:])

    def store_on_model(self) -> None:
        if self.model is not None and self.names:
            self.model.input_columns = self.names
