"""Vectorised transcendental functions. LLVM's intrinsics would call libm lane by lane.

Each does a range reduction and evaluates a Taylor series on the reduced interval. NaN and infinity propagate.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...autograd.core import Primitive
from ...ops import elementwise, special
from .ir_builder import FLOAT64, Vector

# Cody-Waite splits: the product of each part with a small integer is exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
_MAX_REDUCIBLE_ARGUMENT = 2.0**20
# The Bernoulli numbers B₂, B₄, ..., for the asymptotic series of log Γ and its derivatives.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
# The positive zero of ψ, as a rounded value and a remainder.
_DIGAMMA_ZERO = {
    4: (1.4616321325302124, 1.243814993891891e-8),
    8: (1.4616321449683622, 9.549995429965697e-17),
}


def _to_bits(x: Vector) -> Vector:
    return x.convert("bitcast", np.dtype(f"u{x.dtype.itemsize}"))


def _from_bits(bits: Vector) -> Vector:
    return bits.convert("bitcast", np.dtype(f"f{bits.dtype.itemsize}"))


def _copy_sign(x: Vector, magnitude: Vector) -> Vector:
    return _from_bits(_to_bits(magnitude) | (_to_bits(x) & (1 << (8 * x.dtype.itemsize - 1))))


def _keep_signed_zero(x: Vector, result: Vector) -> Vector:
    """For a function with f(±0) = ±0, whose series gives +0."""
    return x.compare("eq", 0).select(x, result)


def _get_float_format(x: Vector) -> tuple[int, int]:
    """The number of mantissa bits, and the exponent's bias."""
    return (23, 127) if x.dtype.itemsize == 4 else (52, 1023)


def _select_by_precision(x: Vector, single: Any, double: Any) -> Any:
    return single if x.dtype.itemsize == 4 else double


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Σ cₖ xᵏ by Horner's rule. A long one is split into even and odd terms, which run in parallel."""
    if len(coefficients) > 6:
        square = x * x
        return _evaluate_polynomial(square, coefficients[1::2]) * x + _evaluate_polynomial(
            square, coefficients[::2]
        )
    total = x.coerce(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.call_intrinsic("fmuladd", x, coefficient)
    return total


def clamp_min(x: Vector, low: Any) -> Vector:
    """NaN in `x` stays NaN."""
    return x.coerce(low).compare("gt", x).select(low, x)


def clamp_max(x: Vector, high: Any) -> Vector:
    return x.coerce(high).compare("lt", x).select(high, x)


def _round_scaled(x: Vector, scale: float, offset: int = 0) -> tuple[Vector, Vector]:
    """n = round(x · scale), and an integer whose low bits are n + offset. Adding 1.5 · 2ᵖ does both."""
    magic = 1.5 * 2 ** _get_float_format(x)[0] + offset
    shifted = x.call_intrinsic("fmuladd", scale, magic)
    return shifted - magic, _to_bits(shifted)


def _reduce_exp_argument(x: Vector, offset: int) -> tuple[Vector, Vector]:
    """q and n + offset, where eˣ = 2ⁿ (1 + q)."""
    n, exponent = _round_scaled(x, 1 / math.log(2), offset)
    for part in _LN2[x.dtype.itemsize]:
        x = n.call_intrinsic("fmuladd", -part, x)
    tail = _evaluate_polynomial(x, [1 / math.factorial(k) for k in range(2, _select_by_precision(x, 8, 14))])
    return (x * x).call_intrinsic("fmuladd", tail, x), exponent


def exp(x: Vector, halved: bool = False) -> Vector:
    mantissa, bias = _get_float_format(x)
    bounded = clamp_max(clamp_min(x, _select_by_precision(x, -105, -750)), _select_by_precision(x, 90, 711))
    q, exponent = _reduce_exp_argument(bounded, 2 * bias - halved)
    # 2ⁿ is applied as two factors, so that results underflow gradually and overflow to infinity.
    half = exponent >> 1
    first = _from_bits(half << mantissa)
    return q.call_intrinsic("fmuladd", first, first) * _from_bits((exponent - half) << mantissa)


def expm1(x: Vector) -> Vector:
    mantissa, bias = _get_float_format(x)
    q, exponent = _reduce_exp_argument(
        clamp_max(clamp_min(x, -40), _select_by_precision(x, 89, 710)), bias - 1
    )
    half_power = _from_bits(exponent << mantissa)
    return _keep_signed_zero(x, q.call_intrinsic("fmuladd", half_power, half_power - 0.5) * 2)


def tanh(x: Vector) -> Vector:
    """(e²ˣ - 1) / (e²ˣ + 1), with the Padé approximant e²ˣ = 2ⁿ (Q + P) / (Q - P), in a single division."""
    mantissa, bias = _get_float_format(x)
    magnitude = clamp_max(x.call_intrinsic("fabs"), 20)
    n, exponent = _round_scaled(magnitude, 2 / math.log(2), bias)
    r = n.call_intrinsic("fmuladd", -math.log(2) / 2, magnitude)
    order, square = _select_by_precision(x, 3, 6), r * r
    terms = [2**k * math.comb(order, k) / math.perm(2 * order, k) for k in range(order + 1)]
    twice_p = r * _evaluate_polynomial(square, [2 * term for term in terms[1::2]])
    q = _evaluate_polynomial(square, terms[::2])
    numerator = (_from_bits(exponent << mantissa) - 1).call_intrinsic(
        "fmuladd", twice_p.call_intrinsic("fmuladd", 0.5, q), twice_p
    )
    return _copy_sign(x, numerator / (numerator + q.call_intrinsic("fmuladd", 2, -twice_p)))


def cosh(x: Vector) -> Vector:
    half = exp(x.call_intrinsic("fabs"), halved=True)
    return half + half.coerce(0.25) / half


def sinh(x: Vector) -> Vector:
    magnitude, square = x.call_intrinsic("fabs"), x * x
    half = exp(magnitude, halved=True)
    tail = _evaluate_polynomial(
        square, [1 / math.factorial(2 * k + 1) for k in range(1, _select_by_precision(x, 6, 10))]
    )
    near_zero = x + x * square * tail  # avoids cancellation in the difference below
    return magnitude.compare("lt", 1).select(near_zero, _copy_sign(x, half - half.coerce(0.25) / half))


def _emit_log(x: Vector, scaled: Vector, shift: Any, exact_fraction: Vector | None = None) -> Vector:
    """x = 2ᵉ (1 + f) with 1 + f near 1, and log(1 + f) = 2 atanh(s) with s = f / (2 + f).

    `scaled` is x · 2^shift, which must not be subnormal. `exact_fraction` is x - 1 before x was rounded.
    """
    mantissa, bias = _get_float_format(x)
    root_half = int(np.array(0.5**0.5, x.dtype).view(f"u{x.dtype.itemsize}"))
    shifted = _to_bits(scaled) + ((bias << mantissa) - root_half)
    f = _from_bits((shifted & ((1 << mantissa) - 1)) + root_half) - 1
    e = _from_bits((shifted >> mantissa) | ((bias + mantissa) << mantissa)) - (shift + (2.0**mantissa + bias))
    f = f if exact_fraction is None else e.compare("eq", 0).select(exact_fraction, f)
    s = f / (f + 2)
    tail = (
        s * s * _evaluate_polynomial(s * s, [2 / (2 * k + 3) for k in range(_select_by_precision(x, 4, 9))])
    )
    result: list[Vector] = [e.call_intrinsic("fmuladd", math.log(2), f - s * (f - tail))]
    is_special = ~(x.compare("gt", 0) & x.compare("lt", np.inf))
    with x.builder.emit_if(is_special.any(), result):
        limit = x.compare("eq", 0).select(x.coerce(-np.inf), x.compare("lt", 0).select(np.nan, x))
        result[0] = is_special.select(limit, result[0])
    return result[0]


def log(x: Vector) -> Vector:
    mantissa, subnormal = _get_float_format(x)[0], x.compare("lt", np.finfo(x.dtype).tiny)
    return _emit_log(x, subnormal.select(x * 2.0**mantissa, x), subnormal.select(x.coerce(mantissa), 0))


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    return _keep_signed_zero(x, _emit_log(rounded, rounded, 0, x))


def arcsinh(x: Vector) -> Vector:
    """log(|x| + √(x² + 1)), in a form that avoids cancellation for small `x` and overflow for large `x`."""
    magnitude, square = x.call_intrinsic("fabs"), x * x
    is_large = magnitude.compare("gt", 2.0**60)
    excess = is_large.select(magnitude, magnitude + square / ((square + 1).call_intrinsic("sqrt") + 1))
    return _copy_sign(x, log1p(excess) + is_large.select(x.coerce(math.log(2)), 0))


def arctan(x: Vector) -> Vector:
    """Range reduction rotates the point (1, |x|) by 0, 45 or 90 degrees towards the horizontal axis."""
    magnitude = x.call_intrinsic("fabs")
    is_above_67_degrees = magnitude.compare("gt", 1 + 2**0.5)
    is_above_27_degrees = magnitude.compare("gt", 0.5)
    numerator = is_above_67_degrees.select(-1, is_above_27_degrees.select(magnitude - 1, magnitude))
    r = numerator / is_above_67_degrees.select(magnitude, is_above_27_degrees.select(magnitude + 1, 1))
    tail = _evaluate_polynomial(
        r * r, [(-1) ** k / (2 * k + 1) for k in range(1, _select_by_precision(x, 11, 25))]
    )
    angle = is_above_67_degrees.select(math.pi / 2, is_above_27_degrees.select(x.coerce(math.pi / 4), 0))
    return _copy_sign(x, angle + (r + r * (r * r) * tail))


def _emit_sine(x: Vector, name: str, quadrant_offset: int) -> Vector:
    wide = x if x.dtype == FLOAT64 else x.convert("fpext", FLOAT64)
    n, quadrant = _round_scaled(wide, 2 / math.pi, quadrant_offset)
    for part in _HALF_PI[: _select_by_precision(x, 3, 4)]:
        wide = n.call_intrinsic("fmuladd", -part, wide)
    r = wide
    if x.dtype != FLOAT64:
        r, quadrant = wide.convert("fptrunc", x.dtype), quadrant.convert("trunc", np.dtype(np.uint32))
    square, terms = r * r, range(1, _select_by_precision(x, 6, 9))
    sine = r + r * square * _evaluate_polynomial(
        square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]
    )
    cosine = square * _evaluate_polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in terms]) + 1
    chosen = (quadrant & 1).compare("eq", 0).select(sine, cosine)
    result = [_from_bits(_to_bits(chosen) ^ ((quadrant & 2) << (8 * x.dtype.itemsize - 2)))]
    is_large = x.call_intrinsic("fabs").compare("gt", _MAX_REDUCIBLE_ARGUMENT)
    with x.builder.emit_if(is_large.any(), result):
        result[0] = is_large.select(x.call_intrinsic(name), result[0])
    return result[0]


def sin(x: Vector) -> Vector:
    return _keep_signed_zero(x, _emit_sine(x, "sin", 0))


def cos(x: Vector) -> Vector:
    return _emit_sine(x, "cos", 1)


def _get_asymptotic_series(x: Vector) -> tuple[int, list[tuple[int, float]]]:
    """An argument from which the series of log Γ have the precision of `x`, and their terms (2k, B₂ₖ)."""
    threshold, term_count = _select_by_precision(x, (4, 4), (8, 9))
    return threshold, [(2 * k, number) for k, number in enumerate(_BERNOULLI[:term_count], 1)]


def _compute_zeta_tail(power: int) -> float:
    """ζ(`power`) - 1, by the Euler-Maclaurin formula from the 16th term on."""
    terms = [k**-power for k in range(2, 16)] + [16 ** (1 - power) / (power - 1), 16**-power / 2]
    for k, number in enumerate(_BERNOULLI, 1):
        terms.append(number * math.comb(power + 2 * k - 2, power - 1) / (2 * k) * 16 ** (1 - power - 2 * k))
    return math.fsum(terms)


def _emit_reflected(
    x: Vector, function: Callable[[Vector], Vector], reflect: Callable[[Vector, Vector, Vector], Vector]
) -> Vector:
    """`function(x)`, or for negative `x`, `reflect(function(1 - x), sin(πr) / π, cos(πr))`.

    r is the offset of `x` from the nearest integer, which is exact.
    """
    is_negative = x.compare("lt", 0)
    result = [function(is_negative.select(x.coerce(1) - x, x))]
    with x.builder.emit_if(is_negative.any(), result):
        r = x - x.call_intrinsic("rint")
        terms = range(_select_by_precision(x, 7, 11))
        series = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in terms]
        complement = r.coerce(0.5) - r.call_intrinsic("fabs")
        sine, cosine = (t * _evaluate_polynomial(t * t, series) for t in (r, complement))
        result[0] = is_negative.select(reflect(result[0], sine, cosine * math.pi), result[0])
    return result[0]


def _emit_positive_gammaln(x: Vector) -> Vector:
    """Stirling's series, or the Taylor series of log Γ(2 + z) with the recurrence Γ(x + 1) = x Γ(x)."""
    threshold, series = _get_asymptotic_series(x)
    n = x.call_intrinsic("rint")
    z, is_large, is_below_two = x - n, n.compare("ge", threshold), n.compare("lt", 2)
    # `product` is Γ(x) / Γ(2 + z), or its reciprocal if `is_below_two`.
    product = n.compare("eq", 0).select(x * x + x, is_below_two.select(x, 1))
    for k in range(2, threshold - 1):
        product *= n.compare("gt", k).select(z + k, 1)
    logarithm = log(is_large.select(x, product))
    taylor = [(-1) ** k * _compute_zeta_tail(k) / k for k in range(2, _select_by_precision(x, 12, 27))]
    small = z * _evaluate_polynomial(z, [1 - np.euler_gamma, *taylor])
    small += is_below_two.select(-logarithm, logarithm)
    u = x.coerce(1) / clamp_max(x, 2.0**40)  # clamped, since a subnormal u² would be slow
    correction = u * _evaluate_polynomial(u * u, [number / (k * (k - 1)) for k, number in series])
    return is_large.select((x - 0.5) * (logarithm - 1) + (correction + (math.log(math.tau) - 1) / 2), small)


def gammaln(x: Vector) -> Vector:
    def reflect(value: Vector, sine: Vector, cosine: Vector) -> Vector:
        result = sine.compare("eq", 0).select(np.inf, -log(sine.call_intrinsic("fabs")) - value)
        return x.compare("eq", -np.inf).select(x, result)  # as in SciPy

    return _emit_reflected(x, _emit_positive_gammaln, reflect)


def _emit_positive_digamma(x: Vector) -> Vector:
    """ψ(x) - ψ(x₀), where ψ(x₀) = 0. Each term has the factor x - x₀, so nothing cancels near x₀.

    For the shift n, ψ(x) = log(x + n) - T(1 / (x + n)) - Σₖ 1 / (x + k), where k < n and T is a polynomial.
    """
    shift, series = _get_asymptotic_series(x)
    zero_high, zero_low = _DIGAMMA_ZERO[x.dtype.itemsize]
    zero = zero_high + zero_low
    u_zero = 1 / (zero + shift)
    polynomial = [0, 0.5, *[c for k, number in series for c in (number / k, 0)]][:-1]
    divided_difference = np.polynomial.polynomial.polydiv(polynomial, [-u_zero, 1])[0]
    bounded = clamp_max(x, 1 / np.finfo(x.dtype).eps)  # the rational terms have converged, and could overflow
    u = x.coerce(1) / (bounded + shift)
    numerator, denominator = x.coerce(1 / zero), bounded
    for k in range(1, shift):
        factor = bounded + k
        numerator, denominator = numerator * factor + denominator * (1 / (zero + k)), denominator * factor
    offset = bounded - zero_high - zero_low
    tail = offset * u * _evaluate_polynomial(u, list(u_zero * divided_difference))
    return offset * numerator / denominator + (tail + log1p((x - zero_high - zero_low) * u_zero))


def digamma(x: Vector) -> Vector:
    return _emit_reflected(
        x,
        _emit_positive_digamma,
        lambda value, sine, cosine: sine.compare("eq", 0).select(np.nan, value - cosine / sine),
    )


def _emit_positive_trigamma(x: Vector) -> Vector:
    """The asymptotic series at x + n, and the recurrence ψ₁(x) = ψ₁(x + 1) + 1 / x²."""
    shift, series = _get_asymptotic_series(x)
    u = x.coerce(1) / (x + shift)
    total = u + u * u * (u * _evaluate_polynomial(u * u, [number for _, number in series]) + 0.5)
    for k in reversed(range(shift)):
        u = x.coerce(1) / (x + k)
        total += u * u
    return total


def trigamma(x: Vector) -> Vector:
    def reflect(value: Vector, sine: Vector, cosine: Vector) -> Vector:
        return x.compare("eq", -np.inf).select(np.inf, x.coerce(1) / sine / sine - value)  # as in SciPy

    return _emit_reflected(x, _emit_positive_trigamma, reflect)


POLYNOMIAL_EMITTERS: dict[Primitive, Callable[..., Vector]] = {
    elementwise.exp: exp,
    elementwise.expm1: expm1,
    elementwise.log: log,
    elementwise.log1p: log1p,
    elementwise.tanh: tanh,
    elementwise.sinh: sinh,
    elementwise.cosh: cosh,
    elementwise.arcsinh: arcsinh,
    elementwise.arctan: arctan,
    elementwise.sin: sin,
    elementwise.cos: cos,
    special.gammaln: gammaln,
    special.digamma: digamma,
    special.trigamma: trigamma,
}
