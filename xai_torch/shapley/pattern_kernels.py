"""The loops of `LeafPatterns`, compiled for a CPU. `admitted` is `[sides, rows]`: whether a side admits a row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import bit_count, check_signals, compiled, inlined, lowest_bit

Array = NDArray[Any]
u32, u64 = np.uint32, np.uint64
# Neighbouring leaves share most sides. They are counted in one pass over the rows, until they add this many.
_MORE_SIDES, _KEY_BITS = 12, 32
_GOLDEN_RATIO = 0x9E3779B1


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
    """Fill the last three arrays with these rows' counts, added to the earlier ones. False if they do not fit."""
    rows, parts = weights.shape
    most = rows + np.diff(earlier_starts).max()
    table, places = _hash_table(most), np.empty(most, u32)
    keys, joint, distinct = np.empty(most, u32), np.empty(most, u32), np.empty(most, u32)
    joint_sums, bit_of, shared = (
        np.empty((most, parts)),
        np.full(len(admitted), -1),
        np.empty(_KEY_BITS, np.int64),
    )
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
    feature: Array,
    worth: Array,
    starts: Array,
    patterns: Array,
    sums: Array,
    shares: Array,
) -> None:
    """Add these leaves' credit to `values [features, parts, rows]`. Rows with the same pattern share the work."""
    parts, rows = values.shape[1:]
    table, places, keys, distinct = (
        _hash_table(rows),
        np.empty(rows, u32),
        np.empty(rows, u32),
        np.empty(rows, u32),
    )
    credit, reaching = (
        np.empty((parts, sides.shape[1], rows)),
        np.empty(np.diff(starts).max() + 1, u32),
    )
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
                    gainers, weight = patterns[entry], sums[entry, part] * worth[leaf]
                    size = u64(bit_count(gainers))
                    gain = weight * shares[size, losers, 0]
                    loss += weight * shares[size, losers, 1]
                    while gainers:
                        credit[part, u64(lowest_bit(gainers)), k] += gain
                        gainers &= gainers - 1
                for slot in range(slots):
                    credit[part, slot, k] -= loss * (missed >> slot & 1)
        for slot in range(slots):
            j = u64(feature[sides[leaf, slot]])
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
    """Give a bit to each side of the leaves from `first` on. Returns the end of those leaves, and the bits used."""
    most, size, last = min(_KEY_BITS, _slots(sides, first) + _MORE_SIDES), 0, first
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
    """List the `distinct` keys, with each key's place among them, and count them. `table` is empty before and after."""
    last, shift, count = u32(len(table) - 1), u32(_KEY_BITS - lowest_bit(len(table))), 0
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
