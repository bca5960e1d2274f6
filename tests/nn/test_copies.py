"""A deep copy of a layer has an independent random stream, and a pickle has the same one."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import Dropout, Sequential

X = np.ones((1, 4000), np.float32)


class Chain(nn.Module):
    def __init__(self):
        self.first, self.listed, self.named = Sequential(Dropout(rng=5)), [], {}

    def forward(self, x):
        for layer in [self.first, *self.listed, *self.named.values(), getattr(self, "last", np.positive)]:
            x = layer(x)
        return x


JOINS = {
    "attribute": lambda model, layer: setattr(model, "last", layer),
    "list": lambda model, layer: model.listed.append(layer),
    "dict": lambda model, layer: model.named.update(more=layer),
    "inner Sequential": lambda model, layer: model.first.layers.insert(0, layer),
}


def build_joined_model(join_method="list"):
    model = Chain()
    JOINS[join_method](model, copy.deepcopy(model.first[0]))
    return model


def assert_two_masks(output):
    assert (np.asarray(output) > 0).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("join_method", JOINS)
def test_a_copy_added_later_has_independent_masks(join_method, backend):
    model, eager = nn.jit(build_joined_model(join_method), backend=backend), build_joined_model(join_method)
    for _ in range(3):
        output = model(X)
        assert_two_masks(output)
        np.testing.assert_array_equal(output, eager(X))
    assert model.backend == backend


def test_a_pickle_keeps_the_streams():
    for model in (build_joined_model(), Sequential(Dropout(rng=1), Dropout(rng=1))):
        twin = pickle.loads(pickle.dumps(model))
        np.testing.assert_array_equal(nn.jit(twin, backend="native")(X), model(X))


def test_deep_copies_are_independent_and_reproducible_and_leave_the_original_unchanged():
    def draw_masks():
        original = Dropout(rng=5)
        first, second = copy.deepcopy(original), copy.deepcopy(original)
        return np.concatenate([layer(X).numpy() for layer in (original, first, second, copy.deepcopy(first))])

    masks = draw_masks()
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(4), atol=0.06)
    np.testing.assert_array_equal(masks, draw_masks())
    np.testing.assert_array_equal(masks[:1], Dropout(rng=5)(X))


def test_a_clone_by_scikit_learn_keeps_the_stream():
    layer = Dropout()
    clone = pytest.importorskip("sklearn.base").clone(layer, safe=False)
    np.testing.assert_array_equal(clone(X), layer(X))


@pytest.mark.filterwarnings("ignore:.*converged")
def test_seeded_fits_with_a_random_activation_are_equal():
    pytest.importorskip("sklearn")
    from tinygrad_nn.sklearn import MLPRegressor

    x = np.linspace(-1, 1, 16)[:, None]
    estimator = MLPRegressor(activation=Sequential(nn.relu, Dropout()), random_state=0, max_iter=2)
    np.testing.assert_array_equal(*[estimator.fit(x, x[:, 0]).predict(x) for _ in range(2)])


def test_a_deep_copy_keeps_a_shared_stream_shared():
    model = Sequential(Dropout(), Dropout())
    model[1].stream = model[0].stream
    twin = copy.deepcopy(model)
    assert twin[0].stream is twin[1].stream is not model[0].stream


def test_a_deep_copy_never_shares_a_trainable_parameter_through_a_function():
    block = nn.Dense(2, 2)
    model = Sequential(Sequential(lambda x: x + block(x)))
    with pytest.raises(TypeError, match=r"would share the parameter 0\.0\.block\.weight"):
        copy.deepcopy(model)
    assert copy.deepcopy(model, {id(block): block}).parameters()[0] is block.weight
    block.freeze()
    assert copy.deepcopy(model).parameters()[0] is block.weight


FORKING_PROGRAM = """
import multiprocessing
import tinygrad_nn as nn

def count_distinct_weights():
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    workers = [context.Process(target=lambda: queue.put(nn.Dense(1, 1).weight.item())) for _ in range(3)]
    for worker in workers:
        worker.start()
        worker.join()
    return len({queue.get() for _ in workers} | {nn.Dense(1, 1).weight.item()})

nn.Dense(1, 1)
print(count_distinct_weights())
nn.manual_seed(0)
print(count_distinct_weights())
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_draw_different_weights_unless_seeded():
    result = subprocess.run(
        [sys.executable, "-c", FORKING_PROGRAM], capture_output=True, check=True, timeout=60
    )
    assert result.stdout.split() == [b"4", b"1"]


def test_a_saved_file_has_the_new_seed(tmp_path):
    model, other = Sequential(Dropout(rng=5)), Sequential(Dropout(), Dropout())
    model.layers.append(copy.deepcopy(model[0]))
    nn.save(tmp_path / "model.safetensors", model)
    nn.load(tmp_path / "model.safetensors", other)
    assert_two_masks(other.train()(X))


def test_copies_called_by_a_function_have_independent_masks():
    first, w = Dropout(rng=5), nn.Tensor(1.0, requires_grad=True)
    second = copy.deepcopy(first)
    history = nn.train(lambda x: w * (second(first(x)) > 0).mean(), None, (X,), nn.SGD([w]))
    assert history.loss[0] == pytest.approx(0.25, abs=0.03)
