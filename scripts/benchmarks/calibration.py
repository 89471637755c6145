"""Calibrated explanations of an MLP that says whether a California district is above the median.

The two sides differ in these ways alone, and the checks remove each:

- The peer rounds its calibration scores to four decimals. A model that does so itself is the same
  to both.
- By default it cuts a feature by the predictions and not the labels, and its noise is twice as
  wide. Both are settings.
- It sets a number to three quartiles, and adds noise to it. So do we, unless the column is
  irregular: that gets bins, and is permuted.
- In the fast method it counts a new row once among the copies, and we once for each copy.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from calibrated_explanations import CalibratedExplainer
from torch import Tensor

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named
from scripts.benchmarks.samples import Array, OnArrays, mlp
from xai_torch.calibration.perturbations import is_irregular

_PEER = "calibrated-explanations"
_ROWS, _CALIBRATION_ROWS, _CHECKED_ROWS = 1000, 2000, 200
_EQUAL = 1e-9
# Of the weights' size, what rounded scores and bins may change.
_NEARLY = 0.01
_SEEDS, _SPREADS = 4, 1.5


class _Rounded(OnArrays):
    """A net whose probabilities have four decimals."""

    def predict_proba(self, x: Array) -> Array:
        return super().predict_proba(x).round(4)


class _GivenNoise(xt.Distribution):
    """The peer's noisy calibration rows, for each of our copies."""

    def __init__(self, noisy: Array) -> None:
        self._noisy = torch.tensor(noisy)

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        return self._noisy.to(x)


def calibrated(setting: Setting) -> Iterator[Race]:
    x, y = _california(setting)
    stop = _ROWS + _CALIBRATION_ROWS
    net = mlp(x[stop:], y[stop:], 400).to(setting.device)
    rows, cal = x[:_ROWS], (x[_ROWS:stop], y[_ROWS:stop])
    checked = _Rounded(net), cal, rows[:_CHECKED_ROWS]
    factual = (
        partial(xt.CalibratedExplainer, net, *cal, method="factual", output="logit"),
        partial(_peer, OnArrays(net), cal),
        partial(_factual_agreement, same_factual_weights(*checked)),
    )
    fast = (
        partial(xt.FastCalibratedExplainer, net, *cal, output="logit"),
        partial(_peer, OnArrays(net), cal, fast=True),
        partial(_fast_agreement, f"{same_fast_weights(*checked)}. {same_noise(*checked)}"),
    )
    for name, (ours, theirs, agreement) in (("Factual", factual), ("Fast", fast)):
        job = f"{name} calibrated, California, MLP, {_ROWS:,} rows"
        sides = partial(_from_scratch, ours, rows), partial(_from_scratch, theirs, rows)
        yield Race(f"{job}, with set-up", named(_PEER), *sides, agreement, 50, 300, net)
        ready = partial(_explained, ours(), rows), partial(_explained, theirs(), rows)
        yield Race(f"{job}, from a ready explainer", named(_PEER), *ready, agreement, 50, 300, net)


def same_factual_weights(model: _Rounded, cal: tuple[Array, Array], rows: Array) -> str:
    """Weights and intervals are equal wherever both sides set a number to the same quartiles."""
    ours = xt.CalibratedExplainer(model.predict_proba, *cal, method="factual").explain(rows)
    gaps = np.abs(_weights(ours) - _weights(_explained(_peer(model, cal), rows))).max(2)
    assert ours.conditions is not None
    is_alike = np.zeros(gaps.shape, bool)
    for j, column in enumerate(cal[0].T):
        for condition in set(ours.conditions[:, j]):
            _, sign, cut = condition.split()
            other_side = column[(column > float(cut)) == (sign == "<=")]
            is_alike[ours.conditions[:, j] == condition, j] = not is_irregular(other_side)
    finding = f"the {is_alike.mean():.0%} with the same quartiles"
    agreed(is_alike.mean() > 0.5, f"Too few weights can be compared: {finding}")
    gap = gaps[is_alike].max()
    return agreed(gap < _EQUAL, f"on rounded scores, {finding} by {gap:.0e}")


def same_fast_weights(model: _Rounded, cal: tuple[Array, Array], rows: Array) -> str:
    """Five copies with the same noise, and a new row that counts five times, are one copy."""
    peer = _peer(model, cal, fast=True, scale_factor=1)
    noise = _GivenNoise(peer.fast_x_cal)
    ours = xt.FastCalibratedExplainer(model.predict_proba, *cal, distribution=noise)
    gap = np.abs(_weights(ours.explain(rows)) - _weights(_explained(peer, rows))).max()
    finding = f"On rounded scores and its noise, weights and intervals apart by {gap:.0e}"
    return agreed(gap < _EQUAL, finding)


def same_noise(model: _Rounded, cal: tuple[Array, Array], rows: Array) -> str:
    """With our own noise, regular columns are as near the peer's as its seeds are to each other."""
    ours, theirs = [], []
    for seed in range(_SEEDS):
        options: dict[str, Any] = {"perturbation_factor": 1, "random_state": seed}
        explainer = xt.FastCalibratedExplainer(model.predict_proba, *cal, **options)
        ours.append(_weights(explainer.explain(rows)))
        peer = _peer(model, cal, seed, fast=True, scale_factor=1)
        theirs.append(_weights(_explained(peer, rows)))
    is_regular = [not is_irregular(column) for column in cal[0].T]
    gap, spread = (
        np.abs(np.subtract(side, np.roll(theirs, 1, 0)))[:, :, is_regular].mean()
        for side in (ours, theirs)
    )
    finding = f"With our noise, by {gap:.3f}, and its own seeds by {spread:.3f}"
    return agreed(gap < _SPREADS * spread, finding)


def _factual_agreement(exact: str, ours: Any, theirs: Any) -> str:
    gaps = np.abs(_weights(ours) - _weights(theirs)).mean((0, 1))
    share = gaps.max() / np.abs(_weights(theirs)).mean()
    return agreed(share < _NEARLY, f"Weights and intervals apart by {share:.1%}; {exact}")


def _fast_agreement(like_with_like: str, ours: Any, theirs: Any) -> str:
    predictions = [explanation.prediction["predict"] for explanation in theirs]
    gap = np.abs(ours.prediction.cpu().numpy() - predictions).mean()
    agreed(gap < _NEARLY, f"Predictions apart by {gap:.0e}")
    return like_with_like


def _california(setting: Setting) -> tuple[Array, Array]:
    """Its eight numbers, standardised."""
    path = setting.data / "california_housing.csv"
    if not path.is_file():
        raise xt.InputError(f"{path} is not there. Name its folder with --data.")
    table = pd.read_csv(path).dropna().sample(frac=1, random_state=0)
    values = table.pop("median_house_value").to_numpy()
    x = table.select_dtypes("number").to_numpy()
    return (x - x.mean(0)) / x.std(0), (values > np.median(values)).astype(int)


def _peer(model: OnArrays, cal: tuple[Array, Array], seed: int = 0, **options: Any) -> Any:
    options |= {"condition_source": "observed", "severity": 0.5}
    return CalibratedExplainer(model, *cal, seed=seed, **options)


def _from_scratch(build: Any, rows: Array) -> Any:
    return _explained(build(), rows)


def _explained(explainer: Any, rows: Array) -> Any:
    if not isinstance(explainer, CalibratedExplainer):
        return explainer.explain(rows)
    return explainer.explain_fast(rows) if explainer.is_fast() else explainer.explain_factual(rows)


def _weights(result: Any) -> Array:
    """`[rows, features, 3]` each weight, and the ends of its interval."""
    if isinstance(result, xt.CalibratedExplanation):
        parts = result.feature_weights[..., None], result.feature_intervals
        return torch.cat(parts, -1).cpu().numpy()
    lines = [[one.feature_weights[part] for part in ("predict", "low", "high")] for one in result]
    return np.array(lines).transpose(0, 2, 1)
