"""The tracer of a whole call. It also traces `.grad`, `.data`, `.item()` and learning rate schedules."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...autograd.arrays import Array
from ...autograd.context import override_context
from ...autograd.core import Node, OpKind, Primitive, Tensor, Value, as_tensor, wrap
from ...autograd.sparse_gradient import SparseGradient
from ...autograd.state import assign
from ...autograd.tensor_util import as_tensors, identity
from ...ir.base_tracer import call_unmonitored
from ...ir.graph_tracer import GraphTracer
from ...ir.trace import INPUT, STATE, Trace
from ...ops.structural import RowGradient, take
from .proxies import ArrayProxy, NumberProxy, apply_python_semantics, promote_weak_scalars
from .sparse_gradients import BufferedRowGradient


class ScheduledInput(NamedTuple):
    """An input that Python evaluates before each call: `function(counter + offset)`."""

    function: Callable[[int], float]
    counter: Tensor
    offset: int


class CallTracer(GraphTracer):
    keeps_sparse_gradients = True

    def __init__(self, external_tensors: Collection[Tensor]) -> None:
        super().__init__()
        self._initial_nodes = {tensor: tensor.node for tensor in external_tensors}
        self._tensors_by_sequence_number = {
            node.sequence_number: tensor for tensor, node in self._initial_nodes.items()
        }
        self.inputs: list[Tensor] = []
        self.scheduled_inputs: list[ScheduledInput] = []
        self.replaced_by: dict[Tensor, object] = {}
        self.had_grad: dict[Tensor, bool] = {}  # for each tensor whose `.grad` is read before it is set
        self.grads: dict[Tensor, Any] = {}  # an `ArrayProxy`, a `SparseGradient` or None
        self.sparse_grads: dict[Tensor, BufferedRowGradient] = {}  # those that the call leaves behind
        self.grad_tensors: dict[Tensor, Tensor] = {}  # each `.grad` is the state of a separate tensor
        self.data_in_place: set[Tensor] = set()  # the tensors whose `.data` is written in place
        self.grads_in_place: set[Tensor] = set()  # likewise for the `.grad` from before the call
        self.sources: dict[int, Array] = {}  # by value id, each input, state and constant
        self._initial_grads: dict[Tensor, ArrayProxy] = {}
        self._data_proxies: dict[Tensor, ArrayProxy] = {}

    def append_input(self, tensor: Tensor) -> Any:
        self.inputs.append(self.add_input(tensor, len(self.inputs)))
        return tensor

    def source(self, source: Primitive, index: int, node: Node) -> int:
        value_id = super().source(source, index, node)
        self.sources[value_id] = node.value
        return value_id

    def find_input_dependencies(self, value_id: int) -> set[int] | None:
        """The indices of the inputs that `value_id` depends on, or None if it also depends on state."""
        dependency_ids, inputs = {value_id}, set()
        for op_id in range(value_id, -1, -1):
            if op_id in dependency_ids:
                op = self.trace.ops[op_id]
                if op.primitive is STATE:
                    return None
                if op.primitive is INPUT:
                    inputs.add(op.param("index"))
                dependency_ids.update(op.inputs)
        return inputs

    def finish(self, outputs: Sequence[Tensor]) -> Trace:
        for tensor, node in self._initial_nodes.items():
            if tensor.requires_grad != node.requires_grad:
                self.abort_trace(
                    "it changes a tensor's requires_grad and does not restore it",
                    "Do that outside the function.",
                )
        if any(op.dtype.hasobject and op.kind is not OpKind.LOOP for op in self.trace.ops):
            self.abort_trace("it computes with an integer of over 64 bits", "Convert it with float() first.")
        for tensor, grad in self.grads.items():
            if type(grad) is RowGradient and tensor in self._initial_nodes:
                self.sparse_grads[tensor] = BufferedRowGradient(
                    list(map(self._add_result_state, grad.merge_terms())), tensor
                )
            elif tensor in self._initial_nodes and (grad := self.get_grad(tensor)) is not None:
                index, value_id = (
                    self.get_tensor_index(self._get_grad_tensor(tensor)),
                    self.get_value_id(grad.node),
                )
                op = self.trace.ops[value_id]
                if op.primitive is not STATE or op.param("index") != index:
                    self.trace.updates[index] = value_id
        return super().finish(outputs)

    def _add_result_state(self, value: Tensor) -> Tensor:
        """A new state tensor that holds `value` after each call."""
        state = wrap(Node(np.zeros(value.shape, value.dtype)))
        self.trace.updates[super().get_tensor_index(state)] = self.get_value_id(value.node)
        return state

    # External tensors

    def outlives(self, tensor: Tensor) -> bool:
        if any(tensor is traced_input for traced_input in self.inputs):
            self.abort_trace("it changes a tensor argument", "Return the new value instead.")
        return tensor in self._initial_nodes or super().outlives(tensor)

    def _add_external_value(self, node: Node) -> int:
        if (
            not node.op
            and type(node.value) is np.ndarray
            and (tensor := self._tensors_by_sequence_number.pop(node.sequence_number, None)) is not None
        ):
            return self.bind_value(node, self.source(STATE, self.get_tensor_index(tensor), node))
        return super()._add_external_value(node)

    def get_tensor_index(self, tensor: Tensor) -> int:
        if tensor not in self._initial_nodes and not any(
            tensor is grad_tensor for grad_tensor in self.grad_tensors.values()
        ):
            self.abort_trace(
                "it accesses a tensor through a reference that cannot be guarded", "Pass it as an argument."
            )
        return super().get_tensor_index(tensor)

    def on_assign(self, tensor: Tensor, value: Tensor, by: object) -> int:
        self._data_proxies.pop(tensor, None)
        if by is not None:
            self.replaced_by[tensor] = by
        return super().on_assign(tensor, value, by)

    def on_requires_grad_change(self, tensor: Tensor, leaf: Node) -> None:
        self.outlives(tensor)
        self._data_proxies.pop(tensor, None)
        super().on_requires_grad_change(tensor, leaf)

    # Arrays and numbers

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        for operand in operands:
            if isinstance(operand, ArrayProxy):
                return self._apply_to_proxies(primitive, operands, params)
        return GraphTracer.apply(self, primitive, operands, params)

    def _apply_to_proxies(
        self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]
    ) -> Tensor:
        proxies = [x for x in operands if isinstance(x, ArrayProxy)]
        has_only_numbers = all(isinstance(x, NumberProxy) or type(x) in (int, float, bool) for x in operands)
        if primitive.kind is OpKind.ELEMENTWISE and has_only_numbers:
            numbers = apply_python_semantics(primitive, as_tensors(operands))
            return NumberProxy.from_tensor(super().apply(primitive, numbers, params))
        tensors = [x for x in operands if isinstance(x, Tensor) and not isinstance(x, ArrayProxy)]
        has_only_arrays = not any(
            x.node.requires_grad or self.get_value_id(x.node) in self.varying for x in tensors
        )
        if primitive.kind is OpKind.ELEMENTWISE:
            operands = promote_weak_scalars(operands, has_only_arrays)
        result = super().apply(primitive, operands, params)
        if not has_only_arrays or result.node.requires_grad:
            return result
        array = ArrayProxy.from_tensor(result)
        if (primitive.kind is OpKind.MOVEMENT or primitive is identity) and operands[0] is proxies[0]:
            array.is_aliased = proxies[0].is_aliased = True  # NumPy may have made a view
            array.may_be_strided_view = proxies[0].may_be_strided_view and primitive is not take
        return array

    def promote_scalars(self, operands: Sequence[Value]) -> Sequence[Value]:
        return promote_weak_scalars(operands, has_only_arrays=False)

    def as_array(self, tensor: Tensor) -> ArrayProxy:
        array = ArrayProxy.from_tensor(tensor)
        array.is_writable = True
        return array

    def as_number(self, tensor: Tensor) -> Any:
        value = tensor.node.value.item()
        if self.get_value_id(tensor.node) not in self.varying:
            return value
        return NumberProxy.from_tensor(
            wrap(tensor.node).detach().reshape(()).astype(np.result_type(type(value)))
        )

    def get_data(self, tensor: Tensor) -> ArrayProxy:
        if isinstance(tensor, ArrayProxy):
            return tensor
        if tensor not in self._data_proxies:
            self._data_proxies[tensor] = self.as_array(tensor)
            self._data_proxies[tensor].is_aliased = tensor.node.op is not None
        return self._data_proxies[tensor]

    def on_write(self, array: ArrayProxy) -> None:
        self.grads_in_place |= {tensor for tensor, grad in self._initial_grads.items() if grad is array}
        for tensor, data_proxy in list(self._data_proxies.items()):
            if data_proxy is array:
                self.data_in_place.add(tensor)
                assign(tensor, wrap(array.node))
                self._data_proxies[tensor] = array

    # Gradients

    def _get_grad_tensor(self, tensor: Tensor) -> Tensor:
        if tensor not in self.grad_tensors:
            self.grad_tensors[tensor] = wrap(Node(tensor.node.value))
        return self.grad_tensors[tensor]

    def get_grad(self, tensor: Tensor) -> ArrayProxy | None:
        if tensor not in self.grads:
            with override_context(tracer=None):
                grad = tensor.grad
            if tensor in self._initial_nodes:
                self.had_grad[tensor] = grad is not None
            self.grads[tensor] = None if grad is None else self._load_initial_grad(tensor, grad)
        elif isinstance(self.grads[tensor], SparseGradient):
            with override_context(grad_enabled=False):
                self.set_grad(tensor, self.grads[tensor].materialize())
        proxy: ArrayProxy | None = self.grads[tensor]
        return proxy

    def get_sparse_grad(self, tensor: Tensor) -> Any:
        return self.grads.get(tensor)

    def _load_initial_grad(self, tensor: Tensor, grad: Any) -> ArrayProxy:
        if not is_valid_gradient(grad, tensor.shape):
            self.abort_trace(
                "a .grad is not an array of its tensor's shape", "Assign such an array, or None."
            )
        self.get_tensor_index(tensor)
        grad_tensor = self._get_grad_tensor(tensor)
        grad_tensor.node = Node(np.array(grad, tensor.dtype))
        self.add_state(grad_tensor)
        self._initial_grads[tensor] = self.as_array(grad_tensor)
        return self._initial_grads[tensor]

    def set_grad(self, tensor: Tensor, gradient: Value) -> None:
        if tensor in self._initial_nodes or (tensor.node.op is None and self.outlives(tensor)):
            self.get_tensor_index(tensor)
        if gradient is not None and not isinstance(gradient, SparseGradient):
            gradient = as_tensor(gradient)
            if gradient.shape != tensor.shape:
                self.abort_trace(
                    "a .grad is not an array of its tensor's shape", "Assign such an array, or None."
                )
            if type(gradient) is not ArrayProxy or gradient.dtype != tensor.dtype or not gradient.is_writable:
                is_aliased = getattr(gradient, "is_aliased", False)
                gradient = self.as_array(gradient.astype(tensor.dtype))
                gradient.is_aliased = is_aliased
        self.grads[tensor] = gradient

    def evaluate_schedule(self, function: Callable[[int], float], counter: Tensor, is_pure: bool) -> Value:
        if not is_pure:  # `function` is traced with the step, like any other user code
            return as_tensor(function(counter.item())).astype(np.float64).detach()
        step = int(counter.node.value)
        self.scheduled_inputs.append(
            ScheduledInput(function, counter, step - self.get_initial_count(counter))
        )
        with override_context(tracer=None):
            lr = as_tensor(np.float64(call_unmonitored(function, step)))
        traced_lr: Tensor = self.append_input(lr)
        return traced_lr

    def get_initial_count(self, counter: Tensor) -> int:
        self.get_tensor_index(counter)
        return int(self._initial_nodes[counter].value)


def is_valid_gradient(grad: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(grad, np.ndarray | np.floating) and grad.shape == shape
