"""A report's quality, cohorts, ids and fingerprints, and what its files may hold."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import xai_torch as xt
from tests.commands import run

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(900, 3)), columns=["a", "b", "c"])
X["flag"] = RANDOM.integers(0, 2, 900)
SCORE = X @ [2, -1, 0, 1.5] + RANDOM.normal(size=900)
Y = np.where(SCORE > 1, "yes", "no")
TABLE = X.assign(region=np.where(X["a"] > 0, "north", "south"), key=[f"k{i}" for i in range(900)])
MODEL = LogisticRegression().fit(X[:400], Y[:400])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def findings(model, y=Y, **options):
    options = {"calibration": (TABLE[400:], y[400:]), "rows": TABLE[:2], **options}
    options.setdefault("methods", ["shapley", "calibration"])
    return xt.explain(model, TABLE[:400], check_labels=False, **options)._findings


def test_quality_and_cohorts_are_those_of_scikit_learn():
    found = findings(MODEL, cutoff=0.3, cohorts=["region", "flag"], ids="key", scale="raw")
    assert [row.name for row in found.rows] == ["k0", "k1"]
    truth, stated = Y[400:] == "yes", MODEL.predict_proba(X[400:])[:, 1]
    expected = {
        "accuracy": metrics.accuracy_score(truth, stated >= 0.3),
        "auc": metrics.roc_auc_score(truth, stated),
        "log_loss": metrics.log_loss(truth, stated),
    }
    assert found.quality.measures == pytest.approx(expected)
    assert (found.quality.confusion == metrics.confusion_matrix(truth, stated >= 0.3)).all()

    region, flag = found.cohorts
    north, is_north = region.groups.iloc[0], (TABLE["region"] == "north").to_numpy()
    members = is_north[400:]
    assert north["auc"] == pytest.approx(metrics.roc_auc_score(truth[members], stated[members]))
    assert north["true_positive_rate"] == pytest.approx((stated >= 0.3)[members & truth].mean())
    assert north["observed"] == pytest.approx(truth[members].mean())
    assert north["calibrated"] == pytest.approx(north["observed"], abs=0.05)
    assert region.player is None and flag.player == 3
    effects = (X[:400] - X[:400].mean()) * MODEL.coef_[0]
    np.testing.assert_allclose(region.effects[0], effects[is_north[:400]].mean(), atol=0.1)
    np.testing.assert_allclose(found.effects.sizes, effects.abs().mean(), rtol=0.08)
    zero, one = (MODEL.predict_proba(X[:400].assign(flag=k))[:, 1] >= 0.3 for k in (0, 1))
    assert flag.changed == pytest.approx((zero != one).mean() / 2, abs=0.03)


def test_a_regressor_s_errors_and_each_cohort_s_coverage():
    model = LinearRegression().fit(X[:400], SCORE[:400])
    y = SCORE + 3 * (TABLE["region"] == "north") * RANDOM.normal(size=900)
    found = findings(model, y, cohorts=["region", "c"], difficulty=None, methods=["calibration"])
    errors = model.predict(X[400:]) - y[400:]
    assert found.quality.measures["rmse"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert found.quality.measures["bias"] == pytest.approx(errors.mean())
    north, south = found.cohorts[0].groups["coverage"]
    assert north < 0.86 and south > 0.97
    assert found.cohorts[1].groups["rows"].to_numpy() == pytest.approx([100] * 4, abs=3)


def test_fingerprints_follow_the_model_and_the_data():
    def prints(model, data):
        report = xt.explain(model, data, rows=X[:1], methods=["reasons"])
        return list(report._findings.provenance.fingerprints.values())

    model, data = prints(MODEL, X[:50])
    assert prints(LogisticRegression().fit(X[:400], Y[:400]), X[:50].copy()) == [model, data]
    other_model, other_data = prints(LogisticRegression().fit(X, Y), X[1:51])
    assert other_model != model and other_data != data


def test_the_page_holds_no_value_of_a_row_that_it_does_not_explain():
    table = X[["a", "b"]].assign(town=RANDOM.choice(["Ayr", "Bath"], 900))
    table.loc[5, ["a", "town"]] = 987.654321, "Secretville"

    def model(frame):
        return np.tanh(frame["a"]) * frame["b"] + (frame["town"] == "Ayr")

    report = xt.explain(model, table, rows=table[:1], output="value", methods=["anova", "shapley"])
    page = report.save("out").read_text()
    assert "Secretville" not in page and "Bath" in page and "987.6" not in page
    data = re.search(r'id="data">(.*?)</script>', page)[1]
    numbers = set(map(float, re.findall(r"-?\d+\.\d{7,}", data)))
    assert numbers & set(table[["a", "b"]].to_numpy().ravel()) == set(table.loc[0, ["a", "b"]])
    dots = report._findings.effects.dots[1]
    assert len(dots) == 400 // 15 * 3 and not dots["value"].isin(table["b"]).any()


def test_the_command_names_rows_and_breaks_down_a_dropped_column():
    TABLE[:60].assign(key=[f"{i:04}" for i in range(60)], y=Y[:60]).to_csv("t.csv", index=False)
    flags = "--teacher tree --methods shapley --id KEY --cohorts region --drop region --rows all"
    assert run(f"explain t.csv --label y {flags}") == 0
    results = json.loads(Path("xai-report/results.json").read_text())
    assert [(row["row"], row["id"]) for row in results["rows"]] == [
        (i, f"{i:04}") for i in range(60)
    ]
    assert [feature["name"] for feature in results["features"]] == list(X)
    assert [group["cohort"] for group in results["cohorts"][0]["groups"]] == ["north", "south"]
    assert results["quality"]["measures"]["accuracy"] == results["model"]["test_score"]["value"]
    digest = hashlib.sha256(Path("t.csv").read_bytes()).hexdigest()
    assert results["provenance"]["fingerprints"]["data file"] == digest
    for mistake in ("--rows 1 all", "--rows some", "--id y", "--id nope", "--cohorts nope"):
        assert run(f"explain t.csv --label y {mistake}") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": "nope"}, "'nope', which is no column of `rows`"),
        ({"ids": ["one"]}, "1 names for 2 rows"),
        ({"ids": 3}, "takes a column's name"),
        ({"cohorts": ["key"]}, "makes no cohorts"),
        ({"cohorts": "region", "rows": X[:1]}, "no column of `rows`"),
        ({"embed_model": True, "output": "logit", "model": lambda t: t["a"]}, "cannot hold this"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(xt.InputError, match=message):
        findings(**{"model": MODEL, **options})
