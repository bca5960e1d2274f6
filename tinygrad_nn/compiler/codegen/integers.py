"""Floor division, remainders and powers of integers, with NumPy's results where the CPU would trap."""

from .ir_builder import Vector


def emit_divmod(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """a // b and a % b. Both are 0 where b is 0."""
    is_zero_divisor = b.compare("eq", 0)
    if a.dtype.kind == "u":
        divisor = is_zero_divisor.select(1, b)
        return is_zero_divisor.select(0, a.emit_binary("udiv", divisor)), a.emit_binary("urem", divisor)
    is_minus_one = b.compare("eq", -1)  # INT_MIN / -1 overflows
    divisor = (is_zero_divisor | is_minus_one).select(1, b)
    quotient = a.emit_binary("sdiv", divisor)
    remainder = a - quotient * divisor
    # The CPU rounds towards zero, and NumPy rounds down.
    rounded_up = remainder.compare("ne", 0) & (remainder ^ b).compare("lt", 0)
    quotient = is_minus_one.select(-a, rounded_up.select(quotient - 1, quotient))
    return is_zero_divisor.select(0, quotient), rounded_up.select(remainder + b, remainder)


def emit_power(base: Vector, exponent: Vector) -> Vector:
    """Exponentiation by squaring, one bit of `exponent` per iteration."""
    carried = [base.coerce(1), base, exponent]
    with base.builder.emit_loop(0, 8 * base.dtype.itemsize, 1, carried):
        result, square, bits = carried
        carried[:] = [(bits & 1).compare("ne", 0).select(result * square, result), square * square, bits >> 1]
    return carried[0]
