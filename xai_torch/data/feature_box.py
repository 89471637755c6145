"""A set of one feature's values: a closed interval or some levels, and perhaps the missing value.

Both ends are always included. An open end is the next float: `x > t` is `low = above(t)`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from xai_torch.data.features import Feature
from xai_torch.data.schema import Schema

_Number = TypeVar("_Number", float, Tensor)


def above(number: _Number) -> _Number:
    """The next greater float."""
    if isinstance(number, Tensor):
        return number.nextafter(number.new_full((), torch.inf))
    return math.nextafter(number, math.inf)


def below(number: _Number) -> _Number:
    """The next smaller float."""
    return -above(-number)


def differs(points: Tensor, rows: Tensor) -> Tensor:
    """`!=`, but two missing values are equal."""
    return (points != rows) & ~(points.isnan() & rows.isnan())


class FeatureBox(NamedTuple):
    """Some values of one feature. The default is the empty set.

    Attributes:
        low, high: The numbers `low <= x <= high`.
        missing: Whether it holds the missing value.
        levels: A category's levels as a bit set: bit `c` stands for the code `c`.
        whole: Whether it holds only the whole numbers between its ends.
    """

    low: float = math.inf
    high: float = -math.inf
    missing: bool = False
    levels: int = 0
    whole: bool = False

    @classmethod
    def of_codes(cls, codes: Iterable[int], missing: bool = False) -> Self:
        return cls(missing=missing, levels=sum(1 << code for code in set(codes)))

    @classmethod
    def only(cls, feature: Feature, code: float) -> Self:
        """One encoded value alone."""
        if math.isnan(code):
            return cls(missing=True)
        return cls(code, code) if feature.levels is None else cls(levels=1 << int(code))

    @property
    def codes(self) -> list[int]:
        """Those of its levels, in order."""
        return [code for code, bit in enumerate(f"{self.levels:b}"[::-1]) if bit == "1"]

    @property
    def has_numbers(self) -> bool:
        return self.low <= self.high

    @property
    def is_empty(self) -> bool:
        return not (self.has_numbers or self.missing or self.levels)

    def holds(self, code: float) -> bool:
        if math.isnan(code):
            return self.missing
        return bool(self.levels >> int(code) & 1) if self.levels else self.low <= code <= self.high

    def between(self, low: float, high: float) -> "FeatureBox":
        """Its numbers in an interval, and nothing else."""
        low, high = max(low, self.low), min(high, self.high)
        if self.whole and low <= high:
            low, high = float(math.ceil(low)), float(math.floor(high))
        return FeatureBox(low, high, whole=self.whole) if low <= high else FeatureBox()

    def intersection(self, other: "FeatureBox") -> "FeatureBox":
        numbers = self.between(other.low, other.high)
        missing = self.missing and other.missing
        return numbers._replace(missing=missing, levels=self.levels & other.levels)

    def outside(self, part: "FeatureBox") -> list["FeatureBox"]:
        """What is left without a part, in pieces that share no value."""
        if part.has_numbers:
            ends = [(-math.inf, below(part.low)), (above(part.high), math.inf)]
        else:
            ends = [(-math.inf, math.inf)]
        pieces = [self.between(low, high) for low, high in ends]
        missing = self.missing and not part.missing
        pieces.append(FeatureBox(missing=missing, levels=self.levels & ~part.levels))
        return [piece for piece in pieces if not piece.is_empty]

    def including(self, feature: Feature, code: float) -> "FeatureBox":
        """The smallest box that also holds an encoded value."""
        if self.holds(code) and (code.is_integer() or not self.whole):
            return self
        if math.isnan(code):
            return self._replace(missing=True)
        if feature.levels is not None:
            return self._replace(levels=self.levels | 1 << int(code))
        whole = self.whole and code.is_integer()
        return self._replace(low=min(self.low, code), high=max(self.high, code), whole=whole)

    def nearest(self, code: float) -> float:
        """The value in it that is most like an encoded one."""
        if self.holds(code):
            return code
        if self.has_numbers:
            return self.low if math.isnan(code) else min(max(code, self.low), self.high)
        return float(self.codes[0]) if self.levels else math.nan


Region: TypeAlias = tuple[FeatureBox, ...]
"""The rows that lie in one box for each feature."""


@dataclass(frozen=True)
class Regions:
    """A `Region` for each of many rows, as tensors.

    Attributes:
        low, high, missing: `[n, d]`. Both ends of a category are the row's own code, which it
            always holds, and those of a missing value are NaN.
        levels: `[n, levels]` for the listed levels of all categories, one after the other.
        unseen: Whether they also hold all unseen categories.
    """

    schema: Schema
    low: Tensor
    high: Tensor
    missing: Tensor
    levels: Tensor
    unseen: bool = field(default=False, kw_only=True)

    @classmethod
    def at(cls, schema: Schema, rows: Tensor) -> Self:
        """Each row's values alone."""
        count = sum(len(feature.levels or ()) for feature in schema.features)
        levels = rows.new_zeros(len(rows), count, dtype=torch.bool)
        return cls(schema, rows.clone(), rows.clone(), rows.isnan(), levels)

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.low, self.high, self.missing, self.levels

    @cached_property
    def starts(self) -> list[int]:
        """`[d + 1]` where each feature's columns of `levels` begin."""
        return [0, *accumulate(len(feature.levels or ()) for feature in self.schema.features)]

    def __getitem__(self, rows: Tensor | slice) -> "Regions":
        return Regions(self.schema, *(part[rows] for part in self.parts))

    def region(self, row: int) -> Region:
        low, high, missing, levels = (part[row].tolist() for part in self.parts)
        boxes = []
        for j, feature in enumerate(self.schema.features):
            point = FeatureBox.only(feature, low[j])
            if feature.levels is None:
                end = high[j] if point.has_numbers else point.high
                boxes.append(FeatureBox(point.low, end, missing[j]))
            else:
                flags = levels[self.starts[j] : self.starts[j + 1]]
                listed = sum(flag << code for code, flag in enumerate(flags))
                boxes.append(FeatureBox(missing=missing[j], levels=point.levels | listed))
        return tuple(boxes)

    def ends(self, feature: int) -> tuple[Tensor, Tensor]:
        """`[n]` a number's `low` and `high`, which cross where it holds no number."""
        inf = torch.inf
        low, high = self.low[:, feature], self.high[:, feature]
        return low.nan_to_num(inf, inf, -inf), high.nan_to_num(-inf, inf, -inf)

    def codes(self, feature: int) -> Tensor:
        """`[n, all levels]` which codes of a category they hold, unseen ones included."""
        listed = self.levels[:, self.starts[feature] : self.starts[feature + 1]]
        codes = torch.arange(len(self.schema.features[feature].all_levels), device=listed.device)
        unseen = listed.new_full((len(listed), len(codes) - listed.shape[1]), self.unseen)
        return torch.cat([listed, unseen], 1) | (codes == self.low[:, feature, None])

    def changed_from(self, other: "Regions") -> list[int]:
        """The features whose box differs in any row."""
        pairs = zip(self.parts, other.parts, strict=True)
        low, high, missing, levels = (differs(*pair).any(0).tolist() for pair in pairs)
        return [
            j
            for j, (start, stop) in enumerate(pairwise(self.starts))
            if low[j] or high[j] or missing[j] or any(levels[start:stop])
        ]

    def hold_each(self, points: Tensor) -> Tensor:
        """`[n, d]` whether each region holds the values of its own one of `[n, d]` points."""
        inside = (self.low <= points) & (points <= self.high)
        if self.levels.shape[1]:
            starts = torch.tensor(self.starts, device=points.device)
            places = starts[:-1] + points.nan_to_num(0.0).clamp(0, self.starts[-1]).long()
            is_listed = self.levels.gather(1, places.clamp(max=self.starts[-1] - 1))
            inside = inside | ((places < starts[1:]) & is_listed)
        return torch.where(points.isnan(), self.missing, inside)

    def hold(self, data: Tensor, features: Tensor) -> Tensor:
        """`[n, m]` whether each region holds each of `[m, d]` rows, in the `[n, d]` features."""
        held = features.new_ones(len(features), len(data))
        for j in features.any(0).nonzero()[:, 0].tolist():
            values = data[:, j]
            if self.schema.features[j].levels is None:
                inside = (self.low[:, j, None] <= values) & (values <= self.high[:, j, None])
            else:
                inside = self.codes(j)[:, values.nan_to_num(0.0).long()]
            inside = torch.where(values.isnan(), self.missing[:, j, None], inside)
            held = held & (inside | ~features[:, j, None])
        return held
