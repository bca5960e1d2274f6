"""A finished run frees its objects without the cycle collector."""

import gc
import weakref

import numpy as np

import tinygrad_nn as nn
from tests.compiler.backend.helpers import (
    train_with_backend,
)
from tinygrad_nn.compiler.backend import Executor


def get_live_executors():
    return {item for item in gc.get_objects() if type(item) is Executor}


def test_finished_run_retains_no_references():
    model = nn.Dense(2, 1)
    x = np.ones((40, 2))
    gc.collect()
    existing_executors = get_live_executors()  # of jitted functions that other tests keep
    train_with_backend("native", model, nn.MSELoss(), (x, x[:, 0]), nn.SGD(model.parameters()), epochs=3)
    references = [weakref.ref(item) for item in (model, model.weight, x)]
    del model, x
    assert [reference() for reference in references] == [None] * 3
    assert get_live_executors() <= existing_executors
