"""The training samples, and their split into validation folds that share no copy of a row."""

from typing import NamedTuple

import numpy as np

from ...autograd.arrays import Array
from .parsing import Column

FOLD_COUNT = 8
_MIN_CHANCE_COUNT = 0.1  # the expected count of a row from which its repeats are taken for coincidences


class Samples(NamedTuple):
    columns: list[Column]
    targets: Array  # class indices, or numbers
    weights: Array
    class_count: int  # 0 for regression

    def select_rows(self, indices: Array) -> Samples:
        columns = [column.select_rows(indices) for column in self.columns]
        return Samples(columns, self.targets[indices], self.weights[indices], self.class_count)


def merge_copies(samples: Samples) -> Samples:
    """Sort the rows, so that their order has no effect, and merge the copies of a row by adding weights.

    A copy in a validation fold would reward memorisation. In a table of few distinct values, however, equal
    rows are independent observations, and to hold out all of them would hide their combination of values.
    Rows therefore stay separate if they would recur with independent columns, or if their targets differ.
    """
    keys = np.array([column.keys for column in samples.columns])
    order = np.lexsort([samples.weights, samples.targets, *keys])
    samples, keys = samples.select_rows(order), keys[:, order]
    is_first = np.append(True, (keys[:, 1:] != keys[:, :-1]).any(axis=0))
    groups = np.cumsum(is_first) - 1
    has_conflict = np.bincount(groups, samples.targets != samples.targets[is_first][groups]) > 0
    log_expected_counts = np.full(len(order), np.log(len(order)))
    for column_keys in keys:
        _, codes, counts = np.unique(column_keys, return_inverse=True, return_counts=True)
        log_expected_counts += np.log(counts / len(order))[codes]
    starts = np.flatnonzero(
        is_first | has_conflict[groups] | (log_expected_counts >= np.log(_MIN_CHANCE_COUNT))
    )
    weights = np.add.reduceat(samples.weights, starts)
    return samples.select_rows(starts)._replace(weights=weights / weights.mean())


def make_folds(samples: Samples, count: int, rng: np.random.Generator) -> list[Array]:
    """The row indices of `count` validation folds, stratified by target. Every eight are a partition.

    The only sample of a class is never held out. A fold is empty if no sample can be held out.
    """
    targets, folds = samples.targets, list[Array]()
    candidates = np.arange(len(targets))
    if samples.class_count:
        candidates = candidates[np.bincount(targets)[targets] > 1]
    if len(candidates) < 2:
        return [candidates[:0]] * count
    fold_count = min(FOLD_COUNT, len(candidates))
    while len(folds) < count:
        shuffled = rng.permutation(candidates)
        order = shuffled[np.argsort(targets[shuffled], kind="stable")]
        folds += [order[start::fold_count] for start in range(fold_count)]
    return folds[:count]
