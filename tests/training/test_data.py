import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_nn as nn
from tinygrad_nn.training.data import Dataset
from tinygrad_nn.training.sampler import BatchSampler

X = np.random.default_rng(0).integers(0, 3, (50, 4)).astype(np.float32)
Y = np.arange(50) % 3


def make_model_and_optimizer():
    model = nn.Sequential(nn.Dense(4, 5, nn.relu, rng=0), nn.Dense(5, 3, nn.softmax, rng=1))
    return model, nn.Adam(model.parameters())


def train_losses(data, backend, **options):
    model, optimizer = make_model_and_optimizer()
    return nn.train(model, nn.CrossEntropy(), data, optimizer, epochs=3, backend=backend, **options).loss


def make_values_strided(matrix):
    matrix.data = np.repeat(matrix.data, 2)[::2]
    return matrix


def replace_element(array, index, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[index] = value
    return array


@pytest.mark.parametrize(
    "data",
    [
        (pd.DataFrame(X), pd.Series(Y)),
        (pd.DataFrame(X).astype({0: "Int64", 1: "Float32", 2: "uint8"}), pd.DataFrame(Y)),
        (X.tolist(), Y.tolist()),
        (X.astype(">f8"), Y.astype(np.uint8)),
        (X.astype(object), Y.astype(float)),
        (X.astype(np.float16), Y),
        (X.view(np.matrix), Y),
        (nn.Tensor(X), nn.onehot(Y, 3)),
        (scipy.sparse.csr_matrix(X), Y),
        (make_values_strided(scipy.sparse.csr_array(X)), Y),
        (scipy.sparse.coo_array(X.astype(int)), scipy.sparse.csr_array(nn.onehot(Y, 3))),
    ],
)
def test_every_input_format_gives_the_same_losses(data):
    options = {"batch_size": 4, "rng": 0}
    is_half = isinstance(data[0], np.ndarray) and data[0].dtype == np.float16
    expected_error = "float16" if is_half else "reads a tensor" if scipy.sparse.issparse(data[1]) else None
    for backend in ("numpy", "native"):
        try:
            actual = train_losses(data, backend, **options)
        except RuntimeError as error:
            assert backend == "native" and expected_error and expected_error in str(error)
        else:
            assert backend == "numpy" or not expected_error
            np.testing.assert_allclose(actual, train_losses((X, Y), "numpy", **options), rtol=1e-5)


def test_stream_equals_unshuffled_batches(backend):
    batches = [(X[k : k + 16], Y[k : k + 16]) for k in range(0, 50, 16)]
    np.testing.assert_allclose(
        train_losses(batches, backend), train_losses((X, Y), "numpy", batch_size=16, shuffle=False), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X[:, :3], Y), {}, r"Dense\(4, 5, relu\).*\(5, 4\).*\(\d+, 3\)"),
        ((X.T, Y), {}, r"unequal row counts.*\.T"),
        ((X[:49], Y), {}, r"unequal row counts.*\(49, 4\), \(50,\)"),
        ((X[:0], Y[:0]), {}, "no rows"),
        ((X, replace_element(Y, 49, 3)), {"shuffle": False}, "label 3"),
        ((X, replace_element(Y, 40, -1)), {}, "label -1"),
        ((X, Y), {"validation": (X, replace_element(Y, 7, 9))}, "label 9"),
        ((X, np.array(["a", "b"] * 25)), {}, "text where numbers belong"),
        ((pd.DataFrame(X).assign(island="Dream"), Y), {}, "'Dream' in row 0, column 'island'"),
        ((replace_element(X, (31, 2), np.nan), Y), {}, "NaN.*row 31"),
        ((X, replace_element(Y, 5, np.inf, float)), {}, "infinity in row 5"),
        ((scipy.sparse.csr_array(replace_element(X, (31, 2), np.nan)), Y), {}, "NaN.*row 31, column 2"),
        ([X, Y], {"batch_size": None}, "tuple of arrays"),
        (X, {"batch_size": None}, "tuple of arrays"),
        (iter([(X, Y)]), {"batch_size": None}, "exhausted after one pass"),
        ([], {"batch_size": None}, "no batches"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"patience": 2}, "validation"),
        ((X, Y), {"validation": 1.5}, "fraction"),
    ],
)
def test_invalid_input_raises_and_changes_nothing(backend, data, options, message):
    model, optimizer = make_model_and_optimizer()
    before = model.state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        nn.train(
            model,
            nn.CrossEntropy(),
            data,
            optimizer,
            epochs=2,
            backend=backend,
            **{"batch_size": 8} | options,
        )
    assert all(np.array_equal(array, before[name]) for name, array in model.state_dict().items())
    assert optimizer.steps == 0


@given(st.lists(st.integers(2, 40), min_size=2, max_size=6), st.floats(0.05, 0.5), st.booleans())
def test_a_split_of_sorted_data_is_stratified(sizes, fraction, one_hot):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    dataset = Dataset((labels, nn.onehot(labels, len(sizes)) if one_hot else labels), "the data")
    training, validation = dataset.split(fraction, np.random.default_rng(0))
    assert sorted([*training.indices, *validation.indices]) == list(range(len(labels)))
    assert set(labels[training.indices]) == set(labels)
    expected_counts = np.array(sizes) * validation.sample_count / len(labels)
    assert abs(np.bincount(labels[validation.indices], minlength=len(sizes)) - expected_counts).max() <= 1
    assert abs(validation.sample_count - fraction * len(labels)) <= 1


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 3))
def test_each_epoch_visits_each_sample_once(sample_count, batch_size, epochs):
    batches = BatchSampler(
        Dataset((np.arange(sample_count),), "the data"), batch_size, rng=np.random.default_rng(0)
    ).sample_epochs(epochs)
    indices = np.concatenate([batches.get_batch(step)[0].data for step in range(len(batches.sizes))])
    assert (np.sort(indices.reshape(epochs, sample_count)) == np.arange(sample_count)).all()
    assert batches.sizes.max() <= batch_size


@pytest.mark.parametrize("options", [{"batch_size": 256, "validation": 0.1}, {"batch_size": None}])
def test_a_memory_mapped_set_is_not_copied(backend, options, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((20_000, 500), np.float32))
    x, model = np.load(tmp_path / "x.npy", mmap_mode="r"), nn.Dense(500, 1)
    tracemalloc.start()
    nn.train(
        model,
        nn.MSELoss(),
        (x, np.zeros(len(x))),
        nn.SGD(model.parameters(), 1e-4),
        backend=backend,
        **options,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3
