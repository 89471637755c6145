"""Rows that a model is tried on before anything is built on its answers."""

import numpy as np
import torch
from torch import Tensor

from xai_torch.errors import ModelError
from xai_torch.models.box import Core, call_core, require_finite
from xai_torch.models.trees import TreeEnsemble
from xai_torch.tables.conversion import as_table
from xai_torch.tables.schema import Schema

_PROBE_ROWS = 256


def spread_rows(rows: Tensor, count: int = _PROBE_ROWS) -> Tensor:
    """At most `count` rows, evenly spread over the table."""
    count = min(count, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


@torch.no_grad()
def probe(core: Core, schema: Schema, rows: Tensor) -> tuple[Tensor, str]:
    """The model's outputs on `rows`, once they prove finite and repeatable, and a sentence that says so."""
    with torch.random.fork_rng(devices=[]):
        first = call_core(core, rows)
        require_finite(first, rows, schema)
        # Fewer rows in another order also expose a model whose rows affect each other.
        half = min(len(rows), max(2, len(rows) // 2))
        again = call_core(core, rows[:half].flip(0)).flip(0)
    require_finite(again, rows[:half], schema)
    gap = float((first[:half].double() - again.double()).abs().max())
    if gap > max(1e-4, 8 * epsilon(first)) * float(first.double().abs().max()):
        raise ModelError(
            f"The model answered the same rows differently, by up to {gap:.3g}. The likely cause is dropout or "
            "BatchNorm in train mode, or a random draw. Call `.eval()`, or pass the module itself."
        )
    return (first, f"The model's answers on {len(rows):,} rows of the data are finite, and repeat when asked again.")


def epsilon(raw: Tensor) -> float:
    return torch.finfo(raw.dtype if raw.is_floating_point() else torch.float64).eps


def with_thresholds(trees: TreeEnsemble, schema: Schema, rows: Tensor) -> Tensor:
    """`rows`, and copies that sit on and next to a threshold on their own path, or miss a value there."""
    random = np.random.default_rng(0)
    everyone = np.arange(len(rows))
    tried = [rows.numpy()]
    for steps in np.unique(np.linspace(0, max(trees.depth - 1, 0), 4).astype(int)):
        nodes = trees.walk(rows, steps).numpy()[everyone, random.integers(len(trees.roots), size=len(rows))]
        feature, threshold = trees.feature.numpy()[nodes], trees.threshold.numpy()[nodes]
        is_cut = np.abs(threshold) < np.finfo(np.float32).max
        threshold = np.where(is_cut, threshold, 0.0)
        changes = [(is_cut, threshold), (is_cut, np.nextafter(threshold, np.inf))]
        if trees.accepts_missing:
            holds_gaps = np.array([not f.seen_only and f.levels != (False, True) for f in schema.features])
            changes.append((holds_gaps[feature], np.nan * threshold))
        for applies, value in changes:
            changed = rows.numpy().copy()
            changed[everyone, feature] = value
            tried.append(changed[applies])
    # The user's dtypes may round a threshold, and both models must see the same number.
    return schema.encode(as_table(schema, torch.from_numpy(np.concatenate(tried))))
