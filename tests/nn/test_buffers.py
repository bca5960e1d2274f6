"""Assignment updates a buffer, and state that cannot be saved is an error."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tinygrad_nn import SGD, Dense, Module, MSELoss, Sequential, Tensor, no_grad

X = np.random.default_rng(0).normal(3, 1, size=(8, 2))


class Center(Module):
    def __init__(self, make_state=Tensor):
        self.running_mean = make_state(np.zeros(2))

    def forward(self, x):
        if self.training:
            with no_grad():
                self.running_mean = 0.9 * self.running_mean + 0.1 * x.mean(0)
        return x - self.running_mean


@dataclasses.dataclass
class DataclassCenter(Module):
    running_mean: Tensor = dataclasses.field(default_factory=lambda: Tensor(np.zeros(2)))
    forward = Center.forward


BUILDERS = {
    "Tensor": Center,
    "computed Tensor": lambda: Center(lambda zeros: 2 * Tensor(zeros)),
    "dataclass": DataclassCenter,
    "deep copy": lambda: copy.deepcopy(Center()),
    "pickle": lambda: pickle.loads(pickle.dumps(Center())),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_running_statistics_compile_and_are_saved(kind, backend, tmp_path):
    model, fresh = (Sequential(BUILDERS[kind](), Dense(2, 2)) for _ in range(2))
    buffer = model[0].running_mean
    history = nn.train(model, MSELoss(), (X, X), SGD(model.parameters(), 0.01), epochs=5, backend=backend)
    assert history.backend == backend and model[0].running_mean is buffer
    assert_allclose(model.state_dict()["0.running_mean"], (1 - 0.9**5) * X.mean(0))
    nn.save(tmp_path / "model", model)
    nn.load(tmp_path / "model", fresh)
    assert_array_equal(fresh.predict(X), model.predict(X))


@pytest.mark.parametrize("value", [np.array([1, 2]), Tensor([1.0, 2.0]), Tensor([0.5, 1.0]) * 2])
def test_assignment_outside_a_call_updates_the_same_tensor(value):
    model = Center()
    buffer = model.running_mean
    model.running_mean = value
    model.running_mean += 1
    assert model.running_mean is buffer and buffer.tolist() == [2, 3] and buffer.dtype == np.float64
    assert np.asarray(value).tolist() == [1, 2]


def test_early_stopping_restores_a_buffer(backend):
    model = Sequential(Center(), lambda x: x + 0 * offset)
    offset = Tensor(0.0, requires_grad=True)
    options = {"epochs": 9, "patience": 2, "validation": (X, X), "backend": backend}
    history = nn.train(model, MSELoss(), (X, X), SGD([offset]), **options)
    assert len(history.val_loss) == 3  # centring moves the output away from the target
    assert_allclose(model[0].running_mean.data, 0.1 * X.mean(0))


class Delay(Module):
    """Returns each input two calls later."""

    def __init__(self):
        self.older, self.newer = Tensor(0.0), Tensor(0.0)

    def forward(self, x):
        result = self.older
        self.newer, self.older = x, self.newer
        return result


def test_a_forward_pass_keeps_the_old_value_that_it_read(backend):
    model = Delay()
    step = nn.jit(lambda x: model(x), backend=backend)
    assert [value.item() for value in [step(np.array(x)) for x in (1.0, 2.0, 3.0, 4.0)]] == [0, 0, 1, 2]
    assert model.state_dict() == {"older": 3, "newer": 4}


def test_the_states_of_a_time_loop_stay_distinct():
    class Accumulator(Module):
        def __init__(self):
            self.total = Tensor(np.zeros(2))

        def forward(self, x):
            self.total = self.total + x
            return self.total

    class Unrolled(Module):
        def __init__(self):
            self.cell = Accumulator()

        def forward(self, x):
            states = []
            for row in x:
                self.cell(row)
                states.append(self.cell.total)
            return np.stack(states)

    model = Unrolled()
    assert_allclose(model(X).numpy(), X.cumsum(0))
    assert_allclose(model.state_dict()["cell.total"], X.sum(0))
    cell = Accumulator()
    assert_allclose(nn.vmap(cell)(X).numpy(), X.cumsum(0))


def test_a_failed_call_and_functional_call_leave_the_buffer_unchanged():
    class Failing(Center):
        def forward(self, x):
            super().forward(x)
            raise ArithmeticError

    class Functional(Module):
        def forward(self, model):
            return nn.functional_call(model, {"running_mean": np.ones(2)}, X)

    failing, model = Failing(), Center()
    with pytest.raises(ArithmeticError):
        failing(X)
    assert_allclose(Functional()(model).numpy(), X - 0.9 - 0.1 * X.mean(0))
    assert not failing.state_dict()["running_mean"].any() and not model.state_dict()["running_mean"].any()


def test_assigning_the_buffer_of_another_module_shares_it():
    left, right = Center(), Center()
    right.running_mean = left.running_mean
    right(X)
    assert_allclose(left.running_mean.data, 0.1 * X.mean(0))


def test_one_tensor_under_two_names_is_not_updated_by_assignment():
    class Aliased(Module):
        def __init__(self):
            self.mean = self.variance = Tensor(0.0)

    with pytest.raises(ValueError, match="mean and variance of Aliased are one Tensor"):
        Aliased().mean = 1.0


@pytest.mark.parametrize("value", [Tensor([1.0, 2.0], requires_grad=True), Tensor(np.ones(3))])
def test_a_buffer_that_an_activation_replaced_is_an_error_from_state_dict(value):
    model = Sequential(Center())
    model[0].running_mean = activation = 2 * value
    assert model[0].running_mean is activation
    with pytest.raises(ValueError, match=r"buffer 0\.running_mean of Center was replaced.*no_grad"):
        model.state_dict()
    model[0].running_mean = np.ones(2)
    assert model.state_dict()["0.running_mean"].tolist() == [1, 1]


def test_a_kept_input_is_never_overwritten():
    model, first = Center(), Tensor(np.ones(3))
    model.running_mean = first
    model.running_mean = Tensor(np.zeros(3))
    assert first.tolist() == [1, 1, 1]


ARRAY_CHANGES = {
    "in place": (np.copy, lambda model: model.running_mean.fill(1)),
    "by an array": (np.copy, lambda model: model(X)),
    "by a Tensor": (np.copy, lambda model: model(Tensor(X))),
    "in a dict": (lambda zeros: {"mean": zeros}, lambda model: model.running_mean["mean"].fill(1)),
    "from a number": (lambda zeros: 0.0, lambda model: model(X)),
}


@pytest.mark.parametrize("kind", ARRAY_CHANGES)
def test_a_changed_array_is_an_error_from_state_dict_and_save(kind, tmp_path):
    make_state, change = ARRAY_CHANGES[kind]
    layer = Center(make_state)
    assert pickle.loads(pickle.dumps(layer)).state_dict() == {}
    change(layer)
    model = Sequential(layer)
    for call in (model.state_dict, lambda: nn.save(tmp_path / "model", model)):
        with pytest.raises(ValueError, match=r"array 0\.running_mean.* changed after __init__.*Tensor\("):
            call()


def test_a_model_with_a_changed_array_can_be_loaded_into(tmp_path):
    model = Sequential(Center(np.copy), Dense(2, 2))
    nn.save(tmp_path / "model", model)
    expected = model[1].weight.numpy()
    model[0].running_mean += 1
    model[1].weight.data = np.zeros((2, 2))
    nn.load(tmp_path / "model", model)
    assert_array_equal(model[1].weight.data, expected)


def test_the_init_of_a_parent_may_change_an_array():
    class Parent(Module):
        def __init__(self):
            self.layer = Center(np.copy)
            self.layer.running_mean += 1

    assert Parent().state_dict() == {}
