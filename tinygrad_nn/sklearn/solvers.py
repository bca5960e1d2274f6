"""The three solvers. scikit-learn's SGD and Adam differ slightly from PyTorch's, which `optim` follows."""

import dataclasses
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..autograd.core import Tensor, Value
from ..autograd.state import assign, peek_value
from ..compiler import limit_blas_threads, select_rows
from ..nn.layers import Sequential
from ..optim import SGD, Adam
from ..optim.minimize import minimize
from ..optim.optimizer import Optimizer, State
from .costs import Cost
from .trainer import Data

_MIN_MULTIPLIES_FOR_THREADS = 10**8


class VelocitySGD(SGD):
    """The velocity includes the learning rate, so a new `lr` does not rescale earlier gradients."""

    elementwise = True
    first_rate: float | None = None
    opaque_attributes = (*Optimizer.opaque_attributes, "first_rate")

    def update(self, param: Value, grad: Value, state: State) -> tuple[Value, State]:
        scaled_grad = self.lr * grad
        velocity = self.momentum * state["momentum_buffer"] + scaled_grad
        delta = self.momentum * velocity + scaled_grad if self.nesterov else velocity
        return param - delta, {"momentum_buffer": velocity}


class RawEpsilonAdam(Adam):
    """`eps` is added to the root of the second moment before bias correction."""

    elementwise = True
    first_rate: float | None = None
    opaque_attributes = (*Optimizer.opaque_attributes, "first_rate")

    def update(self, param: Value, grad: Value, state: State) -> tuple[Value, State]:
        _, new_state = super().update(param, grad, state)
        correction1, correction2 = (1 - beta ** new_state["step"] for beta in self.betas)
        step_size = (self.lr * np.sqrt(correction2) / correction1).astype(param.dtype)
        delta = step_size * new_state["exp_avg"] / (np.sqrt(new_state["exp_avg_sq"]) + self.eps)
        return param - delta, new_state


def make_optimizer(mlp: Any, previous: Optimizer | None, params: list[Tensor]) -> Optimizer:
    """Continue from the moments, learning rate and step count of `previous`, if it has the same type."""
    lr = mlp.learning_rate_init
    optimizer = (
        VelocitySGD(params, lr, mlp.momentum, mlp.nesterovs_momentum and mlp.momentum > 0)
        if mlp.solver == "sgd"
        else RawEpsilonAdam(params, lr, (mlp.beta_1, mlp.beta_2), mlp.epsilon)
    )
    optimizer.first_rate = lr
    if not isinstance(previous, VelocitySGD | RawEpsilonAdam) or type(previous) is not type(optimizer):
        return optimizer
    if previous.first_rate in (None, lr):  # otherwise the user has set a new learning_rate_init
        optimizer.lr = previous.lr
    assign(optimizer.counter, previous.steps)
    if [param.shape for param in previous.params] == [param.shape for param in params]:
        for state, previous_state in zip(optimizer.state.values(), previous.state.values(), strict=True):
            for key, tensor in state.items():
                assign(tensor, peek_value(previous_state[key]).copy())
    return optimizer


def fit_lbfgs(mlp: Any, model: Sequential, cost: Cost, data: Data) -> None:
    """Minimise the full-batch `cost`, and set `n_iter_`, `backend_` and `loss_` on `mlp`."""
    x, *targets = [select_rows(table, slice(None)) for table in data]
    mean_weight = Tensor(data[2].mean(dtype=float)) if data[2:] else None
    # A line search needs the gradient to be the derivative of the value.
    consistent_cost = dataclasses.replace(cost, value_scale=cost.gradient_scale)
    # NumPy's and SciPy's BLAS threads contend for the cores, which only large matrix products amortise.
    multiply_count = len(x) * sum(weight.size for weight in cost.weights)
    with limit_blas_threads(multiply_count < _MIN_MULTIPLIES_FOR_THREADS):
        result = minimize(
            lambda: consistent_cost(model(x), *targets, mean_weight=mean_weight),
            model.parameters(),
            callback=(lambda step: print(f"loss = {step.fun:.8f}")) if mlp.verbose else None,
            maxiter=mlp.max_iter,
            maxfun=mlp.max_fun,
            gtol=mlp.tol,
        )
    if not result.success:
        warnings.warn(
            f"lbfgs failed to converge in {result.nit} iterations ({result.message}). "
            "Scale the data, or raise max_iter and max_fun.",
            ConvergenceWarning,
            stacklevel=4,
        )
    mlp.n_iter_, mlp.backend_ = int(result.nit), result.backend
    mlp.loss_ = cost(model(x), *targets, mean_weight=mean_weight).item()
