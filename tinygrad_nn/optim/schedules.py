"""Learning rates as functions of the step, counted from 0. They are partials, so that they can be pickled."""

import math
from collections.abc import Callable
from functools import partial

from .parameter_groups import LearningRate


def _validate_step_count(name: str, step_count: int) -> int:
    if not step_count >= 1:
        raise ValueError(f"{name} counts steps, so it must be >= 1, got {step_count}.")
    return step_count


def _compute_step_lr(lr: float, step_size: int, gamma: float, step: int) -> float:
    return lr * gamma ** (step // step_size)


def _compute_cosine_lr(lr: float, total_steps: int, min_lr: float, step: int) -> float:
    return min_lr + (lr - min_lr) * (1 + math.cos(math.pi * min(step / total_steps, 1))) / 2


def _compute_warmup_lr(lr: LearningRate, warmup_steps: int, step: int) -> float:
    return min((step + 1) / warmup_steps, 1) * (lr(max(step - warmup_steps, 0)) if callable(lr) else lr)


def step_schedule(lr: float, step_size: int, gamma: float = 0.1) -> Callable[[int], float]:
    """lr · gamma^⌊step / step_size⌋.

    >>> [step_schedule(1.0, 2, gamma=0.5)(step) for step in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    return partial(_compute_step_lr, lr, _validate_step_count("step_size", step_size), gamma)


def cosine_schedule(lr: float, total_steps: int, min_lr: float = 0.0) -> Callable[[int], float]:
    """min_lr + (lr - min_lr) · (1 + cos(π · step / total_steps)) / 2, and min_lr after that.

    >>> [cosine_schedule(1.0, 2)(step) for step in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """
    return partial(_compute_cosine_lr, lr, _validate_step_count("total_steps", total_steps), min_lr)


def warmup_schedule(lr: LearningRate, warmup_steps: int) -> Callable[[int], float]:
    """lr · (step + 1) / warmup_steps, and then `lr`: a number, or a schedule that starts at that point.

    >>> [warmup_schedule(cosine_schedule(1.0, 2), 2)(step) for step in range(5)]
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    return partial(_compute_warmup_lr, lr, _validate_step_count("warmup_steps", warmup_steps))
