"""Searches for minimal sets of players: by deletion, in order of cost, and by hitting sets.

A row's AXps and CXps are each other's minimal hitting sets, so for proofs SAT and MaxSAT turn
the ones that are known into the next.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.oracles import Candidates, MonteCarlo, Oracle, threshold
from xai_torch.devices import sent, to_device
from xai_torch.interrupts import interruptible
from xai_torch.verification.prover import Case, Point

PlayerSet = frozenset[int]
MINIMALITY = ("none", "local", "subset", "minimum")
NOTHING, LOCAL, SUBSET, MINIMUM = range(4)
_FIRST_ROUND = 16
_LARGEST_ROUND = 512
_COST_STEPS = 10**4
# Any sufficient set is a constraint on contrasts, so finding one is not worth a long search.
_QUICK_NODES = 8
_FEW_SETS = 64
MANY_PLAYERS = 32
_BISECTION_RISK = 0.1


class Found(NamedTuple):
    """Masks, a lower bound on each one's precision, and how much of `MINIMALITY` was proved."""

    mask: Tensor
    precision: Tensor
    proved: Tensor

    def to(self, device: torch.device) -> "Found":
        return Found(*(sent(part, device) for part in self))


def minimality_names(proved: Tensor) -> np.ndarray:
    return np.asarray(np.array(MINIMALITY, object)[proved.cpu().numpy()])


def deletion_order(support: Tensor, costs: Tensor) -> Tensor:
    """`[rows, players]` the costliest first, and among equals the one with the least support."""
    order = support.argsort(dim=1, stable=True)
    return order.gather(1, costs[order].argsort(dim=1, descending=True, stable=True))


def delete(
    oracle: Oracle, mask: Tensor, order: Tensor, delta: float, risk: float, proves: bool = False
) -> Found:
    """Delete players while the oracle certifies the rest, and pass again until none goes."""
    n, p = mask.shape
    players = torch.arange(p, device=order.device)
    precision = order.new_ones(n, dtype=torch.float64)
    refuted, searching = mask.new_ones(n), mask.new_ones(n)
    for sweep in count(1):
        # The shares 1 / (s (s + 1)) sum to 1 over all sweeps, and each test has two bounds.
        share = risk / (sweep * (sweep + 1) * p * 2)
        before = mask
        refuted = refuted | searching
        is_held = mask.gather(1, order) & searching[:, None]
        for position in is_held.any(0).nonzero()[:, 0].tolist():
            deleted = mask & (players == order[:, position, None])
            chosen = (searching & deleted.any(1)).nonzero()[:, 0]
            smaller = (mask & ~deleted)[chosen]
            low, high = oracle(Candidates(chosen, smaller, None, share, (0, sweep, position)))
            passes = low >= threshold(delta)
            passed = chosen[passes]
            mask = mask.index_copy(0, passed, (mask & ~deleted)[passed])
            precision = precision.index_copy(0, passed, low[passes])
            is_decided = passes | (high < threshold(delta))
            refuted = refuted.index_copy(0, chosen, refuted[chosen] & is_decided)
        searching = (mask != before).any(1)
        # A proof is monotone: what could not go once never can.
        if proves or not searching.any():
            break
    return Found(mask, precision, refuted * (SUBSET if proves else LOCAL))


def delete_many(oracle: Oracle, mask: Tensor, order: Tensor, delta: float, risk: float) -> Found:
    """`delete`, where of many players the first go together, after a few tests."""
    if mask.shape[1] <= MANY_PLAYERS:
        return delete(oracle, mask, order, delta, risk)
    mask, precision = _bisected(oracle, mask, order, delta, _BISECTION_RISK * risk)
    found = delete(oracle, mask, order, delta, (1 - _BISECTION_RISK) * risk)
    return found._replace(precision=precision.where((found.mask == mask).all(1), found.precision))


def retested(
    oracle: MonteCarlo | None, found: Found, order: Tensor, delta: float, risk: float
) -> Found:
    """Go on from `delete_many` with longer tests, in the rows where one was left undecided."""
    if oracle is None or not len(rows := (found.proved == NOTHING).nonzero()[:, 0]):
        return found
    # `delete` sweeps at most p + 1 times, so it has left this much of its risk.
    risk *= (1 - _BISECTION_RISK) / (order.shape[1] + 2)
    oracle = oracle.among(sent(rows, oracle.rows.device))
    again = delete(oracle, found.mask[rows], order[rows], delta, risk)
    is_same = (again.mask == found.mask[rows]).all(1)
    again = again._replace(precision=found.precision[rows].where(is_same, again.precision))
    return Found(*(old.index_copy(0, rows, new) for old, new in zip(found, again, strict=True)))


def _bisected(
    oracle: Oracle, mask: Tensor, order: Tensor, delta: float, risk: float
) -> tuple[Tensor, Tensor]:
    """The masks and their precisions after as many players have gone, in order, as can at once."""
    # How many of the players that a mask holds go no later than each.
    places = mask.gather(1, order).cumsum(1).gather(1, order.argsort(1))
    passed, failed = torch.zeros_like(places[:, 0]), mask.sum(1) + 1
    precision = order.new_ones(len(mask), dtype=torch.float64)
    rounds = mask.shape[1].bit_length()
    for step in range(rounds):
        rows = (failed - passed > 1).nonzero()[:, 0]
        if not len(rows):
            break
        middle = (passed[rows] + failed[rows]) // 2
        smaller = mask[rows] & (places[rows] > middle[:, None])
        low, _ = oracle(Candidates(rows, smaller, None, risk / (2 * rounds), (0, 0, step)))
        passes = low >= threshold(delta)
        passed = passed.index_copy(0, rows[passes], middle[passes])
        failed = failed.index_copy(0, rows[~passes], middle[~passes])
        precision = precision.index_copy(0, rows[passes], low[passes])
    return mask & (places > passed[:, None]), precision


def improve(
    oracle: Oracle,
    found: Found,
    useful: Sequence[int] | None,
    costs: list[float],
    delta: float,
    risk: float,
    left: list[int],
) -> Found:
    """Try the cheaper sets of `useful` players in order; with None, those of each reason.

    Args:
        left: How many more sets each row may try. It is counted down.
    """
    masks, precision, proved = (part.cpu().numpy().copy() for part in found)
    waiting = {}
    for i, mask in enumerate(masks):
        members = np.flatnonzero(mask).tolist()
        waiting[i] = _cheaper(members if useful is None else useful, members, costs)
    level = SUBSET if useful is None else MINIMUM
    share = risk / (2 * max([1, *left]))
    is_clear = [True] * len(masks)
    for number in count():
        size = min(_FIRST_ROUND << number, _LARGEST_ROUND)
        sets = {i: list(islice(source, min(size, left[i]))) for i, source in waiting.items()}
        bounds = _bounds_of(oracle, sets, found.mask, share, (level, number))
        for (i, tried), (low, high) in zip(sets.items(), bounds, strict=False):
            left[i] -= len(tried)
            first = next(iter(np.flatnonzero(low >= threshold(delta))), len(tried))
            is_clear[i] &= bool((high[:first] < threshold(delta)).all())
            if first < len(tried):
                masks[i] = np.isin(np.arange(masks.shape[1]), tried[first])
                precision[i], proved[i] = low[first], NOTHING
            elif len(tried) == size and left[i]:
                continue
            elif next(waiting[i], None) is not None:
                is_clear[i] = False
            proved[i] = level if is_clear[i] else proved[i]
            del waiting[i]
        if not waiting:
            break
    return Found(*(to_device(part, found.mask) for part in (masks, precision, proved)))


def _bounds_of(
    oracle: Oracle,
    sets: dict[int, list[tuple[int, ...]]],
    like: Tensor,
    risk: float,
    steps: tuple[int, ...],
) -> list[np.ndarray]:
    """For each row, `[2, sets]` the lower and the upper bounds of its sets."""
    sizes = [len(tried) for tried in sets.values()]
    flat = [members for tried in sets.values() for members in tried]
    masks = np.zeros((len(flat), like.shape[1]), bool)
    tests = np.repeat(np.arange(len(flat)), list(map(len, flat)))
    masks[tests, [player for members in flat for player in members]] = True
    rows = np.repeat(np.array(list(sets), int), sizes)
    candidates = Candidates(to_device(rows, like), to_device(masks, like), None, risk, steps)
    bounds = torch.stack(oracle(candidates)).cpu().numpy() if flat else np.zeros((2, 0))
    return np.split(bounds, np.cumsum(sizes, dtype=int), 1)


def _cheaper(
    players: Sequence[int], best: Collection[int], costs: Sequence[float]
) -> Iterator[tuple[int, ...]]:
    """The sets that cost less than `best`, or as much with fewer members; cheapest first."""
    order = sorted(players, key=costs.__getitem__)

    def entry(places: tuple[int, ...]) -> tuple[float, int, tuple[int, ...]]:
        return sum(costs[order[place]] for place in places), len(places), places

    heap = [entry(())]
    limit = sum(sorted(costs[player] for player in best)), len(best)
    while heap and heap[0][:2] < limit:
        places = heapq.heappop(heap)[2]
        yield tuple(order[place] for place in places)
        # Each set has one parent: without its last member, or with the one before in its place.
        following = places[-1] + 1 if places else 0
        if following < len(order):
            for start in {places, places[:-1]}:
                heapq.heappush(heap, entry((*start, following)))


def cheapest_reason(case: Case, best: PlayerSet, costs: Sequence[float]) -> tuple[PlayerSet, bool]:
    """A proof that is no worse than `best`, and whether it was proved to be a minimum."""
    players = frozenset(case.prover.players)
    with _HittingSets(case, costs) as sets:
        while (candidate := sets.cheapest()) is not None:
            if sets.price(candidate) >= sets.price(best):
                return best, True
            answer = case.release(players - candidate)
            if answer.witness is None:
                return (candidate, True) if answer.is_sure else (best, False)
            sets.add(case.changes(_shrunk_contrast(case, answer.witness)[0]))
    return best, False


def cheapest_contrast(
    case: Case, witness: Point, movable: PlayerSet, costs: Sequence[float]
) -> tuple[Point, int]:
    """A witness that costs no more than the given one, and its minimality."""
    witness, is_minimal = _shrunk_contrast(case, witness)
    proved = SUBSET if is_minimal else NOTHING
    # While the cheaper sets are few, trying each is quicker than learning from each.
    most = max(_FEW_SETS, len(movable) + 1)
    cheaper = list(islice(_cheaper(sorted(movable), case.changes(witness), costs), most + 1))
    if len(cheaper) <= most:
        for players in filter(None, cheaper):
            answer = case.release(players)
            if not answer.is_proof:
                return answer.witness or witness, MINIMUM if answer.is_sure else proved
        return witness, MINIMUM
    with _HittingSets(case, costs) as sets:
        while (candidate := sets.cheapest()) is not None:
            if sets.price(candidate) >= sets.price(case.changes(witness)):
                return witness, MINIMUM
            answer = case.release(candidate)
            if not answer.is_proof:
                return answer.witness or witness, MINIMUM if answer.is_sure else proved
            sets.add(movable - _grown_release(case, candidate, sorted(movable), _QUICK_NODES)[0])
    return witness, proved


def enumerated(case: Case, limit: int) -> tuple[list[PlayerSet], list[PlayerSet], bool]:
    """Up to `limit` AXps and CXps in all, each proved minimal, and whether there are no others."""
    from pysat.solvers import Solver

    players = case.prover.players
    axps: list[PlayerSet] = []
    cxps: list[PlayerSet] = []
    is_complete = True
    # A variable says that its player is released. Clauses shut out what is known to hold or fail.
    with Solver("minisat22") as unexplored:
        solve = partial(unexplored.solve_limited, expect_interrupt=True)
        while interruptible(solve, unexplored.interrupt):
            if len(axps) + len(cxps) >= limit or case.left <= 0:
                return axps, cxps, False
            free = _true_in(unexplored.get_model()) & frozenset(players)
            answer = case.release(free)
            is_minimal = False
            if answer.witness is not None:
                witness, is_minimal = _shrunk_contrast(case, answer.witness)
                if is_minimal:
                    cxps.append(case.changes(witness))
                unexplored.add_clause([-j - 1 for j in case.changes(witness)])
            elif answer.is_sure:
                free, is_minimal = _grown_release(case, free, players)
                if is_minimal:
                    axps.append(frozenset(players) - free)
                unexplored.add_clause([j + 1 for j in players if j not in free])
            else:
                unexplored.add_clause([-j - 1 if j in free else j + 1 for j in players])
            is_complete &= is_minimal
            # Starting from everything and from nothing in turn finds both kinds early.
            sign = 1 if len(axps) > len(cxps) else -1
            unexplored.set_phases([sign * (j + 1) for j in players])
    return axps, cxps, is_complete


def _true_in(model: list[int]) -> PlayerSet:
    return frozenset(literal - 1 for literal in model if literal > 0)


def _shrunk_contrast(case: Case, witness: Point) -> tuple[Point, bool]:
    """A witness with as few of its changes as will do, and whether each was proved needed."""
    is_minimal = True
    changed = case.changes(witness)
    for player in sorted(changed):
        if player in changed:
            answer = case.release(changed - {player})
            witness = answer.witness or witness
            is_minimal &= answer.is_sure
            changed = case.changes(witness)
    return witness, is_minimal


def _grown_release(
    case: Case, free: PlayerSet, players: Iterable[int], most: int | None = None
) -> tuple[PlayerSet, bool]:
    """All `players` that can be released with `free`, and whether the rest were proved needed."""
    is_maximal = True
    for player in players:
        if player not in free:
            answer = case.release(free | {player}, most)
            if answer.is_proof:
                free |= {player}
            is_maximal &= answer.is_sure
    return free, is_maximal


class _HittingSets:
    """The cheapest set that meets all those added, and among equals the smallest."""

    def __init__(self, case: Case, costs: Sequence[float]) -> None:
        from pysat.examples.rc2 import RC2
        from pysat.formula import WCNF

        players = case.prover.players
        steps = _COST_STEPS if len(set(costs)) > 1 else 0
        dearest = max(costs) or 1
        self._weights = {
            j: round(steps * costs[j] / dearest) * (len(players) + 1) + 1 for j in players
        }
        formula = WCNF()
        for j, weight in self._weights.items():
            formula.append([-j - 1], weight=weight)
        self._case = case
        self._solver = RC2(formula)
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._solver.delete()

    def price(self, players: PlayerSet) -> int:
        return sum(self._weights.get(j, 1) for j in players)

    def add(self, players: PlayerSet) -> None:
        self._solver.add_clause([j + 1 for j in players])
        self._count += 1

    def cheapest(self) -> PlayerSet | None:
        """It spends the case's budget, and is None if that has run out."""
        self._case.left -= self._count
        if not self._count:
            return frozenset()
        if self._case.left <= 0:
            return None
        solve = partial(self._solver.compute, expect_interrupt=True)
        return _true_in(interruptible(solve, self._solver.interrupt))
