import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import ensemble, linear_model, tree
from sklearn.base import clone, is_classifier
from sklearn.utils import get_tags

import xai_torch as xt
from tests.models.libraries import assert_same_as_library, edgy_rows
from tests.samples import loans
from xai_torch import kernels
from xai_torch.models.lowering import tree_readers

MODELS = [
    tree.DecisionTreeClassifier(),
    tree.DecisionTreeRegressor(),
    tree.ExtraTreeClassifier(max_depth=5),
    ensemble.RandomForestClassifier(6),
    ensemble.RandomForestRegressor(6),
    ensemble.ExtraTreesClassifier(6, max_depth=4, class_weight="balanced"),
    ensemble.GradientBoostingClassifier(n_estimators=8),
    ensemble.GradientBoostingClassifier(n_estimators=8, init="zero"),
    ensemble.GradientBoostingClassifier(n_estimators=200, n_iter_no_change=1, learning_rate=0.9),
    ensemble.GradientBoostingRegressor(n_estimators=8, loss="huber"),
    ensemble.HistGradientBoostingClassifier(max_iter=8),
    ensemble.HistGradientBoostingRegressor(max_iter=8),
    ensemble.HistGradientBoostingRegressor(max_iter=8, loss="poisson"),
    ensemble.HistGradientBoostingRegressor(max_iter=8, loss="quantile", quantile=0.8),
]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_lowered_trees_route_as_their_library_does(model, classes):
    random = np.random.default_rng(classes)
    X = random.normal(size=(300, 4)) * [1, 1e9, 1e-3, 1]
    y = (X[:, 0] * X[:, 3] + random.normal(size=300) / 4 > 0) + (X[:, 1] > 0) * (classes - 2)
    if get_tags(model).input_tags.allow_nan:
        X[(y == 0) & (random.random(300) < 0.4), 2] = np.nan
    model = (
        clone(model)
        .set_params(random_state=0)
        .fit(X, y if is_classifier(model) else y + random.random(300))
    )
    box = xt.wrap(model, X)
    assert_same_as_library(box, model, edgy_rows(box, X))


@pytest.mark.parametrize("regress", [False, True])
def test_a_booster_with_text_categories_gaps_and_unknown_levels(regress):
    frame, y = loans()
    frame["housing"] = pd.Categorical(
        frame["housing"].mask(frame["age"] > 75), ["rent", "boat", "own", "free"]
    )
    frame["zone"] = np.resize([70, 3, 12, 3, 999], len(frame))
    booster = (
        ensemble.HistGradientBoostingRegressor
        if regress
        else ensemble.HistGradientBoostingClassifier
    )
    labels = (y == "bad") + (frame["zone"] == 12) * 1
    model = booster(max_iter=15, categorical_features=["zone", "housing"]).fit(frame, labels)
    box = xt.wrap(model, frame)
    mixed = frame.apply(
        lambda column: column.sample(frac=1, random_state=len(column.name)).reset_index(drop=True)
    )
    mixed.loc[::7, "housing"] = "boat"
    assert_same_as_library(box, model, mixed)


def test_numeric_splits_on_a_category_follow_its_values_not_its_codes():
    frame = pd.DataFrame(
        {"grade": pd.Categorical([5, 1, 3, 9] * 5, [9, 1, 5, 3]), "flag": [True, False] * 10}
    )
    model = tree.DecisionTreeRegressor().fit(frame, [1.0, 2.0, 3.0, 4.0] * 5)
    assert_same_as_library(xt.wrap(model, frame), model, frame)


def test_the_exponential_loss_and_several_targets_are_lowered():
    X = np.random.default_rng(0).normal(size=(100, 3))
    for model in (
        ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=5).fit(X, X[:, 0] > 0),
        ensemble.RandomForestRegressor(3).fit(X, X[:, :2]),
        tree.DecisionTreeRegressor().fit(X, np.ones(100)),
    ):
        assert_same_as_library(xt.wrap(model, X), model, X)


def test_a_tie_breaks_as_in_the_library():
    X, y = np.zeros((4, 1)), ["a", "b", "a", "b"]
    for model in (
        ensemble.GradientBoostingClassifier(),
        ensemble.HistGradientBoostingClassifier(),
        MODELS[0],
    ):
        fitted = clone(model).fit(X, y)
        assert_same_as_library(xt.wrap(fitted, X), fitted, X)


def test_threads_give_the_same_sums(monkeypatch):
    X = np.random.default_rng(0).normal(size=(333, 3))
    box = xt.wrap(ensemble.RandomForestRegressor(4).fit(X, X[:, 0]), X)
    alone = box.predict(X)
    monkeypatch.setattr(kernels, "_THREAD_NANOSECONDS", 1)
    monkeypatch.setattr(kernels.torch, "get_num_threads", lambda: 3)
    np.testing.assert_array_equal(box.predict(X), alone)


def test_a_wrong_lowering_is_caught_and_the_original_is_called(monkeypatch):
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = ensemble.RandomForestRegressor(5, random_state=0).fit(X, X[:, 0])
    # As if the library compared in float64.
    monkeypatch.setattr(tree_readers, "SINGLE", ("add", 0.0))
    with pytest.warns(UserWarning, match="runs on the host.*differs"):
        box = xt.wrap(model, X)
    assert box.on_host
    np.testing.assert_array_equal(box.predict(X), model.predict(X))


def test_trees_that_cannot_be_read_run_on_the_host():
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = ensemble.GradientBoostingRegressor(init=linear_model.Ridge(), n_estimators=3).fit(
        X, X[:, 0]
    )
    with pytest.warns(UserWarning, match="cannot be read"):
        np.testing.assert_array_equal(xt.wrap(model, X).predict(X), model.predict(X))


def test_trees_refuse_what_their_library_refuses_and_have_no_gradient():
    X = np.random.default_rng(0).normal(size=(50, 2))
    box = xt.wrap(ensemble.GradientBoostingRegressor(n_estimators=3).fit(X, X[:, 0]), X)
    with pytest.raises(xt.InputError, match="'x1' is missing in row 0"):
        box.predict(np.array([[0, np.nan]]))
    with pytest.raises(xt.InputError, match="no gradients"):
        box(torch.zeros(1, 2, requires_grad=True))
