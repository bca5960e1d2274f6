"""`minimize`: SciPy's L-BFGS-B, on the library's gradients."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..autograd.arrays import Array, all_finite
from ..autograd.backward import make_unit_gradient, require_finite_cost, require_not_nested
from ..autograd.core import Tensor, Value
from ..autograd.state import assign
from ..autograd.transactions import transaction
from ..compiler import Jitted
from ..transforms.grad import as_parameter_list, compute_value_and_gradient

_OPTIONS = ("maxiter", "maxfun", "ftol", "gtol", "maxcor", "maxls")


def minimize(
    cost: Callable[[], Tensor],
    params: Tensor | Iterable[Tensor],
    *,
    callback: Callable[[Any], object] | None = None,
    backend: str = "auto",
    **options: Any,
) -> Any:
    """Move `params` to a minimum of `cost()` with L-BFGS, and return SciPy's `OptimizeResult`.

    The options are those of SciPy's L-BFGS-B: `maxiter`, `maxfun`, `ftol`, `gtol`, `maxcor` and `maxls`.
    `callback(result)` runs after each iteration, with the cost in `result.fun`, and may raise StopIteration.
    `backend` is that of `jit`, and the result also has `.backend` and `.backend_reason`.

    >>> w = Tensor([0.0, 0.0], requires_grad=True)
    >>> result = minimize(lambda: np.sum((w - [1, 2]) ** 2), [w])
    >>> result.success, w.data.round(6).tolist()
    (True, [1.0, 2.0])
    """
    try:
        import scipy.optimize
    except ImportError as error:
        raise ImportError("minimize needs SciPy. Install it with: pip install scipy") from error
    require_not_nested("minimize()")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(
            f"minimize() has no option {unknown[0]!r}. Use callback, backend, {', '.join(_OPTIONS)}."
        )
    trainable = [param for param in as_parameter_list(params, "minimize()") if param.requires_grad]
    if not trainable:
        raise ValueError("minimize() got no parameter with requires_grad=True. Unfreeze at least one.")
    _require_deterministic(cost)
    objective = _FlatObjective(cost, trainable, backend)

    def on_iteration(intermediate_result: Any) -> None:  # SciPy requires this parameter name
        objective.accept_point(intermediate_result.x)
        if callback is not None:
            callback(intermediate_result)

    try:
        result = scipy.optimize.minimize(
            objective.evaluate,
            objective.point,
            method="L-BFGS-B",
            jac=True,
            options=options,
            callback=on_iteration,
        )
        objective.accept_point(result.x)
    finally:  # an error or Ctrl-C leaves the last iteration's values, not a trial point
        objective.assign_point(objective.point)
    result.backend = objective.jitted_cost.backend
    result.backend_reason = objective.jitted_cost.backend_reason
    return result


def _require_deterministic(cost: Callable[[], Tensor]) -> None:
    if not callable(cost):
        raise TypeError(
            "minimize() needs a function that computes the cost: minimize(lambda: cost(x, y), params)."
        )
    values = []
    for _ in range(2):
        value = cost()
        make_unit_gradient(value, "minimize()")
        require_finite_cost(value)
        values.append(value.item())
    if not math.isclose(*values, rel_tol=1e-6):
        raise ValueError(
            f"minimize() needs the same cost for the same parameters, and got {values[0]:.7g} and then "
            f"{values[1]:.7g}. Switch off dropout with model.eval(), and draw any noise outside the cost."
        )


class _FlatObjective:
    """The cost as a function of one float64 vector of all the parameters, as SciPy requires."""

    def __init__(self, cost: Callable[[], Tensor], params: list[Tensor], backend: str) -> None:
        self.params = params
        self.point = np.concatenate([param.read().ravel() for param in params], dtype=np.float64)
        self.latest: tuple[float, Array] | None = None  # the last finite cost, with its gradient
        self.accepted: tuple[float, Array] | None = None  # the cost and gradient at `point`

        def evaluate_cost() -> tuple[Tensor, list[Value]]:
            value, gradients = compute_value_and_gradient(cost, params, "minimize()")
            return value.detach(), [gradients[param] for param in params]

        self.jitted_cost = Jitted(evaluate_cost, backend)  # unlike `jit`, it falls back silently

    def assign_point(self, point: Array) -> None:
        start = 0
        with transaction(), np.errstate(over="ignore"):
            for param in self.params:
                assign(param, point[start : start + param.size].reshape(param.shape).astype(param.dtype))
                start += param.size

    def accept_point(self, point: Array) -> None:
        self.point, self.accepted = point.copy(), self.latest

    def evaluate(self, point: Array) -> tuple[float, Array]:
        try:
            self.latest = self._compute_cost_and_gradient(point)
        except ArithmeticError, ValueError:  # such as overflow, a LinAlgError or a failed `require`
            if self.accepted is None:
                raise
            self._compute_cost_and_gradient(self.point)  # an error that `point` did not cause recurs here
            # The trial step went too far. Given infinity, SciPy would stop and report success. Given a
            # higher cost and a reversed gradient, it tries a shorter step.
            last_value, last_gradient = self.accepted
            return last_value + abs(last_value) + 1, -last_gradient
        self.accepted = self.accepted or self.latest
        return self.latest

    def _compute_cost_and_gradient(self, point: Array) -> tuple[float, Array]:
        self.assign_point(point)
        with transaction():
            value, gradients = self.jitted_cost()
            gradient = np.concatenate([part.ravel() for part in gradients], dtype=np.float64)
            if not all_finite(gradient):
                raise FloatingPointError(
                    "the gradient is not finite. Start away from infinite derivatives, as of np.sqrt at 0."
                )
        return value.item(), gradient
