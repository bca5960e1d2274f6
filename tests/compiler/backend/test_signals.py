"""An exception from a signal handler propagates, wherever it interrupts a compiled call."""

import signal

import numpy as np
import pytest

import tinygrad_nn as nn
from tests.compiler.backend.workloads import run_script
from tinygrad_nn.autograd.transactions import apply_uninterrupted


@pytest.fixture(autouse=True)
def timeout_handler(timer_signals):
    def raise_timeout(number, frame):
        raise TimeoutError

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous_handler)


def test_a_timeout_during_a_sort_propagates():
    x, call_count = np.random.default_rng(0).normal(size=100_000), nn.Tensor(0)

    @nn.jit(backend="native")
    def compute_median(x):
        call_count.data += 1
        return np.sort(x)[len(x) // 2]

    compute_median(x)
    for _ in range(10):
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            for _ in range(1000):
                compute_median(x)
    before = call_count.item()
    assert compute_median(x) == np.sort(x)[50_000]
    assert (compute_median.backend, call_count.item()) == ("native", before + 1)


def test_a_timeout_during_compiled_training_with_a_schedule_propagates():
    model, x = nn.Dense(2, 1, rng=0), np.ones((4, 2))
    optimizer = nn.SGD(model.parameters(), lambda step: 0.01 / (1 + step))
    for run_index in range(8):
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.02 + 0.003 * run_index)
            nn.train(model, nn.MSELoss(), (x, x[:, 0]), optimizer, epochs=10**6, backend="native")


def test_a_timeout_during_a_rollback_is_raised_after_the_last_item():
    restored, interrupted = set(), set()

    def restore_item(item):
        if item == 2 and not interrupted:
            interrupted.add(item)
            signal.raise_signal(signal.SIGALRM)
        restored.add(item)

    with pytest.raises(TimeoutError):
        apply_uninterrupted(restore_item, range(5))
    assert restored == set(range(5))
    with pytest.raises(ZeroDivisionError):
        apply_uninterrupted(lambda item: 1 / item, range(5))


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_ctrl_c_keeps_steps_atomic(backend):
    script = f"""
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def run(epochs, alarm=0):
            model, optimizer = make_model()
            signal.setitimer(signal.ITIMER_REAL, alarm)
            try:
                train(model, CrossEntropy(), data, optimizer, epochs=epochs, backend="{backend}")
            except KeyboardInterrupt:
                pass
            moments = [t for state in optimizer.state.values() for t in state.values()]
            return optimizer.steps, [t.data.tobytes() for t in [*model.named_tensors().values(), *moments]]
        run(1)
        stopped = [run(10**9, alarm) for alarm in (0.02, 0.05, 0.11, 0.23)]
        print(all(state == run(state[0]) for state in stopped), stopped[-1][0] > 0)
    """
    assert run_script(script) == "True True"
