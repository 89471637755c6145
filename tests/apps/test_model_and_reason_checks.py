"""A fault is planted for each of the checks of the model, its surrogate and its reasons."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.costs import brief_training
from xai_torch.abductive import widening
from xai_torch.apps.checks import quality_checks
from xai_torch.apps.cli import main
from xai_torch.models.trees import TreeEnsemble
from xai_torch.viz.aggregates import Quality

RANDOM = np.random.default_rng(0)


def twins(count):
    """`a` and `b` are equal, and 1 in 15% of the rows."""
    flags = (RANDOM.random(count) < 0.15) * 1.0
    return pd.DataFrame({"a": flags, "b": flags, "c": RANDOM.normal(size=count)})


DATA, UNSEEN = twins(600), twins(600)
EVERY_PAIR = DATA.assign(b=RANDOM.permutation(DATA.b))
TREE = DecisionTreeClassifier(random_state=0).fit(EVERY_PAIR, EVERY_PAIR.a * EVERY_PAIR.b > 0)


def cautions(report):
    return " ".join(line for line in str(report).splitlines() if line.startswith("Caution"))


def findings(report, folder):
    report.save(folder)
    return " ".join(
        check["finding"] for check in json.loads((folder / "results.json").read_text())["checks"]
    )


def reasons_report(unseen=None, flag=0):
    rows = DATA[DATA.a == flag][:2]
    calibration = None if unseen is None else (unseen, TREE.predict(unseen))
    # With both columns fixed there is no contrast, which would call for one of them.
    return xt.explain(
        TREE, DATA, rows=rows, calibration=calibration, methods=["reasons"], fixed=["a", "b"]
    )


def test_sound_reasons_pass_and_the_report_says_on_which_rows(tmp_path):
    for unseen, phrase in (
        (UNSEEN, "600 held-out rows"),
        (None, "fitted to those"),
        (DATA[:300], "fitted to those"),
    ):
        report = reasons_report(unseen)
        assert not cautions(report) and phrase in findings(report, tmp_path)


@pytest.mark.parametrize(
    ("unseen", "caution"), [(UNSEEN, "2 fell short of 95%"), (None, "2 of 2 did not hold")]
)
def test_reasons_that_ignore_the_real_rows_are_caught(unseen, caution, monkeypatch):
    monkeypatch.setattr(widening, "keeps_delta", lambda counts, _: counts[:, 0] >= 0)
    assert caution in cautions(reasons_report(unseen))


def test_a_false_precision_on_draws_is_caught(monkeypatch):
    widen = xt.PAXp.widen

    def without_conditions(*arguments):
        reasons = widen(*arguments)
        return replace(reasons, mask=torch.zeros_like(reasons.mask))

    monkeypatch.setattr(xt.PAXp, "widen", without_conditions)
    assert "fresh draws, and 2 of 2 fell short" in cautions(reasons_report(flag=1))


@pytest.mark.parametrize("is_rough", [False, True])
def test_a_surrogate_that_cannot_follow_its_model_is_caught(is_rough):
    data = np.random.default_rng(1).normal(size=(400, 1))
    with brief_training():
        report = xt.explain(
            lambda x: np.sin(x[:, 0] * (1e5 if is_rough else 1)),
            data,
            output="value",
            methods=["anova"],
        )
    assert ("below the threshold" in cautions(report)) == is_rough


@pytest.mark.parametrize("is_noise", [False, True])
def test_a_model_that_has_learnt_nothing_is_caught(is_noise, tmp_path):
    table = pd.DataFrame(
        np.random.default_rng(2).normal(size=(400, 3)), columns=["a", "b", "noise"]
    )
    table.assign(y=table.pop("noise") if is_noise else table.a)[["a", "b", "y"]].to_csv(
        tmp_path / "t.csv", index=False
    )
    flags = [
        "--label",
        "y",
        "--teacher",
        "tree",
        "--methods",
        "shapley",
        "--out",
        str(tmp_path / "out"),
    ]
    assert main(["explain", str(tmp_path / "t.csv"), *flags]) == 0
    checks = json.loads((tmp_path / "out/results.json").read_text())["checks"]
    assert [check["passed"] for check in checks if "constant guess" in check["finding"]] == [
        not is_noise
    ]


def test_a_model_that_only_equals_the_constant_guess_is_caught():
    assert not quality_checks(Quality(200, {"accuracy": 0.7}, 0.7), False)[0].passed


def test_a_rank_correlation_that_chance_explains_is_caught():
    checks = (quality_checks(Quality(100, {"spearman": size}), False)[0] for size in (0.15, 0.25))
    assert [check.passed for check in checks] == [False, True]


def test_a_wrong_conversion_is_neither_used_nor_vouched_for(monkeypatch, tmp_path):
    assert "matches the original on" in findings(
        xt.explain(TREE, DATA, methods=["shapley"]), tmp_path
    )
    forward = TreeEnsemble.forward
    monkeypatch.setattr(TreeEnsemble, "forward", lambda self, rows: forward(self, rows + 0.01))
    with pytest.warns(UserWarning, match="differs from it"):
        report = xt.explain(TREE, DATA, rows=DATA[:3], methods=["shapley"])
    assert "matches the original on" not in findings(report, tmp_path)
    np.testing.assert_allclose(report.shapley.predictions, TREE.predict_proba(DATA[:3])[:, 1])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda t: t.c + RANDOM.normal(0, 0.01, len(t)), "differently"),
        (lambda t: t.c.where(t.a == 0), "returned NaN"),
    ],
    ids=["random", "not finite"],
)
def test_a_model_whose_answers_cannot_be_vouched_for_gets_no_report(model, message):
    with pytest.raises(xt.ModelError, match=message):
        xt.explain(model, DATA, output="value", methods=["shapley"])
