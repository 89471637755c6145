"""The game of one leaf, one row and one background row, whose values are known in closed form.

Say that `p` of the leaf's players lead there only with the row's values (they *gain*), `n` only
with the background's (they *lose*), and none with neither. With `B` the beta function, each of the
`p` gets the leaf's value times `B(p, n + 1)`, and each of the `n` times `-B(p + 1, n)`. The Shapley
interaction index of a pair is `B(p - 1, n + 1)` if both gain, `-B(p, n)` if one does, and
`B(p + 1, n - 1)` if neither does.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import beta
from torch import Tensor

from xai_torch.devices import to_device

GAINS, LOSES, BOTH_GAIN, ONE_GAINS, BOTH_LOSE = range(5)


def leaf_shares(most: int, like: Tensor) -> Tensor:
    """`[p, n, 5]` those five shares, for up to `most` players. 0 where there is no such player."""
    p, n = np.indices((most + 1, most + 1))
    shares = []
    for gaining, losing in ((1, 0), (0, 1), (2, 0), (1, 1), (0, 2)):
        share = beta((p + 1 - gaining).clip(min=1), (n + 1 - losing).clip(min=1))
        shares.append((-1) ** losing * share * (p >= gaining) * (n >= losing))
    return to_device(np.stack(shares, -1), like)


@dataclass(frozen=True)
class Terms:
    """What is summed over the leaves: each player's value, and perhaps each pair's index.

    The term of the players `i` and `j` is number `i * stride + j`, and `i` with itself has its
    value. A pair's index is the sum of its two terms.

    Attributes:
        shares: From `leaf_shares`.
        stride: The number of players, or 0 for the values alone.
    """

    shares: Tensor
    players: int
    stride: int = 0

    def __len__(self) -> int:
        return self.players * max(self.stride, 1)

    def at_a_leaf(self, slots: int) -> int:
        """How many terms so many players have."""
        return slots * (slots + 1) // 2 if self.stride else slots

    def numbers(self, players: Tensor) -> Tensor:
        """`[..., terms at a leaf]` from a leaf's `[..., slots]` players."""
        values = players * (self.stride + 1)
        if not self.stride:
            return values
        first, second = _pairs(players)
        return torch.cat([values, players[..., first] * self.stride + players[..., second]], -1)

    def credit(self, gains: Tensor, loses: Tensor) -> Tensor:
        """`[..., terms at a leaf]` of a leaf of value 1, from `[..., slots]` flags."""
        is_reached = ~(gains & loses).any(-1, keepdim=True)
        shares = (self.shares[gains.sum(-1), loses.sum(-1)] * is_reached)[..., None]
        values = shares[..., GAINS, :] * gains + shares[..., LOSES, :] * loses
        if not self.stride:
            return values
        first, second = _pairs(gains)
        is_mixed = gains[..., first] & loses[..., second] | loses[..., first] & gains[..., second]
        pairs = (
            shares[..., BOTH_GAIN, :] * (gains[..., first] & gains[..., second])
            + shares[..., ONE_GAINS, :] * is_mixed
            + shares[..., BOTH_LOSE, :] * (loses[..., first] & loses[..., second])
        )
        return torch.cat([values, pairs], -1)


def _pairs(slots: Tensor) -> tuple[Tensor, Tensor]:
    first, second = np.triu_indices(slots.shape[-1], 1)
    return to_device(first, slots), to_device(second, slots)
