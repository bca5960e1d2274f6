"""Differentiable loops. The backward pass of a loop is a loop in the opposite direction.

The forward loop stacks its carries, and the residuals: the values of each step that the VJPs need. The
backward loop's body is traced from those VJPs. It carries the gradients of the carries.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ..autograd import core
from ..autograd.context import context
from ..autograd.core import VJP, DeferredGradient, Node, OpKind, Primitive, Tensor, Value, backpropagate, wrap
from ..autograd.tensor_util import identity, wrap_array
from ..ir.base_tracer import Tracer
from ..ir.interpreter import Interpreter, make_input_reader
from ..ir.loop import Body, extract_ops, loop, loop_result, make_input_op
from ..ir.shape_tracer import make_placeholder
from ..ir.trace import REQUIRE, Op
from ..ops import elementwise
from .body_tracer import start_body_trace
from .grad import Linearisation
from .loop_sums import Formula, SumPlanner

# The backward loop recomputes these from the residuals, which is cheaper than stacking them.
_CHEAP_PRIMITIVES = (
    *(core.add, core.subtract, core.multiply, core.negative, core.cast, core.stop_gradient),
    *(elementwise.less, elementwise.less_equal, elementwise.equal, elementwise.not_equal, elementwise.where),
)


def apply_loop(
    body: Body, operands: Sequence[Value], length: int, reverse: bool, saves_residuals: bool = True
) -> list[Value]:
    """The results of `loop`: arrays for arrays, and differentiable Tensors for Tensors."""
    if not any(isinstance(x, Tensor) for x in operands):
        return list(loop.forward(*operands, body=body, length=length, reverse=reverse).item())
    nodes, result_count = [wrap_array(x).node for x in operands], len(body.outputs)
    variables = frozenset([k for k, node in enumerate(nodes) if node.requires_grad and context.grad_enabled])
    if variables:
        body = _add_residuals(body, variables, nodes, reverse, saves_residuals)
    packed = loop.apply(list(map(wrap, nodes)), {"body": body, "length": length, "reverse": reverse})
    results = [loop_result.apply((packed,), {"index": index}) for index in range(len(body.outputs))]
    if not variables:
        return results
    derivative = _LoopDerivative(body, variables, length, reverse, [result.node for result in results])
    hub = _make_node(derivative, nodes)
    return [derivative.attach_result(index, hub) for index in range(result_count)]


def evaluate_body(body: Body, inputs: Sequence[Tensor]) -> list[Any]:
    """The value of each op of `body` for one step, traced and differentiable like any other Tensor."""
    return Interpreter(body.ops, _bind_differentiable).evaluate(make_input_reader(inputs), wrap_array)


def _bind_differentiable(op: Op) -> Callable[..., Any]:
    params = dict(op.params)
    if op.kind is OpKind.LOOP:
        return lambda *operands: apply_loop(operands=operands, **params)
    if op.kind is OpKind.LOOP_RESULT:
        return lambda results: results[params["index"]]
    if op.kind is OpKind.CHECK:
        tracer: Tracer = context.tracer
        return tracer.check if op.primitive is REQUIRE else tracer.check_finite
    return lambda *operands: op.primitive.apply(operands, params)


# A loop in the computation graph


def _make_node(op: Primitive, inputs: Sequence[Node]) -> Node:
    """A node without a value of its own, through which gradients pass to `inputs`."""
    node = Node(np.zeros(()))
    node.op, node.inputs, node.params, node.requires_grad = op, inputs, {}, True
    return node


class _ResultGradients(DeferredGradient):
    """The gradient of a loop's hub: the gradients of its results, by index."""

    shape, dtype = (), np.dtype(float)

    def __init__(self, by_index: dict[int, Value]) -> None:
        self.by_index = by_index
        self.operand_gradients: dict[int, Value] | None = None

    def __add__(self, other: _ResultGradients) -> _ResultGradients:
        for index, g in self.by_index.items():
            other.by_index[index] = other.by_index[index] + g if index in other.by_index else g
        return other

    def materialize(self) -> _ResultGradients:
        return self


class _HubResult(Primitive):
    """Connects a result to its hub. The operands are inputs too, so that a NaN can be traced to them."""

    def get_vjp(self, position: int) -> VJP | None:
        return None if position else lambda g, *values, index: _ResultGradients({index: g})


_hub_result = _HubResult("scan", identity.forward, kind=OpKind.COMPOSITE)


class _LoopDerivative(Primitive):
    """The op of a loop's hub, the one node between all its operands and all its results.

    Backpropagation reaches the hub once, with the gradients of all results, so one backward loop serves all.
    """

    def __init__(
        self, body: Body, variables: frozenset[int], length: int, reverse: bool, results: list[Node]
    ) -> None:
        super().__init__("loop", identity.forward, kind=OpKind.COMPOSITE)
        self._body, self._variables, self._results = body, variables, results
        self._length, self._reverse = length, reverse

    def attach_result(self, index: int, hub: Node) -> Tensor:
        result = wrap(self._results[index])
        differentiable_ids = _find_differentiable(self._body, self._variables)
        value_id = index if index < self._body.carry_count else self._body.outputs[index]
        if value_id not in differentiable_ids or not context.grad_enabled:
            return result
        result = identity.apply((result,), {})
        node = result.node
        node.op, node.inputs, node.params = _hub_result, (hub, *hub.inputs), {"index": index}
        node.requires_grad, node.owner = True, weakref.ref(result)
        node.label = (_hub_result.name, list(hub.inputs))  # plots omit the hub, which has no value
        return result

    def get_vjp(self, position: int) -> VJP:
        def get_operand_gradient(g: _ResultGradients, hub: Value, *operands: Value) -> Value:
            if g.operand_gradients is None:
                g.operand_gradients = self._run_backward(g.by_index, hub, operands)
            return g.operand_gradients.get(position)

        return get_operand_gradient

    def _run_backward(
        self, upstream: dict[int, Value], hub: Value, operands: Sequence[Value]
    ) -> dict[int, Value]:
        body = self._body
        key = ("backward", self._variables, frozenset(upstream))
        if key not in body.cache:
            nodes = [wrap_array(x).node for x in operands]
            body.cache[key] = _derive_backward(_trace_vjp(body, *key[1:], nodes, self._reverse), body)
        backward: _BackwardLoop = body.cache[key]

        def get_operand(source: _Source, input_op: Op) -> Value:
            if source.kind is _SourceKind.OPERAND:
                return operands[source.position]
            if source.kind is _SourceKind.RESULT and isinstance(hub, Tensor):
                return self.attach_result(source.position, hub.node)
            if source.kind is _SourceKind.RESULT:
                return self._results[source.position].value
            if source.kind is _SourceKind.UPSTREAM and source.position in upstream:
                return upstream[source.position]
            return _make_zeros(input_op.shape, input_op.dtype, hub)

        backward_operands = [
            get_operand(x, backward.body.ops[k]) for k, x in enumerate(backward.sources.values())
        ]
        # Second derivatives are rare, so they recompute what they need from the carries.
        results = apply_loop(backward.body, backward_operands, self._length, not self._reverse, False)
        return backward.compute_gradients(backward_operands, results)


def _make_zeros(shape: Any, dtype: np.dtype[Any], like: Value) -> Value:
    zero = np.zeros((), dtype)
    return core.broadcast(wrap_array(zero) if isinstance(like, Tensor) else zero, shape=shape)


# Deriving bodies


def _find_differentiable(body: Body, variables: frozenset[int]) -> set[int]:
    """The ids of the values that have a derivative with respect to the operands `variables`, at any step."""
    if (key := ("differentiable", variables)) not in body.cache:
        value_ids, previous_count = set(variables), -1
        while len(value_ids) > previous_count:
            previous_count = len(value_ids)
            for value_id, op in enumerate(body.ops):
                if _has_derivative(op) and not value_ids.isdisjoint(op.inputs):
                    value_ids.add(value_id)
            value_ids.update([k for k in range(body.carry_count) if body.outputs[k] in value_ids])
        body.cache[key] = value_ids
    differentiable_ids: set[int] = body.cache[key]
    return differentiable_ids


def _has_derivative(op: Op) -> bool:
    has_vjps = bool(op.primitive.vjps) or op.kind is OpKind.LOOP_RESULT
    return op.kind is OpKind.LOOP or (has_vjps and op.dtype.kind == "f")


def _find_carries_with_gradient(
    body: Body, differentiable_ids: set[int], results: Collection[int]
) -> list[int]:
    """The carries whose gradient is not zero at every step, given that `results` have gradients."""
    carries = {index for index in results if index < body.carry_count}
    value_ids, previous_count = {body.outputs[index] for index in results}, -1
    while len(carries) > previous_count:
        previous_count = len(carries)
        for value_id in sorted(differentiable_ids, reverse=True):
            if value_id in value_ids:
                value_ids.update(body.ops[value_id].inputs)
        carries |= differentiable_ids & value_ids.intersection(range(body.carry_count))
        value_ids.update([body.outputs[index] for index in carries])
    return sorted(carries)


class _VJPTrace(NamedTuple):
    """One step's forward pass, and then its backward pass. All ids are indices into `ops`."""

    ops: list[Op]
    forward_ids: list[int | None]  # for each op of the body
    forward_op_count: int
    upstream_ids: dict[int, int]  # by result index
    gradient_ids: dict[int, int]  # by operand index


def _trace_vjp(
    body: Body, variables: frozenset[int], results: Collection[int], operands: list[Node], reverse: bool
) -> _VJPTrace:
    differentiable_ids = _find_differentiable(body, variables)
    carries = _find_carries_with_gradient(body, differentiable_ids, results)
    tracer, inputs = start_body_trace(body, operands, reverse)
    with tracer.activate():
        values = evaluate_body(body, inputs)
        forward_ids = [tracer.get_value_id(x.node) if isinstance(x, Tensor) else None for x in values]
        forward_op_count = len(tracer.ops)
        outputs = {index: values[body.outputs[index]] for index in sorted({*carries, *results})}
        upstream = {k: tracer.add_input(make_placeholder(x.shape, x.dtype)) for k, x in outputs.items()}
        vjps = [lambda *values, g=g: g for g in upstream.values()]
        root = wrap(
            _make_node(Primitive("outputs", identity.forward, *vjps), [x.node for x in outputs.values()])
        )
        variable_nodes = {k: x.node for k, x in enumerate(inputs) if k in differentiable_ids}
        nodes = Linearisation(root, list(variable_nodes.values())).nodes
        by_node = dict(backpropagate(nodes, root)) if nodes else {}
        gradients = {k: by_node[node] for k, node in variable_nodes.items() if node in by_node}
        for index in set(carries) - gradients.keys():
            gradients[index] = _make_zeros(inputs[index].shape, inputs[index].dtype, root)
        gradient_ids = {index: tracer.get_value_id(g.node) for index, g in gradients.items()}
    upstream_ids = {index: tracer.get_value_id(g.node) for index, g in upstream.items()}
    return _VJPTrace(tracer.ops, forward_ids, forward_op_count, upstream_ids, gradient_ids)


def _add_residuals(
    body: Body, variables: frozenset[int], operands: list[Node], reverse: bool, saves_residuals: bool
) -> Body:
    """`body` with further stacks: its carries, and with `saves_residuals` what is costly to recompute."""
    if (key := ("residuals", variables, saves_residuals)) not in body.cache:
        residual_ids = list(range(body.is_dynamic, body.carry_count))
        if saves_residuals:
            differentiable_ids = _find_differentiable(body, variables)
            results = [k for k, value_id in enumerate(body.outputs) if value_id in differentiable_ids]
            residual_ids += _choose_residuals(body, _trace_vjp(body, variables, results, operands, reverse))
        stacked_ids = body.outputs[body.carry_count :]
        new_ids = [value_id for value_id in residual_ids if value_id not in stacked_ids]
        body.cache[key] = body.replace_ops(body.ops, [*body.outputs, *new_ids])
    extended: Body = body.cache[key]
    return extended


def _choose_residuals(body: Body, trace: _VJPTrace) -> list[int]:
    """The values of `body` that its VJPs read, except those that are cheap to compute from the others."""
    read_ids = set(trace.gradient_ids.values())
    for value_id in reversed(range(trace.forward_op_count, len(trace.ops))):
        if value_id in read_ids:
            read_ids.update(trace.ops[value_id].inputs)
    needed_ids = {value_id for value_id, traced_id in enumerate(trace.forward_ids) if traced_id in read_ids}
    for value_id, op in reversed(list(enumerate(body.ops))):
        if value_id in needed_ids and op.primitive in (core.reshape, core.transpose, core.broadcast):
            needed_ids.update(op.inputs)
    available_ids = {*range(body.input_count), *body.outputs[body.carry_count :]}
    residual_ids = []
    for value_id, op in enumerate(body.ops):
        is_cheap = op.kind is OpKind.MOVEMENT or op.primitive in _CHEAP_PRIMITIVES
        if value_id not in body.varying_ids or (is_cheap and available_ids.issuperset(op.inputs)):
            available_ids.add(value_id)
        elif value_id in needed_ids and value_id not in available_ids:
            available_ids.add(value_id)
            residual_ids.append(value_id)
    return residual_ids


class _SourceKind(Enum):
    OPERAND = auto()
    RESULT = auto()
    UPSTREAM = auto()  # the gradient of a result, which for a carry may be zero
    ZEROS = auto()


class _Source(NamedTuple):
    """Where an operand of the backward loop comes from."""

    kind: _SourceKind
    position: int = 0  # among the operands or the results of the forward loop


class _BackwardLoop(NamedTuple):
    """Its results are those of `carry_indices`, `summed_ids` and `stacked_ids`. Ids are a `_VJPTrace`'s."""

    body: Body
    sources: dict[int, _Source]  # by the id of each input
    carry_indices: list[int]  # in the forward loop
    summed_ids: list[int]
    stacked_ids: list[int]
    formulas: dict[int, Formula]  # by the index of a sequence or an invariant in the forward loop

    def compute_gradients(self, operands: Sequence[Value], results: Sequence[Value]) -> dict[int, Value]:
        """By the index of the forward loop's operand."""
        remaining = iter(results)
        gradients = {index: next(remaining) for index in self.carry_indices}
        sums = {value_id: next(remaining) for value_id in self.summed_ids}
        stacks = dict(zip([*self.sources, *self.stacked_ids], [*operands, *remaining], strict=True))
        return gradients | {index: formula(stacks, sums) for index, formula in self.formulas.items()}


def _derive_backward(trace: _VJPTrace, body: Body) -> _BackwardLoop:
    ops, carry_count = list(trace.ops), body.carry_count
    # Each maps the id of one of the backward body's inputs to its source.
    carries = {0: _Source(_SourceKind.RESULT, 0)} if body.is_dynamic else {}
    sequences = {k: _Source(_SourceKind.OPERAND, k) for k in range(carry_count, body.first_invariant)}
    invariants = {k: _Source(_SourceKind.OPERAND, k) for k in range(body.first_invariant, body.input_count)}
    carry_outputs = list(carries)
    for index in range(carry_count, len(body.outputs)):
        traced_id = trace.forward_ids[body.outputs[index]]
        if body.outputs[index] in body.varying_ids and traced_id is not None:
            sequences.setdefault(traced_id, _Source(_SourceKind.RESULT, index))
    for index, value_id in trace.upstream_ids.items():
        (carries if index < carry_count else sequences)[value_id] = _Source(_SourceKind.UPSTREAM, index)
        carry_outputs += [trace.gradient_ids[index]] if index < carry_count else []
    carry_indices = [source.position for source in carries.values()]

    planner = SumPlanner(ops, {*carries, *sequences}, set(sequences), body.is_dynamic)
    formulas = {}
    for index, value_id in trace.gradient_ids.items():
        if index >= carry_count:
            plan = planner.plan_sum if index >= body.first_invariant else planner.plan_stack
            formulas[index] = plan(value_id)
    summed_ids = planner.get_accumulated_ids()
    for value_id in summed_ids:
        op, sum_id = ops[value_id], len(ops)
        ops += [
            make_input_op(0, op.shape, op.dtype),
            Op(core.add, (sum_id, value_id), (), op.shape, op.dtype),
        ]
        carries[sum_id] = _Source(_SourceKind.ZEROS)
        carry_outputs.append(sum_id + 1)
    stacked_ids = [value_id for value_id in planner.stacked_ids if value_id not in sequences]

    sources = carries | sequences | invariants
    body_ops = extract_ops(ops, list(sources), carry_outputs + stacked_ids, range(trace.forward_op_count))
    backward = Body(*body_ops, len(carries), len(sequences), body.is_dynamic)
    return _BackwardLoop(backward, sources, carry_indices, summed_ids, stacked_ids, formulas)
