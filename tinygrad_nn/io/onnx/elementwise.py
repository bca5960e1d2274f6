"""Lowers the elementwise primitives to ONNX."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...autograd import core
from ...autograd.core import Primitive
from ...ir.trace import Op
from ...ops import elementwise
from . import decompositions
from .decompositions import FormulaBuilder
from .graph_builder import GraphBuilder

_DIRECT = {
    core.add: "Add",
    core.subtract: "Sub",
    core.multiply: "Mul",
    core.divide: "Div",
    core.negative: "Neg",
    elementwise.power: "Pow",
    elementwise.absolute: "Abs",
    elementwise.maximum: "Max",
    elementwise.minimum: "Min",
    elementwise.sign: "Sign",
    elementwise.floor: "Floor",
    elementwise.ceil: "Ceil",
    elementwise.rint: "Round",
    elementwise.exp: "Exp",
    elementwise.log: "Log",
    elementwise.sqrt: "Sqrt",
    elementwise.sin: "Sin",
    elementwise.cos: "Cos",
    elementwise.tanh: "Tanh",
    elementwise.less: "Less",
    elementwise.less_equal: "LessOrEqual",
    elementwise.equal: "Equal",
    elementwise.bitwise_and: "BitwiseAnd",
    elementwise.bitwise_or: "BitwiseOr",
    elementwise.bitwise_xor: "BitwiseXor",
    elementwise.invert: "BitwiseNot",
}
_LOGICAL = {
    elementwise.bitwise_and: "And",
    elementwise.bitwise_or: "Or",
    elementwise.bitwise_xor: "Xor",
    elementwise.invert: "Not",
}
# ONNX Runtime has these in float32 only, so float64 uses a decomposition.
_FLOAT32_ONLY: dict[Primitive, tuple[str, Callable[..., str]]] = {
    elementwise.tan: ("Tan", decompositions.tan),
    elementwise.sinh: ("Sinh", decompositions.sinh),
    elementwise.cosh: ("Cosh", decompositions.cosh),
    elementwise.arcsin: ("Asin", decompositions.arcsin),
    elementwise.arccos: ("Acos", decompositions.arccos),
    elementwise.arctan: ("Atan", decompositions.arctan),
    elementwise.arcsinh: ("Asinh", decompositions.arcsinh),
    elementwise.arccosh: ("Acosh", decompositions.arccosh),
    elementwise.arctanh: ("Atanh", decompositions.arctanh),
}
_COMPOSED: dict[Primitive, Callable[..., str]] = {
    core.chain: lambda f, a, b: f("Where", f("Equal", a, 0), 0, f("Mul", a, b)),
    elementwise.not_equal: lambda f, a, b: f("Not", f("Equal", a, b)),
    elementwise.floor_divide: lambda f, a, b: decompositions.divide_with_remainder(f, a, b)[0],
    elementwise.remainder: lambda f, a, b: decompositions.divide_with_remainder(f, a, b)[1],
    elementwise.expm1: decompositions.expm1,
    elementwise.log1p: decompositions.log1p,
    elementwise.arctan2: decompositions.arctan2,
    elementwise.right_shift: decompositions.right_shift,
}
PRIMITIVES = {elementwise.where, *_DIRECT, *_FLOAT32_ONLY, *_COMPOSED}

_COMPARISONS = {elementwise.less, elementwise.less_equal, elementwise.equal, elementwise.not_equal}
# These depend on whether an integer is signed.
_ORDERED = {
    elementwise.less,
    elementwise.less_equal,
    elementwise.maximum,
    elementwise.minimum,
    elementwise.absolute,
    elementwise.sign,
    elementwise.power,
    elementwise.floor_divide,
    elementwise.remainder,
    elementwise.right_shift,
}


def get_compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Runtimes have few kernels for booleans, narrow integers and float16, so those are widened."""
    return np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.int64)


def widen_operand(
    graph: GraphBuilder, name: str, source: Op, dtype: np.dtype[Any], is_ordered: bool = False
) -> str:
    """`name` cast to `dtype`. If `is_ordered`, a uint64 that overflows int64 is a run-time error."""
    value = graph.cast(name, source.dtype, dtype)
    if is_ordered and source.dtype == np.uint64 and dtype == np.int64:
        graph.require(graph("LessOrEqual", graph.add_constant(0), value))
    return value


def require_exact(graph: GraphBuilder, estimate: str) -> None:
    """ONNX Runtime computes integer sums and powers in float64, which is exact only up to 2⁵³."""
    graph.require(graph("Less", graph("Abs", estimate), graph.add_constant(2**53, np.float64)))


def lower_op(graph: GraphBuilder, op: Op, names: Sequence[str], operands: Sequence[Op]) -> str:
    primitive = op.primitive
    if op.dtype == bool and primitive in _LOGICAL:
        return graph(_LOGICAL[primitive], *names)
    is_comparison = primitive in _COMPARISONS
    dtype = get_compute_dtype(np.result_type(*[x.dtype for x in operands]) if is_comparison else op.dtype)
    inputs = [
        widen_operand(graph, *pair, dtype, primitive in _ORDERED)
        for pair in zip(names, operands, strict=True)
    ]
    if primitive is elementwise.power and dtype.kind != "f":
        graph.require(graph("LessOrEqual", graph.add_constant(0), inputs[1]))  # as NumPy does
        require_exact(graph, graph("Pow", *[graph.cast(x, dtype, np.float64) for x in inputs]))
    if primitive is elementwise.where:
        result = graph("Where", names[0], *inputs[1:])
    elif primitive in (elementwise.floor, elementwise.ceil) and dtype.kind != "f":
        result = inputs[0]
    elif primitive in _DIRECT:
        result = graph(_DIRECT[primitive], *inputs)
    elif primitive in _FLOAT32_ONLY:
        op_type, formula = _FLOAT32_ONLY[primitive]
        result = (
            graph(op_type, *inputs) if dtype == np.float32 else formula(FormulaBuilder(graph, dtype), *inputs)
        )
    else:
        result = _COMPOSED[primitive](FormulaBuilder(graph, dtype), *inputs)
    return result if is_comparison else graph.cast(result, dtype, op.dtype)
