"""Exact precision and reasons on one tree."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from xai_torch.abductive.judges import DECIMALS, LOCAL, SUBSET, Found, Test, bar
from xai_torch.abductive.ranges import Ranges
from xai_torch.abductive.rule_tables import RuleTable
from xai_torch.abductive.sides import (
    RangeWeights,
    cell_weights,
    side_masses,
    sides_in_domain,
    sides_of,
)
from xai_torch.abductive.threats import RuledFeatures, Threats
from xai_torch.blocks import in_blocks
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.leaves import Leaves
from xai_torch.models.trees import TreeEnsemble
from xai_torch.verification.goal import Goal

_BLOCK_CELLS = 2**21
# Growing a reason from nothing visits every leaf, which a larger tree does not repay.
_MOST_LEAVES_TO_GROW = 2000


class Tree:
    """One tree under a distribution, and under rules if they have `tables`."""

    def __init__(
        self, core: TreeEnsemble, leaves: Leaves, distribution: Marginals, goal: Goal
    ) -> None:
        self.leaves, self.distribution, self.goal = leaves, distribution, goal
        self.outcomes = goal.outcomes_of(core.link(core.base + core.value[leaves.node]))
        self.mass = side_masses(leaves, distribution)
        self.block = max(1, _BLOCK_CELLS // len(leaves.forks))

    def judge(
        self, rows: Tensor, outcomes: Tensor, tables: list[RuleTable], certain: bool
    ) -> "TreeJudge":
        """With `certain`, leaves are counted if they can be reached, which no rounding can blur."""
        leaves, inside = self.leaves, self.leaves.admit(rows)
        free = (
            inside | sides_in_domain(leaves, self.distribution, rows)
            if certain
            else self.mass.expand(len(rows), -1)
        )
        at_rows = Ranges.at(self.goal.box.schema, rows)
        groups = [self._ruled(table, at_rows) for table in tables]
        is_ruled = torch.isin(
            leaves.feature, leaves.feature.new_tensor([j for t in tables for j in t.features])
        )

        def is_wrong(row: Tensor, leaf: Tensor) -> Tensor:
            return ~self.goal.agree(self.outcomes[leaf], outcomes[row])

        threats = Threats(
            leaves, is_wrong, inside, free, leaves.sides * ~is_ruled[leaves.sides], groups
        )
        return TreeJudge(self, threats, rows, certain)

    def within(self, threats: Threats, test: Test, ranges: Ranges, held: Tensor) -> Threats:
        """The threats to a test's own rows, whose masked features are drawn within `ranges`."""
        groups = [
            replace(group, held=self._cell_weights(group.table, ranges)) for group in threats.groups
        ]

        def is_wrong(row: Tensor, leaf: Tensor) -> Tensor:
            return threats.is_wrong(test.rows[row], leaf)

        return replace(
            threats,
            is_wrong=is_wrong,
            held=held,
            free=self.mass.expand(len(held), -1),
            groups=groups,
        )

    def _ruled(self, table: RuleTable, at_rows: Ranges) -> RuledFeatures:
        leaves, ones = self.leaves, at_rows.low.new_ones(1, at_rows.low.shape[1])
        every_level = at_rows.levels.new_ones(1, at_rows.levels.shape[1])
        anything = Ranges(
            at_rows.schema, -torch.inf * ones, torch.inf * ones, ones > 0, every_level, unseen=True
        )
        own_sides = [
            (leaves.sides * (leaves.feature[leaves.sides] == j)).amax(1) for j in table.features
        ]
        slots = [
            torch.searchsorted(sides_of(leaves, j), own)
            for j, own in zip(table.features, own_sides, strict=True)
        ]
        free = [weights[0] for weights in self._cell_weights(table, anything)]
        return RuledFeatures(table, slots, self._cell_weights(table, at_rows), free)

    def _cell_weights(self, table: RuleTable, ranges: Ranges) -> list[Tensor]:
        pairs = zip(table.features, table.cells, strict=True)
        return [
            cell_weights(self.leaves, self.distribution, j, ranges, cells) for j, cells in pairs
        ]


@dataclass(frozen=True)
class TreeJudge:
    tree: Tree
    threats: Threats
    rows: Tensor
    certain: bool

    def __call__(self, test: Test) -> tuple[Tensor, Tensor]:
        threats, rows = self.threats, test.rows
        if test.ranges is not None:
            held = self._range_weights(rows, test.ranges)
            threats, rows = (
                self.tree.within(threats, test, test.ranges, held),
                torch.arange(len(rows), device=rows.device),
            )
        error = in_blocks(
            lambda block: threats.total(rows[block], test.masks[block]), len(rows), self.tree.block
        )
        precision = (1 - error).round(decimals=DECIMALS).clamp(0, 1)
        return precision, precision

    def search(self, delta: float, costs: Tensor) -> Found:
        """Locally minimal reasons: the cheapest that three greedy searches find."""
        leaves, threats = self.tree.leaves, self.threats
        allowance = 0.5 if self.certain else 1 - bar(delta)
        everyone = torch.arange(len(self.rows), device=self.rows.device)
        ruled = torch.zeros_like(self.rows, dtype=torch.bool)
        ruled[:, [j for group in threats.groups for j in group.table.features]] = True
        on_path = self._features_of(leaves.sides[self._own_leaves()]) | ruled
        tested = self._features_of(leaves.sides.reshape(1, -1)) | ruled
        starts = [on_path, tested]
        if len(leaves.sides) <= _MOST_LEAVES_TO_GROW:
            starts.insert(0, _grown(threats, tested, allowance, costs))
        found = [_shrunk(threats, start, allowance, costs) for start in starts]
        masks, errors = (
            torch.stack(found),
            torch.stack([threats.total(everyone, mask) for mask in found]),
        )
        prices = (masks * costs).sum(-1)
        ranks = masks.sum(-1) + errors.round(decimals=DECIMALS - 3)
        best = ranks.masked_fill(prices > prices.amin(0), torch.inf).argmin(0)
        precision = (1 - errors[best, everyone]).round(decimals=DECIMALS)
        return Found(
            masks[best, everyone],
            precision,
            torch.full_like(best, SUBSET if self.certain else LOCAL),
        )

    @cached_property
    def _range_weights(self) -> RangeWeights:
        return RangeWeights(self.tree.leaves, self.tree.distribution, self.rows)

    def _own_leaves(self) -> Tensor:
        leaves = self.tree.leaves
        steps = self.rows.new_zeros(len(self.rows), dtype=torch.long)
        while (is_open := leaves.step_leaf[steps] < 0).any():
            following = leaves.forks[steps]
            is_taken = self.threats.held.gather(1, leaves.step_side[following]) & (following >= 0)
            steps = torch.where(is_open, (following * is_taken).sum(1), steps)
        return leaves.step_leaf[steps]

    def _features_of(self, sides: Tensor) -> Tensor:
        counts = self.rows.new_zeros(len(sides), self.rows.shape[1])
        return counts.scatter_add(1, self.tree.leaves.feature[sides], (sides > 0).double()) > 0


def _grown(threats: Threats, tested: Tensor, allowance: float, costs: Tensor) -> Tensor:
    """From nothing, add the feature that helps most for its cost, until the reason is good enough."""
    mask, active = torch.zeros_like(tested), torch.arange(len(tested), device=tested.device)
    prices = costs + costs.max().clamp(min=torch.finfo(costs.dtype).tiny ** 0.5) * 1e-6
    while len(active):
        error, errors = threats.with_each_flip(active, mask[active], removing=False)
        addable = (tested & ~mask)[active] & (error > allowance)[:, None]
        # Certainty counts leaves, and an impossible mask is infinitely bad.
        gains = (error[:, None].clamp(max=1e9) - errors.clamp(max=1e9)) / prices
        best, grows = gains.masked_fill(~addable, -torch.inf).argmax(1), addable.any(1)
        mask = mask.index_put((active, best), mask[active, best] | grows)
        active = active[grows & (errors.gather(1, best[:, None])[:, 0] > allowance)]
    return mask


def _shrunk(threats: Threats, mask: Tensor, allowance: float, costs: Tensor) -> Tensor:
    """Of the costliest features that can go, drop the one that is missed least, until none can."""
    active = torch.arange(len(mask), device=mask.device)
    while len(active):
        _, errors = threats.with_each_flip(active, mask[active], removing=True)
        prices = torch.where(mask[active] & (errors <= allowance), costs, -1.0)
        dearest = prices.amax(1, keepdim=True)
        best = errors.masked_fill(prices < dearest, torch.inf).argmin(1)
        active, best = active[dearest[:, 0] >= 0], best[dearest[:, 0] >= 0]
        mask = mask.index_put((active, best), mask.new_zeros(()))
    return mask
