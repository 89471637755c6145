"""Exact values of trees against a background of any size, which is counted once (as in Woodelf).

A leaf has a *slot* for each player on its path. To the leaf, a row is only the *pattern* of the
slots whose conditions it misses. So the background is counted by leaf and pattern, and each row's
pattern then meets those counts.

Neighbouring leaves share most conditions. So a *run* of them reads the rows once, as *keys* with a
bit for each condition, and its leaves see only the distinct keys.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import BLOCK_CELLS, block_size, blocks_of, retry_on_oom
from xai_torch.devices import to_device
from xai_torch.models.leaves import Leaves
from xai_torch.shapley.backgrounds import Sample
from xai_torch.shapley.leaf_games import Terms

Array = NDArray[Any]
_MOST_SLOTS, _MOST_COUNTS, _MOST_LEAVES_BY_ROWS = 32, 2**24, 2**34
# A run's key has so many bits, or so many more than its first leaf needs. A longer key saves
# passes over the rows, but tells more rows apart.
_KEY_BITS = 12, 4
# The most bits that say, at one time, which sides admit which rows.
_ADMITTED_BITS = 2**29
# Up to so many rows look their patterns up one by one, in a memo of at most so many numbers.
_FEW_ROWS, _MEMO_CELLS = 32, 2**22
_MEMO_LOCK = threading.Lock()
# Each thread's piece of work has sums of its own, which are added up after about so many seconds.
_ROUND_SECONDS = 1.0


class _Runs(NamedTuple):
    """The leaves in slots and runs. All lines are padded with zeros.

    Attributes:
        sides, slot: `[leaves, width]` each leaf's sides, by player, and the slot of each.
        players: `[leaves, width]` of each slot.
        firsts: `[runs + 1]` each run's first leaf.
        key_sides: `[runs, bits]` the side behind each bit of a run's key.
        masks, wanted: `[leaves, width]` a slot is passed if `key & mask == wanted`.
    """

    sides: Array
    slot: Array
    players: Array
    firsts: Array
    key_sides: Array
    masks: Array
    wanted: Array

    @classmethod
    def of(cls, leaves: Leaves, player_of: Array) -> "_Runs":
        from xai_torch.shapley.pattern_kernels import KEY_BITS, find_runs

        sides, feature, opposite = devices.arrays(
            leaves.sides.cpu(), leaves.feature.cpu(), leaves.opposite.cpu()
        )
        player = player_of[feature]
        player[0] = player_of.max() + 1
        owners, sides = np.divmod(np.sort(player[sides] * len(feature) + sides), len(feature))
        slot = np.zeros_like(sides)
        slot[:, 1:] = (owners[:, 1:] != owners[:, :-1]).cumsum(1)
        players = np.zeros(sides.shape, np.uint32)
        np.put_along_axis(players, slot, owners * (sides > 0), 1)

        firsts = np.zeros(len(sides) + 1, np.int64)
        key_sides = np.zeros((len(sides), KEY_BITS), np.int64)
        masks, wanted = np.zeros((2, *sides.shape), np.uint32)
        count = find_runs(sides, slot, opposite, *_KEY_BITS, firsts, key_sides, masks, wanted)
        key_sides = key_sides[:count].copy()
        return cls(sides, slot, players, firsts[: count + 1], key_sides, masks, wanted)

    @property
    def slots(self) -> Array:
        """`[leaves]` how many each has."""
        return np.asarray(np.count_nonzero(self.masks, 1))

    def blocks(self, rows: int) -> Iterator[slice]:
        """Of runs, such that their sides' bits for so many rows fit in memory."""
        most = block_size(rows, _ADMITTED_BITS)
        is_small = self.key_sides.max() < most
        size = len(self.key_sides) if is_small else block_size(self.key_sides.shape[1] // 2, most)
        return blocks_of(len(self.key_sides), size)


class _Memo(NamedTuple):
    """The credit of each pattern that a single row has had, so that later ones only look it up.

    Attributes:
        cells: The credits, in the order in which they came. Common ones then lie close together.
            The first cells are scratch space, for a row's patterns that have no room.
        places: For each leaf and pattern its first cell, or 0. Entry 0 has the first free cell.
        leaves: `[leaves, 4]` the leaf, its numbers of sides and slots, and its first entry in
            `places` or 0. They are in order of size, which makes the loops predictable.
        sides, slot, players: As in `_Runs`, but end to end in that order.
    """

    cells: Array
    places: Array
    leaves: Array
    sides: Array
    slot: Array
    players: Array

    @classmethod
    def of(cls, runs: _Runs, parts: int) -> "_Memo":
        widths, slots = np.count_nonzero(runs.sides, 1), runs.slots
        order = np.lexsort((widths, slots))
        widths, slots = widths[order], slots[order]
        sizes = 2**slots * ((2**slots).cumsum() <= _MEMO_CELLS)
        firsts = (1 + sizes.cumsum() - sizes) * (sizes > 0)
        places = np.zeros(1 + sizes.sum(), np.uint32)
        places[0] = scratch = 1 + parts * slots.sum()
        is_side, is_slot = runs.sides[order] > 0, runs.masks[order] > 0
        return cls(
            np.zeros(scratch + min(_MEMO_CELLS, parts * slots @ sizes)),
            places,
            np.column_stack([order, widths, slots, firsts]).astype(np.uint32),
            runs.sides[order][is_side].astype(np.uint32),
            runs.slot[order][is_side].astype(np.uint8),
            runs.players[order][is_slot],
        )


@dataclass(frozen=True)
class LeafPatterns:
    """The background's patterns at each leaf, end to end. They are counted and kept on the host.

    Attributes:
        starts: `[leaves + 1]` where each leaf's begin.
        patterns: `[entries]` with a bit for each slot that is missed.
        sums: `[entries, parts]` of `Sample.mean_and_deviations`, over the rows with the pattern.
    """

    leaves: Leaves
    runs: _Runs
    starts: Array
    patterns: Array
    sums: Array

    @classmethod
    def counted(cls, leaves: Leaves, player_of: Array, sample: Sample) -> "LeafPatterns | None":
        """Of a simple sample or a whole table. None if that takes too much time or memory."""
        (count, width), size = leaves.sides.shape, len(sample)
        if width > _MOST_SLOTS or count * size > _MOST_LEAVES_BY_ROWS:
            return None
        runs, columns = _Runs.of(leaves, player_of), _columns(sample.rows.cpu())
        groups = sample.groups.cpu().numpy()
        flags = np.ones((1 + groups.shape[1], size), np.uint32)
        flags[1:] = groups.T > 0
        room, pieces = _MOST_COUNTS // len(flags), []
        for block in runs.blocks(size):
            admitted = _admitted(leaves, columns, runs.key_sides[block])
            found = _count(runs, block, admitted, flags, room)
            room -= sum(len(patterns) for _, patterns, _ in found)
            if not found or room < 0:
                return None
            pieces += found
        lengths, patterns, counts = map(np.concatenate, zip(*pieces, strict=True))
        sums = counts / size
        sums[:, 1:] = sums[:, 1:] * groups.max(0) - sums[:, :1] * groups.mean(0)
        return cls(leaves, runs, np.append(0, lengths.cumsum()), patterns, sums)

    @cached_property
    def reached(self) -> Tensor:
        """`[leaves]` the share of the background that reaches each."""
        entries = np.flatnonzero(self.patterns == 0)
        shares = np.zeros(len(self.starts) - 1)
        shares[np.searchsorted(self.starts, entries, "right") - 1] = self.sums[entries, 0]
        return to_device(shares, self.leaves.node)

    def values(self, payoff: Tensor, rows: Tensor, terms: Terms) -> Tensor:
        """`[rows, parts, terms]` from each leaf's `payoff`."""
        if not devices.is_host(rows.device):
            return retry_on_oom(partial(self._on_tensors, rows, payoff, terms), rows.device)
        if len(rows) <= _FEW_ROWS and not terms.stride:
            return self._looked_up(rows, payoff, terms)
        return self._by_runs(rows, payoff, terms)

    @cached_property
    def _most_patterns(self) -> int:
        return int(np.diff(self.starts).max())

    @cached_property
    def _memo(self) -> _Memo:
        return _Memo.of(self.runs, self.sums.shape[1])

    def _looked_up(self, rows: Tensor, payoff: Tensor, terms: Terms) -> Tensor:
        from xai_torch.shapley.pattern_kernels import look_up

        values = np.zeros((len(rows), self.sums.shape[1], len(terms)))
        admitted, by_leaf, shares = devices.arrays(self.leaves.admit(rows), payoff, terms.shares)
        counts = self.starts, self.patterns, self.sums
        with _MEMO_LOCK:
            look_up(values, admitted, *self._memo, by_leaf, *counts, shares, self._most_patterns)
        return torch.from_numpy(values)

    def _by_runs(self, rows: Tensor, payoff: Tensor, terms: Terms) -> Tensor:
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.pattern_kernels import meet_patterns

        runs, parts = self.runs, self.sums.shape[1]
        by_leaf, shares = devices.arrays(payoff, terms.shares)
        is_chosen = np.logical_or.reduceat(by_leaf != 0, runs.firsts[:-1])
        chosen = np.flatnonzero(is_chosen)
        tables = _admitted(self.leaves, _columns(rows), runs.key_sides * is_chosen[:, None])
        tables += runs.firsts, runs.masks, runs.wanted, runs.players, by_leaf
        tables += self.starts, self.patterns, self.sums, shares
        total = np.zeros((len(terms), parts, len(rows)))
        pieces: dict[int, Array] = {}

        # By runs, not by rows, since rows share their work at a leaf.
        def work(block: Array, part: slice) -> None:
            sums = pieces[part.start] = np.zeros(total.shape) if part.start else total
            meet_patterns(sums, block[part], terms.stride, self._most_patterns, *tables)

        crossed = np.diff(self.starts) @ np.minimum(np.diff(self.starts), len(rows))
        handed = len(rows) * terms.at_a_leaf(runs.masks.shape[1]) * parts
        nanoseconds = handed + parts * float(crossed) / len(runs.key_sides)
        for block in blocks_of(len(chosen), max(1, int(_ROUND_SECONDS * 1e9 / nanoseconds))):
            shared_out(partial(work, chosen[block]), len(chosen[block]), nanoseconds)
            for start in sorted(pieces)[1:]:
                total += pieces.pop(start)
        return torch.from_numpy(total).permute(2, 1, 0)

    @cached_property
    def _tensors(self) -> list[Tensor]:
        runs = self.runs
        leaf_of = np.repeat(np.arange(len(runs.sides)), np.diff(self.starts))
        whole = [runs.sides, runs.slot, runs.players, leaf_of, self.patterns]
        arrays = [*(array.astype(np.int64) for array in whole), self.sums]
        return [to_device(array, self.leaves.node) for array in arrays]

    def _on_tensors(self, rows: Tensor, payoff: Tensor, terms: Terms, factor: int) -> Tensor:
        sides, slot, players, leaf_of, patterns, sums = self._tensors
        width, parts = sides.shape[1], sums.shape[1]
        entries = payoff[leaf_of].nonzero()[:, 0]
        misses, slots = ~self.leaves.admit(rows).T, torch.arange(width, device=rows.device)
        bits = to_device(1 << np.arange(width), rows)
        values = rows.new_zeros(len(terms), len(rows), parts)
        size = block_size((3 + parts) * len(rows) * terms.at_a_leaf(width), factor * BLOCK_CELLS)
        for block in blocks_of(len(entries), size):
            entry = entries[block]
            leaf = leaf_of[entry]
            # `[entries, rows, slots]` the players that lead to the leaf only if present, or absent.
            gains = (patterns[entry, None] & bits != 0)[:, None].expand(-1, len(rows), -1)
            loses = misses[sides[leaf]].mT.double() @ (slot[leaf, :, None] == slots).double() > 0
            weights = sums[entry] * payoff[leaf, None]
            credit = terms.credit(gains, loses).mT[..., None] * weights[:, None, None]
            values.index_add_(0, terms.numbers(players[leaf]).flatten(), credit.flatten(0, 1))
        return values.permute(1, 2, 0)


def _count(
    runs: _Runs, block: slice, admitted: tuple[Array, ...], flags: Array, room: int
) -> list[tuple[Array, Array, Array]]:
    """In pieces, each leaf's number of patterns, those, and their counts. Empty on overflow."""
    from xai_torch.kernels import shared_out
    from xai_torch.shapley.pattern_kernels import count_patterns

    (bits, key_lines), (parts, rows) = admitted, flags.shape
    most = np.minimum(2**runs.slots, rows)
    pieces: dict[int, tuple[Array, Array, Array]] = {}
    overflow = threading.Event()

    def work(part: slice) -> None:
        firsts = runs.firsts[block.start :][part.start : part.stop + 1]
        left = room - sum(len(patterns) for _, patterns, _ in list(pieces.values()))
        size = max(0, min(left, most[firsts[0] : firsts[-1]].sum()))
        ends = np.empty(firsts[-1] - firsts[0], np.int64)
        patterns, sums = np.empty(size, np.uint32), np.empty((size, parts), np.uint32)
        tables = bits, key_lines[part], firsts, runs.masks, runs.wanted, flags
        if not overflow.is_set() and count_patterns(*tables, ends, patterns, sums):
            pieces[part.start] = np.diff(ends, prepend=0), patterns[: ends[-1]], sums[: ends[-1]]
        else:
            overflow.set()

    shared_out(work, len(key_lines), (1 + parts) * rows)
    return [] if overflow.is_set() else [pieces[start] for start in sorted(pieces)]


def _columns(rows: Tensor) -> Array:
    """`[features, 64, words]` the rows, in the order that transposing their bits restores."""
    from xai_torch.shapley.pattern_kernels import LANES

    words = -(-len(rows) // 64)
    order = np.arange(64 * words).reshape(LANES, words, -1).transpose(2, 0, 1).reshape(64, words)
    return rows.detach().numpy().T.take(order, 1, mode="clip")


def _admitted(leaves: Leaves, columns: Array, key_sides: Array) -> tuple[Array, ...]:
    """`[lines, words]` a bit for each row that a side admits, and `key_sides` as such lines."""
    from xai_torch.kernels import shared_out
    from xai_torch.shapley.pattern_kernels import admit_bits

    is_used = np.bincount(key_sides.ravel(), minlength=len(leaves.feature)) > 0
    is_used[0] = True
    boxes = [array[is_used] for array in leaves.side_arrays]
    bits = np.zeros((is_used.sum(), columns.shape[2]), np.uint64)

    def work(part: slice) -> None:
        admit_bits(bits[part], columns, *(array[part] for array in boxes))

    shared_out(work, len(bits), columns[0].size / 4)
    # Side 0 is padding, which sets no bit of a key.
    bits[0] = 0
    return bits, (is_used.cumsum() - 1)[key_sides]
