"""Branch and bound over an ensemble's leaves: can their gains at one point add up to a target?

Each feature's values are cut into cells, and a set of cells is a run of 64-bit words. The bound is
the sum of each tree's best leaf that the region still reaches. It is sharpened by what each cell
would *lose* of that sum.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import check_signals, compiled, inlined, lowest_bit

Words = NDArray[np.uint64]
# Unsigned, so that numba does not test each for counting from the end.
Indices = NDArray[np.uint32]
Integers = NDArray[np.int64]
FOUND, NONE, UNDECIDED = 1, 0, -1
_NODES_BETWEEN_SIGNAL_CHECKS = 256
_ZERO, _ONE, _LAST = np.uint64(0), np.uint64(1), np.uint64(63)


class Boxes(NamedTuple):
    """An ensemble's leaves as sets of cells.

    Attributes:
        words: `[features + 1]` where each feature's words begin. Their last bit is no cell.
        tree, sides: `[leaves]` and `[leaves, slots]`; side 0 pads.
        feature, start: `[sides]` each side's feature, and where its words begin in `bits`.
    """

    words: Indices
    tree: Indices
    sides: Indices
    feature: Indices
    start: Indices
    bits: Words


@compiled
def search(
    boxes: Boxes, whole: Words, leaves: Integers, gain: Integers, target: int, budget: int
) -> tuple[int, int, int]:
    """A verdict, the nodes used, and by how much a point that is found exceeds the target.

    Args:
        whole: The region to search. If a point is found, it is cut down to a part with one sum.
        leaves: Sorted by tree, then from the greatest `gain` down.
    """
    features = len(boxes.words) - 1
    tree, gains, sides, trees = _reachable(boxes, whole, leaves, gain)
    loss, is_touched = np.zeros(64 * len(whole), np.int64), np.zeros(features, np.bool_)
    point = np.zeros(features, np.uint32)
    stack = [(whole.copy(), np.arange(len(tree), dtype=np.uint32), np.zeros(features, np.bool_))]
    nodes = 0
    while stack:
        if nodes >= budget:
            return UNDECIDED, nodes, 0
        nodes += 1
        if nodes % _NODES_BETWEEN_SIGNAL_CHECKS == 0:
            check_signals()
        region, alive, is_cut = stack.pop()
        alive, slack = _survivors(boxes, region, alive, is_cut, sides, tree, gains, trees, target)
        if slack < 0:
            continue
        _tally_losses(boxes, region, alive, sides, tree, gains, slack, loss, is_touched)
        if not _drop_hopeless(boxes, region, loss, is_touched, slack, point, is_cut):
            continue
        if is_cut.any():
            stack.append((region, alive, is_cut))
            continue
        reached = _leaves_at(boxes, point, alive, sides, tree)
        total = 0
        for leaf in reached:
            total += gains[leaf]
        if len(reached) == trees and total >= target:
            for leaf in reached:
                for side in sides[leaf]:
                    _cut(boxes, whole, side, True)
            return FOUND, nodes, total - target
        side = _best_side(boxes, region, point, alive, sides, tree, loss, slack)
        is_cut[boxes.feature[side]] = True
        for inside in (True, False):
            part = region.copy()
            _cut(boxes, part, side, inside)
            stack.append((part, alive, is_cut.copy()))
    return NONE, nodes, 0


@inlined
def _words_of(boxes: Boxes, feature: int) -> tuple[int, int]:
    low, high = np.int64(boxes.words[feature]), np.int64(boxes.words[feature + 1])
    return low, high  # type: ignore[return-value]


@inlined
def _bits(boxes: Boxes, side: int, offset: int, inside: bool) -> np.uint64:
    word: np.uint64 = boxes.bits[boxes.start[side] + np.uint32(offset)]
    return word if inside else ~word


@inlined
def _meets(boxes: Boxes, region: Words, side: int, inside: bool) -> bool:
    """Whether the region has a cell inside, or outside, a side."""
    low, high = _words_of(boxes, boxes.feature[side])
    # Most features have one word.
    met, word = region[low] & _bits(boxes, side, 0, inside), low + 1
    while word < high and not met:
        met, word = region[word] & _bits(boxes, side, word - low, inside), word + 1
    return bool(met)


@inlined
def _cut(boxes: Boxes, region: Words, side: int, inside: bool) -> None:
    low, high = _words_of(boxes, boxes.feature[side])
    for word in range(low, high):
        region[word] &= _bits(boxes, side, word - low, inside)


@inlined
def _has(words: Words, cell: int) -> bool:
    return bool(words[cell >> 6] >> np.uint64(cell & 63) & _ONE)


@inlined
def _holds(boxes: Boxes, side: int, cell: int) -> bool:
    offset = (cell >> 6) - _words_of(boxes, boxes.feature[side])[0]
    return bool(_bits(boxes, side, offset, True) >> np.uint64(cell & 63) & _ONE)


@compiled
def _reachable(
    boxes: Boxes, region: Words, leaves: Integers, gain: Integers
) -> tuple[Indices, Integers, Indices, int]:
    """The leaves that the region reaches: their trees, gains and cutting sides, and the trees."""
    tree, gains = np.empty(len(leaves), np.uint32), np.empty_like(leaves)
    count = trees = 0
    sides = np.empty((len(leaves), boxes.sides.shape[1] + 1), np.uint32)
    for leaf in leaves:
        slot = 0
        for side in boxes.sides[leaf]:
            if side and not _meets(boxes, region, side, True):
                break
            if side and _meets(boxes, region, side, False):
                sides[count, slot] = side
                slot += 1
        else:
            sides[count, slot:] = 0
            tree[count], gains[count] = boxes.tree[leaf], gain[leaf]
            trees += count == 0 or tree[count - 1] != tree[count]
            count += 1
    return tree[:count], gains[:count], sides[:count], trees


@compiled
def _survivors(
    boxes: Boxes,
    region: Words,
    alive: Indices,
    is_cut: NDArray[np.bool_],
    sides: Indices,
    tree: Indices,
    gains: Integers,
    trees: int,
    target: int,
) -> tuple[Indices, int]:
    """The leaves that can still be part of a solution, and the bound's excess over the target."""
    kept = np.empty_like(alive)
    count = seen = 0
    slack = -target
    for leaf in alive:
        side = 0
        for slot in range(sides.shape[1]):
            side = sides[leaf, slot]
            if not side or (is_cut[boxes.feature[side]] and not _meets(boxes, region, side, True)):
                break
        if not side:
            if not count or tree[kept[count - 1]] != tree[leaf]:
                seen += 1
                slack += gains[leaf]
            kept[count] = leaf
            count += 1
    if seen < trees or slack < 0:
        return kept[:0], -1
    best, useful = kept[0] if count else 0, 0
    for leaf in kept[:count]:
        best = leaf if tree[leaf] != tree[best] else best
        if gains[best] - gains[leaf] <= slack:
            kept[useful] = leaf
            useful += 1
    return kept[:useful], slack


@compiled
def _tally_losses(
    boxes: Boxes,
    region: Words,
    alive: Indices,
    sides: Indices,
    tree: Indices,
    gains: Integers,
    slack: int,
    loss: Integers,
    is_touched: NDArray[np.bool_],
) -> None:
    """Write what the bound loses if a feature takes a cell into `loss`, as differences."""
    loss[:], is_touched[:] = 0, False
    covered = np.empty_like(region)
    for first in range(len(alive)):
        if first and tree[alive[first]] == tree[alive[first - 1]]:
            continue
        for slot in range(sides.shape[1]):
            side = sides[alive[first], slot]
            if not side:
                break
            feature, place = boxes.feature[side], first
            low, high = _words_of(boxes, feature)
            covered[low:high], is_touched[feature] = _ZERO, True
            while side:
                is_open = False
                for word in range(low, high):
                    covered[word] |= _bits(boxes, side, word - low, True)
                    is_open |= (region[word] & ~covered[word]) != _ZERO
                if not is_open:
                    break
                leaf, side = alive[place], 0
                place += 1
                if place == len(alive) or tree[alive[place]] != tree[leaf]:
                    _add_outside(loss, covered, low, high, slack + 1)
                    break
                if gains[leaf] > gains[alive[place]]:
                    _add_outside(loss, covered, low, high, gains[leaf] - gains[alive[place]])
                for other in range(sides.shape[1]):
                    side = sides[alive[place], other]
                    if not side or boxes.feature[side] == feature:
                        break


@inlined
def _add_outside(loss: Integers, covered: Words, low: int, high: int, amount: int) -> None:
    carry = _ONE
    for word in range(low, high):
        edges = covered[word] ^ (covered[word] << _ONE | carry)
        carry = covered[word] >> _LAST
        while edges:
            cell = 64 * word + lowest_bit(edges)
            loss[cell] += -amount if _has(covered, cell) else amount
            edges &= edges - _ONE


@compiled
def _drop_hopeless(
    boxes: Boxes,
    region: Words,
    loss: Integers,
    is_touched: NDArray[np.bool_],
    slack: int,
    point: Indices,
    is_cut: NDArray[np.bool_],
) -> bool:
    """Sum `loss` up, drop the cells that lose too much, and put the cheapest ones into `point`.

    Returns whether every feature has a cell left.
    """
    is_cut[:] = False
    for feature in range(len(point)):
        total, least = 0, slack + 1
        for cell in range(64 * boxes.words[feature], 64 * boxes.words[feature + 1]):
            total += loss[cell]
            loss[cell] = total
            if not _has(region, cell):
                continue
            if total > slack:
                region[cell >> 6] ^= _ONE << np.uint64(cell & 63)
                is_cut[feature] = True
            elif total < least:
                point[feature], least = cell, total
                if not is_touched[feature]:
                    break
        if least > slack:
            return False
    return True


@compiled
def _leaves_at(
    boxes: Boxes, point: Indices, alive: Indices, sides: Indices, tree: Indices
) -> Indices:
    reached, count = np.empty_like(alive), 0
    for leaf in alive:
        if count and tree[reached[count - 1]] == tree[leaf]:
            continue
        side = 0
        for slot in range(sides.shape[1]):
            side = sides[leaf, slot]
            if not side or not _holds(boxes, side, point[boxes.feature[side]]):
                break
        if not side:
            reached[count] = leaf
            count += 1
    return reached[:count]


@compiled
def _best_side(
    boxes: Boxes,
    region: Words,
    point: Indices,
    alive: Indices,
    sides: Indices,
    tree: Indices,
    loss: Integers,
    slack: int,
) -> int:
    """Of the sides between the point and a tree's best leaf, the costliest to take and refuse."""
    best, best_score = 0, -1.0
    floor = 0.05 * slack + 1
    for place in range(len(alive)):
        if place and tree[alive[place]] == tree[alive[place - 1]]:
            continue
        for slot in range(sides.shape[1]):
            side = sides[alive[place], slot]
            if not side:
                break
            feature = boxes.feature[side]
            if _holds(boxes, side, point[feature]):
                continue
            inside = slack
            low, high = _words_of(boxes, feature)
            for word in range(low, high):
                cells = region[word] & _bits(boxes, side, word - low, True)
                while cells:
                    inside = min(inside, loss[64 * word + lowest_bit(cells)])
                    cells &= cells - _ONE
            score = (inside + floor) * (loss[point[feature]] + floor)
            if score > best_score:
                best, best_score = side, score
    return best
