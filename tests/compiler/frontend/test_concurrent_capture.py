"""Captures on several threads, and inside a debugger's trace function."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tinygrad_nn as nn
from tinygrad_nn.compiler import Jitted
from tinygrad_nn.introspection import Monitor


def test_gc_stays_disabled_until_the_last_monitor_exits():
    second_started, first_finished, gc_states = threading.Event(), threading.Event(), []

    def run_monitored(function):
        Monitor().run(function)

    def record_gc_state():
        second_started.set()
        first_finished.wait()
        gc_states.append(gc.isenabled())

    thread = threading.Thread(target=run_monitored, args=(record_gc_state,))
    run_monitored(lambda: (thread.start(), second_started.wait()))
    first_finished.set()
    thread.join()
    assert gc_states == [False]
    assert gc.isenabled()


def test_threads_can_be_monitored_concurrently():
    """With sys.settrace, Python would lose instructions here."""
    x = np.ones((4, 2))

    def activation(z):
        return sum(part for part in (z, z))

    def fit(_):
        model = nn.Dense(2, 1, activation, rng=0)
        optimizer = nn.SGD(model.parameters(), 0.01)
        return nn.train(model, nn.MSELoss(), (x, x[:, :1]), optimizer, epochs=2, backend="native").loss

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(fit, range(30))) == [fit(0)] * 30
    finally:
        sys.setswitchinterval(interval)


def test_a_call_inside_a_trace_function_is_not_compiled():
    """Python sends no monitoring events there, so the factor would go unguarded."""
    settings, results = {"factor": 1.0}, []
    scaled = Jitted(lambda x: settings["factor"] * x)
    scaled.expected_call_count = 10**6

    def trace_function(frame, event, argument):
        results.append(scaled(np.ones(1)).item())

    previous_trace_function = sys.gettrace()
    sys.settrace(trace_function)
    try:
        (lambda: None)()
    finally:
        sys.settrace(previous_trace_function)
    settings["factor"] = 2.0
    assert [*results, scaled(np.ones(1)).item()] == [1.0, 2.0]
