"""`suggest_rules`: patterns that a table keeps without exception, for a person to accept."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from xai_torch.data.features import Feature
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, printable, require_count
from xai_torch.rules.language import MAX_RULES, Rules, name_text, value_literal
from xai_torch.rules.values import ValueRules

MAX_FEATURES, MAX_WORK = 300, 2 * 10**9
_LUCK = 0.01
_MIXED_ROWS = 20_000
_MOST_LEVELS, _FEW_NUMBERS, _MOST_LISTED = 100, 12, 8
_COMMON = 0.05
# Beyond this, float64 does not add whole numbers exactly.
_EXACT = 2**52

Cells = NDArray[np.float64]
Flags = NDArray[np.bool_]


class _Suggestion(NamedTuple):
    rule: str
    support: int
    excludes: float


class Suggestions(Rules):
    """Rules whose text, with each one's support as a comment, can be edited and read again."""

    def __init__(self, found: Sequence[_Suggestion]) -> None:
        super().__init__(list(Rules.parse("\n".join(one.rule for one in found))))
        self._found = found

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the rules.

        Returns:
            A line for each `rule`. `support` counts the rows that it speaks of, and `excludes` is
            the share of rows mixed column by column that break it.
        """
        return pd.DataFrame(self._found, columns=list(_Suggestion._fields))

    def __str__(self) -> str:
        lines = (
            f"{one.rule}  # support {one.support:,}, excludes {one.excludes:.2%}"
            for one in self._found
        )
        return "\n".join(map(printable, lines)) or "# No rule holds by more than luck."

    def __repr__(self) -> str:
        return str(self)


def suggest_rules(
    data: Table, *, most: int = 20, categorical: Sequence[str | int] = ()
) -> Suggestions:
    """Find rules on values that every row of a table obeys, and not by luck.

    They describe this table, not the world, so read them before you pass any as `rules=`.

    Args:
        data: The table.
        most: The most rules to return.
        categorical: Columns of numbers that are categories.

    Returns:
        `Rules` with `to_frame()`. Those that exclude the most come first.

    Example:
        >>> xt.suggest_rules(X.assign(years=X["age"]))
        age == years  # support 200, excludes ...
    """
    require_count("most", most, 1, MAX_RULES)
    schema = Schema.infer(data, categorical=categorical)
    rows = schema.encode(data).cpu()
    n, d = rows.shape
    if d > MAX_FEATURES or n * d * d > MAX_WORK:
        raise InputError(
            f"suggest_rules takes up to {MAX_FEATURES} features, and {MAX_WORK:,} for rows times "
            f"features squared. This table has {n:,} rows and {d:,} features. Pass fewer columns, "
            "or a sample."
        )
    sources = np.random.default_rng(0).integers(n, size=(_MIXED_ROWS, d))
    mixed = rows.gather(0, torch.from_numpy(sources))
    found: list[_Suggestion] = []
    excluded: list[tuple[set[int], torch.Tensor]] = []
    patterns = _patterns(schema.features, rows.numpy())
    for pattern in sorted(patterns, key=lambda one: -one.support * (1 - one.chance)):
        try:
            rule = ValueRules(Rules.parse(pattern.text), schema)
        except InputError:
            # The language has no way to write some levels, such as tuples.
            continue
        broken = is_new = ~rule.obeyed(mixed)
        # A rule read backwards, or a part of an earlier one, adds nothing.
        for features, earlier in excluded:
            is_new = is_new & ~earlier if features >= rule.features else is_new
        if is_new.any() and rule.obeyed(rows).all():
            excluded.append((rule.features, broken))
            found.append(_Suggestion(pattern.text, pattern.support, float(broken.double().mean())))
        if len(found) == most:
            break
    return Suggestions(sorted(found, key=lambda one: -one.excludes))


class _Pattern(NamedTuple):
    """`support` counts the rows that it speaks of, and `chance` is that one keeps it by luck."""

    text: str
    support: int
    chance: float


class _Column:
    def __init__(self, feature: Feature, cells: Cells) -> None:
        self.feature = feature
        self.name = name_text(feature.name)
        self.cells = cells
        self.is_missing = np.isnan(cells)
        self.ordered = np.sort(cells[~self.is_missing])
        self.distinct, self.counts = np.unique(self.ordered, return_counts=True)
        self.is_number = feature.levels is None
        most = _FEW_NUMBERS if self.is_number else _MOST_LEVELS
        self.has_few = len(self.distinct) <= most and not feature.datetime

    def literal(self, code: float) -> str:
        value = self.feature.decode(float(code))
        return value_literal(np.float32(value) if self.feature.float32 else value)

    def premises(self) -> Iterator[tuple[str, Flags]]:
        if self.is_missing.any():
            yield f"{self.name} is missing", self.is_missing
        if self.has_few:
            for code in self.distinct:
                yield f"{self.name} == {self.literal(code)}", self.cells == code
        elif (
            self.is_number
            and not self.feature.datetime
            and self.counts[0] >= _COMMON * len(self.cells)
        ):
            # An amount that is often none at all.
            least = self.distinct[0]
            yield f"{self.name} == {self.literal(least)}", self.cells == least
            yield f"{self.name} > {self.literal(least)}", self.cells > least

    def conclusions(self, chosen: Flags, surprise: float) -> Iterator[_Pattern]:
        """What the chosen rows share. A level is ruled out only if its absence is a `surprise`."""
        cells = self.cells[chosen & ~self.is_missing]
        missing_share = float(self.is_missing.mean())
        if len(cells) == chosen.sum():
            yield _Pattern(f"{self.name} is not missing", len(cells), 1 - missing_share)
        if not len(cells):
            yield _Pattern(f"{self.name} is missing", int(chosen.sum()), missing_share)
        elif not self.feature.datetime:
            for text, chance in self._limits(cells, surprise):
                yield _Pattern(text, len(cells), chance)

    def _limits(self, cells: Cells, surprise: float) -> Iterator[tuple[str, float]]:
        least, greatest = cells.min(), cells.max()
        shares = self.counts / len(self.ordered)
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
            codes = self.distinct[is_out == lists_out]
            if 0 < len(codes) <= _MOST_LISTED:
                levels = ", ".join(map(self.literal, codes))
                operator = "not in" if lists_out else "in"
                test = f"!= {levels}" if len(codes) == 1 else f"{operator} ({levels})"
                yield f"{self.name} {test}", shares[~is_out].sum()


def _patterns(features: Sequence[Feature], rows: Cells) -> list[_Pattern]:
    """So rare that a whole table of independent columns has one with a chance of about `_LUCK`."""
    every = (
        _Column(feature, cells) for feature, cells in zip(features, rows.T.copy(), strict=True)
    )
    columns = [column for column in every if len(column.distinct) + column.is_missing.any() > 1]
    premises = sum(1 for column in columns for _ in column.premises())
    # A bound is the most extreme of a group's rows, so it has as many tries as there are rows.
    surprise = math.log(max(1, (premises + len(columns)) * len(columns)) * len(rows) / _LUCK)
    found = [*_sums(columns), *_orders(columns), *_implications(columns, surprise)]
    rare = (one for one in found if one.support and one.chance < math.exp(-surprise / one.support))
    # A rule is one line.
    return [one for one in rare if len(one.text.splitlines()) == 1]


def _implications(columns: list[_Column], surprise: float) -> Iterator[_Pattern]:
    for column in columns:
        for premise, chosen in column.premises():
            for other in columns:
                if other is not column:
                    for pattern in other.conclusions(chosen, surprise):
                        yield pattern._replace(text=f"{premise} -> {pattern.text}")


def _orders(columns: list[_Column]) -> Iterator[_Pattern]:
    numbers = [column for column in columns if column.is_number and len(column.ordered)]
    for place, low in enumerate(numbers):
        for high in numbers[:place] + numbers[place + 1 :]:
            if low.feature.datetime != high.feature.datetime or (low.cells > high.cells).any():
                continue
            below = np.searchsorted(low.ordered, high.ordered, "left")
            up_to = np.searchsorted(low.ordered, high.ordered, "right")
            support = int((low.cells <= high.cells).sum())
            pairs = len(low.ordered) * len(high.ordered)
            if (low.cells < high.cells).any():
                yield _Pattern(f"{low.name} <= {high.name}", support, up_to.sum() / pairs)
            elif numbers.index(high) > place:
                yield _Pattern(f"{low.name} == {high.name}", support, (up_to - below).sum() / pairs)


def _sums(columns: list[_Column]) -> Iterator[_Pattern]:
    """A hash that is linear in the cells finds them without trying every triple."""
    whole = [
        column
        for column in columns
        if column.is_number and column.feature.whole and not column.feature.datetime
        if not column.is_missing.any() and abs(column.cells).max() < _EXACT
    ]
    random = np.random.default_rng(0)
    weights = random.integers(2**63, size=len(whole[0].cells) if whole else 0)
    hashes = [int(column.cells.astype(np.int64) @ weights) % 2**64 for column in whole]
    by_hash = dict(zip(hashes, whole, strict=True))
    for (one, first), (other, second) in combinations_with_replacement(
        zip(whole, hashes, strict=True), 2
    ):
        total = by_hash.get((first + second) % 2**64)
        if total and (one.cells + other.cells == total.cells).all():
            shuffled = one.cells + random.permutation(other.cells)
            chance = (shuffled == random.permutation(total.cells)).mean()
            yield _Pattern(f"{one.name} + {other.name} == {total.name}", len(weights), chance)
