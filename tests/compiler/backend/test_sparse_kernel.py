"""The sparse kernel clamps the indices that it reads."""

import numpy as np
import pytest
import scipy.sparse

import tinygrad_nn as nn
from tests.compiler.backend.helpers import train_with_backend


@pytest.mark.parametrize("start", [-(2**30), 2**30])
def test_sparse_rows_are_read_only_inside_their_arrays(start):
    x, layer = scipy.sparse.csr_array(np.eye(40, dtype=np.float32)), nn.Dense(40, 1, rng=0)
    backends = []

    def corrupt_indices(history):
        x.indptr[1:-1:2], x.indices[:] = start, start
        backends.append(history.backend)

    data, optimizer = (x, np.ones(40)), nn.SGD(layer.parameters())
    history = train_with_backend(
        "native", layer, nn.MSELoss(), data, optimizer, epochs=3, callbacks=[corrupt_indices]
    )
    assert backends == ["native"] * 3
    assert history.loss[1] != pytest.approx(history.loss[0], rel=0.1)  # so the kernel did read the new arrays
