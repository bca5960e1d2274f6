"""An optimiser caches its weights and state as one vector, and must detect every change to them."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tinygrad_nn as nn

X = np.random.default_rng(0).normal(size=(6, 2))
Y = X[:, :1] * X[:, 1:]


class UnflattenedAdam(nn.Adam):
    """A subclass gets its parameters one at a time, read again at each step."""


class Run:
    def __init__(self, optimizer_class):
        self.model = nn.Sequential(
            nn.Dense(2, 3, nn.tanh, rng=0, dtype=float), nn.Dense(3, 1, rng=1, dtype=float)
        )
        self.optimizer = optimizer_class(self.model.parameters(), lr=0.1)
        self.held = self.model[0].weight.data

    def backward(self):
        self.optimizer.zero_grad()
        nn.MSELoss()(self.model(X), Y).backward()

    def step(self):
        self.backward()
        self.optimizer.step()

    def step_with_a_gradient_missing(self):
        self.backward()
        self.model[1].weight.grad = None
        self.optimizer.step()

    def step_that_fails_at_the_end(self):
        self.backward()
        self.model[1].bias.grad = np.array([1e200])  # its square, in Adam's state, is infinite
        with pytest.raises(FloatingPointError):
            self.optimizer.step()

    def run_compiled_steps(self):
        nn.train(self.model, nn.MSELoss(), (X, Y), self.optimizer, epochs=2, backend="native", shuffle=False)

    def assign_weights(self):
        self.model[1].weight.data = np.full((1, 3), 0.5)

    def write_in_place(self):
        self.model[1].bias.data[0] = 2

    def write_through_a_held_array(self):
        self.held[0, 0] = -1

    def halve_the_state(self):
        for tensor in self.optimizer.state[self.model[0].bias].values():
            if tensor.dtype.optimizer_class == "f":
                tensor.data *= 0.5

    def replace_the_state(self):
        state = self.optimizer.state[self.model[1].weight]
        state |= {key: nn.Tensor(np.zeros(tensor.shape, tensor.dtype)) for key, tensor in state.items()}

    def toggle_freeze(self):
        self.model[0].freeze(self.model[0].weight.requires_grad)

    def replace_with_copy(self):
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))

    def replace_with_unpickled(self):
        self.model, self.optimizer = pickle.loads(pickle.dumps((self.model, self.optimizer)))


ACTIONS = [action for name, action in vars(Run).items() if not name.startswith("_")]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(ACTIONS), max_size=6))
def test_flattened_steps_equal_separate_steps_after_any_actions(actions):
    flattened, separate = Run(nn.Adam), Run(UnflattenedAdam)
    for action in actions:
        for run in flattened, separate:
            action(run)
            run.step()
        for actual, expected in zip(flattened.model.parameters(), separate.model.parameters(), strict=True):
            assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-12)
