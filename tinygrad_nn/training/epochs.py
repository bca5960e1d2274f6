"""The epoch loop of `train` and of the estimators, and a runner for each kind of data."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ..compiler import Jitted
from .data import BatchStream, Dataset
from .early_stopping import EarlyStopping
from .history import History
from .sampler import BatchSampler
from .steps import StepRunner

_MAX_STREAM_SIGNATURES = 2  # a full batch and a short last one


class EpochRunner(Protocol):
    history: History

    def run(self, max_epochs: int) -> None:
        """Run between 1 and `max_epochs` epochs, and append their losses to `history.epoch_loss`."""


def run_epochs(
    runner: EpochRunner,
    epoch_count: int,
    on_epoch_end: Callable[[], bool] | None = None,
    early_stopping: EarlyStopping | None = None,
) -> None:
    """Run `epoch_count` epochs, or until `on_epoch_end()` returns True or `early_stopping` ends the run.

    Without `on_epoch_end`, compiled code may run many epochs without returning to Python.
    """
    while True:
        max_epochs = epoch_count - len(runner.history.epoch_loss)
        if early_stopping:
            max_epochs = min(max_epochs, early_stopping.remaining_epochs)
        if max_epochs <= 0:
            return
        runner.run(1 if on_epoch_end else max_epochs)
        if on_epoch_end and on_epoch_end():
            return


class DatasetRunner:
    """Epochs over tables that compiled code reads in place."""

    def __init__(self, steps: StepRunner, sampler: BatchSampler, total_steps: int) -> None:
        self.steps, self.history, self.sampler, self.total_steps = steps, steps.history, sampler, total_steps

    def run(self, max_epochs: int) -> None:
        steps, sampler = self.steps, self.sampler
        first_step = steps.begin_epochs()
        batches = sampler.sample_epochs(min(max_epochs, sampler.max_epochs_per_call))
        for losses in steps.run_batches(batches, sampler.dataset, self.total_steps):
            steps.record_steps(losses)
        steps.record_epochs(first_step, sampler.batch_fractions)

    def recover_from_exception(self) -> None:
        """Record the completed epochs of a call that raised, and unshuffle those that never began."""
        sampler, epoch_losses = self.sampler, self.history.epoch_loss
        self.steps.record_epochs(len(epoch_losses) * sampler.batch_count, sampler.batch_fractions)
        sampler.rewind_rng(len(epoch_losses) + 1)


class StreamRunner:
    """Epochs over an iterable of batches. `on_batch` is called before each step."""

    def __init__(
        self, steps: StepRunner, stream: BatchStream, total_steps: int, on_batch: Callable[[Dataset], None]
    ) -> None:
        self.steps, self.history, self.stream = steps, steps.history, stream
        self.total_steps, self.on_batch = total_steps, on_batch

    def run(self, max_epochs: int) -> None:
        steps, sizes = self.steps, []
        first_step = steps.begin_epochs()
        for batch in self.stream:
            self.on_batch(batch)
            # If the shapes vary, the length of the stream does not predict the calls per signature.
            total_steps = self.total_steps if steps.loop.signature_count <= _MAX_STREAM_SIGNATURES else 0
            for losses in steps.run_batches(BatchSampler(batch).sample_epochs(1), batch, total_steps):
                steps.record_steps(losses)
            sizes.append(batch.sample_count)
        steps.record_epochs(first_step, np.array(sizes) / sum(sizes))


class SingleBatchRunner:
    """Epochs of one small, already validated batch, with no sampling overhead."""

    def __init__(self, step: Jitted, batch: Sequence[Any], history: History) -> None:
        self.step, self.batch, self.history = step, batch, history

    def run(self, max_epochs: int) -> None:
        self.history.epoch_loss.append(self.step(*self.batch))
        self.history.backend = self.step.backend
