"""Exact Shapley values of trees against a background of any size.

To a leaf, a row is only the *pattern* of the leaf's conditions that it misses, one condition for each feature on the
path. So the background is counted once, by leaf and pattern, and each row then meets those counts (as in Woodelf).
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import blocks_of
from xai_torch.core.batching import retry_on_oom
from xai_torch.distributions.draws import to_device
from xai_torch.models.leaves import Leaves

_MOST_SLOTS, _MOST_COUNTS, _MOST_LEAVES_BY_ROWS = 32, 2**24, 2**34
_COUNTED_CELLS, _BLOCK_CELLS = 2**26, 2**21


@dataclass(frozen=True)
class LeafPatterns:
    """The patterns of the background at each leaf, end to end.

    Attributes:
        starts: `[leaves + 1]` where each leaf's begin.
        patterns: `[entries]` with a bit for each of a leaf's slots.
        weights: `[entries, parts]` summed over the background rows that have the pattern.
        shares: `[p, n, 2]` what each of `p` features gains of a leaf's value, and each of `n` loses.
    """

    leaves: Leaves
    starts: Tensor
    patterns: Tensor
    weights: Tensor
    shares: Tensor

    @classmethod
    def counted(
        cls, leaves: Leaves, background: Tensor, weights: Tensor, shares: Tensor
    ) -> "LeafPatterns | None":
        """Count on the host, whatever the device. None if that would take too much time or memory."""
        from xai_torch.shapley.pattern_kernels import count_patterns

        (count, slots), (size, parts) = leaves.sides.shape, weights.shape
        if slots > _MOST_SLOTS or count * size > _MOST_LEAVES_BY_ROWS:
            return None
        (sides,) = devices.arrays(leaves.sides.cpu())
        room = min(_MOST_COUNTS // parts, int(np.minimum(2 ** (sides > 0).sum(1), size).sum()))
        found = np.zeros(count + 1, np.int64), np.zeros(0, np.uint32), np.zeros((0, parts))
        for block in blocks_of(size, max(1, _COUNTED_CELLS // len(leaves.feature))):
            admitted, masses = devices.arrays(
                leaves.admit(background[block]).T.cpu(), weights[block].cpu()
            )
            starts, patterns, sums = (
                np.zeros(count + 1, np.int64),
                np.empty(room, np.uint32),
                np.empty((room, parts)),
            )
            if not count_patterns(sides, admitted, masses, *found, starts, patterns, sums):
                return None
            found = starts, patterns[: starts[-1]], sums[: starts[-1]]
        starts, patterns, sums = found
        place = partial(to_device, like=background)
        return cls(
            leaves, place(starts), place(patterns.astype(np.int64)), place(sums.copy()), shares
        )

    def values(self, rows: Tensor, is_counted: Tensor, worth: Tensor) -> Tensor:
        """`[rows, parts, features]` over the `[trees]` that are counted, from the `worth` of each node."""
        worth = worth[self.leaves.node] * is_counted[self.leaves.tree]
        if devices.is_host(rows.device):
            return self._compiled(rows, worth)
        return retry_on_oom(partial(self._on_tensors, rows, worth), rows.device)

    def _compiled(self, rows: Tensor, worth: Tensor) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.pattern_kernels import meet_patterns

        leaves, parts = self.leaves, self.weights.shape[1]
        chosen = worth.nonzero()[:, 0]
        tables = devices.arrays(
            leaves.sides,
            leaves.feature,
            worth,
            self.starts,
            self.patterns,
            self.weights,
            self.shares,
        )
        admitted, order = devices.arrays(leaves.admit(rows).T, chosen)
        sums: dict[int, Tensor] = {}

        # By leaves, not by rows, since rows share their work at a leaf.
        def work(part: slice) -> None:
            values = np.zeros((rows.shape[1], parts, len(rows)))
            meet_patterns(values, admitted, order[part], *tables)
            sums[part.start] = torch.from_numpy(values)

        shared_out(
            work, len(order), 10 * parts * (len(rows) + len(self.patterns) / len(leaves.node))
        )
        return torch.stack([sums[start] for start in sorted(sums)]).sum(0).permute(2, 1, 0)

    def _on_tensors(self, rows: Tensor, worth: Tensor, room: int) -> Tensor:
        leaves, slots, parts = self.leaves, self.leaves.sides.shape[1], self.weights.shape[1]
        entries = torch.arange(len(self.patterns), device=rows.device)
        leaf_of = torch.searchsorted(self.starts, entries, right=True) - 1
        entries = worth[leaf_of].nonzero()[:, 0]
        misses, bits = ~leaves.admit(rows).T, to_device(1 << np.arange(slots), rows)
        values = rows.new_zeros(rows.shape[1], len(rows), parts)
        for block in blocks_of(
            len(entries), max(1, room * _BLOCK_CELLS // (len(rows) * slots * parts))
        ):
            entry = entries[block]
            sides = leaves.sides[leaf_of[entry]]
            # `[entries, slots, rows]` the features that lead to the leaf only with the row's value, or only without.
            gaining, losing = (self.patterns[entry, None] & bits != 0)[..., None], misses[sides]
            shares = (
                self.shares[gaining.sum(1), losing.sum(1)] * ~(gaining & losing).any(1)[..., None]
            )
            credit = shares[:, None, :, 0] * gaining - shares[:, None, :, 1] * losing
            weights = self.weights[entry] * worth[leaf_of[entry], None]
            values.index_add_(
                0,
                leaves.feature[sides].flatten(),
                (credit[..., None] * weights[:, None, None]).flatten(0, 1),
            )
        return values.permute(1, 2, 0)
