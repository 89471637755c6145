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

from xai_torch.data.conversion import take_rows_as_they_are, with_unread
from xai_torch.data.frames import labels_of, with_columns
from xai_torch.data.layouts import Table
from xai_torch.data.levels import is_identifier_name
from xai_torch.models.probes import disagreement

_TRIED_ROWS, _COMPARED_ROWS = 256, 20_000
_TRIED_APART, _ROWS_EACH = 8, 4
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
    return [
        label
        for label, column in frame.items()
        if is_identifier_name(str(label)) or _looks_identifying(column)
    ]


def _looks_identifying(column: "pd.Series[Any]") -> bool:
    if column.dtype.kind in "fbmM":
        return False
    if column.dtype.kind in "iu":
        return bool(
            column.count() and column.min() >= _LONG_NUMBER and column.nunique() > _FEW_LEVELS
        )
    try:
        count = column.nunique()
    except TypeError:
        # Lists and records, which no feature can hold.
        return True
    return bool(count > _MANY_LEVELS or count > max(_FEW_LEVELS, column.count() / 2))


def text_columns(frame: pd.DataFrame) -> list[Any]:
    """Those of text or categories, and not of numbers, flags or times."""
    return [
        label
        for label, column in frame.items()
        if column.dtype == "category"
        or pd.api.types.infer_dtype(column) in ("string", "mixed", "mixed-integer")
    ]


def unread_by_trial(
    answer: Callable[[Table], Tensor],
    frame: Table,
    suspects: Sequence[Any],
    discarded: Sequence[Any] = (),
) -> list[Any]:
    """Those of a frame's `suspects` whose cells a model never touches, and that it answers the same without.

    Equal answers alone would not show it: the model may look for a value that these rows lack.

    Args:
        discarded: Further columns, which the model may touch, but is known to make no use of.
    """
    if not suspects and not discarded:
        return []
    labels = labels_of(frame)
    positions = list(range(0, len(frame), -(-len(frame) // _COMPARED_ROWS)))

    tried = partial(try_on, answer)

    def without(rows: Table, dropped: Sequence[Any]) -> Table:
        return with_columns(rows, [label for label in labels if label not in dropped])

    def is_untouched(label: Any) -> bool:
        rows = take_rows_as_they_are(frame, few)
        # Most columns show that they are read among their own values, and the model is then given no other.
        moved = tried(with_column_of(take_rows_as_they_are(frame, [*few[1:], few[0]]), label, rows))
        if not is_usual(moved):
            return False
        if not isinstance(rows, pd.DataFrame):
            # Other libraries hold no Python objects, so there the model must do without the column.
            return tried(without(rows, [label])) is not None
        cell = _Tripwire()
        cells = np.empty(len(rows), object)
        cells.fill(cell)
        rows[label] = pd.Series(cells, rows.index, object)
        return is_usual(tried(rows)) and not cell.was_read

    def is_usual(answers: Tensor | None) -> bool:
        return usual is not None and answers is not None and not disagreement(usual, answers)

    def does_without(dropped: Sequence[Any]) -> bool:
        blanked = tried(with_columns(without(rows, dropped), labels))
        return whole is not None and blanked is not None and not disagreement(whole, blanked)

    few = positions[:: -(-len(positions) // _TRIED_ROWS)]
    usual = tried(take_rows_as_they_are(frame, few))
    if usual is None:
        return []
    if len(suspects) > _TRIED_APART and isinstance(frame, pd.DataFrame):
        suspects = _without_plain_effect(answer, frame.iloc[few], usual, suspects)
    if not (unread := [*discarded, *filter(is_untouched, suspects)]):
        return []
    rows = take_rows_as_they_are(frame, positions)
    whole = tried(take_rows_as_they_are(frame, positions))
    if does_without(unread):
        return unread
    # One column that must not be missing is no reason to keep the others.
    found: list[Any] = []
    for label in unread:
        found += [label] if does_without([*found, label]) else []
    return found


def _without_plain_effect(
    answer: Callable[[Table], Tensor], rows: pd.DataFrame, usual: Tensor, suspects: Sequence[Any]
) -> Sequence[Any]:
    """A call for each column of a wide table is slow, so one call first changes each in a few rows of its own."""
    owner = np.repeat(np.arange(len(suspects)), _ROWS_EACH)
    own = np.arange(len(owner)) % len(rows)
    other, changed = (own + len(rows) // 2) % len(rows), dict[Any, Any]()
    turns = {label: j for j, label in enumerate(suspects)}
    for label, column in rows.items():
        changed[label] = column.iloc[
            np.where(owner == turns.get(label, -1), other, own)
        ].reset_index(drop=True)
    if (
        (answers := try_on(answer, pd.DataFrame(changed))) is None
        or len(answers) != len(own)
        or not usual.ndim
    ):
        return suspects
    pairs = zip(suspects, usual[own].split(_ROWS_EACH), answers.split(_ROWS_EACH), strict=True)
    return [label for label, before, after in pairs if not disagreement(before, after, usual)]


def takes_other_names(
    answer: Callable[[Table], Tensor], whole: Table, cut: Table, unread: Sequence[int]
) -> bool:
    """Whether a model does without the names of its `unread` columns too, so that no bundle need hold them."""
    positions = list(range(0, len(whole), -(-len(whole) // _TRIED_ROWS)))
    nameless = with_unread([(j, None) for j in unread], take_rows_as_they_are(cut, positions))
    usual, other = try_on(answer, take_rows_as_they_are(whole, positions)), try_on(answer, nameless)
    return usual is not None and other is not None and not disagreement(usual, other)


def try_on(answer: Callable[[Table], Tensor], rows: Table) -> Tensor | None:
    """None if the model fails."""
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(action="ignore"),
        ):
            return answer(rows)
    except Exception:
        # Whatever the model raises, it needs what was changed.
        return None


def with_column_of(source: Table, label: Any, rows: Table) -> Table:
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
