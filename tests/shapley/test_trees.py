from functools import partial

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, tree
from xgboost import XGBClassifier, XGBRegressor

import xai_torch as xt
from tests.explainers import assert_same
from tests.oracles.shapley import interaction_matrix
from tests.samples import binary_points, loan_risk, loans, on_raw_frame
from xai_torch.shapley import patterns

X = np.random.default_rng(0).normal(size=(300, 70)).astype(np.float32).astype(float)
Y = X[:, 0] * X[:, 69] + np.sin(X[:, 2:68:6]).sum(1)


@pytest.fixture(params=[-1, 32], ids=["walks", "patterns"], autouse=True)
def route(request, monkeypatch):
    monkeypatch.setattr(patterns, "_MOST_SLOTS", request.param)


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


def brute_force_pairs(output, row, background, player_of):
    """From the library's own `output` on every masked input."""
    players = max(player_of) + 1
    masks = (binary_points(players)[:, player_of] > 0).repeat(len(background), 0)
    inputs = pd.concat([background] * 2**players, ignore_index=True)
    for j, name in enumerate(inputs):
        inputs.loc[masks[:, j], name] = row[name]
    v = output(inputs).astype(float).reshape(2**players, -1).mean(1)
    return interaction_matrix(v.tolist(), players)


OUTPUTS = {
    "two classes": lambda model, rows: -model.decision_function(rows),
    "xgboost": lambda model, rows: model.predict(rows, output_margin=True)[:, 0],
    "two targets": lambda model, rows: model.predict(rows)[:, 0],
    "lightgbm": lambda model, rows: model.predict(rows, raw_score=True)[:, 0],
}


@pytest.mark.parametrize("name", MIXED)
def test_pairs_of_columns_and_of_groups_equal_brute_force_over_all_of_the_data(name):
    model = MIXED[name]()
    box = xt.wrap(model, FRAME)
    first = 0 if box.classes is None else box.classes[0]
    output = partial(OUTPUTS.get(name, lambda model, rows: model.predict_proba(rows)[:, 0]), model)
    for player_of in ([0, 1, 2, 3, 4], [0, 1, 2, 1, 0]):
        players = xt.Players.mask(player_of)
        explainer = xt.LogicSHAP(box, FRAME, players=players, target=first)
        result = explainer.interactions(FRAME[:40])
        assert result.exact and not result.stderr.any()
        # The first row has no housing, and the second no income.
        for i in (0, FRAME["income"].isna().argmax()):
            expected = brute_force_pairs(output, FRAME.iloc[i], FRAME, player_of)
            np.testing.assert_allclose(result.values[i], expected, atol=2e-6)
        assert_same(result.attribution, explainer.explain(FRAME[:40]), 1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_pairs_of_random_deep_trees_equal_brute_force(seed):
    random = np.random.default_rng(seed)
    data = pd.DataFrame(random.integers(4, size=(200, 7)).astype(float)).add_prefix("x")
    model = ensemble.ExtraTreesRegressor(3, max_features=1, random_state=seed)
    model.fit(data, random.normal(size=len(data)))
    result = xt.LogicSHAP(model, data, background=data[:40]).interactions(data[-2:])
    expected = brute_force_pairs(model.predict, data.iloc[-1], data[:40], list(range(7)))
    np.testing.assert_allclose(result.values[1], expected, atol=1e-12)


@pytest.mark.parametrize("cells", [2**23, 500], ids=["all leaves remembered", "some"])
def test_rows_alone_have_the_values_that_they_have_together(cells, monkeypatch):
    monkeypatch.setattr(patterns, "_MEMO_CELLS", cells)
    # A path of more than 16 features has a key of two halves.
    data = 1.0 * (X[:, :24] > 1.5)
    model = tree.DecisionTreeRegressor(random_state=0).fit(data, Y)
    assert model.get_depth() > 20
    explainer = xt.LogicSHAP(model, data, background=50)
    together = explainer.explain(data[:40])
    assert not together.residual.any()
    for i in (0, 1, 2, 0):
        assert_same(explainer.explain(data[i : i + 1]), together[i : i + 1], 1e-12)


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
