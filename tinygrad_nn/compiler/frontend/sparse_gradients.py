"""A row-sparse `.grad` that a compiled call leaves behind."""

from ...autograd.core import Tensor, Value
from ...autograd.state import peek_value
from ...ops.structural import RowGradient


class BufferedRowGradient(RowGradient):
    """Its index vector and its rows are the state tensors `parts`, which each call overwrites."""

    def __init__(self, parts: list[Tensor], like: Tensor) -> None:
        self.parts, self.shape, self.dtype = parts, like.shape, like.dtype

    @property
    def terms(self) -> list[tuple[Value, Value]]:  # type: ignore[override]
        index, rows = (peek_value(part).copy() for part in self.parts)
        return [(index, rows)]
