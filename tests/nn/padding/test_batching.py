import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygrad_nn import pad_sequences


@given(st.lists(st.lists(st.integers(-99, 99), max_size=5), min_size=1, max_size=4), st.integers(-9, 9))
def test_each_sequence_is_followed_by_the_value(sequences, value):
    padded, lengths = pad_sequences(iter(sequences), value)
    step_count = max(map(len, sequences))
    assert padded.tolist() == [row + [value] * (step_count - len(row)) for row in sequences]
    assert lengths.tolist() == [len(row) for row in sequences]
    assert padded.dtype == np.int64 or not step_count


@pytest.mark.parametrize(
    ("dtype", "value", "expected_dtype"),
    [
        ("f4", np.nan, "f4"),
        ("u1", 0, "u1"),
        ("u1", -1, "i8"),
        ("i4", 0.5, "f8"),
        ("i4", np.nan, "f8"),
        ("?", 0, "?"),
    ],
)
def test_dtype_is_widened_only_to_hold_the_value(dtype, value, expected_dtype):
    padded, _ = pad_sequences([[], np.ones((1, 2), dtype)], value)
    np.testing.assert_array_equal(padded, np.array([[[value] * 2], [[1, 1]]], expected_dtype), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "one or more sequences"),
        (([4, 7],), "one or more sequences"),
        (([np.ones((2, 3)), np.ones((2, 1))],), r"sequence 1 has shape \(2, 1\)"),
        (([[1], ["word"]],), "sequence 1"),
        (([[1]], [0, 0]), "value must be one number"),
    ],
)
def test_invalid_input_names_the_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pad_sequences(*arguments)
