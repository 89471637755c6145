"""Clauses as layered decision diagrams, which count and draw their models exactly."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xai_torch.rules.language import Clauses
from xai_torch.shapley.coalitions import Mask

Nodes = NDArray[np.int64]
Numbers = NDArray[np.float64]
_TINY = np.finfo(np.float64).tiny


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
