"""Runs optimisation steps on batches, and records their losses in a `History`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Tensor
from ..compiler import Batches, BatchLoop, CompileRequest, forecast_call_count
from .data import Dataset
from .history import History


@dataclass
class StepRunner:
    loop: BatchLoop
    history: History
    parameters: Sequence[Tensor] = ()  # lets the compile policy estimate a step's cost before tracing
    earlier_step_count: int = 0  # of previous runs that share the compiled step
    on_progress: Callable[[int, float], None] | None = None  # gets a step count and the latest loss
    describe_divergence: Callable[[FloatingPointError], str] = str
    backends: set[str] = field(default_factory=set)  # of the steps since `begin_epochs`

    def begin_epochs(self) -> int:
        """Return the index of the next step, for `record_epochs`."""
        self.backends = set()
        return len(self.history.loss)

    def run_batches(self, batches: Batches, dataset: Dataset, total_steps: int) -> Iterator[list[float]]:
        """Yield the results of each launch. `total_steps` is the length of the run, or 0 if unknown."""
        request = CompileRequest(
            forecast_call_count(total_steps, self.earlier_step_count),
            self.parameters,
            uses_per_weight=int(batches.sizes[0]) * dataset.position_count,
        )
        try:
            for results in self.loop.run(batches, dataset.table_length, request):
                yield results if type(results) is list else results.tolist()  # type: ignore[attr-defined]
        except FloatingPointError as error:
            raise FloatingPointError(self.describe_divergence(error)) from None

    def record_steps(self, losses: list[float]) -> None:
        history, loop = self.history, self.loop
        if losses:
            history.loss += losses
            if self.on_progress:
                self.on_progress(len(losses), losses[-1])
            history.backend, history.backend_reason = loop.backend, loop.backend_reason
            self.backends.add(loop.backend)

    def record_epochs(self, first_step: int, batch_fractions: Array) -> None:
        """Record each complete epoch among the steps from index `first_step`."""
        history = self.history
        history.epoch_loss += self.compute_epoch_losses(first_step, batch_fractions)
        if "native" in self.backends:  # even if a short last batch ran eagerly
            history.backend, history.backend_reason = "native", "the step was traced and compiled"

    def compute_epoch_losses(self, first_step: int, batch_fractions: Array) -> list[float]:
        losses, batch_count = self.history.loss, len(batch_fractions)
        end = len(losses) - (len(losses) - first_step) % batch_count
        weighted = np.array(losses[first_step:end]).reshape(-1, batch_count) * batch_fractions
        return weighted.sum(axis=1).tolist()  # type: ignore[no-any-return]
