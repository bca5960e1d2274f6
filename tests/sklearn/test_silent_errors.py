"""Inputs on which an estimator could silently learn the wrong function."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics import r2_score

from tinygrad_nn.sklearn import MLPClassifier, MLPRegressor
from tinygrad_nn.sklearn.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RARE = (np.arange(400) % 100 == 7).astype(int)
ZERO_FEATURES, WEIGHTS = np.zeros((400, 1)), 1.0 + 98 * RARE
PLAIN_SGD = {
    "hidden_layer_sizes": (),
    "solver": "sgd",
    "momentum": 0,
    "n_iter_no_change": np.inf,
    "random_state": 0,
}


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize(
    ("estimator_class", "options", "weights"),
    [
        (MLPClassifier, {"class_weight": {1: 99}}, None),
        (MLPClassifier, {"class_weight": "balanced"}, None),
        (MLPClassifier, {}, WEIGHTS),
        (MLPRegressor, {}, WEIGHTS),
        (MLPRegressor, {"loss": "poisson"}, WEIGHTS),
    ],
)
def test_weights_do_not_cancel_in_small_batches(estimator_class, options, weights, batch_size):
    mlp = estimator_class(
        batch_size=batch_size, learning_rate_init=2e-4 * batch_size, max_iter=300, **PLAIN_SGD, **options
    )
    mlp.fit(ZERO_FEATURES, RARE, weights)
    prediction = mlp.predict_proba([[0]])[0, 1] if estimator_class is MLPClassifier else mlp.predict([[0]])[0]
    assert prediction == pytest.approx(0.5, abs=0.03)


def test_partial_fit_divides_loss_and_penalty_by_the_running_mean_weight():
    mlp = MLPRegressor(alpha=2.0, learning_rate_init=0.1, **PLAIN_SGD).partial_fit([[1.0]], [1.0], [5.0])
    all_weights = [5.0]
    for weights in ([1.0, 3.0], None, [0.0, 40.0]):
        mlp = pickle.loads(pickle.dumps(mlp)) if weights is None else mlp
        x, y, batch_weights = np.array([1.0, 2.0]), np.array([3.0, -1.0]), weights or [1.0, 1.0]
        all_weights += batch_weights
        w, b = mlp.coefs_[0].item(), mlp.intercepts_[0].item()
        gradient = (np.sum(batch_weights * (w * x + b - y) * x) + 2.0 * w) / (2 * np.mean(all_weights))
        assert mlp.partial_fit(x[:, None], y, weights).coefs_[0].item() == pytest.approx(w - 0.1 * gradient)


TIMES = np.array(["2020-01-01", "NaT", "2020-01-03"], "datetime64[s]")
MASKED = np.ma.array([1.0, 0.0, 1.0], mask=[0, 1, 0])
COLUMNS = {
    "times": TIMES,
    "durations": TIMES - TIMES[0],
    "objects": np.array([*TIMES], object),
    "a list of times": list(TIMES),
    "masked": MASKED,
    "masked integers": MASKED.astype(int),
    "pandas times": pd.Series(TIMES),
    "zoned times": pd.Series(TIMES).dt.tz_localize("UTC"),
    "categories of times": pd.Series(TIMES).astype("category"),
    "categories": pd.Series([1, None, 0], dtype="category"),
    "nullable": pd.Series([True, None, False], dtype="boolean"),
    "None": [1, None, 0],
}


def make_table(column):
    if isinstance(column, pd.Series):
        return column.to_frame("when")
    return [[value] for value in column] if isinstance(column, list) else column[:, None]


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize("name", COLUMNS)
def test_implicit_missing_value_raises(estimator_class, name):
    column, x, y = COLUMNS[name], np.ones((3, 1)), np.array([0, 1, 0])
    table = make_table(column)
    complete = pd.DataFrame(x, columns=["when"]) if isinstance(table, pd.DataFrame) else x
    mlp = estimator_class(hidden_layer_sizes=(), max_iter=1).fit(complete, y)
    for call in (
        lambda: mlp.fit(table, y),
        lambda: mlp.partial_fit(table, y),
        lambda: mlp.predict(table),
        lambda: mlp.hidden_outputs(table),
        lambda: mlp.fit(complete, y, X_val=table, y_val=y),
        lambda: mlp.fit(complete, column),
        lambda: mlp.partial_fit(complete, column),
        lambda: mlp.fit(complete, y, column),
        lambda: mlp.score(complete, column),
    ):
        with pytest.raises((ValueError, TypeError), match="missing"):
            call()


def test_masked_rows_in_a_list_and_nan_among_string_labels_raise():
    with pytest.raises(ValueError, match=r"X has a missing value.*row 0, column 1"):
        MLPRegressor().fit([MASKED, MASKED], [0, 1])
    with pytest.raises(ValueError, match=r"y has a missing value.*row 1"):
        MLPClassifier().fit(np.eye(3), ["a", np.nan, "b"])
    with pytest.raises(ValueError, match="classes has a missing value"):
        MLPClassifier().partial_fit(np.eye(2), ["a", "b"], classes=["a", "b", np.nan])


def test_complete_times_and_masked_arrays_and_the_label_nan_are_accepted():
    for table in (TIMES[::2, None], MASKED[::2, None]):
        assert MLPClassifier(max_iter=1).fit(table, ["nan", "b"]).classes_.tolist() == ["b", "nan"]


@pytest.fixture
def trained_samples():
    """For each fit, the first feature of the samples that it trained on."""
    fits, previous = [], sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code is Trainer.fit.__code__:
            fits.append(set(sparse.csr_array(frame.f_locals["data"][0]).toarray()[:, 0].tolist()))

    sys.settrace(trace)
    yield fits
    sys.settrace(previous)


@pytest.mark.parametrize("make_array", [np.array, sparse.csr_array])
@pytest.mark.parametrize("random_state", [None, 0])
@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_warm_start_never_trains_on_held_out_samples(
    estimator_class, random_state, make_array, trained_samples
):
    x, y = np.arange(130.0)[:, None], np.arange(130) % 3
    mlp = estimator_class(hidden_layer_sizes=(), early_stopping=True, max_iter=1, random_state=random_state)
    mlp = pickle.loads(pickle.dumps(mlp.fit(make_array(x[:100]), y[:100]).set_params(warm_start=True)))
    held_out = set(range(100)) - trained_samples[0]
    assert len(held_out) == 10
    for indices in (slice(100), slice(99, None, -1), slice(130)):  # the same, in another order, and more
        mlp.fit(make_array(x[indices]), y[indices])
        assert trained_samples[-1] == set(x[indices, 0].tolist()) - held_out
    for fraction in (0.05, 0.4):
        mlp.set_params(validation_fraction=fraction).fit(make_array(x), y)
        assert not trained_samples[-1] & held_out
    assert len(trained_samples[-1]) == 78


def test_rescaled_samples_are_held_out_at_the_same_indices(trained_samples):
    x, y = np.arange(1.0, 101)[:, None], np.arange(100) % 3
    MLPClassifier((), early_stopping=True, warm_start=True, max_iter=1).fit(x, y).fit(-x, y)
    assert {-value for value in trained_samples[1]} == trained_samples[0]


def test_best_score_from_other_validation_data_does_not_undo_a_warm_fit():
    x = np.linspace(-1, 1, 50)[:, None]
    noise = np.random.default_rng(0).normal(size=50)
    mlp = MLPRegressor(learning_rate_init=0.5, early_stopping=True, warm_start=True, max_iter=20, **PLAIN_SGD)
    mlp.fit(x, 3 * x[:, 0], X_val=x, y_val=3 * x[:, 0])
    mlp.fit(x, noise - 3 * x[:, 0], X_val=x, y_val=noise - 3 * x[:, 0])
    assert mlp.coefs_[0].item() < -2


def test_the_validation_score_is_r2_with_weights_and_constant_targets():
    rng = np.random.default_rng(0)
    target, output, weights = rng.normal(size=(9, 4)), rng.normal(size=(9, 4)), rng.random(9)
    target[:, :2] = output[:, 0] = 0
    for sample_weight in (None, weights):
        expected = r2_score(target, output, sample_weight=sample_weight)
        assert_allclose(MLPRegressor()._compute_score(output, target, sample_weight), expected)


def test_learning_rate_set_between_partial_fit_calls_is_used():
    mlp = MLPRegressor(learning_rate_init=0.1, **PLAIN_SGD).partial_fit([[0.0]], [1.0])
    for lr in (0.1, 0.5, 0.5):
        before = mlp.intercepts_[0].item()
        mlp.set_params(learning_rate_init=lr).partial_fit([[0.0]], [1.0])
        assert mlp.intercepts_[0].item() == pytest.approx(before - lr * (before - 1))
