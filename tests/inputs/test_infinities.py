"""An infinity is a value like any other wherever the model takes it."""

import json
import re

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import xai_torch as xt
from tests.explainers import assert_same
from tests.samples import Recorder

FINITE = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
TABLE = FINITE.assign(a=FINITE["a"].mask(FINITE["a"] > 1, np.inf))
TABLE["b"] = TABLE["b"].mask(TABLE["b"] < -1, -np.inf)
IS_INFINITE = np.isinf(TABLE).any(axis=1)
ROWS = pd.concat([TABLE[TABLE["a"] > 1][:1], TABLE[TABLE["b"] < -1][:1], TABLE[~IS_INFINITE][:1]])


def is_endless(table):
    """No finite number, however large, counts."""
    return 4.0 * (table["a"] == np.inf) - 2 + np.tanh(table["c"]) / 2


def test_every_method_hands_it_on_and_writes_it(method):
    function, y = Recorder(is_endless), TABLE["a"] > 0.9
    result = method.build(xt.wrap(function, TABLE, output="logit"), TABLE, y).explain(ROWS[:1])
    credit = getattr(result, method.credit).double()
    assert credit.isfinite().all()
    assert credit[0, 0].abs() == credit.abs().max() > 0
    assert result.schema.decode(result.rows)["a"].tolist() == [np.inf]
    assert "e+3" not in str(result)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "model",
    [
        lgb.LGBMClassifier(n_estimators=5, min_child_samples=3, verbose=-1),
        HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=3),
    ],
)
@pytest.mark.parametrize("data", [TABLE, TABLE[~IS_INFINITE]], ids=["in the data", "later"])
def test_trees_that_split_it_off_stay_converted(model, data, tmp_path):
    explainer = xt.LogicSHAP(model.fit(TABLE, IS_INFINITE), data)
    result = explainer.explain(TABLE)
    assert result.design == "trees"
    np.testing.assert_allclose(result.predictions.sigmoid(), model.predict_proba(TABLE)[:, 1])
    assert_same(xt.load(xt.save(explainer, tmp_path)).explain(TABLE), result)


def test_a_module_gets_it():
    class Flags(torch.nn.Module):
        def forward(self, x):
            return x.isposinf().sum(1) - 2.0 * x.isneginf().sum(1)

    box = xt.wrap(Flags(), torch.tensor(FINITE.to_numpy()).float())
    rows = torch.tensor(TABLE.to_numpy()).float()
    np.testing.assert_array_equal(box.predict(rows), Flags()(rows))


def test_it_is_refused_by_name_if_the_model_refuses_it():
    model = LogisticRegression().fit(FINITE, IS_INFINITE)
    with pytest.raises(xt.InputError, match="'a' holds numbers, but row 0 has inf"):
        xt.LogicSHAP(model, FINITE).explain(ROWS)


def test_a_contrast_names_it_or_stays_among_the_finite_values():
    def changed(function):
        return xt.PAXp(function, TABLE, output="logit").contrast(ROWS[2:]).counterfactuals["a"][0]

    assert changed(is_endless) == np.inf
    assert changed(lambda table: np.tanh(table["a"] - 0.7)) == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("options", [{"value": "knn"}, {"value": "gaussian"}, {"baseline": "mean"}])
def test_it_swamps_no_mean_or_spread(options):
    def function(table):
        return table["a"].clip(-1, 1) + table["b"].clip(-1, 1)

    def values(table):
        return xt.LogicSHAP(function, table, **options).explain(ROWS[2:]).values

    # Only a few cells differ, so the values hardly do.
    few = FINITE.assign(a=FINITE["a"].mask(FINITE["a"] > 2.2, np.inf))
    assert np.isinf(few["a"]).any()
    np.testing.assert_allclose(values(few), values(FINITE), atol=0.06)


@pytest.mark.long
def test_a_report_tells_it_from_a_missing_value(tmp_path):
    y = (TABLE["a"] > 0.5) ^ (np.arange(200) % 9 == 0)
    model = lgb.LGBMClassifier(n_estimators=10, min_child_samples=5, verbose=-1)
    model.fit(TABLE[:100], y[:100])
    report = xt.explain(model, TABLE[:100], rows=ROWS, calibration=(TABLE[100:], y[100:]))
    # Its scripts compute with the code, and no reader may see it.
    page = re.sub("<script.*?</script>", "", report.save(tmp_path).read_text(), flags=re.DOTALL)
    assert "e+3" not in page + str(report)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (rows[0]["values"][0], rows[1]["values"][1]) == ("Infinity", "-Infinity")
    curves = [axes for axes in xt.plot(report.surrogate).axes if axes.get_xlabel() == "a"]
    assert curves[0].get_xlim()[1] < 10


def test_no_suggested_rule_is_broken_by_the_rows_that_have_it():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"fare": random.uniform(5, 90, 600), "kin": random.integers(0, 4, 600)})
    table["share"] = table["fare"] / table["kin"]
    assert "share" in str(xt.suggest_rules(table[table["kin"] > 0]))
    assert "share" not in str(xt.suggest_rules(table))
