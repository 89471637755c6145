"""Models that take raw text: one feature in the explainers, and words in `explain_text`."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import xai_torch as xt
from tests.samples import Recorder

RANDOM = np.random.default_rng(0)
WORDS = ["late", "fine", "rude", "kind", "lost", "box", "Late"]
TEXTS = [" ".join(RANDOM.choice(WORDS, 4)) for _ in range(200)]
Y = np.array(["late" in text for text in TEXTS])
FRAME = pd.DataFrame({"days": RANDOM.normal(size=200), "note": TEXTS})
MODEL = make_pipeline(CountVectorizer(lowercase=False), LogisticRegression()).fit(TEXTS, Y)
WEIGHTS = dict(zip(MODEL[0].get_feature_names_out(), MODEL[1].coef_[0], strict=True))
BESIDE = make_pipeline(
    make_column_transformer((TfidfVectorizer(), "note"), remainder="passthrough"), Ridge()
).fit(FRAME, Y + FRAME["days"])


@pytest.mark.parametrize("column", [list, tuple, np.array, pd.Series, pd.array])
def test_a_column_of_texts_is_one_feature_and_a_new_text_is_taken_as_it_is_spelt(column):
    rows = ["late box", "Late box", "LATE  box", "", TEXTS[0]]
    result = xt.LogicSHAP(MODEL, column([*TEXTS, "late box"])).explain(column(rows))
    np.testing.assert_allclose(
        result.base_values + result.values[:, 0], MODEL.decision_function(rows)
    )
    assert result.feature_names == ["text"]
    assert not any(result.caution)


def test_a_text_beside_other_columns(method):
    y = Y + FRAME["days"] + np.arange(200) % 3 / 10
    rows = FRAME[:2].assign(note=["never met before", "late late"])
    result = method.build(BESIDE, FRAME[:30], y[:30]).explain(rows)
    assert result.schema.decode(result.rows)["note"].tolist() == rows["note"].tolist()
    np.testing.assert_allclose(xt.wrap(BESIDE, FRAME[:30]).predict(rows), BESIDE.predict(rows))


def test_there_may_be_more_texts_than_a_category_has_levels():
    texts = [f"late {i}" for i in range(10_050)]
    np.testing.assert_array_equal(xt.wrap(MODEL, texts).predict(TEXTS), MODEL.predict(TEXTS))


def test_a_model_that_reads_text_is_not_taken_to_have_been_trained_on_held_out_rows():
    model = make_pipeline(TfidfVectorizer(lowercase=False), LogisticRegression(C=100))
    model.fit(TEXTS[:80], Y[:80])
    report = xt.explain(model, TEXTS[:80], calibration=(TEXTS[80:], Y[80:]))
    assert "surrogate" in report.skipped
    assert "explain_text" in str(report)


def test_a_words_value_in_a_linear_model_is_its_weight():
    text = "Late,late; the box isn't lost"
    for report in (xt.explain_text(MODEL, text), xt.explain_text(MODEL, None, text)):
        names = report.shapley.feature_names
        assert names == ["Late", ",", "late", ";", "the", "box", "isn't", "lost"]
        expected = [WEIGHTS.get(name, 0.0) for name in names]
        np.testing.assert_allclose(report.shapley.values[0], expected, atol=1e-12)
        assert "[late]" in str(report)


def test_a_function_gets_the_text_itself_and_variants_without_gaps():
    function = Recorder(MODEL.predict_proba)
    reports = xt.explain_text(function, [" late  box\n", "fine"])
    seen = {text for texts in function.tables for text in texts}
    assert seen == {" late  box\n", "late", "box", "fine", ""}
    assert float(reports[1].shapley.predictions) == MODEL.predict_proba(["fine"])[0, 1]


def test_a_pipeline_that_needs_a_series_or_a_frame():
    upper = FunctionTransformer(lambda texts: texts.str.upper())
    model = make_pipeline(upper, TfidfVectorizer(), Ridge()).fit(pd.Series(TEXTS), Y)
    shapley = xt.explain_text(model, "kind box").shapley
    assert float(shapley.predictions) == pytest.approx(model.predict(pd.Series(["kind box"]))[0])
    for i, report in enumerate(xt.explain_text(BESIDE, FRAME[:2])):
        ends = [float(report.shapley.base_values), float(report.shapley.predictions)]
        rows = FRAME.iloc[[i, i]].assign(note=["", TEXTS[i]])
        assert ends == pytest.approx(BESIDE.predict(rows))


def test_a_function_of_a_frame_and_catboosts_own_text_feature():
    table = FRAME.assign(depot="north")
    (report,) = xt.explain_text(lambda rows: BESIDE.predict(rows[["days", "note"]]), table[:1])
    assert float(report.shapley.predictions) == pytest.approx(BESIDE.predict(FRAME[:1])[0])
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    model = CatBoostClassifier(3, text_features=["note"], **quiet).fit(FRAME[["note"]], Y)
    margin = model.predict(pd.DataFrame({"note": ["late"]}), "RawFormulaVal")[0]
    assert float(xt.explain_text(model, "late").shapley.predictions) == pytest.approx(margin)


def test_mistakes_are_named():
    with pytest.raises(xt.InputError, match="pass a pandas frame"):
        xt.explain_text(BESIDE, "late")
    with pytest.raises(xt.InputError, match="`pair` needs a Hugging Face model"):
        xt.explain_text(MODEL, "late", pair="box")
    with pytest.raises(xt.InputError, match="no words"):
        xt.explain_text(MODEL, " ")
