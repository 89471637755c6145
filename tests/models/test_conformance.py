"""Every estimator that can be fitted answers through `wrap` as it does itself."""

import warnings

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import linear_model
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import all_estimators, get_tags

import xai_torch as xt

METHODS = ("predict", "predict_proba", "decision_function", "score_samples")
RANDOM = np.random.default_rng(0)
# Counts and positive targets suit every estimator. Three blobs give the clusterers work.
BLOBS = RANDOM.integers(0, 3, 150)
ALL = pd.DataFrame(RANDOM.integers(0, 4, (150, 3)) + 3.0 * np.eye(3)[BLOBS], columns=list("abc"))
X, FRESH = ALL[:100], ALL[100:]
SCORE = (X.a + X.b * X.c / 4 + RANDOM.random(100)).to_numpy()
TARGETS = {
    "two": np.where(np.median(SCORE) < SCORE, "yes", "no"),
    "three": np.array([10, 20, 30])[np.digitize(SCORE, np.quantile(SCORE, [0.33, 0.66]))],
    "labels": (X > 2).to_numpy(int),
    "several": np.c_[BLOBS[:100], np.digitize(SCORE, np.quantile(SCORE, [0.33, 0.66]))],
    "value": SCORE,
    "values": np.c_[SCORE, X.b + 1],
}
SMALL = {"n_estimators": 4, "max_iter": 20, "cv": 2, "random_state": 0}
ARGUMENTS = {
    "GridSearchCV": {"param_grid": {"fit_intercept": [True]}},
    "RandomizedSearchCV": {"param_distributions": {"fit_intercept": [True]}},
    "LocalOutlierFactor": {"novelty": True},
    "GaussianMixture": {"n_components": 3},
    "BayesianGaussianMixture": {"n_components": 3},
    "MeanShift": {"bandwidth": 2.5},
    "AffinityPropagation": {"max_iter": 200, "damping": 0.8},
    "RadiusNeighborsClassifier": {"radius": 6},
    "RadiusNeighborsRegressor": {"radius": 6},
    "QuadraticDiscriminantAnalysis": {"reg_param": 0.1},
    "RANSACRegressor": {"min_samples": 10},
    "OrthogonalMatchingPursuitCV": {"max_iter": 3},
    "CCA": {"n_components": 1},
    "PLSCanonical": {"n_components": 1},
    "LogisticRegressionCV": {"Cs": 2},
    "TheilSenRegressor": {"max_subpopulation": 50},
    "LGBMClassifier": {"verbose": -1, "min_child_samples": 5},
    "LGBMRegressor": {"verbose": -1, "min_child_samples": 5},
}
# Its score is drawn at random, so it is refused.
RANDOM_SCORES = {"BernoulliRBM"}
QUICK = {"Birch", "KernelDensity", "RidgeClassifier", "ExtraTreeClassifier"}
QUICK |= {"OneClassSVM", "KNeighborsClassifier", "PLSRegression", "GaussianMixture"}
BOOSTERS = [xgboost.XGBClassifier, xgboost.XGBRegressor, xgboost.XGBRFClassifier]
BOOSTERS += [lightgbm.LGBMClassifier, lightgbm.LGBMRegressor]
KINDS = [kind for _, kind in all_estimators() if any(hasattr(kind, name) for name in METHODS)]


def instances(kind):
    """With little work to do, and for a meta-estimator, around a classifier and a regressor."""
    if kind.__name__ == "FrozenEstimator":
        return [kind(linear_model.LogisticRegression().fit(X, TARGETS["two"]))]
    needed = kind._get_param_names()
    inner = [linear_model.LogisticRegression(), linear_model.Ridge()]
    given = ARGUMENTS.get(kind.__name__, {})
    if "estimators" in needed or "steps" in needed:
        made = [kind([("one", one)]) for one in inner]
    elif "estimator" in needed and not kind.__module__.startswith("sklearn.ensemble"):
        made = [kind(estimator=one, **given) for one in inner]
    else:
        made = [kind()]
    small = {name: value for name, value in SMALL.items() if name in made[0].get_params(False)}
    return [model.set_params(**small | given) for model in made]


def fitted(kind):
    """The estimator on each kind of target that it takes, with its table."""
    for model in instances(kind):
        tags = get_tags(model)
        targets = ["value", "values"] if tags.target_tags.required else ["value"]
        if is_classifier(model):
            targets = ["two", "three", "labels", "several"]
        columns = list(X) if tags.input_tags.two_d_array else ["a"]
        for target in targets:
            y = TARGETS[target]
            if isinstance(model, xgboost.XGBClassifier) and y.ndim == 1:
                y = np.unique(y, return_inverse=True)[1]
            try:
                model.fit(X[columns], y)
                method = next(name for name in METHODS if hasattr(model, name))
                getattr(model, method)(FRESH[columns])
            except Exception:
                continue
            yield model, columns


def own_probabilities(model, rows):
    try:
        stated = model.predict_proba(rows)
    except (AttributeError, ValueError):
        # A chain of several classes has the method, and fails in it.
        return None
    if not isinstance(stated, list):
        return stated
    return np.hstack([one[:, 1:] if one.shape[1] == 2 else one for one in stated])


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            kind, id=kind.__name__, marks=() if kind.__name__ in QUICK else pytest.mark.long
        )
        for kind in [*KINDS, *BOOSTERS]
        if issubclass(kind, BaseEstimator) and kind.__name__ not in RANDOM_SCORES
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_estimator_answers_as_it_does_itself(kind):
    count = 0
    for model, columns in fitted(kind):
        count += 1
        with warnings.catch_warnings():
            # A conversion that fails its check falls back on the host, with this warning.
            warnings.filterwarnings("error", ".* runs on the host")
            box = xt.wrap(model, X[columns])
        rows = FRESH[columns]
        expected = getattr(model, next(name for name in METHODS if hasattr(model, name)))(rows)
        if box.classes is None:
            assert not (is_classifier(model) or get_tags(model).estimator_type == "clusterer")
            np.testing.assert_allclose(box.predict(rows), expected.squeeze(), 1e-5, 1e-8)
        else:
            np.testing.assert_array_equal(box.predict(rows), expected)
        if (stated := own_probabilities(model, rows)) is not None:
            np.testing.assert_allclose(box.predict_proba(rows), stated, atol=1e-6)
        elif hasattr(model, "decision_function") and not hasattr(model, "predict_proba"):
            raw = box(box.schema.encode(rows)).squeeze(1)
            np.testing.assert_allclose(raw, model.decision_function(rows), 1e-6, 1e-8)
    assert count
