import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import xai_torch as xt
from tests.rules.tables import (
    ADD_ONS,
    PLANTED,
    calendar,
    churn,
    credit,
    dirtied,
    independent,
    list_price,
    orders,
    subscribers,
)
from xai_torch.rules.ties import find_ties


def ties_of(frame):
    schema = xt.Schema.infer(frame)
    found = find_ties(schema, schema.encode(frame))
    by_columns = {frozenset(schema.names[j] for j in tie.features): tie for tie in found}
    assert len(by_columns) == len(found)
    return schema, by_columns


def columns(*ties):
    return {frozenset(tie.split()) for tie in ties}


@pytest.mark.parametrize("table", PLANTED)
@pytest.mark.parametrize("spoil", [pd.DataFrame.copy, dirtied])
def test_each_planted_tie_is_found_once_and_holds_on_fresh_rows(table, spoil):
    schema, found = ties_of(spoil(table()))
    assert set(found) == columns(*PLANTED[table])
    strengths = [tie.strength for tie in found.values()]
    assert strengths == sorted(strengths, reverse=True)
    fresh = schema.encode(table(seed=5))
    for tie in pickle.loads(pickle.dumps(list(found.values()))):
        assert tie.holds(fresh).double().mean() > 0.99, tie


def test_flags_count_a_product_may_be_a_term_and_a_date_gives_its_parts():
    frame = orders(800)[["quantity", "price", "voucher", "shipped"]]
    flags = np.random.default_rng(0).random((3, len(frame))) < 0.4
    frame = frame.assign(a=flags[0], b=flags[1], c=flags[2], count=flags.sum(0))
    frame["due"] = frame["quantity"] * frame["price"] - frame["voucher"]
    frame["day"] = frame["shipped"].dt.day_name()
    schema, found = ties_of(frame)
    assert {tie.text for tie in found.values()} == {
        "count = a + b + c",
        "due = quantity × price - voucher",
        "the weekday of shipped determines day",
    }
    tie, later = found[frozenset(["shipped", "day"])], frame["shipped"] + pd.Timedelta(days=1)
    rows = schema.encode(frame.assign(shipped=later)[later < frame["shipped"].max()])
    rows[:, -1] = tie.mended(rows, rows.shape[1] - 1)
    mended = schema.decode(rows)
    assert (mended["day"] == mended["shipped"].dt.day_name()).all()


def test_formulas_are_written_as_they_were_planted():
    texts = {tie.text for table in (credit, orders) for tie in ties_of(table())[1].values()}
    assert texts >= {
        "ratio = debt / income",
        "bmi = weight / height / height",
        "employed + 18 ≤ age",
        "goods = quantity × price × (1 - discount)",
        "total = shipping + goods - voucher",
        "fahrenheit = 1.8 × celsius + 32",
    }


@pytest.mark.parametrize("count", [2, 12, 30, 300])
def test_independent_columns_have_none_even_if_rows_repeat(count):
    for seed in range(3):
        assert not ties_of(independent(count, seed))[1]
    assert not ties_of(pd.concat([independent(count + 30, 0)] * 8))[1]


def test_numbers_too_large_to_square_are_passed_over():
    a, b = np.random.default_rng(0).normal(size=(2, 100))
    frame = pd.DataFrame({"a": a * 1e200, "b": b * 1e200, "c": (a + b) * 1e200})
    assert not ties_of(frame)[1]


def test_a_correlation_or_a_repeated_id_is_no_tie():
    random = np.random.default_rng(0)
    shared = random.normal(size=(3000, 1))
    frame = pd.DataFrame(shared + 0.3 * random.normal(size=(3000, 4))).add_prefix("x")
    frame["group"] = pd.cut(shared[:, 0] + 0.3 * random.normal(size=3000), 3).astype(str)
    customer = random.integers(300, size=3000)
    frame["customer_id"], frame["income"] = customer, random.lognormal(10, 1, 300)[customer]
    frame["sex"] = random.choice(["F", "M"], 300)[customer]
    assert not ties_of(frame)[1]


@pytest.mark.parametrize("table", PLANTED)
def test_a_mended_value_is_the_nearest_with_which_the_tie_holds(table):
    frame = table()
    schema, found = ties_of(frame)
    rows = schema.encode(frame)
    donors = torch.randint(
        len(rows), (40, rows.shape[1]), generator=torch.Generator().manual_seed(0)
    )
    mixed = rows.gather(0, donors)
    for tie in found.values():
        for j in tie.features:
            mended = mixed.clone()
            mended[:, j] = tie.mended(mixed[None], j)[0]
            if schema.features[j].whole or schema.features[j].levels:
                assert (mended[:, j] % 1 == 0).all()
            # Every value that the column has, tried in every row.
            values = rows[:, j].unique()
            tried = mixed[:, None].repeat(1, len(values), 1)
            tried[..., j] = values
            distances = (values - mixed[:, j, None]).abs().where(tie.holds(tried), torch.inf)
            nearest, moved = distances.amin(1), (mended - mixed)[:, j].abs()
            assert tie.holds(mended)[nearest.isfinite()].all(), (tie, j)
            assert (moved[~tie.holds(mended)] == 0).all()
            if not tie.is_formula and schema.features[j].levels is None:
                step = values.diff().max() if "rank" in tie.text else 0
                assert (moved <= nearest + step).all(), (tie, j)


def test_a_formula_with_noise_keeps_the_residual_of_the_origin():
    frame = churn().query("months > 0")
    schema, found = ties_of(frame)
    (tie,) = (tie for tie in found.values() if tie.is_formula)
    rows, total = schema.encode(frame[:50]), schema.names.index("total")
    longer = schema.encode(frame[:50].assign(months=lambda f: 2 * f["months"]))
    exact = 2 * (frame["months"] * frame["price"])[:50].to_numpy()
    assert tie.mended(longer, total).numpy() == pytest.approx(exact, rel=0.005)
    assert tie.mended(longer, total, rows) == pytest.approx(2 * rows[:, total], abs=0.02)


def test_a_missing_value_or_an_unseen_level_leaves_a_tie_open():
    frame = churn(500)
    schema, found = ties_of(frame)
    for names, tie in found.items():
        for name in names:
            assert tie.holds(schema.encode(frame.assign(**{name: np.nan}))).all()
            if schema.features[schema.names.index(name)].levels:
                assert tie.holds(schema.encode(frame.assign(**{name: "new"}))).all()


def test_a_tie_names_no_level_that_could_identify_someone():
    random = np.random.default_rng(0)
    surname = random.choice(["Okafor", "Lindqvist", "Tanaka"], 900)
    plan = np.where(surname == "Okafor", "gold", random.choice(["gold", "plain"], 900))
    (tie,) = ties_of(pd.DataFrame({"surname": surname, "plan": plan}))[1].values()
    assert tie.text == "some values of surname never occur with some of plan"


def test_ties_are_found_in_a_table_of_more_columns_than_rows():
    cells = np.random.default_rng(0).lognormal(0, 0.5, (200, 400))
    cells[:, 5], cells[:, 7] = cells[:, 1] + cells[:, 2], cells[:, 3] * cells[:, 4]
    assert set(ties_of(pd.DataFrame(cells).add_prefix("x"))[1]) == columns("x1 x2 x5", "x3 x4 x7")


def test_a_few_blanks_go_with_a_zero_and_are_filled_by_the_formula():
    frame = subscribers()[["tenure", "monthly", "total"]]
    schema, found = ties_of(frame)
    tie = found[frozenset(["tenure", "total"])]
    assert tie.text == "tenure is 0 exactly when total is missing"
    older = schema.encode(frame[:8].assign(tenure=28))
    assert tie.mended(older, 2) == pytest.approx(28 * older[:, 1], rel=0.005)
    assert tie.mended(schema.encode(frame[8:].assign(tenure=0)), 2).isnan().all()


@pytest.mark.parametrize("spoil", [pd.DataFrame.copy, dirtied])
def test_a_price_is_the_sum_of_its_options_and_no_fact_is_repeated(spoil):
    schema, found = ties_of(spoil(subscribers()))
    priced = frozenset(["phone", "internet", *ADD_ONS, "monthly"])
    others = [f"internet {name}" for name in [*ADD_ONS, "phone"]] + ["tenure monthly total"]
    assert set(found) - columns("tenure total") == {priced, *columns(*others)}

    frame = subscribers(seed=1).query("tv == 'No'")
    changed = frame.assign(tv="Yes")
    before, after = schema.encode(frame), schema.encode(changed)
    tie, monthly, tv = found[priced], schema.names.index("monthly"), schema.names.index("tv")
    assert not tie.holds(after).any()
    assert tie.mended(after, monthly).numpy() == pytest.approx(list_price(changed), abs=0.2)
    assert tie.mended(after, monthly, before) == pytest.approx(before[:, monthly] + 10, abs=0.2)
    assert (tie.mended(after, tv) != after[:, tv]).all()
    assert tie.holds(schema.encode(changed.assign(tv="new"))).all()


def test_a_close_line_a_pair_that_gives_a_third_and_the_pairs_that_occur():
    frame = calendar()
    schema, found = ties_of(frame)
    assert set(found) == columns("temp felt", "weekday holiday working", "month season")
    mixed = frame.apply(lambda one: one.sample(frac=1, random_state=len(one.name)).to_numpy())
    mixed["season"] = frame["season"]
    rows = schema.encode(mixed)
    for names in (["month", "season"], ["weekday", "holiday", "working"]):
        tie, seen = found[frozenset(names)], pd.MultiIndex.from_frame(frame[names])
        assert (tie.holds(rows).numpy() == pd.MultiIndex.from_frame(mixed[names]).isin(seen)).all()
    is_real = (~mixed["holiday"] | (mixed["weekday"] < 5)).to_numpy()
    working = ((mixed["weekday"] < 5) & ~mixed["holiday"]).to_numpy()
    assert (tie.mended(rows, 4).numpy() == working)[is_real].all()


def test_a_weight_that_stays_below_a_length_is_in_no_order_with_it():
    random = np.random.default_rng(0)
    length = random.uniform(0.1, 0.8, 3000)
    frame = pd.DataFrame({"length": length, "width": length * random.uniform(0.2, 0.9, 3000)})
    frame["weight"] = length**3 * random.uniform(0.3, 1.4, 3000)
    assert set(ties_of(frame)[1]) == columns("length width")


def test_the_empty_corners_of_two_close_scales_are_no_tie():
    random = np.random.default_rng(0)
    scores = 1.1 * random.normal(size=(3000, 1)) + 0.19 * random.normal(size=(3000, 4)) + 3
    assert not ties_of(pd.DataFrame(scores.round().clip(1, 5)).add_prefix("q"))[1]
