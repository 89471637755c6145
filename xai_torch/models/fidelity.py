"""A model on the user's own rows against the same model on those rows encoded and decoded again."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.conversion import take_rows, take_rows_as_they_are
from xai_torch.data.features import has_large_integers
from xai_torch.data.frames import as_frame
from xai_torch.data.layouts import Table, tensor_parts
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, listing
from xai_torch.models import probes
from xai_torch.models.box import Core, call_core
from xai_torch.models.callables import in_batches

_MOST_ROWS = 512


@torch.no_grad()
def require_same_data(
    core: Core, direct: Callable[[Table], Tensor], schema: Schema, data: Table, rows: Tensor
) -> None:
    """Refuse a model that answers otherwise on decoded rows than on the table itself.

    Args:
        direct: Calls the model on a table as it is.
        rows: All of `data`, encoded, on the model's device.
    """
    if isinstance(data, list | pd.Series) and tensor_parts(data) is None:
        return
    positions = probes.telling_positions(schema, rows)
    positions = _spelt_as_known(schema, data, positions[:: -(-len(positions) // _MOST_ROWS)])
    if not positions:
        return
    with torch.random.fork_rng(devices=[]):
        try:
            with warnings.catch_warnings(action="ignore"):
                table = take_rows_as_they_are(data, positions)
                theirs = in_batches(direct, core.batch_size, table).reshape(len(positions), -1)
        except Exception:
            # The model takes this table only as it is adapted here, such as cast to its dtype.
            return
        ours = call_core(core, rows[positions])
    if gap := probes.disagreement(theirs.to(ours.device), ours):
        cause = _cause(schema, take_rows(data, positions), rows[positions])
        raise InputError(
            f"The model answers otherwise, by up to {gap:.3g}, on rows that are rebuilt from their values than on "
            f"`data` itself, so no explanation would hold. {cause}"
        )


def _spelt_as_known(schema: Schema, data: Table, positions: list[int]) -> list[int]:
    """Another spelling of a level is meant to reach the model as that level."""
    if tensor_parts(data) is not None:
        return positions
    is_kept = np.ones(len(positions), bool)
    for column, (_, cells) in zip(
        schema.columns, as_frame(take_rows(data, positions)).items(), strict=True
    ):
        if column.levels is not None:
            levels = set(column.all_levels)
            is_kept &= [not isinstance(cell, str) or cell in levels for cell in cells.tolist()]
    return [position for position, kept in zip(positions, is_kept, strict=True) if kept]


def _cause(schema: Schema, table: Table, rows: Tensor) -> str:
    if tensor_parts(table) is not None:
        return "Give the tensors the dtypes that the model takes, and ids an integer dtype."
    given = [cells for _, cells in as_frame(table).items()]
    rebuilt = [cells for _, cells in schema.decode(rows).items()]
    changed = [j for j in range(len(given)) if _texts(given[j]) != _texts(rebuilt[j])]
    if large := [repr(schema.columns[j].name) for j in changed if has_large_integers(given[j])]:
        return (
            f"Whole numbers above 2^53 are rounded in {listing(large)}, which has too many of them to be a category. "
            "Pass fewer rows, or number them anew."
        )
    if changed:
        return (
            f"The values or their types change in {listing(repr(schema.columns[j].name) for j in changed)}. Give such "
            "a column a plain dtype, round times to microseconds, and spell all its missing values alike."
        )
    return (
        "It seems to read more than a row's cells, such as the table's index. Make that a column."
    )


def _texts(cells: "pd.Series[Any]") -> list[str]:
    return [str(cells.dtype), *map(repr, cells.tolist())]
