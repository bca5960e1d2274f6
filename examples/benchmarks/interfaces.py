"""The library's other entry points, each compared with a baseline: a peer, or a plain `train` call."""

import importlib
import operator
import statistics
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .implementations import (
    Run,
    build_our_training,
    get_train_options,
    prepare_jax_loop,
    prepare_our_eager_loop,
    prepare_our_jitted_loop,
    prepare_our_train,
    prepare_pytorch,
)
from .layers import Recurrent, stack_layers
from .predictions import (
    make_exported_predictor,
    make_onnx_lstm_predictor,
    make_our_predictor,
    prepare_predictions,
)
from .timing import measure_seconds, run_benchmark
from .workloads import WORKLOADS, Workload

DIGITS, MINIBATCH = WORKLOADS["digits"], WORKLOADS["minibatch"]
WINDOW = replace(WORKLOADS["lstm"], body=stack_layers((40, 8), (Recurrent, "LSTM", 32, True)), epochs=5000)
LARGE = replace(WORKLOADS["wide"], sizes=(1024, 1024, 1024, 10), sample_count=2560, batch_size=256, epochs=1)
CLOSE_COMPARISON_ROUNDS = 41  # many short rounds, so that system noise affects both implementations
NEW_NETWORK_COUNT = 15  # timed networks, after one warm-up network
NEW_MODEL_COUNT = 20


class Comparison(NamedTuple):
    """Two implementations, for one row of the table."""

    ours: Callable[..., Run]
    baseline_name: str
    baseline: Callable[..., Run]
    workload: Workload
    goal: float | None = None
    same_loss: bool = True
    rounds: int | None = None  # overrides --rounds


def _time_first_run(implementation: Callable[..., Run], workload: Workload, data: Any, weights: Any) -> Run:
    """The run returns the seconds of the workload's first run in the process, including compilation."""
    seconds = measure_seconds(implementation(workload, data, weights))
    return lambda: seconds


def _time_first_run_in_warm_process(
    implementation: Callable[..., Run], workload: Workload, data: Any, weights: Any
) -> Run:
    """As `_time_first_run`, after another workload has triggered the library's lazy imports."""
    warm_up = WORKLOADS["planar"]
    implementation(warm_up, warm_up.make_data(), warm_up.make_weights())()
    return _time_first_run(implementation, workload, data, weights)


def _prepare_new_widths(backend: str, workload: Workload, data: Any, weights: Any) -> Run:
    """Each run trains a network whose hidden widths, within 12 of the workload's, are new to the process."""
    from tinygrad_nn import train

    rng, networks = np.random.default_rng(0), []
    hidden = [
        width + rng.permutation(np.arange(-12, 13))[: NEW_NETWORK_COUNT + 1] for width in workload.sizes[1:-1]
    ]
    for widths in np.transpose(hidden).tolist():
        new_workload = replace(workload, sizes=(workload.sizes[0], *widths, workload.sizes[-1]))
        networks.append(build_our_training(new_workload, new_workload.make_weights()))

    def run() -> float:
        model, loss, optimizer = networks.pop()
        return train(model, loss, data, optimizer, **get_train_options(workload, backend=backend)).epoch_loss[
            -1
        ]

    return run


def _time_new_width_compilation(workload: Workload, data: Any, weights: Any) -> Run:
    """The run returns the median seconds of a `_prepare_new_widths` run on the native back end."""
    run = _prepare_new_widths("native", workload, data, weights)
    run()
    seconds = statistics.median(measure_seconds(run) for _ in range(NEW_NETWORK_COUNT))
    return lambda: seconds


def _prepare_eight_fits(threads: int, workload: Workload, data: Any, weights: Any) -> Run:
    fits = [prepare_our_train(workload, data, weights)] * 8

    def run() -> float:
        with ThreadPoolExecutor(threads) as pool:
            return sum((pool.map if threads > 1 else map)(operator.call, fits))

    return run


def _time_import(workload: Workload, data: Any, weights: Any) -> Run:
    seconds = measure_seconds(lambda: importlib.import_module("tinygrad_nn"))
    return lambda: seconds


def _prepare_with_callback(workload: Workload, data: Any, weights: Any) -> Run:
    return prepare_our_train(workload, data, weights, callbacks=[lambda history: None])


def _prepare_with_dropout(workload: Workload, data: Any, weights: Any) -> Run:
    from tinygrad_nn import Dropout, Sequential, train

    def run() -> float:
        model, loss, optimizer = build_our_training(workload, weights)
        model = Sequential(model[0], Dropout(0.1), model[1:])
        return train(model, loss, data, optimizer, **get_train_options(workload)).epoch_loss[-1]

    return run


def _prepare_call_per_epoch(workload: Workload, data: Any, weights: Any) -> Run:
    from tinygrad_nn import train

    def run() -> float:
        model, loss, optimizer = build_our_training(workload, weights)
        options = get_train_options(workload, epochs=1)
        return [
            train(model, loss, data, optimizer, **options).epoch_loss[-1] for _ in range(workload.epochs)
        ][-1]

    return run


def _prepare_new_models(workload: Workload, data: Any, weights: Any) -> Run:
    """The workload's epochs are divided among `NEW_MODEL_COUNT` models of one architecture."""
    run = prepare_our_train(replace(workload, epochs=workload.epochs // NEW_MODEL_COUNT), data, weights)
    return lambda: [run() for _ in range(NEW_MODEL_COUNT)][-1]


def _prepare_with_early_stopping(workload: Workload, data: Any, weights: Any) -> Run:
    return prepare_our_train(
        workload, data, weights, validation=(data[0][:256], data[1][:256]), patience=workload.epochs
    )


def _prepare_without_layers(workload: Workload, data: Any, weights: Any) -> Run:
    """Plain tensors with samples in columns, and `gradient` under `jit`."""
    import tinygrad_nn as nn

    initial_values = [w if w.ndim == 2 else w[:, None] for w in weights]
    params = [nn.Tensor(values, requires_grad=True) for values in initial_values]
    x, y = nn.Tensor(data[0].T), nn.Tensor(nn.onehot(data[1], workload.sizes[-1], axis=0))

    def cost() -> Any:
        W1, b1, W2, b2, W3, b3 = params
        scores = W3 @ nn.relu(W2 @ nn.relu(W1 @ x + b1) + b2) + b3
        return -(y * nn.log_softmax(scores, axis=0)).sum(axis=0).mean()

    @nn.jit
    def step() -> None:
        grads = nn.gradient(cost, params)
        for p in params:
            p -= workload.lr * grads[p]

    def run() -> float:
        for param, values in zip(params, initial_values, strict=True):
            param.data = values
        for _ in range(workload.epochs):
            step()
        return cost().item()

    return run


def _prepare_classifier(library: str, workload: Workload, data: Any, weights: Any) -> Run:
    """The default estimator on scikit-learn's unscaled digits. The run returns the number of epochs."""
    from sklearn.datasets import load_digits

    if library == "scikit-learn":
        from sklearn.neural_network import MLPClassifier
    else:
        from tinygrad_nn.sklearn import MLPClassifier
    x, y = load_digits(return_X_y=True)

    def run() -> float:
        with warnings.catch_warnings(action="ignore"):
            return float(
                sum(MLPClassifier(random_state=seed).fit(x, y).n_iter_ for seed in range(workload.epochs))
            )

    return run


def _iter_loop_comparisons() -> Iterator[tuple[str, Comparison]]:
    for name in ("planar", "digits", "minibatch"):
        workload = replace(WORKLOADS[name], epochs=WORKLOADS[name].epochs // 20)
        against_pytorch = Comparison(
            prepare_our_eager_loop, "PyTorch", prepare_pytorch, workload, 1, rounds=CLOSE_COMPARISON_ROUNDS
        )
        yield (
            f'{name} step, `backend="numpy"`',
            against_pytorch._replace(ours=partial(prepare_our_train, backend="numpy")),
        )
        yield f"{name} step, hand-written loop", against_pytorch
    for name in ("planar", "minibatch"):
        yield (
            f"{name} step under `jit`",
            Comparison(prepare_our_jitted_loop, "JAX's jitted step", prepare_jax_loop, WORKLOADS[name], 4),
        )
    yield (
        "digits by hand under `jit`",
        Comparison(_prepare_without_layers, "plain `train`", prepare_our_train, DIGITS, 0.8),
    )


def _iter_option_comparisons() -> Iterator[tuple[str, Comparison]]:
    variants = {
        "shuffled": (partial(prepare_our_train, shuffle=True), None),
        "dropout": (_prepare_with_dropout, None),
        "a callback": (_prepare_with_callback, None),
        "256 validation rows and patience": (_prepare_with_early_stopping, 0.75),
        "a `train` call for each epoch": (_prepare_call_per_epoch, None),
    }
    for name, (variant, goal) in variants.items():
        yield (
            f"minibatch step, {name}",
            Comparison(variant, "plain `train`", prepare_our_train, MINIBATCH, goal, same_loss=False),
        )
    yield (
        "digits step, a callback",
        Comparison(_prepare_with_callback, "plain `train`", prepare_our_train, DIGITS),
    )
    on_threads = Comparison(
        partial(_prepare_eight_fits, 2), "one after another", partial(_prepare_eight_fits, 1), MINIBATCH, 1.7
    )
    yield "a step of each of eight fits, on two threads", on_threads


def _iter_short_run_comparisons() -> Iterator[tuple[str, Comparison]]:
    workloads = {}
    for batches, epochs in ((1, 1), (10, 1), (30, 1), (25, 4), (30, 10), (40, 25)):
        workload = replace(MINIBATCH, sample_count=batches * MINIBATCH.batch_size, epochs=epochs)
        workloads[f"{workload.steps}-step minibatch run"] = workload
    workloads[f"{LARGE.steps}-step run, 1024 wide"] = LARGE
    auto, numpy = partial(_prepare_new_widths, "auto"), partial(_prepare_new_widths, "numpy")
    for name, workload in workloads.items():
        yield (
            f"default back end, {name}",
            Comparison(auto, '`backend="numpy"`', numpy, workload, 0.9, rounds=NEW_NETWORK_COUNT),
        )


def _iter_new_model_comparisons() -> Iterator[tuple[str, Comparison]]:
    for workload in (
        replace(WORKLOADS["planar"], epochs=6000),
        replace(MINIBATCH, sample_count=30 * MINIBATCH.batch_size, epochs=200),
        replace(DIGITS, epochs=6000),
    ):
        baseline = "one model for 6,000 steps", prepare_our_train
        yield (
            f"{workload.name} step, twenty new models of 300 steps",
            Comparison(_prepare_new_models, *baseline, workload, 0.5, same_loss=False),
        )


def _iter_predict_comparisons() -> Iterator[tuple[str, Comparison]]:
    for label, predictor, sample_count, workload, goal in (
        ("batch of 1", make_exported_predictor, 1, replace(DIGITS, epochs=5000), 1.5),
        ("batch of 100,000", make_exported_predictor, 100_000, replace(DIGITS, epochs=20), 2),
        ("LSTM window, beside ONNX's LSTM operator", make_onnx_lstm_predictor, 1, WINDOW, 2),
        ("LSTM window, beside our exported file", make_exported_predictor, 1, WINDOW, 2),
    ):
        our_run, peer_run = (
            partial(prepare_predictions, each, sample_count) for each in (make_our_predictor, predictor)
        )
        yield f"`predict`, {label}", Comparison(our_run, "ONNX Runtime", peer_run, workload, goal)


def _iter_fit_comparisons() -> Iterator[tuple[str, Comparison]]:
    our_run, peer_run = (partial(_prepare_classifier, library) for library in ("ours", "scikit-learn"))
    yield (
        "`MLPClassifier().fit`",
        Comparison(our_run, "scikit-learn", peer_run, replace(DIGITS, epochs=3), same_loss=False),
    )


COMPARISONS = dict(
    [
        *_iter_loop_comparisons(),
        *_iter_option_comparisons(),
        *_iter_short_run_comparisons(),
        *_iter_new_model_comparisons(),
        *_iter_predict_comparisons(),
        *_iter_fit_comparisons(),
    ]
)
_native = partial(prepare_our_train, backend="native")
ONCE_PER_PROCESS = {  # (implementation, workload, goal in seconds)
    "import, after NumPy": (_time_import, DIGITS, ""),
    "compile the digits step": (partial(_time_first_run, _native), replace(DIGITS, epochs=1), ""),
    "compile new widths in a warm process": (_time_new_width_compilation, replace(MINIBATCH, epochs=1), 0.05),
    "first lstm run in a warm process": (
        partial(_time_first_run_in_warm_process, prepare_our_train),
        WORKLOADS["lstm"],
        "PyTorch's",
    ),
    "first lstm run in a warm process, PyTorch": (
        partial(_time_first_run_in_warm_process, prepare_pytorch),
        WORKLOADS["lstm"],
        "",
    ),
}


def generate_report(rounds: int, only: str = "") -> Iterator[str]:
    """Two tables, with the rows whose label contains the substring `only`."""
    yield "| Call | µs | Held to | µs | Speed ratio | Goal |\n|---|--:|---|--:|--:|--:|"
    for label, comparison in COMPARISONS.items():
        if only.lower() in label.lower():
            implementations = {"ours": comparison.ours, comparison.baseline_name: comparison.baseline}
            our_result, peer_result = run_benchmark(
                implementations, comparison.workload, comparison.rounds or rounds, comparison.same_loss
            ).values()
            times = [
                f"{1e6 * result.warm / comparison.workload.steps:,.1f}"
                for result in (our_result, peer_result)
            ]
            goal = f"{comparison.goal}×" if comparison.goal else ""
            ratios = f"{peer_result.warm / our_result.warm:.2f}× | {goal}"
            yield f"| {label} | {times[0]} | {comparison.baseline_name} | {times[1]} | {ratios} |"

    yield "\n| Once in a process | Seconds | Goal |\n|---|--:|--:|"
    for label, (implementation, workload, goal) in ONCE_PER_PROCESS.items():
        if only.lower() in label.lower():
            results = [
                run_benchmark({"ours": implementation}, workload, 1, same_loss=False)["ours"]
                for _ in range(rounds)
            ]
            yield f"| {label} | {statistics.median(result.loss for result in results):.3f} | {goal} |"
