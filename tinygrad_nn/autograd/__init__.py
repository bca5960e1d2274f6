"""Reverse-mode automatic differentiation over NumPy. Read core.py first."""

from .checks import require
from .context import no_grad
from .core import Tensor

__all__ = ["Tensor", "no_grad", "require"]
