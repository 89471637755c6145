"""Exact Shapley values of a sum of trees in the marginal game, without listing coalitions.

Take a row, a background row and a leaf. If `p` of the leaf's features lead there only with the row's value, `n` only
with the background's, and none with neither, then each of the `p` gains the leaf's value times
`(p - 1)! n! / (p + n)!`, and each of the `n` loses it times `p! (n - 1)! / (p + n)!`.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import beta
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import in_blocks
from xai_torch.models.box import BlackBox
from xai_torch.models.leaves import Leaves, leaves_of
from xai_torch.models.outputs import Readout
from xai_torch.models.trees import TreeEnsemble
from xai_torch.sampling.chunks import with_room
from xai_torch.sampling.draws import onto
from xai_torch.shapley.games.base import grouping

_MOST_DEPTH, _MOST_SLOTS = 400, 8
# Listing the leaves is repaid by this many pairs of a row and a background row, for each node of a tree.
_PAIRS_A_NODE = 8
# What walking one pair through one tree costs, in additions to a table.
_WALK_COST, _NEVER = 250, 1e30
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
        self._bits = onto(1 << np.arange(_WORD), background)
        self._shares = onto(np.stack([gains, gains.T], -1), background)

    def __call__(self, rows: Tensor, targets: Tensor) -> Tensor:
        """`[rows, 1 + groups, features]`: the values, then deviations whose squares sum to their variance."""
        core, values = self._core, rows.new_zeros(len(rows), self._weights.shape[1], rows.shape[1])
        routes = (self._by_compiled_tables, self._by_compiled_walks)
        tensor_routes = (self._by_tables, self._by_walks)
        for target in sorted(set(targets.tolist())):
            own = (targets == target).nonzero()[:, 0]
            column, sign = (0, 2 * target - 1) if self._is_mirrored else (target, 1)
            width = core.value.shape[1]
            is_counted, worth = core.first_output == column // width * width, core.value[:, column % width]
            has_table = self._suits_tables(len(own))
            for route, on_tensors, trees in zip(routes, tensor_routes, (has_table, ~has_table), strict=True):
                if (trees := trees & is_counted).any():
                    found = (
                        route(rows[own], trees, worth)
                        if devices.is_host(rows.device)
                        else with_room(partial(on_tensors, rows[own], trees, worth), rows.device)
                    )
                    values = values.index_add(0, own, found * (sign / core.divisor))
        return values

    def _suits_tables(self, rows: int) -> Tensor:
        """`[trees]`. A leaf's table has an entry for each way that two rows can meet its conditions, one a feature."""
        (size, parts), roots = self._weights.shape, self._core.roots
        is_host, nodes = devices.is_host(roots.device), len(self._core.feature) / len(roots)
        if (is_host and rows * size < _PAIRS_A_NODE * nodes) or self._few_leaves is None:
            return torch.zeros_like(roots, dtype=torch.bool)
        sides = self._leaves.sides
        slots = ((sides > 0) * torch.arange(1, sides.shape[1] + 1, device=sides.device)).amax(1).double()
        costs = parts * slots * ((2**slots).clamp(max=size) * 2**slots / 8 + size + rows)
        costs = costs.new_zeros(len(roots)).index_add(
            0, self._leaves.tree, costs.masked_fill(slots > _MOST_SLOTS, _NEVER)
        )
        # As tensor operations, walks are always the slower.
        return costs < (_WALK_COST * rows * size if is_host else _NEVER)

    @cached_property
    def _few_leaves(self) -> Leaves | None:
        return leaves_of(self._core, len(self._core.roots) * 2**_MOST_SLOTS)

    @property
    def _leaves(self) -> Leaves:
        assert self._few_leaves is not None
        return self._few_leaves

    @cached_property
    def _by_pattern(self) -> Tensor:
        """`[background's, row's, slots]` each slot's share of a leaf, by the conditions that each misses as bits."""
        slots = min(self._leaves.sides.shape[1], _MOST_SLOTS)
        misses = onto(np.arange(2**slots)[:, None] >> np.arange(slots) & 1, self._background)
        shares = self._shares[misses.sum(1)[:, None], misses.sum(1)]
        is_reached = (misses[:, None] * misses).sum(-1, keepdim=True) == 0
        return is_reached * (shares[..., :1] * misses[:, None] - shares[..., 1:] * misses)

    def _by_tables(self, rows: Tensor, is_counted: Tensor, worth: Tensor, room: int) -> Tensor:
        leaves, (size, _, slots), parts = self._leaves, self._by_pattern.shape, self._weights.shape[1]
        chosen = is_counted[leaves.tree].nonzero()[:, 0]
        theirs, own = (~leaves.admit(table).T.contiguous() for table in (self._background, rows))
        values = rows.new_zeros(rows.shape[1], len(rows), parts)
        step = max(1, room * _BLOCK_CELLS // (max(size, len(rows), len(self._background)) * slots * parts))
        for block in (chosen[start : start + step] for start in range(0, len(chosen), step)):
            sides, first = leaves.sides[block][:, :slots], size * torch.arange(len(block), device=rows.device)[:, None]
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
            theirs,
            leaves.sides[chosen, :_MOST_SLOTS],
            leaves.feature,
            worth[leaves.node[chosen]],
            self._weights,
            patterns,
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

        return in_blocks(lambda own: of_block(rows[own]), len(rows), max(1, _BLOCK_CELLS // background.size))

    def _by_walks(self, rows: Tensor, is_counted: Tensor, worth: Tensor, room: int) -> Tensor:
        roots, (size, d) = self._core.roots[is_counted], self._background.shape
        most = room * _FRONTIER
        step = max(1, min(room * _BLOCK_CELLS // (size * d), most // (size * len(roots))))

        def of_block(block: Tensor) -> Tensor:
            values, count = rows.new_zeros(len(block) * size * d), len(block) * size * len(roots)
            for start in range(0, count, most):
                units = torch.arange(start, min(count, start + most), device=rows.device)
                nothing = units.new_zeros(len(units), 2 * (d // _WORD + 1)), units.new_zeros(len(units), 2)
                frontier = _Frontier(roots[units % len(roots)], units // len(roots), *nothing)
                self._descend(frontier, block, worth, values, most)
            return self._weights.T @ values.reshape(len(block), size, d)

        return in_blocks(lambda own: of_block(rows[own]), len(rows), step)

    def _descend(self, frontier: _Frontier, rows: Tensor, worth: Tensor, values: Tensor, most: int) -> Tensor:
        """Add to `values`, and give `[nodes, 2]` what the leaves below each node owe a feature of either kind."""
        if (count := len(frontier.node)) > most:
            halves = slice(count // 2), slice(count // 2, None)
            return torch.cat([self._descend(frontier.at(half), rows, worth, values, most) for half in halves])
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
        words = 2 * (feature // _WORD)[:, None] + torch.arange(2, device=node.device)
        bit = self._bits[feature % _WORD]
        is_taken = taken.gather(1, words) & bit[:, None] != 0
        forks = ((own != theirs) & ~is_taken.any(1)).nonzero()[:, 0]
        # A fork goes on in place with the row's value, and at the end with the background's.
        copies = torch.arange(len(node), len(node) + len(forks), device=node.device)
        node = torch.cat([torch.where(is_taken[:, 1], theirs, own), theirs[forks]])
        pair, taken, counts = (torch.cat([part, part[forks]]) for part in (pair, taken, counts))
        for side, places in enumerate((forks, copies)):
            taken[places, words[forks, side]] += bit[forks]
            counts[places, side] += 1
        below = self._descend(_Frontier(node, pair, taken, counts), rows, worth, values, most)
        values.index_add_(0, pair[forks] * d + feature[forks], below[forks, 0] - below[copies, 1])
        return owed.index_copy(0, splits, below[: len(splits)].index_add(0, forks, below[copies]))


def _bits(misses: Tensor, sides: Tensor) -> Tensor:
    """`[leaves, rows]` which of a leaf's conditions each row misses, from `[sides, rows]`."""
    bits = misses.new_zeros(len(sides), misses.shape[1], dtype=torch.uint8)
    for slot in range(sides.shape[1]):
        bits = bits.add(misses[sides[:, slot]], alpha=1 << slot)
    return bits.long()
