"""Branch and bound over an ensemble's leaves: can their gains at one point add up to a target?

Each feature's values are cut into cells, and a set of cells is a run of 64-bit words. The bound is
the sum of each tree's best leaf that the region still reaches, less the `penalties` that no point
avoids. The *slack* is what those leaves have beyond the target.

Where a variable takes both signed and unsigned values, numba makes it a float. Hence the casts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import check_signals, compiled, inlined, lowest_bit
from xai_torch.verification.cells import (
    ONE,
    ZERO,
    Candidates,
    Indices,
    Integers,
    Words,
    cut,
    flag,
    has,
    new_candidates,
    next_cell,
    parts,
)
from xai_torch.verification.climbing import climb
from xai_torch.verification.penalties import narrow, split
from xai_torch.verification.tally import Tally, new_tally

FOUND, NONE, UNDECIDED = 1, 0, -1
_NODES_BETWEEN_SIGNAL_CHECKS = 256


class Boxes(NamedTuple):
    """An ensemble's `Leaves` as sets of cells.

    Attributes:
        words: `[features + 1]` where each feature's words begin. Their last bit is no cell.
        feature, offset: `[sides]` each side's feature, and how much later its words come in `bits`
            than the feature's do in a region.
    """

    words: Indices
    feature: Indices
    offset: Indices
    bits: Words
    tree: Indices
    sides: Indices
    forks: Integers
    step_side: Indices
    step_leaf: Integers


class Gains(NamedTuple):
    """What each leaf adds to the sum.

    Attributes:
        roots: The first step of each tree that adds anything.
        order, rank: The leaves by tree, then from the greatest gain down, and each one's place.
    """

    gain: Integers
    roots: Indices
    order: Indices
    rank: Indices


class Searches(NamedTuple):
    """Some questions, with room for their answers.

    Attributes:
        regions: `[n, words]`. Where a point is found, it is cut down to a part with one sum.
        left: `[n]` the nodes that each may use, which are counted down.
        verdicts: `[n]`. Each starts as `NONE`, and is the worst that any search has ended with.
        points, excess: `[n, features]` the cells of a point that is found, and `[n]` by how much it
            exceeds the target.
    """

    regions: Words
    left: Integers
    verdicts: Integers
    points: Indices
    excess: Integers


class _Room(NamedTuple):
    """What a search writes besides its leaves and its tally.

    Attributes:
        steps, is_reached, does_cut: The steps that a walk has come to, the ranks of its leaves as
            bits, and whether each side on its way cuts the region.
        is_varied, varied: Whether any leaf cuts the region in each feature, and those features.
        firsts: `[trees + 1]` where each tree's leaves begin among those alive.
        reached: `[trees]` a point's leaves.
    """

    steps: Indices
    is_reached: Words
    does_cut: NDArray[np.bool_]
    is_varied: NDArray[np.bool_]
    varied: Indices
    firsts: Indices
    reached: Indices


def search(
    boxes: Boxes, gains: Gains, searches: Searches, tests: Integers, targets: Integers
) -> None:
    """Seek a point that reaches its target, for each of the `tests` that has none yet."""
    features, trees = len(boxes.words) - 1, len(gains.roots)
    leaves = new_candidates(boxes.words, boxes.bits, len(boxes.tree), boxes.sides.size)
    tally = new_tally(features, searches.regions.shape[1], trees, boxes.sides.shape[1])
    room = _Room(
        np.empty(len(boxes.forks) + 1, np.uint32),
        np.zeros(len(boxes.tree) // 64 + 1, np.uint64),
        np.zeros(len(boxes.feature), np.bool_),
        np.empty(features, np.bool_),
        np.empty(features, np.uint32),
        np.empty(trees + 1, np.uint32),
        np.empty(trees, np.uint32),
    )
    _search(boxes, gains, searches, tests, targets, leaves, tally, room)


@compiled
def _search(
    boxes: Boxes,
    gains: Gains,
    searches: Searches,
    tests: Integers,
    targets: Integers,
    leaves: Candidates,
    tally: Tally,
    room: _Room,
) -> None:
    firsts, reached = room.firsts, room.reached
    for place in range(len(tests)):
        test, target = tests[place], targets[place]
        if searches.verdicts[test] == FOUND:
            continue
        whole, point = searches.regions[test], searches.points[test]
        _walk(boxes, gains, whole, leaves, room)
        count = _gather(boxes, gains, leaves, room)
        varied = room.varied[: _start(boxes.words, whole, point, room)]
        stack = [(whole.copy(), np.arange(count, dtype=np.uint32), ZERO)]
        nodes = next_climb = 0
        while stack:
            if nodes and searches.left[test] <= 0:
                searches.verdicts[test] = UNDECIDED
                break
            searches.left[test] -= 1
            nodes += 1
            if nodes % _NODES_BETWEEN_SIGNAL_CHECKS == 0:
                check_signals()
            region, before, changed = stack.pop()
            alive = np.empty_like(before)
            slack = _survivors(leaves, region, before, changed, target, alive, firsts)
            if slack < 0:
                continue
            alive = alive[: firsts[-1]]
            is_possible, changed = narrow(
                tally, leaves, alive, firsts, varied, region, slack, point
            )
            if not is_possible:
                continue
            if changed:
                stack.append((region, alive, changed))
                continue
            excess, entry = _try_point(leaves, alive, firsts, point, slack, reached)
            if excess < 0:
                other = region.copy()
                feature = split(tally, leaves, varied, slack, entry, region, other)
                stack.append((other, alive, flag(feature)))
                stack.append((region, alive, flag(feature)))
            # A climb costs several nodes and is lost on a proof, so climbs get ever rarer.
            if excess < 0 and nodes >= next_climb:
                next_climb = 2 * nodes + 4
                excess = climb(tally, leaves, count, varied, whole, point, target, reached)
            if excess >= 0:
                _cut_to(leaves, reached, whole)
                searches.verdicts[test], searches.excess[test] = FOUND, excess
                break


@inlined
def _walk(boxes: Boxes, gains: Gains, region: Words, leaves: Candidates, room: _Room) -> None:
    """Mark the leaves that the region reaches."""
    steps, count = room.steps, len(gains.roots)
    for tree in range(count):
        steps[tree] = gains.roots[tree]
    place = 0
    while place < count:
        step = steps[np.uint32(place)]
        place += 1
        leaf = boxes.step_leaf[step]
        if leaf >= 0:
            rank = gains.rank[np.uint32(leaf)]
            room.is_reached[rank >> 6] |= ONE << np.uint64(rank & 63)
            continue
        for way in range(2):
            child = boxes.forks[step, way]
            if child >= 0:
                side = boxes.step_side[np.uint32(child)]
                inside, outside = parts(leaves, region, boxes.feature[side], boxes.offset[side])
                steps[np.uint32(count)], room.does_cut[side] = child, outside
                count += inside


@inlined
def _gather(boxes: Boxes, gains: Gains, leaves: Candidates, room: _Room) -> int:
    """Move the marked leaves into `leaves`, with the sides that cut the region. Count them."""
    room.is_varied[:] = False
    count = entry = np.uint32(0)
    for word in range(len(room.is_reached)):
        ranks, room.is_reached[word] = room.is_reached[word], ZERO
        while ranks:
            leaf = gains.order[np.uint32(64 * word + lowest_bit(ranks))]
            ranks &= ranks - ONE
            leaves.tree[count], leaves.gain[count] = boxes.tree[leaf], gains.gain[leaf]
            leaves.start[count], flags = entry, ZERO
            for slot in range(boxes.sides.shape[1]):
                side = boxes.sides[leaf, slot]
                feature, does_cut = boxes.feature[side], room.does_cut[side]
                leaves.feature[entry], leaves.offset[entry] = feature, boxes.offset[side]
                flags |= flag(feature) * np.uint64(does_cut)
                entry = np.uint32(entry + does_cut)
            leaves.flags[count] = flags
            count = np.uint32(count + 1)
    leaves.start[count] = entry
    for each in range(entry):
        room.is_varied[leaves.feature[each]] = True
    return int(np.int64(count))


@inlined
def _start(words: Indices, region: Words, point: Indices, room: _Room) -> int:
    """Put any point of the region into `point`. List the varied features, and count them."""
    count = 0
    for feature in range(len(point)):
        point[feature] = next_cell(region, 64 * words[feature], words[feature + 1])
        room.varied[count] = feature
        count += room.is_varied[feature]
    return count


@inlined
def _survivors(
    leaves: Candidates,
    region: Words,
    before: Indices,
    changed: np.uint64,
    target: int,
    alive: Indices,
    firsts: Indices,
) -> int:
    """Keep the leaves that can still be part of a solution, and return the slack.

    Args:
        changed: The `flag` of each feature that was cut since the leaves were last checked.
        firsts: Gets the place in `alive` of each tree's best leaf, and then their end.
    """
    count = trees = 0
    slack, tree = -target, -1
    for leaf in before:
        is_met = True
        if leaves.flags[leaf] & changed:
            for entry in range(leaves.start[leaf], leaves.start[leaf + 1]):
                is_met &= parts(leaves, region, leaves.feature[entry], leaves.offset[entry])[0]
        alive[count] = leaf
        if is_met & (leaves.tree[leaf] != tree):
            firsts[trees], tree = count, leaves.tree[leaf]
            slack += leaves.gain[leaf]
            trees += 1
        count += is_met
    firsts[-1] = count
    if trees < len(firsts) - 1 or slack < 0:
        return -1
    count = 0
    for tree in range(trees):
        first, end = firsts[tree], firsts[tree + 1]
        least, firsts[tree] = leaves.gain[alive[first]] - slack, count
        while leaves.gain[alive[end - 1]] < least:
            end -= 1
        for place in range(first, end):
            alive[count] = alive[place]
            count += 1
    firsts[-1] = count
    return slack


@inlined
def _missed_side(leaves: Candidates, leaf: int, point: Indices) -> int:
    """The first of a leaf's entries that shuts a point out, or -1."""
    for entry in range(leaves.start[leaf], leaves.start[leaf + 1]):
        if not has(leaves.bits, point[leaves.feature[entry]], leaves.offset[entry]):
            return int(np.int64(entry))
    return -1


@inlined
def _try_point(
    leaves: Candidates,
    alive: Indices,
    firsts: Indices,
    point: Indices,
    slack: int,
    reached: Indices,
) -> tuple[int, int]:
    """A point's excess over the target, or under 0 and a side that keeps it from a better leaf."""
    worst, entry = 0, -1
    for tree in range(len(reached)):
        best, loss = alive[firsts[tree]], slack + 1
        for place in range(firsts[tree], firsts[tree + 1]):
            if _missed_side(leaves, alive[place], point) < 0:
                reached[tree], loss = alive[place], leaves.gain[best] - leaves.gain[alive[place]]
                break
        if loss > worst:
            worst, entry = loss, _missed_side(leaves, best, point)
        slack -= loss
        if slack < 0:
            break
    return slack, entry


@inlined
def _cut_to(leaves: Candidates, reached: Indices, region: Words) -> None:
    for leaf in reached:
        for entry in range(leaves.start[leaf], leaves.start[leaf + 1]):
            cut(leaves, region, entry, True)
