"""An estimator's cached networks and steps are compiled, and never stale."""

import copy
import gc
import pickle
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import tinygrad_nn as nn
from tinygrad_nn.sklearn import MLPClassifier, MLPRegressor
from tinygrad_nn.sklearn.convergence import ConvergenceTracker

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(24, 3))
Y = X.argmax(1)


def make_fitted(estimator_class=MLPClassifier, **options):
    defaults = {
        "hidden_layer_sizes": [4],
        "activation": ["tanh"],
        "learning_rate_init": 0.01,
        "random_state": 0,
    }
    return estimator_class(**defaults | options).partial_fit(
        X, Y, **({"classes": [0, 1, 2]} if estimator_class is MLPClassifier else {})
    )


def predict_with_numpy(mlp, x):
    hidden = {"tanh": np.tanh, "logistic": special.expit}[mlp.activation[0]]
    return special.softmax(
        hidden(x @ mlp.coefs_[0] + mlp.intercepts_[0]) @ mlp.coefs_[1] + mlp.intercepts_[1], 1
    )


@pytest.fixture
def compiled(monkeypatch):
    """The compiler of each compilation."""
    compilers = []
    monkeypatch.setattr(nn.compiler.settings, "on_compile", compilers.append)
    return compilers


@pytest.fixture
def compile_immediately(monkeypatch):
    """Everything is compiled at its first call."""
    monkeypatch.setattr(nn.compiler.settings, "auto_backend", "native")


def test_online_learning_compiles_its_step_and_its_prediction_once_each(compiled):
    mlp = make_fitted(dropout=0.1, class_weight={0: 2})
    for _ in range(1500):
        mlp.partial_fit(X, Y).predict_proba(X[:1])
    assert [compiler.backend for compiler in compiled] == ["native", "native"]
    assert_allclose(mlp.predict_proba(X[:1]), predict_with_numpy(mlp, X[:1]))
    assert mlp.backend_ == "native" and len(mlp.loss_curve_) == 1501


def test_a_large_prediction_is_compiled(compiled):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 64))
    mlp = MLPClassifier(activation=["tanh"]).partial_fit(x[:9], np.arange(9) % 3, classes=[0, 1, 2])
    assert_allclose(mlp.predict_proba(x), predict_with_numpy(mlp, x))
    assert compiled
    x[77_777, 5] = np.nan
    with pytest.raises(ValueError, match=r"NaN\) in column 5"):
        mlp.predict_proba(x)


@pytest.mark.parametrize(
    ("estimator_class", "options"), [(MLPClassifier, {}), (MLPRegressor, {"loss": "poisson"})]
)
def test_early_stopping_compiles_its_validation(estimator_class, options, compiled):
    mlp = estimator_class(
        early_stopping=True, max_iter=5000, tol=1e9, n_iter_no_change=2, random_state=0, **options
    )
    mlp.fit(X, Y, 1.0 + Y)
    assert [compiler.backend for compiler in compiled] == ["native", "native"]


@pytest.mark.parametrize(("max_iter", "backend"), [(2, "numpy"), (300, "native")])
def test_lbfgs_reports_its_backend(max_iter, backend, compiled):
    mlp = MLPRegressor(hidden_layer_sizes=8, solver="lbfgs", max_iter=max_iter, tol=0, random_state=0)
    assert mlp.fit(X, Y, 1.0 + Y).backend_ == backend
    assert bool(compiled) == (backend == "native")


def test_threads_predict_with_the_current_weights(compile_immediately):
    mlp = make_fitted()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            mlp.coefs_[0] *= -1.5
            predictions = pool.map(lambda row: mlp.predict_proba(X[row % 24][None]), range(240))
            assert_allclose(np.vstack(list(predictions)), np.tile(predict_with_numpy(mlp, X), (10, 1)))


ACTIONS = {
    "step": lambda mlp: mlp.partial_fit(X, Y),
    "weighted step": lambda mlp: mlp.partial_fit(X, Y, 1.0 + Y),
    "sparse step": lambda mlp: mlp.partial_fit(sparse.csr_array(X), Y),
    "write": lambda mlp: mlp.coefs_[1].put(2, -mlp.coefs_[1].take(2)),
    "replace": lambda mlp: setattr(mlp, "intercepts_", [part + 0.1 for part in mlp.intercepts_]),
    "list item": lambda mlp: mlp.activation.__setitem__(0, "logistic"),
    "alpha": lambda mlp: setattr(mlp, "alpha", 1.0),
    "solver": lambda mlp: mlp.set_params(solver="sgd", learning_rate="invscaling"),
    "class weight": lambda mlp: mlp.class_weight.update({1: 3}),
    "train a shallow copy": lambda mlp: copy.copy(mlp).partial_fit(X, Y),
}


@settings(max_examples=6)
@given(st.lists(st.sampled_from(list(ACTIONS)), min_size=4, max_size=8))
def test_an_estimator_acts_as_one_that_is_pickled_before_every_call(actions):
    mlp, reference = make_fitted(class_weight={}, dropout=0.2), make_fitted(class_weight={}, dropout=0.2)
    for name in ["step", *actions, "step"]:
        reference = pickle.loads(pickle.dumps(reference))
        ACTIONS[name](reference)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nn.compiler.settings, "auto_backend", "native")
            mlp = mlp if name != "step" or mlp.backend_ == "native" else copy.deepcopy(mlp)
            ACTIONS[name](mlp)
            assert_allclose(mlp.predict_proba(X), predict_with_numpy(reference, X), 1e-8)
    assert (mlp.backend_, reference.backend_) == ("native", "numpy")


class PReLU(nn.Module):
    def __init__(self):
        self.slope = nn.Tensor(0.25, requires_grad=True)

    def forward(self, x):
        return np.where(x > 0, x, self.slope * x)


@pytest.mark.parametrize(
    "options", [{"batch_size": 12}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=str
)
@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_partial_fit_that_is_interrupted_leaves_the_earlier_fit(failure, options, compile_immediately):
    mlp, reference = (make_fitted(activation=PReLU(), **options).partial_fit(X, Y) for _ in range(2))

    def trace(frame, event, argument):
        """Raise once the epoch is recorded and the learning rate is updated."""
        if frame.f_code is not ConvergenceTracker.record_epoch.__code__:
            return None
        if event == "return":
            raise failure
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with pytest.raises(failure):
            mlp.partial_fit(X, Y, 1.0 + Y)
    finally:
        sys.settrace(previous)
    assert (mlp.t_, mlp.loss_curve_) == (reference.t_, reference.loss_curve_)
    assert_array_equal(mlp.predict_proba(X), reference.predict_proba(X))
    assert_allclose(
        mlp.partial_fit(X, Y).predict_proba(X), reference.partial_fit(X, Y).predict_proba(X), 1e-10
    )


def test_a_partial_fit_that_diverges_in_its_second_batch_leaves_the_earlier_fit(compile_immediately):
    mlp, reference = (make_fitted(MLPRegressor, batch_size=12, shuffle=False) for _ in range(2))
    with pytest.raises(ValueError, match="non-finite"):
        mlp.partial_fit(X, np.repeat([1, 1e200], 12))
    assert_allclose(mlp.partial_fit(X, Y).predict(X), reference.partial_fit(X, Y).predict(X), 1e-10)


class ArraySubclass(np.ndarray):
    """An array that bypasses the validation fast path."""


def get_outcome(mlp, *arrays):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = mlp.partial_fit(*arrays).coefs_[0].tolist()
        except (ValueError, TypeError) as error:
            result = repr(error)
    return result, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_plain_arrays_get_the_results_and_errors_of_the_full_checks(estimator_class):
    nonfinite = np.where(X > 1, np.inf, X)
    labels = [
        Y,
        Y + 1,
        Y - 1,
        Y / 2,
        Y * 1.0,
        Y * 1e300,
        Y > 0,
        Y.astype("u1"),
        Y.astype(str),
        Y[:, None],
        Y[1:],
        X,
    ]
    cases = [
        (x, Y) for x in (X.astype("f4"), np.asfortranarray(X), nonfinite, X[:, :2], X[:, 0], X[..., None])
    ]
    cases += [(X, y) for y in (*labels, nonfinite[:, 0])] + [(X[:0], Y[:0]), (X.astype("f4"), Y * 1e300)]
    cases += [(X, Y, weights) for weights in (X[:, 0], X[:, 0] ** 2, nonfinite[:, 0], X**2, Y * 0.0)]
    mlp = make_fitted(estimator_class)
    for case in cases:
        subclass_views = [array.view(ArraySubclass) for array in case]
        assert get_outcome(copy.deepcopy(mlp), *case) == get_outcome(copy.deepcopy(mlp), *subclass_views)


def test_plain_arrays_skip_scikit_learns_checks(monkeypatch):
    classifier, regressor = make_fitted(class_weight={0: 2}), make_fitted(MLPRegressor)
    for name in ("validate_data", "check_array"):
        monkeypatch.setattr(f"tinygrad_nn.sklearn.input_validation.{name}", None)
    for mlp in (classifier, regressor):
        assert mlp.partial_fit(X, Y, 1.0 + Y).predict(X).shape == Y.shape


def test_workspace_is_not_an_attribute_and_is_freed_with_the_estimator():
    mlp = make_fitted()
    before = vars(mlp).copy()
    mlp.predict(X)
    assert vars(mlp).keys() == before.keys()
    mlp_ref = weakref.ref(mlp)
    del mlp
    gc.collect()
    assert mlp_ref() is None


def test_inconsistent_fitted_attributes_raise():
    mlp = make_fitted()
    for name, value, message in [
        ("coefs_", mlp.coefs_[:1], "n_layers_ is 3"),
        ("coefs_", [mlp.coefs_[0], mlp.coefs_[1][:2]], "coefs_ has shapes"),
        ("intercepts_", mlp.intercepts_[::-1], "intercepts_ has 3 values"),
        ("activation", "invalid", "'invalid' is unknown"),
        ("activation", PReLU(), "has not fitted"),
    ]:
        edited = copy.copy(mlp)
        setattr(edited, name, value)
        with pytest.raises(ValueError, match=message):
            edited.predict(X)
