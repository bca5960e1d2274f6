"""Turns columns into a network's features. Every statistic comes from that network's training samples."""

from typing import NamedTuple, Protocol

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from ...autograd.arrays import Array
from .folds import Samples
from .parsing import Column

_SOFT_CLIP_LIMIT = 4  # in standard deviations
_QUANTILE_KNOTS = np.linspace(0, 1, 5)
_SUPERVISED_KNOT_COUNT = 32  # for a column that has all the importance
_FULL_HEIGHT_SAMPLE_COUNT = 3000  # with fewer samples the ramps are lower, which favours smooth functions
_MIN_CATEGORY_COUNT = 5  # of rows, for a category to get an indicator
_MAX_CATEGORIES, _MAX_TOTAL_CATEGORIES = 128, 1024  # indicators of a column, and of the table
_MAX_TARGET_WIDTH = 16  # more classes are projected onto this many random directions
_TARGET_FOLD_COUNT, _TARGET_PRIOR_WEIGHT = 10, 10
_MAX_FOREST_SAMPLES = 4000
_CHANCE_GAIN = 3  # times the logarithm of the feature count and the variance of the node's targets


class Encoding(Protocol):
    def transform(self, column: Column) -> Array:
        """The features of each cell, with shape (rows, features)."""


class NumberEncoding(NamedTuple):
    """The standardised, softly clipped value z, and height · clip((z - a) / (b - a), 0, 1) for knots a, b."""

    median: float  # replaces a missing value
    mean: float
    scale: float
    knots: Array = np.zeros(0)
    height: float = 1.0

    @classmethod
    def fit(cls, numbers: Array) -> NumberEncoding | None:
        """None if `numbers` has fewer than two distinct finite values."""
        finite = numbers[np.isfinite(numbers)].clip(-1e300, 1e300)
        if len(distinct := np.unique(finite)) < 2:
            return None
        low, median, high = np.quantile(finite, [0.02, 0.5, 0.98])
        if low == high:
            low, high = distinct[[0, -1]]
        # A frequent sentinel, such as 1e30, is only one of the distinct values.
        first, third = np.quantile(distinct, [0.25, 0.75])
        low, high = np.clip([low, high], first - 20 * (third - first), third + 20 * (third - first))
        if low == high:
            low, high = first, third
        fractions = (finite.clip(low, high) - low) / (high - low)
        return cls(median, low + (high - low) * fractions.mean(), (high - low) * fractions.std())

    def transform(self, column: Column) -> Array:
        numbers = np.where(np.isnan(column.numbers), self.median, column.numbers)
        with np.errstate(over="ignore"):
            z = ((numbers - self.mean) / self.scale).clip(-1e6, 1e6)
        z = (z / np.sqrt(1 + (z / _SOFT_CLIP_LIMIT) ** 2)).astype(np.float32)[:, None]
        with np.errstate(over="ignore"):
            ramps = ((z - self.knots[:-1]) / np.diff(self.knots)).clip(0, 1)
        return np.hstack([z, self.height * ramps], dtype=np.float32)


class IndicatorEncoding(NamedTuple):
    """One-hot features for the frequent categories, and one for cells without a finite number."""

    keys: Array
    has_missing_indicator: bool

    @classmethod
    def fit(cls, column: Column, max_count: int) -> IndicatorEncoding:
        is_number = np.isfinite(column.numbers)
        keys, counts = np.unique(column.keys[~is_number | column.is_categorical], return_counts=True)
        is_frequent = counts >= min(_MIN_CATEGORY_COUNT, max(2, len(is_number) // 50))
        keys = keys[is_frequent][np.argsort(-counts[is_frequent], kind="stable")[:max_count]]
        return cls(keys, bool(is_number.any() and not is_number.all()))

    def transform(self, column: Column) -> Array:
        missing = [~np.isfinite(column.numbers)] if self.has_missing_indicator else []
        return np.column_stack([column.keys[:, None] == self.keys, *missing])


class TargetEncoding(NamedTuple):
    """The mean target of each repeated value, shrunk towards 0, which is also that of any other value.

    scikit-learn's `TargetEncoder` has no sample weights, and keeps an entry for each unique identifier.
    """

    keys: Array
    means: Array  # with a last row of zeros

    @classmethod
    def fit_transform(
        cls, column: Column, targets: Array, weights: Array, folds: Array
    ) -> tuple[TargetEncoding, Array]:
        """A row's own features come from the other `folds`, so that they do not contain its target."""
        keys, codes, counts = np.unique(column.keys, return_inverse=True, return_counts=True)
        is_repeated = counts > 1
        keys = keys[is_repeated]
        codes = np.where(is_repeated, np.cumsum(is_repeated) - 1, len(keys))[codes]
        shape = _TARGET_FOLD_COUNT, len(keys) + 1
        cells = np.ravel_multi_index((folds, codes), shape)
        terms = [weights, *(weights * targets.T)]
        sums = np.stack([np.bincount(cells, term, np.prod(shape)).reshape(shape) for term in terms], axis=-1)
        sums[:, -1] = 0
        totals = sums.sum(axis=0)
        means, other_means = (
            2 * part[..., 1:] / (part[..., :1] + _TARGET_PRIOR_WEIGHT) for part in (totals, totals - sums)
        )
        return cls(keys, means.astype(np.float32)), other_means[folds, codes].astype(np.float32)

    def transform(self, column: Column) -> Array:
        indices = np.searchsorted(self.keys, column.keys).clip(max=len(self.keys) - 1)
        return self.means[np.where(self.keys[indices] == column.keys, indices, -1)]


class TableEncoder(NamedTuple):
    encodings: list[tuple[int, Encoding]]  # each with the index of its column
    means: Array
    scales: Array

    def transform(self, columns: list[Column]) -> Array:
        blocks = [encoding.transform(columns[index]) for index, encoding in self.encodings]
        return self.scale_features(np.hstack(blocks, dtype=np.float32))

    def scale_features(self, features: Array) -> Array:
        features -= self.means
        features *= self.scales
        return features


def fit_encoder(samples: Samples, rng: np.random.Generator) -> tuple[TableEncoder, Array, Array]:
    """Return the encoder, the features of `samples`, and the column index of each feature."""
    columns, targets = samples.columns, _embed_targets(samples, rng)
    folds = rng.integers(_TARGET_FOLD_COUNT, size=len(targets))
    text_column_count = sum(column.is_categorical or np.isnan(column.numbers).all() for column in columns)
    max_category_count = int(np.clip(_MAX_TOTAL_CATEGORIES // max(text_column_count, 1), 8, _MAX_CATEGORIES))
    encodings: list[tuple[int, Encoding]] = []
    blocks: list[Array] = []
    for index, column in enumerate(columns):
        for encoding in NumberEncoding.fit(column.numbers), IndicatorEncoding.fit(column, max_category_count):
            if encoding is not None:
                encodings.append((index, encoding))
                blocks.append(encoding.transform(column))
        if _needs_target_encoding(column, targets.shape[1]):
            target_encoding, block = TargetEncoding.fit_transform(column, targets, samples.weights, folds)
            encodings.append((index, target_encoding))
            blocks.append(block)
    if not any(block.size for block in blocks):  # the forest and the network need at least one feature
        encodings[0] = 0, IndicatorEncoding(np.zeros(0, np.int64), has_missing_indicator=True)
        blocks[0] = encodings[0][1].transform(columns[0])

    # The forest needs no indicators of a column whose categories it can order by their target encoding.
    target_encoded = {index for index, encoding in encodings if isinstance(encoding, TargetEncoding)}
    forest_blocks = [
        block[:, :0] if isinstance(encoding, IndicatorEncoding) and index in target_encoded else block
        for (index, encoding), block in zip(encodings, blocks, strict=True)
    ]
    importances = np.full(len(columns), 0.1 / len(columns))  # no column is excluded
    height = min(1, (len(targets) / _FULL_HEIGHT_SAMPLE_COUNT) ** 0.75)
    for position, (thresholds, gains) in enumerate(
        _find_splits(forest_blocks, targets, samples.weights, rng)
    ):
        index, fitted = encodings[position]
        importances[index] += gains.sum()
        if isinstance(fitted, NumberEncoding):
            fitted = fitted._replace(knots=_choose_knots(blocks[position], thresholds, gains), height=height)
            encodings[position], blocks[position] = (index, fitted), fitted.transform(columns[index])

    column_indices = np.repeat([index for index, _ in encodings], [block.shape[1] for block in blocks])
    scales = np.sqrt(importances)
    scales *= scales.sum() / (scales**2).sum()  # 1 for columns of equal importance
    features = np.hstack(blocks, dtype=np.float32)
    means = features.mean(axis=0, dtype=float)
    scales = scales[column_indices] * (np.ptp(features, axis=0) > 0)  # a constant trains no weight
    encoder = TableEncoder(encodings, means.astype(np.float32), scales.astype(np.float32))
    return encoder, encoder.scale_features(features), column_indices


def _embed_targets(samples: Samples, rng: np.random.Generator) -> Array:
    """The targets as centred vectors whose mean squared length is 1."""
    class_count, targets = samples.class_count, samples.targets
    if class_count <= 2:
        vectors = targets[:, None].astype(float)
    elif class_count <= _MAX_TARGET_WIDTH:
        vectors = np.eye(class_count)[targets]
    else:
        vectors = rng.normal(size=(class_count, _MAX_TARGET_WIDTH))[targets]
    vectors -= np.average(vectors, axis=0, weights=samples.weights)
    return np.asarray(vectors / (np.sqrt(np.average((vectors**2).sum(axis=1), weights=samples.weights)) or 1))


def _needs_target_encoding(column: Column, target_width: int) -> bool:
    """True for categories, and for numbers with many repeated values, which may be codes of categories."""
    counts = np.unique(column.keys, return_counts=True)[1]
    if column.is_categorical or np.isnan(column.numbers).all():
        return bool((counts > 1).sum() > 2)
    frequent = counts[counts >= _MIN_CATEGORY_COUNT]
    return bool((counts > 1).sum() > 8 * max(2, target_width / 2) and frequent.sum() > 0.05 * counts.sum())


def _find_splits(
    blocks: list[Array], targets: Array, weights: Array, rng: np.random.Generator
) -> list[tuple[Array, Array]]:
    """For each block, the thresholds of a small random forest's splits, and their fractions of the gain."""
    block_indices = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    forest = RandomForestRegressor(
        8,
        max_features=int(min((len(block_indices) + 1) / 2, 5 * np.sqrt(len(block_indices)))),
        min_samples_leaf=5,
        max_leaf_nodes=48,
        max_samples=min(len(targets), _MAX_FOREST_SAMPLES),
        n_jobs=1,
        random_state=rng.integers(2**32),
    ).fit(np.hstack(blocks, dtype=np.float32), targets[:, 0] if targets.shape[1] == 1 else targets, weights)
    splits = []
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        errors = tree.impurity * tree.weighted_n_node_samples
        gains = errors - errors[tree.children_left] - errors[tree.children_right]
        # The best of many irrelevant features has a gain of about this much by chance.
        chance_gains = _CHANCE_GAIN * np.log(len(block_indices)) * tree.impurity
        gains = np.maximum(gains - chance_gains, gains / 8)
        splits.append(np.array([tree.feature, tree.threshold, gains])[:, (tree.feature >= 0) & (gains > 0)])
    features, thresholds, gains = np.hstack(splits)
    split_blocks, gains = block_indices[features.astype(int)], gains / gains.sum()
    return [(thresholds[split_blocks == index], gains[split_blocks == index]) for index in range(len(blocks))]


def _choose_knots(values: Array, thresholds: Array, gains: Array) -> Array:
    """Quartiles of `values`, and quantiles of `thresholds`, which are dense where the target has a step."""
    count = min(int(_SUPERVISED_KNOT_COUNT * np.sqrt(gains.sum())), 24)
    if not count:
        return np.zeros(0, np.float32)
    levels = (np.arange(count) + 0.5) / count
    supervised = np.quantile(thresholds, levels, weights=gains, method="inverted_cdf")
    quartiles = np.quantile(values, _QUANTILE_KNOTS, method="inverted_cdf")
    return np.unique(np.concatenate([quartiles, supervised], dtype=np.float32))
