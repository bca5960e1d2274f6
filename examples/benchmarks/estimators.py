"""The per-call latency of the estimators, compared with scikit-learn's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .implementations import Run
from .timing import run_benchmark
from .workloads import WORKLOADS, Workload

BATCH_SIZE = 32


def _make_warm_classifier(library: str) -> tuple[Any, Any, Any]:
    """The default classifier after one batch of scikit-learn's digits, and the digits' X and y."""
    from sklearn.datasets import load_digits

    if library == "scikit-learn":
        from sklearn.neural_network import MLPClassifier
    else:
        from tinygrad_nn.sklearn import MLPClassifier
    x, y = load_digits(return_X_y=True)
    x = x / 16
    return (
        MLPClassifier(random_state=0).partial_fit(x[:BATCH_SIZE], y[:BATCH_SIZE], classes=np.arange(10)),
        x,
        y,
    )


def _prepare_partial_fit(library: str, workload: Workload, data: Any, weights: Any) -> Run:
    """Each run trains a new estimator, so it includes the eager calls and the compilation."""
    from sklearn.base import clone

    classifier, x, y = _make_warm_classifier(library)
    offsets = [call % (len(x) // BATCH_SIZE) * BATCH_SIZE for call in range(1, workload.epochs)]

    def run() -> float:
        mlp = clone(classifier).partial_fit(x[:BATCH_SIZE], y[:BATCH_SIZE], classes=classifier.classes_)
        for offset in offsets:
            mlp.partial_fit(x[offset : offset + BATCH_SIZE], y[offset : offset + BATCH_SIZE])
        return float(np.mean(mlp.loss_curve_))

    return run


def _prepare_predict_proba(
    sample_count: int, library: str, workload: Workload, data: Any, weights: Any
) -> Run:
    mlp, x, _ = _make_warm_classifier(library)
    x = x.take(range(sample_count), axis=0, mode="wrap")

    def run() -> float:
        for _ in range(workload.epochs):
            probabilities = mlp.predict_proba(x)
        return float(probabilities[-1].max())

    return run


BENCHMARKS: dict[str, tuple[Any, int]] = {  # (implementation, calls per run)
    f"`partial_fit`, one batch of {BATCH_SIZE} a call": (_prepare_partial_fit, 5000),
    "`predict_proba`, batch of 1": (partial(_prepare_predict_proba, 1), 5000),
    "`predict_proba`, batch of 100,000": (partial(_prepare_predict_proba, 100_000), 10),
}


def generate_report(rounds: int) -> Iterator[str]:
    """Table rows: the call, its time, the baseline, the baseline's time, and their ratio."""
    yield "| Call | µs | Held to | µs | Speed ratio |\n|---|--:|---|--:|--:|"
    for label, (prepare, call_count) in BENCHMARKS.items():
        implementations = {library: partial(prepare, library) for library in ("ours", "scikit-learn")}
        our_result, peer_result = run_benchmark(
            implementations, replace(WORKLOADS["digits"], epochs=call_count), rounds
        ).values()
        times = [f"{1e6 * result.warm / call_count:,.1f}" for result in (our_result, peer_result)]
        speedup = peer_result.warm / our_result.warm
        yield f"| {label} | {times[0]} | scikit-learn | {times[1]} | {speedup:.2f}× |"
