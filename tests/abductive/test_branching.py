"""Proofs on ensembles that are fitted to noise, and so need a real search, against every point."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import ensemble

import xai_torch as xt
from xai_torch.abductive import counterfactuals
from xai_torch.data.feature_box import FeatureBox
from xai_torch.verification import tally
from xai_torch.verification.decision import OutputConstraint

# The number of values in each column, and the model. Columns lie 32 apart among constant ones, so
# that some share a bit of a word.
CASES = {
    "votes": ([2] * 14, ensemble.RandomForestClassifier(20, max_samples=60, random_state=0), 2),
    "classes": ([3] * 9, ensemble.ExtraTreesClassifier(25, max_depth=4, random_state=0), 3),
    "regressor": ([3] * 9, ensemble.ExtraTreesRegressor(40, max_depth=4, random_state=0), 0),
    "many cells": (
        [140, 70, 2, 2],
        ensemble.HistGradientBoostingRegressor(
            max_iter=60, max_depth=4, min_samples_leaf=2, categorical_features=[32]
        ),
        0,
    ),
}


@cache
def fitted(name):
    """The data, the model, and all points with an axis for each column that varies."""
    sizes, model, classes = CASES[name]
    random = np.random.default_rng(0)
    points = np.indices(sizes, np.float32).reshape(len(sizes), -1).T
    width = 32 * len(sizes)

    def padded(rows):
        table = np.zeros((len(rows), width), np.float32)
        table[:, ::32] = rows
        return table

    data = padded(points[random.integers(len(points), size=1200)])
    model.fit(data, random.integers(classes, size=1200) if classes else random.normal(size=1200))
    return data, model, model.predict(padded(points)).reshape(sizes)


@pytest.mark.parametrize("name", CASES)
def test_proofs_hold_at_every_point_and_need_each_feature(name):
    data, model, outcomes = fitted(name)
    tolerance = None if CASES[name][2] else 2 * outcomes.std()
    reasons = xt.PAXp(model, data, delta=1, tolerance=tolerance).explain(data[:40])
    assert set(reasons.minimality) == {"subset"}
    assert not reasons.mask.all(1).any()

    def forces(row, mask):
        part = outcomes[
            tuple(code if kept else slice(None) for code, kept in zip(row, mask, strict=True))
        ]
        return (np.abs(part - outcomes[tuple(row)]) <= (tolerance or 0)).all()

    for row, mask in zip(data[:40, ::32].astype(int), reasons.mask[:, ::32].numpy(), strict=True):
        assert forces(row, mask)
        assert not any(forces(row, mask & (np.arange(len(mask)) != j)) for j in mask.nonzero()[0])


@pytest.mark.parametrize("spans", [256, 1], ids=["all penalties", "few penalties"])
@pytest.mark.parametrize("name", ["regressor", "many cells"])
def test_the_greatest_sum_in_a_region_is_found_and_no_greater(name, spans, monkeypatch):
    monkeypatch.setattr(tally, "_SPANS_A_TREE", spans)
    data, model, outcomes = fitted(name)
    prover, random = xt.PAXp(model, data, delta=1)._engine.prover, np.random.default_rng(0)
    trees = len(getattr(model, "estimators_", [None]))
    for trial in range(100):
        region, part = list(prover._domain), outcomes
        for j in random.choice(outcomes.ndim, 2, replace=False):
            low, high = np.sort(random.integers(outcomes.shape[j], size=2)).tolist()
            box, codes = region[32 * j], range(low, high + 1)
            region[32 * j] = FeatureBox.of_codes(codes) if box.levels else box.between(low, high)
            part = part.take(codes, j)
        sign = (-1) ** trial
        greatest = (sign * part).max() * trees
        for margin in (-1e-6, 1e-6):
            constraint = OutputConstraint((sign,), greatest + margin, False)
            verdict = prover.verifier.verify(tuple(region), constraint, 10**6)
            assert verdict.is_sure
            assert (verdict.region is not None) == (margin < 0)


def test_proofs_are_the_same_on_several_threads(monkeypatch):
    data, model, _ = fitted("classes")
    paxp = xt.PAXp(model, data, delta=1)
    alone = paxp.explain(data[:200]).mask
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert paxp.explain(data[:200]).mask.equal(alone)


def test_a_proof_covers_a_row_beyond_the_data_and_between_whole_numbers():
    random = np.random.default_rng(0)
    wide = pd.DataFrame(random.integers(0, 13, (400, 3)) / 2, columns=list("abc"))
    model = ensemble.RandomForestClassifier(8, max_samples=30, random_state=0)
    model.fit(wide, random.integers(2, size=400))
    data = pd.DataFrame(random.integers(2, 5, (100, 3)) * 1.0, columns=list("abc"))
    reasons = xt.PAXp(model, data, delta=1).explain(wide[:12])

    def forces(row, mask):
        axes = []
        for value, kept in zip(row, mask, strict=True):
            step = 1 if value.is_integer() else 0.125
            axes.append([value] if kept else np.arange(min(value, 2), max(value, 4) + step, step))
        points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
        return len(set(model.predict(pd.DataFrame(points, columns=list("abc"))))) == 1

    for row, mask in zip(wide[:12].to_numpy(), reasons.mask.numpy(), strict=True):
        assert forces(row, mask)
        assert not any(forces(row, mask & (np.arange(3) != j)) for j in mask.nonzero()[0])


@pytest.mark.parametrize("costs", [None, {"loss": 0}])
def test_proofs_spare_only_the_scans_that_would_find_nothing(costs, monkeypatch):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.integers(1, 300, (800, 3)) * 1.0, columns=["gain", "loss", "age"])
    has_gain = random.random(800) < 0.5
    table = table.assign(gain=table["gain"] * has_gain, loss=table["loss"] * ~has_gain)
    table["kind"] = pd.Categorical(random.choice(list("xyz"), 800))
    table.loc[::9, "age"] = np.nan
    score = table["gain"] - table["loss"] / 2 + 40 * (table["kind"] == "x")
    model = ensemble.HistGradientBoostingClassifier(max_iter=30, min_samples_leaf=3)
    paxp = xt.PAXp(model.fit(table, score + random.normal(0, 60, 800) > 100), table, costs=costs)
    verdicts, may_overturn = [], counterfactuals.CounterfactualSearch._may_overturn

    def watched(*arguments):
        verdicts.append(may_overturn(*arguments))
        return verdicts[-1]

    monkeypatch.setattr(counterfactuals.CounterfactualSearch, "_may_overturn", watched)
    found = paxp.contrast(table[:60])
    assert 0 < torch.cat(verdicts).double().mean() < 1
    monkeypatch.setattr(counterfactuals, "_FEW_SCANNED", 10**9)
    pd.testing.assert_frame_equal(found.counterfactuals, paxp.contrast(table[:60]).counterfactuals)


def test_proofs_and_contrasts_on_a_device_are_those_on_the_host(accelerator, monkeypatch):
    monkeypatch.setattr("xai_torch.abductive.explainer.host_twin", lambda *_: None)
    data = np.random.default_rng(0).integers(200, size=(300, 3)) * 1.0
    model = ensemble.RandomForestClassifier(4, random_state=0).fit(data, data.sum(1) > 300)

    def job(device):
        paxp = xt.PAXp(xt.wrap(model, data, device=device), data, delta=1, rules="x0 + x1 < 400")
        return str(paxp.explain(data[:3])), str(paxp.contrast(data[:3]))

    assert job(accelerator) == job("cpu")
