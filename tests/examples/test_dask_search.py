import os

import psutil
import pytest
from numpy.testing import assert_array_equal

from examples import dask_search


@pytest.fixture(scope="module")
def client():
    with dask_search.connect_client(None) as client:
        yield client


def test_the_default_cluster_is_two_processes_that_listen_on_loopback_alone(client):
    workers = set(client.run(os.getpid).values())
    assert len(workers - {os.getpid()}) == 2
    sockets = [socket for pid in (os.getpid(), *workers) for socket in psutil.Process(pid).net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_two_worker_processes_give_the_scores_of_a_serial_search(client, capsys):
    def get_task_counts():
        return client.run(lambda dask_worker: dask_worker.state.executed_count)

    before = get_task_counts()
    distributed_search = dask_search.main([client.scheduler.address])
    assert "on 2 workers" in capsys.readouterr().out
    assert all(count > before[worker] for worker, count in get_task_counts().items())

    X, y = dask_search.load_digits(return_X_y=True)
    X, _, y, _ = dask_search.train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)
    serial = dask_search.make_search().fit(X, y)
    for key in ("split0_test_score", "split1_test_score", "split2_test_score"):
        assert_array_equal(distributed_search.cv_results_[key], serial.cv_results_[key])
    assert distributed_search.best_score_ > 0.9
