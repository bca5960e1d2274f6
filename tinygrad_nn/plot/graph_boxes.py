"""A computation graph as boxes of text, one for each call in the user's code, for a plot or for DOT."""

from dataclasses import dataclass, field
from numbers import Real
from types import EllipsisType
from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Node, Tensor, backpropagate, reduce_sum, topological_sort
from ..autograd.tensor_util import identity
from ..diagnostics.layer_detection import describe_node, find_layers
from ..diagnostics.names import find_layer_name, get_named_members
from ..ops.shortcuts import compute_bypassed_gradients
from ..ops.sparse import SparseRows
from .text import format_label

_MAX_SHOWN_VALUES = 4
_PARAMETER_PREFIXES = ("weight", "bias", "in_proj_")
_PARAMETER_FILL, _CONSTANT_FILL, _RESULT_FILL = "#d6e8f7", "#eeeeee", "#fff6dd"


@dataclass(eq=False)
class Box:
    lines: list[str]
    fill: str
    gradient: str | None = None
    inputs: list[Box] = field(default_factory=list)


def build_boxes(
    tensor: Tensor, model: Any, values: bool, gradients: bool, max_node_count: int, hint: str
) -> list[Box]:
    """The boxes of `tensor`'s graph, each before its inputs."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"tensor must be a Tensor, got {type(tensor).__name__}. "
            "Pass the result of a computation, such as model(x) or the loss."
        )
    root = _skip_identities(tensor.node)
    calls: dict[Node, tuple[str, list[Node]]] = {}
    stack = [root]
    while stack:
        if (node := stack.pop()) not in calls:
            calls[node] = _describe_call(node)
            stack += calls[node][1]
            if len(calls) > max_node_count:
                raise ValueError(
                    f"this graph has more than {max_node_count:,} nodes, which is the limit. {hint}"
                )
    # Reverse topological order, with leaves last: a node made here for an array is newer than its consumer.
    order = sorted(calls, key=lambda node: (node.op is None, -node.sequence_number))
    notes = _format_gradients(root, order) if gradients else {}
    boxes = {node: _build_box(node, calls[node][0], values, notes.get(node)) for node in order}
    layers = _format_layer_names(root, model)
    for node, box in boxes.items():
        box.inputs = [boxes[parent] for parent in calls[node][1]]
        if node in layers:
            box.lines.insert(1, format_label(layers[node]))
    return list(boxes.values())


def _format_layer_names(root: Node, model: Any) -> dict[Node, str]:
    """The layer of each parameter, and of each call that has weights."""
    layers, notes = find_layers(root), {}
    members = get_named_members(model) if model is not None else {}
    for number, layer in enumerate(layers, start=1):
        weight = layer.weights[0]
        # A parameter that the user named, such as W1, needs no layer name.
        if not (weight.name or "").startswith(("weight", "in_proj_weight")):
            continue
        name = find_layer_name(members, weight.owner(), layer.op_name) if weight.owner else None
        if name or len(layers) > 1:
            parameters = [
                x
                for x in describe_node(layer.pre_activation)[1]
                if isinstance(x, Node) and x.requires_grad and not x.op
            ]
            layer_name = " ".join(name.split()) if name else f"{number} of {len(layers)}"
            notes[layer.pre_activation] = f"layer {layer_name}"
            notes |= {
                x: f"layer {layer_name.partition(': ')[0]}"
                for x in parameters
                if (x.name or "").startswith(_PARAMETER_PREFIXES)
            }
    return notes


def _skip_identities(node: Node) -> Node:
    while node.op is identity and not node.label and not node.name:
        node = node.inputs[0]
    return node


def _get_source_call(node: Node) -> tuple[str, list[Any]]:
    """The function that made `node`, and its arguments."""
    if (
        node.op is reduce_sum
        and not node.label
        and len(axes := node.params["axes"]) < node.inputs[0].value.ndim
    ):
        return "sum", [node.inputs[0], axes[0] if len(axes) == 1 else axes]
    return describe_node(node)


def _describe_call(node: Node) -> tuple[str, list[Node]]:
    """The title of the call that made `node`, with its non-tensor arguments, and the inputs to draw."""
    function, operands = _get_source_call(node)
    inputs, arguments = [], []
    for operand in operands:
        if isinstance(operand, SparseRows):
            operand = operand.tensor.node
        elif isinstance(operand, list | np.ndarray) or hasattr(operand, "to_numpy"):
            operand = Node(np.asarray(operand))
        if isinstance(operand, Node) and _is_literal(operand):
            operand = operand.value.item()
        if isinstance(operand, Node):
            inputs.append(_skip_identities(operand))
            arguments.append("·")
        elif text := _format_argument(operand):
            arguments.append(text)
    return function + (f"({', '.join(arguments)})" if len(arguments) > len(inputs) else ""), inputs


def _is_literal(node: Node) -> bool:
    """Whether `node` is a plain number, such as the 2 of `2 * x`, rather than a Tensor of the user's."""
    return not (node.value.ndim or node.owner or node.name or node.requires_grad)


def _format_argument(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(_format_argument(item) or ('None' if item is None else '·') for item in value)})"
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        return ":".join("" if part is None else str(part) for part in parts).removesuffix(":")
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    if isinstance(value, EllipsisType):
        return "..."
    return str(value) if isinstance(value, Real | str | np.dtype) else ""


def _build_box(node: Node, call: str, values: bool, gradient: str | None) -> Box:
    kind, fill = ("parameter", _PARAMETER_FILL) if node.requires_grad else ("constant", _CONSTANT_FILL)
    title = " = ".join(str(part) for part in (node.name, call) if part) or kind
    lines = [format_label(" ".join(title.split())), f"shape {node.value.shape}"]
    if values and (text := _format_values(node.value)):
        lines.append(f"value {text}")
    return Box(lines, _RESULT_FILL if call else fill, gradient)


def _format_values(array: Array) -> str:
    """The values, if they are few enough to read."""
    if not isinstance(array, np.ndarray | np.generic) or array.size > _MAX_SHOWN_VALUES:
        return ""
    text = np.array2string(np.asarray(array), formatter={"float_kind": lambda x: f"{x + 0:.3g}"})
    return " ".join(text.split())


def _format_norm(array: Array) -> str:
    # A sum of squares would turn a vanishing gradient into 0, and an exploding one into inf.
    return f"norm {np.hypot.reduce(array.ravel(), dtype=float):.3g}"


def _format_gradients(root: Node, order: list[Node]) -> dict[Node, str]:
    """The text for d root / d node, by node. It is empty unless `root` is a scalar."""
    if root.value.size != 1 or not root.requires_grad:
        return {}
    with np.errstate(all="ignore"):
        gradients = dict(backpropagate(topological_sort(root), np.ones_like(root.value)))
        gradients |= compute_bypassed_gradients(gradients)
    return {
        node: f"grad {_format_values(gradients[node]) or _format_norm(gradients[node])}"
        for node in order
        if node in gradients
    }
