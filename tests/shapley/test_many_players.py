"""The fit to paired coalitions, on games whose Shapley values have a closed form."""

from math import comb

import numpy as np
import pytest
import torch

import xai_torch as xt
from xai_torch.shapley import regression
from xai_torch.shapley.coalitions import paired_sampling


class Conjunctions:
    """A sum of products of features, as trees make. Against 0, a product's members share it."""

    def __init__(self, p, orders, decay=0.0):
        random = np.random.default_rng(p)
        chances = 1 / np.arange(1, p + 1) ** decay
        self.terms = [random.choice(p, k, False, chances / chances.sum()) for k in orders]
        self.slopes = random.normal(size=len(orders))
        self.rows = random.uniform(0.7, 1.3, (8, p))
        self.values = np.zeros_like(self.rows)
        for term, slope in zip(self.terms, self.slopes, strict=True):
            self.values[:, term] += slope * self.rows[:, term].prod(1, keepdims=True) / len(term)

    def __call__(self, x):
        return np.column_stack([x[:, term].prod(1) for term in self.terms]) @ self.slopes

    def explainer(self, budget=2048, seed=0, scale=1.0):
        return xt.LogicSHAP(
            lambda x: scale * self(x), self.rows, baseline=0.0, budget=budget, random_state=seed
        )

    def error(self, values):
        return np.linalg.norm(np.asarray(values) - self.values) / np.linalg.norm(self.values)

    def by_least_squares(self, budget):
        """KernelSHAP on as many paired coalitions."""
        p = self.rows.shape[1]
        masks = paired_sampling(p, budget, np.random.default_rng(0), torch.zeros(1)).coalitions
        masks = masks.numpy()[2:]
        sizes = masks.sum(1)
        root = (sizes * (p - sizes) * np.bincount(sizes)[sizes])[:, None] ** -0.5
        shares = self(self.rows) / p
        v = np.column_stack([self(masks * row) for row in self.rows]) - np.outer(sizes, shares)
        centred = masks - sizes[:, None] / p
        return (np.linalg.lstsq(root * centred, root * v, rcond=1e-9)[0] + shares).T


TRIPLES = Conjunctions(60, [1] * 40 + [2] * 40 + [3] * 25, decay=1)
DEEP = Conjunctions(60, [1, 2, 3, 4, 5, 6] * 40, decay=1)
DENSE = Conjunctions(40, [1] * 40 + [3] * 400)
FEW_MATTER = Conjunctions(100, [1, 2, 3, 4, 5] * 3)
FEW_PLAYERS = Conjunctions(12, [1, 2, 3, 4] * 10)


@pytest.mark.parametrize(
    ("game", "budget", "share"),
    [
        (TRIPLES, 2048, 0.5),
        (DEEP, 2048, 0.55),
        (DENSE, 1024, 0.95),
        (FEW_MATTER, 600, 0.75),
        (FEW_PLAYERS, 512, 0.4),
    ],
    ids=["triples", "deep", "dense", "few matter", "few players"],
)
def test_the_error_is_below_that_of_least_squares_and_its_bars_cover(game, budget, share):
    runs = [game.explainer(budget, seed).explain(game.rows) for seed in range(4)]
    error = np.mean([game.error(run.values) for run in runs])
    assert error < share * game.error(game.by_least_squares(budget))
    errors = np.array([run.values.numpy() - game.values for run in runs])
    stderr = np.array([run.stderr.numpy() for run in runs])
    is_covered = np.abs(errors) <= 2 * stderr + 1e-12
    assert is_covered.mean() > 0.92
    assert is_covered[:, game.values != 0].mean() > 0.88
    assert np.linalg.norm(stderr) < 2.5 * np.linalg.norm(errors)
    for run in runs:
        np.testing.assert_allclose(run.values.sum(1), game(game.rows), atol=1e-10)


def test_triples_that_were_chosen_on_the_sample_do_not_narrow_the_error_bars():
    game = Conjunctions(30, [1] * 30 + [3] * 150, decay=0.7)
    runs = [game.explainer(700, seed).explain(game.rows) for seed in range(8)]
    scores = np.array([((run.values.numpy() - game.values) / run.stderr.numpy()) for run in runs])
    assert 0.8 < scores.std() < 1.05


@pytest.mark.parametrize("game", [DEEP, FEW_PLAYERS], ids=["deep", "few players"])
def test_the_error_keeps_falling_when_not_all_pairs_are_anchors(game, monkeypatch):
    monkeypatch.setattr(regression, "_MOST_ANCHORS", 400)
    errors = []
    for budget in (802, 840, 1600, 3200):
        runs = [game.explainer(budget, seed).explain(game.rows) for seed in range(3)]
        errors.append(np.mean([game.error(run.values) for run in runs]))
        scores = [(run.values.numpy() - game.values) / run.stderr.numpy() for run in runs]
        assert (np.abs(scores) <= 2).mean() > 0.92
    assert errors[1] < 1.1 * errors[0]
    assert errors[2] < 0.8 * errors[0] and errors[3] < 0.8 * errors[2]


@pytest.mark.parametrize("orders", [[6], [12], [2, 3, 3, 4, 5, 6]], ids=str)
def test_the_few_players_that_matter_have_no_bias_and_are_covered(orders):
    game = Conjunctions(60, orders, decay=1)
    rows, truth = game.rows[:1], game.values[0]
    runs = [game.explainer(1400, seed).explain(rows) for seed in range(20)]
    scores = np.array([(run.values[0].numpy() - truth) / run.stderr[0].numpy() for run in runs])
    scores = (scores * np.sign(truth))[:, truth != 0]
    assert abs(scores.mean()) < 0.3
    assert (np.abs(scores) <= 2).mean() > 0.93


@pytest.mark.parametrize("anchors", [2048, 300])
def test_a_row_gets_the_same_alone_in_any_unit_and_on_any_device(device, anchors, monkeypatch):
    monkeypatch.setattr(regression, "_MOST_ANCHORS", anchors)
    rows = np.vstack([DEEP.rows[:3], np.zeros(60), np.eye(60)[0]])
    shap = DEEP.explainer(1024)
    together = shap.explain(rows)
    assert not together.values[3].any()
    for i in range(len(rows)):
        alone = shap.explain(rows[i : i + 1])
        torch.testing.assert_close(alone.values[0], together.values[i], atol=1e-9, rtol=0)
        torch.testing.assert_close(alone.stderr[0], together.stderr[i], atol=1e-9, rtol=0)
    tiny = DEEP.explainer(1024, scale=1e-100).explain(rows)
    torch.testing.assert_close(tiny.values * 1e100, together.values, atol=1e-9, rtol=0)

    def on_tensors(x):
        return torch.from_numpy(DEEP(x.cpu().numpy())).to(x.device)

    data = torch.from_numpy(rows).to(device)
    moved = xt.LogicSHAP(on_tensors, data, baseline=0.0, budget=1024).explain(data)
    torch.testing.assert_close(moved.values.cpu(), together.values, atol=1e-9, rtol=0)


@pytest.mark.parametrize("p", [6, 7])
def test_with_all_coalitions_the_weights_are_shapleys(p):
    fit = paired_sampling(p, 2**p, np.random.default_rng(0), torch.zeros(1))
    known = fit.coalitions.numpy()
    others = known.sum(1, keepdims=True) - known
    shapley = (2 * known - 1) / (p * np.vectorize(comb)(p - 1, others))
    np.testing.assert_allclose(fit.weights, shapley, atol=1e-10)
