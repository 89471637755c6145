"""Patterns that a table keeps without exception, written as rules."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.features import Feature
from xai_torch.rules.language import name_text, value_literal

_MOST_LEVELS, _FEW_NUMBERS, _MOST_LISTED = 100, 12, 8
_COMMON = 0.05
# Beyond this, float64 does not add whole numbers exactly.
_EXACT = 2**52

Cells = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Pattern(NamedTuple):
    """`support` counts the rows that it speaks of, and `chance` is that of one of them keeping it by luck."""

    text: str
    support: int
    chance: float


class Column:
    def __init__(self, feature: Feature, cells: Cells) -> None:
        self.feature, self.name, self.cells = feature, name_text(feature.name), cells
        self.is_gap = np.isnan(cells)
        self.ordered = np.sort(cells[~self.is_gap])
        self.distinct, self.counts = np.unique(self.ordered, return_counts=True)
        self.is_number = feature.levels is None
        most = _FEW_NUMBERS if self.is_number else _MOST_LEVELS
        self.has_few = len(self.distinct) <= most and not feature.clock

    def literal(self, code: float) -> str:
        value = self.feature.decode(float(code))
        return value_literal(np.float32(value) if self.feature.float32 else value)

    def premises(self) -> Iterator[tuple[str, Flags]]:
        if self.is_gap.any():
            yield f"{self.name} is missing", self.is_gap
        if self.has_few:
            yield from (
                (f"{self.name} == {self.literal(code)}", self.cells == code)
                for code in self.distinct
            )
        elif (
            self.is_number
            and not self.feature.clock
            and self.counts[0] >= _COMMON * len(self.cells)
        ):
            # An amount that is often none at all.
            least = self.distinct[0]
            yield f"{self.name} == {self.literal(least)}", self.cells == least
            yield f"{self.name} > {self.literal(least)}", self.cells > least

    def conclusions(self, chosen: Flags, surprise: float) -> Iterator[Pattern]:
        """What the chosen rows have in common. A level is ruled out only if its absence is a `surprise` in itself."""
        cells, gaps = self.cells[chosen & ~self.is_gap], float(self.is_gap.mean())
        if len(cells) == chosen.sum():
            yield Pattern(f"{self.name} is not missing", len(cells), 1 - gaps)
        if not len(cells):
            yield Pattern(f"{self.name} is missing", int(chosen.sum()), gaps)
        elif not self.feature.clock:
            yield from (
                Pattern(text, len(cells), chance) for text, chance in self._limits(cells, surprise)
            )

    def _limits(self, cells: Cells, surprise: float) -> Iterator[tuple[str, float]]:
        least, greatest, shares = cells.min(), cells.max(), self.counts / len(self.ordered)
        if least == greatest:
            yield f"{self.name} == {self.literal(least)}", shares[self.distinct == least].sum()
        elif self.is_number:
            yield f"{self.name} >= {self.literal(least)}", shares[self.distinct >= least].sum()
            yield (
                f"{self.name} <= {self.literal(greatest)}",
                shares[self.distinct <= greatest].sum(),
            )
        elif self.has_few:
            is_out = ~np.isin(self.distinct, cells) & (-len(cells) * np.log1p(-shares) > surprise)
            lists_out = 2 * is_out.sum() <= len(is_out)
            if 0 < len(codes := self.distinct[is_out == lists_out]) <= _MOST_LISTED:
                levels = ", ".join(map(self.literal, codes))
                test = (
                    f"!= {levels}"
                    if len(codes) == 1
                    else f"{'not ' * bool(lists_out)}in ({levels})"
                )
                yield f"{self.name} {test}", shares[~is_out].sum()


def patterns(features: Sequence[Feature], rows: Cells, luck: float) -> list[Pattern]:
    """So rare among independent columns that a whole table of them has one with a chance of about `luck`."""
    every = (Column(feature, cells) for feature, cells in zip(features, rows.T.copy(), strict=True))
    columns = [column for column in every if len(column.distinct) + column.is_gap.any() > 1]
    premises = sum(1 for column in columns for _ in column.premises())
    # A bound is the most extreme of a group's rows, so it has as many tries as there are rows.
    surprise = math.log(max(1, (premises + len(columns)) * len(columns)) * len(rows) / luck)
    found = [*_sums(columns), *_orders(columns), *_implications(columns, surprise)]
    rare = (own for own in found if own.support and own.chance < math.exp(-surprise / own.support))
    # A rule is one line.
    return [own for own in rare if len(own.text.splitlines()) == 1]


def _implications(columns: list[Column], surprise: float) -> Iterator[Pattern]:
    for column in columns:
        for premise, chosen in column.premises():
            for other in (other for other in columns if other is not column):
                yield from (
                    own._replace(text=f"{premise} -> {own.text}")
                    for own in other.conclusions(chosen, surprise)
                )


def _orders(columns: list[Column]) -> Iterator[Pattern]:
    numbers = [column for column in columns if column.is_number and len(column.ordered)]
    for place, low in enumerate(numbers):
        for high in numbers[:place] + numbers[place + 1 :]:
            if low.feature.clock != high.feature.clock or (low.cells > high.cells).any():
                continue
            below, up_to = (
                np.searchsorted(low.ordered, high.ordered, side) for side in ("left", "right")
            )
            support, pairs = (
                int((low.cells <= high.cells).sum()),
                len(low.ordered) * len(high.ordered),
            )
            if (low.cells < high.cells).any():
                yield Pattern(f"{low.name} <= {high.name}", support, up_to.sum() / pairs)
            elif numbers.index(high) > place:
                yield Pattern(f"{low.name} == {high.name}", support, (up_to - below).sum() / pairs)


def _sums(columns: list[Column]) -> Iterator[Pattern]:
    """A hash that is linear in the cells finds them without trying every triple."""
    whole = [
        own
        for own in columns
        if own.is_number and own.feature.whole and not (own.feature.clock or own.is_gap.any())
        if abs(own.cells).max() < _EXACT
    ]
    random = np.random.default_rng(0)
    weights = random.integers(2**63, size=len(whole[0].cells) if whole else 0)
    hashes = [int(own.cells.astype(np.int64) @ weights) % 2**64 for own in whole]
    by_hash = dict(zip(hashes, whole, strict=True))
    for (one, first), (other, second) in combinations_with_replacement(
        zip(whole, hashes, strict=True), 2
    ):
        total = by_hash.get((first + second) % 2**64)
        if total and (one.cells + other.cells == total.cells).all():
            chance = (
                one.cells + random.permutation(other.cells) == random.permutation(total.cells)
            ).mean()
            yield Pattern(f"{one.name} + {other.name} == {total.name}", len(weights), chance)
