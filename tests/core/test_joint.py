"""The learned joint distribution, against conditional values that are known in closed form."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.samples import loans
from xai_torch.distributions import joint

KINDS = np.array(["a", "b", "c"])
MEANS = np.array([2.0, -2.0, 0.0])
SHARES_WITH_GAIN = np.array([0.0, 0.6, 0.2])
PRICES = np.random.default_rng(0).normal(size=30)


def curved(count=800):
    """`y` is `x²` and noise, so the two are uncorrelated. The third column is unrelated."""
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, count)
    return np.c_[x, x**2 + 0.2 * random.normal(size=count), random.normal(size=count)]


def mixed(count=900):
    """A kind decides a number's mean, how often a gain is not 0, and if the age is missing."""
    random = np.random.default_rng(1)
    kind = random.integers(3, size=count)
    has_gain = random.random(count) < SHARES_WITH_GAIN[kind]
    return pd.DataFrame(
        {
            "kind": KINDS[kind],
            "size": MEANS[kind] + random.normal(size=count),
            "gain": has_gain * random.integers(1000, 9000, count),
            "age": np.where(kind == 2, np.nan, random.integers(20, 70, count)),
        }
    )


def schooling(count=500):
    """`school` and `years` are one fact, and some of its levels have only a row or two."""
    random = np.random.default_rng(2)
    level = np.minimum(random.geometric(0.4, count), 12)
    x = random.normal(size=count)
    return np.c_[level * 5 % 13, level, x, x + 0.3 * random.normal(size=count)]


@cache
def shops(count=2000):
    """Five unrelated ties compete for the parts: of levels, of numbers, and of rare values."""
    random = np.random.default_rng(3)
    table = pd.DataFrame(random.normal(size=(count, 4)), columns=["a", "b", "c", "d"])
    table[["b", "d"]] += 3 * table[["a", "c"]].to_numpy()
    table["shop"] = random.integers(30, size=count)
    table["region"] = table.shop % 5
    table.loc[count - 1, "region"] = (table.region[count - 1] + 1) % 5
    table["price"] = PRICES[table.shop] + 0.1 * random.normal(size=count)
    table["flag"] = np.arange(count) % 100 == 0
    table["shifted"] = 10 * table.flag + random.normal(size=count)
    table[["job", "firm"]] = random.integers(4, size=(count, 2)).astype(float)
    table.loc[table.index % 100 == 1, ["job", "firm"]] = np.nan
    table.loc[table.index % 500 == 2, "firm"] = np.nan
    return table.astype(float)


def game_of(function, data, **options):
    box = xt.wrap(function, data, output="value")
    return xt.Game(box, None, "joint", data=data, **{"draws": 1000} | options)


def numbers(frame):
    return frame.assign(kind=np.searchsorted(KINDS, frame.kind)).to_numpy(float)


@cache
def mixed_draws():
    """A game whose outputs are its masked inputs, with -1 for a missing value."""
    return game_of(lambda frame: np.nan_to_num(numbers(frame), nan=-1), mixed(), draws=2000)


@cache
def tree_case():
    data = schooling()
    label = (data[:, 1] > 2) ^ (data[:, 2] > 0.5)
    # The tree reads neither `school` nor the last column.
    model = DecisionTreeClassifier(max_depth=3, random_state=0).fit(data * [0, 1, 1, 0], label)
    return model, data


def test_values_follow_a_curve_that_no_correlation_shows():
    data = curved()
    x = np.linspace(-1.9, 1.9, 20)
    rows = np.c_[x, x**2, 0 * x]
    game = game_of(lambda x: np.c_[x[:, 1], np.abs(x[:, 0]), x[:, 2]], data)
    means = game.outputs(rows, np.eye(3, dtype=bool)).mean(2).numpy()
    assert np.abs(means[:, 0, 0] - x**2).max() < 0.2
    # Two values of x give each y, which no regression on y could draw.
    assert np.abs(means[:, 1, 1] - np.abs(x))[np.abs(x) > 0.8].max() < 0.1
    assert np.abs(means[:, 2, 0] - 4 / 3).mean() < 0.15


def test_a_curve_is_found_among_hundreds_of_unrelated_columns():
    data = np.c_[curved(400), np.random.default_rng(1).normal(size=(400, 300))]
    rows = data[:20] * -1
    values = game_of(lambda x: x[:, 1], data, draws=200)(rows, np.arange(303)[None] != 1)
    assert np.abs(values[:, 0].numpy() - rows[:, 0] ** 2).mean() < 0.25


def test_a_feature_that_the_model_ignores_gets_credit_for_what_it_implies():
    data = curved()
    x = np.array([-1.8, 0.1, 1.5])
    rows = np.c_[x, x**2, 0 * x]
    # Either of x and y tells the output, so they share its distance from the mean.
    half = (x**2 - data[:, 1].mean()) / 2
    box = xt.wrap(lambda x: x[:, 1], data, output="value")
    result = xt.LogicSHAP(box, data, value="joint").explain(rows)
    np.testing.assert_allclose(result.values, np.c_[half, half, 0 * x], atol=0.12)
    assert result.residual.abs().max() < 1e-9
    grouped = xt.LogicSHAP(box, data, distribution="joint", players={"curve": ["x0", "x1"]})
    np.testing.assert_allclose(grouped.explain(rows).values, np.c_[2 * half, 0 * x], atol=0.2)


def test_a_level_gives_the_means_the_point_mass_and_the_missing_values_that_go_with_it():
    data = mixed()
    rows = data[:3].assign(kind=KINDS)
    draws = mixed_draws().outputs(rows, [[True, False, False, False]])[:, 0].numpy()
    np.testing.assert_allclose(draws[..., 1].mean(1), MEANS, atol=0.15)
    np.testing.assert_allclose((draws[..., 2] > 0).mean(1), SHARES_WITH_GAIN, atol=0.06)
    np.testing.assert_allclose((draws[..., 3] == -1).mean(1), [0, 0, 1], atol=0.01)
    assert np.isin(draws[..., 2], data.gain).all()


def test_numbers_and_a_missing_value_give_the_level_by_bayes_rule():
    sizes = np.linspace(-2.5, 2.5, 11)
    rows = mixed()[:11].assign(size=sizes, age=np.nan)
    draws = mixed_draws().outputs(rows, np.eye(4, dtype=bool)[[1, 3]])[..., 0].numpy()
    likelihoods = np.exp(-np.square(sizes[:, None] - MEANS) / 2)
    shares = (draws[:, 0, :, None] == np.arange(3)).mean(1)
    assert np.abs(shares - likelihoods / likelihoods.sum(1, keepdims=True)).mean() < 0.05
    assert (draws[:, 1] == 2).mean() > 0.99


@cache
def shop_draws():
    return game_of(lambda frame: np.nan_to_num(frame.to_numpy(), nan=-1), shops(), draws=100)


def drawn_given(present, absent, rows):
    """`[rows, 3, draws]` of one column given another: alone, with half the rest, and with all."""
    names = shops().columns
    masks = np.random.default_rng(0).random((len(rows), 3, len(names))) < [[0], [0.5], [1]]
    masks = (masks | (names == present)) & (names != absent)
    return shop_draws().outputs(rows, masks)[..., names.get_loc(absent)].numpy()


def test_a_level_keeps_its_ties_beside_unrelated_ones_and_despite_a_typo():
    rows = shops(4000).drop_duplicates("shop")
    is_right = drawn_given("shop", "region", rows) == rows.region.to_numpy()[:, None, None]
    assert is_right.mean((0, 2)).min() > 0.95
    errors = drawn_given("shop", "price", rows).mean(2) - PRICES[rows.shop.astype(int), None]
    assert np.abs(errors).mean(0).max() < 0.1


def test_a_rare_level_and_a_rare_missing_value_keep_their_ties():
    # These rows are not in the data.
    rows = shops(4000)
    assert (drawn_given("job", "firm", rows[rows.job.isna()]) == -1).all()
    is_shifted = drawn_given("flag", "shifted", rows[rows.flag == 1]) > 5
    # With half the rest, no row may have both the flag and the shop, and then one must give way.
    assert (is_shifted.mean((0, 2)) > [0.99, 0.9, 0.99]).all()


def test_a_value_that_says_nothing_does_not_narrow_the_draws_to_its_few_rows():
    data = np.random.default_rng(0).normal(size=(1000, 3))
    data[:, 0] = np.arange(1000) % 100 == 0
    draws = game_of(lambda x: x[:, 1], data).outputs(data[:1], [[True, False, False]])
    assert len(draws.unique()) > 500


def test_hundreds_of_levels_with_few_rows_each_keep_their_means():
    random = np.random.default_rng(0)
    level, means = random.integers(300, size=3000), random.normal(size=300)
    price = means[level] + 0.2 * random.normal(size=3000)
    other = random.normal(size=(3000, 1))
    data = np.c_[level, price, other + 0.3 * random.normal(size=(3000, 2))]
    box = xt.wrap(lambda x: x[:, 1], data, output="value", categorical=["x0"])
    values = xt.Game(box, None, "joint", data=data)(data[:200], [[True, False, False, False]])
    assert np.sqrt(np.square(values[:, 0].numpy() - means[level[:200]]).mean()) < 0.25


def test_a_rare_flag_is_an_exact_reason():
    data = shops()[["a", "b", "flag", "shifted"]][:1000]
    model = DecisionTreeClassifier(max_depth=1).fit(data * [0, 0, 0, 1], data.flag)
    paxp = xt.PAXp(model, data, distribution="joint", search="minimum", costs={"shifted": 5})
    reasons = paxp.explain(data[:1])
    assert reasons.mask.tolist() == [[False, False, True, False]]
    assert reasons.exact.all() and reasons.precision == 1


def test_a_reason_widens_to_the_levels_that_imply_the_same():
    data = shops()[["a", "b", "c", "d", "shop", "price"]].astype({"shop": "category"})
    ordered = np.sort(PRICES)
    gap = 5 + np.diff(ordered)[5:-5].argmax()
    is_dear = PRICES[data.shop.astype(int)] > ordered[gap]
    model = DecisionTreeClassifier(max_depth=1).fit(data.assign(shop=0), is_dear)
    box = xt.wrap(model, data)
    paxp = xt.PAXp(box, data, distribution="joint", search="minimum", costs={"price": 9}, delta=0.9)
    row = data[data.shop == PRICES.argmin()][:1]
    wide = paxp.widen(paxp.explain(row), paxp.contrast(row, fixed=["price"]))
    summary = paxp.summary(wide)
    assert wide.mask.tolist() == [[False] * 4 + [True, False]]
    assert (summary.coverage > 0.8 * (~is_dear).mean()).all() and (summary.rechecked > 0.9).all()


def test_the_base_value_is_the_mean_output_and_seeds_differ_by_no_more_than_the_stated_error():
    data = curved(400)
    box = xt.wrap(lambda x: x[:, 1] + x[:, 2], data, output="value")
    explainers = [xt.LogicSHAP(box, data, value="joint", random_state=seed) for seed in range(4)]
    results = [explainer.explain(data[:20]) for explainer in explainers]
    for result in results:
        np.testing.assert_allclose(result.base_values, data[:, 1:].sum(1).mean())
        assert result.background_rows == 400 and result.residual.abs().max() < 1e-9
    spread = torch.stack([result.values for result in results]).var(0).mean().sqrt()
    assert 0.2 < spread / results[0].stderr.square().mean().sqrt() < 1.2
    assert "not the error of the learned joint" in " ".join(results[0].notes)


def test_a_row_outside_the_data_is_answered_from_the_nearest_rows():
    rows = mixed()[:3].assign(kind=["never seen", "c", "a"], size=[0, 0, 1e9], age=30.0)
    masks = np.array([[[1, 0, 0, 0]], [[1, 0, 0, 1]], [[0, 1, 0, 0]]], bool)
    draws = mixed_draws().outputs(rows, masks)[:, 0].numpy()
    assert np.isfinite(draws).all()
    assert abs((draws[0, :, 3] == -1).mean() - 1 / 3) < 0.05
    assert (draws[2, :, 0] == 0).mean() > 0.9


def test_every_draw_keeps_a_one_to_one_pair_also_for_its_rarest_levels():
    data = schooling()
    rows = data[np.unique(data[:, 1], return_index=True)[1]]
    masks = np.array(list(product([False, True], repeat=4)))
    draws = game_of(lambda x: x, data, draws=50).outputs(rows, masks).numpy()
    assert (draws[..., 0] == draws[..., 1] * 5 % 13).all()


def test_repeated_rows_do_not_make_one_number_give_away_the_rest():
    data = np.tile(np.random.default_rng(0).normal(size=(150, 2)), (2, 1))
    draws = game_of(lambda x: x[:, 1], data).outputs(data[:10], [[True, False]])
    assert draws.std(2).mean() > 0.7


@pytest.mark.parametrize("shape", [(1, 3), (4, 1), (12, 300), (30, 1, 4, 4)])
def test_tiny_and_wide_tables_and_small_images_are_completed_from_their_rows(shape):
    data = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    game = game_of(lambda x: x.flatten(1)[:, -1], data, draws=20)
    masks = np.zeros((1, len(game.players.names)), bool)
    assert np.isin(game.outputs(data[:1], masks), data.flatten(1)[:, -1]).all()


def test_what_cannot_be_learned_is_refused_with_a_way_out():
    images, data = torch.zeros(4, 3, 32, 32), curved(30)
    with pytest.raises(xt.InputError, match=r"3,072 elements.*baseline"):
        xt.LogicSHAP(
            lambda x: x.sum((1, 2, 3)),
            images,
            players=xt.Players.mask(torch.arange(32) // 8),
            value="joint",
        )
    box = xt.wrap(lambda x: x.sum(1), data, output="value")
    with pytest.raises(xt.InputError, match="as `data`"):
        xt.Game(box, distribution="joint")
    with pytest.raises(xt.InputError, match="no rows"):
        xt.LogicSHAP(box, data[:0], value="joint")
    for options in ({"baseline": 0.0}, {"background": data}):
        with pytest.raises(xt.InputError, match="Pass only one"):
            xt.LogicSHAP(box, data, value="joint", **options)
    with pytest.raises(xt.InputError, match="independent players"):
        xt.MetaANOVA(box, data, distribution="joint")


@pytest.mark.parametrize(
    "options", [{}, {"rules": "x3 < x2 + 0.2"}, {"players": {"pair": ["x0", "x2"]}}], ids=str
)
def test_the_exact_precision_on_a_tree_is_what_many_draws_give(options):
    model, data = tree_case()
    rows = data[data[:, 3] < data[:, 2]][:3]
    box = xt.wrap(model, data)
    paxp = xt.PAXp(box, data, distribution="joint", **options)
    same = xt.SameDecision(box)
    game = xt.Game(box, distribution="joint", target=same, data=data, draws=5000, **options)
    masks = np.array(list(product([False, True], repeat=len(game.players.names))))
    exact = paxp.precision(rows.repeat(len(masks), 0), np.tile(masks, (3, 1))).reshape(3, -1)
    np.testing.assert_allclose(exact, game(rows, masks), atol=0.025)
    assert exact.min() < 0.7 and (exact[:, -1] == 1).all()
    reasons = paxp.explain(rows)
    assert reasons.exact.all() and reasons.distribution == "joint"
    assert torch.equal(reasons.precision, paxp.precision(rows, reasons.mask))


def test_the_cheapest_reason_may_name_a_feature_that_the_tree_ignores():
    model, data = tree_case()
    paxp = xt.PAXp(model, data, distribution="joint", search="minimum", costs={"x1": 5})
    reasons = paxp.explain(data[:5])
    assert reasons.mask[:, 0].all() and not reasons.mask[:, 1].any()


def test_widened_reasons_hold_on_new_rows_and_on_fresh_draws():
    data = schooling()
    model = DecisionTreeClassifier().fit(data, data[:, 2] > 0)
    rows = data[np.abs(data[:, 3]) > 1][:3]
    # These reasons name the last column, so they hold only through what its range implies.
    paxp = xt.PAXp(model, data, distribution="joint", delta=0.9, search="minimum", costs={"x2": 5})
    wide = paxp.widen(paxp.explain(rows), paxp.contrast(rows, fixed=["x2"]))
    assert not wide.mask[:, 2].any()
    summary = paxp.summary(wide)
    assert (summary.rechecked >= 0.9).all() and (summary.coverage > 0.3).all()
    others = schooling(20_000)
    for reason, row, rechecked in zip(wide, rows, summary.rechecked, strict=True):
        inside = (reason.low.numpy() <= others) & (others <= reason.high.numpy())
        met = others[inside[:, reason.mask].all(1)]
        assert abs((model.predict(met) == model.predict(row[None])).mean() - rechecked) < 0.04


def test_a_calibrated_weight_compares_a_value_with_those_that_suit_the_rest_of_the_row():
    data = curved(500)
    box = xt.wrap(lambda x: x[:, 1] + x[:, 2], data, output="value")
    explainer = xt.CalibratedExplainer(box, data, data[:, 1:].sum(1), distribution="joint")
    # Both have a high y, but only in the second row is that a surprise.
    weights = explainer.explain(np.array([[1.7, 2.9, 1.0], [1.0, 2.9, 1.0]])).feature_weights
    np.testing.assert_allclose(weights, [[0, 0, 1], [0, 1.9, 1]], atol=0.3)


@pytest.mark.parametrize("kind", ["LogicSHAP", "PAXp", "CalibratedExplainer"])
def test_a_bundle_holds_what_was_learned(kind, tmp_path, monkeypatch):
    frame, _ = loans(150)
    frame["debt"] += 2 * frame.married

    def model(rows):
        return rows.debt + rows.age / 50

    tables = (
        (frame, model(frame) + np.sin(frame.index)) if kind == "CalibratedExplainer" else (frame,)
    )
    explainer = getattr(xt, kind)(model, *tables, distribution="joint", output="value")
    xt.save(explainer, tmp_path / "first")
    monkeypatch.delattr(joint, "_forest")
    xt.save(xt.load(tmp_path / "first", model), tmp_path / "second")
    loaded = xt.load(tmp_path / "second", model)
    assert loaded.explain(frame[:2]).to_frame().equals(explainer.explain(frame[:2]).to_frame())
