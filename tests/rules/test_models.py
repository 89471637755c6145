"""Rule lists and rule sets, against the same rules in plain Python on every point of a domain."""

import pickle
from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import xai_torch as xt
from tests.abductive import test_brute_force as checks
from tests.abductive.cases import RULES, Case, random_case
from tests.explainers import assert_same
from tests.oracles.reasons import Domain, Subsets, members
from tests.test_devices import no_default_device
from xai_torch.models.trees import TreeEnsemble
from xai_torch.rules import model_core

# In Python too, only `!=` and `not` could be true of a missing value.
PLAIN = {
    "a >= 1": lambda r: r.a >= 1,
    "a == 1": lambda r: r.a == 1,
    "b < 2": lambda r: r.b < 2,
    "not b <= 0": lambda r: r.b > 0,
    "b is missing": lambda r: pd.isna(r.b),
    "b != 1": lambda r: r.b in (0, 2),
    "c": lambda r: r.c != 0,
    "1.5 < c": lambda r: r.c > 1.5,
    "d in (0, 2)": lambda r: r.d in (0, 2),
    "e == 7": lambda r: r.e == 7,
    "e not in (2, 7)": lambda r: r.e == 5,
    "e > 3": lambda r: r.e in (5, 7),
    "(d == 0 or b > 1)": lambda r: r.d == 0 or r.b > 1,
    "(b > 0 -> c == 1)": lambda r: r.b <= 0 or r.c == 1,
    "(b > 0 <-> d > 0)": lambda r: (r.b > 0 and r.d > 0) or (r.b <= 0 and r.d <= 0),
    "exactly_one(a > 1, c < 1, d == 1)": lambda r: sum([r.a > 1, r.c < 1, r.d == 1]) == 1,
}
COMPARING = {
    "a > b": lambda r: r.a > r.b,
    "b >= a": lambda r: r.b >= r.a,
    "c == d": lambda r: r.c == r.d,
    "a + c + d >= 3": lambda r: r.a + r.c + r.d >= 3,
    "a / c is missing": lambda r: r.c == 0,
    "2 * d < e": lambda r: 2 * r.d < r.e,
}
KINDS = ["list", "list of numbers", "votes", "mean", "points"]


def random_model(kind, tests, seed):
    """A model of twelve rules, and its outcome on a row in plain Python."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    conditions = [random.choice(list(tests), random.integers(2, 4), False) for _ in range(12)]
    choices = ["x", "y", "z"] if kind in ("list", "votes") else [-0.5, 0.25, 0.5, 1.0]
    *outcomes, default = random.choice(choices, 13).tolist()

    def outcome(row):
        pairs = zip(conditions, outcomes, strict=True)
        found = [one for parts, one in pairs if all(tests[part](row) for part in parts)]
        if kind == "points" or not found:
            return default + sum(found) if kind == "points" else default
        if kind == "votes":
            return max(sorted(found), key=Counter(found).get)
        return sum(found) / len(found) if kind == "mean" else found[0]

    rules = list(zip(map(" and ".join, conditions), outcomes, strict=True))
    if kind.startswith("list"):
        return xt.RuleList(rules, default), outcome
    return xt.RuleSet(rules, default, additive=kind == "points"), outcome


def case_of(kind, form, rules, seed, monkeypatch):
    if form == "a tree for each rule":
        monkeypatch.setattr(model_core, "MAX_TREE_LEAVES", 1)
    model, outcome = random_model(kind, PLAIN | COMPARING if form == "comparing" else PLAIN, seed)
    table = random_case("tree", rules, seed)
    domain = Domain(table.frame, lambda rows: np.array(list(map(outcome, rows.itertuples()))))
    box = xt.wrap(model, table.frame)
    for predicted in (model.predict(domain.points), box.predict(domain.points)):
        assert predicted.tolist() == pytest.approx(domain.outcomes.tolist())
    assert (isinstance(box.core, TreeEnsemble) and len(box.core.roots) == 1) == (form == "one tree")
    tolerance = None if model.classes is not None else 0.51 if kind == "mean" else 0.5
    possible = np.asarray(RULES[rules][1](domain.points))
    truths = [Subsets(domain, row, tolerance, possible) for _, row in table.rows.iterrows()]
    case = Case(table.frame, box, tolerance, table.rules, table.rows, truths)
    monkeypatch.setattr(checks, "random_case", lambda *_: case)
    return case


FORMS = ["one tree", "a tree for each rule", "comparing"]


@pytest.mark.parametrize(("kind", "form"), list(product(KINDS, FORMS)))
def test_every_proof_is_found_and_no_other(kind, form, monkeypatch):
    case_of(kind, form, "no rules", 0, monkeypatch)
    checks.test_enumeration_lists_every_axp_and_cxp(kind, "no rules", 0)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "form"), list(product(KINDS, FORMS[1:])))
def test_proofs_under_rules_are_minimal_and_widen_and_have_contrasts(kind, form, monkeypatch):
    case_of(kind, form, "relations", 1, monkeypatch)
    checks.test_proofs_are_sound_and_minimal(kind, "relations", 1)
    checks.test_a_smallest_contrast_is_found_whenever_there_is_one(kind, "relations", 1)
    checks.test_widened_reasons_hold_and_can_go_no_further(kind, "relations", 1, 1)


@pytest.mark.parametrize("kind", ["list", "mean"])
def test_precision_below_one_is_exact(kind, monkeypatch):
    case = case_of(kind, "one tree", "constants", 2, monkeypatch)
    reasons = case.paxp(delta=0.8, search="minimum").explain(case.rows)
    assert reasons.exact.all()
    for reason, truth in zip(reasons, case.truths, strict=True):
        assert truth.is_as_claimed(members(reason.mask), "minimum", 0.8, np.ones(5))
        assert float(reason.precision) == pytest.approx(truth.precision[members(reason.mask)])


def loans(count=300):
    random = np.random.default_rng(0)
    columns = {
        "age": random.integers(18, 70, count),
        "income": random.uniform(10, 90, count),
        "debt": random.uniform(0, 60, count),
        "housing": random.choice(["own", "rent", "free"], count),
        "insured": random.integers(2, size=count),
    }
    return pd.DataFrame(columns)


SIMPLE = xt.RuleList([("age < 25 and housing != 'own'", "no"), ("insured", "yes")], "no")
COMPARES = xt.RuleList([("debt > income", "no"), ("debt <= income and insured", "yes")], "no")


def test_a_comparison_of_real_numbers_is_proved_on_both_of_its_sides():
    rows = loans()[:2].assign(insured=[0, 1], debt=5.0, income=50.0)
    either = xt.RuleList([("debt > income", 1), ("income >= debt and insured", 1)], 0)
    assert xt.PAXp(either, loans()).enumerate(rows[1:]).axps == [("insured",)]
    reasons = xt.PAXp(COMPARES, loans(), delta=1).explain(rows)
    assert list(map(members, reasons.mask)) == [{4}, {2, 4}]
    assert set(reasons.minimality) == {"subset"}


def test_values_that_the_data_lacks_get_what_the_rules_say():
    rows = loans()[:4].assign(age=[24.5, 25, 20, 30], housing=["boat", None, None, "own"])
    rows["insured"] = [1, 2, 1, np.nan]
    expected = ["no", "yes", "yes", "no"]
    assert xt.wrap(SIMPLE, loans()).predict(rows).tolist() == expected
    assert [SIMPLE.predict(rows[i : i + 1])[0] for i in range(4)] == expected
    assert SIMPLE.predict(rows.iloc[1]).tolist() == ["yes"]


def test_a_level_that_only_a_rule_names_is_in_the_domain_with_a_warning():
    model = xt.RuleList({"housing == 'boat'": 1, "housing == 'OWN'": 2}, 0)
    with pytest.warns(UserWarning, match="no row has: housing == 'boat'\\.$"):
        box = xt.wrap(model, loans())
    assert set(box.schema.features[3].levels) == {"boat", "free", "own", "rent"}
    assert ((box.predict(loans()) == 2) == (loans().housing == "own")).all()


def test_arrays_tensors_and_identifiers():
    model = xt.RuleSet({"x0 > 0.1": 1.0, "x1 <= 0.5": 3.0}, 0.0)
    points = [[0.1, 0.5], [0.2, 0.5], [0.2, 0.6], [0.0, 0.6]]
    for data in (np.array(points), torch.tensor(points)):
        assert xt.wrap(model, data).predict(data).tolist() == [3, 2, 1, 0]
        assert model.predict(data).tolist() == [3, 2, 1, 0]
    named = loans().assign(email=[f"{i}@example.org" for i in range(300)])
    assert xt.wrap(SIMPLE, named).schema.names == list(loans())


@pytest.mark.parametrize("model", [SIMPLE, COMPARES], ids=["one tree", "comparing"])
def test_a_bundle_holds_the_model(model, tmp_path):
    data = loans()
    paxp = xt.PAXp(model, data, delta=1)
    expected = paxp.explain(data[:20]).mask
    xt.save(paxp, tmp_path / "bundle")
    loaded = xt.load(tmp_path / "bundle"), xt.load(tmp_path / "bundle", model=model)
    for other in (*loaded, pickle.loads(pickle.dumps(paxp))):
        assert other.explain(data[:20]).mask.equal(expected)


@pytest.mark.parametrize("model", [SIMPLE, COMPARES], ids=["one tree", "comparing"])
@pytest.mark.parametrize("delta", [0.9, 1])
def test_another_device_gives_the_same_reasons(model, delta, accelerator):
    def job(device):
        paxp = xt.PAXp(xt.wrap(model, data, device=device), data, delta=delta)
        return paxp.explain(data[:3])

    data = loans()
    with no_default_device():
        on_cpu = job("cpu")
    assert_same(job(accelerator), on_cpu, 1e-9)


@pytest.mark.long
@pytest.mark.parametrize("model", [SIMPLE, COMPARES], ids=["one tree", "comparing"])
def test_a_report_takes_it(model):
    data = loans(600)
    held_out = loans(200), model.predict(loans(200))
    report = xt.explain(model, data, rows=data[:5], calibration=held_out)
    assert report.calibrated is not None
    assert report.screening is not None
    unread = [list(data).index(name) for name in (["age"] if model is COMPARES else ["debt"])]
    assert not report.shapley.values[:, unread].any()
    assert not report.reasons.mask[:, unread].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xt.RuleList("age > 3", 0), "takes pairs"),
        (lambda: xt.RuleList([], 0), "at least one rule"),
        (lambda: xt.RuleList(["age > 3"], 0), "Rule 1 is 'age > 3'"),
        (lambda: xt.RuleList({"age > 3": 1, "age = 3": 1}, 0), "line 2, column 5"),
        (lambda: xt.RuleList({"known(age)": 1}, 0), "are on values"),
        (lambda: xt.RuleList({"age > 3": 1}, None), "not None"),
        (lambda: xt.RuleList({"age > 3": 1}, "no"), "mix text and numbers"),
        (lambda: xt.RuleList({"age > 3": 1}, 1), "decides nothing"),
        (lambda: xt.RuleList({"age > 3": 1}, 0, classes=[0, 2]), "lacks the outcome 1"),
        (lambda: xt.RuleSet({"age > 3": "a"}, "b", additive=True), "takes no classes"),
        (lambda: xt.wrap(xt.RuleList({"aeg > 3": 1}, 0), loans()), "no feature 'aeg'"),
        (lambda: xt.wrap(xt.RuleList({"age == 'old'": 1}, 0), loans()), "expected a number"),
        (lambda: xt.wrap(SIMPLE, torch.rand(4, 1, 8, 8)), "takes a table"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(xt.InputError, match=message):
        call()
