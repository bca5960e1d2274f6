import io
import pickle
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import log_loss, recall_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tinygrad_nn as nn
from tinygrad_nn.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(120, 3))
Y = np.array(list("abc"))[X.argmax(1)]


def make_estimator(estimator_class=MLPClassifier, **options):
    defaults = {"hidden_layer_sizes": (6, 4), "max_iter": 10, "learning_rate_init": 0.03, "random_state": 0}
    return estimator_class(**defaults | options)


def test_a_default_pipeline_on_the_digits_trains_natively_and_scores_as_scikit_learns():
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    ours, theirs = (
        make_pipeline(StandardScaler(), estimator_class(random_state=0)).fit(x, y)
        for estimator_class in (MLPClassifier, neural_network.MLPClassifier)
    )
    assert ours.score(x_test, y_test) >= theirs.score(x_test, y_test) - 0.01
    assert ours[-1].backend_ == "native"


@pytest.mark.parametrize(
    ("mlp", "y"),
    [
        (make_estimator(dropout=0.2, class_weight="balanced", early_stopping=True), Y),
        (make_estimator(solver="sgd", learning_rate="invscaling", activation=["gelu", np.sin]), X > 0),
        (make_estimator(MLPRegressor, loss="poisson"), np.round(X**2)),
        (make_estimator(MLPRegressor, loss="huber"), X),
    ],
)
def test_the_step_is_compiled_once_and_agrees_with_numpy(mlp, y, monkeypatch):
    compiled, curves = [], {}
    monkeypatch.setattr(
        nn.compiler.settings, "on_compile", lambda compiler: compiled.append(compiler.function)
    )
    for backend in ("numpy", "native"):
        monkeypatch.setattr(nn.compiler.settings, "auto_backend", backend)
        curves[backend] = mlp.set_params(batch_size=12).fit(X, y).loss_curve_
        assert mlp.backend_ == backend
    assert [getattr(function, "__name__", None) for function in compiled].count("step") == 1
    assert_allclose(curves["native"], curves["numpy"], rtol=1e-8)


def test_random_state_determines_the_fit_and_leaves_the_global_seed():
    def fit_and_predict(**options):
        return make_estimator(dropout=[0.3, 0], batch_size=16, **options).fit(X, Y).predict_proba(X)

    first = fit_and_predict()
    after = nn.Dense(2, 2).weight.data
    assert_array_equal(fit_and_predict(), first)
    assert not np.allclose(fit_and_predict(random_state=1), first) and not np.allclose(
        fit_and_predict(shuffle=False), first
    )
    nn.manual_seed(0)
    assert_array_equal(nn.Dense(2, 2).weight.data, after)


def test_dropout_acts_in_training_alone_with_new_masks_for_each_partial_fit():
    plain, dropping = (make_estimator(learning_rate_init=1e-12, dropout=p, alpha=0) for p in (0, 0.5))
    for mlp in (plain, dropping) * 2:
        mlp.partial_fit(X, Y, classes=list("abc"))
    assert_allclose(dropping.predict_proba(X), plain.predict_proba(X))
    assert np.ptp(plain.loss_curve_) < 1e-9 < 1e-4 < np.ptp(dropping.loss_curve_)


def test_class_weights_equal_sample_weights_and_raise_rare_class_recall():
    rare = (X[:, 0] + np.random.default_rng(1).normal(size=len(X)) > 1.7).astype(int)
    weights, options = 1 + X[:, 1] ** 2, {"hidden_layer_sizes": (), "solver": "lbfgs", "max_iter": 50}
    by_class = make_estimator(class_weight={1: 5}, **options).fit(X, rare, weights)
    by_sample = make_estimator(**options).fit(X, rare, weights * (1 + 4 * rare))
    assert_allclose(by_class.coefs_[0], by_sample.coefs_[0])
    plain, balanced = (
        make_estimator(class_weight=mode, **options).fit(X, rare) for mode in (None, "balanced")
    )
    assert recall_score(rare, balanced.predict(X)) > recall_score(rare, plain.predict(X)) + 0.2


def test_class_weights_for_several_labels_multiply():
    y = (X[:, :2] > 0).astype(int)
    by_class = make_estimator(class_weight=[{0: 1, 1: 2}, {0: 3, 1: 1}]).fit(X, y)
    assert_allclose(
        by_class.loss_curve_, make_estimator().fit(X, y, (1 + y[:, 0]) * (3 - 2 * y[:, 1])).loss_curve_
    )


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_ignore_outliers(loss):
    y = 2 * X[:, 0] + 100 * (np.arange(len(X)) % 10 == 0)
    robust, squared = (
        MLPRegressor(name, (), solver="lbfgs", random_state=0) for name in (loss, "squared_error")
    )
    errors = [np.abs(mlp.fit(X, y).predict(X) - 2 * X[:, 0]).mean() for mlp in (robust, squared)]
    assert errors[0] < 0.2 and errors[1] > 5


def test_an_activation_for_each_layer_and_their_outputs():
    mlp = make_estimator(activation=["relu", np.sin]).fit(X, Y)
    first, second = mlp.hidden_outputs(X)
    assert_allclose(first, np.maximum(X @ mlp.coefs_[0] + mlp.intercepts_[0], 0))
    assert_allclose(second, np.sin(first @ mlp.coefs_[1] + mlp.intercepts_[1]))


class PReLU(nn.Module):
    def __init__(self):
        self.slope = nn.Tensor(0.25, requires_grad=True)

    def forward(self, x):
        return np.where(x > 0, x, self.slope * x)


def test_trainable_activation_is_copied_for_each_layer():
    activation = PReLU()
    module = make_estimator(activation=activation).fit(X, Y).to_module()
    assert activation.slope.item() == 0.25
    assert len({0.25, module[0].activation.slope.item(), module[1].activation.slope.item()}) == 3


def test_the_fitted_network_exports(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    mlp = make_estimator(dropout=0.2).fit(X, Y)
    nn.export_onnx(mlp.to_module(), X[:1], tmp_path / "mlp.onnx")
    (result,) = onnxruntime.InferenceSession(tmp_path / "mlp.onnx").run(None, {"input": X})
    assert_allclose(result, mlp.predict_proba(X))


def test_the_validation_loss_curve():
    mlp = make_estimator().fit(X[:80], Y[:80], X_val=X[80:], y_val=Y[80:])
    assert len(mlp.validation_loss_curve_) == 10
    assert mlp.validation_loss_curve_[-1] == pytest.approx(log_loss(Y[80:], mlp.predict_proba(X[80:])))
    assert mlp.loss_curve_ == make_estimator().fit(X[:80], Y[:80]).loss_curve_
    assert mlp.fit(X, Y).validation_loss_curve_ is None


@pytest.mark.parametrize("seed", range(3))
def test_early_stopping_with_sorted_string_labels_holds_out_each_class_in_proportion(seed):
    y = np.repeat(["cat", "dog", "eel"], [80, 10, 10])
    mlp = make_estimator(early_stopping=True, learning_rate_init=0.2, random_state=seed).fit(
        np.zeros((100, 1)), y
    )
    assert mlp.predict([[0]]).tolist() == ["cat"]
    assert mlp.best_validation_score_ == 0.8
    assert len(mlp.validation_loss_curve_) == mlp.n_iter_ == mlp.t_ / 90


@pytest.mark.parametrize("warm_start", [False, True])
def test_partial_fit_accepts_a_declared_class_in_a_later_batch(warm_start):
    mlp = make_estimator(warm_start=warm_start, class_weight={"d": 2})
    mlp.partial_fit(X[:3], ["a", "b", "c"], classes=list("abcd"))
    before = mlp.predict_proba(X[3:4])
    after = mlp.partial_fit(X[3:4], ["d"]).predict_proba(X[3:4])
    assert after.shape == (1, 4) and after[0, 3] > before[0, 3]


def test_a_long_loop_of_partial_fit_is_compiled_and_equals_scikit_learns():
    options = {"batch_size": 12, "shuffle": False, "activation": "tanh", "learning_rate_init": 0.001}
    ours, theirs = make_estimator(**options), make_estimator(neural_network.MLPClassifier, **options)
    for mlp in (ours, theirs) * 12:
        mlp.partial_fit(X, Y, classes=list("abc"))
    assert ours.backend_ == "native"
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-10)


def test_partial_fit_continues_after_pickling():
    mlp = make_estimator(dropout=0.2, batch_size=16).partial_fit(X, Y, classes=list("abc"))
    reference = pickle.loads(pickle.dumps(mlp))
    assert_array_equal(reference.partial_fit(X, Y).coefs_[0], mlp.partial_fit(X, Y).coefs_[0])


def test_earlier_fitted_attributes_are_not_mutated():
    mlp = make_estimator(warm_start=True).fit(X, Y)
    results = mlp.coefs_, mlp.loss_curve_
    before = pickle.dumps(results)
    mlp.set_params(early_stopping=True).fit(X, Y).set_params(solver="lbfgs").fit(X, Y)
    assert pickle.dumps(results) == before


def test_warnings_and_printing(capsys):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        mlp = make_estimator(max_iter=2, verbose=True).fit(X, Y)
    assert capsys.readouterr().out.splitlines()[1] == f"Iteration 2, loss = {mlp.loss_:.8f}"
    with pytest.warns(ConvergenceWarning, match="lbfgs"):
        make_estimator(max_iter=2, solver="lbfgs", verbose=True).fit(X, Y)
    assert capsys.readouterr().out.count("loss =") == 2
    with pytest.warns(UserWarning, match="clipped"):
        make_estimator(batch_size=1000, n_iter_no_change=1, tol=1).fit(X, Y)


def test_early_stopping_keeps_the_best_weights_of_a_fit_that_diverges():
    mlp = make_estimator(
        MLPRegressor, activation="identity", solver="sgd", learning_rate_init=2, early_stopping=True
    )
    with pytest.warns(ConvergenceWarning, match="diverged"):
        mlp.fit(X[:80], X[:80, 0], X_val=X[80:], y_val=X[80:, 0])
    assert len(mlp.validation_scores_) == mlp.n_iter_ < 10
    assert mlp.score(X[80:], X[80:, 0]) == pytest.approx(max(mlp.validation_scores_))


def test_ctrl_c_keeps_the_epochs_so_far():
    class InterruptingStream(io.StringIO):
        def write(self, text):
            if text.startswith("Iteration 3"):
                raise KeyboardInterrupt

    with redirect_stdout(InterruptingStream()), pytest.warns(UserWarning, match="interrupted"):
        mlp = make_estimator(verbose=True).fit(X, Y)
    assert_array_equal(mlp.coefs_[0], make_estimator(max_iter=3).fit(X, Y).coefs_[0])


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            pd.DataFrame({"age": [1, 2], "sex": ["f", "m"], "town": ["x", None]}),
            "text in columns 'sex', 'town'",
        ),
        (
            pd.DataFrame({"age": [1, None], "sex": ["f", "m"]}),
            r"'sex'.*\n.*missing values \(NaN\) in column 'age'",
        ),
        (pd.DataFrame({"age": [1, 2], "sex": pd.Categorical(["f", "m"])}), "text in column 'sex'"),
        (
            pd.DataFrame({"age": pd.array([1, None], "Int64"), "mass": [1.0, 2.0]}),
            "missing.* in column 'age'",
        ),
        (np.array([[1, 2], [3, np.inf]]), "infinity in column 1"),
        ([[1, None], [3, 4]], "missing.* in column 1"),
        (sparse.csr_array([[0, 0], [0, np.nan]]), "missing.* in column 1"),
    ],
)
def test_invalid_values_are_reported_by_column(estimator_class, table, message):
    with pytest.raises(ValueError, match=message):
        estimator_class().fit(table, [0, 1])


def test_predict_reports_invalid_values_by_column():
    mlp = make_estimator().fit(pd.DataFrame(X, columns=list("uvw")), Y)
    with pytest.raises(ValueError, match="column 'v'"):
        mlp.predict(pd.DataFrame({"u": [0], "v": [np.nan], "w": [0]}))


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"activation": "invalid"}, lambda m: m.fit(X, Y), "'activation' parameter"),
        ({"activation": ["relu", "invalid"]}, lambda m: m.fit(X, Y), "'activation' parameter.*'invalid'"),
        ({"activation": ["relu"]}, lambda m: m.fit(X, Y), "1 for 2 hidden layers"),
        ({"dropout": [0.5, 1]}, lambda m: m.fit(X, Y), r"in \[0, 1\)"),
        ({"dropout": 0.5, "solver": "lbfgs"}, lambda m: m.fit(X, Y), "lbfgs has none"),
        ({"hidden_layer_sizes": (3, 0)}, lambda m: m.fit(X, Y), "must be > 0"),
        ({"early_stopping": True}, lambda m: m.fit(X[:8], Y[:8]), "too small"),
        ({"early_stopping": True}, lambda m: m.partial_fit(X, Y), "does not support"),
        ({"class_weight": "balanced"}, lambda m: m.partial_fit(X, Y), "pass a dict"),
        ({"warm_start": True}, lambda m: m.fit(X[:2], ["a", "b"]), "classes of the last fit"),
        ({"warm_start": True, "hidden_layer_sizes": 2}, lambda m: m.fit(X, Y), "fitted layers"),
        ({"solver": "sgd", "activation": "identity"}, lambda m: m.fit(X * 1e200, Y), "non-finite.*Scale"),
        ({}, lambda m: m.partial_fit(X[:1], ["z"]), r"y has \['z'\]"),
        ({}, lambda m: m.partial_fit(X, Y, classes=["a", "b"]), "differs"),
        ({}, lambda m: m.fit(X, Y, -np.ones(len(X))), "Negative"),
        ({}, lambda m: m.fit(X, Y, X_val=X), "passed together"),
    ],
)
def test_failed_fit_raises_and_keeps_the_previous_fit(options, call, message):
    mlp = make_estimator(max_iter=2).fit(X, Y)
    probabilities, curve, params = mlp.predict_proba(X), list(mlp.loss_curve_), mlp.get_params()
    with pytest.raises(ValueError, match=message):
        call(mlp.set_params(**options))
    assert_array_equal(mlp.set_params(**params).predict_proba(X), probabilities)
    assert mlp.loss_curve_ == curve


def test_a_first_fit_that_fails_leaves_it_unfitted():
    mlp = MLPRegressor("poisson")
    with pytest.raises(ValueError, match="for counts"):
        mlp.fit(X, X[:, 0])
    with pytest.raises(NotFittedError):
        mlp.predict(X)
    with pytest.raises(ValueError, match="classes must be passed"):
        MLPClassifier().partial_fit(X, Y)
