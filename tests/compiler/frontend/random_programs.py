"""Random programs, each run with and without `jit`.

The tests run a few dozen. For more: python -m tests.compiler.frontend.random_programs FIRST_SEED LAST_SEED
"""

import copy
import sys
import traceback
import types
from unittest.mock import patch

import numpy as np

import tinygrad_nn as nn
from tinygrad_nn import Tensor, jit
from tinygrad_nn.compiler import settings as compile_settings


class RandomProgram:
    """A model and the actions on it. The shapes recur, so machine code is mostly reused."""

    def __init__(self, seed, backend):
        self.rng, self.backend = np.random.default_rng(seed), backend
        options = {"dtype": np.float64, "rng": self.rng}
        extra = self.choose([[], [nn.BatchNorm(4, eps=0.1, dtype=np.float64)], [nn.Dropout(0.3, rng=seed)]])
        self.model = nn.Sequential(nn.Dense(3, 4, nn.tanh, **options), *extra, nn.Dense(4, 2, **options))
        params = self.model.parameters()
        self.optimizer = self.choose([nn.SGD(params, 0.05, momentum=0.5), nn.Adam(params, 0.02, eps=0.1)])
        self.settings, self.shift = types.SimpleNamespace(scale=1.0, offsets=np.zeros(2)), Tensor(0.0)
        self.held_data, self.held_grad, self.saved, self.old_cost = None, None, self.model.state_dict(), None
        self.build_functions()
        self.selected_functions = [self.choose(list(self.functions)) for _ in range(2)]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def sample_batch(self):
        rows = self.choose([5, 5, 5, 9])
        return self.rng.normal(size=(rows, 3)), self.rng.integers(0, 2, rows)

    def build_functions(self):
        model, optimizer, settings, shift = self.model, self.optimizer, self.settings, self.shift
        loss, params, head = (
            nn.CrossEntropy(from_logits=True),
            model.parameters(),
            nn.SGD(model[-1].bias, 0.1),
        )

        def cost(x, y):
            return loss(model(x) + settings.offsets + shift * x[:, :2], y) * settings.scale

        def accumulate(x, y, lr):
            value = cost(x, y)
            value.backward()
            return value

        def step(x, y, lr):
            optimizer.zero_grad()
            value = accumulate(x, y, lr)
            optimizer.step()
            return value

        def step_two_optimizers(x, y, lr):
            step(x, y, lr)
            optimizer.zero_grad()
            value = accumulate(-x, y, lr)
            head.step()
            return value.item(), params[0].grad

        def apply_and_clear(x, y, lr):
            optimizer.step()
            optimizer.zero_grad()

        def update_by_gradient(x, y, lr):
            grads = nn.gradient(lambda: cost(x, y), params)
            for param in params:
                param -= lr * grads[param]
            return grads[params[0]]

        def update_by_data(x, y, lr):
            for param in params:
                if param.grad is not None:
                    param.grad *= 0.5
                    param.data -= lr * param.grad

        def evaluate(x, y, lr):
            with nn.no_grad():
                return cost(x, y), model.predict(x) * lr

        self.cost = cost
        self.functions = {
            function.__name__: jit(function) if self.backend == "auto" else function
            for function in (
                accumulate,
                step,
                step_two_optimizers,
                apply_and_clear,
                update_by_gradient,
                update_by_data,
                evaluate,
            )
        }

    def call(self):
        (x, y), function = self.sample_batch(), self.functions[self.choose(self.selected_functions)]
        fault_index = self.rng.integers(16)
        if fault_index == 0:
            y[-1] = 2
        elif fault_index == 1:
            x[0, 0] = np.nan
        return function(x, y, float(self.rng.uniform(0, 0.1)))

    def train(self):
        options = {"epochs": 8, "rng": 0, "backend": self.backend}
        return nn.train(self.cost, None, self.sample_batch(), self.optimizer, **options).loss

    def predict(self):
        x = self.sample_batch()[0]
        with patch.object(compile_settings, "min_call_count", 1 if self.backend == "auto" else 10**9):
            return [self.model.predict(x) for _ in range(2)]

    def mutate_state(self):
        param, model, number = self.choose(self.model.parameters()), self.model, self.rng.uniform(0.5, 1)
        noise = 0.3 * self.rng.normal(size=param.shape)
        action = self.choose(
            [
                lambda: setattr(param, "data", noise),
                lambda: param.data.__iadd__(noise),
                lambda: setattr(self, "held_data", param.data),
                lambda: self.held_data is None or self.held_data.__imul__(number),
                lambda: setattr(param, "grad", noise),
                lambda: setattr(param, "grad", None),
                lambda: param.grad is None or param.grad.__imul__(number),
                lambda: setattr(self, "held_grad", param.grad),
                lambda: model[0].freeze(bool(number > 0.75)) and None,
                lambda: model.train(bool(number > 0.65)) and None,
                lambda: model.train() and None,
                lambda: setattr(self.optimizer, "lr", number / 20),
                lambda: setattr(self.optimizer, "lr", nn.step_schedule(0.05, 2, 0.9)),
                lambda: setattr(self.settings, "scale", self.choose([1.0, 0.5])),
                lambda: self.settings.offsets.__iadd__([number, 0]),
                lambda: setattr(self.shift, "data", number),
                lambda: setattr(self, "saved", model.state_dict()),
                lambda: model.load_state_dict(self.saved),
                lambda: setattr(self, "old_cost", self.cost(*self.sample_batch())),
                lambda: self.old_cost is None or self.old_cost.backward(),
                self.replace_with_copies,
            ]
        )
        return action()

    def replace_with_copies(self):
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))
        self.build_functions()

    def read_state(self):
        params = self.model.parameters()
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        tensors = [*self.model.named_tensors().values(), *moments, self.optimizer.counter]
        return [t.numpy() for t in tensors], [p.grad for p in params], self.held_data, self.held_grad

    def run(self):
        """Yield each observable result. State is read only occasionally, since a read copies it to Python."""
        for _ in range(self.rng.integers(8, 25)):
            action = self.choose(
                [self.call] * 16
                + [self.mutate_state] * 10
                + [self.read_state, self.read_state, self.predict, self.train]
            )
            try:
                yield action.__name__, flatten_result(action())
            except (ValueError, RuntimeError, FloatingPointError) as error:
                yield action.__name__, [f"{type(error).__name__}: {str(error)[:40]}"]
        self.model.eval()  # or a pending write after `train` and a gradient would make the read raise
        yield "final state", flatten_result(self.read_state())


def flatten_result(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flatten_result(part)]
    if isinstance(result, Tensor):
        return ["Tensor", result.numpy()]
    return [type(result).__name__, None if result is None else np.array(result)]


def check_seed(seed):
    """Returns the number of compilations."""
    compilations = []
    expected = list(RandomProgram(seed, "numpy").run())
    with (
        patch.multiple(compile_settings, min_call_count=1, compile_seconds=0, compile_seconds_per_op=0),
        patch.multiple(compile_settings, budget_per_eager_call=10, capture_cost=0),
        patch.object(compile_settings, "on_compile", compilations.append),
    ):
        actual = list(RandomProgram(seed, "auto").run())
    for index, ((name, actual_leaves), (_, expected_leaves)) in enumerate(zip(actual, expected, strict=True)):
        message = f"action {index}, {name}: {actual_leaves} against {expected_leaves}"
        assert len(actual_leaves) == len(expected_leaves), message
        for a, b in zip(actual_leaves, expected_leaves, strict=True):
            if isinstance(b, np.ndarray):
                np.testing.assert_allclose(
                    a, b, rtol=1e-8, atol=1e-10, strict=True, err_msg=f"action {index}"
                )
            else:
                assert a == b, message
    return len(compilations)


if __name__ == "__main__":
    failures, compiled = [], 0
    for program_seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            compiled += check_seed(program_seed) > 0
        except Exception:
            failures.append(program_seed)
            print(f"seed {program_seed}", traceback.format_exc(limit=-3)[-1500:], flush=True)
        if program_seed % 500 == 0:
            print(f"at seed {program_seed}", flush=True)
    print(f"programs that ran compiled code: {compiled}; failed seeds: {failures}")
    sys.exit(bool(failures))
