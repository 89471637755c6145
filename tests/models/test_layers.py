import numpy as np
import pytest
import torch
from sklearn import (
    discriminant_analysis,
    linear_model,
    naive_bayes,
    neural_network,
    pipeline,
    preprocessing,
    svm,
)
from sklearn.base import clone

import xai_torch as xt
from tests.models.libraries import assert_same_as_library

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "error:.*runs on the host"
)

CLASSIFIERS = [
    linear_model.LogisticRegression(),
    linear_model.LogisticRegression(fit_intercept=False),
    linear_model.RidgeClassifier(),
    linear_model.Perceptron(),
    *(
        linear_model.SGDClassifier(loss=loss, random_state=0)
        for loss in ("hinge", "log_loss", "modified_huber")
    ),
    svm.LinearSVC(),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    naive_bayes.GaussianNB(),
    naive_bayes.BernoulliNB(binarize=2.0),
    naive_bayes.MultinomialNB(),
    naive_bayes.ComplementNB(),
    naive_bayes.CategoricalNB(),
    *(
        neural_network.MLPClassifier((5, 4), name, max_iter=20)
        for name in ("relu", "tanh", "logistic", "identity")
    ),
]
REGRESSORS = [
    linear_model.LinearRegression(),
    linear_model.Lasso(0.01),
    linear_model.ElasticNetCV(cv=2),
    linear_model.BayesianRidge(),
    linear_model.HuberRegressor(),
    linear_model.QuantileRegressor(alpha=0),
    linear_model.SGDRegressor(),
    linear_model.PoissonRegressor(),
    linear_model.GammaRegressor(),
    linear_model.TweedieRegressor(power=0),
    linear_model.TweedieRegressor(power=1.5),
    svm.LinearSVR(),
    neural_network.MLPRegressor(hidden_layer_sizes=(6,), max_iter=20),
    neural_network.MLPRegressor(loss="poisson", hidden_layer_sizes=(6,), max_iter=20),
]


def counts(seed, rows=150):
    return np.random.default_rng(seed).integers(0, 5, (rows, 4)).astype(float)


def seeded(model):
    return clone(model).set_params(
        **{name: 0 for name in model.get_params() if name == "random_state"}
    )


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("model", CLASSIFIERS, ids=str)
def test_a_classifier_equals_its_library(model, classes):
    X = counts(classes)
    model = seeded(model).fit(
        X, np.array(list("abcd"))[(X[:, 0] + X[:, 1] > 4) + (X[:, 2] > 1) * (classes - 2)]
    )
    assert_same_as_library(xt.wrap(model, X), model, counts(9, 1000), 1e-11)


@pytest.mark.parametrize("model", REGRESSORS, ids=str)
def test_a_regressor_equals_its_library(model):
    X = counts(0)
    model = seeded(model).fit(X, 1 + X[:, 0] * X[:, 1] / 4)
    assert_same_as_library(xt.wrap(model, X), model, counts(9, 1000) + 0.25)


@pytest.mark.parametrize(
    "model", [linear_model.Ridge(), neural_network.MLPRegressor(max_iter=3)], ids=str
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_several_targets_in_either_precision(model, dtype, tolerance):
    X = counts(0).astype(dtype)
    model = seeded(model).fit(X, X[:, :3] ** 2)
    assert_same_as_library(xt.wrap(model, X), model, X, tolerance)


def test_a_tiny_variance_far_from_zero_loses_no_digits():
    X = np.random.default_rng(0).normal(1e6, 1e-3, (100, 2))
    model = naive_bayes.GaussianNB().fit(X, X[:, 0] > 1e6)
    assert_same_as_library(xt.wrap(model, X), model, X, 1e-11)


def test_gradients_pass_through_a_scaler():
    X = counts(0) * [1, 10, 100, 1000]
    model = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()).fit(
        X, X.sum(1)
    )
    rows = torch.tensor(X[:1], requires_grad=True)
    xt.wrap(model, X)(rows).sum().backward()
    np.testing.assert_allclose(rows.grad[0], model[1].coef_ / model[0].scale_)


class Cautious(linear_model.LogisticRegression):
    def predict(self, X):
        return self.classes_[(self.predict_proba(X)[:, 1] > 0.9).astype(int)]


def test_a_subclass_that_decides_otherwise_is_caught():
    X = counts(0)
    model = Cautious().fit(X, X[:, 0] + X[:, 1] > 4)
    with pytest.warns(UserWarning, match="rule of its own"):
        np.testing.assert_array_equal(xt.wrap(model, X).predict(X), model.predict(X))
