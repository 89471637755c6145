"""Grows each kept value of a reason into a range or a set of levels, as `delta` allows.

A reader takes such a reason at its word, so it must also hold on real rows, and shut out the
counterfactual beside it.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.engine import Engine
from xai_torch.abductive.oracles import (
    Candidates,
    Constraint,
    MonteCarlo,
    Oracle,
    asked_only_if,
    threshold,
)
from xai_torch.abductive.ranges import (
    RealRows,
    coverage,
    hold_all,
    innermost,
    keeps_delta,
    rounded_outward,
)
from xai_torch.abductive.result import Reasons
from xai_torch.abductive.search import deletion_order
from xai_torch.blocks import block_size, in_blocks
from xai_torch.data.feature_box import Regions, above, below, differs
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.verification.enumeration import Enumerator

OTHER_ORIGIN = (
    "These reasons come from another model, or other data or settings. Explain the rows again."
)
_QUANTILES = 32
_MOST_LEVELS = 256
_FIRST_STRIDES = 8
_OPEN_ENDS = "A range's open end stops at the data's."
_AVERAGE = (
    "A reason has two shares: among rows drawn within all of its ranges, and among the data's own "
    "rows that meet it. Both are averages, so a few rows that meet it may get another outcome."
)
# Positions in `Regions.parts`.
_LOW, _HIGH, _MISSING, _LEVELS = range(4)


class _Stage(NamedTuple):
    """The key of its draws, and its share of the risk. The search's lower bounds took half."""

    key: int
    share: float


_WIDENING = _Stage(1, 1 / 4)
_WIDENING_AGAIN = _Stage(4, 1 / 8)
_ADDING_FOR_CONTRAST = _Stage(5, 1 / 16)
_ADDING_FOR_DATA = _Stage(6, 1 / 16)


def rechecked(engine: Engine, reasons: Reasons) -> Tensor:
    """Their precision. No digest tells enumerated models apart, so there proofs are made again."""

    def of_block(block: slice, sampler: MonteCarlo) -> tuple[Tensor, Tensor]:
        candidates = sampler.each_row(reasons.mask[block], reasons._regions()[block])
        return engine.range_oracle(sampler)(candidates)

    if engine.proves and isinstance(engine.prover, Enumerator):
        low, _ = engine.in_blocks(of_block, reasons.rows, "Rechecking reasons", False)
        if (low < 1).any():
            raise InputError(OTHER_ORIGIN)
    return reasons.precision


def widened(engine: Engine, reasons: Reasons, witnesses: Tensor) -> Reasons:
    """The reasons with ranges, which shut out the `witnesses` of a contrast."""
    players, rows, proved = engine.game.players, reasons.rows, rechecked(engine, reasons)
    data, is_sampled = engine.data_marginals, engine.samples_ranges
    real_rows = RealRows(engine.game, engine.possible)

    def of_block(block: slice, sampler: MonteCarlo) -> list[Tensor]:
        start = reasons.mask[block], proved[block], witnesses[block]
        return [sampler.outcomes, *_widened(engine, sampler, real_rows, *start)]

    outcomes, mask, precision, is_settled, low, high, missing, levels = engine.in_blocks(
        of_block, rows, "Widening reasons", is_sampled
    )
    if is_sampled and engine.kind != "weights":
        # An end at the data's own shuts nothing out, whatever a noisy test said of that step.
        is_span = low < high
        low = low.masked_fill(is_span & (low == data.least), -torch.inf)
        high = high.masked_fill(is_span & (high == data.greatest), torch.inf)
    ranges = Regions(reasons.schema, low, high, missing, levels)
    if not engine.proves and engine.marginals is data:
        ranges = rounded_outward(ranges, data, rows, witnesses)
    kept = limited = players.expand(mask)
    if engine.radius is not None:
        # The proof is of rows near this one, so only those meet the reason.
        ranges = engine.radius.around(ranges, rows, kept, data)
        limited = kept | engine.radius.limits(rows)
    unbounded = kept & ranges.hold_each(witnesses)
    for marginals in (engine.marginals, data):
        unbounded &= hold_all(ranges, marginals, engine.proves)
    notes = [_OPEN_ENDS if engine.proves else f"{_AVERAGE} {_OPEN_ENDS}"]
    if not (
        engine.proves or engine.marginals is engine.game.distribution or engine.kind == "joint"
    ):
        notes.append("Within its range, each kept feature is drawn on its own from the data.")
    counts = real_rows.counts(ranges, limited, outcomes)
    return replace(
        _with_mask(reasons, mask, precision),
        notes=(*reasons.notes, *notes),
        exact=reasons.exact & (not is_sampled),
        out_of_budget=reasons.out_of_budget | (~is_settled & engine.proves),
        confidence=engine.confidence if is_sampled else 1.0,
        low=ranges.low,
        high=ranges.high,
        missing=ranges.missing,
        levels=levels,
        unbounded=unbounded,
        coverage=coverage(ranges, limited, engine.data),
        data_precision=counts[:, 0] / counts[:, 1],
        data_rows=counts[:, 1].long(),
        _innermost=innermost(ranges, data, rows),
    )


def shutting_out(engine: Engine, reasons: Reasons, witnesses: Tensor) -> Reasons:
    """The reasons, with players added where a witness meets one, as it can below delta = 1."""

    def of_block(block: slice, sampler: MonteCarlo) -> tuple[Tensor, Tensor]:
        start = reasons.mask[block], reasons.precision[block], witnesses[block]
        return _with_a_change(engine, sampler, *start)

    mask, precision = engine.in_blocks(of_block, reasons.rows, "Completing reasons", engine.samples)
    stays_exact = (mask == reasons.mask).all(1) | (engine.tree is not None or engine.is_constant)
    return replace(_with_mask(reasons, mask, precision), exact=reasons.exact & stays_exact)


def _with_mask(reasons: Reasons, mask: Tensor, precision: Tensor) -> Reasons:
    """A reason that has taken on players is no longer minimal."""
    has_grown = (mask != reasons.mask).any(1).cpu().numpy()
    minimality = np.where(has_grown, "none", reasons.minimality)
    return replace(reasons, mask=mask, precision=precision, minimality=minimality)


def _with_a_change(
    engine: Engine, sampler: MonteCarlo, mask: Tensor, precision: Tensor, witnesses: Tensor
) -> tuple[Tensor, Tensor]:
    """Masks with a player that the row's witness changes, if it has one, and their precision."""
    changes = engine.game.players.any(differs(witnesses, sampler.rows))
    chosen = (changes.any(1) & ~(changes & mask).any(1)).nonzero()[:, 0]
    if not len(chosen):
        return mask, precision
    sampler = sampler.among(chosen)
    shares = _share_left(engine, sampler.rows, witnesses[chosen])
    widest_first = deletion_order(shares, engine.costs).flip(1)
    added = _with_next(mask[chosen], widest_first, changes[chosen])
    oracle = engine.oracle(sampler)
    added, certified = _certified(engine, sampler, added, oracle, _ADDING_FOR_CONTRAST)
    return mask.index_copy(0, chosen, added), precision.index_copy(0, chosen, certified)


def _widened(
    engine: Engine,
    sampler: MonteCarlo,
    data: RealRows,
    mask: Tensor,
    precision: Tensor,
    witnesses: Tensor,
) -> list[Tensor]:
    """The masks, their precision, whether each further step was refuted, and the ranges' parts.

    It widens on draws alone. Where that falls short on the data, it adds players and starts again,
    held to the data too. A wide reason is met by many rows, so it shows which players are missing.
    """
    schema, players = engine.game.box.schema, engine.game.players
    shuts_out = partial(_shuts_out, sampler, witnesses)
    first = _widen(engine, sampler, mask, precision, [shuts_out], _WIDENING)
    if engine.proves:
        return first
    ranges = Regions(schema, *first[3:])
    counts = data.counts(ranges, players.expand(mask), sampler.outcomes)
    chosen = (~keeps_delta(counts, engine.delta)).nonzero()[:, 0]
    if not len(chosen):
        return first
    sampler, mask = sampler.among(chosen), mask[chosen]

    def holds_on_data(candidates: Candidates) -> Tensor:
        tried = candidates.ranges or Regions.at(schema, sampler.rows[candidates.rows])
        features, outcomes = players.expand(candidates.masks), sampler.outcomes[candidates.rows]
        return keeps_delta(data.counts(tried, features, outcomes), engine.delta)

    weights = sampler.may_matter / (1 + engine.costs / engine.costs.mean()).nan_to_num(1.0)
    mask = mask | data.separating(ranges[chosen], mask, sampler, weights, engine.delta)
    oracle = asked_only_if([holds_on_data], engine.oracle(sampler), otherwise=0.0)
    mask, precision = _certified(engine, sampler, mask, oracle, _ADDING_FOR_DATA)
    shuts_out = partial(_shuts_out, sampler, witnesses[chosen])
    second = _widen(engine, sampler, mask, precision, [shuts_out, holds_on_data], _WIDENING_AGAIN)
    return [old.index_copy(0, chosen, new) for old, new in zip(first, second, strict=True)]


@dataclass(frozen=True)
class _Move:
    """An end of a range goes to further `stops`, or the missing value or a level is let in."""

    feature: int
    part: int
    column: int
    stops: Tensor | None = None

    def applied(self, now: Tensor, strides: Tensor) -> Tensor:
        if self.stops is None:
            return torch.ones_like(now)
        sign = 1 if self.part == _HIGH else -1
        ends = sign * now.nan_to_num(0.0, torch.inf, -torch.inf)
        places = torch.searchsorted(self.stops, ends, right=True) + strides - 1
        moved = sign * self.stops[places.clamp(max=len(self.stops) - 1)]
        return torch.where(now.isnan(), now, moved)


def _widen(
    engine: Engine,
    sampler: MonteCarlo,
    mask: Tensor,
    precision: Tensor,
    constraints: list[Constraint],
    stage: _Stage,
) -> list[Tensor]:
    """Moves take turns, so that none uses up all the room. Strides double, then halve."""
    ranges = Regions.at(engine.game.box.schema, sampler.rows)
    oracle = asked_only_if(constraints, engine.range_oracle(sampler), otherwise=0.0)
    risk = engine.risk * stage.share if engine.samples_ranges else 0.0
    least = threshold(engine.delta)
    moves = _moves(engine, ranges.starts, heeds_data=stage == _WIDENING_AGAIN)
    kept = engine.game.players.expand(mask)[:, [move.feature for move in moves]].T
    first = [1 if move.stops is None else 1 + len(move.stops) // _FIRST_STRIDES for move in moves]
    strides = kept * kept.new_tensor(first, dtype=torch.long).reshape(-1, 1)
    is_rising = kept.clone()
    is_settled, has_moved = mask.new_ones(len(mask)), mask.new_zeros(len(mask))
    for turn in count(1):
        share = risk / (turn * (turn + 1) * max(len(moves), 1))
        for number in strides.any(1).nonzero()[:, 0].tolist():
            move, stride = moves[number], strides[number]
            now = ranges.parts[move.part][:, move.column]
            tried = move.applied(now, stride)
            is_new = (stride > 0) & differs(tried, now)
            if move.part == _LEVELS:
                is_new &= ranges.low[:, move.feature] != move.column - ranges.starts[move.feature]
            chosen = is_new.nonzero()[:, 0]
            passed = torch.zeros_like(is_settled)
            if len(chosen):
                wider = ranges[chosen]
                wider.parts[move.part][:, move.column] = tried[chosen]
                steps = stage.key, turn, number
                low, high = oracle(Candidates(chosen, mask[chosen], wider, share, steps))
                passed = passed.index_copy(0, chosen, low >= least)
                precision = torch.where(passed, precision.index_copy(0, chosen, low), precision)
                is_open = (stride[chosen] == 1) & (low < least) & (high >= least)
                is_settled = is_settled.index_copy(0, chosen, is_settled[chosen] & ~is_open)
                now[:] = torch.where(passed, tried, now)
            is_rising[number] &= passed
            halved = (stride // 2).maximum(passed.long())
            strides[number] = torch.where(is_rising[number], 2 * stride, halved)
            has_moved |= passed
        # One step can make room for another. But a proof only gets harder, and a test costs risk.
        if risk == 0 and not engine.proves:
            again = has_moved & ~strides.any(0)
            strides += kept & again
            is_rising |= kept & again
            has_moved &= ~again
        if not strides.any():
            break
    return [mask, precision, is_settled, *ranges.parts]


def _moves(engine: Engine, starts: list[int], heeds_data: bool) -> list[_Move]:
    """Ends stop at a model's thresholds or at quantiles. A proof may let in levels of no mass."""
    data, moves = engine.marginals, []
    thresholds = None if engine.samples_ranges else engine.thresholds
    has_missing = (data.present < data.count if engine.proves else data.missing_share > 0).tolist()
    for j, feature in enumerate(data.schema.features):
        if feature.levels is None:
            end = data.ordered.new_full((1,), torch.inf)
            stops = [(-end, end)]
            if thresholds is not None:
                constants = engine.game.rules.constants(j)
                stops.append(_threshold_stops(data, j, constants, thresholds[j]))
            # Between a tree's thresholds only the real rows change.
            if thresholds is None or heeds_data:
                stops.append(_quantile_stops(data, j))
            lows, highs = map(torch.cat, zip(*stops, strict=True))
            # The low end's stops are negated, so that both rise to infinity.
            moves += [_Move(j, _LOW, j, (-lows).unique()), _Move(j, _HIGH, j, highs.unique())]
        else:
            shares = data.code_shares(j, len(feature.levels)).tolist()
            codes = [code for code, share in enumerate(shares) if share or engine.proves]
            codes.sort(key=shares.__getitem__, reverse=True)
            most = _QUANTILES if thresholds is None else _MOST_LEVELS
            moves += [_Move(j, _LEVELS, starts[j] + code) for code in codes[:most]]
        if has_missing[j]:
            moves.append(_Move(j, _MISSING, j))
    return moves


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
    highs = torch.cat([ruled.new_tensor(thresholds), ruled, below(ruled)])
    highs = highs[highs.abs() < torch.finfo(highs.dtype).max]
    return (highs.floor() + 1, highs.floor()) if data.whole[j] else (above(highs), highs)


def _certified(
    engine: Engine, sampler: MonteCarlo, mask: Tensor, oracle: Oracle, stage: _Stage
) -> tuple[Tensor, Tensor]:
    """Precision is not monotone, so a longer reason is tested afresh, and grows until it passes."""
    # The cheapest player first, and among equals the one with the most support.
    order = deletion_order(sampler.support(), engine.costs).flip(1)
    precision = sampler.rows.new_ones(len(mask))
    waiting, may_matter = mask.new_ones(len(mask)), sampler.may_matter
    for step in count(1):
        # With every player that matters, a reason is certain.
        waiting = waiting & (may_matter & ~mask).any(1)
        chosen = waiting.nonzero()[:, 0]
        if not len(chosen):
            break
        risk = engine.risk * stage.share / (step * (step + 1))
        low, _ = oracle(Candidates(chosen, mask[chosen], None, risk, (stage.key, step)))
        passed = low >= threshold(engine.delta)
        precision = precision.index_copy(0, chosen[passed], low[passed])
        waiting = waiting.index_copy(0, chosen, ~passed)
        mask = _with_next(mask, order, waiting[:, None] & may_matter)
    return mask, precision


def _share_left(engine: Engine, rows: Tensor, witnesses: Tensor) -> Tensor:
    """`[rows, players]` about how much of the data a condition admits if it shuts out a witness."""
    players, examples = engine.game.players, engine.examples[:, None]
    direction = (witnesses - rows).sign().nan_to_num(0.0).masked_fill(engine.is_category, 0.0)

    def of_block(block: slice) -> Tensor:
        is_beyond = (examples - witnesses[block]) * direction[block] > 0
        return (differs(examples, witnesses[block]) & ~is_beyond).double().mean(0)

    shares = in_blocks(of_block, len(rows), block_size(examples.numel()))
    changed = differs(witnesses, rows).double()
    return players.sum(shares * changed) / players.sum(changed).clamp(min=1)


def _with_next(mask: Tensor, order: Tensor, allowed: Tensor) -> Tensor:
    """Each mask with the first `allowed` player of its `order` that it lacks, if there is one."""
    addable = allowed & ~mask
    first = order.gather(1, addable.gather(1, order).long().argmax(1, keepdim=True))
    return mask | (addable & (first == torch.arange(mask.shape[1], device=mask.device)))


def _shuts_out(sampler: MonteCarlo, witnesses: Tensor, candidates: Candidates) -> Tensor:
    assert candidates.ranges is not None
    points = witnesses[candidates.rows]
    has_witness = differs(points, sampler.rows[candidates.rows]).any(1)
    is_outside = sampler.game.players.any(~candidates.ranges.hold_each(points))
    return ~has_witness | (candidates.masks & is_outside).any(1)
