"""One member of the ensemble: a gated network with averaged weights, stopped early on its own fold."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...autograd.arrays import Array
from ...autograd.core import Tensor, Value
from ...nn import CrossEntropy, Dropout, Module, MSELoss, silu
from ...optim import AdamW
from ...optim.optimizer import State
from ...training import History, train
from .encoding import TableEncoder, fit_encoder
from .folds import Samples
from .parsing import Column

_LEARNING_RATE, _MAX_WEIGHT_DECAY = 0.006, 0.3
_MIN_DECAY_EPOCHS = 20  # in which weight decay alone would divide a weight by e
_CLASSIFIER_DROPOUT, _REGRESSOR_DROPOUT = 0.15, 0.05
_LABEL_SMOOTHING = 0.5  # divided by the sample count, which limits the confidence that the samples justify
_GATE_RATE = 4  # how much faster than the weights the gates move
_GATE_PENALTY = 0.01  # divided by the square root of the sample count
_AVERAGING_POWER = 8
_MAX_BATCH_SIZE = 256
_PATIENCE_STEPS, _TOLERANCE = 220, 0.004
_SAMPLE_BUDGET = 600_000


class Member(NamedTuple):
    encoder: TableEncoder
    weights: list[
        Array
    ]  # each layer's matrix, followed by its bias. They give outputs in the target's units.
    validation_loss: float  # the log loss, or the root of the mean squared error
    epoch_count: int

    def compute_outputs(self, columns: list[Column]) -> Array:
        """Logits, or a column of predictions. float64 makes a row's result independent of its batch."""
        features = self.encoder.transform(columns).astype(float)
        return np.asarray(_apply_layers(features, self.weights, silu))


def _apply_layers(x: Value, weights: Sequence[Value], activation: Callable[[Value], Value]) -> Value:
    x = x @ weights[0] + weights[1]
    for matrix, bias in zip(weights[2::2], weights[3::2], strict=True):
        x = activation(x) @ matrix + bias
    return x


class _AveragingAdamW(AdamW):
    """Also keeps a mean of each parameter, in which step t has a weight of about t^`_AVERAGING_POWER`.

    Averaging removes the noise that a decaying learning rate would, and needs no final step to be known.
    """

    def initial_state(self, param: Array) -> State:
        return super().initial_state(param) | {"average": param.copy()}

    def update(self, param: Value, grad: Value, state: State) -> tuple[Value, State]:
        param, new_state = super().update(param, grad, state)
        rate = ((_AVERAGING_POWER + 1) / (new_state["step"] + _AVERAGING_POWER)).astype(param.dtype)
        return param, new_state | {"average": state["average"] + rate * (param - state["average"])}


class _GatedNetwork(Module):
    """Returns the cost of a batch. Each feature and each column has a gate, a factor with an L1 penalty."""

    def __init__(
        self, features: Array, column_indices: Array, sizes: Sequence[int], rng: np.random.Generator
    ) -> None:
        self.column_indices, self.penalty = column_indices, _GATE_PENALTY / math.sqrt(len(features))
        is_classifier, smoothing = sizes[-1] > 1, _LABEL_SMOOTHING / len(features)
        self.loss = CrossEntropy(from_logits=True, label_smoothing=smoothing) if is_classifier else MSELoss()
        self.dropout = Dropout(_CLASSIFIER_DROPOUT if is_classifier else _REGRESSOR_DROPOUT, rng=rng)
        input_variance = float(np.einsum("ij,ij->i", features, features).mean()) or 1
        scales = [0.75 / math.sqrt(input_variance), *[1.5 / math.sqrt(size) for size in sizes[:-1]]]
        scales[-1] /= 10
        values = [np.zeros(len(column_indices)), np.zeros(column_indices.max() + 1)]
        for shape, scale in zip(pairwise([len(column_indices), *sizes]), scales, strict=True):
            values += [rng.normal(0, scale, shape), np.zeros(shape[1])]
        self.values = [Tensor(value.astype(np.float32), requires_grad=True) for value in values]
        self.averages: list[Tensor] = []  # of `values`, for eval mode

    def compute_weights(self) -> tuple[list[Tensor], Tensor]:
        """The weights, with the gates multiplied into the first matrix, and the gates."""
        feature_gates, column_gates, first, *others = self.values if self.training else self.averages
        gates = (1 + _GATE_RATE * feature_gates) * (1 + _GATE_RATE * column_gates)[self.column_indices]
        return [first * gates[:, None], *others], gates

    def forward(self, features: Value, targets: Value, sample_weights: Value) -> Value:
        weights, gates = self.compute_weights()
        outputs = _apply_layers(features, weights, self._activate)
        cost = self.loss(outputs, targets, sample_weights, mean_weight=1.0)
        return cost + self.penalty * np.abs(gates).sum() if self.training else cost

    def _activate(self, x: Value) -> Value:
        return self.dropout(silu(x))


def fit_member(
    samples: Samples,
    fold: Array,
    hidden_sizes: Sequence[int],
    max_epochs: int | None,
    rng: np.random.Generator,
) -> Member:
    """Train on the rows outside `fold`. Those in it, or all rows if it is empty, only choose the epoch."""
    training = samples.select_rows(np.delete(np.arange(len(samples.targets)), fold))
    validation = samples.select_rows(fold) if len(fold) else training
    training, validation = (
        part._replace(weights=part.weights / part.weights.mean()) for part in (training, validation)
    )
    offset, scale = 0.0, 1.0
    if not samples.class_count:
        offset = np.average(training.targets, weights=training.weights)
        scale = _compute_rms(training.targets - offset, training.weights)
        training, validation = (
            part._replace(targets=((part.targets - offset) / (scale or 1)).clip(-1e9, 1e9))
            for part in (training, validation)
        )
    encoder, features, column_indices = fit_encoder(training, rng)
    network = _GatedNetwork(features, column_indices, [*hidden_sizes, samples.class_count or 1], rng)

    sample_count = len(features)
    batch_size = int(np.clip(2 ** round(math.log2(sample_count**0.5 * 2)), 16, _MAX_BATCH_SIZE))
    batch_count = math.ceil(sample_count / batch_size)
    weight_decay = min(_MAX_WEIGHT_DECAY, 1 / (_LEARNING_RATE * batch_count * _MIN_DECAY_EPOCHS))
    optimizer = _AveragingAdamW(network.values, _LEARNING_RATE, (0.9, 0.99), weight_decay=weight_decay)
    network.averages = [optimizer.state[value]["average"] for value in network.values]
    # Rows of weight 0 fill the last batch, which would otherwise need its own compiled step.
    padding = batch_count * batch_size - sample_count
    data = tuple(
        np.pad(table, [(0, padding), (0, 0)][: table.ndim]) for table in _make_tables(features, training)
    )
    del features
    patience = int(np.clip(_PATIENCE_STEPS // batch_count, 1, 25))
    history = train(
        network,
        None,
        data,
        optimizer,
        epochs=max_epochs or int(np.clip(_SAMPLE_BUDGET // sample_count, 15, 200)),
        batch_size=batch_size,
        validation=_make_tables(encoder.transform(validation.columns), validation),
        patience=patience,
        callbacks=[partial(_has_converged, patience)],
        progress=False,
        rng=rng,
    )
    *weights, matrix, bias = [weight.numpy() for weight in network.compute_weights()[0]]
    weights += [matrix.astype(float) * scale, bias.astype(float) * scale + offset]
    loss = min(history.val_loss)
    return Member(
        encoder, weights, loss if samples.class_count else math.sqrt(loss) * scale, len(history.val_loss)
    )


def _has_converged(patience: int, history: History) -> bool:
    """Whether the last `patience` epochs lowered the validation loss by a fraction below `_TOLERANCE`."""
    return min(history.val_loss) > (1 - _TOLERANCE) * min(history.val_loss[:-patience], default=math.inf)


def _compute_rms(values: Array, weights: Array) -> float:
    """The root of the weighted mean square, without overflow or underflow."""
    limit = np.abs(values).max() or 1
    return float(limit * np.sqrt(np.average((values / limit) ** 2, weights=weights)))


def _make_tables(features: Array, samples: Samples) -> tuple[Array, ...]:
    targets = samples.targets if samples.class_count else samples.targets.astype(np.float32)[:, None]
    return features, targets, samples.weights.astype(np.float32)
