import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.costs import long
from tests.samples import loan_risk, loans, net
from xai_torch.viz import board

LOCAL = ["reasons", "shapley", "calibration"]
DATA, UNSEEN = loans()[0], loans(seed=1)
BOX = xt.wrap(loan_risk, DATA, output="logit", classes=["good", "bad"])


def test_a_row_reads_as_a_decision_a_reason_and_contributions():
    report = xt.explain(BOX, DATA, rows=DATA[:2], calibration=UNSEEN, methods=LOCAL, target="good")
    probability = BOX.predict_proba(DATA[:2])[:, 0]
    np.testing.assert_allclose(report.shapley.predictions, probability)
    lines = str(report[1]).splitlines()
    assert lines[0].startswith(
        f"Decision: {BOX.predict(DATA)[1]}.  Model P(good) {probability[1]:.3f}, calibrated"
    )
    assert lines[1].startswith("Enough on its own: ")
    assert lines[3].startswith(
        f"  applies to {report.widened.coverage[1]:.1%} of the data, and holds for "
    )
    assert lines[4].startswith(
        f'Would be "{BOX.predict(report.contrast.counterfactuals)[1]}" with: '
    )
    assert lines[5].startswith("Contributions to P(good), from the average")


def test_shapley_values_add_up_to_the_log_odds_on_the_raw_scale(tmp_path):
    report = xt.explain(BOX, DATA, rows=DATA[:2], methods=["shapley"], scale="raw")
    log_odds = loan_risk(DATA[:2])
    np.testing.assert_allclose(report.shapley.base_values + report.shapley.values.sum(1), log_odds)
    probability, named = (
        BOX.predict_proba(DATA[:1])[0, 1],
        f"the log-odds of bad is {log_odds[0]:.3g}",
    )
    assert f"Model P(bad) {probability:.3f} ({named})\nContributions to the log-odds of bad" in str(
        report[0]
    )
    assert named in report.save(tmp_path).read_text()
    assert "Caution" not in str(report)


def test_absent_parts_are_none_and_explained(tmp_path):
    report = xt.explain(BOX, DATA, methods=["shapley", "calibration"])
    assert report.screening is report.surrogate is report.reasons is report.calibrated is None
    assert "calibration=(X, y)" in report.skipped["calibrated"]
    assert "calibration=(X, y)" in report.save(tmp_path).read_text()
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["calibrated"] is None
    assert [row["values"] for row in results["shapley"]] == report.shapley.values.tolist()


def test_default_rows_are_varied_and_possible():
    report = xt.explain(
        BOX, DATA, rules="age >= 30\nknown(debt) -> known(age)", methods=["reasons", "shapley"]
    )
    assert set(report.reasons.predicted_class) == {"good", "bad"}
    assert (DATA.loc[[row.name for row in report], "age"] >= 30).tolist() == [True] * 5
    with pytest.raises(
        xt.InputError, match=f"Row {DATA['age'].idxmin()} breaks the rule `age >= 30`"
    ):
        xt.explain(BOX, DATA, rows=DATA.nsmallest(1, "age"), rules="age >= 30")


def test_tensors_and_several_classes():
    data = torch.from_numpy(np.random.default_rng(0).normal(size=(200, 4)))
    report = xt.explain(net(4, 3), data, classes=["x", "y", "z"], methods=["screening", "shapley"])
    assert report.shapley.target.tolist() == report.shapley.predicted_class.tolist()
    assert len(set(report.shapley.target)) > 1


def test_a_level_that_only_the_explained_rows_have_is_accepted():
    report = xt.explain(
        loan_risk, DATA, rows=DATA[:1].assign(housing="boat"), output="logit", methods=["shapley"]
    )
    assert "housing = boat" in str(report[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say which with output="),
        ({"output": "logit", "methods": ["lime"]}, "'lime' is not available"),
        ({"output": "logit", "target": "bad"}, "not a class of the model. Classes: 0, 1"),
        ({"output": "logit", "scale": "odds", "methods": ["reasons"]}, "scale.*'odds'"),
        ({"output": "value", "scale": "probability"}, "needs a classifier"),
        ({"output": "logit", "calibration": DATA}, "is a pair"),
        ({"output": "logit", "methods": ["anova"], "rules": "known(wage)"}, "no feature 'wage'"),
    ],
)
def test_a_mistake_is_refused(options, message):
    with pytest.raises(xt.InputError, match=message):
        xt.explain(loan_risk, DATA, **options)


@pytest.mark.parametrize("share", [0.02, 0.001])
@pytest.mark.parametrize(("rare", "target"), [(True, None), (False, None), (True, False)])
def test_default_rows_include_a_rare_class(share, rare, target):
    data = np.random.default_rng(0).normal(size=(12_000, 2))
    model = DecisionTreeClassifier().fit(
        data, (data[:, 0] < np.quantile(data[:, 0], share)) == rare
    )
    report = xt.explain(model, data, methods=["shapley"], target=target)
    assert sorted(row.decision == rare for row in report) == [False] * 4 + [True]


@pytest.mark.parametrize("classes", [3, 5, 30])
@pytest.mark.parametrize("target", [None, 0])
def test_default_rows_include_the_rarest_of_many_classes(classes, target):
    labels = np.random.default_rng(0).integers(2, classes, 6000)
    labels[[11, 3001]], labels[100:110] = 1, 0
    data = labels[:, None] * 1.0
    report = xt.explain(
        DecisionTreeClassifier().fit(data, labels), data, methods=["shapley"], target=target
    )
    decisions = {row.decision for row in report}
    assert decisions >= {0, 1} and len(decisions) == min(classes, 5)


def test_default_rows_include_the_nearest_to_a_class_that_is_never_predicted():
    data = np.arange(3000.0)[:, None]
    report = xt.explain(
        lambda x: 0.4 * (x[:, 0] == 1001), data, output="probability", methods=["shapley"]
    )
    assert 1001 in [row.name for row in report]


@pytest.mark.parametrize(
    ("failure", "has_impossible_rows"),
    [("NaN", False), ("error", True), long("NaN", True), long("error", False)],
)
@pytest.mark.long
def test_a_model_need_not_answer_where_the_rules_forbid(failure, has_impossible_rows, tmp_path):
    def model(table):
        if failure == "error" and (table.paid > table.due).any():
            raise ValueError("overpaid")
        return np.sqrt((table.due - table.paid).where(table.paid <= table.due))

    random = np.random.default_rng(0)
    table = pd.DataFrame({"due": random.uniform(1, 9, 300), "plan": random.choice(["a", "b"], 300)})
    table["paid"] = table.due * random.random(300)
    labels = model(table) + random.normal(0, 0.1, 300)
    if has_impossible_rows:
        table.loc[::10, ["paid", "plan"]] = 99.0, "void"
    arguments = {"calibration": (table[200:], labels[200:]), "output": "value"}
    report = xt.explain(model, table[:200], rules="paid <= due", **arguments)
    assert None not in (
        report.widened,
        report.contrast,
        report.shapley,
        report.calibrated,
        report.reliability,
    )
    assert set(report.skipped) == {"screening", "surrogate"} and "Caution" not in str(report)
    assert "where the rules forbid" in report.save(tmp_path).read_text()
    with pytest.raises(xt.ModelError):
        xt.explain(model, table[:200], methods=["screening"], **arguments)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_saving_replaces_only_its_own_files_and_only_when_it_succeeds(
    tmp_path, monkeypatch, failure
):
    first, second = (
        xt.explain(BOX, DATA, rows=DATA[i : i + 1], methods=["reasons"]) for i in (0, 1)
    )
    first.save(tmp_path)
    mine = [tmp_path / "notes.txt", tmp_path / "tensorboard" / "events.out.tfevents.training"]
    for path in mine:
        path.write_text("mine")
    before = contents(tmp_path)

    def fail(*_):
        raise failure

    with monkeypatch.context() as patch, pytest.raises((xt.InputError, KeyboardInterrupt)):
        patch.setattr(board, "board_text", fail)
        second.save(tmp_path)
    assert contents(tmp_path) == before
    second.save(tmp_path)
    after = contents(tmp_path)
    assert len(after) == len(before)
    assert {path for path in before if after.get(path) == before[path]} == set(mine)


def test_swapped_calibration_labels_stop_the_job_unless_told_otherwise():
    swapped = np.where(UNSEEN[1] == "good", "bad", "good")
    options = {"calibration": (UNSEEN[0], swapped), "methods": ["calibration"], "rows": DATA[:1]}
    with pytest.raises(xt.InputError, match="classes seem to be swapped"):
        xt.explain(BOX, DATA, **options)
    assert xt.explain(BOX, DATA, check_labels=False, **options).calibrated is not None
