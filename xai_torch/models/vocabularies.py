"""The levels that a model knows, where no encoder reads a column directly."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.conversion import take_rows_as_they_are
from xai_torch.data.features import MAX_LEVELS, Vocabulary
from xai_torch.data.frames import as_frame
from xai_torch.data.layouts import Table
from xai_torch.data.levels import Spellings
from xai_torch.models.probes import disagreement
from xai_torch.models.unread import text_columns, try_on

if TYPE_CHECKING:
    from xai_torch.models.lowering.steps import Arrival

_TRIED_ROWS, _MOST_TRIED = 64, 32
# "a" and "A" may well be two codes.
_LONGEST_CODE = 2


def levels_behind_steps(
    arrivals_of: Callable[[pd.DataFrame], Sequence["Arrival"]],
    frame: pd.DataFrame,
    settled: Collection[int],
) -> dict[int, list[Vocabulary]]:
    """By position, the levels that encoders know behind steps that cannot be followed, such as the user's own.

    Each text column takes all of its values in a block of otherwise equal rows. What then arrives at an encoder shows
    which column it reads, and which values it knows, whatever the steps make of them.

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
    owner = np.repeat(list(blocks), [len(own) for own in blocks.values()])
    sources = np.concatenate(list(blocks.values()))
    probe = frame.iloc[np.zeros(len(owner), int)].reset_index(drop=True)
    for j, firsts in blocks.items():
        probe.isetitem(j, frame.iloc[np.where(owner == j, sources, firsts[0]), j].array)
    arrivals = [own for own in arrivals_of(probe.copy()) if len(own.cells) == len(probe)]
    known = {}
    for j in blocks:
        cells, is_own = probe.iloc[:, j].to_numpy(object), owner == j
        copies = [
            own
            for own in arrivals
            if pd.Series(own.cells, dtype=object).equals(pd.Series(cells, dtype=object))
        ]
        readers = copies or [own for own in arrivals if _follows_alone(own.cells, is_own)]
        if levels := [level for own in readers for level in _levels_of(own, cells, is_own)]:
            known[j] = [Vocabulary(tuple(dict.fromkeys(levels)))]
    return known


def _follows_alone(arrived: NDArray[Any], is_own: NDArray[np.bool_]) -> bool:
    """Whether a column changes in one block of rows, and in no other."""
    codes = pd.factorize(arrived)[0]
    return len(set(codes[is_own])) > 1 and len(set(codes[~is_own])) <= 1


def _levels_of(arrival: "Arrival", cells: NDArray[Any], is_own: NDArray[np.bool_]) -> list[Any]:
    """The values that arrive as known levels, and the encoder's other levels if the steps let values through."""
    arrived = pd.Series(arrival.cells[is_own], dtype=object)
    pairs = list(zip(cells[is_own], arrived, strict=True))
    takes_gaps = any(pd.isna(level) for level in arrival.levels)
    is_known = np.where(arrived.isna(), takes_gaps, arrived.isin(arrival.levels))
    # Where a step tidies the spellings, one stands for all, or a further one would be ambiguous.
    spellings: dict[Any, list[Any]] = {}
    for (value, level), known in zip(pairs, is_known, strict=True):
        if known and not Spellings(alike := spellings.setdefault(level, [])).matches(value):
            alike.append(value)
    levels = [value for alike in spellings.values() for value in alike]
    if any(not pd.isna(level) and value == level for value, level in pairs):
        levels += [
            level for level in arrival.levels if not pd.isna(level) and level not in spellings
        ]
    return levels


def levels_by_trial(
    answer: Callable[[Table], Tensor], data: Table, settled: Collection[int] = ()
) -> dict[int, list[Vocabulary]]:
    """By position, the levels of each column that spells one of them in several ways, of which the model knows one.

    It does not know a spelling that it answers just as it does a made-up value.
    """
    frame, known = as_frame(data), {}
    texts = set(text_columns(frame))
    for j, (label, column) in enumerate(frame.items()):
        if label not in texts or j in settled or len(values := _distinct(column)) > MAX_LEVELS:
            continue
        groups = [
            group for group in Spellings(values).groups() if len(group[0].strip()) > _LONGEST_CODE
        ]
        if not groups:
            continue
        rows = take_rows_as_they_are(
            data, list(range(0, len(frame), -(-len(frame) // _TRIED_ROWS)))
        )
        stranger = try_on(
            answer, _filled(rows, label, "?" * (1 + max(len(str(value)) for value in values)))
        )
        misspelt = set[str]()
        for group in groups[:_MOST_TRIED]:
            unknown = [
                text
                for text in group
                if _is_same(try_on(answer, _filled(rows, label, text)), stranger)
            ]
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
