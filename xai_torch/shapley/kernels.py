"""The loops of `TreeValues`, `LeafMasks` and `LeafPatterns`, for a CPU."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from xai_torch.kernels import bit_count, check_signals, compiled, inlined, lowest_bit
from xai_torch.models.tree_walk import child_of

Array = NDArray[Any]
u8, u32, u64 = np.uint8, np.uint32, np.uint64
_ROW, _BACKGROUND, _FREE = range(3)
# The masks of so many words stay in the processor's cache for a whole permutation.
BLOCK_WORDS = 32
# Neighbouring leaves share most sides. They are counted in one pass, until they add this many.
_MORE_SIDES, _KEY_BITS = 12, 32
_GOLDEN_RATIO = 0x9E3779B1


@compiled
def by_walks(
    values: Array,
    rows: Array,
    background: Array,
    player_of: Array,
    roots: Array,
    payoff: Array,
    shares: Array,
    links: Array,
    threshold: Array,
    level_right: Array,
    counts: Array,
) -> None:
    """Add to `values [rows, background, players]`. The last four arguments are a `Walk`'s."""
    source = np.full(values.shape[2], _FREE, u8)
    # For each fork on the way: its player and other child, and what the row's branch owes.
    forks, owed = np.empty((len(shares), 2), u32), np.empty((len(shares), 2))
    for root in roots:
        for r in range(len(rows)):
            for b in range(len(background)):
                node, goes_on = u32(root), True
                depth = taken = 0
                while goes_on:
                    while links[node, 0] != node:
                        j = u32(links[node, 2] >> 1)
                        mine = child_of(node, rows[r, j], links, threshold, level_right, counts)
                        theirs = child_of(
                            node, background[b, j], links, threshold, level_right, counts
                        )
                        # Where both go the same way, it does not matter whose value is read.
                        if mine != theirs:
                            player = player_of[j]
                            if source[player] == _FREE:
                                source[player] = _ROW
                                forks[depth, 0], forks[depth, 1] = player, theirs
                                depth, taken = depth + 1, taken + 1
                            elif source[player] == _BACKGROUND:
                                mine = theirs
                        node = mine
                    gain = payoff[node] * shares[taken, depth - taken, 0]
                    loss = payoff[node] * shares[taken, depth - taken, 1]
                    while depth and source[forks[depth - 1, 0]] == _BACKGROUND:
                        depth -= 1
                        source[forks[depth, 0]] = _FREE
                        values[r, b, forks[depth, 0]] += owed[depth, 0] - loss
                        gain, loss = gain + owed[depth, 0], loss + owed[depth, 1]
                    goes_on = depth > 0
                    if goes_on:
                        owed[depth - 1, 0], owed[depth - 1, 1] = gain, loss
                        source[forks[depth - 1, 0]] = _BACKGROUND
                        node = forks[depth - 1, 1]
                        taken -= 1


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


@compiled
def count_patterns(
    sides: Array,
    admitted: Array,
    weights: Array,
    earlier_starts: Array,
    earlier_patterns: Array,
    earlier_sums: Array,
    starts: Array,
    patterns: Array,
    sums: Array,
) -> bool:
    """Fill the last three arrays with these rows' counts plus the earlier ones, if they fit.

    `admitted` is `[sides, rows]`: whether a side admits a row.
    """
    rows, parts = weights.shape
    most = rows + np.diff(earlier_starts).max()
    table, places = _hash_table(most), np.empty(most, u32)
    keys, joint, distinct = np.empty(most, u32), np.empty(most, u32), np.empty(most, u32)
    joint_sums = np.empty((most, parts))
    bit_of, shared = np.full(len(admitted), -1), np.empty(_KEY_BITS, np.int64)
    first = 0
    while first < len(sides):
        check_signals()
        last, size = _neighbours(sides, first, bit_of, shared)
        _misses(admitted, shared[:size], keys[:rows])
        count = _factorize(keys[:rows], places, joint, table)
        joint_sums[:count] = 0
        _add_by_place(weights, places, joint_sums)
        for leaf in range(first, last):
            earlier = slice(earlier_starts[leaf], earlier_starts[leaf + 1])
            end = count + earlier.stop - earlier.start
            keys[:count] = 0
            for slot in range(_slots(sides, leaf)):
                bit = u32(bit_of[sides[leaf, slot]])
                for k in range(count):
                    keys[k] |= u32(u32(u32(joint[k] >> bit) & u32(1)) << u32(slot))
            keys[count:end] = earlier_patterns[earlier]
            found = _factorize(keys[:end], places, distinct, table)
            start = starts[leaf]
            if start + found > len(patterns):
                return False
            starts[leaf + 1] = start + found
            patterns[start : start + found] = distinct[:found]
            sums[start : start + found] = 0
            _add_by_place(joint_sums[:count], places, sums[start:])
            _add_by_place(earlier_sums[earlier], places[count:], sums[start:])
        for side in shared[:size]:
            bit_of[side] = -1
        first = last
    return True


@compiled
def meet_patterns(
    values: Array,
    admitted: Array,
    leaves: Array,
    sides: Array,
    player: Array,
    payoff: Array,
    starts: Array,
    patterns: Array,
    sums: Array,
    shares: Array,
) -> None:
    """Add these leaves' credit to `values [players, parts, rows]`, once for each pattern."""
    parts, rows = values.shape[1:]
    table, places = _hash_table(rows), np.empty(rows, u32)
    keys, distinct = np.empty(rows, u32), np.empty(rows, u32)
    credit = np.empty((parts, sides.shape[1], rows))
    reaching = np.empty(np.diff(starts).max() + 1, u32)
    for leaf in leaves:
        slots = _slots(sides, leaf)
        _misses(admitted, sides[leaf, :slots], keys)
        for k in range(_factorize(keys, places, distinct, table)):
            missed, count = distinct[k], 0
            # No masked input reaches the leaf if both rows miss a condition.
            for entry in range(u64(starts[leaf]), u64(starts[leaf + 1])):
                reaching[u64(count)] = entry
                count += (patterns[entry] & missed) == 0
            losers = u64(bit_count(missed))
            for part in range(parts):
                loss = 0.0
                for slot in range(slots):
                    credit[part, slot, k] = 0
                for place in range(count):
                    entry = reaching[place]
                    gainers, weight = patterns[entry], sums[entry, part] * payoff[leaf]
                    size = u64(bit_count(gainers))
                    gain = weight * shares[size, losers, 0]
                    loss += weight * shares[size, losers, 1]
                    while gainers:
                        credit[part, u64(lowest_bit(gainers)), k] += gain
                        gainers &= gainers - 1
                for slot in range(slots):
                    credit[part, slot, k] -= loss * (missed >> slot & 1)
        for slot in range(slots):
            j = u64(player[sides[leaf, slot]])
            for part in range(parts):
                for r in range(rows):
                    values[j, part, r] += credit[part, slot, places[r]]


@inlined
def _slots(sides: Array, leaf: int) -> int:
    """Padding comes last."""
    slots = sides.shape[1]
    while slots and not sides[leaf, slots - 1]:
        slots -= 1
    return int(slots)


@inlined
def _neighbours(sides: Array, first: int, bit_of: Array, shared: Array) -> tuple[int, int]:
    """Give a bit to each side of some leaves from `first` on. Returns their end, and the bits."""
    most = min(_KEY_BITS, _slots(sides, first) + _MORE_SIDES)
    size, last = 0, first
    while last < len(sides):
        fresh = 0
        for slot in range(_slots(sides, last)):
            fresh += bit_of[sides[last, slot]] < 0
        if size + fresh > most:
            break
        for slot in range(_slots(sides, last)):
            side = sides[last, slot]
            if bit_of[side] < 0:
                bit_of[side], shared[size] = size, side
                size += 1
        last += 1
    return last, size


@inlined
def _misses(admitted: Array, sides: Array, keys: Array) -> None:
    for r in range(len(keys)):
        keys[r] = 0
    for slot in range(len(sides)):
        side, bit = u64(sides[slot]), u32(1 << slot)
        for r in range(len(keys)):
            keys[r] |= u32(0) if admitted[side, r] else bit


@compiled
def _hash_table(keys: int) -> Array:
    size = 4
    while size < 4 * keys:
        size *= 2
    return np.zeros(size, u32)


@inlined
def _factorize(keys: Array, places: Array, distinct: Array, table: Array) -> int:
    """List and count the `distinct` keys, with each key's place. `table` is left empty."""
    last, shift = u32(len(table) - 1), u32(_KEY_BITS - lowest_bit(len(table)))
    count = 0
    for r in range(len(keys)):
        key = keys[r]
        at = u32(u32(key * _GOLDEN_RATIO) >> shift)
        while table[at] and distinct[u32(table[at] - 1)] != key:
            at = u32((at + 1) & last)
        if not table[at]:
            distinct[count] = key
            count += 1
            table[at] = count
        places[r] = table[at] - 1
    for k in range(count):
        at = u32(u32(distinct[k] * _GOLDEN_RATIO) >> shift)
        while table[at]:
            table[at] = 0
            at = u32((at + 1) & last)
    return count


@inlined
def _add_by_place(weights: Array, places: Array, sums: Array) -> None:
    for part in range(weights.shape[1]):
        for r in range(len(weights)):
            sums[places[r], part] += weights[r, part]
