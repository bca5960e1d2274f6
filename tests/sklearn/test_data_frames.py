"""Feature names, tables from other libraries, and validation data in a Pipeline."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency

from tinygrad_nn.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(50, 10, (30, 2))
Y = X[:, 0] / 10 - 5


def make_regressor():
    return MLPRegressor(hidden_layer_sizes=3, max_iter=3, random_state=0)


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_column_names_consistency(estimator_class):
    check_dataframe_column_names_consistency(estimator_class.__name__, estimator_class(max_iter=2))


def test_missing_value_under_the_fitted_names_reports_its_column():
    frame = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match=r"missing values \(NaN\) in column 'b'"):
        make_regressor().fit(frame, Y).predict(frame.assign(b=np.nan))


def test_to_module_matches_columns_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    regressor = make_regressor().fit(frame, Y)
    predictions = regressor.to_module().predict(frame[["b", "a"]])
    np.testing.assert_allclose(predictions.ravel(), regressor.predict(frame))


def test_pyarrow_null_is_reported_with_its_column_name():
    table = pytest.importorskip("pyarrow").table({"a": [1.0, 2.0], "b": [1, None]})
    with pytest.raises(ValueError, match=r"missing values \(NaN\) in column 'b'\. Fill"):
        make_regressor().fit(table, [1, 2])


@pytest.mark.parametrize(("x", "y", "name"), [([[1, 2], [3]], [1, 2], "X"), ([[1], [2]], [[1, 2], [3]], "y")])
def test_ragged_input_advises_padding(x, y, name):
    with pytest.raises(ValueError, match=f"{name} is ragged.*Pad"):
        make_regressor().fit(x, y)


@pytest.mark.parametrize("routing", [False, True])
def test_pipeline_transforms_validation_data(routing):
    scaler = StandardScaler().fit(X[:20])
    expected = make_regressor().fit(
        scaler.transform(X[:20]), Y[:20], X_val=scaler.transform(X[20:]), y_val=Y[20:]
    )
    regressor, prefix = make_regressor(), "" if routing else "mlpregressor__"
    with sklearn.config_context(enable_metadata_routing=routing):
        if routing:
            regressor.set_fit_request(X_val=True, y_val=True)
        validation = {f"{prefix}X_val": X[20:], f"{prefix}y_val": Y[20:]}
        make_pipeline(StandardScaler(), regressor).fit(X[:20], Y[:20], **validation)
    np.testing.assert_allclose(regressor.validation_loss_curve_, expected.validation_loss_curve_)
