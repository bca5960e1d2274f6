"""One run of `train`: connects the epoch loop to validation and callbacks, and handles exceptions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..autograd.context import context
from ..autograd.core import Node, Tensor
from ..autograd.state import assign
from ..autograd.transactions import restore_nodes
from .data import BatchStream, Dataset
from .early_stopping import EarlyStopping
from .epochs import DatasetRunner, EpochRunner, StreamRunner, run_epochs
from .evaluation import Evaluator, Metrics
from .history import History, append_scores
from .mean_weight import MeanWeight, is_weighted
from .modes import TrainingMode
from .sampler import BatchSampler
from .step_cache import CompiledStepCache
from .steps import StepRunner
from .validation import ValidatingRunner, Validator


@dataclass(kw_only=True)
class TrainingRun:
    step_cache: CompiledStepCache
    mode: TrainingMode
    source: BatchSampler | BatchStream
    validation_set: Dataset | None
    metrics: Metrics
    callbacks: list[Callable[[History], object]]
    patience: int | None
    history: History
    journal: dict[Tensor, Node]  # must be `context.journal` during `fit`

    def __post_init__(self) -> None:
        self.objective = objective = self.step_cache.objective
        self.evaluator = Evaluator(objective.model, objective.loss, self.metrics, self.step_cache.evaluate)
        self.mean_weight = MeanWeight(objective.model, objective.loss)
        self.early_stopping = None if self.patience is None else EarlyStopping(self.patience, self.journal)
        self.validator = None
        if self.validation_set:
            self.validator = Validator(self.validation_set, self.evaluator, self.history, self.early_stopping)
        # Until the run is committed, invalid input undoes all its steps. A stream's steps are never undone.
        self.is_committed = isinstance(self.source, BatchStream)
        is_single_pass = isinstance(self.source, BatchStream) and self.source.is_single_pass
        self.has_training_metrics = bool(self.metrics) and not is_single_pass

    def fit(self, epoch_count: int, total_steps: int, on_progress: Callable[[int, float], None]) -> None:
        """`total_steps` is the number of steps in `epoch_count` epochs, or 0 if unknown."""
        try:
            self._run_epochs(self._make_runner(epoch_count, total_steps, on_progress), epoch_count)
        except ValueError, TypeError, IndexError:
            # Some invalid input, such as a label out of range, is only detected in its own batch.
            self._commit_after_first_epoch()
            if not self.is_committed:
                restore_nodes(self.journal)
            raise
        except KeyboardInterrupt, FloatingPointError:
            self._restore_best()
            raise
        else:
            self._restore_best()
        finally:
            self._commit_after_first_epoch()
            self._drop_unmeasured_epochs()

    def _run_epochs(self, runner: EpochRunner, epoch_count: int) -> None:
        has_epoch_end = bool(self.validator or self.metrics or self.callbacks)
        needs_python = has_epoch_end and not isinstance(runner, ValidatingRunner)
        try:
            run_epochs(runner, epoch_count, self._end_epoch if needs_python else None, self.early_stopping)
        except BaseException:
            if isinstance(runner, DatasetRunner):
                runner.recover_from_exception()
            raise

    def _make_runner(
        self, epoch_count: int, total_steps: int, on_progress: Callable[[int, float], None]
    ) -> EpochRunner:
        cache, source, validator = self.step_cache, self.source, self.validator
        optimizer = self.objective.optimizer
        cache.evaluate.expected_call_count = epoch_count
        steps = StepRunner(
            cache.step_loop,
            self.history,
            optimizer.params,
            optimizer.steps,
            on_progress,
            self._describe_divergence,
        )
        if isinstance(source, BatchStream):
            return StreamRunner(steps, source, total_steps, self._configure_objective)
        self._configure_objective(source.dataset)
        if (
            validator
            and not self.callbacks
            and validator.dataset.input_count == source.dataset.input_count
            and (call := validator.make_launch_call(cache.validation_loop, epoch_count))
        ):
            return ValidatingRunner(steps, source, total_steps, validator, call)
        return DatasetRunner(steps, source, total_steps)

    def _configure_objective(self, dataset: Dataset) -> None:
        objective = self.objective
        objective.input_count = dataset.input_count
        if not is_weighted(objective.loss, dataset):
            objective.mean_weight = None
            return
        if objective.mean_weight is None:
            objective.mean_weight = Tensor(1.0)
        assign(objective.mean_weight, self.mean_weight.add_dataset(dataset))

    def _end_epoch(self) -> bool:
        """Compute the metrics, validate, and call the callbacks. Returns whether to stop."""
        results = []
        context.journal = None  # this run must not undo what user code assigns to other models
        try:
            if self.has_training_metrics:
                self._compute_training_metrics()
            if self.validator:
                self.validator.validate()
            self.is_committed = True
            if self.callbacks:
                results = [callback(self.history) for callback in self.callbacks]
                self.mode.reenable_if_changed()  # a callback may have called eval()
        finally:
            context.journal = self.journal
        return any(result is True or result is np.True_ for result in results)

    def _compute_training_metrics(self) -> None:
        history, source = self.history, self.source
        if isinstance(source, BatchSampler):
            _, scores = self.evaluator.evaluate([source.dataset], history.backend, with_loss=False)
        else:
            _, scores = self.evaluator.evaluate(source, history.backend, with_loss=False, cache_plan=False)
        append_scores(history.metrics, scores)

    def _commit_after_first_epoch(self) -> None:
        """Once every training and validation sample has been used, the input is known to be valid."""
        self.is_committed |= bool(self.history.val_loss if self.validator else self.history.epoch_loss)

    def _restore_best(self) -> None:
        if self.early_stopping:
            self.early_stopping.restore_best()

    def _describe_divergence(self, error: FloatingPointError) -> str:
        has_best = self.early_stopping and self.early_stopping.best_state
        origin = "of its best epoch" if has_best else "from before it"
        step = self.objective.optimizer.steps
        return f"training stopped at step {step}, and keeps the weights {origin}: {error}"

    def _drop_unmeasured_epochs(self) -> None:
        """Truncate the per-epoch lists to one length, since an exception can come between their appends."""
        history = self.history
        curves = [history.epoch_loss]
        if self.has_training_metrics:
            curves += [history.metrics.get(name, []) for name in self.metrics]
        if self.validator:
            curves += [history.val_loss, *[history.val_metrics.get(name, []) for name in self.metrics]]
        epoch_count = min(map(len, curves))
        for curve in curves:
            del curve[epoch_count:]
