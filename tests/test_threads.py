"""Readers on other threads during training."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_nn as nn
from tests import stress


@pytest.mark.parametrize("seed", range(3))
def test_readers_see_complete_steps_and_leave_the_run_unchanged(seed):
    stress.check_run(seed)


def test_a_save_during_the_creation_of_optimiser_state_gets_the_same_tensors():
    states = []

    class InterruptedSGD(nn.SGD):
        def initial_state(self, param):
            if threading.current_thread() is threading.main_thread():
                with ThreadPoolExecutor(1) as pool:
                    states.append(pool.submit(lambda: self.state).result())
            return super().initial_state(param)

    optimizer = InterruptedSGD([nn.Tensor(0.0, requires_grad=True)], momentum=0.9)
    assert optimizer.state is states[0]


@pytest.mark.parametrize("backend", ["auto", "numpy"])
def test_polling_a_compiled_predict_leaves_minibatch_training_unchanged(backend):
    def train_model(model, optimizer):
        options = {"epochs": 12 if backend == "auto" else 2, "batch_size": 30, "rng": 0, "backend": backend}
        history = nn.train(model, nn.MSELoss(), (stress.X, stress.Y), optimizer, **options)
        assert history.backend == ("native" if backend == "auto" else "numpy")
        return history.loss, stress.to_bytes(model.state_dict())

    (model, optimizer), is_finished = stress.build_model(), threading.Event()
    for _ in range(1000):  # enough calls to compile
        model.predict(stress.QUERY)

    def poll():
        while not is_finished.wait(0.001):
            assert np.isfinite(model.predict(stress.QUERY)).all()

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll)
        try:
            result = train_model(model, optimizer)
        finally:
            is_finished.set()
        polling.result()
    assert result == train_model(*stress.build_model())
