"""Two columns of few values together determine a third, as neither does alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from xai_torch.devices import to_device
from xai_torch.rules.tie import (
    MAX_EXCEPTIONS,
    Column,
    Flags,
    Indices,
    Tie,
    is_beyond_luck,
    surprise_needed,
)
from xai_torch.rules.tie_limits import States

_MAX_VALUES, _MAX_COLUMNS, _SCREENED_ROWS = 31, 30, 2000
# A pair of values with fewer rows than this says nothing of the third.
_MIN_ROWS = 3


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Triple(Tie):
    """The last feature follows from the first two.

    Attributes:
        forbidden, seen: For each state of each feature, whether no row has them, or some do.
        alone: The share of rows that the better of the two would get wrong alone.
    """

    states: tuple[States, ...]
    forbidden: Flags
    seen: Flags
    alone: float

    def holds(self, rows: Tensor) -> Tensor:
        return ~to_device(self.forbidden, rows)[self._states_of(rows)]

    def _states_of(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.states[k].of(rows[..., j]) for k, j in enumerate(self.features))

    def _proposed(self, rows: Tensor, j: int) -> Tensor:
        side = self.features.index(j)
        others = tuple(one for k, one in enumerate(self._states_of(rows)) if k != side)
        options, present = to_device(self.states[side].values, rows), rows[..., j]
        fits = to_device(np.moveaxis(self.seen, side, -1), rows)[others][..., : len(options)]
        nearest = torch.where(fits, (options - present[..., None]).abs(), torch.inf).argmin(-1)
        return torch.where(self.holds(rows) | ~fits.any(-1), present, options[nearest])


def find_triples(columns: list[Column]) -> Iterator[Triple]:
    few = [one for one in columns if 1 < len(one.distinct) <= _MAX_VALUES]
    few = sorted(few, key=lambda one: len(one.distinct))[:_MAX_COLUMNS]
    if len(few) < 3:
        return
    surprise = surprise_needed(len(few) ** 3)
    # A missing value has the code 0 here.
    codes = np.stack([one.codes[:_SCREENED_ROWS] + 1 for one in few], 1)
    alone = [_strays(key, codes) for key in codes.T]
    for a, b in combinations(range(len(few)), 2):
        keys = (codes[:, a] * (len(few[b].distinct) + 1) + codes[:, b]) * (codes[:, [a, b]].all(1))
        is_better = 5 * _strays(keys, codes) < np.minimum(alone[a], alone[b])
        for c in np.flatnonzero(is_better):
            tie = _fit((few[a], few[b], few[c]), surprise)
            if tie is not None:
                yield tie


def _strays(keys: Indices, codes: Indices) -> Indices:
    """For each column, the rows that lack the most common value of their key."""
    shape = keys.max() + 1, codes.shape[1], codes.max() + 2
    places = (keys[:, None] * shape[1] + np.arange(shape[1])) * shape[2] + codes
    counts = np.bincount(places.ravel(), minlength=np.prod(shape)).reshape(shape)[1:, :, 1:]
    return np.asarray((counts.sum(2) - counts.max(2)).sum(0))


def _fit(columns: tuple[Column, Column, Column], surprise: float) -> Triple | None:
    codes = np.stack([one.codes for one in columns])
    counts = np.zeros([len(one.distinct) + 2 for one in columns], int)
    np.add.at(counts, tuple(codes[:, (codes >= 0).all(0)]), 1)
    sizes, count = counts.sum(2), max(counts.sum(), 1)
    broken = (sizes - counts.max(2)).sum()
    # The first row with each pair agrees with itself, so it shows nothing.
    repeats = count - np.count_nonzero(sizes)
    alone = min(count - counts.sum(k).max(1).sum() for k in range(2))
    if broken > MAX_EXCEPTIONS * repeats or repeats < count / 2:
        return None
    if not is_beyond_luck(broken, alone * repeats / count, surprise):
        return None
    seen = (np.arange(counts.shape[2]) == counts.argmax(2)[..., None]) & (counts >= _MIN_ROWS)
    never_meet = is_beyond_luck(sizes, np.outer(sizes.sum(1), sizes.sum(0) / count), surprise)
    forbidden = ((seen.any(2) | (never_meet & (sizes == 0)))[..., None]) & ~seen
    forbidden[..., -2:] = False
    first, second, third = columns
    return Triple(
        features=tuple(one.position for one in columns),
        kind="determines",
        text=f"{first.name} and {second.name} together determine {third.name}",
        determined=(third.position,),
        states=tuple(States(one.distinct, one.distinct, one.is_number) for one in columns),
        forbidden=forbidden,
        seen=seen,
        alone=alone / count,
    )
