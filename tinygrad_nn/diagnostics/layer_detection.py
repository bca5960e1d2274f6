"""Detects layers and their activations in a computation graph, however the model was written."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..autograd.arrays import Array, Shape
from ..autograd.core import Node, OpKind, backpropagate, topological_sort
from ..ops.sparse import SparseRows

# The axis order of a layer's values: (samples, ..., units), (samples, units, ...) or (units, samples).
CHANNELS_LAST, CHANNELS_FIRST, SAMPLES_LAST = "channels_last", "channels_first", "samples_last"

_SATURATING_OPS = {"tanh", "sigmoid", "divide", "arctan", "clip", "minimum"}
_ARITHMETIC_OPS = {"power", "square", "sqrt", "log", "add", "subtract"}  # as in a variance or a loss
_RECURRENT_OPS = {"RNN", "GRU", "LSTM"}


@dataclass(eq=False)
class Layer:
    """An op that combines its input with weights, and the activation that follows the op."""

    op_name: str
    weights: list[Node]  # the parameters' leaf nodes
    pre_activation: Node  # the op's result, z
    matrix_shape: Shape  # of the first weight as the op uses it, which may be transposed
    layout: str = CHANNELS_LAST
    incoming_weights: Array | None = None  # (groups, units, fan-in), if `op_name` is a known kind of layer
    raw_input: Any = None  # the op's input, if no layer precedes this one
    is_hidden: bool = False
    activation: list[Node] = field(default_factory=list)  # the activation's input, and then its ops

    @property
    def output(self) -> Array:
        return (self.activation[-1] if self.activation else self.pre_activation).value

    @property
    def activation_name(self) -> str:
        names = [describe_node(node)[0] for node in self.activation[1:]]
        return "own formula" if len(names) > 1 else "".join(names)

    @property
    def is_saturating(self) -> bool:
        """Whether the activation is bounded on both sides, like tanh, and not on one side, like relu."""
        names = {describe_node(node)[0] for node in self.activation[1:]}
        return self.op_name in _RECURRENT_OPS or not names.isdisjoint(_SATURATING_OPS)

    def compute_activation_derivative(self) -> Array | None:
        """The elementwise derivative of the activation, or None if the layer has no activation."""
        if self.op_name in _RECURRENT_OPS:  # a recurrent op's result has passed through tanh
            return np.asarray(1 - self.pre_activation.value**2)
        if not self.activation:
            return None
        source, result = self.activation[0], self.activation[-1]
        nodes = topological_sort(result, source.sequence_number + 1)
        gradients = backpropagate(nodes, np.ones_like(result.value))
        return next((grad for node, grad in gradients if node is source), np.zeros_like(result.value))

    def group_by_unit(self, values: Array) -> Array:
        """Reshape an input or output of this layer to (samples, units, positions)."""
        if values.ndim < 2:
            return values.reshape(-1, 1, 1)
        if self.layout == SAMPLES_LAST:
            values = values.swapaxes(-1, -2)
        if self.layout != CHANNELS_FIRST:
            values = np.moveaxis(values, -1, 1)
        return values.reshape(*values.shape[:2], -1)


def describe_node(node: Node) -> tuple[str, list[Any]]:
    """The name and the arguments of the user-level call that produced `node`."""
    # A label omits tensors that the call got indirectly, such as from a generator.
    if node.label and any(isinstance(x, Node) and x.requires_grad for x in node.label[1]):
        return node.label[0], node.label[1]
    return (node.op.name if node.op else ""), list(node.inputs)


def find_layers(root: Node) -> list[Layer]:
    """The layers that `root` depends on, in execution order. Repeated calls of a layer give one."""
    graph = _build_call_graph(root)
    parameter_of: dict[Node, Node] = {}  # for each parameter, and each rearranged or masked parameter
    preceding: dict[Node, list[Layer]] = {}  # the last layer on each path from the data to a node
    layers: dict[tuple[Node, str, Shape], Layer] = {}
    for node, inputs in graph.items():
        preceding[node] = list(dict.fromkeys(layer for x in inputs for layer in preceding[x]))
        weights = [x for x in inputs if x in parameter_of]
        if node.op is None:
            if _is_parameter(node):
                parameter_of[node] = node
        elif weights and _is_layer(node, inputs):
            for layer in preceding[node]:
                layer.is_hidden = True
            matrices = [x for x in weights if x.value.ndim > 1] or weights
            leaves = [parameter_of[x] for x in matrices]
            key = leaves[0], describe_node(node)[0], matrices[0].value.shape  # tied weights serve two layers
            if key not in layers:
                layers[key] = _make_layer(node, matrices[0], leaves, is_first=not preceding[node])
            preceding[node] = [layers[key]]
        elif weights and len(weights) == len(inputs) and node.value.size <= weights[0].value.size:
            parameter_of[node] = parameter_of[weights[0]]
    for nodes in _find_activations(root, graph):
        # In relu(conv(x) + dense(condition)[..., None, None]), the units are the convolution's.
        layers_before, ndim = preceding[nodes[0]], nodes[0].value.ndim
        candidates = [x for x in layers_before if x.pre_activation.value.ndim == ndim] or layers_before
        owner = max(candidates, key=lambda layer: layer.pre_activation.sequence_number, default=None)
        if owner and not owner.activation and owner.op_name not in _RECURRENT_OPS:
            owner.activation = nodes
    return list(layers.values())


def _build_call_graph(root: Node) -> dict[Node, list[Node]]:
    """Map the result of each user-level call, in topological order, to its inputs other than data."""
    graph: dict[Node, list[Node]] = {}
    stack = [root]
    while stack:
        if (node := stack.pop()) not in graph:
            inputs = [x for x in describe_node(node)[1] if isinstance(x, Node)]
            graph[node] = [x for x in inputs if x.requires_grad or _is_parameter(x)]
            stack += graph[node]
    return {node: graph[node] for node in sorted(graph, key=lambda node: node.sequence_number)}


def _is_parameter(node: Node) -> bool:
    """Whether `node` is the value of a parameter, frozen or not."""
    return bool(node.owner and getattr(node.owner(), "is_parameter", False))


def _is_layer(node: Node, inputs: list[Node]) -> bool:
    """Whether the call behind `node` has a matrix product or a lookup, unlike a bias or a penalty."""
    # After compiled steps, a parameter's node is created at its first read, which may be within the call.
    start = max((x.sequence_number for x in inputs if x.op), default=-1) + 1
    ops = [inner.op for inner in topological_sort(node, start) if inner.op and inner.sequence_number >= start]
    return node.value.ndim > 0 and any(
        op.kind is OpKind.PRODUCT or op.name in ("affine", "take") for op in ops
    )


def _make_layer(node: Node, matrix: Node, leaves: list[Node], is_first: bool) -> Layer:
    op_name, operands = describe_node(node)
    layer, weights = Layer(op_name, leaves, node, matrix.value.shape), matrix.value
    if op_name in ("matmul", "dot", "sparse_dot") and weights.ndim <= 2:
        is_left_operand = operands[0] is matrix
        layer.layout = SAMPLES_LAST if is_left_operand else CHANNELS_LAST
        has_unit_rows = is_left_operand or op_name == "sparse_dot"
        layer.incoming_weights = np.atleast_2d(weights if has_unit_rows else weights.T)[None]
    elif op_name == "dense":
        layer.incoming_weights = weights[None]
    elif op_name in ("conv1d", "conv2d"):  # weights: (out_channels, in_channels / groups, *kernel_size)
        layer.layout, group_count = CHANNELS_FIRST, operands[0].value.shape[1] // weights.shape[1]
        layer.incoming_weights = weights.reshape(group_count, -1, weights[0].size)
    elif op_name.startswith("conv_transpose"):  # weights: (in_channels, out_channels / groups, *kernel_size)
        layer.layout, group_count = CHANNELS_FIRST, node.value.shape[1] // weights.shape[1]
        by_unit = weights.reshape(group_count, -1, *weights.shape[1:]).swapaxes(1, 2)
        layer.incoming_weights = by_unit.reshape(*by_unit.shape[:2], -1)
    if is_first and (layer.incoming_weights is not None or op_name in _RECURRENT_OPS):
        operand = next(x for x in operands if x is not matrix and not callable(x))
        operand = operand.tensor.node if isinstance(operand, SparseRows) else operand
        layer.raw_input = operand.value if isinstance(operand, Node) else np.asarray(operand)
    return layer


def _find_activations(root: Node, graph: dict[Node, list[Node]]) -> list[list[Node]]:
    """Each nonlinear chain of elementwise ops on one tensor, as that tensor's node and then the ops."""
    source_of: dict[Node, Node] = {}  # for each node that is an elementwise function of one other node
    for node in reversed(topological_sort(root)):
        sources = {source_of.get(x, x) for x in node.inputs if x.requires_grad}
        if len(sources) == 1 and _is_elementwise(node):
            source_of[node] = sources.pop()
    chain_ends = {root} | {x for node, inputs in graph.items() if node not in source_of for x in inputs}
    chains: dict[Node, list[Node]] = {}
    for end in graph:
        if end in chain_ends and (start := source_of.get(end)) in graph:
            chain = [x for x in topological_sort(end, start.sequence_number + 1) if x in graph][::-1]
            while len(chain) > 1 and _is_scalar_affine(chain[-1]):
                chain.pop()
            if {describe_node(x)[0] for x in chain[1:]} - _ARITHMETIC_OPS:
                chains.setdefault(start, chain)
    return list(chains.values())


def _is_elementwise(node: Node) -> bool:
    if node.op is None or describe_node(node)[0] == "dropout":
        return False
    if node.op.kind is not OpKind.ELEMENTWISE and (
        node.op.kind is not OpKind.COMPOSITE or len(node.inputs) > 1
    ):
        return False
    # An activation's constant operands are scalars, or masks such as z > 0. A padding mask is broadcast.
    return all(
        x.value.shape == node.value.shape if x.requires_grad or x.value.dtype == bool else x.value.size == 1
        for x in node.inputs
    )


def _is_scalar_affine(node: Node) -> bool:
    """Whether `node` only shifts, scales or casts its input."""
    op_name = describe_node(node)[0]
    if op_name in ("add", "subtract", "multiply", "divide") and len(node.inputs) == 2:
        operands = node.inputs[1:] if op_name == "divide" else node.inputs
        return any(not x.requires_grad and x.value.size == 1 for x in operands)
    return op_name in ("negative", "cast", "astype", "identity")
