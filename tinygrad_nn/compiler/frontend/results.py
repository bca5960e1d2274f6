"""Rebuilds a function's result from the output arrays of its compiled code."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from operator import methodcaller
from typing import Any, NoReturn

import numpy as np

from ...autograd.arrays import Array
from ...autograd.context import override_context
from ...autograd.core import Node, Primitive, Tensor, as_tensor, wrap
from ...autograd.tree_util import build_node, get_children
from ...introspection.allowlist import ATOMS
from ...introspection.guard import is_same_value
from ...ir.base_tracer import TraceError
from .rounding import RoundingEstimator, get_max_magnitude
from .signature import has_user_state, is_leaf, list_result_nodes

type Builder = Callable[[list[Any]], Any]  # from the output arrays to a part of the result


def _raise_no_graph(*_: Any) -> NoReturn:
    raise RuntimeError(
        "this gradient needs the graph inside a function that jit has compiled, and compiled code keeps "
        "none. Call backward() inside that function and return the .grad that you need, or remove jit."
    )


class _CompiledPrimitive(Primitive):
    """The op of a compiled result that would have had a graph."""


_COMPILED = _CompiledPrimitive("jit", lambda x: x, _raise_no_graph)
_PLACEHOLDER_INPUT = Node(np.zeros(()))
_PLACEHOLDER_INPUT.requires_grad = True


class _DifferentiatedResult(Tensor):
    """A result that a backward pass inside the compiled function went through."""

    grad = property(_raise_no_graph, lambda self, gradient: None)


class _BackwardRoot(_DifferentiatedResult):
    backward_called = True


def _make_tensor_factory(eager: Tensor) -> Callable[[Array], Tensor]:
    name = eager.name
    if not eager.requires_grad and name is None:
        return lambda array: wrap(Node(array.copy()))
    requires_grad = eager.requires_grad
    cls = Tensor if eager.stored_grad is None else _DifferentiatedResult
    if getattr(eager, "backward_called", False):
        cls = _BackwardRoot

    def make_tensor(array: Array) -> Tensor:
        result = object.__new__(cls)
        result.node = node = Node(array.copy())
        node.name = name
        if requires_grad:
            node.op, node.inputs, node.params, node.requires_grad = _COMPILED, (_PLACEHOLDER_INPUT,), {}, True
        return result

    return make_tensor


def _mark_differentiated(tensor: Tensor) -> Tensor:
    cls: Any = type(tensor)
    tensor.__class__ = _get_differentiated_class(cls)
    return tensor


@cache
def _get_differentiated_class(cls: Any) -> Any:
    return type(cls.__name__, (_DifferentiatedResult, cls), {})


class ResultTemplate:
    """Pairs the result of the eager run, which has the Python types, with that of the traced run.

    `externals` maps the id of each existing object, such as a parameter, to that object and its builder.
    `arguments` are the call's arrays and containers, in the order of its signature.
    """

    def __init__(
        self, eager: Any, traced: Any, externals: dict[int, tuple[Any, Builder]], arguments: list[Any]
    ) -> None:
        self.outputs: list[Tensor] = []
        self.expected: list[Any] = []
        self.returns_arguments = False
        self._externals = externals
        self._argument_indices = {id(node): index for index, node in reversed(list(enumerate(arguments)))}
        self._arrays = [
            x for x in (*arguments, *[item for item, _ in externals.values()]) if isinstance(x, np.ndarray)
        ]
        self._counts = Counter(id(node) for node in list_result_nodes(eager) if type(node) not in ATOMS)
        self._shared_builders: dict[int, Builder] = {}
        build = self._make_builder(eager, traced)
        self.build: Builder = build
        if self.returns_arguments:  # `outputs` are reused by the next call, which may be on another thread
            self.build = lambda outputs: partial(_build_with_arguments, build, [x.copy() for x in outputs])
        elif self._shared_builders:
            self.build = lambda outputs: _build_with_arguments(build, outputs, [])
        if not self.outputs:  # so that there is always something to compile
            self._add_output(np.zeros(()), np.zeros(()), float)

    def _make_container_builder(self, eager: Any, traced: Any) -> Builder:
        cls, children = type(eager), get_children(eager) or []
        traced_children = get_children(traced) or []
        if type(traced) is not cls or len(children) != len(traced_children):
            raise _make_mismatch_error()
        keys, builders = [key for key, _ in children], []
        for (key, child), (traced_key, traced_child) in zip(children, traced_children, strict=True):
            if not _is_same_key(key, traced_key):
                raise _make_mismatch_error()
            builders.append(self._make_builder(child, traced_child))
        if cls is tuple or cls is list:
            return lambda outputs: cls([build(outputs) for build in builders])
        make_node = cls if cls is dict else partial(build_node, cls)
        return lambda outputs: make_node(zip(keys, [build(outputs) for build in builders], strict=True))

    def _make_builder(self, eager: Any, traced: Any) -> Builder:
        key = id(eager)
        if key in self._externals and (
            eager is traced or (isinstance(eager, np.ndarray) and key not in self._argument_indices)
        ):
            return self._externals[key][1]
        if key in self._argument_indices:
            self.returns_arguments, index = True, self._argument_indices[key]
            return lambda outputs: outputs[-2][index]
        if self._counts[key] < 2 or isinstance(eager, np.generic):
            return self._make_object_builder(eager, traced)
        if key not in self._shared_builders:
            self._shared_builders[key] = partial(_build_once, self._make_object_builder(eager, traced))
        return self._shared_builders[key]

    def _require_unshared_memory(self, array: Array, traced: Any) -> None:
        is_view = getattr(traced, "may_be_strided_view", False)
        if is_view or any(np.may_share_memory(array, x) and np.shares_memory(array, x) for x in self._arrays):
            raise TraceError(
                "it returns a view of an argument, of state or of another result", "Return its .copy()."
            )
        self._arrays.append(array)

    def _make_object_builder(self, eager: Any, traced: Any) -> Builder:
        if not is_leaf(eager):
            return self._make_container_builder(eager, traced)
        if type(eager) in ATOMS and not isinstance(traced, Tensor):
            if not is_same_value(eager, traced):
                raise _make_mismatch_error()
            return lambda outputs: eager
        if isinstance(eager, Tensor):
            if eager.is_parameter:
                raise TraceError("it returns a new parameter", "Return its .detach(), or create it outside.")
            with override_context(tracer=None):
                companions = eager.companions() if hasattr(eager, "companions") else []
            if companions:
                return self._make_companion_builder(eager, traced, companions)
            if not hasattr(eager, "companions") and has_user_state(eager):
                raise TraceError(
                    "it returns a Tensor with a custom class or attribute", "Return those values in a tuple."
                )
            return self._add_output(eager.node.value, traced, _make_tensor_factory(eager))
        if type(eager) is np.ndarray:
            self._require_unshared_memory(eager, traced)
            return self._add_output(eager, traced, np.ndarray.copy)
        if isinstance(eager, np.number | np.bool):
            return self._add_output(np.asarray(eager), traced, lambda array: array[()])
        if type(eager) in (int, float, bool):
            return self._add_output(np.asarray(eager), traced, methodcaller("item"))
        raise TraceError(
            f"it returns a {type(eager).__name__}",
            "Return arrays, Tensors and numbers, in tuples, lists and dicts.",
        )

    def _make_companion_builder(self, eager: Any, traced: Any, companions: list[Tensor]) -> Builder:
        """A companion is a tensor attached to another, such as the logarithm of a probability."""
        build_value = self._add_output(eager.node.value, traced, _make_tensor_factory(eager))
        builders = [self._make_builder(*pair) for pair in zip(companions, traced.companions(), strict=True)]
        join = eager.get_constructor()
        if eager.stored_grad is not None:
            return lambda outputs: _mark_differentiated(
                join(build_value(outputs), *[build(outputs) for build in builders])
            )
        return lambda outputs: join(build_value(outputs), *[build(outputs) for build in builders])

    def _add_output(self, eager: Array, traced: Any, convert: Callable[[Array], Any]) -> Builder:
        tensor, index = as_tensor(traced), len(self.outputs)
        if tensor.shape != eager.shape or (tensor.dtype.kind == "f") != (eager.dtype.kind == "f"):
            raise _make_mismatch_error()
        self.outputs.append(wrap(tensor.node).astype(eager.dtype))
        self.expected.append(eager)
        return lambda outputs: convert(outputs[index])


def _build_with_arguments(build: Builder, outputs: list[Any], arguments: list[Any]) -> Any:
    """Appends `arguments` to `outputs`, and then a cache of the objects that occur more than once."""
    return build([*outputs, arguments, {}])


def _build_once(build: Builder, outputs: list[Any]) -> Any:
    built = outputs[-1]
    if build not in built:
        built[build] = build(outputs)
    return built[build]


def _is_same_key(eager: Any, traced: Any) -> bool:
    if type(eager) is tuple and type(traced) is tuple:
        return len(eager) == len(traced) and all(map(_is_same_key, eager, traced, strict=True))
    return is_same_value(eager, traced)


def _make_mismatch_error() -> TraceError:
    return TraceError(
        "it gives a different result when its arrays and numbers are traced",
        "Pass its array arguments as Tensors.",
    )


def require_close(eager: Array, traced: Array, rounding: RoundingEstimator, value_id: int | None) -> None:
    """Detect a proxy that behaves unlike its array. The tolerance is far above rounding error."""
    if eager.tobytes() != traced.tobytes():
        with np.errstate(all="ignore"):
            is_close = partial(np.allclose, traced, eager, rtol=0, equal_nan=True)
            tolerance = 1e-3 * get_max_magnitude(eager)
            # A value may be pure rounding error. That estimate reruns the trace, so it comes last.
            if not is_close(atol=tolerance) and not is_close(
                atol=tolerance + 8 * rounding.estimate_error(value_id)
            ):
                raise _make_mismatch_error()
