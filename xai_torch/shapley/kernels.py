"""The loops of `Walks` and `LeafMasks`, for a CPU."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from xai_torch.kernels import compiled, inlined, lowest_bit
from xai_torch.models.tree_walk import child_of
from xai_torch.shapley.leaf_games import BOTH_GAIN, BOTH_LOSE, GAINS, LOSES, ONE_GAINS

Array = NDArray[Any]
u8, u32, u64 = np.uint8, np.uint32, np.uint64
_ROW, _BACKGROUND, _FREE = range(3)
# The masks of so many words stay in the processor's cache for a whole permutation.
BLOCK_WORDS = 32


@compiled
def by_walks(
    values: Array,
    rows: Array,
    background: Array,
    weights: Array,
    roots: Array,
    folds: Array,
    payoff: Array,
    player_of: Array,
    shares: Array,
    stride: int,
    links: Array,
    threshold: Array,
    level_right: Array,
    counts: Array,
) -> None:
    """Add to `values [rows, terms, parts]`. The last four arguments are a `Walk`'s.

    `background` is `[folds, draws, features]`, and `weights` is `[folds, draws, parts]`.
    """
    source = np.full(len(player_of), _FREE, u8)
    # For each fork on the way: its player and other child, and the shares below its first branch.
    forks, first = np.empty((len(shares), 2), u32), np.empty((len(shares), 5))
    for tree in range(len(roots)):
        others, masses = background[folds[tree]], weights[folds[tree]]
        for r in range(len(rows)):
            for b in range(len(others)):
                node, goes_on = u32(roots[tree]), True
                depth = taken = 0
                while goes_on:
                    while links[node, 0] != node:
                        j = u32(links[node, 2] >> 1)
                        mine = child_of(node, rows[r, j], links, threshold, level_right, counts)
                        theirs = child_of(node, others[b, j], links, threshold, level_right, counts)
                        # Where both go the same way, it does not matter whose value is read.
                        if mine != theirs:
                            player = u32(player_of[j])
                            if source[player] == _FREE:
                                source[player] = _ROW
                                forks[u64(depth), 0], forks[u64(depth), 1] = player, theirs
                                depth, taken = depth + 1, taken + 1
                            elif source[player] == _BACKGROUND:
                                mine = theirs
                        node = mine
                    p, n = u64(taken), u64(depth - taken)
                    gain = payoff[node] * shares[p, n, GAINS]
                    loss = payoff[node] * shares[p, n, LOSES]
                    both_gain = payoff[node] * shares[p, n, BOTH_GAIN]
                    one_gains = payoff[node] * shares[p, n, ONE_GAINS]
                    both_lose = payoff[node] * shares[p, n, BOTH_LOSE]
                    while depth and source[forks[u64(depth - 1), 0]] == _BACKGROUND:
                        depth -= 1
                        fork = u64(depth)
                        player = forks[fork, 0]
                        source[player] = _FREE
                        _add(values, r, player * (stride + 1), masses, b, first[fork, GAINS] + loss)
                        for earlier in range(depth if stride else 0):
                            other = forks[earlier, 0]
                            if source[other] == _ROW:
                                index = first[fork, BOTH_GAIN] + one_gains
                            else:
                                index = first[fork, ONE_GAINS] + both_lose
                            _add(values, r, other * stride + player, masses, b, index)
                        gain, loss = gain + first[fork, GAINS], loss + first[fork, LOSES]
                        both_gain += first[fork, BOTH_GAIN]
                        one_gains += first[fork, ONE_GAINS]
                        both_lose += first[fork, BOTH_LOSE]
                    goes_on = depth > 0
                    if goes_on:
                        fork = u64(depth - 1)
                        first[fork, GAINS], first[fork, LOSES] = gain, loss
                        first[fork, BOTH_GAIN], first[fork, BOTH_LOSE] = both_gain, both_lose
                        first[fork, ONE_GAINS] = one_gains
                        source[forks[fork, 0]] = _BACKGROUND
                        node = forks[fork, 1]
                        taken -= 1


@inlined
def _add(values: Array, row: int, term: int, weights: Array, draw: int, amount: float) -> None:
    for part in range(weights.shape[1]):
        values[u64(row), u64(term), part] += amount * weights[u64(draw), part]


@compiled
def clear_leaves(
    masks: Array, places: Array, first_bins: Array, sides: Array, feature: Array, admitted: Array
) -> None:
    """In `masks [words, bins]`, clear each leaf's bit for the bins that a side does not admit."""
    for leaf in range(len(sides)):
        word, kept = places[leaf] // 64, ~(u64(1) << u64(places[leaf] % 64))
        for side in sides[leaf]:
            first = first_bins[feature[side]]
            for k in range(first_bins[feature[side] + 1] - first if side else 0):
                if not admitted[side, k]:
                    masks[word, first + k] &= kept


@compiled
def sum_steps(
    sums: Array, explained: Array, others: Array, masks: Array, values: Array, outputs: Array
) -> None:
    """Add to `sums [units, 2, steps - 1, outputs]`, from both rows' bins `[units, steps]`."""
    steps = explained.shape[1]
    changes = np.empty(steps, np.int64)
    # For each direction, the leaves that the changes so far admit, and those from each one on.
    before, after = np.empty((2, BLOCK_WORDS), u64), np.empty((2 * steps + 2, BLOCK_WORDS), u64)
    for block in range(len(masks)):
        lines, payoff = masks[block], values[block]
        output = outputs[block]
        for unit in range(len(explained)):
            count = 0
            before[0] = ~u64(0)
            for step in range(steps):
                if explained[unit, step] != others[unit, step]:
                    changes[count] = step
                    count += 1
                else:
                    _intersect(before, 0, before, 0, lines, explained[unit, step])
            _intersect(before, 1, before, 0, before, 0)
            _intersect(after, 2 * count, before, 0, before, 0)
            _intersect(after, 2 * count + 1, before, 0, before, 0)
            for k in range(count - 1, 0, -1):
                _intersect(after, 2 * k, after, 2 * k + 2, lines, others[unit, changes[k]])
                _intersect(after, 2 * k + 1, after, 2 * k + 3, lines, explained[unit, changes[k]])
            for k in range(count - 1):
                _intersect(before, 0, before, 0, lines, explained[unit, changes[k]])
                _intersect(before, 1, before, 1, lines, others[unit, changes[k]])
                for direction in range(2):
                    reached = _sum_of_leaves(
                        payoff, before, u64(direction), after, u64(2 * k + 2 + direction)
                    )
                    sums[unit, direction, changes[k], output] += reached


@inlined
def _sum_of_leaves(payoff: Array, first: Array, i: Any, second: Array, j: Any) -> float:
    # Two sums, as each addition waits for the one before it.
    even = odd = 0.0
    for word in range(0, BLOCK_WORDS, 2):
        even += payoff[word, u64(lowest_bit(first[i, word] & second[j, word]))]
        odd += payoff[word + 1, u64(lowest_bit(first[i, word + 1] & second[j, word + 1]))]
    return even + odd


def _intersection(typing: Any, result: Any, i: Any, first: Any, j: Any, second: Any, k: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block, lines = ir.VectorType(ir.IntType(64), BLOCK_WORDS), []
        for place in (0, 2, 4):
            array = context.make_array(signature.args[place])(context, builder, arguments[place])
            start = builder.bitcast(array.data, block.as_pointer())
            lines.append(builder.gep(start, [arguments[place + 1]]))
        both = builder.and_(builder.load(lines[1], align=8), builder.load(lines[2], align=8))
        builder.store(both, lines[0], align=8)

    return numba.void(result, numba.int64, first, numba.int64, second, numba.int64), generate


# `result[i] = first[j] & second[k]` for C-ordered `[lines, BLOCK_WORDS]`. A loop would test for
# overlap each time.
_intersect = cast(Callable[..., None], intrinsic(_intersection))
