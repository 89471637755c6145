"""Columns that move together. Hybrids of them are rows that the data does not hold."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.errors import listing
from xai_torch.models.probes import spread_rows

WARNING = "These columns move together"
_STRONG = 0.8
_ROWS = 1000
_LEVEL_COLUMNS = 4000
_ROWS_A_LEVEL = 10


def dependence_notes(schema: Schema, rows: Tensor) -> list[str]:
    strength = _strength(schema, spread_rows(rows, _ROWS).cpu().numpy())
    strong = sorted(
        np.argwhere(np.triu(strength, 1) > _STRONG).tolist(),
        key=lambda pair: -strength[tuple(pair)],
    )
    pairs = listing((f"{schema.names[i]} with {schema.names[j]}" for i, j in strong), 6)
    note = (
        f"{WARNING} (correlation beyond ±{_STRONG}): {pairs}. Terms are measured with each feature drawn on its own, "
        "so they also cover combinations that the data lacks."
    )
    return [note] * bool(strong)


def _strength(schema: Schema, rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """`[d, d]` the root of the share of one feature's variance that the other accounts for, whichever is more.

    Between numbers that is the rank correlation, and between a category and a number the correlation ratio.
    """
    categories = sum(feature.levels is not None for feature in schema.features)
    most = max(1, min(len(rows) // _ROWS_A_LEVEL, _LEVEL_COLUMNS // max(categories, 1)))
    own = [
        _columns(column, None if f.levels is None else most)
        for f, column in zip(schema.features, rows.T, strict=True)
    ]
    starts, columns = np.cumsum([0, *(part.shape[1] for part in own[:-1])]), np.hstack(own)
    centred = columns - columns.mean(0)
    with np.errstate(invalid="ignore"):
        # A feature's own columns are orthogonal, so their squared projections add up.
        explained = np.nan_to_num((columns / np.linalg.norm(columns, axis=0)).T @ centred) ** 2
        by_feature = np.add.reduceat(np.add.reduceat(explained, starts, 0), starts, 1)
        share = np.nan_to_num(by_feature / np.add.reduceat((centred**2).sum(0), starts))
    return np.asarray(np.sqrt(np.maximum(share, share.T)))


def _columns(cells: NDArray[np.float64], levels: int | None) -> NDArray[np.float64]:
    """A number's centred ranks, or a flag for each of a category's commonest `levels` and one for the rest."""
    if levels is None:
        ranks = pd.Series(cells).rank()
        return np.asarray((ranks - ranks.mean()).fillna(0.0), np.float64)[:, None]
    codes = pd.factorize(cells, use_na_sentinel=False)[0]
    rank = np.argsort(np.argsort(-np.bincount(codes), kind="stable")).clip(max=levels)
    return np.asarray(np.eye(rank.max() + 1)[rank[codes]])
