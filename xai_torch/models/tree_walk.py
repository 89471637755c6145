"""Trees compiled for a CPU: the sum of an ensemble's leaves, and the sides that admit a row.

Near its root a tree has few splits, so each is applied to a whole block of rows at once, in 16-bit
lanes: a *sweep*. Below that, each row walks on alone. A feature that no tree tests is never read.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import compiled, inlined, shared_out

Array = NDArray[Any]
_BLOCK, _LANES, _WALKED_TOGETHER, _FEWEST_SWEPT = 512, 128, 64, 24
# A level is swept if its splits cost no more than a step of the walk. A number's costs 1.
_LEVEL_COST, _FLAGS_COST, _TABLE_COST = 48, 3, 16
_MOST_STEPS, _MOST_BINS, _FLAG_BITS = 1024, 2**16 - 2, 32
_NUMBER, _FLAGS, _TABLE = range(3)
u16, u32, u64 = np.uint16, np.uint32, np.uint64


class Walk(NamedTuple):
    """An ensemble laid out for the kernel. Unsigned indices spare numba a test of their sign.

    Attributes:
        links: `[nodes, 4]` both children, the feature times two plus whether a missing value goes
            right, and `level_start`.
        trees: `[trees + 1, 5]` the root, the depth, the depth below the sweep, the first output and
            the first step.
        steps: `[steps, 5]` the state that a step splits, its column of bins, its kind, and two
            constants. Step `k` of a tree leads to its states `2 k + 1` and `2 k + 2`.
        states: Each state's node. A tree's begin at twice its first step plus its number.
        columns: `[columns + 1, 2]` the feature behind each column of bins, and where its `cuts`
            begin.
    """

    links: Array
    threshold: Array
    level_right: Array
    level_counts: Array
    value: Array
    base: Array
    trees: Array
    steps: Array
    states: Array
    columns: Array
    cuts: Array


def laid_out(ensemble: Mapping[str, Array]) -> Walk:
    """From the buffers of a `TreeEnsemble`."""
    feature, starts, counts = ensemble["feature"], ensemble["level_start"], ensemble["level_counts"]
    kinds = np.where(
        starts == 0, _NUMBER, np.where(counts[feature] + 2 <= _FLAG_BITS, _FLAGS, _TABLE)
    )
    costs = np.array([1, _FLAGS_COST, _TABLE_COST])[kinds]
    for most in (_LEVEL_COST, 0):
        split, state, states, first, levels = _swept(
            ensemble["branches"], ensemble["roots"], costs, most
        )
        used, column = np.unique(feature[split], return_inverse=True)
        cuts = [np.unique(ensemble["threshold"][split[column == j]]) for j in range(len(used))]
        if max(map(len, cuts), default=0) < _MOST_BINS:
            break
    # A missing value is bin 0. Where it goes right, subtracting 1 wraps it round to the top.
    shift, bound = ensemble["missing_right"][split].astype(np.int64), starts[split]
    for j, part in enumerate(cuts):
        steps = np.flatnonzero((column == j) & (kinds[split] == _NUMBER))
        bound[steps] = np.searchsorted(part, ensemble["threshold"][split[steps]]) + 1 - shift[steps]
    flagged, bits = kinds[split] == _FLAGS, np.arange(_FLAG_BITS)
    flags = ensemble["level_right"].take(bound[flagged, None] + bits, mode="clip")
    bound[flagged] = flags @ (1 << bits)
    depths = ensemble["depths"]
    trees = [ensemble["roots"], depths, depths - levels, ensemble["first_output"]]
    return Walk(
        links_of(ensemble),
        ensemble["threshold"],
        ensemble["level_right"],
        counts,
        ensemble["value"],
        ensemble["base"],
        np.column_stack([*(np.append(part, 0) for part in trees), first]).astype(u32),
        np.column_stack([state, column, kinds[split], shift, bound]).astype(u32),
        states.astype(u32),
        np.column_stack([np.append(used, 0), np.cumsum([0, *map(len, cuts)])]).astype(u32),
        np.concatenate([np.zeros(0), *cuts]),
    )


def links_of(ensemble: Mapping[str, Array]) -> Array:
    """`Walk.links`."""
    tests = 2 * ensemble["feature"] + ensemble["missing_right"]
    return np.column_stack([ensemble["branches"], tests, ensemble["level_start"]]).astype(u32)


def sum_leaves(rows: Array, walk: Walk) -> Array:
    """`[rows, outputs]`. Trees are added in order, so no block or thread changes a digit."""
    totals = np.empty((len(rows), len(walk.base)))
    shared_out(lambda part: _sum(rows[part], totals[part], *walk), len(rows), 3 * len(walk.trees))
    return totals


def _swept(children: Array, roots: Array, costs: Array, most: int) -> tuple[Array, ...]:
    """Each step's node and state, all states' nodes, and each tree's first step and levels."""
    tree, node, state = np.arange(len(roots)), roots, np.zeros_like(roots)
    taken, levels, found = np.zeros_like(roots), np.zeros_like(roots), [np.zeros((3, 0), np.int64)]
    while len(tree):
        is_split = children[node, 0] != node
        cost = np.bincount(tree, costs[node] * is_split, len(roots))
        goes_on = (cost > 0) & (cost <= most) & (taken < _MOST_STEPS)
        tree, node, state = (part[is_split & goes_on[tree]] for part in (tree, node, state))
        step = taken[tree] + np.arange(len(tree)) - np.searchsorted(tree, tree)
        found.append(np.stack([tree, node, state]))
        taken, levels = taken + np.bincount(tree, minlength=len(roots)), levels + goes_on
        tree, node = tree.repeat(2), children[node].ravel()
        state = (2 * step[:, None] + [1, 2]).ravel()
    steps, first = np.hstack(found), np.cumsum([0, *taken])
    _, node, state = steps[:, steps[0].argsort(kind="stable")]
    return node, state, np.insert(children[node].ravel(), 2 * first[:-1], roots), first, levels


@compiled
def _sum(
    rows: Array,
    totals: Array,
    links: Array,
    threshold: Array,
    level_right: Array,
    level_counts: Array,
    value: Array,
    base: Array,
    trees: Array,
    steps: Array,
    states: Array,
    columns: Array,
    cuts: Array,
) -> None:
    width = min(_BLOCK, len(rows))
    # Whole vectors that begin on a cache line. The lanes past the last row are not read.
    lanes = -(-width // _LANES) * _LANES
    memory = np.zeros(lanes * len(columns) + _LANES, u16)
    aligned = memory[-np.int64(memory.ctypes.data) % 64 // 2 :]
    bins = aligned[: lanes * len(columns)].reshape(len(columns), lanes)
    state = bins[-1]
    nodes, numbers, sums = np.empty(width, u32), np.empty(width), np.empty((len(base), width))
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        size, is_swept = len(block), len(block) >= _FEWEST_SWEPT
        for k in range(len(base)):
            sums[k] = base[k]
        for j in range(len(columns) - 1 if is_swept else 0):
            edges = cuts[columns[j, 1] : columns[j + 1, 1]]
            _bin(block, columns[j, 0], level_counts[columns[j, 0]], edges, numbers, nodes, bins[j])
        for tree in range(len(trees) - 1):
            first, last = trees[tree, 4], trees[tree + 1, 4] if is_swept else trees[tree, 4]
            _sweep(state, bins, steps[first:last], level_right)
            offset = u64(2 * first + tree)
            for r in range(size):
                nodes[r] = states[offset + u64(state[r])]
            depth = trees[tree, 2] if is_swept else trees[tree, 1]
            if depth:
                _walk(block, nodes, depth, links, threshold, level_right, level_counts)
            for k in range(value.shape[1]):
                output = u64(trees[tree, 3] + k)
                for r in range(size):
                    sums[output, r] += value[nodes[r], k]
        for r in range(size):
            for k in range(len(base)):
                totals[start + r, k] = sums[k, r]


@inlined
def _slot(x: float, count: int) -> np.uint64:
    return u64(min(x, count) if x >= 0 else count + 1)


@compiled
def _bin(
    block: Array, feature: int, levels: int, cuts: Array, numbers: Array, places: Array, bins: Array
) -> None:
    """A category's slot, or 1 more than the cuts below a number. All rows bisect in step."""
    size, left = len(block), len(cuts)
    for r in range(size):
        numbers[r], places[r] = block[r, feature], 0
    if levels:
        for r in range(size):
            bins[r] = _slot(numbers[r], levels)
        return
    while left > 1:
        half = u32(left // 2)
        for r in range(size):
            places[r] += half * u32(cuts[u32(places[r] + half - u32(1))] < numbers[r])
        left -= left // 2
    for r in range(size):
        below = places[r] + u32(cuts[places[r]] < numbers[r])
        bins[r] = (below + u32(1)) * u32(numbers[r] == numbers[r])


@compiled
def _sweep(state: Array, bins: Array, steps: Array, level_right: Array) -> None:
    """A child's state exceeds its parent's, so a maximum moves just the rows at a split."""
    state[:] = 0
    for step in range(len(steps)):
        here, column, kind = u16(steps[step, 0]), steps[step, 1], steps[step, 2]
        shift, constant = u16(steps[step, 3]), steps[step, 4]
        bound = u16(constant)
        left, right = u16(2 * step + 1), u16(2 * step + 2)
        if kind == _NUMBER:
            for r in range(len(state)):
                child = right if u16(bins[column, r] - shift) > bound else left
                state[r] = max(state[r], child if state[r] == here else u16(0))
        elif kind == _FLAGS:
            for r in range(len(state)):
                child = right if u32(constant >> (bins[column, r] & 31)) & 1 else left
                state[r] = max(state[r], child if state[r] == here else u16(0))
        else:
            for r in range(len(state)):
                child = u16(left + u16(level_right[u64(constant + bins[column, r])]))
                state[r] = max(state[r], child if state[r] == here else u16(0))


@compiled
def _walk(
    block: Array,
    nodes: Array,
    depth: int,
    links: Array,
    threshold: Array,
    level_right: Array,
    counts: Array,
) -> None:
    """Some rows step down together, so that the processor overlaps their loads."""
    for start in range(0, len(block), _WALKED_TOGETHER):
        for _ in range(depth):
            moved = u32(0)
            for r in range(u64(start), u64(min(len(block), start + _WALKED_TOGETHER))):
                node = nodes[r]
                x = block[r, u32(links[node, 2] >> 1)]
                nodes[r] = child_of(node, x, links, threshold, level_right, counts)
                moved = u32(moved | (nodes[r] ^ node))
            if not moved:
                break


@inlined
def child_of(
    node: Any, x: float, links: Array, threshold: Array, level_right: Array, counts: Array
) -> Any:
    right = u64(x > threshold[node]) | (u64(x != x) & u64(links[node, 2]))
    if len(level_right) > 1:
        slot = _slot(x, counts[u32(links[node, 2] >> 1)])
        right |= u64(level_right[links[node, 3] + slot * u64(links[node, 3] > 0)])
    return links[node, right]


@compiled
def admitted(
    columns: Array,
    feature: Array,
    low: Array,
    high: Array,
    missing: Array,
    counts: Array,
    levels: Array,
) -> Array:
    """`Leaves.admit` as `[sides, rows]`, from `[features, rows]`."""
    inside = np.empty((len(feature), columns.shape[1]), np.bool_)
    for side in range(len(feature)):
        j, count = feature[side], counts[side]
        least, greatest = low[side], high[side]
        takes_missing = missing[side]
        if count:
            for r in range(columns.shape[1]):
                x = columns[j, r]
                inside[side, r] = (
                    takes_missing if np.isnan(x) else levels[side, int(min(max(x, 0), count))]
                )
        else:
            for r in range(columns.shape[1]):
                x = columns[j, r]
                inside[side, r] = ((least <= x) & (x <= greatest)) | (takes_missing & (x != x))
    return inside
