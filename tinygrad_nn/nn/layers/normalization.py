"""Batch, group, layer and root-mean-square normalisation."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from ...autograd.arrays import Shape
from ...autograd.checks import require, require_finite
from ...autograd.core import Tensor, Value, as_tensor
from ...autograd.state import assign
from ...autograd.tensor_util import as_untracked, set_label
from ...ir.base_tracer import intrinsic
from ...numpy_api.math import astype
from ..argument_validation import require_sizes
from ..formatting import format_layer
from ..module import Module
from ..padding.masks import build_input_mask, fill_padding
from ..padding.tracer import call_with_lengths


def _create_affine_parameters(
    shape: Shape, dtype: DTypeLike, affine: bool, bias: bool = True
) -> tuple[Tensor | None, Tensor | None]:
    return (
        Tensor(np.ones(shape), True, dtype, "weight") if affine else None,
        Tensor(np.zeros(shape), True, dtype, "bias") if affine and bias else None,
    )


def _require_eps(layer: Module, eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"{type(layer).__name__}: eps must be >= 0, got {eps}.")


def _require_channels(layer: Module, x: Tensor, argument_name: str, channel_count: int) -> None:
    if x.shape[1:2] == (channel_count,):
        return
    hint = f"Change {argument_name}."
    if x.ndim > 2 and x.shape[-1] == channel_count:
        hint = "Move the channels to axis 1: np.moveaxis(x, -1, 1)."
    elif x.shape == (channel_count,):
        hint = "Pass a single sample as a batch of one: x[None], or x.reshape(1, -1)."
    elif x.ndim == 1 and channel_count == 1:
        hint = "For one feature, pass x.reshape(-1, 1)."
    raise ValueError(
        f"{layer.describe()}: x must have shape (batch, {channel_count}, ...), got {x.shape}. {hint}"
    )


def _build_time_mask(layer: Module, x: Tensor, lengths: Value) -> Tensor | None:
    """The padding mask for time on axis 2, or None without `lengths`."""
    if lengths is None:
        return None
    if x.ndim < 3:
        raise ValueError(
            f"{layer.describe()}: lengths= requires shape (batch, channels, time), got {x.shape}."
        )
    return build_input_mask(layer, lengths, x, time_axis=2)


def _widen_half(x: Tensor) -> Tensor:
    """`x` in float32 if it is float16, whose squares overflow from 256."""
    return astype(x, np.float32) if x.dtype == np.float16 else x


def _subtract_mean(x: Tensor, axes: Shape) -> tuple[Tensor, tuple[Value, Value]]:
    """x minus its mean over `axes`, and two constants whose sum is that mean."""
    # Summing values with a large offset loses precision, so first subtract one of them.
    offset = as_untracked(x)[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    shifted = x - offset
    mean = shifted.mean(axes, keepdims=True)
    return shifted - mean, (offset, as_untracked(mean))


def _compute_masked_moments(
    x: Tensor, axes: Shape, mask: Tensor, count: Tensor
) -> tuple[Tensor, Value, Tensor]:
    """x minus its mean, that mean, and the variance, over the `count` entries where `mask` is true."""
    # A first estimate of the mean removes any large offset, as in `_subtract_mean`.
    estimate = x.detach().sum(axes, keepdims=True) / count
    shifted = fill_padding(x - estimate, mask)
    correction = shifted.sum(axes, keepdims=True) / count
    centred = fill_padding(shifted - correction, mask)
    return centred, as_untracked(estimate + correction), (centred * centred).sum(axes, keepdims=True) / count


def _update_moving_average(running: Value, batch_statistic: Value, momentum: Value) -> Value:
    """running + momentum · (batch_statistic - running), moving by >= 1 ulp so that it never stalls."""
    difference = batch_statistic - running
    min_step = 0.6 * float(np.finfo(running.dtype).eps) * abs(running)  # rounds to 1 ulp
    max_step = np.maximum(momentum * abs(difference), min_step)
    return running + np.minimum(np.maximum(difference, -max_step), max_step)


def _scale_channels(
    centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Value:
    scale, shape = 1 / np.sqrt(variance + eps), (centred.shape[1],) + (1,) * (centred.ndim - 2)
    if weight is None or bias is None:
        return centred * scale
    return centred * (scale * weight.reshape(shape)) + bias.reshape(shape)


@intrinsic
def apply_running_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float
) -> Value:
    shape = (x.shape[1],) + (1,) * (x.ndim - 2)
    return _scale_channels(x - mean.reshape(shape), variance.reshape(shape), weight, bias, eps)


class BatchNorm(Module):
    """(x - mean) / √(var + eps) · weight + bias, for each feature or channel on axis 1.

    Training uses the batch statistics and updates the running ones by `momentum`, or averages them over all
    batches if that is None. Eval mode, and a frozen layer, use the running ones. With `lengths`, axis 2 is
    time: the statistics exclude the padding, and outputs there are 0.

    >>> BatchNorm(1, eps=0)([[1.0], [3.0]]).data.tolist()
    [[-1.0], [1.0]]
    """

    min_batch_size = 2

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        require_sizes("BatchNorm", num_features=num_features)
        if not (0 <= (momentum or 0) <= 1 and eps >= 0):
            raise ValueError(
                f"BatchNorm: momentum must be from 0 to 1 and eps >= 0, got {momentum} and {eps}."
            )
        self.num_features, self.eps, self.momentum = int(num_features), eps, momentum
        self.weight, self.bias = _create_affine_parameters((num_features,), dtype, affine)
        self.running_mean = Tensor(np.zeros(num_features), dtype=dtype, name="running_mean")
        self.running_var = Tensor(np.ones(num_features), dtype=dtype, name="running_var")
        self.num_batches_tracked = Tensor(0)

    def forward(self, x: Value, lengths: Value = None) -> Value:
        x = astype(as_tensor(x), self.running_mean.dtype)
        _require_channels(self, x, "num_features", self.num_features)
        return call_with_lengths(self, self._normalise_input, x, lengths, time_axis=2)

    def _normalise_input(self, unmasked: Tensor, lengths: Value) -> Tensor:
        mask = _build_time_mask(self, unmasked, lengths)
        x = fill_padding(unmasked, mask)
        if self.training and not self._frozen:
            y = _scale_channels(*self._update_statistics(x, mask), self.weight, self.bias, self.eps)
        else:
            y = apply_running_statistics(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return set_label(fill_padding(y, mask), "batch_norm", [unmasked, self.weight, self.bias])

    def acts_on_mode(self) -> bool:
        return not self._frozen

    def _update_statistics(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        axes = (0, *range(2, x.ndim))
        count: Value = x.size // self.num_features
        if count < 2:
            raise ValueError(
                f"{self.describe()}: batch statistics require more than one sample, got shape {x.shape}. "
                "Train on larger batches, or use predict() or eval() for single samples."
            )
        if mask is None:
            centred, (offset, shifted_mean) = _subtract_mean(x, axes)
            mean, variance = offset + shifted_mean, (centred * centred).mean(axes, keepdims=True)
        else:
            count = mask.astype(x.dtype).sum() * math.prod(x.shape[3:])
            message = "batch statistics require lengths whose sum is >= 2. Train on larger batches."
            require(count > 1, lambda: ValueError(f"{self.describe()}: {message}"))
            centred, mean, variance = _compute_masked_moments(x, axes, mask, count)
            count = as_untracked(count)
        batch_count = as_untracked(self.num_batches_tracked) + 1
        momentum = 1 / batch_count.astype(x.dtype) if self.momentum is None else self.momentum
        if self.momentum != 0:
            with np.errstate(all="ignore"):
                unbiased = as_untracked(variance) * (count / (count - 1))
                for running, batch_statistic in ((self.running_mean, mean), (self.running_var, unbiased)):
                    assign(
                        running,
                        _update_moving_average(as_untracked(running), batch_statistic.ravel(), momentum),
                    )
        assign(self.num_batches_tracked, batch_count)
        hint = "Scale the inputs, or lower the learning rate."
        require_finite(self.running_var, lambda: FloatingPointError(f"{self.describe()} overflowed. {hint}"))
        return centred, variance

    def describe(self) -> str:
        return format_layer(self, self.num_features)


class GroupNorm(Module):
    """(x - mean) / √(var + eps) · weight + bias, with each sample's statistics for each group of channels.

    The channels are on axis 1, and a group's statistics cover all later axes too. With `lengths`, axis 2 is
    time: the statistics exclude the padding, and outputs there are 0.

    >>> GroupNorm(2, 4, eps=0)([[1.0, 3.0, 20.0, 10.0]]).data.tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        require_sizes("GroupNorm", num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: num_groups must divide num_channels, got num_groups={num_groups} and "
                f"num_channels={num_channels}."
            )
        _require_eps(self, eps)
        self.num_groups, self.num_channels = int(num_groups), int(num_channels)
        self.eps, self.dtype = eps, np.dtype(dtype)
        self.weight, self.bias = _create_affine_parameters((self.num_channels,), dtype, affine, bias)

    def forward(self, x: Value, lengths: Value = None) -> Value:
        x = astype(as_tensor(x), self.dtype)
        _require_channels(self, x, "num_channels", self.num_channels)
        return call_with_lengths(self, self._normalise_input, x, lengths, time_axis=2)

    def _normalise_input(self, x: Tensor, lengths: Value) -> Tensor:
        mask = _build_time_mask(self, x, lengths)
        group_size, axes = self.num_channels // self.num_groups, tuple(range(2, x.ndim + 1))
        if group_size == 1 and x.ndim == 2:
            raise ValueError(
                f"{self.describe()}: each group of shape {x.shape} has one value, which normalises to 0. "
                "Use fewer groups."
            )
        groups = fill_padding(_widen_half(x), mask).reshape(len(x), self.num_groups, group_size, *x.shape[2:])
        if mask is None:
            centred, _ = _subtract_mean(groups, axes)
            variance = (centred * centred).mean(axes, keepdims=True)
        else:
            step_counts: Value = np.maximum(mask[:, None].astype(groups.dtype).sum(axes, keepdims=True), 1)
            count = step_counts * (group_size * math.prod(x.shape[3:]))
            centred, _, variance = _compute_masked_moments(groups, axes, mask[:, None], count)
        y: Value = astype(centred * (1 / np.sqrt(variance + self.eps)), x.dtype).reshape(x.shape)
        shape = (self.num_channels,) + (1,) * (x.ndim - 2)
        y = y if self.weight is None else y * self.weight.reshape(shape)
        y = y if self.bias is None else y + self.bias.reshape(shape)
        return set_label(fill_padding(y, mask), "group_norm", [x, self.weight, self.bias])

    def describe(self) -> str:
        return format_layer(self, self.num_groups, self.num_channels)


class _TrailingAxesNorm(Module):
    """Normalises each sample over its last axes, whose lengths are `normalized_shape`."""

    def __init__(self, normalized_shape: int | Sequence[int], dtype: DTypeLike) -> None:
        self.normalized_shape, self.dtype = tuple(np.atleast_1d(normalized_shape).tolist()), np.dtype(dtype)
        for length in self.normalized_shape or (0,):
            require_sizes(type(self).__name__, normalized_shape=length)

    def _get_normalised_axes(self, x: Tensor) -> Shape:
        axis_count = len(self.normalized_shape)
        if x.shape[-axis_count:] != self.normalized_shape:
            raise ValueError(
                f"{self.describe()}: the shape of x must end in {self.normalized_shape}, got {x.shape}. "
                "Change normalized_shape."
            )
        return tuple(range(x.ndim - axis_count, x.ndim))

    def describe(self) -> str:
        return format_layer(self, *self.normalized_shape)


def _divide_by_rms(x: Tensor, axes: Shape, eps: float) -> Value:
    wide = _widen_half(x)
    return astype(wide * (1 / np.sqrt((wide * wide).mean(axes, keepdims=True) + eps)), x.dtype)


@intrinsic
def apply_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, axes: Shape, eps: float
) -> Value:
    y = _divide_by_rms(_subtract_mean(x, axes)[0], axes, eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


class LayerNorm(_TrailingAxesNorm):
    """(x - mean) / √(var + eps) · weight + bias, with each sample's own statistics over its last axes.

    >>> LayerNorm(2, eps=0)([[1.0, 3.0]]).data.tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__(normalized_shape, dtype)
        _require_eps(self, eps)
        self.eps = eps
        self.weight, self.bias = _create_affine_parameters(
            self.normalized_shape, dtype, elementwise_affine, bias
        )

    def forward(self, x: Value) -> Value:
        x = astype(as_tensor(x), self.dtype)
        y = apply_layer_norm(x, self.weight, self.bias, axes=self._get_normalised_axes(x), eps=self.eps)
        return set_label(y, "layer_norm", [x, self.weight, self.bias])


class RMSNorm(_TrailingAxesNorm):
    """x / √(mean(x²) + eps) · weight, with each sample's own mean over its last axes.

    `eps` defaults to the machine epsilon of the dtype, or of float32 for float16.

    >>> RMSNorm(2, eps=0)([[2.0, -2.0]]).data.tolist()
    [[1.0, -1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__(normalized_shape, dtype)
        self.eps = float(np.finfo(np.result_type(dtype, np.float32)).eps) if eps is None else eps
        _require_eps(self, self.eps)
        self.weight, _ = _create_affine_parameters(self.normalized_shape, dtype, elementwise_affine, False)

    def forward(self, x: Value) -> Value:
        x = astype(as_tensor(x), self.dtype)
        y = _divide_by_rms(x, self._get_normalised_axes(x), self.eps)
        return set_label(y if self.weight is None else y * self.weight, "rms_norm", [x, self.weight])
