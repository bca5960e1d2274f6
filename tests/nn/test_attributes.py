"""Assignments that would lose a parameter are errors, and so are idioms from other libraries."""

import dataclasses
import inspect
import pydoc

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import Dense, Module, Sequential, Tensor, migration_hints

REPLACED_PARAMETER_ERROR = r"is a parameter of \w+, and was replaced.*\.data"
COMPUTED_WEIGHT_ERROR = r"would never learn.*Tensor\(0.01 \* values, requires_grad=True\)"


def weight(shape=(2, 2)):
    return Tensor(np.ones(shape), requires_grad=True)


class AttributeContainer(Module):
    def __init__(self, make):
        self.held = make()


@pytest.mark.parametrize(
    "update",
    [
        lambda w: w - 0.1 * w.grad,
        nn.no_grad()(lambda w: w - 0.1 * w.grad),
        lambda w: (w - 0.1 * w.grad).detach(),
        lambda w: Tensor(w.data - 0.1 * w.grad),
        lambda w: w.data - 0.1 * w.grad,
        lambda w: w.tolist(),
        lambda w: weight().T,
        lambda w: 0.5,
    ],
)
def test_only_a_parameter_can_replace_a_parameter(update):
    layer = Dense(2, 2)
    layer(np.eye(2)).sum().backward()
    before = layer.weight
    with pytest.raises(TypeError, match=REPLACED_PARAMETER_ERROR):
        layer.weight = update(layer.weight)
    assert layer.parameters()[0] is before
    layer.weight, layer.bias = (new := weight()), None
    assert layer.parameters() == [new]


def test_a_forward_pass_cannot_replace_its_weight_in_training(backend):
    class Shrinking(Dense):
        def forward(self, x):
            self.weight = 0.9 * self.weight
            return super().forward(x)

    model = Shrinking(2, 2)
    with pytest.raises(TypeError, match=REPLACED_PARAMETER_ERROR):
        nn.train(model, nn.MSELoss(), (np.eye(2), np.eye(2)), nn.SGD(model.parameters()), backend=backend)


def test_the_argument_of_a_differentiated_function_may_replace_a_weight():
    layer = Dense(2, 1)

    def output(flat):
        layer.weight = flat.reshape(1, 2)
        return layer([3.0, 4.0]).sum()

    assert nn.grad(output)([0.0, 0.0]).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("make", "key"), [(lambda: [weight(), weight()], 1), (lambda: {"a": weight(), "b": weight()}, "b")]
)
@pytest.mark.parametrize("update", [lambda w: w - 1, lambda w: w.detach() - 1, lambda w: w.data - 1])
def test_a_replaced_parameter_in_a_container_is_detected(make, key, update, tmp_path):
    model = Sequential(AttributeContainer(make))
    changed = model[0].held.copy()
    changed[key] = update(changed[key])
    with pytest.raises(TypeError, match=f"held.{key} {REPLACED_PARAMETER_ERROR}"):
        model[0].held = changed
    model[0].held[key] -= 1
    assert len(model.parameters()) == 2
    model[0].held[key] = changed[key]
    for listing in (model.parameters, model.state_dict, lambda: nn.save(tmp_path / "w", model)):
        with pytest.raises(TypeError, match=f"held.{key} {REPLACED_PARAMETER_ERROR}"):
            listing()
    model[0].held[key] = weight()
    assert len(model.parameters()) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: weight() * 0.01,
        lambda: weight() / np.sqrt(2) - 0.5,
        lambda: weight((2, 3)).T,
        lambda: weight().astype(np.float32),
        lambda: (lambda w: w / np.linalg.norm(w))(weight()),
        lambda: [weight(), weight() * 0.01],
        lambda: {"first": (0.01 * weight(),)},
    ],
)
def test_a_weight_that_is_computed_from_a_parameter_is_rejected(make):
    with pytest.raises(TypeError, match=COMPUTED_WEIGHT_ERROR):
        AttributeContainer(make)
    with pytest.raises(TypeError, match=COMPUTED_WEIGHT_ERROR):
        Dense(1, 1).extra = make()


def test_a_computed_weight_is_rejected_through_a_local_variable_or_a_list():
    class Local(Module):
        def __init__(self):
            w = weight()
            self.W = w * 0.01

    class Appended(Dense):
        def __init__(self):
            super().__init__(1, 1)
            self.weights = []
            self.weights.append(weight() * 0.01)

    for kind in (Local, Appended):
        with pytest.raises(TypeError, match=COMPUTED_WEIGHT_ERROR):
            kind()


@pytest.mark.parametrize("frozen", [True, False])
def test_storing_activations_stays_valid(frozen):
    class Probe(Module):
        def __init__(self):
            self.layer, self.activations = Dense(2, 2), []
            self(np.eye(2))

        def forward(self, x):
            self.input, self.hidden = x, self.layer(x)
            self.activations.append(2 * x)
            return self.hidden

    model = Probe().freeze(frozen)
    x = weight(2)[None]
    model(x).sum().backward()
    assert model.hidden.grad.tolist() == [[1, 1]]
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_an_input_that_needs_a_gradient_may_be_kept_too():
    class ActivationRecorder(Dense):
        activations = ()

        def forward(self, x):
            self.h = x
            self.h = super().forward(self.h)
            self.seen, self.activations = x, [x]
            return self.h

    model, x = ActivationRecorder(2, 1), weight(2)
    model(x).backward()
    np.testing.assert_array_equal(x.grad, model.weight.data[0])
    model(Tensor([1.0, 2.0]))
    assert list(model.state_dict())[:2] == ["weight", "bias"] and len(model.parameters()) == 2


@pytest.mark.parametrize("method", ["forward", "encode", "__call__"])
def test_an_assignment_has_the_same_outcome_in_every_method(method):
    class Encoder(Dense):
        def forward(self, x):
            self.hidden = x
            self.hidden = Dense.forward(self, self.hidden)
            self.scaled = 2 * weight(2)
            return self.hidden

        encode = forward

    model, x = Encoder(2, 1), weight(2)
    for _ in range(2):
        model.zero_grad()
        getattr(model, method)(x).backward()
    np.testing.assert_array_equal(x.grad, 2 * model.weight.data[0])
    assert list(model.state_dict()) == ["weight", "bias"]


def test_a_parameter_is_protected_in_a_subclass_init_and_after_a_late_assignment():
    class Overwrites(Dense):
        def __init__(self):
            super().__init__(2, 2)
            self.weight = np.eye(2)

    with pytest.raises(TypeError, match=REPLACED_PARAMETER_ERROR):
        Overwrites()
    model = AttributeContainer(weight)
    model.extra = weight()
    with pytest.raises(TypeError, match=REPLACED_PARAMETER_ERROR):
        model.extra = model.extra - 1


def test_train_rejects_a_value_computed_from_a_parameter_in_init(backend):
    class Scale(Module):
        def __init__(self):
            self.log_scale = Tensor(0.0, requires_grad=True)
            self.scale = np.exp(self.log_scale)

        def forward(self, x):
            return self.scale * x

    model, x = Scale(), np.ones((4, 1))
    message = {"numpy": "in forward, not in __init__", "native": "computed from parameters outside"}[backend]
    with pytest.raises(RuntimeError, match=message):
        nn.train(model, nn.MSELoss(), (x, 3 * x), nn.SGD(model.parameters()), epochs=5, backend=backend)


def test_a_missing_return_raises(backend):
    class Silent(Dense):
        def forward(self, x):
            super().forward(x)

    model, x = Sequential(Silent(2, 2), Dense(2, 2)), np.eye(2)
    for call in (
        lambda: model.predict(x),
        lambda: nn.train(model, nn.MSELoss(), (x, x), nn.SGD(model.parameters()), backend=backend),
    ):
        with pytest.raises(TypeError, match=r"Silent\.forward returned None.*`return`"):
            call()
    with pytest.raises(TypeError, match="<lambda>, layer 0 of a Sequential, returned None"):
        Sequential(lambda x: None)(x)
    with pytest.raises(TypeError, match=r"is None.*`return`"):
        nn.MSELoss()(None, x)


@pytest.mark.parametrize(
    ("foreign_usage", "hint"),
    [
        (lambda: Dense(1, 1).fit, r"Dense has no \.fit.*train\(model, loss"),
        (lambda: Sequential().compile, r"train\(model, loss"),
        (lambda: Sequential().add, r"Sequential\(first"),
        (lambda: Sequential().summary, r"print\(model\)"),
        (lambda: Dense(1, 1).to, "CPU"),
        (lambda: Dense(1, 1).cuda, "CPU"),
        (lambda: nn.CrossEntropy().to, "CPU"),
        (lambda: nn.MSELoss().backward, r"loss\(prediction, target\)"),
    ],
)
def test_a_foreign_method_raises_with_a_migration_hint(foreign_usage, hint):
    with pytest.raises(AttributeError, match=hint):
        foreign_usage()


@pytest.mark.parametrize(
    ("foreign_usage", "hint"),
    [
        (lambda: Dense(4, input_shape=(2,)), r"Dense\(in_features, out_features\)"),
        (lambda: nn.Softmax(dim=1), "axis"),
        (lambda: nn.CrossEntropy(weight=[1, 2]), "class_weight="),
        (lambda: nn.CrossEntropy(ignore_index=0), "sample_weight of 0"),
    ],
)
def test_a_foreign_keyword_raises_with_a_migration_hint(foreign_usage, hint):
    with pytest.raises(TypeError, match=hint):
        foreign_usage()


def test_subclasses_may_define_names_that_have_hints():
    class ModelWithFit:
        def fit(self):
            return "fitted"

    @dataclasses.dataclass
    class CustomLayer(Module, ModelWithFit):
        device: str

        def compile(self):
            return "compiled"

    model = CustomLayer("mine")
    model.add = Dense(1, 1)
    assert (model.fit(), model.compile(), model.device) == ("fitted", "compiled", "mine")
    assert list(model.state_dict()) == ["add.weight", "add.bias"]
    assert not hasattr(model, "cuda") and "cuda" not in dir(model) and "fit" in dir(model)
    assert "in_features" in inspect.signature(Dense).parameters and "in_features" in pydoc.render_doc(Dense)


def test_a_foreign_import_raises_with_a_migration_hint(monkeypatch):
    monkeypatch.setattr(nn, "__getattr__", migration_hints.raise_missing_attribute, raising=False)
    with pytest.raises(ImportError, match=r"no Linear\. Use Dense"):
        from tinygrad_nn import Linear  # noqa: F401
    with pytest.raises(AttributeError, match=r"CrossEntropy\(from_logits=True\)"):
        nn.CrossEntropyLoss()
    assert not hasattr(nn, "Linear") and not hasattr(nn, "__wrapped__")
    with pytest.raises(ImportError, match="cannot import name 'nothing'"):
        from tinygrad_nn import nothing  # noqa: F401
