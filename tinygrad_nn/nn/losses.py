"""Losses, called as `loss(prediction, target, sample_weight=None)`, and penalties on weights."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..autograd.arrays import Array, Shape, as_numeric_array, is_sparse
from ..autograd.checks import format_first_failure, require
from ..autograd.core import Node, Tensor, Value, as_tensor, chain, wrap
from ..autograd.migration_hints import add_migration_hints
from ..autograd.tensor_util import as_untracked, composite, set_label, wrap_array
from ..introspection.references import is_library_class
from ..numpy_api.math import as_floating, astype
from ..numpy_api.reductions import mean, sum_values
from ..numpy_api.shapes import reshape_to
from . import migration_hints
from .activations import minus_log_softmax, softmax
from .labels import is_integer_in_range
from .probabilities import (
    binary_log_loss,
    categorical_log_loss,
    get_origin,
    get_origin_name,
    one_class_log_loss,
)


class Loss:
    """The base of the built-in losses: a weighted mean of terms, Σ weight · term / Σ weight.

    `reduction="sum"` gives Σ weight · term, and `reduction="none"` gives each weight · term.
    """

    reduction = "mean"  # for losses that versions 0.1.0 and 0.2.0 pickled, which have none

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if len(args) > 1 and isinstance(args[0], Tensor | np.ndarray | list):
            raise TypeError(
                f"{cls.__name__} is a class. Call an instance: {cls.__name__}()(prediction, target)."
            )
        if is_library_class(cls):
            migration_hints.reject_foreign_keywords(cls, cls.__init__, kwargs)
        return super().__new__(cls)

    def __init__(self, *, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"{self}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
        self.reduction = reduction

    def __call__(
        self, prediction: Value, target: Value, sample_weight: Value = None, *, mean_weight: Value = None
    ) -> Tensor:
        """If `mean_weight` is given, a mean's divisor is `mean_weight` times the number of terms."""
        prediction, target = as_floating(prediction), as_tensor(target)
        cost = self._compute_cost(prediction, target, sample_weight, mean_weight)
        return set_label(cost, repr(self), [prediction, target, sample_weight])

    def __repr__(self) -> str:
        return type(self).__name__

    def terms(self, prediction: Tensor, target: Tensor) -> tuple[Value, Tensor | None]:
        """The unreduced losses, and the weight of each in the divisor, or None if all weights are 1."""
        raise NotImplementedError

    def is_weighted(self, sample_weight: Value = None) -> bool:
        """Whether the terms may have unequal weights."""
        return sample_weight is not None

    def mean_weight(self, prediction_shape: Shape, target: Value, sample_weight: Value = None) -> float:
        """The mean weight of a term over `target`, for which a model's output has `prediction_shape`.

        Dividing each small batch by its own weight sum would cancel the weights, so `train` computes
        this mean over the whole data set and passes it to every call.
        """
        placeholder = wrap(Node(np.broadcast_to(0.0, prediction_shape)))  # zero strides: no allocation
        term_weights = self._get_term_weights(placeholder, target)
        if sample_weight is not None:
            terms = wrap(Node(term_weights))
            term_weights = (
                term_weights * self._validate_sample_weights(as_tensor(sample_weight), terms).read()
            )
        return float(term_weights.mean())

    def _get_term_weights(self, placeholder: Tensor, target: Value) -> Array:
        """The class weight of each term, for a prediction with the shape of `placeholder`."""
        return np.broadcast_to(1.0, placeholder.shape)

    def _compute_cost(
        self, prediction: Tensor, target: Tensor, sample_weight: Value, mean_weight: Value
    ) -> Tensor:
        if not prediction.size:
            raise ValueError(f"{self}: got no samples: the prediction has shape {prediction.shape}.")
        losses, term_weights = self.terms(prediction, target)
        if sample_weight is not None:
            weights = self._validate_sample_weights(as_tensor(sample_weight), losses)
            # With `chain`, a term of weight 0 adds nothing even if it is infinite or NaN.
            losses, term_weights = (
                chain(weights, losses),
                weights if term_weights is None else weights * term_weights,
            )
        if self.reduction != "mean":
            return sum_values(losses) if self.reduction == "sum" else as_tensor(losses)
        if mean_weight is not None:
            divisor = astype(as_tensor(mean_weight), losses.dtype) * losses.size
        elif term_weights is None:
            return mean(losses)
        else:
            divisor = sum_values(term_weights) * (losses.size // term_weights.size)
        divisor = as_tensor(np.where(divisor == 0, 1, divisor))  # a batch of zero weight has loss 0
        return sum_values(losses) / divisor

    def _validate_sample_weights(self, weights: Tensor, losses: Tensor) -> Tensor:
        per_sample_shape = losses.shape[:1] + (1,) * (losses.ndim - 1)
        if weights.shape in (losses.shape[:1], per_sample_shape, (*losses.shape[:1], 1)):
            weights = reshape_to(weights, per_sample_shape)
        elif weights.shape != losses.shape and (1, *weights.shape) != losses.shape:
            raise ValueError(
                f"{self}: expected one sample_weight for each sample, shape {losses.shape[:1]}, "
                f"got {weights.shape}."
            )
        weights = astype(weights, losses.dtype)
        _require_within(
            weights,
            float(np.finfo(losses.dtype).max),
            lambda value: f"{self}: got sample_weight {value}. Weights must be finite and >= 0.",
        )
        return weights

    def _align_target(self, prediction: Tensor, target: Tensor) -> Tensor:
        """`target` in the prediction's shape and dtype. It is never broadcast."""
        if target.shape != prediction.shape:
            if {prediction.shape, target.shape} != {(target.size,), (target.size, 1)}:
                raise self._make_shape_error(
                    prediction, target, "Give the model one output for each target value."
                )
            target = reshape_to(target, prediction.shape)
        return astype(target, prediction.dtype)

    def _make_shape_error(self, prediction: Tensor, target: Tensor, hint: str) -> ValueError:
        if target.shape[::-1] == prediction.shape:
            hint = "Pass the target's .T."
        elif prediction.shape == (1, *target.shape):
            hint = "Pass target[None]."
        elif prediction.ndim == 3 and target.ndim in (1, 2) and len(target) == len(prediction):
            hint += " For one output per sequence, give GRU or LSTM last=True."
        return ValueError(
            f"{self}: got a prediction of shape {prediction.shape} and a target of shape {target.shape}. "
            f"{hint}"
        )


add_migration_hints(Loss, migration_hints.LOSS_HINTS)


def _require_within(tensor: Tensor, maximum: float, format_error: Callable[[str], str]) -> None:
    values = as_untracked(tensor)
    is_valid = (values >= 0) & (values <= maximum)
    require(is_valid, lambda: ValueError(format_error(format_first_failure(is_valid, values))))


def _wrap_target(target: Value) -> Tensor:
    return wrap(Node(as_numeric_array(target.toarray() if is_sparse(target) else target, "the target")))


class MSELoss(Loss):
    """The mean of (prediction - target)².

    >>> MSELoss()([[1.0], [2.0]], [1.0, 4.0])
    Tensor(2.)
    >>> MSELoss(reduction="none")([1.0, 2.0], [1.0, 4.0])
    Tensor([0., 4.])
    """

    def terms(self, prediction: Tensor, target: Tensor) -> tuple[Value, None]:
        error = prediction - self._align_target(prediction, target)
        return error * error, None


class MAELoss(Loss):
    """The mean of |prediction - target|.

    >>> MAELoss()([1.0, 2.0], [1.0, 4.0])
    Tensor(1.)
    """

    def terms(self, prediction: Tensor, target: Tensor) -> tuple[Value, None]:
        return abs(prediction - self._align_target(prediction, target)), None


class HuberLoss(Loss):
    """The mean of e²/2 where |e| ≤ delta, and of delta · (|e| - delta/2) elsewhere; e = prediction - target.

    >>> HuberLoss()([0.0, 0.0], [1.0, 3.0])
    Tensor(1.5)
    """

    def __init__(self, delta: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        if not delta > 0:
            raise ValueError(f"HuberLoss: delta must be positive, got {delta}.")
        self.delta = delta

    def terms(self, prediction: Tensor, target: Tensor) -> tuple[Value, None]:
        error = prediction - self._align_target(prediction, target)
        distance = abs(error)
        return np.where(
            distance <= self.delta, 0.5 * error * error, self.delta * (distance - 0.5 * self.delta)
        ), None


class _LogLoss(Loss):
    def __init__(
        self,
        *,
        from_logits: bool = False,
        class_weight: Sequence[float] | None = None,
        label_smoothing: float = 0,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"{self}: label_smoothing must be from 0 to 1, got {label_smoothing}.")
        if isinstance(class_weight, dict | str):
            raise TypeError(f"{self}: pass class_weight as a list, with one weight for each class in order.")
        self.from_logits, self.label_smoothing = from_logits, label_smoothing
        self.class_weight = None if class_weight is None else np.array(class_weight, float)
        if (w := self.class_weight) is not None and not (np.all(w >= 0) and 0 < w.sum() < np.inf):
            raise ValueError(f"{self}: class weights must be finite, >= 0 and not all 0, got {w}.")

    def is_weighted(self, sample_weight: Value = None) -> bool:
        return sample_weight is not None or self.class_weight is not None

    def _get_class_weights(self, class_count: int) -> Array | None:
        if self.class_weight is not None and self.class_weight.shape != (class_count,):
            raise ValueError(
                f"{self}: expected {class_count} class weights, got shape {self.class_weight.shape}."
            )
        return self.class_weight

    def _check_order(self, prediction: Tensor, target: Tensor) -> None:
        """Keras and scikit-learn take the target first. That order gives a wrong loss, so it is rejected."""
        if prediction.node.requires_grad or get_origin(prediction):
            return
        predicted_values, target_values = as_untracked(prediction), as_untracked(target)
        if target.node.requires_grad and get_origin(target):
            is_ordered: Value = False
        elif prediction.ndim < target.ndim and prediction.size < target.size:  # labels came first
            is_ordered = prediction.shape != target.shape[:-1] or np.any(
                np.floor(predicted_values) != predicted_values
            )
        elif target.dtype.kind == "f":
            is_binary = np.all((predicted_values == 0) | (predicted_values == 1))
            is_non_label = np.floor(target_values) < target_values
            if self.from_logits:  # all-zero logits with soft targets are valid
                is_non_label = is_non_label & ((target_values < 0) | (target_values > 1))
            is_ordered = ~(is_binary & np.any(is_non_label))
        else:
            return
        require(
            is_ordered,
            lambda: ValueError(
                f"{self}: got what look like labels first, and a model's output second. "
                "The order is loss(prediction, target)."
            ),
        )

    def _check_prediction(self, prediction: Tensor, activation_name: str) -> None:
        origin = get_origin(prediction)
        if origin and origin.input_origin and prediction.ndim:  # a scalar is not a model's output
            raise ValueError(
                f"{self}: got the {origin.function} of the result of {origin.input_origin}. Logits from "
                f"0 to 1 cannot give a confident prediction: drop the {origin.input_origin} that comes first."
            )
        if self.from_logits and origin:
            raise ValueError(
                f"{self}(from_logits=True): got the result of {origin.function}, which is not logits. "
                f"Drop from_logits=True, or drop the {origin.function}."
            )
        if origin and origin.axis is not None and prediction.shape[origin.axis] == 1:
            raise ValueError(
                f"{self}: got a softmax over one class, which is always 1. End the model with sigmoid."
            )
        if self.from_logits or origin:
            return
        # NaN passes, so that it is reported as a cost that is not finite, with the op that made it.
        tolerance, values = 8 * float(np.finfo(prediction.dtype).eps), as_untracked(prediction)
        is_valid = ~((values < -tolerance) | (values > 1 + tolerance))
        require(
            is_valid,
            lambda: ValueError(
                f"{self}: expected probabilities from 0 to 1, got {format_first_failure(is_valid, values)}. "
                f"End the model with {activation_name}, or pass from_logits=True."
            ),
        )


def _compute_minus_log(probabilities: Value) -> Value:
    """-log p, if the logits are unknown. A positive clamp would distort the loss and its gradient."""
    return -np.log(np.maximum(probabilities, 0))


class BCELoss(_LogLoss):
    """The mean of -y log p - (1 - y) log(1 - p), for probabilities p, or logits with `from_logits=True`.

    `class_weight=(w0, w1)` weighs the two terms, and `label_smoothing` moves y that far towards 1/2.

    >>> from tinygrad_nn import sigmoid
    >>> BCELoss()(sigmoid([50.0]), [0])
    Tensor(50.)
    """

    def terms(self, prediction: Tensor, target: Tensor) -> tuple[Value, Tensor | None]:
        self._check_order(prediction, target)
        positive_weight = self._validate_targets(prediction, target)
        self._check_prediction(prediction, "sigmoid")
        weights = self._get_class_weights(2)
        term_weights = (
            None if weights is None else weights[0] * (1 - positive_weight) + weights[1] * positive_weight
        )
        if self.label_smoothing:
            positive_weight = positive_weight * (1 - self.label_smoothing) + self.label_smoothing / 2
        negative_weight = (
            1 - positive_weight
            if positive_weight.node.requires_grad
            else wrap_array(1 - as_untracked(positive_weight))
        )
        if weights is not None:
            positive_weight, negative_weight = weights[1] * positive_weight, weights[0] * negative_weight
        if self.from_logits or get_origin(prediction):
            return binary_log_loss(prediction, positive_weight, negative_weight), term_weights
        return chain(positive_weight, _compute_minus_log(prediction)) + chain(
            negative_weight, _compute_minus_log(1 - prediction)
        ), term_weights

    def _validate_targets(self, prediction: Tensor, target: Tensor) -> Tensor:
        positive_weight = self._align_target(prediction, target)
        _require_within(
            target,
            1,
            lambda value: (
                f"{self}: expected targets from 0 to 1, got {value}. "
                "Number two classes 0 and 1, or use CrossEntropy for more."
            ),
        )
        return positive_weight

    def _get_term_weights(self, placeholder: Tensor, target: Value) -> Array:
        if (weights := self._get_class_weights(2)) is None:
            return super()._get_term_weights(placeholder, target)
        positive_weight = self._validate_targets(placeholder, _wrap_target(target)).read()
        return np.asarray(weights[0] * (1 - positive_weight) + weights[1] * positive_weight)


@lru_cache(maxsize=16)
def _get_class_indices(class_count: int, ndim: int, dtype: np.dtype[Any]) -> Array:
    """0, 1, ... along the first of `ndim` axes, as floats, which compare faster than int64."""
    return np.arange(class_count, dtype=np.promote_types(dtype, "f4")).reshape(-1, *[1] * (ndim - 1))


def _get_label_shapes(shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """The shapes of class indices for scores of `shape`: without `axis`, and with length 1 along it."""
    return shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :])


def _has_channels_first(node: Node) -> bool:
    """Whether `node` is labelled as the output of a convolution or `Upsample`, or a softmax of that."""
    name, operands = node.label or ("", [])
    if name in ("softmax", "log_softmax") and isinstance(operands[0], Node):
        return _has_channels_first(operands[0])
    return name in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "upsample")


class CrossEntropy(_LogLoss):
    """The mean of -Σ y log p over the class `axis`, for probabilities p, or logits with `from_logits=True`.

    Targets are class indices, or rows y that sum to one. `class_weight` has a weight for each class, and
    `label_smoothing` moves y that far towards the uniform distribution. `axis` defaults to the last one: pass
    `axis=1` for scores of shape (batch, classes, height, width).

    >>> from tinygrad_nn import softmax
    >>> CrossEntropy()(softmax([[-431.0, 279.0, 427.0]]), [0])
    Tensor(858.)
    """

    _has_default_axis = False  # for losses that versions 0.1.0 and 0.2.0 pickled

    def __init__(
        self,
        *,
        from_logits: bool = False,
        class_weight: Sequence[float] | None = None,
        label_smoothing: float = 0,
        axis: int | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(
            from_logits=from_logits,
            class_weight=class_weight,
            label_smoothing=label_smoothing,
            reduction=reduction,
        )
        self.axis, self._has_default_axis = (-1, True) if axis is None else (axis, False)

    def terms(self, prediction: Tensor, target: Tensor) -> tuple[Value, Tensor | None]:
        self._check_order(prediction, target)
        axis = normalize_axis_index(self.axis, prediction.ndim, repr(self))
        class_count = prediction.shape[axis]
        self._reject_channels_first(prediction, target, axis)
        if class_count < 2:
            raise ValueError(
                f"{self} over one class is always 0 (the prediction has shape {prediction.shape}). "
                "Give the model one output for each class, or use sigmoid with BCELoss."
            )
        self._check_prediction(prediction, "softmax")
        origin = get_origin(prediction)
        if not self.from_logits and not (origin and origin.axis == axis):
            hint = "Use softmax over that axis, or BCELoss. If samples are in columns, pass axis=0 to both."
            if origin and origin.axis is not None:
                hint += f" If the softmax's axis has the classes, pass axis={origin.axis} to CrossEntropy."
            self._require_normalised(
                prediction,
                axis,
                "probabilities",
                hint,
                allow_zero_rows=get_origin_name(prediction) == "softmax",
            )
        distribution = self._get_target_distribution(prediction, target, axis)
        weights, term_weights = self._get_class_weights(class_count), None
        if target.shape != prediction.shape and weights is None and not self.label_smoothing:
            if self.from_logits:
                return one_class_log_loss(softmax(prediction, axis), distribution, axis), None
            if origin and origin.parts and origin.axis == axis:
                return one_class_log_loss(prediction, distribution, axis), None
        if weights is not None:
            weights = weights.astype(prediction.dtype).reshape(-1, *[1] * (prediction.ndim - axis - 1))
            term_weights = sum_values(distribution * weights, axis)
        if self.label_smoothing:
            scaled = astype(distribution, prediction.dtype) * (1 - self.label_smoothing)
            distribution = scaled + self.label_smoothing / class_count
        distribution = distribution if weights is None else distribution * weights
        if origin:
            return categorical_log_loss(prediction, distribution, axis), term_weights
        minus_logs = (
            minus_log_softmax(prediction, axis) if self.from_logits else _compute_minus_log(prediction)
        )
        return sum_values(chain(distribution, minus_logs), axis), term_weights

    def _reject_channels_first(self, prediction: Tensor, target: Tensor, axis: int) -> None:
        """Raise if the classes are on axis 1 and not on `axis`, as in segmentation."""
        shape = prediction.shape
        if len(shape) < 3 or axis == 1 or shape[1] == 1 or target.shape not in _get_label_shapes(shape, 1):
            return
        # If the labels fit both axes, only the layer that computed the scores shows which has the classes.
        if target.shape not in _get_label_shapes(shape, axis) or (
            self._has_default_axis and _has_channels_first(prediction.node)
        ):
            hint = (
                "Pass axis=1 to CrossEntropy, and to any softmax before it, if the classes are on axis 1. If "
                f"they are on axis {self.axis}, pass axis={self.axis} and class indices of shape "
                f"{_get_label_shapes(shape, axis)[0]}."
            )
            raise self._make_shape_error(prediction, target, hint)

    def _get_target_distribution(self, prediction: Tensor, target: Tensor, axis: int) -> Tensor:
        """`target` as a probability distribution over the classes."""
        if target.shape == prediction.shape:
            distribution = astype(target, prediction.dtype)
            hint = "Pass class indices or onehot(labels, classes), or use BCELoss for multi-label targets."
            if prediction.ndim > 2 and axis != 1:
                hint += " If the classes are on axis 1, pass axis=1."
            _require_within(
                distribution, 1, lambda value: f"{self}: got {value} in a row of target probabilities. {hint}"
            )
            self._require_normalised(distribution, axis, "target rows", hint)
            return distribution
        labels = self._validate_labels(prediction, target, axis)
        class_indices = _get_class_indices(prediction.shape[axis], prediction.ndim - axis, prediction.dtype)
        label_values = labels.astype(class_indices.dtype)
        if isinstance(label_values, Tensor):
            return label_values == class_indices  # type: ignore[no-any-return]
        # NumPy is fastest on arrays with equal dtypes and memory layouts.
        return wrap(Node(np.equal(label_values, class_indices, out=np.empty_like(prediction.node.value))))

    def _validate_labels(self, prediction: Tensor, target: Tensor, axis: int) -> Value:
        """The validated class indices of `target`, with length 1 along `axis`."""
        class_count, label_shapes = prediction.shape[axis], _get_label_shapes(prediction.shape, axis)
        if target.shape not in label_shapes:
            hint = f"Pass class indices of shape {label_shapes[0]}, or rows of the prediction's shape."
            if target.shape == prediction.shape[1:] == (class_count,):
                hint += " If samples are in columns, pass axis=0."
            raise self._make_shape_error(prediction, target, hint)
        labels = as_untracked(target).reshape(label_shapes[1])
        is_valid = is_integer_in_range(labels, 0, class_count - 1)
        require(
            is_valid,
            lambda: ValueError(
                f"{self}: got label {format_first_failure(is_valid, labels)} with {class_count} classes. "
                f"Number the classes from 0 to {class_count - 1}, or give the model more outputs."
            ),
        )
        return labels

    def _get_term_weights(self, placeholder: Tensor, target: Value) -> Array:
        axis = normalize_axis_index(self.axis, placeholder.ndim, repr(self))
        if self.class_weight is None:
            return np.broadcast_to(1.0, _get_label_shapes(placeholder.shape, axis)[0])
        target = _wrap_target(target)
        self._reject_channels_first(placeholder, target, axis)
        weights: Any = self._get_class_weights(placeholder.shape[axis])
        if target.shape == placeholder.shape:
            return np.tensordot(
                self._get_target_distribution(placeholder, target, axis).read(), weights, (axis, 0)
            )
        return np.asarray(
            weights[self._validate_labels(placeholder, target, axis).squeeze(axis).astype(np.intp)]
        )

    def _require_normalised(
        self, values: Tensor, axis: int, name: str, hint: str, allow_zero_rows: bool = False
    ) -> None:
        sums = sum_values(values.detach(), axis)
        is_valid = ~(abs(sums - 1) > 0.02)  # probabilities are often rounded
        if allow_zero_rows:  # softmax gives zeros for a row that is all -∞
            is_valid = is_valid | (sums == 0)
        require(
            is_valid,
            lambda: ValueError(
                f"{self}: expected {name} that sum to one along axis {self.axis}, "
                f"got a sum of {format_first_failure(is_valid, sums)}. {hint}"
            ),
        )


def _sum_penalties(params: Tensor | Iterable[Tensor], penalty: Callable[[Tensor], Tensor]) -> Tensor:
    tensors = list(params) if isinstance(params, Iterable) and not isinstance(params, Tensor) else [params]
    if not tensors or not all(isinstance(p, Tensor) for p in tensors):
        raise TypeError(
            "a penalty's params must be one or more Tensors. Pass a list, such as model.parameters()."
        )
    terms = [sum_values(penalty(p)) for p in dict.fromkeys(tensors)]
    return sum(terms[1:], terms[0])


@composite
def l1_penalty(params: Tensor | Iterable[Tensor]) -> Tensor:
    """Σ |w| over all the parameters: the lasso.

    >>> l1_penalty([Tensor([1.0, -2.0])])
    Tensor(3.)
    """
    return _sum_penalties(params, abs)


@composite
def l2_penalty(params: Tensor | Iterable[Tensor]) -> Tensor:
    """Σ w² over all the parameters: ridge.

    >>> l2_penalty([Tensor([1.0, -2.0])])
    Tensor(5.)
    """
    return _sum_penalties(params, lambda p: p * p)
