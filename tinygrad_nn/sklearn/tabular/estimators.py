"""`TabularClassifier` and `TabularRegressor`: input validation, and the ensemble's fit and prediction."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d, gen_batches
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, validate_data

from ...autograd.arrays import Array
from ...autograd.non_numeric import get_column_labels
from ...nn.argument_validation import require_sizes
from ...training.progress import open_progress_bar
from ..input_validation import validate_weights
from ..missing_values import reject_missing
from .folds import Samples, make_folds, merge_copies
from .member import fit_member
from .parsing import parse_column, parse_training_column, split_columns

_PREDICTION_CHUNK_SIZE = 4096


class _TabularEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        n_estimators: int = 8,
        *,
        hidden_layer_sizes: tuple[int, ...] = (192, 96, 64),
        max_iter: int | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_estimators, self.hidden_layer_sizes, self.max_iter = n_estimators, hidden_layer_sizes, max_iter
        self.n_jobs, self.progress, self.random_state = n_jobs, progress, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_members")

    def _fit_ensemble(self, X: Any, targets: Array, sample_weight: Any, class_count: int = 0) -> None:
        """Sets the fitted attributes last, so that a fit that fails keeps the earlier one."""
        name, hidden_sizes = type(self).__name__, np.ravel(self.hidden_layer_sizes).tolist()
        require_sizes(name, n_estimators=self.n_estimators)
        if self.max_iter is not None:
            require_sizes(name, max_iter=self.max_iter)
        for size in hidden_sizes:
            require_sizes(name, hidden_layer_sizes=size)
        raw_columns = split_columns(X)
        validate_data(BaseEstimator(), X, skip_check_array=True)  # rejects duplicate or mixed column names
        check_consistent_length(raw_columns[0], targets)
        weights = validate_weights(1 if sample_weight is None else sample_weight, np.empty(len(targets)))
        if not weights.any():
            raise ValueError("every sample_weight is zero. Give at least one sample a positive weight.")
        weights = weights / weights.max()
        rows = np.flatnonzero(weights)
        parsed = [parse_training_column(values, rows) for values in raw_columns]
        columns = [column for parts, _ in parsed for column in parts]
        samples = merge_copies(Samples(columns, targets[rows], weights[rows], class_count))

        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        folds = make_folds(samples, self.n_estimators, rng)
        jobs = (
            delayed(fit_member)(samples, fold, hidden_sizes, self.max_iter, member_rng)
            for fold, member_rng in zip(folds, rng.spawn(len(folds)), strict=True)
        )
        members = []
        with open_progress_bar(self.progress, len(folds), unit="network") as advance:
            for member in Parallel(self.n_jobs, prefer="threads", return_as="generator")(jobs):
                members.append(member)
                advance(1, member.validation_loss)

        validate_data(self, X, skip_check_array=True)
        self._labels = _list_labels(X)
        self._column_types, self._members = [column_type for _, column_type in parsed], members
        self.validation_losses_ = np.array([member.validation_loss for member in members])
        self.n_iter_ = max(member.epoch_count for member in members)

    def _iterate_outputs(self, X: Any) -> Iterator[Array]:
        """The outputs for each chunk of rows, with shape (members, rows, outputs)."""
        check_is_fitted(self)
        raw_columns, labels = split_columns(X), _list_labels(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        if (
            None not in (labels, self._labels) and labels != self._labels
        ):  # scikit-learn compares only strings
            raise ValueError(f"X has the columns {labels}. Pass those of fit, in order: {self._labels}.")
        columns = [
            column
            for values, column_type, label in zip(
                raw_columns, self._column_types, labels or range(len(raw_columns)), strict=True
            )
            for column in parse_column(values, column_type, label)
        ]
        for rows in gen_batches(len(raw_columns[0]), _PREDICTION_CHUNK_SIZE):
            chunk = [column.select_rows(rows) for column in columns]
            yield np.array([member.compute_outputs(chunk) for member in self._members])


def _list_labels(X: Any) -> list[Any] | None:
    labels = get_column_labels(X)
    return None if labels is None else list(labels)


def _validate_targets(y: Any) -> Array:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    reject_missing(y, "y")
    return np.asarray(column_or_1d(np.asarray(y), warn=True))  # a nullable Series would become floats


class TabularClassifier(ClassifierMixin, _TabularEstimator):  # type: ignore[misc]
    """A classifier for a raw table of numbers, text, categories, booleans, dates and missing cells.

    p ∝ (mean of √pᵢ)² over `n_estimators` networks, each stopped early on its own eighth of the rows.

    hidden_layer_sizes: the widths of each network's hidden layers.
    max_iter: the maximum number of epochs; None chooses it from the number of rows.
    n_jobs: the number of networks that joblib trains at once. It does not change the result.
    progress: whether to show a bar; None shows one for long fits in a terminal or a notebook.

    >>> X = [["red", 1.5], ["blue", None], ["red", 0.5], ["blue", 2.0]] * 10
    >>> model = TabularClassifier(1, random_state=0).fit(X, ["stop", "go", "stop", "go"] * 10)
    >>> model.predict([["blue", 1.0]]).tolist()
    ['go']
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit on a data frame, an array or a list of rows. A row of weight 0 is ignored."""
        y = _validate_targets(y)
        check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
        classes, targets = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes.tolist()[0]!r}. Pass samples of at least two.")
        self._fit_ensemble(X, targets, sample_weight, len(classes))
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, in the order of `classes_`."""
        # The mean of probabilities is underconfident, and that of logits overconfident. This lies between.
        roots = [np.sqrt(softmax(logits, axis=2)).mean(axis=0) for logits in self._iterate_outputs(X)]
        squares = np.concatenate(roots) ** 2
        return np.asarray(squares / squares.sum(axis=1, keepdims=True))

    def predict(self, X: Any) -> Array:
        """The most probable class of each row."""
        indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[indices])


class TabularRegressor(RegressorMixin, _TabularEstimator):  # type: ignore[misc]
    """A regressor for a raw table: the mean of `n_estimators` networks that minimise the squared error.

    It has the arguments of `TabularClassifier`, and takes the same tables.

    >>> X = [["small"], ["large"], [None]] * 20
    >>> model = TabularRegressor(1, random_state=0).fit(X, [10, 30, 20] * 20)
    >>> model.predict([["large"], [None]]).round().tolist()
    [30.0, 20.0]
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit on a data frame, an array or a list of rows, with one number in `y` for each row."""
        targets = check_array(_validate_targets(y), ensure_2d=False, dtype=float, input_name="y")
        self._fit_ensemble(X, targets, sample_weight)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictions, and with `return_std` also the standard deviation of each one's error.

        std = √(the networks' mean squared validation error + the variance of their predictions for the row).
        """
        predictions = np.hstack(list(self._iterate_outputs(X)))[..., 0]
        means = predictions.mean(axis=0)
        if not return_std:
            return means
        # `hypot` squares nothing, so targets of any magnitude neither overflow nor underflow.
        terms = np.hypot(predictions - means, self.validation_losses_[:, None])
        return means, np.hypot.reduce(terms) / np.sqrt(len(terms))
