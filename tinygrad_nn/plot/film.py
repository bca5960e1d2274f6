"""An animation of a classifier's decision boundary during training."""

import base64
from collections.abc import Iterator
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from ..autograd.arrays import Array
from ..nn.argument_validation import require_sizes
from ..training import History
from .boundary import DecisionGrid
from .learning_curves import history

_RESOLUTION = 100
_DPI = 80
_FRAME_MILLISECONDS, _LAST_FRAME_MILLISECONDS = 120, 2000
_PALETTE_SIZE = 128


class Film:
    """A callback for `train` that records the decision boundary beside the loss.

    `model`, `X`, `y` and `classes` are as in `decision_boundary`. The film starts with the model as it is
    now, and ends with the model as it is when the film is shown. However long the run, it keeps at most
    `frames` images, evenly spaced. `save` writes a GIF, and a notebook plays the film that ends a cell.

    >>> from tinygrad_nn import SGD, BCELoss, Dense, sigmoid, train
    >>> model, X, y = Dense(2, 1, sigmoid), [[0.0, 0.0], [1.0, 1.0]], [0, 1]
    >>> film = Film(model, X, y, frames=5)
    >>> _ = train(model, BCELoss(), (X, y), SGD(model.parameters()), epochs=30, callbacks=[film])
    >>> film
    Film(epochs=30, frames=5)
    """

    def __init__(self, model: Any, X: Any, y: Any = None, *, classes: Any = None, frames: int = 40) -> None:
        require_sizes("Film", 2, frames=frames)
        self._model, self._most = model, frames  # released pickles fix these attributes' names
        self._plane = DecisionGrid(X, y, classes, _RESOLUTION)
        self._pictures = {0: self._render_regions()}  # by epoch
        self._runs: list[History] = []
        self._epoch, self._spacing = 0, 1

    def __call__(self, run: History) -> None:
        if not self._runs or self._runs[-1] is not run:
            self._runs.append(run)  # a further call of `train` continues the same film
        self._epoch += 1
        if self._epoch % self._spacing == 0:
            self._pictures[self._epoch] = self._render_regions()
        if len(self._pictures) >= self._most:  # one frame is reserved for the final model
            self._spacing *= 2
            self._pictures = {
                epoch: image for epoch, image in self._pictures.items() if epoch % self._spacing == 0
            }

    def __len__(self) -> int:
        return len(self._pictures.keys() | {self._epoch})

    def __repr__(self) -> str:
        return f"Film(epochs={self._epoch}, frames={len(self)})"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the film as a GIF."""
        if Path(path).suffix.lower() != ".gif":
            raise ValueError(f"Film.save writes a GIF: path must end in .gif, got {str(path)!r}.")
        Path(path).write_bytes(self._encode_gif())

    def _repr_html_(self) -> str | None:
        if not self._epoch:
            return None  # the notebook then shows the plain text
        encoded = base64.b64encode(self._encode_gif()).decode("ascii")
        return f'<img src="data:image/gif;base64,{encoded}" alt="A decision boundary, epoch by epoch">'

    def _render_regions(self) -> Array:
        return np.asarray(np.round(255 * self._plane.compute_shading(self._model).image), np.uint8)

    def _encode_gif(self) -> bytes:
        if not self._epoch:
            raise ValueError("the film is empty. Pass it to train first, as callbacks=[film].")
        frames = list(self._iter_frames())
        # One palette without dithering keeps static regions from flickering, and the file small.
        samples = np.concatenate([frames[0], frames[len(frames) // 2], frames[-1]])
        palette = Image.fromarray(samples).quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE)
        first, *rest = [
            Image.fromarray(x).quantize(palette=palette, dither=Image.Dither.NONE) for x in frames
        ]
        durations = [_FRAME_MILLISECONDS] * len(rest) + [_LAST_FRAME_MILLISECONDS]
        first.save(file := BytesIO(), "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        return file.getvalue()

    def _iter_frames(self) -> Iterator[Array]:
        figure = Figure((8, 3.4), _DPI, layout="constrained")
        canvas: Any = FigureCanvasAgg(figure)
        left, right = figure.subplots(1, 2)
        self._plane.draw(left, self._plane.compute_shading(self._model))
        losses = [loss for run in self._runs for loss in run.epoch_loss]
        # A run without validation leaves a gap, so that later ones are drawn at the right epochs.
        validation_losses = [
            loss for run in self._runs for loss in (run.val_loss or [np.nan] * len(run.epoch_loss))
        ]
        history(
            History(
                epoch_loss=losses, val_loss=validation_losses if np.isfinite(validation_losses).any() else []
            ),
            ax=right,
        )
        curves = {line: np.asarray(line.get_xydata()) for line in right.lines}
        left.set_title("epoch 0")
        canvas.draw()
        figure.set_layout_engine("none")
        for ax in left, right:
            if legend_artist := ax.get_legend():  # loc="best" would move the legend between frames
                legend_artist.set_loc("upper right")
        for epoch, image in (self._pictures | {self._epoch: self._render_regions()}).items():
            left.images[0].set_data(image)
            left.set_title(f"epoch {epoch:,}")
            for line, points in curves.items():
                line.set_data(*points[points[:, 0] <= epoch].T)
            canvas.draw()
            yield np.array(canvas.buffer_rgba())[..., :3]
