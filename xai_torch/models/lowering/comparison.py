"""A lowered model against its original, on rows that are chosen to tell them apart."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.conversion import as_table
from xai_torch.data.schema import Schema
from xai_torch.models import boosters
from xai_torch.models.box import Core, call_core
from xai_torch.models.host import Host, parts_of
from xai_torch.models.outputs import Outputs
from xai_torch.models.trees import TreeEnsemble

_MOST_LEVELS = 512
# The steps may make thousands of columns of one, so only a model without any gets all probes at once.
_BLOCK, _BLOCK_WITHOUT_STEPS = 1024, 8192
_CLOSEST_ROWS = 128
# Shares of the largest output. Naive Bayes cancels huge terms, and XGBoost sums its trees in float32.
_TREE_TOLERANCE, _LAYER_TOLERANCE, _FLOAT32_TOLERANCE = 1e-11, 1e-6, 5e-5
_OWN_RULE = "it picks classes by a rule of its own"


def probe_rows(core: Core, schema: Schema, rows: Tensor) -> Tensor:
    """`rows`, and copies with mixed columns, each level, gaps, and values on and next to thresholds."""
    random, data = np.random.default_rng(0), rows.numpy()
    # Beside float32 columns, a fraction or a gap in a column of integers changes the precision of the steps.
    has_float32 = any(feature.float32 for feature in schema.features)
    stays_whole = np.array(
        [f.seen_only or (has_float32 and f.whole and not f.float32) for f in schema.features]
    )
    holds_gaps = ~stays_whole & np.array(
        [feature.levels != (False, True) for feature in schema.features]
    )
    holds_gaps[list(core.refuses_missing)] = False

    mixed = random.permuted(np.resize(data, (max(len(data), 64), data.shape[1])), axis=0)
    tried = [data, mixed, np.where(holds_gaps & (random.random(mixed.shape) < 0.2), np.nan, mixed)]
    counts = np.array([len(feature.all_levels) for feature in schema.features])
    # Counted from the last, so that an unseen level is always among them.
    codes = counts - 1 - np.arange(min(counts.max(), _MOST_LEVELS))[:, None] % counts.clip(1)
    tried.append(np.where(counts > 0, codes, np.resize(data, codes.shape)))
    if isinstance(core, TreeEnsemble):
        tried += _near_thresholds(core, mixed, stays_whole, holds_gaps, random)
    # The user's dtypes may round a threshold, and both models must see the same number.
    return schema.encode(as_table(schema, torch.from_numpy(np.concatenate(tried))))


def difference(core: Core, outputs: Outputs, host: Host, rows: Tensor, is_float32: bool) -> str:
    """Why the lowered model may not stand in for the original; empty if it may."""
    steps, last = parts_of(host.core.estimator)
    size = _BLOCK if steps else _BLOCK_WITHOUT_STEPS
    raw, theirs = core(rows), torch.cat([call_core(host.core, block) for block in rows.split(size)])
    tolerance = _TREE_TOLERANCE if isinstance(core, TreeEnsemble) else _LAYER_TOLERANCE
    tolerance = _FLOAT32_TOLERANCE if is_float32 or theirs.dtype == torch.float32 else tolerance
    ours, theirs = raw, theirs.double()
    if outputs.classes is not None and (outputs.kind, outputs.width) != (
        host.outputs.kind,
        host.outputs.width,
    ):
        ours, theirs = outputs.probabilities(ours), host.outputs.probabilities(theirs)
    if ours.shape != theirs.shape:
        return f"its tensor copy has {ours.shape[1]} outputs, not {theirs.shape[1]}"
    gap = float((ours - theirs).abs().max())
    if not gap <= tolerance * float(theirs.abs().max()):
        return f"its tensor copy differs from it by up to {gap:.3g} on probe rows"
    if outputs.classes is None:
        return ""
    if outputs.width == 1 and outputs.kind == "logit" and boosters.has_library_rule(last):
        # One cut in a score that matches on every probe. The rows on each side of ours show whether it is the same.
        chosen = _around(raw[:, 0], outputs.border)
        rows, raw = rows[chosen], raw[chosen]
    decided = torch.cat([host.core.classes_of(block) for block in rows.split(size)])
    if (own := core.decisions(rows)) is not None:
        return "" if (own == decided).all() else _OWN_RULE
    # Rounding may settle a tie either way.
    slack = 2 * tolerance * max(float(raw.abs().max()), 1.0)
    nudge = (
        torch.nn.functional.one_hot(decided, outputs.width)
        if outputs.width > 1
        else 2 * decided[:, None] - 1
    )
    return "" if (outputs.top_class(raw + slack * nudge) == decided).all() else _OWN_RULE


def _around(scores: Tensor, border: float) -> Tensor:
    """The positions of the closest scores on each side of a border, and of both extremes."""
    order, below = scores.argsort(), int((scores <= border).sum())
    return torch.cat(
        [order[:1], order[max(below - _CLOSEST_ROWS, 0) : below + _CLOSEST_ROWS], order[-1:]]
    )


def _near_thresholds(
    trees: TreeEnsemble,
    rows: NDArray[np.float64],
    stays_whole: NDArray[np.bool_],
    holds_gaps: NDArray[np.bool_],
    random: np.random.Generator,
) -> Sequence[NDArray[np.float64]]:
    """Copies of rows that sit on and next to a threshold on their own path, or miss a value there."""
    everyone, tried = np.arange(len(rows)), []
    for steps in np.unique(np.linspace(0, max(trees.depth - 1, 0), 4).astype(int)):
        roots = trees.roots[
            torch.from_numpy(random.integers(len(trees.roots), size=(len(rows), 1)))
        ]
        nodes = trees.walk(torch.from_numpy(rows), steps, roots).numpy()[:, 0]
        feature, threshold = trees.feature.numpy()[nodes], trees.threshold.numpy()[nodes]
        is_cut = np.abs(threshold) < 1e30
        threshold = np.where(is_cut, threshold, 0.0)
        on = np.where(stays_whole[feature], np.floor(threshold), threshold)
        past = np.where(stays_whole[feature], on + 1, np.nextafter(on, np.inf))
        for applies, value in ((is_cut, on), (is_cut, past), (holds_gaps[feature], np.nan * on)):
            changed = rows.copy()
            changed[everyone, feature] = value
            tried.append(changed[applies])
    return tried
