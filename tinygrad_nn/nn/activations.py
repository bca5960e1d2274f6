"""Activation functions, and their module forms, such as `ReLU()` for `relu`."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..autograd.arrays import make_quiet_context
from ..autograd.core import Tensor, Value, as_tensor, reduce_sum, wrap
from ..autograd.tensor_util import as_untracked, composite, wrap_array
from ..ir.base_tracer import intrinsic
from ..numpy_api.math import as_floating
from ..ops import elementwise
from ..ops.composite import as_minus_log_softmax, as_softmax
from ..ops.special import normal_cdf
from ..ops.structural import reduce_max
from .module import Module
from .probabilities import Origin, SoftmaxParts, attach_origin, get_origin_name


def relu(x: Value) -> Tensor:
    """max(x, 0), with gradient 0 at 0.

    >>> relu([-1.0, 2.0])
    Tensor([0., 2.])
    """
    return elementwise.relu.apply((as_tensor(x),), {})


@composite
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Tensor:
    """x where x > 0, and negative_slope · x elsewhere.

    >>> leaky_relu([-1.0, 2.0])
    Tensor([-0.01,  2.  ])
    """
    x = as_floating(x)
    return elementwise.where.apply((x > 0, x, negative_slope * x), {})


def tanh(x: Value) -> Tensor:
    """(eˣ - e⁻ˣ) / (eˣ + e⁻ˣ).

    >>> tanh([0.0, 1000.0])
    Tensor([0., 1.])
    """
    return elementwise.tanh.apply((as_floating(x),), {})


@composite
def sigmoid(x: Value) -> Tensor:
    """1 / (1 + e⁻ˣ). The result keeps x, so `BCELoss` stays exact where it rounds to 0 or 1.

    >>> sigmoid([-1000.0, 0.0])
    Tensor([0. , 0.5])
    """
    logits = wrap(as_floating(x).node)
    probabilities = elementwise.sigmoid.apply((logits,), {})
    origin = Origin(
        "sigmoid",
        lambda as_log_odds: logits if as_log_odds else softplus(-logits),
        None,
        (),
        get_origin_name(x),
    )
    return attach_origin(probabilities, origin)


@composite
def step(x: Value) -> Tensor:
    """1 where x > 0, and 0 elsewhere. Its gradient is 0, so earlier layers get no gradient.

    >>> step([-1.0, 0.0, 2.0])
    Tensor([0., 0., 1.])
    """
    return relu(elementwise.sign(as_floating(x)))


@composite
def softmax(x: Value, axis: int = -1) -> Tensor:
    """eˣ / Σ eˣ along `axis`. The result keeps its logarithm, so `CrossEntropy` stays exact.

    A logit of -∞ masks its class. A row in which all are masked gives zeros.

    >>> softmax([[0.0, 0.0], [1000.0, 0.0]]).data.tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    logits = wrap(as_floating(x).node)
    return apply_softmax(
        logits, axis=normalize_axis_index(axis, logits.ndim), input_origin=get_origin_name(x)
    )


@intrinsic
def apply_softmax(logits: Tensor, *, axis: int, input_origin: str | None) -> Tensor:
    parts = make_quiet_context().run(_compute_constant_parts, logits, axis)

    def get_logs(as_log_odds: bool) -> Value:
        if as_log_odds:
            return log_softmax(logits, axis) + _compute_minus_log_complement(logits, axis)
        return _compute_minus_logs(parts, axis)

    origin = Origin("softmax", get_logs, axis, (), input_origin, parts)
    return attach_origin(as_softmax.apply((logits, parts.probabilities), {"axis": axis}), origin)


def minus_log_softmax(logits: Tensor, axis: int) -> Tensor:
    """-log_softmax(logits), as one node of the graph."""
    return _compute_minus_logs(make_quiet_context().run(_compute_constant_parts, logits, axis), axis)


def _compute_constant_parts(logits: Tensor, axis: int) -> SoftmaxParts:
    shifted, exponentials, sums = _compute_softmax_parts(as_untracked(logits), axis)
    return SoftmaxParts(logits, wrap_array(shifted), wrap_array(sums), wrap_array(exponentials * (1 / sums)))


def _compute_minus_logs(parts: SoftmaxParts, axis: int) -> Tensor:
    value = make_quiet_context().run(lambda: np.log(as_untracked(parts.sums)) - as_untracked(parts.shifted))
    return as_minus_log_softmax.apply((parts.logits, wrap_array(value), parts.probabilities), {"axis": axis})


def _compute_minus_log_complement(logits: Tensor, axis: int) -> Value:
    """-log(1 - softmax). At a unique maximum 1 - p may round to 0, so the other classes are summed."""
    shifted, exponentials, sums = _compute_softmax_parts(logits, axis)
    is_unique_max = (shifted == 0) & (reduce_sum((shifted == 0).astype(sums.dtype), axes=(axis,)) == 1)
    other_logits: Value = np.where(is_unique_max, -np.finfo(sums.dtype).max, shifted)
    other_max = reduce_max(other_logits.detach(), axes=(axis,))
    log_other_sum = other_max + np.log(reduce_sum(np.exp(other_logits - other_max), axes=(axis,)))
    return np.where(is_unique_max, np.log(sums) - log_other_sum, -np.log1p(-exponentials / sums))


@composite
def log_softmax(x: Value, axis: int = -1) -> Tensor:
    """x - log Σ eˣ along `axis`.

    >>> log_softmax([1000.0, 0.0])
    Tensor([    0., -1000.])
    """
    logits = as_floating(x)
    shifted, _, sums = _compute_softmax_parts(logits, normalize_axis_index(axis, logits.ndim))
    logs = as_tensor(shifted - np.log(sums))
    if input_origin := get_origin_name(x):  # recorded so that a loss can reject it
        return attach_origin(logs, Origin("log_softmax", lambda as_log_odds: logits, None, (), input_origin))
    return logs


def _compute_softmax_parts(x: Value, axis: int) -> tuple[Value, Value, Value]:
    # Subtracting the maximum keeps eˣ <= 1. For a row that is all -∞, the maximum is replaced by the lowest
    # float and the sum by 1, so that its probabilities are 0 rather than NaN.
    constant = x.detach() if isinstance(x, Tensor) else x
    shifted = x - np.maximum(reduce_max(constant, axes=(axis,)), np.finfo(x.dtype).min)
    exponentials = np.exp(shifted)
    sums = reduce_sum(exponentials, axes=(axis,))
    if isinstance(x, Tensor):  # a sum of exactly 1 would tie in the maximum, and lose half of its gradient
        return shifted, exponentials, sums + (sums == 0)
    return shifted, exponentials, np.maximum(sums, 1)


def softplus(x: Value) -> Tensor:
    """log(1 + eˣ), without overflow.

    >>> softplus([-1000.0, 1000.0])
    Tensor([   0., 1000.])
    """
    return elementwise.softplus.apply((as_floating(x),), {})


@composite
def gelu(x: Value) -> Tensor:
    """x · Φ(x), where Φ is the standard normal distribution function.

    >>> round(gelu(1.0).item(), 6)
    0.841345
    """
    return apply_gelu(as_floating(x))


@intrinsic
def apply_gelu(x: Tensor) -> Tensor:
    return normal_cdf.apply((x,), {}) * x


@composite
def silu(x: Value) -> Tensor:
    """x · sigmoid(x).

    >>> round(silu(1.0).item(), 6)
    0.731059
    """
    z = as_floating(x)
    return elementwise.sigmoid.apply((z,), {}) * z


class ReLU(Module):
    """`relu` as a module: max(x, 0).

    >>> ReLU()([-1.0, 2.0])
    Tensor([0., 2.])
    """

    def forward(self, x: Value) -> Tensor:
        return relu(x)


class LeakyReLU(Module):
    """`leaky_relu` as a module: x where x > 0, and negative_slope · x elsewhere.

    >>> LeakyReLU(0.5)([-1.0, 2.0])
    Tensor([-0.5,  2. ])
    """

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Value) -> Tensor:
        return leaky_relu(x, self.negative_slope)

    def describe(self) -> str:
        return f"LeakyReLU({self.negative_slope})"


class Tanh(Module):
    """`tanh` as a module: (eˣ - e⁻ˣ) / (eˣ + e⁻ˣ).

    >>> Tanh()([0.0])
    Tensor([0.])
    """

    def forward(self, x: Value) -> Tensor:
        return tanh(x)


class Sigmoid(Module):
    """`sigmoid` as a module: 1 / (1 + e⁻ˣ).

    >>> Sigmoid()([0.0])
    Tensor([0.5])
    """

    def forward(self, x: Value) -> Tensor:
        return sigmoid(x)


class Softmax(Module):
    """`softmax` as a module: eˣ / Σ eˣ along `axis`.

    >>> Softmax()([3.0, 3.0])
    Tensor([0.5, 0.5])
    """

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, x: Value) -> Tensor:
        return softmax(x, self.axis)
