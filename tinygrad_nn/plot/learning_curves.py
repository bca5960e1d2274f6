"""Learning curves: the loss or a metric of training runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..autograd.arrays import Array
from ..autograd.core import Tensor
from ..training.history import History, has_diverged
from .canvas import LITERAL_TEXT, add_legend, get_or_create_axes, get_palette
from .text import format_label

type Run = History | Sequence[float]

_MAX_PLOTTED_VALUE = 1e100  # matplotlib's own arithmetic overflows near the largest float
_MAX_MARKER_COUNT = 20


class _Curve(NamedTuple):
    x: Array
    y: Array  # NaN where the value was too large to draw, or not finite


def history(run: Run | Mapping[Any, Run], metric: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the loss, or the named `metric`, by epoch, on the training and the validation data.

    A run of one epoch, or a plain list of losses from a loop of your own, is drawn by step. A dict of runs
    gives each a colour, with validation dashed. A loss that diverged gets a log scale and ends in a cross.

    >>> ax = history({"slow": [0.9, 0.8, 0.7], "fast": [0.9, 1e9, float("inf")]})
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['slow', 'fast (diverged)']
    """
    is_comparison = isinstance(run, Mapping)
    named_runs = run.items() if isinstance(run, Mapping) else [("training", run)]
    names, runs = [str(name) for name, _ in named_runs], [_as_history(item) for _, item in named_runs]
    if not any(item.loss or item.epoch_loss or item.metrics or item.val_metrics for item in runs):
        raise ValueError("the history is empty. Train for at least one epoch.")
    by_step = metric is None and any(len(item.epoch_loss) < 2 and item.loss for item in runs)
    curves = [
        _get_loss_curves(item, by_step) if metric is None else _get_metric_curves(item, metric)
        for item in runs
    ]
    if not any(len(curve.x) for pair in curves for curve in pair) and metric is not None:
        measured = sorted({name for item in runs for name in item.metrics | item.val_metrics})
        raise ValueError(
            f"this run measured {measured or 'no metrics'}, not {metric!r}. "
            "Pass the function to train in metrics=, or leave the name out to draw the loss."
        )
    diverged = [metric is None and has_diverged(item.loss or item.epoch_loss) for item in runs]
    names = [
        f"{name} (diverged)" if is_diverged else name
        for name, is_diverged in zip(names, diverged, strict=True)
    ]

    ax, handles = get_or_create_axes(ax), []
    for (training, validation), color in zip(curves, get_palette(len(runs)), strict=True):
        style: dict[str, Any] = {"color": color} if is_comparison else {}
        handles.append(_draw_curve(ax, training, label="training", **style))
        if len(validation.x):
            validation_line = _draw_curve(
                ax, validation, label="validation", linestyle="--" if is_comparison else "-", **style
            )
    if any(diverged):
        _show_divergence(ax, [training for training, _ in curves], diverged, handles)
    if any(len(validation.x) for _, validation in curves):
        handles.append(Line2D([], [], color="0.3", linestyle="--") if is_comparison else validation_line)
        names.append("validation")
    if is_comparison or len(names) > 1 or any(diverged):
        shown = [index for index in range(len(names)) if is_comparison or index or len(curves[0][0].x)]
        add_legend(ax, [handles[index] for index in shown], [names[index] for index in shown])
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.set_xlabel("step" if by_step else "epoch")
    ax.set_ylabel(format_label(metric or "loss"), **LITERAL_TEXT)
    return ax


def _as_history(run: Any) -> History:
    if isinstance(run, History):
        return run
    try:
        return History(loss=[x.item() if isinstance(x, Tensor | np.ndarray) else float(x) for x in run])
    except TypeError, ValueError:
        raise TypeError(
            "history needs a History or a list of losses. For several runs, pass a dict that names them, "
            'such as {"SGD": first, "Adam": second}.'
        ) from None


def _make_curve(values: Sequence[float], spacing: float = 1) -> _Curve:
    y = np.array(values, float)
    y = np.where(abs(y) < _MAX_PLOTTED_VALUE, y, np.nan)
    return _Curve(spacing * np.arange(1, len(y) + 1), y)


def _get_metric_curves(run: History, metric: str) -> tuple[_Curve, _Curve]:
    return _make_curve(run.metrics.get(metric, [])), _make_curve(run.val_metrics.get(metric, []))


def _get_loss_curves(run: History, by_step: bool) -> tuple[_Curve, _Curve]:
    if by_step and run.loss:
        return _make_curve(run.loss), _make_curve(run.val_loss, len(run.loss) / max(len(run.epoch_loss), 1))
    losses = list(run.epoch_loss)
    if has_diverged(run.loss) and not has_diverged(run.loss[:1] + losses):
        losses.append(run.loss[-1])  # the run diverged during an unfinished epoch
    return _make_curve(losses), _make_curve(run.val_loss)


def _draw_curve(ax: Axes, curve: _Curve, **style: Any) -> Line2D:
    return ax.plot(*curve, marker="o" if len(curve.x) <= _MAX_MARKER_COUNT else "", ms=4, **style)[0]


def _show_divergence(ax: Axes, curves: list[_Curve], diverged: list[bool], lines: list[Line2D]) -> None:
    """Set a log scale that fits the other runs, and draw a cross where each diverged run leaves it."""
    values = np.concatenate([line.get_ydata() for line in ax.lines], dtype=float)
    values = values[np.isfinite(values)]
    if len(values) and values.min() >= 0 < values.max():
        ax.set_yscale("log")
    converged_losses = [
        y
        for curve, is_diverged in zip(curves, diverged, strict=True)
        if not is_diverged
        for y in curve.y
        if y > 0
    ]
    top = 10 * max(converged_losses, default=np.inf)
    if converged_losses and ax.get_yscale() == "log":
        ax.set_ylim(values[values > 0].min() / 1.5, top)
    for curve, is_diverged, line in zip(curves, diverged, lines, strict=True):
        if is_diverged and len(finite := np.flatnonzero(np.isfinite(curve.y))):
            last = min([*np.flatnonzero(curve.y > top), finite[-1]])
            marker_position = curve.x[last], min(curve.y[last], top)
            ax.plot(*marker_position, "X", color=line.get_color(), ms=9, clip_on=False, in_layout=False)
