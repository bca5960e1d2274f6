"""Lowers intrinsics and composite primitives to ONNX's own operators, where ONNX Runtime computes the same.

Any call that an `Operator` does not accept is exported as its composition.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...autograd.core import OpKind, Primitive, Value
from ...ir.export_tracer import IntrinsicCall
from ...ir.trace import Op
from ...nn.activations import apply_gelu, apply_softmax
from ...nn.layers import conv, normalization, pooling, recurrent, upsampling
from ...nn.layers.sliding_window import Window
from ...ops.elementwise import relu
from .decompositions import FormulaBuilder
from .graph_builder import GraphBuilder

type _Lowering = Callable[..., str | Sequence[str]]

# By cell: the operator, the order in which it takes the gates, and its attributes. ONNX Runtime's RNN with
# ReLU turns NaN into 0, so that cell has no entry.
_CELLS: dict[Any, tuple[str, list[int], dict[str, int]]] = {
    recurrent.apply_tanh_cell: ("RNN", [0], {}),
    recurrent.apply_gru_cell: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    recurrent.apply_lstm_cell: ("LSTM", [0, 3, 1, 2], {}),
}
# If their weights and their first input are finite, so is their result, unless it overflows.
_FINITE_OPERATORS = (
    "Conv",
    "ConvTranspose",
    "BatchNormalization",
    "Relu",
    "MaxPool",
    "AveragePool",
    "Resize",
)


class Operator(Primitive):
    """One output of a call of `function`. Its params add `output`, and `is_given` for each operand."""

    def __init__(
        self, function: Any, lower: _Lowering, condition: Callable[..., bool], dtypes: Sequence[type]
    ) -> None:
        super().__init__(
            getattr(function, "name", None) or function.__name__, function, kind=OpKind.COMPOSITE
        )
        self._lower, self._condition, self._dtypes = lower, condition, dtypes

    def __call__(self, *operands: Value, is_given: tuple[bool, ...], output: int, **params: Any) -> Value:
        result = self.forward(*_restore_omitted(operands, is_given, None), **params)
        return result[output] if isinstance(result, tuple) else result

    def accepts(self, operands: Sequence[Op | None], params: dict[str, Any]) -> bool:
        """The operands must have one of the operator's dtypes, except for masks."""
        x, *others = filter(None, operands)
        has_kernel = x.dtype in self._dtypes and all(y.dtype in (x.dtype, bool) for y in others)
        return has_kernel and self._condition(*operands, **params)

    def lower(self, graph: GraphBuilder, op: Op, names: Sequence[str]) -> str:
        params = dict(op.params)
        is_given, output = params.pop("is_given"), params.pop("output")
        result = self._lower(graph, op, *_restore_omitted(names, is_given, ""), **params)
        return result if isinstance(result, str) else str(result[output])


def _restore_omitted(values: Sequence[Any], is_given: Sequence[bool], omitted: Any) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else omitted for flag in is_given]


_OPERATORS: dict[Callable[..., Any], Operator] = {}


def select_operators(ops: list[Op], calls: Sequence[IntrinsicCall]) -> None:
    """Replace the ops that give the results of `calls`. The ops before them die, unless a VJP uses them."""
    for function, inputs, params, outputs in calls:
        operator = _OPERATORS.get(function)
        input_ids = tuple([value_id for value_id in inputs if value_id is not None])
        if operator is None or min(outputs) <= max(input_ids):  # such a result is an operand itself
            continue
        if operator.accepts([None if value_id is None else ops[value_id] for value_id in inputs], params):
            is_given = tuple([value_id is not None for value_id in inputs])
            for index, value_id in enumerate(outputs):
                op_params = (("is_given", is_given), ("output", index), *params.items())
                ops[value_id] = ops[value_id]._replace(primitive=operator, inputs=input_ids, params=op_params)


def _register(
    function: Callable[..., Any],
    condition: Callable[..., bool] = lambda *operands, **params: True,
    dtypes: Sequence[type] = (np.float32,),  # ONNX Runtime has few of these operators in float64
) -> Callable[[_Lowering], _Lowering]:
    def add_operator(lower: _Lowering) -> _Lowering:
        _OPERATORS[function] = Operator(function, lower, condition, dtypes)
        return lower

    return add_operator


def _fail_on_nan(graph: GraphBuilder, x: str) -> None:
    """For the input of an operator in which ONNX Runtime can turn NaN into a plausible number.

    The check moves to the start of a convolutional stack, where it is cheap and does not prevent fusion.
    """
    source = x
    while (node := graph.get_producer(source)) and node.op_type in _FINITE_OPERATORS:
        if not all(graph.is_finite_constant(name) for name in node.input[1:] if name):
            break
        source = node.input[0]
    total = graph("ReduceSum", source, keepdims=0)
    if source != x:  # a convolution turns infinity into NaN
        total = graph("Sub", total, total)
    graph.fail_if(graph.cast(graph("IsNaN", total), bool, np.int64))


@_register(recurrent.apply_recurrent_cell, lambda *operands, cell, **params: cell in _CELLS)
def _lower_recurrence(
    graph: GraphBuilder, op: Op, x: str, mask: str, *operands: str, cell: Any, state_count: int, reverse: bool
) -> list[str]:
    op_type, gate_order, attributes = _CELLS[cell]
    batch_size, hidden_size = op.shape[0], op.shape[-1]
    axis_0, axis_1 = graph.add_constant([0]), graph.add_constant([1])
    rows = graph.add_constant(
        np.arange(len(gate_order) * hidden_size).reshape(-1, hidden_size)[gate_order].ravel()
    )
    zeros = graph.add_constant(np.zeros(len(gate_order) * hidden_size), op.dtype)
    weight_ih, weight_hh, *biases = (
        graph("Unsqueeze", graph("Gather", weight or zeros, rows), axis_0) for weight in operands[:4]
    )
    initial_state = operands[4:]
    for value in filter(None, (x, *operands)):
        if not graph.is_finite_constant(value):
            _fail_on_nan(graph, value)

    # ONNX Runtime's GRU and LSTM abort the process on an empty input, so an empty axis is padded to length 1.
    is_empty = graph.cast(graph("Equal", graph("Shape", x, end=2), axis_0), bool, np.int64)  # (batch, time)
    graph.fail_if(graph("Gather", is_empty, graph.add_constant(1)))

    def pad_empty_axes(value: str, ndim: int, axis_count: int = 1) -> str:
        counts = is_empty if axis_count == 2 else graph("Slice", is_empty, axis_0, axis_1)
        before, after = (graph.add_constant([0] * count) for count in (ndim, ndim - axis_count))
        return graph("Pad", value, graph("Concat", before, counts, after, axis=0))

    def crop_batch(value: str) -> str:
        return graph("Slice", value, axis_0, graph.emit_sizes([batch_size]), axis_0)

    lengths = mask and graph(
        "ReduceSum", graph.cast(mask, bool, np.int32), graph.add_constant([1, 2]), keepdims=0
    )
    outputs, *final_state = graph.add_node(
        op_type,
        graph("Transpose", pad_empty_axes(x, 3, axis_count=2), perm=[1, 0, 2]),
        weight_ih,
        weight_hh,
        graph("Concat", *biases, axis=1),
        lengths and pad_empty_axes(lengths, 1),
        *[graph("Unsqueeze", pad_empty_axes(part, 2), axis_0) for part in initial_state],
        output_count=1 + state_count,
        hidden_size=hidden_size,
        direction="reverse" if reverse else "forward",
        **attributes,
    )
    final_state = [crop_batch(graph("Squeeze", part, axis_0)) for part in final_state]
    if mask and initial_state:  # for a length of 0, ONNX Runtime returns zeros
        has_steps = graph("Gather", mask, graph.add_constant(0), axis=1)
        final_state = [
            graph("Where", has_steps, *pair) for pair in zip(final_state, initial_state, strict=True)
        ]
    return [crop_batch(graph("Transpose", graph("Squeeze", outputs, axis_1), perm=[1, 0, 2])), *final_state]


def _get_window_attributes(window: Window) -> dict[str, Sequence[int]]:
    before, after = zip(*window.margins, strict=True)
    return {"kernel_shape": window.kernel_size, "strides": window.stride, "pads": before + after}


@_register(conv.convolve)
@_register(
    conv.convolve_transposed,
    lambda *operands, window, groups, output_padding: bool(np.less(output_padding, window.stride).all()),
)
def _lower_convolution(
    graph: GraphBuilder, op: Op, *operands: str, window: Window, groups: int, **attributes: Any
) -> str:
    op_type = "Conv" if op.primitive.forward is conv.convolve else "ConvTranspose"
    attributes |= _get_window_attributes(window)
    return graph(op_type, *operands, group=groups, dilations=window.dilation, **attributes)


@_register(pooling.average_pool, lambda x, window: max(window.dilation) == 1)
def _lower_average_pool(graph: GraphBuilder, op: Op, x: str, window: Window) -> str:
    return graph("AveragePool", x, count_include_pad=1, **_get_window_attributes(window))


def _reaches_input(x: Op, window: Window) -> bool:
    """With both dilation and margins a window can miss the input, and ONNX Runtime then gives no -∞."""
    return max(window.dilation) == 1 or not any(map(any, window.margins))


@_register(pooling.max_pool, _reaches_input, (np.float32, np.float64))
def _lower_max_pool(graph: GraphBuilder, op: Op, x: str, window: Window) -> str:
    _fail_on_nan(graph, x)
    return graph("MaxPool", x, dilations=window.dilation, **_get_window_attributes(window))


@_register(
    upsampling.resize,
    lambda x, mask, factors, **params: mask is None and all(factor and factor % 1 == 0 for factor in factors),
)
def _lower_resize(
    graph: GraphBuilder,
    op: Op,
    x: str,
    mask: str,
    sizes: Any,
    factors: Any,
    is_linear: bool,
    align_corners: bool,
) -> str:
    transformation = "align_corners" if align_corners else "half_pixel" if is_linear else "asymmetric"
    return graph(
        "Resize",
        x,
        "",
        graph.add_constant([1, 1, *factors], np.float32),
        mode="linear" if is_linear else "nearest",
        coordinate_transformation_mode=transformation,
        nearest_mode="floor",
    )


@_register(
    normalization.apply_running_statistics,
    lambda x, mean, variance, weight, bias, eps: (weight is None) == (bias is None),
)
def _lower_batch_norm(
    graph: GraphBuilder, op: Op, x: str, mean: str, variance: str, weight: str, bias: str, eps: float
) -> str:
    weight = weight or graph.add_constant(np.ones(op.shape[1]), op.dtype)
    bias = bias or graph.add_constant(np.zeros(op.shape[1]), op.dtype)
    return graph("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(eps))


@_register(normalization.apply_layer_norm)
def _lower_layer_norm(
    graph: GraphBuilder, op: Op, x: str, weight: str, bias: str, axes: Sequence[int], eps: float
) -> str:
    weight = weight or graph.add_constant(np.ones(op.shape[axes[0] :]), op.dtype)
    return graph("LayerNormalization", x, weight, bias, axis=axes[0], epsilon=float(eps))


@_register(apply_softmax)
def _lower_softmax(graph: GraphBuilder, op: Op, logits: str, axis: int, input_origin: Any) -> str:
    """A row in which every logit is -∞ gives zeros."""
    axes = graph.add_constant([axis])
    maxima, sums = graph("ReduceMax", logits, axes), graph("ReduceSum", logits, axes)  # only sums keep NaN
    is_masked = graph("And", graph("IsInf", maxima, detect_positive=0), graph("IsInf", sums))
    return graph("Where", is_masked, graph.add_constant(0, op.dtype), graph("Softmax", logits, axis=axis))


@_register(relu)
def _lower_relu(graph: GraphBuilder, op: Op, x: str) -> str:
    return graph("Relu", x)


@_register(apply_gelu)
def _lower_gelu(graph: GraphBuilder, op: Op, x: str) -> str:
    """In the form that ONNX Runtime fuses into one kernel."""
    f = FormulaBuilder(graph, op.dtype)
    return f("Mul", f("Mul", x, f("Add", f("Erf", f("Div", x, 2**0.5)), 1)), 0.5)
