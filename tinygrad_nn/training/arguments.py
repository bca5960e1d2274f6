"""Validation and normalisation of the arguments of `train`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..nn.formatting import get_display_name
from ..nn.losses import Loss
from ..optim import Optimizer


def as_function_list(functions: Any) -> list[Any]:
    return [functions] if callable(functions) else list(functions)


def name_metrics(metrics: Any) -> dict[str, Callable[..., Any]]:
    is_mapping = isinstance(metrics, Mapping)
    functions = list(metrics.values()) if is_mapping else as_function_list(metrics)
    if not all(map(callable, functions)):
        raise TypeError(f"train: metrics must be functions, such as metrics=[accuracy], got {metrics!r}.")
    named = dict(metrics) if is_mapping else {get_display_name(metric): metric for metric in functions}
    if len(named) < len(functions):
        raise ValueError("train: two metrics have the same name. Pass a dict that names each one.")
    return named


def check_positional_arguments(model: Any, loss: Any, optimizer: Any) -> None:
    if isinstance(model, type):
        name = model.__name__
        raise TypeError(f"train: model is the class {name}. Pass an instance: {name}(...).")
    if isinstance(loss, type):
        raise TypeError(f"train: loss is the class {loss.__name__}. Pass an instance: {loss.__name__}().")
    if isinstance(loss, Loss) and loss.reduction == "none":
        raise ValueError(
            f"train: {loss} has reduction='none', but a step minimises one number. Use 'mean' or 'sum', or "
            "pass a function that reduces the terms."
        )
    if not callable(model) or not (loss is None or callable(loss)) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "the argument order is train(model, loss, (X, y), optimizer), with an optimizer such as "
            "SGD(model.parameters())."
        )


def check_stream(data: Any, epochs: int, batch_size: int | None, validation: Any, has_metrics: bool) -> None:
    """Check `data` that is not a tuple of arrays, and so must be an iterable of batches."""
    if (
        not isinstance(data, Iterable)
        or hasattr(data, "shape")
        or (isinstance(data, list) and data and hasattr(data[0], "shape"))
    ):
        raise TypeError(
            "train: data must be a tuple of arrays, such as (X, y) or (X,), or an iterable of such tuples."
        )
    if batch_size is not None or not (validation is None or isinstance(validation, tuple)):
        raise ValueError(
            "train: batch_size and a validation fraction need data to be a tuple of arrays. "
            "The items of an iterable are already batches."
        )
    if isinstance(data, Iterator) and (epochs > 1 or (has_metrics and validation is None)):
        raise ValueError(
            "train: data is an iterator, which is exhausted after one pass, but several epochs or metrics "
            "need more passes. Pass a list, or an object whose __iter__ restarts."
        )
