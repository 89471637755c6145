"""Exact values of trees of any size, by walking each row and background row down them together.

Where the two part at a player that the walk has not yet met, it *forks*: one branch takes that
player from the row, and the other from the background row.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import BLOCK_CELLS, block_size, blocks_of, retry_on_oom
from xai_torch.models.trees import TreeEnsemble
from xai_torch.shapley.leaf_games import Terms

_FRONTIER = 2**16


class _Frontier(NamedTuple):
    """Nodes that some masked input of a row and a background row reaches.

    Attributes:
        draw: The background row, among those of all folds.
        players, gains, loses: `[nodes, slots]` each fork's player on the way, and whether it is
            taken from the row, or from the other.
    """

    node: Tensor
    row: Tensor
    draw: Tensor
    players: Tensor
    gains: Tensor
    loses: Tensor

    def at(self, index: Tensor | slice) -> "_Frontier":
        return _Frontier(*(part[index] for part in self))


@dataclass(frozen=True)
class Walks:
    """Some trees in *folds*, each of which has background rows of its own.

    Attributes:
        roots: `[trees]`. Tree `t` is in the fold `t % folds`.
        payoff: `[nodes]`.
        player_of: `[features]`.
        background: `[folds, draws, features]`.
        weights: `[folds, draws, parts]`.
    """

    core: TreeEnsemble
    roots: Tensor
    payoff: Tensor
    player_of: Tensor
    background: Tensor
    weights: Tensor

    def values(self, rows: Tensor, terms: Terms) -> Tensor:
        """`[rows, parts, terms]`."""
        if devices.is_host(rows.device):
            return self._compiled(rows, terms).mT
        return retry_on_oom(partial(self._on_tensors, rows, terms), rows.device).mT

    def _compiled(self, rows: Tensor, terms: Terms) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.kernels import by_walks

        folds, draws, parts = self.weights.shape
        values = np.zeros((len(rows), len(terms), parts))
        cells, background, weights, roots = devices.arrays(
            rows, self.background, self.weights, self.roots
        )
        tables = [background, weights, roots, np.arange(len(roots)) % folds]
        tables += devices.arrays(self.payoff, self.player_of, terms.shares)
        tables += self.core.layout[:4]

        def work(part: slice) -> None:
            by_walks(values[part], cells[part], terms.stride, *tables)

        shared_out(work, len(rows), 50 * self.core.depth * len(roots) * draws)
        return torch.from_numpy(values)

    def _on_tensors(self, rows: Tensor, terms: Terms, factor: int) -> Tensor:
        folds, draws, parts = self.weights.shape
        slots = max(1, min(self.core.depth, terms.players))
        values = rows.new_zeros(len(rows) * len(terms), parts)
        count, most = len(rows) * draws * len(self.roots), factor * _FRONTIER
        for start in range(0, count, most):
            units = torch.arange(start, min(count, start + most), device=rows.device)
            tree, pair = units % len(self.roots), units // len(self.roots)
            draw, players = tree % folds * draws + pair % draws, units.new_zeros(len(units), slots)
            waiting = [
                _Frontier(self.roots[tree], pair // draws, draw, players, *[players > 0] * 2)
            ]
            while waiting:
                frontier = waiting.pop()
                is_leaf = self.core.branches[frontier.node, 0] == frontier.node
                order, splits = is_leaf.long().argsort(stable=True), int((~is_leaf).sum())
                self._add_leaves(values, frontier.at(order[splits:]), terms, factor)
                if splits:
                    below = self._children(frontier.at(order[:splits]), rows)
                    waiting += [below.at(block) for block in blocks_of(len(below.node), most)]
        return values.reshape(len(rows), len(terms), parts)

    def _add_leaves(self, values: Tensor, leaves: _Frontier, terms: Terms, factor: int) -> None:
        cells = (3 + values.shape[1]) * terms.at_a_leaf(leaves.players.shape[1])
        for block in blocks_of(len(leaves.node), block_size(cells, factor * BLOCK_CELLS)):
            node, row, draw, players, gains, loses = leaves.at(block)
            weights = self.weights.flatten(0, 1)[draw] * self.payoff[node, None]
            credit = terms.credit(gains, loses)[..., None] * weights[:, None]
            places = row[:, None] * len(terms) + terms.numbers(players)
            values.index_add_(0, places.flatten(), credit.flatten(0, 1))

    def _children(self, splits: _Frontier, rows: Tensor) -> _Frontier:
        core, (node, row, draw, players, gains, loses) = self.core, splits
        feature = core.feature[node]
        mine = core.child(node, rows[row, feature])
        theirs = core.child(node, self.background.flatten(0, 1)[draw, feature])
        player, is_used = self.player_of[feature, None], gains | loses
        is_met = (players == player) & is_used
        is_fork = (mine != theirs) & ~is_met.any(1)
        slots = torch.arange(players.shape[1], device=node.device)
        is_new = (slots == is_used.sum(1, keepdim=True)) & is_fork[:, None]
        players = torch.where(is_new, player, players)
        onward = torch.where((is_met & loses).any(1), theirs, mine)
        first = _Frontier(onward, row, draw, players, gains | is_new, loses)
        second = _Frontier(theirs, row, draw, players, gains, loses | is_new)
        return _Frontier(
            *map(torch.cat, zip(first, second.at(is_fork.nonzero()[:, 0]), strict=True))
        )
