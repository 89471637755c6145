"""The reasons of a decision, against linear models whose contributions have a closed form."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.commands import run

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(200, 6)).round(2), columns=[*"abcde", "=f"])
SCORE = X @ [3, -2, 1.5, 1, -0.7, 0.5]
Y = np.where(SCORE > 0, "good", "bad")
ROWS = X[:12].set_axis([f"={i}" for i in range(12)])
GAPS = (ROWS - X.mean()).to_numpy()
REASONS = ["reason_1", "reason_2", "reason_3", "reason_4"]
EXACT = {"baseline": "mean", "scale": "raw"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index_label="customer")


def features(table):
    return [
        [text.lstrip("'").split(" = ")[0] for text in line.dropna()]
        for _, line in table[REASONS].iterrows()
    ]


def leaders(contributions):
    return [[X.columns[j] for j in np.argsort(-row)[:4] if row[j] > 0] for row in contributions]


def table_of(model, **options):
    options = {"methods": ["shapley"], **EXACT, **options}
    return xt.explain(model, X, rows=ROWS, **options).reason_table


def batch(explainer, flags=""):
    xt.save(explainer, "bundle")
    assert run(f"batch bundle rows.csv --out out.csv --reasons --id customer {flags}") == 0
    return pd.read_csv("out.csv")


@pytest.mark.parametrize("target", ["good", "bad"])
def test_reasons_speak_for_the_decision_whichever_class_is_explained(target):
    model = LogisticRegression().fit(X, Y)
    table, decisions = table_of(model, target=target), model.predict(ROWS)
    signs = np.where(decisions == "good", 1, -1)[:, None]
    assert table["decision"].tolist() == decisions.tolist() and len(set(decisions)) == 2
    assert features(table) == leaders(signs * model.coef_ * GAPS)
    assert table["id"].tolist() == ROWS.index.tolist()


@pytest.mark.parametrize("classes", [2, 4])
def test_what_raises_all_logits_alike_is_no_reason(classes):
    weights = np.random.default_rng(classes).normal(size=(classes, 6))
    weights[:, 0] = 50

    def logits(frame):
        return frame.to_numpy() @ weights.T

    order = np.argsort(-logits(ROWS), axis=1)
    table = table_of(logits, output="logit", target=1)
    assert features(table) == leaders((weights[order[:, 0]] - weights[order[:, 1]]) * GAPS)


def test_of_many_classes_each_row_gets_the_reasons_for_its_own():
    model = LogisticRegression().fit(X, np.digitize(SCORE, [-2, 2]))
    own = xt.LogicSHAP(model, X, baseline="mean", scale="probability").explain(ROWS)
    assert len(set(own.target)) == 3
    assert features(table_of(model, target=0, scale="probability")) == leaders(own.values.numpy())


def test_a_regressor_s_reasons_lead_away_from_the_average():
    model = LinearRegression().fit(X, SCORE)
    is_higher = model.predict(ROWS) > SCORE.mean()
    table = table_of(model)
    np.testing.assert_allclose(table["decision"].to_numpy(float), model.predict(ROWS))
    assert features(table) == leaders(np.where(is_higher, 1, -1)[:, None] * model.coef_ * GAPS)
    phrased = table_of(model, phrases={"a": {"higher": "up", "lower": "down"}})[REASONS]
    assert set(is_higher[phrased.eq("up").any(axis=1)]) == {True}
    assert set(is_higher[phrased.eq("down").any(axis=1)]) == {False}


def test_a_decision_that_no_feature_speaks_for_says_so():
    # Under the cutoff, and yet above the average in every feature.
    model = LogisticRegression().fit(X, Y)
    row = (X.mean() + 0.01 * np.sign(model.coef_[0])).to_frame().T
    report = xt.explain(model, X, rows=row, cutoff=0.99, methods=["shapley"], **EXACT)
    (line,) = report.reason_table.to_dict("records")
    assert line["decision"] == "bad" and line["reason_1"] is None
    assert "No feature speaks" in line["caution"]


def test_phrases_go_by_decision_and_a_shared_one_stands_once():
    model = LogisticRegression().fit(X, Y)
    Path("phrases.csv").write_text(
        "Feature;Decision;Phrase\na;bad;Low, at {value}\nb;;Debts\nc;;Debts\n\n"
    )
    plain, table = table_of(model), table_of(model, phrases="phrases.csv")
    given = {"a": {"bad": "Low, at {value}"}, "b": "Debts", "c": "Debts"}
    pd.testing.assert_frame_equal(table, table_of(model, phrases=given))
    for i, names in enumerate(features(plain)):
        texts = table[REASONS].iloc[i].dropna().tolist()
        is_low = "a" in names and table["decision"][i] == "bad"
        assert (f"Low, at {ROWS['a'].iloc[i]}" in texts) == is_low
        assert texts.count("Debts") <= 1 and ("Debts" in texts or not {"b", "c"} & set(names))


@pytest.mark.parametrize(
    ("phrases", "words"),
    [
        ({"z": "text"}, "'z', which is no feature"),
        ({"a": {"refused": "text"}}, "'refused', which is no class"),
        ({"a": 3}, "must be some text"),
        (["a"], "a dict by feature"),
        ("rows.csv", "needs the columns"),
        ("absent.csv", "Cannot read"),
    ],
)
def test_a_mistake_in_the_phrases_is_named(phrases, words):
    with pytest.raises(xt.InputError, match=words):
        table_of(LogisticRegression().fit(X, Y), phrases=phrases)


def test_a_batch_gives_the_report_s_reasons_and_a_recourse_that_works():
    model = LogisticRegression().fit(X, Y)
    found = batch(xt.LogicSHAP(model, X, **EXACT), "--fixed a")
    expected = table_of(model)
    assert list(found) == ["row", *expected, "error"]
    assert features(found) == features(expected) and found["id"][3] == "'=3"
    offered = found[found["recourse"].str.startswith("Would be")]
    assert len(offered) > 6
    for i, line in offered.iterrows():
        outcome, changes = line["recourse"].split(" with: ")
        pairs = dict(change.split(" = ") for change in changes.split(", "))
        changed = ROWS[i : i + 1].assign(**{name: float(new) for name, new in pairs.items()})
        assert "a" not in pairs and outcome == f'Would be "{model.predict(changed)[0]}"'
        assert line["decision"] not in outcome


@pytest.mark.long
def test_a_row_has_one_recourse_in_every_report_and_in_a_batch():
    model = LogisticRegression().fit(X, Y)
    found = batch(xt.LogicSHAP(model, X, **EXACT))["recourse"].tolist()
    for rows in (ROWS, "all"):
        table = xt.explain(model, X, rows=rows, methods=["reasons"]).reason_table
        both = zip(found, table["recourse"], strict=False)
        shown = [(one, other) for one, other in both if "other values" not in one]
        assert len(shown) > 6 and all(one == other for one, other in shown)


@pytest.mark.long
def test_a_batch_s_recourse_copies_no_value_of_another_person():
    table = X.assign(a=np.where(X.index == 50, 987.654321, X["a"]))
    close = table[50:51].assign(a=987.653)
    tree = DecisionTreeClassifier().fit(pd.concat([table, close])[["a"]], np.arange(201) == 50)
    found = batch(xt.PAXp(tree, table[["a"]]))
    assert found["recourse"].str.contains("other values in a").all()


@pytest.mark.long
def test_a_sufficient_reason_is_ranked_by_what_it_loses_without_each_feature():
    # Without `b` the decision is kept one time in ten, and without `a` nine times.
    limits = X["a"].quantile(0.1), X["b"].quantile(0.9)
    tree = DecisionTreeClassifier(random_state=0).fit(
        X, (X["a"] > limits[0]) & (X["b"] > limits[1])
    )
    X[:1].assign(a=1.0, b=2.5).to_csv("rows.csv", index_label="customer")
    found = batch(xt.PAXp(tree, X, delta=1), "--recourse false")
    assert features(found) == [["b", "a"]] and found["recourse"].isna().all()


@pytest.mark.long
def test_other_bundles_give_reasons_that_the_model_s_weights_agree_with():
    model = LogisticRegression(C=0.01).fit(X, Y)
    for explainer in (
        xt.IntegratedGradients(model, X, baseline="mean"),
        xt.CalibratedExplainer(model, X, Y, baseline="mean"),
        xt.MetaANOVA(model, X).fit([(name,) for name in X]),
    ):
        found = batch(explainer)
        support = np.where(found[["decision"]] == "good", 1, -1) * model.coef_ * GAPS
        firsts = [X.columns.get_loc(names[0]) for names in features(found)]
        assert (support[range(12), firsts] > 0).all()
        assert found["recourse"].notna().all() != isinstance(explainer, xt.NIM)


def test_the_report_s_file_is_text_and_only_its_own_is_replaced():
    model = LogisticRegression().fit(X, Y)
    report = xt.explain(
        model, X, rows=ROWS[:1], methods=["shapley"], phrases={"a": "@a", "b": "+b"}
    )
    report.save("out")
    report.save("out")
    path = Path("out/reasons.csv")
    cells = pd.read_csv(path).iloc[0].dropna()
    assert cells["id"] == "'=0" and not cells.str.match("[-+=@]").any()
    written = path.read_bytes()
    path.write_bytes(written + b"checked\r\n")
    with pytest.raises(xt.InputError, match=r"reasons\.csv exists"):
        report.save("out")
    report.save("out", overwrite=True)
    assert path.read_bytes() == written
    xt.explain(model, X, methods=["screening"]).save("out")
    assert not path.exists()
