"""A condition on one feature, and its words."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.features import Feature, Word
from xai_torch.data.frames import column_of
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.errors import printable

_SHOWN_MEMBERS = 4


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
        return (
            self.gap if math.isnan(code) else self.low <= code <= self.high or code in self.levels
        )

    def between(self, low: float, high: float) -> "Condition":
        """Its numbers in a range, and nothing else."""
        low, high = max(low, self.low), min(high, self.high)
        if self.whole and low <= high:
            low, high = float(math.ceil(low)), float(math.floor(high))
        return Condition(low, high, whole=self.whole) if low <= high else Condition()

    def outside(self, part: "Condition") -> list["Condition"]:
        """What is left without a part, in pieces that share no value."""
        rest = Condition(gap=self.gap and not part.gap, levels=self.levels - part.levels)
        ends = [
            (-math.inf, math.nextafter(part.low, -math.inf)),
            (math.nextafter(part.high, math.inf), math.inf),
        ]
        numbers = [
            self.between(*end) for end in (ends if part.has_numbers else [(-math.inf, math.inf)])
        ]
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
        return str(value).removeprefix("0 days ") if feature.clock else printable(value)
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
    return f"{printable(feature.name)} = {str(np.float32(code) if feature.float32 else code).removesuffix('.0')}"


def describe_row(schema: Schema, row: Tensor) -> list[str]:
    return [
        describe(feature, code) for feature, code in zip(schema.features, row.tolist(), strict=True)
    ]


def describe_players(schema: Schema, players: Partition, row: Tensor) -> list[str]:
    """`age = 31`, `income (wage = 3, bonus = 4)`, or only the name of a larger player."""
    codes = row.detach().cpu().numpy()
    return [
        describe_player(schema, players, player, codes[features].tolist())
        for player, features in enumerate(players.features)
    ]


def describe_player(schema: Schema, players: Partition, player: int, codes: list[float]) -> str:
    """One of those, from the codes of its features."""
    name, features = players.names[player], players.features[player]
    if len(features) == 1 and schema.features[features[0]].name == name:
        return describe(schema.features[features[0]], codes[0])
    if not _shows_values(schema, features):
        return printable(name)
    members = [schema.features[j] for j in features]
    return f"{printable(name)} ({', '.join(map(describe, members, codes))})"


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
    return len(schema.shape) == 1 and len(features) <= _SHOWN_MEMBERS


def quoted(feature: Feature, code: float) -> str:
    text = value_text(feature, code)
    # Unquoted, these would read as a comparison, as two conditions or as nothing.
    return f'"{text}"' if not text or text[0] in "<>=" or ", " in text or " or " in text else text
