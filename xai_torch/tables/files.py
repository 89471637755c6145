"""Delimited text files as frames. What could be read in two ways is refused, not guessed."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xai_torch.errors import InputError, listing
from xai_torch.tables.layouts import require_distinct

# "None" is left out on purpose: it is a common category.
_GAPS = ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]
_NUMBER_LIKE = r"[-+−(]?[$€£]?\s?[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%$€£)-]?"
_MOSTLY = 0.9


def read_text(path: Path, role: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the {role} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The {role} {path} is not UTF-8 text. Save it as UTF-8 text or CSV.") from error


def read_cells(path: Path) -> pd.DataFrame:
    """A CSV or TSV file's cells as text, under its header. Empty lines, and empty nameless columns, are skipped."""
    text = read_text(path, "table")
    first_line = next((line for line in io.StringIO(text) if line.strip(" ,;\t|\n")), "")
    try:
        separator = csv.Sniffer().sniff(first_line, ",;\t|").delimiter
    except csv.Error as error:
        raise InputError(
            f"{path} must begin with a header of names separated by commas, semicolons or tabs, "
            f"not with {first_line.strip()[:60]!r}."
        ) from error
    cells = pd.DataFrame(_records(text, separator, path), dtype=str)
    cells = cells.loc[:, (cells != "").any(axis=0)]
    header = cells.iloc[0].tolist()
    if "" in header[1:]:
        raise InputError(f"Column {header.index('') + 1} of {path} has no name. The first line must be the header.")
    # pandas and R write their index under an empty name.
    header[0] = header[0] or "Unnamed: 0"
    require_distinct(header)
    if len(cells) < 2:
        raise InputError(f"{path} has a header but no rows.")
    body = pd.DataFrame(cells.iloc[1:].set_axis(header, axis=1).reset_index(drop=True))
    if (repeats := (body == header).all(axis=1)).any():
        raise InputError(f"Row {repeats.idxmax()} of {path} repeats the header. Remove it.")
    return body


def _records(text: str, separator: str, path: Path) -> list[list[str]]:
    """Not `read_csv`, which fills a short line with gaps and so hides a lost separator."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    records: list[list[str]] = []
    try:
        for record in filter(any, ([cell.strip() for cell in line] for line in reader)):
            if records and len(record) != len(records[0]):
                raise InputError(
                    f"{path} has {len(record)} cells in line {reader.line_num}, but {len(records[0])} in its header, "
                    f"which must be the first line: {listing(records[0], 5)}."
                )
            records.append(record)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read at line {reader.line_num}: {error}. Is a quote left open?") from error
    return records


def find_column(wanted: str, names: Sequence[str], flag: str) -> str:
    """The column of that name, in any letter case if that singles one out."""
    alike = [name for name in names if name.casefold() == wanted.strip().casefold()]
    if wanted not in names and len(alike) != 1:
        raise InputError(f"{flag} {wanted!r} is not a column. Columns: {listing(names, 60)}.")
    return wanted if wanted in names else alike[0]


def typed(cells: pd.DataFrame, categorical: Sequence[str] = ()) -> pd.DataFrame:
    """Each column as numbers, booleans or text."""
    frame = pd.DataFrame({name: _typed(str(name), column, name in categorical) for name, column in cells.items()})
    numbers = frame.select_dtypes("number")
    last, above = numbers.iloc[-1].to_numpy(float), numbers.iloc[:-1]
    is_total = np.isclose(last, above.sum(), atol=0) & (above.abs().max() < np.abs(last) / 2)
    if len(above) > 2 and 2 * is_total.sum() >= max(np.isfinite(last).sum(), 1):
        raise InputError(f"The last row holds the totals of {listing(numbers.columns[is_total], 5)}. Remove it.")
    return frame


def _typed(name: str, cells: "pd.Series[Any]", is_categorical: bool) -> "pd.Series[Any]":
    column = cells.mask(cells.isin(_GAPS))
    present = column.dropna()
    if len(present) and present.str.lower().isin(["true", "false"]).all():
        return column.str.lower().map({"true": True, "false": False})
    numbers = pd.to_numeric(column, errors="coerce")
    unread = present[numbers[present.index].isna()]
    if unread.empty:
        return numbers
    # A comma before exactly three digits could also group thousands.
    if (
        present.str.fullmatch(r"[-+]?\d*,?\d+([eE][-+]?\d+)?").all()
        and not unread.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()
    ):
        return pd.to_numeric(column.str.replace(",", "."))
    if not is_categorical and present.str.fullmatch(_NUMBER_LIKE).mean() >= _MOSTLY:
        raise InputError(
            f"Column {name!r} looks like numbers, but row {unread.index[0]} has {unread.iloc[0]!r}. Write plain "
            f"numbers such as 1234.5, or pass --categorical {name} or --drop {name}."
        )
    return column
