import re

import numpy as np
import pandas as pd
import pytest

import xai_torch as xt
from tests.rules.tables import PLANTED, calendar, churn, dirtied, subscribers
from tests.samples import loans
from xai_torch.rules.values import ValueRules


def people(count=3000):
    random = np.random.default_rng(1)
    frame = loans(count)[0].assign(
        sex=random.choice(["F", "M"], count), cats=random.integers(30, size=count)
    )
    frame["pregnant"] = (frame["sex"] == "F") & (random.random(count) < 0.2)
    frame["mortgage"] = (
        (frame["housing"] == "own") * (random.random(count) < 0.6) * random.lognormal(0, 1, count)
    )
    frame["worked"] = (frame["age"] * random.random(count)).astype(int)
    frame["dogs"] = random.integers(30, size=count)
    frame["wedding"] = pd.Series(random.normal(size=count)).where(frame["married"])
    return frame.assign(pets=frame["cats"] + frame["dogs"])


def test_planted_rules_are_found_once_with_their_support():
    frame = people()
    found = xt.suggest_rules(frame).to_frame().set_index("rule")
    assert found["support"].to_dict() == {
        "cats + dogs == pets": 3000,
        "worked < age": 3000,
        "married == false <-> wedding is missing": 3000,
        "mortgage > 0.0 -> housing == 'own'": (frame["mortgage"] > 0).sum(),
        "pregnant == true -> sex == 'F'": frame["pregnant"].sum(),
    }
    expected = frame["pregnant"].mean() * (frame["sex"] == "M").mean()
    assert found["excludes"].iloc[-1] == pytest.approx(expected, abs=0.005)


def test_one_exception_makes_a_comment_of_a_rule():
    frame = people()[["sex", "pregnant"]]
    assert len(xt.suggest_rules(frame)) == 1
    frame.loc[0] = ["M", True]
    suggested = xt.suggest_rules(frame)
    assert len(suggested) == len(xt.Rules.parse(str(suggested))) == 0
    assert str(suggested).startswith("# pregnant == true -> sex == 'F'  # support")
    assert str(suggested).endswith("but broken by 1 row")


@pytest.mark.parametrize("table", PLANTED)
@pytest.mark.parametrize("spoil", [pd.DataFrame.copy, dirtied])
def test_each_tie_is_one_line_that_every_row_obeys(table, spoil):
    frame = spoil(table())
    suggested = xt.suggest_rules(frame)
    lines = suggested.to_frame()
    named = [
        {name for name in frame if re.search(rf"\b{name}\b(?!')", rule)} for rule in lines["rule"]
    ]
    facts = [tie for tie in PLANTED[table] if "internet" not in tie]
    facts += ["internet streaming backup"] if table is churn else []
    assert sorted(map(sorted, named)) == sorted(sorted(tie.split()) for tie in facts)
    assert lines["excludes"].is_monotonic_decreasing and lines["excludes"].min() > 0.1
    assert len(suggested) == (lines["exceptions"] == 0).sum()
    assert spoil is dirtied or len(suggested) == len(lines)
    schema = xt.Schema.infer(frame)
    assert ValueRules(xt.Rules.parse(str(suggested)), schema).obeyed(schema.encode(frame)).all()


def test_a_suggested_product_rules_out_a_customer_who_cannot_exist():
    frame = churn()[["months", "price", "total"]]
    shap = xt.LogicSHAP(lambda f: f["total"], frame, rules=xt.suggest_rules(frame), background=5)
    shap.explain(pd.DataFrame({"months": [35], "price": [109.0], "total": [3700.0]}))
    with pytest.raises(xt.InputError, match="breaks the rule"):
        shap.explain(pd.DataFrame({"months": [35], "price": [109.0], "total": [3000.0]}))


def test_a_table_too_long_for_one_rule_is_still_named():
    code = np.arange(9000) % 900
    frame = pd.DataFrame({"town": [f"town number {k}" for k in code], "zone": code % 7})
    assert str(xt.suggest_rules(frame)).startswith("# town determines zone, which cannot be")


@pytest.mark.parametrize("count", [1, 12, 100, 5000])
def test_independent_columns_give_none(count):
    for seed in range(10):
        assert str(xt.suggest_rules(loans(count, seed)[0])).startswith("# No rule")


@pytest.mark.parametrize("names", [("not", "it's `x` #1"), ("1st", "größe.a"), ("known", "True")])
def test_any_name_or_level_is_written_so_that_it_reads_back(names):
    frame = (
        people()[["sex", "pregnant"]]
        .replace({"sex": {"F": "o'clock #", "M": 'say "m"'}})
        .set_axis(names, axis=1)
    )
    suggested = xt.suggest_rules(frame)
    assert len(suggested) == 1
    for rules in (suggested, str(suggested)):
        explainer = xt.LogicSHAP(lambda f: f[names[1]] * 1.0, frame, rules=rules)
        with pytest.raises(xt.InputError, match="breaks the rule"):
            explainer.explain(pd.DataFrame([['say "m"', True]], columns=names))


def test_dates_are_ordered():
    days = np.sort(np.random.default_rng(0).integers(900, size=(500, 2)), axis=1).astype(
        "datetime64[D]"
    )
    assert xt.suggest_rules(pd.DataFrame(days, columns=["start", "end"])).to_frame()[
        "rule"
    ].tolist() == ["start <= end"]


def test_a_shared_state_is_one_line_and_a_tariff_is_named():
    lines = xt.suggest_rules(subscribers()).to_frame()["rule"]
    assert len(lines) == 5 and lines.str.count("'No internet'").max() == 4
    assert lines.str.startswith("# monthly ≈ the sum of an amount for each of phone, ").sum() == 1


def test_two_columns_that_give_a_third_are_one_rule():
    frame = calendar()[["weekday", "holiday", "working"]]
    schema = xt.Schema.infer(frame)
    rules = ValueRules(xt.suggest_rules(frame), schema)
    assert rules.obeyed(schema.encode(frame)).all()
    assert not rules.obeyed(schema.encode(frame.assign(working=~frame["working"]))).any()


def test_a_column_of_text_ids_is_passed_over():
    numbers = np.arange(10_001)
    frame = pd.DataFrame({"id": [*numbers[1:], "?"], "a": numbers % 7, "b": numbers % 7})
    assert "a == 0 <-> b == 0" in str(xt.suggest_rules(frame, categorical=[1, "b"]))
