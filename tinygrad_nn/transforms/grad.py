"""Derivatives of functions: `gradient`, `grad` and `value_and_grad`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.backward import make_unit_gradient, require_finite_cost, require_not_nested
from ..autograd.context import context, override_context
from ..autograd.core import Node, Tensor, Value, as_tensor, backpropagate, topological_sort, wrap
from ..autograd.migration_hints import SCALED_PARAMETER_HINT, make_keyword_error
from ..autograd.tensor_util import compute_leaf_gradients, identity, is_leaf
from ..autograd.transactions import transaction
from ..autograd.tree_util import tree_leaves, tree_map, tree_unflatten
from .arguments import as_leaf_tensor, is_argument_leaf
from .batching import ExampleNode


def as_parameter_list(params: Tensor | Iterable[Tensor], caller: str) -> list[Tensor]:
    """`params` without duplicates, after checking that each item is a parameter."""
    parameters = [params] if isinstance(params, Tensor) or not isinstance(params, Iterable) else list(params)
    for param in parameters:
        if not isinstance(param, Tensor):
            raise TypeError(
                f"{caller}: params must be Tensors, got {type(param).__name__}. "
                "Pass model.parameters(), or a list of Tensor(..., requires_grad=True)."
            )
        if not param.is_parameter:
            raise ValueError(
                f"{caller} got a tensor of shape {param.shape} that is not a parameter: it is a constant or "
                "was computed from others. "
                + (
                    SCALED_PARAMETER_HINT
                    if param.requires_grad
                    else "Create it with Tensor(values, requires_grad=True)."
                )
            )
    return list(dict.fromkeys(parameters))


def gradient(cost: Callable[[], Tensor], params: Tensor | Iterable[Tensor]) -> dict[Tensor, Array]:
    """d cost() / d p as an array for each p in `params`, keyed by the parameter. `.grad` is untouched.

    >>> W = Tensor([1.0, 2.0], requires_grad=True)
    >>> gradient(lambda: np.sum(W**2), [W])[W]
    array([2., 4.])
    """
    require_not_nested("gradient()")
    if not callable(cost):
        raise TypeError("gradient(): cost must be a function, as in gradient(lambda: cost(x, y), params).")
    _, gradients = compute_value_and_gradient(cost, as_parameter_list(params, "gradient()"), "gradient()")
    for param in gradients:
        if param.pre_update_hook:
            param.pre_update_hook.has_gradient = True
    return gradients


def compute_value_and_gradient(
    cost: Callable[[], Tensor], params: list[Tensor], caller: str
) -> tuple[Tensor, dict[Tensor, Array]]:
    """`cost()`, and the result of `gradient`."""
    with override_context(grad_enabled=True, differentiating=True):
        value = cost()
    up_to_date: set[Tensor] = set()
    gradients = compute_leaf_gradients(value, make_unit_gradient(value, caller), up_to_date)
    if any(p in gradients and p not in up_to_date for p in params):
        raise RuntimeError(
            "the cost was computed from values that a parameter no longer has, so its gradient is out of "
            f"date. Compute the whole forward pass inside the function that {caller} is given."
        )
    if params and not any(p in gradients for p in params):
        raise ValueError(
            "the cost depends on none of these parameters. Compute it from them, without .data, .detach() "
            "or no_grad(), and check that they are not frozen."
        )
    return value, {
        p: _as_array(gradients[p]) if p in gradients else np.zeros(p.shape, p.dtype) for p in params
    }


def _as_array(g: Value) -> Value:
    """Inside `vmap`, a gradient that differs from one example to the next has to stay a Tensor."""
    return g.numpy() if isinstance(g, Tensor) and not isinstance(g.node, ExampleNode) else g


class DifferentiatedCall:
    """One call of `f`, in which the arguments that `argnums` selects are variables."""

    def __init__(
        self,
        f: Callable[..., Any],
        argnums: int | tuple[int, ...],
        args: Any,
        kwargs: Any,
        has_aux: bool = False,
    ) -> None:
        is_single = not isinstance(argnums, Iterable)
        positions = np.ravel(argnums).tolist()
        if not positions or not all(k in range(-len(args), len(args)) for k in positions):
            raise TypeError(
                f"argnums={argnums} is out of range for {len(args)} positional arguments. "
                "Pass the arguments to differentiate by position, not by keyword."
            )
        positions = [k % len(args) for k in positions]
        args = list(args)
        with override_context(grad_enabled=True, differentiating=True), transaction() as journal:
            for position in dict.fromkeys(positions):
                args[position] = tree_map(_make_variable, args[position], is_argument_leaf)
            selected = tuple([args[position] for position in positions])
            self.template = tree_map(lambda x: x.node, selected[0] if is_single else selected)
            self.variables = tree_leaves(self.template)
            if not self.variables:
                raise TypeError(f"the argument at argnums={argnums} holds no number or array.")
            self.result = f(*args, **kwargs)
            if has_aux:
                self.result, self._aux = _split_aux(self.result)
            if any(p.is_parameter and p.node is not original for p, original in journal.items()):
                self._require_all_reached()

    def _require_all_reached(self) -> None:
        results = [x for x in tree_leaves(self.result) if isinstance(x, Tensor)]
        if not {node for x in results for node in topological_sort(x.node)}.issuperset(self.variables):
            raise RuntimeError(
                "the function changed a parameter and did not compute with its argument, so the derivative "
                "would be zero. To differentiate a model's output in other weights, use functional_call."
            )

    def unflatten(self, derivatives: list[Tensor]) -> Any:
        """One derivative for each variable, in the pytree structure of the arguments."""
        return tree_unflatten(self.template, derivatives)

    def get_aux(self) -> Any:
        """The auxiliary data. Its Tensors keep their graph only for a parameter or an outer derivative."""
        return tree_map(
            lambda x: Linearisation(x, self.variables).get_value() if isinstance(x, Tensor) else x, self._aux
        )


def _split_aux(result: Any) -> tuple[Any, Any]:
    is_sequence = isinstance(result, tuple | list)
    if not is_sequence or len(result) != 2:
        actual = type(result).__name__ + (f" of length {len(result)}" if is_sequence else "")
        raise TypeError(f"with has_aux=True, f must return a pair (output, aux), got {actual}.")
    return result[0], result[1]


def _make_variable(argument: Value) -> Tensor:
    """A new node for each call, which prevents perturbation confusion between nested derivatives."""
    hint = "For a model's parameters, use gradient(lambda: cost, model.parameters()) or functional_call."
    tensor = as_leaf_tensor(argument, "differentiation", hint)
    tensor = identity.apply((tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64),), {})
    tensor.node.requires_grad = True
    return tensor


class Linearisation:
    """The subgraph of the computation graph that lies on paths from `variables` to `output`."""

    def __init__(self, output: Tensor, variables: list[Node]) -> None:
        if not isinstance(output, Tensor):
            make_unit_gradient(output, "a function that is differentiated")
        self.output, self.variables = output, variables
        start = min(node.sequence_number for node in variables)
        ancestors = topological_sort(output.node, since=start)
        on_path = set(variables)
        for node in reversed(ancestors):
            if not on_path.isdisjoint(node.inputs):
                on_path.add(node)
        self.nodes = [node for node in ancestors if node in on_path]
        # The results stay in the graph only if a parameter or an outer call could ask for their derivative.
        self.keep_graph = context.grad_enabled and any(
            node.requires_grad and (is_leaf(node) or node.sequence_number < start) for node in ancestors
        )

    def get_value(self) -> Tensor:
        return self.output if self.keep_graph else self.output.detach()

    def compute_vjp(self, upstream: Value, create_graph: bool = False) -> list[Tensor]:
        """The gradient of each variable, given `upstream`, the gradient of `output`."""
        gradients: dict[Node, Value] = dict.fromkeys(self.variables)
        with override_context(grad_enabled=self.keep_graph or create_graph):
            if self.nodes:
                for node, g in backpropagate(self.nodes, as_tensor(upstream)):
                    if node in gradients:
                        gradients[node] = g
            results = [
                np.zeros_like(x.value) if gradients[x] is None else gradients[x] for x in self.variables
            ]
            # A VJP may return one Tensor for two inputs, so each variable gets a new Tensor.
            return [
                identity(as_tensor(g)) if context.grad_enabled else wrap(as_tensor(g).node) for g in results
            ]


def value_and_grad(
    f: Callable[..., Any],
    argnums: int | tuple[int, ...] = 0,
    has_aux: bool = False,
    *,
    check_finite: bool = True,
) -> Callable[..., Any]:
    """The function x ↦ (f(x), df/dx), for an `f` that returns one number. See `grad`.

    With `has_aux`, `f` returns (value, aux), and the result is ((value, aux), df/dx).

    >>> value_and_grad(lambda x: x**3)(2.0)
    (Tensor(8.), Tensor(12.))
    """
    if not callable(f):
        raise TypeError(
            f"grad(): f must be a function, got {type(f).__name__}. Write grad(f)(x), not grad(y, x)."
        )

    def compute_value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = DifferentiatedCall(f, argnums, args, kwargs, has_aux)
        linearisation = Linearisation(call.result, call.variables)
        upstream = make_unit_gradient(call.result, "grad()")
        if check_finite:
            require_finite_cost(call.result)
        value, gradients = linearisation.get_value(), call.unflatten(linearisation.compute_vjp(upstream))
        return ((value, call.get_aux()) if has_aux else value), gradients

    return compute_value_and_grad


def grad(
    f: Callable[..., Any],
    argnums: int | tuple[int, ...] = 0,
    has_aux: bool = False,
    *,
    check_finite: bool = True,
    **unsupported: Any,
) -> Callable[..., Any]:
    """The function x ↦ df/dx, for an `f` that returns one number.

    `argnums` selects the argument, or a tuple of them. The result is a Tensor that can be differentiated
    again, for x or for the parameters that `f` closes over. A tuple, list or dict of arrays gives one
    of Tensors.

    With `has_aux`, `f` returns (value, aux), and the result is (df/dx, aux). A value that is NaN or
    infinite raises `FloatingPointError`, unless `check_finite` is false.

    >>> grad(grad(lambda x: x**3))(2.0)
    Tensor(12.)
    >>> grad(lambda p: p["a"] * p["b"])({"a": 2.0, "b": 3.0})
    {'a': Tensor(3.), 'b': Tensor(2.)}
    """
    if unsupported:
        raise make_keyword_error("grad()", unsupported)
    compute_value_and_grad = value_and_grad(f, argnums, has_aux, check_finite=check_finite)

    def compute_grad(*args: Any, **kwargs: Any) -> Any:
        value, gradients = compute_value_and_grad(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return compute_grad
