"""Reasons that a reader can take at their word: they hold on real rows, and shut out the contrast beside them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.abductive.deletion import deletion_order
from xai_torch.abductive.empirical import keeps_delta
from xai_torch.abductive.engines import Engines
from xai_torch.abductive.judges import Judge, Test, bar
from xai_torch.abductive.ranges import Ranges, differs
from xai_torch.abductive.sampled import Trials
from xai_torch.abductive.widening import widen
from xai_torch.blocks import in_blocks

_BLOCK_CELLS = 2**22
# `[tests]` whether a test's reason is acceptable, whatever its precision on draws.
Constraint = Callable[[Test], Tensor]


class Stage(NamedTuple):
    """What keys a stage's draws, and its share of the risk. The search has spent half on its lower bounds."""

    key: int
    share: float


_WIDENING, _WIDENING_AGAIN = Stage(1, 1 / 4), Stage(4, 1 / 8)
_ADDING_FOR_CONTRAST, _ADDING_FOR_DATA = Stage(5, 1 / 16), Stage(6, 1 / 16)


class Widened(NamedTuple):
    """`is_settled` says whether every further step was refuted."""

    mask: Tensor
    precision: Tensor
    is_settled: Tensor
    low: Tensor
    high: Tensor
    gaps: Tensor
    levels: Tensor


def shutting_out(
    engines: Engines, trials: Trials, mask: Tensor, precision: Tensor, witnesses: Tensor
) -> tuple[Tensor, Tensor]:
    """Masks that hold a feature which the row's witness changes, and their precision. A row is no witness of itself."""
    changes = differs(witnesses, trials.rows)
    chosen = (changes.any(1) & ~(changes & mask).any(1)).nonzero()[:, 0]
    if not len(chosen):
        return mask, precision
    trials = _of(trials, chosen)
    widest_first = deletion_order(
        _share_left(engines, trials.rows, witnesses[chosen]), engines.costs
    ).flip(1)
    added, order = (
        _with_next(mask[chosen], widest_first, changes[chosen]),
        _addition_order(engines, trials),
    )
    added, certified = _certified(
        engines, trials, added, order, engines.judge(trials), _ADDING_FOR_CONTRAST
    )
    return mask.index_copy(0, chosen, added), precision.index_copy(0, chosen, certified)


def widened(
    engines: Engines, trials: Trials, mask: Tensor, precision: Tensor, witnesses: Tensor
) -> Widened:
    """Widen on draws alone. Where that falls short on the data, add features and start again, held to the data too.

    The wide reason is met by many rows, so it shows which features are missing. A single row's values would not.
    """
    first = _widened(
        engines, trials, mask, precision, [partial(_shuts_out, trials.rows, witnesses)], _WIDENING
    )
    if engines.delta == 1:
        return first
    ranges = Ranges(engines.goal.box.schema, *first[3:])
    is_short = ~keeps_delta(engines.real_rows.counts(ranges, mask, trials.outcomes), engines.delta)
    chosen = is_short.nonzero()[:, 0]
    if not len(chosen):
        return first

    trials, mask = _of(trials, chosen), mask[chosen]
    on_data = partial(_holds_on_data, engines, trials)
    costs = engines.costs
    weights = trials.may_matter / (1 + costs / costs.mean()).nan_to_num(1.0)
    mask = mask | engines.real_rows.separating(
        ranges.of(chosen), mask, trials.rows, trials.outcomes, weights, engines.delta
    )
    judge, order = _constrained(engines.judge(trials), [on_data]), _addition_order(engines, trials)
    mask, precision = _certified(engines, trials, mask, order, judge, _ADDING_FOR_DATA)
    constraints: list[Constraint] = [partial(_shuts_out, trials.rows, witnesses[chosen]), on_data]
    second = _widened(engines, trials, mask, precision, constraints, _WIDENING_AGAIN)
    return Widened(
        *(old.index_copy(0, chosen, new) for old, new in zip(first, second, strict=True))
    )


def _widened(
    engines: Engines,
    trials: Trials,
    mask: Tensor,
    precision: Tensor,
    constraints: list[Constraint],
    stage: Stage,
) -> Widened:
    start, judge = Ranges.at(engines.goal.box.schema, trials.rows), engines.range_judge(trials)
    risk = engines.risk * stage.share if judge is trials else 0.0
    moves = engines.moves(heeds_data=stage == _WIDENING_AGAIN)
    ranges, precision, is_settled = widen(
        _constrained(judge, constraints),
        start,
        mask,
        precision,
        moves,
        engines.delta,
        risk,
        stage.key,
    )
    return Widened(mask, precision, is_settled, *ranges.parts)


def _certified(
    engines: Engines, trials: Trials, mask: Tensor, order: Tensor, judge: Judge, stage: Stage
) -> tuple[Tensor, Tensor]:
    """Precision is not monotone, so a longer reason is tested afresh. It takes more features until it passes."""
    precision = trials.rows.new_ones(len(mask))
    waiting, may_matter = mask.new_ones(len(mask)), trials.may_matter
    for step in count(1):
        # With every feature that matters, a reason is certain.
        waiting = waiting & (may_matter & ~mask).any(1)
        chosen = waiting.nonzero()[:, 0]
        if not len(chosen):
            break
        risk = engines.risk * stage.share / (step * (step + 1))
        low, _ = judge(Test(chosen, mask[chosen], None, risk, (stage.key, step)))
        passed = low >= bar(engines.delta)
        precision = precision.index_copy(0, chosen[passed], low[passed])
        waiting = waiting.index_copy(0, chosen, ~passed)
        mask = _with_next(mask, order, waiting[:, None] & may_matter)
    return mask, precision


def _share_left(engines: Engines, rows: Tensor, witnesses: Tensor) -> Tensor:
    """`[rows, features]` about how much of the data a condition can admit, if it must shut out the witness's value."""
    features = engines.goal.box.schema.features
    is_category = witnesses.new_tensor(
        [feature.levels is not None for feature in features], dtype=torch.bool
    )
    direction = (witnesses - rows).sign().nan_to_num(0.0).masked_fill(is_category, 0.0)
    examples = engines.examples[:, None]

    def of_block(block: slice) -> Tensor:
        is_beyond = (examples - witnesses[block]) * direction[block] > 0
        return (differs(examples, witnesses[block]) & ~is_beyond).double().mean(0)

    return in_blocks(of_block, len(rows), max(1, _BLOCK_CELLS // examples.numel()))


def _addition_order(engines: Engines, trials: Trials) -> Tensor:
    """`[rows, features]` the cheapest feature first, and among equals the one with the most support."""
    return deletion_order(trials.support(), engines.costs).flip(1)


def _with_next(mask: Tensor, order: Tensor, allowed: Tensor) -> Tensor:
    """Each mask with the first `allowed` feature of its `order` that it lacks, if there is one."""
    addable = allowed & ~mask
    first = order.gather(1, addable.gather(1, order).long().argmax(1, keepdim=True))
    return mask | (addable & (first == torch.arange(mask.shape[1], device=mask.device)))


def _constrained(judge: Judge, constraints: list[Constraint]) -> Judge:
    """A judge that gives 0 where a constraint is broken, without asking the model."""

    def constrained(test: Test) -> tuple[Tensor, Tensor]:
        chosen = (
            torch.stack([constraint(test) for constraint in constraints]).all(0).nonzero()[:, 0]
        )
        zeros = test.masks.new_zeros(len(test.rows), dtype=torch.float64)
        if not len(chosen):
            return zeros, zeros
        ranges = test.ranges and test.ranges.of(chosen)
        low, high = judge(
            Test(test.rows[chosen], test.masks[chosen], ranges, test.risk, test.steps)
        )
        return zeros.index_copy(0, chosen, low), zeros.index_copy(0, chosen, high)

    return constrained


def _shuts_out(rows: Tensor, witnesses: Tensor, test: Test) -> Tensor:
    assert test.ranges is not None
    points = witnesses[test.rows]
    has_witness = differs(points, rows[test.rows]).any(1)
    return ~has_witness | (test.masks & ~test.ranges.admit_each(points)).any(1)


def _holds_on_data(engines: Engines, trials: Trials, test: Test) -> Tensor:
    ranges = test.ranges or Ranges.at(engines.goal.box.schema, trials.rows[test.rows])
    return keeps_delta(
        engines.real_rows.counts(ranges, test.masks, trials.outcomes[test.rows]), engines.delta
    )


def _of(trials: Trials, chosen: Tensor) -> Trials:
    return replace(trials, rows=trials.rows[chosen], outcomes=trials.outcomes[chosen])
