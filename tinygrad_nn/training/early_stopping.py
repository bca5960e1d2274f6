"""Early stopping: tracks the best validation loss, and restores the state of the best epoch."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from ..autograd.core import Node, Tensor
from ..autograd.transactions import Snapshot


class EarlyStopping:
    """`journal` maps each tensor that the run has assigned to its node from before the run."""

    def __init__(self, patience: int, journal: dict[Tensor, Node]) -> None:
        self.patience, self.journal = patience, journal
        self.best_loss, self.stale_epoch_count = math.inf, 0
        self.best_state: tuple[Snapshot, Callable[[], Iterable[Any]]] | None = None

    @property
    def remaining_epochs(self) -> int:
        """The number of further epochs that will run even if none improves."""
        return self.patience - self.stale_epoch_count

    def record_loss(self, loss: float) -> bool:
        """Count an epoch, and return whether `loss` is the best so far. If so, call `save_best`."""
        is_best = loss < self.best_loss
        self.best_loss, self.stale_epoch_count = (
            (loss, 0) if is_best else (self.best_loss, self.stale_epoch_count + 1)
        )
        return is_best

    def save_best(self, start: Snapshot | None = None, replay: Callable[[], Iterable[Any]] = tuple) -> None:
        """The best state is the result of running `replay()` from `start`, by default the current state.

        A multi-epoch launch runs past the best epoch, and its steps are deterministic.
        """
        self.best_state = start or Snapshot(self.journal), replay

    def restore_best(self) -> None:
        if self.best_state is not None:
            try:
                start, replay = self.best_state
                start.restore(others=self.journal)
                for _ in replay():
                    pass
            except KeyboardInterrupt:  # deferred until the state is restored
                self.restore_best()
                raise
