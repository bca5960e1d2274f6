"""The history of a run that Ctrl-C ends."""

import itertools
import sys

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn.training import epochs, run, steps, validation

X = np.random.default_rng(0).normal(size=(8, 3))
Y = X.sum(axis=1)
LOSS = nn.MSELoss()
LOOP_FILES = {module.__file__ for module in (epochs, run, steps, validation)}


def compute_max_error(prediction, target):
    return np.abs(prediction[:, 0] - target).max()


def train_until_line(line_count, model, optimizer, **options):
    """The history after a KeyboardInterrupt at the `line_count`-th executed line of `LOOP_FILES`, or None."""
    counter = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in LOOP_FILES:
            return None
        if event == "line" and next(counter) == line_count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        nn.train(model, LOSS, (X, Y), optimizer, epochs=2, validation=(X, Y), **options)
    except KeyboardInterrupt as error:
        return getattr(error, "history", nn.History())
    finally:
        sys.settrace(previous)
    return None


@pytest.mark.parametrize("metrics", [{}, {"first": compute_max_error, "second": compute_max_error}])
def test_per_epoch_lists_have_equal_lengths_after_an_interrupt_at_any_line(metrics, backend):
    model = nn.Dense(3, 1)
    optimizer, epoch_counts = nn.SGD(model.parameters(), 1e-3), set()
    for _ in range(2):  # the second run leaves its compiled step with the optimiser
        train_until_line(None, model, optimizer, metrics=metrics, backend=backend)
    for line_count in itertools.count():
        history = train_until_line(line_count, model, optimizer, metrics=metrics, backend=backend)
        if history is None:
            break
        curves = [history.epoch_loss, history.val_loss]
        curves += [
            scores.get(name, []) for scores in (history.metrics, history.val_metrics) for name in metrics
        ]
        assert len(set(map(len, curves))) == 1
        epoch_counts.add(len(history.epoch_loss))
    assert epoch_counts == {0, 1, 2}
