import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from tinygrad_nn.autograd.locks import call_with_read_lock
from tinygrad_nn.compiler.runtime.blas import limit_blas_threads


def get_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_blas_threads():
    with ThreadPoolExecutor(1) as pool:  # a thread that has ended no longer controls OpenBLAS
        limiter = pool.submit(threadpool_limits, 2, "blas").result()
    if get_thread_counts() != {2}:
        pytest.skip("needs a BLAS whose thread limit is per process")
    yield
    with limiter:
        pass


def test_the_limit_is_restored_by_the_last_of_two_overlapping_threads():
    second_entered, first_exited = threading.Event(), threading.Event()

    def hold_limit():
        with limit_blas_threads():
            second_entered.set()
            first_exited.wait()
            return get_thread_counts()

    with ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            second = pool.submit(hold_limit)
            second_entered.wait()
        first_exited.set()
        assert second.result() == {1}
    assert get_thread_counts() == {2}


def test_a_reader_on_another_thread_sets_no_limit():
    def read_counts():
        with limit_blas_threads():
            return get_thread_counts()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call_with_read_lock, list, read_counts).result() == {2}


def test_a_library_that_is_loaded_later_is_limited_too():
    script = """if True:
        from threadpoolctl import threadpool_info, threadpool_limits
        from tinygrad_nn.compiler.runtime.blas import limit_blas_threads
        with limit_blas_threads():
            pass
        import scipy.linalg
        with threadpool_limits(2), limit_blas_threads():
            print({library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"})
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "{1}"
