"""`WrongLeaves` without rules, compiled for a CPU.

Sets of leaves are bits here. For each row and player, one set holds the leaves that the row's
values *shut*. A mask reaches the leaves that none of its players shuts, and taking out a player
opens those that it alone shuts.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import bit_count, compiled, inlined, lowest_bit

Array = NDArray[Any]
NO_FLIP, ADDING, REMOVING = range(3)
u64 = np.uint64


@compiled
def shut_leaves(admits: Array, sides: Array, players: Array, count: int) -> Array:
    """`[players, words, rows]` from `[sides, rows]`, and each leaf's sides and their players."""
    shut = np.zeros((count, (len(sides) + 63) // 64, admits.shape[1]), u64)
    for leaf in range(len(sides)):
        word, place = u64(leaf // 64), u64(leaf % 64)
        for slot in range(sides.shape[1]):
            side, j = sides[leaf, slot], players[leaf, slot]
            for row in range(admits.shape[1] if side else 0):
                shut[j, word, row] |= (u64(admits[side, row]) ^ u64(1)) << place
    return shut


@compiled
def weigh(
    rows: Array,
    masks: Array,
    totals: Array,
    flips: int,
    limit: float,
    wrong: Array,
    shut: Array,
    held: Array,
    free: Array,
    sides: Array,
    players: Array,
    sizes: Array,
) -> None:
    """Fill `totals [tests, 1 + players]` with the wrong leaves' weight, and what each flip adds.

    Args:
        limit: A removal's total is added up only until it passes this.
        wrong, shut: `[rows, words]` and `[rows, players, words]`.
        free: One line serves all rows, if there is only one.
        sizes: How many of each leaf's slots are no padding.
    """
    once, twice = np.empty(wrong.shape[1], u64), np.empty(wrong.shape[1], u64)
    factors, changes = np.empty(sides.shape[1] + 2), np.empty(sides.shape[1])
    for test in range(len(rows)):
        row, line = u64(rows[test]), u64(min(rows[test], len(free) - 1))
        _mark_shut(once, twice, shut, row, masks, test)
        for word in range(len(once)):
            bits = wrong[row, word] & ~once[word]
            while bits:
                leaf = u64(64 * word + lowest_bit(bits))
                bits &= bits - u64(1)
                size, weight = u64(sizes[leaf]), 1.0
                for slot in range(size):
                    side, is_held = sides[leaf, slot], masks[test, players[leaf, slot]]
                    if_held, if_free = held[row, side], free[line, side]
                    factor = if_held if is_held else if_free
                    flipped = if_free if is_held else if_held
                    factors[slot], changes[slot] = factor, (flipped - factor) * weight
                    weight *= factor
                totals[test, 0] += weight
                if flips:
                    _add_flips(totals, test, players, leaf, size, factors, changes)
        for j in range(masks.shape[1] if flips == REMOVING else 0):
            for word in range(len(once) if masks[test, j] else 0):
                if totals[test, 0] + totals[test, 1 + j] > limit:
                    break
                bits = wrong[row, word] & shut[row, j, word] & ~twice[word]
                while bits:
                    leaf = u64(64 * word + lowest_bit(bits))
                    bits &= bits - u64(1)
                    weight = 1.0
                    for slot in range(u64(sizes[leaf])):
                        side, player = sides[leaf, slot], players[leaf, slot]
                        factors[0], factors[1] = free[line, side], held[row, side]
                        weight *= factors[u64(masks[test, player] & (player != j))]
                    totals[test, 1 + j] += weight


@compiled
def count(rows: Array, masks: Array, totals: Array, wrong: Array, shut: Array) -> None:
    """`weigh` for a proof, in which each `wrong` leaf weighs 1 unless it is shut."""
    once, twice = np.empty(wrong.shape[1], u64), np.empty(wrong.shape[1], u64)
    for test in range(len(rows)):
        row = u64(rows[test])
        _mark_shut(once, twice, shut, row, masks, test)
        for word in range(len(once)):
            totals[test, 0] += bit_count(wrong[row, word] & ~once[word])
        for j in range(masks.shape[1]):
            others, flipped = twice if masks[test, j] else once, u64(0)
            for word in range(len(once)):
                flipped += u64(bit_count(wrong[row, word] & shut[row, j, word] & ~others[word]))
            totals[test, 1 + j] = float(flipped) if masks[test, j] else -float(flipped)


@inlined
def _mark_shut(once: Array, twice: Array, shut: Array, row: Any, masks: Array, test: int) -> None:
    """The leaves that at least one of a mask's players shuts, and at least two."""
    once[:], twice[:] = 0, 0
    for j in range(masks.shape[1]):
        for word in range(len(once) if masks[test, j] else 0):
            twice[word] |= once[word] & shut[row, j, word]
            once[word] |= shut[row, j, word]


@inlined
def _add_flips(
    totals: Array, test: int, players: Array, leaf: Any, size: Any, factors: Array, changes: Array
) -> None:
    """Products from both ends leave out one factor without dividing by a zero.

    Args:
        changes: What a flip adds to each slot's factor, times the factors before it.
    """
    after = 1.0
    for step in range(size):
        slot = size - u64(1) - u64(step)
        totals[u64(test), u64(1) + players[leaf, slot]] += changes[slot] * after
        after *= factors[slot]
