"""`Optimizer`: all of a step except the update formula."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from ..autograd.arrays import Array, make_quiet_context
from ..autograd.checks import require_finite
from ..autograd.context import context
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.locks import call_with_write_lock
from ..autograd.migration_hints import DETACH_HINT
from ..autograd.sparse_gradient import get_sparse_grad
from ..autograd.state import assign, replace_values
from ..autograd.tensor_util import as_untracked
from ..autograd.transactions import transaction
from ..ir.base_tracer import evaluate_schedule
from ..ops.rows import coalesce_gradient
from ..ops.structural import MIN_SPARSE_TABLE_SIZE
from ..transforms.grad import as_parameter_list
from .flat_parameters import FlatParameterGroup, States, make_separate_groups
from .parameter_groups import (
    LearningRate,
    ParameterGroup,
    ParameterGroupView,
    Parameters,
    get_hyperparameter_names,
    split_into_groups,
    validate_lr,
)
from .row_operands import keep_unused_rows, make_row_group

type State = dict[str, Value]
type SparseOperands = dict[Tensor, tuple[FlatParameterGroup, int | None]]  # each with its lazy axis

_STALE_GRADIENT_MESSAGE = (
    "the gradient comes from a forward pass through weights that this optimiser has since replaced. "
    f"{DETACH_HINT} Otherwise, compute the cost again after each step(): move the forward pass into the "
    "loop, and compute what depends on a parameter in forward, not in __init__."
)


class Optimizer:
    """The base of optimisers. A subclass defines `update`, which gets arrays, or Tensors when it is compiled.

    `params` is a list of parameters, or of groups with their own hyperparameters, such as
    `{"params": layer.parameters(), "lr": 0.01}`. `lr` is a number or a function of the step, counted from 0.
    `clip_norm` scales all gradients by min(1, clip_norm / their global norm). A float16 parameter is
    updated in float32.

    >>> class SignDescent(Optimizer):
    ...     def update(self, param, grad, state):
    ...         return param - self.lr * np.sign(grad), state
    >>> w = Tensor([1.0], requires_grad=True)
    >>> (3 * w).backward()
    >>> SignDescent([w], lr=0.25).step()
    >>> w.data
    array([0.75])
    """

    unguarded_attributes = ("_default_lr", "_stepper")  # `jit` need not guard their contents
    opaque_attributes: tuple[str, ...] = (*unguarded_attributes, "seed", "rng")  # see `Structure`
    _stepper: Any = None  # the compiled step that `train` leaves for its next call

    def __init__(self, params: Parameters, lr: LearningRate, *, clip_norm: float | None = None) -> None:
        name = type(self).__name__
        self.params: list[Tensor] = []
        self._groups: list[ParameterGroup] = []
        self._default_lr = lr if callable(lr) else validate_lr(lr)
        self._rate: Value = None  # the current step's lr, or None between steps
        self.clip_norm = self._validate_setting("clip_norm", clip_norm)
        for group in split_into_groups(params, name):
            self.add_param_group(group)
        if not self.params:
            raise ValueError(f"{name}: no parameters were given. Pass model.parameters().")
        self.counter = Tensor(0)
        # `train` keeps its random state here, so that a run continues where it stopped.
        self.seed: int | None = None
        self.rng: np.random.Generator | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_groups" not in state:  # version 0.1.0 pickled `_lr`, and 0.2.0 `_fixed_rate` and `_schedule`
            lr, fixed_rate, schedule, _ = (
                vars(self).pop(name, None) for name in ("_lr", "_fixed_rate", "_schedule", "_bundler")
            )
            if lr is None:
                lr = fixed_rate.item() if schedule is None else schedule
            self._default_lr, self._groups = lr, [ParameterGroup(self.params, lr, {})]

    def __repr__(self) -> str:
        settings = {"lr": getattr(self.lr, "__name__", "a schedule") if callable(self.lr) else self.lr}
        for name, value in vars(self).items():
            if value and isinstance(value, float | bool | tuple) and not name.startswith("_"):
                settings[name] = value
        arguments = ", ".join(f"{name}={value}" for name, value in settings.items())
        weight_count = sum(param.size for param in self.params)
        groups = f" in {len(self._groups)} groups" if len(self._groups) > 1 else ""
        counts = f"{weight_count:,} parameters{groups}, {self.steps:,} steps taken"
        return f"{type(self).__name__}({arguments})  # {counts}"

    def initial_state(self, param: Array) -> State:
        """The optimiser state for one parameter, such as zeros of its shape."""
        return {}

    def update(self, param: Value, grad: Value, state: State) -> tuple[Value, State]:
        """The new parameter and state. Modify no argument. `self.lr` is this step's learning rate."""
        raise NotImplementedError(f"{type(self).__name__} needs an update(self, param, grad, state) method.")

    @cached_property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        state: dict[Tensor, dict[str, Tensor]] = {}
        for group in self._groups:
            state |= self._create_state(group)
        # `save` on another thread may have created it first.
        stored: dict[Tensor, dict[str, Tensor]] = vars(self).setdefault("state", state)
        return stored

    def _create_state(self, group: ParameterGroup) -> dict[Tensor, dict[str, Tensor]]:
        initial_state = self._apply_overrides(group).initial_state
        return {
            p: {
                key: _make_state_tensor(value)
                for key, value in initial_state(p.read().astype(_get_update_dtype(p))).items()
            }
            for p in group.params
        }

    @property
    def param_groups(self) -> tuple[ParameterGroupView, ...]:
        """One dict-like object for each group, with "params" and the hyperparameters, which can be assigned.

        >>> a, b = Tensor([1.0], requires_grad=True), Tensor([1.0], requires_grad=True)
        >>> optimizer = Optimizer([{"params": a}, {"params": b, "lr": 0.5}], lr=0.1)
        >>> for group in optimizer.param_groups:
        ...     group["lr"] /= 2
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.05, 0.25]
        """
        return tuple([ParameterGroupView(self, group) for group in self._groups])

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a group, such as `{"params": layer.parameters(), "lr": 0.01}`, with a new optimiser state."""
        name, index = type(self).__name__, len(self._groups)
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f'{name}: group {index} must be a dict with the key "params".')
        params = as_parameter_list(param_group["params"], name)
        for other_index, other in enumerate(self._groups):
            if shared := set(other.params).intersection(params):
                param = min(shared, key=params.index)
                raise ValueError(
                    f"{name}: {param.name or 'a parameter'} with shape {param.shape} is in groups "
                    f"{other_index} and {index}. Put each parameter, even a shared one, in only one group."
                )
        overrides = {
            key: self._validate_setting(key, value)
            for key, value in param_group.items()
            if key not in ("params", "lr")
        }
        group = ParameterGroup(params, param_group.get("lr", self._default_lr), overrides)
        if "state" in vars(self):
            self.state = self.state | self._create_state(group)
        self._groups, self.params = [*self._groups, group], self.params + params

    def _validate_setting(self, name: str, value: Any) -> Any:
        """`value` as the hyperparameter `name`. Raises if there is none, or `value` is out of range."""
        if name not in (names := get_hyperparameter_names(self)):
            raise ValueError(
                f"{type(self).__name__}: a parameter group has the unknown key {name!r}. "
                f"Its keys can be params, {', '.join(names)}."
            )
        if name == "clip_norm" and value is not None and not value > 0:
            raise ValueError(f"{type(self).__name__}: clip_norm must be > 0, got {value}.")
        return value

    def _apply_overrides(self, group: ParameterGroup) -> Self:
        """This optimiser, or a temporary shallow copy whose attributes have the values for `group`."""
        if not group.overrides:
            return self
        for name in group.overrides:
            if not hasattr(self, name):
                raise ValueError(
                    f"a parameter group sets {name}, but {type(self).__name__} has no such attribute. "
                    f"In __init__, set self.{name} = {name}."
                )
        # The monitor does not guard reads of the copy, but `vars` makes it guard every attribute of `self`.
        optimizer = object.__new__(type(self))
        vars(optimizer).update(vars(self), **group.overrides)
        return optimizer

    @property
    def lr(self) -> Any:
        """The learning rate of the first group. Assigning it sets all groups, whose rates must be equal."""
        return self._groups[0].get_lr() if self._rate is None else self._rate

    @lr.setter
    def lr(self, lr: LearningRate) -> None:
        if any(group.get_lr() != self.lr for group in self._groups[1:]):
            raise ValueError(
                "the parameter groups have different learning rates, which one lr would replace. "
                'Assign group["lr"] for each group in optimizer.param_groups.'
            )
        for group in self._groups:
            group.set_lr(lr)

    @property
    def steps(self) -> int:
        """The number of completed steps."""
        count: int = self.counter.item()
        return count

    def zero_grad(self) -> None:
        """Clear the gradients, which otherwise accumulate over backward passes."""
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Update every parameter that has a `.grad`. If any result is not finite, none is changed."""
        make_quiet_context().run(self._apply_step)

    def _can_skip_zero_rows(self) -> bool:
        """Whether `update` is elementwise, reads no state, and changes no weight whose gradient is 0."""
        return False

    def _get_lazy_axis(self, param: Tensor) -> int | None:
        """The axis of `param` along which a position whose gradient is all 0 is not updated, if any."""
        return None

    def _apply_step(self) -> None:
        states = self.state  # created first, so that the copies in `optimizers` share it
        optimizers = {
            group: self._apply_overrides(group) if group.overrides else self for group in self._groups
        }
        gradients, sparse_operands = self._collect_gradients(optimizers)
        if self.clip_norm is not None or len(optimizers) > 1 or self._groups[0].overrides:
            self._clip_groups(gradients)
        rates, counter = self._evaluate_rates(), self.counter
        with transaction():
            # `counter` stays locked in the transaction, so no other thread's `save` reads `_rate` as `lr`.
            call_with_write_lock((counter,), tuple)
            for group, optimizer in optimizers.items():
                optimizer._step_group(group, rates[group], gradients, states, sparse_operands, self)
                if optimizer is not self:
                    self._require_unchanged(optimizer, group)
            if context.tracer:
                assign(counter, as_untracked(counter) + 1)
            else:  # avoids the conversions and checks of `assign`
                count = counter.node.value
                replace_values([counter], [np.array(count.item() + 1, count.dtype)])

    def _step_group(
        self,
        group: ParameterGroup,
        lr: Value,
        gradients: Mapping[Tensor, Value],
        states: States,
        sparse_operands: SparseOperands,
        by: Optimizer,
    ) -> None:
        """`by` is the optimiser whose `step` was called, of which `self` may be a temporary copy."""
        params = [param for param in group.params if param in gradients]
        can_flatten = _is_elementwise(type(self)) and not context.tracer
        make_operands = group.flat_cache.begin_step if can_flatten else make_separate_groups
        try:
            if sparse_operands:
                for operands, lazy_axis in [sparse_operands[p] for p in params if p in sparse_operands]:
                    self._update_operands(operands, gradients, lr, by, lazy_axis)
                params = [param for param in params if param not in sparse_operands]
            for operands in make_operands(params, states):
                self._update_operands(operands, gradients, lr, by)
        finally:
            self._rate = None
        if can_flatten:
            group.flat_cache.end_step()

    def _clip_groups(self, gradients: dict[Tensor, Value]) -> None:
        """A group with its own `clip_norm` is clipped alone, and all the others together."""
        own = [group for group in self._groups if "clip_norm" in group.overrides]
        others = [param for group in self._groups if group not in own for param in group.params]
        parts = [(others, self.clip_norm), *[(group.params, group.overrides["clip_norm"]) for group in own]]
        for params, max_norm in parts:
            if max_norm is not None and (selected := {p: gradients[p] for p in params if p in gradients}):
                gradients |= _clip_gradients(selected, max_norm)

    def _evaluate_rates(self) -> dict[ParameterGroup, Value]:
        """This step's lr for each group. A schedule that groups share is called once."""
        rates, rates_by_schedule = {}, {}
        for group in self._groups:
            if (schedule := group.schedule) is None:
                rates[group] = as_untracked(group.fixed_rate)
                continue
            if id(schedule) not in rates_by_schedule:
                rates_by_schedule[id(schedule)] = evaluate_schedule(schedule, validate_lr, self.counter)
            rates[group] = rates_by_schedule[id(schedule)]
        return rates

    def _require_unchanged(self, temporary: Optimizer, group: ParameterGroup) -> None:
        """An attribute that `update` assigns on the result of `_apply_overrides` would be lost."""
        expected = vars(self) | group.overrides
        for name, value in vars(temporary).items():
            if name not in expected or value is not expected[name]:
                raise RuntimeError(
                    f"{type(self).__name__}.update assigns self.{name}, which parameter groups do not "
                    "support. Declare that value in initial_state, and return it in the state."
                )

    def _select_rows(self, param: Tensor, sparse_operands: SparseOperands) -> Value:
        """The gradient to apply. If some rows must not change, `param` is added to `sparse_operands`."""
        lazy_axis, sparse = self._get_lazy_axis(param), get_sparse_grad(param)
        is_lazy = sparse and lazy_axis == sparse.axis and _is_elementwise(type(self))
        if is_lazy or (sparse and self._can_skip_zero_rows()):
            index, rows = coalesce_gradient(sparse)
            operands = make_row_group(param, self.state[param] if is_lazy else {}, index, sparse.axis)
            sparse_operands[param] = operands, None if lazy_axis is None else 0
            return rows
        if lazy_axis is not None:
            sparse_operands[param] = make_separate_groups([param], self.state)[0], lazy_axis
        return _require_shape(param.grad, param)

    def _collect_gradients(
        self, optimizers: dict[ParameterGroup, Self]
    ) -> tuple[dict[Tensor, Value], SparseOperands]:
        """A gradient has only the rows of its parameter's operands in the second result, if there are any."""
        gradients, has_gradient, passed_hook, tracer = {}, False, None, context.tracer
        sparse_operands: SparseOperands = {}
        for group, optimizer in optimizers.items():
            for param in group.params:
                is_dense = not tracer and param.sparse_axis is None and type(param.stored_grad) is np.ndarray
                grad = param.grad if is_dense else optimizer._select_rows(param, sparse_operands)
                if grad is None:
                    continue
                has_gradient, node = True, param.node
                if tracer:
                    grad = as_tensor(grad).astype(_get_update_dtype(param))
                elif not is_dense or grad.dtype is not node.value.dtype or grad.itemsize == 2:
                    grad = np.asarray(grad, _get_update_dtype(param))
                if is_dense and grad.shape != node.value.shape:
                    _require_shape(grad, param)
                # A model's parameters share one hook, so it runs once.
                if param.pre_update_hook and param.pre_update_hook is not passed_hook:
                    if reason := param.pre_update_hook():
                        raise RuntimeError(reason)
                    passed_hook = param.pre_update_hook
                if param.stale_for is not None and param.stale_for() is self:
                    raise RuntimeError(_STALE_GRADIENT_MESSAGE)
                if node.requires_grad:
                    gradients[param] = grad
        if not has_gradient:
            raise RuntimeError(
                "none of this optimiser's parameters has a gradient. Call cost.backward() before step(). If "
                "you did, the optimiser belongs to another model, perhaps one that you have since "
                "rebuilt: create a new one from model.parameters()."
            )
        return gradients, sparse_operands

    def _update_operands(
        self,
        group: FlatParameterGroup,
        gradients: Mapping[Tensor, Value],
        lr: Value,
        by: Optimizer,
        lazy_axis: int | None = None,
    ) -> None:
        weights, state = group
        self._rate = lr.astype(_get_update_dtype(weights.params[0]))
        grad = weights.concatenate([gradients[param] for param in weights.params])
        weights.require_finite(grad, _make_gradient_error)
        param = weights.read()
        if param.dtype != grad.dtype:
            param = param.astype(grad.dtype)
        old_state = {key: entry.read() for key, entry in state.items()}
        result = self.update(param, grad, old_state if lazy_axis is None else dict(old_state))
        if not isinstance(result, tuple):
            raise TypeError(f"{type(self).__name__}.update must return a pair: (new param, state).")
        if lazy_axis is not None:
            result = keep_unused_rows(grad, lazy_axis, (param, old_state), result)
        weights.assign(result[0], _make_update_error, by=by)
        for key, value in result[1].items():
            if key not in state:
                raise KeyError(f"update returned the state {key!r}. Declare it in initial_state.")
            state[key].assign(value, _make_update_error)


def _make_state_tensor(value: Any) -> Tensor:
    """A large array of zeros is stored as one broadcast element, since an update may never touch it."""
    if type(value) is not np.ndarray or value.size < MIN_SPARSE_TABLE_SIZE or value.any():
        return Tensor(value)
    tensor = Tensor(np.zeros((), value.dtype))
    tensor.node.value = np.broadcast_to(tensor.node.value, value.shape)
    return tensor


def _require_shape(grad: Value, param: Tensor) -> Value:
    if grad is not None and np.shape(grad) != param.shape:
        raise ValueError(f"a .grad has shape {np.shape(grad)}. Its parameter's shape is {param.shape}.")
    return grad


def _is_elementwise(optimizer_class: type) -> bool:
    """`elementwise` is not inherited, since a subclass may override `update`."""
    return bool(vars(optimizer_class).get("elementwise"))


def _get_update_dtype(param: Tensor) -> np.dtype[Any]:
    """In float16, eps, squared gradients and small products with lr underflow to 0."""
    dtype: np.dtype[Any] = param.node.value.dtype
    return np.dtype(np.float32) if dtype.char == "e" else dtype


def _make_nonfinite_error(quantity: str, param: Tensor) -> Exception:
    return FloatingPointError(
        f"the {quantity} of {param.name or 'a parameter'} with shape {param.shape} is not finite. "
        "Lower the learning rate, scale the inputs, or look for an infinite derivative, as of sqrt at 0."
    )


_make_gradient_error = partial(_make_nonfinite_error, "gradient")
_make_update_error = partial(_make_nonfinite_error, "update")


def _clip_gradients(gradients: Mapping[Tensor, Value], max_norm: float) -> dict[Tensor, Value]:
    for param, grad in gradients.items():
        require_finite(grad, partial(_make_gradient_error, param))
    # In float64, where the squares of float32 gradients cannot overflow.
    norm = np.sqrt(sum(np.square(grad.astype(np.float64)).sum() for grad in gradients.values()))
    require_finite(
        norm, lambda: FloatingPointError("the gradient norm is not finite. Lower the learning rate.")
    )
    scale = np.minimum(max_norm / (norm + 1e-6), 1.0)
    return {param: grad * scale.astype(grad.dtype) for param, grad in gradients.items()}
