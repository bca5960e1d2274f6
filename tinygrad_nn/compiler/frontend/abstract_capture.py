"""Captures a call that runs only the library's code, with no monitor and without computing any value.

The call is traced on a replica of the function, which is built from the key of its structure. So the graph
depends on that key alone, is cached for all equal models, and references nothing of the user's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any

from ...autograd.arrays import Array
from ...autograd.context import context, override_context
from ...autograd.core import Node, Primitive, Tensor, wrap
from ...autograd.transactions import transaction
from ...introspection import is_from_signal_handler
from ...introspection.monitor import get_caller_location
from ...introspection.structure import Key, Structure, StructureGuard, build_replica, get_structure
from ...ir.base_tracer import TraceError
from ...ir.shape_tracer import InputType, get_input_type, infer_placeholder
from .capture import CapturedGraph
from .policy import estimate_eager_seconds
from .proxies import ArrayProxy
from .tracer import CallTracer

_MAX_CACHED_GRAPHS = 32
_MAX_CONSTANT_BYTES = 2**20  # of one cached graph
_INHERITED_FLAGS = ("grad_enabled", "inference_mode", "is_in_eval_call")


class _AbstractCallTracer(CallTracer):
    is_abstract = True

    def _compute_value(self, primitive: Primitive, nodes: list[Node], params: dict[str, Any]) -> Array:
        is_constant = self.varying.isdisjoint(map(self.get_value_id, nodes))
        placeholder = None if is_constant else infer_placeholder(primitive, nodes, params)
        # Without a shape rule, the op runs on the placeholders.
        return super()._compute_value(primitive, nodes, params) if placeholder is None else placeholder


def capture_abstractly(function: Callable[..., Any], batch: Sequence[Any]) -> CapturedGraph | None:
    """The graph of `function(*batch)`, which returns one number or array. None if it needs a `Capture`."""
    if (structure := get_structure(function)) is None:
        return None
    input_types = tuple([get_input_type(x, len(x)) for x in batch])
    flags = tuple([(name, getattr(context, name)) for name in _INHERITED_FLAGS])
    try:
        graph, replica = _trace_replica(structure.key, input_types, flags)
    except (TraceError, Exception) as error:  # a `Capture` raises or reports it, with the user's values
        if is_from_signal_handler(error):
            raise
        return None
    return _bind_graph(graph, replica, structure)


@lru_cache(maxsize=_MAX_CACHED_GRAPHS)
def _trace_replica(
    key: Key, input_types: tuple[InputType, ...], flags: tuple[tuple[str, bool], ...]
) -> tuple[CapturedGraph, Structure]:
    replica = Structure(build_replica(key))
    external_tensors = set(replica.tensors)
    guard, tracer = StructureGuard(replica), _AbstractCallTracer(replica.tensors)
    batch = [input_type.make_input() for input_type in input_types]
    for x in batch:
        tracer.append_input(x if isinstance(x, Tensor) else x.tensor)
    with (
        override_context(journal=None, deferred_updates=None, in_jit=True, **dict(flags)),
        transaction(rollback=True),
        override_context(tracer=tracer),
    ):
        result = replica.root(*batch)
        if not isinstance(result, ArrayProxy):
            tracer.abort_trace("its result is not a traced number or array", "")
        trace = tracer.finish([wrap(result.node)])
    if replica.key != key or not guard.compile()():
        tracer.abort_trace("an attribute or a class has changed", "")
    leaves_grad = any(grad is not None for tensor, grad in tracer.grads.items() if tensor in external_tensors)
    if leaves_grad or tracer.had_grad or tracer.data_in_place or tracer.scheduled_inputs:
        tracer.abort_trace("it uses state that the key does not describe", "")
    if sum(constant.nbytes for constant in trace.constants) > _MAX_CONSTANT_BYTES:
        tracer.abort_trace("its constants are too large to cache", "")
    graph = CapturedGraph(
        trace,
        estimate_eager_seconds(trace),
        guard,
        build_result=itemgetter(0),
        grads_after={tensor: (False, None) for tensor in tracer.grads if tensor in external_tensors},
        replaced_by=tracer.replaced_by,
        requires_grad=[(tensor, tensor.requires_grad) for tensor in replica.tensors],
    )
    return graph, replica


def _bind_graph(graph: CapturedGraph, replica: Structure, structure: Structure) -> CapturedGraph:
    """`graph`, with each object of `replica` replaced by its counterpart in `structure`."""
    objects = dict(zip(map(id, replica.objects), structure.objects, strict=True))
    for tensor in structure.tensors:
        vars(tensor)["is_captured"] = True  # as in `Capture`
    return replace(
        graph,
        trace=replace(graph.trace, tensors=[objects[id(tensor)] for tensor in graph.trace.tensors]),
        guard=StructureGuard(structure, get_caller_location()),
        grads_after={objects[id(tensor)]: state for tensor, state in graph.grads_after.items()},
        replaced_by={objects[id(tensor)]: objects[id(by)] for tensor, by in graph.replaced_by.items()},
        requires_grad=[(objects[id(tensor)], flag) for tensor, flag in graph.requires_grad],
    )
