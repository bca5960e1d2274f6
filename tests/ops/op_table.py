"""Every op, with a strategy for calls of it.

`TABLE[name]` draws a `Case`. Its `function` takes Tensors, its `reference` takes arrays and shares no code
with the library, and `inputs(dtype)` makes their arguments. The name of a NumPy function's entry is that
function's. Floats avoid ties and non-differentiable points, where finite differences are invalid.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import special
from scipy.sparse import csr_array

from tinygrad_nn import logsumexp, sigmoid, softmax
from tinygrad_nn.autograd.core import as_tensor
from tinygrad_nn.autograd.tensor_util import identity
from tinygrad_nn.nn.activations import minus_log_softmax
from tinygrad_nn.nn.probabilities import binary_log_loss, categorical_log_loss
from tinygrad_nn.ops import composite, elementwise, solvers, structural
from tinygrad_nn.ops.sparse import SparseRows, sparse_outer
from tinygrad_nn.ops.special import normal_cdf, polygamma, trigamma
from tinygrad_nn.ops.structural import Span
from tinygrad_nn.transforms.loops import scan, while_loop

FLOATS = (np.float64, np.float32)
INTEGERS = (np.int64, np.int32)
NUMBERS = FLOATS + INTEGERS


class Case(NamedTuple):
    function: Callable
    reference: Callable
    shapes: tuple
    domains: tuple  # for each input, a function that maps values into the op's domain
    dtypes: tuple
    seed: int

    def inputs(self, dtype):
        rng = np.random.default_rng(self.seed)
        sizes = [math.prod(shape) for shape in self.shapes]
        count = sum(sizes)
        if np.dtype(dtype).kind == "f":
            # Magnitudes from 0.2 to 2 that are at least 0.0003 from each other and from every half.
            magnitudes = 200 + rng.choice(1800, count, replace=False) + rng.uniform(0.35, 0.65, count)
            values = (magnitudes / 1000 * rng.choice([-1, 1], count)).astype(np.float32)
        else:
            values = rng.integers(-3, 4, count)
        parts = np.split(values, np.cumsum(sizes)[:-1])
        return [
            domain(part).astype(dtype).reshape(shape)
            for part, shape, domain in zip(parts, self.shapes, self.domains, strict=True)
        ]


def keep_values(x):
    return x


def make_nonzero(x):
    return x + (x == 0)


def compute_polygamma(x, order):
    return np.asarray(special.polygamma(order, x), x.dtype)


def make_positive(x):
    return abs(make_nonzero(x))


def shift_above_one(x):
    return 1 + make_positive(x)


def scale_within_one(x):
    return x / 4


TABLE = {}


def register_entry(name, calls, *, domains=(), dtypes=NUMBERS):
    """`calls` draws (function, shapes), or (function, shapes, reference) if arrays need another function."""

    def make_case(call, seed):
        function, shapes, reference = (*call, call[0])[:3]
        all_domains = (*domains, *[keep_values] * (len(shapes) - len(domains)))
        return Case(function, reference, tuple(shapes), all_domains, dtypes, seed)

    assert name not in TABLE
    TABLE[name] = st.builds(make_case, calls, st.integers(0, 2**32 - 1))


def register_strategy(name=None, **options):
    """Register a function of `draw`, which returns a call, under its own name."""
    return lambda build: register_entry(name or build.__name__, st.composite(build)(), **options)


def register_for_each(*functions, **options):
    """Register `build(draw, function)` for each of several functions."""

    def register(build):
        for function in functions:
            register_entry(function.__name__, st.composite(build)(function), **options)

    return register


AXIS_LENGTHS = st.sampled_from([2, 3, 1, 4, 2, 3, 1, 5, 0])


def shapes(min_ndim=0, max_ndim=3, empty=True):
    lengths = AXIS_LENGTHS if empty else AXIS_LENGTHS.filter(bool)
    ranks = st.sampled_from(sorted(range(min_ndim, max_ndim + 1), key=lambda rank: abs(rank - 2)))
    return ranks.flatmap(lambda rank: st.tuples(*[lengths] * rank))


@st.composite
def broadcastable_shapes(draw, count, max_ndim=3):
    """`count` shapes that broadcast together."""
    full_shape = draw(shapes(max_ndim=max_ndim))
    parts = [full_shape[draw(st.integers(0, len(full_shape))) :] for _ in range(count)]
    return [tuple(draw(st.sampled_from([n, n, 1])) for n in part) for part in parts]


def axis_of(shape, extra=0):
    return st.integers(-len(shape) - extra, len(shape) + extra - 1)


def axis_or_none(shape):
    return axis_of(shape) | st.none() if shape else st.none()


def axes_of(shape):
    return axis_or_none(shape) | hnp.valid_tuple_axes(len(shape))


def integer_arrays(low, high, shape):
    return hnp.arrays(np.int64, shape, elements=st.integers(low, high), fill=st.nothing())


# Elementwise


def register_elementwise(function, count=1, name=None, reference=None, **options):
    calls = broadcastable_shapes(count).map(lambda shapes: (function, shapes, reference or function))
    register_entry(name or function.__name__, calls, **options)


for function in (
    *(np.negative, np.positive, np.copy, np.square, np.absolute, np.fabs, np.exp, np.exp2, np.expm1),
    *(np.sin, np.cos, np.arctan, np.sinh, np.cosh, np.tanh, np.arcsinh, np.deg2rad, np.rad2deg),
    *(np.sign, np.floor, np.ceil, np.rint, np.isnan, np.isinf, np.isfinite, np.logical_not),
    *(np.zeros_like, np.ones_like, np.ravel, np.atleast_1d, np.atleast_2d, np.squeeze),
    *(np.radians, np.degrees, np.sinc, np.atleast_3d, np.around),
):
    register_elementwise(function)
for function in (np.log, np.log2, np.log10, np.log1p, np.sqrt):
    register_elementwise(function, domains=[make_positive])
for function in (np.tan, np.arcsin, np.arccos, np.arctanh):
    register_elementwise(function, domains=[scale_within_one])
register_elementwise(np.arccosh, domains=[shift_above_one])
register_elementwise(np.reciprocal, domains=[make_nonzero])
register_elementwise(np.invert, dtypes=(*INTEGERS, bool))

for function in (
    *(np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.arctan2, np.hypot, np.logaddexp),
    *(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.fmax, np.fmin, np.allclose, np.isclose),
):
    register_elementwise(function, 2)
for function in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
    register_elementwise(function, 2, dtypes=(*INTEGERS, bool))
register_elementwise(np.right_shift, 2, domains=[keep_values, make_positive], dtypes=(*INTEGERS, np.uint32))
register_elementwise(np.divide, 2, domains=[keep_values, make_nonzero])
for function in (np.floor_divide, np.remainder):
    register_elementwise(function, 2, domains=[keep_values, lambda x: abs(x) + 3])
register_elementwise(np.round)
register_elementwise(lambda x: np.round(10 * x, -1) + np.round(x / 10, 1), 1, "round to decimals")
register_elementwise(np.power, 2, domains=[make_positive, make_positive])
register_elementwise(np.clip, 3)
register_elementwise(lambda c, a, b: np.where(c > 0, a, b), 3, "where")

register_elementwise(lambda a, b, c: np.select([a > 0, b > 0], [b, a * c], c), 3, "select")
register_elementwise(
    lambda x: np.nan_to_num(x + np.where(x > 1, np.nan, np.where(x < -1, -np.inf, 0)), neginf=-3),
    name="nan_to_num",
)

for function in (special.expit, special.erf, special.erfc, special.ndtr, special.log_expit):
    register_elementwise(function, dtypes=(*FLOATS, np.int64))
register_elementwise(special.log_ndtr, domains=[lambda x: 3 * x], dtypes=(*FLOATS, np.int64))
register_elementwise(special.logit, domains=[lambda x: (x + 2.2) / 4.4], dtypes=FLOATS)
register_elementwise(special.xlogy, 2, domains=[keep_values, make_positive], dtypes=(*FLOATS, np.int64))
for function in (special.gammaln, special.digamma):
    register_elementwise(function, domains=[lambda x: np.where(x < -1, x / 4, abs(x))], dtypes=FLOATS)
register_elementwise(
    trigamma, 1, "trigamma", partial(compute_polygamma, order=1), domains=[make_positive], dtypes=FLOATS
)
register_elementwise(
    partial(polygamma, order=2),
    1,
    "polygamma",
    partial(compute_polygamma, order=2),
    domains=[make_positive],
    dtypes=FLOATS,
)

register_elementwise(identity, 1, "identity", np.copy)
register_elementwise(elementwise.chain, 2, "chain", np.multiply, dtypes=FLOATS)
register_elementwise(elementwise.relu, 1, "relu", lambda x: x * (x > 0))
register_elementwise(elementwise.sigmoid, 1, "sigmoid", lambda x: 1 / (1 + np.exp(-x)), dtypes=FLOATS)
register_elementwise(elementwise.softplus, 1, "softplus", lambda x: np.logaddexp(0, x), dtypes=FLOATS)
register_elementwise(
    normal_cdf,
    name="normal_cdf",
    reference=lambda x: np.vectorize(lambda v: math.erfc(-v / math.sqrt(2)) / 2, otypes=[x.dtype])(x),
    dtypes=FLOATS,
)
# Finite differences ignore `detach`, so it is used where the result does not depend on it.
register_elementwise(lambda x: (x - x.detach() / 2) + x.detach() / 2, 1, "detach", lambda x: x / 1)


@register_strategy("power of a number", domains=[make_positive], dtypes=FLOATS)
def _(draw):
    exponent = draw(st.sampled_from([2, 3, 4, 0.5, 0, 1, -1, -2.5, 5]))
    return lambda x: x**exponent, [draw(shapes())]


@register_strategy("integer power of negative values", domains=[make_nonzero], dtypes=FLOATS)
def _(draw):
    exponent = draw(st.integers(-3, 6))
    return lambda x: x**exponent, [draw(shapes())]


@register_strategy("operator with a number", domains=[make_positive])
def _(draw):
    apply = draw(st.sampled_from([operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]))
    number, on_the_left = draw(st.sampled_from([1.5, 3])), draw(st.booleans())
    return lambda x: apply(number, x) if on_the_left else apply(x, number), [draw(shapes())]


@register_strategy()
def astype(draw):
    dtype = draw(st.sampled_from([np.float64, np.int64, bool]))
    return lambda x: np.astype(x, dtype), [draw(shapes())]


@register_strategy()
def full_like(draw):
    return lambda x: np.full_like(x, 2.5), [draw(shapes())]


@register_for_each(np.shape, np.ndim, np.size)
def _(draw, function):
    return lambda x: x * int(np.sum(function(x))), [draw(shapes())]


# Reductions


def draw_reduction(draw, function, shape, axes=axes_of, **options):
    axis, keepdims = draw(axes(shape)), draw(st.booleans())
    return lambda x: function(x, axis=axis, keepdims=keepdims, **options), [shape]


@register_for_each(np.sum, np.prod, np.any, np.all)
def _(draw, function):
    return draw_reduction(draw, function, draw(shapes().filter(lambda shape: math.prod(shape) <= 30)))


@register_for_each(np.mean, np.median, np.max, np.amax, np.min, np.amin)
def _(draw, function):
    return draw_reduction(draw, function, draw(shapes(empty=False)))


@register_for_each(np.argmax, np.argmin)
def _(draw, function):
    return draw_reduction(draw, function, draw(shapes(empty=False)), axis_or_none)


@register_for_each(np.var, np.std)
def _(draw, function):
    return draw_reduction(draw, function, draw(shapes(empty=False)), ddof=draw(st.sampled_from([0, 0.5])))


@register_for_each(np.nansum, np.nanmean)
def _(draw, function):
    reduce, (shape,) = draw_reduction(draw, function, draw(shapes(empty=False)), axis_or_none)
    mask = (np.indices(shape) == 1).all(0) & (shape.count(1) == 0 < len(shape))  # no slice is all NaN
    return lambda x: reduce(np.where(mask, np.nan, x) if mask.any() else x), [shape]


@register_strategy(domains=[keep_values, lambda q: abs(q) / 2.5], dtypes=FLOATS)
def quantile(draw):
    shape, keepdims = draw(shapes(max_ndim=2, empty=False)), draw(st.booleans())
    axis = draw(axes_of(shape))
    return lambda x, q: np.quantile(x, q, axis, keepdims=keepdims), [shape, draw(shapes(0, 1, empty=False))]


@register_strategy()
def cov(draw):
    rowvar, bias = draw(st.booleans()), draw(st.booleans())
    inputs = [draw(st.sampled_from([(2, 3), (4,)]))] * draw(st.integers(1, 2))
    return lambda *xs: np.cov(*xs, rowvar=rowvar, bias=bias), inputs


@register_strategy()
def bincount(draw):
    shape = draw(shapes(1, 1, empty=False))
    return lambda x, w: np.bincount((x > 0) * 2, w, 4) + np.bincount(x > 1, minlength=4), [shape, shape]


@register_strategy("logsumexp")
def _(draw):
    shape = draw(shapes(1, empty=False))
    options = {"axis": draw(axes_of(shape)), "keepdims": draw(st.booleans())}
    return lambda x: logsumexp(x, **options), [shape], lambda x: np.log(np.sum(np.exp(x), **options))


@register_for_each(np.cumsum, np.cumprod)
def _(draw, function):
    shape = draw(shapes().filter(lambda shape: math.prod(shape) <= 30))
    axis = draw(axis_or_none(shape))
    return lambda x: function(x, axis), [shape]


@register_strategy(domains=[keep_values, make_positive])
def average(draw):
    shape, keepdims = draw(shapes(1, empty=False)), draw(st.booleans())
    axis = draw(axis_or_none(shape) | two_axes(shape) if len(shape) > 1 else axis_or_none(shape))
    along = shape if axis is None else tuple(shape[k] for k in np.atleast_1d(axis))
    return (
        lambda x, w: flatten_parts([*np.average(x, axis, w, True, keepdims=keepdims), np.average(x, axis)]),
        [shape, draw(st.sampled_from([along, shape]))],
    )


@register_strategy(domains=[make_nonzero])
def norm(draw):
    order = draw(st.sampled_from([None, 1, 2, 3, 0, 0.5, -1, np.inf, -np.inf]))
    axes = axis_or_none if order is None else axis_of
    return draw_reduction(draw, np.linalg.norm, draw(shapes(1, empty=False)), axes, ord=order)


@register_strategy("norm of matrices")
def _(draw):
    order, shape = (
        draw(st.sampled_from(["fro", 1, -1, 2, "nuc", np.inf, -np.inf])),
        draw(shapes(2, empty=False)),
    )
    return draw_reduction(draw, np.linalg.norm, shape, two_axes, ord=order)


def two_axes(shape):
    return st.permutations(range(len(shape))).map(lambda order: (order[0], order[1] - len(shape)))


# Shapes


@register_strategy()
def reshape(draw):
    shape = draw(shapes())
    target = list(draw(st.permutations([*shape, 1])))
    if all(shape):
        target[:2] = [-1]
    return lambda x: np.reshape(x, target), [shape]


@register_strategy()
def transpose(draw):
    shape = draw(shapes(max_ndim=4))
    order = draw(st.permutations(range(len(shape))) | st.none())
    return lambda x: np.transpose(x, order), [shape]


@register_for_each(np.swapaxes, np.moveaxis)
def _(draw, function):
    shape = draw(shapes(1, 4))
    first, second = draw(axis_of(shape)), draw(axis_of(shape))
    return lambda x: function(x, first, second), [shape]


@register_strategy()
def expand_dims(draw):
    shape = draw(shapes())
    axis = draw(axis_of(shape, 1))
    return lambda x: np.expand_dims(x, axis), [shape]


@register_strategy()
def broadcast_to(draw):
    shape, other = draw(broadcastable_shapes(2))
    return lambda x: np.broadcast_to(x, np.broadcast_shapes(shape, other)), [shape]


def draw_concatenable_shapes(draw, shape, axis):
    """One to three shapes that differ only along `axis`."""
    axis %= len(shape)
    return [
        (*shape[:axis], n, *shape[axis + 1 :]) for n in draw(st.lists(AXIS_LENGTHS, min_size=1, max_size=3))
    ]


@register_strategy()
def concatenate(draw):
    shape = draw(shapes(1))
    axis = draw(axis_or_none(shape))
    return lambda *parts: np.concatenate(parts, axis), draw_concatenable_shapes(draw, shape, axis or 0)


@register_strategy()
def stack(draw):
    shape = draw(shapes())
    axis = draw(axis_of(shape, 1))
    return lambda *parts: np.stack(parts, axis), [shape] * draw(st.integers(1, 3))


@register_strategy()
def append(draw):
    shape = draw(shapes(1))
    axis = draw(axis_or_none(shape))
    return lambda a, b: np.append(a, b, axis), [shape, draw_concatenable_shapes(draw, shape, axis or 0)[0]]


@register_strategy()
def dstack(draw):
    return lambda *parts: np.dstack(parts), [draw(shapes())] * 2


@register_for_each(np.hstack, np.vstack, np.column_stack)
def _(draw, function):
    shape = draw(shapes())
    parts = (
        [shape] * 2
        if len(shape) < 2
        else draw_concatenable_shapes(draw, shape, 0 if function is np.vstack else 1)
    )
    return lambda *parts: function(parts), parts


def flatten_parts(parts):
    """One array that depends on each part's values, index and shape."""
    return np.concatenate([np.ravel(part) * (k + sum(part.shape)) for k, part in enumerate(parts, 1)])


@register_for_each(np.split, np.array_split)
def _(draw, function):
    shape = draw(shapes(1))
    axis = draw(axis_of(shape))
    counts = [n for n in range(1, 5) if function is np.array_split or shape[axis] % n == 0]
    cuts = draw(st.sampled_from(counts) | st.lists(st.integers(-5, 5), max_size=3))
    return lambda x: flatten_parts(function(x, cuts, axis)), [shape]


@register_for_each(np.hsplit, np.vsplit, np.dsplit)
def _(draw, function):
    shape = draw(shapes({np.hsplit: 1, np.vsplit: 2, np.dsplit: 3}[function]))
    cuts = draw(st.lists(st.integers(0, 4), min_size=1, max_size=2))
    return lambda x: flatten_parts(function(x, cuts)), [shape]


@register_for_each(np.fliplr, np.flipud, np.matrix_transpose)
def _(draw, function):
    return function, [draw(shapes(2))]


@register_strategy()
def rot90(draw):
    shape = draw(shapes(2))
    turns, axes = draw(st.integers(-2, 5)), draw(two_axes(shape))
    return lambda x: np.rot90(x, turns, axes), [shape]


@register_strategy()
def unstack(draw):
    shape = draw(shapes(1, empty=False))
    axis = draw(axis_of(shape))
    return lambda x: flatten_parts(np.unstack(x, axis=axis)), [shape]


@register_strategy()
def flip(draw):
    shape = draw(shapes())
    axis = draw(axes_of(shape))
    return lambda x: np.flip(x, axis), [shape]


@register_strategy()
def diff(draw):
    shape = draw(shapes(1))
    order, axis = draw(st.sampled_from([1, 2, 3, 0])), draw(axis_of(shape))
    return lambda x: np.diff(x, order, axis), [shape]


@register_strategy()
def tile(draw):
    counts = draw(AXIS_LENGTHS | shapes())
    return lambda x: np.tile(x, counts), [draw(shapes(max_ndim=2))]


@register_strategy()
def pad(draw):
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]))
    shape, width = draw(shapes(1, empty=mode == "constant")), st.sampled_from([1, 2, 0, 6])
    widths = draw(st.tuples(*[st.tuples(width, width)] * len(shape)) | st.tuples(width, width) | width)
    fill = {"constant_values": draw(st.sampled_from([0, 2, (1, -1)]))} if mode == "constant" else {}
    return lambda x: np.pad(x, widths, mode, **fill), [shape]


# Indexing


def make_indexing_call(shape, key):
    return lambda x: x[key], [shape]


@register_strategy()
def getitem(draw):
    shape = draw(shapes(max_ndim=4))
    return make_indexing_call(shape, draw(hnp.basic_indices(shape, allow_newaxis=True)))


@register_strategy("getitem with integer arrays")
def _(draw):
    shape = draw(shapes(1, empty=False))
    each_axis = zip(shape, draw(broadcastable_shapes(len(shape), 2)), strict=True)
    key = tuple(draw(integer_arrays(-n, n - 1, index_shape)) for n, index_shape in each_axis)
    return make_indexing_call(shape, key[: draw(st.integers(1, len(shape)))])


@register_strategy("getitem with a mask")
def _(draw):
    shape = draw(shapes())
    start, stop = sorted(draw(st.tuples(*[st.integers(0, len(shape))] * 2)))
    mask = draw(integer_arrays(0, 2, shape[start:stop])) != 1
    return make_indexing_call(shape, (*[slice(None)] * start, mask))


@register_strategy("getitem with mixed keys")
def _(draw):
    shape, count, items = draw(shapes(2, 4, empty=False)), draw(st.integers(1, 3)), []
    for n in shape:
        kinds = [st.slices(n), integer_arrays(-n, n - 1, (count,)), st.integers(-n, n - 1)]
        kinds += [st.lists(st.integers(-n, n - 1), min_size=1, max_size=1), integer_arrays(0, n - 1, (2, 1))]
        if count <= n:
            kinds.append(st.permutations(range(n)).map(lambda order: np.array(order) < count))
        items.append(draw(st.one_of(kinds)))
    if draw(st.booleans()):
        start = draw(st.integers(0, len(items)))
        items[start : start + draw(st.integers(0, 2))] = [...]
    for extra in draw(st.lists(st.sampled_from([None, None, True]), max_size=2)):
        items.insert(draw(st.integers(0, len(items))), extra)
    return make_indexing_call(shape, tuple(items))


@register_strategy("getitem with a computed index")
def _(draw):
    shape = draw(shapes(2, 2, empty=False))
    return lambda x, scores: x[np.arange(shape[0]), np.argmax(scores, axis=1)], [shape, shape]


def get_axis_length(shape, axis):
    return math.prod(shape) if axis is None else shape[axis]


@register_strategy()
def take(draw):
    shape = draw(shapes(empty=False))
    axis = draw(axis_or_none(shape))
    length = get_axis_length(shape, axis)
    index = draw(integer_arrays(-length, length - 1, shapes(max_ndim=2)))
    return lambda x: np.take(x, index, axis), [shape]


@register_strategy()
def take_along_axis(draw):
    shape = draw(shapes(1, empty=False))
    axis = draw(axis_of(shape))
    index = draw(
        integer_arrays(-shape[axis], shape[axis] - 1, draw_concatenable_shapes(draw, shape, axis)[0])
    )
    return lambda x: np.take_along_axis(x, index, axis), [shape]


@register_strategy()
def repeat(draw):
    shape = draw(shapes(max_ndim=2))
    axis = draw(axis_or_none(shape))
    counts = draw(AXIS_LENGTHS | integer_arrays(0, 3, (get_axis_length(shape, axis),)))
    return lambda x: np.repeat(x, counts, axis), [shape]


@register_strategy()
def roll(draw):
    shape = draw(shapes())
    shift, axis = draw(st.integers(-7, 7)), draw(axis_or_none(shape))
    return lambda x: np.roll(x, shift, axis), [shape]


@register_for_each(np.diagonal, np.trace)
def _(draw, function):
    shape = draw(shapes(2))
    offset, axes = draw(st.integers(-3, 3)), draw(two_axes(shape))
    return lambda x: function(x, offset, *axes), [shape]


@register_for_each(np.tril, np.triu, np.diag)
def _(draw, function):
    offset = draw(st.integers(-3, 3))
    return lambda x: function(x, offset), [draw(shapes(1, 2 if function is np.diag else 3))]


@register_for_each(np.sort, np.argsort)
def _(draw, function):
    shape = draw(shapes(1))
    axis = draw(axis_or_none(shape))
    return lambda x: function(x, axis, stable=True), [shape]


@register_strategy("sliding window")
def _(draw):
    rows, window_count, width, stride, dilation = (draw(st.integers(1, 3)) for _ in range(5))
    spans = (structural.make_full_span(rows), Span(1, (window_count, width), (stride, dilation)))
    index = 1 + stride * np.arange(window_count)[:, None] + dilation * np.arange(width)
    return (
        lambda x: structural.strided_slice(x, spans=spans),
        [(rows, index.max() + 2)],
        lambda x: x[:, index],
    )


@register_strategy()
def scatter(draw):
    index = draw(integer_arrays(0, 2, shapes(max_ndim=2)))
    row_shape = draw(shapes(max_ndim=1))

    def reference(rows):
        out = np.zeros((3, *row_shape), rows.dtype)
        for position in np.ndindex(index.shape):
            out[index[position]] += rows[position]
        return out

    shape = index.shape + row_shape
    return lambda rows: structural.scatter(rows, as_tensor(index), length=3), [shape], reference


# Products


@register_strategy()
def matmul(draw):
    rows, inner, columns = draw(AXIS_LENGTHS | st.just(40)), draw(AXIS_LENGTHS), draw(AXIS_LENGTHS)
    stack_a, stack_b = draw(broadcastable_shapes(2, 2)) if rows < 40 else ((), ())
    a = draw(st.sampled_from([(*stack_a, rows, inner), (inner,)]))
    b = draw(st.sampled_from([(*stack_b, inner, columns), (inner,)]))
    return np.matmul, [a, b]


@register_strategy("the operator @")
def _(draw):
    rows, inner, columns = draw(AXIS_LENGTHS), draw(AXIS_LENGTHS), draw(AXIS_LENGTHS)
    return operator.matmul, [(rows, inner), (inner, columns)]


@register_strategy(dtypes=FLOATS)
def affine(draw):
    leading, inner, columns = draw(shapes(0, 2)), draw(AXIS_LENGTHS), draw(AXIS_LENGTHS)
    return composite.affine, [(*leading, inner), (columns, inner), (columns,)], lambda x, w, b: x @ w.T + b


@register_strategy("scan", dtypes=FLOATS)
def _(draw):
    batch, length, width = (draw(st.integers(1, 3)) for _ in range(3))
    reverse = draw(st.booleans())

    def run_scan(weight, first, xs):
        return scan(lambda h, x: (np.tanh(h @ weight * x),) * 2, first, xs, reverse=reverse)[1]

    def reference(weight, h, xs):
        states = [h := np.tanh(h @ weight * x) for x in xs[:: -1 if reverse else 1]]
        return np.stack(states[:: -1 if reverse else 1])

    return run_scan, [(width, width), (batch, width), (length, batch, width)], reference


@register_strategy("while_loop", dtypes=FLOATS)
def _(draw):
    shape, step_count = draw(shapes(empty=False)), draw(st.integers(0, 3))

    def run_while_loop(x, y):
        return while_loop(lambda s: s[0] < step_count, lambda s: (s[0] + 1, np.sin(s[1] * y)), (0, x), 4)[1]

    def reference(x, y):
        for _ in range(step_count):
            x = np.sin(x * y)
        return x

    return run_while_loop, [shape, shape], reference


@register_strategy("softmax", dtypes=FLOATS)
def _(draw):
    shape = draw(shapes(1, 3, empty=False))
    axis = draw(axis_of(shape))
    return lambda x: softmax(x, axis), [shape], lambda x: np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@register_strategy("-log softmax", dtypes=FLOATS)
def _(draw):
    shape = (*draw(shapes(0, 2, empty=False)), 3)
    return lambda x: minus_log_softmax(as_tensor(x), len(shape) - 1), [shape], compute_minus_log_softmax


def compute_minus_log_softmax(x):
    return np.log(np.exp(x).sum(-1, keepdims=True)) - x


@register_strategy("cross-entropy", dtypes=FLOATS)
def _(draw):
    shape = draw(shapes(1, empty=False))
    return (
        lambda x, y: categorical_log_loss(softmax(x), y, len(shape) - 1),
        [shape, shape],
        lambda x, y: (y * compute_minus_log_softmax(x)).sum(-1),
    )


@register_strategy("binary log loss", dtypes=FLOATS, domains=(keep_values, make_positive, make_positive))
def _(draw):
    return (
        lambda x, positive_weight, negative_weight: binary_log_loss(
            sigmoid(x), positive_weight, negative_weight
        ),
        [draw(shapes())] * 3,
        lambda x, positive_weight, negative_weight: (
            positive_weight * np.logaddexp(0, -x) + negative_weight * np.logaddexp(0, x)
        ),
    )


@register_strategy()
def dot(draw):
    a, b = draw(shapes()), list(draw(shapes()))
    if a and b:
        b[-min(len(b), 2)] = a[-1]
    if len(a) > 1 and len(b) > 2:  # NumPy 2.6 deprecates this case, and names this equivalent
        return np.dot, [a, tuple(b)], lambda x, y: np.tensordot(x, y, axes=[-1, -2])
    return np.dot, [a, tuple(b)]


@register_strategy()
def outer(draw):
    return np.outer, [draw(shapes(max_ndim=2)), draw(shapes(max_ndim=2))]


@register_strategy()
def inner(draw):
    a, b = draw(shapes(max_ndim=2)), draw(shapes(max_ndim=2))
    return np.inner, [a, b[:-1] + a[-1:] if a and b else b]


@register_strategy()
def vecdot(draw):
    length = draw(AXIS_LENGTHS)
    return np.vecdot, [(*shape, length) for shape in draw(broadcastable_shapes(2, 2))]


@register_strategy()
def matrix_power(draw):
    exponent = draw(st.sampled_from([3, 2, 0, 1, 6]))
    return lambda a: np.linalg.matrix_power(add_diagonal(a) / 20, exponent), [draw_matrix_shape(draw)]


@register_strategy()
def kron(draw):
    return np.kron, [draw(shapes(max_ndim=2)), draw(shapes(max_ndim=2))]


@register_strategy()
def cross(draw):
    a, b = draw(broadcastable_shapes(2, 2))
    if draw(st.booleans()):
        return lambda x, y: np.cross(x, y, axis=0), [(3, *a), (3, *b)]
    return np.cross, [(*a, 3), (*b, 3)]


@register_strategy("einsum with lists of axes")
def _(draw):
    i, j, k = draw(st.permutations([0, 1, 25, 26, 51]))[:3]
    output = draw(st.sampled_from([[], [[k, ..., i]], [[..., j]]]))
    return lambda a, b: np.einsum(a, [..., i, j], b, [j, k], *output), [(2, 2, 3), (3, 4)]


@register_strategy()
def tensordot(draw):
    shared, a, b = draw(shapes(max_ndim=2)), draw(shapes(max_ndim=1)), draw(shapes(max_ndim=1))
    count = len(shared)
    if draw(st.booleans()):
        return lambda x, y: np.tensordot(x, y, count), [a + shared, shared + b]
    axes = (list(range(count)), [-1 - k for k in range(count)])
    return lambda x, y: np.tensordot(x, y, axes), [shared + a, b + shared[::-1]]


@register_strategy()
def einsum(draw):
    sizes = {label: draw(AXIS_LENGTHS.map(lambda n: min(n, 3))) for label in "ijkA"}
    terms = draw(st.lists(st.text("ijkA", max_size=3), min_size=1, max_size=3))
    stacks = draw(broadcastable_shapes(len(terms), 2)) if draw(st.booleans()) else None
    operands = []
    for k, term in enumerate(terms):
        broadcast = draw(st.sampled_from("    ijkA"))
        own = tuple(1 if label == broadcast else sizes[label] for label in term)
        operands.append(tuple(min(n, 2) for n in stacks[k]) + own if stacks else own)
    dots = "..." if stacks else ""
    subscripts = ",".join(dots + term for term in terms)
    if draw(st.booleans()):
        labels = draw(st.permutations(sorted(set("".join(terms)))))
        subscripts += "->" + "".join(labels[draw(st.integers(0, len(labels))) :]) + dots
    return lambda *operands: np.einsum(subscripts, *operands), operands


def draw_sparse_rows(draw):
    dense = draw(integer_arrays(-1, 2, shapes(2, 2))).astype(np.float32)
    return dense, SparseRows(csr_array(dense))


@register_strategy(dtypes=FLOATS)
def sparse_dot(draw):
    dense, rows = draw_sparse_rows(draw)
    return lambda w: rows @ w, [(dense.shape[1], *draw(shapes(max_ndim=1)))], lambda w: dense @ w


@register_strategy("sparse_outer", dtypes=FLOATS)
def _(draw):
    dense, rows = draw_sparse_rows(draw)
    return lambda g: sparse_outer(rows.tensor, g), [(len(dense), draw(AXIS_LENGTHS))], lambda g: g.T @ dense


# Curves and signals


@register_strategy()
def linspace(draw):
    count, endpoint, axis = draw(AXIS_LENGTHS), draw(st.booleans()), draw(st.sampled_from([0, -1]))
    return lambda a, b: np.linspace(a, b, count, endpoint, axis=axis), draw(broadcastable_shapes(2, 2))


@register_strategy(domains=[keep_values, np.sort])
def interp(draw):
    knots, ends = draw(st.sampled_from([3, 2, 1, 4, 5, 6, 9])), draw(st.sampled_from([(), (5, -5)]))
    return lambda x, xp, fp: np.interp(x, xp, fp, *ends), [draw(shapes(max_ndim=2)), (knots,), (knots,)]


@register_strategy(domains=[np.sort])
def searchsorted(draw):
    side = draw(st.sampled_from(["left", "right"]))
    return lambda a, v: np.searchsorted(a, v, side), [draw(shapes(1, 1)), draw(shapes(max_ndim=2))]


@register_strategy()
def meshgrid(draw):
    options = {"sparse": draw(st.booleans()), "indexing": draw(st.sampled_from(["xy", "ij"]))}
    return lambda *xs: flatten_parts(np.meshgrid(*xs, **options)), [(n,) for n in draw(shapes(1))]


@register_strategy()
def trapezoid(draw):
    shape = draw(shapes(1))
    axis = draw(axis_of(shape))
    coordinates = draw(st.sampled_from([[(shape[axis],)], [shape], []]))
    return lambda *xs: np.trapezoid(*xs, dx=0.5, axis=axis), [shape, *coordinates]


@register_strategy(domains=[keep_values, lambda x: np.cumsum(abs(x) + 1)])
def gradient(draw):
    axis, order = draw(st.integers(0, 1)), draw(st.integers(1, 2))
    spacing = draw(st.sampled_from([(3 + axis,), ()]))
    return lambda f, x: np.gradient(f, x, axis=axis, edge_order=order), [(3, 4), spacing]


@register_strategy()
def convolve(draw):
    mode, lengths = draw(st.sampled_from(["full", "same", "valid"])), st.sampled_from([4, 3, 1, 2, 7])
    return lambda a, v: np.convolve(a, v, mode), [(draw(lengths),), (draw(lengths),)]


# Linear algebra. An increasing diagonal keeps matrices invertible and their eigenvalues distinct.


def draw_matrix_shape(draw, square=True):
    rows, columns = draw(st.sampled_from([3, 2, 1, 4])), draw(st.sampled_from([3, 2, 1, 4]))
    return (*draw(shapes(0, 1)), rows, rows if square else columns)


def add_diagonal(a, sign=1):
    rows, columns = a.shape[-2:]
    return a + (np.eye(rows, columns) * sign * 10 * np.arange(1, columns + 1)).astype(a.dtype)


@register_strategy()
def solve(draw):
    n, (stack_a, stack_b) = draw(AXIS_LENGTHS), draw(broadcastable_shapes(2, 2))
    b = draw(st.sampled_from([(*stack_b, n, draw(AXIS_LENGTHS)), (n,)]))
    return lambda a, b: np.linalg.solve(add_diagonal(a), b), [(*stack_a, n, n), b]


@register_for_each(np.linalg.inv, np.linalg.eigvalsh, np.linalg.svdvals)
def _(draw, function):
    return lambda a: function(add_diagonal(a)), [draw_matrix_shape(draw, function is not np.linalg.svdvals)]


@register_strategy()
def det(draw):
    return lambda a: np.linalg.det(add_diagonal(a, -1) / 10), [draw_matrix_shape(draw)]


@register_strategy("cofactors", dtypes=FLOATS)
def _(draw):
    def reference(a):
        return np.linalg.det(a)[..., None, None] * np.linalg.inv(a).mT

    shape = draw_matrix_shape(draw)
    return (
        lambda a: solvers.cofactors(add_diagonal(a) / 10),
        [shape],
        lambda a: reference(add_diagonal(a) / 10),
    )


@register_strategy()
def slogdet(draw):
    return lambda a: np.stack(np.linalg.slogdet(add_diagonal(a, -1))), [draw_matrix_shape(draw)]


@register_strategy()
def cholesky(draw):
    upper = draw(st.booleans())
    return lambda a: np.linalg.cholesky(add_diagonal(a), upper=upper), [draw_matrix_shape(draw)]


def normalize_signs(vectors):
    """Each column with the sign of its value on the diagonal, as LAPACK may give either."""
    return vectors * np.sign(np.diagonal(vectors, 0, -2, -1))[..., None, :]


@register_strategy()
def eigh(draw):
    triangle = draw(st.sampled_from("LU"))

    def function(a):
        result = np.linalg.eigh(add_diagonal(a), triangle)
        return flatten_parts([result.eigenvalues / 10, normalize_signs(result.eigenvectors)])

    return function, [draw_matrix_shape(draw)]


@register_strategy()
def svd(draw):
    shape, full = draw_matrix_shape(draw, square=False), draw(st.booleans())
    count = min(shape[-2:]) + (abs(shape[-1] - shape[-2]) == 1)  # one extra vector is not arbitrary

    def function(a):
        u, s, vh = np.linalg.svd(add_diagonal(a), full)
        u, v = u[..., :count], vh.mT[..., :count]
        rank = s.shape[-1]  # only products of a value's vectors are independent of LAPACK's choice of signs
        return flatten_parts([s / 10, u * u[..., :1, :], v * v[..., :1, :], u[..., :rank] @ v[..., :rank].mT])

    return function, [shape]


@register_strategy()
def qr(draw):
    return lambda a: flatten_parts(np.linalg.qr(add_diagonal(a) / 10)), [
        draw_matrix_shape(draw, square=False)
    ]


@register_strategy()
def lstsq(draw):
    shape = draw_matrix_shape(draw, square=False)[-2:]
    b = draw(st.sampled_from([shape[:1], (shape[0], 2)]))
    return lambda a, b: flatten_parts(np.linalg.lstsq(add_diagonal(a), b)[:2]), [shape, b]


def register_update(name, method, reference):
    def make_call(key):
        def update_array(x, values):
            result = x.copy()
            reference(result, key, values)
            return result

        shapes = [(3, 2), np.empty((3, 2))[key].shape]
        return lambda x, values: getattr(x.at[key], method)(values), shapes, update_array

    keys = st.sampled_from([[2, 0, 2], np.s_[::-1, 1], np.array([True, False, True])])
    register_entry(name, keys.map(make_call))


register_update("set", "set", operator.setitem)
register_update("add at", "add", np.add.at)
