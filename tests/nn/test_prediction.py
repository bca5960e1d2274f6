import gc
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import tinygrad_nn as nn
from tinygrad_nn import Dense, Module, Sequential, relu


def test_predict_uses_eval_mode_and_leaves_the_model_unchanged(rng):
    model, x = Sequential(Dense(3, 4), nn.BatchNorm(4), nn.Dropout()), rng.normal(size=(5, 3))
    before, out = model.state_dict(), model.predict(x)
    assert type(out) is np.ndarray and model.training
    np.testing.assert_equal(model.state_dict(), before)
    with pytest.raises(ValueError, match="Dense"):
        model.predict(x.T)
    assert model[2].training
    np.testing.assert_array_equal(out, model.eval()(x).data)


def test_a_prediction_shares_no_memory_with_the_input():
    x = np.ones((2, 2))
    nn.Flatten().predict(x)[:] = 0
    assert x.all() and x.flags.writeable


def test_many_rows_pass_in_order_and_in_bounded_memory(rng):
    model, x = Sequential(Dense(2, 200, relu), Dense(200, 1)), rng.normal(size=(100_001, 2))
    tracemalloc.start()
    try:
        out, peak = model.predict(x), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(x) * 200 * 4 / 4  # a quarter of one hidden layer's activations
    np.testing.assert_allclose(out[::1000], model(x[::1000]).data, atol=1e-5)


def test_several_inputs_stay_aligned():
    class Difference(Module):
        def forward(self, x, b):
            return x - b

    a, model = np.arange(10_000.0)[:, None], Difference()
    for out in (model.predict(2 * a, a), model.predict((2 * a, a)), model.predict(2 * a, b=a)):
        np.testing.assert_array_equal(out, a)
    with pytest.raises(ValueError, match="unequal row counts"):
        model.predict(a, a[1:])


def test_sparse_rows_are_never_made_dense():
    rows, width = 10_000, 10**6
    x = sparse.csr_array((np.ones(rows), np.arange(rows) * 100, np.arange(rows + 1)), (rows, width))
    layer = Dense(width, 1)
    np.testing.assert_array_equal(layer.predict(x), layer.weight.data.T[::100])
    with pytest.raises(TypeError, match="Make Dense the first layer"):
        Sequential(nn.Dropout(), layer).predict(x)


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (Dense(3, 2), (3,), (2,)),
        (Sequential(Dense(3, 2), nn.BatchNorm(2), nn.LayerNorm(2), nn.softmax), (0, 3), (0, 2)),
        (Sequential(nn.Conv2d(1, 2, 2, padding=1), nn.MaxPool2d(2), nn.Flatten()), (0, 1, 3, 3), (0, 8)),
        (Sequential(nn.Embedding(3, 2), nn.LSTM(2, 4)), (0, 5), (0, 5, 4)),
    ],
)
def test_one_sample_or_none(model, shape, expected):
    assert model.predict(np.ones(shape)).shape == expected


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1, 2], [3, np.nan]], "NaN.* in row 1, column 1"),
        (np.pad([[np.inf, 0]], [(200_000, 0), (0, 0)]), "infinity in row 200000, column 0"),
        (sparse.csr_array([[1, 0], [0, 0], [0, np.nan]]), "NaN.* in row 2, column 1"),
        (pd.DataFrame({"age": [1, 2], "mass": [3, None]}), "row 1, column 'mass'"),
        (pd.DataFrame({"age": [1, 2], "mass": pd.array([3, None], "Int64")}), "row 1, column 'mass'"),
        (pd.DataFrame({"age": [1, 2], "island": ["Dream", "Biscoe"]}), "'Dream' in row 0, column 'island'"),
        (3.0, "single number"),
    ],
)
def test_invalid_values_are_reported_with_their_index(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Dense(2, 1).predict(x)


def test_predict_needs_one_output():
    with pytest.raises(TypeError, match="one output"):
        Sequential(lambda x: (x, x)).predict(np.ones((2, 2)))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("validation_row_count", [None, 9000])  # 9,000 rows need a proof for chunking
def test_a_trained_model_is_freed_without_the_garbage_collector(is_weighted, validation_row_count):
    x, y = np.ones((9000, 2)), np.arange(9000) % 2
    loss = nn.BCELoss(class_weight=(1, 2) if is_weighted else None)
    model = nn.Sequential(nn.Dense(2, 1), nn.sigmoid)
    reference = weakref.ref(model)
    gc.disable()
    try:
        validation = validation_row_count and (x, y)
        nn.train(
            model, loss, (x[:8], y[:8]), nn.SGD(model.parameters()), validation=validation, backend="numpy"
        )
        del model
        assert reference() is None
    finally:
        gc.enable()
