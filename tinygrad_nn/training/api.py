"""`train`: validates its arguments, and sets up a `TrainingRun`."""

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from ..autograd.context import get_context_values, override_context
from ..autograd.core import Node, Tensor
from ..nn.argument_validation import require_sizes
from ..nn.module import leave_in_eval
from ..numpy_api.random import Seed, get_generator
from ..optim import Optimizer
from .arguments import as_function_list, check_positional_arguments, check_stream, name_metrics
from .data import BatchStream, ColumnOrder, Dataset
from .history import History
from .modes import TrainingMode, find_trained_modules
from .progress import open_progress_bar
from .run import TrainingRun
from .sampler import BatchSampler
from .step_cache import acquire_step_cache


def train(
    model: Callable[..., Any],
    loss: Callable[..., Any] | None,
    data: tuple[Any, ...] | Iterable[tuple[Any, ...]],
    optimizer: Optimizer,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    validation: tuple[Any, ...] | float | None = None,
    patience: int | None = None,
    metrics: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]] = (),
    callbacks: Iterable[Callable[[History], Any]] = (),
    backend: str = "auto",
    progress: bool | None = None,
    rng: Seed = None,
) -> History:
    """Minimise `loss(model(x), *rest)` over batches `(x, *rest)`, or `model(*batch)` if `loss` is None.

    data: a tuple of arrays with one row per sample, or an iterable of such tuples, which are the batches.
        A tuple instead of `x` gives the model several inputs.
    batch_size: samples per step; None is the full batch.
    validation: a tuple like `data`, or the fraction of each class to hold out.
    patience: stop after this many epochs without a better validation loss, and restore the best state.
    metrics: functions `metric(prediction, y)` of arrays, evaluated in eval mode after each epoch.
    callbacks: functions of the `History`, called after each epoch. One that returns True ends the run.
    backend: "native" compiles the step or raises, "numpy" never compiles, "auto" compiles a long run.
    progress: whether to show a bar; None shows one for long runs in a terminal or a notebook.
    rng: seeds shuffling, which a later call with this optimiser continues, and a model's first split.

    An exception that propagates from the run has the `History` so far as its `.history`.

    >>> from tinygrad_nn import SGD, Dense, MSELoss
    >>> line, x = Dense(1, 1), np.array([[-1.0], [0.0], [1.0]])
    >>> history = train(line, MSELoss(), (x, 2 * x + 1), SGD(line.parameters()), epochs=100)
    >>> line.predict([[3.0]]).round(3)
    array([[7.]], dtype=float32)
    """
    check_positional_arguments(model, loss, optimizer)
    require_sizes("train", 0, epochs=epochs)
    optional_sizes = {"batch_size": batch_size, "patience": patience}
    require_sizes("train", **{name: size for name, size in optional_sizes.items() if size is not None})
    if patience is not None and validation is None:
        raise ValueError("train: patience needs a validation loss. Pass validation=0.1 or validation=(X, y).")
    roots, modules = find_trained_modules(model, loss, optimizer.params)
    named_metrics = name_metrics(metrics)
    if named_metrics and loss is None:
        raise ValueError(
            "train: metrics need predictions, and with loss=None the model returns a cost. Use a callback."
        )
    if validation is not None and not isinstance(validation, tuple | float | np.floating):
        raise TypeError(
            "train: validation must be a tuple of arrays, such as (X, y), or a fraction, such as 0.1."
        )

    source: BatchSampler | BatchStream
    columns = ColumnOrder(None if loss is None else model)
    validation_set = None
    if isinstance(data, tuple):
        dataset = Dataset(columns.align_columns(data), "the data")
        _seed_optimizer(optimizer, rng)
        if validation is not None and not isinstance(validation, tuple):
            seed = _assign_split_seed(modules or optimizer.params, optimizer)
            dataset, validation_set = dataset.split(validation, np.random.default_rng([seed, 1]))
        min_batch_size = max((module.min_batch_size for module in modules), default=1)
        source = BatchSampler(dataset, batch_size, min_batch_size, optimizer.rng if shuffle else None)
        total_steps: int | None = epochs * source.batch_count
    else:
        check_stream(data, epochs, batch_size, validation, bool(named_metrics))
        source = BatchStream(data, columns.align_columns)
        total_steps = epochs * len(data) if isinstance(data, Sized) else None
    if isinstance(validation, tuple):
        validation_set = Dataset(columns.align_columns(validation), "the validation data")

    history, journal = History(), dict[Tensor, Node]()
    # Override every context variable, so that all are restored even if Ctrl-C skipped an inner exit.
    with (
        acquire_step_cache(model, loss, optimizer, backend) as step_cache,
        open_progress_bar(progress, total_steps) as on_progress,
        override_context(**get_context_values() | {"journal": journal}),
    ):
        run = TrainingRun(
            step_cache=step_cache,
            mode=TrainingMode(roots, modules),
            source=source,
            validation_set=validation_set,
            metrics=named_metrics,
            callbacks=as_function_list(callbacks),
            patience=patience,
            history=history,
            journal=journal,
        )
        run.mode.enable()
        try:
            run.fit(epochs, total_steps or 0, on_progress)
        except BaseException as error:
            error.history = history  # type: ignore[attr-defined]
            raise
        finally:
            journal.clear()  # compiled steps keep a reference to it, and so to the initial weights
            leave_in_eval(roots)
            if history.loss and run.is_committed:
                columns.store_on_model()
    return history


def _assign_split_seed(owners: list[Any], optimizer: Optimizer) -> int:
    """Store the seed on the trained objects, so that a later run cannot train on held-out samples."""
    seeds = [seed for owner in owners if (seed := getattr(owner, "split_seed", None)) is not None]
    seed = seeds[0] if seeds else optimizer.seed or 0
    for owner in owners:
        owner.split_seed = seed
    return int(seed)


def _seed_optimizer(optimizer: Optimizer, rng: Seed) -> None:
    """Seed the optimiser's shuffle generator, unless it is continuing a run with this `rng`."""
    if isinstance(rng, int | np.integer):
        if rng != optimizer.seed:
            optimizer.seed, optimizer.rng = int(rng), np.random.default_rng(rng)
        return
    if optimizer.seed is None:
        optimizer.seed = int(get_generator(rng).integers(2**63))
        optimizer.rng = np.random.default_rng(optimizer.seed)
    if rng is not None:
        optimizer.rng = get_generator(rng)
