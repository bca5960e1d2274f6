"""Optimisers and learning rate schedules."""

from .algorithms import SGD, Adam, AdamW
from .optimizer import Optimizer
from .schedules import cosine_schedule, step_schedule, warmup_schedule

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "cosine_schedule", "step_schedule", "warmup_schedule"]
