"""Limits BLAS to one thread around compiled steps.

After a matrix product, BLAS's workers spin for about 0.1 s on the cores that compiled steps need.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from ...autograd.locks import Mutex, is_concurrent_reader
from ...autograd.shared_setting import SharedSetting

_controller_mutex = Mutex()  # threadpoolctl's own lock is not fork-safe


def _get_libraries(thread_local: bool) -> list[Any]:
    """The loaded BLAS libraries whose thread limit is per thread, or else those where it is per process."""
    import threadpoolctl  # here, to keep the package's import light

    with _controller_mutex:
        libraries = threadpoolctl.get_cached_controller().select(user_api="blas").lib_controllers
    return [
        library
        for library in libraries
        if thread_local
        == (library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp")
    ]


def _set_thread_counts(thread_counts: dict[Any, int]) -> None:
    from threadpoolctl import OpenBLASController

    with _controller_mutex:
        for library, count in thread_counts.items():
            library.set_num_threads(count)
        # Otherwise threadpoolctl ignores all other threads, including the one that restores the count.
        OpenBLASController.clear_controlling_thread()


@contextmanager
def _limit_libraries(thread_local: bool) -> Iterator[None]:
    original_counts = {library: library.get_num_threads() for library in _get_libraries(thread_local)}
    try:
        _set_thread_counts(dict.fromkeys(original_counts, 1))
        yield
    finally:
        _set_thread_counts(original_counts)


_process_exit_stack = ExitStack()
_process_limit = SharedSetting(
    lambda: _process_exit_stack.enter_context(_limit_libraries(thread_local=False)), _process_exit_stack.close
)


@contextmanager
def _limit_all_libraries() -> Iterator[None]:
    with _limit_libraries(thread_local=True), _process_limit.held():
        yield


def limit_blas_threads(enabled: bool = True) -> AbstractContextManager[None]:
    """A concurrent reader sets no limit, since that would change the rounding of other threads' products."""
    return _limit_all_libraries() if enabled and not is_concurrent_reader() else nullcontext()
