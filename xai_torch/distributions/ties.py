"""The ties between columns that the parts of the learned joint leave out.

A tree has only so many parts. A rare value fills none of them, and unrelated groups of columns
compete for the rest. So what each value says about each other column in the data is compared with
what it says through the parts. Where they differ, rows that share the value are drawn from.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import gammaln
from torch import Tensor
from torch.nn.functional import embedding, pad

from xai_torch.devices import to_device

Array = NDArray[Any]

# A number with more bins than the first is cut into as many cells as the second.
_MOST_NUMBERS, _NUMBER_CELLS = 64, 16
# The pairs of columns that are compared. It keeps a wide table to seconds.
_PAIRS = 2**13
# For how many rows the parts' answer counts, if it is far from the truth and if it is near.
_PRIOR_ROWS = (2, 16, 128)
# In nats. Chance gives so much evidence to at most one comparison in 3,000.
_EVIDENCE = 8.0
# So many rows must be expected to contradict a column that only seems to determine another. For a
# single value it is the evidence, in nats.
_CONTRADICTIONS = 20
# Copies of a row are evidence only for a column whose values have so many rows on average.
_ROWS_A_LEVEL = 10
# The most present values that drawn rows must share.
_MOST_SHARED = 4
# A mean over `n` rows costs each absent feature this many nats over `n`. Only so many features
# count, or a wide table would outweigh any one tie.
_COST, _MOST_ABSENT = 0.25, 32
# Weights leave about so many rows at the least, as they are flattened where they would not.
_FEWEST_ROWS = 4


class Wanted(NamedTuple):
    """The present values that drawn rows should share, the most telling first.

    Attributes:
        gains, features: `[u, few]` the nats that each adds on the absent ones, and whose it is.
        rows: Gives `[units, bytes]` a bit for each row that shares one feature's value with a unit.
    """

    gains: Tensor
    features: Tensor
    rows: Callable[[Tensor, Tensor], Tensor]

    @classmethod
    def of(cls, gains: Tensor, rows: Callable[[Tensor, Tensor], Tensor]) -> "Wanted":
        gains, features = gains.sort(dim=1, descending=True, stable=True)
        return cls(gains[:, :_MOST_SHARED], features[:, :_MOST_SHARED], rows)


class Ties:
    """Which rows share the values that say more than the parts know.

    Values are compared by *cell*: a level, the missing value, or a few neighbouring bins.

    Args:
        bins, parts: `[m, d]` and `[trees, m]`, of each row.
        tables: Each column's `[bins + 2, parts]` log-likelihoods. Joined, they number the *lines*.
    """

    def __init__(
        self, bins: Array, is_discrete: Array, tables: list[Array], parts: Array, like: Tensor
    ) -> None:
        cells = [
            _cells_of_bins(bins[:, j], len(table) - 2, is_discrete[j])
            for j, table in enumerate(tables)
        ]
        of_row = np.stack([of_bin[bins[:, j]] for j, of_bin in enumerate(cells)])
        strengths, ties = _missed(of_row.T, cells, tables, parts)
        # The first tie stands for none.
        bits = [np.packbits(np.ones((1, len(bins)), bool), 1)]
        for column, of_cell in zip(of_row, ties, strict=True):
            bits.append(np.packbits(column == np.flatnonzero(of_cell)[:, None], 1))
        self._bits = to_device(np.concatenate(bits), like)
        self._strengths = to_device(strengths, like).float()
        of_line = [of_cell[of_bin] for of_cell, of_bin in zip(ties, cells, strict=True)]
        self._tie_of_line = to_device(np.concatenate(of_line), like)
        self._ties = self._tie_of_line.split([len(of_bin) for of_bin in cells])
        self._cells = [to_device(of_bin, like) for of_bin in cells]
        self._of_row = to_device(of_row.astype(np.int16), like)
        flags = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1)
        self._flags = to_device(flags, like).float()

    def of_values(self, lines: Tensor, present: Tensor) -> Wanted:
        """From `[u, d]` each value's line."""
        ties = self._tie_of_line[lines]
        gains = ((~present).float() @ self._strengths.T).gather(1, ties) * present
        return Wanted.of(gains, lambda units, j: self._bits.index_select(0, ties[units, j]))

    def of_ranges(self, touched: dict[int, Tensor], present: Tensor) -> Wanted:
        """From `[u, bins + 2]` those that each feature's range touches. Any of them will do."""
        missed = (~present).float() @ self._strengths.T
        gains = missed.new_zeros(present.shape)
        cells = present.new_zeros(*present.shape, int(self._of_row.max()) + 3)
        for j, inside in touched.items():
            gains[:, j] = (missed[:, self._ties[j]] * inside).amax(1) * present[:, j]
            counts = missed.new_zeros(cells[:, j].shape)
            cells[:, j] = counts.index_add(1, self._cells[j], inside.float()) > 0

        def rows(units: Tensor, j: Tensor) -> Tensor:
            flags = cells[units, j].gather(1, self._of_row[j].long())
            flags = pad(flags, (0, -flags.shape[1] % 8)).unflatten(1, (-1, 8))
            powers = torch.pow(2, torch.arange(7, -1, -1, device=flags.device))
            return torch.sum(flags * powers, 2).byte()

        return Wanted.of(gains, rows)

    def shared(self, wanted: Wanted, present: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
        """`[u, m]` 1 for the rows to draw from, and `[u, d]` the features that they share.

        Each value narrows the rows down, if it tells more than is lost by having fewer.

        Args:
            left: `[u]` the share of the rows that the other present values leave, in effect.
        """
        m, ones = self._of_row.shape[1], self._flags.sum(1)
        absent, known = (~present).sum(1).clamp(max=_MOST_ABSENT), present.sum(1)

        def noise(count: Tensor, units: Tensor) -> Tensor:
            effective = (count * left[units]).maximum(count.clamp(max=_FEWEST_ROWS))
            return _COST * absent[units] / effective

        bits = self._bits[0].repeat(len(present), 1)
        counts, is_shared = torch.full_like(left, m), torch.zeros_like(present)
        for gains, features in zip(wanted.gains.T, wanted.features.T, strict=True):
            units = gains.nonzero()[:, 0]
            if not len(units):
                break
            fewer = bits.index_select(0, units) & wanted.rows(units, features[units])
            count = ones.index_select(0, fewer.flatten().int()).view(fewer.shape).sum(1).double()
            # A tie of under one nat counts for less where other present values may repeat it.
            worth = gains[units] * gains[units].maximum(1 / known[units].square()).clamp(max=1)
            pays = (count > 0) & (worth > noise(count, units) - noise(counts[units], units))
            units = units[pays]
            bits[units], counts[units] = fewer[pays], count[pays]
            is_shared[units, features[units]] = True
        return embedding(bits.int(), self._flags).flatten(1)[:, :m], is_shared


def _cells_of_bins(bins: Array, size: int, is_discrete: bool) -> Array:
    """`[size + 2]` the cell of each of a column's bins, of missing, and of any other value."""
    cells = np.arange(size)
    if not is_discrete and size > _MOST_NUMBERS:
        steps = rank_steps(np.bincount(bins, minlength=size)[:size], _NUMBER_CELLS)
        cells = np.unique(steps, return_inverse=True)[1]
    return np.append(cells, cells.max(initial=-1) + np.array([1, 2]))


def rank_steps(counts: Array, most: int) -> Array:
    """Which of `most` steps each sorted value is in, from how many rows have it."""
    # Narrower in the tails. A frequent value's middle rank is far from all others'.
    ranks = (counts.cumsum() - counts / 2) / counts.sum()
    return np.asarray(np.floor(most * np.arccos(1 - 2 * ranks) / np.pi))


def _missed(
    of_row: Array, cells: list[Array], tables: list[Array], parts: Array
) -> tuple[Array, list[Array]]:
    """What a cell says about each other column, beyond what it says through the parts.

    Args:
        of_row, cells: `[m, d]` each row's cells, and for each column those of its bins.

    Returns:
        `[1 + ties, d]` in nats a row, with zeros first; and for each column, its cells' ties.
    """
    d, count = len(cells), tables[0].shape[1]
    widths = np.array([of_bin[-1] + 1 for of_bin in cells])
    starts, total = widths.cumsum() - widths, int(widths.sum())
    in_parts = np.hstack([_table(parts, of_row[:, j], count, widths[j]) for j in range(d)])
    in_parts, places = in_parts.astype(np.float32), of_row + starts

    strengths, lines = [np.zeros((1, d))], np.zeros(total, np.int64)
    # Parts miss most about levels and missing values, so those come first in a wide table.
    is_plain = [len(cells[j]) > widths[j] and of_row[:, j].max() < widths[j] - 2 for j in range(d)]
    for j in np.sort(np.argsort(is_plain, kind="stable")[: _PAIRS // d]):
        first_bins = np.searchsorted(cells[j], np.arange(widths[j] - 1))
        likelihoods = np.add.reduceat(np.exp(tables[j][:-1]), first_bins)
        seen = _table(of_row[:, j, None], places, widths[j], total)[:-1]
        found = _strengths(seen, likelihoods @ in_parts, starts)
        found[:, j] = 0
        tied = np.flatnonzero(found.any(1))
        lines[starts[j] + tied] = sum(map(len, strengths)) + np.arange(len(tied))
        strengths.append(found[tied])
    return np.concatenate(strengths), np.split(lines, starts[1:])


def _table(first: Array, second: Array, height: int, width: int) -> Array:
    """`[height, width]` how often each pair occurs."""
    pairs = (first * width + second).ravel()
    return np.bincount(pairs, minlength=height * width).reshape(height, width)


def _strengths(seen: Array, expected: Array, starts: Array) -> Array:
    """`[cells, d]` the log Bayes factor of a Dirichlet around the parts' answer, for each row.

    Args:
        seen, expected: `[cells, all cells]` counts in the data, and masses through the parts.
        starts: `[d]` each column's first cell.
    """
    rows = np.add.reduceat(seen, starts, 1)
    own, other = seen.nonzero()
    column, counts = np.searchsorted(starts, other, "right") - 1, seen[own, other]
    shares = expected[own, other] / np.add.reduceat(expected, starts, 1, float)[own, column]
    evidence = np.full(rows.shape, -np.inf)
    for prior in _PRIOR_ROWS:
        terms = gammaln(counts + prior * shares) - gammaln(prior * shares) - counts * np.log(shares)
        sums = np.bincount(own * len(starts) + column, terms, rows.size).reshape(rows.shape)
        evidence = np.maximum(evidence, sums - gammaln(rows + prior) + gammaln(prior))
    # Levels with few rows each may show a tie only together.
    together = (evidence - np.log(len(_PRIOR_ROWS)) * (rows > 1)).sum(0)
    # Once a pair of columns is known to be tied, less is asked of its other cells.
    is_tied = (evidence > _EVIDENCE).any(0) | (together > _EVIDENCE)
    is_real = is_tied & (evidence > 0)
    # Multiples of a power of two add up exactly, so no batch or device changes a sum.
    return np.asarray(np.round(is_real * evidence / np.maximum(rows, 1) * 256) / 256)


class Determiner(NamedTuple):
    """A feature's sorted `values`, a row that has each, and `[values, d]` what each decides."""

    feature: int
    values: Tensor
    examples: Tensor
    determined: Tensor


def determiners(cells: Array, like: Tensor) -> list[Determiner]:
    """The values that decide other columns in every row, as a level decides its code.

    Parts alone would keep such a tie only for values that are common enough to fill one.
    """
    columns = [
        np.unique(column, return_index=True, return_inverse=True, return_counts=True)
        for column in cells.T
    ]
    # The chance that two rows differ in each column.
    variety = np.array([1 - np.square(counts / len(cells)).sum() for *_, counts in columns])
    _, distinct = np.unique(cells, axis=0, return_index=True)
    found, tries = [], _PAIRS // len(columns)
    for j, (values, examples, codes, _) in enumerate(columns):
        count = len(cells) if len(values) * _ROWS_A_LEVEL <= len(cells) else len(distinct)
        others = np.flatnonzero((count - len(values)) * variety >= _CONTRADICTIONS)
        others = others[others != j]
        repeats = np.flatnonzero(examples[codes] != np.arange(len(cells)))
        # A few rows rule out most columns.
        for rows in (repeats[:32], repeats):
            agree = cells[np.ix_(rows, others)] == cells[np.ix_(examples[codes[rows]], others)]
            others = others[agree.all(0)]
        determined = np.zeros((len(values), len(columns)), bool)
        determined[:, others] = True
        counts = np.bincount(codes[distinct], minlength=len(values))
        common = np.flatnonzero(counts >= _ROWS_A_LEVEL)
        if len(common) and tries:
            # One value may do so alone, as a holiday is never a working day.
            tries -= 1
            for k, (_, _, other, rows_with) in enumerate(columns):
                first = other[examples]
                exceptions = np.bincount(codes, other != first[codes])[common]
                surprise = -counts[common] * np.log(rows_with[first[common]] / len(cells))
                determined[common, k] |= (exceptions == 0) & (surprise >= _CONTRADICTIONS)
            determined[:, j] = False
        telling = determined.any(1)
        if telling.any():
            arrays = values[telling], examples[telling], determined[telling]
            found.append(Determiner(j, *(to_device(array, like) for array in arrays)))
    return found
