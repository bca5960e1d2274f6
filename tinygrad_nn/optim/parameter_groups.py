"""Parameter groups: subsets of an optimiser's parameters, each with its own hyperparameters."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from typing import Any

from ..autograd.checks import require
from ..autograd.context import context
from ..autograd.core import Tensor, Value
from ..autograd.state import assign
from .flat_parameters import FlatGroupCache

type LearningRate = float | Callable[[int], float]
type Parameters = Tensor | Iterable[Tensor] | Iterable[Mapping[str, Any]]


def validate_lr(lr: Any) -> Value:
    if context.tracer and isinstance(lr, Tensor):
        require((lr >= 0) & (lr < math.inf), lambda: ValueError("lr must be a finite number >= 0."))
        return lr
    if lr is None or isinstance(lr, str) or not 0 <= lr < math.inf:
        raise ValueError(f"lr must be a finite number >= 0, got {lr!r}.")
    return float(lr)


class ParameterGroup:
    """`overrides` holds the hyperparameters, other than `lr`, that replace the optimiser's attributes."""

    unguarded_attributes = ("schedule", "flat_cache")  # Python calls `schedule` before each compiled step
    opaque_attributes = ("flat_cache",)

    def __init__(self, params: list[Tensor], lr: LearningRate, overrides: dict[str, Any]) -> None:
        self.params, self.overrides = params, overrides
        self.fixed_rate = Tensor(0.0)  # a tensor, so that a new lr needs no recompilation
        self.flat_cache = FlatGroupCache()
        self.set_lr(lr)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, flat_cache=FlatGroupCache())

    def get_lr(self) -> Any:
        return self.fixed_rate.item() if self.schedule is None else self.schedule

    def set_lr(self, lr: LearningRate) -> None:
        if not callable(lr):
            assign(self.fixed_rate, validate_lr(lr))
        self.schedule = lr if callable(lr) else None


def split_into_groups(params: Parameters, caller: str) -> list[Any]:
    """An optimiser's first argument as a list of dicts with the key "params"."""
    if isinstance(params, Mapping):
        raise TypeError(
            f'{caller}: params is a dict. Pass model.parameters(), or a list of groups: [{{"params": ...}}].'
        )
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        return [{"params": params}]
    items = list(params)
    return items if any(isinstance(item, Mapping) for item in items) else [{"params": items}]


def get_hyperparameter_names(optimizer: object) -> tuple[str, ...]:
    """The named arguments after `params` of the constructors of the class of `optimizer` and its bases."""
    optimizer_class: type = type(optimizer)
    return _get_constructor_arguments(optimizer_class)


@lru_cache(maxsize=64)
def _get_constructor_arguments(optimizer_class: type) -> tuple[str, ...]:
    constructors = [vars(base)["__init__"] for base in optimizer_class.__mro__ if "__init__" in vars(base)]
    names = [
        parameter.name
        for constructor in constructors
        for parameter in list(inspect.signature(constructor).parameters.values())[2:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return tuple(dict.fromkeys(names))


class ParameterGroupView(MutableMapping[str, Any]):
    """An item of `Optimizer.param_groups`: "params" and each hyperparameter, which can be assigned."""

    def __init__(self, optimizer: Any, group: ParameterGroup) -> None:
        self.optimizer, self.group = optimizer, group

    def __iter__(self) -> Iterator[str]:
        optimizer = self.optimizer
        names = [name for name in get_hyperparameter_names(optimizer) if hasattr(optimizer, name)]
        return iter(["params", *names])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return tuple(self.group.params)
        if key == "lr":
            return self.group.get_lr()
        if key not in list(self):
            raise KeyError(key)
        return self.group.overrides.get(key, getattr(self.optimizer, key))

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            return self.group.set_lr(value)
        if key == "params":
            raise TypeError("a group's params are fixed. To train more parameters, call add_param_group.")
        value = self.optimizer._validate_setting(key, value)
        if context.monitor:
            context.monitor.refuse(f"it changes the {key} of a parameter group", "Do that outside.")
        if len(self.optimizer._groups) == 1 and key not in self.group.overrides and key in list(self):
            setattr(self.optimizer, key, value)
        else:
            self.group.overrides[key] = value

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"the {key} of a parameter group cannot be deleted. Assign a new value.")

    def __repr__(self) -> str:
        return repr(dict(self))
