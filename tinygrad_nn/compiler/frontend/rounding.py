"""Estimates how much the order of summation can change the values of a trace.

NumPy chooses that order from the memory layout, which differs between the eager run and the traced run.
If a sum's terms cancel, as in the gradient of a bias before batch norm, all its digits depend on the order.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np

from ...autograd.arrays import Array
from ...autograd.core import OpKind, reduce_sum
from ...ir.interpreter import Interpreter, bind_forward
from ...ir.trace import Op, Trace

_TRIAL_COUNT = 3
_TERMS_PER_ULP = 16  # a sequential sum's error grows by one unit in the last place per this many terms


class RoundingEstimator:
    """`sources` maps the value id of each input, state and constant to its value."""

    def __init__(self, trace: Trace, sources: Mapping[int, Array]) -> None:
        self.trace, self.sources = trace, sources

    def estimate_error(self, value_id: int | None) -> float:
        """The largest change in the value when each sum is perturbed by one ulp of its terms."""
        return 0.0 if value_id is None else self._errors[value_id]

    @cached_property
    def _errors(self) -> list[float]:
        baseline, errors = self._evaluate_trace(None), [0.0] * len(self.trace.ops)
        for seed in range(_TRIAL_COUNT):
            for value_id, perturbed in enumerate(self._evaluate_trace(np.random.default_rng(seed))):
                if perturbed is not baseline[value_id] and perturbed.dtype.kind == "f":
                    errors[value_id] = max(
                        errors[value_id], get_max_magnitude(perturbed - baseline[value_id])
                    )
        return errors

    def _evaluate_trace(self, rng: np.random.Generator | None) -> list[Array]:
        interpreter = Interpreter(self.trace.ops, partial(_bind_perturbed, rng))
        return interpreter.evaluate(lambda value_id, op: self.sources[value_id])


def _bind_perturbed(rng: np.random.Generator | None, op: Op) -> Callable[..., Array]:
    """Evaluate `op` on arrays. With an `rng`, a floating-point sum or product gets a random error."""
    forward = bind_forward(op)
    if rng is None or op.dtype.kind != "f" or not (op.primitive is reduce_sum or op.kind is OpKind.PRODUCT):
        return lambda *operands: np.asarray(forward(*operands))

    def evaluate_perturbed(*operands: Array) -> Array:
        value = np.asarray(forward(*operands))
        max_error = np.finfo(op.dtype).eps * forward(*map(abs, operands))
        if op.primitive is reduce_sum:  # NumPy sums across rows sequentially, so the errors accumulate
            max_error *= 1 + operands[0].size / max(value.size, 1) / _TERMS_PER_ULP
        return np.asarray(value + max_error * rng.uniform(-1, 1, op.shape), op.dtype)

    return evaluate_perturbed


def get_max_magnitude(values: Array) -> float:
    """The largest finite absolute value, or 0."""
    return float(np.abs(values[np.isfinite(values)].astype(float)).max(initial=0))
