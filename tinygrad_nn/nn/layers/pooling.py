"""Max pooling and average pooling layers."""

import numpy as np

from ...autograd.core import Tensor, Value
from ...autograd.tensor_util import set_label
from ...ir.base_tracer import intrinsic
from ...numpy_api.shapes import make_axis_spans
from ...ops.structural import Span, strided_slice
from .sliding_window import IMAGE_AXES, SIGNAL_AXES, AxisSizes, SlidingWindow, Window


@intrinsic
def max_pool(x: Value, *, window: Window) -> Value:
    x = window.pad(x, -np.inf)
    for k, output_size in reversed(list(enumerate(window.get_output_shape(x)))):
        starts = range(0, window.kernel_size[k] * window.dilation[k], window.dilation[k])
        shifts = [Span(start, (output_size,), (window.stride[k],)) for start in starts]
        x, *candidates = [strided_slice(x, spans=make_axis_spans(x, 2 + k, span)) for span in shifts]
        for candidate in candidates:
            x = np.where((candidate > x) | (candidate != candidate), candidate, x)
    return x


@intrinsic
def average_pool(x: Tensor, *, window: Window) -> Value:
    patches = window.extract_patches(window.pad(x))
    return patches.mean(tuple(range(3, patches.ndim, 2)))


class _Pool(SlidingWindow):
    def __init__(
        self,
        kernel_size: AxisSizes,
        stride: AxisSizes | None = None,
        padding: AxisSizes = 0,
        *,
        dilation: AxisSizes = 1,
    ) -> None:
        super().__init__(kernel_size, kernel_size if stride is None else stride, padding, dilation)
        if any(
            2 * margin[0] > kernel_span
            for margin, kernel_span in zip(self.margins, self._get_window().get_spans(), strict=True)
        ):
            raise ValueError(
                f"{self.describe()}: padding must be at most half the kernel size, got {padding}."
            )

    def describe(self) -> str:
        return self._format_arguments(default_stride=self.kernel_size)


class _MaxPool(_Pool):
    fill_value = -np.inf

    def _compute_output(self, x: Tensor) -> Value:
        return set_label(max_pool(x, window=self._fit_window(x)), "max_pool", [x])


class MaxPool1d(_MaxPool):
    """The maximum of each window. In a tie the first element gets the gradient, as in PyTorch.

    >>> MaxPool1d(2)([[[1.0, 3.0, 4.0, 2.0]]]).data.tolist()
    [[[3.0, 4.0]]]
    """

    axes = SIGNAL_AXES


class MaxPool2d(_MaxPool):
    """The maximum of each window. In a tie the first element gets the gradient, as in PyTorch.

    >>> MaxPool2d(2)(np.arange(8.0).reshape(1, 1, 2, 4)).data.tolist()
    [[[[5.0, 7.0]]]]
    """

    axes = IMAGE_AXES


class _AvgPool(_Pool):
    def _compute_output(self, x: Tensor) -> Value:
        return average_pool(x, window=self._fit_window(x))


class AvgPool1d(_AvgPool):
    """The mean of each window, padding included.

    >>> AvgPool1d(2)([[[1.0, 3.0, 4.0, 2.0]]]).data.tolist()
    [[[2.0, 3.0]]]
    """

    axes = SIGNAL_AXES


class AvgPool2d(_AvgPool):
    """The mean of each window, padding included.

    >>> AvgPool2d(2)(np.arange(8.0).reshape(1, 1, 2, 4)).data.tolist()
    [[[[2.5, 4.5]]]]
    """

    axes = IMAGE_AXES
