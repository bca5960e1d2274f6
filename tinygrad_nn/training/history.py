"""The losses and metrics of a run of `train`."""

import math
from dataclasses import dataclass, field

import numpy as np

_MIN_STEPS = 10  # a shorter run is not checked for a stall
_MIN_LOSS_DECREASE = 0.02  # relative to the initial loss
_MAX_MEAN_LOSS_RATIO = 3  # of the last tenth of a run, to the initial loss
_MAX_LAST_LOSS_RATIO = 1000  # of the last step, to the first; high, since one batch's loss is noisy
_CHANCE_LOSS_TOLERANCE = 0.005
_MAX_CLASSES = 10


@dataclass(repr=False)
class History:
    """`loss` has a value for each step, before its update. The other lists have one for each epoch.

    If an exception ends the run, an epoch that was not fully measured is in `loss` only.
    `epoch_loss` is Σ batch size · loss / Σ batch size over the epoch's steps. `metrics` and `val_metrics`
    are keyed by each function's name. `backend` is "native" or "numpy", and `backend_reason` says why.
    Printing a `History` also reports if the run diverged or learnt nothing.

    >>> History(loss=[2.0, 1.0], epoch_loss=[1.5])
    History(steps=2, epochs=1, loss=1.5, backend='numpy')
    """

    loss: list[float] = field(default_factory=list)
    epoch_loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    val_metrics: dict[str, list[float]] = field(default_factory=dict)
    backend: str = "numpy"
    backend_reason: str = "no step has been taken"

    def __repr__(self) -> str:
        curves = {"loss": self.epoch_loss, "val_loss": self.val_loss, **self.metrics}
        curves |= {f"val_{name}": curve for name, curve in self.val_metrics.items()}
        latest = "".join(f"{name}={curve[-1]:.4g}, " for name, curve in curves.items() if curve)
        counts = f"steps={len(self.loss)}, epochs={len(self.epoch_loss)}"
        summary = f"History({counts}, {latest}backend={self.backend!r})"
        if message := _describe_failure(self.loss, is_full_batch=len(self.loss) == len(self.epoch_loss)):
            summary += f"\n{message}\nTo look for the cause, print diagnose(model, loss, data)."
        return summary


def has_diverged(losses: list[float]) -> bool:
    """Whether the last of `losses` is not finite, or is far above the first."""
    if not losses:
        return False
    return not math.isfinite(losses[-1]) or 0 < _MAX_LAST_LOSS_RATIO * abs(float(losses[0])) < losses[-1]


@np.errstate(all="ignore")
def _describe_failure(losses: list[float], is_full_batch: bool) -> str:
    """A message if `losses` shows that the run diverged or learnt nothing, or else ""."""
    if has_diverged(losses):
        return _describe_divergence(losses[0], losses[-1])
    if len(losses) < _MIN_STEPS:
        return ""
    tenths = np.array_split(np.array(losses), 10)
    middle, end = tenths[5].mean(), tenths[-1].mean()
    # If the loss is noisy, one batch is a poor estimate of the initial loss, so average the first tenth.
    start = tenths[0].mean() if not is_full_batch and tenths[-1].std() > 0.1 * abs(end) else losses[0]
    if end > _MAX_MEAN_LOSS_RATIO * abs(start) > 0:
        return _describe_divergence(start, end)
    if start and not end < start - _MIN_LOSS_DECREASE * abs(start):
        return f"This run learnt next to nothing: its loss went from {start:.4g} to {end:.4g}."
    for class_count in range(2, _MAX_CLASSES + 1):
        if all(
            math.isclose(loss, math.log(class_count), rel_tol=_CHANCE_LOSS_TOLERANCE)
            for loss in (middle, end)
        ):
            return (
                f"This run seems to have learnt nothing: its loss stays at {end:.4g}, "
                f"which is that of a uniform prediction over {class_count} classes."
            )
    return ""


def _describe_divergence(start: float, end: float) -> str:
    return f"This run diverged: its loss rose from {start:.4g} to {end:.4g}. Lower the learning rate."


def append_scores(curves: dict[str, list[float]], scores: dict[str, float]) -> None:
    for name, score in scores.items():
        curves.setdefault(name, []).append(score)
