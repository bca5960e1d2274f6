"""`MLPClassifier`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from ..autograd.arrays import Array, is_sparse
from ..nn.losses import BCELoss, CrossEntropy, Loss
from .base import BaseMLP, supports_partial_fit
from .hyperparameters import CLASSIFIER_CONSTRAINTS
from .input_validation import is_valid_array_pair, validate_input, validate_weights
from .missing_values import reject_missing
from .trainer import Data


class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A multi-layer perceptron with the arguments, methods and attributes of scikit-learn's, and more.

    activation: a name, a function of a Tensor, or a list with one for each hidden layer.
    dropout: the fraction of hidden outputs to drop in training, or a list with one for each hidden layer.
    class_weight: "balanced", or a dict from class to weight. For multilabel targets, a list of dicts.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    >>> mlp = MLPClassifier((8,), "tanh", solver="lbfgs", random_state=0).fit(X, y)
    >>> mlp.predict([[0, 1], [1, 1]]).tolist()
    ['differ', 'same']
    """

    _constraints = CLASSIFIER_CONSTRAINTS
    _label_binarizer: Any = None  # None if the fitted attributes were copied from another estimator
    loss = "log_loss"

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: Any = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float | Sequence[float] = 0.0,
        class_weight: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def _fit_classes(self, labels: Any) -> None:
        self._label_binarizer = LabelBinarizer().fit(labels)
        self.classes_, kind = self._label_binarizer.classes_, self._label_binarizer.y_type_
        self.out_activation_ = "softmax" if kind == "multiclass" else "logistic"
        self.n_outputs_ = 1 if kind == "binary" else len(self.classes_)

    def _is_multilabel(self) -> bool:
        if self._label_binarizer is None:
            return bool(self.out_activation_ == "logistic" and np.shape(self.coefs_[-1])[1] > 1)
        return bool(self._label_binarizer.y_type_.startswith("multilabel"))

    def _encode_data(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> Data:
        target = None if reset or not is_valid_array_pair(self, X, y) else self._encode_target_fast(y)
        if target is None:
            X, y = validate_input(self, X, y, multi_output=True, reset=reset)
            target = self._encode_target(column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y)
        weights = self._validate_sample_weight(sample_weight, X)
        if self.class_weight is not None:
            sample_weights = weights[0] if weights else np.ones(len(target), X.dtype)
            class_weights = np.where(
                sample_weights > 0, self._compute_class_weights(target, sample_weights), 0
            )
            weights = [validate_weights(class_weights * sample_weights, X, "class_weight")]
        return X, target.astype(X.dtype), *weights

    def _encode_target_fast(self, y: Array) -> Array | None:
        """The result of `_encode_target` if y is an array of known labels, or else None."""
        classes, kind = np.asarray(self.classes_), y.dtype.kind
        if self._is_multilabel():
            is_valid = y.shape[1:] == classes.shape and kind in "biuf" and ((y == 0) | (y == 1)).all()
            return y if is_valid else None
        if y.ndim != 1 or kind != classes.dtype.kind or kind not in "biufU":
            return None
        indices = classes.searchsorted(y)
        return indices if (classes.take(indices, mode="clip") == y).all() else None

    def _encode_target(self, y: Any) -> Array:
        """Each sample's class index, or for multilabel targets a 0 or 1 for each label."""
        if not hasattr(self, "classes_"):
            self._fit_classes(y)
        classes, is_multilabel = np.asarray(self.classes_), self._is_multilabel()
        if unknown_labels := set(unique_labels(y).tolist()) - set(classes.tolist()):
            raise ValueError(
                f"y has {sorted(unknown_labels)}, which are not in classes_={classes.tolist()}. "
                "Declare all classes in the first call of partial_fit, or fit again."
            )
        if y.shape[1:] != ((self.n_outputs_,) if is_multilabel else ()):
            expected = f"{self.n_outputs_} columns of labels" if is_multilabel else "one label per sample"
            raise ValueError(f"y has shape {y.shape}. Pass {expected}, as in the first fit.")
        if is_multilabel:
            indicators = LabelBinarizer().fit_transform(y)
            return np.asarray(indicators.toarray() if is_sparse(indicators) else indicators)
        order = np.argsort(classes)
        return np.asarray(order[np.searchsorted(classes, y, sorter=order)])

    def _compute_class_weights(self, target: Array, sample_weight: Array) -> Any:
        """The class weight of each sample."""
        class_weight, classes = self.class_weight, np.asarray(self.classes_)
        if target.ndim == 2:
            return compute_sample_weight(class_weight, target.astype(int))
        if class_weight == "balanced":  # over the classes that are present: a validation set may lack some
            present, inverse = np.unique(target, return_inverse=True)
            weights = compute_class_weight("balanced", classes=present, y=target, sample_weight=sample_weight)
            return weights[inverse]
        if not isinstance(class_weight, dict):
            raise ValueError("a list of class weights is for multilabel targets. Pass one dict.")
        labels = classes.tolist()
        if not class_weight.keys() <= set(labels) and not class_weight.keys() >= set(labels):
            raise ValueError(
                f"class_weight has keys {list(class_weight)}, and the classes are {labels}. "
                "Use the classes as its keys."
            )
        return np.array([class_weight.get(label, 1) for label in labels], float)[target]

    def _check_warm_start(self, y: Any) -> None:
        reject_missing(y, "y")
        if set(classes := unique_labels(y).tolist()) != set(self.classes_.tolist()):
            raise ValueError(
                f"warm_start needs the classes of the last fit, {self.classes_.tolist()}, "
                f"and y has {classes}. Use partial_fit, or warm_start=False."
            )

    def _make_loss(self) -> tuple[Loss, float, float]:
        if self.out_activation_ == "softmax":
            return CrossEntropy(from_logits=True), 1, 1
        return BCELoss(from_logits=True), self.n_outputs_, self.n_outputs_

    def _compute_score(self, output: Array, target: Array, sample_weight: Array | None = None) -> float:
        predicted = output.argmax(1, keepdims=True) if self.out_activation_ == "softmax" else output > 0
        return float(np.average((predicted == target.reshape(predicted.shape)).all(1), weights=sample_weight))

    @available_if(supports_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these samples. The first call needs `classes`, a list of all the labels.

        >>> MLPClassifier().partial_fit([[0], [1]], ["a", "b"], classes=["a", "b", "c"]).classes_.tolist()
        ['a', 'b', 'c']
        """
        with self._rollback_on_error() as undo_log:
            is_first_call = not hasattr(self, "coefs_")
            if self.class_weight == "balanced":
                raise ValueError(
                    'class_weight="balanced" needs all the data at once. For partial_fit, pass a dict, '
                    "such as one made with sklearn.utils.class_weight.compute_class_weight."
                )
            if is_first_call and classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            if is_first_call:
                reject_missing(y, "y")
                reject_missing(classes, "classes")
                self._fit_classes(y if type_of_target(y).startswith("multilabel") else classes)
            elif classes is not None and not self._has_classes(classes):
                raise ValueError(
                    f"classes={classes!r} differs from the first call's, {self.classes_.tolist()}. Omit it."
                )
            self._fit_one_epoch(self._encode_data(X, y, sample_weight, is_first_call), undo_log)
        return self

    def _has_classes(self, classes: Any) -> bool:
        return np.array_equal(classes, self.classes_) or np.array_equal(unique_labels(classes), self.classes_)

    def predict(self, X: Any) -> Any:
        """The most probable class of each sample, or for multilabel targets a 0 or 1 for each label.

        >>> MLPClassifier(solver="lbfgs", random_state=0).fit([[0], [1]], [7, 9]).predict([[1]])
        array([9])
        """
        output = self._predict_output(X)
        if self._is_multilabel():
            binarizer = self._label_binarizer  # returns sparse labels if it was fitted on them
            return binarizer.inverse_transform(output) if binarizer else (output > 0.5).astype(int)
        indices = output.argmax(1) if output.shape[1] > 1 else output.ravel() > 0.5
        return np.take(self.classes_, indices, mode="clip")  # clipping handles a fit on a single class

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, in the order of `classes_`.

        >>> mlp = MLPClassifier(solver="lbfgs", random_state=0).fit([[0], [1]], [7, 9])
        >>> mlp.predict_proba([[1]]).round(2)
        array([[0., 1.]])
        """
        output = self._predict_output(X)
        return np.hstack([1 - output, output]) if output.shape[1] == 1 else output

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`.

        >>> mlp = MLPClassifier(solver="lbfgs", random_state=0).fit([[0], [1]], [7, 9])
        >>> (mlp.predict_log_proba([[1]]) < -5).tolist()
        [[True, False]]
        """
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy: the fraction of samples whose labels are all predicted correctly.

        >>> MLPClassifier(solver="lbfgs", random_state=0).fit([[0], [1]], [7, 9]).score([[1]], [9])
        1.0
        """
        reject_missing(y, "y")
        reject_missing(sample_weight, "sample_weight")
        return float(super().score(X, y, sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
