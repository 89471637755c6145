"""Sets of cells as bits, for the compiled branch and bound.

A region has some words for each feature. A leaf's side has as many, at an *offset* in a table.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import inlined, lowest_bit

Words = NDArray[np.uint64]
# Unsigned, so that numba does not test each for counting from the end.
Indices = NDArray[np.uint32]
Integers = NDArray[np.int64]
ZERO, ONE = np.uint64(0), np.uint64(1)


class Candidates(NamedTuple):
    """The leaves that a search's region reaches, by tree and then from the greatest gain down.

    Attributes:
        words, bits: As in `Boxes`.
        flags: `[leaves]` the `flag` of each feature in which a leaf cuts the region.
        start: `[leaves + 1]` where each leaf's *entries* begin, one for each such side.
        feature, offset: `[entries]`.
        only_miss: `[leaves]` room for the one entry that shuts a point out.
    """

    words: Indices
    bits: Words
    tree: Indices
    gain: Integers
    flags: Words
    start: Indices
    feature: Indices
    offset: Indices
    only_miss: Integers


def new_candidates(words: Indices, bits: Words, leaves: int, entries: int) -> Candidates:
    return Candidates(
        words,
        bits,
        np.empty(leaves, np.uint32),
        np.empty(leaves, np.int64),
        np.empty(leaves, np.uint64),
        np.empty(leaves + 1, np.uint32),
        np.empty(entries + 1, np.uint32),
        np.empty(entries + 1, np.uint32),
        np.empty(leaves, np.int64),
    )


@inlined
def flag(feature: Any) -> np.uint64:
    """A feature's bit in one word. Features that share one only cost a needless test."""
    return ONE << np.uint64(feature & 63)


@inlined
def has(words: Words, cell: Any, offset: Any) -> bool:
    return bool(words[np.uint32((cell >> 6) + offset)] >> np.uint64(cell & 63) & ONE)


@inlined
def parts(leaves: Candidates, region: Words, feature: Any, offset: Any) -> tuple[bool, bool]:
    """Whether the region has a cell inside a side, and whether it has one outside."""
    inside = outside = ZERO
    word, end = leaves.words[feature], leaves.words[np.uint32(feature + 1)]
    # Most features have one word, for which a `for` loop would test its range and be unrolled.
    while True:
        side = leaves.bits[np.uint32(word + offset)]
        inside, outside = inside | region[word] & side, outside | region[word] & ~side
        word = np.uint32(word + 1)
        if word == end:
            return bool(inside), bool(outside)


@inlined
def cut(leaves: Candidates, region: Words, entry: Any, inside: bool) -> None:
    """Keep the region's cells inside, or outside, a side."""
    feature, flip = leaves.feature[entry], ZERO if inside else ~ZERO
    for word in range(leaves.words[feature], leaves.words[feature + 1]):
        region[word] &= leaves.bits[np.uint32(word + leaves.offset[entry])] ^ flip


@inlined
def next_cell(region: Words, cell: Any, end: Any) -> int:
    """The region's first cell from `cell` on, or else the first of the word `end`."""
    word = np.uint32(cell >> 6)
    cells = region[word] & (~ZERO << np.uint64(cell & 63))
    while not cells:
        word = np.uint32(word + 1)
        if word == end:
            return int(64 * np.int64(end))
        cells = region[word]
    return int(64 * np.int64(word) + lowest_bit(cells))


@inlined
def remove(region: Words, first: Any, end: Any) -> None:
    """Take the cells from `first` to before `end` out of the region."""
    for word in range(first >> 6, (end + 63) >> 6):
        low, high = max(first - 64 * word, 0), min(end - 64 * word, 64)
        region[word] &= ~(~ZERO >> np.uint64(64 - high + low) << np.uint64(low))
