import gc

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import xai_torch as xt
from tests.samples import loan_risk, loans

DATA, LABELS = loans(400)
VALUES = loan_risk(DATA) + np.random.default_rng(1).normal(size=400)
BOX = xt.wrap(loan_risk, DATA, output="logit", classes=["good", "bad"])


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (VALUES > 0, {"task": "classification"}),
        (VALUES, {"task": "regression"}),
        (VALUES, {"threshold": 0}),
    ],
)
def test_it_keeps_its_tables_and_not_the_copies(y, options):
    def large_tensors():
        """As large as half of one feature's copies."""
        gc.collect()
        return {
            id(thing)
            for thing in gc.get_objects()
            if type(thing) is torch.Tensor and thing.numel() >= 50 * len(DATA)
        }

    before = large_tensors()
    explainer = xt.FastCalibratedExplainer(loan_risk, DATA, y, perturbation_factor=100, **options)
    tables = list(explainer._calibration.calibrator.buffers())
    assert large_tensors() - before <= set(map(id, tables))
    assert sum(table.numel() for table in tables) < 100 * DATA.size / 2
    assert explainer.explain(DATA[:1]).feature_weights.any()


def test_agreement_is_spearmans_with_factual_weights():
    fast = xt.FastCalibratedExplainer(BOX, DATA, LABELS)
    quick, factual = (
        explainer.explain(DATA[:30]).feature_weights.numpy()
        for explainer in (fast, xt.CalibratedExplainer(BOX, DATA, LABELS, method="factual"))
    )
    by_row = [
        spearmanr(a, b)[0] if np.ptp(a) and np.ptp(b) else 0
        for a, b in zip(quick, factual, strict=True)
    ]
    expected = {
        "per_row": np.mean(by_row),
        "overall": spearmanr(abs(quick).mean(0), abs(factual).mean(0))[0],
    }
    assert fast.agreement(DATA[:30]) == pytest.approx(expected)


def test_tuning_takes_the_fewest_copies_among_the_best_and_fits_on_all_rows():
    tuned = xt.FastCalibratedExplainer.tune(
        BOX, DATA, LABELS, perturbation_factor=[1, 4], severity=[0, 0.5]
    )
    table = tuned.tuning
    assert len(table) == 8
    assert table.groupby("perturbation_factor")["stability"].mean().is_monotonic_increasing
    good = table[table["score"] >= table["score"].max() - 0.02]
    assert 0 in good.index
    assert (table["perturbation_factor"][0], table["severity"][0]) == (
        good["perturbation_factor"].min(),
        0.5,
    )
    direct = xt.FastCalibratedExplainer(
        BOX, DATA, LABELS, **table.iloc[:, :3].to_dict("records")[0]
    )
    assert tuned.explain(DATA[:5]).feature_weights.equal(direct.explain(DATA[:5]).feature_weights)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (30, {}, "40 calibration rows"),
        (99, {"severity": []}, "a value of each"),
        (99, {"noise_type": "pink"}, "'pink'"),
    ],
)
def test_what_cannot_be_tuned_is_refused(count, options, message):
    with pytest.raises(xt.InputError, match=message):
        xt.FastCalibratedExplainer.tune(BOX, DATA[:count], LABELS[:count], **options)
