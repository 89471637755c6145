"""Weights, costs, words, and what is refused."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import xai_torch as xt
from tests.abductive.cases import random_case
from tests.oracles.reasons import Domain
from tests.samples import Recorder, binary_points, loan_risk, loans, on_raw_frame

DATA = loans()[0]
RISK = xt.wrap(loan_risk, DATA, output="logit", classes=["good", "bad"])


@pytest.mark.parametrize(
    ("family", "slack"), [("tree", 1e-11), ("logistic", 0.01), ("xgboost", 0.04)]
)
def test_weights_are_the_marginals_of_a_table_that_has_them(family, slack):
    case, masks = random_case(family), np.array(list(product([False, True], repeat=5)))
    weights = {"a": [1, 0, 3], "b": {0: 1, 2: 1, None: 2}, "e": {2: 3, 7: 1}}
    cells = {"a": [0.0, 2, 2, 2], "b": [0, 2, np.nan, np.nan], "e": [2, 2, 2, 7]}
    twin = case.frame.assign(**{name: values * 50 for name, values in cells.items()}).astype(
        case.frame.dtypes
    )
    domain, row = Domain(twin, case.box.predict), twin[1:2]
    found = (
        case.paxp(distribution=weights, confidence=0.9999)
        .precision(pd.concat([row] * 32), masks)
        .numpy()
    )
    error = [domain.precision(row.iloc[0], mask) for mask in masks] - found
    assert -1e-11 < error.min() <= error.max() < slack


@pytest.mark.parametrize("delta", [0.95, 1])
def test_costs_choose_between_two_reasons(delta):
    points = binary_points(3)
    model = DecisionTreeClassifier().fit(points, (points[:, 0] == 1) | (points[:, 1:] == 1).all(1))
    for search in ("local", "minimum"):
        masks = [
            xt.PAXp(model, points, delta=delta, search=search, costs=costs).explain(points[7:]).mask
            for costs in (None, {"x0": 5})
        ]
        assert torch.cat(masks).int().tolist() == [[1, 0, 0], [0, 1, 1]]


def test_a_linear_model_s_bounds_hold_its_closed_form():
    data = np.array([[0.5, 0.5, 0.5], [-0.5, -0.5, -0.5], [0.1, 0.2, 0.3], [0.3, 0.0, 0.1]])
    paxp = xt.PAXp(
        LinearRegression().fit(data, data.sum(1)), data, distribution="uniform", tolerance=0.5
    )
    # Sums of one, two and three uniform numbers lie within 1/2 of 0 with these chances.
    error = (
        np.array([1, 3 / 4, 2 / 3])
        - paxp.precision(np.zeros((3, 3)), [[1, 1, 0], [1, 0, 0], [0, 0, 0]]).numpy()
    )
    assert 0 <= error.min() <= error.max() < 0.002


def test_a_widened_reason_reads_as_ranges_and_levels():
    model = on_raw_frame(DecisionTreeClassifier(), DATA, (DATA.age > 40) & (DATA.housing != "rent"))
    paxp, row = xt.PAXp(model, DATA, delta=1), DATA[(DATA.age == 50) & (DATA.housing == "own")][:1]
    reason = paxp.widen(paxp.explain(row)[0])
    share = np.mean(model.predict(DATA))
    assert str(reason).splitlines()[0] == "Enough on its own: age >= 41, housing is free or own"
    assert f"applies to {share:.1%} of the data" in str(reason)
    assert reason.ranges() == [
        {
            "age": {"low": 41, "high": np.inf, "missing": False},
            "housing": {"levels": ["free", "own"], "missing": False},
        }
    ]
    assert str(paxp.contrast(row, "housing")[0]).startswith('Would be "False" with: age = 40\n')
    assert "No allowed change gives another decision (proved)" in str(
        paxp.contrast(row, ["age", "housing"])
    )


def test_a_contrast_on_any_model_is_rerun_whole_and_possible():
    recorder, rule = Recorder(loan_risk), "housing == 'rent' -> age < 70"
    data = DATA[(DATA.housing != "rent") | (DATA.age < 70)]
    contrast = xt.PAXp(recorder, data, output="logit", rules=rule).contrast(
        data[:60], ["debt", "income"]
    )
    rows, found, changed = (
        data[:60].reset_index(drop=True),
        contrast.found.numpy(),
        contrast.counterfactuals,
    )
    assert changed.dtypes.equals(rows.dtypes)
    assert (
        ((loan_risk(changed) > 0) != (loan_risk(rows) > 0)).tolist()
        == found.tolist()
        == [True] * 60
    )
    assert (((changed != rows) & rows.notna()).to_numpy() == contrast.mask.numpy()).all()
    assert changed[["debt", "income", "married"]].equals(rows[["debt", "income", "married"]])
    assert all(((table.housing != "rent") | (table.age < 70)).all() for table in recorder.tables)


def test_a_contrast_that_is_not_found_is_not_called_impossible():
    contrast = xt.PAXp(RISK, DATA).contrast(DATA[:2], ["age", "income", "housing", "debt"])
    assert not (contrast.found | contrast.impossible | contrast.mask.any(1)).any()
    assert str(contrast[0]).startswith("No change was found")
    assert contrast.counterfactuals.equals(DATA[:2])


def test_the_summary_rechecks_each_claim_and_catches_a_false_one():
    case = random_case("tree")
    paxp = case.paxp()
    reasons = paxp.explain(case.rows)
    for claims in (reasons, paxp.widen(reasons)):
        summary = paxp.summary(claims)
        np.testing.assert_allclose(summary.rechecked, claims.precision, atol=0.015)
        assert not summary.refuted.any()
        assert summary["size"].tolist() == reasons.mask.sum(1).tolist()
        assert summary.contrast_size.tolist() == [
            min(map(len, truth.cxps)) for truth in case.truths
        ]
    assert (paxp.summary(reasons).coverage <= summary.coverage).all()
    assert paxp.summary(replace(reasons, mask=reasons.mask & False)).refuted.all()


def test_an_enumeration_stops_at_its_limit_and_says_so():
    points = binary_points(7)
    paxp = xt.PAXp(LogisticRegression().fit(points, points.sum(1) > 3), points)
    whole, part = paxp.enumerate(points[-1:]), paxp.enumerate(points[-1:], limit=10)
    assert (len(whole.axps), len(whole.cxps), whole.complete) == (35, 35, True)
    assert (len(part.to_frame()), part.complete) == (10, False)
    assert "there may be more" in str(part)
    assert xt.plot(whole).axes[0].patches[0].get_width() == pytest.approx(4 / 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xt.PAXp(RISK, DATA, costs={"agee": 1}), "costs names 'agee'"),
        (lambda: xt.PAXp(RISK, DATA, costs=[1, 1]), "each of the 5 features"),
        (lambda: xt.PAXp(RISK, DATA, costs={"age": -1}), "cost of 'age'"),
        (lambda: xt.PAXp(RISK, DATA, distribution={"housing": {"boat": 1}}), "'boat'"),
        (lambda: xt.PAXp(RISK, DATA, distribution={"housing": [1, 2]}), "a list of 3"),
        (lambda: xt.PAXp(RISK, DATA).contrast(DATA[:1], ["sex"]), "fixed names 'sex'"),
        (lambda: xt.PAXp(RISK, DATA).enumerate(DATA[:2]), "one row, not 2"),
        (lambda: xt.PAXp(RISK, DATA).enumerate(DATA[:1]), "Proofs need trees"),
        (
            lambda: xt.PAXp(RISK, DATA).widen(xt.PAXp(RISK, DATA, delta=0.5).explain(DATA[:1])),
            "other data or settings",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(xt.InputError, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "model",
    [DecisionTreeClassifier(max_depth=4), XGBClassifier(n_estimators=5, max_depth=2)],
    ids=["tree", "xgboost"],
)
@pytest.mark.parametrize("table", ["diabetes", "coordinates"])
def test_what_is_printed_can_be_typed_in_again(table, model, dtype):
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    X = (X if table == "diabetes" else (X / 100 - 122.4189).round(6)).astype(dtype)
    paxp = xt.PAXp(model.fit(X, y > 140), X, delta=1)
    for i, (reason, contrast) in enumerate(
        zip(paxp.widen(paxp.explain(X[:15])), paxp.contrast(X[:15]), strict=True)
    ):
        meets = X.eval(
            reason.to_frame().reason[0].replace(", ", " and ").replace(" = ", " == "),
            engine="python",
        )
        assert meets[i]
        assert meets.mean() == pytest.approx(float(reason.coverage))
        assert set(model.predict(X[meets])) == {reason.predicted_class}
        changes = dict(change.split(" = ") for change in contrast.to_frame().changes[0].split(", "))
        typed = X[i : i + 1].assign(**{name: dtype(text) for name, text in changes.items()})
        assert model.predict(typed) == contrast.counterfactual_class != contrast.predicted_class


def test_reasons_are_widened_by_an_equal_explainer_and_by_no_other():
    points = binary_points(3)
    first, second = (DecisionTreeClassifier().fit(points, points[:, j]) for j in (0, 1))
    reasons = xt.PAXp(first, points, delta=1).explain(points[:1])
    assert xt.PAXp(first, points, delta=1).widen(reasons).coverage.tolist() == [0.5]
    for other in (
        xt.PAXp(second, points, delta=1),
        xt.PAXp(first, points, delta=1, rules="x0 <= x2"),
    ):
        with pytest.raises(xt.InputError, match="another model"):
            other.widen(reasons)
