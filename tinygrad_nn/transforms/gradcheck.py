"""`gradcheck`, which compares automatic derivatives with central finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.arrays import Array
from ..autograd.context import override_context
from ..autograd.core import Tensor, as_tensor, topological_sort, wrap
from ..autograd.state import make_leaf
from ..autograd.tensor_util import compute_leaf_gradients, is_leaf
from ..autograd.transactions import override_nodes, transaction


def gradcheck(
    f: Callable[..., Any], *inputs: Any, eps: float = 1e-5, rtol: float = 1e-6, atol: float = 1e-8
) -> bool:
    """Compare each derivative of `f` with (f(x + eps) - f(x - eps)) / (2 eps), in float64.

    Returns True, or raises AssertionError with the worst entry. Every input is checked, so close over
    labels and indices. A parameter among `inputs` is perturbed in place, so `f` may also reach it through
    a model. Each call of `f` is rolled back. The cost is linear in the input and output sizes.

    >>> gradcheck(lambda a, b: np.tanh(a @ b), [[0.1, 0.2]], [[0.3], [0.4]])
    True
    """
    arrays = [as_tensor(x).read().astype(np.float64) for x in inputs]
    if not any(array.size for array in arrays):
        raise ValueError(
            "gradcheck has nothing to check. Pass the inputs after the function: gradcheck(f, x)."
        )
    leaves: list[Tensor] = []
    for x in inputs:
        in_place = isinstance(x, Tensor) and is_leaf(x.node) and x.dtype.kind == "f"
        leaves.append(x if in_place and x not in set(leaves) else Tensor(0.0, requires_grad=True))
    out = _evaluate_at(f, leaves, arrays)
    _require_float64(out)
    upstream_scale = -2  # an upstream gradient of 1 would not detect a VJP that ignores it
    jacobian_rows = [
        compute_leaf_gradients(out, upstream_scale * np.eye(1, out.size, k).reshape(out.shape))
        for k in range(out.size)
    ]

    def evaluate_perturbed(position: int, index: tuple[int, ...], step: float) -> Array:
        perturbed = list(arrays)
        perturbed[position] = arrays[position].copy()
        perturbed[position][index] += step
        return _evaluate_at(f, leaves, perturbed).read().ravel()

    rounding_error = 4 * np.finfo(float).eps * np.abs(out.read().ravel())
    for position, leaf in enumerate(leaves):
        for index in np.ndindex(arrays[position].shape):
            numerical = (
                evaluate_perturbed(position, index, eps) - evaluate_perturbed(position, index, -eps)
            ) / (2 * eps)
            analytic = np.array(
                [row[leaf][index] / upstream_scale if leaf in row else 0.0 for row in jacobian_rows]
            )
            excess = np.abs(analytic - numerical) - (atol + rtol * np.abs(numerical) + rounding_error / eps)
            if not np.all(excess <= 0):
                worst_index = np.argmax(excess)
                raise AssertionError(
                    f"d output[{worst_index}] / d input {position} at {index}: the rules give "
                    f"{analytic[worst_index]:.10g}, finite differences give {numerical[worst_index]:.10g}."
                )
    if not any(leaf in row for row in jacobian_rows for leaf in leaves) and _ignores_arguments(
        f, len(leaves)
    ):
        raise ValueError(
            "gradcheck has nothing to check: f ignores its inputs. Compute the result from its arguments, "
            "or pass the Tensors that it closes over, such as *model.parameters()."
        )
    return True


def _evaluate_at(f: Callable[..., Any], leaves: list[Tensor], arrays: list[Array]) -> Tensor:
    """`f(*leaves)` while `leaves` hold `arrays`. All state changes, such as dropout's, are rolled back."""
    nodes = {
        leaf: make_leaf(leaf, array, True, leaf.name) for leaf, array in zip(leaves, arrays, strict=True)
    }
    with override_nodes(nodes), transaction(rollback=True), override_context(grad_enabled=True):
        return wrap(as_tensor(f(*leaves)).node)


def _require_float64(out: Tensor) -> None:
    """The rounding error of any narrower intermediate value would exceed a step of `eps`."""
    for node in topological_sort(out.node):
        if node.value.dtype != np.float64 and (node.op or node is out.node):
            raise TypeError(
                f"gradcheck requires float64, but f computed in {node.value.dtype}. "
                "Build layers with dtype=np.float64."
            )


def _ignores_arguments(f: Callable[..., Any], argument_count: int) -> bool:
    """Whether `f` accepts arbitrary objects, unlike a function whose derivative is merely 0."""
    try:
        with transaction(rollback=True):
            f(*[object()] * argument_count)
    except Exception:
        return False
    return True
