"""Statistics of one layer's outputs and gradients, accumulated over batches."""

from collections import Counter
from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.core import Node
from .layer_detection import Layer

MAX_FLAT_FRACTION = 0.9  # a unit that is flat on a larger fraction of the samples is dead or saturated
_SATURATED_DERIVATIVE = 0.02  # the derivative of tanh where its value is 0.99
_DEAD_DERIVATIVE = 0.001  # well below the negative slope of leaky_relu


class LayerAccumulator:
    def __init__(self, name: str, layer: Layer) -> None:
        self.name, self.activation = name, layer.activation_name
        self.is_hidden, self.is_saturating = layer.is_hidden, layer.is_saturating
        self.unit_count: int = layer.group_by_unit(layer.output).shape[1]
        self.duplicate_unit_count = _count_duplicate_units(layer.incoming_weights)
        self.has_zero_weights = not layer.weights[0].value.any()
        self.sample_count = 0
        self.affects_loss = False  # stays False for an output that the loss ignores
        self.flat_sample_counts: Any = None  # per unit
        self.saturated_output_count = 0  # over all samples, units and positions
        self.output_moments = np.zeros(3)  # count, sum, and sum of squares
        self.gradient_sums: list[Any] = [0.0] * len(layer.weights)
        self.signal_norm = np.float64(0)  # the L2 norm of the gradient with respect to the pre-activations
        self.input_rms: Any = None  # per feature: the maximum over batches of the root mean square
        self.max_abs_input = 0.0

    def add_batch(self, layer: Layer, gradients: dict[Node, Array], sample_count: int) -> None:
        """`gradients` are those of the batch's mean loss."""
        output = layer.output.astype(float)
        self.sample_count += sample_count
        self.affects_loss |= layer.pre_activation in gradients
        self.output_moments += output.size, output.sum(), np.square(output).sum()
        for index, weight in enumerate(layer.weights):
            batch_sum = sample_count * np.asarray(gradients.get(weight, 0), float)
            self.gradient_sums[index] = self.gradient_sums[index] + batch_sum
        batch_norm = sample_count * _compute_norm(gradients.get(layer.pre_activation, 0))
        self.signal_norm = np.hypot(self.signal_norm, batch_norm)
        if (derivative := layer.compute_activation_derivative()) is not None:
            self._add_derivative(abs(layer.group_by_unit(derivative)), sample_count)
        if layer.raw_input is not None:
            self._add_input(layer)

    def _add_derivative(self, magnitudes: Array, sample_count: int) -> None:
        if self.is_saturating:
            is_saturated = magnitudes < _SATURATED_DERIVATIVE
            self.saturated_output_count += int(is_saturated.sum())
            is_flat = is_saturated.mean(axis=2) > MAX_FLAT_FRACTION
        else:  # a filter that responds at one position of an image is not dead
            is_flat = (magnitudes < _DEAD_DERIVATIVE).all(axis=2)
        previous = 0 if self.flat_sample_counts is None else self.flat_sample_counts
        self.flat_sample_counts = sample_count * is_flat.mean(axis=0) + previous

    def _add_input(self, layer: Layer) -> None:
        values = layer.raw_input.astype(float)
        if isinstance(values, np.ndarray):
            mean_squares = np.square(layer.group_by_unit(values)).mean(axis=(0, 2))
        else:
            mean_squares = np.ravel(values.multiply(values).mean(axis=0))
        self.input_rms = np.maximum(np.sqrt(mean_squares), 0 if self.input_rms is None else self.input_rms)
        self.max_abs_input = max(self.max_abs_input, float(abs(values).max()))

    @property
    def output_std(self) -> float:
        mean, mean_square = self.output_moments[1:] / self.output_moments[0]
        return float(np.sqrt(np.maximum(mean_square - mean**2, 0)))

    @property
    def saturated_output_fraction(self) -> float:
        return float(self.saturated_output_count / self.output_moments[0])

    @property
    def flat_unit_count(self) -> int | None:
        if self.flat_sample_counts is None:
            return None
        return int(np.sum(self.flat_sample_counts > MAX_FLAT_FRACTION * self.sample_count))

    @property
    def always_flat_unit_count(self) -> int:
        return int(np.sum(self.flat_sample_counts > self.sample_count - 0.5))

    @property
    def gradient_rms(self) -> float:
        """The root mean square of the weights' gradients."""
        element_count = sum(map(np.size, self.gradient_sums))
        norm = _compute_norm(list(map(_compute_norm, self.gradient_sums)))
        return float(norm / self.sample_count / np.sqrt(element_count))


def _compute_norm(values: Any) -> Any:
    return np.linalg.norm(np.asarray(values, float).ravel())


def _count_duplicate_units(incoming_weights: Array | None) -> int:
    """The number of units whose weights equal those of another unit with the same inputs."""
    if incoming_weights is None:
        return 0
    groups = incoming_weights + 0.0  # turns -0.0 into 0.0
    counts = Counter((index, row.tobytes()) for index, group in enumerate(groups) for row in group)
    return sum(count for count in counts.values() if count > 1)
