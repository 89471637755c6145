"""A frame as CSV whose text stays text in a spreadsheet."""

import re
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def csv_bytes(lines: pd.DataFrame, header: bool = True) -> bytes:
    """In UTF-8, without the index."""
    texts = {
        str(name): column.map(_inert, "ignore")
        for name, column in lines.items()
        if column.dtype.kind in "OU"
    }
    names: Any = header and list(map(_inert, lines.columns))
    # With this line end, a cell that holds either of its characters is quoted.
    return lines.assign(**texts).to_csv(index=False, header=names, lineterminator="\r\n").encode()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
