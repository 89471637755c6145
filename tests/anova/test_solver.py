"""The surrogate's tables, which are solved for, and the networks that are trained on top."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import xai_torch as xt
from tests.anova.test_training import SAVED, loader, trainer
from tests.samples import uniform
from xai_torch.nim.tails import Tails

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def mixed_table(count, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"a": random.normal(size=count), "b": random.uniform(0, 2, count)})
    table["few"] = random.integers(0, 5, count).astype(float)
    table["kind"] = random.choice(list("xyz"), count, p=[0.7, 0.2, 0.1])
    return table.assign(b=table["b"].mask(random.random(count) < 0.2))


def mixed_model(table):
    a, b = table["a"], table["b"].fillna(3.0)
    return np.sin(2 * a) + a * b * (table["kind"] == "y") + table["few"] ** 2 * b / 10


MIXED = mixed_table(2000)
PAIRS = list(combinations(MIXED, 2))


def test_a_table_of_levels_is_its_functional_anova():
    random = np.random.default_rng(0)
    truth = random.normal(size=(3, 200, 2))
    codes = np.c_[random.choice(3, 4000, p=[0.6, 0.3, 0.1]), random.permutation(4000) % 200]
    data = pd.DataFrame(codes, columns=["few", "many"]).astype("category")

    def model(table):
        return truth[table["few"].to_numpy(int), table["many"].to_numpy(int)]

    nim = xt.MetaANOVA(model, data, output="value").fit([("few", "many")], held_out=data[:10])

    shares = np.bincount(codes[:, 0]) / 4000
    mean = shares @ truth.mean(1)
    few, many = truth.mean(1) - mean, np.tensordot(shares, truth, 1) - mean
    pair = truth - few[:, None] - many - mean
    expected = np.stack([few[codes[:, 0]], many[codes[:, 1]], pair[*codes.T]], 1)
    for output in (0, 1):
        found = nim.explain(data, target=output).values
        np.testing.assert_allclose(found, expected[..., output], atol=0.01)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_product_of_four_numbers_is_matched_between_the_knots(outputs):
    def model(x):
        return np.c_[(x + 1).prod(1), x[:, 0] * x[:, 3], x[:, 1]][:, :outputs]

    nim = xt.MetaANOVA(model, uniform(4), output="value").fit([("x0", "x1", "x2", "x3")])
    fresh = np.random.default_rng(1).uniform(-0.9, 0.9, (500, 4))
    assert r2_score(model(fresh), nim.predict(fresh)) > 0.9999


@pytest.mark.parametrize("steps", [None, 30])
def test_terms_are_pure_and_their_shares_are_their_variances(steps):
    nim = xt.MetaANOVA(mixed_model, MIXED).fit(PAIRS, held_out=MIXED[:10], steps=steps)
    pair = nim.terms.index(("a", "b"))
    for held in ({"a": 0.3}, {"b": 1.1}, {"b": np.nan}):
        assert abs(nim.explain(MIXED.assign(**held)).values[:, pair].mean()) < 1e-4
    result = nim.explain(MIXED)
    torch.testing.assert_close(result.base_values + result.values.sum(1), result.predictions)
    variances, shares = result.values.var(0), nim.importance()
    assert shares["a",] / shares["b",] == pytest.approx(
        float(variances[0] / variances[1]), rel=1e-3
    )


def test_fine_detail_on_correlated_features_is_resolved():
    x = np.random.default_rng(0).uniform(-1, 1, (12_000, 3))
    x[:, 1] = x[:, 0] + x[:, 1] / 10

    def model(x):
        return np.sin(25 * x[:, 0]) * np.sin(25 * x[:, 1]) + x[:, 0] * x[:, 1] + x[:, 2]

    nim = xt.MetaANOVA(model, x).fit()
    assert min(nim.fidelity, nim.shuffled_fidelity) > 0.98


def test_near_copies_with_long_tails_do_not_stall_the_solver():
    random = np.random.default_rng(0)
    x = np.exp(random.normal(size=(8000, 1)) + random.normal(size=(8000, 4)) / 5)

    def model(x):
        return np.tanh(x[:, 0] - x[:, 1]) + np.tanh(x[:, 2] - x[:, 3]) + np.log(x[:, 0] + x[:, 2])

    nim = xt.MetaANOVA(model, x).fit(list(combinations(["x0", "x1", "x2", "x3"], 2)))
    assert min(nim.fidelity, nim.shuffled_fidelity) > 0.99


def long_tails(count, seed):
    random = np.random.default_rng(seed)
    return np.exp(0.8 * random.normal(size=(count, 1)) + 0.3 * random.normal(size=(count, 4)))


def hinges(x):
    """Like a ReLU net, it grows in the tails, and no sum of pairs holds it there."""
    random = np.random.default_rng(0)
    return np.maximum((x - 1.4) @ random.normal(size=(4, 12)) + 0.5, 0) @ random.normal(size=12)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_pair_at_the_end_of_a_long_tail_is_the_models_own(seed):
    x = long_tails(4000, seed)
    nim = xt.MetaANOVA(hinges, x).fit(list(combinations(["x0", "x1", "x2", "x3"], 2)))
    shuffled = np.random.default_rng(2).permuted(x, axis=0)

    def mean_at(**held):
        return hinges(pd.DataFrame(shuffled, columns=list("abcd")).assign(**held).to_numpy()).mean()

    end, along = x[:, 0].max(), np.quantile(x[:, 1], np.linspace(0.02, 0.98, 40))
    pair = np.array([mean_at(a=end, b=b) - mean_at(b=b) for b in along])
    pair += mean_at() - mean_at(a=end)
    result = nim.explain(np.c_[np.full(40, end), along, x[:40, 2:]])
    errors = result.values[:, result.terms.index(("x0", "x1"))].numpy() - pair
    assert np.abs(errors).max() < 0.25 * hinges(x).std()
    assert min(nim.fidelity, nim.shuffled_fidelity) > 0.95


def test_a_ratio_of_correlated_counts_is_matched_on_real_rows():
    x = np.ceil(100 * long_tails(6000, 0)[:, :2] ** 1.5)
    nim = xt.MetaANOVA(lambda x: x[:, 0] / x[:, 1], x).fit()
    assert min(nim.fidelity, nim.shuffled_fidelity) > 0.99


def test_further_rows_in_the_tails_are_the_datas_values_and_keep_its_shares():
    x = long_tails(3000, 0).round(1)
    x[::7, 1] = np.nan
    random, tails = np.random.default_rng(0), Tails(x, range(4))
    ends, plain = {(0, 1), (1, 0), (1, 1)}, random.permuted(np.tile(x, (10, 1)), axis=0)
    drawn, weights = tails.shuffled(ends, plain, 20_000, random)
    beside, real_weights = tails.neighbours(ends, x, 2000, random)
    assert np.isin(np.nan_to_num(np.r_[drawn, beside]), np.nan_to_num(x)).all()
    assert real_weights.sum() == pytest.approx(len(x))
    far = np.quantile(x[:, 0], 0.995)
    assert (drawn[:, 0] > far).mean() > 0.1
    for event in (lambda x: x[:, 0] > far, lambda x: np.isnan(x[:, 1]), lambda x: x[:, 1] < 0.25):
        assert weights @ event(np.r_[plain, drawn]) == pytest.approx(event(x).mean(), rel=0.05)


def test_noise_that_no_term_can_hold_is_not_followed():
    def signal(x):
        return x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2])

    anova = xt.MetaANOVA(lambda x: signal(x) + np.sin(1e6 * x.sum(1)), uniform(5, count=3000))
    nim = anova.fit(list(combinations(["x0", "x1", "x2", "x3", "x4"], 2)))
    fresh = np.random.default_rng(1).uniform(-1, 1, (2000, 5))
    assert r2_score(signal(fresh), nim.predict(fresh)) > 0.98


def test_small_triples_that_add_up_join_the_screened_terms():
    triples = list(combinations(range(7), 3))[::2]

    def model(x):
        return x.sum(1) + sum(x[:, triple].prod(1) for triple in triples)

    data = uniform(7)
    anova = xt.MetaANOVA(model, data)
    nim = anova.fit()
    planted = {tuple(f"x{j}" for j in triple) for triple in triples}
    assert len(planted - set(anova.screen().terms)) > 10
    assert {term for term in nim.terms if len(term) == 3} == planted
    assert nim.shuffled_fidelity > 0.99
    for limit in ({"max_order": 2}, {"max_terms": (300, 0)}):
        assert max(map(len, xt.MetaANOVA(model, data, **limit).fit().terms)) == 2


def test_held_out_rows_have_no_say_in_the_fit():
    anova = xt.MetaANOVA(mixed_model, MIXED)
    first, second = (anova.fit(PAIRS, held_out=mixed_table(100, seed)) for seed in (1, 2))
    assert torch.equal(first.predict(MIXED), second.predict(MIXED))


def test_a_trainer_keeps_the_solved_fit_and_can_move_it_to_other_labels():
    nim = xt.MetaANOVA(mixed_model, MIXED).fit([*PAIRS, ("a", "b", "kind")])
    random = np.random.default_rng(1)
    fresh = MIXED.apply(lambda column: random.permutation(column.to_numpy()))
    missed = 1 - r2_score(mixed_model(fresh), nim.predict(fresh))
    trainer(max_epochs=1).fit(nim, loader(nim.schema, MIXED, mixed_model(MIXED).to_numpy()))
    assert 1 - r2_score(mixed_model(fresh), nim.predict(fresh)) < 1.1 * missed

    def other(table):
        return (mixed_model(table) + table["a"] * table["few"]).to_numpy()

    trainer(max_epochs=10).fit(nim, loader(nim.schema, MIXED, other(MIXED)))
    assert r2_score(other(fresh), nim.predict(fresh)) > 0.96
    result = nim.explain(fresh)
    centred = (fresh["a"] - MIXED["a"].mean()) * (fresh["few"] - MIXED["few"].mean())
    assert r2_score(centred, result.values[:, result.terms.index(("a", "few"))]) > 0.9


def test_a_checkpoint_of_format_3_still_opens():
    nim = xt.NIM.load_from_checkpoint(SAVED / "nim-format-3.ckpt")
    expected = json.loads((SAVED / "nim-format-3.json").read_text())
    result = nim.explain(pd.DataFrame(expected["rows"]))
    assert list(map(list, result.terms)) == expected["terms"]
    np.testing.assert_allclose(result.values, expected["values"], atol=1e-5)
