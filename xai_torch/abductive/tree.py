"""Exact precision and reasons on one tree, whose players are drawn independently."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.oracles import DECIMALS, Candidates, threshold
from xai_torch.abductive.search import LOCAL, SUBSET, Found
from xai_torch.abductive.wrong_leaves import RuledFeatures, RuleTable, WrongLeaves
from xai_torch.blocks import block_size, blocks_of, in_blocks
from xai_torch.core.game import Game
from xai_torch.data.feature_box import Regions, above
from xai_torch.devices import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.leaves import Leaves, PlayerLeaves
from xai_torch.models.trees import TreeEnsemble
from xai_torch.verification.decision import decision_of

# Growing a reason from nothing visits every leaf, which a larger tree does not repay.
_MOST_LEAVES_TO_GROW = 2000


class Tree(PlayerLeaves):
    """One tree under a product distribution, and under rules if they have `tables`.

    Each leaf has one independent factor for each of its players.

    Args:
        joint_rows: The data, if a player's features come together from one of its rows.
    """

    def __init__(
        self,
        game: Game,
        leaves: Leaves,
        marginals: Marginals,
        joint_rows: Tensor | None,
        tables: list[RuleTable],
    ) -> None:
        core = game.box.core
        assert isinstance(core, TreeEnsemble)
        super().__init__(leaves, game.players)
        self.game = game
        self.marginals = marginals
        self.tables = tables
        self.block = block_size(leaves.forks.numel())
        self.outcomes = decision_of(game).outcomes_of(
            core.link(core.base + core.value[leaves.node])
        )
        self._joint_rows = joint_rows

    @cached_property
    def mass(self) -> Tensor:
        """`[sides]` the chance that a draw lies inside each side."""
        mass, rows = (
            self.joined(_side_masses(self.leaves, self.marginals)[None])[0],
            self._joint_rows,
        )
        if rows is None or not len(self.members):
            return mass
        counts, plain = torch.zeros_like(mass), len(self.leaves.feature)
        for block in blocks_of(len(rows), block_size(2 * len(self.player))):
            counts += self.admit(rows[block]).sum(0)
        return torch.cat([mass[:plain], counts[plain:] / len(rows)])

    def oracle(self, rows: Tensor, outcomes: Tensor, proves: bool = False) -> "TreeOracle":
        """If it `proves`, leaves count if they can be reached, which no rounding can blur."""
        inside = self.leaves.admit(rows)
        if proves:
            free = self.joined(inside | _sides_in_domain(self.leaves, self.marginals, rows))
        else:
            free = self.mass.expand(len(rows), -1)
        groups = [self._ruled(table, rows) for table in self.tables]
        ruled = [player for group in groups for player in group.players]
        is_ruled = torch.isin(self.player, self.player.new_tensor(ruled))

        def is_wrong(row: Tensor, leaf: Tensor) -> Tensor:
            return ~decision_of(self.game).agree(self.outcomes[leaf], outcomes[row])

        sides = self.sides * ~is_ruled[self.sides]
        held = self.joined(inside)
        wrong = WrongLeaves(self.leaves, sides, self.player, is_wrong, held, free, groups)
        return TreeOracle(self, wrong, rows, proves)

    def table_weights(self, table: RuleTable, ranges: Regions) -> list[Tensor]:
        pairs = zip(table.features, table.cells, strict=True)
        return [self.cell_weights(feature, ranges, cells) for feature, cells in pairs]

    def sides_of(self, feature: int) -> Tensor:
        """Side 0, which admits everything, and then a feature's plain sides."""
        numbers = torch.arange(len(self.leaves.feature), device=self.player.device)
        return ((self.leaves.feature == feature) | (numbers == 0)).nonzero()[:, 0]

    def cell_weights(self, feature: int, ranges: Regions, cells: Tensor) -> Tensor:
        """`[rows, sides_of, cells + 1]` a range's share in each side and cell, and of missing.

        A range without mass, such as one value, has weight 1 wherever it reaches.

        Args:
            cells: For a number, each cell's greatest value. For a category, each level's cell.
        """
        leaves, sides = self.leaves, self.sides_of(feature)
        if ranges.schema.features[feature].levels is None:
            low, high = (end[:, None, None] for end in ranges.ends(feature))
            starts = torch.cat([cells.new_full((1,), -torch.inf), above(cells[:-1])])
            low = leaves.low[sides, None].maximum(starts).maximum(low)
            high = leaves.high[sides, None].minimum(cells).minimum(high)
            mass = self.marginals.share_between(feature, low, high)
            reach = (low <= high).double()
        else:
            allowed = ranges.codes(feature).double()
            admitted = (leaves.admit_codes(len(cells))[sides] | (sides == 0)[:, None]).double()
            members = cells[:, None] == torch.arange(int(cells.max()) + 1, device=cells.device)
            shares = allowed * self.marginals.code_shares(feature, len(cells))
            mass = torch.einsum("rl,sl,lc->rsc", shares, admitted, members.double())
            reach = torch.einsum("rl,sl,lc->rsc", allowed, admitted, members.double())
        missing = (ranges.missing[:, feature, None] & leaves.missing[sides]).double()[..., None]
        mass = torch.cat([mass, missing * self.marginals.missing_share[feature]], -1)
        total = mass[:, :1].sum(-1, keepdim=True)
        return torch.where(total > 0, mass / total, torch.cat([reach, missing], -1))

    def _ruled(self, table: RuleTable, rows: Tensor) -> RuledFeatures:
        leaves, at_rows = self.leaves, Regions.at(self.game.box.schema, rows)
        end = rows.new_full((1, rows.shape[1]), torch.inf)
        every_level = at_rows.levels.new_ones(1, at_rows.levels.shape[1])
        anything = Regions(at_rows.schema, -end, end, end > 0, every_level, unseen=True)
        slots = []
        for j in table.features:
            side = (leaves.sides * (leaves.feature[leaves.sides] == j)).amax(1)
            slots.append(torch.searchsorted(self.sides_of(j), side))
        players = self.game.players.ids[table.features].tolist()
        free = [weights[0] for weights in self.table_weights(table, anything)]
        return RuledFeatures(table, players, slots, self.table_weights(table, at_rows), free)


@dataclass(frozen=True)
class TreeOracle:
    tree: Tree
    wrong: WrongLeaves
    rows: Tensor
    proves: bool

    def __call__(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        wrong, rows, masks = self.wrong, candidates.rows, candidates.masks
        if candidates.ranges is not None:
            wrong = self._within(rows, candidates.ranges)
            rows = torch.arange(len(rows), device=rows.device)
        size = self.tree.block
        error = in_blocks(lambda block: wrong.total(rows[block], masks[block]), len(rows), size)
        precision = (1 - error).round(decimals=DECIMALS).clamp(0, 1)
        return precision, precision

    def search(self, delta: float, costs: Tensor) -> Found:
        """Locally minimal reasons: the cheapest that three greedy searches find."""
        sides, wrong = self.tree.sides, self.wrong
        allowance = 0.5 if self.proves else 1 - threshold(delta)
        everyone = torch.arange(len(self.rows), device=self.rows.device)
        ruled = self.rows.new_zeros(len(self.rows), len(costs), dtype=torch.bool)
        ruled[:, [player for group in wrong.groups for player in group.players]] = True
        on_path = self._players_of(sides[self._reached_leaves()]) | ruled
        tested = self._players_of(sides.reshape(1, -1)) | ruled
        starts = [on_path, tested]
        if len(sides) <= _MOST_LEAVES_TO_GROW:
            starts.insert(0, _grown(wrong, tested, allowance, costs))
        found = [_shrunk(wrong, start, allowance, costs) for start in starts]
        masks = torch.stack(found)
        errors = torch.stack([wrong.total(everyone, mask) for mask in found])
        prices = (masks * costs).sum(-1)
        ranks = masks.sum(-1) + errors.round(decimals=DECIMALS - 3)
        best = ranks.masked_fill(prices > prices.amin(0), torch.inf).argmin(0)
        precision = (1 - errors[best, everyone]).round(decimals=DECIMALS)
        proved = torch.full_like(best, SUBSET if self.proves else LOCAL)
        return Found(masks[best, everyone], precision, proved)

    def _within(self, rows: Tensor, ranges: Regions) -> WrongLeaves:
        """The wrong leaves of some rows, none repeated, whose kept features lie in `ranges`."""
        tree = self.tree
        last, all_shares = self._last_ranges
        shares = all_shares[rows]
        for j in ranges.changed_from(last[rows]):
            count = len(ranges.schema.features[j].all_levels)
            cells = shares.new_zeros(count) if count else shares.new_full((1,), torch.inf)
            weights = tree.cell_weights(j, ranges, cells).sum(-1).clamp(max=1)
            shares = shares.index_copy(1, tree.sides_of(j), weights)
        for known, new in zip((*last.parts, all_shares), (*ranges.parts, shares), strict=True):
            known.index_copy_(0, rows, new)
        return replace(
            self.wrong,
            is_wrong=lambda row, leaf: self.wrong.is_wrong(rows[row], leaf),
            held=tree.joined(shares),
            free=tree.mass.expand(len(rows), -1),
            groups=[
                replace(group, held=tree.table_weights(group.table, ranges))
                for group in self.wrong.groups
            ],
        )

    @cached_property
    def _last_ranges(self) -> tuple[Regions, Tensor]:
        """With each side's share of them. Widening moves one feature, so the others' are kept."""
        at_rows = Regions.at(self.tree.game.box.schema, self.rows)
        return at_rows, self.tree.leaves.admit(self.rows).double()

    def _reached_leaves(self) -> Tensor:
        leaves = self.tree.leaves
        steps = self.rows.new_zeros(len(self.rows), dtype=torch.long)
        while (is_open := leaves.step_leaf[steps] < 0).any():
            following = leaves.forks[steps]
            is_taken = self.wrong.held.gather(1, leaves.step_side[following]) & (following >= 0)
            steps = torch.where(is_open, (following * is_taken).sum(1), steps)
        return leaves.step_leaf[steps]

    def _players_of(self, sides: Tensor) -> Tensor:
        counts = self.rows.new_zeros(len(sides), len(self.tree.game.players))
        return counts.scatter_add(1, self.tree.player[sides], (sides > 0).double()) > 0


def _grown(wrong: WrongLeaves, tested: Tensor, allowance: float, costs: Tensor) -> Tensor:
    """From nothing, add the player that helps most for its cost, until the reason is enough."""
    mask = torch.zeros_like(tested)
    active = torch.arange(len(tested), device=tested.device)
    prices = costs + costs.max().clamp(min=torch.finfo(costs.dtype).tiny ** 0.5) * 1e-6
    while len(active):
        kept = mask.index_select(0, active)
        error, errors = wrong.with_each_flip(active, kept, removing=False)
        addable = tested.index_select(0, active) & ~kept & (error > allowance)[:, None]
        # A proof counts leaves, and an impossible mask is infinitely bad.
        gains = (error[:, None].clamp(max=1e9) - errors.clamp(max=1e9)) / prices
        best = gains.masked_fill(~addable, -torch.inf).max(1).indices
        grows = addable.any(1)
        mask = mask.index_put((active, best), mask[active, best] | grows)
        active = active[grows & (errors.gather(1, best[:, None])[:, 0] > allowance)]
    return mask


def _shrunk(wrong: WrongLeaves, mask: Tensor, allowance: float, costs: Tensor) -> Tensor:
    """Of the costliest players that can go, drop the one that is missed least, until none can."""
    active = torch.arange(len(mask), device=mask.device)
    while len(active):
        kept = mask.index_select(0, active)
        _, errors = wrong.with_each_flip(active, kept, removing=True, limit=allowance)
        prices = torch.where(kept & (errors <= allowance), costs, -1.0)
        dearest = prices.amax(1, keepdim=True)
        best = errors.masked_fill(prices < dearest, torch.inf).min(1).indices
        shrinks = dearest[:, 0] >= 0
        active = active[shrinks]
        mask = mask.index_put((active, best[shrinks]), mask.new_zeros(()))
    return mask


def _side_masses(leaves: Leaves, marginals: Marginals) -> Tensor:
    shares = marginals.level_shares()
    mass = (leaves.admit_codes(shares.shape[1]) * shares[leaves.feature]).sum(1)
    numbers = defaultdict(list)
    for side, j in enumerate(leaves.feature.masked_fill(leaves.is_category, -1).tolist()):
        numbers[j].append(side)
    for j in numbers.keys() - {-1}:
        sides = to_device(np.array(numbers[j]), mass)
        mass[sides] = marginals.share_between(j, leaves.low[sides], leaves.high[sides])
    mass = mass + leaves.missing * marginals.missing_share[leaves.feature]
    return torch.cat([mass.new_ones(1), mass[1:]])


def _sides_in_domain(leaves: Leaves, data: Marginals, rows: Tensor) -> Tensor:
    """`[rows, sides]` whether a side holds any value of the data's domain, extended to a row."""
    extends = (rows < data.least) | (rows > data.greatest) | (data.whole & (rows % 1 > 0))
    extends |= data.least.isnan() & ~rows.isnan()
    # Most rows lie inside the data's domain, and share the first answer.
    unusual = extends.any(1).nonzero()[:, 0]
    asked = torch.cat([data.least[None], rows[unusual]])
    feature = leaves.feature
    least = torch.fmin(data.least, asked)[:, feature]
    greatest = torch.fmax(data.greatest, asked)[:, feature]
    whole = (data.whole & (asked.nan_to_num(0.0) % 1 == 0))[:, feature]
    first = torch.where(whole, leaves.low.ceil(), leaves.low)
    has_number = first.maximum(least) <= leaves.high.minimum(greatest)
    codes = torch.arange(max(1, int(data.level_counts.max())), device=rows.device)
    has_level = (leaves.admit_codes(len(codes)) & (codes < data.level_counts[feature, None])).any(1)
    found = torch.where(leaves.is_category, has_level, has_number)
    found |= leaves.missing & (data.present < data.count)[feature]
    # Laid out side by side, as `Leaves.admit` gives its answers.
    return found[:1].T.repeat(1, len(rows)).index_copy_(1, unusual, found[1:].T).T
