"""Draws a player's feasible coalitions with their Shapley weights.

The weight of a coalition of `s` among `m` is `∫ t^s (1 - t)^(m - s - 1) dt`. So given `t` the
players are coins, tied only by the clauses. Each sampler gives the bound players as
`[owners, rounds, bound]` and `t` as `[owners, rounds]`. An owner is the player who must be free to
join, or -1 for any that no clause names.

For exact draws, the clauses are compiled into layered decision diagrams, which count their models.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, roots_legendre, softmax

from xai_torch.rules.language import Clauses
from xai_torch.shapley.membership import Mask, ReducedGame, Sat, without

Nodes = NDArray[np.int64]
Numbers = NDArray[np.float64]
_TINY = np.finfo(np.float64).tiny
MAX_NODES = 400_000
_MOST_WORK, _MOST_LISTED = 2**31, 50_000
_LEAST_MOVES, _ALL_MOVES = 40, 250_000
# Chains that still disagree after their share of those moves may take this many times more.
_PATIENCE = 64
_SETTLED, GOOD_CONVERGENCE = 1.04, 1.1


@dataclass(frozen=True)
class Rounds:
    """`count` draws for each owner, each exactly random, which balance each other within a group.

    Groups are independent, so their spread gives the error.
    """

    count: int
    groups: int
    random: np.random.Generator

    @property
    def group(self) -> NDArray[np.int64]:
        return np.arange(self.count) % self.groups

    @property
    def size(self) -> NDArray[np.int64]:
        """`[count]` of each draw's group."""
        return np.bincount(self.group)[self.group]

    def strata(self) -> Numbers:
        """`[count]` numbers in [0, 1), with one of each group in each equal slice."""
        return (np.arange(self.count) // self.groups + self.random.random(self.count)) / self.size

    def coins(self, chances: Numbers) -> Mask:
        """`[owners, count]` with these chances. A group has its expected heads, within one.

        A gain depends on the other players mostly through their sum, so this removes most noise.
        """
        order = np.lexsort((self.random.random(self.count), self.group))
        ordered = chances[:, order]
        offsets = self.random.random((len(chances), self.groups))[:, self.group[order]]
        heads = np.empty(chances.shape, bool)
        heads[:, order] = (ordered.cumsum(1) + offsets) % 1 < ordered
        return heads


@dataclass(frozen=True)
class Diagram:
    """A layer for each player: `[nodes, 2]` the next layer's node without and with it.

    In every layer node 0 is a dead end. A path starts at node 1, and is a model if it ends at 1.
    """

    players: list[int]
    layers: list[Nodes]

    @classmethod
    def of_models(cls, models: Mask) -> "Diagram":
        """From a list `[models, players]` of them all, as a prefix tree."""
        layers, nodes = [], np.ones(len(models), np.int64)
        for sides in models.T.astype(np.int64):
            layer = np.zeros((nodes.max() + 1, 2), np.int64)
            children = 1 + np.unique(2 * nodes + sides, return_inverse=True)[1]
            layer[nodes, sides] = children
            layers.append(layer)
            nodes = children
        layers[-1] = layers[-1].clip(max=1)
        return cls(list(range(models.shape[1])), _reduced(layers))

    @property
    def nodes(self) -> int:
        return sum(map(len, self.layers))

    def count(self) -> int:
        # Python's integers, since counts soon pass any float.
        counts = np.array([0, 1], object)
        for layer in reversed(self.layers):
            counts = counts[layer].sum(1)
        return int(counts[1])

    def paired(self, player: int) -> "Diagram":
        """The models that stay so with or without a player. It follows both until they meet."""
        position = self.players.index(player)
        layers, ends = self.layers[:position], self.layers[position][:, None].repeat(2, 1)
        for depth in range(position + 1, len(self.layers)):
            ends = ends * ends.all(-1, keepdims=True)
            if (ends[..., 0] == ends[..., 1]).all():
                return Diagram(self.players, [*layers, ends[..., 0], *self.layers[depth:]])
            layer = self.layers[depth]
            pairs, places = np.unique(ends[..., 0] * len(layer) + ends[..., 1], return_inverse=True)
            layers.append(places.reshape(-1, 2))
            ends = np.stack([layer[side] for side in np.divmod(pairs, len(layer))], -1)
        return Diagram(self.players, [*layers, ends.min(-1)])

    def chances(self, t: Numbers) -> tuple[Numbers, list[Numbers]]:
        """With each player in by chance `t`: the log chance of a model, and each node's, scaled."""
        tables, log_chance = [np.array([[0.0], [1.0]]).repeat(len(t), 1)], np.zeros(len(t))
        for layer in reversed(self.layers):
            table = (tables[-1] * (1 - t))[layer[:, 0]] + (tables[-1] * t)[layer[:, 1]]
            largest = table.max(0) + _TINY
            tables.append(table / largest)
            log_chance += np.log(largest)
        return log_chance, tables[-2::-1]

    def draw(self, tables: list[Numbers], t: Numbers, places: Nodes, rounds: Rounds) -> Mask:
        """`[owners, rounds, players]` models, each under the `t` at its place."""
        nodes, chance = np.ones_like(places), t[places]
        known = []
        for layer, table in zip(self.layers, tables, strict=True):
            out = (1 - chance) * table[layer[nodes, 0], places]
            into = chance * table[layer[nodes, 1], places]
            known.append(rounds.coins(into / (into + out)))
            nodes = layer[nodes, known[-1].astype(np.int64)]
        return np.stack(known, -1)


def neighbours_of(clauses: Clauses) -> dict[int, set[int]]:
    neighbours: dict[int, set[int]] = defaultdict(set)
    for clause in clauses:
        players = {abs(literal) - 1 for literal in clause}
        for player in players:
            neighbours[player] |= players - {player}
    return neighbours


def compiled(clauses: Clauses, most_nodes: int) -> list[Diagram] | None:
    """A diagram for each connected component, or None if they take too many nodes."""
    diagrams = []
    for order in _orders(neighbours_of(clauses)):
        position = {player: place for place, player in enumerate(order)}
        component = [
            tuple(sorted((position[abs(literal) - 1], literal > 0) for literal in clause))
            for clause in clauses
            if abs(next(iter(clause))) - 1 in position
        ]
        layers = _layers(component, len(order), most_nodes)
        if layers is None:
            return None
        diagrams.append(Diagram(order, _reduced(layers)))
    return diagrams


def _orders(neighbours: dict[int, set[int]]) -> Iterator[list[int]]:
    """Each component's players, in an order that leaves few next to those already placed."""
    left = set(neighbours)
    while left:
        order = []
        border = {min(left, key=lambda player: (len(neighbours[player]), player)): 0}
        while border:
            fresh = {player: (neighbours[player] & left).difference(border) for player in border}
            player = min(border, key=lambda other: (len(fresh[other]), -border[other], other))
            order.append(player)
            left.remove(player)
            del border[player]
            border |= dict.fromkeys(neighbours[player] & left, len(order))
        yield order


def _layers(
    clauses: list[tuple[tuple[int, bool], ...]], depth: int, most_nodes: int
) -> list[Nodes] | None:
    """From the top down. A node is the set of clause endings still to be satisfied, as bits."""
    endings = dict.fromkeys(
        clause[start:] for clause in clauses for start in range(len(clause) + 1)
    )
    bit = {ending: 1 << number for number, ending in enumerate(endings)}
    beginning_at = defaultdict(list)
    for ending in filter(None, endings):
        beginning_at[ending[0][0]].append(ending)
    layers = []
    states, whole = {0: 1}, set(clauses)
    for position in range(depth):
        here = beginning_at[position]
        due = sum(bit[ending] for ending in here)
        new = sum(bit[ending] for ending in here if ending in whole)
        outcomes: dict[int, list[int]] = {}
        following: dict[int, int] = {}
        children = [0, 0]
        for state in states:
            key = state & due | new
            if key not in outcomes:
                outcomes[key] = [
                    sum({bit[e[1:]] for e in here if key & bit[e] and e[0][1] != side})
                    for side in (0, 1)
                ]
            for rest in outcomes[key]:
                if rest & bit[()]:
                    children.append(0)
                else:
                    children.append(following.setdefault(state & ~due | rest, len(following) + 1))
        layers.append(np.array(children).reshape(-1, 2))
        states = following
        most_nodes -= len(following)
        if most_nodes < 0:
            return None
    return layers


def _reduced(layers: list[Nodes]) -> list[Nodes]:
    """From the bottom up, merge nodes that have the same models. Those with none become node 0."""
    renamed, reduced = np.arange(2), []
    for layer in reversed(layers):
        width = int(renamed.max()) + 1
        pairs, renamed = np.unique(renamed[layer] @ [width, 1], return_inverse=True)
        reduced.append(np.stack(np.divmod(pairs, width), 1))
    return reduced[::-1]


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
