"""`scan` and `while_loop`. A body that is proven pure is traced once. Any other runs as a Python loop."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Shape
from ..autograd.checks import require
from ..autograd.context import context, override_context
from ..autograd.core import Tensor, Value, as_tensor, topological_sort, wrap
from ..autograd.state import assign, replace_values
from ..autograd.tensor_util import identity, is_leaf
from ..autograd.transactions import transaction
from ..autograd.tree_util import get_children, tree_leaves, tree_map, tree_unflatten
from ..introspection import GuardError, Monitor, is_from_signal_handler
from ..ir.loop import Body, extract_ops
from ..ir.shape_tracer import make_placeholder
from ..numpy_api.shapes import stack, unstack
from . import loop_batching as loop_batching  # registers the batching rule
from .arguments import as_leaf_tensor
from .body_tracer import BodyTracer, ClosedBodyTracer, UntraceableBody, get_first_row
from .loop_derivative import apply_loop
from .weak_scalars import call_with_weak_scalars, is_weak, mark_weak

type Step = Callable[[Any, Any], tuple[Any, Any]]

_LEAF_HINT = "Close over anything else."


def scan(
    f: Step, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """`carry = init`, then `carry, y = f(carry, x)` for each row x of `xs`. Returns (carry, the stacked ys).

    `init`, `xs` and y are pytrees of arrays, and None is an empty one. Without `xs`, `length` is the number
    of steps. With `reverse`, the steps run from the last row to the first, and the ys keep the order of `xs`.
    The carry must keep its structure, shapes and dtypes, but a Python number in it adopts the float dtype of
    what it is combined with. `f` is traced and compiled once, for any length. If it reads a carry's value or
    has a side effect, it runs in a plain loop.

    >>> scan(lambda total, x: (total + x, 2 * total), 0.0, np.array([1.0, 2.0, 3.0]))
    (Tensor(6.), Tensor([0., 2., 6.]))
    """
    _require_function("scan", "f", f)
    if isinstance(xs, list | tuple) and xs and all(map(is_weak, xs)):  # Python numbers
        xs = np.stack(xs)
    carry, sequences = _as_carry(init, "scan"), _as_tensors(xs, "scan")
    length = _get_length(tree_leaves(sequences), length)

    def run_step(carry: Any, x: Any, call: Callable[..., Any] = operator.call) -> tuple[Any, Any]:
        result = call_with_weak_scalars(partial(call, f), carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"scan: f must return a pair (carry, y), got {_describe(result)}. "
                "To keep no outputs, return (carry, None)."
            )
        return _match_carry(carry, result[0], "scan"), _as_tensors(result[1], "scan")

    if (results := _try_traced_loop(run_step, [f], carry, sequences, length, bool(reverse))) is not None:
        return results
    if not length:
        raise ValueError("scan: there are no steps, and f cannot be traced, so the shape of y is unknown.")
    rows = list(zip(*map(unstack, tree_leaves(sequences)), strict=True)) or [()] * length
    ys: list[Any] = [None] * length
    for step in reversed(range(length)) if reverse else range(length):
        try:
            new_carry, y = run_step(carry, tree_unflatten(sequences, rows[step]))
        except Exception as error:
            error.add_note(f"Raised in step {step} of scan.")
            raise
        # Until the carry has its final dtypes, y does not have its own either.
        ys[step] = y if _get_types(new_carry) == _get_types(carry) else tree_map(mark_weak, y)
        carry = new_carry
    matched = [tree_leaves(_match_tree(y, other, "y", "scan", "in the last step")) for other in ys]
    return _as_tensors(carry, "scan"), tree_unflatten(y, map(stack, zip(*matched, strict=True)))


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int) -> Any:
    """`carry = init`, then `carry = body(carry)` while `cond(carry)` is true. Returns the carry.

    The rules for the carry and the two functions are those of `scan`. The result has derivatives, which hold
    the step count fixed. If `cond` is still true after `max_steps` steps, this raises `RuntimeError`.

    >>> while_loop(lambda x: x < 100, lambda x: 2 * x, 3.0, max_steps=20)
    Tensor(192.)
    """
    _require_function("while_loop", "cond", cond)
    _require_function("while_loop", "body", body)
    max_steps = _as_step_count(max_steps, "while_loop", "max_steps")

    def run_step(state: Any, x: None, call: Callable[..., Any] = operator.call) -> tuple[Any, None]:
        """The count includes the next step, if `cond` allows one."""
        step_count, carry = state
        carry = _match_carry(carry, call_with_weak_scalars(partial(call, body), carry), "while_loop")
        return (step_count + _as_increment(call_with_weak_scalars(partial(call, cond), carry)), carry), None

    carry = _as_carry(init, "while_loop")
    state = _as_increment(call_with_weak_scalars(cond, carry)), carry
    if max_steps and (
        results := _try_traced_loop(run_step, [cond, body], state, None, max_steps, False, True)
    ):
        state = results[0]
    else:
        for step in range(max_steps):
            if not state[0] > step:
                break
            state = run_step(state, None)[0]
        state = _as_tensors(state, "while_loop")
    require(
        state[0] <= max_steps,
        lambda: RuntimeError(
            f"while_loop: cond is still true after max_steps={max_steps} steps. "
            "Raise max_steps, or check that the loop converges."
        ),
    )
    return state[1]


def scan_cell(
    cell: Callable[..., Sequence[Tensor]],
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    invariants: Sequence[Tensor],
    reverse: bool,
) -> list[Tensor]:
    """`scan` for a function of the library's own, which needs no proof and is traced once for each shape.

    `cell(carries, rows, invariants)` reads nothing else, and returns the new carries followed by the ys.
    """
    if context.tracer and not context.tracer.accepts_loops:
        rows, ys = list(zip(*map(unstack, sequences), strict=True)), list[Sequence[Tensor]]()
        for row in reversed(rows) if reverse else rows:
            outputs = cell(carries, row, invariants)
            carries, ys = outputs[: len(carries)], [*ys, outputs[len(carries) :]]
        return [*carries, *map(stack, zip(*reversed(ys) if reverse else ys, strict=True))]
    groups = [(carries, 0), (sequences, 1), (invariants, 0)]
    types = tuple([tuple([(x.shape[start:], x.dtype) for x in tensors]) for tensors, start in groups])
    return apply_loop(
        _trace_cell(cell, types), [*carries, *sequences, *invariants], len(sequences[0]), reverse
    )


@lru_cache(maxsize=64)
def _trace_cell(cell: Callable[..., Any], types: tuple[tuple[tuple[Shape, Any], ...], ...]) -> Body:
    tracer = ClosedBodyTracer(is_abstract=True)
    groups = [[tracer.add_input(make_placeholder(*input_type)) for input_type in group] for group in types]
    with tracer.activate():
        output_ids = [tracer.get_value_id(output.node) for output in cell(*groups)]
    ops = extract_ops(tracer.ops, range(sum(map(len, types))), output_ids)
    return Body(*ops, len(types[0]), len(types[1]), is_dynamic=False)


# Tracing a user's body


class _TracedStep(NamedTuple):
    tracer: BodyTracer
    state: list[Tensor]  # the tensors that the step assigns to, which are its last carries
    body: Body
    carry: Any  # after the step
    y: Any


def _try_traced_loop(
    run_step: Callable[..., Any],
    functions: list[Any],
    carry: Any,
    sequences: Any,
    length: int,
    reverse: bool,
    is_dynamic: bool = False,
) -> tuple[Any, Any] | None:
    """The final carry and the ys, or None, with nothing changed, if the Python loop must run."""
    if not context.may_trace_loops or (context.tracer and not context.tracer.accepts_loops):
        return None
    tracers: list[BodyTracer] = []
    monitor = Monitor(abort=True)
    for function in functions:
        monitor.add_root(function, "the loop's function")

    def trace_step(carry: Any, state: list[Tensor]) -> _TracedStep:
        tracers.append(tracer := BodyTracer())
        with transaction(rollback=True), override_context(tracer=tracer):
            inputs = tree_map(lambda x: mark_weak(tracer.add_input(x.node.value), is_weak(x)), carry)
            replace_values(state, [x.node.value for x in state])  # new nodes, which nothing else refers to
            for tensor in state:
                tracer.bind_value(tensor.node, tracer.add_input_op(tensor.node))
                tracer.assigned[tensor] = None
            carry_count = len(tracer.ops)
            rows = tree_map(lambda x: tracer.add_input(get_first_row(x.node.value, reverse)), sequences)
            input_count = len(tracer.ops)
            new_carry, y = run_step(inputs, rows, monitor.run)
            outputs = [tracer.get_value_id(x.node) for x in tree_leaves((new_carry, state, y))]
        if tracer.is_aborted:
            raise UntraceableBody(tracer)
        ops = extract_ops(tracer.ops, [*range(input_count), *tracer.captured], outputs)
        body = Body(*ops, carry_count, input_count - carry_count, is_dynamic)
        return _TracedStep(tracer, state, body, new_carry, y)

    try:
        step = trace_step(carry, [])
        # A trace reveals the state that the body assigns to, and the dtypes that weak scalars adopt.
        while len(step.tracer.assigned) > len(step.state) or _get_types(step.carry) != _get_types(carry):
            pairs = zip(tree_leaves(carry), tree_leaves(step.carry), strict=True)
            carry = tree_unflatten(carry, [_convert_like(old, new) for old, new in pairs])
            step = trace_step(carry, list(step.tracer.assigned))
        if monitor.observations.reads_requires_grad:
            return None
        invariants = [_drop_local_graph(x, step.tracer) for x in step.tracer.captured.values()]
        operands = [*tree_leaves((carry, step.state, sequences)), *invariants]
        if not operands:
            return None
        body = step.body if step.body.has_opaque_ops else _intern_body(step.body)
        results = iter(apply_loop(body, operands, length, reverse))
    except GuardError:
        if monitor.error is None:  # the error comes from the monitor of an enclosing call
            raise
        return None
    except UntraceableBody as error:
        if error.tracer in tracers or isinstance(error.tracer, ClosedBodyTracer):
            return None
        raise
    except MemoryError:
        if is_dynamic and context.tracer:  # it would otherwise report that the Python loop reads `cond`
            context.tracer.abort_trace(
                f"the gradient of while_loop cannot reserve memory for max_steps={length} steps",
                "Lower max_steps.",
            )
        return None
    except Exception as error:  # the Python loop raises it again, with the values of the step that failed
        if is_from_signal_handler(error):
            raise
        return None
    final_carry = tree_map(lambda _: next(results), carry)
    for tensor in step.state:
        assign(tensor, next(results))
    return final_carry, tree_map(lambda _: next(results), step.y)


@lru_cache(maxsize=64)
def _intern_body(body: Body) -> Body:
    """The first of equal bodies, which caches their derivatives. A user's op has VJPs that may change."""
    return body


def _drop_local_graph(tensor: Tensor, tracer: BodyTracer) -> Tensor:
    """A variable of a `grad` inside the body requires a gradient that nothing outside can ask for."""
    start = tracer.first_sequence_number
    ancestors = topological_sort(tensor.node, since=start)
    is_needed = any(x.requires_grad and (is_leaf(x) or x.sequence_number < start) for x in ancestors)
    return tensor.detach() if tensor.requires_grad and not is_needed else tensor


# Validation


def _require_function(caller: str, name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{caller}: {name} must be callable, got {type(function).__name__}.")


def _as_step_count(count: Any, caller: str, name: str) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or (count := operator.index(count)) < 0:
        raise ValueError(f"{caller}: {name} must be an integer >= 0, got {count!r}.")
    return int(count)


def _get_length(sequences: list[Tensor], length: int | None) -> int:
    if any(not x.ndim for x in sequences):
        raise ValueError(
            "scan: each leaf of xs must be an array with one row for each step, got a number. "
            "A nested list is a pytree, so convert it with np.array."
        )
    lengths = [len(x) for x in sequences]
    lengths += [] if length is None else [_as_step_count(length, "scan", "length")]
    if not lengths:
        raise ValueError("scan needs xs, or length= for the number of steps.")
    if len(set(lengths)) > 1:
        raise ValueError(f"scan: the leaves of xs, and length if given, must have one length, got {lengths}.")
    return lengths[0]


def _as_tensors(tree: Any, caller: str) -> Any:
    """New Tensors, so that a later assignment does not change them, and no proxy of `jit` is among them."""
    return tree_map(lambda leaf: _copy_leaf(as_leaf_tensor(leaf, caller, _LEAF_HINT)), tree)


def _as_carry(tree: Any, caller: str) -> Any:
    """`_as_tensors`, with each Python number marked as a weak scalar."""
    return tree_map(lambda leaf: mark_weak(_as_tensors(leaf, caller), is_weak(leaf)), tree)


def _get_types(carry: Any) -> list[tuple[type, np.dtype[Any]]]:
    return [(type(x), x.dtype) for x in tree_leaves(carry)]


def _convert_like(tensor: Tensor, template: Tensor) -> Tensor:
    return mark_weak(wrap(tensor.node).astype(template.dtype), is_weak(template))


def _copy_leaf(tensor: Tensor) -> Tensor:
    if is_leaf(tensor.node):
        return identity.apply((wrap(tensor.node),), {})
    return tensor if type(tensor) is Tensor else wrap(tensor.node)


def _as_increment(condition: Value) -> Tensor:
    tensor = as_tensor(condition)
    if tensor.node.value.size != 1 or tensor.dtype != bool:
        raise TypeError(
            f"while_loop: cond must return one boolean, got {_describe(tensor)}. "
            "Use a comparison, with .any() or .all() for an array."
        )
    increment: Tensor = wrap(tensor.node).reshape(()).astype(np.int64)
    return increment


def _match_carry(old: Any, new: Any, caller: str) -> Any:
    return _match_tree(old, _as_carry(new, caller), "carry", caller, "before the step")


def _match_tree(expected: Any, actual: Any, path: str, caller: str, reference: str) -> Any:
    """`actual`, with the key order of `expected`, whose structure, shapes and dtypes it must have."""

    def match_leaves(old: Any, new: Any, path: str) -> list[Tensor]:
        old_children, new_children = dict(get_children(old) or ()), dict(get_children(new) or ())
        is_old_leaf, is_new_leaf = isinstance(old, Tensor), isinstance(new, Tensor)
        if is_old_leaf and is_new_leaf:
            if old.shape == new.shape:
                if is_weak(new) and (old.dtype.kind == "f" or old.dtype == new.dtype):
                    return [_convert_like(new, old)]
                if old.dtype == new.dtype or (is_weak(old) and new.dtype.kind == "f"):
                    return [new]
        elif not is_old_leaf and not is_new_leaf and old_children.keys() == new_children.keys():
            children = [(x, new_children[key], f"{path}[{key!r}]") for key, x in old_children.items()]
            return [leaf for child in children for leaf in match_leaves(*child)]
        raise TypeError(
            f"{caller}: {path} must keep its structure, shape and dtype. It is {_describe(old)} {reference}, "
            f"and then {_describe(new)}. Start from a value like the latter, such as np.zeros(shape, dtype), "
            "or convert the result with .astype."
        )

    return tree_unflatten(expected, match_leaves(expected, actual, path))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if (children := get_children(value)) is None:
        return "None" if value is None else f"a {type(value).__name__}"
    return f"a {type(value).__name__} with the keys or indices {[key for key, _ in children]}"
