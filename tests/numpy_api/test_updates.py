"""Indexed updates and descending sorts, against NumPy and finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinygrad_nn import Tensor, gradcheck, jit, vmap

X = np.random.default_rng(0).normal(size=(3, 4))
KEYS = [1, np.s_[::-1, 1:3], np.s_[None, ..., -1], [2, 0, -1], np.s_[[0, 0], [1, 1]], np.s_[:0], X > 0, X > 9]
KEYS += [np.s_[:, X[0] > 0], np.s_[1:, X[0] > 0]]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(("method", "reference"), [("set", np.ndarray.__setitem__), ("add", np.add.at)])
def test_update_matches_numpy(key, method, reference):
    def update(x, values):
        return getattr(x.at[key], method)(values)

    for values in (np.array(2.0), np.random.default_rng(1).normal(size=X[key].shape)):
        expected = X.copy()
        reference(expected, key, values)
        np.testing.assert_allclose(update(Tensor(X), values).data, expected)
        assert gradcheck(lambda x, values: update(x, values) ** 2, X, values)


def test_computed_keys_compile_and_vectorize():
    def update(x, indices):
        x = x.at[x < 0].set(0).at[indices].set(x[:3]).at[indices].add(1).at[1:2].set(5)
        return np.sort(x.at[x == 5].add(2), descending=True)

    compiled, indices = jit(update, backend="native"), np.array([[0, 0, 3], [2, 3, 2], [3, 3, 3]])
    expected = [update(Tensor(x), index).data for x, index in zip(X, indices, strict=True)]
    np.testing.assert_allclose(vmap(update)(Tensor(X), Tensor(indices)).data, expected)
    for row in [0, 1, 2] * 2:
        np.testing.assert_allclose(compiled(Tensor(X[row]), Tensor(indices[row])).data, expected[row])
    assert compiled.backend == "native", compiled.backend_reason


@pytest.mark.parametrize("update_count", [128, 129, 3000])
def test_the_last_update_of_an_index_is_kept(update_count):
    rng, expected = np.random.default_rng(0), np.zeros(100)
    indices, values = rng.integers(-100, 100, update_count), rng.normal(size=update_count)
    compiled = jit(lambda x, indices, values: Tensor(x).at[indices].set(values), backend="native")
    result = compiled(expected, indices, values)
    expected[indices] = values
    np.testing.assert_array_equal(result.data, expected)
    assert ("callback" in compiled.explain()) == (update_count > 128)


def test_invalid_updates_raise():
    with pytest.raises(TypeError, match=r"t\.at\[key\]\.set"):
        Tensor(X)[0] = 1
    with pytest.raises(IndexError, match="out of range"):
        Tensor(X).at[[3]].set(1)
    with pytest.raises(ValueError, match="do not broadcast"):
        Tensor(X).at[0].set([1, 2])
    with pytest.raises(ValueError, match="true elements"):
        Tensor(X).at[X > 9].set([1, 2])
    with pytest.raises(TypeError, match="float values"):
        Tensor([1]).at[0].add(0.5)


@pytest.mark.parametrize("function", [np.sort, np.argsort])
def test_descending_sort_matches_numpy(function):
    x = np.array([1, np.nan, 3, 1, -np.inf])
    expected = function(x, descending=True, stable=True)
    np.testing.assert_array_equal(function(Tensor(x), descending=True).data, expected)


@settings(max_examples=30)
@given(
    st.integers(0, 2**32 - 1),
    st.lists(st.sampled_from([0.0, -0.0, np.nan, np.inf]), max_size=3),
    st.booleans(),
)
def test_argsort_of_a_long_axis_is_stable(seed, special_values, descending):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2, 1500))
    x[1, rng.choice(1500, len(special_values), replace=False)] = special_values
    expected = np.argsort(x, descending=descending, stable=True)
    np.testing.assert_array_equal(np.argsort(Tensor(x), descending=descending).data, expected)
