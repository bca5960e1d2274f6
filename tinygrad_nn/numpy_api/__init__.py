"""NumPy's functions for Tensors, composed from the primitives. Importing a module registers its functions."""

from . import (
    calculus,
    indexing,
    linalg,
    math,
    products,
    reductions,
    shapes,
    signal,
    special,
    statistics,
    updates,
)

__all__ = [
    "calculus",
    "indexing",
    "linalg",
    "math",
    "products",
    "reductions",
    "shapes",
    "signal",
    "special",
    "statistics",
    "updates",
]
