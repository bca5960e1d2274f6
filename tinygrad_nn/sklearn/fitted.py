"""Inference with the network that an estimator's fitted attributes describe."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ..autograd.arrays import Array
from ..nn.layers import Sequential
from ..nn.module import Module
from .input_validation import is_valid_array, validate_input
from .network import Activation, Network, NetworkSpec, Weights, as_list, resolve_activations
from .workspace import get_workspace


class FittedMLP(BaseEstimator):  # type: ignore[misc]
    """`coefs_` and `intercepts_` are the fitted model: each call synchronises its layers with them."""

    coefs_: list[Array]
    intercepts_: list[Array]
    _activation_argument: Any = None  # `activation` at the last fit,
    _activations: Sequence[Activation] = ()  # and its functions, which may be trained modules

    def _get_fitted_weights(self) -> Weights:
        """As in scikit-learn, `n_layers_` determines how many layers are used."""
        coefs, intercepts = self.coefs_, self.intercepts_
        layer_count = getattr(self, "n_layers_", len(coefs) + 1) - 1
        if not 0 < layer_count <= min(len(coefs), len(intercepts)):
            raise ValueError(
                f"n_layers_ is {layer_count + 1}, with {len(coefs)} coefs_ and {len(intercepts)} "
                "intercepts_. Set it to one more than the number of each."
            )
        return list(map(np.asarray, coefs[:layer_count])), list(map(np.asarray, intercepts[:layer_count]))

    def _has_fitted_activations(self, layer_count: int) -> bool:
        is_unchanged = as_list(self.activation) == as_list(self._activation_argument)
        return is_unchanged and layer_count <= len(self._activations)

    def _make_spec(self, weights: Weights, output: str, min_dtype: np.dtype[Any]) -> NetworkSpec:
        coefs, layer_count = weights[0], len(weights[0]) - 1
        is_fitted = self._has_fitted_activations(layer_count)
        hidden = (
            self._activations[:layer_count]
            if is_fitted
            else resolve_activations(self.activation, layer_count)
        )
        return NetworkSpec(
            [coef.shape for coef in coefs], list(hidden), output, np.result_type(min_dtype, *coefs)
        )

    def _load_network(self, dtype: np.dtype[Any], cached: Network | None = None) -> Network:
        """The current model, for input of `dtype`. `cached` is reused if its spec matches."""
        weights = self._get_fitted_weights()
        spec = self._make_spec(weights, self.out_activation_, dtype)
        if cached is None or cached.spec != spec:
            trainable = [item for item in spec.hidden if isinstance(item, Module) and item.parameters()]
            if trainable and not self._has_fitted_activations(len(spec.hidden)):
                raise ValueError(
                    "the activation has weights of its own, which this estimator has not fitted. Fit it, or "
                    "copy the whole fitted estimator with copy.deepcopy."
                )
            cached = Network(spec)
        cached.load_weights(weights)
        return cached

    def _predict_output(self, raw_X: Any) -> Array:
        if not hasattr(self, "coefs_"):
            check_is_fitted(self, "coefs_")
        X = raw_X if is_valid_array(self, raw_X) else validate_input(self, raw_X, reset=False)
        pool = get_workspace(self).networks.setdefault(X.dtype, [])
        try:
            cached = pool.pop()
        except IndexError:
            cached = None
        network = self._load_network(X.dtype, cached)
        try:
            return network.model.predict(X)
        except ValueError as error:
            failure = error
        finally:
            pool.append(network)
        validate_input(self, raw_X, reset=False)  # `predict` found NaN, and this error names the columns
        raise failure

    def hidden_outputs(self, X: Any) -> list[Array]:
        """The output of each hidden layer, after its activation, with one row per sample of X.

        >>> from tinygrad_nn.sklearn import MLPClassifier
        >>> mlp = MLPClassifier((5, 3), solver="lbfgs", random_state=0).fit([[0], [1]], ["a", "b"])
        >>> [output.shape for output in mlp.hidden_outputs([[0], [1]])]
        [(2, 5), (2, 3)]
        """
        check_is_fitted(self, "coefs_")
        X = validate_input(self, X, reset=False)
        return [X := layer.predict(X) for layer in self._load_network(X.dtype).layers[:-1]]

    def to_module(self) -> Sequential:
        """A copy of the fitted network, output activation included, for `save`, `export_onnx` or `train`.

        >>> from tinygrad_nn.sklearn import MLPClassifier
        >>> mlp = MLPClassifier((5,), solver="lbfgs", random_state=0).fit([[0], [1]], ["a", "b"])
        >>> mlp.to_module().predict([[0], [1]]).round(2).tolist()
        [[0.0], [1.0]]
        """
        check_is_fitted(self, "coefs_")
        model = copy.deepcopy(self._load_network(np.dtype(np.float32)).model)
        if hasattr(self, "feature_names_in_"):
            model.input_columns = tuple(self.feature_names_in_)
        model.leave_in_eval()
        return model
