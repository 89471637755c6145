"""Exact Shapley values of a sum of trees in the marginal game, without listing coalitions.

Take a row, a background row and a leaf. If `p` of the leaf's features lead there only with the row's value, `n` only
with the background's, and none with neither, then each of the `p` gains the leaf's value times
`(p - 1)! n! / (p + n)!`, and each of the `n` loses it times `p! (n - 1)! / (p + n)!`.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import beta
from torch import Tensor

from xai_torch import devices
from xai_torch.models.box import BlackBox
from xai_torch.models.leaves import Leaves, leaves_of
from xai_torch.models.outputs import Readout
from xai_torch.models.trees import TreeEnsemble
from xai_torch.sampling.blocks import blocks_of
from xai_torch.sampling.draws import onto
from xai_torch.shapley.games.base import grouping

_MOST_DEPTH, _MOST_TABLE_DEPTH = 400, 8
_GROUPS = 8
_BLOCK_CELLS, _FRONTIER = 2**21, 2**16
_WORD = 62


def is_sum_of_trees(box: BlackBox, readout: Readout) -> bool:
    core, is_linear = box.core, readout.scale == "raw" or box.output == "probability"
    return isinstance(core, TreeEnsemble) and core.link_name == "identity" and is_linear and core.depth <= _MOST_DEPTH


class _Frontier(NamedTuple):
    """Nodes that some hybrid of a row and a background row reaches.

    Attributes:
        pair: `row * backgrounds + background`.
        taken: `[nodes, 2 * words]` as bits, the features taken from the row, and those from the background.
        counts: `[nodes, 2]` how many of each.
    """

    node: Tensor
    pair: Tensor
    taken: Tensor
    counts: Tensor

    def at(self, index: Tensor | slice) -> "_Frontier":
        return _Frontier(*(part[index] for part in self))


class TreeValues:
    def __init__(self, box: BlackBox, background: Tensor, population: int) -> None:
        assert isinstance(box.core, TreeEnsemble)
        self._core, self._background = box.core, background
        self._is_mirrored = box.classes is not None and box.outputs.width == 1
        groups = grouping(len(background), population, background, _GROUPS)
        # The mean over the background, then its deviations.
        self._weights = torch.cat([torch.ones_like(background[:, :1]), groups - groups.mean(0)], 1) / len(background)
        p, n = np.indices((self._core.depth + 2,) * 2)
        gains = np.where(p > 0, beta(p.clip(min=1), n + 1), 0.0)
        self._shares = onto(np.stack([gains, gains.T], -1), background)

    def __call__(self, rows: Tensor, targets: Tensor) -> Tensor:
        """`[rows, 1 + groups, features]`: the values, then deviations whose squares sum to their variance."""
        core, values = self._core, rows.new_zeros(len(rows), self._weights.shape[1], rows.shape[1])
        for target in sorted(set(targets.tolist())):
            own = (targets == target).nonzero()[:, 0]
            column, sign = (0, 2 * target - 1) if self._is_mirrored else (target, 1)
            width = core.value.shape[1]
            is_counted, worth = core.first_output == column // width * width, core.value[:, column % width]
            # A table has an entry for each way that two rows can meet a leaf's conditions.
            has_tables = core.depth <= _MOST_TABLE_DEPTH and 16 * len(own) * len(self._background) >= 4**core.depth
            routes = (self._by_walks, self._by_tables), (self._by_compiled_walks, self._by_compiled_tables)
            found = routes[devices.is_host(rows.device)][has_tables](rows[own], is_counted, worth)
            values = values.index_copy(0, own, found * (sign / core.divisor))
        return values

    @cached_property
    def _leaves(self) -> Leaves:
        leaves = leaves_of(self._core)
        assert leaves is not None
        return leaves

    @cached_property
    def _by_pattern(self) -> Tensor:
        """`[background's, row's, slots]` each slot's share of a leaf, by the conditions that each misses as bits."""
        slots = self._leaves.sides.shape[1]
        misses = onto(np.arange(2**slots)[:, None] >> np.arange(slots) & 1, self._background)
        shares = self._shares[misses.sum(1)[:, None], misses.sum(1)]
        is_reached = (misses[:, None] * misses).sum(-1, keepdim=True) == 0
        return is_reached * (shares[..., :1] * misses[:, None] - shares[..., 1:] * misses)

    def _by_tables(self, rows: Tensor, is_counted: Tensor, worth: Tensor) -> Tensor:
        leaves, (size, _, slots), parts = self._leaves, self._by_pattern.shape, self._weights.shape[1]
        chosen = is_counted[leaves.tree].nonzero()[:, 0]
        theirs, own = (~leaves.admit(table).T.contiguous() for table in (self._background, rows))
        values = rows.new_zeros(rows.shape[1], len(rows), parts)
        step = max(1, _BLOCK_CELLS // (max(size, len(rows), len(self._background)) * slots * parts))
        for block in (chosen[start : start + step] for start in range(0, len(chosen), step)):
            sides, first = leaves.sides[block], size * torch.arange(len(block), device=rows.device)[:, None]
            weights = (worth[leaves.node[block], None, None] * self._weights).flatten(0, 1)
            met = weights.new_zeros(len(block) * size, parts).index_add(
                0, (first + _bits(theirs, sides)).flatten(), weights
            )
            table = torch.einsum("lbg,brs->slrg", met.reshape(len(block), size, parts), self._by_pattern).flatten(1, 2)
            places = first + _bits(own, sides)
            for slot in range(slots):
                values.index_add_(0, leaves.feature[sides[:, slot]], table[slot][places])
        return values.permute(1, 2, 0)

    def _by_compiled_tables(self, rows: Tensor, is_counted: Tensor, worth: Tensor) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.tree_kernels import by_tables

        leaves, chosen = self._leaves, is_counted[self._leaves.tree]
        theirs, patterns = leaves.admit(self._background).T, self._by_pattern.mT.flatten(1)
        shared = devices.arrays(
            theirs, leaves.sides[chosen], leaves.feature, worth[leaves.node[chosen]], self._weights, patterns
        )
        values = rows.new_zeros(len(rows), self._weights.shape[1], rows.shape[1])

        def work(part: slice) -> None:
            own = np.zeros(values[part].shape[::-1])
            by_tables(own, *devices.arrays(leaves.admit(rows[part]).T), *shared)
            values.numpy()[part] = own.T

        shared_out(work, len(rows), leaves.sides.numel() * self._weights.shape[1] / 2)
        return values

    def _by_compiled_walks(self, rows: Tensor, is_counted: Tensor, worth: Tensor) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.tree_kernels import by_walks

        shared = [
            *devices.arrays(self._background, self._core.roots[is_counted], worth, self._shares),
            *self._core.layout[:4],
        ]
        background, trees = shared[0], len(shared[1])

        def of_block(block: Tensor) -> Tensor:
            (own,), values = devices.arrays(block), np.zeros((len(block), *background.shape))
            shared_out(lambda part: by_walks(values[part], own[part], *shared), len(own), 200 * trees * len(background))
            return self._weights.T @ torch.from_numpy(values)

        return torch.cat([of_block(rows[own]) for own in blocks_of(len(rows), max(1, _BLOCK_CELLS // background.size))])

    def _by_walks(self, rows: Tensor, is_counted: Tensor, worth: Tensor) -> Tensor:
        roots, (size, d), parts = self._core.roots[is_counted], self._background.shape, []
        step = max(1, min(_BLOCK_CELLS // (size * d), _FRONTIER // (size * len(roots))))
        for block in (rows[start : start + step] for start in range(0, len(rows), step)):
            values, count = rows.new_zeros(len(block) * size * d), len(block) * size * len(roots)
            for start in range(0, count, _FRONTIER):
                units = torch.arange(start, min(count, start + _FRONTIER), device=rows.device)
                nothing = units.new_zeros(len(units), 2 * (d // _WORD + 1)), units.new_zeros(len(units), 2)
                self._descend(_Frontier(roots[units % len(roots)], units // len(roots), *nothing), block, worth, values)
            parts.append(self._weights.T @ values.reshape(len(block), size, d))
        return torch.cat(parts)

    def _descend(self, frontier: _Frontier, rows: Tensor, worth: Tensor, values: Tensor) -> Tensor:
        """Add to `values`, and give `[nodes, 2]` what the leaves below each node owe a feature of either kind."""
        if (count := len(frontier.node)) > _FRONTIER:
            halves = slice(count // 2), slice(count // 2, None)
            return torch.cat([self._descend(frontier.at(half), rows, worth, values) for half in halves])
        core, (size, d) = self._core, self._background.shape
        owed = worth[frontier.node, None] * self._shares[frontier.counts[:, 0], frontier.counts[:, 1]]
        if not len(splits := (core.branches[frontier.node, 0] != frontier.node).nonzero()[:, 0]):
            return owed
        node, pair, taken, counts = frontier.at(splits)
        feature = core.feature[node]
        own, theirs = (
            core.child(node, rows[pair // size, feature]),
            core.child(node, self._background[pair % size, feature]),
        )
        words, bit = 2 * (feature // _WORD)[:, None] + torch.arange(2, device=node.device), 1 << feature % _WORD
        is_taken = taken.gather(1, words) & bit[:, None] != 0
        forks = ((own != theirs) & ~is_taken.any(1)).nonzero()[:, 0]
        # A fork goes on in place with the row's value, and at the end with the background's.
        copies = torch.arange(len(node), len(node) + len(forks), device=node.device)
        node = torch.cat([torch.where(is_taken[:, 1], theirs, own), theirs[forks]])
        pair, taken, counts = (torch.cat([part, part[forks]]) for part in (pair, taken, counts))
        for side, places in enumerate((forks, copies)):
            taken[places, words[forks, side]] += bit[forks]
            counts[places, side] += 1
        below = self._descend(_Frontier(node, pair, taken, counts), rows, worth, values)
        values.index_add_(0, pair[forks] * d + feature[forks], below[forks, 0] - below[copies, 1])
        return owed.index_copy(0, splits, below[: len(splits)].index_add(0, forks, below[copies]))


def _bits(misses: Tensor, sides: Tensor) -> Tensor:
    """`[leaves, rows]` which of a leaf's conditions each row misses, from `[sides, rows]`."""
    bits = misses.new_zeros(len(sides), misses.shape[1], dtype=torch.uint8)
    for slot in range(sides.shape[1]):
        bits = bits.add(misses[sides[:, slot]], alpha=1 << slot)
    return bits.long()
