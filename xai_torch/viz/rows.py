"""A local result's rows as plain values, keyed like its fields."""

import math
from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor

from xai_torch.abductive.result import Reasons, wording
from xai_torch.core.explanation import Explanation

# These stand once for all rows, or are codes that mean nothing without the schema.
_LEFT_OUT = (
    "schema",
    "rows",
    "notes",
    "low",
    "high",
    "gaps",
    "levels",
    "unbounded",
    "witnesses",
    "_origin",
    "_innermost",
)


def shown_fields(result: Explanation) -> dict[str, Any]:
    return {
        own.name: getattr(result, own.name) for own in fields(result) if own.name not in _LEFT_OUT
    }


def row_records(result: Explanation) -> list[dict[str, Any]]:
    """Values for each feature are lists in the schema's order."""
    batch = result._as_batch()
    each = {name: own for name, own in batch._per_row().items() if name not in _LEFT_OUT}
    columns = {
        name: plain(own) if name in each else [plain(own)] * len(batch)
        for name, own in shown_fields(batch).items()
        if not isinstance(own, Explanation)
    }
    if "quantity" in columns:
        columns["quantity"] = list(map(str.format, columns["quantity"], columns["target"]))
    if isinstance(batch, Reasons):
        columns |= {
            "conditions": [wording(row)[0] for row in batch],
            "ranges": plain(batch.ranges()),
        }
    columns["caution"] = [text or None for text in batch.caution]
    return [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)]


def plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become null."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind in "biuU" or (
            value.dtype.kind == "f" and np.isfinite(value).all()
        )
        return value.tolist() if is_plain else plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
