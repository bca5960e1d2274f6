"""The objective that `train` minimises, and one optimisation step."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..autograd.backward import make_unit_gradient
from ..autograd.context import override_context
from ..autograd.core import Tensor, Value
from ..autograd.state import peek_value
from ..autograd.tensor_util import compute_leaf_gradients
from ..autograd.transactions import transaction
from ..ir.base_tracer import call_unmonitored
from ..nn.tables import densify_targets
from ..optim import Optimizer


class Objective:
    """The execution monitor checks `step` like user code, so a side effect there prevents compilation."""

    unguarded_attributes = opaque_attributes = ("_unchecked_steps",)

    def __init__(
        self, model: Callable[..., Any], loss: Callable[..., Any] | None, optimizer: Optimizer
    ) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.input_count = 1  # the number of tables in a batch that are model inputs
        self.mean_weight: Tensor | None = None  # over all samples, if the loss is built in and weighted
        self._unchecked_steps = [
            int(peek_value(optimizer.counter))
        ]  # the run's first step, until `_check_coverage` removes it

    def step(self, *batch: Value) -> Any:
        """Run the forward pass, the backward pass and the update as one transaction. Returns the cost."""
        optimizer = self.optimizer
        with transaction():
            with override_context(grad_enabled=True, differentiating=True):
                cost = self._compute_cost(batch)
            gradients = compute_leaf_gradients(cost, make_unit_gradient(cost, "train"), keep_sparse=True)
            params = set(optimizer.params)
            if not gradients or not params.issuperset(gradients):
                call_unmonitored(self._check_coverage, gradients)
            if not params.isdisjoint(gradients):  # a callback may have frozen every parameter
                try:
                    for param in optimizer.params:
                        param.grad = gradients.get(param)
                    optimizer.step()
                finally:
                    optimizer.zero_grad()
        return cost.item()

    def _compute_cost(self, batch: tuple[Value, ...]) -> Any:
        if self.loss is None:
            return self.model(*batch)
        output, targets = self.model(*batch[: self.input_count]), densify_targets(batch[self.input_count :])
        if self.mean_weight is None:
            return self.loss(output, *targets)
        return self.loss(output, *targets, mean_weight=self.mean_weight)

    def reset_coverage_check(self) -> None:
        self._unchecked_steps[:] = [int(peek_value(self.optimizer.counter))]

    def _check_coverage(self, gradients: Mapping[Tensor, Value]) -> None:
        """At a run's first step, report that the optimiser lacks some or all parameters in `gradients`."""
        if not self._unchecked_steps or self._unchecked_steps.pop() != peek_value(self.optimizer.counter):
            return
        params = set(self.optimizer.params)
        if params.isdisjoint(gradients):
            raise ValueError(
                "the loss depends on none of the optimiser's parameters. Build the optimiser from this "
                "model's parameters(), and check for freeze(), .detach() and no_grad()."
            )
        if missing := [f"{t.name or 'a tensor'} of shape {t.shape}" for t in gradients if t not in params]:
            warnings.warn(
                f"the loss depends on trainable tensors that the optimiser lacks: {', '.join(missing)}. "
                "Add them to the optimiser, or freeze them.",
                stacklevel=2,
            )
