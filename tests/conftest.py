import gc
import os
import sys

# Before NumPy loads. Idle threads of BLAS and OpenMP would spin on the cores of the other test processes.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive", MPLBACKEND="Agg")

import pytest
from hypothesis import HealthCheck, settings

from tinygrad_nn import manual_seed

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    manual_seed(0)


@pytest.fixture
def timer_signals():
    """For a test whose SIGALRM handler raises.

    Python discards an exception in a GC callback or a finaliser, and Hypothesis and other tests leave both.
    """
    if sys.platform == "win32":
        pytest.skip("needs setitimer")
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    gc.freeze()
    yield
    gc.unfreeze()
    gc.callbacks[:0] = callbacks
