"""Per-epoch bookkeeping of a fit: the curves, the learning-rate schedule and the stopping criterion."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.transactions import Snapshot
from .trainer import Trainer

_MIN_ADAPTIVE_LR = 1e-6
_ADAPTIVE_LR_DIVISOR = 5


def _initialize_curves(mlp: Any, has_validation: bool) -> None:
    """Set the fitted attributes that this fit's stopping criterion uses, keeping those of a warm start."""
    attributes, early_stopping = vars(mlp), mlp.early_stopping
    attributes.setdefault("loss_curve_", [])
    mlp.validation_loss_curve_ = (
        list(attributes.get("validation_loss_curve_") or ()) if has_validation else None
    )
    mlp.validation_scores_ = list(attributes.get("validation_scores_") or ()) if early_stopping else None
    if attributes.get("best_validation_score_" if early_stopping else "best_loss_") is None:
        mlp.best_loss_, mlp.best_validation_score_ = (None, -np.inf) if early_stopping else (np.inf, None)
        mlp._stale_epochs = 0
    attributes.setdefault("_stale_epochs", 0)
    mlp.n_iter_ = 0


class ConvergenceTracker:
    """Records each epoch in the fitted attributes of `mlp`. `validate()` returns a loss and a score."""

    def __init__(
        self,
        mlp: Any,
        trainer: Trainer,
        sample_count: int,
        validate: Callable[[], tuple[float, float]] | None,
    ) -> None:
        _initialize_curves(mlp, validate is not None)
        self.mlp, self.trainer, self.sample_count, self.validate = mlp, trainer, sample_count, validate
        self.optimizer, self.has_converged = trainer.optimizer, False
        if mlp.early_stopping and validate:
            self.best_state = Snapshot(trainer.model_state)
            if mlp.validation_scores_:  # the best score may be from other data, or from since-edited weights
                mlp.best_validation_score_ = validate()[1]

    def record_epoch(self, loss: float) -> bool:
        """Record an epoch with the mean training loss `loss`. Returns whether to stop."""
        mlp, validation = self.mlp, self.validate() if self.validate else None
        mlp.n_iter_ += 1
        mlp.t_ += self.sample_count
        mlp.loss_, mlp.backend_ = loss, self.trainer.backend
        mlp.loss_curve_.append(mlp.loss_)
        self._log(f"Iteration {mlp.n_iter_}, loss = {mlp.loss_:.8f}")
        mlp._stale_epochs = 0 if self._update_best(validation) >= mlp.tol else mlp._stale_epochs + 1
        schedule = mlp.learning_rate if mlp.solver == "sgd" else "constant"
        if schedule == "invscaling":
            self.optimizer.lr = mlp.learning_rate_init / (mlp.t_ + 1) ** mlp.power_t
        if mlp._stale_epochs <= mlp.n_iter_no_change:
            return False
        self.has_converged = schedule != "adaptive" or self.optimizer.lr <= _MIN_ADAPTIVE_LR
        if not self.has_converged:
            self.optimizer.lr, mlp._stale_epochs = self.optimizer.lr / _ADAPTIVE_LR_DIVISOR, 0
        action = "Stopping." if self.has_converged else f"The learning rate is now {self.optimizer.lr:g}."
        self._log(f"No improvement of tol={mlp.tol} in {mlp.n_iter_no_change} epochs. {action}")
        return self.has_converged

    def _update_best(self, validation: tuple[float, float] | None) -> float:
        """Record `validation`, and return the improvement over the best score or the best training loss."""
        mlp = self.mlp
        if validation:
            loss, score = validation
            mlp.validation_loss_curve_.append(loss)
            self._log(f"Validation score: {score:f}")
        if not mlp.early_stopping:
            improvement, mlp.best_loss_ = mlp.best_loss_ - mlp.loss_, min(mlp.best_loss_, mlp.loss_)
            return float(improvement)
        mlp.validation_scores_.append(score)
        improvement = score - mlp.best_validation_score_
        if improvement > 0:
            mlp.best_validation_score_, self.best_state = score, Snapshot(self.trainer.model_state)
        return float(improvement)

    def restore_best(self) -> None:
        if self.mlp.early_stopping:
            self.best_state.restore()

    def _log(self, message: str) -> None:
        if self.mlp.verbose:
            print(message)
