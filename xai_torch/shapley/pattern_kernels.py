"""The loops of `LeafPatterns`, for a CPU. Arguments are named as its attributes are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import bit_count, compiled, inlined, lowest_bit
from xai_torch.shapley.leaf_games import BOTH_GAIN, BOTH_LOSE, GAINS, LOSES, ONE_GAINS

Array = NDArray[Any]
u16, u32, u64, i64 = np.uint16, np.uint32, np.uint64, np.int64
KEY_BITS, LANES = 32, 16
_GOLDEN_RATIO = 0x9E3779B1


@compiled
def find_runs(
    sides: Array,
    slot: Array,
    opposite: Array,
    usual_bits: int,
    more_bits: int,
    firsts: Array,
    key_sides: Array,
    masks: Array,
    wanted: Array,
) -> int:
    """Fill the last four arrays, which start as zeros, and count the runs."""
    # A last entry stands for the side -1.
    bit_of = np.full(len(opposite) + 1, -1)
    run, bits, most = -1, 0, -1
    for leaf in range(len(sides)):
        width, fresh = _length(sides, leaf), 0
        for i in range(width):
            fresh += max(bit_of[sides[leaf, i]], bit_of[opposite[sides[leaf, i]]]) < 0
        if bits + fresh > most:
            for bit in range(bits):
                bit_of[key_sides[run, bit]] = -1
            run, bits, most = run + 1, 0, min(KEY_BITS, max(usual_bits, width + more_bits))
            firsts[run] = leaf
        for i in range(width):
            side = sides[leaf, i]
            bit = max(bit_of[side], bit_of[opposite[side]])
            if bit < 0:
                bit = bit_of[side] = bits
                key_sides[run, bit] = side
                bits += 1
            masks[leaf, slot[leaf, i]] |= 1 << bit
            wanted[leaf, slot[leaf, i]] |= (bit_of[side] >= 0) << bit
    firsts[run + 1] = len(sides)
    return run + 1


@compiled
def admit_bits(
    bits: Array,
    columns: Array,
    feature: Array,
    low: Array,
    high: Array,
    missing: Array,
    counts: Array,
    levels: Array,
) -> None:
    """Set in `bits [sides, words]` which of `columns [features, 64, words]` each side admits."""
    for side in range(len(bits)):
        least, greatest, takes_missing = low[side], high[side], missing[side]
        j, count = feature[side], counts[side]
        for place in range(64):
            line, numbers = bits[side], columns[j, place]
            if count:
                for word in range(len(line)):
                    x = numbers[word]
                    inside = takes_missing if x != x else levels[side, u64(min(max(x, 0), count))]
                    line[word] |= u64(inside) << u64(place)
            elif takes_missing:
                for word in range(len(line)):
                    x = numbers[word]
                    line[word] |= u64(not ((x < least) | (x > greatest))) << u64(place)
            else:
                for word in range(len(line)):
                    x = numbers[word]
                    line[word] |= u64((least <= x) & (x <= greatest)) << u64(place)


@compiled
def count_patterns(
    admitted: Array,
    key_lines: Array,
    firsts: Array,
    masks: Array,
    wanted: Array,
    flags: Array,
    ends: Array,
    patterns: Array,
    sums: Array,
) -> bool:
    """Fill the last three arrays for these runs' leaves, if the patterns fit.

    Args:
        admitted, key_lines: As in `_keys`.
        flags: `[parts, rows]` 1 where a row counts. All do in the first part.
    """
    parts, rows = flags.shape
    table, lanes = _hash_table(rows), np.empty((LANES, admitted.shape[1]), u64)
    keys, places = np.empty(rows, u32), np.empty(rows, u32)
    joint, joint_sums = np.empty(rows, u32), np.empty((parts, rows), u32)
    distinct, leaf_sums = np.empty(rows, u32), np.empty((parts, rows), u32)
    start = 0
    for run in range(len(key_lines)):
        bits = _keys(admitted, key_lines, run, lanes, keys)
        count = _tally(keys, bits, flags, joint, joint_sums, places, table)
        for leaf in range(firsts[run], firsts[run + 1]):
            slots = _missed(joint, masks, wanted, leaf, keys[:count])
            missed = keys[:count]
            found = _tally(missed, slots, joint_sums, distinct, leaf_sums, places, table)
            if start + found > len(patterns):
                return False
            for k in range(found):
                patterns[start + k] = distinct[k]
                for part in range(parts):
                    sums[start + k, part] = leaf_sums[part, k]
            start += found
            ends[leaf - firsts[0]] = start
    return True


@compiled
def meet_patterns(
    values: Array,
    runs: Array,
    stride: int,
    most_patterns: int,
    admitted: Array,
    key_lines: Array,
    firsts: Array,
    masks: Array,
    wanted: Array,
    players: Array,
    payoff: Array,
    starts: Array,
    patterns: Array,
    sums: Array,
    shares: Array,
) -> None:
    """Add to `values [terms, parts, rows]`.

    Credit is computed once for each pattern at a leaf, summed once for each key of a run, and only
    then handed to the rows.
    """
    terms, parts, rows = values.shape
    table, lanes = _hash_table(rows), np.empty((LANES, admitted.shape[1]), u64)
    keys, joint, distinct = np.empty(rows, u32), np.empty(rows, u32), np.empty(rows, u32)
    row_places, places = np.empty(rows, u32), np.empty(rows, u32)
    most = min(terms, KEY_BITS * (KEY_BITS + 1) // 2 if stride else KEY_BITS)
    credit, run_credit = np.empty(rows * parts * most), np.empty((most, parts, rows))
    line_of, term_of = np.full(terms, -1, np.int32), np.empty(most, np.int64)
    reaching = np.empty(most_patterns + 1, u32)
    for run in runs:
        _keys(admitted, key_lines, run, lanes, keys)
        count, lines = _factorize(keys, row_places, joint, table), 0
        for leaf in range(firsts[run], firsts[run + 1]):
            if payoff[leaf] == 0:
                continue
            slots = _missed(joint, masks, wanted, leaf, keys[:count])
            size = slots * (slots + 1) // 2 if stride else slots
            found = _factorize(keys[:count], places, distinct, table)
            for k in range(found):
                of_pattern = credit[k * parts * size : (k + 1) * parts * size]
                entries = starts[leaf], starts[leaf + 1]
                missed = i64(distinct[k])
                _credit(of_pattern, missed, slots, entries, patterns, sums, shares, reaching)
            for second in range(slots):
                for first in range(0 if stride else second, second + 1):
                    term = i64(players[leaf, first]) * stride + players[leaf, second]
                    if line_of[term] < 0:
                        line_of[term], term_of[lines] = lines, term
                        for part in range(parts):
                            _clear(run_credit[lines, part, :count])
                        lines += 1
                    place = second if first == second else _pair(slots, first, second)
                    for part in range(parts):
                        total, column = (
                            run_credit[line_of[term], part],
                            credit[part * size + place :],
                        )
                        _add_taken(total[:count], column, places, parts * size, payoff[leaf])
        for line in range(lines):
            line_of[term_of[line]] = -1
            for part in range(parts):
                _add_taken(values[term_of[line], part], run_credit[line, part], row_places, 1, 1.0)


@compiled
def look_up(
    values: Array,
    admitted: Array,
    cells: Array,
    places: Array,
    leaves: Array,
    sides: Array,
    slot: Array,
    players: Array,
    payoff: Array,
    starts: Array,
    patterns: Array,
    sums: Array,
    shares: Array,
    most_patterns: int,
) -> None:
    """Add to `values [rows, parts, players]`, from `admitted [rows, sides]`.

    The arrays from `cells` to `players` are a `_Memo`'s. Short loops overlap their loads.
    """
    rows, parts = values.shape[:2]
    reaching = np.empty(most_patterns + 1, u32)
    missed, found = np.empty(len(leaves), u32), np.empty(len(leaves), u32)
    for r in range(rows):
        side = u64(0)
        for k in range(len(leaves)):
            pattern = u64(0)
            for _ in range(leaves[k, 1]):
                pattern |= u64(not admitted[r, sides[side]]) << u64(slot[side])
                side += u64(1)
            missed[k] = pattern
        for k in range(len(leaves)):
            found[k] = places[u64(leaves[k, 3] + missed[k])] if leaves[k, 3] else 0
        scratch = 0
        for k in range(len(leaves)):
            if found[k] or payoff[leaves[k, 0]] == 0:
                continue
            leaf, slots, first = i64(leaves[k, 0]), i64(leaves[k, 2]), leaves[k, 3]
            if first and places[0] + parts * slots <= len(cells):
                found[k] = places[first + missed[k]] = places[0]
                places[0] += parts * slots
            else:
                found[k], scratch = scratch, scratch + parts * slots
            credit = cells[found[k] : found[k] + parts * slots]
            entries = starts[leaf], starts[leaf + 1]
            _credit(credit, i64(missed[k]), slots, entries, patterns, sums, shares, reaching)
        for part in range(parts):
            player = u64(0)
            for k in range(len(leaves)):
                value, at = payoff[leaves[k, 0]], u64(found[k] + part * leaves[k, 2])
                for i in range(leaves[k, 2]):
                    values[r, part, players[player]] += value * cells[at + u64(i)]
                    player += u64(1)


@inlined
def _credit(
    credit: Array,
    missed: Any,
    slots: Any,
    entries: tuple[int, int],
    patterns: Array,
    sums: Array,
    shares: Array,
    reaching: Array,
) -> None:
    """Fill `credit [parts * terms]` for a row that `missed` these slots of a leaf of value 1.

    The slots' values come first, and then their pairs, if there is room for them.
    """
    count = u64(0)
    # No masked input reaches the leaf if both rows miss a condition.
    for entry in range(u64(entries[0]), u64(entries[1])):
        reaching[count] = entry
        count += u64((patterns[entry] & missed) == 0)
    parts, losers = sums.shape[1], u64(bit_count(missed))
    size = len(credit) // parts
    _clear(credit)
    for part in range(parts):
        start, loss = part * size, 0.0
        for place in range(count):
            gaining, weight = i64(patterns[reaching[place]]), sums[reaching[place], part]
            gainers = u64(bit_count(gaining))
            loss += weight * shares[gainers, losers, LOSES]
            _add_at_bits(credit, start, gaining, weight * shares[gainers, losers, GAINS])
        _add_at_bits(credit, start, missed, loss)
        if size == slots:
            continue
        # What a gaining slot has with each losing one is the same, so it is summed with one.
        lowest, both_lose = lowest_bit(missed), 0.0
        for place in range(count):
            gaining, weight = i64(patterns[reaching[place]]), sums[reaching[place], part]
            gainers = u64(bit_count(gaining))
            both_lose += weight * shares[gainers, losers, BOTH_LOSE]
            both_gain = weight * shares[gainers, losers, BOTH_GAIN]
            one_gains = weight * shares[gainers, losers, ONE_GAINS]
            before = 0
            while gaining:
                i = lowest_bit(gaining)
                _add_at_bits(credit, start + _pair(slots, 0, i), before, both_gain)
                if missed:
                    credit[u64(start + _pair(slots, i, lowest))] += one_gains
                before, gaining = before | 1 << i, gaining & gaining - 1
        for j in range(slots):
            for i in range(slots if missed >> j & 1 else 0):
                if not missed >> i & 1:
                    credit[start + _pair(slots, i, j)] = credit[start + _pair(slots, i, lowest)]
                elif i < j:
                    credit[start + _pair(slots, i, j)] = both_lose


@inlined
def _pair(slots: int, i: int, j: int) -> int:
    """The place of two slots' term at a leaf. The last one's pairs with earlier ones adjoin."""
    last = max(i, j)
    return slots + (last * (last - 1) >> 1) + min(i, j)


@inlined
def _add_at_bits(credit: Array, start: int, bits: Any, amount: float) -> None:
    while bits:
        credit[u64(start + lowest_bit(bits))] += amount
        bits &= bits - 1


@inlined
def _add_taken(total: Array, source: Array, places: Array, step: int, factor: float) -> None:
    """Four loads come before any store, so that the additions can share one instruction."""
    stride = u64(step)
    for quad in range(len(total) // 4):
        k0, k1, k2, k3 = u64(4 * quad), u64(4 * quad + 1), u64(4 * quad + 2), u64(4 * quad + 3)
        total[k0], total[k1], total[k2], total[k3] = (
            total[k0] + factor * source[stride * places[k0]],
            total[k1] + factor * source[stride * places[k1]],
            total[k2] + factor * source[stride * places[k2]],
            total[k3] + factor * source[stride * places[k3]],
        )
    for k in range(u64(len(total) // 4 * 4), u64(len(total))):
        total[k] += factor * source[stride * places[k]]


@inlined
def _clear(line: Array) -> None:
    """Assigning to a slice takes far longer to compile."""
    for k in range(len(line)):
        line[k] = 0


@inlined
def _length(lines: Array, line: int) -> int:
    """Zeros are padding, which comes last."""
    length = lines.shape[1]
    while length and not lines[line, u64(length - 1)]:
        length -= 1
    return int(length)


@compiled
def _keys(admitted: Array, key_lines: Array, run: int, lanes: Array, keys: Array) -> int:
    """Fill in each row's key for a run, and count its bits.

    `admitted [lines, words]` has a bit for each row, and `key_lines [runs, bits]` picks its lines.
    Sixteen of them are transposed at a time, by swapping ever smaller blocks of bits.
    """
    bits, words = _length(key_lines, run), admitted.shape[1]
    transposed = lanes.reshape(-1).view(u16)
    _clear(keys)
    for first in range(0, bits, LANES):
        for lane in range(LANES):
            line = key_lines[run, first + lane]
            for word in range(words):
                lanes[lane, word] = admitted[line, word]
        half, mask = LANES // 2, u64(0x00FF00FF00FF00FF)
        while half:
            for lane in range(LANES):
                upper, lower = lanes[lane], lanes[lane | half]
                for word in range(0 if lane & half else words):
                    swapped = ((upper[word] >> u64(half)) ^ lower[word]) & mask
                    lower[word] ^= swapped
                    upper[word] ^= swapped << u64(half)
            half //= 2
            mask ^= mask << u64(half)
        for r in range(len(keys)):
            keys[r] |= u32(u32(transposed[r]) << u32(first & 31))
    return bits


@inlined
def _missed(keys: Array, masks: Array, wanted: Array, leaf: int, patterns: Array) -> int:
    """Fill in the leaf's pattern for each of the first keys of its run, and count its slots."""
    slots = _length(masks, leaf)
    _clear(patterns)
    for slot in range(slots):
        mask, passed, bit = masks[leaf, slot], wanted[leaf, slot], u32(1 << slot)
        for k in range(len(patterns)):
            patterns[k] |= u32(0) if u32(keys[k] & mask) == passed else bit
    return slots


@compiled
def _tally(
    keys: Array, bits: int, counts: Array, distinct: Array, sums: Array, places: Array, table: Array
) -> int:
    """List and count the `distinct` keys, with the `sums [parts, ...]` of their `counts`."""
    # A short key is its own place, which spares the hashing.
    is_short = 1 << bits <= min(sums.shape[1], 4 * len(keys))
    size = 1 << bits if is_short else _factorize(keys, places, distinct, table)
    chosen = keys if is_short else places
    for part in range(len(counts)):
        _clear(sums[part, :size])
        for r in range(len(keys)):
            sums[part, chosen[r]] += counts[part, r]
    if not is_short:
        return size
    found = 0
    for key in range(size):
        distinct[u64(found)] = key
        found += sums[0, key] > 0
    for part in range(len(counts)):
        for k in range(found):
            sums[part, k] = sums[part, distinct[k]]
    return found


@compiled
def _hash_table(keys: int) -> Array:
    size = 4
    while size < 4 * keys:
        size *= 2
    return np.zeros(size, u32)


@inlined
def _factorize(keys: Array, places: Array, distinct: Array, table: Array) -> int:
    """List and count the `distinct` keys, with each key's place. `table` is left empty."""
    last, shift = u32(len(table) - 1), u32(KEY_BITS - lowest_bit(len(table)))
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
