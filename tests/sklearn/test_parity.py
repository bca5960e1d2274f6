"""One seed gives both libraries the same initial weights, so unshuffled fits must agree to rounding."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network

import tinygrad_nn.sklearn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X, WEIGHTS = rng.normal(size=(70, 4)), rng.uniform(0, 3, 70)
# scikit-learn divides by each batch's own weights, so the fits agree if all batches have one mean weight.
WEIGHTS = np.concatenate([2 * part / part.mean() for part in np.split(WEIGHTS, [32, 64])])
TARGETS = {
    "binary": ("MLPClassifier", np.where(X[:, 0] > X[:, 1], "yes", "no"), {}),
    "classes": ("MLPClassifier", 10 * X[:, :3].argmax(1), {}),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int), {}),
    "number": ("MLPRegressor", X[:, 0] * X[:, 1], {}),
    "numbers": ("MLPRegressor", np.sin(X[:, :3]), {}),
    "counts": ("MLPRegressor", rng.poisson(np.exp(X[:, :2] / 2)), {"loss": "poisson"}),
}


def make_estimator_pair(target, **options):
    name, y, target_options = TARGETS[target]
    defaults = {"hidden_layer_sizes": (6, 5), "alpha": 0.1, "batch_size": 32, "learning_rate_init": 0.02}
    options = defaults | {"max_iter": 8, "shuffle": False, "random_state": 3} | target_options | options
    return getattr(tinygrad_nn.sklearn, name)(**options), getattr(neural_network, name)(**options), y


def assert_same(ours, theirs, x=X, tolerance=1e-8):
    fitted = [name for name in vars(theirs) if name.endswith("_")]
    assert "coefs_" in fitted
    comparisons = [(name, getattr(ours, name), getattr(theirs, name)) for name in fitted]
    for method in ("predict", "predict_proba", "predict_log_proba"):
        if hasattr(theirs, method):
            comparisons.append((method, getattr(ours, method)(x), getattr(theirs, method)(x)))
    for name, actual, expected in comparisons:
        for a, b in (
            zip(actual, expected, strict=True) if name in ("coefs_", "intercepts_") else [(actual, expected)]
        ):
            if np.asarray(b).dtype.kind == "f":
                assert_allclose(a, b, tolerance, tolerance, err_msg=name, strict=isinstance(b, np.ndarray))
            else:
                assert_array_equal(a, b, err_msg=name, strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_every_kind_of_target(target, solver, weights):
    ours, theirs, y = make_estimator_pair(target, solver=solver)
    assert_same(ours.fit(X, y, weights), theirs.fit(X, y, weights))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "logistic"},
        {"activation": "tanh", "hidden_layer_sizes": 3, "alpha": 0},
        {"activation": "identity", "hidden_layer_sizes": (), "batch_size": "auto"},
        {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 0.01},
        {"tol": 0.05, "n_iter_no_change": 2, "max_iter": 100},
        {"solver": "sgd", "momentum": 0},
        {"solver": "sgd", "nesterovs_momentum": False, "learning_rate": "invscaling", "power_t": 0.2},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.05, "n_iter_no_change": 1, "max_iter": 100},
    ],
    ids=str,
)
def test_settings(options):
    ours, theirs, y = make_estimator_pair("classes", **options)
    assert_same(ours.fit(X, y), theirs.fit(X, y))
    assert ours.n_iter_ < 100


@pytest.mark.parametrize("target", ["binary", "classes", "multilabel", "number", "counts"])
def test_lbfgs(target, monkeypatch):
    # A line search can overshoot to probabilities below 1e-16, where scikit-learn's loss is clipped and flat.
    unclipped = lambda y, p, weights: -np.average(np.log(p[y]), weights=weights)  # noqa: E731
    monkeypatch.setitem(neural_network._base.LOSS_FUNCTIONS, "log_loss", unclipped)
    ours, theirs, y = make_estimator_pair(target, solver="lbfgs")
    assert_same(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS))
    assert not hasattr(ours, "partial_fit") and not hasattr(ours, "loss_curve_")


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize(
    "x", [sparse.csc_matrix(X * (X > 0)), pd.DataFrame(X, columns=list("abcd"))], ids=["sparse", "frame"]
)
def test_sparse_input_and_frames(x, solver):
    ours, theirs, y = make_estimator_pair("classes", solver=solver)
    assert_same(ours.fit(x, y), theirs.fit(x, y), x)


def test_float32_stays_float32():
    (ours, theirs, y), x = make_estimator_pair("classes"), X.astype(np.float32)
    assert_same(ours.fit(x, y), theirs.fit(x, y), x, 1e-4)


@pytest.mark.parametrize("target", ["classes", "multilabel", "numbers"])
@pytest.mark.parametrize("options", [{}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=str)
def test_partial_fit_and_weights_edited_between_calls(target, options):
    ours, theirs, y = make_estimator_pair(target, batch_size=8, **options)
    classes = {"classes": {"classes": [0, 10, 20]}, "multilabel": {"classes": [0, 1, 2]}}.get(target, {})
    for mlp in (ours, theirs):
        for start in range(0, 60, 20):
            mlp.partial_fit(X[start : start + 20], y[start : start + 20], **classes)
            mlp.coefs_[0][1] = 0
    assert_same(ours, theirs)


def test_warm_start():
    ours, theirs, y = make_estimator_pair("classes", warm_start=True)
    for mlp in (ours, theirs):
        mlp.fit(X, y).set_params(activation="tanh", alpha=0.5).fit(X[:40], y[:40]).partial_fit(X, y)
    assert_same(ours, theirs)


@pytest.mark.parametrize("target", TARGETS)
def test_early_stopping_on_the_same_rows(target, monkeypatch):
    ours, theirs, y = make_estimator_pair(
        target, early_stopping=True, n_iter_no_change=3, tol=0.01, max_iter=100
    )
    monkeypatch.setattr(
        "sklearn.neural_network._multilayer_perceptron.train_test_split",
        lambda x, y, **options: (x[:50], x[50:], y[:50], y[50:]),
    )
    assert_same(ours.fit(X[:50], y[:50], X_val=X[50:], y_val=y[50:]), theirs.fit(X, y))
    assert ours.n_iter_ < 100


@pytest.mark.parametrize("target", ["classes", "binary", "multilabel", "number", "counts"])
def test_a_compiled_stream_of_single_batches_with_edits_in_between(target):
    ours, theirs, y = make_estimator_pair(
        target, batch_size="auto", activation="tanh", learning_rate_init=0.002
    )
    classes = (
        {"classes": np.arange(3) if y.ndim == 2 else np.unique(y)} if hasattr(ours, "class_weight") else {}
    )
    for mlp in (ours, theirs):
        for call in range(130):
            mlp.partial_fit(X[call % 7 :: 7], y[call % 7 :: 7], **classes)
            if call == 120:
                mlp.coefs_[0][1] = 0
            if call == 125:
                mlp.intercepts_[1] = mlp.intercepts_[1] + 1
    assert ours.backend_ == "native"
    assert_same(ours, theirs)
    for mlp in (ours, theirs):
        mlp.set_params(alpha=3.0).partial_fit(X[:10], y[:10])
        mlp.activation = "relu"
        mlp.partial_fit(X[:10], y[:10])
    assert_same(ours, theirs)


def truncate_layers(mlp, output):
    mlp.coefs_, mlp.intercepts_, mlp.n_layers_ = mlp.coefs_[:1], mlp.intercepts_[:1], 2
    mlp.out_activation_ = output


def prune_units(mlp):
    first, second, third = mlp.coefs_
    mlp.coefs_, mlp.intercepts_[0] = [first[:, :2], second[:2], third], mlp.intercepts_[0][:2]


EDITS = {
    "activation": lambda mlp: mlp.set_params(activation="logistic"),
    "in place": lambda mlp: mlp.coefs_[1].fill(0.5),
    "one intercept": lambda mlp: mlp.intercepts_[2].put(0, 3),
    "shorter": lambda mlp: truncate_layers(mlp, "identity"),
    "hidden features": lambda mlp: truncate_layers(mlp, "relu"),
    "fewer layers": lambda mlp: setattr(mlp, "n_layers_", 3),
    "output": lambda mlp: setattr(mlp, "out_activation_", "tanh"),
    "fewer units": prune_units,
    "integers": lambda mlp: setattr(mlp, "coefs_", [np.sign(coef).astype(int) for coef in mlp.coefs_]),
    "a scalar intercept": lambda mlp: setattr(mlp, "intercepts_", [0.5, [1.0], mlp.intercepts_[2][None]]),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("target", "method"), [("numbers", "predict"), ("classes", "predict_proba")])
def test_a_fitted_model_that_is_edited(target, method, edit):
    ours, theirs, y = make_estimator_pair(target, max_iter=1)
    for mlp in (ours, theirs):
        before = getattr(mlp.fit(X, y), method)(X)
        EDITS[edit](mlp)
    assert_allclose(after := getattr(ours, method)(X), getattr(theirs, method)(X), 1e-8, 1e-8, strict=True)
    assert after.shape != before.shape or not np.allclose(after, before)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", [0, 1], ids=["ours", "theirs"])
def test_fitted_attributes_copied_to_a_new_estimator(target, source):
    *both, y = make_estimator_pair(target, activation="tanh")
    fitted, new = both[source].fit(X, y), make_estimator_pair(target, activation="tanh")[0]
    vars(new).update({name: value for name, value in vars(fitted).items() if name.endswith("_")})
    assert_same(new, fitted)
    assert new.partial_fit(X, y).t_ == fitted.t_ + len(X)


def test_sparse_labels_give_sparse_predictions():
    ours, theirs, y = make_estimator_pair("multilabel")
    actual, expected = (mlp.fit(X, sparse.csr_matrix(y)).predict(X) for mlp in (ours, theirs))
    assert type(actual) is type(expected)
    assert_array_equal(actual.toarray(), expected.toarray())
