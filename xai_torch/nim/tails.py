"""More rows in the tails of numbers, where a smooth model extrapolates and the data is thin.

A few rows there hold much of the error, and a table would follow each of them. The further rows
share the weight of those few, and all their values are the data's own. It is host work.
"""

from collections.abc import Sequence, Set

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

Numbers = NDArray[np.float64]
End = tuple[int, int]
"""A feature, and 0 for its lower tail or 1 for its upper."""

# Errors are measured in this share of a column at either end, and rows are added in the second.
_MEASURED, _FILLED = 1 / 200, 1 / 16
# Once one tail has so many times the mean squared error, all that have the second are filled.
_ALARMING_RATIO, _FILLED_RATIO = 3.5, 2
# A tail is long if its measured part covers this share of the range.
_LONG = 1 / 3
_LEAST_ERROR = 1e-4
_TAILS_A_ROW = 1.5
_LEAST_OWN_SHARE = 0.25
# Standard deviations: of a step in a rank's log-odds, and of a factor on all those of a row.
_STEP, _STRETCH = 0.3, 0.15


class Tails:
    """The ends of the `numbers` among the columns of `[rows, features]` data."""

    def __init__(self, data: Numbers, numbers: Sequence[int]) -> None:
        self._data = data
        columns = {j: np.sort(data[~np.isnan(data[:, j]), j]) for j in numbers}
        self._ordered = {j: values for j, values in columns.items() if len(values) > 1}
        # The value at which each tail starts, and how far it reaches.
        self._spans: dict[End, tuple[float, float]] = {}
        for j, ordered in self._ordered.items():
            depth = max(int(_MEASURED * len(ordered)), 1)
            for side, values in enumerate([ordered, ordered[::-1]]):
                if values[0] != values[depth]:
                    self._spans[j, side] = values[depth], abs(values[0] - values[depth])

    def long(self) -> set[End]:
        """Those that are long in value. Their knots have few rows each, whatever the model."""
        return {
            (j, side)
            for (j, side), (_, reach) in self._spans.items()
            if reach > _LONG * (self._ordered[j][-1] - self._ordered[j][0])
        }

    def missed(self, rows: Numbers, errors: Numbers) -> set[End]:
        """Those that need many rows, by a fit's squared `errors` over the labels' variance."""
        usual, ratios = max(errors.mean(), _LEAST_ERROR), {}
        for (j, side), (start, _) in self._spans.items():
            inside = errors[rows[:, j] > start if side else rows[:, j] < start]
            ratios[j, side] = inside.sum() / max(len(inside), 1) / usual
        if max(ratios.values(), default=0) <= _ALARMING_RATIO:
            return set()
        return {end for end, ratio in ratios.items() if ratio > _FILLED_RATIO}

    def shuffled(
        self, ends: Set[End], plain: Numbers, count: int, random: np.random.Generator
    ) -> tuple[Numbers, Numbers]:
        """`count` rows, and importance weights for the `plain` shuffled ones and for these."""
        data, features = self._data, sorted({j for j, _ in ends})
        rows = np.take_along_axis(data, random.integers(len(data), size=(count, data.shape[1])), 0)
        chance = min(_TAILS_A_ROW / len(features), 0.5)
        # How much likelier each row is among the new ones than among the plain ones.
        ratios = np.ones(len(plain) + count)
        for j in features:
            pull = self._pull(j, ends, data[:, j])
            moved = np.flatnonzero(random.random(count) < chance)
            rows[moved, j] = random.choice(data[:, j], len(moved), p=pull / pull.sum())
            pulls = self._pull(j, ends, np.concatenate([plain[:, j], rows[:, j]]))
            ratios *= 1 - chance + chance * pulls / pull.mean()
        return rows, 1 / (len(plain) + count * ratios)

    def neighbours(
        self, ends: Set[End], real: Numbers, count: int, random: np.random.Generator
    ) -> tuple[Numbers, Numbers]:
        """Up to `count` rows beside the `real` ones in the tails, and weights for those and these.

        Correlated columns are extreme together, in a corner that shuffled rows hardly weigh.
        """
        pull = np.max([self._pull(j, ends, real[:, j]) for j, _ in ends], 0)
        copies = (count * pull / (pull.sum() or 1)).astype(int)
        parents = np.repeat(np.arange(len(real)), copies)
        rows, stretch = real[parents], random.normal(1, _STRETCH, len(parents))
        for j, ordered in self._ordered.items():
            present = np.flatnonzero(~np.isnan(rows[:, j]))
            ranks = self._ranks(j, rows[present, j])
            # The rank of a value with few others beyond it is itself uncertain.
            beyond = np.minimum(ranks, 1 - ranks) * len(ordered)
            odds = random.normal(stretch[present] * logit(ranks), np.sqrt(_STEP**2 + 1 / beyond))
            rows[present, j] = ordered.take((expit(odds) * len(ordered)).astype(int), mode="clip")
        kept = np.maximum(1 / (1 + copies), _LEAST_OWN_SHARE)
        return rows, np.concatenate([kept, (1 - kept[parents]) / copies[parents]])

    def _ranks(self, feature: int, values: Numbers) -> Numbers:
        """Between 0 and 1. Equal values have the middle of their ranks."""
        ordered = self._ordered[feature]
        middles = (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / 2
        return np.asarray(middles.clip(0.5, len(ordered) - 0.5) / len(ordered))

    def _pull(self, feature: int, ends: Set[End], values: Numbers) -> Numbers:
        """A density on the data that gives each halving of a tail about as many rows."""
        ranks, count = self._ranks(feature, values), len(self._ordered[feature])
        depths = np.min([np.abs(side - ranks) for j, side in ends if j == feature], 0)
        # In a short column the last value is a tail, whatever its share.
        pull = np.maximum(1 / (depths + 1 / count) - 1 / max(_FILLED, 2 / count), 0)
        return np.where(np.isnan(values), 0, pull)
