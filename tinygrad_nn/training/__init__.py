"""`train` and the epoch loop: batching, validation, early stopping and history."""

from .api import train
from .history import History

__all__ = ["History", "train"]
