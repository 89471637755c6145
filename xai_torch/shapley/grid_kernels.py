"""The loops of `GridMarginals`. A set of a tree's axes is a number with a bit for each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import compiled, inlined, lowest_bit
from xai_torch.models.grids import find_keys
from xai_torch.shapley.leaf_games import BOTH_GAIN, GAINS

Array = NDArray[Any]
u32, u64, i64 = np.uint32, np.uint64, np.int64


@compiled
def most_keys(trees: Array, axes: Array, rows: int) -> int:
    """A bound on the keys of all marginals of so many rows."""
    total = 0
    for tree in range(len(trees) - 1):
        cells = 1
        for axis in range(trees[tree, 0], trees[tree + 1, 0]):
            cells *= axes[axis, 1] + 1
        total += min(cells, rows << trees[tree + 1, 0] - trees[tree, 0])
    return total


@compiled
def count_marginals(
    reached: Array,
    trees: Array,
    starts: Array,
    keys: Array,
    sums: Array,
    bins: Array,
    weights: Array,
    axes: Array,
    offsets: Array,
    leaves: Array,
) -> bool:
    """Fill a `_Piece`, if it has room, and add to the `reached` of its trees' leaves."""
    row_keys, places = np.empty(len(weights), u32), np.empty(len(weights), u32)
    table, first = _table(trees), 0
    for tree in range(len(trees) - 1):
        own = axes[trees[tree, 0] : trees[tree + 1, 0]]
        find_keys(row_keys, bins, own, offsets)
        for gone in range(1 << len(own)):
            start, source, masses = starts[first + gone], row_keys, weights
            if gone:
                parent = first + (gone & gone - 1)
                masses = sums[starts[parent] : starts[parent + 1]]
                source = row_keys[: len(masses)]
                _drop_axis(source, keys[starts[parent] :], own[lowest_bit(gone)])
            count = _distinct(source, keys[start:], places, table)
            if count < 0:
                return False
            starts[first + gone + 1] = start + count
            for part in range(sums.shape[1]):
                for k in range(count):
                    sums[start + k, part] = 0
                for k in range(len(source)):
                    sums[u64(start + places[k]), part] += masses[k, part]
        for k in range(starts[first], starts[first + 1]):
            reached[leaves[trees[tree, 1] + keys[k]]] += sums[k, 0]
        first += 1 << len(own)
    return True


@compiled
def add_values(
    values: Array,
    stride: int,
    payoff: Array,
    shares: Array,
    trees: Array,
    starts: Array,
    others: Array,
    weights: Array,
    bins: Array,
    axes: Array,
    offsets: Array,
    leaves: Array,
    players: Array,
) -> None:
    """Add to `values [terms, parts, rows]`.

    The rows have marginals too. A coalition is valued once for each distinct key on its axes, and
    the credit flows back to the keys that it was made from.
    """
    parts, rows = values.shape[1:]
    row_keys, row_places, table = np.empty(rows, u32), np.empty(rows, u32), _table(trees)
    first = 0
    for tree in range(len(trees) - 1):
        own = axes[trees[tree, 0] : trees[tree + 1, 0]]
        owners, grid = players[trees[tree, 0] : trees[tree + 1, 0]], leaves[trees[tree, 1] :]
        sets = 1 << len(own)
        # Where each marginal's keys begin, and where the places of its parent's keys among them do.
        ends, moves = np.zeros(sets + 1, i64), np.zeros(sets + 1, i64)
        keys = np.empty(most_keys(trees[tree : tree + 2], axes, rows), u32)
        places = np.empty(sets * min(rows, trees[tree + 1, 1] - trees[tree, 1]), u32)
        find_keys(row_keys, bins, own, offsets)
        ends[1] = _distinct(row_keys, keys, row_places, table)
        for gone in range(1, sets):
            parent = gone & gone - 1
            source = row_keys[: ends[parent + 1] - ends[parent]]
            _drop_axis(source, keys[ends[parent] :], own[lowest_bit(gone)])
            count = _distinct(source, keys[ends[gone] :], places[moves[gone] :], table)
            ends[gone + 1], moves[gone + 1] = ends[gone] + count, moves[gone] + len(source)

        terms = _terms(owners, stride)
        factors, credit = np.empty(len(terms)), np.empty((ends[sets], len(terms)))
        for part in range(parts):
            for gone in range(sets):
                is_coalition = _find_factors(factors, gone, owners, terms, shares)
                present = first + sets - 1 - gone
                for k in range(ends[gone], ends[gone + 1]):
                    line, value = grid[keys[k] :], 0.0
                    for b in range(u64(starts[present]), u64(starts[present + is_coalition])):
                        value += weights[b, part] * payoff[line[others[b]]]
                    for term in range(len(terms)):
                        credit[u64(k), term] = value * factors[term]
            for gone in range(sets - 1, 0, -1):
                parent = ends[gone & gone - 1]
                for k in range(moves[gone + 1] - moves[gone]):
                    child = u64(ends[gone] + places[u64(moves[gone] + k)])
                    for term in range(len(terms)):
                        credit[u64(parent + k), term] += credit[child, term]
            for term in range(len(terms)):
                total = values[owners[terms[term, 0]] * stride + owners[terms[term, 1]], part]
                for r in range(rows):
                    total[r] += credit[row_places[r], term]
        first += sets


@compiled
def _table(trees: Array) -> Array:
    """Zeros, one for each key of the largest grid."""
    size = 0
    for tree in range(len(trees) - 1):
        size = max(size, trees[tree + 1, 1] - trees[tree, 1])
    return np.zeros(size, u32)


@compiled
def _terms(owners: Array, stride: int) -> Array:
    """`[terms, 2]` the first axis of each player twice, and with `stride` those of each pair."""
    terms, count, firsts = np.empty((len(owners) ** 2, 2), i64), 0, 0
    for j in range(len(owners)):
        firsts |= (_first_axis(owners, j) == j) << j
        for i in range(0 if stride else j, j + 1):
            terms[count, 0], terms[count, 1] = i, j
            count += firsts >> i & firsts >> j & 1
    return terms[:count]


@inlined
def _first_axis(owners: Array, axis: int) -> int:
    first = 0
    while owners[first] != owners[axis]:
        first += 1
    return first


@inlined
def _find_factors(factors: Array, gone: int, owners: Array, terms: Array, shares: Array) -> bool:
    """Each term's share of a coalition's value, and whether no player's axes are parted.

    The game is a sum of leaf games: one for each coalition, whose members gain as the others lose.
    """
    present = absent = 0
    is_whole = True
    for axis in range(len(owners)):
        first = _first_axis(owners, axis)
        is_whole &= gone >> axis & 1 == gone >> first & 1
        present += (first == axis) & (1 - (gone >> axis & 1))
        absent += (first == axis) & gone >> axis
    for term in range(len(terms)):
        i, j = terms[term, 0], terms[term, 1]
        kind = GAINS + (gone >> i & 1) if i == j else BOTH_GAIN + (gone >> i & 1) + (gone >> j & 1)
        factors[term] = shares[present, absent, kind]
    return is_whole


@inlined
def _drop_axis(dropped: Array, keys: Array, axis: Array) -> None:
    stride, span = u32(axis[2]), u32(axis[1] * axis[2])
    for k in range(len(dropped)):
        dropped[k] = keys[k] - keys[k] % span + keys[k] % stride


@inlined
def _distinct(keys: Array, distinct: Array, places: Array, table: Array) -> int:
    """List and count them, with each key's place; -1 without room. `table` is left as zeros."""
    count = 0
    for k in range(len(keys)):
        if not table[keys[k]]:
            if count == len(distinct):
                return -1
            distinct[count] = keys[k]
            count += 1
            table[keys[k]] = count
        places[k] = table[keys[k]] - 1
    for k in range(count):
        table[distinct[k]] = 0
    return count
