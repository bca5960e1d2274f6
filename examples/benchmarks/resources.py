"""Memory use, scaling with the sample count, Ctrl-C latency, and two concurrent processes. Linux only."""

import multiprocessing
import os
import signal
import statistics
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .implementations import prepare_our_train
from .timing import measure_seconds
from .workloads import WORKLOADS


def _get_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _measure_scaling() -> Iterator[str]:
    yield "| Rows | Data, MB | Seconds for 3 shuffled epochs | Peak allocated, MB |\n|--:|--:|--:|--:|"
    for sample_count in (10_000, 100_000, 1_000_000):
        workload = replace(
            WORKLOADS["minibatch"], name="", sample_count=sample_count, batch_size=200, epochs=3
        )
        x, y = workload.make_data()
        with tempfile.TemporaryDirectory() as directory:
            np.save(f"{directory}/x.npy", x)
            data = np.load(f"{directory}/x.npy", mmap_mode="r"), y
            run = prepare_our_train(workload, data, workload.make_weights(), shuffle=True, backend="native")
            run()
            seconds = measure_seconds(run)
            tracemalloc.start()
            run()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        yield f"| {sample_count:,} | {x.nbytes / 1e6:.0f} | {seconds:.3f} | {peak / 1e6:.1f} |"


def _measure_memory_growth() -> str:
    base, sizes = replace(WORKLOADS["minibatch"], epochs=1), []
    data = base.make_data()
    for call in range(1000):
        workload = replace(base, sizes=(64, 3 + call % 125, 3 + call // 125, 10))
        prepare_our_train(workload, data, workload.make_weights(), backend="native")()
        if call + 1 in (100, 500, 1000):
            sizes.append(f"{_get_resident_megabytes():.0f}")
    return f"Resident MB after 100, 500 and 1,000 compiled models, each of a new shape: {', '.join(sizes)}"


def _measure_interrupt_latency() -> str:
    workload, latencies = replace(WORKLOADS["digits"], epochs=10**9), []
    run = prepare_our_train(workload, workload.make_data(), workload.make_weights())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
    for delay in np.linspace(0.5, 0.7, 10):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        start_time = time.perf_counter()
        try:
            run()
        except KeyboardInterrupt:
            latencies.append(time.perf_counter() - start_time - delay)
    return f"Longest of {len(latencies)} waits after Ctrl-C: {1000 * max(latencies):.0f} ms"


def _serve_runs(name: str, pipe: Any) -> None:
    workload = replace(WORKLOADS[name], epochs=4 * WORKLOADS[name].epochs)
    run = prepare_our_train(workload, workload.make_data(), workload.make_weights())
    while pipe.recv():
        pipe.send(run())


def _measure_concurrent_processes(name: str, rounds: int) -> str:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    for _, child_pipe in pipes:
        context.Process(target=_serve_runs, args=(name, child_pipe), daemon=True).start()

    def run(*indices: int) -> float:
        return measure_seconds(
            lambda: ([pipes[k][0].send(True) for k in indices], [pipes[k][0].recv() for k in indices])
        )

    run(0, 1)
    ratio = statistics.median(run(0, 1) / (run(0) + run(1)) for _ in range(rounds))
    for pipe, _ in pipes:
        pipe.send(False)
    return f"Two processes on {name}, side by side over taking turns: {ratio:.2f}"


def generate_report(rounds: int) -> Iterator[str]:
    yield from _measure_scaling()
    yield "\n" + _measure_interrupt_latency()
    yield from (_measure_concurrent_processes(name, rounds) for name in ("minibatch", "digits", "wide"))
    yield _measure_memory_growth()
