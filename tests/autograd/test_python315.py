"""Python 3.15's frozendict works as a dict does, and a lazy import as an ordinary import."""

import builtins
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_nn as nn
from tinygrad_nn.training.modes import find_reachable_modules

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

SAMPLES = np.linspace(-1, 1, 8).reshape(4, 2)


class Net(nn.Module):
    def __init__(self, mapping_type):
        self.layers = mapping_type(hidden=nn.Dense(2, 3, nn.tanh, rng=0), out=nn.Dense(3, 1, rng=1))

    def forward(self, x):
        return self.layers["out"](self.layers["hidden"](x))


def fit_model(model, backend):
    optimizer = nn.SGD(model.parameters(), 0.1)
    nn.train(model, nn.MSELoss(), (SAMPLES, SAMPLES[:, :1]), optimizer, epochs=5, backend=backend)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_layers_in_a_frozendict_are_trained_and_saved(backend, tmp_path):
    plain, frozen, loaded = Net(dict), Net(builtins.frozendict), Net(builtins.frozendict)
    fit_model(plain, "numpy")
    fit_model(frozen, backend)
    nn.save(tmp_path / "net.safetensors", frozen)
    nn.load(tmp_path / "net.safetensors", loaded)
    assert list(loaded.state_dict()) == list(plain.state_dict())
    assert_allclose(loaded.predict(SAMPLES), plain.predict(SAMPLES), rtol=1e-5)


def test_jit_takes_returns_and_guards_frozendicts():
    factors, unset = [2.0], builtins.sentinel("unset")
    settings = builtins.frozendict(factors=factors)

    @nn.jit(backend="native")
    def scale(inputs, shift=unset):
        return builtins.frozendict(y=inputs["x"] * settings["factors"][0] if shift is unset else shift)

    for factors[0], x in (2.0, SAMPLES), (2.0, -SAMPLES), (3.0, SAMPLES):
        result = scale(builtins.frozendict(x=x))
        assert type(result) is builtins.frozendict
        assert_allclose(result["y"], factors[0] * x)


@pytest.fixture
def make_function(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text(
        "import numpy as np, tinygrad_nn as nn\n"
        "factor, rng, dropout = 2.0, np.random.default_rng(0), nn.Dropout(0.5)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def make(expression):
        namespace = {"__name__": "users"}
        exec(f"lazy import late\nlazy from late import rng\ndef f(x): return {expression}", namespace)
        return namespace["f"]

    yield make
    sys.modules.pop("late", None)


def test_a_function_with_a_lazy_import_compiles_and_is_guarded(make_function):
    scale = nn.jit(make_function("x * late.factor"), backend="native")
    assert [scale(np.ones(1)).item() for _ in range(2)] == [2, 2]
    assert scale.backend == "native"
    sys.modules["late"].factor = 3.0
    assert scale(np.ones(1)).item() == 3


@pytest.mark.parametrize("generator", ["late.rng", "rng"])
def test_vmap_draws_for_each_sample_from_a_lazily_imported_generator(make_function, generator):
    apply_noise = make_function(f"x * {generator}.random()")
    assert_allclose(nn.vmap(apply_noise)(np.ones(3)), np.random.default_rng(0).random(3))


def test_train_finds_a_lazily_imported_layer(make_function):
    assert find_reachable_modules(make_function("late.dropout(x)")) == [sys.modules["late"].dropout]
