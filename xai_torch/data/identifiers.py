"""Whole numbers that float64 cannot tell apart. As the levels of a category, they reach a model as they are."""

from typing import Any

import pandas as pd
import torch
from pandas.api import types
from torch import Tensor

from xai_torch.data.features import Feature

# From here on, two whole numbers may be the same float64.
LARGE = 2**53


def has_large_integers(column: "pd.Series[Any]") -> bool:
    if types.infer_dtype(column, skipna=True) not in ("integer", "integer-na") or not len(
        known := column.dropna()
    ):
        return False
    return max(int(known.max()), -int(known.min())) >= LARGE


def holds_large_ids(feature: Feature) -> bool:
    levels = feature.all_levels
    return (
        bool(levels)
        and all(type(level) is int for level in levels)
        and max(map(abs, levels)) >= LARGE
    )


def exact_ids(feature: Feature, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The levels behind a category's codes, without a detour through floats."""
    return torch.tensor(feature.all_levels, dtype=dtype, device=codes.device)[codes.long()]
