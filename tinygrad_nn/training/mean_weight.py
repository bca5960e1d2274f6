"""The mean sample weight. A weighted loss divides by it, since a per-batch mean would cancel the weights."""

import math
from typing import Any

from ..autograd.arrays import Shape, is_sparse
from ..autograd.context import override_context
from ..autograd.transactions import transaction
from ..nn.losses import Loss
from ..nn.prediction import get_batch_analysis
from ..nn.tables import split_into_chunks
from .data import Dataset


def is_weighted(loss: Any, dataset: Dataset) -> bool:
    targets = dataset.tables[dataset.input_count :]
    return isinstance(loss, Loss) and bool(targets) and loss.is_weighted(*targets[1:2])


class MeanWeight:
    """A running mean over the samples of every added dataset."""

    def __init__(self, model: Any, loss: Any) -> None:
        self.model, self.loss = model, loss
        self.weight_sum, self.sample_count = 0.0, 0
        self._analysis = get_batch_analysis(model)
        self._output_shapes: dict[tuple[Shape, ...], Shape] = {}  # by the shapes of the inputs

    def add_dataset(self, dataset: Dataset) -> float:
        self.weight_sum += self._sum_weights(dataset)
        self.sample_count += dataset.sample_count
        return self.weight_sum / self.sample_count

    def _sum_weights(self, dataset: Dataset) -> float:
        """The sum, over the samples of `dataset`, of each sample's mean weight."""
        inputs, targets = dataset.tables[: dataset.input_count], dataset.tables[dataset.input_count :]
        all_samples = slice(0, dataset.sample_count)
        if not self.loss.is_weighted():  # without class weights, the model's output shape is irrelevant
            weights = targets[1][dataset.get_table_indices(all_samples)]
            return float(weights.sum(dtype=float)) / max(math.prod(weights.shape[1:]), 1)
        shape = self._get_output_shape(dataset)
        slices = split_into_chunks(targets, dataset.sample_count, width=math.prod(shape[1:]))
        if len(slices) == 1 or not self._analysis.is_per_sample(inputs, slices):
            return self._sum_chunk_weights(dataset, all_samples, shape)
        return sum(
            self._sum_chunk_weights(dataset, chunk, (chunk.stop - chunk.start, *shape[1:]))
            for chunk in slices
        )

    def _sum_chunk_weights(self, dataset: Dataset, chunk: slice, output_shape: Shape) -> float:
        targets = [table[dataset.get_table_indices(chunk)] for table in dataset.tables[dataset.input_count :]]
        targets = [table.toarray() if is_sparse(table) else table for table in targets]
        return float(len(targets[0]) * self.loss.mean_weight(output_shape, *targets))

    def _get_output_shape(self, dataset: Dataset) -> Shape:
        inputs = dataset.tables[: dataset.input_count]
        key = tuple((dataset.sample_count, *table.shape[1:]) for table in inputs)
        if key not in self._output_shapes:
            shapes = self._analysis.infer_output_shapes(inputs, dataset.sample_count)
            self._output_shapes[key] = shapes[0] if shapes else self._run_model(dataset).shape
        return self._output_shapes[key]

    def _run_model(self, dataset: Dataset) -> Any:
        """The output for all the samples, in eval mode. State updates, such as random draws, are undone."""
        inputs = dataset.get_batch(dataset.get_table_indices(slice(0, dataset.sample_count)))[
            : dataset.input_count
        ]
        with (
            transaction(rollback=True),
            override_context(grad_enabled=False, inference_mode=True, in_jit=True),
        ):
            return self.model(*inputs)
