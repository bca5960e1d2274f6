"""Whatever Python a step runs, the default back end gives the eager result."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
import random
import types

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

import tinygrad_nn as nn
from tinygrad_nn import SGD, Tensor, train

DATA = (np.linspace(0, 1, 6),)
EPOCHS = 1000
call_count = 0
settings = types.ModuleType("settings")


def make_branching_cost(w):
    return lambda x: w * (2 if w > 0.5 else 1)


def make_data_reading_cost(w):
    return lambda x: w * w.data.tolist()


def make_closure_counter_cost(w):
    count = 0

    def cost(x):
        nonlocal count
        count += 1
        return w * (1 if count < 500 else 2)

    return cost


def make_global_counter_cost(w):
    global call_count
    call_count = 0

    def scale():
        global call_count
        call_count += 1
        return 1 if call_count < 500 else 2

    return lambda x: w * scale()


def make_module_counter_cost(w):
    settings.call_count = 0

    def cost(x):
        settings.call_count += 1
        return w * (1 if settings.call_count < 500 else 2)

    return cost


def make_attribute_counter_cost(w, on_class=False, slots=False):
    class Model:
        __slots__ = ("count",) if slots else ("__dict__",)

        def forward(self, x):
            owner = Model if on_class else self
            owner.count += 1
            return w * (1 if owner.count < 500 else 2)

    model = Model()
    (Model if on_class else model).count = 0
    return model.forward


def make_array_counter_cost(w):
    def cost(count, x):
        count += 1
        return w * (1 if count[0] < 500 else 2)

    return functools.partial(cost, np.zeros(1))


def make_appending_factory(container):
    def make_cost(w):
        log = container()
        return lambda x: log.append(0) or w * (1 if len(log) < 500 else 2)

    return make_cost


def make_sampling_factory(source):
    def make_cost(w):
        draw = source()
        return lambda x: w * (2 if draw() > 0.99 else 1)

    return make_cost


def make_global_rng_cost(w):
    np.random.seed(0)
    return lambda x: w * (2 if np.random.rand() > 0.99 else 1)


def make_new_dropout_cost(w):
    nn.manual_seed(0)
    return lambda x: nn.Dropout()(w * x).sum()


def make_boolean_mask_cost(w):
    return lambda x: (w * x)[x > w].sum()


def test_a_tensor_computed_outside_the_step_is_an_error():
    w = Tensor(1.0, requires_grad=True)
    stale = w * w
    with pytest.raises(RuntimeError, match="computed from parameters outside"):
        train(lambda x: stale + w, None, DATA, SGD([w]), backend="native")
    with pytest.raises(RuntimeError, match="forward pass"):
        train(lambda x: stale + w, None, DATA, SGD([w]), epochs=2)


@pytest.mark.parametrize(
    ("make_cost", "reason"),
    [
        (make_branching_cost, "reads a tensor's value"),
        (make_data_reading_cost, "reads a tensor's value"),
        (make_boolean_mask_cost, "reads a tensor's value"),
        (make_closure_counter_cost, "changes"),
        (make_global_counter_cost, "changes"),
        (make_module_counter_cost, "changes"),
        (make_attribute_counter_cost, "changes"),
        (functools.partial(make_attribute_counter_cost, on_class=True), "changes"),
        (functools.partial(make_attribute_counter_cost, slots=True), "changes"),
        (make_array_counter_cost, "changes"),
        (make_appending_factory(list), "changes"),
        (make_appending_factory(collections.deque), "changes"),
        (make_sampling_factory(lambda: np.random.default_rng(0).random), "changes"),
        (make_sampling_factory(lambda: random.Random(0).random), "changes"),
        (make_sampling_factory(lambda: itertools.count(0, 0.002).__next__), "changes"),
        (make_sampling_factory(lambda: (k / 500 for k in range(9999)).__next__), "changes"),
        (make_global_rng_cost, "changes"),
        (make_new_dropout_cost, "changes"),
    ],
)
def test_steps_that_cannot_be_compiled_run_eagerly(make_cost, reason):
    histories = []
    for backend in ("numpy", "auto"):
        w = Tensor(1.0, requires_grad=True)
        histories.append(train(make_cost(w), None, DATA, SGD([w], lr=0.001), epochs=EPOCHS, backend=backend))
    assert histories[1].loss == histories[0].loss
    assert histories[1].backend == "numpy"
    assert reason in histories[1].backend_reason
    w = Tensor(1.0, requires_grad=True)
    with pytest.raises(RuntimeError, match=reason):
        train(make_cost(w), None, DATA, SGD([w]), backend="native")
    assert w.item() == 1


CHANGES = {
    "a weight": lambda model, optimizer: setattr(model[0].weight, "data", np.ones((3, 1))),
    "a weight in place": lambda model, optimizer: model[0].weight.data.fill(1),
    "a frozen weight": lambda model, optimizer: model[2].bias.data.fill(1),
    "freezing": lambda model, optimizer: model[0].freeze(),
    "unfreezing": lambda model, optimizer: model[2].freeze(False),
    "an attribute": lambda model, optimizer: setattr(model[1], "p", 0.6),
    "the optimiser's state": lambda model, optimizer: setattr(
        optimizer, "state", {p: {"momentum_buffer": Tensor(np.ones_like(p.data))} for p in optimizer.params}
    ),
    "one state entry": lambda model, optimizer: optimizer.state[model[0].bias].update(
        momentum_buffer=Tensor(np.ones(3, "f4"))
    ),
    "an activation": lambda model, optimizer: setattr(model[0], "activation", nn.relu),
    "an array": lambda model, optimizer: model[3].args[0].fill(3),
    "momentum": lambda model, optimizer: setattr(optimizer, "momentum", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_callback_mutation_takes_effect(change):
    def train_losses(backend, is_changed):
        first, last = nn.Dense(1, 3, nn.tanh, rng=0), nn.Dense(3, 1, rng=1).freeze()
        model = nn.Sequential(
            first, nn.Dropout(0.2, rng=0), last, functools.partial(np.multiply, np.ones(1, "f4"))
        )
        optimizer = SGD(model.parameters(), lr=0.01, momentum=0.1)
        callbacks = [
            lambda history: is_changed and len(history.loss) == 3 and CHANGES[change](model, optimizer)
        ]
        data = DATA[0][:, None], DATA[0]
        return train(
            model, nn.MSELoss(), data, optimizer, epochs=6, callbacks=callbacks, backend=backend
        ).loss

    np.testing.assert_allclose(train_losses("native", True), train_losses("numpy", True), rtol=1e-5)
    assert not np.allclose(train_losses("numpy", True), train_losses("numpy", False), rtol=1e-4)


@pytest.mark.parametrize("attribute", ["steps", "lr"])
def test_cost_sees_current_optimiser_attributes(attribute):
    histories = []
    for backend in ("numpy", "auto"):
        w = Tensor(1.0, requires_grad=True)
        optimizer = SGD([w], lr=0.001)
        decay = [lambda history, optimizer=optimizer: setattr(optimizer, "lr", 0.999 * optimizer.lr)]

        def cost(x, w=w, optimizer=optimizer):
            return w * getattr(optimizer, attribute)

        histories.append(train(cost, None, DATA, optimizer, epochs=EPOCHS, callbacks=decay, backend=backend))
    assert histories[1].backend == "native"
    np.testing.assert_allclose(histories[1].loss, histories[0].loss, rtol=1e-11, atol=1e-11)


def test_in_place_update_runs_eagerly():
    class FirstOnly(nn.Optimizer):
        def update(self, param, grad, state):
            grad[1:] = 0
            return param - self.lr * grad, state

    w = Tensor([0.0, 0.0], requires_grad=True)
    history = train(lambda x: w.sum(), None, DATA, FirstOnly([w], 1), epochs=EPOCHS)
    assert "writes into an array" in history.backend_reason
    assert w.data.tolist() == [-EPOCHS, 0]


def test_auto_compiles_only_runs_that_amortise_it():
    w = Tensor(1.0, requires_grad=True)
    short, long = (train(lambda x: w * w, None, DATA, SGD([w]), epochs=epochs) for epochs in (20, 5000))
    assert (short.backend, long.backend) == ("numpy", "native")
    assert "break-even count" in short.backend_reason


def test_a_loop_of_short_calls_is_compiled_once_it_has_run_long():
    w = Tensor(1.0, requires_grad=True)
    optimizer = SGD([w], lr=0.0005)
    backends = [train(lambda x: w * w, None, DATA, optimizer, epochs=20).backend for _ in range(100)]
    assert (backends[0], backends[-1]) == ("numpy", "native")
    assert w.item() == pytest.approx(0.999**2000, rel=1e-10)
    assert train(lambda x: w * w, None, DATA, optimizer).backend == "numpy"  # tracing costs several steps


def test_a_model_that_changes_every_step_is_not_compiled_every_step():
    w, scale = Tensor(1.0, requires_grad=True), [1.0]
    anneal = [lambda history: scale.append(scale.pop() * 0.999)]
    history = train(lambda x: w * scale[0], None, DATA, SGD([w], lr=1), epochs=2000, callbacks=anneal)
    assert "callbacks" in history.backend_reason
    assert w.item() == pytest.approx(1 - (1 - 0.999**2000) / 0.001)


def test_a_long_unrolled_loop_is_not_compiled_for_a_short_run():
    class Euler(nn.Module):
        def __init__(self):
            self.derivative = nn.Dense(1, 1, nn.tanh, rng=0)

        def forward(self, x):
            for _ in range(1000):
                x = x + 0.001 * self.derivative(x)
            return x

    model, data = Euler(), (np.ones((2, 1)), np.ones(2))
    history = train(
        model, nn.MSELoss(), data, SGD(model.parameters()), epochs=10, callbacks=[lambda history: True]
    )
    assert "break-even count" in history.backend_reason


def test_unrelated_attributes_do_not_prevent_compilation(tmp_path):
    @dataclasses.dataclass
    class Settings:
        scale: float = 2.0

    class Net(nn.Module):
        def __init__(self, log):
            self.layers, self.settings, self.log, self.directory = (
                {"a": nn.Dense(1, 1)},
                Settings(),
                log,
                tmp_path,
            )
            self.rng, self.logger = np.random.default_rng(0), logging.getLogger("net")
            self.table, self.scaler = pd.DataFrame({"a": [1.0], "b": ["x"]}), StandardScaler().fit([[0], [1]])

        def forward(self, x):
            return np.tanh(self.layers["a"](x * self.scaler.scale_)) * self.settings.scale * math.pi

    with open(tmp_path / "log", "w") as log:
        model = Net(log)
        data = DATA[0][:, None], DATA[0]
        assert (
            train(model, nn.MSELoss(), data, SGD(model.parameters(), 0.01), epochs=2000).backend == "native"
        )


def test_a_stream_sees_the_current_weights(backend):
    w, seen = Tensor(0.0, requires_grad=True), []

    def batches():
        for _ in range(4):
            seen.append(w.item())
            yield DATA

    train(lambda x: -w, None, batches(), SGD([w], lr=1), backend=backend)
    assert seen == [0, 1, 2, 3]
