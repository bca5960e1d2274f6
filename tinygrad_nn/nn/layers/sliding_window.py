"""The base of convolution and pooling, for input of shape (batch, channels, *spatial axes)."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...autograd.arrays import Shape
from ...autograd.checks import divide_length, format_first_failure, require
from ...autograd.core import Tensor, Value, as_tensor
from ...numpy_api.math import as_floating, astype
from ...ops.structural import Span, make_full_span, strided_slice
from ..argument_validation import require_sizes
from ..formatting import format_layer
from ..module import Module
from ..padding.masks import build_input_mask, build_mask, fill_padding
from ..padding.time_axis import Layout
from ..padding.tracer import call_with_lengths

type AxisSizes = int | Shape  # one size for all spatial axes, or one per axis

SIGNAL_AXES, IMAGE_AXES = ("length",), ("height", "width")


class Window(NamedTuple):
    """The geometry of a kernel. Each field has one entry for each spatial axis."""

    kernel_size: Shape
    stride: Shape
    dilation: Shape
    margins: tuple[tuple[int, int], ...]  # the padding before and after

    def get_spans(self) -> list[int]:
        """The effective kernel size along each axis: dilation · (kernel_size - 1) + 1."""
        return [
            (size - 1) * dilation + 1 for size, dilation in zip(self.kernel_size, self.dilation, strict=True)
        ]

    def pad(self, x: Tensor, fill_value: float = 0) -> Value:
        if not any(map(any, self.margins)):
            return x
        padded = np.pad(x, [(0, 0), (0, 0), *self.margins])
        if fill_value:  # the border broadcasts over samples and channels
            return padded + np.pad(np.zeros(x.shape[2:], x.dtype), self.margins, constant_values=fill_value)
        return padded

    def get_output_shape(self, x: Tensor) -> list[int]:
        """The number of kernel positions along each spatial axis of the padded `x`."""
        axis_settings = zip(x.shape[2:], self.get_spans(), self.stride, strict=True)
        return [divide_length(length - span, stride) + 1 for length, span, stride in axis_settings]

    def extract_patches(self, x: Tensor) -> Value:
        """A view that splits each spatial axis in two: the output index, and the offset in the kernel."""
        window_spans = [
            Span(0, (output_size, self.kernel_size[k]), (self.stride[k], self.dilation[k]))
            for k, output_size in enumerate(self.get_output_shape(x))
        ]
        return strided_slice(x, spans=(make_full_span(x.shape[0]), make_full_span(x.shape[1]), *window_spans))


class SlidingWindow(Module):
    """A layer that slides a kernel along the axes that follow the batch and the channels."""

    axes: ClassVar[tuple[str, ...]]
    fill_value: ClassVar[float] = 0  # of the margins, and of the steps past a sequence's length
    dilation: Shape = (1, 1)  # for layers that version 0.1.0 pickled, which have none

    def __init__(
        self, kernel_size: AxisSizes, stride: AxisSizes, padding: AxisSizes | str, dilation: AxisSizes
    ) -> None:
        self.kernel_size = self._expand_to_axes("kernel_size", kernel_size)
        self.stride = self._expand_to_axes("stride", stride)
        self.dilation = self._expand_to_axes("dilation", dilation)
        self.padding = padding
        self.margins: list[tuple[int, int]] = []
        if padding == "same":
            if max(self.stride) > 1:
                raise ValueError(
                    f"{type(self).__name__}: padding='same' requires stride 1, got {stride}. "
                    "Pass padding as an integer."
                )
            self.margins = [
                ((kernel_span - 1) // 2, kernel_span // 2) for kernel_span in self._get_window().get_spans()
            ]
        else:
            widths = self._expand_to_axes("padding", 0 if padding == "valid" else padding, minimum=0)
            self.margins = [(width, width) for width in widths]

    def forward(self, x: Value, lengths: Value = None) -> Any:
        return self._slide_kernel(as_floating(x), lengths)

    def _compute_output(self, x: Tensor) -> Value:
        raise NotImplementedError

    def _slide_kernel(self, x: Tensor, lengths: Value) -> Value:
        if len(self.axes) == 1 and x.ndim == 3:
            return call_with_lengths(self, self._compute_masked_output, x, lengths, time_axis=2)
        if lengths is not None:
            raise ValueError(
                f"{self.describe()}: lengths= requires a 1-D layer and shape (batch, channels, length), "
                f"got {x.shape}."
            )
        return self._compute_output(x)

    def _compute_masked_output(self, x: Tensor, lengths: Value) -> Value:
        if lengths is None:
            return self._compute_output(x)
        y = self._compute_output(
            fill_padding(x, build_input_mask(self, lengths, x, time_axis=2), self.fill_value)
        )
        return fill_padding(
            y, build_mask(self.get_output_lengths(lengths), Layout(0, 2, len(y), y.shape[2]), ndim=3)
        )

    def get_output_lengths(self, lengths: Value) -> Tensor:
        """(length + both margins - kernel span) // stride + 1 for each signal. A length of 0 stays 0.

        >>> from tinygrad_nn import Conv1d
        >>> Conv1d(1, 1, 3, stride=2).get_output_lengths([3, 8]).tolist()
        [1, 3]
        """
        input_lengths: Tensor = astype(as_tensor(lengths), np.int64)
        min_length, stride = self._get_window().get_spans()[-1] - sum(self.margins[-1]), self.stride[-1]
        if min_length == stride == 1:
            return input_lengths
        is_valid = (input_lengths >= min_length) | (input_lengths == 0)
        require(
            is_valid,
            lambda: ValueError(
                f"{self.describe()}: sequences must have at least {min_length} steps, got length "
                f"{format_first_failure(is_valid, input_lengths)}. Use a smaller kernel or more padding."
            ),
        )
        output_lengths: Value = np.where(input_lengths == 0, 0, (input_lengths - min_length) // stride + 1)
        return as_tensor(output_lengths)

    def _expand_to_axes(self, name: str, value: Any, minimum: int = 1) -> Shape:
        is_per_axis = isinstance(value, tuple | list) and len(value) == len(self.axes)
        sizes = value if is_per_axis else [value] * len(self.axes)
        for size in sizes:
            require_sizes(type(self).__name__, minimum, **{name: size})
        return tuple(map(int, sizes))

    def _get_window(self) -> Window:
        return Window(self.kernel_size, self.stride, self.dilation, tuple(self.margins))

    def _require_axes(self, x: Tensor) -> None:
        axes = ", ".join(self.axes)
        if x.ndim != 2 + len(self.axes):
            raise ValueError(
                f"{self.describe()}: x must have shape (batch, channels, {axes}), got {x.shape}. "
                + (
                    "Add a channel axis with x[:, None], or a batch axis with x[None]."
                    if x.ndim == 1 + len(self.axes)
                    else f"Pass x.reshape(-1, channels, {axes})."
                )
            )

    def _fit_window(self, x: Tensor) -> Window:
        """The layer's window, after checking that it fits into the padded `x`."""
        self._require_axes(x)
        window, axes = self._get_window(), ", ".join(self.axes)
        sizes = tuple(length + sum(margin) for length, margin in zip(x.shape[2:], self.margins, strict=True))
        if any(size < kernel_span for size, kernel_span in zip(sizes, window.get_spans(), strict=True)):
            raise ValueError(
                f"{self.describe()}: the kernel is larger than the {'image' if x.ndim == 4 else 'signal'}, "
                f"which is {sizes} with padding. Use a smaller kernel or more padding, and check that the "
                f"input's shape, {x.shape}, is (batch, channels, {axes})."
            )
        return window

    def _format_arguments(self, *channels: int, default_stride: Shape, **options: Any) -> str:
        def simplify_sizes(sizes: Shape) -> AxisSizes:
            return sizes[0] if len(sizes) == 1 else sizes

        stride = self.stride != default_stride and simplify_sizes(self.stride)
        dilation = max(self.dilation) > 1 and simplify_sizes(self.dilation)
        sizes = *channels, simplify_sizes(self.kernel_size)
        return format_layer(self, *sizes, stride=stride, padding=self.padding, dilation=dilation, **options)
