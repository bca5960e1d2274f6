"""An optimiser's state in a saved file: tensors under `PREFIX`, and the rest in the header."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..autograd.core import Tensor
from ..optim import SGD, Adam, Optimizer
from ..optim.parameter_groups import ParameterGroup, validate_lr
from .container import to_json_types

PREFIX = "optimizer/"
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _name_parameters(optimizer: Optimizer, model_tensors: Mapping[str, Tensor]) -> dict[Tensor, str]:
    """Each parameter's first key in `model_tensors`. Those outside the model are numbered."""
    names = {tensor: name for name, tensor in reversed(list(model_tensors.items()))}
    external = [param for param in optimizer.params if param not in names]
    return names | {param: f"#{index}" for index, param in enumerate(external)}


def get_named_tensors(optimizer: Optimizer, model_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """State is keyed by its parameter's name. Parameters outside the model are included."""
    names = _name_parameters(optimizer, model_tensors)
    tensors = {"counter": optimizer.counter}
    tensors |= {name: param for param, name in names.items() if name not in model_tensors}
    for param, state in optimizer.state.items():
        tensors |= {f"{names[param]}/{key}": tensor for key, tensor in state.items()}
    return {PREFIX + name: tensor for name, tensor in tensors.items()}


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, int | float | str | np.number | np.bool)


def _get_settings(optimizer: Optimizer) -> dict[str, Any]:
    """Public attributes such as `betas`, which a callback may have changed since it was built."""
    return {
        name: value
        for name, value in vars(optimizer).copy().items()  # a training thread may add an attribute
        if _is_setting(value) and not name.startswith("_") and name not in ("seed", "rng")
    }


def serialize_optimizer(optimizer: Optimizer, model_tensors: Mapping[str, Tensor]) -> Any:
    """The optimiser's entry in the header. A schedule is code, so its `lr` is null."""
    rng = None if optimizer.rng is None else optimizer.rng.bit_generator.state
    _make_generator(rng)  # so that no file is written that cannot be loaded
    names = _name_parameters(optimizer, model_tensors)
    groups = [
        {
            "params": [names[param] for param in group.params],
            "lr": None if group.schedule is not None else group.get_lr(),
            "settings": group.overrides,
        }
        for group in optimizer._groups
    ]
    entry = {
        "class": type(optimizer).__name__,
        "groups": groups,
        "settings": _get_settings(optimizer),
        "seed": optimizer.seed,
        "rng": rng,
    }
    return to_json_types(entry, "the optimiser")


def parse_optimizer(
    optimizer: Optimizer, entry: Mapping[str, Any] | None, model_tensors: Mapping[str, Tensor]
) -> Callable[[], None]:
    """Validate `entry`, and return the function that applies it to `optimizer`."""
    if entry is None:
        raise ValueError("it holds no optimiser. Call load(path, model), and start with a fresh one.")
    if entry["class"] != type(optimizer).__name__:
        raise ValueError(
            f"it holds the state of {entry['class']}, not {type(optimizer).__name__}. "
            "Pass the same class of optimiser, or none."
        )
    if "groups" in entry:
        saved_groups = entry["groups"]
        _require_same_groups(optimizer, saved_groups, _name_parameters(optimizer, model_tensors))
    elif len(optimizer._groups) == 1:  # format versions 1 and 2 have one implicit group
        saved_groups = [{"lr": entry["lr"], "settings": {}}]
    else:
        raise _make_group_count_error(1, optimizer)
    groups = [
        (group, _parse_lr(group, saved["lr"]), _parse_overrides(optimizer, saved["settings"]))
        for group, saved in zip(optimizer._groups, saved_groups, strict=True)
    ]
    if (seed := entry["seed"]) is not None and (type(seed) is not int or seed < 0):
        raise _make_setting_error("seed", seed, "expected an integer >= 0, or null")
    current = _get_settings(optimizer)
    settings = {
        name: _parse_setting(optimizer, name, value, current[name])
        for name, value in entry["settings"].items()
        if name in current
    }
    attributes = {**settings, "seed": seed, "rng": _make_generator(entry["rng"])}

    def restore_optimizer() -> None:
        for group, lr, overrides in groups:
            group.set_lr(lr)
            group.overrides = overrides
        for name, value in attributes.items():
            setattr(optimizer, name, value)

    return restore_optimizer


def _require_same_groups(optimizer: Optimizer, saved_groups: Any, names: Mapping[Tensor, str]) -> None:
    if len(saved_groups) != len(optimizer._groups):
        raise _make_group_count_error(len(saved_groups), optimizer)
    saved_indices = {name: index for index, saved in enumerate(saved_groups) for name in saved["params"]}
    for index, group in enumerate(optimizer._groups):
        for name in (names[param] for param in group.params):
            if saved_indices.get(name, index) != index:
                raise ValueError(
                    f"it has {name} in parameter group {saved_indices[name]}, and the optimiser has it in "
                    f"group {index}. Build the optimiser with the same groups, in the same order."
                )


def _make_group_count_error(saved_count: int, optimizer: Optimizer) -> ValueError:
    return ValueError(
        f"its number of parameter groups is {saved_count}, and the optimiser's is {len(optimizer._groups)}. "
        "Build the optimiser with the same groups, in the same order."
    )


def _parse_lr(group: ParameterGroup, saved: Any) -> Any:
    if saved is not None:
        _require_same_type("lr", saved, 0.0)
        return validate_lr(saved)
    if group.schedule is None:
        raise ValueError(
            "its run followed a schedule, which is code and is not saved. "
            "Build the optimiser with that schedule as its lr; you can change .lr after loading."
        )
    return group.schedule


def _parse_overrides(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: optimizer._validate_setting(
            name, _parse_setting(optimizer, name, value, getattr(optimizer, name))
        )
        for name, value in saved.items()
    }


def _parse_setting(optimizer: Optimizer, name: str, saved: Any, current: Any) -> Any:
    """`saved` as the new value of the attribute `name`, after checking its type and range."""
    if saved == to_json_types(current, name):
        return current
    if not _is_setting(saved):
        raise _make_setting_error(name, saved, "expected a number, a string, a list or null")
    base = next(base for base in (SGD, Adam, Optimizer) if isinstance(optimizer, base))
    parameter = inspect.signature(base).parameters.get(name)
    if saved is not None and current is not None:
        _require_same_type(name, saved, current)
    if parameter is not None:
        if saved is not None or parameter.default is not None:
            _require_same_type(name, saved, 0.0 if parameter.default is None else parameter.default)
        if not isinstance(parameter.default, bool):
            try:  # the constructor defines the valid range
                base([Tensor(0.0, requires_grad=True)], 0.0, **{name: saved})
            except ValueError as error:
                raise _make_setting_error(name, saved, str(error).rstrip(".")) from None
    return saved if isinstance(current, list) else _convert_lists_to_tuples(saved)


def _require_same_type(name: str, saved: Any, example: Any) -> None:
    """Integers and floats are interchangeable, and a sequence's items are compared by position."""
    if isinstance(example, tuple | list):
        expected, matches = "a list", type(saved) is list
        for item, example_item in zip(saved if matches else (), example, strict=False):
            if example_item is not None:
                _require_same_type(name, item, example_item)
    elif isinstance(example, bool | np.bool):
        expected, matches = "true or false", saved in (True, False)
    elif isinstance(example, str):
        expected, matches = "a string", type(saved) is str
    else:
        expected, matches = "a number", type(saved) in (int, float)
    if not matches:
        raise _make_setting_error(name, saved, f"expected {expected}")


def _make_setting_error(name: str, value: Any, reason: str) -> ValueError:
    return ValueError(
        f"its optimiser setting {name} has the invalid value {reprlib.repr(value)}: {reason}. "
        "Use another copy, or call load(path, model) and start with a new optimiser."
    )


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _make_generator(state: Mapping[str, Any] | None) -> np.random.Generator | None:
    if state is None:
        return None
    if (class_name := state["bit_generator"]) not in _BIT_GENERATORS:
        raise ValueError(
            f"the run shuffles with {class_name}. Give train one of NumPy's generators, or a seed."
        )
    bit_generator = getattr(np.random, class_name)(0)
    bit_generator.state = state
    return np.random.Generator(bit_generator)
