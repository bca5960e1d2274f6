"""Connects a fit to the epoch loop. A `Trainer` and its compiled code persist across `partial_fit` calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..autograd.arrays import Array, all_finite
from ..autograd.core import Tensor
from ..autograd.state import assign
from ..compiler import Jitted, forecast_call_count
from ..nn.layers import Dropout, Sequential
from ..nn.tables import Table
from ..optim import Optimizer
from ..training.data import Dataset
from ..training.epochs import DatasetRunner, SingleBatchRunner, run_epochs
from ..training.evaluation import Evaluator
from ..training.history import History
from ..training.objective import Objective
from ..training.sampler import BatchSampler
from ..training.step_cache import CompiledStepCache
from ..training.steps import StepRunner
from .costs import Cost
from .network import Network

type Data = tuple[Table, ...]  # X, the targets, and optionally the sample weights

_MAX_COPIED_ELEMENTS = 2**16  # copying a batch this small is faster than binding compiled code to it


class Trainer:
    output_signature: Any = None  # the output activation and output count that `cost` was built for

    def __init__(
        self,
        network: Network,
        dropout_rates: Sequence[float],
        cost: Cost,
        make_optimizer: Callable[[list[Tensor]], Optimizer],
    ) -> None:
        modules: list[Any] = []
        for layer, dropout_rate in zip(network.layers, [*dropout_rates, 0], strict=True):
            modules += [layer, Dropout(dropout_rate, rng=0)] if dropout_rate else [layer]
        self.network, self.cost, self.model = network, cost, Sequential(*modules).train()
        self.optimizer = optimizer = make_optimizer(self.model.parameters())
        self.backend = "numpy"  # "native" if compiled code ran a step of the last epoch
        self.model_state = list(dict.fromkeys(self.model.named_tensors().values()))
        weights = {tensor for layer in network.layers for tensor in (layer.weight, layer.bias)}
        # The tensors that a step assigns, except the weights, of which the estimator has a copy.
        self.auxiliary_state = [tensor for tensor in self.model_state if tensor not in weights]
        moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
        self.auxiliary_state += [optimizer.counter, *moments]
        self._dropout_streams = [module.stream for module in modules if isinstance(module, Dropout)]
        self.step_cache = CompiledStepCache(Objective(self.model, cost, optimizer), "auto")
        self._jitted_step, self._mean_weight = Jitted(self.step_cache.objective.step), Tensor(1.0)

    def set_mean_weight(self, mean_weight: float | None) -> None:
        """Set the mean weight of a training sample. None means that no sample has had a weight."""
        self.step_cache.objective.mean_weight = None if mean_weight is None else self._mean_weight
        if mean_weight is not None:
            assign(self._mean_weight, mean_weight or 1.0)  # if all weights are 0, avoid 0 / 0

    def fit(
        self,
        data: Data,
        epoch_count: int,
        batch_size: int,
        shuffle: bool,
        seed: list[int],
        on_epoch_end: Callable[[float], bool],
    ) -> None:
        """Run `epoch_count` epochs, or until `on_epoch_end(mean cost)` returns True."""
        X, history = data[0], History()

        def end_epoch() -> bool:
            self.backend = history.backend
            return on_epoch_end(history.epoch_loss[-1])

        is_single_batch = X.shape[0] <= batch_size
        rng = np.random.default_rng(seed) if self._dropout_streams or not is_single_batch else None
        for stream in self._dropout_streams:
            assign(stream.seed, rng.integers(2**32))  # type: ignore[union-attr]
            assign(stream.draws, 0)
        if is_single_batch and isinstance(X, np.ndarray) and X.size <= _MAX_COPIED_ELEMENTS:
            self._jitted_step.expected_call_count = forecast_call_count(epoch_count)
            run_epochs(SingleBatchRunner(self._jitted_step, data, history), epoch_count, end_epoch)
            return
        if rng:
            rng.integers(2**63)  # `train` draws a seed first, so this gives the same permutations
        min_batch_size = max(module.min_batch_size for module in self.model.modules())
        sampler = BatchSampler(
            Dataset(data, "the data"), batch_size, min_batch_size, rng if shuffle else None
        )
        steps = _EstimatorStepRunner(self.step_cache.step_loop, history)
        try:
            run_epochs(
                DatasetRunner(steps, sampler, epoch_count * sampler.batch_count), epoch_count, end_epoch
            )
        finally:
            self.step_cache.release_resources()


class _EstimatorStepRunner(StepRunner):
    """Runs one epoch at a time, and discards the per-step losses, which an estimator does not report."""

    def compute_epoch_losses(self, first_step: int, batch_fractions: Array) -> list[float]:
        losses, self.history.loss = self.history.loss, []
        return [float(np.array(losses) @ batch_fractions)]


class ValidationScorer:
    def __init__(self, trainer: Trainer, data: Data, score: Callable[..., float], epoch_count: int) -> None:
        self.trainer, self.dataset = trainer, Dataset(data, "the validation data")
        metrics = {"score": partial(_score_finite_output, score, data[2:])}
        self.evaluator = Evaluator(trainer.model, trainer.cost.loss, metrics, trainer.step_cache.evaluate)
        trainer.step_cache.evaluate.expected_call_count = epoch_count

    def evaluate(self) -> tuple[float, float]:
        """The validation loss, without the L2 penalty, and the validation score."""
        loss, scores = self.evaluator.evaluate([self.dataset], self.trainer.backend, with_loss=True)
        return self.trainer.cost.value_scale * loss, scores["score"]


def _score_finite_output(score: Callable[..., float], weights: Data, output: Array, target: Array) -> float:
    if not all_finite(output):
        raise FloatingPointError("the validation output is not finite")
    return score(output, target, *weights)
