"""Who plays under membership rules, and the designs that respect those rules."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betaln, softmax
from torch import Tensor

from xai_torch.sampling.draws import onto
from xai_torch.shapley.design import Design

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Players:
    """The bound players come first. The rest, which no rule names, may join any of their patterns.

    Attributes:
        patterns: `[patterns, bound players]` the feasible ways for the bound players to be known.
        can_flip: Likewise; whether the pattern stays feasible when that player joins or leaves.
        player_of: `[features]`; -1 for a feature that is in every feasible coalition, or in none.
        always_in: `[features]`.
    """

    patterns: Mask
    can_flip: Mask
    player_of: NDArray[np.int64]
    always_in: Mask

    @classmethod
    def of(cls, features: int, bound: list[int], patterns: Mask) -> "Players":
        always_in, player_of = np.zeros(features, bool), np.full(features, -1)
        always_in[bound] = patterns.all(0)
        # Features that are in exactly the same coalitions are one player.
        columns: dict[bytes, list[int]] = {}
        for position in np.flatnonzero(patterns.any(0) & ~patterns.all(0)):
            columns.setdefault(patterns[:, position].tobytes(), []).append(int(position))
        for player, positions in enumerate(columns.values()):
            player_of[[bound[position] for position in positions]] = player
        free = np.setdiff1d(np.arange(features), bound)
        player_of[free] = len(columns) + np.arange(len(free))
        patterns = patterns[:, [positions[0] for positions in columns.values()]]
        keys = [int.from_bytes(np.packbits(pattern, bitorder="little").tobytes(), "little") for pattern in patterns]
        feasible = set(keys)
        can_flip = [[key ^ (1 << player) in feasible for player in range(len(columns))] for key in keys]
        return cls(patterns, np.array(can_flip, bool), player_of, always_in)

    @property
    def count(self) -> int:
        return int(self.player_of.max()) + 1

    @property
    def free(self) -> int:
        return self.count - int(self.patterns.shape[1])

    @property
    def coalitions(self) -> int:
        return len(self.patterns) << self.free

    @property
    def status(self) -> list[str]:
        has_pair = np.append(self.can_flip.any(0), np.ones(self.free + 1, bool))[self.player_of]
        cases = [self.always_in, self.player_of < 0, ~has_pair, self._sharing > 1]
        return list(np.select(cases, ["always_in", "always_out", "no_pair", "tied"], "ok").tolist())

    @property
    def _sharing(self) -> NDArray[np.int64]:
        """`[features]` how many features each one's player consists of."""
        return np.bincount(self.player_of + 1)[self.player_of + 1]

    def enumerated(self, like: Tensor) -> Design:
        """Every feasible coalition. A player's weights sum to 1 over the pairs `S`, `S + i` that are feasible."""
        subsets = (np.arange(1 << self.free)[:, None] >> np.arange(self.free) & 1).astype(bool)
        known = np.hstack([self.patterns.repeat(len(subsets), 0), np.tile(subsets, (len(self.patterns), 1))])
        paired = np.hstack([self.can_flip.repeat(len(subsets), 0), np.ones((len(known), self.free), bool)])
        others = known.sum(1, keepdims=True) - known
        log_weight = betaln(others + 1, self.count - others)
        # In logarithms, since s! (m - s - 1)! / m! underflows for many players.
        weight = softmax(np.where(paired, log_weight, -1e300), axis=0) * paired if self.count else log_weight
        return self._design(known, 2 * weight * (2 * known - 1), like)

    def sampled(self, budget: int, random: np.random.Generator, like: Tensor) -> Design:
        """For each player, pairs `S`, `S + i` drawn with exactly their Shapley weight."""
        bound = self.patterns.shape[1]
        players = [i for i in range(self.count) if i >= bound or self.can_flip[:, i].any()]
        pairs = max(2, (budget - 2) // (2 * max(len(players), 1)))
        known = np.zeros((len(players), pairs, 2, self.count), bool)
        weights = np.zeros(known.shape)
        for slot, i in enumerate(players):
            options = self.patterns if i >= bound else self.patterns[self.can_flip[:, i] & ~self.patterns[:, i]]
            # The weight of S is ∫ t^s (1 - t)^(m - s - 1) dt, so given t the free players are coin flips.
            a, b = options.sum(1) + 1, bound - (i < bound) - options.sum(1) + 1
            chosen = random.choice(len(options), pairs, p=softmax(betaln(a, b)))
            coins = random.random((pairs, self.free)) < random.beta(a[chosen], b[chosen])[:, None]
            known[slot] = np.hstack([options[chosen], coins])[:, None]
            known[slot, :, :, i], weights[slot, :, :, i] = [False, True], [-1 / pairs, 1 / pairs]
        design = self._design(known.reshape(-1, self.count), weights.reshape(-1, self.count), like)
        shares = design.weights[2:].reshape(len(players), 2 * pairs, len(self.player_of))[:, 1] * pairs

        def deviations(worth: Tensor) -> Tensor:
            ends = worth[:, 2:].reshape(len(worth), len(players), pairs, 2)
            gains = (ends[..., 1] - ends[..., 0]).transpose(1, 2) @ shares
            return (gains - gains.mean(1, keepdim=True)) / float(np.sqrt(pairs * (pairs - 1)))

        return Design(design.coalitions, design.weights, deviations)

    def _design(self, known: Mask, weights: NDArray[np.float64], like: Tensor) -> Design:
        """From players to features, behind the empty and the full coalition."""
        padding = ((0, 0), (0, 1))
        coalitions = np.pad(known, padding)[:, self.player_of] | self.always_in
        weights = np.pad(weights, padding)[:, self.player_of] / self._sharing
        ends = np.array([False, True])[:, None].repeat(len(self.player_of), 1)
        return Design(onto(np.vstack([ends, coalitions]), like), onto(np.pad(weights, ((2, 0), (0, 0))), like))


def close_gap(raw: Tensor, total: Tensor) -> Tensor:
    """Share out what `raw [..., features]` lacks of `total [...]`, in proportion to each value's size."""
    size = raw.abs()
    factor = (total - raw.sum(-1)) / size.sum(-1)
    # Beyond ±1 a value would change its sign. What remains is the residual.
    return raw + torch.where(size.sum(-1) > 0, factor.clamp(-1, 1), 0.0)[..., None] * size
