"""Display names for a model's members and layers."""

import inspect
from typing import Any

from ..introspection.references import get_references
from ..nn.layers.embedding import Embedding
from ..nn.module import Module


def get_named_members(model: Any) -> dict[str, Any]:
    """The members of a module by dotted name, or the modules and tensors that a function references."""
    model = inspect.unwrap(model)
    model = model.__self__ if inspect.ismethod(model) else model
    if isinstance(model, Module):
        return dict(model.members())
    holder = Module()
    for keys, value in get_references(model, include_owners=True):
        vars(holder).setdefault(".".join(map(str, keys)) or "function", value)
    return {name: member for name, member in holder.members() if name}


def find_layer_name(members: dict[str, Any], weight: object, op_name: str) -> str | None:
    """The layer that owns `weight`, such as "0: Dense(2, 8, tanh)", or else the path of `weight`.

    Of the layers that share a tied weight, a lookup belongs to the embedding, and any other op does not.
    """
    names = []
    for path in [path for path, member in members.items() if member is weight]:
        owner_path, _, attribute = path.rpartition(".")
        if isinstance(owner := members.get(owner_path), Module) and "weight" in attribute:
            path = f"{owner_path}: {owner.describe()}" if owner_path else owner.describe()
            if isinstance(owner, Embedding) == (op_name == "take"):
                return path
        names.append(path)
    return names[0] if names else None
