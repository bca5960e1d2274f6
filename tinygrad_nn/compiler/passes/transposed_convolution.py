"""Rewrites a transposed convolution of stride 1, such as a convolution's input gradient, as a convolution.

A transposed convolution adds a short sum to each element of each window, in memory. The convolution of the
padded input with the reversed kernel has the same terms, and keeps each element's whole sum in a register.
"""

import math
from collections.abc import Callable

from ...autograd import core
from ...ir.trace import Op
from ...ops.structural import Span, contract, make_full_span, slice_scatter_add, strided_slice
from . import cost_model


def try_rewrite_as_convolution(crop: Op, ops: list[Op], add_op: Callable[[Op], int]) -> int | None:
    """Rewrite `crop` if it is strided_slice(slice_scatter_add(contract(x, kernel))). Returns its value_id."""
    scatter, crop_spans = ops[crop.inputs[0]], crop.param("spans")
    if scatter.primitive is not slice_scatter_add or len(scatter.inputs) != 1 or 0 in crop.shape:
        return None
    (windows,), patches = scatter.param("windows"), ops[scatter.inputs[0]]
    # With groups, a reshape has merged the axes that precede the spatial ones.
    product = ops[patches.inputs[0]] if patches.primitive is core.reshape else patches
    axis_count = sum(len(window.lengths) == 2 for window in windows)  # of spatial axes, which must be last
    if (
        not axis_count
        or product.primitive is not contract
        or product.shape[-2 * axis_count :] != patches.shape[-2 * axis_count :]
        or any(span.steps != (1,) for span in crop_spans)
        or windows[:-axis_count] != crop_spans[:-axis_count]
    ):
        return None
    (x_id, kernel_id), (x_labels, kernel_labels, patch_labels) = product.inputs, product.param("labels")
    x, spatial_labels = ops[x_id], patch_labels[-2 * axis_count :]
    offset_labels = dict(zip(spatial_labels[::2], spatial_labels[1::2], strict=True))  # by position label

    # By label of x: the padded length, the span of x in its padded copy, and the convolution's window.
    padded_lengths = dict(zip(x_labels, x.shape, strict=True))
    interior = {label: make_full_span(length) for label, length in padded_lengths.items()}
    new_windows, term_count = dict(interior), math.prod(x.shape)
    for label, window, span in zip(
        offset_labels, windows[-axis_count:], crop_spans[-axis_count:], strict=True
    ):
        (length, kernel_size), (stride, dilation) = window.lengths, window.steps
        if stride != 1 or dilation < 1 or label in kernel_labels or offset_labels[label] in x_labels:
            return None
        # Output t sums x[first + t - dilation · offset] over the kernel's offsets.
        first, (output_length,) = span.start - window.start, span.lengths
        margin = max(dilation * (kernel_size - 1) - first, 0)
        padded_lengths[label] = margin + max(length, first + output_length)
        interior[label] = Span(margin, (length,), (1,))
        new_windows[label] = Span(margin + first, (output_length, kernel_size), (1, -dilation))
        term_count *= kernel_size
    patch_shape = tuple(length for span in new_windows.values() for length in span.lengths)
    if math.prod(patch_shape) > cost_model.MAX_PADDING_RATIO * term_count:
        return None

    if (shape := tuple(padded_lengths.values())) != x.shape:
        params = (("windows", (tuple(interior.values()),)), ("shape", shape))
        x_id = add_op(Op(slice_scatter_add, (x_id,), params, shape, x.dtype))
    x_id = add_op(Op(strided_slice, (x_id,), (("spans", tuple(new_windows.values())),), patch_shape, x.dtype))
    labels = (
        "".join(label + offset_labels.get(label, "") for label in x_labels),
        kernel_labels,
        patch_labels[: -2 * axis_count] + "".join(offset_labels),
    )
    shape = product.shape[: -2 * axis_count] + crop.shape[-axis_count:]
    product_id = add_op(Op(contract, (x_id, kernel_id), (("labels", labels),), shape, crop.dtype))
    return add_op(Op(core.reshape, (product_id,), (("shape", crop.shape),), crop.shape, crop.dtype))
