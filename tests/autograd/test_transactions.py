"""Snapshots and transactions restore tensor state."""

import numpy as np
import pytest

from tinygrad_nn import Tensor
from tinygrad_nn.autograd.transactions import Snapshot, override_nodes, transaction


def test_snapshot_restores_values_repeatedly_and_keeps_grad():
    w = Tensor([1.0, 2.0], requires_grad=True)
    snapshot = Snapshot([w])
    for _ in range(2):
        w.data[0], w.grad = 5, np.ones(2)
        snapshot.restore()
        assert (w.tolist(), w.grad.tolist()) == ([1, 2], [1, 1])


def test_full_state_snapshot_restores_grad_and_writable_copy():
    w = Tensor([1.0, 2.0], requires_grad=True)
    data, snapshot = w.data, Snapshot(full_state=True)
    snapshot.add(w)
    (w * w).sum().backward()
    w.data -= w.grad
    snapshot.restore()
    assert (w.tolist(), data.tolist(), w.grad) == ([1, 2], [1, 2], None)
    data[0] = 7
    assert w.tolist() == [7, 2]


def test_rollback_undoes_only_the_inner_transaction():
    w = Tensor(1.0, requires_grad=True)
    with transaction():
        w += 1
        with transaction(rollback=True):
            w += 10
            assert w.item() == 12
    assert w.item() == 2


def test_override_nodes_discards_only_assignments_to_its_tensors():
    w, count = Tensor(1.0, requires_grad=True), Tensor(0)
    with pytest.raises(KeyError), transaction():
        with override_nodes({w: Tensor(5.0).node}):
            assert w.item() == 5
            w.data, count.data = 6.0, 1
        assert (w.item(), count.item()) == (1, 1)
        raise KeyError
    assert (w.item(), count.item()) == (1, 0)
