"""Which coalitions to evaluate within a budget, and the fixed weights that make values of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from math import comb

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betaln, softmax
from torch import Tensor

from xai_torch.devices import to_device
from xai_torch.distributions.draws import all_subsets, stream
from xai_torch.errors import InputError, listing
from xai_torch.shapley.backgrounds import student_factor
from xai_torch.shapley.membership import Mask, ReducedGame
from xai_torch.shapley.refinement import LEAST_PLAYERS, Refinement
from xai_torch.shapley.regression import EMPTY as EMPTY
from xai_torch.shapley.regression import FULL as FULL
from xai_torch.shapley.regression import PairedRegression, is_determined
from xai_torch.shapley.samplers import GOOD_CONVERGENCE, Chains, ChainsDisagree, Compiled, Rounds

_MOST_CELLS = 2**27
_ENOUGH_OF_THE_BUDGET = 0.8
_RETRIES = 2
_FREEDOM = 4
_ROUNDING = 1e-12


@dataclass(frozen=True)
class LinearEstimator:
    """Raw Shapley values are `v @ weights`, for a row's value function `v` on the coalitions.

    Attributes:
        coalitions: `[coalitions, players]`. Over all of a game's players, the `EMPTY` and the
            `FULL` one come first.
        weights: `[coalitions, players]`, the same for every row.
        deviations: Turns `v [rows, coalitions]` into `[rows, any, players]` deviations of the raw
            values, whose squares sum to their sampling variance. None if nothing was sampled.
        variance: Gives that `[rows, players]` variance directly, where there is a quicker way.
        refined: Gives better values than `weights`, and their variance, by a fit to each row.
    """

    coalitions: Tensor
    weights: Tensor
    deviations: Callable[[Tensor], Tensor] | None = None
    variance: Callable[[Tensor], Tensor] | None = None
    refined: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None


def lifted(players: ReducedGame, reduced: LinearEstimator) -> LinearEstimator:
    """An estimator of the reduced game as one of the whole: both ends first, no coalition twice."""
    known, like = reduced.coalitions.cpu().numpy(), reduced.weights
    masks = np.pad(known, ((0, 0), (0, 1)))[:, players.index]
    masks |= players.always_in | players.is_null & known.all(1, keepdims=True)
    ends = np.array([[False], [True]]).repeat(len(players.index), 1)
    coalitions, order = distinct(np.vstack([ends, masks]))
    places = to_device(order[2:], like)
    lift = _Lift(reduced, places, to_device(players.index, like), to_device(players.ties, like))
    weights = like.new_zeros(len(coalitions), players.count).index_add_(0, places, reduced.weights)
    return LinearEstimator(
        to_device(coalitions, like),
        lift.split(weights),
        None if reduced.deviations is None else lift.deviations,
        None if reduced.variance is None else lift.variance,
        None if reduced.refined is None else lift.refined,
    )


@dataclass(frozen=True)
class _Lift:
    """Tied players split their value. `places` are the reduced coalitions among the whole ones."""

    reduced: LinearEstimator
    places: Tensor
    index: Tensor
    ties: Tensor

    def split(self, values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, 1))[..., self.index].div_(self.ties)

    def deviations(self, v: Tensor) -> Tensor:
        assert self.reduced.deviations is not None
        return self.split(self.reduced.deviations(v[:, self.places]))

    def variance(self, v: Tensor) -> Tensor:
        assert self.reduced.variance is not None
        return self.split(self.reduced.variance(v[:, self.places])) / self.ties

    def refined(self, v: Tensor) -> tuple[Tensor, Tensor]:
        assert self.reduced.refined is not None
        values, variance = self.reduced.refined(v[:, self.places])
        return self.split(values), self.split(variance) / self.ties


def distinct(masks: Mask) -> tuple[Mask, NDArray[np.int64]]:
    """The different rows in the order of their first appearance, and each row's place in them."""
    numbers: dict[bytes, int] = {}
    places = np.array(
        [numbers.setdefault(key.tobytes(), len(numbers)) for key in np.packbits(masks, 1)]
    )
    return masks[np.unique(places, return_index=True)[1]], places


def enumeration(patterns: Mask, free: int, like: Tensor) -> LinearEstimator:
    """Each of the bound players' `patterns` with each set of the `free` ones.

    A player's weights sum to 1 over the pairs `S`, `S + i` that are both feasible.
    """
    keys = [int.from_bytes(key.tobytes(), "little") for key in np.packbits(patterns, 1, "little")]
    feasible, bound = set(keys), patterns.shape[1]
    can_flip = np.array(
        [[key ^ (1 << player) in feasible for player in range(bound)] for key in keys], bool
    )
    subsets = all_subsets(free)
    known = np.hstack([patterns.repeat(len(subsets), 0), np.tile(subsets, (len(patterns), 1))])
    has_pair = np.hstack([can_flip.repeat(len(subsets), 0), np.ones((len(known), free), bool)])
    others = known.sum(1, keepdims=True) - known
    # In logarithms, since s! (m - s - 1)! / m! underflows for many players.
    weight = betaln(others + 1, bound + free - others)
    if known.size:
        weight = softmax(np.where(has_pair, weight, -1e300), axis=0) * has_pair
    return LinearEstimator(to_device(known, like), to_device(2 * weight * (2 * known - 1), like))


def paired_sampling(
    players: int,
    budget: int,
    random: np.random.Generator,
    like: Tensor,
    is_noisy: bool = False,
    seeks_triples: bool = True,
) -> LinearEstimator:
    """A regression on coalitions that are drawn with their complements.

    There are at most `budget`, equally many of each size, and none of them twice.

    Args:
        is_noisy: Whether each value has an error of its own, which listing all does not remove.
        seeks_triples: As for a `Refinement`.
    """
    sizes = range(1, players // 2 + 1)
    available = [comb(players, size) // (2 if 2 * size == players else 1) for size in sizes]
    counts = _allocate(available, (budget - 2) // 2)
    kernel = [(0.5 if 2 * size == players else 1) / (size * (players - size)) for size in sizes]
    weight = to_device(np.repeat(np.divide(kernel, counts), counts), like)
    unsampled = [1 - count / most for count, most in zip(counts, available, strict=True)]
    while True:
        drawn = [
            _of_one_size(players, size, count, most, random)
            for size, count, most in zip(sizes, counts, available, strict=True)
        ]
        masks = to_device(np.vstack(drawn), like)
        # A very small budget can miss a direction.
        if is_determined(masks):
            break
    fit = PairedRegression(masks, weight, to_device(np.repeat(unsampled, counts), like), is_noisy)
    is_refined = players >= LEAST_PLAYERS and not is_noisy
    refined = Refinement(fit, seeks_triples) if is_refined else None
    empty = torch.zeros_like(masks[:1])
    coalitions = torch.cat([empty, ~empty, masks, ~masks])
    return LinearEstimator(coalitions, fit.weights, fit.deviations, fit.variance, refined)


def _allocate(available: list[int], pairs: int) -> list[int]:
    """An equal count for each size. A size that has fewer gives its surplus to the others."""
    counts = [0] * len(available)
    for done, size in enumerate(sorted(range(len(available)), key=available.__getitem__)):
        counts[size] = min(available[size], -(-pairs // (len(available) - done)))
        pairs -= counts[size]
    return counts


def _of_one_size(
    players: int, size: int, count: int, available: int, random: np.random.Generator
) -> Mask:
    """`[count, players]`. Of two complements of equal size, that with player 0 stands for both."""
    if available <= 4 * count:
        members = np.array(list(combinations(range(players), size)))[:available]
        masks = np.zeros((count, players), bool)
        np.put_along_axis(masks, members[random.choice(available, count, replace=False)], True, 1)
        return masks
    found: dict[bytes, Mask] = {}
    while len(found) < count:
        drawn = random.permuted(np.tile(np.arange(players) < size, (count - len(found), 1)), axis=1)
        if 2 * size == players:
            drawn = drawn == drawn[:, :1]
        found |= {mask.tobytes(): mask for mask in drawn}
    return np.array(list(found.values()))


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
            return [f"All {self.feasible:,} {noun} that can matter were evaluated."]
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
    seeks_triples: bool = True,
) -> Plan:
    """All feasible coalitions if they fit the budget, and else a sample.

    Args:
        wanted: The only players of the reduced game that a sample gives values.
        sample_size: If it is less than the budget.
        seeks_triples: As for a `Refinement`.
    """
    require_budget(players, budget, is_sampled=False)
    is_forced = kind == "gibbs" and players.bound > 0
    patterns = None if is_forced else players.patterns(budget >> players.free)
    if patterns is not None:
        estimator = enumeration(patterns, players.free, like)
        return Plan(lifted(players, estimator), "enumeration", len(estimator.coalitions))

    require_budget(players, budget, is_sampled=True)
    random, budget = stream(seed, "coalitions"), sample_size or budget
    if kind == "auto" and not players.bound and wanted is None:
        # Where the rules force a player, the game's two ends are coalitions of their own.
        ends = 2 if (~players.is_null & (players.index < 0)).any() else 0
        estimator = paired_sampling(
            players.count, budget - ends, random, like, False, seeks_triples
        )
        if players.count < len(players.index):
            estimator = lifted(players, estimator)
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
        return Plan(lifted(players, estimator), kind, sampler.feasible, sampler.convergence)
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
