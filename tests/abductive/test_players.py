"""Groups, baselines, other distributions and targets, against a visit to every masked input."""

import pickle
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.abductive.cases import random_case
from tests.abductive.test_brute_force import allowed_by
from tests.explainers import assert_same
from tests.oracles.reasons import members, minimal
from tests.samples import Recorder, binary_points
from xai_torch import devices

GROUPS = {"first": ["a", "e"], "second": ["b", "d"]}
NAMES, IDS = ["first", "second", "c"], np.array([0, 1, 2, 1, 0])
MASKS = np.array(list(product([False, True], repeat=3)))


@cache
def joint_precision(family, row, together=False):
    """Of each mask, with each absent player from a real row of its own, or all from one."""
    case = random_case(family)
    truth = case.truths[row]
    points, found = truth.domain.points, {}
    for mask in MASKS:
        absent = np.flatnonzero(~mask)
        weights = truth.equal[:, mask[IDS]].all(1).astype(float)
        for players in [absent] if together and len(absent) else absent[:, None]:
            columns = list(points.columns[np.isin(IDS, players)])
            counts = case.frame[columns].value_counts(dropna=False).reset_index()
            weights *= points.merge(counts, "left", columns)["count"].fillna(0).to_numpy()
        found[members(mask)] = weights[truth.same].sum() / weights.sum()
    return found


def precision_of(paxp, case, row):
    return paxp.precision(case.rows.iloc[[row] * len(MASKS)], MASKS).numpy()


@pytest.mark.parametrize(
    ("family", "slack"),
    [("tree", 1e-11), ("category tree", 1e-11), ("ridge", 0.005), ("xgboost", 0.04)],
)
def test_a_group_is_drawn_from_one_row(family, slack):
    case = random_case(family)
    paxp = case.paxp(players=GROUPS, delta=0.8, search="minimum", confidence=0.9999)
    reasons = paxp.explain(case.rows)
    assert (reasons.feature_names, reasons.confidence < 1) == (NAMES, family == "xgboost")
    for row, reason in enumerate(reasons):
        expected = joint_precision(family, row)
        error = list(expected.values()) - precision_of(paxp, case, row)
        assert -1e-11 < error.min() <= error.max() < slack
        assert 0.8 <= reason.precision <= expected[members(reason.mask)] + 1e-11
        if reason.minimality == "minimum":
            enough = [players for players, share in expected.items() if share >= 0.8]
            assert reason.mask.sum() == min(map(len, enough))
    assert "minimum" in reasons.minimality


def test_groups_on_one_tree_are_the_same_without_the_kernel(monkeypatch):
    case = random_case("tree")
    expected = case.paxp(players=GROUPS, delta=0.8).explain(case.rows)
    monkeypatch.setattr(devices, "is_host", lambda device: False)
    assert_same(case.paxp(players=GROUPS, delta=0.8).explain(case.rows), expected)


@pytest.mark.parametrize("family", ["tree", "logistic"])
def test_under_the_uniform_distribution_a_group_is_its_columns(family):
    case = random_case(family, uniform=True)
    paxp = case.paxp(players=GROUPS, distribution="uniform")
    expected = [case.truths[0].precision[members(mask[IDS])] for mask in MASKS]
    np.testing.assert_allclose(precision_of(paxp, case, 0), expected, atol=0.005)


@pytest.mark.parametrize(("rule", "is_exact"), [("c != 1", True), ("a != 1", False)])
def test_a_tree_stays_exact_under_rules_on_columns_in_no_group(rule, is_exact):
    case = random_case("tree")
    possible = case.frame.query(rule)
    paxp = xt.PAXp(case.box, case.frame, players=GROUPS, rules=rule, confidence=0.9999)
    # A rule on one player leaves the others as they are, and that one as in the possible rows.
    rows, masks = possible.iloc[[0] * 4], MASKS[MASKS[:, 1]]
    ruled = ["c"] if is_exact else GROUPS["first"]
    other = GROUPS["first"] if is_exact else ["c"]
    expected = []
    for mask in masks:
        kept = dict(zip("abcde", mask[IDS], strict=True))
        parts = [
            (rows[:1] if kept[columns[0]] else table)[columns]
            for table, columns in ((possible, ruled), (case.frame, other), (rows, ["b", "d"]))
        ]
        inputs = parts[0].merge(parts[1], "cross").merge(parts[2], "cross")[list("abcde")]
        expected.append(np.mean(case.box.predict(inputs) == case.box.predict(rows[:1])))
    error = expected - paxp.precision(rows, masks).numpy()
    assert -1e-11 < error.min() <= error.max() < (1e-11 if is_exact else 0.04)
    assert paxp.explain(rows[:1]).exact.item() == is_exact


@pytest.mark.parametrize("family", ["tree", "logistic"])
def test_real_rows_are_no_product_so_the_precision_is_sampled(family):
    case = random_case(family)
    paxp = case.paxp(players=GROUPS, distribution="rows", confidence=0.9999)
    error = list(joint_precision(family, 0, True).values()) - precision_of(paxp, case, 0)
    assert 0 <= error.min() <= error.max() < 0.04
    reason = paxp.explain(case.rows[:1])[0]
    assert (reason.distribution, bool(reason.exact)) == ("rows", False)
    assert "so the precision is sampled" in str(reason)


@pytest.mark.parametrize(
    ("family", "rules"),
    [
        ("tree", "no rules"),
        ("booster", "relations"),
        ("logistic", "no rules"),
        ("ridge", "constants"),
    ],
)
def test_proofs_contrasts_and_enumeration_are_over_groups(family, rules):
    case, costs = random_case(family, rules), np.array([3, 1, 1.5])
    local = case.paxp(players=GROUPS, delta=1)
    cheapest = case.paxp(players=GROUPS, delta=1, search="minimum", costs={"first": 3, "c": 1.5})
    reasons, minima = local.explain(case.rows), cheapest.explain(case.rows)
    contrasts = local.contrast(case.rows, fixed=["second"], plausible=False)
    for row, (truth, wide) in enumerate(zip(case.truths, local.widen(reasons), strict=True)):
        forcing = {members(mask) for mask in MASKS if members(mask[IDS]) in truth.forcing}
        cxps = minimal({members(~mask) for mask in MASKS if members(mask) not in forcing})
        assert members(reasons.mask[row]) in minimal(forcing)
        assert members(minima.mask[row]) in forcing
        assert costs[minima.mask[row]].sum() == min(costs[list(one)].sum() for one in forcing)
        assert truth.within(wide.mask.numpy()[IDS], allowed_by(wide, truth))[1]
        listed = local.enumerate(case.rows[row : row + 1])
        for found, expected in ((listed.axps, minimal(forcing)), (listed.cxps, cxps)):
            assert {frozenset(map(NAMES.index, names)) for names in found} == expected
        allowed, contrast = [one for one in cxps if 1 not in one], contrasts[row]
        assert (bool(contrast.found), bool(contrast.impossible)) == (bool(allowed), not allowed)
        assert contrast.mask.sum() == min(map(len, allowed), default=0)
    unchanged = case.rows[["b", "d"]].reset_index(drop=True)
    assert contrasts.counterfactuals[["b", "d"]].equals(unchanged)


def test_a_widened_group_has_the_precision_of_its_ranges_on_one_tree():
    case = random_case("tree")
    paxp = case.paxp(players=GROUPS, delta=0.7)
    wide = paxp.widen(paxp.explain(case.rows))
    assert (
        wide.exact.all()
        and (wide.coverage > paxp.summary(paxp.explain(case.rows)).coverage.min()).all()
    )
    np.testing.assert_allclose(
        paxp.summary(wide, draws=20_000).rechecked, wide.precision, atol=0.012
    )
    for reason, truth in zip(wide, case.truths, strict=True):
        meeting = truth.domain.points[allowed_by(reason, truth).all(1)].merge(case.frame)
        same = case.box.predict(meeting) == reason.predicted_class
        assert (int(reason.data_rows), float(reason.data_precision)) == (len(same), same.mean())


TWINS = pd.DataFrame({"wage": np.arange(100), "bonus": np.arange(100), "age": np.arange(100) % 7})
INCOME = {"income": ["wage", "bonus"]}


def high_income(table):
    return table["wage"] + table["bonus"] - 100.5


def test_a_group_is_printed_with_its_columns_and_changes_as_in_a_real_row():
    paxp = xt.PAXp(high_income, TWINS, output="logit", players=INCOME)
    reason, contrast = paxp.explain(TWINS[90:91])[0], paxp.contrast(TWINS[90:91])[0]
    assert str(reason).startswith("Enough on its own: income (wage = 90, bonus = 90)\n")
    assert reason.to_input().tolist() == [True, True, False]
    assert str(contrast).startswith('Would be "0" with: income (wage = ')
    assert (contrast.counterfactuals["wage"] == contrast.counterfactuals["bonus"]).all()
    wide = paxp.widen(reason)
    meeting = TWINS.query(wide.to_frame().reason[0][8:-1].replace(", ", " and "))
    assert len(meeting) == wide.data_rows > 10 and (high_income(meeting) > 0).all()


def test_a_column_that_a_widened_proof_does_not_need_goes_unsaid():
    model = DecisionTreeClassifier().fit(TWINS.assign(bonus=0), TWINS["wage"] > 50)
    paxp = xt.PAXp(model, TWINS, delta=1, players=INCOME)
    assert paxp.widen(paxp.explain(TWINS[90:91])).to_frame().reason[0] == "income (wage >= 51)"


@pytest.mark.parametrize("delta", [0.9, 1])
@pytest.mark.parametrize("family", ["tree", "xgboost"])
def test_with_a_baseline_the_precision_is_exact(family, delta):
    case = random_case(family)
    baseline = case.frame[7:8]
    paxp = case.paxp(players=GROUPS, baseline=baseline, delta=delta, search="minimum")
    for row, reason in enumerate(paxp.explain(case.rows)):
        inputs = case.rows.iloc[[row] * len(MASKS)].reset_index(drop=True)
        for name, is_kept in zip(inputs, MASKS[:, IDS].T, strict=True):
            inputs.loc[~is_kept, name] = baseline[name].item()
        keeps = case.box.predict(inputs) == reason.predicted_class
        assert precision_of(paxp, case, row).tolist() == keeps.tolist()
        assert reason.mask.tolist() in MASKS[keeps].tolist()
        assert reason.mask.sum() == MASKS[keeps].sum(1).min()
        assert (reason.precision, reason.exact, reason.minimality) == (1, True, "minimum")
        assert "proved" not in str(reason) and "baseline" in str(reason)


def test_a_baseline_takes_one_call_a_mask_and_its_reasons_widen():
    model = Recorder(high_income)
    paxp = xt.PAXp(model, TWINS, output="logit", baseline=0)
    paxp.explain(TWINS[:1])
    model.tables.clear()
    assert paxp.precision(TWINS[90:91], [True, False, True]).tolist() == [0]
    assert sum(map(len, model.tables)) == 2
    wide = paxp.widen(paxp.explain(TWINS[90:91]))
    assert wide.mask.tolist() == [[True, True, False]] and wide.coverage > 0.1
    assert not (wide.exact.any() or paxp.summary(wide).refuted.any())


def test_a_report_keeps_a_baselines_reason_beside_a_contrast_on_other_players():
    images = torch.rand(40, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    images[0] = 0.1
    players = xt.Players.mask(torch.tensor([[0, 0], [1, 1]]))
    options = {"players": players, "baseline": 0, "output": "logit", "methods": ["reasons"]}
    report = xt.explain(lambda x: x.mean((1, 2, 3)) - 0.3, images, rows=images[:1], **options)
    assert report.contrast.found.all() and not report.reasons.mask.any()
    assert all(check.passed for check in report._findings.checks)


def test_a_player_that_only_must_not_be_at_the_baseline_is_said_to_stay():
    data = TWINS + 1
    paxp = xt.PAXp(lambda t: t["wage"].clip(upper=1) - 0.5, data, output="logit", baseline=0)
    wide = paxp.widen(paxp.explain(data[50:51]))
    assert wide.to_frame().reason[0] == "wage as it is (whatever its value)"


class Twin(xt.Distribution):
    """Wage and bonus are equal, so one that is present gives the other."""

    def sample(self, x, mask, generator):
        drawn = torch.randint(100, (len(x),), generator=generator).double()
        value = torch.where(mask[:, 0], x[:, 0], torch.where(mask[:, 1], x[:, 1], drawn))
        return torch.stack([value, value, drawn % 7], 1)


def test_a_conditional_distribution_sees_the_kept_values():
    model = LogisticRegression().fit(TWINS, high_income(TWINS) > 0)
    paxp = xt.PAXp(model, TWINS, distribution=Twin(), costs={"bonus": 2})
    reasons = paxp.explain(TWINS.iloc[[40, 60]])
    assert reasons.mask.tolist() == [[True, False, False]] * 2
    assert (reasons.distribution, reasons.confidence) == ("custom", 0.95)
    assert 0.45 < paxp.precision(TWINS[60:61], [False] * 3) <= 0.49
    wide = paxp.widen(reasons)
    assert wide.ranges()[1]["wage"]["low"] > 50 and (wide.coverage > 0.4).all()
    # Had the bonus stayed at the row's 60, nearly all of these wages would be enough.
    wide.low[1, 0], wide.high[1, 0] = 40, 60
    assert paxp.summary(wide[1]).rechecked.item() == pytest.approx(10 / 21, abs=0.03)


def test_the_regions_of_an_image_come_together_from_a_real_one():
    images = torch.rand(60, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    ids = torch.arange(4).view(2, 2).repeat_interleave(2, 0).repeat_interleave(2, 1)

    def model(x):
        assert x.dtype == torch.float32
        return x[:, :, :2].mean((1, 2, 3)) - 0.5

    paxp = xt.PAXp(model, images, output="logit", players=xt.Players.mask(ids), confidence=0.9999)
    for mask in torch.eye(4, dtype=torch.bool)[[0, 3]]:
        same = (model(torch.where(mask[ids], images[0], images)) > 0) == (model(images[:1]) > 0)
        assert 0 <= same.double().mean() - paxp.precision(images[:1], mask) < 0.03
    reasons, contrast = paxp.explain(images[:3]), paxp.contrast(images[:3], ["region 0"])
    assert reasons.distribution == "rows" and not reasons.mask[:, 2:].any()
    assert reasons.to_input().shape == images[:3].shape and "x0" not in str(reasons)
    assert contrast.found.any() and not contrast.mask[:, [0, 2, 3]].any()
    changed = (model(contrast.witnesses.view(3, 2, 4, 4).float()) > 0) != (model(images[:3]) > 0)
    assert torch.equal(changed, contrast.found)
    assert "with: other values in region 1\n" in str(contrast)
    assert "copied from another input" in str(contrast)
    assert not paxp.summary(reasons, draws=200).refuted.any()
    with pytest.raises(xt.InputError, match="regions of an image"):
        paxp.widen(reasons)


@pytest.mark.parametrize("kind", ["value", "multilabel_logit"])
def test_each_row_may_have_its_own_output_or_label(kind):
    points, targets = binary_points(3), [1, 0, 1, 0]
    outputs = (points[:, :2] - 0.5) * [1, 10]
    model = LinearRegression().fit(points, outputs) if kind == "value" else lambda x: x[:, :2] - 0.5
    paxp = xt.PAXp(model, points, output=kind)
    reasons = paxp.explain(points[:4], target=targets)
    assert reasons.mask.nonzero()[:, 1].tolist() == targets
    assert paxp.precision(points[:4], reasons.mask, targets).min() > 0.99
    contrast = paxp.contrast(points[:4], target=targets)
    wide = paxp.widen(pickle.loads(pickle.dumps(reasons)), contrast)
    assert torch.equal(contrast.mask, reasons.mask) and wide.data_precision.tolist() == [1] * 4
    assert not paxp.summary(wide, draws=100).refuted.any()
    for row, target in enumerate(targets[:2]):
        alone = xt.PAXp(model, points, output=kind, target=target)
        assert str(wide[row]) == str(alone.widen(alone.explain(points[row : row + 1])[0]))
    with pytest.raises(xt.InputError, match="other targets"):
        paxp.widen(reasons, paxp.contrast(points[:4]))


def test_a_classifier_s_reason_keeps_its_class_and_warns_of_another_target():
    points = binary_points(2)
    paxp = xt.PAXp(DecisionTreeClassifier().fit(points, points[:, 0] > 0), points)
    expected = paxp.explain(points)
    assert_same(paxp.explain(points, target=points[:, 0] > 0), expected)
    with pytest.warns(UserWarning, match="does not predict the target for 2 of 4") as caught:
        assert_same(paxp.explain(points, target=True), expected)
    assert caught[0].filename == __file__
    with pytest.raises(xt.InputError, match="not a class"):
        paxp.explain(points, target="yes")


@pytest.mark.parametrize("family", ["tree", "ridge"])
def test_the_value_of_the_game_of_the_same_decision_is_the_precision(family):
    case = random_case(family)
    target = xt.SameDecision(case.box, tolerance=case.tolerance)
    game = xt.Game(case.box, GROUPS, case.frame, target, draws=200)
    expected = [list(joint_precision(family, row, True).values()) for row in (0, 1)]
    np.testing.assert_allclose(game(case.rows[:2], MASKS), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"costs": {"wage": 2}}, None, "in the group 'income'"),
        ({"costs": [1, 1, 1]}, None, "each of the 2 players"),
        ({}, lambda paxp: paxp.contrast(TWINS[:1], ["wage"]), "in the group 'income'"),
        ({}, lambda paxp: paxp.precision(TWINS[:1], [True] * 3), r"shape \[1, 2\]"),
        ({"baseline": 0, "distribution": "uniform"}, None, "Pass only one"),
        ({"distribution": Twin(), "delta": 1}, None, "leave the distribution out"),
        ({"baseline": 0, "delta": 1}, lambda p: p.widen(p.explain(TWINS[:1])), "at most 0.9999"),
        ({"baseline": 0}, lambda p: p.widen(of_twins(baseline=1).explain(TWINS[:1])), "settings"),
    ],
)
def test_what_has_no_meaning_is_refused(options, call, message):
    with pytest.raises(xt.InputError, match=message):
        call(of_twins(**options)) if call else of_twins(**options)


def of_twins(**options):
    return xt.PAXp(high_income, TWINS, output="logit", players=INCOME, **options)
