"""Models whose variance lies in a few rows, against closed forms."""

import numpy as np
import pandas as pd
import pytest

import xai_torch as xt

DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(20_000, 3)), columns=["a", "b", "c"])


def is_top(table, name, share):
    return 1.0 * (table[name] > np.quantile(DATA[name], 1 - share))


@pytest.mark.parametrize("share", [0.01, 0.001, 0.0002])
def test_a_rare_class_is_screened_on_every_seed(share):
    for seed in range(5):
        screening = xt.MetaANOVA(
            lambda t: is_top(t, "a", share), DATA, output="probability", random_state=seed
        ).screen()
        assert screening.terms == [("a",)] and not screening.notes
        assert screening.scores[0] == pytest.approx(1, abs=0.1)
        assert 20 / share < screening.samples < 100 / share


def test_a_faint_common_effect_does_not_hide_a_rare_one():
    expected = 0.0005 / (0.0005 + 0.01**2)
    for seed in range(10):
        anova = xt.MetaANOVA(
            lambda t: is_top(t, "a", 0.0005) + 0.01 * t["b"], DATA, random_state=seed
        )
        assert anova.score([("a",)]).item() == pytest.approx(expected, abs=0.08)


def test_a_class_that_only_the_draws_make_rare_is_screened():
    # It is 3% of the data, where `a` and `b` are equal, and 0.09% of independent draws.
    cut, data = np.quantile(DATA["a"], 0.97), DATA.assign(b=DATA["a"])
    for seed in range(5):
        anova = xt.MetaANOVA(
            lambda t: 1.0 * ((t["a"] > cut) & (t["b"] > cut)), data, random_state=seed
        )
        with pytest.warns(UserWarning, match="move together"):
            screening = anova.screen()
        assert screening.terms == [("a",), ("b",), ("a", "b")]
        assert abs(screening.scores[3] - 0.97 / 1.03) < 4 * screening.stderr[3] < 0.7


def test_an_ordinary_or_a_constant_model_draws_no_more():
    for model in (lambda t: t["a"] * t["b"] + t["c"], lambda t: 0 * t["a"] + 0.1):
        screening = xt.MetaANOVA(model, DATA[:500]).screen()
        assert screening.samples == 1000 and not screening.notes


def test_a_rough_look_costs_only_its_samples():
    assert (
        xt.MetaANOVA(lambda t: is_top(t, "a", 0.001), DATA, samples=10).screen().evaluations < 200
    )


def test_what_no_draw_shows_is_owned_up_to():
    known = DATA.iloc[0]
    anova = xt.MetaANOVA(lambda t: 1.0 * (t == known).all(axis=1), DATA[:2000], samples=100)
    assert "on none of 100,000 rows" in anova.screen().notes[0]
    with pytest.warns(UserWarning, match="too rare"):
        anova.score([("a",)])
