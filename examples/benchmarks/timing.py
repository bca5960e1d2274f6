"""Timing: one process for each implementation, run in round-robin order, and the median of several rounds."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .workloads import Workload

PEAK_MATRIX_SIZE = 2048  # the order of the square matrices whose product measures the peak FLOP/s


class Result(NamedTuple):
    cold: float  # seconds to import the library, compile and run, in a new process
    warm: float  # median seconds of the later runs
    loss: float


def measure_seconds(run: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    run()
    return time.perf_counter() - start_time


def _serve_runs(pipe: Any, implementation: Callable[..., Any], *arguments: Any) -> None:
    run = None
    pipe.send("ready")
    while pipe.recv():
        start_time = time.perf_counter()
        run = run or implementation(*arguments)
        loss = run()
        pipe.send((time.perf_counter() - start_time, loss))


def run_benchmark(
    implementations: Mapping[str, Callable[..., Any]], workload: Workload, rounds: int, same_loss: bool = True
) -> dict[str, Result]:
    context, data, weights = (
        multiprocessing.get_context("spawn"),
        workload.make_data(),
        workload.make_weights(),
    )
    pipes, processes = {}, []
    for name, implementation in implementations.items():
        pipes[name], child_pipe = context.Pipe()
        processes.append(
            context.Process(
                target=_serve_runs, args=(child_pipe, implementation, workload, data, weights), daemon=True
            )
        )
        processes[-1].start()
        child_pipe.close()
        pipes[name].recv()
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in implementations}
    for _ in range(1 + rounds):
        for name, pipe in pipes.items():
            time.sleep(0.15)  # until the previous implementation's threads have stopped spinning
            pipe.send(True)
            runs[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    results = {
        name: Result(samples[0][0], statistics.median(seconds for seconds, _ in samples[1:]), samples[-1][1])
        for name, samples in runs.items()
    }
    losses = [result.loss for result in results.values()]
    if same_loss and not max(losses) <= 1.05 * min(losses):
        raise AssertionError(f"{workload.name}: the implementations ended at different losses: {results}")
    return results


def _measure_matmul_flops(size: int, dtype: str) -> float:
    a, b, out = np.random.default_rng(0).normal(size=(3, size, size)).astype(dtype)
    return 2 * size**3 / min(measure_seconds(lambda: np.matmul(a, b, out=out)) for _ in range(10))


@cache
def measure_peak_flops(dtype: str) -> float:
    """Floating-point operations per second: the best throughput of a large `np.matmul` on all cores."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_matmul_flops, PEAK_MATRIX_SIZE, dtype).result()
