"""`fit` and `partial_fit`, shared by both estimators."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from ..autograd.arrays import Array
from ..autograd.context import get_context_values, override_context
from ..autograd.transactions import Snapshot
from ..nn.losses import Loss
from ..nn.module import Module
from ..nn.tables import Table
from ..numpy_api.random import copy_with_same_streams
from ..optim import Optimizer
from .convergence import ConvergenceTracker
from .costs import Cost
from .fitted import FittedMLP
from .holdout import Holdout
from .hyperparameters import Constraint, check_parameters, snapshot_parameters
from .input_validation import validate_weights
from .network import Network, NetworkSpec, Weights, as_list, broadcast_to_layers, initialize_weights
from .solvers import fit_lbfgs, make_optimizer
from .trainer import Data, Trainer, ValidationScorer
from .workspace import get_workspace

type UndoLog = list[Callable[[], Any]]  # run if the fit raises

_AUTO_BATCH_SIZE = 200
_MAX_SEED = 2**31 - 1


def supports_partial_fit(mlp: Any) -> bool:
    if mlp.solver == "lbfgs":
        raise AttributeError('lbfgs needs the full batch. For partial_fit, use solver="adam" or "sgd".')
    return True


@lru_cache(maxsize=256)
def _derive_seed(random_state: int) -> int:
    """Cached, since constructing a RandomState takes longer than a compiled step."""
    return int(np.random.RandomState(random_state).randint(_MAX_SEED))


class BaseMLP(FittedMLP):
    _constraints: ClassVar[dict[str, Constraint]]
    _optimizer: Optimizer | None = None
    _weight_seen: tuple[float, int] | None = None  # the training samples' weight sum and count
    _holdout: Holdout | None = None

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _encode_data(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> Data:
        """Validate the data and encode y for the loss. With `reset`, set attributes such as `n_outputs_`."""
        raise NotImplementedError

    def _make_loss(self) -> tuple[Loss, float, float]:
        """The loss on the last layer's raw output, and the `value_scale` and `gradient_scale` of `Cost`."""
        raise NotImplementedError

    def _compute_score(self, output: Array, target: Array, sample_weight: Array | None = None) -> float:
        """The result of `score`, computed from the last layer's raw output."""
        raise NotImplementedError

    @staticmethod
    def _validate_sample_weight(sample_weight: Any, X: Table) -> list[Array]:
        if sample_weight is None:
            return []
        if not (weights := validate_weights(sample_weight, X)).any():
            raise ValueError("every sample_weight is zero. At least one must be a non-zero number.")
        return [weights]

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Train on X and y. `X_val` and `y_val` give `validation_loss_curve_`, and drive early stopping.

        >>> from tinygrad_nn.sklearn import MLPRegressor
        >>> line = MLPRegressor(hidden_layer_sizes=(), solver="lbfgs", random_state=0)
        >>> line.fit([[0], [1], [2]], [1, 3, 5]).predict([[3]]).round(1)
        array([7.])
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be passed together. Pass both, or neither.")
        with self._rollback_on_error():
            is_cold_start = not (self.warm_start and hasattr(self, "coefs_"))
            if is_cold_start:
                for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
                    delattr(self, name)
            else:
                self._check_warm_start(y)
                if hasattr(self, "loss_curve_"):
                    self.loss_curve_: list[float] = list(self.loss_curve_)
            data = self._encode_data(X, y, sample_weight, is_cold_start)
            if data[2:] and not data[2].any():
                raise ValueError(
                    "class_weight gives every sample a weight of zero. Raise one of its weights."
                )
            self._optimizer = self._weight_seen = get_workspace(self).trainer = None
            validation_data = None if X_val is None else self._encode_data(X_val, y_val, None, False)
            self._fit_until_converged(data, validation_data)
        return self

    def _check_warm_start(self, y: Any) -> None:
        pass

    @contextmanager
    def _rollback_on_error(self) -> Iterator[UndoLog]:
        """Validate the parameters, and restore the previous fit if the block raises."""
        workspace, parameters = get_workspace(self), snapshot_parameters(self, self._constraints)
        if parameters != workspace.parameters:
            check_parameters(self, self._constraints)
            workspace.trainer, workspace.parameters = None, parameters
        saved_attributes = vars(self).copy()
        undo_log: UndoLog = []
        try:
            # Override every context variable, so that all are restored even if Ctrl-C skipped an inner exit.
            with override_context(**get_context_values()):
                yield undo_log
        except BaseException as error:
            self.__dict__ = saved_attributes
            for action in undo_log:
                action()
            if isinstance(error, FloatingPointError):
                raise ValueError(
                    "the solver produced non-finite values. Scale X and y, for example with StandardScaler, "
                    "or lower learning_rate_init."
                ) from error
            raise

    def _fit_until_converged(self, data: Data, validation_data: Data | None) -> None:
        seed = self._initialize(data[0])
        if self.solver == "lbfgs":
            network = self._make_training_network(data[0])
            if any(self._get_dropout_rates(network)) or validation_data:
                raise ValueError(
                    'dropout and X_val need epochs, and lbfgs has none. Use solver="adam" or "sgd".'
                )
            fit_lbfgs(self, network.model.train(), self._make_cost(network), data)
            self.coefs_, self.intercepts_ = network.export_weights()
            return
        if self.early_stopping and validation_data is None:
            holdout = self._holdout or Holdout(seed)
            data, validation_data, self._holdout = holdout.split(data, self.validation_fraction)
        trainer = self._make_trainer(data[0])
        validate = None
        if validation_data:
            validate = ValidationScorer(trainer, validation_data, self._compute_score, self.max_iter).evaluate
        tracker = ConvergenceTracker(self, trainer, data[0].shape[0], validate)
        try:
            self._run_epochs(trainer, tracker, data, self.max_iter, seed)
        except FloatingPointError:
            if not self.validation_scores_:
                raise
            message = (
                "the fit diverged, and keeps its best weights. Scale X and y, or lower learning_rate_init."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=3)
        else:
            if not tracker.has_converged:
                message = f"the fit has not converged after max_iter={self.max_iter} epochs."
                warnings.warn(
                    f"{message} Raise max_iter, or scale the data.", ConvergenceWarning, stacklevel=3
                )
        tracker.restore_best()
        self.coefs_, self.intercepts_ = trainer.network.export_weights()

    def _fit_one_epoch(self, data: Data, undo_log: UndoLog) -> None:
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True. Use fit, or disable it.")
        workspace, seed = get_workspace(self), self._initialize(data[0])
        trainer, workspace.trainer = workspace.trainer, None
        weights = self._get_fitted_weights()
        if (
            trainer
            and trainer.optimizer is self._optimizer
            and trainer.network.spec == self._make_training_spec(weights)
            and trainer.output_signature == (self.out_activation_, self.n_outputs_)
        ):
            trainer.network.load_weights(weights)
            undo_log.append(Snapshot(trainer.auxiliary_state).restore)
            if self.solver == "sgd":
                undo_log.append(partial(setattr, trainer.optimizer, "lr", trainer.optimizer.lr))
        else:
            trainer = self._make_trainer(data[0])
        tracker = ConvergenceTracker(self, trainer, data[0].shape[0], None)
        # `loss_curve_` grows in place, since a copy per call would make a long stream quadratic.
        undo_log.append(partial(self.loss_curve_.__delitem__, slice(len(self.loss_curve_), None)))
        self._run_epochs(trainer, tracker, data, 1, seed)
        self.coefs_, self.intercepts_ = trainer.network.export_weights()
        workspace.trainer = trainer

    def _initialize(self, X: Table) -> int:
        """Initialise the weights if there are none. Returns a seed for shuffling and dropout."""
        is_fitted = hasattr(self, "coefs_")
        if is_fitted and isinstance(self.random_state, int):
            return _derive_seed(self.random_state)
        rng = check_random_state(self.random_state)
        if not is_fitted:
            sizes = [X.shape[1], *self._get_hidden_sizes(), self.n_outputs_]
            self.t_, self.n_layers_ = 0, len(sizes)
            self._activation_argument = self._holdout = self._optimizer = self._weight_seen = None
            self.coefs_, self.intercepts_ = initialize_weights(sizes, self.activation, X.dtype, rng)
        return int(rng.randint(_MAX_SEED))

    def _get_hidden_sizes(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        return [int(sizes)] if isinstance(sizes, Integral) else list(sizes)

    def _get_dropout_rates(self, network: Network) -> list[float]:
        return broadcast_to_layers("dropout", self.dropout, len(network.layers) - 1)

    def _make_cost(self, network: Network) -> Cost:
        return Cost(*self._make_loss(), float(self.alpha), [layer.weight for layer in network.layers])

    def _make_training_spec(self, weights: Weights) -> NetworkSpec:
        return self._make_spec(weights, "identity", np.dtype(np.float32))

    def _make_training_network(self, X: Table) -> Network:
        weights = self._get_fitted_weights()
        spec, hidden_sizes = self._make_training_spec(weights), self._get_hidden_sizes()
        # Copy trainable activations, so that a fit changes neither the argument nor the previous fit.
        # Each fit derives its random streams from new sources, so that equal fits draw equal numbers.
        modules = {id(item): item for item in spec.hidden if isinstance(item, Module)}
        sources = copy_with_same_streams(modules)
        self._activations = [
            copy.deepcopy(sources[id(item)]) if id(item) in sources else item for item in spec.hidden
        ]
        self._activation_argument = as_list(self.activation)
        network = Network(spec._replace(hidden=self._activations))
        if (fitted_sizes := [shape[1] for shape in spec.shapes[:-1]]) != hidden_sizes:
            raise ValueError(
                f"hidden_layer_sizes is {hidden_sizes}, and the fitted layers are {fitted_sizes}. "
                "To start again, call fit with warm_start=False."
            )
        if (io_sizes := (spec.shapes[0][0], spec.shapes[-1][1])) != (X.shape[1], self.n_outputs_):
            raise ValueError(
                f"coefs_ maps {io_sizes[0]} features to {io_sizes[1]} outputs, and the data has "
                f"{X.shape[1]} and {self.n_outputs_}. To start again, call fit with warm_start=False."
            )
        network.load_weights(weights)
        return network

    def _make_trainer(self, X: Table) -> Trainer:
        network = self._make_training_network(X)
        factory = partial(make_optimizer, self, self._optimizer)
        trainer = Trainer(network, self._get_dropout_rates(network), self._make_cost(network), factory)
        self._optimizer, trainer.output_signature = trainer.optimizer, (self.out_activation_, self.n_outputs_)
        self.t_ = getattr(self, "t_", 0)
        return trainer

    def _run_epochs(
        self, trainer: Trainer, tracker: ConvergenceTracker, data: Data, epoch_count: int, seed: int
    ) -> None:
        sample_count = data[0].shape[0]
        if self.batch_size != "auto" and self.batch_size > sample_count:
            message = f"batch_size={self.batch_size} exceeds the {sample_count} samples, so it is clipped."
            warnings.warn(message, stacklevel=4)
        batch_size = _AUTO_BATCH_SIZE if self.batch_size == "auto" else int(self.batch_size)
        weight_sum, seen_count = self._weight_seen or (0.0, 0)
        weight_sum += float(data[2].sum(dtype=float)) if data[2:] else sample_count
        seen_count += sample_count
        self._weight_seen = weight_sum, seen_count
        trainer.set_mean_weight(weight_sum / seen_count if data[2:] or weight_sum != seen_count else None)
        # With `t_` in the seed, each partial_fit has new permutations and dropout masks.
        trainer.fit(data, epoch_count, batch_size, self.shuffle, [seed, self.t_], tracker.record_epoch)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
