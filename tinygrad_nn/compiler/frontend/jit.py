"""`jit`: dispatches each call, by its signature, to compiled code or to the Python function."""

import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from numpy import ndarray

from ...autograd.context import context
from ...autograd.core import Tensor
from .cache import CacheEntry
from .call_status import FAILED, STALE
from .fallback_reasons import describe_varying_argument
from .function_compiler import FunctionCompiler, make_compile_error
from .signature import SignatureError, get_aliasing, get_signature, list_result_nodes

_MIN_VARYING_SIGNATURES = 4
_MIN_SIGNATURES_TO_WARN = 256
_CHECK_FAILED_REASON = "a run-time check failed, so the call ran in Python"


class _Call(NamedTuple):
    """A call that has no compiled code. `get_signature` describes `values`, `nodes` and `objects`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: tuple[Hashable, ...]
    values: list[Any]
    nodes: list[Any]
    objects: list[Any]


class _Dispatcher(FunctionCompiler):
    """The slow paths of `Jitted.__call__`."""

    signature_count = 0  # including those evicted from the cache
    _previous_key: tuple[Hashable, ...] = ()
    _watched_entry: CacheEntry | None = None  # the entry of the last eager call

    def add_entry(self, call: _Call) -> CacheEntry:
        entry = self.cache.get_or_add_entry(call.key, call.objects)
        previous_key, self._previous_key = self._previous_key, call.key
        reason = describe_varying_argument(self.function, call.args, call.kwargs, call.key, previous_key)
        self._count_signature(entry, reason and self._add_location(reason))
        return entry

    def get_static_entry(
        self, base_entry: CacheEntry, key: Hashable, values: list[Any], objects: list[Any]
    ) -> CacheEntry:
        """The entry for the current values of `base_entry.static_inputs`."""
        key = key, *[(index, repr(values[index])) for index in base_entry.static_inputs]
        if (entry := self.cache.entries.get(key)) is None:
            entry = self.cache.get_or_add_entry(key, objects)
            self._count_signature(entry, next(iter(base_entry.static_inputs.values())))
        return entry

    def reject_call(self, args: Any, kwargs: Any, reason: str) -> Any:
        reason = self._add_location(reason)
        if self.policy.backend == "native":
            raise make_compile_error(reason)
        self.warn_once(reason)
        return self.call_eagerly(args, kwargs, reason)

    def handle_cache_miss(
        self, base_entry: CacheEntry, entry: CacheEntry, call: _Call, expected_call_count: float
    ) -> Any:
        if entry.has_differentiated_result():
            reason = "a backward pass goes through its result. Call backward() inside the function."
            return self.reject_call(call.args, call.kwargs, reason)
        if not self.policy.should_capture(entry, expected_call_count):
            result = self.call_eagerly(call.args, call.kwargs, self.get_fallback_reason(entry))
        else:
            specialization, result, static_inputs = self.capture_call(
                entry, call.args, call.kwargs, expected_call_count
            )
            if not static_inputs.keys() <= base_entry.static_inputs.keys():
                base_entry.static_inputs = dict(sorted((base_entry.static_inputs | static_inputs).items()))
                base_entry.specializations = []
                entry = self.get_static_entry(base_entry, call.key, call.values, call.objects)
            if specialization is not None:
                entry.watched_results = []
                self.cache.add_specialization(entry, specialization)
                if (result := specialization.call(call.values)) is FAILED or result is STALE:
                    return self.call_eagerly(call.args, call.kwargs, _CHECK_FAILED_REASON)
                self.record_native_calls(specialization, 1)
                return result(call.nodes) if specialization.graph.returns_arguments else result
        self._watch_result(entry, result)
        return result

    def _watch_result(self, entry: CacheEntry, result: Any) -> None:
        """If the caller differentiates `result`, later calls must stay eager so that they have a graph."""
        tensors = [node for node in list_result_nodes(result) if isinstance(node, Tensor) and node.node.op]
        previous = self._watched_entry
        if previous is not None and previous is not entry and not previous.has_differentiated_result():
            previous.watched_results = []
        entry.watched_results = [
            (tensor, tensor.stored_grad) for tensor in tensors if not hasattr(tensor, "backward_called")
        ]
        self._watched_entry = entry

    def _count_signature(self, entry: CacheEntry, reason: str | None) -> None:
        self.signature_count += 1
        if reason and self.signature_count > _MIN_VARYING_SIGNATURES:
            entry.fallback_reason = reason
            if self.signature_count > max(_MIN_SIGNATURES_TO_WARN, self.policy.compile_budget):
                self.warn_once(reason)

    def _add_location(self, reason: str) -> str:
        code = getattr(self.function, "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}: {reason}" if code else reason


class Jitted:
    """What `jit` returns. `backend` and `backend_reason` say how the last call ran, and why."""

    is_function_wrapper = True
    unguarded_attributes = ("_compiler",)

    def __init__(
        self,
        function: Callable[..., Any],
        backend: str = "auto",
        keeps_graphs: bool = False,
        should_warn: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._compiler = _Dispatcher(function, backend, keeps_graphs, should_warn)
        self.expected_call_count = 0.0  # further calls with each signature, or 0 if unknown

    @property
    def backend(self) -> str:
        return self._compiler.backend

    @property
    def backend_reason(self) -> str:
        return self._compiler.backend_reason

    def explain(self) -> str:
        """The graph and the kernels of the code that ran last, or the reason why there is none."""
        if (specialization := self._compiler.latest) is None:
            return f"Nothing has been compiled: {self.backend_reason}"
        return specialization.plan.explain()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy has an empty cache. A decorated module-level function is pickled by its name."""
        name = vars(self).get("__qualname__", "")
        resolved: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            resolved = getattr(resolved, part, None)
        options = self._compiler.policy.backend, self._compiler.keeps_graphs, self._compiler.should_warn
        if resolved is not self:
            return Jitted, (self.function, *options)
        if self.__module__ == "__main__" and type(self.function) is types.FunctionType:
            return Jitted, (self.pickled_function, *options)
        return name

    @functools.cached_property
    def pickled_function(self) -> types.FunctionType:
        """A copy that pickle finds by name. joblib's workers lack `__main__`, and so get its code."""
        source: Any = self.function
        copy = types.FunctionType(
            source.__code__,
            source.__globals__,
            source.__name__,
            source.__defaults__,
            source.__closure__,
            source.__kwdefaults__,
        )
        copy.__qualname__, copy.__module__ = f"{source.__qualname__}.pickled_function", source.__module__
        return copy

    def __getattr__(self, name: str) -> Any:
        """So that a jitted model still has `parameters()` and its other attributes."""
        if name.startswith("_") or name == "function":
            raise AttributeError(name)
        return getattr(self.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiler = self._compiler
        if context.in_jit or context.differentiating or context.tracer:
            return self.function(*args, **kwargs)
        if compiler.policy.backend == "numpy":
            return compiler.call_eagerly(args, kwargs, None)
        values: list[Any] = []
        nodes: list[Any] = []
        objects: list[Any] = []
        signature: list[Hashable] = []
        try:
            for argument in (*args, *kwargs.values()) if kwargs else args:
                if type(argument) is ndarray:  # the most common branch of `get_signature`, inlined
                    values.append(argument)
                    nodes.append(argument)
                    signature.append((argument.shape, argument.dtype))
                else:
                    signature.append(get_signature(argument, values, nodes, objects))
        except SignatureError as error:
            return compiler.reject_call(args, kwargs, str(error))
        except RecursionError:
            return compiler.reject_call(args, kwargs, "an argument contains itself. Pass its parts.")
        signature += context.grad_enabled, context.inference_mode
        if kwargs:
            signature.append(tuple(kwargs))
        if (count := len(nodes)) > 1 and (
            nodes[0] is nodes[1] if count == 2 else len(set(map(id, nodes))) < count
        ):
            signature.append(get_aliasing(nodes))
        key = tuple(signature)
        entry = base_entry = compiler.cache.entries.get(key) or compiler.add_entry(
            _Call(args, kwargs, key, values, nodes, objects)
        )
        if entry.static_inputs:
            entry = compiler.get_static_entry(base_entry, key, values, objects)
        for specialization in entry.specializations:
            result = specialization.call(values)
            if result is FAILED:
                return compiler.call_eagerly(args, kwargs, _CHECK_FAILED_REASON)
            if result is not STALE:
                if compiler.latest is specialization and compiler.backend == "native":
                    compiler.policy.compile_budget += 1
                else:
                    compiler.record_native_calls(specialization, 1)
                return result(nodes) if specialization.graph.returns_arguments else result
        call = _Call(args, kwargs, key, values, nodes, objects)
        return compiler.handle_cache_miss(base_entry, entry, call, self.expected_call_count)


def jit(function: Callable[..., Any] | None = None, backend: str = "auto") -> Any:
    """`function`, compiled once enough calls amortise the cost. Results are the same, up to rounding.

    It may call `backward`, step optimisers and assign to tensors. If it has other side effects, or reads
    something whose changes cannot be detected, it runs as plain Python, with one warning that names the line.
    `backend="native"` compiles at once or raises, and `backend="numpy"` never compiles.

    >>> from tinygrad_nn import SGD
    >>> w = Tensor(0.0, requires_grad=True)
    >>> optimizer = SGD([w], lr=0.25)
    >>> @jit(backend="native")
    ... def step(target):
    ...     optimizer.zero_grad()
    ...     cost = (w - target) ** 2
    ...     cost.backward()
    ...     optimizer.step()
    ...     return cost
    >>> [step(4.0).item() for _ in range(3)], step.backend
    ([16.0, 4.0, 1.0], 'native')
    """
    if function is None:
        return functools.partial(jit, backend=backend)
    if not callable(function):
        raise TypeError(
            f'jit: function must be callable, got {function!r}. For a back end, write jit(backend="...").'
        )
    return Jitted(function, backend, should_warn=True)
