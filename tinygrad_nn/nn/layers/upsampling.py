"""`Upsample`, which resizes the spatial axes by interpolation."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from ...autograd.checks import record_bound
from ...autograd.core import Tensor, Value, as_tensor
from ...autograd.tensor_util import set_label
from ...ir.base_tracer import intrinsic
from ...numpy_api.math import as_floating, astype
from ...ops.structural import take
from ..argument_validation import require_sizes
from ..formatting import format_layer
from ..module import Module
from ..padding.masks import build_input_mask, fill_padding
from ..padding.tracer import call_with_lengths

# The input shapes that each mode accepts, by their number of axes.
_SIGNAL_SHAPE, _IMAGE_SHAPE = {3: "(batch, channels, length)"}, {4: "(batch, channels, height, width)"}
_INPUT_SHAPES = {"nearest": _SIGNAL_SHAPE | _IMAGE_SHAPE, "linear": _SIGNAL_SHAPE, "bilinear": _IMAGE_SHAPE}


class Upsample(Module):
    """Resizes the axes after the channels to `size`, or to ⌊length · scale_factor⌋.

    For a ratio s of the lengths, "nearest" gives y[i] = x[⌊i / s⌋]. "linear" (signals) and "bilinear"
    (images) interpolate x at (i + ½) / s - ½, or with `align_corners` at equal steps from its first to its
    last element. `lengths` requires an integer `scale_factor` and no `align_corners`.

    >>> Upsample(scale_factor=2, mode="linear")([[[0.0, 4.0]]]).data.tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError("Upsample: pass either size or scale_factor, as in Upsample(scale_factor=2).")
        if mode not in _INPUT_SHAPES:
            raise ValueError(f"Upsample: mode must be one of {list(_INPUT_SHAPES)}, got {mode!r}.")
        if align_corners and mode == "nearest":
            raise ValueError("Upsample: align_corners requires mode='linear' or mode='bilinear'.")
        self.size, self.scale_factor = _to_python_numbers(size), _to_python_numbers(scale_factor)
        self.mode, self.align_corners = mode, bool(align_corners)
        for value in np.ravel(self.scale_factor if size is None else self.size).tolist():
            if size is not None:
                require_sizes("Upsample", size=value)
            elif isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ValueError(f"Upsample: scale_factor must be a finite number > 0, got {value!r}.")

    def forward(self, x: Value, lengths: Value = None) -> Value:
        x, input_shapes = as_floating(x), _INPUT_SHAPES[self.mode]
        if x.ndim not in input_shapes:
            raise ValueError(
                f"{self.describe()}: x must have shape {' or '.join(input_shapes.values())}, got {x.shape}. "
                "Use mode='linear' for signals, and mode='bilinear' for images."
            )
        if x.ndim == 4 and lengths is None:
            return self._resize_input(x, None)
        return call_with_lengths(self, self._resize_input, x, lengths, time_axis=2)

    def get_output_lengths(self, lengths: Value) -> Tensor:
        """length · scale_factor for each signal.

        >>> Upsample(scale_factor=2).get_output_lengths([3, 8]).tolist()
        [6, 16]
        """
        (factor,) = self._expand_to_axes(self.scale_factor, 1)
        if factor is None or factor % 1 or self.align_corners:
            raise ValueError(
                f"{self.describe()}: padded sequences require an integer scale_factor and no align_corners, "
                "since the interpolated positions would depend on the padded length."
            )
        return astype(as_tensor(lengths), np.int64) * int(factor)

    def _resize_input(self, x: Tensor, lengths: Value) -> Tensor:
        input_mask = output_mask = None
        if lengths is not None:
            if x.ndim != 3:
                raise ValueError(
                    f"{self.describe()}: lengths= requires shape {_SIGNAL_SHAPE[3]}, got {x.shape}."
                )
            input_mask = build_input_mask(self, lengths, x, time_axis=2)
            output_lengths = self.get_output_lengths(lengths)
        sizes, factors = (self._expand_to_axes(value, x.ndim - 2) for value in (self.size, self.scale_factor))
        for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
            if not x.shape[axis] or not (size or x.shape[axis] * factor >= 1):
                raise ValueError(f"{self.describe()}: axis {axis} of shape {x.shape} is too short to resize.")
        y = resize(
            fill_padding(x, input_mask),
            input_mask,
            sizes=sizes,
            factors=factors,
            is_linear=self.mode != "nearest",
            align_corners=self.align_corners,
        )
        if lengths is not None:
            output_mask = build_input_mask(self, output_lengths, y, time_axis=2)
        return set_label(fill_padding(y, output_mask), "upsample", [x])

    def _expand_to_axes(self, value: Any, axis_count: int) -> tuple[Any, ...]:
        if not isinstance(value, tuple):
            return (value,) * axis_count
        if len(value) != axis_count:
            raise ValueError(
                f"{self.describe()}: expected one value for each of the input's {axis_count} spatial axes, "
                f"got {value}."
            )
        return value

    def describe(self) -> str:
        return format_layer(
            self,
            size=self.size,
            scale_factor=self.scale_factor,
            mode=self.mode != "nearest" and self.mode,
            align_corners=self.align_corners,
        )


@intrinsic
def resize(
    x: Tensor,
    mask: Tensor | None,
    *,
    sizes: tuple[Any, ...],
    factors: tuple[Any, ...],
    is_linear: bool,
    align_corners: bool,
) -> Value:
    """Each spatial axis has either a size or a factor, and the other is None."""
    for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        output_size = size or math.floor(x.shape[axis] * factor)
        record_bound(output_size, 1)
        x = _resize_axis(x, mask, axis, output_size, factor or size / x.shape[axis], is_linear, align_corners)
    return x


def _resize_axis(
    x: Value, mask: Value, axis: int, output_size: int, factor: float, is_linear: bool, align_corners: bool
) -> Value:
    input_size, indices = x.shape[axis], np.arange(output_size)
    if not is_linear:
        if factor % 1 == 0:  # the gradient of a broadcast is a sum, which is faster than a scatter
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            shape = (*before, input_size, int(factor), *after)
            repeated = np.broadcast_to(np.expand_dims(x, axis + 1), shape)
            return repeated.reshape(*before, output_size, *after)
        # Below this size, a factor close to 1 acts like a slice.
        record_bound(math.floor(1 / abs(factor - 1)), input_size + 1)
        # The offset keeps a quotient that is an integer from being rounded down.
        return _gather(x, (indices / factor + 1e-9).astype(np.int64), axis)
    if output_size == input_size:  # as in PyTorch, also if `factor` is slightly above 1
        positions = indices.astype(float)
    elif align_corners:
        positions = np.linspace(0, input_size - 1, output_size)
    else:
        positions = np.maximum((indices + 0.5) / factor - 0.5, 0)
    lower_indices = positions.astype(np.int64)
    upper_indices = np.minimum(lower_indices + 1, input_size - 1)
    lower, upper = _gather(x, lower_indices, axis), _gather(x, upper_indices, axis)
    if mask is not None:  # the last step of each sequence is its edge
        upper = np.where(_gather(mask, upper_indices, axis), upper, lower)
    fractions = (positions - lower_indices).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return lower * (1 - fractions) + upper * fractions


def _gather(x: Value, indices: Value, axis: int) -> Value:
    """`np.take` without its range check, for `indices` that are known to be in range."""
    return np.moveaxis(take(np.moveaxis(x, axis, 0), indices), 0, axis)


def _to_python_numbers(value: Any) -> Any:
    """A scalar or None as it is, and a sequence as a tuple."""
    converted = np.asarray(value).tolist()
    return tuple(converted) if isinstance(converted, list) else converted
