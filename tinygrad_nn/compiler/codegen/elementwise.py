"""Emits vector instructions for each elementwise primitive."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from ...autograd import core
from ...autograd.core import Primitive
from ...ops import elementwise
from ..memory import DType
from . import integers, math_functions
from .ir_builder import BOOL, Vector, get_element_type


def emit_cast(x: Vector, dtype: DType) -> Vector:
    source_kind, target_kind = x.dtype.kind, dtype.kind
    if x.dtype == dtype:
        return x
    if target_kind == "b":
        return x.compare("ne", 0)
    if source_kind == "b":
        return x.select(x.builder.make_constant(1, dtype, x.lanes), 0)
    if source_kind == target_kind == "f":
        return x.convert("fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc", dtype)
    if target_kind == "f":
        return x.convert("sitofp" if source_kind == "i" else "uitofp", dtype)
    if source_kind == "f":  # frozen, since LLVM calls an out-of-range result poison
        unsigned = dtype == np.uint64
        integral = x.convert(
            "fptoui" if unsigned else "fptosi", np.dtype(np.uint64 if unsigned else np.int64)
        )
        return emit_cast(integral.emit_result(f"freeze {integral}"), dtype)
    if dtype.itemsize > x.dtype.itemsize:
        return x.convert("sext" if source_kind == "i" else "zext", dtype)
    return x.convert("trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast", dtype)


def _emit_min_max(clamp: Callable[[Vector, Vector], Vector], a: Vector, b: Vector) -> Vector:
    if a.literal is not None:
        a, b = b, a
    if a.dtype.kind != "f" or b.literal is not None:
        return clamp(a, b)
    return b.compare("ne", b).select(b, clamp(a, b))


def _emit_uncontracted(
    opcode: str, integer_op: Callable[[Vector, Vector], Vector], a: Vector, b: Vector
) -> Vector:
    """Without the `contract` flag of `Vector`'s operators: a fused multiply-add makes a·a - a·a nonzero."""
    return a.emit_binary(opcode, b) if a.dtype.kind == "f" else integer_op(a, b)


def _emit_chain(output_grad: Vector, derivative: Vector) -> Vector:
    return (
        output_grad.select(derivative, 0)
        if output_grad.dtype == BOOL
        else output_grad.compare("ne", 0).select(
            ELEMENTWISE_EMITTERS[core.multiply](output_grad, derivative), 0
        )
    )


def _emit_sign(x: Vector) -> Vector:
    return x.compare("gt", 0).select(1, x.compare("lt", 0).select(-1, x + 0))  # -0 + 0 is +0, as in NumPy


def _emit_absolute(x: Vector) -> Vector:
    return x.call_intrinsic("fabs") if x.dtype.kind == "f" else x.compare("lt", 0).select(-x, x)


def _emit_rounding(name: str, x: Vector) -> Vector:
    return x.call_intrinsic(name) if x.dtype.kind == "f" else x


def _emit_right_shift(x: Vector, count: Vector) -> Vector:
    """LLVM leaves a shift by `count` >= the bit width undefined, and NumPy defines it."""
    max_shift = 8 * x.dtype.itemsize - 1
    clamped = count.call_intrinsic("umin", max_shift)
    return clamped.compare("eq", count).select(x >> clamped, x >> max_shift >> 1)


def _call_libm(name: str, *arguments: Vector) -> Vector:
    """Call libm's `name` lane by lane, for functions too rarely used to need a polynomial."""
    result, scalar = arguments[0], get_element_type(arguments[0].dtype)
    function = f"{scalar} @{name}{'f' if scalar == 'float' else ''}"
    result.builder.declare(f"{function}({', '.join([scalar] * len(arguments))})")
    for lane in range(result.lanes):
        value = result.builder.emit_value(
            f"call {function}({', '.join(f'{scalar} {x.extract_lane(lane)}' for x in arguments)})"
        )
        result = result.emit_result(f"insertelement {result}, {scalar} {value}, i32 {lane}")
    return result


def _emit_divmod(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """a // b and a % b, as in Python: the remainder has the sign of b."""
    if a.dtype.kind != "f":
        return integers.emit_divmod(a, b)
    remainder, ratio = _call_libm("fmod", a, b), a / b  # `fmod` is exact, and has the sign of a
    quotient = a.emit_binary("fsub", remainder) / b  # an integer, up to rounding
    needs_adjustment = remainder.compare("ne", 0) & (remainder.compare("lt", 0) ^ b.compare("lt", 0))
    quotient = needs_adjustment.select(quotient - 1, quotient)
    integral = quotient.call_intrinsic("floor")
    integral = (quotient - integral).compare("gt", 0.5).select(integral + 1, integral)
    integral = quotient.compare("eq", 0).select(a.coerce(0).call_intrinsic("copysign", ratio), integral)
    remainder = needs_adjustment.select(remainder.emit_binary("fadd", b), remainder).call_intrinsic(
        "copysign", b
    )
    return b.compare("eq", 0).select(ratio, integral), remainder


def _emit_power(base: Vector, exponent: Vector) -> Vector:
    return (
        _call_libm("pow", base, exponent) if base.dtype.kind == "f" else integers.emit_power(base, exponent)
    )


# All operands have one dtype, except that the first of `where`, and optionally of `chain`, is boolean.
ELEMENTWISE_EMITTERS: dict[Primitive, Callable[..., Vector]] = {
    core.add: partial(_emit_uncontracted, "fadd", operator.add),
    core.subtract: partial(_emit_uncontracted, "fsub", operator.sub),
    core.multiply: partial(_emit_uncontracted, "fmul", operator.mul),
    core.divide: operator.truediv,
    core.negative: operator.neg,
    core.chain: _emit_chain,
    elementwise.where: Vector.select,
    elementwise.maximum: partial(_emit_min_max, math_functions.clamp_min),
    elementwise.minimum: partial(_emit_min_max, math_functions.clamp_max),
    elementwise.absolute: _emit_absolute,
    elementwise.sign: _emit_sign,
    elementwise.sqrt: lambda x: x.call_intrinsic("sqrt"),
    elementwise.less: lambda a, b: a.compare("lt", b),
    elementwise.less_equal: lambda a, b: a.compare("le", b),
    elementwise.equal: lambda a, b: a.compare("eq", b),
    elementwise.not_equal: lambda a, b: a.compare("ne", b),
    elementwise.bitwise_and: operator.and_,
    elementwise.bitwise_or: operator.or_,
    elementwise.bitwise_xor: operator.xor,
    elementwise.invert: operator.invert,
    elementwise.right_shift: _emit_right_shift,
    elementwise.power: _emit_power,
    elementwise.floor_divide: lambda a, b: _emit_divmod(a, b)[0],
    elementwise.remainder: lambda a, b: _emit_divmod(a, b)[1],
    elementwise.floor: partial(_emit_rounding, "floor"),
    elementwise.ceil: partial(_emit_rounding, "ceil"),
    elementwise.rint: partial(_emit_rounding, "rint"),
    elementwise.tan: partial(_call_libm, "tan"),
    elementwise.arcsin: partial(_call_libm, "asin"),
    elementwise.arccos: partial(_call_libm, "acos"),
    elementwise.arctan2: partial(_call_libm, "atan2"),
    elementwise.arccosh: partial(_call_libm, "acosh"),
    elementwise.arctanh: partial(_call_libm, "atanh"),
    **math_functions.POLYNOMIAL_EMITTERS,
}
