"""Exact Shapley values of trees against a background of any size.

To a leaf, a row is only the *pattern* of the leaf's conditions that it misses, one condition for
each player on the path. So the background is counted once, by leaf and pattern, and each row then
meets those counts (as in Woodelf).
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import blocks_of
from xai_torch.core.batching import retry_on_oom
from xai_torch.data.partition import Partition
from xai_torch.distributions.draws import to_device
from xai_torch.models.leaves import Leaves

_MOST_SLOTS, _MOST_COUNTS, _MOST_LEAVES_BY_ROWS = 32, 2**24, 2**34
_COUNTED_CELLS, _BLOCK_CELLS = 2**26, 2**21


@dataclass(frozen=True)
class PlayerLeaves:
    """Leaves with one side for each player on their path. That of a group joins its features'.

    Attributes:
        sides: `[leaves, slots]`, padded with side 0, which admits everything.
        player: `[sides]`.
        parts: `[sides, any]` the sides of `by_feature` that each joins; None if they are the same.
    """

    by_feature: Leaves
    players: int
    sides: Tensor
    player: Tensor
    parts: Tensor | None = None

    @classmethod
    def of(cls, leaves: Leaves, players: Partition) -> "PlayerLeaves":
        if players.is_identity:
            return cls(leaves, len(players), leaves.sides, leaves.feature)
        player_of = players.ids[leaves.feature.cpu().numpy()].tolist()
        numbers: dict[tuple[int, ...], int] = {(0,): 0}
        paths = []
        for path in leaves.sides.tolist():
            by_player = defaultdict(list)
            for side in sorted(filter(None, path)):
                by_player[player_of[side]].append(side)
            joined = map(tuple, by_player.values())
            paths.append([numbers.setdefault(parts, len(numbers)) for parts in joined] or [0])
        player = np.array([player_of[parts[0]] for parts in numbers])
        place = partial(to_device, like=leaves.sides)
        sides, parts = place(_padded(paths)), place(_padded(numbers))
        return cls(leaves, len(players), sides, place(player), parts)

    def admit(self, rows: Tensor) -> Tensor:
        """`[sides, rows]` whether each side admits each row."""
        admitted = self.by_feature.admit(rows).T
        if self.parts is None:
            return admitted
        return reduce(torch.logical_and, (admitted[part] for part in self.parts.T))


def _padded(lines: Iterable[Sequence[int]]) -> NDArray[np.int64]:
    return np.array(list(zip_longest(*lines, fillvalue=0))).T


@dataclass(frozen=True)
class LeafPatterns:
    """The patterns of the background at each leaf, end to end.

    Attributes:
        starts: `[leaves + 1]` where each leaf's begin.
        patterns: `[entries]` with a bit for each of a leaf's slots.
        weights: `[entries, parts]` summed over the background rows that have the pattern.
        shares: `[p, n, 2]` what each of `p` players gains of a leaf's value, and each of `n` loses.
    """

    leaves: PlayerLeaves
    starts: Tensor
    patterns: Tensor
    weights: Tensor
    shares: Tensor

    @classmethod
    def counted(
        cls, leaves: PlayerLeaves, background: Tensor, weights: Tensor, shares: Tensor
    ) -> "LeafPatterns | None":
        """Count on the host, whatever the device. None if that takes too much time or memory."""
        from xai_torch.shapley.tree_kernels import count_patterns

        count, slots = leaves.sides.shape
        size, parts = weights.shape
        if slots > _MOST_SLOTS or count * size > _MOST_LEAVES_BY_ROWS:
            return None
        (sides,) = devices.arrays(leaves.sides.cpu())
        room = min(_MOST_COUNTS // parts, int(np.minimum(2 ** (sides > 0).sum(1), size).sum()))
        found = np.zeros(count + 1, np.int64), np.zeros(0, np.uint32), np.zeros((0, parts))
        width = max(len(leaves.player), len(leaves.by_feature.feature))
        for block in blocks_of(size, max(1, _COUNTED_CELLS // width)):
            admitted, masses = devices.arrays(
                leaves.admit(background[block]).cpu(), weights[block].cpu()
            )
            starts = np.zeros(count + 1, np.int64)
            patterns, sums = np.empty(room, np.uint32), np.empty((room, parts))
            if not count_patterns(sides, admitted, masses, *found, starts, patterns, sums):
                return None
            found = starts, patterns[: starts[-1]], sums[: starts[-1]]
        starts, patterns, sums = found
        place = partial(to_device, like=background)
        return cls(
            leaves, place(starts), place(patterns.astype(np.int64)), place(sums.copy()), shares
        )

    def values(self, rows: Tensor, is_counted: Tensor, payoff: Tensor) -> Tensor:
        """`[rows, parts, players]` over the `[trees]` that are counted, from each node's payoff."""
        leaves = self.leaves.by_feature
        payoff = payoff[leaves.node] * is_counted[leaves.tree]
        if devices.is_host(rows.device):
            return self._compiled(rows, payoff)
        return retry_on_oom(partial(self._on_tensors, rows, payoff), rows.device)

    def _compiled(self, rows: Tensor, payoff: Tensor) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.tree_kernels import meet_patterns

        leaves, parts = self.leaves, self.weights.shape[1]
        chosen = payoff.nonzero()[:, 0]
        counts = self.starts, self.patterns, self.weights
        tables = devices.arrays(leaves.sides, leaves.player, payoff, *counts, self.shares)
        admitted, order = devices.arrays(leaves.admit(rows), chosen)
        sums: dict[int, Tensor] = {}

        # By leaves, not by rows, since rows share their work at a leaf.
        def work(part: slice) -> None:
            values = np.zeros((leaves.players, parts, len(rows)))
            meet_patterns(values, admitted, order[part], *tables)
            sums[part.start] = torch.from_numpy(values)

        shared_out(
            work, len(order), 10 * parts * (len(rows) + len(self.patterns) / len(leaves.sides))
        )
        return torch.stack([sums[start] for start in sorted(sums)]).sum(0).permute(2, 1, 0)

    def _on_tensors(self, rows: Tensor, payoff: Tensor, factor: int) -> Tensor:
        leaves = self.leaves
        slots, parts = leaves.sides.shape[1], self.weights.shape[1]
        entries = torch.arange(len(self.patterns), device=rows.device)
        leaf_of = torch.searchsorted(self.starts, entries, right=True) - 1
        entries = payoff[leaf_of].nonzero()[:, 0]
        misses, bits = ~leaves.admit(rows), to_device(1 << np.arange(slots), rows)
        values = rows.new_zeros(leaves.players, len(rows), parts)
        for block in blocks_of(
            len(entries), max(1, factor * _BLOCK_CELLS // (len(rows) * slots * parts))
        ):
            entry = entries[block]
            sides = leaves.sides[leaf_of[entry]]
            # `[entries, slots, rows]` the players that lead to the leaf only if present, or absent.
            gaining, losing = (self.patterns[entry, None] & bits != 0)[..., None], misses[sides]
            shares = (
                self.shares[gaining.sum(1), losing.sum(1)] * ~(gaining & losing).any(1)[..., None]
            )
            credit = shares[:, None, :, 0] * gaining - shares[:, None, :, 1] * losing
            weights = self.weights[entry] * payoff[leaf_of[entry], None]
            credit = credit[..., None] * weights[:, None, None]
            values.index_add_(0, leaves.player[sides].flatten(), credit.flatten(0, 1))
        return values.permute(1, 2, 0)
