"""The text representation of a model: one line per layer, with its parameter count."""

from itertools import chain
from typing import Any

from .traversal import DIRECT_PARENTS, TreeNode, format_path, get_contents, is_parameter, traverse_members

_MAX_DEPTH = 40  # deeper members are counted but not printed


def get_display_name(function: Any) -> str:
    if isinstance(function, TreeNode):
        return function.describe()
    return str(getattr(function, "__name__", type(function).__name__))


def format_layer(layer: TreeNode, *arguments: Any, **options: Any) -> str:
    """`layer` as a constructor call. `arguments` that are None and false `options` are omitted."""
    parts = [
        get_display_name(item) if callable(item) else str(item) for item in arguments if item is not None
    ]
    parts += [
        f"{key}={get_display_name(item) if callable(item) else repr(item)}"
        for key, item in options.items()
        if item
    ]
    return f"{type(layer).__name__}({', '.join(parts)})"


class ModelFormatter:
    """A shared member is expanded and counted only at its first occurrence, so the counts add up."""

    def __init__(self, model: TreeNode) -> None:
        self.visited: dict[int, Any] = {}
        self.ancestor_ids: set[int] = set()  # the items on the path from the model
        self.ids_with_parameters: set[int] = set()
        indirect_members = [
            (format_path(path), item)
            for path, item, is_direct in traverse_members(model)
            if not is_direct and (isinstance(item, TreeNode) or is_parameter(item))
        ]
        self.indirect_members = {id(model): indirect_members}  # listed after the model's direct members
        self.text = "\n".join(self._format_item(model, "")[0])

    def _format_item(self, item: Any, label: str) -> tuple[list[str], int]:
        """The lines for `item`, and the count of its parameters that were not counted before."""
        if id(item) in self.ancestor_ids:  # a reference cycle
            return [], 0
        heading = f"{label}: {get_display_name(item)}" if label else get_display_name(item)
        if id(item) in self.visited:
            return [heading + self._format_shared_note(item)] if isinstance(item, TreeNode) else [], 0
        if len(self.ancestor_ids) >= _MAX_DEPTH and isinstance(item, DIRECT_PARENTS):
            omitted = [
                member for _, member, is_direct in traverse_members(item, self.visited.values()) if is_direct
            ]
            self.visited.update({id(member): member for member in omitted})
            return [f"{label}: ..."], sum(member.size for member in omitted if is_parameter(member))
        self.visited[id(item)] = item
        if is_parameter(item):
            self.ids_with_parameters.add(id(item))
            return [], item.size
        if not isinstance(item, DIRECT_PARENTS):
            return [], 0
        child_lines, parameter_count, has_trainable_children = self._format_children(item, label)
        if not isinstance(item, TreeNode):
            return child_lines, parameter_count
        comment = f"  # {parameter_count:,} parameters" if parameter_count else self._format_shared_note(item)
        # A heading with arguments already shows children without parameters, such as an activation.
        if not child_lines or (heading.endswith(")") and not has_trainable_children):
            return [heading + comment], parameter_count
        return [f"{heading}(", *[f"  {line}" for line in child_lines], f"){comment}"], parameter_count

    def _format_shared_note(self, item: Any) -> str:
        return "  # shared" if id(item) in self.ids_with_parameters else ""

    def _format_children(self, item: Any, label: str) -> tuple[list[str], int, bool]:
        child_lines, parameter_count, has_trainable_children = [], 0, False
        self.ancestor_ids.add(id(item))
        unlisted = (
            pair for pair in self.indirect_members.get(id(item), ()) if id(pair[1]) not in self.visited
        )
        for key, child in chain(get_contents(item), unlisted):
            name = str(key) if isinstance(item, TreeNode) else f"{label}.{key}"
            if callable(child) and not isinstance(child, TreeNode) and str(key).isdigit():
                child_lines.append(f"{name}: {get_display_name(child)}")
                continue
            lines, child_count = self._format_item(child, name)
            child_lines += lines
            parameter_count += child_count
            if child_count or id(child) in self.ids_with_parameters:
                self.ids_with_parameters.add(id(item))
                has_trainable_children = has_trainable_children or bool(lines)
        self.ancestor_ids.remove(id(item))
        return child_lines, parameter_count, has_trainable_children
