"""Shared by all plots: axes, colours, legends and literal text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text

from ..autograd.arrays import Array
from .text import format_label

# Without these, a class called "$5 to $10" would be typeset as a formula.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
DIVERGING_COLORMAP = colormaps[
    "RdBu_r"
]  # from blue for negative values, through white, to red for positive ones


def get_or_create_axes(ax: Axes | None, figure_size: tuple[float, float] = (5, 4)) -> Axes:
    if ax is None:
        return plt.subplots(figsize=figure_size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes or None, got {type(ax).__name__}.")
    return ax


def create_page_axes(ax: Axes | None, width: float, height: float, units_per_inch: float) -> Axes:
    """Axes without ticks or a frame, with an equal aspect ratio and an inverted y axis."""
    units_per_inch = max(units_per_inch, width / 80, height / 50)
    ax = get_or_create_axes(ax, (width / units_per_inch + 0.1, height / units_per_inch + 0.1))
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    ax.set_axis_off()
    return ax


def get_palette(count: int) -> Array:
    """One RGBA row for each of `count` categories."""
    return np.asarray(
        colormaps["tab10"](np.arange(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))
    )


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    # The labels are set afterwards, as matplotlib would drop one that starts with an underscore.
    legend_artist = ax.legend(handles, [" "] * len(labels), fontsize="small", ncols=1 + len(labels) // 13)
    for text, label in zip(legend_artist.get_texts(), labels, strict=True):
        text.set(text=format_label(label), **LITERAL_TEXT)


class FittedText(Text):
    """Text whose size is in data units, so that it stays inside its box on axes of any size."""

    def __init__(
        self, x: float, y: float, text: str, font_height: float, max_width: float = 1, **style: Any
    ) -> None:
        super().__init__(x, y, text, ha="center", va="center", in_layout=False, **LITERAL_TEXT, **style)
        self.font_height, self.max_width = font_height, max_width

    def draw(self, renderer: RendererBase) -> None:
        start, end = self.get_transform().transform([(0, 0), (1, 0)])[:, 0]
        pixels = abs(end - start)
        points = self.font_height * pixels / renderer.points_to_pixels(1)
        self.set_fontsize(max(points, 1))
        # Glyphs are snapped to whole pixels, so a small font can be much wider than its size suggests.
        while points > 1 and self.get_window_extent(renderer).width > self.max_width * pixels:
            points *= 0.9
            self.set_fontsize(max(points, 1))
        super().draw(renderer)
