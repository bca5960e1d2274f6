"""Row-sparse updates: an embedding against PyTorch's `sparse=True`, and sparse text against scikit-learn."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .implementations import Run, get_train_options
from .timing import run_benchmark
from .workloads import WORKLOADS, Workload

TEST_DOCUMENT_COUNT = 2000


@dataclass(frozen=True)
class EmbeddingWorkload:
    """Regression on one token's vector. Each run continues from the previous run's weights."""

    optimizer: str  # "SGD" or "Adam"
    row_count: int = 150_000
    width: int = 48
    batch_size: int = 200
    steps: int = 2000
    lr: float = 0.01
    name: str = "embedding"

    def make_data(self) -> tuple[Any, Any]:
        tokens = np.random.default_rng(0).integers(self.row_count, size=self.steps * self.batch_size)
        return tokens, np.sin(tokens, dtype=np.float32)[:, None]

    def make_weights(self) -> list[Any]:
        rng = np.random.default_rng(1)
        shapes = [(self.row_count, self.width), (1, self.width), (1,)]
        return [0.1 * rng.standard_normal(shape, np.float32) for shape in shapes]


def prepare_ours(backend: str, workload: EmbeddingWorkload, data: Any, weights: list[Any]) -> Run:
    import tinygrad_nn as nn

    table = nn.Embedding(workload.row_count, workload.width, init=nn.zeros)
    model, loss = nn.Sequential(table, nn.Dense(workload.width, 1)), nn.MSELoss()
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data = weight
    make_optimizer = nn.SGD if workload.optimizer == "SGD" else partial(nn.Adam, lazy=True)
    optimizer = make_optimizer(model.parameters(), lr=workload.lr)
    options = {"batch_size": workload.batch_size, "shuffle": False, "progress": False, "backend": backend}
    return lambda: nn.train(model, loss, data, optimizer, **options).epoch_loss[-1]


def prepare_pytorch(workload: EmbeddingWorkload, data: Any, weights: list[Any]) -> Run:
    import torch

    table, head = (
        torch.nn.Embedding(workload.row_count, workload.width, sparse=True),
        torch.nn.Linear(workload.width, 1),
    )
    for parameter, weight in zip([table.weight, *head.parameters()], weights, strict=True):
        parameter.data = torch.tensor(weight)
    if workload.optimizer == "SGD":
        optimizers = [torch.optim.SGD([table.weight, *head.parameters()], workload.lr)]
    else:
        optimizers = [
            torch.optim.SparseAdam(table.parameters(), workload.lr),
            torch.optim.Adam(head.parameters(), workload.lr, fused=True),
        ]
    batches = list(zip(*[torch.from_numpy(array).split(workload.batch_size) for array in data], strict=True))

    def run() -> float:
        losses = []
        for tokens, targets in batches:
            for optimizer in optimizers:
                optimizer.zero_grad()
            cost = torch.nn.functional.mse_loss(head(table(tokens)), targets)
            cost.backward()
            for optimizer in optimizers:
                optimizer.step()
            losses.append(cost.item())
        return float(np.mean(losses))

    return run


def _split_documents(data: Any) -> list[list[Any]]:
    return [
        [array[rows] for array in data]
        for rows in (slice(-TEST_DOCUMENT_COUNT), slice(-TEST_DOCUMENT_COUNT, None))
    ]


def _make_scored_run(fit: Callable[[], Any], predict: Callable[[Any, Any], Any], test_set: Any) -> Run:
    """Each run trains the same new model. Only the first, which is not a warm run, computes its accuracy."""
    x, y = test_set
    accuracies: list[float] = []

    def run() -> float:
        model = fit()
        if not accuracies:
            accuracies.append(float(np.mean(predict(model, x) == y)))
        return accuracies[0]

    return run


def prepare_our_text(workload: Workload, data: Any, weights: list[Any]) -> Run:
    import tinygrad_nn as nn

    training_set, test_set = _split_documents(data)

    def fit() -> Any:
        nn.manual_seed(0)  # like scikit-learn, it initialises its own weights
        term_count, width, class_count = workload.sizes
        model = nn.Sequential(nn.Dense(term_count, width, nn.relu), nn.Dense(width, class_count, nn.softmax))
        optimizer = nn.Adam(model.parameters(), workload.lr, lazy=True)
        nn.train(model, nn.CrossEntropy(), tuple(training_set), optimizer, **get_train_options(workload))
        return model

    return _make_scored_run(fit, lambda model, x: nn.onecold(model.predict(x)), test_set)


def prepare_scikit_learn_text(workload: Workload, data: Any, weights: list[Any]) -> Run:
    from sklearn.neural_network import MLPClassifier

    training_set, test_set = _split_documents(data)
    options = {
        "batch_size": workload.batch_size,
        "max_iter": workload.epochs,
        "learning_rate_init": workload.lr,
    }
    model = MLPClassifier(workload.sizes[1:-1], alpha=0, shuffle=False, random_state=0, **options)

    def fit() -> Any:
        with warnings.catch_warnings(action="ignore"):  # one epoch does not converge
            return model.fit(*training_set)

    return _make_scored_run(fit, MLPClassifier.predict, test_set)


def _measure_steps(implementations: dict[str, Any], workload: Any, rounds: int) -> list[float]:
    """Each implementation's warm µs a step."""
    return [1e6 * x.warm / workload.steps for x in run_benchmark(implementations, workload, rounds).values()]


def generate_report(rounds: int) -> Iterator[str]:
    yield "| Embedding of 150,000 × 48, batch 200 | µs a step | PyTorch's | Speed ratio |\n|---|--:|--:|--:|"
    for optimizer, label in (("SGD", "`SGD`"), ("Adam", "`Adam(lazy=True)`, and `SparseAdam`")):
        implementations = {"ours": partial(prepare_ours, "auto"), "pytorch": prepare_pytorch}
        ours, peer = _measure_steps(implementations, EmbeddingWorkload(optimizer), rounds)
        yield f"| {label} | {ours:,.1f} | {peer:,.1f} | {peer / ours:.1f}× |"
    yield "\n| `SGD`, µs a step | 10,000 rows | 1,000,000 rows | Time ratio |\n|---|--:|--:|--:|"
    for backend, steps in (("numpy", 2000), ("native", 20_000)):
        workload = EmbeddingWorkload("SGD", steps=steps)
        (small,), (large,) = (
            _measure_steps(
                {"ours": partial(prepare_ours, backend)}, replace(workload, row_count=row_count), rounds
            )
            for row_count in (10_000, 1_000_000)
        )
        yield f"| {backend} | {small:,.1f} | {large:,.1f} | {large / small:.2f} |"
    text = WORKLOADS["text"]
    workload = replace(text, sample_count=text.sample_count + TEST_DOCUMENT_COUNT)
    implementations = {"`Adam(lazy=True)`": prepare_our_text, "scikit-learn": prepare_scikit_learn_text}
    results = run_benchmark(implementations, workload, rounds, same_loss=False)
    yield "\n| The text workload | µs a step | Test accuracy | Speed ratio |\n|---|--:|--:|--:|"
    for name, (_, seconds, accuracy) in results.items():
        ratio = results["scikit-learn"].warm / seconds
        yield f"| {name} | {1e6 * seconds / text.steps:,.0f} | {accuracy:.1%} | {ratio:.1f}× |"
