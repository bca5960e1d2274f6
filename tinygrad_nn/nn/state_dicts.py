"""Naming a module's tensors, and checking and copying the values of a state dict into them."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import as_numeric_array
from ..autograd.checks import require
from ..autograd.context import context, no_grad
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.state import assign
from ..autograd.tensor_util import is_leaf
from ..autograd.transactions import transaction
from ..introspection.classes import PACKAGE_DIRECTORY
from ..numpy_api.random import Random
from .attributes import get_computed_buffers, require_parameters_in_containers, require_saveable_state
from .buffers import resolve_temporary
from .traversal import TreeNode, iter_with_aliases

_MAX_LISTED_NAMES = 8
_MAX_NAME_LENGTH = 200


class NamedTensors(dict[str, Tensor]):
    """A module's tensors by dotted name."""

    # Versions before 0.3.0 saved neither indirect members nor computed buffers.
    formerly_omitted: frozenset[str] = frozenset()


class IncompatibleKeys(NamedTuple):
    """The result of `load_state_dict`."""

    missing_keys: list[str]  # in the model, and not in the state dict
    unexpected_keys: list[str]  # in the state dict, and not in the model


def collect_tensors(model: TreeNode, require_complete: bool) -> NamedTensors:
    """With `require_complete`, raise if `model` has state that is not among the result."""
    tensors, stream_names = NamedTensors(), dict[str, Any]()
    modules: dict[int, tuple[str, Any]] = {}
    indirect_names = set()
    for name, item, is_direct in iter_with_aliases(model):
        item = resolve_temporary(item)
        if isinstance(item, TreeNode):
            modules.setdefault(id(item), (name, item))
        elif isinstance(item, Random) or (isinstance(item, Tensor) and is_leaf(item.node)):
            members_by_name: dict[str, Any] = stream_names if isinstance(item, Random) else tensors
            if members_by_name.setdefault(name, item) is not item:
                raise ValueError(
                    f"two members of {type(model).__name__} have the name {name}, so one would not be saved. "
                    "Use keys that differ as strings and contain no dot, unlike 1 and '1'."
                )
            if not is_direct:
                indirect_names.add(name)
    computed_buffers = set()
    for name, module in modules.values():
        require_parameters_in_containers(module)
        if require_complete:
            require_saveable_state(module, name)
        computed_buffers.update(get_computed_buffers(module))
    tensors.formerly_omitted = frozenset(
        name for name, tensor in tensors.items() if name in indirect_names or tensor in computed_buffers
    )
    return tensors


def load_tensors(tensors: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    """Copy `state` into `tensors`, or raise and change nothing."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict: state must be a dict of arrays, got {type(state).__name__}. "
            "Pass other.state_dict(), or read a file with load(path, model)."
        )
    needs_gradient = any(isinstance(value, Tensor) and value.requires_grad for value in state.values())
    if needs_gradient and context.differentiating and context.grad_enabled:
        raise RuntimeError(
            "load_state_dict copies values, which detaches them. To differentiate a model's output in "
            "other weights, use functional_call."
        )
    missing = [name for name in tensors if name not in state]
    unexpected = [name for name in state if name not in tensors]
    is_earlier_format = strict and missing and set(missing) == getattr(tensors, "formerly_omitted", None)
    mismatches = [f"missing {name}" for name in missing if strict and not is_earlier_format]
    mismatches += [f"extra {name}" for name in unexpected if strict]
    with no_grad(), np.errstate(all="ignore"):  # the values may be another model's parameters
        values = {name: _convert_value(state[name], name, tensors[name]) for name in tensors if name in state}
        mismatches += [
            f"{name} has shape {value.shape}, and the model's has {tensors[name].shape}"
            for name, value in values.items()
            if value.shape != tensors[name].shape
        ]
        if mismatches:
            raise _make_mismatch_error(mismatches)
        first_names: dict[Tensor, str] = {}
        with transaction():
            for name, value in values.items():
                first_name = first_names.setdefault(tensors[name], name)
                if first_name == name:
                    assign(tensors[name], _cast_value(value, name, tensors[name].dtype))
                elif value is not values[first_name]:
                    _require_equal(values[first_name], value, f"{first_name} and {name}")
            if is_earlier_format:
                warnings.warn(
                    f"the weights lack {format_names(missing)}, which versions before 0.3.0 did not save. "
                    "These tensors keep their current values.",
                    skip_file_prefixes=(PACKAGE_DIRECTORY,),
                )
    return IncompatibleKeys(missing, unexpected)


def _convert_value(value: Any, name: str, tensor: Tensor) -> Value:
    """`value` as an array, or as a Tensor while it is traced."""
    if context.tracer and isinstance(value, Tensor):
        value = value.detach()
    else:
        if hasattr(value, "is_floating_point") and value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # PyTorch's bfloat16 and float8 have no NumPy dtype
        value = as_numeric_array(value, name)
    return value.reshape(()) if value.shape == (1,) and not tensor.shape else value  # as PyTorch allows


def _cast_value(value: Value, name: str, dtype: np.dtype[Any]) -> Value:
    """A copy of `value` with `dtype`. Rounding is accepted, but overflow and truncation are not."""
    result = value.astype(dtype)
    if not np.can_cast(value.dtype, dtype):
        is_representable = np.isfinite(result) == np.isfinite(value) if dtype.kind == "f" else result == value
        require(
            is_representable,
            lambda: _make_mismatch_error([f"{name} has values that {dtype} cannot represent"]),
        )
    return as_tensor(result) if context.tracer else result


def _require_equal(first: Value, second: Value, names: str) -> None:
    is_equal = (first == second) | ((first != first) & (second != second))
    require(is_equal, lambda: _make_mismatch_error([f"{names} differ, and are one tensor in the model"]))


def _make_mismatch_error(mismatches: list[str]) -> ValueError:
    return ValueError(
        f"the weights do not fit the model: {format_names(mismatches, '; ')}. Build it as it was saved. To "
        "load only some layers, delete the other keys and call load_state_dict(state, strict=False)."
    )


def format_names(names: list[str], separator: str = ", ") -> str:
    """The first and last few of `names`, and the count of the others."""
    if (omitted_count := len(names) - _MAX_LISTED_NAMES) > 0:
        half = _MAX_LISTED_NAMES // 2
        names = [*names[:half], f"({omitted_count:,} more)", *names[-half:]]
    half = _MAX_NAME_LENGTH // 2
    return separator.join(
        name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half]}...{name[-half:]}" for name in names
    )
