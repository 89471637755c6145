"""By default the game is over all of the data, and error bars hold for any sample of it."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from scipy.special import comb
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor

import xai_torch as xt
from tests.samples import bumpy
from xai_torch.io.bundles.checks import gives_stored_answer, sample_answer
from xai_torch.shapley import patterns, trees


def skewed(count, seed=0):
    random = np.random.default_rng(seed)
    mostly_zero = np.where(random.random(count) < 0.08, random.lognormal(1, 1, count), 0)
    columns = (
        random.lognormal(0, 1.5, count),
        random.pareto(2.2, count),
        random.random(count) < 0.01,
        mostly_zero,
    )
    return np.column_stack([*columns, random.normal(size=count)])


SKEWED = skewed(2000, 7)


def interacting(x):
    return x[:, 0] * x[:, 4] + np.sqrt(x[:, 1]) * (1 + 10 * x[:, 2]) + np.tanh(x[:, 3] + x[:, 4])


def brute_force(predict, rows, data):
    """By the definition, from every coalition and every row of the data."""
    d = data.shape[1]
    coalitions = np.arange(2**d)[:, None] >> np.arange(d) & 1 == 1
    v = np.array(
        [[predict(np.where(known, row, data)).mean() for known in coalitions] for row in rows]
    )
    others = coalitions.sum(1, keepdims=True) - coalitions
    return v @ (np.where(coalitions, 1, -1) / d / comb(d - 1, others))


def errors_and_coverage(runs, truth):
    errors = np.array([run.values.numpy() - truth for run in runs])
    covered = np.abs(errors) <= 2 * np.array([run.stderr.numpy() for run in runs]) + 1e-12
    return (np.linalg.norm(errors, axis=-1) / np.linalg.norm(truth, axis=-1)).mean(), covered.mean()


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBRegressor(n_estimators=10, n_jobs=1),
        lightgbm.LGBMRegressor(
            n_estimators=10, num_leaves=100, min_child_samples=2, verbose=-1, n_jobs=1
        ),
    ],
    ids=["xgboost", "lightgbm"],
)
@pytest.mark.parametrize("bits", [2**29, 2**17], ids=["at once", "in blocks"])
def test_a_boosters_values_are_exact_over_all_of_the_data(model, bits, monkeypatch):
    monkeypatch.setattr(patterns, "_ADMITTED_BITS", bits)
    model.fit(SKEWED, interacting(SKEWED))
    result = xt.LogicSHAP(model, SKEWED).explain(SKEWED[:3])
    assert (result.exact, result.background_rows, bool(result.stderr.any())) == (True, 2000, False)
    np.testing.assert_allclose(
        result.values, brute_force(model.predict, SKEWED[:3], SKEWED), atol=1e-4
    )


def test_a_boosters_probability_is_close_to_that_over_all_of_the_data():
    model = HistGradientBoostingClassifier(max_iter=20).fit(SKEWED, interacting(SKEWED) > 1)
    truth, box = (
        brute_force(lambda x: model.predict_proba(x)[:, 1], SKEWED[:5], SKEWED),
        xt.wrap(model, SKEWED),
    )
    options = {"scale": "probability", "target": 1}
    runs = [
        xt.LogicSHAP(box, SKEWED, **options, random_state=seed).explain(SKEWED[:5])
        for seed in range(20)
    ]
    error, coverage = errors_and_coverage(runs, truth)
    assert error < 0.05 and 0.9 <= coverage <= 0.99
    np.testing.assert_allclose(runs[0].base_values, model.predict_proba(SKEWED)[:, 1].mean())


@pytest.mark.parametrize("limit", ["_MOST_LEAVES_BY_ROWS", "_MOST_COUNTS"])
def test_trees_too_large_to_count_take_a_stratified_sample(limit, monkeypatch):
    monkeypatch.setattr(patterns, limit, 100)
    # With three trees in two folds, the folds differ in size.
    monkeypatch.setattr(trees, "_MOST_FOLDS", 2 if limit == "_MOST_COUNTS" else 50)
    monkeypatch.setattr(trees, "_DRAWS", 300)
    model = RandomForestRegressor(3, random_state=0).fit(SKEWED, interacting(SKEWED))
    truth, box = brute_force(model.predict, SKEWED[:5], SKEWED), xt.wrap(model, SKEWED)
    runs = [xt.LogicSHAP(box, SKEWED, random_state=seed).explain(SKEWED[:5]) for seed in range(20)]
    error, coverage = errors_and_coverage(runs, truth)
    assert error < 0.1 and 0.9 <= coverage <= 0.99
    assert runs[0].stderr.all() and not runs[0].residual.any()
    np.testing.assert_allclose(runs[0].base_values, model.predict(SKEWED).mean())


def test_error_bars_of_large_trees_allow_for_levels_that_their_draws_miss(monkeypatch):
    monkeypatch.setattr(patterns, "_MOST_LEAVES_BY_ROWS", 0)
    monkeypatch.setattr(trees, "_DRAWS", 320)
    random = np.random.default_rng(0)
    data = 1.0 * (random.random((1500, 30)) < np.geomspace(0.5, 0.003, 30))
    y = data @ random.normal(size=30) + random.normal(size=1500) > 0
    data[:, 5] = 0
    box = xt.wrap(RandomForestRegressor(10, max_features=5, random_state=0).fit(data, y), data)
    truth = xt.LogicSHAP(box, data, background=data).interactions(data[:4])
    pairs = [xt.LogicSHAP(box, data, random_state=seed).interactions(data[:4]) for seed in range(8)]
    for runs, exact in ((pairs, truth), ([run.attribution for run in pairs], truth.attribution)):
        errors = np.abs([(run.values - exact.values).numpy() for run in runs])
        stderr = np.array([run.stderr.numpy() for run in runs])
        assert (errors <= 2 * stderr)[:, exact.values.numpy() != 0].mean() > 0.94
        assert stderr[errors > 1e-12].all() and not stderr[:, :, 5].any()
        assert np.linalg.norm(stderr) < 2.5 * np.linalg.norm(errors)


@pytest.mark.parametrize("is_large", [False, True])
def test_an_earlier_bundle_may_hold_another_sample_only_for_large_trees(is_large, monkeypatch):
    monkeypatch.setattr(patterns, "_MOST_LEAVES_BY_ROWS", 0 if is_large else 2**34)
    model = RandomForestRegressor(3, max_depth=3, random_state=0).fit(SKEWED, interacting(SKEWED))
    explainer = xt.LogicSHAP(model, SKEWED)
    row = explainer._encode(SKEWED[:1])
    assert gives_stored_answer(explainer, row, 1.05 * sample_answer(explainer, row), 2) == is_large


@pytest.mark.parametrize("background", [None, 10, 100])
@pytest.mark.parametrize("rules", [None, "x4 > -9"])
def test_error_bars_cover_the_truth_on_skewed_columns(background, rules):
    truth, box = brute_force(interacting, SKEWED[:6], SKEWED), xt.wrap(interacting, SKEWED)
    options = {"background": background, "rules": rules}
    runs = [
        xt.LogicSHAP(box, SKEWED, **options, random_state=seed).explain(SKEWED[:6])
        for seed in range(40)
    ]
    error, coverage = errors_and_coverage(runs, truth)
    assert 0.9 <= coverage <= 0.99
    assert background or error < 0.05


@pytest.mark.parametrize("rare", [1.0, np.nan, "gold"])
@pytest.mark.parametrize("features", [2, 8])
def test_a_rare_value_gets_its_credit(rare, features):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(10_000, features - 1))).add_prefix(
        "x"
    )
    usual = "plain" if rare == "gold" else 0.0
    data["flag"] = [rare if number % 1000 == 999 else usual for number in range(len(data))]
    box = xt.wrap(lambda table: 1000 * (table["flag"] != usual) + table["x0"] / 10, data)
    for seed in range(5):
        assert xt.LogicSHAP(box, data, random_state=seed).explain(data[:1]).values[
            0, -1
        ] == pytest.approx(-1, 0.02)


@pytest.mark.parametrize("d", [2, 3, 6, 14, 60])
@pytest.mark.parametrize("rules", [None, "x0 < x1 + 9", "known(x0) -> known(x1)"])
def test_a_row_costs_no_more_than_a_hundred_background_rows_with_the_whole_budget(d, rules):
    data, calls = np.random.default_rng(0).normal(size=(3000, d)), []
    shap = xt.LogicSHAP(lambda x: calls.append(len(x)) or bumpy(d)(x), data, rules=rules)

    def cost(count):
        calls.clear()
        shap.explain(data[:count])
        return sum(calls)

    cost(1)
    assert 0 < cost(2) - cost(1) <= 100 * min(2**d, 2048) + 1


def test_each_class_is_measured_from_its_own_mean():
    torch.manual_seed(0)
    net, data = torch.nn.Linear(5, 3).double(), torch.tensor(np.log1p(SKEWED[:, :5].clip(min=0)))
    net.weight.data *= 5
    data = data - data.mean(0)
    result = xt.LogicSHAP(net, data, output="logit", scale="probability").explain(data[:40])
    assert len(set(result.target)) > 1
    torch.testing.assert_close(
        result.base_values, net(data).softmax(1).mean(0)[result.target.tolist()].detach()
    )


@pytest.mark.parametrize("power", [-700, 700])
def test_the_sample_does_not_depend_on_the_outputs_unit(power):
    plain = xt.LogicSHAP(interacting, SKEWED).explain(SKEWED[:2])
    scaled = xt.LogicSHAP(lambda x: 2.0**power * interacting(x), SKEWED).explain(SKEWED[:2])
    torch.testing.assert_close(scaled.values / 2.0**power, plain.values)


def flagged(count=8000):
    random = np.random.default_rng(3)
    return np.column_stack([random.random(count) < 0.005, random.normal(size=(count, 2))])


def test_a_row_that_holds_most_of_the_variance_is_not_blamed_on_another_feature():
    data, row = flagged(), np.array([[0, 3.0, 1]])
    data[0, :2] = 1, 3
    box = xt.wrap(lambda x: 1000 * x[:, 0] * (x[:, 1] > 2.9) + x[:, 2] / 10, data)
    for seed in range(10):
        found = xt.LogicSHAP(box, data, random_state=seed).explain(row).values[0, 2]
        assert found == pytest.approx((1 - data[:, 2].mean()) / 10, rel=0.02)


@pytest.mark.parametrize("background", [20, 100])
def test_error_bars_cover_a_rare_flag_that_only_interacts(background):
    def model(x):
        return 100 * x[:, 0] * (x[:, 1] > 1.5) + x[:, 2] / 10

    data, row = flagged(), np.array([[0, 2.0, 1]])
    box, truth = xt.wrap(model, data), brute_force(model, row, data)
    runs = [
        xt.LogicSHAP(box, data, background=background, random_state=seed).explain(row)
        for seed in range(40)
    ]
    assert errors_and_coverage(runs, truth)[1] >= 0.9
