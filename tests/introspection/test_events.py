"""Monitoring leaves the interpreter as it found it."""

import gc
import signal
import sys

import pytest

from tinygrad_nn.autograd.context import context
from tinygrad_nn.introspection import Monitor


@pytest.mark.usefixtures("timer_signals")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a signal in a GC callback
def test_an_interrupt_at_any_moment_leaves_no_tool_and_no_paused_collector():
    def time_out(number, frame):
        raise TimeoutError

    def function():
        return 1

    previous, interrupt_count = signal.signal(signal.SIGALRM, time_out), 0
    try:
        for microseconds in range(1, 600):
            try:
                signal.setitimer(signal.ITIMER_REAL, microseconds * 1e-6)
                for _ in range(5):
                    monitor = Monitor()
                    monitor.add_root(function, "function")
                    monitor.run(function)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except TimeoutError:
                interrupt_count += 1
            assert gc.isenabled() and context.monitor is None
            assert "tinygrad_nn" not in map(sys.monitoring.get_tool, range(6))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interrupt_count > 0
