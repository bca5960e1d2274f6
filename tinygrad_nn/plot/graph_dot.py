"""A computation graph in Graphviz's DOT language."""

from typing import Any

from ..autograd.core import Tensor
from .graph_boxes import build_boxes

MAX_NODE_COUNT = 5000

# Graphviz reads both backslash escapes and HTML entities inside a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(tensor: Tensor, *, model: Any = None, values: bool = True, gradients: bool = True) -> str:
    """What `graph` draws, as DOT text, for up to 5,000 nodes.

    >>> dot = to_dot(2 * Tensor(3.0, requires_grad=True, name="x"))
    >>> dot.count("->"), "value 6" in dot, "grad 2" in dot
    (1, True, True)
    """
    boxes = build_boxes(
        tensor, model, values, gradients, MAX_NODE_COUNT, "Export fewer layers or time steps."
    )
    ids = {box: f"n{index}" for index, box in enumerate(reversed(boxes))}
    lines = ["rankdir=LR;", 'node [shape=box, style="rounded,filled", fontname="monospace"];']
    for box, name in ids.items():
        label = "\\n".join(line.translate(_ESCAPES) for line in (*box.lines, box.gradient) if line)
        lines.append(f'{name} [label="{label}", fillcolor="{box.fill}"];')
    lines += [f"{ids[parent]} -> {name};" for box, name in ids.items() for parent in box.inputs]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
