"""A widened condition in words. Bounds are rounded inward, and never past a value of the data."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from itertools import product

import numpy as np

from xai_torch.data.features import Feature
from xai_torch.errors import printable
from xai_torch.rules.conditions import Condition, describe, describe_exactly, quoted, value_text

_INTERVAL_DIGITS = 3


def describe_range(
    feature: Feature, condition: Condition, value: float, innermost: list[float], least_digits: int
) -> str:
    """`18 <= age <= 30`, or `housing is own or free`, for a row's `value`. Empty if anything goes.

    Args:
        innermost: The least and the greatest value that the text must admit.
        least_digits: Of a rounded bound.
    """
    name, or_missing = printable(feature.name), " or missing" * condition.gap
    if condition.levels:
        others = [code for code in range(len(feature.levels or ())) if code not in condition.levels]
        if len(others) + 1 < len(condition.levels) and max(condition.levels) < len(
            feature.levels or ()
        ):
            but = f" but {' or '.join(quoted(feature, code) for code in others)}" * bool(others)
            return f"{name} is any level{but}{',' * (condition.gap and bool(but))}{or_missing}"
        if len(condition.levels) > 1:
            return f"{name} is {' or '.join(quoted(feature, code) for code in sorted(condition.levels))}{or_missing}"
        return describe(feature, min(condition.levels)) + or_missing
    if not condition.low < condition.high:
        return describe_exactly(feature, value) + or_missing * condition.has_numbers
    if condition.low == -math.inf and condition.high == math.inf:
        return "" if condition.gap else f"{name} is not missing"
    upper = ""
    if condition.high < math.inf:
        upper = "<{} {}".format(*_bound(feature, condition.high, 1, innermost[1], least_digits))
    if condition.low == -math.inf:
        return f"{name} {upper}{or_missing}"
    equal, low = _bound(feature, condition.low, -1, innermost[0], least_digits)
    return (f"{low} <{equal} {name} {upper}" if upper else f"{name} >{equal} {low}") + or_missing


def describe_interval(centre: float, tolerance: float) -> str:
    """`152.1 ± 12.4`, which holds all of the exact interval."""
    if tolerance == 0:
        return _text(centre)
    shown = near(centre, tolerance)
    width = Decimal(repr(tolerance)) + abs(shown - Decimal(repr(centre)))
    return f"{shown:,f} ± {Context(_INTERVAL_DIGITS, ROUND_CEILING).normalize(width):,f}"


def near(value: float, distance: float) -> Decimal:
    """`value`, rounded where `distance` has its third digit, but not before the decimal point."""
    exponent = min(0, Decimal(repr(distance)).adjusted() + 1 - _INTERVAL_DIGITS)
    return Decimal(f"{value:z.{-exponent}f}")


def _bound(
    feature: Feature, end: float, side: int, inside: float, least_digits: int
) -> tuple[str, str]:
    """An `=` if the range includes its end as that is written, and the text. It lies from `end` to `inside`."""
    if end.is_integer() and (feature.whole or feature.clock is not None):
        return "=", value_text(feature, end)
    if feature.clock is not None:
        return "=", value_text(feature, inside)

    def stored(number: float) -> float:
        return float(np.float32(number)) if feature.float32 else number

    # A model that compares in float32 sends 9.5000001 where it sends 9.5, so for that one `x > 9.5` would be false.
    beyond = math.nextafter(end, side * math.inf)
    if float(f"{beyond:.6g}") == beyond == stored(beyond):
        return "", _text(beyond)
    if side * stored(end) > side * end:
        end = float(np.nextafter(np.float32(end), np.float32(-side * math.inf)))
    end = stored(end)
    ways = ROUND_HALF_EVEN, ROUND_FLOOR, ROUND_CEILING
    for digits, way in product(range(least_digits, 17), ways):
        short = float(Context(digits, way).create_decimal(repr(end)))
        if side * inside <= side * stored(short) <= side * end:
            return "=", _text(short)
    return "=", _text(end)


def _text(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")
