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
_ALL, _ALIKE, _SO_FAR = range(3)
# A word's 64 leaves, and the value 0 for a word that has none left.
_BITS = 65


@compiled
def by_walks(
    values: Array,
    rows: Array,
    stride: int,
    background: Array,
    weights: Array,
    roots: Array,
    folds: Array,
    payoff: Array,
    player_of: Array,
    shares: Array,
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
    # The steps at which the rows differ, both rows' bins there, and the bins of the other steps.
    changes, bins = np.empty(steps, np.int64), np.empty((2, steps), np.int64)
    alike = np.empty(steps, np.int64)
    # The leaves that are reached after each change, and those that some of the steps admit.
    reached, admitted = np.empty((steps, BLOCK_WORDS), u64), np.full((3, BLOCK_WORDS), ~u64(0))
    words = reached.reshape(-1)
    for block in range(len(masks)):
        lines, payoff = masks[block], values[block].reshape(-1)
        output = u64(outputs[block])
        for unit in range(len(explained)):
            count = 0
            for step in range(steps):
                mine, theirs = explained[unit, step], others[unit, step]
                changes[u64(count)], alike[u64(step - count)] = step, mine
                bins[0, u64(count)], bins[1, u64(count)] = mine, theirs
                count += mine != theirs
            for k in range(steps - count):
                _intersect(admitted, _ALIKE, admitted, _ALIKE if k else _ALL, lines, alike[k])
            for first in range(2 if count > 1 else 0):
                start, last = _ALIKE if count < steps else _ALL, count - 1
                _intersect(reached, last - 1, admitted, start, lines, bins[1 - first, u64(last)])
                for k in range(last - 1, 0, -1):
                    _intersect(reached, k - 1, reached, k, lines, bins[1 - first, u64(k)])
                for k in range(last):
                    earlier = _SO_FAR if k else _ALL
                    _intersect(admitted, _SO_FAR, admitted, earlier, lines, bins[first, k])
                    _intersect(reached, k, reached, k, admitted, _SO_FAR)
                for k in range(last):
                    sums[unit, first, u64(changes[k]), output] += _sum_of_leaves(payoff, words, k)


@inlined
def _sum_of_leaves(payoff: Array, words: Array, line: int) -> float:
    """Both arrays are flat, so that each offset is a constant."""
    # Two sums, as each addition waits for the one before it.
    even = odd = 0.0
    start = u64(line * BLOCK_WORDS)
    for word in range(0, BLOCK_WORDS, 2):
        even += payoff[u64(_BITS * word) + u64(lowest_bit(words[start + u64(word)]))]
        odd += payoff[u64(_BITS * word + _BITS) + u64(lowest_bit(words[start + u64(word + 1)]))]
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
