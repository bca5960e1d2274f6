"""A call's signature: all that compiled code assumes about its arguments."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...autograd.core import Tensor
from ...autograd.python315 import DICTS
from ...autograd.tree_util import build_node, get_children, is_record
from ...introspection.classes import is_trusted_module
from ...ops.sparse import SparseRows

_MAX_ITEMS = 256
_TENSOR_ATTRIBUTES = frozenset({*dir(Tensor), "node", "backward_called"})
_CONTAINERS: tuple[type, ...] = (tuple, list, *DICTS)
# Equal instances of one of these types are interchangeable.
_VALUE_TYPES = frozenset({type(None), bool, int, str, bytes, type(...), np.bool, np.str_})


class SignatureError(Exception):
    """The arguments alone show that this call cannot be compiled."""


def is_number(item: Any) -> bool:
    return type(item) in (int, float) or issubclass(type(item), np.integer | np.floating)


def has_user_state(tensor: Tensor) -> bool:
    """Whether `tensor` has a class or an attribute that a proxy lacks. A capture sets `is_captured`."""
    is_library_class = type(tensor) is Tensor or is_trusted_module(type(tensor).__module__)
    return not is_library_class or not _TENSOR_ATTRIBUTES.issuperset(vars(tensor))


def is_input(item: Any) -> bool:
    """Whether compiled code takes the value of `item` at each call. Anything else selects the code."""
    if issubclass(type(item), Tensor):
        is_state = item.is_parameter or item.state_buffer is not None or has_user_state(item)
        return not is_state and not item.node.requires_grad and not hasattr(item, "companions")
    return type(item) in (np.ndarray, np.memmap) or is_number(item)


def is_leaf(item: Any) -> bool:
    """Only the pytree nodes that can be rebuilt exactly are traversed."""
    cls = type(item)
    if issubclass(cls, tuple) and hasattr(cls, "_make"):
        return bool(getattr(item, "__dict__", None))
    is_dataclass = is_record(item) and cls is not types.SimpleNamespace and not issubclass(cls, _CONTAINERS)
    return cls not in _CONTAINERS and not is_dataclass


def get_signature(item: Any, values: list[Any], nodes: list[Any], objects: list[Any]) -> Any:
    """The signature of one argument.

    Its inputs' values are appended to `values`, its arrays and containers to `nodes`, and the objects that
    the signature names by id to `objects`. The caller must keep those ids from being reused.
    """
    cls = type(item)
    if cls is float or cls is int:
        values.append(item)
        return cls
    if cls is np.ndarray:
        values.append(item)
        nodes.append(item)
        return item.shape, item.dtype
    if cls in _VALUE_TYPES:
        return cls, item
    if cls is tuple or cls is list:
        keys, children = None, item
    elif is_input(item):
        value = item.node.value if isinstance(item, Tensor) else item
        values.append(value)
        if not is_number(item):
            nodes.append(item)
        return isinstance(item, Tensor) or cls, value.shape, value.dtype
    elif is_leaf(item):
        return _get_leaf_signature(item, objects)
    else:
        pairs = get_children(item) or []
        keys = tuple([key if type(key) is str else _get_constant_signature(key, objects) for key, _ in pairs])
        children = [child for _, child in pairs]
    if len(children) > _MAX_ITEMS:
        raise SignatureError(f"an argument has over {_MAX_ITEMS} items. Pass it as an array.")
    nodes.append(item)
    return cls, keys, *[get_signature(child, values, nodes, objects) for child in children]


def _get_leaf_signature(item: Any, objects: list[Any]) -> Any:
    if issubclass(type(item), Tensor) and item.node.op:
        raise SignatureError(
            "an argument was computed from parameters. Compute it inside, or pass its .detach()."
        )
    if type(item) is SparseRows:  # compiled code reads them only from a table, in a `BatchLoop`
        raise SignatureError("an argument is sparse. Pass it to train or predict, or pass its .toarray().")
    return _get_constant_signature(item, objects)


def _get_constant_signature(item: Any, objects: list[Any]) -> Any:
    """Type and value for an immutable `item`, and identity for any other."""
    cls = type(item)
    if cls in _VALUE_TYPES:
        return cls, item
    if cls in (float, complex, range) or issubclass(cls, np.number | np.dtype):
        return cls, repr(item)  # unlike ==, this tells 0.0 from -0.0, and matches NaN
    parts: tuple[Any, ...]
    if cls is slice:
        parts = item.start, item.stop, item.step
    elif cls is types.MethodType:  # each evaluation of `model.forward` makes a new one
        parts = item.__self__, item.__func__
    elif cls is tuple or cls is frozenset:
        parts = tuple(item)
    else:
        objects.append(item)
        return id(item)
    return cls, *[_get_constant_signature(part, objects) for part in parts]


def get_aliasing(nodes: list[Any]) -> tuple[int, ...]:
    """For each node, the index at which that object first occurs."""
    first_index: dict[int, int] = {}
    return tuple([first_index.setdefault(id(node), index) for index, node in enumerate(nodes)])


def get_argument_names(function: Callable[..., Any], args: Any, kwargs: Any) -> list[str]:
    """A name for each of `args`, and then of `kwargs`."""
    is_method = type(function) is types.MethodType
    code = getattr(function, "__code__", None)
    names = code.co_varnames[is_method : code.co_argcount] if type(code) is types.CodeType else ()
    return [*names[: len(args)], *[f"argument {index}" for index in range(len(names), len(args))], *kwargs]


def iter_nodes(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The containers and leaves of an argument with their names, each container first."""
    yield name, item
    for key, child in () if is_leaf(item) else get_children(item) or ():
        suffix = f".{key}" if is_record(item) else f"[{key!r}]" if type(key) in (int, str) else "[...]"
        yield from iter_nodes(child, name + suffix)


def list_result_nodes(result: Any) -> list[Any]:
    """Each occurrence of a container or leaf. A container is traversed once, so `result` may have cycles."""
    nodes, visited = [result], set()
    for node in nodes:
        if not is_leaf(node) and id(node) not in visited:
            visited.add(id(node))
            nodes += [child for _, child in get_children(node) or ()]
    return nodes


def map_leaves(function: Callable[[Any], Any], item: Any, copies: dict[int, Any]) -> Any:
    """`tree_map` that keeps a container which occurs twice as one object. `copies` caches them by id."""
    if is_leaf(item):
        return function(item)
    children = [(key, map_leaves(function, child, copies)) for key, child in get_children(item) or ()]
    return copies.setdefault(id(item), build_node(type(item), children))
