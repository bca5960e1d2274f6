"""A Jacobian and per-sample gradients, compared with `torch.func`. A run returns its result's L1 norm."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .implementations import Run, build_our_training, build_pytorch_model
from .timing import run_benchmark
from .workloads import WORKLOADS, Workload

JACOBIAN = Workload("jacobian", (60, 64, 150), "tanh", "mse", 2, 2, "sgd", lr=0, epochs=500, goal=2)
PER_SAMPLE = replace(WORKLOADS["minibatch"], sample_count=128, batch_size=128, epochs=200, goal=2)


def _repeat_call(workload: Workload, call: Callable[[], list[Any]]) -> Run:
    def run() -> float:
        for _ in range(workload.epochs):
            parts = call()
        return float(sum(np.abs(part.detach().numpy()).sum() for part in parts))

    return run


def prepare_our_jacobian(workload: Workload, data: Any, weights: Any, compiled: bool = True) -> Run:
    from tinygrad_nn import jacobian

    compute_jacobian, x = jacobian(build_our_training(workload, weights)[0].freeze()), data[0][0]
    compute_jacobian = compute_jacobian if compiled else compute_jacobian.function
    return _repeat_call(workload, lambda: [compute_jacobian(x)])


def prepare_pytorch_jacobian(workload: Workload, data: Any, weights: Any) -> Run:
    import torch

    compute_jacobian = torch.func.jacrev(build_pytorch_model(workload, weights).requires_grad_(False))
    x = torch.from_numpy(data[0][0])
    return _repeat_call(workload, lambda: [compute_jacobian(x)])


def prepare_our_per_sample(workload: Workload, data: Any, weights: Any, compiled: bool = True) -> Run:
    from tinygrad_nn import functional_call, grad, vmap

    model, loss, _ = build_our_training(workload, weights)

    def cost(state: Any, x: Any, y: Any) -> Any:
        return loss(functional_call(model, state, x[None]), y[None])

    per_sample_gradients, state = vmap(grad(cost), (None, 0, 0)), model.state_dict()
    per_sample_gradients = per_sample_gradients if compiled else per_sample_gradients.function
    return _repeat_call(workload, lambda: list(per_sample_gradients(state, *data).values()))


def prepare_pytorch_per_sample(workload: Workload, data: Any, weights: Any) -> Run:
    import torch
    from torch.func import functional_call, grad, vmap

    model, tensors = build_pytorch_model(workload, weights), [torch.from_numpy(part) for part in data]

    def cost(state: Any, x: Any, y: Any) -> Any:
        return torch.nn.functional.cross_entropy(functional_call(model, state, x[None]), y[None])

    per_sample_gradients, state = vmap(grad(cost), (None, 0, 0)), dict(model.state_dict())
    return _repeat_call(workload, lambda: list(per_sample_gradients(state, *tensors).values()))


BENCHMARKS = {
    "`jacobian`, 150 × 60": (JACOBIAN, prepare_our_jacobian, prepare_pytorch_jacobian),
    "per-sample gradients, 128 rows": (PER_SAMPLE, prepare_our_per_sample, prepare_pytorch_per_sample),
}


def generate_report(rounds: int) -> Iterator[str]:
    """Table rows: the call, its time, the time of `torch.func`, and their ratio."""
    yield "| Call | µs | `torch.func`, µs | Speed ratio |\n|---|--:|--:|--:|"
    for label, (workload, ours, theirs) in BENCHMARKS.items():
        implementations = {
            label: ours,
            f"{label}, before it compiles": partial(ours, compiled=False),
            "peer": theirs,
        }
        results = run_benchmark(implementations, workload, rounds)
        peer = results.pop("peer").warm
        for name, result in results.items():
            times = [f"{1e6 * seconds / workload.steps:,.1f}" for seconds in (result.warm, peer)]
            yield f"| {name} | {times[0]} | {times[1]} | {peer / result.warm:.2f}× |"
