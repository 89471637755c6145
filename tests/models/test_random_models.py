"""Models whose family, settings, data and task all come from a seed."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn import ensemble, linear_model, naive_bayes, neural_network, tree
from sklearn.base import is_classifier

import xai_torch as xt
from tests.models.libraries import assert_same_as_library, edgy_rows, mixed_table

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "error:.*runs on the host"
)


def family(module, name, random):
    return getattr(module, name + random.choice(["Classifier", "Regressor"]))


def random_trees(name, random):
    depth, count, rate = (
        int(random.integers(1, 8)),
        int(random.integers(1, 9)),
        random.uniform(0.05, 0.9),
    )
    module, options = {
        "DecisionTree": (tree, {"min_samples_leaf": count}),
        "RandomForest": (ensemble, {"n_estimators": count, "max_features": rate}),
        "ExtraTrees": (ensemble, {"n_estimators": count}),
        "GradientBoosting": (ensemble, {"n_estimators": count, "learning_rate": rate}),
        "HistGradientBoosting": (
            ensemble,
            {"max_iter": count, "max_bins": int(random.integers(8, 255))},
        ),
        "XGB": (
            xgb,
            {"n_estimators": count, "learning_rate": rate, "enable_categorical": True, "n_jobs": 1},
        ),
        "LGBM": (
            lgb,
            {
                "n_estimators": count,
                "zero_as_missing": rate > 0.6,
                "min_data_per_group": 5,
                "verbose": -1,
            },
        ),
    }[name]
    return family(module, name, random)(max_depth=depth, random_state=0, **options)


def fitted(model, table, score, random):
    cuts = np.quantile(score, np.linspace(0, 1, random.integers(3, 7))[1:-1])
    return model.fit(table, np.digitize(score, cuts) if is_classifier(model) else score)


@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize(
    "name",
    [
        "DecisionTree",
        "RandomForest",
        "ExtraTrees",
        "GradientBoosting",
        "HistGradientBoosting",
        "XGB",
        "LGBM",
    ],
)
def test_random_trees_equal_their_library_on_thresholds_and_gaps(name, seed):
    random = np.random.default_rng([seed, len(name)])
    table, score = mixed_table(seed, int(random.integers(60, 400)))
    table = table.astype({"town": "category"}) if name[0] in "HXL" else table.drop(columns="town")
    table = table.fillna({"tiny": 0}) if name == "GradientBoosting" else table
    model = fitted(random_trees(name, random), table, score, random)
    box = xt.wrap(model, table)
    assert_same_as_library(box, model, edgy_rows(box, table, 600), 1e-5 if name == "XGB" else 1e-12)


@pytest.mark.parametrize("seed", range(15))
def test_random_layers_equal_their_library(seed):
    random = np.random.default_rng(seed)
    X, new = random.normal(size=(2, 150, random.integers(1, 9))) * 10.0 ** random.integers(-2, 3)
    hidden = {
        "hidden_layer_sizes": random.integers(1, 9, random.integers(1, 4)).tolist(),
        "max_iter": 10,
    }
    model = [
        family(neural_network, "MLP", random)(
            activation=str(random.choice(["relu", "tanh"])), random_state=0, **hidden
        ),
        linear_model.LogisticRegression(C=random.lognormal()),
        linear_model.Ridge(random.lognormal()),
        naive_bayes.GaussianNB(),
        naive_bayes.BernoulliNB(alpha=random.lognormal(), binarize=abs(X[0, 0])),
    ][seed % 5]
    model = fitted(model, X, X @ random.normal(size=X.shape[1]), random)
    assert_same_as_library(xt.wrap(model, X), model, np.vstack([X, new]), 1e-10)
