"""One number or date is never above another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xai_torch.rules.tie import (
    MAX_EXCEPTIONS,
    MIN_CONTRAST,
    Column,
    Floats,
    Tie,
    best_pairs,
    is_beyond_luck,
    screened_rows,
    surprise_needed,
)

_SECONDS_A_DAY = 86_400
# Independent columns must break an order this often, or it is a matter of their scales.
# One whose edge no rows reach needs more.
_MIN_STRENGTH, _MIN_UNTOUCHED_STRENGTH = 0.01, 0.04
# If they break it this many times as often as the rows do, exceptions of any size are errors.
_CLEAR_CONTRAST = 300
_MIN_EDGE_ROWS = 10
_MAX_GROWTH = 2


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Order(Tie):
    """`low + margin <= high`, each times its unit, since a date counts days and a time seconds."""

    margin: float
    units: tuple[float, float]
    whole: tuple[bool, bool]

    def holds(self, rows: Tensor) -> Tensor:
        low, high = (rows[..., j].double() for j in self.features)
        return ~(low * self.units[0] + self.margin > high * self.units[1])

    def _proposed(self, rows: Tensor, j: int) -> Tensor:
        low, high = (rows[..., feature] for feature in self.features)
        if j == self.features[0]:
            edge = (high * self.units[1] - self.margin) / self.units[0]
            edge = edge.floor() if self.whole[0] else edge
        else:
            edge = (low * self.units[0] + self.margin) / self.units[1]
            edge = edge.ceil() if self.whole[1] else edge
        return torch.where(self.holds(rows), rows[..., j], edge)


def find_orders(columns: list[Column]) -> Iterator[Order]:
    numbers = [column for column in columns if column.is_number and len(column.distinct) > 2]
    surprise = surprise_needed(len(numbers) ** 2)
    for sort in ("number", "time", "duration"):
        alike = [column for column in numbers if _sort(column) == sort]
        if len(alike) > 1:
            for low, high in best_pairs(_screen(alike)):
                tie = _fit(alike[low], alike[high], surprise)
                if tie is not None:
                    yield tie


def _sort(column: Column) -> str:
    encoder = column.feature.datetime
    if encoder is None:
        return "number"
    return "duration" if encoder.is_duration else "time"


def _unit(column: Column) -> float:
    encoder = column.feature.datetime
    return _SECONDS_A_DAY if encoder is not None and encoder.in_days else 1


def _screen(columns: list[Column]) -> Floats:
    """`[low, high]` about how much more often mixed rows break an order than the rows do."""
    count = screened_rows(len(columns), 2000)
    cells = np.stack([column.cells[:count] * _unit(column) for column in columns])
    others = np.roll(cells, 1, axis=1)
    allowed = 2 * MAX_EXCEPTIONS * cells.shape[1] + 1
    scores = np.zeros((len(columns), len(columns)))
    for j, low in enumerate(cells):
        broken = (low > cells).sum(1)
        highs = np.flatnonzero(broken <= allowed)
        # An order that mere scale keeps may still have a margin that it does not.
        least = np.fmin.reduce(cells[highs] - low, axis=1, keepdims=True)
        mixed = (low + np.fmax(least, 0) > others[highs]).sum(1)
        scores[j, highs] = mixed - 3 * broken[highs]
    np.fill_diagonal(scores, 0)
    return scores


def _fit(low: Column, high: Column, surprise: float) -> Order | None:
    is_known = low.is_present & high.is_present
    units = (1.0, 1.0) if _unit(low) == _unit(high) else (_unit(low), _unit(high))
    lows, highs = low.cells[is_known] * units[0], high.cells[is_known] * units[1]
    gaps = np.sort(highs - lows)
    broken = int((gaps < 0).sum())
    if broken > MAX_EXCEPTIONS * len(gaps) or not (gaps > 0).any():
        return None
    whole = low.feature.whole, high.feature.whole
    margin = _margin(gaps) if all(whole) and units[0] == units[1] else 0
    broken = int((gaps < margin).sum())
    expected = np.searchsorted(np.sort(highs), np.sort(lows) + margin).mean()
    is_touched = (gaps == margin).sum() >= _MIN_EDGE_ROWS
    if not (low.feature.datetime or (is_touched and all(whole))) and _outgrows(lows, highs):
        return None
    least = _MIN_STRENGTH if is_touched else _MIN_UNTOUCHED_STRENGTH
    if expected < least * len(gaps) or not is_beyond_luck(broken, expected, surprise):
        return None
    if not margin and broken * _CLEAR_CONTRAST > expected and _is_tail(gaps, broken):
        return None
    if margin > 1:
        unit = "" if not low.feature.datetime else " days" if _unit(low) > 1 else " seconds"
        text = f"{low.name} + {margin}{unit} ≤ {high.name}"
    else:
        text = f"{low.name} {'<' if margin else '≤'} {high.name}"
    features = low.position, high.position
    return Order(
        features=features, kind="order", text=text, margin=margin, units=units, whole=whole
    )


def _outgrows(lows: Floats, highs: Floats) -> bool:
    """Whether the lower grows as a power of the higher, as a weight does with a length.

    Then they are in different units, and it is lower only as far as the table happens to reach.
    """
    is_large = (highs >= np.median(highs)) & (highs > 0) & (lows > 0)
    if is_large.sum() < _MIN_EDGE_ROWS:
        return False
    (variance, shared), (_, other) = np.cov(np.log(highs[is_large]), np.log(lows[is_large]))
    return bool(shared > _MAX_GROWTH * variance and shared**2 > variance * other / 2)


def _is_tail(gaps: Floats, broken: int) -> bool:
    """Whether the exceptions go on from the other rows, as a correlation's do and errors do not."""
    kept = gaps[broken:]
    width = max(kept[min(4 * broken, len(kept) - 1)], kept[kept > 0][0])
    near = (gaps[:broken] >= -width).sum()
    return bool(2 * near > broken and 2 * MIN_CONTRAST * near > (kept < width).sum())


def _margin(gaps: Floats) -> int:
    """Where sorted whole gaps begin, if so many rows lie there that it is an edge; or else 0."""
    edge = gaps[int(MAX_EXCEPTIONS * len(gaps) / 2)]
    below, at_edge, above = (int((gaps == edge + step).sum()) for step in (-1, 0, 1))
    is_sharp = at_edge >= max(_MIN_EDGE_ROWS, above / 2, MIN_CONTRAST * below)
    return max(int(edge), 0) if is_sharp else 0
