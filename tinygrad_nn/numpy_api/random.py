"""Randomness: the library's default generator, and random numbers that compiled code can draw too."""

import copy
import itertools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from ..autograd.arrays import Array, Shape
from ..autograd.checks import require
from ..autograd.context import context
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.state import assign
from ..autograd.tensor_util import as_untracked

type Seed = int | np.random.Generator | np.random.RandomState | None
type Size = int | Sequence[int] | None

_GOLDEN_RATIO_INCREMENT = np.uint32(
    0x9E3779B9
)  # 2³² over the golden ratio, whose multiples spread out evenly

_default_generator: np.random.Generator | None = None
_default_process_id: int | None = None  # the process that created the default, unless `manual_seed` did
# Not an attribute, because copying a stream must not invalidate the compiled code that draws from it.
_copy_counters: WeakKeyDictionary[Random, Iterator[int]] = WeakKeyDictionary()


def manual_seed(seed: int) -> None:
    """Seed the generator that initial weights, dropout and shuffling use when they get no `rng`.

    >>> from tinygrad_nn import Dense
    >>> manual_seed(0); first = Dense(2, 2).weight.data
    >>> manual_seed(0); bool((Dense(2, 2).weight.data == first).all())
    True
    """
    global _default_generator, _default_process_id
    _report_side_effect()
    _default_generator, _default_process_id = np.random.default_rng(seed), None


def _report_side_effect(
    reason: str = "it changes the default random generator", hint: str = "Build layers outside the function."
) -> None:
    if context.tracer:
        context.tracer.abort_trace(reason, "")
    if context.monitor:
        context.monitor.refuse(reason, hint)


def get_generator(rng: Seed) -> np.random.Generator:
    """The generator for an `rng` argument: the default generator if `rng` is None."""
    global _default_generator, _default_process_id
    if rng is not None:
        return np.random.default_rng(rng)
    _report_side_effect()
    # A forked process would otherwise repeat the numbers of its parent and siblings.
    if _default_generator is None or _default_process_id not in (None, os.getpid()):
        _default_generator, _default_process_id = np.random.default_rng(), os.getpid()
    return _default_generator


def _mix_bits(bits: Value) -> Value:
    """MurmurHash3's finaliser: every bit of a uint32 affects every bit of the result."""
    bits = (bits ^ np.right_shift(bits, 16)) * 0x85EBCA6B
    bits = (bits ^ np.right_shift(bits, 13)) * 0xC2B2AE35
    return bits ^ np.right_shift(bits, 16)


class Random:
    """Random numbers that compile, from methods named as those of NumPy's `Generator`. They give Tensors.

    Each number is a hash of (seed, draw count, index). So both back ends draw the same numbers, and a row's
    numbers do not depend on the row count. A model that holds a `Random` is saved with its state.
    `copy.deepcopy` gives an independent stream, and `pickle` gives the same one.

    >>> noise = Random(0)
    >>> round(noise.normal(5, 2, size=10_000).mean().item())
    5
    >>> noise.integers(1, 7, size=(2, 3)).shape
    (2, 3)
    """

    def __init__(self, seed: Seed = None) -> None:
        self.seed = Tensor(get_generator(seed).integers(2**32), dtype=np.uint32)
        self.draws = Tensor(0, dtype=np.uint32)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A new stream, determined by this one's seed, its draw count and the count of its earlier copies."""
        _report_side_effect("it copies a Random", "Copy layers outside the function.")
        duplicate = memo[id(self)] = copy.copy(self)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        if id(copy_with_same_streams) in memo:
            return duplicate
        copy_index = next(_copy_counters.setdefault(self, itertools.count()))
        entropy = np.random.SeedSequence([self.seed.item(), self.draws.item(), copy_index])
        duplicate.seed = Tensor(entropy.generate_state(1)[0])
        return duplicate

    def random(self, size: Size = None, dtype: DTypeLike = np.float64) -> Tensor:
        """Uniform on [0, 1)."""
        return as_tensor(self._draw_uniform(_resolve_shape("random", size), dtype))

    def uniform(
        self, low: Value = 0.0, high: Value = 1.0, size: Size = None, dtype: DTypeLike = np.float64
    ) -> Tensor:
        """low + (high - low) · random(). Gradients reach `low` and `high`."""
        shape = _resolve_shape("uniform", size, low, high)
        width = np.subtract(np.multiply(high, 1.0), low)  # as floats, since integers could wrap around
        _require_argument((width >= 0) & (width < np.inf), "uniform", "finite bounds with low ≤ high")
        return _scale_and_shift(self._draw_uniform(shape, dtype), width, low)

    def normal(
        self, loc: Value = 0.0, scale: Value = 1.0, size: Size = None, dtype: DTypeLike = np.float64
    ) -> Tensor:
        """loc + scale · N(0, 1). Gradients reach `loc` and `scale`, as a variational autoencoder needs."""
        shape = _resolve_shape("normal", size, loc, scale)
        is_valid = np.greater_equal(scale, 0) | np.isnan(scale)  # a NaN is passed on, as NumPy does
        _require_argument(is_valid, "normal", "scale ≥ 0, as it is a standard deviation")
        # The Box–Muller transform: one coordinate of a point at a random distance and angle.
        radius = np.sqrt(-2 * np.log(1 - self._draw_uniform(shape, dtype)))
        angle = 2 * math.pi * self._draw_uniform(shape, dtype)
        return _scale_and_shift(radius * np.cos(angle), scale, loc)

    def integers(
        self,
        low: Value,
        high: Value = None,
        size: Size = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Tensor:
        """Integers in [low, high), or in [0, low) without `high`. `endpoint` includes the upper bound."""
        if high is None:
            low, high = 0, low
        shape = _resolve_shape("integers", size, low, high)
        low, high = as_tensor(low), as_tensor(high)
        if {low.dtype.kind, high.dtype.kind, np.dtype(dtype).kind} - {"i", "u"}:
            raise TypeError(
                "Random.integers: low, high and dtype must be integers of at most 64 bits, got "
                f"{low.dtype}, {high.dtype} and {np.dtype(dtype)}. For floats, use uniform."
            )
        _require_argument(low <= high if endpoint else low < high, "integers", "low < high")
        limits, max_value = np.iinfo(np.dtype(dtype).name), high if endpoint else high - 1
        _require_argument(
            (low >= limits.min) & (max_value <= limits.max), "integers", f"bounds that fit {limits.dtype}"
        )
        # Unsigned arithmetic wraps around, and the last cast undoes that.
        start = low.astype(np.uint64)
        count = max_value.astype(np.uint64) - start + 1
        _require_argument(count != 0, "integers", "fewer than 2⁶⁴ values to choose from")
        upper, lower = (as_tensor(self._draw_words(shape)).astype(np.uint64) for _ in range(2))
        samples: Tensor = (start + _multiply_high(count, upper, lower)).astype(dtype)
        return samples

    def bernoulli(self, shape: Size, probability: float) -> Tensor:
        """A new boolean mask, in which each value is true with the given probability."""
        shape = _resolve_shape("bernoulli", shape)
        rows, columns = _make_counters(shape)
        bits = _mix_bits(_mix_bits(self._next_key() ^ rows) + columns * _GOLDEN_RATIO_INCREMENT)
        mask = _get_high_bits(bits, 31) <= round(probability * 2**31) - 1
        return as_tensor(mask.reshape(shape))

    def permutation(self, x: Value, axis: int = 0) -> Tensor:
        """`x` shuffled along `axis`, or a shuffled `arange(x)` for an integer. Gradients reach `x`.

        >>> np.sort(Random(0).permutation(3))
        Tensor([0, 1, 2])
        """
        count, population = _resolve_population("permutation", x, axis)
        return _select_items(population, np.argsort(self.random(count)), axis)

    def choice(
        self, a: Value, size: Size = None, replace: bool = True, p: Value = None, axis: int = 0
    ) -> Tensor:
        """Samples of `a` along `axis`, or of `arange(a)` for an integer, with the probabilities `p`.

        >>> Random(0).choice([10, 20], size=3, p=[0, 1])
        Tensor([20, 20, 20])
        """
        count, population = _resolve_population("choice", a, axis)
        shape = _resolve_shape("choice", size)
        sample_count = math.prod(shape)
        if sample_count > count and not (replace and count):
            raise ValueError(
                f"Random.choice: cannot draw {sample_count} samples from {count} items with {replace=}."
            )
        if p is not None:
            p = _validate_probabilities(p, count)
        if not sample_count:
            indices = as_tensor(np.zeros(shape, np.int64))
        elif replace:
            indices = self.integers(count, size=shape) if p is None else _invert_cdf(p, self.random(shape))
        elif p is None:
            indices = self.permutation(count)[:sample_count].reshape(shape)
        else:
            requirement = f"at least {sample_count} nonzero entries in p with replace=False"
            _require_argument((p > 0).sum() >= sample_count, "choice", requirement)
            # The k largest perturbed log-probabilities are k successive draws without replacement.
            order = as_tensor(np.argsort(-np.log(p) - self._draw_gumbel(p.shape)))
            indices = order[:sample_count].reshape(shape)
        return _select_items(population, indices, axis)

    def categorical(self, logits: Value, axis: int = -1) -> Tensor:
        """An index along `axis` with the probabilities softmax(logits). A logit of -inf is never drawn.

        >>> Random(0).categorical([[0, -np.inf], [-np.inf, 0]])
        Tensor([0, 1])
        """
        scores = as_tensor(logits).detach().astype(np.float64)
        if not scores.ndim or not scores.shape[normalize_axis_index(axis, scores.ndim)]:
            raise ValueError(f"Random.categorical: logits of shape {scores.shape} has no class on {axis=}.")
        maximum = scores.max(axis, keepdims=True)
        _require_argument(np.isfinite(maximum), "categorical", "logits without NaN or +inf, and not all -inf")
        # The Gumbel-max trick. Without the shift, large logits would absorb the noise in rounding.
        indices: Tensor = (scores - maximum + self._draw_gumbel(scores.shape)).argmax(axis)
        return indices

    def _draw_gumbel(self, shape: Shape) -> Value:
        """Finite samples of the standard Gumbel distribution."""
        return -np.log(-np.log(np.maximum(self.random(shape), 2.0**-54)))

    def _next_key(self) -> Value:
        """A uint32 that is unique to this draw. Its shape is (1,), as NumPy warns on scalar overflow."""
        draws = as_untracked(self.draws).reshape(1)
        assign(self.draws, (draws + 1).reshape(()))
        return _mix_bits(_mix_bits(draws) + as_untracked(self.seed))

    def _draw_words(self, shape: Shape) -> Value:
        """A uint32 for each element. With two keys, no row is a copy of another, even after 10⁹ rows."""
        rows, columns = _make_counters(shape)
        row_hashes, column_hashes = (
            _mix_bits(self._next_key() ^ rows),
            _mix_bits(self._next_key() + columns * _GOLDEN_RATIO_INCREMENT),
        )
        return _mix_bits(row_hashes + column_hashes).reshape(shape)

    def _draw_uniform(self, shape: Shape, dtype: DTypeLike) -> Value:
        """Uniform on [0, 1), with as many random bits as `dtype` holds."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise TypeError(f"Random: dtype must be float32 or float64, got {np.dtype(dtype)}. Use .astype.")
        if np.dtype(dtype) == np.float32:
            return _get_high_bits(self._draw_words(shape), 24).astype(dtype) * 2.0**-24
        upper, lower = (
            _get_high_bits(self._draw_words(shape), 27),
            _get_high_bits(self._draw_words(shape), 26),
        )
        return upper.astype(dtype) * 2.0**-27 + lower.astype(dtype) * 2.0**-53


def copy_with_same_streams[Item](item: Item) -> Item:
    """A deep copy of `item` in which each `Random` continues as its original does."""
    return copy.deepcopy(item, {id(copy_with_same_streams): copy_with_same_streams})


def _resolve_shape(method: str, size: Size, *parameters: Value) -> Shape:
    """The shape to draw: `size`, or else that of the distribution's parameters."""
    parameter_shape = np.broadcast_shapes(*[np.shape(parameter) for parameter in parameters])
    if size is None:
        return parameter_shape
    try:
        shape = tuple(map(operator.index, size if isinstance(size, Sequence) else [size]))
        is_compatible = np.broadcast_shapes(shape, parameter_shape) == shape
    except TypeError, ValueError:
        is_compatible = False
    if not is_compatible:
        detail = (
            f" to which its parameters' shape {parameter_shape} broadcasts"
            if parameter_shape
            else ", such as 5 or (2, 3)"
        )
        raise ValueError(f"Random.{method}: size must be a shape of integers{detail}, got {size!r}.")
    if max(math.prod(shape[:1]), math.prod(shape[1:])) > 2**32:
        raise ValueError(
            f"Random.{method}: size must be at most 2³² rows of 2³² values, got {size}. Draw in chunks."
        )
    return shape


def _require_argument(condition: Value, method: str, requirement: str) -> None:
    require(condition, lambda: ValueError(f"Random.{method} requires {requirement}."))


def _resolve_population(method: str, items: Value, axis: int) -> tuple[int, Tensor | None]:
    """The item count, and the items. None represents `arange(count)`, which is never allocated."""
    population = as_tensor(items)
    if population.ndim:
        return population.shape[normalize_axis_index(axis, population.ndim)], population
    if population.dtype.kind not in "iu" or (count := operator.index(items)) < 0:
        raise ValueError(f"Random.{method}: expected an array or a non-negative integer, got {items!r}.")
    return count, None


def _select_items(population: Tensor | None, indices: Value, axis: int) -> Tensor:
    return as_tensor(indices if population is None else np.take(population, indices, axis))


def _validate_probabilities(p: Value, count: int) -> Tensor:
    """`p` as a float64 constant. The tolerance of its sum is NumPy's."""
    probabilities = as_tensor(p).detach()
    if probabilities.shape != (count,):
        raise ValueError(f"Random.choice: p must have shape ({count},), got {probabilities.shape}.")
    tolerance = math.sqrt(np.finfo(probabilities.dtype if probabilities.dtype.kind == "f" else float).eps)
    probabilities = probabilities.astype(np.float64)
    is_valid = (probabilities >= 0).all() & (abs(probabilities.sum() - 1) <= tolerance)
    _require_argument(is_valid, "choice", "p ≥ 0 with a sum of 1")
    return probabilities


def _invert_cdf(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """The index that each uniform sample selects, by binary search of the cumulative probabilities."""
    cdf, last_index = probabilities.cumsum(), len(probabilities) - 1
    thresholds, indices = uniform * cdf[-1], as_tensor(np.zeros(uniform.shape, np.int64))
    for bit in reversed(range(last_index.bit_length())):
        candidates = np.minimum(indices + 2**bit, last_index)
        indices = as_tensor(np.where(cdf[candidates - 1] <= thresholds, candidates, indices))
    return indices


def _make_counters(shape: Shape) -> tuple[Array, Array]:
    """The index of each row, and of each element within a row. Together they broadcast to `shape`."""
    rows = np.arange(math.prod(shape[:1]), dtype=np.uint32).reshape(shape[:1] + (1,) * len(shape[1:]))
    columns = np.arange(math.prod(shape[1:]), dtype=np.uint32).reshape((1, *shape[1:]))
    return rows, columns


def _get_high_bits(words: Value, bits: int) -> Value:
    """The highest `bits` bits of each word, as int32, which processors convert faster than uint32."""
    return np.right_shift(words, 32 - bits).astype(np.int32)


def _scale_and_shift(standard: Value, scale: Value, shift: Value) -> Tensor:
    samples = as_tensor(standard)
    result: Tensor = samples * as_tensor(scale).astype(samples.dtype) + as_tensor(shift).astype(samples.dtype)
    return result


def _multiply_high(count: Value, upper: Value, lower: Value) -> Value:
    """⌊count · (upper · 2³² + lower) / 2⁶⁴⌋, by long multiplication with digits of 32 bits."""
    count_upper, count_lower = np.right_shift(count, 32), count & 0xFFFFFFFF
    first = upper * count_lower + np.right_shift(lower * count_lower, 32)
    second = lower * count_upper + (first & 0xFFFFFFFF)
    return upper * count_upper + np.right_shift(first, 32) + np.right_shift(second, 32)
