"""Draws a computation graph with matplotlib."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path

from ..autograd.core import Tensor
from .canvas import FittedText, create_page_axes
from .graph_boxes import Box, build_boxes
from .graph_layout import LINE_HEIGHT, LayoutNode, compute_layout

MAX_NODE_COUNT = 100
_OUTLINE_COLOR, _GRADIENT_COLOR = "0.45", "#b22222"


def graph(
    tensor: Tensor, *, model: Any = None, values: bool = True, gradients: bool = True, ax: Axes | None = None
) -> Axes:
    """Draw how `tensor` was computed, with one box for each function that you called, up to 100 boxes.

    A box shows its tensor's `name`, its shape, and up to four values. If `tensor` is a scalar, it also
    shows the gradient of that scalar, or the norm of a larger gradient. No `.grad` is read or changed.
    Layers are numbered in the order of their use. Given the `model`, they have the names that it prints.

    >>> ax = graph(2 * Tensor(3.0, requires_grad=True, name="x"))
    >>> [text.get_text() for text in ax.texts][-4:]
    ['x', 'shape ()', 'value 3', 'grad 2']
    """
    hint = "Draw fewer layers or time steps, or give to_dot(tensor) to Graphviz."
    nodes, width, height = compute_layout(build_boxes(tensor, model, values, gradients, MAX_NODE_COUNT, hint))
    ax = create_page_axes(ax, width, height, units_per_inch=8)
    for node in nodes:
        for target in node.targets:
            _draw_edge(ax, node, target)
        if node.box:
            _draw_box(ax, node, node.box)
    return ax


def _draw_box(ax: Axes, node: LayoutNode, box: Box) -> None:
    corner, box_style = (node.x - node.width / 2, node.y - node.height / 2), "round,pad=0,rounding_size=0.5"
    ax.add_artist(
        FancyBboxPatch(corner, node.width, node.height, box_style, fc=box.fill, ec=_OUTLINE_COLOR, zorder=2)
    )
    lines = [(line, "black") for line in box.lines] + (
        [(box.gradient, _GRADIENT_COLOR)] if box.gradient else []
    )
    for row, (line, color) in enumerate(lines):
        y, weight = node.y + LINE_HEIGHT * (row - (len(lines) - 1) / 2), "normal" if row else "bold"
        ax.add_artist(
            FittedText(node.x, y, line, 1, node.width, color=color, family="DejaVu Sans Mono", weight=weight)
        )


def _draw_edge(ax: Axes, source: LayoutNode, target: LayoutNode) -> None:
    """Horizontal inside a column, to avoid its boxes, and curved between columns."""
    head_length = 0.6 if target.box else 0
    start, end = source.x + source.column_half_width, target.x - target.column_half_width - head_length
    middle, tip = (start + end) / 2, target.x - target.width / 2
    points = [(x, source.y) for x in (source.x, start, middle)]
    points += [(x, target.y) for x in (middle, end, tip - head_length)]
    codes = [Path.MOVETO, Path.LINETO, Path.CURVE4, Path.CURVE4, Path.CURVE4, Path.LINETO]
    ax.add_artist(PathPatch(Path(points, codes), fill=False, edgecolor=_OUTLINE_COLOR))
    if head_length:
        corners = [
            (tip, target.y),
            (tip - head_length, target.y - head_length / 2),
            (tip - head_length, target.y + head_length / 2),
        ]
        ax.add_artist(Polygon(corners, facecolor=_OUTLINE_COLOR, linewidth=0))
