"""Grows each kept value into a range or a set of levels, while the precision stays at `delta`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from xai_torch.abductive.judges import Judge, Test, bar
from xai_torch.abductive.ranges import Ranges, after, before, code_shares
from xai_torch.distributions.marginals import Marginals
from xai_torch.rules.values import ValueRules

_QUANTILES = 32
_MOST_LEVELS = 256
_FIRST_STRIDES = 8
# Positions in `Ranges.parts`.
_LOW, _HIGH, _GAPS, _LEVELS = range(4)


@dataclass(frozen=True)
class Move:
    """One way to widen a feature: an end goes to further `stops`, or a gap or a level is let in."""

    feature: int
    part: int
    column: int
    stops: Tensor | None = None

    def applied(self, now: Tensor, strides: Tensor) -> Tensor:
        if self.stops is None:
            return torch.ones_like(now)
        sign = 1 if self.part == _HIGH else -1
        places = torch.searchsorted(
            self.stops, sign * now.nan_to_num(0.0, torch.inf, -torch.inf), right=True
        )
        return torch.where(
            now.isnan(),
            now,
            sign * self.stops[(places + strides - 1).clamp(max=len(self.stops) - 1)],
        )


def moves_of(
    distribution: Marginals,
    rules: ValueRules,
    starts: list[int],
    thresholds: Sequence[list[float]] | None,
    certain: bool,
    at_quantiles: bool,
) -> list[Move]:
    """Ends stop at the model's `thresholds`, and `at_quantiles` if asked. A proof may let in levels of no mass."""
    moves = []
    has_gaps = (
        distribution.present < distribution.count if certain else distribution.missing_share > 0
    ).tolist()
    for j, feature in enumerate(distribution.schema.features):
        if feature.levels is None:
            end = distribution.ordered.new_full((1,), torch.inf)
            stops = [(-end, end)]
            if thresholds is not None:
                stops.append(_threshold_stops(distribution, j, rules.constants(j), thresholds[j]))
            if at_quantiles:
                stops.append(_quantile_stops(distribution, j))
            # The low end's stops are negated, so that both rise to infinity.
            lows, highs = (
                (-torch.cat([low for low, _ in stops])).unique(),
                torch.cat([h for _, h in stops]).unique(),
            )
            moves += [Move(j, _LOW, j, lows), Move(j, _HIGH, j, highs)]
        else:
            shares = code_shares(distribution, j, len(feature.levels)).tolist()
            commonest = sorted(
                (code for code, s in enumerate(shares) if s or certain),
                key=lambda code: -shares[code],
            )
            most = _QUANTILES if thresholds is None else _MOST_LEVELS
            moves += [Move(j, _LEVELS, starts[j] + code) for code in commonest[:most]]
        moves += [Move(j, _GAPS, j)] * has_gaps[j]
    return moves


def widen(
    judge: Judge,
    ranges: Ranges,
    mask: Tensor,
    precision: Tensor,
    moves: list[Move],
    delta: float,
    risk: float,
    key: int,
) -> tuple[Ranges, Tensor, Tensor]:
    """The ranges, their precision, and whether every further step was refuted.

    Moves take turns, so that the first does not use up all the room. A stride doubles until it fails, then halves.
    Without `risk`, all start again until none succeeds, as one step can make room for another. `key` sets the
    draws apart from those of other searches.
    """
    parts, is_settled = [part.clone() for part in ranges.parts], mask.new_ones(len(mask))
    kept = mask[:, [move.feature for move in moves]].T
    first = kept.new_tensor(
        [1 + (0 if m.stops is None else len(m.stops)) // _FIRST_STRIDES for m in moves],
        dtype=torch.long,
    )
    strides, is_rising, has_moved = kept * first.reshape(-1, 1), kept.clone(), ~is_settled
    for turn in count(1):
        for number in strides.any(1).nonzero()[:, 0].tolist():
            move, stride = moves[number], strides[number]
            now = parts[move.part][:, move.column]
            tried = move.applied(now, stride)
            is_own = (
                move.part == _LEVELS
                and parts[_LOW][:, move.feature] == move.column - ranges.starts[move.feature]
            )
            chosen = ((stride > 0) & (tried != now) & (tried == tried) & (is_own == 0)).nonzero()[
                :, 0
            ]
            passed = torch.zeros_like(is_settled)
            if len(chosen):
                trial = Ranges(ranges.schema, *(part[chosen] for part in parts))
                trial.parts[move.part][:, move.column] = tried[chosen]
                share = risk / (turn * (turn + 1) * len(moves))
                low, high = judge(Test(chosen, mask[chosen], trial, share, (key, turn, number)))
                passed = passed.index_copy(0, chosen, low >= bar(delta))
                precision = torch.where(passed, precision.index_copy(0, chosen, low), precision)
                is_open = (stride[chosen] == 1) & (low < bar(delta)) & (high >= bar(delta))
                is_settled = is_settled.index_copy(0, chosen, is_settled[chosen] & ~is_open)
                parts[move.part][:, move.column] = torch.where(passed, tried, now)
            is_rising[number] &= passed
            following = torch.where(
                is_rising[number], 2 * stride, (stride // 2).maximum(passed.long())
            )
            strides[number], has_moved = following, has_moved | passed
        # A proof only gets harder as the ranges grow, and a sampled test costs risk.
        if risk == 0 and delta < 1:
            again = has_moved & ~strides.any(0)
            strides, is_rising, has_moved = (
                strides + (kept & again),
                is_rising | (kept & again),
                has_moved & ~again,
            )
        if not strides.any():
            break
    return Ranges(ranges.schema, *parts), precision, is_settled


def _quantile_stops(data: Marginals, j: int) -> tuple[Tensor, Tensor]:
    """Where the low end can stop, and where the high end can."""
    shares = torch.arange(1, _QUANTILES, device=data.ordered.device).double() / _QUANTILES
    values = data.number_at(j, shares * (1 - data.missing_share[j]))
    values = torch.cat([values, data.least[j, None], data.greatest[j, None]])
    return values[values > data.least[j]], values[values < data.greatest[j]]


def _threshold_stops(
    data: Marginals, j: int, constants: list[float], thresholds: list[float]
) -> tuple[Tensor, Tensor]:
    ruled = data.ordered.new_tensor(constants)
    highs = torch.cat([ruled.new_tensor(thresholds), ruled, before(ruled)])
    highs = highs[highs.abs() < torch.finfo(highs.dtype).max]
    return (highs.floor() + 1, highs.floor()) if data.whole[j] else (after(highs), highs)
