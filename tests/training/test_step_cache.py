import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_nn as nn
from tinygrad_nn import compiler

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(24, 3)), RNG.integers(0, 2, 24)


def make_trained_setup():
    model = nn.Sequential(
        nn.Dense(3, 4, nn.tanh, rng=0, dtype=np.float64), nn.Dense(4, 2, rng=1, dtype=np.float64), nn.softmax
    )
    loss, optimizer = nn.CrossEntropy(), nn.Adam(model.parameters(), lr=0.05)
    nn.train(model, loss, (X, Y), optimizer, backend="numpy")  # only later calls keep their compiled step
    return model, loss, optimizer


@pytest.fixture
def captures(monkeypatch):
    events = []
    monkeypatch.setattr(compiler.settings, "on_capture", lambda _: events.append(1))
    return events


def test_a_loop_of_calls_stops_tracing(captures):
    model, loss, optimizer = make_trained_setup()
    for _ in range(5):
        nn.train(model, loss, (X.copy(), Y.copy()), optimizer, batch_size=8, backend="native")
    assert len(captures) == 1


def test_calls_of_one_step_each_get_compiled():
    model, loss, optimizer = make_trained_setup()
    backends = [nn.train(model, loss, (X, Y), optimizer).backend for _ in range(200)]
    assert (backends[0], backends[-1]) == ("numpy", "native")


CHANGES = {
    "the data, in place": lambda model, loss, optimizer, x: np.multiply(x, 2, out=x),
    "a setting of the loss": lambda model, loss, optimizer, x: setattr(loss, "label_smoothing", 0.3),
    "a setting of the optimiser": lambda model, loss, optimizer, x: setattr(optimizer, "betas", (0.5, 0.5)),
    "an activation": lambda model, loss, optimizer, x: setattr(model[0], "activation", nn.relu),
    "a weight": lambda model, loss, optimizer, x: model[0].weight.data.fill(0.5),
    "a frozen layer": lambda model, loss, optimizer, x: model[0].freeze(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls_takes_effect(change):
    def train_losses(backend):
        (model, loss, optimizer), x = make_trained_setup(), X.copy()
        nn.train(model, loss, (x, Y), optimizer, epochs=3, backend=backend)
        change(model, loss, optimizer, x)
        return nn.train(model, loss, (x, Y), optimizer, epochs=3, backend=backend).loss

    assert_allclose(train_losses("native"), train_losses("numpy"), rtol=1e-10)


def test_a_model_frozen_between_calls_raises():
    model, loss, optimizer = make_trained_setup()
    nn.train(model, loss, (X, Y), optimizer, backend="native")
    model.freeze()
    with pytest.raises(ValueError, match=r"none of the optimiser's parameters|does not depend"):
        nn.train(model, loss, (X, Y), optimizer, backend="native")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_trains_independently(duplicate):
    model, loss, optimizer = original = make_trained_setup()
    nn.train(model, loss, (X, Y), optimizer, backend="native")
    runs = [
        nn.train(model, loss, (X, Y), optimizer, epochs=2, backend="native").loss
        for model, loss, optimizer in [duplicate(original), original]
    ]
    assert runs[0] == runs[1]


def test_neither_the_data_nor_the_optimiser_is_kept_alive():
    (model, loss, optimizer), x = make_trained_setup(), X.copy()
    nn.train(model, loss, (x, Y), optimizer, validation=(x, Y), epochs=3, backend="native")
    data, optimizer_ref = weakref.ref(x), weakref.ref(optimizer)
    del x
    gc.collect()
    assert data() is None
    del optimizer
    gc.collect()
    assert optimizer_ref() is None
