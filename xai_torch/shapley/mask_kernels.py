"""The loops of `LeafMasks`."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from xai_torch.kernels import compiled, inlined, lowest_bit

Array = NDArray[Any]
u64 = np.uint64
# The masks of so many words stay in the processor's cache for a whole permutation.
BLOCK_WORDS = 32


@compiled
def clear_leaves(
    masks: Array, places: Array, first_bins: Array, sides: Array, feature: Array, admitted: Array
) -> None:
    """In `masks [words, bins]`, clear each leaf's bit for the bins that one of its sides does not admit."""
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
    """Add to `sums [units, 2, players - 1, outputs]`, from the two rows' bins `[units, players]` in their order."""
    players = explained.shape[1]
    changes = np.empty(players, np.int64)
    # For each direction, the leaves that the changes so far admit, and those that the changes from each one on admit.
    before, after = np.empty((2, BLOCK_WORDS), u64), np.empty((2 * players + 2, BLOCK_WORDS), u64)
    for block in range(len(masks)):
        lines, worth, output = masks[block], values[block], outputs[block]
        for unit in range(len(explained)):
            count = 0
            before[0] = ~u64(0)
            for step in range(players):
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
                        worth, before, u64(direction), after, u64(2 * k + 2 + direction)
                    )
                    sums[unit, direction, changes[k], output] += reached


@inlined
def _sum_of_leaves(worth: Array, first: Array, i: Any, second: Array, j: Any) -> float:
    # Two sums, as each addition waits for the one before it.
    even = odd = 0.0
    for word in range(0, BLOCK_WORDS, 2):
        even += worth[word, u64(lowest_bit(first[i, word] & second[j, word]))]
        odd += worth[word + 1, u64(lowest_bit(first[i, word + 1] & second[j, word + 1]))]
    return even + odd


def _intersection(typing: Any, result: Any, i: Any, first: Any, j: Any, second: Any, k: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        block, lines = ir.VectorType(ir.IntType(64), BLOCK_WORDS), []
        for place in (0, 2, 4):
            start = context.make_array(signature.args[place])(
                context, builder, arguments[place]
            ).data
            lines.append(
                builder.gep(builder.bitcast(start, block.as_pointer()), [arguments[place + 1]])
            )
        both = builder.and_(builder.load(lines[1], align=8), builder.load(lines[2], align=8))
        builder.store(both, lines[0], align=8)

    return numba.void(result, numba.int64, first, numba.int64, second, numba.int64), generate


# `result[i] = first[j] & second[k]` for C-ordered `[lines, BLOCK_WORDS]`. A loop would test each time for overlap.
_intersect = cast(Callable[..., None], intrinsic(_intersection))
