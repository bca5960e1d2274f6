"""Threads read, predict and save during training, whose thread count and batch size change between phases.

Each run must equal an undisturbed one bit for bit, and each read must equal one of its steps. The tests make
a few runs. For more: python -m tests.stress FIRST_SEED END_SEED
"""

import os
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.numpy

import tinygrad_nn as nn

# How steps are taken, and on which back end.
MODES = [("train", "native"), ("jit", "native"), ("train", "numpy"), *[("train", "native")] * 5]
BATCH_SIZES = [(512, 512, 1024), (1024, 64, 512), (64, 1024, 1024)]  # one for each phase
STEPS_PER_PHASE = 4
X, Y = np.split(np.random.default_rng(0).normal(size=(1024, 17)), [16], axis=1)
QUERY = X[:4]


def build_model():
    options = {"dtype": np.float64, "rng": np.random.default_rng(0)}
    model = nn.Sequential(
        nn.Dense(16, 32, nn.tanh, **options),
        nn.BatchNorm(32, dtype=np.float64),
        nn.Dropout(0.2, rng=1),
        nn.Dense(32, 1, **options),
    )
    return model, nn.Adam(model.parameters(), 0.01)


def run_training(model, optimizer, mode, batch_sizes, thread_counts, callbacks=()):
    """Each epoch is one step, so `callbacks` see every step."""
    (interface, backend), loss, losses = mode, nn.MSELoss(), []

    @nn.jit(backend=backend)
    def take_step(x, y):
        optimizer.zero_grad()
        cost = loss(model(x), y)
        cost.backward()
        optimizer.step()
        return cost.item()

    for batch_size, thread_count in zip(batch_sizes, thread_counts, strict=True):
        data = X[:batch_size], Y[:batch_size]
        with patch.dict(os.environ, OMP_NUM_THREADS=str(thread_count)):
            if interface == "train":
                options = {"epochs": STEPS_PER_PHASE, "rng": 0, "backend": backend, "callbacks": callbacks}
                losses += nn.train(model, loss, data, optimizer, batch_size=None, **options).loss
                continue
            for _ in range(STEPS_PER_PHASE):
                losses.append(take_step(*data))
                for callback in callbacks:
                    callback(None)
    return losses


def to_bytes(arrays):
    return tuple((name, array.tobytes()) for name, array in sorted(arrays.items()))


def make_readers(model, optimizer, directory):
    def read_file():
        nn.save(directory / "run.safetensors", model, optimizer)
        return to_bytes(safetensors.numpy.load_file(directory / "run.safetensors"))

    weight = model[0].weight
    return {
        "data": lambda: weight.data.tobytes(),
        "grad": lambda: None if (grad := weight.grad) is None else grad.tobytes(),
        "state_dict": lambda: to_bytes(model.state_dict()),
        "save": read_file,
        "predict": lambda: model.predict(QUERY),
    }


@cache
def run_reference(mode, batch_sizes):
    """The losses of a run on one thread, and what each reader returns before and after each of its steps."""
    model, optimizer = build_model()
    with tempfile.TemporaryDirectory() as directory:
        readers = make_readers(model, optimizer, Path(directory))
        reads = {name: [] for name in readers}

        def record_reads(history):
            for name, read in readers.items():
                reads[name].append(read())

        record_reads(None)
        return run_training(model, optimizer, mode, batch_sizes, [1, 1, 1], [record_reads]), reads


def find_step(name, value, expected_values):
    for step, expected in enumerate(expected_values):
        # A prediction may be compiled in one run only. Its rounding is far below the change by one step.
        if np.allclose(value, expected, rtol=0, atol=1e-12) if name == "predict" else value == expected:
            return step
    raise AssertionError(f"a read by {name} equals no step of the undisturbed run")


def check_run(seed):
    """Returns how many reads of each kind saw a step other than the first and the last."""
    rng = np.random.default_rng(seed)
    mode, batch_sizes = MODES[seed % len(MODES)], BATCH_SIZES[rng.integers(len(BATCH_SIZES))]
    expected_losses, expected_reads = run_reference(mode, batch_sizes)
    (model, optimizer), is_finished = build_model(), threading.Event()

    def poll(read, pause_seconds):
        values = [read()]
        while not is_finished.is_set():
            time.sleep(pause_seconds)
            values.append(read())
        return values

    switch_interval = sys.getswitchinterval()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(5) as pool:
        readers = make_readers(model, optimizer, Path(directory))
        futures = {name: pool.submit(poll, read, rng.uniform(0, 0.01)) for name, read in readers.items()}
        try:
            sys.setswitchinterval(10 ** rng.uniform(-5, -3))
            losses = run_training(model, optimizer, mode, batch_sizes, rng.integers(1, 4, 3))
        finally:
            is_finished.set()
            sys.setswitchinterval(switch_interval)
        reads = {name: future.result() for name, future in futures.items()}
        assert losses == expected_losses
        assert readers["save"]() == expected_reads["save"][-1]
    return Counter(
        name
        for name, values in reads.items()
        for value in values
        if 0 < find_step(name, value, expected_reads[name]) < len(losses)
    )


if __name__ == "__main__":
    failures, read_counts = [], Counter()
    for run_seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            read_counts += check_run(run_seed)
        except Exception:
            failures.append(run_seed)
            print(f"seed {run_seed}", traceback.format_exc(limit=-3), flush=True)
    print(f"failed seeds: {failures}, reads during training: {dict(read_counts)}")
    sys.exit(bool(failures))
