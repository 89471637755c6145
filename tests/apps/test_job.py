import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import xai_torch as xt
from tests.samples import loan_risk, loans, net
from xai_torch.apps.checks.model import check_surrogate
from xai_torch.apps.checks.reasons import check_reasons
from xai_torch.apps.checks.shapley import check_shapley
from xai_torch.views import board

LOCAL = ["reasons", "shapley", "calibration"]
DATA, UNSEEN = loans()[0], loans(seed=1)
BOX = xt.wrap(loan_risk, DATA, output="logit", classes=["good", "bad"])


def test_a_row_reads_as_a_decision_a_reason_and_contributions():
    report = xt.explain(BOX, DATA, rows=DATA[:2], calibration=UNSEEN, methods=LOCAL, target="good")
    probability = BOX.predict_proba(DATA[:2])[:, 0]
    np.testing.assert_allclose(report.shapley.predictions, probability)
    lines = str(report[1]).splitlines()
    assert lines[0].startswith(f"Decision: {BOX.predict(DATA)[1]}.  Model P(good) {probability[1]:.3f}, calibrated")
    assert lines[1].startswith("Enough on its own: ")
    assert lines[3] == f"  applies to {report.widened.coverage[1]:.1%} of the data"
    assert lines[4].startswith(f'Would be "{BOX.predict(report.contrast.counterfactuals)[1]}" with: ')
    assert lines[5].startswith("Contributions to P(good), from the average")


def test_shapley_values_add_up_to_the_log_odds_on_the_raw_scale(tmp_path):
    report = xt.explain(BOX, DATA, rows=DATA[:2], methods=["shapley"], scale="raw")
    log_odds = loan_risk(DATA[:2])
    np.testing.assert_allclose(report.shapley.base_values + report.shapley.values.sum(1), log_odds)
    probability, named = BOX.predict_proba(DATA[:1])[0, 1], f"the log-odds of bad is {log_odds[0]:.3g}"
    assert f"Model P(bad) {probability:.3f} ({named})\nContributions to the log-odds of bad" in str(report[0])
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
    report = xt.explain(BOX, DATA, rules="age >= 30\nknown(debt) -> known(age)", methods=["reasons", "shapley"])
    assert set(report.reasons.predicted_class) == {"good", "bad"}
    assert (DATA.loc[[row.name for row in report], "age"] >= 30).tolist() == [True] * 5
    with pytest.raises(xt.InputError, match=f"Row {DATA['age'].idxmin()} breaks the rule `age >= 30`"):
        xt.explain(BOX, DATA, rows=DATA.nsmallest(1, "age"), rules="age >= 30")


def test_tensors_and_several_classes():
    data = torch.from_numpy(np.random.default_rng(0).normal(size=(200, 4)))
    report = xt.explain(net(4, 3), data, classes=["x", "y", "z"], methods=["screening", "shapley"])
    assert report.shapley.target.tolist() == report.shapley.predicted_class.tolist()
    assert len(set(report.shapley.target)) > 1


def test_a_level_that_only_the_explained_rows_have_is_accepted():
    report = xt.explain(loan_risk, DATA, rows=DATA[:1].assign(housing="boat"), output="logit", methods=["shapley"])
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


def test_the_reports_checks_can_fail():
    paxp = xt.PAXp(BOX, DATA)
    reasons, shapley = paxp.explain(DATA[:3]), xt.LogicSHAP(BOX, DATA).explain(DATA[:3])
    assert check_reasons(paxp, reasons).passed
    assert not check_reasons(paxp, replace(reasons, mask=reasons.mask & False)).passed
    fresh = torch.from_numpy(loan_risk(DATA[:3]))
    assert check_shapley(shapley, fresh, 1e-16).passed
    assert not check_shapley(replace(shapley, values=shapley.values * 1.01), fresh, 1e-16).passed
    assert not check_surrogate(xt.MetaANOVA(BOX, DATA).fit(["married"], steps=5)).passed


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_saving_replaces_only_its_own_files_and_only_when_it_succeeds(tmp_path, monkeypatch, failure):
    first, second = (xt.explain(BOX, DATA, rows=DATA[i : i + 1], methods=["reasons"]) for i in (0, 1))
    first.save(tmp_path)
    mine = [tmp_path / "notes.txt", tmp_path / "tensorboard" / "events.out.tfevents.training"]
    for path in mine:
        path.write_text("mine")
    before = contents(tmp_path)

    def fail(*_):
        raise failure

    with monkeypatch.context() as patch, pytest.raises((xt.InputError, KeyboardInterrupt)):
        patch.setattr(board, "pixels_of", fail)
        second.save(tmp_path)
    assert contents(tmp_path) == before
    second.save(tmp_path)
    after = contents(tmp_path)
    assert len(after) == len(before)
    assert {path for path in before if after.get(path) == before[path]} == set(mine)
