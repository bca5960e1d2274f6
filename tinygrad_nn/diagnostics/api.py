"""`diagnose`: forward and backward passes on a sample of the data, without side effects."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ..autograd.arrays import Array, all_finite
from ..autograd.backward import make_unit_gradient
from ..autograd.context import override_context
from ..autograd.core import Node, Tensor, Value, backpropagate, topological_sort
from ..autograd.transactions import transaction
from ..autograd.tree_util import tree_leaves
from ..nn.activations import sigmoid, softmax
from ..nn.columns import reorder_columns
from ..nn.losses import BCELoss, CrossEntropy, Loss
from ..nn.module import Module
from ..nn.tables import densify_targets
from ..training.data import Dataset
from ..training.modes import find_reachable_modules
from .findings import collect_findings, compute_signal_ratios
from .layer_detection import Layer, find_layers
from .layer_statistics import LayerAccumulator
from .names import find_layer_name, get_named_members
from .report import Diagnosis, LayerRow

_MAX_SAMPLES = 4096
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 8, 512, 2**16
_INVALID_DATA_MESSAGE = (
    "diagnose: data must be a tuple of arrays, such as (X, y), or a list of such tuples. An iterator would "
    "be consumed, so pass one of its batches."
)


@np.errstate(all="ignore")
def diagnose(
    model: Callable[..., Any],
    loss: Callable[..., Any] | None,
    data: tuple[Any, ...] | Iterable[tuple[Any, ...]],
) -> Diagnosis:
    """Measure each layer on up to 4,096 samples, and report why the network does not learn.

    The arguments are those of `train`, and the model runs as it would there, but nothing is changed. Print
    the result, or read its `findings`: messages on dead, saturated and duplicate units, on vanishing and
    exploding gradients, on unscaled inputs, and on a loss far above that of a uniform guess, each with a fix.
    A hidden unit is dead or saturated if its activation's derivative is near 0 on over 90% of the samples.

    >>> from tinygrad_nn import Dense, MSELoss, Sequential, relu
    >>> model, x = Sequential(Dense(1, 4, relu), Dense(4, 1)), np.linspace(-1, 1, 20)[:, None]
    >>> diagnose(model, MSELoss(), (x, x)).findings
    []
    >>> model[0].bias.data -= 10
    >>> diagnose(model, MSELoss(), (x, x)).findings[0].split(": their")[0]
    '4 of the 4 units of layer 0: Dense(1, 4, relu) are dead'
    """
    if not callable(model) or not (loss is None or callable(loss)) or type in (type(model), type(loss)):
        raise TypeError(
            "the argument order is diagnose(model, loss, (X, y)), with instances, such as MSELoss()."
        )
    members = get_named_members(model)
    if isinstance(loss, Loss) and loss.reduction != "mean":  # a sum would depend on the internal batch size
        loss = copy.copy(loss)
        loss.reduction = "mean"
    statistics: dict[Any, LayerAccumulator] = {}
    loss_sum, uniform_loss_sum, sample_count = 0.0, 0.0, 0
    columns = getattr(members.get(""), "input_columns", None)
    with _isolate_training_state([*members.values(), *find_reachable_modules(model)]):
        for batch, input_count in _sample_batches(data, columns):
            layers, cost, uniform_loss = _run_forward(model, loss, batch, input_count)
            gradients = {} if cost is None else _run_backward(cost, layers)
            for layer in layers:
                weight: Any = layer.weights[0].owner and layer.weights[0].owner()
                if (key := (weight, layer.op_name, layer.matrix_shape)) not in statistics:
                    name = find_layer_name(members, weight, layer.op_name)
                    name = name or f"{weight.name or 'weights'} {weight.shape}"
                    statistics[key] = LayerAccumulator(f"layer {name}", layer)
                statistics[key].add_batch(layer, gradients, len(batch[0]))
            loss_sum += math.nan if cost is None else cost.item() * len(batch[0])
            uniform_loss_sum += uniform_loss * len(batch[0])
            sample_count += len(batch[0])
        if not sample_count:
            raise ValueError("diagnose: data yielded no batches. Pass a tuple of arrays, such as (X, y).")
        accumulators, mean_loss = list(statistics.values()), loss_sum / sample_count
        get_shuffled_loss = partial(_compute_shuffled_loss, model, loss, data, columns)
        findings = collect_findings(
            accumulators, mean_loss, uniform_loss_sum / sample_count, get_shuffled_loss
        )
    return Diagnosis(_build_rows(accumulators), findings, mean_loss, sample_count)


@contextmanager
def _isolate_training_state(members: list[Any]) -> Iterator[None]:
    """Run a block in training mode, and then restore every tensor, attribute and generator of `members`."""
    modules = [(item, dict(vars(item))) for item in members if isinstance(item, Module)]
    generators = [(rng, rng.bit_generator.state) for rng in members if isinstance(rng, np.random.Generator)]
    with (
        transaction(rollback=True),
        override_context(
            grad_enabled=True, differentiating=True, inference_mode=False, may_trace_loops=False
        ),
    ):
        try:
            for module, _ in modules:
                vars(module).update(_training=True, _left_in_eval=False)
            yield
        finally:
            for module, attributes in modules:
                vars(module).clear()
                vars(module).update(attributes)
            for generator, state in generators:
                generator.bit_generator.state = state


def _sample_batches(
    data: Any, columns: tuple[str, ...] | None, shuffle_inputs: bool = False
) -> Iterator[tuple[list[Value], int]]:
    """Yield small batches of `data`, each with the number of its arrays that are model inputs."""
    if isinstance(data, Iterator) or not isinstance(data, Iterable) or hasattr(data, "shape"):
        raise TypeError(_INVALID_DATA_MESSAGE)
    remaining = _MAX_SAMPLES
    rng = np.random.default_rng(0)  # repeatable, and representative even if `data` is sorted
    for arrays in [data] if isinstance(data, tuple) else data:
        if not isinstance(arrays, tuple | list) or not arrays:
            raise TypeError(_INVALID_DATA_MESSAGE)
        inputs = reorder_columns(arrays[0] if isinstance(arrays[0], tuple) else arrays[:1], columns)
        dataset = Dataset((tuple(inputs) if len(inputs) > 1 else inputs[0], *arrays[1:]), "the data")
        count = min(dataset.sample_count, max(remaining, _MIN_BATCH_SIZE))
        indices = rng.choice(dataset.sample_count, count, replace=False)
        width = sum(math.prod(table.shape[1:]) for table in dataset.tables if isinstance(table, np.ndarray))
        batch_size = np.clip(_MAX_BATCH_ELEMENTS // max(width, 1), _MIN_BATCH_SIZE, _MAX_BATCH_SIZE)
        for batch_indices in np.array_split(indices, math.ceil(count / batch_size)):
            batch, input_count = dataset.get_batch(np.sort(batch_indices)), dataset.input_count
            if shuffle_inputs:  # `batch_indices` is in random order
                batch = [*dataset.get_batch(batch_indices)[:input_count], *batch[input_count:]]
            yield batch, input_count
        remaining -= count
        if remaining <= 0:
            return


def _run_forward(
    model: Any, loss: Any, batch: list[Value], input_count: int
) -> tuple[list[Layer], Tensor | None, float]:
    """Return the layers, the loss, and that of a uniform guess. The loss is None after an overflow."""
    result = model(*batch) if loss is None else model(*batch[:input_count])
    outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.requires_grad]
    if not outputs:
        raise ValueError(
            "diagnose: the model's output depends on no trainable parameter. Return a Tensor that is "
            "computed from the weights, and check for freeze(), .detach(), predict() and no_grad()."
        )
    # Search only the model's graph, so that a loss or a penalty is never detected as a layer.
    layers = find_layers((sum(x.sum() for x in outputs) if len(outputs) > 1 else outputs[0]).node)  # type: ignore[union-attr]
    if not all(all_finite(x.read()) for x in outputs):
        return layers, None, math.nan
    targets = [] if loss is None else densify_targets(batch[input_count:])
    cost = result if loss is None else loss(result, *targets)
    make_unit_gradient(cost, "diagnose")
    return layers, cost if all_finite(cost.read()) else None, _compute_uniform_loss(loss, result, targets)


def _compute_uniform_loss(loss: Any, output: Tensor, targets: Iterable[Value]) -> float:
    """The loss if every class gets equal probability. NaN unless `loss` is a built-in classification loss."""
    if type(loss) not in (BCELoss, CrossEntropy):
        return math.nan
    logits = Tensor(np.zeros(output.shape, output.dtype), requires_grad=True)
    probabilities = sigmoid(logits) if type(loss) is BCELoss else softmax(logits, loss.axis)
    return float(loss(logits if loss.from_logits else probabilities, *targets).item())


def _compute_shuffled_loss(model: Any, loss: Any, data: Any, columns: tuple[str, ...] | None) -> float:
    """The loss if each target gets another sample's inputs. NaN if the data has no targets."""
    losses = []
    for batch, input_count in _sample_batches(data, columns, shuffle_inputs=True):
        cost = _run_forward(model, loss, batch, input_count)[1] if len(batch) > input_count else None
        losses.append(math.nan if cost is None else cost.item())
    return float(np.mean(losses))


def _run_backward(cost: Tensor, layers: list[Layer]) -> dict[Node, Array]:
    """The gradients of `cost` with respect to the pre-activations and weights of `layers`."""
    targets = {node for layer in layers for node in (layer.pre_activation, *layer.weights)}
    gradients = backpropagate(topological_sort(cost.node), np.ones_like(cost.read()))
    return {node: grad for node, grad in gradients if node in targets}


def _build_rows(layers: list[LayerAccumulator]) -> list[LayerRow]:
    rows = []
    for layer, signal in zip(layers, compute_signal_ratios(layers), strict=True):
        flat_count = layer.flat_unit_count if layer.is_hidden else None
        fraction = None if flat_count is None else flat_count / layer.unit_count
        dead, saturated = (None, fraction) if layer.is_saturating else (fraction, None)
        saturation = None if saturated is None else layer.saturated_output_fraction
        statistics = layer.output_std, dead, saturated, layer.gradient_rms, signal, saturation
        rows.append(LayerRow(layer.name.removeprefix("layer "), layer.activation, *statistics))
    return rows
