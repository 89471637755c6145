"""The weight of one tree's leaves that would change each row's outcome, also under rules."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.abductive.oracles import DECIMALS
from xai_torch.blocks import block_size, in_blocks
from xai_torch.data.feature_box import below
from xai_torch.models.leaves import Leaves
from xai_torch.rules.values import ValueRules

_MOST_CELLS = 2**18


@dataclass(frozen=True)
class RuleTable:
    """A connected group of rules. Each feature is cut into cells that no rule tells apart.

    Attributes:
        cells: For each feature, as `Tree.cell_weights` takes them. The missing value follows.
        possible: With an axis for each feature, 1 where the rules hold.
    """

    features: list[int]
    cells: list[Tensor]
    possible: Tensor

    def weigh(self, weights: list[Tensor]) -> Tensor:
        """`[n]` the weight of the possible combinations, from each feature's `[n, cells + 1]`."""

        def of_block(block: slice) -> Tensor:
            total = weights[0][block] @ self.possible.reshape(len(self.possible), -1)
            for factor in weights[1:]:
                total = (total.unflatten(1, (factor.shape[1], -1)) * factor[block, :, None]).sum(1)
            return total[:, 0]

        return in_blocks(of_block, len(weights[0]), block_size(self.possible.numel()))


def rule_tables(rules: ValueRules, like: Tensor) -> list[RuleTable] | None:
    """None if a rule relates features or does arithmetic, or a group has too many combinations."""
    if not all(test.is_plain for test in rules.tests):
        return None
    tables = []
    for group in sorted({tuple(sorted(group)) for group in rules.groups if group}):
        cells, examples = zip(*(_cells(rules, j, like) for j in group), strict=True)
        if math.prod(map(len, examples)) > _MOST_CELLS:
            return None
        columns = dict(zip(group, torch.meshgrid(*examples, indexing="ij"), strict=True))
        rows = torch.stack([columns.get(j, columns[group[0]]) for j in range(max(group) + 1)], -1)
        truths = [formula(rows) > 0 for formula in rules.formulas if formula.features & set(group)]
        tables.append(RuleTable(list(group), list(cells), torch.stack(truths).all(0).double()))
    return tables


def _cells(rules: ValueRules, feature: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """A feature's cells, and a value in each of them and then the missing one."""
    column = rules.schema.features[feature]
    if column.levels is None:
        constants = like.new_tensor(rules.constants(feature))
        ends = torch.stack([below(constants), constants], 1).flatten()
        ends = torch.cat([ends, like.new_full((1,), torch.inf)])
        values = ends.nan_to_num()
    else:
        values = torch.arange(len(column.all_levels), device=like.device).double()
    rows = values[:, None].expand(-1, feature + 1)
    truths = [test(rows) for test in rules.tests if test.features == {feature}]
    patterns = list(map(tuple, torch.stack(truths, 1).tolist()))
    if column.levels is None:
        kept = [i for i, pattern in enumerate(patterns) if patterns[i + 1 : i + 2] != [pattern]]
        cells = ends[kept]
    else:
        distinct = list(dict.fromkeys(patterns))
        kept = list(map(patterns.index, distinct))
        cells = like.new_tensor(list(map(distinct.index, patterns)))
    return cells, torch.cat([values[kept], like.new_full((1,), torch.nan)])


@dataclass(frozen=True)
class RuledFeatures:
    """Features whose weights rules tie together. Each list has an entry for each of them.

    Attributes:
        players: The feature's player, which has no other.
        slots: `[leaves]` which of the feature's sides each leaf has.
        held, free: `[rows, sides, cells]` and `[sides, cells]`.
    """

    table: RuleTable
    players: list[int]
    slots: list[Tensor]
    held: list[Tensor]
    free: list[Tensor]

    def weigh(self, rows: Tensor, masks: Tensor, leaves: Tensor | None) -> Tensor:
        """The possible weight in each leaf, or with None in all. `masks` has only these players."""
        weights = []
        for i, (slots, held, free) in enumerate(zip(self.slots, self.held, self.free, strict=True)):
            side = torch.zeros_like(rows) if leaves is None else slots[leaves]
            weights.append(torch.where(masks[:, i, None], held[rows, side], free[side]))
        return self.table.weigh(weights)


@dataclass(frozen=True)
class WrongLeaves:
    """Only the leaves that a mask lets a row reach are visited, so a large tree costs little more.

    Each method takes `[tests]` positions of rows, and `[tests, players]` masks.

    Attributes:
        sides, player: As in `Tree`, but the leaves have no side in a ruled feature.
        is_wrong: For positions of rows and of leaves, whether the leaf changes the row's outcome.
        held, free: `[rows, sides]` a side's weight when its player is in the mask, and when not.
    """

    leaves: Leaves
    sides: Tensor
    player: Tensor
    is_wrong: Callable[[Tensor, Tensor], Tensor]
    held: Tensor
    free: Tensor
    groups: Sequence[RuledFeatures]

    def total(self, rows: Tensor, masks: Tensor) -> Tensor:
        if self._is_compiled:
            return self._compiled(rows, masks, None)[:, 0].round(decimals=DECIMALS)
        total = rows.new_zeros(len(rows), dtype=torch.float64)
        for tests, _, factors, _ in self._pairs(rows, masks, False):
            total = total.index_add(0, tests, factors.prod(1))
        return self._conditioned(total[:, None], rows, masks)[:, 0]

    def with_each_flip(
        self, rows: Tensor, masks: Tensor, removing: bool, limit: float = math.inf
    ) -> tuple[Tensor, Tensor]:
        """The total, and `[tests, players]` that with one player added or, if `removing`, out.

        Of a total above `limit`, only that much may be known.
        """
        if self._is_compiled:
            found = self._compiled(rows, masks, removing, limit + 10.0**-DECIMALS)
            totals = found[:, :1] + found[:, 1:]
            return found[:, 0].round(decimals=DECIMALS), totals.round(decimals=DECIMALS)
        total = rows.new_zeros(len(rows), dtype=torch.float64)
        changes = total.new_zeros(masks.numel())
        for tests, cells, factors, flipped in self._pairs(rows, masks, removing):
            one = torch.ones_like(factors[:, :1])
            # Products from both ends leave out one factor without dividing by a zero.
            before = torch.cat([one, factors[:, :-1]], 1).cumprod(1)
            after = torch.cat([one, factors.flip(1)[:, :-1]], 1).cumprod(1).flip(1)
            change = (flipped - factors[:, 1:]) * (before * after)[:, 1:]
            changes = changes.index_add(0, cells.flatten(), change.flatten())
            total = total.index_add(0, tests, after[:, 0] * factors[:, 0])
        totals = self._conditioned(total[:, None] + changes.reshape(masks.shape), rows, masks)
        players = torch.arange(masks.shape[1], device=masks.device)
        for group in self.groups:
            for j in group.players:
                totals[:, j] = self.total(rows, masks ^ (players == j))
        return self._conditioned(total[:, None], rows, masks)[:, 0], totals

    @property
    def _is_compiled(self) -> bool:
        return not self.groups and devices.is_host(self.held.device)

    @property
    def _counts(self) -> bool:
        """Whether sides only say what can be reached, as in a proof."""
        return self.free.dtype == torch.bool

    @cached_property
    def _tested(self) -> tuple[Tensor, Tensor]:
        """The players that the tree tests, and for each side of each leaf its place among them."""
        found: tuple[Tensor, Tensor] = self.player[self.sides].unique(return_inverse=True)
        return found

    @cached_property
    def _arrays(self) -> list[Any]:
        from xai_torch.abductive.tree_kernel import shut_leaves

        tested, places = self._tested
        is_wrong = self.is_wrong(
            torch.arange(len(self.held), device=tested.device)[:, None],
            torch.arange(len(self.sides), device=tested.device),
        )
        wrong, admits = devices.arrays(is_wrong, self.held.T.bool())
        sides, players = self.sides.numpy().astype(np.uint32), places.numpy().astype(np.uint32)
        shut = shut_leaves(admits, sides, players, len(tested)).transpose(2, 0, 1).copy()
        padded = np.pad(wrong, ((0, 0), (0, -len(sides) % 64)))
        words = np.packbits(padded, 1, "little").view("<u8")
        if self._counts:
            # No mask reaches a leaf that lies outside the domain.
            (in_domain,) = devices.arrays(self.free.T)
            return [words & ~shut_leaves(in_domain, sides, players * 0, 1)[0].T, shut]
        lines = self.free[:1] if self.free.stride(0) == 0 else self.free
        held, free = devices.arrays(self.held, lines)
        return [words, shut, held, free, sides, players, np.count_nonzero(sides, 1)]

    def _compiled(
        self, rows: Tensor, masks: Tensor, removing: bool | None, limit: float = math.inf
    ) -> Tensor:
        """`[tests, 1 + players]` the total, and what each flip adds to it."""
        from xai_torch.abductive import tree_kernel as kernel
        from xai_torch.kernels import shared_out

        tested, shared = self._tested[0], self._arrays
        flips = {None: kernel.NO_FLIP, False: kernel.ADDING, True: kernel.REMOVING}[removing]
        positions, held = devices.arrays(rows, masks.index_select(1, tested))
        totals = np.zeros((len(rows), 1 + len(tested)))

        def weigh(part: slice) -> None:
            if self._counts:
                kernel.count(positions[part], held[part], totals[part], *shared)
            else:
                kernel.weigh(positions[part], held[part], totals[part], flips, limit, *shared)

        shared_out(weigh, len(rows), len(self.sides) * (0.3 if self._counts else 2))
        found = torch.from_numpy(totals)
        columns = torch.cat([tested.new_zeros(1), tested + 1])
        return found.new_zeros(len(rows), 1 + masks.shape[1]).index_copy_(1, columns, found)

    def _conditioned(self, totals: Tensor, rows: Tensor, masks: Tensor) -> Tensor:
        for group in self.groups:
            possible = group.weigh(rows, masks[:, group.players], None)[:, None]
            # Where no draw is possible, nothing is shown.
            totals = torch.where(possible > 0, totals / possible, torch.inf)
        return totals.round(decimals=DECIMALS)

    def _pairs(
        self, rows: Tensor, masks: Tensor, spare: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Blocks of a test with a wrong leaf: the test, each side's cell in `masks`, and factors.

        The first factor of the leaf's weight is that of the ruled features. Last come the sides'
        factors if their player is flipped.
        """
        all_tests, all_leaves = self._reached(rows, masks, spare)
        size = block_size(16 * self.sides.shape[1])
        for start in range(0, len(all_tests), size):
            tests, leaves = all_tests[start : start + size], all_leaves[start : start + size]
            row, sides = rows[tests], self.sides[leaves]
            cells = tests[:, None] * masks.shape[1] + self.player[sides]
            is_held = masks.flatten()[cells]
            held = self.held[row[:, None], sides].double()
            free = self.free[row[:, None], sides].double()
            ruled = held.new_ones(len(tests))
            for group in self.groups:
                ruled = ruled * group.weigh(row, masks[:, group.players][tests], leaves)
            factors = torch.cat([ruled[:, None], torch.where(is_held, held, free)], 1)
            yield tests, cells, factors, torch.where(is_held, free, held)

    def _reached(self, rows: Tensor, masks: Tensor, spare: bool) -> tuple[Tensor, Tensor]:
        """The wrong leaves that agree with each test's players; with `spare`, with all but one."""
        leaves = self.leaves
        flat, width = masks.flatten(), masks.shape[1]
        tests = torch.arange(len(rows), device=rows.device)
        # -1 while a player may still be spared, and else that player or none.
        steps, spared = torch.zeros_like(tests), torch.full_like(tests, -1 if spare else width)
        found = [(tests[:0], tests[:0])]
        while len(tests):
            leaf = leaves.step_leaf[steps]
            ends = (leaf >= 0).nonzero()[:, 0]
            found.append((tests[ends], leaf[ends]))
            following = leaves.forks[steps]
            sides = leaves.step_side[following]
            player = self.player[sides]
            is_held = flat[tests[:, None] * width + player]
            is_shut = is_held & (self.held[rows[tests, None], sides] == 0)
            is_spared = (spared[:, None] < 0) | (spared[:, None] == player)
            kept = ((following >= 0) & (~is_shut | is_spared)).flatten().nonzero()[:, 0]
            spared = torch.where(is_shut, player, spared[:, None]).flatten()[kept]
            tests, steps = tests[kept >> 1], following.flatten()[kept]
        tests, leaf = (torch.cat(part) for part in zip(*found, strict=True))
        wrong = self.is_wrong(rows[tests], leaf).nonzero()[:, 0]
        return tests[wrong], leaf[wrong]
