"""Conditions in words: on a feature's value, on a box of its values, and on a player."""

import math
from collections.abc import Callable
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.feature_box import FeatureBox
from xai_torch.data.features import Feature, Word
from xai_torch.data.frames import column_of
from xai_torch.data.infinities import INFINITY, decoded_number
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.errors import printable
from xai_torch.wording import counted

_SHOWN_MEMBERS, _SHOWN_CHARACTERS = 4, 80
_HALF_WAY = 0.49
# A model parts 0 from other values at the float next to it, or LightGBM at 1e-35.
_ALMOST_ZERO = 2e-35
# In a report, this stands for each level that could identify someone.
RARE_VALUE = "(a rare value)"


def value_text(feature: Feature, code: float) -> str:
    value = feature.decode(code)
    if value is None:
        return "missing"
    if feature.is_free and isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        return f"{printable(value[: _SHOWN_CHARACTERS - 1])}…"
    if not isinstance(value, float):
        return str(value).removeprefix("0 days ") if feature.datetime else printable(value)
    # Seven digits hide the noise of float32 and of arithmetic, but no digit before the point.
    return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.7g}"


def describe(feature: Feature, code: float) -> str:
    """`age = 31`, or `income is missing`."""
    if isinstance(feature, Word):
        return printable(feature.name)
    return f"{printable(feature.name)} {'is' if np.isnan(code) else '='} {quoted(feature, code)}"


def describe_exactly(feature: Feature, code: float) -> str:
    """With as many digits as it takes to type the same value in again."""
    if not isinstance(feature.decode(code), float) or feature.levels is not None:
        return describe(feature, code)
    return f"{printable(feature.name)} = {exact_text(feature, code)}"


def exact_text(feature: Feature, code: float) -> str:
    """The same of a value alone."""
    if not isinstance(feature.decode(code), float) or feature.levels is not None:
        return value_text(feature, code)
    code = decoded_number(code)
    return str(np.float32(code) if feature.float32 else code).removesuffix(".0")


def describe_players(schema: Schema, players: Partition, row: Tensor) -> list[str]:
    """`age = 31`, `income (wage = 3, bonus = 4)`, or only the name of a larger player."""
    codes = row.detach().cpu().numpy()
    return [
        describe_player(schema, players, player, codes[features].tolist())
        for player, features in enumerate(players.features)
    ]


def describe_player(
    schema: Schema,
    players: Partition,
    player: int,
    codes: list[float],
    words: Callable[[Feature, float], str] = describe,
) -> str:
    """One of those, from the codes of its features."""
    features = players.features[player]
    if not (_is_column(schema, players, player) or _shows_values(schema, features)):
        return printable(players.names[player])
    members = [schema.features[j] for j in features]
    return player_label(schema, players, player, list(map(words, members, codes)))


def player_label(schema: Schema, players: Partition, player: int, conditions: list[str]) -> str:
    """A column's condition as it is, or a group's name and the conditions on its columns."""
    name = printable(players.names[player])
    if not conditions:
        return name
    text = ", ".join(conditions)
    return text if _is_column(schema, players, player) else f"{name} ({text})"


def _is_column(schema: Schema, players: Partition, player: int) -> bool:
    features = players.features[player]
    return len(features) == 1 and schema.features[features[0]].name == players.names[player]


def player_values(schema: Schema, players: Partition, rows: Tensor) -> NDArray[Any]:
    """`[n, p]` a column's value, a small group's values as text, and None for a larger player."""
    codes = rows.detach().cpu().numpy()
    values = np.full((len(codes), len(players)), None)
    for player, features in enumerate(players.features):
        if len(features) == 1:
            feature = schema.features[features[0]]
            column = column_of(feature, codes[:, features[0]], np.int64 if feature.whole else None)
            values[:, player] = column.to_numpy(object)
        elif _shows_values(schema, features):
            members = [schema.features[j] for j in features]
            values[:, player] = [
                ", ".join(map(describe, members, row)) for row in codes[:, features].tolist()
            ]
    return values


def _shows_values(schema: Schema, features: list[int]) -> bool:
    """Whether these are few enough columns of a table to list their values."""
    return len(schema.shape) == 1 and len(features) <= _SHOWN_MEMBERS


def quoted(feature: Feature, code: float) -> str:
    text = value_text(feature, code)
    if feature.is_free:
        # A collection has its brackets.
        return f'"{text}"' if isinstance(feature.decode(code), str) else text
    # Unquoted, these would read as a comparison, as two conditions or as nothing.
    return f'"{text}"' if not text or text[0] in "<>=" or ", " in text or " or " in text else text


def describe_box(
    feature: Feature, box: FeatureBox, value: float, innermost: list[float], least_digits: int
) -> str:
    """`18 <= age <= 30`, or `housing is own or free`. Empty if anything goes.

    Bounds are rounded inward, and never past a value of the data.

    Args:
        value: The row's, which the box holds.
        innermost: The least and the greatest value that the text must admit.
        least_digits: Of a rounded bound.
    """
    name = printable(feature.name)
    or_missing = " or missing" if box.missing else ""
    if box.levels:
        codes, count = box.codes, len(feature.levels or ())
        if feature.is_free and len(codes) > 1:
            return f"{name} is as here, or one of {len(codes) - 1:,} others{or_missing}"
        others = [code for code in range(count) if not box.holds(code)]
        if len(others) + 1 < len(codes) and codes[-1] < count:
            but = f" but {_alternatives(feature, others)}" if others else ""
            return f"{name} is any level{but}{',' if box.missing and but else ''}{or_missing}"
        if len(codes) > 1:
            return f"{name} is {_alternatives(feature, codes)}{or_missing}"
        return describe(feature, codes[0]) + or_missing
    if not box.low < box.high:
        return describe_exactly(feature, value) + (or_missing if box.has_numbers else "")
    if box.low == -math.inf and box.high == math.inf:
        return "" if box.missing else f"{name} is not missing"
    upper = ""
    if box.high < math.inf:
        upper = "<{} {}".format(*_bound(feature, box.high, 1, innermost[1], least_digits))
    if box.low == -math.inf:
        return f"{name} {upper}{or_missing}"
    equal, low = _bound(feature, box.low, -1, innermost[0], least_digits)
    return (f"{low} <{equal} {name} {upper}" if upper else f"{name} >{equal} {low}") + or_missing


def _alternatives(feature: Feature, codes: list[int]) -> str:
    named = [quoted(feature, code) for code in codes if feature.decode(code) is not RARE_VALUE]
    if len(named) < len(codes):
        named.append(counted(len(codes) - len(named), "rare value"))
    return " or ".join(named)


def _bound(
    feature: Feature, end: float, side: int, inside: float, least_digits: int
) -> tuple[str, str]:
    """An `=` if the written end is included, and that end. It lies from `end` to `inside`."""
    if _HALF_WAY * INFINITY <= abs(end) <= INFINITY:
        # From there on, the data has only the infinity.
        is_included = side * end >= INFINITY or side * end < 0
        return "=" if is_included else "", "inf" if end > 0 else "-inf"
    if side * inside <= 0 <= side * end <= _ALMOST_ZERO:
        return "=", value_text(feature, 0.0)
    if end.is_integer() and (feature.whole or feature.datetime is not None):
        return "=", value_text(feature, end)
    if feature.datetime is not None:
        return "=", value_text(feature, inside)

    def stored(number: float) -> float:
        return float(np.float32(number)) if feature.float32 else number

    # A float32 model sends 9.5000001 where it sends 9.5, so for it `x > 9.5` would be false.
    beyond = math.nextafter(end, side * math.inf)
    if float(f"{beyond:.6g}") == beyond == stored(beyond):
        return "", number_text(beyond)
    if side * stored(end) > side * end:
        end = float(np.nextafter(np.float32(end), np.float32(-side * math.inf)))
    end = stored(end)
    ways = ROUND_HALF_EVEN, ROUND_FLOOR, ROUND_CEILING
    for digits, way in product(range(least_digits, 17), ways):
        short = float(Context(digits, way).create_decimal(repr(end)))
        if side * inside <= side * stored(short) <= side * end:
            return "=", number_text(short)
    return "=", number_text(end)


def number_text(number: float) -> str:
    """With all its digits."""
    return repr(number + 0.0).removesuffix(".0")
