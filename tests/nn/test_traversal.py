"""A layer is a member of a model however the model reaches it."""

import dataclasses
import functools
import logging
import tempfile
import weakref
from collections import UserDict, deque, namedtuple
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tinygrad_nn import SGD, Dense, Module, MSELoss, Sequential, Tensor

X = np.random.default_rng(0).normal(size=(6, 2))
Pair = namedtuple("Pair", "layer other")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    layer: object


class Wrapper:
    __slots__ = ("_layer",)

    def __init__(self, layer):
        self._layer = layer

    def __call__(self, x):
        return self._layer(x)


class Lookup(Module):
    def __init__(self, container, get_layer):
        self.container, self.get_layer = container, get_layer

    def forward(self, x):
        return self.get_layer(self.container)(x)


def call_layer(layer, x):
    return layer(x)


def call_global(x):
    return global_layer(x)  # noqa: F821


def bind_global(layer):
    return FunctionType(call_global.__code__, {"__name__": __name__, "global_layer": layer})


def bind_module_attribute(layer):
    helpers = ModuleType("helpers")
    helpers.layer = layer
    return lambda x: helpers.layer(x)


def bind_in_forward(layer):
    class Closure(Module):
        def forward(self, x):
            return self.encode(x)

        def encode(self, x):
            return layer(x)

    return Closure()


def bind_in_jitted_forward(layer):
    class Jitted(Module):
        @nn.jit
        def forward(self, x):
            return layer(x)

    return Jitted()


def bind_class_attribute(layer):
    class Shared(Module):
        layers = (layer,)

        def forward(self, x):
            return self.layers[0](x)

    return Shared()


WRAPPERS = {
    "list": lambda f: Lookup([f], lambda items: items[0]),
    "dict": lambda f: Lookup({1: f}, lambda items: items[1]),
    "deque": lambda f: Lookup(deque([f]), lambda items: items[0]),
    "UserDict": lambda f: Lookup(UserDict(a=f), lambda items: items["a"]),
    "mapping proxy": lambda f: Lookup(MappingProxyType({"a": f}), lambda items: items["a"]),
    "named tuple": lambda f: Lookup(Pair(f, 0), lambda pair: pair.layer),
    "dataclass": lambda f: Lookup(Record(f), lambda record: record.layer),
    "namespace": lambda f: Lookup(SimpleNamespace(layer=f), lambda record: record.layer),
    "closure": lambda f: lambda x: x + f(x),
    "nested closure": lambda f: lambda x: sum(f(x) for _ in range(1)),
    "default": lambda f: lambda x, layer=f: layer(x),
    "keyword default": lambda f: lambda x, *, layer=f: layer(x),
    "global": bind_global,
    "module attribute": bind_module_attribute,
    "closure of forward": bind_in_forward,
    "closure of a jitted forward": bind_in_jitted_forward,
    "class attribute": bind_class_attribute,
    "partial": lambda f: functools.partial(call_layer, f),
    "bound method": lambda f: Sequential(f).forward,
    "object": Wrapper,
    "lru_cache": functools.lru_cache(maxsize=0),
    "jit": nn.jit,
    "vmap": lambda f: nn.vmap(lambda row: f(row[None])[0]),
    "shared": lambda f: Sequential(f, f),
    "shared with a closure": lambda f: Sequential(lambda x: f(x), f),
}


class Center(Module):
    def __init__(self):
        self.mean = Tensor(np.zeros(2, np.float32))

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        return x - self.mean


class ArrayCenter(Module):
    def __init__(self):
        self.mean = np.zeros(2)

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.numpy().mean(0)
        return x - self.mean


def build_loose_parameter():
    offset = Tensor(np.random.default_rng(nn.Random().seed.item()).normal(size=2), requires_grad=True)
    return lambda x: x + offset


LAYERS = {
    "Dense": lambda: Dense(2, 2, nn.tanh),
    "Dropout": nn.Dropout,
    "buffer": Center,
    "array": ArrayCenter,
    "parameter": build_loose_parameter,
}
SPECIFICATIONS = st.recursive(
    st.sampled_from(list(LAYERS)),
    lambda inner: st.tuples(st.sampled_from(list(WRAPPERS)), inner) | st.lists(inner, min_size=2, max_size=3),
    max_leaves=5,
)


def build_model(specification):
    if isinstance(specification, str):
        return LAYERS[specification]()
    if isinstance(specification, list):
        return Sequential(*map(build_model, specification))
    return WRAPPERS[specification[0]](build_model(specification[1]))


def train_and_reload(specification, backend):
    model, fresh = (Sequential(Dense(2, 2), build_model(specification)) for _ in range(2))
    # `train` warns of a trainable tensor that the optimiser lacks, and a warning fails the test.
    nn.train(model, MSELoss(), (X, X[::-1]), SGD(model.parameters(), 0.01), epochs=2, backend=backend)
    with tempfile.TemporaryDirectory() as directory:
        nn.save(f"{directory}/model", model)
        nn.load(f"{directory}/model", fresh)
    assert_array_equal(fresh.predict(X), model.predict(X))
    assert_array_equal(fresh.train()(X).numpy(), model.train()(X).numpy())


@pytest.mark.filterwarnings("ignore:jit cannot compile")  # a jitted layer whose input has a graph
@settings(max_examples=100)
@given(SPECIFICATIONS, st.sampled_from(list(WRAPPERS)))
@example(("closure", ("lru_cache", ("lru_cache", "Dense"))), "deque")
def test_a_random_model_is_saved_whole_or_rejected(inner, wrapper):
    if "'array'" in repr(inner):
        with pytest.raises(ValueError, match="changed after __init__"):
            train_and_reload((wrapper, inner), "numpy")
    else:
        train_and_reload((wrapper, inner), "numpy")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_layer_is_listed_once_and_printed(wrapper):
    layer = Dense(2, 2)
    model = Sequential(WRAPPERS[wrapper](layer))
    assert list(map(id, model.parameters())) == [id(layer.weight), id(layer.bias)]
    assert repr(model).endswith("# 6 parameters")
    model.eval()
    assert not layer.training


def test_indirect_members_train_and_reload_on_both_backends(backend):
    wrappers = ["closure", "global", "dataclass", "deque", "namespace", "partial", "vmap"]
    train_and_reload([*[(wrapper, "Dense") for wrapper in wrappers], ("closure", "buffer")], backend)


def test_an_alias_in_a_function_or_an_optimiser_adds_no_key():
    class Net(Module):
        def __init__(self):
            data = Tensor(X)
            self.function = lambda x: self.layer(x) + data
            self.layer = Dense(2, 2)
            self.optimizer = nn.Adam(self.parameters())

    assert list(Net().state_dict()) == ["layer.weight", "layer.bias"]


def test_a_member_is_named_after_the_attribute_that_holds_its_function():
    layer = Dense(2, 2, bias=False)
    model = Lookup([lambda x: layer(x)], lambda items: items[0])
    assert list(model.state_dict()) == ["container.0.layer.weight"]


def test_an_argument_a_weak_reference_and_a_read_setting_are_not_members():
    teacher = Sequential(Dense(2, 2), nn.Dropout()).eval()

    class Student(Dense):
        def forward(self, x, teacher):
            return super().forward(x) - teacher(x)

        def evaluate(self):
            return self(X, teacher)

    student, other = Student(2, 2), Dense(2, 2)
    student.reference, student.function = weakref.ref(teacher), lambda x: x * other.in_features
    assert list(student.train().state_dict()) == ["weight", "bias"] and not teacher.training
    assert_allclose(student.evaluate().data, X @ student.weight.data.T - teacher.predict(X), atol=1e-6)


def test_the_internals_of_a_logger_are_not_members():
    logger, handler = logging.Logger("example"), logging.NullHandler()
    handler.unrelated_model = Dense(1, 1)
    logger.addHandler(handler)
    assert Sequential(lambda x: logger.info("called") or np.pad(x, 1)).parameters() == []


def test_the_search_has_no_size_limit():
    table = {index: [index] for index in range(5000)} | {"layer": Dense(1, 1)}
    assert "0.table.layer.weight" in Sequential(lambda x: table["layer"](x)).state_dict()


def test_a_layer_only_in_a_set_is_an_error():
    model, layer = Module(), Dense(1, 1)
    model.layers = {layer}
    with pytest.raises(TypeError, match=r"is a Dense in a set.*list or a dict"):
        model.parameters()
    model.layer = layer
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
