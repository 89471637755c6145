"""Weights of skewed columns and rare levels, against the mean over all their rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import xai_torch as xt
from tests.samples import Recorder

RANDOM, N = np.random.default_rng(0), 3000
COLUMNS = {
    "mostly 0": np.where(RANDOM.random(N) < 0.1, RANDOM.uniform(1, 9, N), 0),
    "nearly all 0": np.where(RANDOM.random(N) < 0.004, RANDOM.uniform(1, 9, N), 0),
    "whole, mostly 0": np.where(RANDOM.random(N) < 0.08, RANDOM.lognormal(8, 1, N), 0).astype(int),
    "flag": 1 * (RANDOM.random(N) < 0.05),
    "capped": RANDOM.normal(2, 1, N).clip(max=1),
    "heavy tail": RANDOM.lognormal(0, 2.5, N),
}
OTHER = RANDOM.normal(size=N)
EVERY_COLUMN = pytest.mark.parametrize("name", COLUMNS)


@EVERY_COLUMN
@pytest.mark.parametrize(
    ("shape", "slack"), [(lambda x: x * 1.0, 0.02), (lambda x: np.log1p(x.abs()), 0.1)]
)
def test_a_local_weight_is_the_distance_from_the_mean_over_the_column(name, shape, slack):
    data = pd.DataFrame({"x": COLUMNS[name], "other": OTHER})
    model, row = Recorder(lambda t: shape(t["x"]) + t["other"]), data.sort_values("x")[N // 2 :][:1]
    weight = (
        xt.CalibratedExplainer(model, data, model(data), "regression")
        .explain(row)
        .feature_weights[0, 0]
    )
    assert weight == pytest.approx(shape(row["x"]).item() - shape(data["x"]).mean(), rel=slack)
    if data["x"].dtype.kind == "i":
        assert pd.concat(model.tables)["x"].isin(data["x"]).all()


def test_missing_values_count_by_their_share():
    data = pd.DataFrame({"x": np.where(OTHER > 0.5, OTHER, np.nan)})
    explainer = xt.CalibratedExplainer(lambda t: 1.0 * t["x"].isna(), data, OTHER, "regression")
    assert explainer.explain(data.dropna()[:1]).feature_weights.item() == pytest.approx(
        -data["x"].isna().mean()
    )


@pytest.mark.parametrize("name", ["mostly 0", "whole, mostly 0", "heavy tail"])
def test_factual_weights_and_alternatives_average_over_all_of_their_range(name):
    data = pd.DataFrame({"x": COLUMNS[name]})
    # The labels put the cut high in the tail, so the other side is as irregular as the column.
    y = 1.0 * (data["x"] > data["x"].quantile(0.98))
    explainer = xt.CalibratedExplainer(
        lambda t: 1.0 * t["x"], data, y, "regression", method="factual"
    )
    row = data.nlargest(1, "x")
    result, line = explainer.explain(row), explainer.alternatives(row).to_frame().iloc[0]
    below = data.query(line["condition"])["x"].mean()
    assert row["x"].item() - result.feature_weights.item() == pytest.approx(below, rel=0.02)
    assert row["x"].item() + line["change"] == pytest.approx(below, rel=0.02)


def test_a_rare_level_does_not_take_over_a_factual_weight():
    data = pd.DataFrame({"plan": ["a"] * 500 + ["b"] * 499 + ["c"]})
    prices = {"a": 0.0, "b": 1.0, "c": -100.0}
    explainer = xt.CalibratedExplainer(
        lambda t: t["plan"].map(prices), data, OTHER[:1000], "regression", method="factual"
    )
    assert explainer.explain(data[:1]).feature_weights.item() == pytest.approx(-(499 - 100) / 500)


@pytest.mark.parametrize("noise_type", ["uniform", "gaussian"])
def test_the_fast_method_ranks_a_flag_above_a_heavy_tail_that_hardly_counts(noise_type):
    data = pd.DataFrame({"flag": COLUMNS["flag"], "tail": COLUMNS["heavy tail"], "other": OTHER})

    def logit(t):
        return 8 * t["flag"] + 0.5 * t["other"] - 2 + 3 * (t["tail"] > data["tail"].quantile(0.995))

    y = np.random.default_rng(1).random(N) < expit(logit(data))
    explainer = xt.FastCalibratedExplainer(logit, data, y, output="logit", noise_type=noise_type)
    flag, tail, _ = explainer.explain(data).feature_weights.abs().mean(0)
    assert flag > 3 * tail > 0
