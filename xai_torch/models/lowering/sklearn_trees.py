"""scikit-learn's trees, forests and gradient boosters."""

import copy
import math
from typing import Any

import treelite
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from xai_torch.models.arithmetic import SINGLE
from xai_torch.models.lowering.heads import Head
from xai_torch.models.lowering.treelite_forests import meaning, read_forest

_SINGLE_TREES = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)
_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BOOSTERS = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
HISTOGRAM = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
FAMILY = (*_SINGLE_TREES, *_FORESTS, *_BOOSTERS, *HISTOGRAM)


def read(estimator: Any) -> Head:
    model = treelite.sklearn.import_model(_importable(estimator))
    # This loss predicts half the log-odds.
    forest = read_forest(
        model, scale=2.0 if getattr(estimator, "loss", None) == "exponential" else 1.0
    )
    kind, link = meaning(model, is_classifier(estimator))
    if kind == "logit" and not isinstance(estimator, (*_BOOSTERS, *HISTOGRAM)):
        kind = "probability"
    inputs = [
        (j, () if isinstance(estimator, HISTOGRAM) else (SINGLE,))
        for j in range(estimator.n_features_in_)
    ]
    # This booster alone gives a logit of exactly 0 to the second class.
    border = -math.ulp(0.0) if isinstance(estimator, _BOOSTERS) else 0.0
    return Head(forest, inputs, kind, link, border, get_tags(estimator).input_tags.allow_nan)


def _importable(estimator: Any) -> Any:
    """The model in a form that treelite reads rightly."""
    if isinstance(estimator, _SINGLE_TREES):
        forest = (
            ensemble.RandomForestClassifier
            if is_classifier(estimator)
            else ensemble.RandomForestRegressor
        )(1)
        fitted = {name: value for name, value in vars(estimator).items() if name.endswith("_")}
        vars(forest).update(fitted, estimators_=[estimator])
        return forest
    importable = copy.copy(estimator)
    if isinstance(estimator, HISTOGRAM):
        # treelite refuses text categories, so the booster's own encoder is lowered as a step.
        importable._preprocessor = None
    if isinstance(estimator, _BOOSTERS):
        # Early stopping leaves fewer trees than were asked for.
        importable.n_estimators = len(estimator.estimators_)
    return importable
