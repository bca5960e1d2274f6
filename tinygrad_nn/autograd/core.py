"""Reverse-mode automatic differentiation in four parts. docs/engine.md walks through them.

1. The computation graph: applying a `Primitive` computes a value and records it in a `Node`.
2. The basic primitives, each with its derivatives.
3. `Tensor`, whose operators apply those primitives.
4. Backpropagation: the chain rule, from a result back to the leaves of its graph.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from .arrays import (
    Array,
    Shape,
    as_numeric_array,
    broadcast_array,
    copy_initial_value,
    make_quiet_context,
    multiply_gradient,
)
from .arrays import Value as Value
from .backward import GradientMixin, apply_gradient_hooks, run_backward_pass, validate_upstream
from .constants import convert_operand, copy_constant
from .context import context
from .conversions import ConversionMixin
from .methods import ArrayMethodsMixin, rejects_arrays
from .migration_hints import MigrationHintsMixin
from .op_traits import DeferredGradient as DeferredGradient
from .op_traits import OpKind as OpKind
from .sparse_gradient import accumulate_sparse_gradient, is_kept_sparse
from .state import StateMixin

type VJP = Callable[..., Value]

next_sequence_number = itertools.count().__next__


# 1. The computation graph


class Node:
    """One value in the graph. It is immutable, so the backward pass sees what the forward pass computed."""

    requires_grad = False
    op: Primitive | None = None  # value = op.forward(*inputs, **params). A leaf has no op.
    inputs: Sequence[Node] = ()
    params: Any = None
    # A weak reference to the Tensor that gets this node's gradient. Calling it gives None once that is freed.
    owner: Callable[[], Tensor | None] | None = None

    # Metadata for plots and error messages. Backpropagation never reads it.
    name: str | None = None
    label: Any = None
    replaced_by: Any = None

    def __init__(self, value: Array) -> None:
        self.value = value
        self.sequence_number = next_sequence_number()  # greater than that of each of the node's inputs


class Primitive:
    """An op: a NumPy function `forward`, and one vector-Jacobian product (VJP) for each of its inputs.

    A VJP is one step of the chain rule. It is called as `vjp(g, out, *inputs, **params)`, where `out` is the
    op's result and `g` is the gradient of `out`. It returns g times d out / d input.
    """

    gradient_hook: Callable[[dict[Node, Value]], dict[Node, Value]] | None = None  # see backward.py

    def __init__(
        self, name: str, forward: Callable[..., Value], *vjps: VJP | None, kind: OpKind = OpKind.OPAQUE
    ) -> None:
        self.name, self.forward, self.vjps, self.kind = name, forward, vjps, kind

    def get_vjp(self, position: int) -> VJP | None:
        return self.vjps[position]

    def __call__(self, *operands: Value, **params: Any) -> Value:
        """Arrays give an array and Tensors give a Tensor, so one VJP serves both."""
        for operand in operands:
            if isinstance(operand, Tensor):
                return self.apply(operands, params)
        return self.forward(*operands, **params)

    def apply(self, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        """Compute the result, and add it to the graph if any operand requires a gradient."""
        if context.tracer:  # None, except under jit, vmap and export_onnx
            traced: Tensor = context.tracer.apply(self, operands, params)
            return traced
        inputs, values, requires_grad = [], [], False
        for operand in operands:
            parent = operand.node if isinstance(operand, Tensor) else make_constant_node(operand, operands)
            inputs.append(parent)
            values.append(parent.value)
            requires_grad = requires_grad or parent.requires_grad
        # This is `self.forward(*values, **params)`, with NumPy's warnings off.
        node = Node(np.asarray(make_quiet_context().run(self.forward, *values, **params)))
        result = wrap(node)
        if requires_grad and context.grad_enabled and self.vjps and node.value.dtype.kind == "f":
            node.op, node.inputs, node.params = self, inputs, params
            node.requires_grad, node.owner = True, weakref.ref(result)
        return result


def make_constant_node(operand: Value, operands: Sequence[Value]) -> Node:
    """The leaf for an operand that is not a Tensor, such as the 3 of `w - 3`."""
    dtypes = [x.dtype for x in operands if isinstance(x, Tensor)]
    return Node(convert_operand(operand, operands, dtypes, copy=context.grad_enabled or bool(context.tracer)))


def wrap(node: Node) -> Tensor:
    """A new Tensor for an existing node."""
    tensor = object.__new__(Tensor)
    tensor.node = node
    return tensor


def as_tensor(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else wrap(Node(copy_constant(as_numeric_array(value))))


# 2. The basic primitives. Each has a name, a forward function, and one VJP for each input.


def elementwise(name: str, forward: Callable[..., Value], *vjps: VJP | None) -> Primitive:
    return Primitive(name, forward, *vjps, kind=OpKind.ELEMENTWISE)


# chain(g, derivative) is g * derivative, except that 0 * inf is 0: an unused value has gradient 0.
# On arrays it only calls `multiply_gradient`. Its own two VJPs run only for second derivatives.
chain: Primitive = elementwise(
    "chain", multiply_gradient, lambda g, out, a, b: chain(g, b), lambda g, out, a, b: chain(a, g)
)

add = elementwise("add", np.add, lambda g, out, a, b: g, lambda g, out, a, b: g)
subtract = elementwise("subtract", np.subtract, lambda g, out, a, b: g, lambda g, out, a, b: -g)
negative = elementwise("negative", np.negative, lambda g, out, x: -g)
multiply = elementwise(
    "multiply", np.multiply, lambda g, out, a, b: chain(g, b), lambda g, out, a, b: chain(g, a)
)
divide = elementwise(
    "divide",
    np.divide,
    lambda g, out, a, b: chain(g, 1 / b.astype(out.dtype)),  # g / b, even if b holds integers
    lambda g, out, a, b: chain(g, -out / b),
)
# The derivatives of aᵇ are b · aᵇ⁻¹ and aᵇ · log a. `where` avoids 0 · inf for a⁰ and 0ᵇ, which are constant.
power = elementwise(
    "power",
    np.power,
    lambda g, out, a, b: chain(g, b * np.where((a == 0) & (b == 0), 1, a) ** (b.astype(out.dtype) - 1)),
    lambda g, out, a, b: chain(g, out * np.log(np.where((a == 0) & (b >= 0), 1, a.astype(out.dtype)))),
)
# For a Tensor x, NumPy passes np.exp(x), np.log(x) and np.tanh(x) on to these three.
exp = elementwise("exp", np.exp, lambda g, out, x: chain(g, out))
log = elementwise("log", np.log, lambda g, out, x: chain(g, 1 / x))
tanh = elementwise("tanh", np.tanh, lambda g, out, x: chain(g, 1 - out * out))

matmul = Primitive(
    "matmul", np.matmul, lambda g, out, a, b: g @ b.T, lambda g, out, a, b: a.T @ g, kind=OpKind.PRODUCT
)
cast = elementwise("cast", lambda x, dtype: np.array(x, dtype, order="C"), lambda g, out, x, dtype: g)
stop_gradient = Primitive("detach", lambda x: x, kind=OpKind.COMPOSITE)  # no VJP, so its result is a constant

# An op that moves elements sends each gradient back to the index that its element came from.
reshape: Primitive = Primitive(
    "reshape",
    lambda x, shape: x.reshape(shape),
    lambda g, out, x, shape: reshape(g, shape=x.shape),
    kind=OpKind.MOVEMENT,
)
transpose: Primitive = Primitive(
    "transpose",
    lambda x, axes: x.transpose(axes),
    lambda g, out, x, axes: transpose(g, axes=tuple([axes.index(axis) for axis in range(x.ndim)])),
    kind=OpKind.MOVEMENT,
)
# `unbroadcast` sums the gradient that this VJP returns.
broadcast = Primitive("broadcast", broadcast_array, lambda g, out, x, shape: g, kind=OpKind.MOVEMENT)


def _sum_forward(x: Array, axes: Shape, keepdims: Any = True) -> Value:
    return np.add.reduce(x, axes, keepdims=keepdims)


def _sum_vjp(g: Value, out: Value, x: Value, axes: Shape, keepdims: bool = True) -> Value:
    """Every term of a sum gets the sum's gradient."""
    keepdims_shape = tuple([1 if axis in axes else length for axis, length in enumerate(x.shape)])
    return broadcast(reshape(g, shape=keepdims_shape), shape=x.shape)


reduce_sum = Primitive("sum", _sum_forward, _sum_vjp, kind=OpKind.REDUCTION)


# 3. Tensor


def make_operator(op: Primitive, reflected: bool = False) -> Callable[[Tensor, Value], Tensor]:
    """The method for `tensor + other` and the like. Python calls the `reflected` one for `2 + tensor`.

    `array + tensor` reaches the same primitive through NumPy: see numpy_dispatch.py.
    """

    def apply_operator(self: Tensor, other: Value) -> Any:
        if type(other) is not Tensor and rejects_arrays(other):
            return NotImplemented
        return op.apply((other, self) if reflected else (self, other), {})

    return apply_operator


class Tensor(GradientMixin, StateMixin, ConversionMixin, ArrayMethodsMixin, MigrationHintsMixin):
    """An array that records how it was computed, so that `backward` can apply the chain rule.

    `data` is copied and keeps its dtype, except that integers become float64 if `requires_grad` is true.
    The mixins add `.grad`, `.data`, `.item()`, `.mean()` and NumPy's other methods.

    >>> w = Tensor(5.0, requires_grad=True)
    >>> ((w - 3) ** 2).backward()
    >>> w.grad
    array(4.)
    """

    node: Node
    is_parameter = False  # a leaf that requires a gradient, or did until it was frozen
    _node_type, _as_tensor = Node, staticmethod(as_tensor)  # for the mixins, which cannot import this file

    def __init__(
        self, data: Any, requires_grad: bool = False, dtype: DTypeLike | None = None, name: str | None = None
    ) -> None:
        self.node = Node(copy_initial_value(data, dtype, requires_grad))
        self.node.requires_grad, self.node.owner, self.node.name = requires_grad, weakref.ref(self), name
        self.is_parameter = requires_grad
        if context.tracer:
            context.tracer.on_create(self, data)

    @property
    def shape(self) -> Shape:
        return self.node.value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.value.dtype

    @property
    def ndim(self) -> int:
        return self.node.value.ndim

    __add__, __radd__ = make_operator(add), make_operator(add, reflected=True)
    __sub__, __rsub__ = make_operator(subtract), make_operator(subtract, reflected=True)
    __mul__, __rmul__ = make_operator(multiply), make_operator(multiply, reflected=True)
    __truediv__, __rtruediv__ = make_operator(divide), make_operator(divide, reflected=True)

    def __neg__(self) -> Tensor:
        return negative.apply((self,), {})

    def __pow__(self, exponent: Value) -> Any:
        if type(exponent) is int and exponent == 2 and self.dtype.kind == "f":
            square = multiply.apply((self, self), {})  # cheaper than `power`, forward and backward
            if square.node.op:
                square.node.label = ("power", [self.node, exponent])
            return square
        # This applies `power`, or a cheaper equivalent for an exponent of 3, 4 or 0.5.
        return NotImplemented if rejects_arrays(exponent) else self.dispatch(np.power, self, exponent)

    def __matmul__(self, other: Value) -> Tensor:
        if isinstance(other, Tensor) and self.ndim == other.ndim == 2 and self.shape[1] == other.shape[0]:
            return matmul.apply((self, other), {})
        product: Tensor = NotImplemented if rejects_arrays(other) else np.matmul(self, other)  # other shapes
        return product

    @property
    def T(self) -> Tensor:
        return transpose.apply((self,), {"axes": tuple(reversed(range(self.ndim)))})

    def sum(self, axis: Any = None, *args: Any, keepdims: bool = False, **kwargs: Any) -> Any:
        if args or kwargs:  # NumPy's other options, such as dtype=
            kwargs |= {"keepdims": True} if keepdims else {}
            return self.__array_function__(np.sum, (), (self, axis, *args), kwargs)
        axes = range(self.ndim) if axis is None else sorted(normalize_axis_tuple(axis, self.ndim))
        return reduce_sum.apply((self,), {"axes": tuple(axes), "keepdims": keepdims})

    def detach(self) -> Tensor:
        """The same values, as a constant: no gradient flows back through the result."""
        return stop_gradient.apply((self,), {})

    def backward(self, upstream: Any = None, **unsupported: Any) -> None:
        """Set `.grad` on every tensor that this one was computed from.

        `upstream` is this tensor's own gradient. For a single number it defaults to 1, as dy/dy = 1.
        """
        upstream = validate_upstream(self, upstream, unsupported)  # None becomes an array that holds 1
        # This is `accumulate_gradients(self, upstream)`, under a lock.
        run_backward_pass(accumulate_gradients, self, upstream)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, *self._get_pickle_state()


# 4. Backpropagation


def accumulate_gradients(result: Tensor, upstream: Value) -> dict[Node, Value]:
    """Set `.grad` on each live tensor in the graph of `result`, and return those gradients by node."""
    gradients = {}
    for node, g in backpropagate(topological_sort(result.node), upstream, keep_sparse=True):
        if node.owner and node.owner() is not None:
            gradients[node] = g
    for node, g in apply_gradient_hooks(gradients).items():
        if node.owner and (tensor := node.owner()) is not None:
            if isinstance(g, DeferredGradient):  # only a few rows of a large table
                accumulate_sparse_gradient(tensor, g)
                continue
            if node.op is None and tensor.grad is not None:
                g = tensor.grad + g  # a leaf's gradient accumulates over passes, and a result's is replaced
            tensor.grad = cast(g, dtype=node.value.dtype)  # a copy, as two inputs may get the same array
    return gradients


def topological_sort(root: Node, since: int = 0) -> list[Node]:
    """`root` and its ancestors that require a gradient, in reverse topological order: each before its inputs.

    The search does not go past a node whose `sequence_number` is below `since`.
    """
    visited, stack = {root}, [root]
    while stack:
        for parent in stack.pop().inputs:
            if parent.requires_grad and parent not in visited:
                visited.add(parent)
                if parent.sequence_number >= since:
                    stack.append(parent)
    return sorted(visited, key=attrgetter("sequence_number"), reverse=True)


def backpropagate(
    nodes: list[Node], upstream: Value, keep_sparse: bool = False
) -> Iterator[tuple[Node, Value]]:
    """Yield each node with its gradient, given that `upstream` is the gradient of `nodes[0]`.

    `nodes` is in reverse topological order, so a node's gradient is fully accumulated before its VJPs run.
    """
    # One key for each node that requires a gradient. Its value is None until the first contribution.
    gradients: dict[Node, Value] = dict.fromkeys(nodes)
    gradients[nodes[0]] = upstream
    # VJPs usually get arrays. Given Tensors they record a graph of their own, for second derivatives.
    create_graph = isinstance(upstream, Tensor)
    for node in nodes:
        g = gradients.pop(node)
        if g is None:
            continue
        if isinstance(g, DeferredGradient) and not (keep_sparse and is_kept_sparse(node, g)):
            g = g.materialize()
        yield node, g  # passes the pair to the caller's loop, and then resumes
        if node.op is None:
            continue
        out = wrap(node) if create_graph else node.value
        inputs = [wrap(parent) if create_graph else parent.value for parent in node.inputs]
        for position, parent in enumerate(node.inputs):
            if parent in gradients and (vjp := node.op.get_vjp(position)):  # if `parent` requires a gradient
                input_grad = vjp(g, out, *inputs, **node.params)
                if input_grad is None:  # a loop's operand that only its unused results depend on
                    continue
                if input_grad.shape != parent.value.shape or input_grad.dtype != parent.value.dtype:
                    input_grad = unbroadcast(input_grad, parent.value)
                total = gradients[parent]
                if total is None:
                    gradients[parent] = input_grad
                elif isinstance(input_grad, DeferredGradient):  # it must be the left operand
                    gradients[parent] = input_grad + total
                else:
                    gradients[parent] = total + input_grad


def unbroadcast(g: Value, value: Array) -> Value:
    """`g` in the shape and dtype of `value`. The gradients of an element's broadcast copies are summed."""
    if g.ndim > value.ndim and g.shape[1:] == value.shape:  # (m, n) -> (n,): samples in rows
        g = reduce_sum(g, axes=(0,), keepdims=False)
    elif g.shape != value.shape:  # any other case, such as (n, m) -> (n, 1): samples in columns
        padded_shape = (1,) * (g.ndim - value.ndim) + value.shape
        repeated_axes = tuple([axis for axis, length in enumerate(g.shape) if length != padded_shape[axis]])
        g = reshape(reduce_sum(g, axes=repeated_axes), shape=value.shape)
    return g if g.dtype == value.dtype else cast(g, dtype=value.dtype)
