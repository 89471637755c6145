"""The mean over the nearest rows, for `NeighbourValue` on a CPU.

Distances are summed in float32, and compared by their leading 16 bits, the *key*. That decides
nearly every row. The few whose keys lie beside the last neighbour's are compared in float64.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from xai_torch.kernels import bit_count, compiled, inlined, lowest_bit

Array = NDArray[Any]
# Unsigned indices spare numba a test for negative ones.
u64, i64 = (cast(Callable[[Any], int], kind) for kind in (np.uint64, np.int64))
_WORD, _KEY_BITS = 64, 15
# Above the key of any distance, an infinite one too.
_NO_KEY = 2**_KEY_BITS - 1
# Sums of up to so many players are kept for the next coalitions.
_KEPT_SUMS = 12
_UNROLLED, _ROUGH_BITS, _NEAR_BITS = 4, 3, 7
_LARGE_PRIME = 2_654_435_761


class Scratch(NamedTuple):
    """One thread's working arrays. Making them in the kernel would double its time to compile.

    Attributes:
        squares, rounded: `[players, data]` each player's squared distance, and that in float32.
        sums: Line `k` has the sum of `rounded` over the first `k` players of `known`.
        keys, least: Of the data, padded to whole lanes, and the least in each lane.
        near, near_keys: The rows that may be neighbours.
        members, doubtful, distances: Those that are, and those that float64 must decide.
    """

    squares: Array
    rounded: Array
    known: Array
    sums: Array
    keys: Array
    least: Array
    near: Array
    near_keys: Array
    members: Array
    doubtful: Array
    distances: Array

    @classmethod
    def of(cls, players: int, size: int, count: int) -> "Scratch":
        lanes = -(-min(size, 2 * count + 28) // _WORD) * _WORD
        padded = -(-size // lanes) * lanes
        return cls(
            squares=np.empty((players, size)),
            rounded=np.empty((players, size), np.float32),
            known=np.empty(players, np.uint32),
            sums=np.zeros((_KEPT_SUMS + 3, size), np.float32),
            keys=np.full(padded, _NO_KEY, np.int16),
            least=np.empty(lanes, np.int16),
            near=np.empty(padded + _UNROLLED, np.uint32),
            near_keys=np.empty(padded + _WORD, np.int16),
            members=np.empty(size + 1, np.uint32),
            doubtful=np.empty(size + 1, np.uint32),
            distances=np.empty(size),
        )


@compiled
def nearest_means(
    means: Array,
    rows: Array,
    targets: Array,
    masks: Array,
    columns: Array,
    factors: Array,
    is_category: Array,
    player_of: Array,
    outputs: Array,
    groups: Array,
    count: int,
    tied: float,
    scratch: Scratch,
) -> None:
    """Fill `means [rows, coalitions, 1 + groups]`. It is quickest if the `masks` are sorted.

    Args:
        columns: `[d, data]`.
        factors: `[d]` one over each number's standard deviation, and 0 for a constant column.
        outputs: `[targets, data]`.
    """
    squares, rounded, known, sums, keys, least = scratch[:6]
    near, near_keys, members, doubtful, distances = scratch[6:]
    for row in range(len(rows)):
        _fill_squares(squares, rounded, rows[row], columns, factors, is_category, player_of)
        scores, depth = outputs[targets[row]], i64(0)
        for coalition in range(len(masks)):
            depth = _fill_keys(keys, sums, known, depth, masks[coalition], rounded)
            # Each lane's least key is some row's, so the count-th shuts out most rows cheaply.
            _fill_least(least, keys)
            bound = _ranked_key(least, len(least), count, 0, _KEY_BITS, _ROUGH_BITS)
            bound += 2**_ROUGH_BITS
            found = _list_at_most(near, keys, bound)
            for i in range(found):
                near_keys[i] = keys[near[i]]
            for i in range(_WORD):
                near_keys[u64(found + i)] = _NO_KEY
            # The last neighbour's key is mostly just below that bound.
            start, bits = bound - 2**_NEAR_BITS, _NEAR_BITS
            if start < 0 or _count_below(near_keys, found, start) >= count:
                start, bits = 0, _KEY_BITS
            last = _ranked_key(near_keys, found, count, start, bits, 0)

            sure = unsure = 0
            for i in range(found):
                lead = near_keys[i] - last
                members[u64(sure)] = doubtful[u64(unsure)] = near[i]
                sure += lead < -1
                unsure += u64(lead + 1) <= u64(2)
            for i in range(unsure):
                distance = 0.0
                for k in range(depth):
                    distance += squares[known[k], doubtful[i]]
                distances[i] = distance
            reach = _ranked(distances[:unsure], count - sure) * (1 + tied)
            for i in range(unsure):
                members[u64(sure)] = doubtful[i]
                sure += distances[i] <= reach
            _fill_mean(means[row, coalition], members[:sure], scores, groups)


@inlined
def _fill_squares(
    squares: Array,
    rounded: Array,
    row: Array,
    columns: Array,
    factors: Array,
    is_category: Array,
    player_of: Array,
) -> None:
    """As `NeighbourValue._squares`, summed for each player."""
    players, size = squares.shape
    for player in range(players):
        for i in range(size):
            squares[player, i] = 0
    for j in range(len(row)):
        x, factor, player, is_level = row[j], factors[j], u64(player_of[j]), is_category[j]
        for i in range(size):
            other = columns[j, i]
            apart = 1.0 * (x != other) if is_level else ((x - other) * factor) ** 2
            apart = apart if factor > 0 else 0.0
            is_missing = np.isnan(x) | np.isnan(other)
            squares[player, i] += 1.0 * (np.isnan(x) != np.isnan(other)) if is_missing else apart
    for player in range(players):
        for i in range(size):
            rounded[player, i] = squares[player, i]


@inlined
def _fill_keys(
    keys: Array, sums: Array, known: Array, before: int, mask: Array, squares: Array
) -> int:
    """List a mask's players in `known`, in place of `before` others. Returns how many there are.

    Line `k` of `sums` is that of the first `k` of them, so a shared beginning is not summed again.
    """
    depth = shared = 0
    for player in range(len(mask)):
        if mask[player]:
            shared += shared == depth and depth < before and known[depth] == player
            known[depth] = player
            depth += 1
    line = shared = min(shared, _KEPT_SUMS, max(depth - 1, 0))
    for i in range(0 if depth else sums.shape[1]):
        keys[i] = 0
    for k in range(shared, depth):
        # Longer sums take turns in the last two lines.
        previous, line = u64(line), line + 1 if line < _KEPT_SUMS + 2 else line - 1
        player = known[k]
        for i in range(sums.shape[1]):
            sums[u64(line), i] = total = sums[previous, i] + squares[player, i]
            keys[i] = np.float32(total).view(np.int32) >> 16
    return depth


@inlined
def _fill_least(least: Array, keys: Array) -> None:
    words = len(least) // _WORD
    for word in range(words):
        _least_of(least, word, keys, word, keys, word)
        for block in range(1, len(keys) // len(least)):
            _least_of(least, word, least, word, keys, block * words + word)


@inlined
def _ranked_key(keys: Array, size: int, count: int, start: int, bits: int, skipped: int) -> int:
    """The `count`-th least, by bisection of `2**bits` keys from `start`, less its last bits."""
    key = start
    for bit in range(bits - 1, skipped - 1, -1):
        key += (_count_below(keys, size, key + (1 << bit)) < count) << bit
    return key


@inlined
def _count_below(keys: Array, size: int, bound: int) -> int:
    """Among the first `size`, whose last word must be padded."""
    below = 0
    for word in range((size + _WORD - 1) // _WORD):
        below += i64(bit_count(_at_most(keys, word, bound - 1)))
    return below


@inlined
def _list_at_most(places: Array, keys: Array, bound: int) -> int:
    found = 0
    for word in range(len(keys) // _WORD):
        bits, at = _at_most(keys, word, bound), found
        found += i64(bit_count(bits))
        # Writing a few places too many is cheaper than a mispredicted branch.
        while True:
            for k in range(_UNROLLED):
                places[u64(at + k)] = word * _WORD + lowest_bit(bits)
                bits &= bits - u64(1)
            at += _UNROLLED
            if not bits:
                break
    return found


def _word_at(context: Any, builder: Any, signature: Any, arguments: Any, place: int) -> Any:
    """A pointer to 64 keys, from an array and a word's number among the arguments."""
    array = context.make_array(signature.args[place])(context, builder, arguments[place])
    words = builder.bitcast(array.data, ir.VectorType(ir.IntType(16), _WORD).as_pointer())
    return builder.gep(words, [arguments[place + 1]])


def _minimum(typing: Any, result: Any, i: Any, first: Any, j: Any, second: Any, k: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words = [_word_at(context, builder, signature, arguments, place) for place in (0, 2, 4)]
        one, other = (builder.load(word, align=2) for word in words[1:])
        least = builder.select(builder.icmp_signed("<", one, other), one, other)
        builder.store(least, words[0], align=2)

    return numba.void(result, numba.int64, first, numba.int64, second, numba.int64), generate


# `result[i] = minimum(first[j], second[k])` by words. A loop would test for overlap each time.
_least_of = cast(Callable[..., None], intrinsic(_minimum))


def _comparison(typing: Any, keys: Any, word: Any, bound: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = builder.load(_word_at(context, builder, signature, arguments, 0), align=2)
        short = block.type.element
        first = builder.insert_element(block, builder.trunc(arguments[2], short), short(0))
        bounds = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _WORD)(None))
        flags = builder.icmp_signed("<=", block, bounds)
        return builder.bitcast(flags, ir.IntType(_WORD))

    return numba.uint64(keys, numba.int64, numba.int64), generate


# A bit for each of the 64 keys of a word: whether it is at most the bound.
_at_most = cast(Callable[[Array, int, int], Any], intrinsic(_comparison))


@inlined
def _ranked(values: Array, count: int) -> float:
    """The `count`-th least. Counting in vector lanes beats a partition's branches."""
    low, high = -np.inf, np.inf
    for trial in range(len(values)):
        # In a scattered order, each count rules out a good share of the values, sorted ones too.
        value = values[u64(trial * _LARGE_PRIME) % u64(len(values))]
        if low < value < high:
            at_most = 0
            for i in range(len(values)):
                at_most += values[i] <= value
            low, high = (low, value) if at_most >= count else (value, high)
    return high


@inlined
def _fill_mean(result: Array, members: Array, scores: Array, groups: Array) -> None:
    # Measured from one of the scores, a constant model's mean has no rounding error.
    origin, total = scores[members[0]], 0.0
    for member in members:
        total += scores[member] - origin
    result[0] = mean = origin + total / len(members)
    for group in range(groups.shape[1]):
        deviation = 0.0
        for member in members:
            deviation += (scores[member] - mean) * groups[member, group]
        result[1 + group] = deviation / len(members)
