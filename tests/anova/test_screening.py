import numpy as np
import pandas as pd
import pytest

import xai_torch as xt
from tests.samples import GOLDEN_FUNCTIONS, Recorder, exact, golden, loan_risk, loans, uniform


@pytest.mark.parametrize(
    "case", golden("anova")["cases"], ids=lambda case: f"{case['f']} on {case['range']}"
)
def test_golden_secant_scores(case):
    data = np.linspace(*case["range"], 20_000)[:, None].repeat(3, 1)
    anova = xt.MetaANOVA(GOLDEN_FUNCTIONS[case["f"]], data, samples=400_000)
    for key, score in (
        ("secant_score", anova.score),
        ("secant_higher_order", anova.higher_order_score),
    ):
        terms = [[f"x{i}" for i in term.split(",")] for term in case[key]]
        expected = np.array(exact(list(case[key].values()))) / exact(case["variance"])
        np.testing.assert_allclose(score(terms), expected, rtol=0.03, atol=1e-12)


def test_scores_match_a_decomposition_by_brute_force():
    table = np.random.default_rng(1).normal(size=(3, 3, 3, 2))
    data = np.arange(3)[:, None].repeat(3, 1)
    anova = xt.MetaANOVA(lambda x: table[tuple(x.T)], data, output="value", samples=200_000)

    def variance(term):
        part = table
        for axis in range(3):
            mean = part.mean(axis, keepdims=True)
            part = part - mean if axis in term else mean
        return (part**2).mean((0, 1, 2)).sum()

    terms = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]
    total, names = sum(map(variance, terms)), [[f"x{i}" for i in term] for term in terms]
    containing = [
        sum(variance(other) for other in terms if set(term) <= set(other)) / total for term in terms
    ]
    alone = [variance(term) / total for term in terms]
    np.testing.assert_allclose(anova.score(names), containing, atol=0.01)
    np.testing.assert_allclose(
        anova.higher_order_score(names), np.subtract(containing, alone), atol=0.01
    )


def test_screening_finds_exactly_the_planted_terms_level_by_level():
    model = Recorder(
        lambda x: 3 * x[:, 0] * x[:, 1] * x[:, 2] + np.sin(3 * x[:, 3] + 2 * x[:, 4]) + x[:, 5]
    )
    anova = xt.MetaANOVA(model, uniform(8), max_order=4)
    model.tables.clear()
    screening = anova.screen()
    interactions = [("x0", "x1"), ("x0", "x2"), ("x1", "x2"), ("x3", "x4"), ("x0", "x1", "x2")]
    assert screening.terms == [(f"x{i}",) for i in range(6)] + interactions
    assert screening.evaluations == sum(map(len, model.tables))
    frame = screening.to_frame()
    assert list(frame) == ["term", "order", "score", "stderr", "higher_order_score", "kept"]
    assert frame["order"].value_counts().to_dict() == {1: 8, 2: 15, 3: 1}
    np.testing.assert_allclose(frame["score"], anova.score(frame["term"]))


def test_categories_and_missing_values_interact_like_any_feature():
    terms = xt.MetaANOVA(loan_risk, loans()[0]).screen().terms
    assert terms == [("age",), ("income",), ("housing",), ("debt",), ("housing", "debt")]


def test_the_cap_keeps_the_strongest_and_says_so():
    screening = xt.MetaANOVA(
        lambda x: x[:, 0] * (x[:, 1] + 3 * x[:, 2]), uniform(3), max_terms=[1]
    ).screen()
    assert screening.terms[3:] == [("x0", "x2")]
    assert "2 terms of order 2 passed" in screening.notes[0]


def test_many_additive_features_cost_no_pair_tests():
    screening = xt.MetaANOVA(
        lambda x: x.sum(1) + 3 * x[:, 7] * x[:, 40], uniform(60), samples=300
    ).screen()
    assert [term for term in screening.candidates if len(term) > 1] == [("x7", "x40")]


def test_the_standard_error_is_the_spread_over_seeds():
    runs = [
        xt.MetaANOVA(GOLDEN_FUNCTIONS["x0*x1*x2"], uniform(3, 0), random_state=seed).screen()
        for seed in range(60)
    ]
    spread = np.std([run.scores.numpy() for run in runs], 0)
    np.testing.assert_allclose(np.mean([run.stderr.numpy() for run in runs], 0), spread, rtol=0.25)


def test_what_moves_all_logits_alike_is_no_effect_unless_one_is_the_target():
    def logits(x):
        return x[:, :3] + (x[:, 3] * x[:, 0])[:, None]

    assert xt.MetaANOVA(logits, uniform(4)).screen().terms == [("x0",), ("x1",), ("x2",)]
    assert xt.MetaANOVA(logits, uniform(4), target=0).screen().terms == [
        ("x0",),
        ("x3",),
        ("x0", "x3"),
    ]


def test_a_sigmoid_makes_an_interaction_only_on_the_probability_scale():
    box = xt.wrap(lambda x: 4 * x.sum(1), uniform(2), output="logit")
    assert xt.MetaANOVA(box, uniform(2)).score([("x0", "x1")]) < 1e-20
    assert xt.MetaANOVA(box, uniform(2), scale="probability").score([("x0", "x1")]) > 0.01


def test_correlated_columns_are_named():
    data = pd.DataFrame(uniform(2), columns=["a", "b"]).assign(twin=lambda f: -(f["a"] ** 3))
    data["side"] = np.where(data["b"] > 0, "right", "left")
    with pytest.warns(UserWarning, match=": a with twin, b with side\\.") as caught:
        assert xt.MetaANOVA(lambda f: f["a"], data).screen().notes[0] == str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (x, x**2),
        lambda x: (x, np.sin(9 * x)),
        lambda x: (np.sin(np.pi * x), np.cos(np.pi * x)),
        lambda x: (x, np.where(abs(x) < 0.5, "middle", "edge")),
    ],
)
def test_columns_on_a_curve_are_named(pair):
    x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 400))
    data = pd.DataFrame(dict(zip("abc", (*pair(x), noise), strict=True)))
    with pytest.warns(UserWarning, match=": a with b\\."):
        xt.MetaANOVA(lambda f: f["c"], data).screen()


@pytest.mark.parametrize("count", [15, 40, 400])
def test_independent_columns_are_not_named_however_sparse(count):
    random = np.random.default_rng(count)
    rare = np.eye(count)[:, random.integers(count, size=40)]
    data = np.hstack([random.normal(size=(count, 20)), rare])
    assert not any(
        "together" in note for note in xt.MetaANOVA(lambda x: x[:, 0], data).screen().notes
    )


@pytest.mark.parametrize("term", [("x0", "y"), ("x0", "x0"), ()])
def test_a_bad_term_is_refused(term):
    with pytest.raises(xt.InputError, match="term"):
        xt.MetaANOVA(lambda x: x[:, 0], uniform(2)).score([term])
