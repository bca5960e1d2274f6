"""Pytrees: tuples, lists, mappings and dataclasses, nested to any depth. Anything else is a leaf."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from .python315 import DICTS

type IsLeaf = Callable[[Any], bool] | None


def is_record(item: Any) -> bool:
    """Whether `item` is a container of named fields. A callable dataclass is a model, and so a leaf."""
    cls = type(item)
    return cls is SimpleNamespace or (hasattr(cls, "__dataclass_fields__") and not callable(item))


def get_children(node: Any) -> list[tuple[Any, Any]] | None:
    """The (key, child) pairs directly inside `node`, or None if `node` is a leaf."""
    if isinstance(node, tuple | list | deque):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if not is_record(node):
        return None
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    declared = {field.name: getattr(node, field.name) for field in fields if hasattr(node, field.name)}
    return list((declared | getattr(node, "__dict__", {})).items())


def build_node(cls: Any, children: Iterable[tuple[Any, Any]]) -> Any:
    """The inverse of `get_children`. Another mapping type becomes a dict, and a subclass its base."""
    if issubclass(cls, Mapping):
        return (cls if cls in DICTS else dict)(children)
    for base in (tuple, list, deque):
        if issubclass(cls, base):
            return getattr(cls, "_make", base)([child for _, child in children])
    record = SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)
    for name, child in children:
        object.__setattr__(record, name, child)  # __init__ and __post_init__ have already run on the source
    return record


def tree_map(function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    """A pytree like `tree`, with `function(leaf)` for each leaf. None is an empty pytree."""
    if tree is None:
        return None
    if (is_leaf and is_leaf(tree)) or (children := get_children(tree)) is None:
        return function(tree)
    return build_node(type(tree), [(key, tree_map(function, child, is_leaf)) for key, child in children])


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    if tree is None:
        return []
    if (is_leaf and is_leaf(tree)) or (children := get_children(tree)) is None:
        return [tree]
    return [leaf for _, child in children for leaf in tree_leaves(child, is_leaf)]


def tree_unflatten(template: Any, leaves: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """A pytree like `template` that holds `leaves`, in the order of `tree_leaves`."""
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), template, is_leaf)
