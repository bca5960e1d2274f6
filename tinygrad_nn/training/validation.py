"""Validation after each epoch, called from Python or from inside a multi-epoch launch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..autograd.transactions import Snapshot
from ..compiler import Batches, BatchLoop, CompileRequest, ValidationCall
from .data import Dataset
from .early_stopping import EarlyStopping
from .epochs import DatasetRunner
from .evaluation import Evaluator
from .history import History, append_scores
from .sampler import BatchSampler
from .steps import StepRunner


@dataclass(slots=True)
class ValidationSettings:
    max_launch_seconds: float = 0.04  # also bounds the replay that restores the best epoch


settings = ValidationSettings()


@dataclass
class Validator:
    """Every validation loss goes through `record_losses`, wherever it was computed."""

    dataset: Dataset
    evaluator: Evaluator
    history: History
    early_stopping: EarlyStopping | None

    def validate(self) -> None:
        loss, scores = self.evaluator.evaluate([self.dataset], self.history.backend, with_loss=True)
        append_scores(self.history.val_metrics, scores)
        self.record_losses([loss])

    def make_launch_call(self, loop: BatchLoop, epoch_count: int) -> ValidationCall | None:
        """`validate` as a call between a launch's steps, or None if it needs metrics or several chunks."""
        if self.evaluator.metrics or not self.evaluator.is_single_chunk(self.dataset):
            return None
        batches = BatchSampler(self.dataset).sample_epochs(1)
        return ValidationCall(loop, batches, self.dataset.table_length, epoch_count)

    def record_losses(
        self, losses: list[float], get_replay: Callable[[int], tuple[Any, ...]] = lambda index: ()
    ) -> None:
        """Record one loss per epoch. `get_replay(index)` gives that epoch's arguments for `save_best`."""
        if early_stopping := self.early_stopping:
            improved = [index for index, loss in enumerate(losses) if early_stopping.record_loss(loss)]
            if improved:
                early_stopping.save_best(*get_replay(improved[-1]))
        self.history.val_loss += losses  # last, so that an interrupted snapshot drops its epoch


class ValidatingRunner(DatasetRunner):
    """Runs several short epochs and their validation in one launch, without returning to Python."""

    def __init__(
        self,
        steps: StepRunner,
        sampler: BatchSampler,
        total_steps: int,
        validator: Validator,
        call: ValidationCall,
    ) -> None:
        super().__init__(steps, sampler, total_steps)
        self.validator, self.call = validator, call
        self.seconds_per_epoch = settings.max_launch_seconds

    def run(self, max_epochs: int) -> None:
        steps, sampler, early_stopping = self.steps, self.sampler, self.validator.early_stopping
        epoch_count = self._choose_epoch_count(max_epochs)
        batches, period = sampler.sample_epochs(epoch_count, self.call), sampler.batch_count + 1
        start = Snapshot(early_stopping.journal) if early_stopping and epoch_count > 1 else None
        first_step, call_count, start_time = steps.begin_epochs(), 0, time.perf_counter()
        try:
            for results in steps.run_batches(batches, sampler.dataset, self.total_steps):
                # Every `period`-th result is a validation loss, and the others are training losses.
                offset = period - 1 - call_count % period
                call_indices = range(call_count + offset, call_count + len(results), period)
                call_count += len(results)
                validation_losses = results[offset::period]
                del results[offset::period]
                steps.record_steps(results)
                get_replay = partial(self._get_replay, start, batches, call_indices)
                self.validator.record_losses(validation_losses, get_replay)
        finally:
            steps.record_epochs(first_step, sampler.batch_fractions)
        self.seconds_per_epoch = (time.perf_counter() - start_time + 1e-6) / epoch_count

    def _choose_epoch_count(self, max_epochs: int) -> int:
        time_limit = int(settings.max_launch_seconds / self.seconds_per_epoch)
        epoch_count = min(max_epochs, self.sampler.max_epochs_per_call, time_limit)
        if epoch_count < 1 or self.steps.backends != {"native"} or not self.call.can_run_natively():
            return 1  # eager steps may have side effects, and so cannot be replayed
        return epoch_count

    def _get_replay(
        self, start: Snapshot | None, batches: Batches, call_indices: range, index: int
    ) -> tuple[Any, ...]:
        """How to reach the state at validation call `call_indices[index]`, or () if it is the current one."""
        call_index = call_indices[index]
        if start is None or call_index + 1 == len(batches.sizes):
            return ()
        table_length = self.sampler.dataset.table_length
        return start, partial(
            self.steps.loop.run, batches.truncate(call_index), table_length, CompileRequest()
        )
