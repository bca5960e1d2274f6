"""`train` and `load` leave a model in eval mode, and a manual training loop must choose a mode."""

import copy
import pickle

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import SGD, BatchNorm, Dense, Dropout, Module, Sequential, Tensor

X = np.random.default_rng(0).normal(size=(6, 2))
EVAL_MODE_ERROR = r"left this model in eval mode.*model\.train\(\).*model\.eval\(\)"


class Jitter(Module):
    def forward(self, x):
        return np.stack([row * 2 if self.training else row for row in x])


def double_in_training(module, x):
    return x * 2 if module.training else x


class UsesHelper(Dense):
    def forward(self, x):
        return double_in_training(self, super().forward(x))


def build_with_closure():
    model = Sequential(Dense(2, 2), lambda x: double_in_training(model, x))
    return model


def as_sequences(x):
    return x[:, :, None]


MODELS = {
    "dropout first": lambda: Sequential(Dropout(), nn.Flatten(), Dense(2, 2)),
    "dropout last": lambda: Sequential(Dense(2, 2), Dropout()),
    "batch norm first": lambda: Sequential(BatchNorm(2, affine=False), Dense(2, 2)),
    "batch norm alone": lambda: BatchNorm(2),
    "GRU": lambda: Sequential(as_sequences, nn.GRU(1, 2, 2, dropout=0.5, last=True)),
    "LSTM": lambda: Sequential(as_sequences, nn.LSTM(1, 2, 2, dropout=0.5, last=True)),
    "a helper function": lambda: UsesHelper(2, 2),
    "a closure": build_with_closure,
    "a layer of one's own": lambda: Sequential(Jitter(), Dense(2, 2)),
}


def run_manual_step(function, optimizer):
    cost = nn.MSELoss()(function(X), X[::-1])
    optimizer.zero_grad()
    cost.backward()
    optimizer.step()


@pytest.fixture
def save_and_load(tmp_path):
    def round_trip_file(model):
        nn.save(tmp_path / "model.safetensors", model)
        nn.load(tmp_path / "model.safetensors", model)
        return model

    return round_trip_file


@pytest.mark.parametrize("choice", ["train", "eval"])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_raises_until_a_mode_is_chosen(name, choice, save_and_load):
    model = save_and_load(MODELS[name]())
    optimizer, before = SGD(model.parameters()), model.state_dict()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=EVAL_MODE_ERROR):
            run_manual_step(model, optimizer)
    np.testing.assert_equal(model.state_dict(), before)
    getattr(model, choice)()
    optimizer.step()
    run_manual_step(model, optimizer)
    assert optimizer.steps == 2


@pytest.mark.parametrize(
    "route",
    [
        lambda model: Sequential(*model, Dense(2, 2)),
        lambda model: model[:],
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_calling_the_layers_directly_also_raises(route, save_and_load):
    model = route(save_and_load(MODELS["dropout first"]()))
    with pytest.raises(RuntimeError, match=EVAL_MODE_ERROR):
        run_manual_step(model.forward, SGD(model.parameters()))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Sequential(Dense(2, 2), nn.LayerNorm(2)),
        lambda: Sequential(Dense(2, 2), Dropout(0)),
        lambda: Sequential(Dense(2, 2), BatchNorm(2).freeze()),
    ],
)
def test_a_model_that_the_mode_does_not_affect_needs_no_call(build, save_and_load):
    model = save_and_load(build())
    optimizer = SGD(model.parameters())
    assert not model.training
    run_manual_step(model, optimizer)
    assert optimizer.steps == 1


def test_a_custom_layer_that_ignores_the_mode_needs_no_call(save_and_load, backend):
    class Plain(Dense):
        def forward(self, x):
            return 2 * super().forward(x)

    model = save_and_load(Plain(2, 2))
    optimizer = SGD(model.parameters())
    nn.jit(run_manual_step, backend=backend)(model, optimizer)
    assert optimizer.steps == 1


def test_a_mode_read_in_a_helper_function_is_detected_after_train(backend):
    model = UsesHelper(2, 2)
    optimizer = SGD(model.parameters())
    nn.train(model, nn.MSELoss(), (X, X), optimizer, backend=backend)
    with pytest.raises(RuntimeError, match=EVAL_MODE_ERROR):
        nn.jit(run_manual_step, backend=backend)(model, optimizer)


def build_trained_model(backend):
    model = Sequential(Dropout(), Dense(2, 2), BatchNorm(2))
    nn.train(model, nn.MSELoss(), (X, X), SGD(model.parameters()), epochs=2, backend=backend)
    return model


def compute_jacobian(model):
    return (model.predict(np.eye(2)) - model.predict(np.zeros((1, 2)))).T


def test_saliency_after_training_needs_no_call(backend):
    model, x = build_trained_model(backend), Tensor(X, requires_grad=True)
    model(x)[:, 0].sum().backward()
    np.testing.assert_allclose(x.grad, np.tile(compute_jacobian(model)[0], (6, 1)), atol=1e-5)
    SGD([x], lr=1).step()  # as for an adversarial example
    np.testing.assert_allclose(x.data, X - x.grad)
    nn.train(model, nn.MSELoss(), (X, X), SGD(model.parameters()), backend=backend)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_teacher_and_a_critic_need_no_call(frozen, backend):
    teacher, student = build_trained_model(backend).freeze(frozen), Dense(2, 2)
    optimizer, before = SGD(student.parameters(), lr=0.3), teacher.state_dict()
    for _ in range(200):
        optimizer.zero_grad()
        (nn.MSELoss()(student(X), teacher(X)) + 0 * teacher(student(X)).sum()).backward()
        optimizer.step()
    np.testing.assert_allclose(student.weight.data, compute_jacobian(teacher), atol=1e-4)
    np.testing.assert_equal(teacher.state_dict(), before)


def test_a_model_with_a_reference_cycle_survives_pickling(save_and_load):
    model = MODELS["dropout last"]()
    model[1].parent = model
    twin = pickle.loads(pickle.dumps(save_and_load(model)))
    with pytest.raises(RuntimeError, match=EVAL_MODE_ERROR):
        run_manual_step(twin, SGD(twin.parameters()))


def update_by_operator(model):
    grads = nn.gradient(lambda: nn.MSELoss()(model(X), X), model.parameters())
    for p in model.parameters():
        p -= 0.1 * grads[p]


def update_by_data(model):
    model.zero_grad()
    nn.MSELoss()(model(X), X).backward()
    for p in model.parameters():
        p.data -= 0.1 * p.grad


def update_by_slice(model):
    model.zero_grad()
    nn.MSELoss()(model(X), X).backward()
    for p in model.parameters():
        p.data[...] = p.data - 0.1 * p.grad


@pytest.mark.parametrize("update", [update_by_operator, update_by_data, update_by_slice])
def test_a_manual_update_raises_until_a_mode_is_chosen(update, backend):
    model, step = build_trained_model("numpy"), nn.jit(update, backend=backend)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=EVAL_MODE_ERROR):
            step(model)
            model.state_dict()  # a write into the array of `.data` is detected by the next read
    for chosen in (build_trained_model("numpy").train(), build_trained_model("numpy").eval()):
        step(chosen)
        step(chosen)


def test_editing_weights_without_a_gradient_needs_no_call():
    model = build_trained_model("numpy")
    for p in model.parameters():
        p.data *= 0
        p += 1
    assert model[1].weight.data.tolist() == [[1, 1], [1, 1]]
