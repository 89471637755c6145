"""Columns that a model never reads. They are no features, so nothing keeps or shows their values."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.models.probes import disagreement
from xai_torch.tables.conversion import take_rows_as_they_are, with_unread
from xai_torch.tables.disclosure import is_identifier_name
from xai_torch.tables.frames import labels_of, with_columns
from xai_torch.tables.layouts import Table

_TRIED_ROWS, _COMPARED_ROWS = 256, 20_000
_FEW_LEVELS, _MANY_LEVELS = 8, 50
_LONG_NUMBER = 100_000


class _Tripwire:
    """A cell that notes any attempt to read it."""

    def __init__(self) -> None:
        self.was_read = False

    def _read(self, *_: object) -> Any:
        self.was_read = True
        raise TypeError("This cell has no value.")

    __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = __hash__ = __bool__ = _read
    __str__ = __repr__ = __float__ = __int__ = __len__ = __getitem__ = __contains__ = _read

    def __getattr__(self, name: str) -> Any:
        # NumPy and pandas look for private protocols in any object.
        self.was_read |= not name.startswith("_")
        raise AttributeError(name)


def identifying_columns(frame: pd.DataFrame) -> list[Any]:
    """The columns that look like names, free text or account numbers."""
    return [label for label, column in frame.items() if is_identifier_name(str(label)) or _looks_identifying(column)]


def _looks_identifying(column: "pd.Series[Any]") -> bool:
    if column.dtype.kind in "fbmM":
        return False
    if column.dtype.kind in "iu":
        return bool(column.count() and column.min() >= _LONG_NUMBER and column.nunique() > _FEW_LEVELS)
    try:
        count = column.nunique()
    except TypeError:
        # Lists and records, which no feature can hold.
        return True
    return bool(count > _MANY_LEVELS or count > max(_FEW_LEVELS, column.count() / 2))


def unread_by_trial(answer: Callable[[Table], Tensor], frame: Table, suspects: Sequence[Any]) -> list[Any]:
    """Those of a frame's `suspects` whose cells a model never touches, and that it answers the same without.

    Equal answers alone would not show it: the model may look for a value that these rows lack.
    """
    if not suspects:
        return []
    labels = labels_of(frame)
    positions = list(range(0, len(frame), -(-len(frame) // _COMPARED_ROWS)))

    tried = partial(_tried, answer)

    def without(rows: Table, dropped: Sequence[Any]) -> Table:
        return with_columns(rows, [label for label in labels if label not in dropped])

    def is_untouched(label: Any) -> bool:
        rows = take_rows_as_they_are(frame, few)
        # Most columns show that they are read among their own values, and the model is then given no other.
        moved = tried(_with_column_of(take_rows_as_they_are(frame, [*few[1:], few[0]]), label, rows))
        if usual is None or moved is None or disagreement(usual, moved):
            return False
        if not isinstance(rows, pd.DataFrame):
            # Other libraries hold no Python objects, so there the model must do without the column.
            return tried(without(rows, [label])) is not None
        cell = _Tripwire()
        cells = np.empty(len(rows), object)
        cells.fill(cell)
        rows[label] = pd.Series(cells, rows.index, object)
        return tried(rows) is not None and not cell.was_read

    few = positions[:: -(-len(positions) // _TRIED_ROWS)]
    usual = tried(take_rows_as_they_are(frame, few))
    unread = [label for label in suspects if is_untouched(label)]
    if not unread:
        return []
    rows = take_rows_as_they_are(frame, positions)
    blanked, whole = tried(with_columns(without(rows, unread), labels)), tried(rows)
    return [] if whole is None or blanked is None or disagreement(whole, blanked) else unread


def takes_other_names(answer: Callable[[Table], Tensor], whole: Table, cut: Table, unread: Sequence[int]) -> bool:
    """Whether a model does without the names of its `unread` columns too, so that no bundle need hold them."""
    positions = list(range(0, len(whole), -(-len(whole) // _TRIED_ROWS)))
    nameless = with_unread([(j, None) for j in unread], take_rows_as_they_are(cut, positions))
    usual, other = _tried(answer, take_rows_as_they_are(whole, positions)), _tried(answer, nameless)
    return usual is not None and other is not None and not disagreement(usual, other)


def _tried(answer: Callable[[Table], Tensor], rows: Table) -> Tensor | None:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            return answer(rows)
    except Exception:
        # Whatever the model raises, it needs what was changed.
        return None


def _with_column_of(source: Table, label: Any, rows: Table) -> Table:
    """A copy of `rows` with one column taken from `source`."""
    if not isinstance(rows, pd.DataFrame):
        return nw.from_native(rows).with_columns(nw.from_native(source)[label]).to_native()
    changed = rows.copy()
    changed[label] = source[label].array
    return changed


def unread_note(count: int) -> tuple[str, ...]:
    """It names no column: even the name may say what the table holds."""
    if not count:
        return ()
    return (f"The model never reads {count:,} of the table's columns, so no explanation has them.",)
