"""The validation split for early stopping. Its samples stay held out across warm starts."""

import hashlib
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from ..autograd.arrays import Array
from ..training.data import Dataset
from .trainer import Data


class Holdout(NamedTuple):
    """Identifies held-out samples by content hash, so that reordering or adding samples changes nothing."""

    seed: int
    hashes: Array = np.zeros(0, np.uint64)

    def split(self, data: Data, fraction: float) -> tuple[Data, Data, Holdout]:
        """Return the training data, the validation data, and the `Holdout` for the next fit."""
        dataset = Dataset(data, "the data")
        target_count = math.ceil(fraction * dataset.sample_count)
        if not 2 <= target_count < dataset.sample_count:
            raise ValueError(
                f"validation_fraction={fraction} holds out {target_count} of {dataset.sample_count} samples. "
                "The validation set is too small below 2 samples, and the training set must not be empty. "
                "Change validation_fraction, or pass more samples."
            )
        is_held_out, hashes = self._find_held_out(data), self.hashes
        if is_held_out.all():
            raise ValueError(
                "an earlier fit held out all of these samples. To train on them, set early_stopping=False."
            )
        # Draw more samples only if necessary, since an earlier fit may have trained on them.
        if (held_out_count := int(is_held_out.sum())) < max(2, target_count / 2):
            candidates = np.flatnonzero(~is_held_out)
            pool = Dataset(_select_samples(data, candidates), "the data") if held_out_count else dataset
            rng = np.random.default_rng([self.seed, 0])
            _, selection = pool.split((target_count - held_out_count) / len(candidates), rng)
            indices = candidates[selection.indices]
            is_held_out[indices] = True
            hashes = np.append(hashes, _hash_samples(_select_samples(data, indices)))
        return (
            _select_samples(data, np.flatnonzero(~is_held_out)),
            _select_samples(data, np.flatnonzero(is_held_out)),
            Holdout(self.seed, hashes),
        )

    def _find_held_out(self, data: Data) -> Array:
        """A mask of the samples in `data` that an earlier fit held out."""
        is_held_out = np.zeros(data[0].shape[0], bool)
        if len(self.hashes):
            remaining = Counter(self.hashes.tolist())  # hold out as many duplicates as before
            for index, key in enumerate(_hash_samples(data).tolist()):
                if remaining[key]:
                    is_held_out[index] = True
                    remaining[key] -= 1
        return is_held_out


def _select_samples(data: Data, indices: Array) -> Data:
    return tuple(table[indices] for table in data)


def _hash_samples(data: Data) -> Array:
    X, target = data[:2]
    digests = []
    for index in range(X.shape[0]):
        if isinstance(X, np.ndarray):
            content = X[index].tobytes()
        else:
            entries = slice(X.indptr[index], X.indptr[index + 1])
            order = np.argsort(X.indices[entries])
            content = X.indices[entries][order].astype(np.int64).tobytes() + X.data[entries][order].tobytes()
        digests.append(hashlib.blake2b(content + target[index].tobytes(), digest_size=8).digest())
    return np.frombuffer(b"".join(digests), np.uint64)
