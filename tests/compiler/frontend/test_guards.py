"""Compiled code is never stale: what a function reads is guarded, or it disables compilation."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import random
import re
import sys
import threading
import time
import types
import typing
import weakref

import numpy as np
import pytest
import scipy.sparse

import tinygrad_nn as nn
from tinygrad_nn import SGD, Tensor, compiler, jit, train

pytestmark = pytest.mark.filterwarnings("ignore:jit cannot compile")
ROWS = np.ones((4, 1))
beta = 0.0


def access_attribute(owner):
    owner.beta = 0.0
    return lambda: owner.beta, lambda value: setattr(owner, "beta", value)


def access_item(owner, key):
    return lambda: owner[key], lambda value: operator.setitem(owner, key, value)


def access_nested_module():
    owner = types.SimpleNamespace(cfg=types.ModuleType("cfg"))
    owner.cfg.beta = 0.0
    return lambda: owner.cfg.beta, lambda value: setattr(owner.cfg, "beta", value)


def access_local_import():
    module = sys.modules["some_settings"] = types.ModuleType("some_settings")
    module.beta = 0.0

    def read():
        from some_settings import beta

        return beta

    return read, lambda value: setattr(module, "beta", value)


def access_global():
    globals()["beta"] = 0.0
    return lambda: beta, lambda value: globals().update(beta=value)


def access_closure_cell():
    value = 0.0

    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


def access_default_argument():
    def read(value=0.0):
        return value

    return read, lambda value: setattr(read, "__defaults__", (value,))


def access_inherited_class_attribute():
    base = type("Base", (), {"beta": 0.0})
    owner = type("Child", (base,), {})()
    return lambda: owner.beta, lambda value: setattr(base, "beta", value)


def access_shadowed_class_attribute():
    owner = type("Settings", (), {"beta": 0.0})()
    return lambda: owner.beta, lambda value: setattr(owner, "beta", value)


def access_property():
    owner = type("Settings", (), {"_raw": 0.0, "beta": property(lambda self: self._raw)})()
    return lambda: owner.beta, lambda value: setattr(owner, "_raw", value)


def access_replaced_method():
    cls = type("Settings", (), {"__call__": lambda self: 0.0})
    return cls(), lambda value: setattr(cls, "__call__", lambda self: value)


def access_computed_name():
    owner, parts = type("Settings", (), {})(), ["be", "ta"]
    owner.beta = 0.0
    return lambda: getattr(owner, "".join(parts)), lambda value: setattr(owner, "beta", value)


def access_late_attribute():
    owner = type("Settings", (), {})()
    return lambda: getattr(owner, "beta", 0.0), lambda value: setattr(owner, "beta", value)


def access_getattr_hook():
    store = {"beta": 0.0}
    owner = type("Settings", (), {"__getattr__": lambda self, name: store[name]})()
    return lambda: owner.beta, lambda value: store.update(beta=value)


def access_bound_builtin():
    store = {"beta": 0.0}
    return functools.partial(store.get, "beta"), lambda value: store.update(beta=value)


def access_set():
    members = set()
    return lambda: float("on" in members), lambda value: members.add("on")


def access_tensor():
    value = Tensor(0.0) * 1
    return lambda: value, lambda new: value.data.fill(new)


def access_requires_grad():
    unused = Tensor(0.0)
    return lambda: float(unused.requires_grad), lambda value: setattr(unused, "requires_grad", True)


def access_missing_gradient():
    unused = Tensor(0.0, requires_grad=True)
    return lambda: float(unused.grad is not None), lambda value: setattr(unused, "grad", np.ones(()))


def access_context_variable():
    variable = contextvars.ContextVar("beta", default=0.0)
    return lambda: variable.get(), variable.set


def access_weak_reference():
    owner = type("Settings", (), {"beta": 0.0})()
    reference = weakref.ref(owner)
    return lambda: reference().beta, lambda value: setattr(owner, "beta", value)


def access_cached_function():
    store = [0.0]
    cached = functools.lru_cache(lambda: store[0])
    return lambda: cached(), lambda value: (operator.setitem(store, 0, value), cached.cache_clear())


def access_environment():
    os.environ["SOME_BETA"] = "0"
    return lambda: float(os.environ["SOME_BETA"]), lambda value: os.environ.update(SOME_BETA=str(value))


def access_through_globals():
    globals()["beta"] = 0.0
    return lambda: globals()["beta"], lambda value: globals().update(beta=value)


def access_through_eval():
    globals()["beta"] = 0.0
    return lambda: eval("beta"), lambda value: globals().update(beta=value)


GUARDED = [
    *(access_requires_grad, access_missing_gradient),
    *(
        access_nested_module,
        access_local_import,
        access_global,
        access_closure_cell,
        access_default_argument,
        access_property,
    ),
    *(
        access_inherited_class_attribute,
        access_shadowed_class_attribute,
        access_replaced_method,
        access_computed_name,
    ),
    *(access_late_attribute, access_getattr_hook, access_bound_builtin, access_set, access_tensor),
    lambda: access_attribute(types.ModuleType("settings")),
    lambda: access_attribute(type("Slots", (), {"__slots__": ["beta"]})()),
    lambda: access_attribute(type("Class", (), {})),
    lambda: access_attribute(lambda: None),
    lambda: access_attribute(nn.Dense(1, 1)),
    lambda: access_attribute(Tensor(0.0)),
    lambda: access_item({"beta": 0.0}, "beta"),
    lambda: access_item([0.0] * 100, 50),
    lambda: access_item(collections.deque([0.0]), 0),
    lambda: access_item(collections.OrderedDict(beta=0.0), "beta"),
    lambda: access_item(collections.UserDict(beta=0.0), "beta"),
    lambda: access_item(np.zeros((3, 4))[:, ::2], (1, 1)),
]
UNGUARDABLE = [
    *(
        access_context_variable,
        access_weak_reference,
        access_cached_function,
        access_through_globals,
        access_through_eval,
    ),
    lambda: access_attribute(threading.local()),
    lambda: access_item(bytearray(1), 0),
    lambda: access_item(memoryview(np.zeros(1)), 0),
    lambda: access_item(np.ma.zeros(1), 0),
    lambda: access_item(np.zeros(1, object), 0),
    lambda: access_item(scipy.sparse.lil_array((1, 1)), (0, 0)),
]


@pytest.mark.parametrize("make_accessors", [*GUARDED, *UNGUARDABLE, access_environment])
@pytest.mark.parametrize("interface", ["train", "jit"])
def test_a_changed_setting_applies_from_the_next_step(make_accessors, interface, monkeypatch):
    monkeypatch.setattr(compiler.settings, "compile_seconds", 0)
    (factor, write), w = make_accessors(), Tensor(0.0, requires_grad=True)
    optimizer = SGD([w], lr=1.0)

    def cost(x):
        return factor() * w * x.mean()

    if interface == "train":
        callbacks = [lambda history: len(history.loss) == 150 and write(1) and False]
        runner = train(cost, None, (ROWS,), optimizer, epochs=300, callbacks=callbacks)
    else:
        runner = jit(lambda x: (optimizer.zero_grad(), cost(x).backward(), optimizer.step()))
        for step_index in range(300):
            if step_index == 150:
                write(1)
            runner(ROWS)
    assert w.item() == -150
    if make_accessors in GUARDED:
        assert runner.backend == "native", runner.backend_reason
    elif make_accessors in UNGUARDABLE:
        assert re.search(r"test_guards\.py, line \d+: it \w+ .*\. \w+", runner.backend_reason)


def test_a_generator_that_changes_a_setting_between_batches():
    w, setting = Tensor(0.0, requires_grad=True), types.SimpleNamespace(factor=0)

    def generate_batches():
        for step_index in range(2000):
            setting.factor = int(step_index % 100 == 99)
            yield (ROWS,)

    history = train(lambda x: setting.factor * w * x.mean(), None, generate_batches(), SGD([w], lr=1.0))
    assert (w.item(), history.backend) == (-20, "native")


def sample_default_generator(rng=np.random):
    return rng.random() < 0.2


@pytest.mark.parametrize(
    "sample_bernoulli",
    [
        lambda: np.random.default_rng().random() < 0.2,
        sample_default_generator,
        lambda: random.random() < 0.2,
        lambda: os.urandom(1)[0] < 51,
        lambda: random.Random(time.perf_counter_ns()).random() < 0.2,
        lambda: (time.perf_counter_ns() * 2654435761 >> 16) % 5 == 0,
        lambda: nn.Random(None).random(()) < 0.2,
        functools.partial(next, itertools.cycle([1, 0, 0, 0, 0])),
    ],
)
def test_host_rng_call_disables_compilation(sample_bernoulli):
    w = Tensor(0.0, requires_grad=True)
    history = train(lambda x: sample_bernoulli() * w * x.mean(), None, (ROWS,), SGD([w], lr=1.0), epochs=1000)
    assert 100 < -w.item() < 300  # eight standard deviations either way
    assert history.backend == "numpy"


def test_a_callback_may_make_scipy_reallocate_sparse_arrays():
    def run(backend):
        rng = np.random.default_rng(0)
        x = scipy.sparse.csr_array(
            (rng.random(40_000), rng.integers(0, 5, 40_000), np.arange(0, 40_001, 100))
        )
        layer, callbacks = nn.Dense(5, 1, rng=0, dtype=np.float64), [lambda history: x.max() < 0]
        optimizer = SGD(layer.parameters(), lr=1e-4)
        return train(
            layer, nn.MSELoss(), (x, np.ones(400)), optimizer, epochs=4, callbacks=callbacks, backend=backend
        )

    np.testing.assert_allclose(run("native").loss, run("numpy").loss, rtol=1e-10)


class Mode(enum.Enum):
    DOUBLE = 2


class Pair(typing.NamedTuple):
    first: float
    second: float


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 2.0
    mode: Mode = Mode.DOUBLE


@contextlib.contextmanager
def disable_grad():
    with nn.no_grad():
        yield


class ModuleWithUnguardableAttributes(nn.Module):
    def __init__(self):
        self.layer, self.settings, self.pair = nn.Dense(2, 2), Settings(), Pair(1.0, 2.0)
        self.batches, self.rng, self.masked = iter([1]), np.random.default_rng(0), np.ma.zeros(3)

    @nn.no_grad()
    def uncalled(self):
        return next(self.batches)

    def forward(self, x):
        assert x.shape[1] == 2, f"{time.time()}"
        if len(x) > 1000:
            print(self.rng.random())
        return self.layer(x) * self.settings.scale


class Child(ModuleWithUnguardableAttributes):
    def forward(self, x):
        return super().forward(x) + self.pair.second


MODEL, TABLE = Child(), np.array([1.0, -1.0])


def call_in_context(x):
    with disable_grad():
        return MODEL(x)


def mutate_locals(x):
    parts, total = [], {"sum": 0}
    for k, row in enumerate(x):
        parts.append(row * k)
        total["sum"] += row
    return np.stack(parts), total


@pytest.mark.parametrize(
    "function",
    [
        MODEL,
        MODEL.predict,
        nn.no_grad()(lambda x: MODEL(x)),
        jit(lambda x: MODEL(x)),
        call_in_context,
        mutate_locals,
        lambda x: x * math.sqrt(2) * np.pi * np.float32(0.5) + np.finfo(np.float32).eps + TABLE,
        lambda x: functools.partial(nn.leaky_relu, negative_slope=0.3)(x),
        lambda x: sum(x**k for k in range(3)) + functools.reduce(operator.mul, [x for _ in "ab"]),
        lambda x: x * Settings(3.0).scale * Pair(1, 2).second * MODEL.settings.mode.value,
        lambda x: nn.onehot(np.sum(x > 0, axis=1), 3),
        lambda x: nn.l2_penalty(MODEL.parameters()) + nn.Tensor(x).sum(),
        lambda x: nn.grad(lambda z: MODEL(z).sum())(x),
        lambda x: nn.vmap(nn.grad(lambda z: np.tanh(z).prod()))(x),
        lambda x: nn.jacobian(np.sin)(x),
        lambda x: x @ np.eye(2) + np.arange(2) + np.ones((len(x), 1)),
    ],
)
def test_ordinary_python_compiles(function):
    compiled, rng = jit(function, backend="native"), np.random.default_rng(0)
    for x in rng.normal(size=(2, 3, 2)):
        actual, expected = compiled(x), function(x)
        assert compiled.backend == "native"
        assert isinstance(actual, Tensor) == isinstance(expected, Tensor)
        actual, expected = (r[1]["sum"] if type(r) is tuple else r for r in (actual, expected))
        with nn.no_grad():
            np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, strict=True)


def test_the_length_of_an_array_is_guarded_by_its_shape():
    big = np.zeros(2**25)  # too large to check by content
    compiled = jit(lambda x: x / len(big) + big.shape[0], backend="native")
    assert compiled(0.0) == 2**25
    big = big.reshape(2, -1)
    assert compiled(1.0) == 2.5
    with pytest.raises(RuntimeError, match="big, which is too large"):
        jit(lambda x: x * big[0, 0], backend="native")(1.0)


def test_a_pytorch_tensor_disables_compilation_only_if_it_is_used():
    torch = pytest.importorskip("torch")
    owner = types.SimpleNamespace(tensor=torch.ones(1), scale=2.0)
    assert jit(lambda x: x * owner.scale, backend="native")(1.0) == 2
    for function in (lambda x: x * owner.tensor.item(), lambda x: x * float(torch.rand(1))):
        with pytest.raises(RuntimeError, match=r"test_guards\.py, line \d+: it uses"):
            jit(function, backend="native")(1.0)


def make_side_effects():
    log, owner, buffer = [], types.SimpleNamespace(count=0), np.zeros(1)

    def count(x):
        owner.count += 1
        return x

    def add(x):
        buffer[0] += 1
        return x

    return {
        "log": (lambda x: log.append(1) or x, log.__len__),
        "owner.count": (count, lambda: owner.count),
        "buffer": (add, buffer.sum),
    }


@pytest.mark.parametrize("name", make_side_effects())
def test_a_side_effect_happens_once_per_call_and_is_named(name):
    function, count = make_side_effects()[name]
    compiled = jit(function)
    for _ in range(300):
        compiled(ROWS)
    assert count() == 300
    assert re.search(rf"test_guards\.py, line \d+: it changes {name},", compiled.backend_reason)


def test_printing_happens_once_per_call(capsys):
    compiled = jit(lambda x: print("step") or x + 1)
    for _ in range(100):
        compiled(ROWS)
    assert capsys.readouterr().out == "step\n" * 100
    assert "it uses print" in compiled.backend_reason


def test_a_trace_function_is_restored():
    def hook(*_):
        return None

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        jit(lambda x: x + 1, backend="native")(ROWS)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)
