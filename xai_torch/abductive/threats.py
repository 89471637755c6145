"""The weight of one tree's leaves that would overturn each row's outcome."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.abductive.judges import DECIMALS
from xai_torch.abductive.rule_tables import RuleTable
from xai_torch.models.leaves import Leaves

_BLOCK_CELLS = 2**18


@dataclass(frozen=True)
class RuledFeatures:
    """A group of features whose weights rules tie together. Each list has an entry for each of them.

    Attributes:
        slots: `[leaves]` which of the feature's sides each leaf has.
        held, free: `[rows, sides, cells]` and `[sides, cells]`.
    """

    table: RuleTable
    slots: list[Tensor]
    held: list[Tensor]
    free: list[Tensor]

    def weigh(self, rows: Tensor, masks: Tensor, leaves: Tensor | None) -> Tensor:
        """The weight of what is possible in each leaf, or with None anywhere. `masks` has only these features."""
        weights = []
        for i, (slots, held, free) in enumerate(zip(self.slots, self.held, self.free, strict=True)):
            side = torch.zeros_like(rows) if leaves is None else slots[leaves]
            weights.append(torch.where(masks[:, i, None], held[rows, side], free[side]))
        return self.table.weigh(weights)


@dataclass(frozen=True)
class Threats:
    """Only the leaves that a mask lets a row reach are visited, so a large tree costs little more than a small one.

    Each method takes `[tests]` positions of rows, and `[tests, features]` masks.

    Attributes:
        is_wrong: For positions of rows and of leaves, whether the leaf changes the row's outcome.
        held, free: `[rows, sides]` a side's weight when its feature is in the mask, and when it is not.
        sides: The leaves' sides, without those of ruled features.
    """

    leaves: Leaves
    is_wrong: Callable[[Tensor, Tensor], Tensor]
    held: Tensor
    free: Tensor
    sides: Tensor
    groups: Sequence[RuledFeatures]

    def total(self, rows: Tensor, masks: Tensor) -> Tensor:
        if self._is_compiled:
            return self._compiled(rows, masks, None)[:, 0].round(decimals=DECIMALS)
        total = rows.new_zeros(len(rows), dtype=torch.float64)
        for tests, _, factors, _ in self._pairs(rows, masks, False):
            total = total.index_add(0, tests, factors.prod(1))
        return self._conditioned(total[:, None], rows, masks)[:, 0]

    def with_each_flip(self, rows: Tensor, masks: Tensor, removing: bool) -> tuple[Tensor, Tensor]:
        """The total, and `[tests, features]` that with one feature added to the mask or, if `removing`, taken out."""
        if self._is_compiled:
            found = self._compiled(rows, masks, removing)
            return found[:, 0].round(decimals=DECIMALS), (found[:, :1] + found[:, 1:]).round(
                decimals=DECIMALS
            )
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
        features = torch.arange(masks.shape[1], device=masks.device)
        for j in (j for group in self.groups for j in group.table.features):
            totals = torch.where(
                features == j, self.total(rows, masks ^ (features == j))[:, None], totals
            )
        return self._conditioned(total[:, None], rows, masks)[:, 0], totals

    @property
    def _is_compiled(self) -> bool:
        return not self.groups and devices.is_host(self.held.device)

    @cached_property
    def _tested(self) -> tuple[Tensor, Tensor]:
        """The features that the tree tests, and for each side of each leaf its place among those."""
        found: tuple[Tensor, Tensor] = self.leaves.feature[self.sides].unique(return_inverse=True)
        return found

    @cached_property
    def _arrays(self) -> list[Any]:
        from xai_torch.abductive.threat_kernel import shut_leaves

        rows, leaves = (
            torch.arange(len(own), device=own.device) for own in (self.held, self.sides)
        )
        lines = self.free[:1] if self.free.stride(0) == 0 else self.free
        wrong, shuts, held, free = devices.arrays(
            self.is_wrong(rows[:, None], leaves), self.held.T == 0, self.held, lines
        )
        sides, features = (own.numpy().astype(np.uint32) for own in (self.sides, self._tested[1]))
        shut = np.ascontiguousarray(
            shut_leaves(shuts, sides, features, len(self._tested[0])).transpose(2, 0, 1)
        )
        words = np.packbits(np.pad(wrong, ((0, 0), (0, -len(leaves) % 64))), 1, "little").view(
            "<u8"
        )
        return [words, shut, held, free, sides, features, np.count_nonzero(sides, 1)]

    def _compiled(self, rows: Tensor, masks: Tensor, removing: bool | None) -> Tensor:
        """`[tests, 1 + features]` the total, and what each flip adds to it."""
        from xai_torch.abductive import threat_kernel as kernel
        from xai_torch.kernels import shared_out

        tested, shared = self._tested[0], self._arrays
        flips = (
            kernel.NO_FLIP if removing is None else kernel.REMOVING if removing else kernel.ADDING
        )
        own = [*devices.arrays(rows, masks[:, tested]), np.zeros((len(rows), 1 + len(tested)))]
        shared_out(
            lambda part: kernel.weigh(own[0][part], own[1][part], own[2][part], flips, *shared),
            len(rows),
            2 * len(self.sides),
        )
        found = torch.from_numpy(own[2])
        return found.new_zeros(len(rows), 1 + masks.shape[1]).index_copy_(
            1, torch.cat([tested.new_zeros(1), tested + 1]), found
        )

    def _conditioned(self, totals: Tensor, rows: Tensor, masks: Tensor) -> Tensor:
        for group in self.groups:
            possible = group.weigh(rows, masks[:, group.table.features], None)[:, None]
            # Where no draw is possible, nothing is shown.
            totals = torch.where(possible > 0, totals / possible, torch.inf)
        return totals.round(decimals=DECIMALS)

    def _pairs(
        self, rows: Tensor, masks: Tensor, spare: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Blocks of a test with a wrong leaf: the test, each side's cell in `masks`, and the factors of its weight.

        The first factor is that of the ruled features. Last come the sides' factors if their feature is flipped.
        """
        all_tests, all_leaves = self._reached(rows, masks, spare)
        size = max(1, _BLOCK_CELLS // self.sides.shape[1])
        for start in range(0, len(all_tests), size):
            tests, leaves = all_tests[start : start + size], all_leaves[start : start + size]
            own, sides = rows[tests], self.sides[leaves]
            cells = tests[:, None] * masks.shape[1] + self.leaves.feature[sides]
            is_held = masks.flatten()[cells]
            held, free = (
                self.held[own[:, None], sides].double(),
                self.free[own[:, None], sides].double(),
            )
            ruled = held.new_ones(len(tests))
            for group in self.groups:
                ruled = ruled * group.weigh(own, masks[:, group.table.features][tests], leaves)
            factors = torch.cat([ruled[:, None], torch.where(is_held, held, free)], 1)
            yield tests, cells, factors, torch.where(is_held, free, held)

    def _reached(self, rows: Tensor, masks: Tensor, spare: bool) -> tuple[Tensor, Tensor]:
        """The wrong leaves that agree with each test's held features, or with `spare` with all but one."""
        leaves, flat, width = self.leaves, masks.flatten(), masks.shape[1]
        tests = torch.arange(len(rows), device=rows.device)
        # -1 while a feature may still be spared, and else that feature or none.
        steps, spared = torch.zeros_like(tests), torch.full_like(tests, -1 if spare else width)
        found = [(tests[:0], tests[:0])]
        while len(tests):
            leaf = leaves.step_leaf[steps]
            ends = (leaf >= 0).nonzero()[:, 0]
            found.append((tests[ends], leaf[ends]))
            following = leaves.forks[steps]
            sides = leaves.step_side[following]
            feature = leaves.feature[sides]
            is_shut = flat[tests[:, None] * width + feature] & (
                self.held[rows[tests, None], sides] == 0
            )
            goes_on = (following >= 0) & (
                ~is_shut | (spared[:, None] < 0) | (spared[:, None] == feature)
            )
            kept = goes_on.flatten().nonzero()[:, 0]
            spared = torch.where(is_shut, feature, spared[:, None]).flatten()[kept]
            tests, steps = tests[kept >> 1], following.flatten()[kept]
        tests, leaf = (torch.cat(part) for part in zip(*found, strict=True))
        wrong = self.is_wrong(rows[tests], leaf).nonzero()[:, 0]
        return tests[wrong], leaf[wrong]
