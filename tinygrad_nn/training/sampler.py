"""Shuffles a dataset and divides it into batches."""

from typing import Any

import numpy as np

from ..compiler import Batches, ValidationCall
from .data import Dataset

# Sampling several epochs per call amortises Python's overhead. These limits bound the memory for it.
_MAX_STEPS_PER_CALL = 2**14
_MAX_SHUFFLED_INDICES = 2**17


class BatchSampler:
    """Without `rng`, the samples stay in order. A `batch_size` of None is the full batch."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        min_batch_size: int = 1,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.dataset, sample_count = dataset, dataset.sample_count
        self.starts = np.arange(0, sample_count, batch_size or sample_count)
        if len(self.starts) > 1 and sample_count - self.starts[-1] < min_batch_size:
            self.starts = self.starts[:-1]  # merge the remainder into the previous batch
        self.batch_count = len(self.starts)
        self.sizes = np.append(self.starts[1:], sample_count) - self.starts
        self.batch_fractions = self.sizes / sample_count
        self.indices = np.arange(sample_count) if dataset.indices is None else dataset.indices
        self.rng = rng if self.batch_count > 1 else None  # the order within a full batch is irrelevant
        self._shuffled_epoch_count = 0
        self._rewind_point: tuple[int, Any] | None = None  # that count and the state of `rng`, before a call

    @property
    def max_epochs_per_call(self) -> int:
        if self.rng is None:
            return max(1, _MAX_STEPS_PER_CALL // self.batch_count)
        return max(1, _MAX_SHUFFLED_INDICES // self.dataset.sample_count)

    def sample_epochs(self, epoch_count: int, validation_call: ValidationCall | None = None) -> Batches:
        """The batches of the next `epoch_count` epochs. A `validation_call` follows each epoch."""
        order, stride = self.indices, 0
        if self.rng is not None:
            self._rewind_point = (
                (self._shuffled_epoch_count, self.rng.bit_generator.state) if epoch_count > 1 else None
            )
            self._shuffled_epoch_count += epoch_count
            copies = order[None] if epoch_count == 1 else np.tile(order, (epoch_count, 1))
            order, stride = self.rng.permuted(copies, axis=1).ravel(), len(order)
        is_consecutive = self.rng is None and self.dataset.indices is None
        starts, sizes = self.starts, self.sizes
        if validation_call:
            starts, sizes = np.append(starts, 0), np.append(sizes, 0)
        if epoch_count > 1:
            starts = (stride * np.arange(epoch_count)[:, None] + starts).ravel()
            sizes = np.tile(sizes, epoch_count)
        return Batches(self.dataset.tables, order, starts, sizes, is_consecutive, validation_call)

    def rewind_rng(self, epoch_count: int) -> None:
        """Set `rng` to its state after shuffling only the first `epoch_count` epochs."""
        if self.rng is not None and self._rewind_point and epoch_count < self._shuffled_epoch_count:
            self._shuffled_epoch_count, self.rng.bit_generator.state = self._rewind_point
            self.sample_epochs(epoch_count - self._shuffled_epoch_count)
