"""Compiler-internal primitives, and the binary op of each reduction."""

import math
from typing import NoReturn

import numpy as np

from ...autograd import core
from ...autograd.core import OpKind, Primitive
from ...ops import elementwise, structural


def _reject_forward(*inputs: object, **params: object) -> NoReturn:
    raise TypeError("this compiler-internal primitive has no forward function")


# 0, step, 2 · step, ... along the only axis whose length is not 1.
IOTA = Primitive(
    "iota", lambda shape, dtype, step: step * np.arange(math.prod(shape), dtype=dtype), kind=OpKind.SOURCE
)

# The driver returns to Python for these. A `CALLBACK` holds the index of its function.
CALLBACK = Primitive("callback", _reject_forward, kind=OpKind.OPAQUE)
BLAS_PRODUCT = Primitive("blas_product", structural.contract.forward, kind=OpKind.OPAQUE)

# The leaves of a fused expression: a value in memory, or an immediate constant.
LOAD = Primitive("load", _reject_forward, kind=OpKind.SOURCE)
LITERAL = Primitive("literal", _reject_forward, kind=OpKind.SOURCE)

# a · b + c in a fused expression, rounded once if the CPU has the instruction.
MULTIPLY_ADD = Primitive("multiply_add", _reject_forward, kind=OpKind.ELEMENTWISE)

COMBINERS = {
    core.reduce_sum: core.add,
    structural.reduce_max: elementwise.maximum,
    structural.reduce_min: elementwise.minimum,
}
