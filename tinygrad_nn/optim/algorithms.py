"""The optimisation algorithms, with PyTorch's formulas and argument names."""

from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Tensor, Value
from .optimizer import Optimizer, State
from .parameter_groups import LearningRate, Parameters


def _validate_hyperparameter(name: str, value: float, upper_bound: float = np.inf) -> float:
    if not 0 <= value < upper_bound:
        raise ValueError(f"{name} must be >= 0 and < {upper_bound}, got {value}.")
    return float(value)


def _validate_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


class SGD(Optimizer):
    """g ← grad + weight_decay · w;  v ← momentum · v + g;  w ← w - lr · v, or lr · (g + momentum · v).

    >>> w = Tensor([1.0], requires_grad=True)
    >>> (w * w).backward()
    >>> SGD([w], lr=0.1).step()
    >>> w.data
    array([0.8])
    """

    elementwise = True

    def __init__(
        self,
        params: Parameters,
        lr: LearningRate = 0.1,
        momentum: float = 0,
        nesterov: bool = False,
        weight_decay: float = 0,
        *,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, clip_norm=clip_norm)
        if not isinstance(nesterov, bool | np.bool):
            raise TypeError(
                f"SGD: nesterov, the fourth argument, must be True or False, got {nesterov!r}. "
                "There is no dampening: pass the other settings by name."
            )
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs momentum, such as momentum=0.9.")
        self.momentum, self.nesterov = self._validate_setting("momentum", momentum), nesterov
        self.weight_decay = self._validate_setting("weight_decay", weight_decay)

    def _validate_setting(self, name: str, value: Any) -> Any:
        if name in ("momentum", "weight_decay"):
            return _validate_hyperparameter(name, value)
        return _validate_flag(name, value) if name == "nesterov" else super()._validate_setting(name, value)

    def _can_skip_zero_rows(self) -> bool:
        is_overridden = getattr(self.update, "__func__", None) is not _SGD_UPDATE
        return not (self.momentum or self.weight_decay or is_overridden)

    def initial_state(self, param: Array) -> State:
        return {"momentum_buffer": np.zeros(param.shape, param.dtype)}

    def update(self, param: Value, grad: Value, state: State) -> tuple[Value, State]:
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        if not self.momentum:
            return param - self.lr * grad, {}
        velocity = self.momentum * state["momentum_buffer"] + grad
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return param - self.lr * direction, {"momentum_buffer": velocity}


_SGD_UPDATE = SGD.update


class Adam(Optimizer):
    """m ← β₁m + (1 - β₁)g;  v ← β₂v + (1 - β₂)g²;  w ← w - lr · m̂ / (√v̂ + eps), with m̂ = m / (1 - β₁ᵗ).

    v̂ is corrected likewise, and `weight_decay` · w is added to the gradient g. With `lazy`, a step skips each
    row of an `Embedding`, and each column of a `Dense` with sparse input, whose gradient is all 0.

    >>> w = Tensor([0.0], requires_grad=True)
    >>> (5 * w).backward()
    >>> Adam([w], lr=0.1).step()
    >>> w.data.round(6)
    array([-0.1])
    """

    elementwise = True
    lazy = False  # pickles of 0.1.0 and 0.2.0 lack the attribute

    def __init__(
        self,
        params: Parameters,
        lr: LearningRate = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        clip_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(params, lr, clip_norm=clip_norm)
        self.lazy = self._validate_setting("lazy", lazy)
        self.betas, self.eps = self._validate_setting("betas", betas), self._validate_setting("eps", eps)
        self.weight_decay = self._validate_setting("weight_decay", weight_decay)

    def _validate_setting(self, name: str, value: Any) -> Any:
        if name in ("eps", "weight_decay"):
            return _validate_hyperparameter(name, value)
        if name == "lazy":
            return _validate_flag(name, value)
        if name != "betas":
            return super()._validate_setting(name, value)
        if np.shape(value) != (2,):
            raise ValueError(f"betas must be a pair, such as (0.9, 0.999), got {value!r}.")
        return tuple([_validate_hyperparameter(f"betas[{k}]", beta, 1) for k, beta in enumerate(value)])

    def _get_lazy_axis(self, param: Tensor) -> int | None:
        return param.sparse_axis if self.lazy else None

    def initial_state(self, param: Array) -> State:
        return {name: np.zeros(param.shape, param.dtype) for name in ("exp_avg", "exp_avg_sq")} | {"step": 0}

    def apply_weight_decay(self, param: Value, grad: Value) -> tuple[Value, Value]:
        return param, grad + self.weight_decay * param

    def update(self, param: Value, grad: Value, state: State) -> tuple[Value, State]:
        if self.weight_decay:
            param, grad = self.apply_weight_decay(param, grad)
        (beta1, beta2), step = self.betas, state["step"] + 1
        first_moment = beta1 * state["exp_avg"] + (1 - beta1) * grad
        second_moment = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        # The bias corrections are folded into two scalars, which leaves one division for each weight.
        sqrt_correction = np.sqrt(1 - beta2**step)
        step_size = (self.lr * sqrt_correction / (1 - beta1**step)).astype(param.dtype)
        eps = (self.eps * sqrt_correction).astype(param.dtype)
        new_param = param - step_size * first_moment / (np.sqrt(second_moment) + eps)
        return new_param, {"exp_avg": first_moment, "exp_avg_sq": second_moment, "step": step}


class AdamW(Adam):
    """`Adam` with the decay kept out of the moments: w ← (1 - lr · weight_decay) · w before each step.

    >>> w = Tensor([1.0], requires_grad=True)
    >>> (0 * w).backward()
    >>> AdamW([w], lr=0.1, weight_decay=0.5).step()
    >>> w.data
    array([0.95])
    """

    elementwise = True

    def __init__(
        self,
        params: Parameters,
        lr: LearningRate = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, clip_norm=clip_norm, lazy=lazy)

    def apply_weight_decay(self, param: Value, grad: Value) -> tuple[Value, Value]:
        return param * (1 - self.lr * self.weight_decay), grad
