"""The columns of a table that is aligned with spaces, whose cells may hold spaces too."""

import io
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.errors import InputError

Span = tuple[int, int]
Ink = NDArray[np.bool_]
"""`[lines, places]` where a line has a character. The header is first."""


def aligned_cells(lines: list[str], least: int, path: Path) -> list[list[str]] | None:
    """Each line's cells; None unless the lines are aligned.

    Args:
        least: So many columns show that they are, as most lines have that many words.
    """
    lines = [line.expandtabs().rstrip() for line in lines]
    filled = [line for line in lines if line]
    characters = np.array(filled).view(np.uint32).reshape(len(filled), -1)
    ink = (characters != 0) & (characters != ord(" "))
    # A short title lies within one column.
    counts = sum(_has_text(ink, piece).astype(int) for piece in _pieces(ink))
    first = int(np.argmax(np.greater(counts, 1)))
    ink, filled = ink[first:], filled[first:]
    spans = _joined(ink, _pieces(ink), keeps_first=True)
    # A column that is aligned to the left is the mirror image.
    width = ink.shape[1]
    spans = _mirrored(_joined(ink[:, ::-1], _mirrored(spans, width), keeps_first=False), width)
    named = [span for span in spans if ink[0, slice(*span)].any()]
    is_aligned = (
        len(spans) >= least
        or len(named) == len(filled[0].split())
        or all(_is_flush_right(ink, span) for span in named)
    )
    if len(spans) < 2 or not is_aligned:
        return None
    for left, right in pairwise(spans):
        _require_apart(ink, filled, left, right, path)
    options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False}
    # A title may start to the left of the first column.
    text, colspecs = io.StringIO("\n".join(lines)), [(0, spans[0][1]), *spans[1:]]
    frame = pd.read_fwf(text, colspecs=colspecs, header=None, dtype=str, **options)
    cells: list[list[str]] = frame.fillna("").to_numpy().tolist()
    return cells


def _pieces(ink: Ink) -> list[Span]:
    """What lies between the places that are blank in all lines."""
    edges = np.flatnonzero(np.diff(ink.any(0), prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _has_text(ink: Ink, span: Span) -> NDArray[np.bool_]:
    return np.asarray(ink[:, slice(*span)].any(1))


def _mirrored(spans: list[Span], width: int) -> list[Span]:
    return [(width - stop, width - start) for start, stop in reversed(spans)]


def _joined(ink: Ink, pieces: list[Span], keeps_first: bool) -> list[Span]:
    """With the first words of long cells, and of long names, back in their right-aligned column.

    Args:
        keeps_first: Whether a first piece that lacks only a name holds the names of the rows.
    """
    spans = pieces[-1:]
    for piece in reversed(pieces[:-1]):
        has_text = _has_text(ink, piece)
        is_column = has_text[0] and has_text[1:].any()
        is_index = keeps_first and piece == pieces[0] and has_text[1:].all()
        if not (is_column or is_index) and _runs_on(ink, piece, spans[0]):
            spans[0] = piece[0], spans[0][1]
        else:
            spans.insert(0, piece)
    return spans


def _runs_on(ink: Ink, left: Span, right: Span) -> bool:
    """Whether all text in one span is a single space away from right-aligned text in the next."""
    has_text = _has_text(ink, left)
    adjoins = ink[has_text, left[1] - 1] & ink[has_text, right[0]]
    return right[0] == left[1] + 1 and bool(adjoins.all()) and _is_flush_right(ink, right)


def _is_flush_right(ink: Ink, span: Span) -> bool:
    return bool((ink[:, span[1] - 1] == _has_text(ink, span)).all())


def _require_apart(ink: Ink, lines: list[str], left: Span, right: Span, path: Path) -> None:
    """`home town` above `New York` and `Rome` may be two columns, of which one has a blank."""
    has_text = _has_text(ink, left)
    if has_text.all() or not has_text[0] or not _runs_on(ink, left, right):
        return
    if any(character.isalpha() for line in lines[1:] for character in line[slice(*left)]):
        raise InputError(
            f"Cannot tell whether {lines[0][left[0] : right[1]].strip()!r} is one column of {path} "
            "or two. Put two spaces between all columns, or save the table with commas or tabs."
        )
