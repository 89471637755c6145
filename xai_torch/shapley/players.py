"""Who plays under membership rules."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.distributions.draws import to_device
from xai_torch.errors import InputError, listing
from xai_torch.rules.language import Rules
from xai_torch.rules.membership import Clauses, clauses_of
from xai_torch.shapley.design import Design, distinct
from xai_torch.shapley.sat import Mask, Sat


@dataclass(frozen=True)
class Players:
    """The `bound` players, whom the clauses name, come first. The rest are free to join any coalition.

    Attributes:
        has_pair: `[players]` whether any feasible coalition stays so when the player joins it.
        player_of: `[features]`; -1 for a feature that is in every feasible coalition, in none, or idle.
        idle: `[features]` those that neither the game nor a rule looks at. Leaving them out changes no value.
    """

    clauses: Clauses
    bound: int
    has_pair: Mask
    player_of: NDArray[np.int64]
    always_in: Mask
    idle: Mask

    @classmethod
    def of(cls, rules: Rules, names: Sequence[str], useful: Collection[int]) -> "Players":
        clauses, twins = _preprocessed(rules, names)
        forced = {j: twin for j, twin in twins.items() if isinstance(twin, bool)}
        idle = np.array([j not in useful and j not in twins for j in range(len(names))])
        leader = {j: twins.get(j, j) for j in range(len(names)) if j not in forced and not idle[j]}
        is_open = (
            c for c in clauses if not any(forced.get(abs(lit) - 1) == (lit > 0) for lit in c)
        )
        merged = (
            {(leader[abs(lit) - 1], lit > 0) for lit in c if abs(lit) - 1 in leader}
            for c in is_open
        )
        remaining = [c for c in merged if len(c) == len(dict(c))]
        bound = {j for clause in remaining for j, _ in clause}
        number = {
            j: i
            for i, j in enumerate(sorted(set(leader.values()), key=lambda j: (j not in bound, j)))
        }
        own = [
            frozenset((number[j] + 1) * (2 * sign - 1) for j, sign in clause)
            for clause in remaining
        ]
        own, has_pair = list(dict.fromkeys(own)), np.ones(len(number), bool)
        if bound:
            with Sat(len(bound), own) as sat:
                has_pair[: len(bound)] = [
                    sat.solve([sat.switch(without(own, i))]) is not None for i in range(len(bound))
                ]
        player_of = np.array([number[leader[j]] if j in leader else -1 for j in range(len(names))])
        return cls(
            own,
            len(bound),
            has_pair,
            player_of,
            np.array([forced.get(j, False) for j in range(len(names))]),
            idle,
        )

    @property
    def count(self) -> int:
        return len(self.has_pair)

    @property
    def free(self) -> int:
        return self.count - self.bound

    @property
    def status(self) -> list[str]:
        has_pair = np.append(self.has_pair, True)[self.player_of]
        cases = [self.idle, self.always_in, self.player_of < 0, ~has_pair, self._sharing > 1]
        return list(
            np.select(cases, ["ok", "always_in", "always_out", "no_pair", "tied"], "ok").tolist()
        )

    @property
    def _sharing(self) -> NDArray[np.int64]:
        """`[features]` how many features each one's player consists of."""
        return np.bincount(self.player_of + 1)[self.player_of + 1]

    def patterns(self, most: int) -> Mask | None:
        """`[patterns, bound]` every feasible way for the bound players to be known, or None if there are more."""
        if not self.bound or not most:
            return np.zeros((1, 0), bool) if most else None
        with Sat(self.bound, self.clauses) as sat:
            return sat.models(most)

    def on_features(self, design: Design) -> Design:
        """A design over players as one over features: the two ends first, and no coalition twice."""
        known, like = design.coalitions.cpu().numpy(), design.weights
        masks = (
            np.pad(known, ((0, 0), (0, 1)))[:, self.player_of]
            | self.always_in
            | self.idle & known.all(1, keepdims=True)
        )
        ends = np.array([[False], [True]]).repeat(len(self.player_of), 1)
        coalitions, places = distinct(np.vstack([ends, masks]))
        shared = _Shared(
            design,
            to_device(places[2:], like),
            to_device(self.player_of, like),
            to_device(self._sharing, like),
        )
        weights = shared.by_feature(
            like.new_zeros(len(coalitions), self.count).index_add_(0, shared.places, like)
        )
        deviations = None if design.deviations is None else shared.deviations
        return Design(
            to_device(coalitions, like),
            weights,
            deviations,
            None if design.variance is None else shared.variance,
        )


@dataclass(frozen=True)
class _Shared:
    """A design over players, whose features share their value. `places` are its coalitions among the features'."""

    design: Design
    places: Tensor
    player_of: Tensor
    sharing: Tensor

    def by_feature(self, by_player: Tensor) -> Tensor:
        return torch.nn.functional.pad(by_player, (0, 1))[..., self.player_of].div_(self.sharing)

    def deviations(self, worth: Tensor) -> Tensor:
        assert self.design.deviations is not None
        return self.by_feature(self.design.deviations(worth[:, self.places]))

    def variance(self, worth: Tensor) -> Tensor:
        assert self.design.variance is not None
        return self.by_feature(self.design.variance(worth[:, self.places])) / self.sharing


def without(clauses: Clauses, player: int) -> Clauses:
    """What the others must obey, beyond the clauses, for a player to be free to come and go."""
    own = {player + 1, -player - 1}
    return [clause - own for clause in clauses if clause & own]


def _preprocessed(rules: Rules, names: Sequence[str]) -> tuple[Clauses, dict[int, int | bool]]:
    """All clauses, and `Sat.twins` of the features that they name."""
    by_rule = [(rule, clauses_of(rule, names)) for rule in rules]
    if not (clauses := [clause for _, own in by_rule for clause in own]):
        return [], {}
    with Sat(len(names), clauses) as sat:
        if (first := sat.solve()) is not None:
            return clauses, sat.twins(
                sorted({abs(literal) - 1 for clause in clauses for literal in clause}), first
            )
    with Sat(len(names), []) as sat:
        switches = {sat.switch(own): rule for rule, own in by_rule}
        culprits = listing(switches[switch] for switch in sat.conflict(list(switches)))
    raise InputError(f"No coalition obeys these rules together: {culprits}.")
