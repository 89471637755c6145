"""Tables that are neither frames nor matrices: one column alone, and a record for each row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from xai_torch.data.layouts import Table

DICTS, STRUCTURED, RECARRAY = "dicts", "structured", "recarray"
SERIES, VECTOR = "series", "vector"
RECORDS = (DICTS, STRUCTURED, RECARRAY)
# How each kind of lone column is made from a Series.
COLUMNS: dict[str, Callable[["pd.Series[Any]"], Table]] = {
    SERIES: lambda column: column,
    VECTOR: lambda column: column.to_numpy(copy=True),
    "index": pd.Index,
    "extension array": lambda column: column.array,
    "list": lambda column: column.tolist(),
}


def container_of(table: Table) -> str | None:
    """One of `RECORDS` or `COLUMNS`; None for any other table."""
    if isinstance(table, np.ndarray):
        if table.ndim == 1 and table.dtype.names:
            return RECARRAY if isinstance(table, np.recarray) else STRUCTURED
        return VECTOR if table.ndim == 1 else None
    if isinstance(table, list | tuple):
        if table and all(isinstance(row, Mapping) for row in table):
            return DICTS
        is_column = table and all(map(types.is_scalar, table))
        return "list" if is_column or _are_ragged(table) else None
    if isinstance(table, pd.Index):
        return "index"
    if isinstance(table, pd.api.extensions.ExtensionArray):
        return "extension array"
    return SERIES if nw.dependencies.is_into_series(table) else None


def _are_ragged(rows: Sequence[Any]) -> bool:
    """Whether rows are collections of tokens, and no table's. With fractions they are a mistake."""
    if not all(isinstance(row, list | tuple | set | frozenset) for row in rows):
        return False
    if any(isinstance(row, set | frozenset) for row in rows):
        return True
    is_ragged = len(set(map(len, rows))) > 1
    return is_ragged and not any(isinstance(one, float) for row in rows for one in row)


def keys_of(dicts: Sequence[Mapping[Any, Any]]) -> list[Any]:
    return list(dict.fromkeys(key for row in dicts for key in row))


def frame_of_dicts(dicts: Sequence[Mapping[Any, Any]], keys: Sequence[Any]) -> pd.DataFrame:
    """A key that a row lacks is a missing value, beside which integers stay integers."""
    columns = {}
    for j, key in enumerate(keys):
        cells = pd.Series([row.get(key, np.nan) for row in dicts], dtype=object)
        columns[j] = cells if cells.hasnans else cells.infer_objects()
    frame = pd.DataFrame(columns, range(len(dicts)), copy=False)
    return frame.set_axis(pd.Index(keys, tupleize_cols=False), axis=1)


def keys_with_missing_values(dicts: Sequence[Mapping[Any, Any]]) -> tuple[Any, ...]:
    """Those for which some row spells a missing value out."""
    found = (key for row in dicts for key, value in row.items() if pd.isna(value) is True)
    return tuple(dict.fromkeys(found))


def as_dicts(frame: pd.DataFrame, kept: Collection[Any]) -> list[dict[Any, Any]]:
    """A missing value leaves its key out, unless that is among the `kept`."""
    dicts: list[dict[Any, Any]] = [{} for _ in range(len(frame))]
    for key, column in frame.items():
        rows = np.flatnonzero(column.notna().to_numpy() | (key in kept))
        for row, value in zip(rows.tolist(), column.iloc[rows].tolist(), strict=True):
            dicts[row][key] = value
    return dicts


def as_structured(frame: pd.DataFrame, dtype: np.dtype[Any], is_recarray: bool) -> NDArray[Any]:
    fields = {str(name): as_vector(column, dtype[str(name)]) for name, column in frame.items()}
    records = np.empty(len(frame), [(name, cells.dtype) for name, cells in fields.items()])
    for name, cells in fields.items():
        records[name] = cells
    return records.view(np.recarray) if is_recarray else records


def as_vector(column: "pd.Series[Any]", dtype: np.dtype[Any]) -> NDArray[Any]:
    """In `dtype`, unless that would cut a text short, or lose a fraction or a missing value."""
    cells = column.to_numpy(copy=True)
    if dtype.kind in "SU" and not column.hasnans:
        cells = cells.astype(dtype.kind)
        return cells.astype(np.promote_types(cells.dtype, dtype))
    return cells.astype(dtype, copy=False) if dtype.kind in "fOmM" else cells
