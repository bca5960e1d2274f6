"""Validation of the estimators' constructor parameters."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from .network import ACTIVATIONS, NON_LIST_TYPES, as_list


class InvalidParameterError(ValueError, TypeError):
    """Both a ValueError and a TypeError, like scikit-learn's."""


class Constraint(NamedTuple):
    description: str
    is_valid: Callable[[Any], Any]


def _allow_strings(*names: str) -> Constraint:
    return Constraint(" or ".join(map(repr, names)), lambda value: isinstance(value, str) and value in names)


def _allow_numbers(description: str, is_valid: Callable[[Any], bool], number_type: type = Real) -> Constraint:
    return Constraint(description, lambda value: isinstance(value, number_type) and is_valid(value))


def _allow_any(*constraints: Constraint) -> Constraint:
    description = ", or ".join(constraint.description for constraint in constraints)
    return Constraint(
        description, lambda value: any(constraint.is_valid(value) for constraint in constraints)
    )


def _allow_per_layer(constraint: Constraint) -> Constraint:
    def is_valid(value: Any) -> bool:
        values = as_list(value)
        return all(map(constraint.is_valid, values if isinstance(values, list) else [value]))

    return Constraint(f"{constraint.description}, or a list with one for each hidden layer", is_valid)


_BOOLEAN = Constraint("True or False", lambda value: isinstance(value, bool | np.bool))
_POSITIVE_INTEGER = _allow_numbers("an integer >= 1", lambda value: value >= 1, Integral)
_POSITIVE = _allow_numbers("a finite number > 0", lambda value: 0 < value < math.inf)
_NON_NEGATIVE = _allow_numbers("a finite number >= 0", lambda value: 0 <= value < math.inf)
_FRACTION = _allow_numbers("a number in [0, 1)", lambda value: 0 <= value < 1)
_NONE = Constraint("None", lambda value: value is None)

_SHARED_CONSTRAINTS = {
    "hidden_layer_sizes": _allow_per_layer(
        _allow_numbers("> 0 and an integer", lambda value: value > 0, Integral)
    ),
    "activation": _allow_per_layer(
        _allow_any(_allow_strings(*ACTIVATIONS), Constraint("a function", callable))
    ),
    "solver": _allow_strings("adam", "sgd", "lbfgs"),
    "batch_size": _allow_any(_allow_strings("auto"), _POSITIVE_INTEGER),
    "learning_rate": _allow_strings("constant", "invscaling", "adaptive"),
    "random_state": _allow_any(
        _NONE,
        _allow_numbers("an integer in [0, 2**32 - 1]", lambda value: 0 <= value < 2**32, Integral),
        Constraint("a NumPy RandomState", lambda value: isinstance(value, np.random.RandomState)),
    ),
    "verbose": _allow_any(_BOOLEAN, _allow_numbers("an integer >= 0", lambda value: value >= 0, Integral)),
    "momentum": _allow_numbers("a number in [0, 1]", lambda value: 0 <= value <= 1),
    "n_iter_no_change": _allow_any(
        _POSITIVE_INTEGER, _allow_numbers("np.inf", lambda value: value == math.inf)
    ),
    "dropout": _allow_per_layer(_FRACTION),
    **dict.fromkeys(["alpha", "power_t", "tol"], _NON_NEGATIVE),
    **dict.fromkeys(["learning_rate_init", "epsilon"], _POSITIVE),
    **dict.fromkeys(["max_iter", "max_fun"], _POSITIVE_INTEGER),
    **dict.fromkeys(["validation_fraction", "beta_1", "beta_2"], _FRACTION),
    **dict.fromkeys(["shuffle", "warm_start", "nesterovs_momentum", "early_stopping"], _BOOLEAN),
}
CLASSIFIER_CONSTRAINTS = _SHARED_CONSTRAINTS | {
    "class_weight": _allow_any(
        _NONE,
        _allow_strings("balanced"),
        Constraint("a dict, or a list of dicts", lambda value: isinstance(value, dict | list)),
    )
}
REGRESSOR_CONSTRAINTS = _SHARED_CONSTRAINTS | {
    "loss": _allow_strings("squared_error", "poisson", "absolute_error", "huber"),
    "huber_delta": _POSITIVE,
}


def check_parameters(mlp: Any, constraints: dict[str, Constraint]) -> None:
    for name, constraint in constraints.items():
        if not constraint.is_valid(value := getattr(mlp, name)):
            raise InvalidParameterError(
                f"The {name!r} parameter of {type(mlp).__name__} must be {constraint.description}. "
                f"Got {value!r}."
            )


def snapshot_parameters(mlp: Any, constraints: dict[str, Constraint]) -> list[Any]:
    """A value that differs from a later snapshot if a parameter has changed, even inside a list."""
    values = attrgetter(*constraints)(mlp)
    return [
        *map(type, values),
        *[value if type(value) in NON_LIST_TYPES else as_list(value) for value in values],
    ]
