"""Which coalitions to evaluate within a budget, and the estimator that obeys membership rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import InputError, listing
from xai_torch.shapley.backgrounds import student_factor
from xai_torch.shapley.coalitions import (
    LinearEstimator,
    Mask,
    distinct,
    enumeration,
    paired_sampling,
)
from xai_torch.shapley.diagrams import Rounds
from xai_torch.shapley.membership import ReducedGame
from xai_torch.shapley.samplers import GOOD_CONVERGENCE, Chains, ChainsDisagree, Compiled

_MOST_CELLS = 2**27
_ENOUGH_OF_THE_BUDGET = 0.8
_RETRIES = 2
_FREEDOM = 4
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Plan:
    """An estimator over all players, and what is to be said of it.

    Attributes:
        kind: `"enumeration"`, `"paired"`, `"flips"` or `"gibbs"`.
        feasible: How many coalitions of the reduced game obey the rules, if that is known.
    """

    estimator: LinearEstimator
    kind: str
    feasible: int | None
    convergence: float | None = None

    def __len__(self) -> int:
        return len(self.estimator.coalitions)

    def notes(self, has_rules: bool) -> list[str]:
        noun = "feasible coalitions" if has_rules else "coalitions"
        if self.kind == "enumeration":
            return [f"All {self.feasible:,} {noun} of the features that can matter were evaluated."]
        if not self.feasible:
            among = ""
        elif self.feasible < 10**9:
            among = f" of {self.feasible:,}"
        else:
            among = f" of over 10^{len(str(self.feasible)) - 1}"
        notes = [f"{len(self):,}{among} {noun} were sampled."]
        if self.convergence is not None:
            notes.append(
                "Gibbs chains drew them, not an exact sampler. Their R-hat is "
                f"{self.convergence:.3f}; up to {GOOD_CONVERGENCE} means that they agree."
            )
        return notes

    def warnings(self, players: ReducedGame, names: Sequence[str]) -> list[str]:
        statuses = zip(names, players.status, strict=True)
        unpaired = [name for name, status in statuses if status == "no_pair"]
        if unpaired:
            return [
                "The rules let none of these join a coalition on its own, so each gets 0: "
                f"{listing(unpaired)}."
            ]
        if self.feasible and players.count > 2 and self.feasible <= players.count + 1:
            return [f"The rules leave only {self.feasible} coalitions for {players.count} players."]
        return []


def default_budget(players: int) -> int:
    return max(2048, 16 * players)


def require_budget(players: ReducedGame, budget: int, is_sampled: bool) -> None:
    p = len(players.index)
    if min(budget, 2**players.count) * p > _MOST_CELLS:
        raise InputError(
            f"budget={budget:,} is too large. With {p} players the limit is {_MOST_CELLS // p:,}."
        )
    if is_sampled and budget < 4 * p:
        raise InputError(
            f"budget={budget} is too small to sample {p} players. Use at least {4 * p:,}."
        )


def plan(
    players: ReducedGame,
    budget: int,
    kind: str,
    seed: int,
    like: Tensor,
    wanted: Sequence[int] | None = None,
    sample_size: int | None = None,
) -> Plan:
    """All feasible coalitions if they fit the budget, and else a sample.

    Args:
        wanted: The only players of the reduced game that a sample gives values.
        sample_size: If it is less than the budget.
    """
    require_budget(players, budget, is_sampled=False)
    is_forced = kind == "gibbs" and players.bound > 0
    patterns = None if is_forced else players.patterns(budget >> players.free)
    if patterns is not None:
        estimator = enumeration(patterns, players.free, like)
        return Plan(players.lifted(estimator), "enumeration", len(estimator.coalitions))

    require_budget(players, budget, is_sampled=True)
    random, budget = stream(seed, "coalitions"), sample_size or budget
    if kind == "auto" and not players.bound and wanted is None:
        # Where the rules force a player, the game's two ends are coalitions of their own.
        ends = 2 if (~players.is_null & (players.index < 0)).any() else 0
        estimator = paired_sampling(players.count, budget - ends, random, like)
        if players.count < len(players.index):
            estimator = players.lifted(estimator)
        return Plan(estimator, "paired", 2**players.count)

    wanted = range(players.count) if wanted is None else wanted
    r_hat = ""
    for sampler in _samplers(players, is_forced):
        try:
            estimator = _flips(players, wanted, sampler, budget - 2, random, like)
        except ChainsDisagree as error:
            r_hat = str(error)
            continue
        kind = "gibbs" if isinstance(sampler, Chains) else "flips"
        return Plan(players.lifted(estimator), kind, sampler.feasible, sampler.convergence)
    raise InputError(
        "The rules with known(...) leave coalitions that are too many to list and too scattered to "
        f"sample: Gibbs chains over them do not agree (R-hat {r_hat}). Use fewer or simpler rules."
    )


def _samplers(players: ReducedGame, starts_with_chains: bool) -> Iterator[Compiled | Chains]:
    """The last is tried only if the chains disagree."""
    if not starts_with_chains and (exact := Compiled.of(players)):
        yield exact
    yield Chains(players)
    if exact := (starts_with_chains and Compiled.of(players)) or Compiled.listed(players):
        yield exact


def _flips(
    players: ReducedGame,
    wanted: Sequence[int],
    sampler: Compiled | Chains,
    budget: int,
    random: np.random.Generator,
    like: Tensor,
) -> LinearEstimator:
    """Each `wanted` player's mean marginal contribution to drawn coalitions. The others get 0.

    A player who never changes the value gets exactly 0, and an additive game has no error at all.
    """
    wanted = [player for player in wanted if players.has_pair[player]]
    if not wanted:
        nothing = like.new_zeros(1, players.count)
        return LinearEstimator(nothing.bool(), nothing)
    # Free players all draw from one distribution, so they share a coalition and cost one more each.
    owners, slots = np.unique(
        [player if player < players.bound else -1 for player in wanted], return_inverse=True
    )
    # Fewer groups balance better, but an error bar needs some, and so does a test of convergence.
    groups = 1 + (_FREEDOM if isinstance(sampler, Chains) else -(-_FREEDOM // len(owners)))

    def drawn(count: int) -> tuple[Rounds, Mask, NDArray[np.int64]]:
        rounds = Rounds(count, min(count, groups), random)
        bound, t = sampler.draw(owners.tolist(), rounds)
        by_owner = np.dstack([bound, *(rounds.coins(t) for _ in range(players.free))])
        known = by_owner[slots, :, None].repeat(2, 2)
        known[np.arange(len(wanted)), :, :, wanted] = [False, True]
        coalitions, places = distinct(known.reshape(-1, players.count))
        return rounds, coalitions, places.reshape(len(wanted), rounds.count, 2)

    rounds, coalitions, places = drawn(max(2, budget // (len(owners) + len(wanted))))
    for _ in range(_RETRIES):
        # A coalition that is drawn twice is paid for once.
        if len(coalitions) < _ENOUGH_OF_THE_BUDGET * budget:
            more = drawn(int(rounds.count * min(0.95 * budget / len(coalitions), 4)))
            if len(more[1]) <= budget:
                rounds, coalitions, places = more
    columns = np.array(wanted)
    weights = np.zeros((len(coalitions), players.count))
    signed_shares = np.outer(1 / rounds.size / rounds.groups, [-1, 1])
    np.add.at(weights, (places, columns[:, None, None]), signed_shares)
    spread = _Spread(rounds, slots, like)
    deviations = partial(
        _deviations, to_device(places, like), to_device(columns, like), spread, players.count
    )
    return LinearEstimator(to_device(coalitions, like), to_device(weights, like), deviations)


def _deviations(pairs: Tensor, columns: Tensor, spread: "_Spread", count: int, v: Tensor) -> Tensor:
    of_wanted = spread(v[:, pairs[..., 1]] - v[:, pairs[..., 0]])
    of_all = of_wanted.new_zeros(len(v), of_wanted.shape[2], count)
    return of_all.index_copy(2, columns, of_wanted.mT)


class _Spread:
    """The error of each player's mean gain.

    Steps between neighbouring rounds show each player's noise, but not how much of it balancing
    cancels. The groups show that, but only roughly for any one owner, so the share that is left is
    averaged over the owners.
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
        noise = steps.square().sum(-1) @ self._by_owner
        left = ((gains - gains[..., :1]) @ self._centred).square().sum(-1) @ self._by_owner
        # An owner whose gains differ by rounding alone says nothing about the others.
        is_noisy = noise > _ROUNDING * noise.amax(1, keepdim=True)
        share = torch.where(is_noisy, left / noise, 0.0).sum(1) / is_noisy.sum(1).clamp(min=1)
        return steps * (self._factor * share.sqrt())[:, None, None]
