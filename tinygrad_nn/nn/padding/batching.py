"""`pad_sequences`, which makes one batch from sequences of different lengths."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...autograd.arrays import Array, as_numeric_array


def pad_sequences(sequences: Iterable[Any], value: float = 0) -> tuple[Array, Array]:
    """The sequences as one array of shape (batch, time, ...), with `value` after each, and their lengths.

    The dtype is that of the sequences, widened if it cannot hold `value`.

    >>> tokens, lengths = pad_sequences([[4, 7, 2], [9]])
    >>> tokens.tolist(), lengths.tolist()
    ([[4, 7, 2], [9, 0, 0]], [3, 1])
    """
    arrays = [
        as_numeric_array(sequence, f"pad_sequences: sequence {index}")
        for index, sequence in enumerate(sequences)
    ]
    if not arrays or any(array.ndim == 0 for array in arrays):
        raise ValueError("pad_sequences: expected one or more sequences, such as [[4, 7, 2], [9]].")
    fill = as_numeric_array(value, "pad_sequences: value")
    if fill.ndim:
        raise ValueError(f"pad_sequences: value must be one number, got shape {fill.shape}.")
    lengths = np.array([len(array) for array in arrays], np.int64)
    # An empty list has dtype float64 and no feature axes, so it determines neither.
    nonempty = {index: array for index, array in enumerate(arrays) if len(array)} or {0: arrays[0]}
    step_shape = next(iter(nonempty.values())).shape[1:]
    dtype = np.result_type(*{array.dtype for array in nonempty.values()})
    if isinstance(value, bool) and dtype.kind != "b":  # PyTorch's second argument is batch_first
        raise TypeError(
            f"pad_sequences: value must be a number, got {value}. The batch axis is always first."
        )
    with np.errstate(invalid="ignore"):  # from casting NaN to an integer
        if dtype.kind != "f" and fill.astype(dtype) != fill:
            dtype = np.result_type(dtype, fill)
    padded = np.full((len(arrays), lengths.max(), *step_shape), fill, dtype)
    for index, array in nonempty.items():
        if array.shape[1:] != step_shape:
            raise ValueError(
                f"pad_sequences: sequence {index} has shape {array.shape}, but the steps of the earlier ones "
                f"have shape {step_shape}. Only axis 0, which is time, may differ: transpose each "
                "(channels, length) signal."
            )
        padded[index, : len(array)] = array
    return padded, lengths
