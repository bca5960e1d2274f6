"""The rules for a module's attributes, so that no assignment loses a parameter, a buffer or an array.

When `__init__` returns, each tensor and array is declared with its kind. Later values are checked against it.
"""

import hashlib
from collections.abc import Container
from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.context import context
from ..autograd.core import Tensor, topological_sort
from ..autograd.state import make_leaf, set_node
from ..autograd.tensor_util import is_leaf
from ..introspection.references import is_library_class
from .buffers import NUMERIC_TYPES, resolve_temporary, update_buffer
from .traversal import Declaration, Declarations, TreeNode, get_attribute_values, is_parameter

PARAMETER, ARRAY, NUMBER = "parameter", "array", "number"
BUFFER, COMPUTED_BUFFER = "buffer", "computed buffer"  # made by `Tensor(...)`; the result of an op
_MAX_INITIALIZER_NODES = 50  # a larger graph is a forward pass, and not the formula of an initial value


def get_values(module: TreeNode) -> dict[str, Any]:
    """The tensors and arrays of `module` itself, by dotted name."""
    return {
        path: item
        for name, value in vars(module).copy().items()  # another thread may add an attribute
        for path, item in get_attribute_values(name, value).items()
    }


def declare_attributes(module: TreeNode, activation_names: Container[str] = ()) -> None:
    """Record the state that `__init__` created. `activation_names` were assigned by a forward pass in it."""
    declarations: Declarations = {}
    for name, value in vars(module).items():
        entries = {name: (NUMBER, None)} if type(value) in (int, float) else dict[str, Declaration]()
        for path, item in get_attribute_values(name, value).items():
            if path not in activation_names or is_parameter(item):
                _require_parameter_is_held(module, path, item)
                if declaration := _declare_value(item):
                    entries[path] = declaration
        if entries:
            declarations[name] = entries
    module._declarations = declarations


def _declare_value(item: Any) -> Declaration | None:
    if not isinstance(item, Tensor):
        return ARRAY, _compute_digest(item)
    if item.is_parameter:
        return PARAMETER, None
    if item.requires_grad or context.tracer:
        return None
    kind = BUFFER if is_leaf(item.node) else COMPUTED_BUFFER
    if kind == COMPUTED_BUFFER:
        set_node(item, make_leaf(item, item.read().copy(), False, item.name))
    item.is_buffer = True
    return kind, item


def declare_parameters(module: TreeNode, name: str) -> None:
    """Bring the declarations of the attribute `name` up to date with the parameters that it holds."""
    old = module._declarations.get(name, {})
    new = {path: entry for path, entry in old.items() if entry[0] != PARAMETER or path == name}
    values = get_attribute_values(name, vars(module).get(name))
    new |= {path: (PARAMETER, None) for path, item in values.items() if is_parameter(item)}
    if _get_kinds(new) != _get_kinds(old):
        module._declarations = module._declarations | {name: new}


def _get_kinds(entries: dict[str, Declaration]) -> dict[str, str]:
    return {path: kind for path, (kind, _) in entries.items()}


def refresh_array_digests(module: TreeNode) -> None:
    """Accept the current arrays of `module`, which the `__init__` of its parent may have changed."""
    for name, entries in module._declarations.items():
        if any(kind in (ARRAY, NUMBER) for kind, _ in entries.values()):
            for path, item in get_attribute_values(name, vars(module).get(name)).items():
                if path in entries and isinstance(item, np.ndarray):
                    entries[path] = ARRAY, _compute_digest(item)  # no copy of the module shares them yet


def restore_declarations(module: TreeNode) -> None:
    """Complete the declarations of a module that was unpickled."""
    attributes = vars(module)
    if not module._declarations:  # versions before 0.3.0 did not record the result of `__init__`
        attributes.pop("_parameter_places", None)
        attributes.pop("_copied", None)
        for name in attributes.keys() - attributes.pop("_kept_inputs", frozenset()):
            declare_parameters(module, name)
    for entries in module._declarations.values():
        for _, value in entries.values():
            if isinstance(value, Tensor):
                value.is_buffer = True


def set_attribute(module: TreeNode, name: str, value: Any) -> None:
    """`module.name = value` after `__init__`. It updates a buffer in place, and never drops a parameter."""
    entries = module._declarations.get(name, {})
    kind, declared = entries.get(name, (None, None))
    if kind in (BUFFER, COMPUTED_BUFFER):
        value = update_buffer(module, name, declared, value)
        if isinstance(value, Tensor) and (value.is_buffer or value.temporary_for is not None):
            return object.__setattr__(module, name, value)
    # What the class's own methods assign may be an activation, or an input that needs a gradient.
    has_parameters = is_parameter(declared) or PARAMETER in _get_kinds(entries).values()
    if not has_parameters and _is_assigned_by_methods(type(module), name):
        return object.__setattr__(module, name, value)
    require_parameters_are_kept(module, name, value)
    for path, item in get_attribute_values(name, value).items():
        _require_parameter_is_held(module, path, item)
    object.__setattr__(module, name, value)
    declare_parameters(module, name)


def _is_assigned_by_methods(cls: type, name: str) -> bool:
    """Whether application code in the body of `cls` or of a base class has `self.name = ...`."""
    return any(
        name in vars(base).get("__static_attributes__", ()) and not is_library_class(base)
        for base in cls.__mro__
    )


def require_parameters_are_kept(module: TreeNode, name: str, new: Any) -> None:
    """Raise if `module.name = new` would replace a parameter by a value that is not one."""
    old = vars(module).get(name)
    if old is None:
        return
    new_values = get_attribute_values(name, new) | {name: new}
    for path, old_item in get_attribute_values(name, old).items():
        new_item = new_values.get(path)
        is_value = isinstance(new_item, (*NUMERIC_TYPES, list, tuple))
        if is_value and is_parameter(old_item) and not _can_replace(old_item, new_item):
            raise _make_replaced_parameter_error(module, path)


def require_parameters_in_containers(module: TreeNode) -> None:
    """`weights[0] = weights[0] - step` calls no method of `module`, so it is detected afterwards."""
    for name, entries in module._declarations.items():
        if name not in entries and PARAMETER in _get_kinds(entries).values() and not context.differentiating:
            for path, item in get_attribute_values(name, vars(module).get(name)).items():
                if path in entries and entries[path][0] == PARAMETER and not is_parameter(item):
                    raise _make_replaced_parameter_error(module, path)


def require_saveable_state(module: TreeNode, prefix: str) -> None:
    """Raise if `module`, whose dotted name is `prefix`, has state that `state_dict` would omit."""
    for name, entries in module._declarations.items():
        for path, item in get_attribute_values(name, vars(module).get(name)).items():
            kind, declared = entries.get(path, (PARAMETER, None))
            item = resolve_temporary(item)
            # `functional_call` makes the declared Tensor a non-leaf.
            if kind == PARAMETER or item is declared or (isinstance(item, Tensor) and is_leaf(item.node)):
                continue
            if kind == NUMBER and (isinstance(item, Tensor) or not item.ndim):
                continue
            if kind == ARRAY and isinstance(item, np.ndarray) and _compute_digest(item) == declared:
                continue
            subject = f"{prefix}.{path}" if prefix else path
            if kind in (ARRAY, NUMBER):
                reason = f"the NumPy array {subject} of {type(module).__name__} changed after __init__"
                hint = f"Make it a buffer in __init__, as in self.{name} = Tensor(values)."
            else:
                reason = f"the buffer {subject} of {type(module).__name__} was replaced, not updated"
                hint = (
                    f"Assign it a value of shape {declared.shape} and dtype {declared.dtype} that has no "
                    "graph: use no_grad() or .detach(). In a container, assign to its .data."
                )
            raise ValueError(
                f"{reason}, so it would not be saved. {hint} If it is not state, initialise it to None."
            )


def get_computed_buffers(module: TreeNode) -> list[Tensor]:
    entries = [entry for entries in module._declarations.values() for entry in entries.values()]
    return [tensor for kind, tensor in entries if kind == COMPUTED_BUFFER]


def _compute_digest(array: Array) -> bytes:
    digest = hashlib.sha256(repr(array.shape).encode())
    # An object array holds addresses, and the values of a memory map are already in a file.
    if not array.dtype.hasobject and not isinstance(array, np.memmap):
        native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        digest.update(native.reshape(-1).view(np.uint8).data)
    return digest.digest()


def _make_replaced_parameter_error(module: TreeNode, name: str) -> TypeError:
    data = "its .data" if "." in name else f".{name}.data"
    return TypeError(
        f"{name} is a parameter of {type(module).__name__}, and was replaced by a non-parameter, "
        f"which would be neither trained nor saved. To change its values, assign to {data}, or update it "
        "with -=. To compute with it, use another name, inside forward."
    )


def _can_replace(parameter: Tensor, value: Any) -> bool:
    """True for another parameter, and for the argument of a function that is being differentiated."""
    if is_parameter(value):
        return True
    if not (context.differentiating and isinstance(value, Tensor) and value.requires_grad):
        return False
    return parameter.node not in topological_sort(value.node)


def _require_parameter_is_held(module: TreeNode, name: str, item: Any) -> None:
    """Raise for a weight such as `Tensor(values, requires_grad=True) * 0.01`."""
    if _is_orphan(item):
        raise TypeError(
            f"{name} of {type(module).__name__} was computed from a parameter that nothing holds, so it "
            "would never learn. Do the arithmetic first: Tensor(0.01 * values, requires_grad=True)."
        )


def _is_orphan(item: Any) -> bool:
    """Whether `item` was computed only from unreferenced parameters, of which one has its size."""
    if not isinstance(item, Tensor) or item.node.op is None:
        return False
    stack, sizes = [item.node], set()
    for _ in range(_MAX_INITIALIZER_NODES):
        node = stack.pop()
        if node.op is None:
            if node.owner is None or node.owner() is not None:
                return False
            sizes.add(node.value.size)
        stack += [parent for parent in node.inputs if parent.requires_grad]
        if not stack:
            return item.size in sizes
    return False
