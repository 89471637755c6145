"""A condition on one feature, and its words."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from xai_torch.tables.features import Feature
from xai_torch.tables.schema import Schema


class Condition(NamedTuple):
    """Some values of one feature: the numbers from `low` to `high`, both included, or `levels`; and perhaps a gap."""

    low: float = math.inf
    high: float = -math.inf
    gap: bool = False
    levels: frozenset[int] = frozenset()
    whole: bool = False

    @classmethod
    def only(cls, feature: Feature, code: float) -> "Condition":
        if math.isnan(code):
            return cls(gap=True)
        return cls(code, code) if feature.levels is None else cls(levels=frozenset([int(code)]))

    @property
    def has_numbers(self) -> bool:
        return self.low <= self.high

    @property
    def is_empty(self) -> bool:
        return not (self.has_numbers or self.gap or self.levels)

    def holds(self, code: float) -> bool:
        return self.gap if math.isnan(code) else self.low <= code <= self.high or code in self.levels

    def between(self, low: float, high: float) -> "Condition":
        """Its numbers in a range, and nothing else."""
        low, high = max(low, self.low), min(high, self.high)
        if self.whole and low <= high:
            low, high = float(math.ceil(low)), float(math.floor(high))
        return Condition(low, high, whole=self.whole) if low <= high else Condition()

    def outside(self, part: "Condition") -> list["Condition"]:
        """What is left without a part, in pieces that share no value."""
        rest = Condition(gap=self.gap and not part.gap, levels=self.levels - part.levels)
        ends = [(-math.inf, math.nextafter(part.low, -math.inf)), (math.nextafter(part.high, math.inf), math.inf)]
        numbers = [self.between(*end) for end in (ends if part.has_numbers else [(-math.inf, math.inf)])]
        return [piece for piece in (*numbers, rest) if not piece.is_empty]

    def nearest(self, code: float) -> float:
        if self.holds(code):
            return code
        if self.has_numbers:
            return self.low if math.isnan(code) else min(max(code, self.low), self.high)
        return float(min(self.levels, default=math.nan))


def value_text(feature: Feature, code: float) -> str:
    value = feature.decode(code)
    if value is None:
        return "missing"
    if not isinstance(value, float):
        return str(value).removeprefix("0 days ") if feature.clock else str(value)
    # Seven digits hide the noise of float32 and of arithmetic, but no digit before the point.
    return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.7g}"


def describe(feature: Feature, code: float) -> str:
    """`age = 31`, or `income is missing`."""
    return f"{feature.name} {'is' if np.isnan(code) else '='} {_quoted(feature, code)}"


def describe_row(schema: Schema, row: Tensor) -> list[str]:
    return [describe(feature, code) for feature, code in zip(schema.features, row.tolist(), strict=True)]


def describe_range(feature: Feature, condition: Condition, own: float) -> str:
    """`18 <= age <= 30`, or `housing is own or free`, around a row's `own` value. Empty if anything goes."""
    name, or_missing = feature.name, " or missing" * condition.gap
    if condition.levels:
        others = [code for code in range(len(feature.levels or ())) if code not in condition.levels]
        if len(others) + 1 < len(condition.levels) and max(condition.levels) < len(feature.levels or ()):
            but = f" but {' or '.join(_quoted(feature, code) for code in others)}" * bool(others)
            return f"{name} is any level{but}{',' * (condition.gap and bool(but))}{or_missing}"
        if len(condition.levels) > 1:
            return f"{name} is {' or '.join(_quoted(feature, code) for code in sorted(condition.levels))}{or_missing}"
        return describe(feature, min(condition.levels)) + or_missing
    if not condition.low < condition.high:
        return describe(feature, own) + or_missing * condition.has_numbers
    if condition.low == -math.inf and condition.high == math.inf:
        return "" if condition.gap else f"{name} is not missing"
    if condition.low == -math.inf:
        return "{} <{} {}".format(name, *_bound(feature, condition.high, own, 1)) + or_missing
    equal, low = _bound(feature, condition.low, own, -1)
    if condition.high == math.inf:
        return f"{name} >{equal} {low}{or_missing}"
    return "{} <{} {} <{} {}".format(low, equal, name, *_bound(feature, condition.high, own, 1)) + or_missing


def _bound(feature: Feature, end: float, own: float, side: int) -> tuple[str, str]:
    """Whether a range includes its end as that is written, and the text. Rounding must keep the row inside."""
    if feature.clock is not None or feature.whole:
        return "=", value_text(feature, end)
    for text in (value_text(feature, end), *(f"{end:.{digits}g}" for digits in (10, 13, 17))):
        is_included = side * float(text) <= side * end or (feature.float32 and np.float32(text) == end)
        if side * own < side * float(text) or (is_included and value_text(feature, own) == text) or own == float(text):
            break
    return "=" * bool(is_included), text


def _quoted(feature: Feature, code: float) -> str:
    text = value_text(feature, code)
    # Unquoted, these would read as a comparison, as two conditions or as nothing.
    return f'"{text}"' if not text or text[0] in "<>=" or ", " in text or " or " in text else text
