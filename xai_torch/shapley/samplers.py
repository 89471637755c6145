"""Draws a player's feasible coalitions with their Shapley weights.

The weight of a coalition of `s` among `m` is `∫ t^s (1 - t)^(m - s - 1) dt`. So given `t` the
players are coins, tied only by the clauses. Each sampler gives the bound players as
`[owners, rounds, bound]` and `t` as `[owners, rounds]`. An owner is the player who must be free to
join, or -1 for any that no clause names.
"""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy.special import betaln, roots_legendre, softmax

from xai_torch.shapley.coalitions import Mask
from xai_torch.shapley.diagrams import Diagram, Nodes, Numbers, Rounds, compiled, neighbours_of
from xai_torch.shapley.membership import ReducedGame, Sat, without

MAX_NODES = 400_000
_MOST_WORK, _MOST_LISTED = 2**31, 50_000
_LEAST_MOVES, _ALL_MOVES = 40, 250_000
# Chains that still disagree after their share of those moves may take this many times more.
_PATIENCE = 64
_SETTLED, GOOD_CONVERGENCE = 1.04, 1.1


class ChainsDisagree(Exception):
    """Gibbs chains from different starts have not mixed. The message is their R-hat."""


class Compiled:
    """Exact draws. Gaussian quadrature turns the integral, of a polynomial, into a sum."""

    convergence = None

    def __init__(self, players: ReducedGame, diagrams: list[Diagram]) -> None:
        self._bound, self._diagrams = players.bound, diagrams
        roots, weights = roots_legendre(_quadrature_nodes(players))
        self._t, self._log_weights = (roots + 1) / 2, np.log(weights)
        self.feasible = math.prod(diagram.count() for diagram in diagrams) << players.free

    @classmethod
    def of(cls, players: ReducedGame) -> "Compiled | None":
        diagrams = compiled(players.clauses, MAX_NODES)
        return None if diagrams is None else cls._if_quick(players, diagrams)

    @classmethod
    def listed(cls, players: ReducedGame) -> "Compiled | None":
        """From a SAT solver's list of feasible coalitions, which is short if they are scattered."""
        patterns = players.patterns(_MOST_LISTED)
        return None if patterns is None else cls._if_quick(players, [Diagram.of_models(patterns)])

    @classmethod
    def _if_quick(cls, players: ReducedGame, diagrams: list[Diagram]) -> "Compiled | None":
        work = sum(diagram.nodes * len(diagram.players) for diagram in diagrams)
        return cls(players, diagrams) if work * _quadrature_nodes(players) <= _MOST_WORK else None

    def draw(self, owners: Sequence[int], rounds: Rounds) -> tuple[Mask, Numbers]:
        t, known = self._t, np.zeros((len(owners), rounds.count, self._bound), bool)
        chances = [diagram.chances(t) for diagram in self._diagrams]
        log_mass = self._log_weights + sum(log_chance for log_chance, _ in chances)
        home = {
            player: number
            for number, diagram in enumerate(self._diagrams)
            for player in diagram.players
        }
        places = np.zeros((len(owners), rounds.count), np.int64)
        for slot, owner in enumerate(owners):
            if owner < 0:
                places[slot] = _places(log_mass, rounds)
                continue
            paired = self._diagrams[home[owner]].paired(owner)
            log_chance, tables = paired.chances(t)
            places[slot] = _places(log_mass - chances[home[owner]][0] + log_chance, rounds)
            known[slot][:, paired.players] = paired.draw(tables, t, places[slot, None], rounds)[0]
        for number, (diagram, (_, tables)) in enumerate(zip(self._diagrams, chances, strict=True)):
            others = np.flatnonzero([home.get(owner) != number for owner in owners])
            cells = np.ix_(others, np.arange(rounds.count), np.array(diagram.players))
            known[cells] = diagram.draw(tables, t, places[others], rounds)
        return known, t[places]


class Chains:
    """A Gibbs chain for each owner and group, from a start of its own that SAT finds.

    Attributes:
        convergence: Gelman and Rubin's R-hat of the last draw, for the worst owner.
    """

    feasible = None

    def __init__(self, players: ReducedGame) -> None:
        from xai_torch.shapley import gibbs  # numba takes a second to import

        self._players, self._run = players, gibbs.run_chain
        self.convergence = 1.0
        hurt: list[list[int]] = [[] for _ in range(2 * players.bound)]
        for number, clause in enumerate(players.clauses):
            for literal in clause:
                hurt[2 * (abs(literal) - 1) + (literal < 0)].append(number)
        neighbours = [sorted(near) for _, near in sorted(neighbours_of(players.clauses).items())]
        self._graph = gibbs.Graph(
            *_joined(hurt), *_joined(neighbours), np.array([len(c) for c in players.clauses])
        )

    def draw(self, owners: Sequence[int], rounds: Rounds) -> tuple[Mask, Numbers]:
        bound, clauses = self._players.bound, self._players.clauses
        random = rounds.random
        known = np.zeros((len(owners), rounds.count, bound), bool)
        others = bound - (np.array(owners) >= 0)
        allowed_moves = _ALL_MOVES // (len(owners) * rounds.groups)
        self.convergence = 1.0
        with Sat(bound, clauses) as sat:
            for slot, owner in enumerate(owners):
                switch = sat.switch(without(clauses, owner) if owner >= 0 else [])
                starts = [
                    sat.solve([switch], random.random(bound) < random.random())
                    for _ in range(rounds.groups)
                ]
                traces = self._mixed(np.array(starts, np.int64), owner, rounds, allowed_moves)
                self.convergence = max(self.convergence, _r_hat(traces))
                if self.convergence > GOOD_CONVERGENCE:
                    raise ChainsDisagree(f"{self.convergence:.2f}")
                for group, trace in enumerate(traces):
                    size = int(rounds.size[group])
                    known[slot, rounds.group == group] = _by_size(trace, size, random)
        sizes = known.sum(-1)
        return known, random.beta(sizes + 1, others[:, None] - sizes + 1)

    def _mixed(self, states: Nodes, owner: int, rounds: Rounds, allowed_moves: int) -> Mask:
        """`[chains, moves, bound]` of the first run in which the chains agree, or of the last."""
        sizes = np.arange(self._players.bound - (owner >= 0) + 1)
        log_weight = betaln(sizes + 1, sizes[::-1] + 1)

        def run(moves: int) -> Mask:
            arguments = owner, log_weight, moves, rounds.random
            return np.array([self._run(self._graph, state, *arguments) for state in states])

        # Each run goes on from the last, which warms it up.
        moves = max(_LEAST_MOVES, 2 * int(rounds.size.max()))
        run(moves)
        while True:
            moves *= 2
            traces = run(moves)
            enough = _SETTLED if 4 * moves <= allowed_moves else GOOD_CONVERGENCE
            if _r_hat(traces) < enough or 4 * moves > _PATIENCE * allowed_moves:
                return traces


def _quadrature_nodes(players: ReducedGame) -> int:
    # Past 64 players fewer nodes are no longer exact, but their error is below float64's.
    return min(players.count // 2 + 1, math.ceil(4.1 * players.count**0.5))


def _places(log_mass: Numbers, rounds: Rounds) -> Nodes:
    cumulative = softmax(log_mass).cumsum()
    return np.asarray(np.searchsorted(cumulative, rounds.strata() * cumulative[-1], "right"))


def _joined(lists: list[list[int]]) -> tuple[Nodes, Nodes]:
    return np.fromiter(chain(*lists), np.int64), np.cumsum([0, *map(len, lists)])


def _by_size(trace: Mask, count: int, random: np.random.Generator) -> Mask:
    """Evenly spaced states of a chain, once those are sorted so that neighbours are alike."""
    order = np.lexsort((*trace.T[random.permutation(trace.shape[1])], trace.sum(1)))
    return trace[
        order[((np.arange(count) + random.random()) * len(trace) / count).astype(np.int64)]
    ]


def _r_hat(traces: Mask) -> float:
    """From `[chains, moves, players]`: the worse of the size's and that of all memberships."""
    worst = 1.0
    for values in (traces, traces.sum(-1, keepdims=True)):
        within = values.var(1).mean(0).sum()
        between = values.mean(1).var(0, ddof=1).sum()
        if between:
            worst = max(worst, math.sqrt(1 + between / within) if within else math.inf)
    return worst
