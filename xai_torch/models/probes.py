"""Rows that a model is tried on before anything is built on its answers."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.errors import ModelError
from xai_torch.models.box import Core, call_core, require_finite
from xai_torch.tables.schema import Schema

SomeCore = TypeVar("SomeCore", bound=Core)
_PROBE_ROWS = 256


def spread_rows(rows: Tensor, count: int = _PROBE_ROWS) -> Tensor:
    """At most `count` rows, evenly spread over the table."""
    count = min(count, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def telling_positions(schema: Schema, rows: Tensor) -> list[int]:
    """Rows that show all that a schema is inferred from: evenly spread ones, each level, a gap and a fraction."""
    positions = set(spread_rows(torch.arange(len(rows), device="cpu")).tolist())
    if len(positions) == len(rows):
        return sorted(positions)
    for feature, cells in zip(schema.features, rows.cpu().numpy().T, strict=True):
        if feature.levels is not None:
            positions.update(np.flatnonzero(~pd.Index(cells).duplicated()).tolist())
        else:
            positions.update(int(is_odd.argmax()) for is_odd in (np.isnan(cells), np.floor(cells) < cells))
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
    gap = float((first[:half].double() - again.double()).abs().max())
    if gap > max(1e-4, 8 * epsilon(first)) * float(first.double().abs().max()):
        raise ModelError(
            f"The model answered the same rows differently, by up to {gap:.3g}. The likely cause is dropout or "
            "BatchNorm in train mode, or a random draw. Call `.eval()`, or pass the module itself."
        )
    return (first, f"The model's answers on {len(rows):,} rows of the data are finite, and repeat when asked again.")


def first_working(cores: Sequence[SomeCore], schema: Schema, rows: Tensor) -> tuple[SomeCore, Tensor, str]:
    """The first way to call a model that passes `probe`. If none does, the first one's error is raised."""
    errors = []
    for core in cores:
        try:
            return core, *probe(core, schema, rows)
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def epsilon(raw: Tensor) -> float:
    return torch.finfo(raw.dtype if raw.is_floating_point() else torch.float64).eps
