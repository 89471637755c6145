import numpy as np
import pytest
import torch

import xai_torch as xt
from tests.costs import long
from tests.samples import bumpy
from xai_torch.shapley.coalitions import paired_sampling


def normal(count, d):
    return np.random.default_rng(0).normal(size=(count, d))


@pytest.mark.parametrize(
    ("d", "budget"), [(5, 20), (6, 24), (6, 63), (12, 1024), (13, 200), (50, 2048)]
)
def test_coalitions_are_distinct_paired_and_fill_the_budget(d, budget):
    coalitions = paired_sampling(d, budget, np.random.default_rng(0), torch.zeros(1)).coalitions
    distinct = {tuple(coalition) for coalition in coalitions.tolist()}
    assert budget - 1 <= len(distinct) == len(coalitions) <= budget
    assert distinct == {tuple(coalition) for coalition in (~coalitions).tolist()}


def test_pairs_make_a_game_of_two_way_interactions_exact():
    data, links = normal(6, 40), normal(40, 40)
    result = xt.LogicSHAP(
        lambda x: ((x @ links) * x).sum(1), data, background=data[:1] * 0
    ).explain(data)
    assert not result.exact
    np.testing.assert_allclose(result.values, data * (data @ (links + links.T)) / 2, atol=1e-9)
    assert result.stderr.max() < 1e-9


def test_sampling_comes_close_to_enumeration():
    data = normal(32, 12)
    truth, sampled = (
        xt.LogicSHAP(bumpy(12), data, budget=budget).explain(data[:5]) for budget in (4096, 1024)
    )
    assert (truth.exact, sampled.exact) == (True, False)
    assert (sampled.values - truth.values).norm() / truth.values.norm() < 0.02
    torch.testing.assert_close(sampled.base_values + sampled.values.sum(1), sampled.predictions)


@pytest.mark.parametrize(
    ("rules", "background", "budget"),
    [
        (None, 200, 200),
        long(None, 20, 1024),
        (None, 20, 200),
        ("x0 + 2 > x1", 40, 1024),
        ("known(x0) -> known(x1)\nknown(x2) <-> known(x3)", 200, 190),
        long("known(x0) -> known(x1)\nknown(x5)", 30, 190),
    ],
)
def test_two_standard_errors_cover_the_truth(rules, background, budget):
    data = normal(200, 9)
    data = data[data[:, 0] + 2 > data[:, 1]]
    truth = xt.LogicSHAP(bumpy(9), data, rules=rules, background=data).explain(data[:3])
    assert truth.stderr.max() == 0
    options = {"rules": rules, "background": background, "budget": budget}
    runs = [
        xt.LogicSHAP(bumpy(9), data, **options, random_state=seed).explain(data[:3])
        for seed in range(30)
    ]
    assert runs[0].exact == (budget == 1024)
    covered = torch.stack([(run.values - truth.values).abs() <= 2 * run.stderr for run in runs])
    assert 0.9 <= covered[..., np.array(truth.status) != "always_in"].double().mean() <= 0.99


@pytest.mark.long
def test_a_thousand_features_and_none_is_zeroed():
    data, slopes = normal(2, 1000), np.linspace(1, 2, 1000)
    result = xt.LogicSHAP(lambda x: x @ slopes, data, background=data[1:]).explain(data[:1])
    np.testing.assert_allclose(result.values[0], (data[0] - data[1]) * slopes, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 119}, "at least 120"),
        ({"budget": 10**9}, "too large"),
        ({"background": 0}, "background must be"),
        ({"value": "cheap"}, "Choose from: 'marginal'"),
        ({"scale": "probability"}, "needs a classifier"),
        ({"target": 3}, "from 0 to 0"),
    ],
)
def test_a_bad_argument_is_refused(options, message):
    with pytest.raises(xt.InputError, match=message):
        xt.LogicSHAP(bumpy(30), normal(5, 30), **options)


def test_errors_cover_the_truth_where_the_rules_leave_few_masked_inputs():
    data, random = normal(2000, 4), np.random.default_rng(1)
    data[:, 0] = data[:, 1] = random.choice(4, 2000, p=[0.01, 0.03, 0.06, 0.9])
    rows = data[[(data[:, 0] == level).argmax() for level in range(3)]]
    options = {"rules": "x0 == x1"}
    truth = xt.LogicSHAP(bumpy(4), data, **options, background=data).explain(rows)
    runs = [
        xt.LogicSHAP(bumpy(4), data, **options, random_state=seed).explain(rows)
        for seed in range(60)
    ]
    covered = torch.stack(
        [(run.values - truth.values).abs() <= 2 * run.stderr for run in runs]
    ).double()
    assert 0.9 <= covered.mean() <= 0.99
    assert covered.mean((0, 2)).min() > 0.85


@pytest.mark.parametrize("is_sample", [False, True])
def test_the_coalitions_errors_cancel_over_the_background_and_the_error_bars_know(is_sample):
    random = np.random.default_rng(0)
    data, weights = random.normal(size=(400 if is_sample else 25, 12)), random.normal(size=(12, 6))

    def model(x):
        return np.abs(x @ weights).prod(1) ** 0.5

    def explained(background, budget, seed=0):
        return xt.LogicSHAP(
            model, data, background=background, budget=budget, random_state=seed
        ).explain(data[:2] + 1)

    truth, runs = explained(data, 4096).values, [explained(25, 200, seed) for seed in range(12)]
    errors = np.array([(run.values - truth).numpy() for run in runs])
    assert (
        0.9 < (np.abs(errors) < 2 * np.array([run.stderr.numpy() for run in runs])).mean() < 0.995
    )
    if not is_sample:
        alone = [
            explained(data[i : i + 1], 200).values - explained(data[i : i + 1], 4096).values
            for i in range(25)
        ]
        assert errors.std() < np.std(alone) / 4
