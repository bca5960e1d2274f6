"""A grid of images, each with its predicted class."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from ..autograd.arrays import Array
from ..nn.argument_validation import require_sizes
from ..nn.tables import as_table
from .canvas import DIVERGING_COLORMAP, FittedText, create_page_axes
from .class_labels import encode_classes, require_equal_lengths, to_array

_COLORBAR_HEIGHT = 0.4


def image_grid(
    images: Any,
    predictions: Any = None,
    labels: Any = None,
    *,
    classes: Any = None,
    columns: int = 8,
    limit: int = 32,
    signed: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Show the first `limit` images over their predicted class. A mistake is red, over the true class.

    Images are (n, height, width), have 1 or 3 channels before or after those, or are flattened squares.
    `signed` images, such as weights and gradients, are red above 0 and blue below it. By default they are
    those that have a negative value.

    >>> ax = image_grid(np.ones((2, 64)), [3, 5], [3, 8])
    >>> [text.get_text() for text in ax.texts]
    ['3', '5', 'true: 8']
    """
    require_sizes("image_grid", columns=columns, limit=limit)
    images = to_array(images)
    shown = _to_channels_last(as_table(images[:limit], "images").astype(float))
    signed = bool(shown.min() < 0) if signed is None else signed
    high = abs(shown).max() if signed else shown.max()
    low = -high if signed else min(shown.min(), 0)
    shown = (shown - low) / (high - low) if high > low else np.full_like(shown, 0.5 if signed else 0)
    predicted, actual, names = encode_classes(predictions, labels, classes)
    require_equal_lengths(images=images, predictions=predicted, labels=actual)
    captions = [
        [
            names[class_index]
            for class_index in dict.fromkeys(part[index] for part in (predicted, actual) if part is not None)
        ]
        for index in range(len(shown))
    ]
    captions = [caption[:1] + [f"true: {name}" for name in caption[1:]] for caption in captions]
    font_height = min(0.2, 1.7 / max((len(line) for caption in captions for line in caption), default=1))

    columns, height = min(columns, len(shown)), shown.shape[1] / shown.shape[2]
    cell_width, cell_height = 1.15, height + 0.15 + 1.25 * font_height * max(map(len, captions))
    width, grid_height = columns * cell_width, math.ceil(len(shown) / columns) * cell_height
    has_colorbar = signed and shown.ndim == 3
    ax = create_page_axes(
        ax, width, grid_height + (_COLORBAR_HEIGHT if has_colorbar else 0), units_per_inch=1.4
    )
    for index, (image, caption) in enumerate(zip(shown, captions, strict=True)):
        left, top = index % columns * cell_width + 0.075, index // columns * cell_height + 0.05
        extent = (left, left + 1, top + height, top)
        ax.imshow(
            image,
            cmap=DIVERGING_COLORMAP if signed else "gray_r",
            vmin=0,
            vmax=1,
            extent=extent,
            origin="upper",
        )
        if signed:  # where most values are 0, nothing else shows where an image ends
            ax.add_artist(Rectangle((left, top), 1, height, fill=False, edgecolor="0.7", linewidth=0.5))
        style: dict[str, Any] = {"color": "tab:red"} if len(caption) > 1 else {}
        for row, line in enumerate(caption):
            ax.add_artist(
                FittedText(
                    left + 0.5, top + height + 1.25 * font_height * (row + 0.7), line, font_height, **style
                )
            )
    if has_colorbar:
        _draw_colorbar(ax, width, grid_height, high)
    return ax


def _draw_colorbar(ax: Axes, width: float, top: float, max_magnitude: float) -> None:
    """A colour bar under the images, drawn on the same axes so that it takes no space from other axes."""
    half_width = min(0.3 * width, 0.8)
    extent = (width / 2 - half_width, width / 2 + half_width, top + 0.12, top + 0.02)
    ax.imshow([np.linspace(0, 1, 64)], cmap=DIVERGING_COLORMAP, extent=extent)
    for side in -1, 0, 1:
        ax.add_artist(
            FittedText(
                width / 2 + side * half_width, top + 0.25, f"{side * max_magnitude + 0:.2g}", 0.16, half_width
            )
        )


def _to_channels_last(images: Array) -> Array:
    """(n, height, width), with a last axis of 3 for colour."""
    shape = images.shape
    if images.ndim == 2 and math.isqrt(shape[1]) ** 2 == shape[1]:
        images = images.reshape(len(images), *[math.isqrt(shape[1])] * 2)
    elif images.ndim == 4:
        images = np.moveaxis(images, 1, -1) if shape[1] in (1, 3) else images
        images = images[..., 0] if images.shape[-1] == 1 else images
    if images.ndim < 3 or images.shape[3:] not in ((), (3,)) or not images.size:
        raise ValueError(
            f"image_grid: images has shape {shape}. Pass at least one image, as (n, height, width) or "
            "(n, 3, height, width). For the kernels of a convolution, pass weight.reshape(-1, height, width)."
        )
    return images
