import numpy as np
import pytest
import shap
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, tree
from xgboost import XGBClassifier, XGBRegressor

import xai_torch as xt
from tests.samples import loan_risk, loans, on_raw_frame
from xai_torch.shapley import trees

X = np.random.default_rng(0).normal(size=(300, 70)).astype(np.float32).astype(float)
Y = X[:, 0] * X[:, 69] + np.sin(X[:, 2:68:6]).sum(1)


@pytest.fixture(params=[-1, 32], ids=["walks", "patterns"], autouse=True)
def route(request, monkeypatch):
    monkeypatch.setattr(trees, "_MOST_SLOTS", request.param)
    monkeypatch.setattr(trees, "_PAIRS_A_NODE", 0)


@pytest.mark.parametrize(
    "model",
    [
        tree.DecisionTreeRegressor(random_state=0),
        ensemble.RandomForestRegressor(4, max_depth=6, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=8, random_state=0),
        LGBMRegressor(n_estimators=5, num_leaves=8, verbose=-1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_values_equal_those_of_shaps_interventional_tree_explainer(model):
    model.fit(X, Y)
    # shap compares in float32, so these rows stay off the thresholds.
    rows, background = np.random.default_rng(1).normal(size=(2, 20, 70))
    result = xt.LogicSHAP(model, X, background=background).explain(rows)
    theirs = shap.TreeExplainer(model, background, feature_perturbation="interventional")(rows)
    assert (result.design, result.exact) == ("trees", True)
    np.testing.assert_allclose(result.values, theirs.values, atol=1e-6)
    np.testing.assert_allclose(result.base_values, theirs.base_values, atol=1e-6)


FRAME, LABELS = loans(300)
FRAME["housing"] = FRAME["housing"].astype("category").mask(FRAME.index % 11 == 0)
THREE = np.digitize(loan_risk(FRAME), [-0.5, 1])
MIXED = {
    "two classes": lambda: ensemble.HistGradientBoostingClassifier(max_iter=4, max_depth=4).fit(
        FRAME, LABELS
    ),
    "xgboost": lambda: XGBClassifier(n_estimators=3, max_depth=4, enable_categorical=True).fit(
        FRAME, THREE
    ),
    "two targets": lambda: XGBRegressor(n_estimators=3, enable_categorical=True).fit(
        FRAME, np.c_[THREE, FRAME["debt"]]
    ),
    "lightgbm": lambda: LGBMClassifier(n_estimators=3, num_leaves=6, verbose=-1).fit(FRAME, THREE),
    "pipeline": lambda: on_raw_frame(
        ensemble.ExtraTreesClassifier(3, max_depth=6, random_state=0), FRAME, THREE
    ),
    "deep pipeline": lambda: on_raw_frame(
        tree.DecisionTreeClassifier(random_state=0), FRAME, LABELS
    ),
}


@pytest.mark.parametrize("name", MIXED)
def test_categories_missing_values_and_targets_agree_with_enumeration(name):
    box = xt.wrap(MIXED[name](), FRAME)
    for target in (None, *([0, 1] if box.classes is None else box.classes[:2])):
        options = {"background": FRAME[-30:], "target": target}
        # Any rule turns the trees' route off.
        read, listed = (
            xt.LogicSHAP(box, FRAME, **options, rules=r).explain(FRAME[:25])
            for r in (None, "age > 0")
        )
        assert (read.design, listed.design) == ("trees", "enumeration")
        torch.testing.assert_close(
            (read.values, read.base_values), (listed.values, listed.base_values), atol=2e-6, rtol=0
        )


def test_two_standard_errors_cover_the_choice_of_background():
    model = ensemble.RandomForestRegressor(5, max_depth=5, random_state=0).fit(
        X[:, :5], X[:, :5].sum(1)
    )
    box = xt.wrap(model, X[:, :5])
    truth = xt.LogicSHAP(box, X[:, :5], background=300).explain(X[:4, :5])
    runs = [
        xt.LogicSHAP(box, X[:, :5], background=40, random_state=seed).explain(X[:4, :5])
        for seed in range(40)
    ]
    assert not truth.stderr.any()
    assert (
        0.9
        <= torch.stack([(run.values - truth.values).abs() <= 2 * run.stderr for run in runs])
        .double()
        .mean()
        <= 0.99
    )
