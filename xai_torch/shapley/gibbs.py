"""Coalitions by block Gibbs sampling, for clauses that are too entangled to compile.

A move redraws a block of neighbouring players from all of its feasible settings. Tight clauses
leave few, so blocks can grow until they jump between coalitions that no small change connects.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import check_signals, compiled

Indices = NDArray[np.int64]
_SEARCH_NODES = 600
# Small blocks are far cheaper, so one large block is followed by many of them.
_SMALL_BLOCK, _SMALL_MOVES = 4, 24


class Graph(NamedTuple):
    """Lists that are stored end to end, each with where it starts.

    Attributes:
        hurt: At `2 * player + side`, the clauses in which that side makes a literal false.
        lengths: `[clauses]`.
    """

    hurt: Indices
    hurt_starts: Indices
    neighbours: Indices
    neighbour_starts: Indices
    lengths: Indices


@compiled
def run_chain(
    graph: Graph,
    state: Indices,
    owner: int,
    log_weight: NDArray[np.float64],
    moves: int,
    random: np.random.Generator,
) -> NDArray[np.bool_]:
    """`[moves, players]` states from a feasible one. The `owner` stays out, and free to join."""
    # For each clause, its literals that are not false.
    alive, trace = graph.lengths.copy(), np.empty((moves, len(state)), np.bool_)
    if owner >= 0:
        state[owner] = 0
        _assign(graph, alive, owner, 1, -1)
    for player in range(len(state)):
        _assign(graph, alive, player, state[player], -1)
    for move in range(moves):
        if move % 256 == 255:
            check_signals()
        for turn in range(1 + _SMALL_MOVES):
            size = _SMALL_BLOCK if turn else int(2 * (0.75 * len(state)) ** random.random())
            block = _block(graph, len(state), size, owner, random)
            _redraw(graph, alive, state, block, log_weight, random)
        for player in range(len(state)):
            trace[move, player] = state[player]
    return trace


@compiled
def _assign(graph: Graph, alive: Indices, player: int, side: int, change: int) -> bool:
    """Whether the clauses that it touches can still hold. A `change` of 1 undoes one of -1."""
    holds = True
    for place in range(
        graph.hurt_starts[2 * player + side], graph.hurt_starts[2 * player + side + 1]
    ):
        alive[graph.hurt[place]] += change
        holds &= alive[graph.hurt[place]] > 0
    return holds


@compiled
def _block(
    graph: Graph, players: int, size: int, owner: int, random: np.random.Generator
) -> Indices:
    """Connected players as far as possible. They must not depend on the state."""
    size = min(players - (owner >= 0), size)
    waiting, end = np.empty(players, np.int64), 0
    is_met = np.arange(players) == owner
    for done in range(size):
        while done == end:
            player = int(random.random() * players)
            if not is_met[player]:
                waiting[end], is_met[player] = player, True
                end += 1
        pick = done + int(random.random() * (end - done))
        waiting[done], waiting[pick] = waiting[pick], waiting[done]
        for place in range(
            graph.neighbour_starts[waiting[done]], graph.neighbour_starts[waiting[done] + 1]
        ):
            other = graph.neighbours[place]
            if not is_met[other]:
                waiting[end], is_met[other] = other, True
                end += 1
    return waiting[:size]


@compiled
def _redraw(
    graph: Graph,
    alive: Indices,
    state: Indices,
    block: Indices,
    log_weight: NDArray[np.float64],
    random: np.random.Generator,
) -> None:
    """Too large a search changes nothing. That is fair: it would be so from any setting."""
    size, chosen = state.sum(), state[block]
    sides = np.full(len(block), -1)
    reference, total = log_weight[size], 0.0
    depth = nodes = 0
    for player in block:
        _assign(graph, alive, player, state[player], 1)
        size -= state[player]
    while depth >= 0:
        if sides[depth] >= 0:
            _assign(graph, alive, block[depth], sides[depth], 1)
            size -= sides[depth]
        if sides[depth] == 1 or nodes > _SEARCH_NODES:
            sides[depth], depth = -1, depth - 1
            continue
        sides[depth] += 1
        size, nodes = size + sides[depth], nodes + 1
        if not _assign(graph, alive, block[depth], sides[depth], -1):
            continue
        if depth + 1 < len(block):
            depth += 1
            continue
        weight = np.exp(log_weight[size] - reference)
        total += weight
        if random.random() * total < weight:
            for place in range(len(block)):
                chosen[place] = sides[place]
    for place, player in enumerate(block):
        state[player] = chosen[place] if nodes <= _SEARCH_NODES else state[player]
        _assign(graph, alive, player, state[player], -1)
