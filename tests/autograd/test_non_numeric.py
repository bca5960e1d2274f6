"""Missing and non-numeric values are rejected, never converted to numbers."""

import decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygrad_nn import Dense, MSELoss, Tensor

TIMES = pd.to_datetime(["2020-01-01", None])
MASKED = np.ma.array([1.0, -999.0], mask=[False, True])
INVALID_INPUTS = {
    "times": (lambda: pd.DataFrame({"a": TIMES, "b": TIMES}), r"missing time \(NaT\) in row 1, column 'a'"),
    "times beside numbers": (lambda: pd.DataFrame({"a": [1, 2], "b": TIMES}), "time.*column 'b'"),
    "time zones": (lambda: pd.DataFrame({"a": [1, 2], "b": TIMES[::-1].tz_localize("UTC")}), "missing time"),
    "durations": (lambda: pd.DataFrame({"a": TIMES - TIMES, "b": TIMES - TIMES}), "missing time"),
    "NumPy's NaT": (lambda: [[1.5, np.datetime64("NaT", "ns")], [1, 2]], "missing time"),
    "a NaT that counts as an integer": (
        lambda: np.array([[1, np.timedelta64("NaT", "s")]] * 2, object),
        "NaT",
    ),
    "pandas' NaT": (lambda: [[1, pd.NaT], [1, 2]], "missing time"),
    "NA": (lambda: pd.DataFrame({"a": [1.5, 2], "b": pd.array([True, None], "boolean")}), "<NA> in row 1"),
    "None": (lambda: [[1, 2], [None, 3]], "None in row 1, column 0"),
    "masked": (lambda: np.ma.stack([MASKED, MASKED]), "masked cells"),
    "masked rows": (lambda: [np.ones(2), MASKED], "masked cells"),
    "a masked cell": (lambda: [(1, 2), tuple(MASKED)], "masked cells"),
    "a masked object": (lambda: np.array([[1, np.ma.masked]] * 2, object), "masked in row 0"),
    "complex": (lambda: np.array([[1, np.complex64(2j)]] * 2, object), "not a number"),
}


@pytest.mark.parametrize("name", INVALID_INPUTS)
def test_missing_value_is_rejected_at_every_entry_point(name):
    make_input, message = INVALID_INPUTS[name]
    zeros = Tensor(np.zeros((2, 2)))
    for convert in (Tensor, Dense(2, 1), Dense(2, 1).predict, zeros.__add__, lambda y: MSELoss()(zeros, y)):
        with pytest.raises((TypeError, ValueError), match=message):
            convert(make_input())


def test_other_numeric_types_are_accepted():
    assert Tensor([[decimal.Decimal("1.5"), True]]).tolist() == [[1.5, 1]]
    assert Tensor([np.ma.array([1, 2]), np.ma.array([3, 4], mask=False)]).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], [3]], r"item \[0\] has length 2, and item \[1\] has length 1"),
        ([[1, 2], 3], r"item \[1\] is a scalar"),
        ([np.ones((2, 2)), np.ones((2, 3))], r"item \[1\]\[0\] has length 3"),
        ([Tensor([1, 2]), Tensor([3])], r"item \[1\] has length 1"),
        (pd.Series([[1, 2], []]), r"item \[1\] has length 0"),
        (pd.Series([np.ones(2), np.ones(3)]), r"item \[1\] has length 3"),
    ],
)
def test_ragged_input_names_the_items_and_advises_padding(data, message):
    zeros = Tensor(np.zeros((2, 2)))
    for convert in (Tensor, Dense(2, 1), Dense(2, 1).predict, zeros.__add__, lambda y: MSELoss()(zeros, y)):
        with pytest.raises(ValueError, match=f"ragged.*{message}.*Pad"):
            convert(data)


@given(st.recursive(st.just(1.0), lambda children: st.lists(children, max_size=3), max_leaves=8))
def test_nested_list_is_reported_as_ragged_exactly_if_numpy_rejects_it(data):
    try:
        expected = np.array(data)
    except ValueError:
        with pytest.raises(ValueError, match="ragged"):
            Tensor(data)
    else:
        assert Tensor(data).shape == expected.shape


def test_series_of_equal_length_arrays_advises_stacking():
    with pytest.raises(TypeError, match=r"np\.stack"):
        Tensor(pd.Series([np.ones(2), np.ones(2)]))


def test_pyarrow_null_is_reported_with_its_column_name():
    table = pytest.importorskip("pyarrow").table({"age": [1.0, 2.0], "member": [True, None]})
    for data in (table, table.to_batches()[0]):
        with pytest.raises(TypeError, match="None in row 1, column 'member', which"):
            Tensor(data)
