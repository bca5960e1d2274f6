"""`predict` and validation equal the unchunked model, and use chunks where that is provably the same."""

import itertools
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tinygrad_nn as nn
from tinygrad_nn import SGD, Dense, Module, MSELoss, Sequential, Tensor, train
from tinygrad_nn.nn.batch_analysis import BatchAnalysis
from tinygrad_nn.nn.tables import split_into_chunks

ROW_COUNT = 9000  # two chunks of 4,096 rows and one of 808
X = np.random.default_rng(0).lognormal(size=(ROW_COUNT, 4)) * np.linspace(1, 2, ROW_COUNT)[:, None]
PER_ROW = np.linspace(0, 1, 20_000)[:, None]
MATRIX = np.random.default_rng(1).normal(size=(4, 4))

# Each maps (rows, 4) to (rows, 4).
PER_SAMPLE = {
    "dense": Dense(4, 4, np.tanh, dtype=np.float64, rng=0),
    "softmax": nn.softmax,
    "layer norm": nn.LayerNorm(4, dtype=np.float64),
    "columns": lambda x: x[:, [3, 0, 0, 1]] + np.cumsum(x[:, ::-1], 1),
    "batch last": lambda x: (MATRIX @ x.T).T,
    "argmax": lambda x: x + x.argmax(1)[:, None],
    "reshape by length": lambda x: x.reshape(len(x), 2, -1).swapaxes(1, 2).reshape(x.shape),
    "merged axes": lambda x: (x.reshape(-1, 2) @ MATRIX[:2, :2]).reshape(-1, 4),
    "uniform constant": lambda x: np.hstack([x[:, 1:], np.ones((len(x), 1))]) + np.ones_like(x),
    "slice past the end": lambda x: x[:1_000_000],
    "squeeze": lambda x: x - x[:, None].squeeze().mean(1)[:, None],
    "vmap": nn.vmap(lambda row: row / (1 + row @ row)),
    "grad": nn.grad(lambda x: np.sin(x).sum()),
}
MIXING = {
    "clip at mean + 3 std": lambda x: np.minimum(x, x.mean(0) + 3 * x.std(0)),
    "max": lambda x: x - x.max(),
    "argmax": lambda x: x + x.argmax(0),
    "cumsum": lambda x: np.cumsum(x, 0) / 1000,
    "reversed": lambda x: x[::-1],
    "roll by a chunk": lambda x: np.roll(x, 4096, 0),
    "first row": lambda x: x - x[0],
    "slice longer than a chunk": lambda x: x + x[:5000].sum(0) / 1000,
    "split": lambda x: np.concatenate([k * part for k, part in enumerate(np.split(x, [5000]), 1)]),
    "gather": lambda x: x[(x[:, 0] > 1).astype(int)],
    "reshape across rows": lambda x: x.T.reshape(-1, 4),
    "tile": lambda x: np.tile(x[:, :2], (2, 1)).reshape(-1, 4),
    "gram matrix": lambda x: x @ (x.T @ x) / 1e5,
    "sort": lambda x: np.sort(x, 0),
    "triangle": lambda x: np.triu(x, -5000),
    "row constant": lambda x: x + PER_ROW[: len(x)],
    "row numbers": lambda x: x + (np.arange(len(x)) > 4096)[:, None],
    "length": lambda x: x / len(x),
    "length as a tensor": lambda x: x / np.ones_like(x).sum(0),
    "branch on length": lambda x: -x if len(x) > 4096 else x,
    "branch on the last chunk": lambda x: -x if len(x) < 4096 else x,
    "column by length": lambda x: x + x[:, [int(len(x) > 4096)]] + x[:, int(len(x) > 4096), None],
    "branch on a value": lambda x: -x if x[0, 0] == X[0, 0] else x,
    "primitive": nn.primitive(lambda x: x - x.mean(0), None),
}


def is_chunked(model, *tables):
    slices = split_into_chunks(tables, tables[0].shape[0])
    assert len(slices) > 1
    return BatchAnalysis(model).is_per_sample(tables, slices)


def assert_predict_equals_call(model, *inputs):
    with nn.no_grad():
        expected = model.eval()(*inputs).numpy()
    assert_allclose(model.predict(*inputs), expected, rtol=1e-9, atol=1e-9, strict=True)


@pytest.mark.parametrize("name", PER_SAMPLE)
def test_per_sample_ops_are_chunked(name):
    assert is_chunked(Sequential(PER_SAMPLE[name]), X)


@pytest.mark.parametrize("name", MIXING)
def test_mixing_ops_get_the_whole_batch(name):
    assert not is_chunked(Sequential(MIXING[name]), X)
    assert_predict_equals_call(Sequential(MIXING[name]), X)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(list(PER_SAMPLE.values())), max_size=3),
    st.lists(st.sampled_from(list(MIXING.values())), max_size=1),
    st.sampled_from([4097, 4098, 4100, 5001, 8192, 8193, ROW_COUNT]),
    st.data(),
)
def test_predict_equals_the_model_for_random_models(per_sample, mixing, row_count, data):
    model = Sequential(*data.draw(st.permutations(per_sample + mixing)))
    assert_predict_equals_call(model, X[:row_count])
    assert mixing or is_chunked(model, X[:ROW_COUNT])


TOKENS, LENGTHS = np.ones((ROW_COUNT, 5), int), np.full(ROW_COUNT, 3)
SIGNALS, IMAGES = np.ones((ROW_COUNT, 2, 8)), np.ones((ROW_COUNT, 2, 6, 6))


@pytest.mark.parametrize(
    ("layers", "inputs"),
    [
        ([Dense(4, 3, nn.gelu), nn.BatchNorm(3), nn.Dropout(), nn.sigmoid, nn.log_softmax], [X]),
        ([Dense(4, 3, nn.relu), Dense(3, 1)], [sparse.csr_array(X)]),
        ([nn.Conv1d(2, 2, 3, padding="same"), nn.MaxPool1d(2, 1, 1), nn.AvgPool1d(2)], [SIGNALS]),
        ([nn.Conv2d(2, 2, 3, 2, 1), nn.MaxPool2d(2, 1, 1), nn.AvgPool2d(2), nn.Flatten()], [IMAGES]),
        ([nn.Embedding(3, 4, padding_idx=0), nn.RNN(4, 2), nn.GRU(2, 2, last=True)], [TOKENS]),
        ([nn.Embedding(3, 4), nn.LSTM(4, 2, 2, bidirectional=True, last=True)], [TOKENS, LENGTHS]),
        ([nn.Embedding(3, 4), nn.MultiheadAttention(4, 2, causal=True)], [TOKENS, LENGTHS]),
    ],
)
def test_built_in_layers_are_chunked(layers, inputs):
    assert is_chunked(Sequential(*layers), *inputs)


def test_a_model_is_chunked_after_compiled_training(backend):
    model = Sequential(Dense(4, 1))
    train(model, MSELoss(), (X[:8], X[:8, 0]), SGD(model.parameters(), 0.01), epochs=3, backend=backend)
    assert is_chunked(model, X)


def test_an_axis_as_long_as_a_chunk_is_not_the_batch_axis():
    x, weights = X[:, 0, None], np.linspace(0, 1, 4096)
    assert is_chunked(lambda x: (x * weights).sum(1), x)
    assert not is_chunked(lambda x: (x * weights).sum(0), x)


def test_a_slice_that_is_whole_for_every_chunk():
    assert_array_equal(Sequential(lambda x: x[:5000]).predict(X), X[:5000])


def test_an_output_without_a_batch_axis():
    assert_allclose(Sequential(np.sum).predict(X), X.sum())


def test_a_graph_network_gathers_from_all_nodes():
    neighbours = np.random.default_rng(0).integers(5000, size=(5000, 3))
    model = Sequential(lambda h: h[neighbours].mean(1))
    assert_allclose(model.predict(X[:5000]), X[neighbours].mean(1))


def test_side_effects_happen_once():
    calls, total, noise = itertools.count(1), Tensor(0.0), nn.Random(0)

    class Recorder(Module):
        def forward(self, x):
            self.activation = x
            return x

    def accumulate(x):
        total.data = total + 1
        return x

    recorder = Recorder()
    recorder.predict(X)
    assert_array_equal(recorder.activation.data, X)
    assert_array_equal(Sequential(lambda x: x * next(calls)).predict(X), X)
    Sequential(accumulate).predict(X)
    assert total.item() == 1
    noisy = Sequential(lambda x: x + noise.normal(size=4)).predict(X)
    assert_allclose(noisy, X + nn.Random(0).normal(size=4).data)


def test_the_cached_result_is_guarded_by_the_state_that_the_model_reads():
    class Centre(Module):
        axis = 1

        def forward(self, x):
            return x - x.mean(self.axis, keepdims=True)

    model = Sequential(Centre())
    for axis in (1, 0, 1):
        model[0].axis = axis
        assert_allclose(model.predict(X), X - X.mean(axis, keepdims=True))
    model.layers.append(MIXING["max"])
    assert_predict_equals_call(model, X)


def test_a_repeated_call_is_not_traced_again():
    analysis = BatchAnalysis(Sequential(Dense(4, 3), lambda x: x * 2))
    assert analysis.infer_output_shapes([X], 100) is analysis.infer_output_shapes([X], 100) == [(100, 3)]


def test_the_proof_allocates_no_activations():
    model = Sequential(nn.Conv2d(2, 64, 3), nn.MaxPool2d(2, 1, 1), lambda x: x.reshape(len(x), -1))
    tracemalloc.start()
    try:
        assert is_chunked(model, np.broadcast_to(1.0, (10**6, 2, 6, 6)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10**6 * 64 * 4 / 10


WEIGHT = Tensor(np.ones(4), requires_grad=True)
COSTS = {
    "mean": (lambda x: ((x @ WEIGHT) ** 2).mean(), True),
    "mean and penalty": (lambda x: (x * WEIGHT).sum() / len(x) / 2 + 0.1 * (WEIGHT**2).sum(), True),
    "built-in loss": (lambda x: MSELoss()(x @ WEIGHT, x[:, 0]), True),
    "weighted loss": (lambda x: MSELoss()(x @ WEIGHT, x[:, 0], x[:, 1], mean_weight=0.7), True),
    "sum": (lambda x: (x @ WEIGHT).sum(), False),
    "root mean square": (lambda x: np.sqrt(((x @ WEIGHT) ** 2).mean()), False),
    "variance": (lambda x: (x @ WEIGHT).var(), False),
    "product of means": (lambda x: (x @ WEIGHT).mean() * x.mean(), False),
    "ratio": (lambda x: (x @ WEIGHT).sum() / x.sum(), False),
    "penalty per row": (lambda x: ((x @ WEIGHT).sum() + (WEIGHT**2).sum()) / len(x), False),
    "max": (lambda x: (x @ WEIGHT).max(), False),
}


@pytest.mark.parametrize("name", COSTS)
def test_validation_without_a_loss_is_the_cost_of_the_whole_batch(name):
    cost, is_mean = COSTS[name]
    assert BatchAnalysis(cost).is_batch_mean([X], split_into_chunks([X], ROW_COUNT)) == is_mean
    history = train(cost, None, (X[:8],), SGD([WEIGHT], lr=0), validation=(X,))
    assert history.val_loss == [pytest.approx(cost(Tensor(X)).item(), rel=1e-12)]


def test_validation_with_a_loss_subclass_that_is_not_a_mean():
    class RootMeanSquare(MSELoss):
        def __call__(self, prediction, target):
            return np.sqrt(super().__call__(prediction, target))

    model, y = Dense(4, 1, dtype=np.float64), X[:, :1]
    history = train(model, RootMeanSquare(), (X[:8], y[:8]), SGD(model.parameters(), 0), validation=(X, y))
    assert history.val_loss == [pytest.approx(np.sqrt(np.mean((model(X).data - y) ** 2)), rel=1e-12)]


def test_validation_follows_a_callback_that_makes_the_model_mix_samples():
    model, y = Sequential(Dense(4, 1, dtype=np.float64)), X[:, :1]
    options = {"validation": (X, y), "epochs": 2, "callbacks": [lambda _: model.layers.append(MIXING["max"])]}
    history = train(model, MSELoss(), (X[:8], y[:8]), SGD(model.parameters(), 0), **options)
    assert history.val_loss[1] == pytest.approx(np.mean((model(X).data - y) ** 2), rel=1e-12)


@pytest.mark.parametrize("class_weight", [None, (1, 3)])
@pytest.mark.parametrize("is_traceable", [True, False])
def test_full_batch_training_with_weights_on_a_fixed_graph(rng, class_weight, is_traceable):
    adjacency, labels, weights = rng.random((50, 50)) / 50, rng.integers(2, size=50), rng.random(50)
    identity = np.positive if is_traceable else nn.primitive(np.positive, lambda g, out, x: g)
    model = Sequential(lambda h: adjacency @ h, Dense(4, 2, identity, dtype=np.float64))
    loss = nn.CrossEntropy(from_logits=True, class_weight=class_weight)
    expected = loss(model(X[:50]), labels, weights).item()
    history = train(model, loss, (X[:50], labels, weights), SGD(model.parameters(), 0.1), epochs=5)
    assert history.loss[0] == pytest.approx(expected) and history.loss[-1] < history.loss[0]


@pytest.mark.parametrize("layer", [np.positive, MIXING["max"]])
def test_validation_with_class_and_sample_weights(rng, layer):
    model = Sequential(layer, Dense(4, 2, dtype=np.float64))
    data = X, (X[:, 0] > 2).astype(int), rng.random(ROW_COUNT)
    loss = nn.CrossEntropy(from_logits=True, class_weight=(1, 3))
    history = train(model, loss, data, SGD(model.parameters(), 0), validation=data)
    expected = loss(model(X), *data[1:]).item()
    assert history.loss + history.val_loss == pytest.approx([expected] * 2)


def test_predict_sees_whole_steps_of_another_thread():
    class Difference(Module):
        def __init__(self):
            self.a, self.b = Tensor(0.0, requires_grad=True), Tensor(0.0, requires_grad=True)

        def forward(self, x):
            y = x + self.a
            time.sleep(0.001)  # lets the trainer run between the two reads
            return y - self.b

    model, x = Difference(), np.zeros((2, 1))
    optimizer = SGD(model.parameters(), lr=1)
    with ThreadPoolExecutor(1) as pool:
        options = {"epochs": 200, "backend": "numpy", "callbacks": [lambda _: time.sleep(0.0002)]}
        training = pool.submit(train, lambda x: model.a + model.b, None, (x,), optimizer, **options)
        outputs = [model.predict(x) for _ in range(30)]
        training.result()
    assert_array_equal(outputs, 0)
