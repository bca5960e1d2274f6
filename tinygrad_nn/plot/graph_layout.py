"""Layered graph layout: boxes in columns, with a dummy node where an edge crosses a column."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from .graph_boxes import Box

# Lengths are in ems of a monospaced font.
LINE_HEIGHT, _CHARACTER_WIDTH, _PADDING, _COLUMN_GAP, _ROW_GAP = 1.3, 0.62, 0.6, 2.6, 0.8


@dataclass(eq=False)
class LayoutNode:
    """A box's position in a column, or a dummy node if `box` is None."""

    box: Box | None
    width: float = 0
    height: float = 0
    x: float = 0  # of the centre
    y: float = 0
    column_half_width: float = 0
    targets: list[LayoutNode] = field(default_factory=list)


def compute_layout(boxes: list[Box]) -> tuple[list[LayoutNode], float, float]:
    """The nodes for `boxes`, which is in reverse topological order, and the total width and height."""
    columns = _assign_columns(boxes)
    for column in columns[1:]:
        _position_column(column)
    x = _ROW_GAP
    for column in reversed(columns):
        column_half_width = max(node.width for node in column) / 2
        for node in column:
            node.x, node.column_half_width = x + column_half_width, column_half_width
        x += 2 * column_half_width + _COLUMN_GAP
    nodes = [node for column in columns for node in column]
    top = min(node.y - node.height / 2 for node in nodes) - _ROW_GAP
    for node in nodes:
        node.y -= top
    return nodes, x - _COLUMN_GAP + _ROW_GAP, max(node.y + node.height / 2 for node in nodes) + _ROW_GAP


def _assign_columns(boxes: list[Box]) -> list[list[LayoutNode]]:
    """From the result backwards. Each box is in the latest possible column, so a weight is by its layer."""
    depth = dict.fromkeys(boxes, 0)
    for box in boxes:
        for parent in box.inputs:
            depth[parent] = max(depth[parent], depth[box] + 1)
    columns, current = [], {boxes[0]: _make_layout_node(boxes[0])}
    while current:
        columns.append(list(current.values()))
        previous_column: dict[Box, LayoutNode] = {}
        for box, node in current.items():
            # All edges from one box share their dummy nodes, so a reused weight has one line.
            for source in box.inputs if node.box else [box]:
                is_own_column = depth[source] == len(columns)
                previous_column.setdefault(
                    source, _make_layout_node(source) if is_own_column else LayoutNode(None)
                ).targets.append(node)
        current = previous_column
    return columns


def _make_layout_node(box: Box) -> LayoutNode:
    lines = [*box.lines, box.gradient] if box.gradient else box.lines
    return LayoutNode(
        box, _CHARACTER_WIDTH * max(map(len, lines)) + 2 * _PADDING, LINE_HEIGHT * len(lines) + _PADDING
    )


def _position_column(column: list[LayoutNode]) -> None:
    """Set each node's `y` as near to the mean of its targets' as is possible without overlap."""
    preferred_y = {node: fmean(target.y for target in node.targets) for node in column}
    clusters: list[list[LayoutNode]] = []
    for node in sorted(column, key=preferred_y.__getitem__):
        clusters.append([node])
        _center_cluster(clusters[-1], preferred_y)
        while len(clusters) > 1 and clusters[-1][0].y < _get_y_below(clusters[-2][-1], clusters[-1][0]):
            clusters[-2:] = [clusters[-2] + clusters[-1]]
            _center_cluster(clusters[-1], preferred_y)


def _get_y_below(above: LayoutNode, node: LayoutNode) -> float:
    return above.y + (above.height + node.height) / 2 + _ROW_GAP


def _center_cluster(cluster: list[LayoutNode], preferred_y: dict[LayoutNode, float]) -> None:
    for above, node in pairwise(cluster):
        node.y = _get_y_below(above, node)
    shift = fmean(preferred_y[node] - node.y for node in cluster)
    for node in cluster:
        node.y += shift
