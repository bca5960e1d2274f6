"""The sparse benchmarks' implementations compute the same results. Nothing here asserts a time."""

import pytest

from examples.benchmarks.sparse_updates import EmbeddingWorkload, prepare_ours, prepare_pytorch


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_pytorch_ends_at_our_loss(optimizer):
    pytest.importorskip("torch")
    workload = EmbeddingWorkload(optimizer, row_count=400, batch_size=50, steps=30)
    arguments = (workload, workload.make_data(), workload.make_weights())
    assert prepare_ours("numpy", *arguments)() == pytest.approx(prepare_pytorch(*arguments)(), rel=1e-3)
