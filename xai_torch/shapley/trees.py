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
from xai_torch.core.batching import retry_on_oom
from xai_torch.core.game import Game
from xai_torch.distributions.draws import to_device
from xai_torch.models.box import BlackBox
from xai_torch.models.leaves import leaves_of
from xai_torch.models.targets import Target
from xai_torch.models.trees import TreeEnsemble
from xai_torch.shapley.backgrounds import Background
from xai_torch.shapley.design import Estimate
from xai_torch.shapley.leaf_patterns import LeafPatterns

# Each group of a sampled background costs as much as the values themselves.
GROUPS = 8
_MOST_DEPTH = 400
_LEAVES_A_TREE, _LEAVES_IN_ALL = 256, 2**13
# Listing the leaves is repaid by this many pairs of a row and a background row, for each node of a tree.
_PAIRS_A_NODE = 8
_BLOCK_CELLS, _FRONTIER = 2**21, 2**16
_WORD = 62


def is_sum_of_trees(box: BlackBox, readout: Target) -> bool:
    core, is_linear = box.core, readout.scale == "raw" or box.outputs.is_probability
    if not isinstance(core, TreeEnsemble) or box.outputs.label is not None:
        return False
    return core.link_name == "identity" and is_linear and core.depth <= _MOST_DEPTH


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
    """From the background's patterns at each leaf, or else by walking each row and background row together."""

    def __init__(self, box: BlackBox, readout: Target, background: Background) -> None:
        assert isinstance(box.core, TreeEnsemble)
        self._box, self._core, self._readout, self.background = box, box.core, readout, background
        self._background, self._weights = background.rows, background.mean_and_deviations
        self._is_mirrored = box.classes is not None and box.outputs.width == 1
        p, n = np.indices((self._core.depth + 2,) * 2)
        gains = np.where(p > 0, beta(p.clip(min=1), n + 1), 0.0)
        self._bits = to_device(1 << np.arange(_WORD), self._background)
        self._shares = to_device(np.stack([gains, gains.T], -1), self._background)

    def __call__(
        self, evaluator: Game, rows: Tensor, targets: Tensor, predictions: Tensor
    ) -> Estimate:
        core, found = self._core, rows.new_zeros(len(rows), self._weights.shape[1], rows.shape[1])
        width = core.value.shape[1]
        for target in sorted(set(targets.tolist())):
            chosen = (targets == target).nonzero()[:, 0]
            column, sign = (0, 2 * target - 1) if self._is_mirrored else (target, 1)
            is_counted, worth = (
                core.first_output == column // width * width,
                core.value[:, column % width],
            )
            if is_counted.any():
                sums = self._sums(rows[chosen], is_counted, worth)
                found = found.index_add(0, chosen, sums * (sign / core.divisor))
        return Estimate(
            found[:, 0], found[:, 0], found[:, 1:].norm(dim=1), self._base[targets], predictions
        )

    @cached_property
    def patterns(self) -> LeafPatterns | None:
        """None if the trees are too large for them."""
        leaves = leaves_of(self._core, max(_LEAVES_IN_ALL, _LEAVES_A_TREE * len(self._core.roots)))
        return (
            None
            if leaves is None
            else LeafPatterns.counted(leaves, self._background, self._weights, self._shares)
        )

    @cached_property
    def _base(self) -> Tensor:
        scores = self._readout.columns(Game(self._box).evaluate(self._background))
        return self.background.mean(scores.T)[:, 0]

    def _sums(self, rows: Tensor, is_counted: Tensor, worth: Tensor) -> Tensor:
        """`[rows, 1 + groups, features]` over some trees: the values, then their deviations."""
        is_host, nodes = (
            devices.is_host(rows.device),
            len(self._core.feature) / len(self._core.roots),
        )
        # As tensor operations, walks are always the slower.
        is_small_job = is_host and len(rows) * len(self._background) < _PAIRS_A_NODE * nodes
        if not is_small_job and self.patterns is not None:
            return self.patterns.values(rows, is_counted, worth)
        if is_host:
            return self._by_compiled_walks(rows, is_counted, worth)
        return retry_on_oom(partial(self._by_walks, rows, is_counted, worth), rows.device)

    def _by_compiled_walks(self, rows: Tensor, is_counted: Tensor, worth: Tensor) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.walk_kernel import by_walks

        shared = [
            *devices.arrays(self._background, self._core.roots[is_counted], worth, self._shares),
            *self._core.layout[:4],
        ]
        background, trees = shared[0], len(shared[1])

        def of_block(block: Tensor) -> Tensor:
            (own,), values = devices.arrays(block), np.zeros((len(block), *background.shape))
            shared_out(
                lambda part: by_walks(values[part], own[part], *shared),
                len(own),
                200 * trees * len(background),
            )
            return self._weights.T @ torch.from_numpy(values)

        return in_blocks(
            lambda own: of_block(rows[own]), len(rows), max(1, _BLOCK_CELLS // background.size)
        )

    def _by_walks(self, rows: Tensor, is_counted: Tensor, worth: Tensor, room: int) -> Tensor:
        roots, (size, d) = self._core.roots[is_counted], self._background.shape
        most = room * _FRONTIER
        step = max(1, min(room * _BLOCK_CELLS // (size * d), most // (size * len(roots))))

        def of_block(block: Tensor) -> Tensor:
            values, count = rows.new_zeros(len(block) * size * d), len(block) * size * len(roots)
            for start in range(0, count, most):
                units = torch.arange(start, min(count, start + most), device=rows.device)
                nothing = (
                    units.new_zeros(len(units), 2 * (d // _WORD + 1)),
                    units.new_zeros(len(units), 2),
                )
                frontier = _Frontier(roots[units % len(roots)], units // len(roots), *nothing)
                self._descend(frontier, block, worth, values, most)
            return self._weights.T @ values.reshape(len(block), size, d)

        return in_blocks(lambda own: of_block(rows[own]), len(rows), step)

    def _descend(
        self, frontier: _Frontier, rows: Tensor, worth: Tensor, values: Tensor, most: int
    ) -> Tensor:
        """Add to `values`, and give `[nodes, 2]` what the leaves below each node owe a feature of either kind."""
        if (count := len(frontier.node)) > most:
            halves = slice(count // 2), slice(count // 2, None)
            return torch.cat(
                [self._descend(frontier.at(half), rows, worth, values, most) for half in halves]
            )
        core, (size, d) = self._core, self._background.shape
        owed = (
            worth[frontier.node, None] * self._shares[frontier.counts[:, 0], frontier.counts[:, 1]]
        )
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
