"""The traversal that finds a module's members: its submodules, tensors and random streams.

A direct member is reached through attributes, lists, tuples and dicts. An indirect one is reached only
through another pytree container, a function or an arbitrary object.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..autograd.core import Tensor
from ..autograd.python315 import DICTS
from ..autograd.tree_util import get_children
from ..compiler import Jitted
from ..introspection.allowlist import ATOMS
from ..introspection.references import (
    SET_ELEMENT,
    Reference,
    find_references,
    get_methods,
    is_library_function,
)
from ..ir.base_tracer import call_unmonitored
from ..numpy_api.random import Random

type Path = tuple[Path, Any] | None  # the path of an item's parent, and the item's key in that parent
# See attributes.py. Declarations are pickled, so they consist of built-in types. They are never mutated.
type Declaration = tuple[str, Any]  # the kind, and a buffer's Tensor or an array's digest
type Declarations = dict[str, dict[str, Declaration]]  # by attribute name, then by dotted name

MAX_ALIAS_COUNT = 100_000  # how many additional names the shared members of one model may have
_LEAF_TYPES = (Tensor, Random, np.dtype)


class TreeNode:
    """The base of `Module`: the interface that the traversal and the attribute rules depend on."""

    _declarations: Declarations
    _is_built_in = True  # the library defines its class, so its methods use only its attributes

    def children(self) -> Iterator[tuple[str, Any]]:
        """The (name, value) pairs that the traversal visits. The names become state dict keys."""
        return iter(vars(self).copy().items())  # another thread's forward pass may add an attribute

    def describe(self) -> str:
        """The layer as a constructor call, for `repr` and for error messages."""
        return type(self).__name__


DIRECT_PARENTS: tuple[type, ...] = (TreeNode, list, tuple, *DICTS)


def is_parameter(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_parameter


def get_contents(item: Any) -> list[tuple[Any, Any]]:
    """The keys and values directly inside a module or a pytree container, except numbers and strings."""
    pairs = item.children() if isinstance(item, TreeNode) else get_children(item) or ()
    return [
        (key, value.function if type(value) is Jitted else value)  # a jitted layer is still a layer
        for key, value in pairs
        if type(value) not in ATOMS
    ]


def traverse_members(root: Any, skip: Iterable[Any] = ()) -> list[tuple[Path, Any, bool]]:
    """(path, item, is_direct) for `root` and each item in it, once. The items in `skip` are not entered.

    The direct members come first, depth first, so an alias in a closure never changes a name or the order.
    """
    members: list[tuple[Path, Any, bool]] = []
    visited: dict[Any, Any] = {id(item): item for item in skip}
    stack: list[tuple[Path, Any]] = [(None, root)]
    # In order of precedence, as the first path to a member becomes its name.
    containers: deque[tuple[Path, Any]] = deque()
    referrers: deque[tuple[Path, Any]] = deque()
    custom_modules: deque[tuple[Path, Any]] = deque()
    unnamed: list[tuple[Path, Any]] = []
    searched, is_direct = dict(visited), True
    while stack or containers or referrers or custom_modules:
        if stack:
            path, item = stack.pop()
            if id(item) in visited:
                continue
            visited[id(item)] = item
            members.append((path, item, is_direct))
            if isinstance(item, DIRECT_PARENTS):
                searched[id(item)] = item
                stack += [((path, key), child) for key, child in reversed(get_contents(item))]
                if isinstance(item, TreeNode) and not item._is_built_in:
                    custom_modules.append((path, item))
            elif isinstance(item, _LEAF_TYPES) or is_library_function(item):
                searched[id(item)] = item
            else:
                containers.append((path, item))
                referrers.append((path, item))
            continue
        is_direct = False
        if containers:
            path, item = containers.popleft()
            stack += [((path, key), child) for key, child in reversed(get_contents(item))]
            continue
        path, item = (referrers or custom_modules).popleft()
        for keys, target in reversed(call_unmonitored(_find_referenced_members, item, searched)):
            target_path = path
            for key in keys:
                target_path = (target_path, key)
            (unnamed if SET_ELEMENT in keys else stack).append((target_path, target))
    for path, item in unnamed:
        if id(item) not in visited:
            raise TypeError(
                f"{format_path(path)} is a {type(item).__name__} in a set, which has no order, so it cannot "
                "be saved under a stable name. Keep it in a list or a dict."
            )
    return members


def _find_referenced_members(item: Any, searched: dict[Any, Any]) -> list[Reference]:
    roots = get_methods(item, ("forward", "__call__")) if isinstance(item, TreeNode) else [((), item)]
    # A constant Tensor that a function references is its data, and not the model's state.
    targets = find_references(roots, _is_member_type, searched)
    return [(keys, x) for keys, x in targets if not isinstance(x, Tensor) or x.is_parameter]


def _is_member_type(item: Any) -> bool:
    return issubclass(type(item), TreeNode | Tensor | Random)


def iter_unique(root: Any, skip: Iterable[Any] = ()) -> Iterator[tuple[Path, Any]]:
    """`root` and each item in it, with the first path that reaches it."""
    return iter([(path, item) for path, item, _ in traverse_members(root, skip)])


def format_path(path: Path) -> str:
    keys = []
    while path is not None:
        path, key = path
        keys.append(str(key))
    return ".".join(reversed(keys))


def iter_with_aliases(root: TreeNode) -> Iterator[tuple[str, Any, bool]]:
    """(name, item, is_direct). A shared direct member is listed under each of its names, as in PyTorch."""
    yield from ((format_path(path), item, True) for path, item in _list_direct_paths(root))
    for path, item, is_direct in traverse_members(root):
        if not is_direct:
            yield format_path(path), item, False


def _list_direct_paths(root: TreeNode) -> list[tuple[Path, Any]]:
    paths: list[tuple[Path, Any]] = []
    visited, alias_count = set(), 0
    ancestors: dict[int, None] = {}  # the ids of the parents on the path from `root`, in order
    stack: list[tuple[Path, Any, int]] = [(None, root, 0)]
    while stack:
        path, item, depth = stack.pop()
        while len(ancestors) > depth:
            ancestors.popitem()
        if id(item) in ancestors:  # a reference cycle
            continue
        if id(item) in visited and isinstance(item, (TreeNode, Tensor, list, *DICTS)):
            alias_count += 1
        if alias_count > MAX_ALIAS_COUNT:
            raise ValueError(
                f"the shared members of this model have over {MAX_ALIAS_COUNT:,} names, and saved "
                "weights have a key for each. Keep each block in one attribute or list, and pass it to "
                "the others as an argument of forward."
            )
        visited.add(id(item))
        paths.append((path, item))
        if isinstance(item, DIRECT_PARENTS):
            ancestors[id(item)] = None
            stack += [((path, key), child, depth + 1) for key, child in reversed(get_contents(item))]
    return paths


def get_attribute_values(name: str, value: Any) -> dict[str, Any]:
    """The tensors and arrays that the attribute `name` is or has in its containers, by dotted name."""
    values, stack, visited = {}, [(name, value)], {}
    while stack:
        name, item = stack.pop()
        if isinstance(item, Tensor | np.ndarray):
            values[name] = item
        elif not isinstance(item, TreeNode) and id(item) not in visited:
            visited[id(item)] = item
            stack += [(f"{name}.{key}", child) for key, child in reversed(get_contents(item))]
    return values
