"""Small programs typical of user code, each run eagerly and under `jit`."""

import argparse
import collections
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_nn as nn
from tinygrad_nn import Tensor, jit

V = np.array([1.0, -2.0, 3.0])


def read_function_attribute(decorate):
    @decorate
    def scaled(x):
        return x * scaled.beta

    scaled.beta = 1.0
    scaled(V)
    scaled.beta = 2.0
    return scaled(V)


def add_attributes_later(decorate):
    w = Tensor(1.0, requires_grad=True, name="bias")

    def helper():
        try:
            return helper.beta
        except AttributeError:
            return 1.0

    f = decorate(lambda x: x * getattr(w, "scale", 1.0) * helper() * (1 if w.name == "bias" else 5))
    results = [f(V)]
    for owner, name, value in ((w, "scale", 2.0), (helper, "beta", 3.0), (w, "name", "weight")):
        setattr(owner, name, value)
        results.append(f(V))
    return results


def return_state(decorate):
    w, external = Tensor(V, requires_grad=True), [1.0]

    @decorate
    def compute_state(x):
        w.grad = None
        (w * x).sum().backward()
        return w.grad, w.data, external

    for _ in range(3):
        gradient, values, same = compute_state(V)
        gradient *= 0.5
        values += 1
    return w.grad, w.data, V * (same is external)


def pass_state_as_argument(decorate):
    h = Tensor(np.zeros(3))

    @decorate
    def f(previous):
        h.data = h.data + 1
        return previous * 2

    return f(Tensor(V)).numpy(), f(h).numpy(), f(h).numpy()


def widen_by_numpy_scalars(decorate):
    f, x = decorate(lambda x, t: x + t - t + np.float64(1e9) - np.float64(1e9)), np.float32([1.5, 100])
    return f(x, np.float64(1)), f(x, np.float64(1e9))


def jit_a_layer(decorate):
    model = nn.Sequential(decorate(nn.Dense(3, 3)), nn.Dense(3, 1))
    return len(model.parameters()), len(decorate(model).parameters()), len(model.state_dict())


def read_numpy_object(decorate):
    polynomial = np.poly1d([1.0, 2.0])
    f = decorate(lambda x: x * polynomial(2.0))
    f(V)
    polynomial.coeffs[0] = 5
    return f(V)


def replace_methods(decorate):
    cls, layer = (
        type("Scale", (), {"__getitem__": lambda self, key: 1.0}),
        nn.Dense(3, 1, rng=0, dtype=np.float64),
    )
    scale = cls()
    f = decorate(lambda x: layer(x).numpy() + scale[0])
    results = [f(V)]
    cls.__getitem__ = lambda self, key: 2.0
    results.append(f(V))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Dense, "forward", lambda self, x: self.bias * 0)
        return [*results, f(V)]


def check_number_type(decorate):
    f = decorate(lambda x, k: x + x * isinstance(k, int))
    return f(V * 0, 1), f(V, 1)


def return_probabilities_and_cost(decorate):
    model = nn.Sequential(nn.Dense(3, 2, rng=0), nn.softmax)

    @decorate
    def step(x, y):
        p = model(x)
        cost = nn.CrossEntropy()(p, y)
        cost.backward()
        return cost, p

    cost, p = step(np.eye(3), np.array([0, 1, 1]))
    return p.numpy() + cost.item()


def read_mixed_settings(decorate):
    config, ordered = {"lr": 0.1, "rng": np.random.default_rng(0)}, collections.OrderedDict(a=1.0, b=2.0)
    args, chained = argparse.Namespace(k=2.0, rng=config["rng"]), collections.ChainMap({}, {"a": 2.0})
    ordered.move_to_end("a")
    f = decorate(lambda x: {"y{}".format(1): x * config["lr"] * ordered["a"] * args.k * chained["a"]})  # noqa: UP032
    first = f(V)["y1"]
    config["lr"] = 0.2
    return first, f(V)["y1"]


def overwrite_whole_arrays(decorate):
    w = Tensor(V, requires_grad=True)

    @decorate
    def step():
        (w * w).sum().backward()
        w.data[:] = np.clip(w.data - 0.1 * w.grad, -1, 2)
        w.grad.fill(0)

    for _ in range(4):
        step()
    return w.data, w.grad


@pytest.mark.parametrize(
    "program",
    [
        *(read_function_attribute, add_attributes_later, return_state, overwrite_whole_arrays),
        *(pass_state_as_argument, widen_by_numpy_scalars, jit_a_layer, read_numpy_object),
        *(
            replace_methods,
            check_number_type,
            return_probabilities_and_cost,
            read_mixed_settings,
        ),
    ],
)
def test_a_program_computes_the_same(program):
    assert_allclose(program(jit(backend="native")), program(lambda function: function), rtol=1e-6)


def count_calls(x):
    count_calls.calls += 1


def raise_on_division(x):
    with np.errstate(divide="raise"):
        return 1 / x.numpy()


def unfreeze_argument(x):
    x.requires_grad = True


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (count_calls, r"count_calls\.calls"),
        (raise_on_division, "errstate"),
        (unfreeze_argument, "changes a tensor argument"),
    ],
)
def test_a_rejection_names_its_line_and_cause(function, reason):
    count_calls.calls = 0
    with pytest.raises(RuntimeError, match=rf"test_users_programs\.py, line \d+: .*{reason}"):
        jit(function, backend="native")(Tensor(V))


class Trainer:
    @jit
    def step(self, x):
        return x * 2


def test_a_jitted_method_pickles_by_name():
    assert pickle.loads(pickle.dumps(Trainer.step)) is Trainer.step
