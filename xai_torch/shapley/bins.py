"""Each feature's values in a few bins, so that a rare level, a missing value or a tail is a bin of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.features import Feature

_BODY_BINS = 8
# Each bin of a tail holds this many times fewer rows than the one before it, down to a single row.
_TAIL_RATIO = 3
_MOST_NUMBERS, _MOST_LEVELS = 32, 256


@dataclass(frozen=True)
class Bins:
    """The bins of one column.

    Attributes:
        of_row: `[rows]` each row's bin.
        shares: `[bins]` of the rows.
        values: `[bins]` for each bin, a value that one of its rows has.
        numbers: `[rows]` the column itself, if a bin holds several of its numbers.
    """

    of_row: NDArray[np.uint16]
    shares: NDArray[np.float64]
    values: NDArray[np.float64]
    numbers: NDArray[np.float64] | None = None

    @classmethod
    def of(cls, column: NDArray[np.float64], is_category: bool) -> "Bins":
        distinct, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        if len(distinct) <= (_MOST_LEVELS if is_category else _MOST_NUMBERS):
            return cls(places.astype(np.uint16), counts / len(column), distinct)
        labels = _by_frequency(counts) if is_category else _by_rank(distinct, counts)
        labels[np.isnan(distinct)] = -1
        bin_of = np.unique(labels, return_inverse=True)[1]
        sizes = np.bincount(bin_of, counts)
        means = np.bincount(bin_of, counts * np.nan_to_num(distinct)) / sizes
        nearest_first = np.lexsort((np.abs(distinct - means[bin_of]), bin_of))
        typical = nearest_first[np.searchsorted(bin_of[nearest_first], np.arange(len(sizes)))]
        numbers = None if is_category else column
        return cls(
            bin_of[places].astype(np.uint16), sizes / len(column), distinct[typical], numbers
        )

    def interpolated(self, curve: NDArray[np.float64]) -> NDArray[np.float64]:
        """`[rows]` from a curve over the `[bins]`, which is straight between two numbers."""
        if self.numbers is None:
            return curve[self.of_row]
        is_number = ~np.isnan(self.values)
        between = np.interp(self.numbers, self.values[is_number], curve[is_number])
        return np.where(np.isnan(self.numbers), curve[self.of_row], between)


def is_category(feature: Feature) -> bool:
    """Ids count too: a number between two of them means nothing."""
    return feature.levels is not None or feature.seen_only


def rarity(columns: Sequence[Bins], rows: int) -> NDArray[np.float64]:
    """`[rows]` with a mean of 1. It is large for a row with a rare level, or a value far out in a tail."""
    total = np.ones(rows)
    for bins in columns:
        total += (1 / (len(bins.shares) * bins.shares))[bins.of_row]
    return total / (1 + len(columns))


def _by_frequency(counts: NDArray[Any]) -> NDArray[Any]:
    """The commonest levels stand alone, and the others share as many bins again."""
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    alone = _MOST_LEVELS // 2
    return np.where(rank < alone, rank, alone + rank % alone)


def _by_rank(distinct: NDArray[np.float64], counts: NDArray[Any]) -> NDArray[Any]:
    present = counts * ~np.isnan(distinct)
    total = present.sum()
    steps = np.arange(1, np.log(total) / np.log(_TAIL_RATIO))
    tail = (total / _BODY_BINS / _TAIL_RATIO**steps).clip(min=1)
    edges = np.unique([*tail, *np.arange(1, _BODY_BINS) * total / _BODY_BINS, *(total - tail)])
    # By its middle rank, so that a value which many rows share is not joined to its neighbours.
    return np.asarray(np.searchsorted(edges, present.cumsum() - present / 2))
