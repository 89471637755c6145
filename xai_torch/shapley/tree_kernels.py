"""The two routes of `TreeValues`, compiled for a CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import compiled
from xai_torch.models.tree_walk import child_of

Array = NDArray[Any]
u8, u64 = np.uint8, np.uint64
_FREE, _ROW, _BACKGROUND = 2, 0, 1


@compiled
def by_tables(
    values: Array,
    own: Array,
    theirs: Array,
    sides: Array,
    feature: Array,
    worth: Array,
    weights: Array,
    by_pattern: Array,
) -> None:
    """Add to `values [features, parts, rows]`.

    Args:
        own, theirs: `[sides, rows]` whether each side admits a row, and a background row.
        by_pattern: `[background's, slots × row's]`.
    """
    size, slots, parts = len(by_pattern), sides.shape[1], weights.shape[1]
    patterns, others = np.empty(own.shape[1], u8), np.empty(theirs.shape[1], u8)
    met, table = np.empty((size, parts)), np.empty(size)
    for leaf in range(len(sides)):
        _misses(own, sides, leaf, patterns)
        _misses(theirs, sides, leaf, others)
        # Padding comes last and is never missed, so a leaf with few conditions needs a corner of the table.
        used = slots
        while used and not sides[leaf, used - 1]:
            used -= 1
        ways = 1 << used
        met[:ways] = 0
        for b in range(len(others)):
            for part in range(parts):
                met[others[b], part] += weights[b, part]
        for slot in range(used):
            j, first = u64(feature[sides[leaf, slot]]), u64(slot * size)
            for part in range(parts):
                table[:ways] = 0
                for pattern in range(ways):
                    weight = met[pattern, part] * worth[leaf]
                    for cell in range(u64(ways if weight else 0)):
                        table[cell] += weight * by_pattern[pattern, first + cell]
                for r in range(len(patterns)):
                    values[j, part, r] += table[patterns[r]]


@compiled
def _misses(admitted: Array, sides: Array, leaf: int, patterns: Array) -> None:
    patterns[:] = 0
    for slot in range(sides.shape[1]):
        side, bit = u64(sides[leaf, slot]), u8(1 << slot)
        for r in range(len(patterns)):
            patterns[r] |= u8(0) if admitted[side, r] else bit


@compiled
def by_walks(
    values: Array,
    rows: Array,
    background: Array,
    roots: Array,
    worth: Array,
    shares: Array,
    links: Array,
    threshold: Array,
    level_right: Array,
    counts: Array,
) -> None:
    """Add to `values [rows, background, features]`. The last four arguments are a `Walk`'s."""
    source = np.full(rows.shape[1], _FREE, u8)
    # For each fork on the way: its feature and other child, and what the row's branch owes each kind of feature.
    forks, owed = np.empty((len(shares), 2), np.uint32), np.empty((len(shares), 2))
    for root in roots:
        for r in range(len(rows)):
            for b in range(len(background)):
                node, depth, taken, goes_on = np.uint32(root), 0, 0, True
                while goes_on:
                    while links[node, 0] != node:
                        j = np.uint32(links[node, 2] >> 1)
                        own = child_of(node, rows[r, j], links, threshold, level_right, counts)
                        theirs = child_of(node, background[b, j], links, threshold, level_right, counts)
                        if own != theirs and source[j] == _FREE:
                            source[j], forks[depth, 0], forks[depth, 1] = _ROW, j, theirs
                            depth, taken = depth + 1, taken + 1
                        node = theirs if source[j] == _BACKGROUND else own
                    gain, loss = (
                        worth[node] * shares[taken, depth - taken, 0],
                        worth[node] * shares[taken, depth - taken, 1],
                    )
                    while depth and source[forks[depth - 1, 0]] == _BACKGROUND:
                        depth -= 1
                        source[forks[depth, 0]] = _FREE
                        values[r, b, forks[depth, 0]] += owed[depth, 0] - loss
                        gain, loss = gain + owed[depth, 0], loss + owed[depth, 1]
                    goes_on = depth > 0
                    if goes_on:
                        owed[depth - 1, 0], owed[depth - 1, 1] = gain, loss
                        source[forks[depth - 1, 0]], node, taken = _BACKGROUND, forks[depth - 1, 1], taken - 1
