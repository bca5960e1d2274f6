"""Worker threads, concurrent callers and fork."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_nn as nn
from tests.compiler.backend.helpers import (
    observe_launches,
    override_core_count,
    record_programs,
    train_with_backend,
)
from tests.compiler.backend.workloads import run_script, train_model
from tinygrad_nn.compiler.backend_settings import override_settings


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_the_result_does_not_depend_on_the_number_of_threads(threads):
    with override_core_count(4):  # so that there are several tasks on any machine
        with override_settings(thread_count=1):
            serial_result = train_model(0)
        with override_settings(thread_count=threads, force_parallel=True), record_programs() as programs:
            for _ in range(20):  # on a busy machine, thread 0 may claim every task of a run
                assert train_model(0) == serial_result
                # Each thread has its own scratch memory, which is initially zero.
                if any(p.scratch[p.plan.command_buffer.scratch_bytes :].any() for p in programs):
                    return
    pytest.fail("no worker ran a task")


def train_in_phases(monkeypatch, thread_counts):
    """Three runs with batches of 1,024 rows and one with 2,048, which needs a new program."""
    rng = np.random.default_rng(0)
    data = rng.normal(size=(4096, 64)).astype(np.float32), rng.normal(size=4096).astype(np.float32)
    layers = [nn.Dense(64, 128, nn.relu, rng=0), nn.Dense(128, 128, nn.relu, rng=1), nn.Dense(128, 1, rng=2)]
    model = nn.Sequential(*layers)
    optimizer = nn.Adam(model.parameters())
    for thread_count, batch_size in zip(thread_counts, [1024, 1024, 1024, 2048], strict=True):
        monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
        train_with_backend(
            "native", model, nn.MSELoss(), data, optimizer, epochs=6, batch_size=batch_size, rng=0
        )
    return [array.tobytes() for array in model.state_dict().values()]


def test_the_thread_count_may_change_between_runs(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    pool_sizes = []
    with observe_launches(lambda executor, _: pool_sizes.append(executor.thread_pool.size)):
        lowered = train_in_phases(monkeypatch, [2, 2, 2, 1])
    assert pool_sizes[-1] == 1  # the last program has scratch memory for one thread
    assert lowered == train_in_phases(monkeypatch, [1, 1, 2, 2])


def test_training_continues_if_thread_creation_fails(monkeypatch):
    refused_threads = []

    def refuse_start(thread):
        refused_threads.append(thread)
        raise RuntimeError("can't start new thread")

    with override_core_count(4), override_settings(thread_count=2):
        expected = train_model(0, epochs=10)
        monkeypatch.setattr(threading.Thread, "start", refuse_start)
        assert train_model(0, epochs=10) == expected
    assert refused_threads


def test_two_threads_train_concurrently():
    with ThreadPoolExecutor(2) as pool:
        concurrent_results = list(pool.map(train_model, [1, 2], [33, 34]))
    assert concurrent_results == [train_model(1, 33), train_model(2, 34)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_trains():
    script = """
        import os
        model, optimizer = make_model()
        train(model, CrossEntropy(), data, optimizer, epochs=200, backend="native")
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        else:
            train(model, CrossEntropy(), data, optimizer, epochs=200, backend="native")
            os._exit(optimizer.steps - 400)
    """
    assert run_script(script) == "0"
