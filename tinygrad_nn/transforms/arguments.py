"""The leaves of a transform's arguments and results."""

from typing import Any

import numpy as np

from ..autograd.arrays import is_sparse
from ..autograd.core import Tensor, as_tensor
from ..autograd.tree_util import get_children


def is_argument_leaf(item: Any) -> bool:
    """In an argument, a list or tuple that holds only numbers is one array, as in NumPy."""
    if type(item) is list or type(item) is tuple:
        return _is_numeric_literal(item)
    return type(item) is Tensor or get_children(item) is None


def _is_numeric_literal(item: Any) -> bool:
    if type(item) is list or type(item) is tuple:
        return all(map(_is_numeric_literal, item))
    return isinstance(item, int | float | np.generic)


def as_leaf_tensor(leaf: Any, caller: str, hint: str) -> Tensor:
    """`as_tensor`, with an error that names `caller` if `leaf` is not array-like."""
    if not (
        hasattr(leaf, "__array__") or isinstance(leaf, int | float | tuple | list | range) or is_sparse(leaf)
    ):
        raise TypeError(
            f"{caller}: expected numbers or arrays, or tuples, lists and dicts of them, got "
            f"{type(leaf).__name__}. {hint}"
        )
    return as_tensor(leaf)


def flatten_like(template: Any, tree: Any, path: str) -> list[Tensor]:
    """The leaves of `tree`, in the order of those of `template`, whose structure and shapes it must have.

    The leaves of `template` are Tensors. `path` names `tree` in error messages.
    """
    if isinstance(template, Tensor):
        leaf = as_leaf_tensor(tree, path, f"Pass an array of shape {template.shape}.")
        if leaf.shape != template.shape:
            raise ValueError(f"{path} has shape {leaf.shape}, expected {template.shape}.")
        return [leaf]
    if template is None and tree is None:
        return []
    expected, children = dict(get_children(template) or ()), get_children(tree)
    if children is None or (actual := dict(children)).keys() != expected.keys():
        expected_text = (
            "None" if template is None else f"a container with the keys or indices {list(expected)}"
        )
        actual_text = type(tree).__name__ if children is None else [key for key, _ in children]
        raise TypeError(f"{path} must be {expected_text}, got {actual_text}.")
    return [leaf for key in expected for leaf in flatten_like(expected[key], actual[key], f"{path}[{key!r}]")]
