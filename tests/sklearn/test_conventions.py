"""scikit-learn's own checks of an estimator."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest
from sklearn import base, neural_network, preprocessing
from sklearn.utils.estimator_checks import parametrize_with_checks

import tinygrad_nn
from tinygrad_nn.sklearn import MLPClassifier, MLPRegressor


# Smaller and faster than the defaults, yet able to reach the scores that the checks ask for.
@parametrize_with_checks(
    [
        cls(hidden_layer_sizes=10, learning_rate_init=0.02, max_iter=30)
        for cls in (MLPClassifier, MLPRegressor)
    ]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("ours", [MLPClassifier, MLPRegressor])
def test_every_method_takes_scikit_learns_arguments_in_order_with_its_defaults(ours):
    theirs = getattr(neural_network, ours.__name__)

    def get_arguments(cls, method):
        found = inspect.signature(getattr(cls, method)).parameters.values()
        return [(argument.name, argument.kind, argument.default) for argument in found]

    methods = [name for name in dir(theirs) if not name.startswith(("_", "set_"))]
    for method in ("__init__", *methods):
        expected = get_arguments(theirs, method)
        assert get_arguments(ours, method)[: len(expected)] == expected


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def find_private_names(source):
    """Private parts of imports from scikit-learn, and private names that its classes have or look for."""
    used = [base.BaseEstimator, base.ClassifierMixin, base.RegressorMixin, preprocessing.LabelBinarizer]
    theirs = {name for cls in used for name in dir(cls)} | {"_parameter_constraints", "_estimator_type"}
    nodes, imported, found = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if path[0] == "sklearn" and not getattr(node, "level", 0):
                imported.add(alias.asname or alias.name.partition(".")[0])
                found.update(path)
    for node in nodes:
        names = [getattr(node, field, None) for field in ("attr", "id", "name", "value")]
        found.update(name for name in names if isinstance(name, str) and name in theirs)
        if isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in imported:
            found.add(node.attr)
    return set(filter(is_private, found))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from sklearn.utils._param_validation import Interval", "_param_validation"),
        ("from sklearn.utils.validation import _check_sample_weight", "_check_sample_weight"),
        ("import sklearn.utils._tags", "_tags"),
        ("from sklearn import utils\nutils.validation._num_samples(X)", "_num_samples"),
        ("class A: _parameter_constraints = {}", "_parameter_constraints"),
        ("self._validate_params()", "_validate_params"),
        ("getattr(self, '_get_param_names')", "_get_param_names"),
    ],
)
def test_the_scan_finds_a_private_name(source, name):
    assert find_private_names(source) == {name}


def test_the_package_uses_no_private_name_of_scikit_learn():
    sources = {path: path.read_text("utf-8") for path in Path(tinygrad_nn.__file__).parent.rglob("*.py")}
    found = {path.name: find_private_names(text) for path, text in sources.items() if "sklearn" in text}
    assert "base.py" in found and not any(found.values()), found


VALUES = [-1, 0, 1, 0.5, 1.0, 2.5, True, None, "auto", "invalid", np.inf, np.nan, object()]


@pytest.mark.parametrize("ours", [MLPClassifier, MLPRegressor])
def test_a_parameter_is_rejected_exactly_if_scikit_learn_rejects_it(ours):
    theirs = getattr(neural_network, ours.__name__)

    def is_rejected(cls, name, value):
        with pytest.raises(ValueError) as caught:  # if the parameter is valid, the empty data raises
            cls(**{name: value}).fit(np.zeros((0, 1)), [])
        return f"The {name!r} parameter of {cls.__name__} must be" in str(caught.value)

    for name in ours().get_params():
        assert is_rejected(ours, name, object()), name
    for name in theirs().get_params():
        for value in VALUES:
            assert is_rejected(ours, name, value) == is_rejected(theirs, name, value), (name, value)
