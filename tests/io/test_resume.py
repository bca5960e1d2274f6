"""Run as a script, this file is the new process that continues a run."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn.numpy_api.random import copy_with_same_streams

BACKENDS = ["numpy", "native"]
X = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(int)


class Run:
    def __init__(self, kind, seed):
        nn.manual_seed(seed)
        self.model = nn.Sequential(nn.Dense(4, 8), nn.BatchNorm(8), nn.relu, nn.Dropout(0.3), nn.Dense(8, 2))
        self.temperature = nn.Tensor(np.float32(1 + seed), requires_grad=True)
        params = [*self.model.parameters(), self.temperature]
        if kind == "schedule":
            self.optimizer, self.callbacks = nn.AdamW(params, nn.cosine_schedule(0.05, 24)), []
        else:
            self.optimizer, self.callbacks = nn.SGD(params, momentum=0.9), [self.decay_lr]

    def decay_lr(self, history):
        self.optimizer.lr *= 0.8

    def train(self, epochs, backend):
        temperature, loss = self.temperature, nn.CrossEntropy(from_logits=True)
        history = nn.train(
            self.model,
            lambda logits, y: loss(logits * temperature, y),
            (X, Y),
            self.optimizer,
            epochs=epochs,
            batch_size=10,
            validation=0.2,
            callbacks=self.callbacks,
            backend=backend,
        )
        assert history.backend == backend
        return history

    def save(self, path, history):
        nn.save(path, self.model, self.optimizer, {"loss": history.loss[-12:], "val": history.val_loss[-3:]})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["schedule", "callback"])
def test_run_resumed_in_a_new_process_equals_an_uninterrupted_run(tmp_path, kind, backend):
    full_path, resumed_path = tmp_path / "whole", tmp_path / "half"
    for path, epochs in ((full_path, 6), (resumed_path, 3)):
        run = Run(kind, seed=0)
        run.save(path, run.train(epochs, backend))
    assert resumed_path.read_bytes() != full_path.read_bytes()
    subprocess.run([sys.executable, "-W", "error", __file__, resumed_path, kind, backend], check=True)
    assert resumed_path.read_bytes() == full_path.read_bytes()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("duplicate", [copy_with_same_streams, lambda run: pickle.loads(pickle.dumps(run))])
def test_copy_of_a_run_trains_independently_and_identically(duplicate, backend):
    run = Run("schedule", seed=0)
    run.train(2, backend)
    copied_run, before = duplicate(run), run.model.predict(X)
    loss = run.train(2, backend).loss
    np.testing.assert_array_equal(copied_run.model.predict(X), before)
    assert copied_run.train(2, backend).loss == loss
    np.testing.assert_equal(copied_run.model.state_dict(), run.model.state_dict())


if __name__ == "__main__":
    path, kind, backend = sys.argv[1:]
    run = Run(kind, seed=1)
    nn.load(path, run.model, run.optimizer)
    run.save(path, run.train(3, backend))
