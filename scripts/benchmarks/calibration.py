"""Calibrated explanations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from calibrated_explanations import CalibratedExplainer

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named
from scripts.benchmarks.samples import OnArrays, labels, mlp, table

_PEER = "calibrated-explanations"


def calibrated(setting: Setting) -> Iterator[Race]:
    x, values = table(8000, 20)
    y = labels(values)
    net, cal, rows = (
        mlp(x[3000:], y[3000:], 400).to(setting.device),
        (x[1000:3000], y[1000:3000]),
        x[:1000],
    )
    factual = xt.CalibratedExplainer(net, *cal, "classification", method="factual")
    fast = xt.FastCalibratedExplainer(net, *cal, "classification")
    plain, quick = (
        CalibratedExplainer(OnArrays(net), *cal, fast=is_fast, seed=0) for is_fast in (False, True)
    )

    def agreement(ours: Any, theirs: Any) -> str:
        gap = np.abs(
            ours.prediction.cpu().numpy()
            - [explanation.prediction["predict"] for explanation in theirs]
        ).mean()
        # The two cut and perturb features in their own ways, so their weights can be alike but not
        # equal.
        weights = np.ravel([explanation.feature_weights["predict"] for explanation in theirs])
        likeness = np.corrcoef(ours.feature_weights.flatten().cpu(), weights)[0, 1]
        apart = f"apart by {gap:.0e}" if gap else "equal"
        return agreed(
            gap < 0.01 and likeness > 0.5,
            f"Predictions {apart}; weights correlate by {likeness:.2f}",
        )

    for name, ours, theirs, some, floor, goal in (
        ("Factual", factual, plain.explain_factual, rows, 50, 300),
        ("Fast", fast, quick.explain_fast, rows, 30, 300),
        ("Fast", fast, quick.explain_fast, rows[:1], 30, 200),
    ):
        job = f"{name} calibrated, MLP, 20 features, {len(some):,} row{'s' * (len(some) > 1)}"
        yield Race(
            job,
            named(_PEER),
            partial(ours.explain, some),
            partial(theirs, some),
            agreement,
            floor,
            goal,
            net,
        )
