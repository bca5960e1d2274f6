"""`MLPRegressor`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.metaestimators import available_if

from ..autograd.arrays import Array, all_finite
from ..nn.losses import HuberLoss, Loss, MAELoss, MSELoss
from .base import BaseMLP, supports_partial_fit
from .costs import PoissonLoss
from .hyperparameters import REGRESSOR_CONSTRAINTS
from .input_validation import is_valid_array_pair, validate_input
from .missing_values import reject_missing
from .trainer import Data


class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A multi-layer perceptron with the arguments, methods and attributes of scikit-learn's, and more.

    loss: "squared_error", "poisson", "absolute_error", or "huber", which is linear beyond `huber_delta`.
    activation: a name, a function of a Tensor, or a list with one for each hidden layer.
    dropout: the fraction of hidden outputs to drop in training, or a list with one for each hidden layer.

    >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 50, 3, 4]
    >>> robust = MLPRegressor("huber", (), huber_delta=0.1, solver="lbfgs", random_state=0).fit(X, y)
    >>> robust.predict([[2]]).round()
    array([2.])
    """

    _constraints = REGRESSOR_CONSTRAINTS

    def __init__(
        self,
        loss: str = "squared_error",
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
        huber_delta: float = 1.0,
    ) -> None:
        self._store_parameters(locals())

    def _encode_data(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> Data:
        target = None if reset or not is_valid_array_pair(self, X, y) else _encode_target_fast(y, X.dtype)
        if target is None:
            X, y = validate_input(self, X, y, multi_output=True, y_numeric=True, reset=reset)
            y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
            target = check_array(y.reshape(y.shape[0], -1), dtype=X.dtype, input_name="y")
        if reset:
            self.n_outputs_ = target.shape[1]
            self.out_activation_ = "exp" if self.loss == "poisson" else "identity"
        if target.shape[1] != self.n_outputs_ or (self.out_activation_ == "exp") != (self.loss == "poisson"):
            raise ValueError(
                f"y of shape {y.shape} with loss={self.loss!r} does not match the {self.n_outputs_} fitted "
                f"{self.out_activation_} outputs. To start again, call fit with warm_start=False."
            )
        if self.loss == "poisson" and target.min() < 0:
            raise ValueError(f'loss="poisson" is for counts, and y has {target.min()}. Use another loss.')
        return X, target, *self._validate_sample_weight(sample_weight, X)

    def _make_loss(self) -> tuple[Loss, float, float]:
        output_count = self.n_outputs_
        losses: dict[str, tuple[Loss, float, float]] = {
            "squared_error": (MSELoss(), 0.5, 0.5 * output_count),
            "poisson": (PoissonLoss(), output_count, output_count),
            "absolute_error": (MAELoss(), 1, output_count),
            "huber": (HuberLoss(self.huber_delta), 1, output_count),
        }
        return losses[self.loss]

    def _compute_score(self, output: Array, target: Array, sample_weight: Array | None = None) -> float:
        with np.errstate(over="raise"):
            prediction = np.exp(output) if self.loss == "poisson" else output
            return _compute_r2(target.astype(float), prediction, sample_weight)

    @available_if(supports_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these samples.

        >>> MLPRegressor().partial_fit([[0], [1]], [1, 3]).partial_fit([[2]], [5]).t_
        3
        """
        with self._rollback_on_error() as undo_log:
            self._fit_one_epoch(self._encode_data(X, y, sample_weight, not hasattr(self, "coefs_")), undo_log)
        return self

    def predict(self, X: Any) -> Array:
        """One value per sample, or one row of values if y had several columns.

        >>> MLPRegressor().partial_fit([[0], [1]], [[1, 2], [3, 4]]).predict([[2]]).shape
        (1, 2)
        """
        output = self._predict_output(X)
        return output.ravel() if output.shape[1] == 1 else output

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² = 1 - Σ (y - prediction)² / Σ (y - mean y)².

        >>> X, y = [[0], [1]], [1, 3]
        >>> round(MLPRegressor(solver="lbfgs", random_state=0).fit(X, y).score(X, y), 2)
        1.0
        """
        reject_missing(y, "y")
        reject_missing(sample_weight, "sample_weight")
        return float(super().score(X, y, sample_weight))


def _encode_target_fast(y: Array, dtype: np.dtype[Any]) -> Array | None:
    """y as a matrix of `dtype`, or None if scikit-learn's checks might warn or raise."""
    if y.dtype.kind not in "iuf" or not (y.ndim == 1 or (y.ndim == 2 and y.shape[1] > 1)):
        return None
    with np.errstate(over="ignore"):
        target = y.reshape(len(y), -1).astype(dtype, copy=False)
    return target if all_finite(target) else None


def _compute_r2(target: Array, prediction: Array, weights: Array | None) -> float:
    """scikit-learn's `r2_score`, without its input validation, which takes longer than a short epoch."""
    error = np.average((target - prediction) ** 2, 0, weights)
    variance = np.average((target - np.average(target, 0, weights)) ** 2, 0, weights)
    # A constant target scores 1 if it is predicted exactly, and otherwise 0.
    return float(np.mean(1 - np.divide(error, variance, out=np.sign(error), where=variance > 0)))
