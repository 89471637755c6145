"""Rows that a model is tried on before anything is built on its answers."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.inference import MAX_FEATURES
from xai_torch.data.schema import Schema
from xai_torch.errors import ModelError
from xai_torch.models.box import Core, call_core, require_finite

_PROBE_ROWS, _FEWEST_PROBE_ROWS, _PROBE_CELLS = 256, 8, 2**20


def spread_rows(rows: Tensor, count: int | None = None) -> Tensor:
    """At most `count` rows, evenly spread over the table. By default as many as a probe takes."""
    if count is None:
        fitting = _PROBE_CELLS // max(1, math.prod(rows.shape[1:]))
        count = min(_PROBE_ROWS, max(_FEWEST_PROBE_ROWS, fitting))
    count = min(count, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def telling_positions(schema: Schema, rows: Tensor) -> list[int]:
    """Rows that show all that a schema is inferred from: evenly spread ones, each level, a gap and a fraction."""
    count = len(spread_rows(rows))
    positions = {i * len(rows) // count for i in range(count)}
    if len(positions) == len(rows) or len(schema.features) > MAX_FEATURES:
        return sorted(positions)
    for feature, cells in zip(schema.features, rows.cpu().numpy().T, strict=True):
        if feature.levels is not None:
            positions.update(np.flatnonzero(~pd.Index(cells).duplicated()).tolist())
        else:
            positions.update(
                int(is_odd.argmax()) for is_odd in (np.isnan(cells), np.floor(cells) < cells)
            )
    return sorted(positions)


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
    if gap := disagreement(first[:half], again, first):
        raise ModelError(
            f"The model answered the same rows differently, by up to {gap:.3g}. The likely cause is dropout or "
            "BatchNorm in train mode, or a random draw. Call `.eval()`, or pass the module itself. "
            "If it reads a row's index or the other rows, make what it needs a column."
        )
    return (
        first,
        f"The model's answers on {len(rows):,} rows of the data are finite, and repeat when asked again.",
    )


def disagreement(first: Tensor, second: Tensor, scale: Tensor | None = None) -> float:
    """The largest difference between two sets of outputs, or 0 if rounding at the size of `scale` explains it."""
    if first.shape != second.shape or (first.isnan() != second.isnan()).any():
        return math.inf
    gap = float((first.double() - second.double()).abs().nan_to_num(0.0).max())
    size = float((first if scale is None else scale).double().abs().nan_to_num(0.0, 0.0).max())
    return gap if gap > max(1e-4, 8 * epsilon(first), 8 * epsilon(second)) * size else 0.0


def epsilon(raw: Tensor) -> float:
    return torch.finfo(raw.dtype if raw.is_floating_point() else torch.float64).eps
