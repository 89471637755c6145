"""The columns that name a report's rows and sort them into cohorts. No model need read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_list_like, is_numeric_dtype

from xai_torch.data.layouts import Table, as_array
from xai_torch.data.levels import MIN_ROWS
from xai_torch.errors import InputError, listing, printable
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.columns import stored_names
from xai_torch.models.estimators import estimator_of
from xai_torch.viz.aggregates import MISSING, OTHER

_MOST_COHORTS, _FEW_NUMBERS, _RANGES = 12, 8, 4


@dataclass(frozen=True)
class CohortColumn:
    """Each row's cohort in the data, in the labelled rows, and in the rows to explain.

    Attributes:
        shown: What is said of each of those rows, or without them of the data's. It is the row's
            own value where enough of them share it, even if that has no cohort of its own.
    """

    name: str
    data: pd.Categorical
    labelled: pd.Categorical | None
    rows: pd.Categorical | None
    shown: list[str]

    @classmethod
    def of(cls, name: str, *columns: "pd.Series[Any] | None") -> "CohortColumn":
        """From the column in those three tables. The first decides what the cohorts are."""
        data = columns[0]
        assert data is not None
        is_ordered = is_numeric_dtype(data) or data.dtype.kind in "mM"
        if is_ordered and not is_bool_dtype(data) and data.nunique() > _FEW_NUMBERS:
            names, named = _ranges(data)
        else:
            names, named = _levels(name, data)
        found: list[Any] = [
            None
            if column is None
            else pd.Categorical(np.where(column.isna(), MISSING, named(column)), [*names, MISSING])
            for column in columns
        ]
        place = 0 if found[2] is None else 2
        values = columns[place]
        assert values is not None
        is_shared = values.astype(object).map(values.value_counts()) >= MIN_ROWS
        shown = [
            printable(value) if shared and cohort == OTHER else cohort
            for value, shared, cohort in zip(values, is_shared, found[place], strict=True)
        ]
        return cls(name, found[0], found[1], found[2], shown)


def _ranges(column: "pd.Series[Any]") -> tuple[list[str], Any]:
    """Quarters of the rows."""
    shares = np.arange(1, _RANGES) / _RANGES
    cuts = column.dropna().quantile(shares, interpolation="lower").drop_duplicates().tolist()
    if is_numeric_dtype(column):
        digits = next(k for k in range(3, 18) if len({f"{c:.{k}g}" for c in cuts}) == len(cuts))
        # A cut is some row's own value, so it is rounded unless several rows share it.
        is_kept = [float(cut).is_integer() and (column == cut).sum() >= MIN_ROWS for cut in cuts]
        rounded = (c if k else float(f"{c:.{digits}g}") for c, k in zip(cuts, is_kept, strict=True))
        cuts = sorted(set(rounded))
    elif isinstance(cuts[0], pd.Timestamp) and len({cut.date() for cut in cuts}) == len(cuts):
        cuts = [cut.normalize() for cut in cuts]
    texts = [str(cut).removesuffix(".0").removesuffix(" 00:00:00") for cut in cuts]
    between = [f"over {texts[k]}, up to {texts[k + 1]}" for k in range(len(cuts) - 1)]
    names = [f"up to {texts[0]}", *between, f"over {texts[-1]}"]

    def named(values: "pd.Series[Any]") -> Any:
        above = sum((values > cut).to_numpy(bool, na_value=False).astype(int) for cut in cuts)
        return np.array(names, object)[above]

    return names, named


def _levels(name: str, column: "pd.Series[Any]") -> tuple[list[str], Any]:
    """The commonest values. One that few rows have could identify someone."""
    counts = column.value_counts()
    common = counts[counts >= MIN_ROWS].index[:_MOST_COHORTS].tolist()
    if not common:
        raise InputError(
            f"No value of {name!r} is shared by {MIN_ROWS} rows, so it makes no cohorts. Name a "
            "column with a few values, or one of numbers."
        )
    common = sorted(common, key=lambda level: (isinstance(level, str), level))
    texts = {level: printable(level) for level in common}

    def named(values: "pd.Series[Any]") -> Any:
        return values.astype(object).map(texts).fillna(OTHER).to_numpy(object)

    return [text for text in dict.fromkeys([*texts.values(), OTHER]) if text != MISSING], named


def cohort_columns(
    box: BlackBox, names: str | Sequence[str], tables: dict[str, Table | None]
) -> list[CohortColumn]:
    """From the data, the labelled rows and the rows to explain, by what the user calls each."""
    if not (isinstance(names, str) or is_list_like(names)):
        raise InputError(f"`cohorts` takes names of columns, not a {type(names).__name__}.")
    found = []
    for name in dict.fromkeys([names] if isinstance(names, str) else map(str, names)):
        columns = [
            None if table is None else _cohort_column(box, table, name, role)
            for role, table in tables.items()
        ]
        found.append(CohortColumn.of(name, *columns))
    return found


def _cohort_column(box: BlackBox, table: Table, name: str, role: str) -> "pd.Series[Any]":
    column = _column(table, name)
    if column is not None:
        return column
    if box.schema.is_table and name in box.schema.names:
        j = box.schema.names.index(name)
        codes = encode(box, box.schema.as_batch(table))[:, j].tolist()
        return pd.Series(list(map(box.schema.features[j].decode, codes)))
    raise _absent("cohorts", name, role, table)


def ids_of(ids: Any, table: Table, role: str) -> list[Any]:
    """A name for each row of the table, from a column of it or from a list."""
    if isinstance(ids, str):
        column = _column(table, ids)
        if column is None:
            raise _absent("ids", ids, role, table)
        ids = column
    if not is_list_like(ids) or as_array("`ids`", ids).ndim != 1:
        raise InputError("`ids` takes a column's name, or a list with a name for each row.")
    names = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    return [None if pd.isna(name) else name for name in names]


def without_ids(model: Any, ids: Any, table: Any) -> Any:
    """A model that reads its columns by position must not get the identifier among them."""
    frame = _frame(table)
    if not isinstance(ids, str) or frame is None or ids not in frame.columns:
        return table
    if isinstance(model, BlackBox) or ids in stored_names(estimator_of(model)):
        return table
    return frame.drop(ids).to_native()


def _frame(table: Any) -> "nw.DataFrame[Any] | None":
    frame = nw.from_native(table, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _column(table: Table, name: str) -> "pd.Series[Any] | None":
    if isinstance(table, pd.DataFrame):
        if name in table.columns:
            return table[name]
        return table.index.get_level_values(name).to_series() if name in table.index.names else None
    frame = _frame(table)
    if frame is not None and name in frame.columns:
        return pd.Series(frame[name].to_list())
    return None


def _absent(argument: str, name: str, role: str, table: Table) -> InputError:
    frame = _frame(table)
    known = "It has no named columns" if frame is None else f"Columns: {listing(frame.columns, 60)}"
    return InputError(f"`{argument}` names {name!r}, which is no column of `{role}`. {known}.")
