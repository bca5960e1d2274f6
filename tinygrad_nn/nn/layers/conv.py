"""Convolution and transposed convolution layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...autograd.arrays import Shape
from ...autograd.checks import format_first_failure, record_bound, require
from ...autograd.core import Tensor, Value, as_tensor
from ...autograd.tensor_util import set_label
from ...ir.base_tracer import intrinsic
from ...numpy_api.math import astype
from ...numpy_api.random import Seed, get_generator
from ...ops.structural import Span, contract, make_full_span, slice_scatter_add
from ..argument_validation import require_function, require_sizes
from ..init import Init, create_parameter, glorot_uniform, zeros
from ..padding.tracer import call_activation, get_padding_tracer
from .sliding_window import IMAGE_AXES, SIGNAL_AXES, AxisSizes, SlidingWindow, Window

# The einsum labels of (patches, kernel, output), by the number of spatial axes.
_CONTRACTION_LABELS = {1: ("ncli", "oci", "nol"), 2: ("nchiwj", "ocij", "nohw")}
_GROUPED_LABELS = {1: ("ngcli", "goci", "ngol"), 2: ("ngchiwj", "gocij", "ngohw")}


@intrinsic
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *, window: Window, groups: int) -> Value:
    patches = window.extract_patches(window.pad(x))
    return _add_bias(_contract_groups(patches, weight, groups, is_transposed=False), bias)


@intrinsic
def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, window: Window, groups: int, output_padding: Shape
) -> Value:
    patches = _contract_groups(x, weight, groups, is_transposed=True)
    shape = list(patches.shape[:2])
    spans, crop = [make_full_span(length) for length in shape], []
    for axis, (length, (margin, _)) in enumerate(zip(x.shape[2:], window.margins, strict=True)):
        shape.append(_get_uncropped_length(length, window, output_padding, axis))
        spans.append(
            Span(0, (length, window.kernel_size[axis]), (window.stride[axis], window.dilation[axis]))
        )
        crop.append(slice(margin, shape[-1] - margin))
        record_bound(shape[-1], 2 * margin + 1)
    return _add_bias(
        slice_scatter_add(patches, windows=(tuple(spans),), shape=tuple(shape))[..., *crop], bias
    )


def _get_uncropped_length(length: Value, window: Window, output_padding: Shape, axis: int) -> Value:
    return (length - 1) * window.stride[axis] + window.get_spans()[axis] + output_padding[axis]


def _contract_groups(x: Value, weight: Tensor, groups: int, is_transposed: bool) -> Value:
    """Map patches to outputs within each group of channels, or outputs to patches if `is_transposed`."""
    labels = (_CONTRACTION_LABELS if groups == 1 else _GROUPED_LABELS)[weight.ndim - 2]
    labels = labels[::-1] if is_transposed else labels
    if groups == 1:
        return contract(x, weight, labels=labels)
    x = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    z = contract(x, weight.reshape(groups, -1, *weight.shape[1:]), labels=labels)
    return z.reshape(z.shape[0], groups * z.shape[2], *z.shape[3:])


def _add_bias(z: Value, bias: Tensor | None) -> Value:
    return z if bias is None else z + bias.reshape(-1, *[1] * (z.ndim - 2))


class _Conv(SlidingWindow):
    groups = 1  # for layers that versions 0.1.0 and 0.2.0 pickled, which have none

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: AxisSizes,
        stride: AxisSizes = 1,
        padding: AxisSizes | str = 0,
        dilation: AxisSizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        activation: Callable[[Tensor], Any] | None = None,
        init: Init = glorot_uniform,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        layer_name = type(self).__name__
        require_sizes(layer_name, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{layer_name}: groups must divide in_channels and out_channels, got groups={groups}, "
                f"in_channels={in_channels} and out_channels={out_channels}."
            )
        if activation is not None:
            require_function(f"{layer_name}'s activation", activation)
        super().__init__(kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels, self.groups = int(in_channels), int(out_channels), int(groups)
        rng = get_generator(rng)
        self.weight = create_parameter(init, self._get_weight_shape(), rng, dtype, "weight")
        self.bias = create_parameter(zeros, (self.out_channels,), rng, dtype, "bias") if bias else None
        self.activation = activation

    def forward(self, x: Value, lengths: Value = None) -> Any:
        x, axis_count = as_tensor(x), len(self.axes)
        if x.ndim == 2 + axis_count and x.shape[1] != self.in_channels:
            hint = "Change in_channels."
            if x.shape[-1] == self.in_channels:
                permutation = (0, 1 + axis_count, *range(1, 1 + axis_count))
                hint = f"The channels are last: pass x.transpose{permutation}."
            raise ValueError(
                f"{self.describe()}: x must have shape (batch, {self.in_channels}, {', '.join(self.axes)}), "
                f"got {x.shape}. {hint}"
            )
        z = self._slide_kernel(x, lengths)
        if self.activation is None:
            return z
        if lengths is None or get_padding_tracer():
            return self.activation(z)
        return call_activation(self, self.activation, z, self.get_output_lengths(lengths))

    def _get_weight_shape(self) -> Shape:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel_size)

    def _compute_output(self, x: Tensor) -> Value:
        window = self._fit_window(x)
        z = convolve(astype(x, self.weight.dtype), self.weight, self.bias, window=window, groups=self.groups)
        return set_label(z, f"conv{len(self.axes)}d", [x, self.weight, self.bias])

    def describe(self, **options: Any) -> str:
        return self._format_arguments(
            self.in_channels,
            self.out_channels,
            default_stride=(1,) * len(self.axes),
            **options,
            groups=self.groups > 1 and self.groups,
            activation=self.activation,
        )


class Conv1d(_Conv):
    """y[n, o, t] = bias[o] + Σ weight[o, c, i] · x[n, c, t·stride + i·dilation], on padded x.

    `groups` splits the input and output channels into that many independent convolutions.
    With `lengths`, each signal ends at its own length, as it does in `MaxPool1d` and `AvgPool1d`.

    >>> Conv1d(2, 6, 3, dilation=4)(np.ones((8, 2, 100))).shape
    (8, 6, 92)
    """

    axes = SIGNAL_AXES


class Conv2d(_Conv):
    """y[n, o, h, w] = bias[o] + Σ weight[o, c, i, j] · x[n, c, h·stride + i·dilation, w·stride + j·dilation].

    x is padded first. `groups` splits the input and output channels into that many independent convolutions.

    >>> Conv2d(1, 6, 5, padding=2)(np.ones((8, 1, 28, 28))).shape
    (8, 6, 28, 28)
    """

    axes = IMAGE_AXES


class _ConvTranspose(_Conv):
    """The adjoint of `_Conv`: each input element adds a patch to the output, whose margins are cropped."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: AxisSizes,
        stride: AxisSizes = 1,
        padding: AxisSizes = 0,
        output_padding: AxisSizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: AxisSizes = 1,
        *,
        activation: Callable[[Tensor], Any] | None = None,
        init: Init = glorot_uniform,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self._expand_to_axes("padding", padding, minimum=0)  # rejects "same" and "valid"
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation=dilation,
            groups=groups,
            activation=activation,
            bias=bias,
            init=init,
            dtype=dtype,
            rng=rng,
        )
        self.output_padding = self._expand_to_axes("output_padding", output_padding, minimum=0)
        if np.any(self.output_padding >= np.maximum(self.stride, self.dilation)):
            raise ValueError(f"{self.describe()}: output_padding must be smaller than stride or dilation.")

    def get_output_lengths(self, lengths: Value) -> Tensor:
        """(length - 1) · stride + kernel span + output_padding - 2 · padding. A length of 0 stays 0.

        >>> ConvTranspose1d(1, 1, 3, stride=2).get_output_lengths([1, 3]).tolist()
        [3, 7]
        """
        input_lengths: Tensor = astype(as_tensor(lengths), np.int64)
        output_lengths = self._get_output_length(input_lengths, -1)
        is_valid = (output_lengths > 0) | (input_lengths == 0)
        require(
            is_valid,
            lambda: ValueError(
                f"{self.describe()}: padding crops the whole output of a sequence of length "
                f"{format_first_failure(is_valid, input_lengths)}. Use less padding."
            ),
        )
        return as_tensor(np.where(input_lengths == 0, 0, output_lengths))

    def _get_output_length(self, length: Value, axis: int) -> Value:
        uncropped_length = _get_uncropped_length(length, self._get_window(), self.output_padding, axis)
        return uncropped_length - sum(self.margins[axis])

    def _get_weight_shape(self) -> Shape:
        return (self.in_channels, self.out_channels // self.groups, *self.kernel_size)

    def _compute_output(self, x: Tensor) -> Value:
        self._require_axes(x)
        for axis, length in enumerate(x.shape[2:]):
            if not length or self._get_output_length(length, axis) <= 0:
                raise ValueError(
                    f"{self.describe()}: the output for shape {x.shape} is empty. Use less padding or a "
                    "larger input."
                )
        z = convolve_transposed(
            astype(x, self.weight.dtype),
            self.weight,
            self.bias,
            window=self._get_window(),
            groups=self.groups,
            output_padding=self.output_padding,
        )
        return set_label(z, f"conv_transpose{len(self.axes)}d", [x, self.weight, self.bias])

    def describe(self, **options: Any) -> str:
        sizes = self.output_padding
        return super().describe(output_padding=any(sizes) and (sizes if len(sizes) > 1 else sizes[0]))


class ConvTranspose1d(_ConvTranspose):
    """Adds weight[c, o, i] · x[n, c, t] to y[n, o, t·stride + i·dilation - padding], and then bias[o].

    The output's length is (length - 1) · stride + (kernel_size - 1) · dilation + 1 - 2 · padding +
    output_padding. With `lengths`, each signal ends at its own length.

    >>> ConvTranspose1d(6, 2, 4, stride=2, padding=1)(np.ones((8, 6, 50))).shape
    (8, 2, 100)
    """

    axes = SIGNAL_AXES


class ConvTranspose2d(_ConvTranspose):
    """The formula of `ConvTranspose1d` along both axes of an image: the gradient of `Conv2d` for its input.

    `weight` has shape (in_channels, out_channels / groups, *kernel_size).

    >>> ConvTranspose2d(6, 1, 4, stride=2, padding=1)(np.ones((8, 6, 14, 14))).shape
    (8, 1, 28, 28)
    """

    axes = IMAGE_AXES
