"""A hyperparameter search on the digits, with the fits distributed over a Dask cluster.

    python examples/dask_search.py                          # two worker processes on this machine
    python examples/dask_search.py tcp://scheduler:8786     # a cluster whose workers have tinygrad_nn

A small network trains fastest in one process, so more machines are best spent on more fits.
"""

# mypy: disable-error-code="no-untyped-call, import-untyped"
import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import joblib
from distributed import Client, LocalCluster
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tinygrad_nn.sklearn import MLPClassifier

PARAM_GRID = {
    "mlpclassifier__hidden_layer_sizes": [(20, 15), (64,)],
    "mlpclassifier__dropout": [0.0, 0.2],
}


def make_search() -> GridSearchCV:
    # With a seed, a fit gives the same result on whichever worker it runs.
    network = MLPClassifier(learning_rate_init=0.01, early_stopping=True, random_state=0)
    return GridSearchCV(make_pipeline(StandardScaler(), network), PARAM_GRID, cv=3, error_score="raise")


@contextmanager
def connect_client(address: str | None) -> Iterator[Client]:
    """A client of the scheduler at `address`, or of a new cluster that only this machine can reach."""
    if address:
        with Client(address) as client:
            yield client
        return
    # The scheduler serves HTTP even without a dashboard, so that port is bound to loopback too.
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=http) as cluster,
        Client(cluster) as client,
    ):
        yield client


def main(argv: Sequence[str] | None = None) -> GridSearchCV:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("address", nargs="?", help="a Dask scheduler; by default a local cluster is started")
    args = parser.parse_args(argv)

    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, stratify=y, random_state=0)
    with connect_client(args.address) as client, joblib.parallel_config(backend="dask", n_jobs=-1):
        print(f"Searching on {len(client.nthreads())} workers.")
        search = make_search().fit(X_train, y_train)

    for settings, score in zip(
        search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True
    ):
        print(f"{score:.1%}", *[f"{name.partition('__')[2]}={value}" for name, value in settings.items()])
    print(f"The best of them scores {search.score(X_test, y_test):.1%} on the test split.")
    return search


if __name__ == "__main__":
    main()
