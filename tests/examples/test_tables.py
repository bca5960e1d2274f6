import re
from functools import partial

import numpy as np
import pandas as pd
import pytest

from examples import tables
from tinygrad_nn.sklearn import TabularClassifier, TabularRegressor


@pytest.fixture(autouse=True)
def use_small_models(monkeypatch):
    for estimator in TabularClassifier, TabularRegressor:
        monkeypatch.setattr(
            tables, estimator.__name__, partial(estimator, 1, hidden_layer_sizes=(8,), max_iter=20)
        )
    monkeypatch.setattr(tables, "TREE_SETTINGS", [{"max_iter": 2}, {"max_iter": 10}])


@pytest.fixture
def file(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.normal(size=100), "city": rng.choice(["Graz", "Linz", None], 100)})
    table["price"] = table["area"] + (table["city"] == "Graz")
    table.to_csv(tmp_path / "flats.csv", sep=";", decimal=",", index=False)
    return str(tmp_path / "flats.csv")


def test_prints_the_ratio_to_the_better_trees_for_each_table(file, capsys):
    tables.main(["--data", "iris", file, "--decimal", ","])
    printed = capsys.readouterr().out
    assert "flats: 100 rows, 2 columns (1 of text), target 'price'" in printed
    losses = np.array(re.findall(r"(?:log loss|RMSE) (\S+)", printed), float).reshape(2, 3)
    ratios = losses[:, 0] / losses[:, 1:].min(axis=1)
    printed_ratios = np.array(re.findall(r"ratio.*: (\S+)", printed), float)
    np.testing.assert_allclose(printed_ratios, [*ratios, np.sqrt(ratios.prod())], atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "'area' has .*--decimal"),
        (["--target", "cost"], "no column 'cost'"),
        (["--drop", "price"], "--drop must leave the target"),
        (["--decimal", ",", "--target", "city"], "has no 'city'"),
    ],
)
def test_invalid_table_error_names_the_cause(file, options, message):
    with pytest.raises(SystemExit, match=message):
        tables.main(["--data", file, *options])
