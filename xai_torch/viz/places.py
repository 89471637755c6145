"""Places along a number's axis that a page may show, since a knot is some row's own value."""

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.levels import MIN_ROWS

Numbers = NDArray[np.float64]
_MOST_RUNS, _DIGITS, _MOST_TICKS = 1000, 16, 100
_LARGEST_SHARE = 0.1


def places_of(values: Numbers, is_whole: bool) -> Numbers:
    """The values that several rows share, and a round number for each run of several others."""
    distinct, counts = np.unique(values, return_counts=True)
    is_common = counts >= MIN_ROWS
    rare = np.repeat(distinct[~is_common], counts[~is_common])
    count = min(len(rare) // MIN_ROWS, _MOST_RUNS)
    if not count:
        return distinct[is_common]
    starts = np.arange(count + 1) * len(rare) // count
    low, high = rare[starts[:-1]], rare[starts[1:] - 1]
    # An outlier would show in the mean of a run, and its median is a row's own value.
    middle = (starts[:-1] + starts[1:]) // 2
    centres = (rare[middle - 1] + rare[middle]) / 2
    centres = np.where((low < centres) & (centres < high), centres, (low + high) / 2)
    places = centres.copy()
    first = -int(np.log10(np.abs(rare).max()))
    # The fewest digits that stay inside the run come last.
    for digits in reversed(range(first, first + _DIGITS)):
        rounded = centres.round(digits)
        places = np.where((low < rounded) & (rounded < high), rounded, places)
    return np.union1d(distinct[is_common], places.round() if is_whole else places)


def ticks(low: float, high: float) -> Numbers:
    """Evenly spaced round numbers, such as a reader types. They say nothing of any row."""
    digits = int(np.floor(np.log10(_MOST_TICKS / (high - low or 1))))
    return np.unique(np.linspace(low, high, 2 * _MOST_TICKS).round(digits))


def spread_nodes(mass: Numbers, shares: Numbers) -> NDArray[np.intp]:
    """The nodes at these quantiles, where no node counts for over a tenth of all.

    Plain quantiles of a column that is mostly 0 would all be 0.
    """
    falling = np.sort(mass)[::-1]
    rest = falling[::-1].cumsum()[::-1]
    # With the k heaviest held to the cap, the rest make up the remaining share.
    k = np.arange(min(int(np.count_nonzero(mass)), round(1 / _LARGEST_SHARE)))
    cap = np.min(rest[k] / (1 / _LARGEST_SHARE - k), initial=np.inf)
    ranks = np.minimum(mass, cap).cumsum()
    return np.asarray(ranks.searchsorted(shares * ranks[-1]).clip(max=len(mass) - 1))


def around(knots: Numbers, places: Numbers) -> Numbers:
    """The places next to each knot, on both sides, so that a step stays as steep as it can."""
    sides = np.r_[places.searchsorted(knots, "right") - 1, places.searchsorted(knots)]
    return np.unique(places[sides.clip(0, len(places) - 1)])


def nearest(knots: Numbers, places: Numbers) -> Numbers:
    """Each knot's nearest place."""
    return places[((places[:-1] + places[1:]) / 2).searchsorted(knots)]


def resampled(table: Numbers, axis: int, knots: Numbers, at: Numbers) -> Numbers:
    """A table that is linear between its `knots`, `at` others. The missing value stays last."""
    positions = np.r_[np.interp(at, knots, np.arange(len(knots))), len(knots)]
    table = np.moveaxis(table, axis, -1)
    below, above = table[..., positions.astype(int)], table[..., np.ceil(positions).astype(int)]
    return np.asarray(np.moveaxis(below + (above - below) * (positions % 1), -1, axis))
