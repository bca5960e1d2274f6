import signal
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.lib.stride_tricks import as_strided

from tests.compiler.backend import random_cases
from tests.compiler.backend.guard_regions import guard_allocations
from tinygrad_nn.compiler import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect and SIGSEGV")


@pytest.mark.parametrize("seed", [1, 4])
def test_random_cases_stay_inside_their_buffers(seed):
    with guard_allocations() as allocations:
        random_cases.check(seed)
    assert allocations


def test_a_write_to_the_padding_is_detected():
    with pytest.raises(AssertionError, match="outside a buffer of 100 bytes"), guard_allocations():
        as_strided(memory.allocate_aligned(100), (101,))[100] = 0


def test_a_kernel_that_overruns_its_scratch_memory_is_detected():
    script = """if True:
        import resource
        import numpy as np
        from tests.compiler.backend.guard_regions import guard_allocations
        from tests.compiler.backend.helpers import capture_plan
        from tinygrad_nn import jit
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def run_new_program():
            function = jit(lambda x, w: np.tanh(x @ w).sum(), backend="native")
            return capture_plan(function, np.ones((64, 3)), np.ones((3, 5)))
        with guard_allocations():
            plan = run_new_program()
            print("in bounds", flush=True)
            plan.command_buffer.scratch_bytes = 64  # the next program shares the cached command buffer
            run_new_program()
    """
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[3], capture_output=True
    )
    assert (result.stdout, result.returncode) == (b"in bounds\n", -signal.SIGSEGV), result.stderr
