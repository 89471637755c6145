"""A few values with masses, over which a mean stands for the mean over a whole numeric column."""

from itertools import pairwise

import numpy as np

from xai_torch.calibration.cuts import Numbers
from xai_torch.data.features import Feature

BINS = 12
# Narrower toward the ends, where a model's thresholds are often passed by few rows.
_QUANTILES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
_ATOM_SHARE = 0.05
# In interquartile ranges: how far a tail may pull the mean from that of the quartiles, and how wide the range may be.
_MOST_PULL, _MOST_RANGE = 0.25, 20


def bin_means(feature: Feature, values: Numbers) -> tuple[Numbers, Numbers]:
    """Each bin's mean, and its share of the values. A column of whole numbers gets values that it holds.

    A frequent value has a bin to itself. After cuts at quantiles, the bin with the largest sum of squares is split
    until there are `BINS`. That resolves a tail, and leaves a column of few values exact.
    """
    distinct, counts = np.unique(values, return_counts=True)
    masses = counts / len(values)
    atoms = np.flatnonzero(masses >= _ATOM_SHARE)
    quantiles = np.searchsorted(masses.cumsum(), _QUANTILES) + 1
    edges = np.unique([0, *quantiles, *atoms, *(atoms + 1), len(distinct)]).tolist()
    bins = [slice(*ends) for ends in pairwise(edges)]
    scaled = distinct / (np.abs(distinct).max() or 1.0)

    def mean(numbers: Numbers, part: slice) -> float:
        # Measured from its first value, a bin of one value has exactly that mean.
        return float(
            numbers[part.start]
            + np.average(numbers[part] - numbers[part.start], weights=masses[part])
        )

    def sum_of_squares(part: slice) -> float:
        return float(masses[part] @ (scaled[part] - mean(scaled, part)) ** 2)

    while len(bins) < min(BINS, len(distinct)):
        widest = max((part for part in bins if part.stop - part.start > 1), key=sum_of_squares)
        middle = int(
            np.clip(
                np.searchsorted(distinct, mean(distinct, widest)), widest.start + 1, widest.stop - 1
            )
        )
        place = bins.index(widest)
        bins[place : place + 1] = slice(widest.start, middle), slice(middle, widest.stop)
    means = np.array([mean(distinct, part) for part in bins])
    if feature.whole or feature.seen_only:
        means = np.array([distinct[np.abs(distinct - point).argmin()] for point in means])
    return means, np.array([masses[part].sum() for part in bins])


def quartiles_or_bins(feature: Feature, values: Numbers) -> tuple[Numbers, Numbers]:
    """The three quartiles with equal shares if they stand for the values, and else `bin_means`."""
    if is_irregular(values):
        return bin_means(feature, values)
    return np.quantile(
        values, [0.25, 0.5, 0.75], method="nearest" if feature.whole else "linear"
    ), np.full(3, 1 / 3)


def is_irregular(values: Numbers) -> bool:
    """Whether one value is so frequent that quartiles coincide, or a tail so heavy that they miss it."""
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="nearest")
    spread = quartiles[2] - quartiles[0]
    has_atom = (np.diff(quartiles) == 0).any()
    has_tail = (
        abs(values.mean() - quartiles.mean()) > _MOST_PULL * spread
        or np.ptp(values) > _MOST_RANGE * spread
    )
    return bool(has_atom or has_tail)
