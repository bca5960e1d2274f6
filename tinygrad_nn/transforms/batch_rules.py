"""Batching rules: how each primitive is applied to a batch of examples.

A rule is called as `rule(op, inputs, mapped, **params)`, with the params of one example. Where `mapped` is
true, the input has an extra first axis, with one row for each example. All examples share an unmapped input.
The result always has the batch axis.
"""

import math
from collections.abc import Callable, Sequence
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..autograd import core
from ..autograd.arrays import Shape
from ..autograd.core import OpKind, Primitive, Tensor, stop_gradient
from ..autograd.tensor_util import identity
from ..numpy_api.indexing import argsort_indices
from ..numpy_api.shapes import broadcast_to, moveaxis, reshape_to, stack
from ..ops import composite, elementwise, least_squares, linalg, solvers, special, structural
from ..ops.structural import Spans, make_full_span

type Inputs = Sequence[Tensor]
type Mapped = Sequence[bool]
type BatchRule = Callable[..., Tensor]

_RULES: dict[Primitive, BatchRule] = {}


def get_batch_rule(op: Primitive) -> BatchRule | None:
    if op.kind is OpKind.ELEMENTWISE:
        return _batch_elementwise
    if op.kind is OpKind.REDUCTION:
        return _batch_reduction
    return _RULES.get(op)


def register_rule(*ops: Primitive) -> Callable[[BatchRule], BatchRule]:
    def register(rule: BatchRule) -> BatchRule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def get_batch_size(inputs: Inputs, mapped: Mapped) -> int:
    return inputs[mapped.index(True)].shape[0]


def broadcast_unmapped(inputs: Inputs, mapped: Mapped) -> list[Tensor]:
    """`inputs`, with the unmapped ones broadcast along the batch axis."""
    batch_size = get_batch_size(inputs, mapped)
    return [
        x if is_mapped else broadcast_to(x, (batch_size, *x.shape))
        for x, is_mapped in zip(inputs, mapped, strict=True)
    ]


def _expand_examples(batch: Tensor, ndim: int) -> Tensor:
    """`batch` with examples of `ndim` axes. Broadcasting would insert the new axes before the batch axis."""
    shape = batch.shape
    if len(shape) > ndim:
        return batch
    return reshape_to(batch, shape[:1] + (1,) * (ndim + 1 - len(shape)) + shape[1:])


def _shift_axes(axes: Shape) -> Shape:
    return tuple([axis + 1 for axis in axes])


def apply_per_example(op: Primitive, inputs: Inputs, mapped: Mapped, /, **params: Any) -> Tensor:
    """The fallback for an op without a batching rule, such as a user's primitive."""
    results = [
        op.apply([x[k] if is_mapped else x for x, is_mapped in zip(inputs, mapped, strict=True)], params)
        for k in range(get_batch_size(inputs, mapped))
    ]
    return stack(results)


@register_rule(
    identity,
    stop_gradient,
    elementwise.relu,
    elementwise.sigmoid,
    elementwise.softplus,
    special.normal_cdf,
    special.erf,
    special.erfc,
    special.polygamma,
    least_squares.lstsq,  # the stacks broadcast
)
def _batch_elementwise(op: Primitive, inputs: Inputs, mapped: Mapped, **params: Any) -> Tensor:
    if len(inputs) > 1:
        ndim = max([x.ndim - is_mapped for x, is_mapped in zip(inputs, mapped, strict=True)])
        inputs = [
            _expand_examples(x, ndim) if is_mapped else x for x, is_mapped in zip(inputs, mapped, strict=True)
        ]
    return op.apply(inputs, params)


@register_rule(composite.reduce_mean)
def _batch_reduction(op: Primitive, inputs: Inputs, mapped: Mapped, **params: Any) -> Tensor:
    if "axes" in params:
        return op.apply(inputs, params | {"axes": _shift_axes(params["axes"])})
    # argmax and argmin take one axis, or None for an index into the flattened example.
    (x,), axis = inputs, params["axis"]
    batch_size, shape = x.shape[0], x.shape[1:]
    if axis is not None and shape:
        return op.apply(inputs, params | {"axis": normalize_axis_index(axis, len(shape)) + 1})
    indices = op.apply([reshape_to(x, (batch_size, math.prod(shape)))], {"axis": 1, "keepdims": False})
    return _expand_examples(indices, len(shape)) if params["keepdims"] else indices


@register_rule(composite.as_softmax, composite.as_minus_log_softmax)
def _batch_softmax(op: Primitive, inputs: Inputs, mapped: Mapped, axis: int) -> Tensor:
    return op.apply(broadcast_unmapped(inputs, mapped), {"axis": axis + 1})


@register_rule(core.reshape)
def _batch_reshape(op: Primitive, inputs: Inputs, mapped: Mapped, shape: Shape) -> Tensor:
    return op.apply(inputs, {"shape": (inputs[0].shape[0], *shape)})


@register_rule(core.broadcast)
def _batch_broadcast(op: Primitive, inputs: Inputs, mapped: Mapped, shape: Shape) -> Tensor:
    return _batch_reshape(op, [_expand_examples(inputs[0], len(shape))], mapped, shape)


@register_rule(core.transpose)
def _batch_transpose(op: Primitive, inputs: Inputs, mapped: Mapped, axes: Shape) -> Tensor:
    return op.apply(inputs, {"axes": (0, *_shift_axes(axes))})


@register_rule(structural.strided_slice)
def _batch_strided_slice(op: Primitive, inputs: Inputs, mapped: Mapped, spans: Spans) -> Tensor:
    return op.apply(inputs, {"spans": (make_full_span(inputs[0].shape[0]), *spans)})


@register_rule(structural.slice_scatter_add)
def _batch_slice_scatter_add(
    op: Primitive, inputs: Inputs, mapped: Mapped, windows: Sequence[Spans], shape: Shape
) -> Tensor:
    batch_size = get_batch_size(inputs, mapped)
    windows = tuple([(make_full_span(batch_size), *spans) for spans in windows])
    return op.apply(broadcast_unmapped(inputs, mapped), {"windows": windows, "shape": (batch_size, *shape)})


def _offset_index(index: Tensor, is_mapped: bool, batch_size: int, length: int) -> Tensor:
    """`index` into the concatenation of the examples' tables, each of which has `length` rows."""
    starts = (np.arange(batch_size) * length).reshape(batch_size, *[1] * (index.ndim - is_mapped))
    return core.add.apply((index, starts), {})


@register_rule(structural.take)
def _batch_take(op: Primitive, inputs: Inputs, mapped: Mapped) -> Tensor:
    table, index = inputs
    if not mapped[0]:
        return op.apply(inputs, {})
    batch_size, length, *row_shape = table.shape
    merged = reshape_to(table, (batch_size * length, *row_shape))
    return op.apply((merged, _offset_index(index, mapped[1], batch_size, length)), {})


@register_rule(structural.scatter)
def _batch_scatter(op: Primitive, inputs: Inputs, mapped: Mapped, length: int) -> Tensor:
    batch_size, rows = get_batch_size(inputs, mapped), broadcast_unmapped(inputs, mapped)[0]
    merged = op.apply(
        (rows, _offset_index(inputs[1], mapped[1], batch_size, length)), {"length": batch_size * length}
    )
    return reshape_to(merged, (batch_size, length, *merged.shape[1:]))


@register_rule(structural.contract, core.matmul)
def _batch_contract(
    op: Primitive, inputs: Inputs, mapped: Mapped, labels: Sequence[str] = ("ij", "jk", "ik")
) -> Tensor:
    a, b, out = labels
    batch_label = next(letter for letter in ascii_letters if letter not in a + b)
    labels = (batch_label + a if mapped[0] else a, batch_label + b if mapped[1] else b, batch_label + out)
    return structural.contract.apply(inputs, {"labels": labels})


@register_rule(composite.affine)
def _batch_affine(op: Primitive, inputs: Inputs, mapped: Mapped) -> Tensor:
    x, weight, bias = inputs
    if not mapped[1] and not mapped[2]:  # `affine` accepts any leading axes
        return op.apply(inputs, {})
    rows = ascii_letters[26 : 26 + x.ndim - mapped[0] - 1]
    labels, product_is_mapped = (rows + "i", "oi", rows + "o"), mapped[0] or mapped[1]
    if product_is_mapped:
        product = _batch_contract(structural.contract, (x, weight), mapped, labels)
    else:
        product = structural.contract.apply((x, weight), {"labels": labels})
    return _batch_elementwise(core.add, (product, bias), (product_is_mapped, mapped[2]))


@register_rule(
    *(solvers.det, solvers.slogdet, solvers.cofactors, solvers.cholesky, linalg.eigh, linalg.svd),
    least_squares.qr,
    argsort_indices,
)
def _batch_leading_axes(op: Primitive, inputs: Inputs, mapped: Mapped, **params: Any) -> Tensor:
    return op.apply(inputs, params)


@register_rule(solvers.solve)
def _batch_solve(op: Primitive, inputs: Inputs, mapped: Mapped, caller: str) -> Tensor:
    a, b = inputs
    if mapped[0]:
        return _batch_elementwise(op, inputs, mapped, caller=caller)  # the stacks broadcast
    # One matrix is factorised once, with the examples' right-hand sides concatenated.
    batch_size, column_count = b.shape[0], b.shape[-1]
    x = op.apply(
        (a, reshape_to(moveaxis(b, 0, -2), (*b.shape[1:-1], batch_size * column_count))), {"caller": caller}
    )
    return moveaxis(reshape_to(x, (*x.shape[:-1], batch_size, column_count)), -2, 0)
