"""A diagram of a dense network: units as vertices and weights as edges."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from ..autograd.arrays import Array
from ..autograd.context import override_context
from ..autograd.core import Node, Tensor, topological_sort
from ..autograd.tree_util import tree_leaves
from ..nn.argument_validation import require_sizes
from ..nn.formatting import get_display_name
from ..nn.layers import Dense, Sequential
from ..nn.module import Module
from ..numpy_api.random import copy_with_same_streams
from .canvas import DIVERGING_COLORMAP, LITERAL_TEXT, get_or_create_axes
from .text import format_label

# What a forward pass raises for an input of the wrong shape, dtype or count.
_INPUT_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def network(model: Module, *, limit: int = 16, ax: Axes | None = None) -> Axes:
    """Draw the `Dense` layers of `model` as columns of units, the first `limit` of each.

    A line is a weight: red if positive, blue if negative, and the thicker the larger. A unit's own colour is
    its bias. Layers are drawn in call order, and the sizes of consecutive layers must match.

    >>> from tinygrad_nn import tanh
    >>> ax = network(Sequential(Dense(2, 40, tanh), Dense(40, 1)))
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['2 inputs', '40 units\\ntanh', '1 unit']
    """
    require_sizes("network", limit=limit)
    layers = _list_dense_layers(model)
    sizes = [layers[0].in_features, *[layer.out_features for layer in layers]]
    shown_counts = [min(size, limit) for size in sizes]
    weights = [layer.weight.read()[:limit, :limit].astype(float) for layer in layers]
    biases = [np.zeros(shown_counts[0])]
    for layer, count in zip(layers, shown_counts[1:], strict=True):
        biases.append(np.zeros(count) if layer.bias is None else layer.bias.read()[:limit].astype(float))
    max_magnitude = max(abs(weight).max() for weight in weights) or 1
    heights = [(count - 1) / 2 - np.arange(count) for count in shown_counts]

    ax = get_or_create_axes(
        ax, (min(1.5 + 1.5 * len(layers), 30), min(max(3, 1 + 0.3 * max(shown_counts)), 30))
    )
    for column, weight in enumerate(weights):
        ax.add_collection(_make_edges(weight / max_magnitude, column, heights[column], heights[column + 1]))
    for column, (height, bias, size) in enumerate(zip(heights, biases, sizes, strict=True)):
        fill, area = (
            DIVERGING_COLORMAP(0.5 + 0.4 * np.clip(bias / max_magnitude, -1, 1)),
            min(250, 2000 / max(shown_counts)),
        )
        ax.scatter(np.full(len(height), column), height, area, fill, edgecolors="0.2", zorder=3)
        if size > limit:
            ax.text(column, height[-1] - 1, f"{size - limit:,} more", ha="center", va="center", size="small")
    captions = [_format_count(sizes[0], "input")]
    captions += [
        f"{_format_count(x.out_features, 'unit')}\n{_format_activation(model, x)}".strip() for x in layers
    ]
    ax.set_xticks(range(len(sizes)), list(map(format_label, captions)), **LITERAL_TEXT)
    half_height = max(shown_counts) / 2 + 0.2
    ax.set(
        xlim=(-0.35, len(layers) + 0.35), ylim=(-half_height - (max(sizes) > limit), half_height), yticks=[]
    )
    ax.tick_params(length=0)
    ax.set_frame_on(False)
    ax.grid(False)
    handles = [Line2D([], [], color=DIVERGING_COLORMAP(end), linewidth=3) for end in (0.9, 0.1)]
    labels = [f"weight {sign * max_magnitude:+.2g}" for sign in (1, -1)]
    legend_position: dict[str, Any] = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "borderaxespad": 3.5,
    }
    ax.legend(handles, labels, ncols=2, frameon=False, fontsize="small", **legend_position)
    return ax


def _list_dense_layers(model: Any) -> list[Dense]:
    if not isinstance(model, Module):
        raise TypeError(f"network: model must be a Module, such as a Sequential, got {type(model).__name__}.")
    layers = [module for module in model.modules() if isinstance(module, Dense)]
    drawn = {layer.weight for layer in layers}
    other_weights = [name for name, p in model.named_parameters() if p.ndim > 1 and p not in drawn]
    if other_weights or not layers:
        raise ValueError(
            f"network draws Dense layers, and this model has {next(iter(other_weights), 'none')}. "
            "Pass the part that is dense, such as model[-2:], or use graph(model(x))."
        )
    layers = _find_call_order(model, layers) or layers
    for earlier, later in pairwise(layers):
        if earlier.out_features != later.in_features:
            raise ValueError(
                f"{earlier.describe()} does not feed {later.describe()}. Pass the layers in the order of "
                "their use, as Sequential(first, second), or use graph(model(x))."
            )
    return layers


def _find_call_order(model: Module, layers: list[Dense]) -> list[Dense] | None:
    """`layers` in the order in which `model` uses them, or None if no single sample reaches them all."""
    for input_size in dict.fromkeys(layer.in_features for layer in layers):
        sample = Tensor(np.ones((1, input_size), np.float32), requires_grad=True)
        try:
            duplicate = copy_with_same_streams(model).eval()  # a forward pass may store activations
            for handle in [handle for module in duplicate.modules() for handle in module._forward_hooks]:
                handle.remove()  # a hook must not record `sample`
            with override_context(grad_enabled=True), np.errstate(all="ignore"):
                outputs = [y for y in tree_leaves(duplicate(sample)) if isinstance(y, Tensor)]
        except _INPUT_ERRORS:
            continue
        nodes = {node for output in outputs for node in topological_sort(output.node)}
        first_use: dict[Node, int] = {}
        for node in sorted(nodes, key=lambda node: node.sequence_number):
            for operand in node.inputs:
                first_use.setdefault(operand, node.sequence_number)
        weights = [module.weight.node for module in duplicate.modules() if isinstance(module, Dense)]
        if all(weight in first_use for weight in weights):
            ranks = {layer: first_use[weight] for layer, weight in zip(layers, weights, strict=True)}
            return sorted(layers, key=ranks.__getitem__)
    return None


def _make_edges(weight: Array, column: int, starts: Array, ends: Array) -> LineCollection:
    """A line for each weight in an (out, in) matrix scaled to [-1, 1]. The largest are drawn last."""
    output_indices, input_indices = np.unravel_index(np.argsort(abs(weight), axis=None), weight.shape)
    values = weight[output_indices, input_indices]
    segments = [
        [(column, starts[i]), (column + 1, ends[o])]
        for o, i in zip(output_indices, input_indices, strict=True)
    ]
    colors = DIVERGING_COLORMAP(np.where(values < 0, 0.1, 0.9))
    colors[values == 0] = (0.5, 0.5, 0.5, 1)
    colors[:, 3] = 0.15 + 0.85 * np.sqrt(abs(values))
    return LineCollection(segments, colors=colors, linewidths=0.3 + 2.7 * abs(values))


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_activation(model: Module, layer: Dense) -> str:
    """The layer's own activation, or else what follows it in a Sequential before the next Dense."""
    if layer.activation is not None:
        return get_display_name(layer.activation)
    for sequential in model.modules():
        if isinstance(sequential, Sequential) and layer in sequential.layers:
            names = []
            for step in sequential.layers[sequential.layers.index(layer) + 1 :]:
                if isinstance(step, Module) and any(isinstance(part, Dense) for part in step.modules()):
                    break
                names.append(get_display_name(step))
            return "\n".join(names)
    return ""
