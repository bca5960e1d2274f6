"""The compiled code that a call of `train` stores on the optimiser, for the next call to reuse."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from ..compiler import BatchLoop, Jitted
from ..optim import Optimizer
from .evaluation import evaluate_batch, evaluate_batch_loss
from .objective import Objective


class CompiledStepCache:
    """The compiled step and evaluation functions. Their guards detect changes between runs."""

    def __init__(self, objective: Objective, backend: str) -> None:
        self.objective, self.backend = objective, backend
        self.requires_grad_flags = [param.requires_grad for param in objective.optimizer.params]
        self.step_loop = BatchLoop(objective.step, backend)
        evaluation_backend = "numpy" if backend == "numpy" else "auto"
        self.evaluate = Jitted(evaluate_batch, evaluation_backend)
        self.validation_loop = BatchLoop(partial(evaluate_batch_loss, objective), evaluation_backend)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy or pickle of the optimiser has no cache

    def release_resources(self) -> None:
        for loop in (self.step_loop, self.validation_loop):
            loop.stop_workers()
            loop.release_tables()

    def is_reusable(self, objective: Objective, backend: str) -> bool:
        cached = self.objective
        return (
            _is_same_callable(cached.model, objective.model)
            and _is_same_callable(cached.loss, objective.loss)
            and cached.optimizer is objective.optimizer
            and self.backend == backend
            and self.requires_grad_flags == [param.requires_grad for param in cached.optimizer.params]
        )


def _is_same_callable(a: Any, b: Any) -> bool:
    """Bound methods compare by equality, since each evaluation of `model.cost` creates a new one."""
    return a is b or (isinstance(a, MethodType) and a == b)


@contextmanager
def acquire_step_cache(
    model: Callable[..., Any], loss: Callable[..., Any] | None, optimizer: Optimizer, backend: str
) -> Iterator[CompiledStepCache]:
    # Remove the cache during the run, since a callback may call `train` with the same optimiser.
    cache, optimizer._stepper = optimizer._stepper, None
    objective = Objective(model, loss, optimizer)
    if cache is not None and cache.is_reusable(objective, backend):
        cache.objective.reset_coverage_check()
        cache.step_loop.reset_policy()
    else:
        cache = CompiledStepCache(objective, backend)
    # Storing the cache creates a reference cycle, so skip it after a first run, which is often the only one.
    is_continuation = optimizer.steps > 0
    try:
        yield cache
    finally:
        cache.release_resources()
        optimizer._stepper = cache if is_continuation else None
