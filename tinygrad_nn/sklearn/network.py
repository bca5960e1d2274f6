"""The estimators' networks, built from scikit-learn's arguments and weight layout."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.arrays import Array
from ..autograd.core import Tensor
from ..autograd.state import assign, peek_value
from ..nn.activations import gelu, leaky_relu, relu, sigmoid, silu, softmax, softplus, tanh
from ..nn.init import zeros
from ..nn.layers import Dense, Sequential

type Activation = Callable[[Tensor], Any] | None
type Weights = tuple[list[Array], list[Array]]  # coefs, each of shape (in, out), and intercepts

ACTIVATIONS: dict[str, Activation] = {"identity": None, "logistic": sigmoid} | {
    function.__name__: function for function in (tanh, relu, sigmoid, leaky_relu, gelu, silu, softplus)
}
_OUTPUT_ACTIVATIONS: dict[str, Activation] = ACTIVATIONS | {"exp": np.exp, "softmax": softmax}
NON_LIST_TYPES = frozenset({bool, int, float, str, type(None), dict, set})  # a fast path for common types


def as_list(value: Any) -> Any:
    """Copy a sequence to a new list. Return any other `value` unchanged."""
    if type(value) in NON_LIST_TYPES or isinstance(value, str) or callable(value):
        return value
    return list(value) if hasattr(value, "__len__") and np.iterable(value) else value


def broadcast_to_layers(name: str, value: Any, layer_count: int) -> list[Any]:
    if not isinstance(values := as_list(value), list):
        return [value] * layer_count
    if len(values) != layer_count:
        raise ValueError(
            f"{name} has length {len(values)} for {layer_count} hidden layers. "
            "Pass one value, or one per layer."
        )
    return values


def resolve_activations(activation: Any, layer_count: int) -> list[Activation]:
    """A function for each hidden layer."""
    return [
        _resolve_activation(item, ACTIVATIONS)
        for item in broadcast_to_layers("activation", activation, layer_count)
    ]


def _resolve_activation(activation: Any, registry: dict[str, Activation]) -> Any:
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in registry:
        raise ValueError(f"activation {activation!r} is unknown. Pass a function or one of {list(registry)}.")
    return registry[activation]


def initialize_weights(sizes: Sequence[int], activation: Any, dtype: DTypeLike, rng: Any) -> Weights:
    """Glorot's uniform weights, drawn in scikit-learn's order, so that a seed gives the same values."""
    values = broadcast_to_layers("activation", activation, len(sizes) - 2)
    values += values[-1:] or [activation]
    coefs, intercepts = [], []
    for shape, layer_activation in zip(itertools.pairwise(sizes), values, strict=True):
        limit = math.sqrt((2 if layer_activation in ("logistic", "sigmoid", sigmoid) else 6) / sum(shape))
        coefs.append(rng.uniform(-limit, limit, shape).astype(dtype))
        intercepts.append(rng.uniform(-limit, limit, shape[1]).astype(dtype))
    return coefs, intercepts


class NetworkSpec(NamedTuple):
    """A network's architecture and dtype: everything except the values of its weights."""

    shapes: list[tuple[int, ...]]  # of the coefs
    hidden: list[Activation]
    output: str
    dtype: np.dtype[Any]


class Network:
    """Layers that persist between calls, so that their compiled code is reused. Not thread-safe.

    The layers hold a copy of the estimator's weights, which `load_weights` synchronises.
    """

    def __init__(self, spec: NetworkSpec) -> None:
        shapes = spec.shapes
        are_matrices = {len(shape) for shape in shapes} == {2}
        if not are_matrices or any(a[1] != b[0] for a, b in itertools.pairwise(shapes)):
            raise ValueError(
                f"coefs_ has shapes {shapes}. Each matrix needs one row per column of the previous one."
            )
        self.spec = spec
        self.layers = [
            Dense(in_features, out_features, activation, init=zeros, dtype=spec.dtype, rng=0)
            for (in_features, out_features), activation in zip(shapes, [*spec.hidden, None], strict=True)
        ]
        output = _resolve_activation(spec.output, _OUTPUT_ACTIVATIONS)
        self.model = Sequential(*self.layers, *([output] if output else []))
        self._weights = [layer.weight for layer in self.layers]
        self._biases: list[Any] = [layer.bias for layer in self.layers]
        self._sources: dict[Tensor, tuple[Any, bytes]] = {}  # each tensor's source: (dtype, shape), bytes

    def load_weights(self, weights: Weights) -> None:
        """Copy in the arrays that changed. Users may write to them in place, so compare their bytes."""
        for weight, bias, coef, intercept in zip(self._weights, self._biases, *weights, strict=True):
            if not self._is_current(weight, coef):
                assign(weight, np.array(coef.T, self.spec.dtype, order="C"))
                self._record_source(weight, coef)
            if not self._is_current(bias, intercept):
                if intercept.size not in (1, coef.shape[1]):
                    raise ValueError(
                        f"intercepts_ has {intercept.size} values for a layer of {coef.shape[1]} units. "
                        "Pass one per column of that layer's coefs_."
                    )
                assign(bias, np.full(coef.shape[1], intercept.ravel(), self.spec.dtype))
                self._record_source(bias, intercept)

    def export_weights(self) -> Weights:
        """Return the weights as new arrays, in scikit-learn's layout."""
        coefs = [peek_value(weight).T.copy() for weight in self._weights]
        intercepts = [peek_value(bias).copy() for bias in self._biases]
        for tensor, array in zip(self._weights + self._biases, coefs + intercepts, strict=True):
            self._record_source(tensor, array)
        return coefs, intercepts

    def _record_source(self, tensor: Tensor, array: Array) -> None:
        self._sources[tensor] = (array.dtype, array.shape), array.tobytes()

    def _is_current(self, tensor: Tensor, array: Any) -> bool:
        signature, content = self._sources.get(tensor, (None, b""))
        # `startswith` compares an array's bytes without copying them.
        return signature == (array.dtype, array.shape) and content.startswith(np.ascontiguousarray(array))
