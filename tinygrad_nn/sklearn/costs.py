"""The estimators' cost function: a loss plus an L2 penalty."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd.core import Tensor, Value
from ..nn.losses import Loss, l2_penalty


class PoissonLoss(Loss):
    """The mean of half the Poisson deviance: y log(y / μ) - y + μ, with μ = exp(prediction)."""

    def terms(self, prediction: Tensor, target: Tensor) -> tuple[Value, None]:
        counts = self._align_target(prediction, target)
        return counts * (np.log(np.where(counts > 0, counts, 1)) - prediction - 1) + np.exp(prediction), None


@dataclass
class Cost:
    """value_scale · loss + alpha/2 · Σ w² / (batch size · mean weight).

    For squared error over several outputs, scikit-learn reports their mean and differentiates their sum.
    Separate factors for the value and the gradient preserve the meaning of its `tol` and `alpha`.
    A `Cost` must not reference the estimator, whose changing attributes would invalidate compiled code.
    """

    loss: Loss
    value_scale: float
    gradient_scale: float
    alpha: float
    weights: list[Tensor]

    def __call__(
        self, output: Tensor, target: Value, sample_weight: Value = None, *, mean_weight: Value = None
    ) -> Any:
        """`mean_weight` is over all training samples: a per-batch mean would cancel the weights."""
        loss = self.loss(output, target, sample_weight, mean_weight=mean_weight)
        cost = self.gradient_scale * loss
        if self.value_scale != self.gradient_scale:
            cost = cost + (self.value_scale - self.gradient_scale) * loss.detach()
        if not self.alpha:
            return cost
        penalty = l2_penalty(self.weights) * (self.alpha / 2 / len(output))
        return cost + (penalty if mean_weight is None else penalty / mean_weight.astype(penalty.dtype))
