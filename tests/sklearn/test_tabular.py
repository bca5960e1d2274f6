import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

from tinygrad_nn.sklearn import TabularClassifier, TabularRegressor
from tinygrad_nn.sklearn.tabular.encoding import fit_encoder
from tinygrad_nn.sklearn.tabular.folds import Samples, make_folds, merge_copies
from tinygrad_nn.sklearn.tabular.member import fit_member
from tinygrad_nn.sklearn.tabular.parsing import parse_training_column

SMALL = {"n_estimators": 1, "hidden_layer_sizes": (16,), "max_iter": 4, "random_state": 0}


def make_table(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count).round(2)),
            "colour": rng.choice(np.array(["red", "green", "blue", None]), row_count),
            "code": rng.integers(20, size=row_count),
            "flag": rng.random(row_count) < 0.5,
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
            "delay": pd.to_timedelta(rng.integers(100, size=row_count), "s"),
        }
    )
    signal = X["size"].fillna(2) + 2 * (X["colour"] == "red") + 2 * (X["date"].dt.day_of_week > 4)
    return X, signal.to_numpy() + 0.5 * rng.normal(size=row_count)


def make_samples(columns, targets, class_count=0):
    parsed = [parse_training_column(np.asarray(values), np.arange(len(targets))) for values in columns]
    return Samples([parts[0] for parts, _ in parsed], targets, np.ones(len(targets)), class_count)


@pytest.fixture(scope="module")
def fitted():
    X, y = make_table()
    return X, y, TabularRegressor(**SMALL).fit(X, y)


@pytest.mark.parametrize("estimator_class", [TabularClassifier, TabularRegressor])
def test_passes_check_estimator(estimator_class):
    check_estimator(estimator_class(1, hidden_layer_sizes=(32,), max_iter=5), on_skip=None)


def test_error_approaches_the_noise_and_std_matches_the_error():
    X_test, y_test = make_table(1000, seed=1)
    model = TabularRegressor(2, hidden_layer_sizes=(32,), random_state=0).fit(*make_table(800))
    predictions, deviations = model.predict(X_test, return_std=True)
    assert np.std(predictions - y_test) < 0.6  # the noise is 0.5, and y has 1.7
    assert 0.8 < np.std((predictions - y_test) / deviations) < 1.2


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(object),
        lambda X: X.convert_dtypes(),
        lambda X: X.astype(dict.fromkeys(["size", "code", "flag", "date"], "str")),
        lambda X: X.astype({"size": "float32", "code": "category", "colour": "category", "flag": int}),
        lambda X: X.assign(date=X["date"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        lambda X: X.assign(date=X["date"].dt.date, code=X["code"].map(Decimal)),
        lambda X: X.assign(size=X["size"].astype(object).fillna("?")),
        lambda X: pl.DataFrame(X.astype(object).where(X.notna(), None).to_dict("list")),
    ],
)
def test_equal_values_in_other_dtypes_give_the_same_predictions(fitted, convert):
    X, _, model = fitted
    np.testing.assert_allclose(model.predict(convert(X)), model.predict(X), atol=1e-5)


def test_polars_frame_in_another_row_order_gives_the_same_fit(fitted):
    X, y, model = fitted
    frame = pl.DataFrame(X.astype(object).where(X.notna(), None).to_dict("list")).reverse()
    np.testing.assert_array_equal(clone(model).fit(frame, pl.Series(y[::-1])).predict(X), model.predict(X))


def test_missing_category_of_an_arrow_table_stays_missing(fitted):
    X, _, model = fitted
    table = pytest.importorskip("pyarrow").Table.from_pandas(X.astype({"colour": "category"}))
    np.testing.assert_array_equal(model.predict(table), model.predict(X))


def test_rows_of_weight_zero_have_no_effect(fitted):
    X, y, model = fitted
    extra = X.assign(size="text", colour="black")
    weighted = clone(model).fit(pd.concat([X, extra]), np.append(y, y * 1e9), np.repeat([3, 0], len(y)))
    np.testing.assert_array_equal(weighted.predict(X), model.predict(X))


def test_n_jobs_and_pickling_do_not_change_the_result_and_the_bar_counts_networks(fitted, capsys):
    X, y, model = fitted
    serial = clone(model).set_params(n_estimators=3).fit(X, y)
    parallel = clone(serial).set_params(n_jobs=2, progress=True).fit(X, y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(parallel)).predict(X), serial.predict(X))
    assert "3/3" in capsys.readouterr().err


def test_invalid_input_names_the_cause_and_keeps_the_fit(fitted):
    X, y, model = fitted
    expected = model.predict(X)
    for call, message in [
        (lambda: model.predict(X[X.columns[::-1]]), "same order"),
        (lambda: model.predict(X.assign(size="1,5")), "'size' of X had only numbers.*'1,5' in row 0"),
        (lambda: model.predict(X.assign(date=5)), "'date' of X had only dates.*now has numbers"),
        (lambda: model.fit(X, np.append(y[1:], np.nan)), "y has a missing value.*199"),
        (lambda: clone(model).set_params(n_estimators=0).fit(X, y), "n_estimators must be"),
        (lambda: model.fit(X[["size", "size"]], y), "size"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_array_equal(model.predict(X), expected)
    X = X.set_axis(range(6), axis=1)
    with pytest.raises(ValueError, match="Pass those of fit, in order"):
        clone(model).fit(X, y).predict(X[X.columns[::-1]])


CELLS = st.none() | st.floats() | st.integers(-3, 3) | st.text(max_size=2) | st.dates() | st.timedeltas()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, st.floats(), st.none(), st.just(1)), min_size=1, max_size=20))
def test_any_cells_give_bounded_predictions(rows):
    model = TabularRegressor(**SMALL | {"max_iter": 1}).fit(rows, np.arange(len(rows)) % 2)
    assert np.abs(model.predict([*rows, (None, -1e308, "unseen", np.inf)])).max() < 3


def test_outliers_do_not_hide_a_column_and_a_class_may_have_one_sample():
    x = np.random.default_rng(0).normal(size=300)
    y = np.where(x > 0, "high", "low")
    x[:30], x[30], y[31] = 1e30, -np.inf, "once"
    model = TabularClassifier(**SMALL | {"max_iter": 15}).fit(x[:, None], y)
    assert model.predict([[-1], [1]]).tolist() == ["low", "high"]
    assert model.classes_.tolist() == ["high", "low", "once"]


def test_identifiers_add_nothing_to_the_model(fitted):
    X, y, model = fitted
    larger = clone(model).fit(X.assign(identifier=[f"user {index}" for index in range(len(X))]), y)
    assert len(pickle.dumps(larger)) < 1.2 * len(pickle.dumps(model))


def test_validation_rows_affect_only_the_choice_of_the_epoch():
    X, y = make_table()
    columns, fold = [X["size"].to_numpy(copy=True), X["code"].to_numpy(copy=True)], np.arange(0, 200, 8)
    members = []
    for _ in range(2):
        members.append(fit_member(make_samples(columns, y), fold, (8,), 1, np.random.default_rng(0)))
        columns[0][fold], columns[1][fold], y[fold] = 50, 77, -100
    assert pickle.dumps(members[0][:2]) == pickle.dumps(members[1][:2])
    assert members[1].validation_loss > 10 * members[0].validation_loss


def test_target_encoding_does_not_contain_a_rows_own_target():
    rng = np.random.default_rng(0)
    y = rng.normal(size=2000)
    _, features, _ = fit_encoder(make_samples([[f"c{index // 2}" for index in range(2000)]], y), rng)
    assert abs(np.corrcoef(features[:, 0], y)[0, 1]) < 0.1  # 0.7 without cross-fitting


def test_copies_are_merged_and_coincidences_are_not():
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.normal(size=(3, 100)), 4), np.tile(rng.integers(2, size=100), 4)
    assert len(merge_copies(make_samples(x, y, 2)).targets) == 100
    assert len(merge_copies(make_samples(x > 0, y, 2)).targets) == 400


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.integers(0, 4), min_size=20, max_size=60))
def test_folds_partition_the_rows_and_leave_every_class_for_training(labels):
    y = np.array([*labels, 5])
    folds = make_folds(make_samples([y], y, 6), 8, np.random.default_rng(0))
    assert sorted(np.concatenate(folds)) == [index for index in range(len(y)) if (y == y[index]).sum() > 1]
    assert all(set(np.delete(y, fold)) == set(y) for fold in folds)
