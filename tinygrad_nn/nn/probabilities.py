"""Results of `sigmoid` and `softmax`, which keep their logits so that a loss is numerically stable."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..autograd.core import Node, Tensor, Value, chain, reduce_sum, reshape
from ..autograd.numpy_dispatch import IMPLEMENTATIONS
from ..ops.elementwise import sigmoid, softplus
from ..ops.shortcuts import Shortcut


def _expand_axis(g: Value, like: Value, axis: int) -> Value:
    return reshape(g, shape=(*like.shape[:axis], 1, *like.shape[axis + 1 :]))


# -Σ y log p along an axis. With `chain`, a class that a logit of -inf masks adds 0 and not NaN.
_categorical_loss = Shortcut(
    "cross-entropy",
    lambda minus_logs, p, y, axis: reduce_sum(chain(y, minus_logs), axes=(axis,), keepdims=False),
    lambda g, out, minus_logs, p, y, axis: chain(y, _expand_axis(g, p, axis)),
    lambda g, out, minus_logs, p, y, axis: chain(chain(y, _expand_axis(g, p, axis)), -1 / p),
    lambda g, out, minus_logs, p, y, axis: chain(_expand_axis(g, p, axis), minus_logs),
)


# The same for a one-hot y, from the logits: log Σ eˣ - x at the label, whose derivative is p - y.
_one_class_loss = Shortcut(
    "cross-entropy",
    lambda logits, p, y, x, sums, axis: (np.log(sums) - reduce_sum(chain(y, x), axes=(axis,))).squeeze(axis),
    lambda g, out, logits, p, y, x, sums, axis: chain(g.reshape(sums.shape), p - y),
    lambda g, out, logits, p, y, x, sums, axis: chain(chain(y, g.reshape(sums.shape)), -1 / p),
    None,
    None,
    None,
)


def _compute_binary_loss(logits: Value, p: Value, positive_weight: Value, negative_weight: Value) -> Value:
    """-positive_weight · log σ(x) - negative_weight · log(1 - σ(x)), for the logits x."""
    shared_term = np.log1p(np.exp(-np.abs(logits)))
    return chain(positive_weight, np.maximum(-logits, 0) + shared_term) + chain(
        negative_weight, np.maximum(logits, 0) + shared_term
    )


def _compute_logits_vjp(
    g: Value, out: Value, logits: Value, p: Value, positive_weight: Value, negative_weight: Value
) -> Value:
    # The equivalent p - y would cancel near p = 1.
    return g * (negative_weight * p - positive_weight * sigmoid(-logits))


_binary_loss = Shortcut(
    "binary log loss",
    _compute_binary_loss,
    _compute_logits_vjp,
    lambda g, out, logits, p, positive_weight, negative_weight: chain(
        g, chain(negative_weight, 1 / (1 - p)) - chain(positive_weight, 1 / p)
    ),
    lambda g, out, logits, p, positive_weight, negative_weight: chain(g, softplus(-logits)),
    lambda g, out, logits, p, positive_weight, negative_weight: chain(g, softplus(logits)),
)

# Functions that only rearrange their first argument, so that probabilities stay probabilities.
_MOVEMENT_FUNCTIONS = {
    *(operator.getitem, np.reshape, np.ravel, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d),
    *(np.transpose, np.swapaxes, np.moveaxis, np.broadcast_to, np.flip, np.roll, np.tile, np.repeat),
    *(np.take, np.take_along_axis, np.diagonal, np.copy, np.positive, np.astype),
    *(np.split, np.array_split, np.unstack, np.hsplit, np.vsplit, np.dsplit),
    *(np.fliplr, np.flipud, np.rot90, np.atleast_3d, np.matrix_transpose),
}
_CONCATENATION_FUNCTIONS = {np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack, np.dstack}


class SoftmaxParts(NamedTuple):
    """The intermediate values of a softmax. All but `logits` are constants."""

    logits: Tensor
    shifted: Tensor  # the logits minus their maximum
    sums: Tensor  # Σ exp(shifted)
    probabilities: Tensor


class Origin(NamedTuple):
    """The computation that produced a tensor of probabilities."""

    function: str
    get_logs: Callable[[bool], Tensor]  # returns -log p, or for True the log-odds log(p / (1 - p))
    axis: int | None = None  # an axis along which the probabilities sum to one
    sources: tuple[weakref.ref[Probabilities], ...] = ()  # the tensors that these were rearranged from
    input_origin: str | None = None  # the function that produced the input, if that was probabilities too
    parts: SoftmaxParts | None = None


class Probabilities(Tensor):
    """A Tensor with an `Origin`, which propagates through indexing, reshaping and concatenation."""

    origin: Origin
    origin_node: Node  # the origin holds only while this is still the tensor's node
    loss_terms: list[Tensor]

    def dispatch(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        implementation = IMPLEMENTATIONS[function]
        result = implementation(*args, **kwargs)
        if not args or (function not in _MOVEMENT_FUNCTIONS and function not in _CONCATENATION_FUNCTIONS):
            return result
        parts = list(args[0]) if function in _CONCATENATION_FUNCTIONS else [args[0]]
        origins = [origin for part in parts if (origin := get_origin(part))]
        if len(origins) < len(parts):
            return result
        options = [np.array(x) if isinstance(x, np.ndarray) else x for x in args[1:]]  # an index may change

        def get_logs(as_log_odds: bool) -> Any:
            logs = [origin.get_logs(as_log_odds) for origin in origins]
            return implementation(
                logs if function in _CONCATENATION_FUNCTIONS else logs[0], *options, **kwargs
            )

        origin = Origin(origins[0].function, get_logs, None, _collect_sources(parts), origins[0].input_origin)
        if isinstance(result, Tensor):
            return attach_origin(result, origin)
        return type(result)(
            attach_origin(output, origin._replace(get_logs=lambda as_log_odds, k=k: get_logs(as_log_odds)[k]))  # type: ignore[misc]
            for k, output in enumerate(result)
        )

    @property
    def T(self) -> Tensor:
        transposed: Tensor = self.transpose()
        return transposed

    def companions(self) -> list[Tensor]:
        """The auxiliary outputs that compiled code must return, so that a loss can use the logits."""
        origin = get_origin(self)
        return [origin.get_logs(False), origin.get_logs(True)] if origin else []

    def get_constructor(self) -> Callable[..., Tensor]:
        """The function that rebuilds such probabilities from their values and their auxiliary outputs."""
        function, axis = self.origin.function, self.origin.axis
        return lambda values, *logs: attach_origin(values, Origin(function, logs.__getitem__, axis))

    def detach(self) -> Any:
        detached: Tensor = super().detach()
        return attach_origin(detached, origin) if (origin := get_origin(self)) else detached


def _collect_sources(parts: list[Probabilities]) -> tuple[weakref.ref[Probabilities], ...]:
    indirect = [source for part in parts for source in part.origin.sources if source() is not None]
    return (*map(weakref.ref, parts), *indirect)


def attach_origin(tensor: Tensor, origin: Origin) -> Tensor:
    """`tensor`, a new result, as probabilities with this origin."""
    if tensor.dtype.kind != "f":
        return tensor
    probabilities = object.__new__(Probabilities)
    probabilities.node = probabilities.origin_node = node = tensor.node
    probabilities.origin, probabilities.loss_terms = origin, []
    if node.op:
        node.owner = weakref.ref(probabilities)
    return probabilities


def get_origin(value: Value) -> Origin | None:
    return value.origin if isinstance(value, Probabilities) and value.node is value.origin_node else None


def get_origin_name(value: Value) -> str | None:
    """The name of the function that made `value`, if it is probabilities."""
    return origin.function if (origin := get_origin(value)) else None


def binary_log_loss(prediction: Tensor, positive_weight: Value, negative_weight: Value) -> Tensor:
    """-positive_weight · log p - negative_weight · log(1 - p). Without an origin, `prediction` is logits."""
    if origin := get_origin(prediction):
        return _apply_shortcut(
            _binary_loss, origin.get_logs(True), prediction, positive_weight, negative_weight
        )
    return _binary_loss.apply((prediction, sigmoid(prediction), positive_weight, negative_weight), {})


def categorical_log_loss(probabilities: Any, targets: Value, axis: int) -> Tensor:
    """-Σ targets · log p along `axis`, computed from the logits. `probabilities` must have an origin."""
    return _apply_shortcut(
        _categorical_loss, probabilities.origin.get_logs(False), probabilities, targets, axis=axis
    )


def one_class_log_loss(probabilities: Any, one_hot: Tensor, axis: int) -> Tensor:
    """-log p of each row's class. The origin must have `parts`."""
    logits, shifted, sums, _ = probabilities.origin.parts
    return _apply_shortcut(_one_class_loss, logits, probabilities, one_hot, shifted, sums, axis=axis)


def _apply_shortcut(op: Shortcut, logs: Tensor, probabilities: Any, *others: Value, **params: Any) -> Tensor:
    if not probabilities.node.requires_grad:  # then `logs` must get no gradient either
        return op.apply((logs.detach(), probabilities, *others), params)
    result = op.apply((logs, probabilities, *others), params)
    # `backward` sets `.grad` only on live tensors, so the probabilities keep `result` alive.
    for owner in (probabilities, *[source() for source in probabilities.origin.sources]):
        if owner is not None:
            owner.loss_terms.append(result)
    return result
