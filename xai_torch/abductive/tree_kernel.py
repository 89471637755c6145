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
def shut_leaves(shuts: Array, sides: Array, players: Array, count: int) -> Array:
    """`[players, words, rows]` from `[sides, rows]`, and each leaf's sides and their players."""
    shut = np.zeros((count, (len(sides) + 63) // 64, shuts.shape[1]), u64)
    for leaf in range(len(sides)):
        word, place = u64(leaf // 64), u64(leaf % 64)
        for slot in range(sides.shape[1]):
            side, j = sides[leaf, slot], players[leaf, slot]
            for row in range(shuts.shape[1] if side else 0):
                shut[j, word, row] |= u64(shuts[side, row]) << place
    return shut


@compiled
def weigh(
    rows: Array,
    masks: Array,
    totals: Array,
    flips: int,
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
        wrong, shut: `[rows, words]` and `[rows, players, words]`.
        free: One line serves all rows, if there is only one.
        sizes: How many of each leaf's slots are no padding.
    """
    once, twice = np.empty(wrong.shape[1], u64), np.empty(wrong.shape[1], u64)
    weights, before = np.empty((sides.shape[1], 2)), np.ones(sides.shape[1] + 1)
    for test in range(len(rows)):
        row, line = u64(rows[test]), u64(min(rows[test], len(free) - 1))
        _mark_shut(once, twice, shut, row, masks, test)
        for word in range(len(once)):
            bits = wrong[row, word] & ~once[word]
            while bits:
                leaf = u64(64 * word + lowest_bit(bits))
                bits &= bits - u64(1)
                for slot in range(sizes[leaf]):
                    side = sides[leaf, slot]
                    weights[slot, 0], weights[slot, 1] = free[line, side], held[row, side]
                    before[slot + 1] = (
                        before[slot] * weights[slot, u64(masks[test, players[leaf, slot]])]
                    )
                totals[test, 0] += before[sizes[leaf]]
                if flips:
                    _add_flips(totals, test, masks, players, leaf, sizes[leaf], weights, before)
            for j in range(masks.shape[1] if flips == REMOVING else 0):
                bits = wrong[row, word] & shut[row, j, word] & ~twice[word] & -u64(masks[test, j])
                while bits:
                    leaf = u64(64 * word + lowest_bit(bits))
                    bits &= bits - u64(1)
                    weight = 1.0
                    for slot in range(sizes[leaf]):
                        side, player = sides[leaf, slot], players[leaf, slot]
                        weights[0, 0], weights[0, 1] = free[line, side], held[row, side]
                        weight *= weights[0, u64(masks[test, player] & (player != j))]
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
    totals: Array,
    test: int,
    masks: Array,
    players: Array,
    leaf: Any,
    size: int,
    weights: Array,
    before: Array,
) -> None:
    """Products from both ends leave out one factor without dividing by a zero."""
    after = 1.0
    for step in range(size):
        slot = u64(size - 1 - step)
        j = players[leaf, slot]
        is_held = u64(masks[test, j])
        totals[test, 1 + j] += (
            (weights[slot, is_held ^ u64(1)] - weights[slot, is_held]) * before[slot] * after
        )
        after *= weights[slot, is_held]
