"""Shapley values as the mean gain when a player joins a drawn coalition.

A player who never changes the worth gets exactly 0, and an additive game has no error at all.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.distributions.draws import to_device
from xai_torch.shapley.design import Design, distinct, student_factor
from xai_torch.shapley.players import Players
from xai_torch.shapley.rounds import Rounds
from xai_torch.shapley.samplers import Chains, Compiled
from xai_torch.shapley.sat import Mask

_ENOUGH_OF_THE_BUDGET = 0.8
_RETRIES = 2
_FREEDOM = 4
_ROUNDING = 1e-12


def flip_design(
    players: Players,
    wanted: Sequence[int],
    sampler: Compiled | Chains,
    budget: int,
    random: np.random.Generator,
    like: Tensor,
) -> Design:
    """At most `budget` coalitions for the `wanted` players. The others get 0."""
    if not (wanted := [player for player in wanted if players.has_pair[player]]):
        return Design(like.new_zeros(1, players.count).bool(), like.new_zeros(1, players.count))
    # The free players all draw from one distribution, so they share each coalition and cost one more apiece.
    owners, slots = np.unique(
        [player if player < players.bound else -1 for player in wanted], return_inverse=True
    )

    # Fewer groups balance better, but an error bar needs some, and so does a test of convergence.
    groups = 1 + (_FREEDOM if isinstance(sampler, Chains) else -(-_FREEDOM // len(owners)))

    def drawn(count: int) -> tuple[Rounds, Mask, NDArray[np.int64]]:
        rounds = Rounds(count, min(count, groups), random)
        bound, t = sampler.draw(owners.tolist(), rounds)
        known = np.dstack([bound, *(rounds.coins(t) for _ in range(players.free))])[slots][
            :, :, None
        ].repeat(2, 2)
        known[np.arange(len(wanted)), :, :, wanted] = [False, True]
        coalitions, places = distinct(known.reshape(-1, players.count))
        return rounds, coalitions, places.reshape(len(wanted), rounds.count, 2)

    rounds, coalitions, places = drawn(max(2, budget // (len(owners) + len(wanted))))
    for _ in range(_RETRIES):
        # A coalition that is drawn twice is paid for once.
        if len(coalitions) < _ENOUGH_OF_THE_BUDGET * budget:
            more = drawn(int(rounds.count * min(0.95 * budget / len(coalitions), 4)))
            rounds, coalitions, places = (
                more if len(more[1]) <= budget else (rounds, coalitions, places)
            )
    weights = np.zeros((len(coalitions), players.count))
    np.add.at(
        weights,
        (places, np.array(wanted)[:, None, None]),
        np.outer(1 / rounds.size / rounds.groups, [-1, 1]),
    )
    ends, columns, spread = (
        to_device(places, like),
        to_device(np.array(wanted), like),
        _Spread(rounds, slots, like),
    )
    return Design(
        to_device(coalitions, like),
        to_device(weights, like),
        partial(_deviations, ends, columns, spread, players.count),
    )


def _deviations(
    ends: Tensor, columns: Tensor, spread: "_Spread", count: int, worth: Tensor
) -> Tensor:
    of_wanted = spread(worth[:, ends[..., 1]] - worth[:, ends[..., 0]])
    return of_wanted.new_zeros(len(worth), of_wanted.shape[2], count).index_copy(
        2, columns, of_wanted.mT
    )


class _Spread:
    """The error of each player's mean gain.

    Steps between neighbouring rounds show each player's noise, but not how much of it balancing cancels. The groups
    show that, but only roughly for any one owner, so the share that is left is averaged over the owners.
    """

    def __init__(self, rounds: Rounds, slots: NDArray[np.int64], like: Tensor) -> None:
        groups, owners = rounds.groups, int(slots.max()) + 1
        in_group = (rounds.group[:, None] == np.arange(groups)) / rounds.size[:, None]
        self._centred = to_device(
            (in_group - in_group.mean(1, keepdims=True)) / np.sqrt(groups * (groups - 1)), like
        )
        self._by_owner = to_device(1.0 * (slots[:, None] == np.arange(owners)), like)
        self._factor = student_factor(min((groups - 1) * owners, rounds.count - 1))

    def __call__(self, gains: Tensor) -> Tensor:
        """`[rows, players, rounds - 1]` deviations from `[rows, players, rounds]`."""
        steps = gains[..., 1:] - gains[..., :-1]
        noise, left = (
            part.square().sum(-1) @ self._by_owner
            for part in (steps, (gains - gains[..., :1]) @ self._centred)
        )
        # An owner whose gains differ by rounding alone says nothing about the others.
        is_noisy = noise > _ROUNDING * noise.amax(1, keepdim=True)
        share = torch.where(is_noisy, left / noise, 0.0).sum(1) / is_noisy.sum(1).clamp(min=1)
        return steps * (self._factor * share.sqrt())[:, None, None]
