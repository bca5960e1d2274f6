"""Captures a call as a graph, by running it twice under a `Monitor`.

The first run is the real call. If the monitor rejects the call, its result is kept, so its side effects have
happened once. Otherwise it is undone, and the call runs again on proxies to give a trace.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...autograd.context import override_context
from ...autograd.core import Node, Tensor, wrap
from ...autograd.transactions import Snapshot
from ...introspection import Guard, GuardError, Monitor, is_from_signal_handler
from ...introspection.errors import ProxyError, StoreError
from ...introspection.guard_builder import get_owner_id
from ...ir.base_tracer import TraceError
from ...ir.trace import Trace
from ...ops.sparse import SparseRows
from .fallback_reasons import describe_value_read
from .policy import estimate_eager_seconds
from .proxies import ArrayProxy, NumberProxy
from .results import Builder, ResultTemplate, require_close
from .rounding import RoundingEstimator
from .signature import (
    get_argument_names,
    is_input,
    is_leaf,
    is_number,
    iter_nodes,
    list_result_nodes,
    map_leaves,
)
from .tracer import CallTracer, ScheduledInput

type GradState = tuple[bool, Any]  # (whether the tensor has a `.grad`, its `stale_for`)


@dataclass
class CapturedGraph:
    """Everything needed to repeat a call without running its Python code."""

    trace: Trace
    eager_seconds: float  # the estimated time of one call on NumPy
    guard: Guard
    build_result: Builder
    grads_after: dict[Tensor, GradState]
    replaced_by: dict[Tensor, object]
    requires_grad: list[tuple[Tensor, bool]]  # of every external tensor, used or not
    returns_arguments: bool = False  # `build_result` then gives a function of the argument nodes
    scheduled_inputs: Sequence[ScheduledInput] = ()
    counter_increments: Sequence[int] = ()  # per call, for the counter of each scheduled input
    grad_owners: dict[Tensor, Tensor] = field(default_factory=dict)  # a traced `.grad` -> its owner
    grads_before: dict[Tensor, GradState] = field(default_factory=dict)
    sparse_grads: Mapping[Tensor, object] = field(default_factory=dict)  # row-sparse, and left by the call
    data_in_place: Collection[Tensor] = ()
    grads_in_place: Collection[Tensor] = ()


class Capture:
    """`run_eagerly` and `trace_call` raise `GuardError` if the call cannot be compiled."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.before = Snapshot(full_state=True)
        self.monitor = Monitor(on_tensor=self.before.add)
        self.result: Any = None
        self.static_inputs: dict[int, str] = {}  # index of a number whose value is part of the trace -> why
        self._names = get_argument_names(function, args, kwargs)
        self._nodes = self._list_nodes(args, kwargs)
        self._inputs = [(name, x) for name, x in self._nodes if is_input(x) or type(x) is SparseRows]

    def _list_nodes(self, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
        pairs = zip(self._names, (*args, *kwargs.values()), strict=True)
        return [node for name, argument in pairs for node in iter_nodes(argument, name)]

    def _add_arguments(self, nodes: list[tuple[str, Any]]) -> None:
        for name, node in nodes:
            is_in_signature = (
                is_input(node) or _is_proxy(node) or type(node) is SparseRows or not is_leaf(node)
            )
            self.monitor.add_root(node, name, is_input=is_in_signature)

    def run_eagerly(self) -> None:
        """The first run, which sets `result`."""
        monitor = self.monitor
        monitor.add_root(self.function, getattr(self.function, "__name__", "the function"))
        self._add_arguments(self._nodes)
        tensors = [(x, x.node) for _, x in self._inputs if isinstance(x, Tensor)]
        self.result = monitor.run(self.function, *self.args, **self.kwargs)
        if monitor.error:
            raise monitor.error
        if any(tensor.node is not node for tensor, node in tensors):
            hint = "Return the new value. For its gradient, use grad(f)."
            raise GuardError("it changes a tensor argument", hint, monitor.location)
        if [id(x) for _, x in self._list_nodes(self.args, self.kwargs)] != [id(x) for _, x in self._nodes]:
            raise StoreError("a list or dict argument", monitor.location)
        for name, tensor in self._inputs:
            if isinstance(tensor, Tensor) and id(tensor) in monitor.builder.inputs_reached_by_name:
                vars(tensor)["is_captured"] = True  # from now on it is state, and not an input
                reason = f"it also accesses the argument {name} by another name"
                raise GuardError(reason, "Call it again.", monitor.location, is_transient=True)
        self._require_unaliased_grads()
        if monitor.builder.size_error:
            raise monitor.builder.size_error

    def _require_unaliased_grads(self) -> None:
        """Compiled code gives each `.grad` its own memory, so `w.grad = x` would lose the alias."""
        externals = [external.item for external in self.monitor.builder.externals.values()]
        owner_ids = {get_owner_id(item) for item in externals if isinstance(item, np.ndarray)}
        for tensor in externals:
            if isinstance(tensor, Tensor) and isinstance(grad := tensor.stored_grad, np.ndarray):
                if get_owner_id(grad) in owner_ids:
                    reason = "it leaves a .grad that shares memory with another array"
                    raise GuardError(reason, "Assign a .copy().", self.monitor.location)
                owner_ids.add(get_owner_id(grad))

    def require_no_graph(self) -> None:
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in list_result_nodes(self.result)):
            hint = "Call it under no_grad(), or inside jit."
            raise GuardError("its result keeps a graph for later derivatives", hint, self.monitor.location)

    @property
    def state_bytes(self) -> int:
        values = [state.node.value for state in self.before.states]
        return sum(value.size * value.dtype.itemsize for value in values)  # sparse rows have no nbytes

    def trace_call(self) -> CapturedGraph:
        """The second run. It leaves all tensors as the first run left them."""
        after = Snapshot([state.tensor for state in self.before.states], full_state=True)
        # The call may have written to a `.data` or `.grad` that the user holds, and then replaced it.
        written = [state for state in self.before.states if state.is_written]
        arrays = [array for state in written for array in (state.writable_copy, state.grad)]
        copies = [(x, x.copy()) for x in arrays if isinstance(x, np.ndarray) and x.flags.writeable]
        try:
            return self._trace_with_retries(after)
        finally:
            for array, values in copies:
                array[...] = values
            self.monitor.last_instruction = None
            after.restore()

    def undo_call(self) -> None:
        self.before.restore()

    def _trace_with_retries(self, after: Snapshot) -> CapturedGraph:
        """Number arguments start as inputs. One whose value Python reads is static in the next attempt."""
        number_indices = {index for index, (_, leaf) in enumerate(self._inputs) if is_number(leaf)}
        static_inputs: dict[int, str] = {}
        while True:
            self.undo_call()
            tracer, cause_indices = CallTracer([state.tensor for state in after.states]), number_indices
            try:
                graph = self._trace_once(tracer, static_inputs, after)
                self.static_inputs = static_inputs
                return graph
            except TraceError as trace_error:
                reason, hint = trace_error.reason, trace_error.hint
                if trace_error.value_id is not None:
                    reason, hint = describe_value_read(self.monitor.last_instruction)
                    cause_indices = tracer.find_input_dependencies(trace_error.value_id) or {-1}
                error = GuardError(reason, hint, self.monitor.location)
            except ProxyError as proxy_error:
                error = proxy_error
            except Exception as exception:
                if is_from_signal_handler(exception):
                    raise
                reason = f"it does not work on Tensors ({type(exception).__name__}: {exception})"
                error = GuardError(reason, "Use only functions that Tensors support.", self.monitor.location)
            if not cause_indices <= number_indices or cause_indices <= static_inputs.keys():
                raise error
            for index in cause_indices - static_inputs.keys():
                static_inputs[index] = (
                    f"{error.location}: {self._inputs[index][0]} needs compiled code for each of its values, "
                    f"because {error.reason}. {error.hint}"
                )

    def _trace_once(
        self, tracer: CallTracer, static_inputs: dict[int, str], after: Snapshot
    ) -> CapturedGraph:
        args, kwargs = map_leaves(
            partial(_make_proxy, tracer, static_inputs, {}), (self.args, self.kwargs), {}
        )
        builder = self.monitor.builder
        builder.remove_inputs()
        self._add_arguments(self._list_nodes(args, kwargs))
        with override_context(tracer=tracer):
            traced = self.monitor.run_traced(_is_proxy, self.function, *args, **kwargs)
            nodes = [x for _, x in self._nodes if not is_leaf(x) or (is_input(x) and not is_number(x))]
            template = ResultTemplate(self.result, traced, self._get_external_objects(after), nodes)
            trace = tracer.finish(template.outputs)
        if builder.size_error:
            raise builder.size_error
        rounding = RoundingEstimator(trace, tracer.sources)
        for expected, output, value_id in zip(
            template.expected, template.outputs, trace.outputs, strict=True
        ):
            require_close(expected, output.node.value, rounding, value_id)
        update_ids = {trace.tensors[index]: value_id for index, value_id in trace.updates.items()}
        for state in after.states:
            tensor = state.tensor
            if state.is_written:
                require_close(state.node.value, tensor.node.value, rounding, update_ids.get(tensor))
            vars(tensor)["is_captured"] = True  # passed as an argument, it must keep its identity
        stale_for = {state.tensor: state.stale_for for state in self.before.states}
        return CapturedGraph(
            trace=trace,
            eager_seconds=estimate_eager_seconds(trace),
            guard=builder.guard,
            build_result=template.build,
            returns_arguments=template.returns_arguments,
            scheduled_inputs=tracer.scheduled_inputs,
            counter_increments=[
                int(counter.node.value) - tracer.get_initial_count(counter)
                for _, counter, _ in tracer.scheduled_inputs
            ],
            grad_owners={grad_tensor: tensor for tensor, grad_tensor in tracer.grad_tensors.items()},
            sparse_grads=tracer.sparse_grads,
            grads_before={
                tensor: (had_grad, stale_for[tensor]) for tensor, had_grad in tracer.had_grad.items()
            },
            grads_after={
                tensor: (grad is not None, tensor.stale_for)
                for tensor, grad in tracer.grads.items()
                if tensor in stale_for
            },
            replaced_by=tracer.replaced_by,
            requires_grad=[(state.tensor, state.node.requires_grad) for state in self.before.states],
            data_in_place=tracer.data_in_place & stale_for.keys(),
            grads_in_place=tracer.grads_in_place,
        )

    def _get_external_objects(self, after: Snapshot) -> dict[int, tuple[Any, Builder]]:
        """By id, the objects that a result must alias rather than copy, each with its builder."""
        externals = self.monitor.builder.externals.values()
        objects: dict[int, tuple[Any, Builder]] = {
            id(x.item): (x.item, partial(_get_constant, x.item)) for x in externals if not x.is_input
        }
        for state in after.states:
            for name, array in (("data", state.writable_copy), ("grad", state.grad)):
                if isinstance(array, np.ndarray):
                    objects[id(array)] = array, partial(_get_attribute, state.tensor, name)
        return objects


def _get_constant(item: Any, outputs: Any) -> Any:
    return item


def _get_attribute(tensor: Tensor, name: str, outputs: Any) -> Any:
    return getattr(tensor, name)


def _is_proxy(value: Any) -> bool:
    return issubclass(type(value), ArrayProxy)


def _make_proxy(tracer: CallTracer, static_inputs: dict[int, str], proxies: dict[int, Any], leaf: Any) -> Any:
    """`proxies` caches the results by id, so that an array which is passed twice has one proxy."""
    if type(leaf) is SparseRows:
        tracer.append_input(leaf.tensor)
        return leaf
    if not is_input(leaf):
        return leaf
    if isinstance(leaf, Tensor):
        return proxies.setdefault(id(leaf), tracer.append_input(wrap(Node(leaf.node.value))))
    index, value = len(tracer.inputs), np.asarray(leaf)
    if value.dtype.kind not in "biuf" or not value.dtype.isnative:
        tracer.abort_trace(f"an argument has dtype {value.dtype}", "Pass boolean, integer or float arrays.")
    proxy_class = NumberProxy if type(leaf) in (int, float) else ArrayProxy
    proxy = tracer.append_input(proxy_class.from_tensor(wrap(Node(value))))
    if is_number(leaf):
        return leaf if index in static_inputs else proxy
    proxy.is_aliased = proxy.is_writable = True
    proxy.may_be_strided_view = not value.flags.c_contiguous
    return proxies.setdefault(id(leaf), proxy)
