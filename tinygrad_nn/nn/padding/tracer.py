"""`PaddingTracer`, which follows the time axis and the lengths of padded sequences through a model.

Built-in sequence layers take their lengths from it. Any other op that mixes time steps is an error, unless
the padding cannot change its result, or it is in a layer with a `lengths` parameter, which masks it.

The input does not say which of its axes is time. Each axis is therefore a candidate, with a state of its own
for every value, until an op mixes that axis or a sequence layer selects another.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ...autograd import core
from ...autograd.arrays import make_quiet_context
from ...autograd.checks import require
from ...autograd.context import context, override_context
from ...autograd.core import OpKind, Primitive, Tensor, Value, as_tensor
from ...autograd.tree_util import tree_leaves, tree_map
from ...ir.base_tracer import call_unmonitored
from ...ir.forwarding import ForwardingTracer
from ...numpy_api.math import astype
from ...ops.composite import affine
from ...ops.elementwise import relu
from ...ops.structural import contract, strided_slice, take
from ...transforms.body_tracer import BodyTracer
from ...transforms.weak_scalars import WeakScalarTracer
from ..formatting import get_display_name
from ..module import Module
from ..probabilities import get_origin
from .masks import build_mask, fill_padding, require_lengths
from .signatures import handles_lengths
from .time_axis import MIXED, Layout, Mixed, Propagation, propagate_axes

_LENGTHS_HINT = (
    "Give that layer or function a `lengths` parameter, and use only the steps of each sequence for which "
    "np.arange(step_count) < lengths[:, None]."
)
_MIXING_REASON = "mixes or reorders time steps or sequences"
_READ_REASON = "reads padded values out of their Tensor, so it may mix time steps"


class Padded(NamedTuple):
    """A value that has a time axis."""

    layout: Layout
    lengths: Tensor
    is_zeroed: bool = False  # its padding is 0
    is_raw: bool = False  # its padding depends on the values that the input was padded with


type State = Padded | Mixed | None  # None: the value has no time axis


class Scope(NamedTuple):
    """The layer that is running."""

    layer: Any
    name: str
    handles_lengths: bool = False  # it is user code with a `lengths` parameter
    input: Any = None


class PaddingTracer(ForwardingTracer):
    """As `context.tracer`, checks each op and forwards it to the previously active tracer."""

    def __init__(
        self, inputs: Sequence[Tensor], lengths: Tensor, time_axes: Sequence[int], is_zeroed: bool = False
    ) -> None:
        """The candidates are the `time_axes` of `inputs[0]`. Inputs of equal length there are padded too."""
        super().__init__()
        self.lengths = lengths  # of the latest layer that had a time axis
        self.scope = Scope(None, "the input")
        self.candidates = list(time_axes)
        self.rejections: dict[int, str] = {}  # by candidate
        self.uses_lengths = False  # a layer has used the lengths
        self.is_in_hook = False  # a forward hook is running, whose result decides if a rejection counts
        self.is_resolved = False  # a sequence layer has selected the time axis
        self.states: dict[int, dict[int, State]] = {}  # by node id (`sequence_number`), then by candidate
        self.time_sums: set[int] = set()  # the node ids of the running layer's sums over time
        self.has_read = False  # the running layer has read a padded tensor's values
        self.flattened: set[int] = set()  # the node ids of values whose last axis includes the time axis
        # The node id and the layer name of each flattening, until a weight's shape fixes the step count.
        self.pending_flattenings: dict[int, str] = {}
        for x in inputs:
            states = self.states[x.node.sequence_number] = dict.fromkeys(time_axes)
            for axis in time_axes:
                layout = Layout(0, axis, len(lengths), inputs[0].shape[axis])
                if axis < x.ndim and x.shape[axis] == layout.step_count:
                    states[axis] = Padded(layout, lengths, is_zeroed, is_raw=not is_zeroed)

    # Candidates

    def get_state(self, value: Value, candidate: int) -> State:
        states = self.states.get(value.node.sequence_number) if isinstance(value, Tensor) else None
        return None if states is None else states.get(candidate, MIXED)

    def find_padded(self, value: Value) -> Padded | None:
        """The state of `value` for the first candidate under which it has a time axis."""
        states = [self.get_state(value, candidate) for candidate in self.candidates]
        return next((state for state in states if isinstance(state, Padded)), None)

    def reject(self, candidate: int, reason: str) -> None:
        self.candidates = [other for other in self.candidates if other != candidate]
        self.rejections[candidate] = f"{self.scope.name} {reason}"
        if self.uses_lengths and not self.is_in_hook:
            self.require_candidate()

    def _reject_all(self, reason: str) -> None:
        for candidate in self.candidates:
            self.reject(candidate, reason)

    def require_candidate(self) -> None:
        if not self.candidates:
            raise self.build_error()

    def describe_rejections(self) -> str:
        if len(self.rejections) == 1:
            return next(iter(self.rejections.values()))
        return ", and ".join(
            f"if time is axis {axis} of the input, {reason}"
            for axis, reason in sorted(self.rejections.items())
        )

    def build_error(self) -> ValueError:
        return ValueError(f"padding would change the result: {self.describe_rejections()}. {_LENGTHS_HINT}")

    def finish(self, result: Any) -> Any:
        """The model's result, once it is known not to depend on the padding."""
        if not self.uses_lengths:
            mixing_hint = (
                f" Also, {self.describe_rejections()}. {_LENGTHS_HINT}" if not self.candidates else ""
            )
            raise TypeError(
                "lengths= is for recurrent and attention layers, 1-D convolution, pooling and upsampling, "
                "BatchNorm, GroupNorm and layers with a `lengths` parameter, and none got this Sequential's "
                f"sequences.{mixing_hint}"
            )
        if not self.is_resolved and 1 in self.rejections:  # the default layout is (batch, time, ...)
            raise self.build_error()
        for node_id, layer_name in self.pending_flattenings.items():
            if not isinstance(result, Tensor) or result.node.sequence_number != node_id:
                self.scope = Scope(None, layer_name)
                self.reject(self.candidates[0], "flattens the time axis, and no Dense fixes the step count")
        return self._zero_raw_padding(result)

    # Masking

    def zero_padding(self, value: Value) -> Value:
        """`value` with zeros as its padding, if only one candidate remains."""
        if len(self.candidates) != 1:
            return value
        padded = self.get_state(value, self.candidates[0])
        if not isinstance(padded, Padded) or padded.is_zeroed:
            return value
        with override_context(tracer=self.outer):
            masked = fill_padding(value, build_mask(padded.lengths, padded.layout, value.ndim))
        self.states[masked.node.sequence_number] = {
            self.candidates[0]: Padded(padded.layout, padded.lengths, True)
        }
        return masked

    def _make_padding_finite(self, value: Value) -> Value:
        """Finite padding that is not raw keeps its values, which a later flattening uses."""
        padded = self.find_padded(value)
        if not padded or padded.is_raw or padded.is_zeroed or len(self.candidates) != 1:
            return self.zero_padding(value)
        with override_context(tracer=self.outer):
            mask = build_mask(padded.lengths, padded.layout, value.ndim)
            masked = fill_padding(value, mask | np.isfinite(value))
        self.states[masked.node.sequence_number] = {self.candidates[0]: padded}
        return masked

    def _zero_if_resolved(self, value: Value) -> Value:
        """Probabilities are exempt, since masking would discard their logits."""
        is_known = self.is_resolved or (self.candidates == [1] and getattr(value, "ndim", 0) > 2)
        return self.zero_padding(value) if is_known and not get_origin(value) else value

    def _zero_raw_padding(self, value: Value) -> Value:
        padded = self.find_padded(value)
        return self._zero_if_resolved(value) if padded and padded.is_raw else value

    # Layers

    def is_continued_by(self, sequential: Module, x: Value, lengths: Value) -> bool:
        """Whether a nested Sequential gets the sequences that are being followed, with their own lengths."""
        padded = self.find_padded(x)
        if lengths is None:
            return padded is not None or self.scope.layer is sequential
        return padded is not None and padded.lengths is lengths

    def call_layer(self, layer: Callable[..., Any], index: int, x: Value, *extra_inputs: Value) -> Any:
        """Call layer `index` of a Sequential."""
        scope = Scope(layer, f"layer {index} ({get_display_name(layer)})", handles_lengths(layer), x)
        for candidate in self.candidates:
            if self.get_state(x, candidate) is MIXED:
                self.reject(candidate, "returns a tensor whose time axis or lengths are unknown")
        if padded := self.find_padded(x):
            self.lengths = padded.lengths
        outer_sums, outer_has_read = set(self.time_sums), self.has_read  # of an enclosing layer
        self.scope = scope
        if not scope.handles_lengths:
            result = layer(x, *extra_inputs)
        else:
            self.uses_lengths = True
            self.require_candidate()
            result = layer(self._zero_if_resolved(x), *extra_inputs, lengths=self.lengths)
            self._restore_time_axis(x, result)
        if self.has_read and not (isinstance(result, Tensor) and result.node.sequence_number in self.states):
            self._reject_all(_READ_REASON)
        self.scope, self.time_sums, self.has_read = scope, outer_sums, outer_has_read
        return result

    def call_forward_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """A hook that only observes may mix time steps, since the model's result does not depend on it."""
        saved, was_in_hook = dict(vars(self)), self.is_in_hook
        self.rejections, self.pending_flattenings = dict(self.rejections), dict(self.pending_flattenings)
        self.is_in_hook = True
        replacement = hook(*arguments)
        self.is_in_hook = was_in_hook
        if replacement is None:
            vars(self).update(saved)
        elif self.uses_lengths and not was_in_hook:
            self.require_candidate()
        return replacement

    def _restore_time_axis(self, x: Value, result: Value) -> None:
        """A layer with `lengths` that reorders steps must keep the time axis as it was, or remove it."""
        for candidate in self.candidates:
            padded = self.get_state(x, candidate)
            if self.get_state(result, candidate) is not MIXED or not isinstance(padded, Padded):
                continue
            batch_axis, time_axis, _, _ = padded.layout
            states = self.states[result.node.sequence_number]
            if result.ndim <= 2 < x.ndim:
                states[candidate] = None
            elif all(result.shape[k : k + 1] == x.shape[k : k + 1] for k in (batch_axis, time_axis)):
                states[candidate] = Padded(padded.layout, padded.lengths)

    def call_sequence_layer[Result](
        self,
        layer: Module,
        compute: Callable[[Tensor, Value], Result],
        x: Tensor,
        lengths: Value,
        time_axis: int,
    ) -> Result:
        """`compute(x, lengths)`, with the lengths that `x` has here unless `lengths` is given."""
        self.require_candidate()
        padded = self._select_candidate(x, time_axis)
        if padded is None and getattr(layer, "takes_lengths", False) and not self.scope.handles_lengths:
            for candidate in self.candidates:
                if self.get_state(x, candidate):
                    self.reject(candidate, f"needs time on axis {time_axis}, and gets it on another")
            self.require_candidate()
            if self.scope.layer is layer:  # as in a decoder, whose input repeats one vector over time
                lengths = self.lengths
        self.uses_lengths |= lengths is not None or self.find_padded(x) is not None
        if lengths is None and padded is None:
            return compute(x, None)  # op by op, so that mixing along another axis is found
        if lengths is None and padded:
            lengths = padded.lengths
        with override_context(tracer=self.outer):
            result = compute(x, lengths)
            output: Any = result[0] if isinstance(result, tuple) else result
            if output.ndim == x.ndim:
                layout = Layout(0, time_axis, output.shape[0], output.shape[time_axis])
                state = Padded(layout, _get_output_lengths(layer, lengths), is_zeroed=True)
                self.states[output.node.sequence_number] = dict.fromkeys(self.candidates, state)
            else:
                self.states[output.node.sequence_number] = dict.fromkeys(self.candidates)
        return result

    def release_sequences(self, x: Tensor, lengths: Value) -> tuple[Tensor, Value]:
        """`x` without a state, and its lengths unless `lengths` is given, for a layer that masks it."""
        self.require_candidate()
        if padded := self._select_candidate(x, time_axis=1):
            self.uses_lengths, lengths = True, padded.lengths if lengths is None else lengths
        elif lengths is None and not self.scope.handles_lengths:
            for candidate in self.candidates:
                if self.get_state(x, candidate):
                    self.reject(candidate, "needs time on axis 1 of its memory, and gets it on another")
            self.require_candidate()
        return self.apply_outer(core.reshape, (x,), {"shape": x.shape}), lengths

    def mark_mixed(self, x: Tensor) -> None:
        """Only a layer with a `lengths` parameter may then compute with `x`."""
        self.states[x.node.sequence_number] = dict.fromkeys(self.candidates, MIXED)

    def _select_candidate(self, x: Tensor, time_axis: int) -> Padded | None:
        """Keep only the candidate under which `x` has its batch on axis 0 and time on `time_axis`."""
        for candidate in self.candidates if time_axis < x.ndim else ():
            if isinstance(padded := self.get_state(x, candidate), Padded):
                layout = padded.layout
                is_one_step = layout.step_count == x.shape[time_axis] == 1  # such axes are interchangeable
                if layout[:2] == (0, time_axis) or (is_one_step and layout.batch_size == x.shape[0]):
                    self.candidates, self.rejections, self.is_resolved = [candidate], {}, True
                    return padded
        return None

    # Ops

    @property
    def accepts_loops(self) -> bool:
        """Only op by op can the time axis be followed."""
        return self.scope.handles_lengths and super().accepts_loops

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        node_ids = [x.node.sequence_number for x in operands if isinstance(x, Tensor)]
        if self.states.keys().isdisjoint(node_ids):
            return self.apply_outer(primitive, operands, params)
        is_time_sum = not self.time_sums.isdisjoint(node_ids)
        if self.has_read and self._has_constant(primitive, operands):
            self._reject_all(_READ_REASON)
        if is_time_sum and primitive.kind is not OpKind.MOVEMENT and self._has_constant(primitive, operands):
            # The constant may be the padded length, as in h.sum(1) / h.shape[1].
            self._reject_all("combines a sum over time steps with a constant")

        is_product = primitive is affine or primitive.kind is OpKind.PRODUCT
        is_checked = not self.scope.handles_lengths or (primitive is affine and not self.is_resolved)
        propagations = {
            candidate: self._propagate(primitive, operands, params, candidate)
            for candidate in self.candidates
        }
        needs_zeros = primitive.kind in (
            OpKind.OPAQUE,
            OpKind.LOOP,
        )  # its derivative at the padding may be NaN
        for candidate, (output, reduces_time, _) in propagations.items():
            if not is_checked or not (output is MIXED or reduces_time):
                continue
            if reduces_time and self._is_masked_sum(primitive, operands[0], params, candidate):
                is_time_sum = needs_zeros = self.uses_lengths = True
            elif primitive is core.reshape and self._is_flat_input(operands[0], params["shape"]):
                return self._split_flat_input(operands[0], params["shape"])
            elif (result := self._remove_time_axis(primitive, operands, params)) is not None:
                return result
            elif primitive.kind is OpKind.OPAQUE:
                self.reject(candidate, f"calls the primitive {primitive.name}, which may mix time steps")
            else:
                self.reject(candidate, _MIXING_REASON)
        if needs_zeros:
            operands = [self.zero_padding(x) for x in operands]
        elif is_product:  # its derivative multiplies the padding by 0, which does not remove NaN
            operands = [self._make_padding_finite(x) for x in operands]
        elif is_checked:
            operands = [self._zero_raw_padding(x) for x in operands]

        result = self.apply_outer(primitive, operands, params)
        self.states[result.node.sequence_number] = {
            candidate: self._build_state(primitive, operands, params, candidate, propagations[candidate])
            for candidate in self.candidates
        }
        if is_time_sum:
            self.time_sums.add(result.node.sequence_number)
        if not self.flattened.isdisjoint(node_ids):
            self._propagate_flattening(operands, result, is_product)
        return result

    def _has_constant(self, primitive: Primitive, operands: Sequence[Value]) -> bool:
        """Whether an operand is neither computed from the model's input nor a weight."""
        return not all(
            isinstance(x, Tensor) and (x.node.sequence_number in self.states or x.is_parameter)
            for x in (operands[:1] if primitive is affine else operands)
        )

    def _remove_time_axis(
        self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]
    ) -> Tensor | None:
        """Apply an op that consumes the time axis of `operands[0]` validly. None for any other op."""
        x, *others = operands
        padded = self.find_padded(x)
        if not self.is_resolved or not padded or any(map(self.find_padded, others)):
            return None
        batch_axis, time_axis, batch_size, step_count = padded.layout
        is_flattening = primitive is core.reshape and batch_axis == 0 and time_axis > 0
        is_flattening = is_flattening and tuple(params["shape"][:-1]) == (batch_size,)
        is_weight_product = primitive is affine or (
            primitive is contract
            and getattr(others[0], "is_parameter", False)
            and set(params["labels"][0]) - set(params["labels"][2]) == {params["labels"][0][-1]}
        )
        is_dense = is_weight_product and batch_axis != time_axis == x.ndim - 1  # it fixes the step count
        is_single_step = step_count == 1 and x.ndim == 2  # as after flattening one step
        if primitive is take and batch_axis == time_axis == 0:  # as in h[rows, lengths - 1]
            message = (
                f"padding would change the result: {self.scope.name} indexes a padded step. {_LENGTHS_HINT}"
            )
            with override_context(tracer=self.outer):
                is_valid = take(build_mask(padded.lengths, padded.layout, 1), others[0])
                require(is_valid, partial(ValueError, message))
        elif not (is_flattening or is_dense or is_single_step):
            return None
        x = self.zero_padding(x) if padded.is_raw else x
        result = self.apply_outer(primitive, [x, *others], params)
        self.states[result.node.sequence_number] = dict.fromkeys(self.candidates)
        if is_flattening:
            self.flattened.add(result.node.sequence_number)
            self.pending_flattenings[result.node.sequence_number] = self.scope.name
        return result

    def _propagate_flattening(self, operands: Sequence[Value], result: Tensor, is_product: bool) -> None:
        """A product with a weight accepts one step count only, so the amount of padding cannot vary."""
        sources = [x for x in operands if isinstance(x, Tensor) and x.node.sequence_number in self.flattened]
        if is_product and len(sources) == 1 and sources[0] is operands[0]:
            self.pending_flattenings.clear()
        elif result.ndim == 2 and result.shape[1] >= sources[0].shape[1]:
            self.flattened.add(result.node.sequence_number)

    def _propagate(
        self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any], candidate: int
    ) -> Propagation:
        states = [self.get_state(x, candidate) for x in operands]
        if not any(states):
            return Propagation(None)
        arrays = [x if isinstance(x, Tensor) else np.asarray(x) for x in operands]
        operand_types = tuple([(x.shape, x.dtype) for x in arrays])
        layouts = tuple([state.layout if isinstance(state, Padded) else state for state in states])
        result: Propagation = call_unmonitored(propagate_axes, primitive, params, operand_types, layouts)
        return result

    def _build_state(
        self,
        primitive: Primitive,
        operands: Sequence[Value],
        params: dict[str, Any],
        candidate: int,
        propagation: Propagation,
    ) -> State:
        if not isinstance(layout := propagation.output, Layout):
            return layout
        states = [self.get_state(x, candidate) for x in operands]
        first, *others = sources = [state for state in states if isinstance(state, Padded)]
        for other in others:
            if other.lengths is not first.lengths:
                message = f"{self.scope.name} combines sequences whose lengths differ. Use equal strides."
                with override_context(tracer=self.outer):
                    require(other.lengths == first.lengths, partial(ValueError, message))
        is_zeroed = len(sources) == len(operands) and all(source.is_zeroed for source in sources)
        is_zeroed = is_zeroed and _preserves_zeros(primitive, operands, params)
        lengths = first.lengths
        if propagation.prepended_steps:
            lengths = self.apply_outer(core.add, (lengths, propagation.prepended_steps), {})
        return Padded(layout, lengths, is_zeroed, any(source.is_raw for source in sources))

    def _is_masked_sum(self, primitive: Primitive, x: Value, params: dict[str, Any], candidate: int) -> bool:
        """A sum of the layer's input or of a zeroed value. Any other may be scaled by the padded length."""
        padded = self.get_state(x, candidate)
        if (
            primitive is not core.reduce_sum
            or self.candidates != [candidate]
            or not isinstance(padded, Padded)
        ):
            return False
        return (padded.is_zeroed or x is self.scope.input) and padded.layout.batch_axis not in params["axes"]

    def _is_flat_input(self, x: Tensor, shape: Sequence[int]) -> bool:
        """Whether a reshape creates the time axis, as `x.reshape(-1, 8, 8)` does for rows of 64 pixels."""
        padded = self.find_padded(x)
        is_unmodified = padded is not None and padded.is_raw and not self.is_resolved and not self.rejections
        return (
            is_unmodified
            and self.candidates == [1]
            and x.ndim == 2
            and len(shape) == 3
            and shape[0] == len(x)
        )

    def _split_flat_input(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        result = self.apply_outer(core.reshape, (x,), {"shape": shape})
        # The flat values are invalid under the new candidates.
        self.states = {node_id: {} for node_id in self.states}
        self.candidates = [1, 2]
        self.states[result.node.sequence_number] = {
            axis: Padded(Layout(0, axis, shape[0], shape[axis]), self.lengths, is_raw=True)
            for axis in self.candidates
        }
        return result

    def on_create(self, tensor: Tensor, data: Any) -> None:
        super().on_create(tensor, data)
        if isinstance(data, Tensor) and data.node.sequence_number in self.states:
            self.states[tensor.node.sequence_number] = dict(self.states[data.node.sequence_number])

    def check_read(self, tensor: Tensor) -> None:
        """Padding that is not raw may be read, if no constant then enters the layer's result."""
        for candidate in () if self.scope.handles_lengths else self.candidates:
            state = self.get_state(tensor, candidate)
            if isinstance(state, Padded) and not state.is_raw and self.is_resolved:
                self.has_read = True
            elif state:
                self.reject(candidate, _READ_REASON)

    def get_data(self, tensor: Tensor) -> Any:
        data = super().get_data(tensor)
        if self.has_read and self.find_padded(tensor) and isinstance(data, np.ndarray):
            return np.broadcast_to(data, data.shape)  # read-only, since a write could mix time steps
        return data


def _preserves_zeros(primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> bool:
    """Whether the result is 0 wherever all `operands` are."""
    if primitive.kind is not OpKind.ELEMENTWISE:
        return primitive in (core.reshape, core.transpose, strided_slice, relu)
    zeros = [np.zeros(1, x.dtype) for x in operands]
    return not make_quiet_context().run(primitive.forward, *zeros, **params).any()


def trace_inputs(inputs: tuple[Value, ...], lengths: Value) -> tuple[PaddingTracer, tuple[Value, ...]]:
    """A tracer for the inputs of a Sequential, and those inputs with Tensors in place of arrays."""

    def is_leaf(item: Value) -> bool:
        return not isinstance(item, tuple | dict)

    def convert_array(item: Value) -> Value:
        return as_tensor(item) if isinstance(item, np.ndarray) and item.ndim > 1 else item

    inputs = tree_map(convert_array, inputs, is_leaf)
    tensors = [x for x in tree_leaves(inputs, is_leaf) if isinstance(x, Tensor) and x.ndim > 1]
    if not tensors:
        raise ValueError("a Sequential with lengths= needs a dense input with a batch axis and a time axis.")
    first = max(tensors, key=lambda x: x.ndim)
    max_length: Value = max(first.shape[1:])
    if context.tracer:  # as an op, since the longest axis can differ between the runs of an exported file
        max_length = reduce(np.maximum, map(as_tensor, first.shape[1:]))
    lengths = require_lengths("Sequential", lengths, len(first), 0, max_length)
    others = [x for x in tensors if x is not first and len(x) == len(first)]
    return PaddingTracer([first, *others], lengths, range(1, first.ndim)), inputs


def call_activation(layer: Module, activation: Callable[..., Any], z: Tensor, lengths: Tensor) -> Any:
    """`activation(z)` for the output `z` of a Conv1d, with an error if it mixes time steps."""
    tracer = PaddingTracer([z], lengths, [2], is_zeroed=True)
    tracer.scope, tracer.uses_lengths = Scope(layer, f"the activation of {layer.describe()}"), True
    with override_context(tracer=tracer):
        return activation(z)


def get_padding_tracer() -> PaddingTracer | None:
    tracer = context.tracer
    body_tracer = None
    while isinstance(tracer, BodyTracer | WeakScalarTracer):
        body_tracer, tracer = tracer if isinstance(tracer, BodyTracer) else body_tracer, tracer.outer
    if type(tracer) is not PaddingTracer:
        return None
    if body_tracer:  # a layer in a loop's body gets its lengths in a Python loop
        body_tracer.abort_trace()
    return tracer


def _get_output_lengths(layer: Any, lengths: Value) -> Tensor:
    if hasattr(layer, "get_output_lengths"):
        lengths = layer.get_output_lengths(lengths)
    return astype(as_tensor(lengths), np.int64)


def call_with_lengths[Result](
    layer: Module, compute: Callable[[Tensor, Value], Result], x: Tensor, lengths: Value, time_axis: int
) -> Result:
    """`compute(x, lengths)` for a built-in sequence layer. In a Sequential, `lengths` defaults to x's.

    `compute` returns the layer's output, with zeros as its padding, or a tuple that begins with that.
    """
    tracer = context.tracer
    if type(tracer) is not PaddingTracer:
        return compute(x, lengths)
    return tracer.call_sequence_layer(layer, compute, x, lengths, time_axis)
