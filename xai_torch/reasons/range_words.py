"""A widened condition in words. Rounding never changes which values of the data it admits."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

import numpy as np

from xai_torch.rules.conditions import Condition, describe, quoted, value_text
from xai_torch.tables.features import Feature


def describe_range(
    feature: Feature, condition: Condition, own: float, around: list[list[float]], is_proof: bool
) -> str:
    """`18 <= age <= 30`, or `housing is own or free`, for a row's `own` value. Empty if anything goes.

    Args:
        around: For each end, the nearest value inside it and the nearest outside.
    """
    name, or_missing = feature.name, " or missing" * condition.gap
    if condition.levels:
        others = [code for code in range(len(feature.levels or ())) if code not in condition.levels]
        if len(others) + 1 < len(condition.levels) and max(condition.levels) < len(feature.levels or ()):
            but = f" but {' or '.join(quoted(feature, code) for code in others)}" * bool(others)
            return f"{name} is any level{but}{',' * (condition.gap and bool(but))}{or_missing}"
        if len(condition.levels) > 1:
            return f"{name} is {' or '.join(quoted(feature, code) for code in sorted(condition.levels))}{or_missing}"
        return describe(feature, min(condition.levels)) + or_missing
    if not condition.low < condition.high:
        return describe(feature, own) + or_missing * condition.has_numbers
    if condition.low == -math.inf and condition.high == math.inf:
        return "" if condition.gap else f"{name} is not missing"
    upper = (
        "" if condition.high == math.inf else "<{} {}".format(*_bound(feature, condition.high, 1, is_proof, *around[1]))
    )
    if condition.low == -math.inf:
        return f"{name} {upper}{or_missing}"
    equal, low = _bound(feature, condition.low, -1, is_proof, *around[0])
    return (f"{low} <{equal} {name} {upper}" if upper else f"{name} >{equal} {low}") + or_missing


def _bound(feature: Feature, end: float, side: int, is_proof: bool, inside: float, outside: float) -> tuple[str, str]:
    """An `=` if the range includes its end as that is written, and the text. A proof's end only moves inward."""
    if feature.clock is not None or (feature.whole and end.is_integer()):
        return "=", value_text(feature, end)

    def meant(number: float) -> float:
        return side * float(np.float32(number) if feature.float32 else number)

    # Trees compare in float32, so `x > 9.5` begins a hair above 9.5.
    short = float(f"{end:.6g}")
    is_a_hair_off = np.float32(short) == np.float32(math.nextafter(end, side * math.inf))
    if is_a_hair_off and side * end < meant(short) <= side * outside:
        return "", _text(short)
    ways = ROUND_HALF_EVEN, ROUND_FLOOR, ROUND_CEILING
    tried = (float(Context(digits, way).create_decimal(repr(end))) for digits in range(7, 17) for way in ways)
    limit = side * end if is_proof else math.nextafter(side * outside, -math.inf)
    return "=", _text(next((number for number in tried if side * inside <= meant(number) <= limit), end))


def _text(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")
