"""What only trials show of a model: the columns that it never reads, and the levels it knows.

An unread column is no feature, so nothing keeps or shows its values.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from xai_torch.data.conversion import take_rows_as_they_are, with_unread
from xai_torch.data.features import MAX_LEVELS, Vocabulary
from xai_torch.data.frames import as_frame, labels_of, with_columns
from xai_torch.data.layouts import Table
from xai_torch.data.levels import Spellings, is_identifier_name
from xai_torch.models.probes import disagreement

_TRIED_ROWS, _COMPARED_ROWS = 256, 20_000
_TRIED_APART, _ROWS_EACH = 8, 4
_FEW_LEVELS, _MANY_LEVELS = 8, 50
_LONG_NUMBER = 100_000
_SPELLING_ROWS, _MOST_TRIED = 64, 32
# "a" and "A" may well be two codes.
_LONGEST_CODE = 2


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


class Arrival(NamedTuple):
    """An encoder's levels for one of its columns, and the cells that reached it there."""

    levels: tuple[Any, ...]
    cells: NDArray[Any]


def identifying_columns(frame: pd.DataFrame) -> list[Any]:
    """The columns that look like names, free text or account numbers."""
    names = [label for label in frame if is_identifier_name(str(label))]
    return [label for label in frame if label in names or _looks_identifying(frame[label])]


def _looks_identifying(column: "pd.Series[Any]") -> bool:
    if column.dtype.kind in "fbmM":
        return False
    if column.dtype.kind in "iu":
        return bool(column.nunique() > _FEW_LEVELS and column.min() >= _LONG_NUMBER)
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
    """The `suspects` whose cells a model never touches, and that it answers the same without.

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
        # Most columns show among their own values that they are read, and then get no other.
        moved = tried(with_column_of(take_rows_as_they_are(frame, [*few[1:], few[0]]), label, rows))
        if not is_usual(moved):
            return False
        if not isinstance(rows, pd.DataFrame):
            # Other libraries hold no Python objects, so the model must do without the column.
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
    unread = [*discarded, *filter(is_untouched, suspects)]
    if not unread:
        return []
    rows = take_rows_as_they_are(frame, positions)
    whole = tried(take_rows_as_they_are(frame, positions))
    if does_without(unread):
        return unread
    # One column that must not be missing is no reason to keep the others.
    found: list[Any] = []
    for label in unread:
        if does_without([*found, label]):
            found.append(label)
    return found


def _without_plain_effect(
    answer: Callable[[Table], Tensor], rows: pd.DataFrame, usual: Tensor, suspects: Sequence[Any]
) -> Sequence[Any]:
    """A call for each column is slow, so one call first changes each in a few rows of its own."""
    owner = np.repeat(np.arange(len(suspects)), _ROWS_EACH)
    chosen = np.arange(len(owner)) % len(rows)
    other = (chosen + len(rows) // 2) % len(rows)
    turns = {label: j for j, label in enumerate(suspects)}
    changed = {}
    for label, column in rows.items():
        sources = np.where(owner == turns.get(label, -1), other, chosen)
        changed[label] = column.iloc[sources].reset_index(drop=True)
    answers = try_on(answer, pd.DataFrame(changed))
    if answers is None or len(answers) != len(chosen) or not usual.ndim:
        return suspects
    pairs = zip(suspects, usual[chosen].split(_ROWS_EACH), answers.split(_ROWS_EACH), strict=True)
    return [label for label, before, after in pairs if not disagreement(before, after, usual)]


def tells_zero_from_absent(answer: Callable[[Table], Tensor], data: Table) -> bool:
    """Whether a model answers otherwise if a sparse matrix leaves its stored zeros out."""
    if not sparse.issparse(data) or data.ndim != 2:
        return False
    stored = data.tocoo()
    positions = np.unique(stored.row[stored.data == 0])[:_COMPARED_ROWS].tolist()
    if not positions:
        return False
    rows = take_rows_as_they_are(data, positions)
    without = rows.tocsr(copy=True)
    without.eliminate_zeros()
    return not _is_same(try_on(answer, rows), try_on(answer, without.asformat(rows.format)))


def takes_other_names(
    answer: Callable[[Table], Tensor], whole: Table, cut: Table, unread: Sequence[int]
) -> bool:
    """Whether a model also does without its `unread` columns' names, which no bundle then has."""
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


def levels_behind_steps(
    arrivals_of: Callable[[pd.DataFrame], Sequence[Arrival]],
    frame: pd.DataFrame,
    settled: Collection[int],
) -> dict[int, list[Vocabulary]]:
    """By position, the levels that encoders know behind steps that cannot be followed.

    Each text column takes all of its values in a block of otherwise equal rows. What then arrives
    at an encoder shows which column it reads, and which values it knows, whatever the steps make of
    them.

    Args:
        arrivals_of: Runs the steps on rows like the frame's.
        settled: The positions of the columns whose levels are known already.
    """
    blocks, texts = {}, set(text_columns(frame))
    for j, (label, column) in enumerate(frame.items()):
        if label in texts and j not in settled:
            firsts = np.flatnonzero(column.notna() & ~column.duplicated())
            if 0 < len(firsts) <= MAX_LEVELS:
                blocks[j] = firsts
    if not blocks:
        return {}
    owner = np.repeat(list(blocks), list(map(len, blocks.values())))
    sources = np.concatenate(list(blocks.values()))
    probe = frame.iloc[np.zeros(len(owner), int)].reset_index(drop=True)
    for j, firsts in blocks.items():
        probe.isetitem(j, frame.iloc[np.where(owner == j, sources, firsts[0]), j].array)
    arrivals = [one for one in arrivals_of(probe.copy()) if len(one.cells) == len(probe)]
    known = {}
    for j in blocks:
        cells, in_block = probe.iloc[:, j].to_numpy(object), owner == j
        given = pd.Series(cells, dtype=object)
        copies = [one for one in arrivals if pd.Series(one.cells, dtype=object).equals(given)]
        readers = copies or [one for one in arrivals if _follows_alone(one.cells, in_block)]
        levels = [level for reader in readers for level in _levels_of(reader, cells, in_block)]
        if levels:
            known[j] = [Vocabulary(tuple(dict.fromkeys(levels)))]
    return known


def _follows_alone(arrived: NDArray[Any], in_block: NDArray[np.bool_]) -> bool:
    """Whether a column changes in one block of rows, and in no other."""
    codes = pd.factorize(arrived)[0]
    return len(set(codes[in_block])) > 1 and len(set(codes[~in_block])) <= 1


def _levels_of(arrival: Arrival, cells: NDArray[Any], in_block: NDArray[np.bool_]) -> list[Any]:
    """The values that arrive as known levels, and if values get through, the encoder's others."""
    arrived = pd.Series(arrival.cells[in_block], dtype=object)
    pairs = list(zip(cells[in_block], arrived, strict=True))
    takes_missing = any(pd.isna(level) for level in arrival.levels)
    is_known = np.where(arrived.isna(), takes_missing, arrived.isin(arrival.levels))
    # Where a step tidies the spellings, one stands for all, or another would be ambiguous.
    spellings: dict[Any, list[Any]] = {}
    for (value, level), known in zip(pairs, is_known, strict=True):
        if known and not Spellings(spellings.get(level, ())).matches(value):
            spellings.setdefault(level, []).append(value)
    levels = [value for alike in spellings.values() for value in alike]
    if any(not pd.isna(level) and value == level for value, level in pairs):
        levels += [
            level for level in arrival.levels if not pd.isna(level) and level not in spellings
        ]
    return levels


def levels_by_trial(
    answer: Callable[[Table], Tensor], data: Table, settled: Collection[int] = ()
) -> dict[int, list[Vocabulary]]:
    """By position, the levels of each column with spellings of which the model knows only one.

    It does not know a spelling that it answers just as it does a made-up value.
    """
    frame, known = as_frame(data), {}
    texts = set(text_columns(frame))
    for j, (label, column) in enumerate(frame.items()):
        values = _distinct(column) if label in texts and j not in settled else []
        groups = Spellings(values).groups() if len(values) <= MAX_LEVELS else []
        groups = [group for group in groups if len(group[0].strip()) > _LONGEST_CODE]
        if not groups:
            continue
        positions = range(0, len(frame), -(-len(frame) // _SPELLING_ROWS))
        filled = partial(_filled, take_rows_as_they_are(data, list(positions)), label)
        on_unseen = try_on(answer, filled("?" * (1 + max(len(str(value)) for value in values))))
        misspelt = set[str]()
        for group in groups[:_MOST_TRIED]:
            unknown = [text for text in group if _is_same(try_on(answer, filled(text)), on_unseen)]
            if len(unknown) == len(group) - 1:
                misspelt.update(unknown)
        if misspelt:
            known[j] = [Vocabulary(tuple(value for value in values if value not in misspelt))]
    return known


def _distinct(column: "pd.Series[Any]") -> list[Any]:
    try:
        return list(
            column.cat.categories if column.dtype == "category" else column.dropna().unique()
        )
    except TypeError:
        # Lists and records, which are refused later.
        return []


def _is_same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else not disagreement(first, second)


def _filled(rows: Table, label: Any, text: str) -> Table:
    """A copy of `rows` with one text all down a column."""
    if not isinstance(rows, pd.DataFrame):
        return nw.from_native(rows).with_columns(nw.lit(text).alias(label)).to_native()
    changed, dtype = rows.copy(), rows[label].dtype
    if isinstance(dtype, pd.CategoricalDtype) and text not in dtype.categories:
        dtype = pd.CategoricalDtype([*dtype.categories, text], dtype.ordered)
    changed[label] = pd.Series(text, rows.index, dtype)
    return changed
