"""scikit-learn estimators: its own two MLPs with compiled steps, and two ensembles for raw tables."""

from ..io.pickling import register_pickle_names as _register_pickle_names
from .classifier import MLPClassifier
from .regressor import MLPRegressor
from .tabular.estimators import TabularClassifier, TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

_register_pickle_names(__name__)
