"""Gaussian naive Bayes, whose terms have long tails: close bounds, and minimal reasons."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.naive_bayes import GaussianNB

import xai_torch as xt
from tests.oracles.reasons import Domain, deletions
from xai_torch.abductive.convolution import Sums, Term


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(i, marks=pytest.mark.long) for i in (2, 3))])
def test_bounds_enclose_the_chance_closely_with_tails_of_any_size_on_either_side(seed):
    random = np.random.default_rng(seed)
    values, masses = random.normal(size=(5, 8)), random.dirichlet([1, 1] + [20] * 6, 5)
    values[:, :2] *= 10.0 ** random.integers(1, 10, (5, 2))
    pairs = zip(torch.tensor(masses), torch.tensor(values), strict=True)
    sums = Sums([Term(mass, ends.expand(2, -1)) for mass, ends in pairs])
    masks = np.array(list(product([False, True], repeat=5)))[1:]
    windows = np.sort(random.normal(size=(31, 2)) * 10.0 ** random.integers(3, size=(31, 1)))
    windows[::3, 0], windows[1::3, 1] = -np.inf, np.inf
    chances = []
    for mask, (floor, top) in zip(masks, windows, strict=True):
        totals, weights = sum(np.ix_(*values[mask])), np.ones(())
        for mass in masses[mask]:
            weights = weights[..., None] * mass
        chances.append(weights[(floor < totals) & (totals <= top)].sum())
    tests = torch.tensor(masks), torch.tensor(windows), torch.zeros(31).double()
    low, high = (bound.numpy() for bound in sums.within(*tests, lambda a, b: b - a > 1e-3))
    assert (low - 1e-12 <= chances).all()
    assert (chances <= high + 1e-12).all()
    assert (high - low).max() <= 1e-3


def test_a_flag_that_one_class_never_has_does_not_blur_the_other_terms():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.binomial(4, 0.5, (400, 4)), columns=list("abcd"))
    label = frame.sum(axis=1) + random.normal(size=400) > 8
    frame["e"] = (label & (random.random(400) < 0.04)).astype(int)
    frame["f"] = (~label & (random.random(400) < 0.04)).astype(int)
    model = GaussianNB().fit(frame, label)
    domain = Domain(frame, model.predict)
    reasons = xt.PAXp(model, frame, delta=0.9).explain(frame[:8])
    assert set(reasons.minimality) == {"local"}
    for (_, row), mask in zip(frame.iterrows(), reasons.mask.numpy(), strict=False):
        assert domain.precision(row, mask) >= 0.9
        assert all(domain.precision(row, less) < 0.9 for less in deletions(mask))


@pytest.mark.long
def test_reasons_on_breast_cancer_are_locally_minimal():
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    reasons = xt.PAXp(GaussianNB().fit(X, y), X).explain(X[::19])
    assert (reasons.minimality == "local").mean() > 0.95


def test_sampled_reasons_of_three_classes_are_mostly_minimal_and_truly_so():
    X, y = load_iris(return_X_y=True, as_frame=True)
    model, rows = GaussianNB().fit(X, y), X[::4]
    reasons = xt.PAXp(model, X).explain(rows)
    assert (reasons.minimality == "local").mean() >= 0.92

    def precision(row, mask):
        domain = Domain(X.assign(**row[mask]), model.predict)
        weights = domain.weights.prod(1)
        return weights[domain.outcomes == model.predict(row.to_frame().T)].sum()

    for (_, row), reason in zip(rows.iterrows(), reasons, strict=True):
        mask = reason.mask.numpy()
        assert 0.95 <= reason.precision <= precision(row, mask) + 1e-12
        if reason.minimality == "local" and mask.sum() > 1:
            assert all(precision(row, less) < 0.95 for less in deletions(mask))
