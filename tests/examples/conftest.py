import matplotlib as mpl
import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def single_blas_thread():
    """Limit BLAS here and in subprocesses. Its idle threads spin on the cores of the other test workers."""
    with threadpool_limits(1, user_api="blas"), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def low_resolution_figures():
    with mpl.rc_context({"savefig.dpi": 20}):
        yield
