"""The loss and the metrics of a model in eval mode, on validation or training data."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..autograd.context import override_context
from ..autograd.core import Tensor, Value, as_tensor
from ..autograd.tree_util import tree_leaves, tree_map, tree_unflatten
from ..compiler import Jitted, limit_blas_threads
from ..ir.shape_tracer import make_placeholder
from ..nn.batch_analysis import BatchAnalysis
from ..nn.prediction import get_batch_analysis
from ..nn.tables import MIN_CHUNK_SIZE, densify_targets, split_into_chunks
from .data import Dataset
from .mean_weight import MeanWeight, is_weighted
from .objective import Objective

type Metrics = Mapping[str, Callable[..., Any]]


class _ChunkPlan(NamedTuple):
    slices: list[slice]
    has_chunk_costs: bool  # the loss is the mean of the chunks' losses, so it needs no concatenated outputs
    mean_weight: float | None = None


class Evaluator:
    """Evaluates in chunks where that provably gives the same result. Metrics get all samples."""

    def __init__(self, model: Any, loss: Any, metrics: Metrics, jitted: Jitted) -> None:
        self.model, self.loss, self.metrics = model, loss, metrics
        self._evaluate_batch = jitted
        self._model_analysis = get_batch_analysis(self.model)
        self._unchunked_plans: dict[Dataset, _ChunkPlan] = {}  # valid whatever a callback changes
        self._loss_analyses: dict[Dataset, tuple[BatchAnalysis, float | None]] = {}

    def evaluate(
        self, datasets: Iterable[Dataset], step_backend: str, with_loss: bool, cache_plan: bool = True
    ) -> tuple[float, dict[str, float]]:
        """Return the loss and each metric's score. `step_backend` is the backend of the training steps."""
        if step_backend == "native" and self._evaluate_batch.backend != "native":
            with limit_blas_threads():
                return self._evaluate_chunks(datasets, with_loss, cache_plan)
        return self._evaluate_chunks(datasets, with_loss, cache_plan)

    def _evaluate_chunks(
        self, datasets: Iterable[Dataset], with_loss: bool, cache_plan: bool
    ) -> tuple[float, dict[str, float]]:
        costs, chunk_sizes, outputs = [], [], []
        for dataset in datasets:
            slices, has_chunk_costs, mean_weight = self._get_plan(dataset, with_loss, cache_plan)
            needs_output = bool(self.metrics) or not has_chunk_costs
            for chunk in slices:
                batch = dataset.get_batch(dataset.get_table_indices(chunk))
                inputs, targets = batch[: dataset.input_count], batch[dataset.input_count :]
                cost, output = self._evaluate_batch(
                    self.model, self.loss, has_chunk_costs, needs_output, mean_weight, inputs, *targets
                )
                costs.append(cost)
                chunk_sizes.append(len(batch[0]))
                if needs_output:
                    outputs.append((output, *densify_targets(targets)))
        if len(costs) == 1 and not outputs:
            return costs[0], {}
        loss = np.nan if costs[0] is None else float(np.average(costs, weights=chunk_sizes))
        if not outputs:
            return loss, {}
        with override_context(grad_enabled=False, inference_mode=True):
            output, *targets = _concatenate_trees(outputs)
            if with_loss and costs[0] is None:
                loss = as_tensor(self.loss(output, *targets)).item()
        arrays = [tree_map(np.asarray, item) for item in (output, *targets[:1])]
        return loss, {name: float(metric(*arrays)) for name, metric in self.metrics.items()}

    def is_single_chunk(self, dataset: Dataset) -> bool:
        return len(self._get_plan(dataset, with_loss=True, cache_plan=True).slices) == 1

    def _get_plan(self, dataset: Dataset, with_loss: bool, cache_plan: bool) -> _ChunkPlan:
        if plan := self._unchunked_plans.get(dataset):
            return plan
        if len(slices := self._choose_slices(dataset)) == 1:
            plan = _ChunkPlan(slices, with_loss)
            if cache_plan:
                self._unchunked_plans[dataset] = plan
            return plan
        if self.loss is None or not with_loss:
            return _ChunkPlan(slices, with_loss)
        if dataset not in self._loss_analyses:
            has_weights = is_weighted(self.loss, dataset)
            mean_weight = MeanWeight(self.model, self.loss).add_dataset(dataset) if has_weights else None
            function = partial(_compute_loss, self.model, self.loss, mean_weight, dataset.input_count)
            self._loss_analyses[dataset] = BatchAnalysis(function), mean_weight
        analysis, mean_weight = self._loss_analyses[dataset]
        dense_targets = [
            make_placeholder(table.shape, table.dtype) for table in dataset.tables[dataset.input_count :]
        ]
        is_mean = analysis.is_batch_mean([*dataset.tables[: dataset.input_count], *dense_targets], slices)
        return _ChunkPlan(slices, is_mean, mean_weight)

    def _choose_slices(self, dataset: Dataset) -> list[slice]:
        analysis, sample_count = self._model_analysis, dataset.sample_count
        unchunked = [slice(0, sample_count)]
        if self.loss is None:
            slices = split_into_chunks(dataset.tables, sample_count)
            return slices if len(slices) > 1 and analysis.is_batch_mean(dataset.tables, slices) else unchunked
        inputs = dataset.tables[: dataset.input_count]
        if (
            sample_count <= MIN_CHUNK_SIZE
            or (shapes := analysis.infer_output_shapes(inputs, sample_count)) is None
        ):
            return unchunked
        slices = split_into_chunks(inputs, sample_count, width=sum(map(math.prod, shapes)) // sample_count)
        return slices if len(slices) > 1 and analysis.is_per_sample(inputs, slices) else unchunked


def _compute_loss(model: Any, loss: Any, mean_weight: float | None, input_count: int, *batch: Value) -> Any:
    options = {} if mean_weight is None else {"mean_weight": mean_weight}
    return loss(model(*batch[:input_count]), *batch[input_count:], **options)


def evaluate_batch(
    model: Any, loss: Any, with_cost: bool, with_output: bool, mean_weight: Any, inputs: Any, *targets: Value
) -> tuple[Any, Any]:
    """The loss and the output of one batch in eval mode. Each is None unless it is requested."""
    with override_context(grad_enabled=False, inference_mode=True):
        if loss is None:
            return model(*inputs, *targets).item(), None
        output, cost = model(*inputs), None
        if with_cost:
            options = {} if mean_weight is None else {"mean_weight": mean_weight}
            cost = as_tensor(loss(output, *densify_targets(targets), **options)).item()
        if not with_output:
            return cost, None
        # Metrics take arrays. A loss that is computed later needs the Tensors, which may carry logits.
        return cost, tree_map(_as_array, output) if with_cost else output


def evaluate_batch_loss(objective: Objective, *batch: Value) -> Any:
    """`evaluate_batch` with the signature that a `BatchLoop` needs."""
    inputs, targets = batch[: objective.input_count], batch[objective.input_count :]
    return evaluate_batch(objective.model, objective.loss, True, False, None, inputs, *targets)[0]


def _as_array(value: Value) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def _concatenate_trees(trees: list[Any]) -> Any:
    """One pytree with all the samples, from one pytree per chunk."""
    if len(trees) == 1:
        return trees[0]
    return tree_unflatten(trees[0], map(np.concatenate, zip(*map(tree_leaves, trees), strict=True)))
