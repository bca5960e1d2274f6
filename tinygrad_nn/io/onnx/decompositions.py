"""Functions that ONNX lacks, or that ONNX Runtime lacks in float64, decomposed into those that it has."""

import math
from typing import Any

import numpy as np

from .graph_builder import GraphBuilder

_LARGE_ARGUMENT = 1e9  # above this, x² + 1 rounds to x²


class FormulaBuilder:
    """Adds formulas to a graph. Their arguments are values of one dtype, or Python numbers."""

    def __init__(self, graph: GraphBuilder, dtype: np.dtype[Any]) -> None:
        self.graph, self.dtype = graph, dtype

    def __call__(self, op_type: str, *inputs: str | float, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.graph.add_constant(x, self.dtype) for x in inputs]
        return self.graph(op_type, *names, **attributes)


def log1p(f: FormulaBuilder, x: str) -> str:
    rounded = f("Add", x, 1)
    excess = f("Div", f("Sub", f("Sub", rounded, 1), x), rounded)
    return f("Sub", f("Log", rounded), f("Where", f("Less", f("Abs", x), 0.5), excess, 0))


def expm1(f: FormulaBuilder, x: str) -> str:
    return f("Mul", f("Tanh", f("Mul", x, 0.5)), f("Add", f("Exp", x), 1))


def tan(f: FormulaBuilder, x: str) -> str:
    return f("Div", f("Sin", x), f("Cos", x))


def cosh(f: FormulaBuilder, x: str) -> str:
    root = f("Exp", f("Mul", f("Abs", x), 0.5))  # eˣ itself overflows a little earlier than cosh does
    half = f("Mul", f("Mul", root, 0.5), root)
    return f("Add", half, f("Div", 0.25, half))


def sinh(f: FormulaBuilder, x: str) -> str:
    return f("Mul", f("Tanh", x), cosh(f, x))


def _arctan_on_unit_interval(f: FormulaBuilder, x: str) -> str:
    """For 0 <= x <= 1: the float32 estimate, plus its error e, for which tan(e) ≈ e."""
    estimate = f.graph.cast(f("Atan", f.graph.cast(x, f.dtype, np.float32)), np.float32, f.dtype)
    tangent = tan(f, estimate)
    return f("Add", estimate, f("Div", f("Sub", x, tangent), f("Add", f("Mul", x, tangent), 1)))


def _has_sign_bit(f: FormulaBuilder, x: str) -> str:
    return f("Less", f("Add", x, f("Div", 1, x)), 0)  # 1 / x distinguishes -0.0 from 0.0


def arctan2(f: FormulaBuilder, y: str, x: str) -> str:
    height, width = f("Abs", y), f("Abs", x)
    is_steep = f("Less", width, height)
    ratio = f("Where", is_steep, f("Div", width, height), f("Div", height, width))
    ratio = f("Where", f("Equal", height, width), f("Sign", height), ratio)  # for 0 / 0 and inf / inf
    angle = _arctan_on_unit_interval(f, ratio)
    angle = f("Where", is_steep, f("Sub", math.pi / 2, angle), angle)
    angle = f("Where", _has_sign_bit(f, x), f("Sub", math.pi, angle), angle)
    return f("Mul", angle, f("Where", _has_sign_bit(f, y), -1, 1))


def arctan(f: FormulaBuilder, x: str) -> str:
    return arctan2(f, x, f("Identity", 1))


def _sqrt_one_minus_square(f: FormulaBuilder, x: str) -> str:
    return f("Sqrt", f("Mul", f("Sub", 1, x), f("Add", 1, x)))


def arcsin(f: FormulaBuilder, x: str) -> str:
    return arctan2(f, x, _sqrt_one_minus_square(f, x))


def arccos(f: FormulaBuilder, x: str) -> str:
    return arctan2(f, _sqrt_one_minus_square(f, x), x)


def _log1p_unless_large(f: FormulaBuilder, x: str, log1p_argument: str) -> str:
    """Both arcsinh x and arccosh x tend to log 2x, which needs no square that could overflow."""
    return f(
        "Where", f("Less", x, _LARGE_ARGUMENT), log1p(f, log1p_argument), f("Add", f("Log", x), math.log(2))
    )


def arcsinh(f: FormulaBuilder, x: str) -> str:
    magnitude, square = f("Abs", x), f("Mul", x, x)
    log1p_argument = f("Add", magnitude, f("Div", square, f("Add", f("Sqrt", f("Add", square, 1)), 1)))
    return f("Mul", f("Sign", x), _log1p_unless_large(f, magnitude, log1p_argument))


def arccosh(f: FormulaBuilder, x: str) -> str:
    excess = f("Sub", x, 1)
    return _log1p_unless_large(f, x, f("Add", excess, f("Mul", f("Sqrt", excess), f("Sqrt", f("Add", x, 1)))))


def arctanh(f: FormulaBuilder, x: str) -> str:
    return f("Mul", f("Sub", log1p(f, x), log1p(f, f("Neg", x))), 0.5)


def divide_with_remainder(f: FormulaBuilder, a: str, b: str) -> tuple[str, str]:
    """a // b and a % b. ONNX rounds a quotient towards zero, and NumPy rounds it down."""
    is_zero_divisor = f("Equal", b, 0)
    if f.dtype.kind == "f":
        remainder = f("Mod", a, b, fmod=1)
        quotient = f(
            "Where", is_zero_divisor, f("Div", a, b), f("Round", f("Div", f("Sub", a, remainder), b))
        )
    else:  # integer division traps on a divisor of 0, and on the minimum value divided by -1
        would_trap = f("Or", is_zero_divisor, f("Equal", b, -1))
        quotient = f("Where", would_trap, f("Mul", a, b), f("Div", a, f("Where", would_trap, 1, b)))
        remainder = f("Where", would_trap, 0, f("Sub", a, f("Mul", quotient, b)))
    needs_correction = f(
        "Or",
        f("And", f("Less", remainder, 0), f("Less", 0, b)),
        f("And", f("Less", 0, remainder), f("Less", b, 0)),
    )
    quotient = f("Where", needs_correction, f("Sub", quotient, 1), quotient)
    return quotient, f("Where", needs_correction, f("Add", remainder, b), remainder)


def right_shift(f: FormulaBuilder, x: str, bits: str) -> str:
    """ONNX shifts only unsigned integers, so a negative one is inverted before and after."""
    sign_mask = f("Where", f("Less", x, 0), -1, 0)
    count = f("Where", f("And", f("LessOrEqual", 0, bits), f("Less", bits, 63)), bits, 63)
    unsigned = [f.graph.cast(value, np.int64, np.uint64) for value in (f("BitwiseXor", x, sign_mask), count)]
    shifted = f.graph.cast(f("BitShift", *unsigned, direction="RIGHT"), np.uint64, np.int64)
    return f("BitwiseXor", shifted, sign_mask)
