"""Models and files that the command line and `xt.explain` take without further options."""

import json
from pathlib import Path

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

import xai_torch as xt
from tests.commands import run

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(160, 2)), columns=["a", "b"])
Y = (X.a + RANDOM.normal(size=160) > 0) * 1
WORDS = ["late", "fine", "rude", "kind", "lost", "box"]
TEXTS = pd.Series([" ".join(RANDOM.choice(WORDS, 6)) for _ in range(160)], name="sentence")
IS_LATE = TEXTS.str.contains("late") * 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def explained(table, flags):
    table.to_csv("t.csv", index=False)
    assert run(f"explain t.csv --label y --methods shapley --rows 0 {flags}") == 0
    return json.loads(Path("xai-report/results.json").read_text())


@pytest.mark.long
def test_infinities_reach_the_model_in_explain_and_in_batch():
    table = X.assign(a=X.a.mask(X.a > -0.5, np.inf))
    model = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(table, Y)
    model.booster_.save_model("m.txt")
    expected = model.predict_proba(table)[:, 1]
    results = explained(table.assign(y=Y), "--model m.txt --bundles b --check-labels false")
    assert results["rows"][0]["prediction"] == pytest.approx(expected[0])
    table.to_parquet("t.parquet")
    for source in ("t.csv", "t.parquet"):
        assert run(f"batch b/shapley {source} --out o.csv --chunk-rows 160") == 0
        np.testing.assert_allclose(pd.read_csv("o.csv")["predictions"], expected)


def years(table):
    return table["day"].dt.year.to_frame()


def test_batch_says_which_years_it_reads(capsys):
    days = pd.DataFrame({"day": pd.to_datetime(["1940-01-20", "1960-01-20", "1983-01-20"])})
    model = make_pipeline(FunctionTransformer(years), LinearRegression()).fit(days, years(days).day)
    xt.save(xt.LogicSHAP(model, days), "b")
    days.to_csv("t.csv", date_format="%m/%d/%y")
    joblib.dump(model, "m.joblib")
    assert run("batch b t.csv --out o.csv --model m.joblib --trust") == 0
    np.testing.assert_allclose(pd.read_csv("o.csv")["predictions"], [1940, 1960, 1983])
    assert "40 is 1940 and 83 is 1983" in capsys.readouterr().out


def test_a_ranker_from_a_file_is_called_one():
    model = catboost.CatBoostRanker(iterations=3, verbose=0, allow_writing_files=False)
    model.fit(X, Y, group_id=np.arange(160) // 10).save_model("m.cbm")
    results = explained(X.assign(y=Y), "--model m.cbm --check-labels false")
    assert results["rows"][0]["quantity"] == "the ranking score"
    assert results["rows"][0]["prediction"] == pytest.approx(model.predict(X)[0])
    assert results["model"]["test_score"]["measure"] == "spearman"


def test_a_pipeline_of_text_gets_the_column_of_a_frame_or_a_file():
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(TEXTS, IS_LATE)
    expected = model.predict_proba(TEXTS)
    alone = TEXTS.to_frame()
    beside = alone.assign(id=range(160), part="dev").iloc[:, ::-1]
    joblib.dump(model, "m.joblib")
    for table in (alone, beside):
        np.testing.assert_allclose(xt.wrap(model, table).predict_proba(table), expected)
        results = explained(table.assign(y=IS_LATE), "--model m.joblib --trust")
        assert results["rows"][0]["prediction"] == pytest.approx(expected[0, 1])
    with pytest.raises(xt.InputError, match=r"one column of text .* 'sentence', 'reply'"):
        xt.wrap(model, alone.assign(reply=TEXTS))


def test_the_words_of_a_text_get_no_probability_from_margins():
    model = make_pipeline(CountVectorizer(), LinearSVC()).fit(TEXTS, IS_LATE)
    report = xt.explain_text(model, "late box")
    assert "P(" not in str(report)
    assert report[0].prediction == pytest.approx(model.decision_function(["late box"])[0])


class OneSigmoid:
    def predict(self, x, batch_size=None, verbose="auto"):
        return expit(np.asarray(x)[:, :1])


def test_labels_of_0_and_1_show_that_one_number_is_a_probability():
    expected = expit(X.a[0])
    options = {"rows": X[:1], "methods": ["shapley"]}
    row = xt.explain(OneSigmoid(), X, calibration=(X, Y), **options)[0]
    assert (row.quantity, row.prediction) == ("P(1)", pytest.approx(expected))
    joblib.dump(OneSigmoid(), "m.joblib")
    row = explained(X.assign(y=Y), "--model m.joblib --trust")["rows"][0]
    assert (row["quantity"], row["prediction"]) == ("P(y = 1)", pytest.approx(expected))
    for model, y in [(OneSigmoid(), X.b), (lambda table: table["a"], Y)]:
        with pytest.raises(xt.InputError, match="one number a row"):
            xt.explain(model, X, calibration=(X, y), **options)
