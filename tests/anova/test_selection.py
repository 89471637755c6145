import numpy as np
import pytest
import torch

import xai_torch as xt
from tests.samples import Recorder, uniform


def pairs_of(screening):
    return {term for term in screening.terms if len(term) == 2}


@pytest.mark.parametrize("estimator", ["secant", "central", "autograd"])
def test_the_relative_rule_models_all_pairs_of_the_features_that_interact_most(estimator):
    def model(x):
        return x[:, 0] * x[:, 1] + x[:, 2] * x[:, 3] / 2 + x[:, 4]

    def terms(tau):
        data = torch.from_numpy(uniform(6))
        return (
            xt.MetaANOVA(
                model, data, estimator=estimator, selection="relative", tau=tau, max_order=3
            )
            .screen()
            .terms
        )

    singles = [(f"x{j}",) for j in range(5)]
    # The second pair has a quarter of the first one's variance.
    assert terms(0.5) == [*singles, ("x0", "x1")]
    assert terms(0.1) == [
        *singles,
        *((f"x{i}", f"x{j}") for i in range(4) for j in range(i + 1, 4)),
    ]


def test_each_order_has_its_own_cap():
    data = uniform(5, 0)
    screening = xt.MetaANOVA(
        lambda x: (x - 0.4).prod(1), data, max_order=4, max_terms=(10, 10, 2)
    ).screen()
    assert np.bincount([len(term) for term in screening.terms]).tolist() == [0, 5, 10, 10, 2]


def test_stability_is_one_for_clear_terms_and_in_between_at_the_threshold():
    # The second pair carries 1/1,000 of the variance.
    def model(x):
        return x[:, 0] * x[:, 1] + x[:, 2] + x[:, 3] + 0.0837 * x[:, 2] * x[:, 3]

    anova = xt.MetaANOVA(model, uniform(5))
    shares = anova.stability(40)
    assert 0.2 < shares.pop(("x2", "x3")) < 0.8
    assert shares == dict.fromkeys([("x0",), ("x1",), ("x2",), ("x3",), ("x0", "x1")], 1.0)
    assert anova.stability(3) == anova.stability(3)


def test_stability_varies_the_step_and_the_subsample():
    data = uniform(2, count=4000)
    data[0, 1] = 1e4
    outlying = xt.MetaANOVA(
        lambda x: x[:, 0] + 50 * (x[:, 1] > 1), data, samples=20_000, max_order=1
    )
    assert 0.1 < outlying.stability(20, subsample=0.5)[("x1",)] < 0.9
    rippled = xt.MetaANOVA(
        lambda x: x[:, 0] + np.sin(200 * x[:, 1]) / 300, uniform(2), estimator="central"
    )
    assert rippled.stability(4, steps=[0.001, 1.0])[("x1",)] == 0.5


@pytest.mark.parametrize("seed", range(3))
def test_fifty_planted_pairs_among_300_features_are_found_cheaply(seed):
    random = np.random.default_rng(seed)
    first, second = random.choice(np.transpose(np.triu_indices(300, 1)), 50, replace=False).T
    weights, sent = torch.from_numpy(random.uniform(2, 4, 50)), []

    def model(x):
        sent.append(len(x))
        return x.sum(1) + (x[:, first] * x[:, second].sin()) @ weights

    anova = xt.MetaANOVA(model, torch.from_numpy(uniform(300)), samples=300)
    sent.clear()
    screening = anova.screen()
    assert pairs_of(screening) == {(f"x{i}", f"x{j}") for i, j in zip(first, second, strict=True)}
    assert screening.evaluations == sum(sent) <= 2000 * 300


@pytest.mark.parametrize("seed", range(4))
def test_bisection_keeps_what_direct_tests_keep_where_every_pair_interacts_a_little(seed):
    random = np.random.default_rng(seed)
    mixing = torch.from_numpy(
        random.normal(size=(40, 30)) * np.where(random.random((40, 30)) < 0.06, 2, 0.05)
    )
    data = torch.from_numpy(uniform(40))
    direct, groups = (
        xt.MetaANOVA(
            lambda x: (x @ mixing).relu().sum(1), data, pair_search=search, samples=500
        ).screen()
        for search in ("direct", "groups")
    )
    assert len(pairs_of(direct)) > 10
    assert pairs_of(groups) <= pairs_of(direct)
    assert len(pairs_of(groups)) >= 0.95 * len(pairs_of(direct))
    assert groups.evaluations < direct.evaluations


def test_a_screening_is_kept_until_the_model_changes():
    layer = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(layer.weight)
    anova = xt.MetaANOVA(layer, uniform(2))
    assert anova.screen() is anova.screen()
    layer.weight.data[0, 0] = 0
    assert anova.screen().terms == [("x1",)]


@pytest.mark.parametrize(
    "options",
    [
        {"estimator": "exact"},
        {"max_order": 5},
        {"step": 0},
        {"tau": 1},
        {"max_order": 3, "max_terms": [5]},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_before_the_model_is_called(options):
    model = Recorder(lambda x: x[:, 0])
    with pytest.raises(xt.InputError, match=list(options)[-1]):
        xt.MetaANOVA(model, uniform(2), **options)
    assert not model.tables
