"""Isolation between threads. Events order the threads, and timeouts only bound a test that fails."""

import gc
import inspect
import itertools
import multiprocessing
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_nn as nn
from tinygrad_nn import Tensor
from tinygrad_nn.autograd.context import override_context
from tinygrad_nn.autograd.locks import Mutex, call_with_read_lock
from tinygrad_nn.autograd.transactions import transaction

TIMEOUT = 30
BACKENDS = ["numpy", "native"]
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
allows_fork = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def assert_blocked(future):
    assert not wait([future], timeout=0.05).done


def test_a_read_waits_for_the_transaction_that_wrote_its_tensor(pool):
    a, b, unrelated = Tensor(0.0), Tensor(0.0), Tensor(5.0)
    with transaction():
        a.data = 1.0
        both = pool.submit(call_with_read_lock, lambda: [a, b], lambda: (a.item(), b.item()))
        assert_blocked(both)
        assert pool.submit(call_with_read_lock, lambda: [unrelated], unrelated.item).result(TIMEOUT) == 5
        b.data = 1.0
    assert both.result(TIMEOUT) == (1, 1)


@pytest.mark.parametrize("attribute", ["data", "grad"])
def test_rolled_back_write_is_never_read(attribute, pool):
    tensor = Tensor([0.0], requires_grad=True)
    tensor.grad = np.zeros(1)
    with transaction():
        setattr(tensor, attribute, np.ones(1))
        read = pool.submit(getattr, tensor, attribute)
        assert_blocked(read)
        setattr(tensor, attribute, np.zeros(1))
    assert read.result(TIMEOUT) == 0


def test_a_write_waits_for_a_reader_and_a_second_reader_does_not(pool):
    tensor = Tensor(0.0)

    def read_twice():
        assert pool.submit(call_with_read_lock, lambda: [tensor], tensor.item).result(TIMEOUT) == 0
        write = pool.submit(setattr, tensor, "data", 1.0)
        assert_blocked(write)
        return write, tensor.data.item()

    write, value = call_with_read_lock(lambda: [tensor], read_twice)
    write.result(TIMEOUT)
    assert (value, tensor.item()) == (0, 1)


def test_transactions_that_lock_in_opposite_orders_finish(pool):
    a, b, barrier = Tensor(0), Tensor(0), threading.Barrier(2)

    def increment(first, second):
        with transaction():
            first.data += 1
            barrier.wait(TIMEOUT)
            second.data += 1

    for future in [pool.submit(increment, a, b), pool.submit(increment, b, a)]:
        future.result(TIMEOUT)
    assert (a.item(), b.item()) == (2, 2)


def test_a_step_that_waits_for_its_reader_gets_a_warning_and_no_deadlock(pool):
    tensor = Tensor(0.0)
    with pytest.warns(RuntimeWarning, match="in the middle of a step"), transaction():
        tensor.data = 1.0
        assert pool.submit(lambda: tensor.data).result(TIMEOUT) == 1


def test_a_transaction_whose_exit_was_interrupted_releases_its_locks_when_freed(pool):
    tensor, interrupted = Tensor(0.0), transaction()
    with override_context(journal=None):
        interrupted.__enter__()
        tensor.data = 1.0
    read = pool.submit(lambda: tensor.data)
    assert_blocked(read)
    del interrupted
    assert read.result(TIMEOUT) == 1


def test_a_reader_that_has_blocked_a_writer_then_locks_only_its_own_tensors(pool):
    tensor, unrelated = Tensor(0.0), Tensor(0.0)

    def read_twice():
        def start_write():
            write = pool.submit(setattr, unrelated, "data", 1.0)
            assert_blocked(write)
            return write

        call_with_read_lock(lambda: [tensor], start_write).result(TIMEOUT)
        call_with_read_lock(lambda: [tensor], lambda: pool.submit(setattr, unrelated, "data", 2.0).result())

    pool.submit(read_twice).result(TIMEOUT)
    assert unrelated.item() == 2


def test_threads_that_write_to_different_rows_lose_nothing(pool):
    tensor, barrier = Tensor(np.zeros((4, 2))), threading.Barrier(4)

    def write_row(index):
        array = tensor.data
        barrier.wait(TIMEOUT)
        array[index] = index + 1
        return tensor.sum()

    list(pool.map(write_row, range(4)))
    assert_array_equal(tensor.data[:, 0], [1, 2, 3, 4])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_array_that_a_reader_holds_does_not_affect_an_update_in_place(backend, pool):
    weight = Tensor(np.zeros(3))

    @nn.jit(backend=backend)
    def take_step():
        weight.data += 1

    take_step()
    reader_copy = pool.submit(lambda: weight.data).result(TIMEOUT)
    take_step()
    assert (take_step.backend, reader_copy[0], weight.data[0]) == (backend, 1, 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_unreferenced_copy_is_freed_and_never_compared_again(backend):
    embedding, rows = nn.Embedding(20_000, 32, rng=0), np.arange(3)
    get_embeddings = nn.jit(lambda rows: embedding(rows).data, backend=backend)
    get_embeddings(rows)
    embedding.weight.data[0] = 7
    copy = weakref.ref(embedding.weight.data)
    assert get_embeddings(rows)[0, 0] == 7
    assert copy() is None
    tracemalloc.start()
    try:
        get_embeddings(rows)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100_000  # the weight has 2,560,000


def test_a_view_keeps_its_copy_tied_to_the_tensor():
    tensor = Tensor(np.zeros(4))
    view = tensor.data[1:]
    assert tensor.sum().item() == 0
    view[:] = 1
    assert tensor.sum().item() == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_stack_does_not_grow_with_the_number_of_optimisers(backend):
    model, x = nn.Dense(1, 1, rng=0), np.ones((2, 1))
    limit = sys.getrecursionlimit()
    try:
        for run_index in range(120):
            optimizer = nn.SGD(model.parameters(), 0.1)
            history = nn.train(model, nn.MSELoss(), (x, x), optimizer, epochs=1, backend=backend)
            if run_index == 0:  # after the imports. A lower limit needs fewer runs.
                sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    finally:
        sys.setrecursionlimit(limit)
    assert history.backend == backend
    assert history.loss[-1] < 1e-10


def run_in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(TIMEOUT)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def repeat_in_thread(pool, function):
    has_started, must_stop = threading.Event(), threading.Event()

    def repeat():
        while not must_stop.is_set():
            has_started.set()
            function()

    future = pool.submit(repeat)
    try:
        has_started.wait(TIMEOUT)
        yield
    finally:
        must_stop.set()
        future.result(TIMEOUT)


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_call_sees_steps_atomically(backend, pool):
    a, b = Tensor(np.zeros(50_000)), Tensor(np.zeros(50_000))

    @nn.jit(backend=backend)
    def take_step():
        a.data = a + 1
        b.data = b + 1

    get_range = nn.jit(lambda: (np.minimum(a, b).min().item(), np.maximum(a, b).max().item()), "native")
    get_range()
    ranges = set()
    with repeat_in_thread(pool, take_step):
        while len(ranges) < 50:
            ranges.add(get_range())
    assert all(low == high for low, high in ranges)


@pytest.mark.filterwarnings("ignore:jit cannot compile")  # if a step falls between the two runs of a capture
def test_a_capture_does_not_undo_another_threads_step(pool):
    weight, step_count = Tensor(np.zeros(100)), itertools.count()

    def take_step():
        weight.data = weight + 1
        next(step_count)

    with repeat_in_thread(pool, take_step):
        for _ in range(5):
            compute_sum = nn.jit(lambda: np.sin(weight).sum().item())
            compute_sum.expected_call_count = 10**6
            compute_sum()
    assert_array_equal(weight.data, next(step_count))


@needs_fork
@allows_fork
def test_child_inherits_no_mutex_and_no_partial_step(pool):
    a, b, mutex = Tensor(0), Tensor(0), Mutex()

    def take_step():
        with mutex, transaction():
            a.data += 1
            time.sleep(0.01)
            b.data += 1

    def check_child():
        with mutex:
            assert a.data == b.data

    with repeat_in_thread(pool, take_step):
        for _ in range(3):
            run_in_child(check_child)


@needs_fork
@allows_fork
def test_a_child_compiles_after_a_fork_while_another_thread_compiles(pool):
    factors = itertools.count(1.5)

    def compile_new_kernel():
        factor, length = next(factors), int(next(factors))
        scale = nn.jit(lambda x: np.tanh(x) * factor, backend="native")
        assert scale(np.full(length, 50.0))[0] == factor

    def check_child():
        assert gc.isenabled()
        compile_new_kernel()

    with repeat_in_thread(pool, compile_new_kernel):
        for _ in range(4):
            run_in_child(check_child)


@pytest.mark.usefixtures("timer_signals")
def test_a_transaction_never_discards_an_exception_from_a_signal_handler():
    script = """if True:
        import signal
        from tinygrad_nn.autograd.transactions import transaction
        def time_out(number, frame):
            raise TimeoutError
        signal.signal(signal.SIGALRM, time_out)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    with transaction():
                        pass
            except TimeoutError:
                continue
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
