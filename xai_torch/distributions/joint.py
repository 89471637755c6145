"""`"joint"`: a distribution that is learned from the data, for any mix of numbers and categories.

It is a mixture. Random trees cut the data's rows into *parts*, within which the columns hardly
depend on each other, as in adversarial random forests (Watson et al., arXiv 2205.09435). Present
values weigh the parts by Bayes' rule. The absent ones then come together from one real row of a
part, so they keep every tie among themselves, and are values that occur.
"""

from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr, xlogy
from torch import Tensor
from torch.nn.functional import embedding_bag

from xai_torch.blocks import block_size, in_blocks
from xai_torch.data.feature_box import Regions
from xai_torch.data.schema import Schema
from xai_torch.distributions.base import Background, Distribution
from xai_torch.distributions.draws import sample_positions, stream, stream_from, to_device
from xai_torch.errors import InputError

Array = NDArray[Any]

JOINT = "joint"
_MOST_ROWS, _MOST_FEATURES = 20_000, 2000
_NUMBER_BINS, _NUMBER_LINES, _MOST_LEVELS = 96, 2**16, 256
# Each mask weighs every part, and the table of likelihoods has a cell for each part and bin.
_MOST_PARTS, _TABLE_CELLS = 4096, 2**24
_FEWEST_TREES, _MOST_TREES = 6, 16
_SMALLEST_PART, _DEEPEST = 5, 100
# The splits that may be tried in all, times the columns. It keeps a wide table to seconds.
_WORK = 2**20
# A split is chosen on so many rows, among so many cuts of each column and so many in all.
_SPLIT_ROWS, _CUTS, _CANDIDATES = 256, 3, 48
_SCREENING_ROWS = 2048
# In nats: by how much a split must beat the best one among shuffled columns.
_PENALTY = 2.0
# The least share of a part's likelihood that is the whole column's, so that no row is impossible.
_LEAST_SHRINKAGE = 1e-3
# A part this much lighter than the heaviest is never drawn from.
_NEGLIGIBLE = 1e-4
# So many rows must be expected to contradict a column that only seems to determine another.
_EVIDENCE = 20
# Copies of a row are evidence only for a column whose values have so many rows on average.
_ROWS_A_LEVEL = 10


class SavedJoint(str):
    """`"joint"` with the `Joint.fitted` of a bundle, so that nothing is learned again."""

    fitted: Tensor


def is_joint(given: Any) -> bool:
    """Whether an argument names the learned distribution."""
    return isinstance(given, str) and given == JOINT


def learned(given: Any, schema: Schema, rows: Tensor, seed: int) -> Any:
    """The distribution of the possible `rows` if `given` names it, and else `given`."""
    if not is_joint(given):
        return given
    return Joint(schema, rows, seed, given.fitted if isinstance(given, SavedJoint) else None)


class _Determiner(NamedTuple):
    """A feature's sorted `values`, a row that has each, and the features that it determines."""

    feature: int
    values: Tensor
    examples: Tensor
    determined: Tensor


class Joint(Distribution):
    """Absent features from real rows that are likely, given the present ones.

    A number beyond the data counts as the outermost. An unseen level says nothing about the rest.

    Attributes:
        rows: `[m, d]` those that are drawn from.
        fitted: `[1 + trees, m]` their positions in the data, then their part in each tree.
    """

    description = "values from real rows that are likely given the rest (the learned joint)"

    def __init__(self, schema: Schema, data: Tensor, seed: int, fitted: Tensor | None) -> None:
        if not len(data):
            raise InputError('"joint" is learned from `data`, which has no rows.')
        if data.shape[1] > _MOST_FEATURES:
            raise InputError(
                f'"joint" learns a table of up to {_MOST_FEATURES:,} columns, and an input here '
                f"has {data.shape[1]:,} elements. Leave it out, so that absent regions come from "
                'one real input, or pass a `baseline` such as "blur" or "mean".'
            )
        random = stream(seed, "joint")
        if fitted is None:
            positions = np.sort(sample_positions(len(data), _MOST_ROWS, random))
        else:
            positions = fitted[0].cpu().numpy()
        self.rows = data[to_device(positions, data)].detach().double()
        cells = _filled(self.rows).cpu().numpy()
        is_discrete = np.array([feature.is_discrete for feature in schema.features])
        edges = _bin_edges(cells, is_discrete)
        self._edges, self._is_discrete = to_device(edges, data), to_device(is_discrete, data)
        # Each feature has a line of the table for each bin, for missing, and for any other value.
        sizes = np.isfinite(edges).sum(1)
        self._sizes = to_device(sizes, data)
        self._starts = [0, *np.cumsum(sizes + 2).tolist()]
        self._first_lines = to_device(np.array(self._starts[:-1]), data)
        bins = self._bins(self.rows).cpu().numpy()

        if fitted is None:
            most = min(_MOST_PARTS, _TABLE_CELLS // self._starts[-1])
            related = _related(bins, is_discrete, random)
            parts = _forest(bins[:, related], is_discrete[related], most, random)
        else:
            parts = fitted[1:].cpu().numpy().astype(np.int64)
        self.fitted = torch.from_numpy(np.vstack([positions, parts]).astype(np.int32))
        counts = np.bincount(parts.ravel())
        self._parts, self._counts = to_device(parts, data), to_device(counts, data)
        self._members = to_device(parts.ravel().argsort(kind="stable") % len(cells), data)
        self._first_members = to_device(counts.cumsum() - counts, data)
        tables = [
            _log_likelihoods(bins[:, j], int(sizes[j]), not is_discrete[j], parts)
            for j in range(len(sizes))
        ]
        self._table = to_device(np.concatenate(tables), data)
        self._determiners = _determiners(cells, self.rows)

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        uniforms = to_device(stream_from(generator).random((len(x), 1)), x)
        return self._drawn(uniforms, x.flatten(1), mask.flatten(1)).reshape(x.shape)

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Background:
        # One draw in each of `count` strata, in no order. A count of hits then varies less than a
        # binomial one (Hoeffding, 1956), so the bounds of Monte Carlo tests still hold.
        uniforms = (random.permutation(count) + random.random(count)) / count
        return partial(self._drawn, torch.from_numpy(uniforms[None]).to(device))

    def implied(self, rows: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """`[..., d]` rows and masks, with the features that a present one determines filled in."""
        for feature, values, examples, determined in self._determiners:
            cells = _filled(rows[..., feature]).contiguous()
            places = torch.searchsorted(values, cells).clamp(max=len(values) - 1)
            applies = present[..., feature] & (values[places] == cells)
            follows = applies[..., None] & determined & ~present
            rows = torch.where(follows, self.rows[examples[places]], rows)
            present = present | follows
        return rows, present

    def chances(self, rows: Tensor, present: Tensor) -> Tensor:
        """`[u, m]` the probability that each of `self.rows` is drawn, for `implied` rows."""
        weights = self._weights(self._scores(rows, present))
        each = weights / weights.sum(1, keepdim=True) / self._counts
        chances = each[:, self._parts[0]]
        for tree in range(1, len(self._parts)):
            chances += each[:, self._parts[tree]]
        return chances

    def within(
        self, rows: Tensor, kept: Tensor, ranges: Regions, spare: Tensor, uniforms: Tensor
    ) -> Tensor:
        """`[u, draws, d]` whole inputs, given that the kept features lie in ranges.

        Args:
            rows, kept: `[u, d]` a row in each one's ranges, and which features are kept.
            spare: `[u, draws, d]` values in the ranges, for where a drawn row's lies outside.
            uniforms: `[draws]`.
        """
        scores = self._table.new_zeros(len(kept), len(self._counts), dtype=torch.float64)
        is_point = kept.clone()
        for j in kept.any(0).nonzero()[:, 0].tolist():
            likelihoods = self._table[self._starts[j] : self._starts[j + 1] - 1].double().exp()
            touched = self._bins_within(ranges, j)
            masses = touched.double() @ likelihoods
            scores += torch.where(kept[:, j, None] & (masses > 0), masses.log(), 0.0)
            is_point[:, j] &= touched.sum(1) <= 1
        # A range of one value says all that the value does.
        rows, known = self.implied(rows, is_point)
        scores += self._scores(rows, known & ~kept)
        drawn = self._picked(self._weights(scores), uniforms[None])
        owners = torch.arange(len(kept), device=kept.device).repeat_interleave(len(uniforms))
        is_inside = ranges[owners].hold_each(drawn.flatten(0, 1)).reshape(drawn.shape)
        present = kept[:, None].expand_as(drawn)
        return self.implied(torch.where(present & ~is_inside, spare, drawn), present)[0]

    def _drawn(self, uniforms: Tensor, rows: Tensor, present: Tensor) -> Tensor:
        """`[u, draws, d]` from `[u, draws]` uniform numbers, or one line of them for all."""
        rows, present = self.implied(rows.detach().double(), present)
        uniforms = uniforms.expand(len(rows), -1)

        def of_block(block: slice) -> Tensor:
            weights = self._weights(self._scores(rows[block], present[block]))
            return self._picked(weights, uniforms[block])

        drawn = in_blocks(of_block, len(rows), block_size(16 * len(self._counts)))
        return torch.where(present[:, None], rows[:, None], drawn) if self._determiners else drawn

    def _scores(self, rows: Tensor, present: Tensor) -> Tensor:
        """`[u, parts]` the log-likelihood of the present values."""
        lines = self._first_lines + torch.where(present, self._bins(rows), self._sizes + 1)
        return embedding_bag(lines, self._table, mode="sum").double()

    def _weights(self, scores: Tensor) -> Tensor:
        ratios = (scores - scores.amax(1, keepdim=True)).clamp_(min=-30).exp_()
        return ratios.masked_fill_(ratios < _NEGLIGIBLE, 0.0).mul_(self._counts)

    def _picked(self, weights: Tensor, uniforms: Tensor) -> Tensor:
        """Each uniform number finds a part, and what is left of it a row of that part."""
        running = weights.cumsum(1)
        places = uniforms * running[:, -1:]
        parts = torch.searchsorted(running, places, right=True).clamp(max=weights.shape[1] - 1)
        rest = (running.gather(1, parts) - places) / weights.gather(1, parts)
        counts = self._counts[parts]
        offsets = ((1 - rest.nan_to_num(1.0)).clamp(min=0) * counts).long().minimum(counts - 1)
        return self.rows[self._members[self._first_members[parts] + offsets]]

    def _bins(self, rows: Tensor) -> Tensor:
        """`[u, d]`. A feature's own bins are followed by missing, and then by any other value."""
        cells = rows.nan_to_num(0.0).T.contiguous()
        places = torch.searchsorted(self._edges, cells)
        is_listed = self._edges.gather(1, places) == cells
        numbers = places.T.minimum(self._sizes - 1)
        levels = torch.where(is_listed.T, places.T, self._sizes + 1)
        bins = torch.where(self._is_discrete | (self._sizes == 0), levels, numbers)
        return torch.where(rows.isnan(), self._sizes, bins)

    def _bins_within(self, ranges: Regions, j: int) -> Tensor:
        """`[u, bins + 1]` those of a feature that each range touches, and the missing value."""
        edges = self._edges[j, : self._starts[j + 1] - self._starts[j] - 2]
        feature = ranges.schema.features[j]
        low, high = (end[:, None] for end in ranges.ends(j))
        if feature.levels is not None:
            touched = ranges.codes(j)[:, edges.long()]
        elif feature.seen_only:
            touched = (low <= edges) & (edges <= high)
        else:
            ends = torch.searchsorted(edges, torch.cat([low, high], 1)).clamp(max=len(edges) - 1)
            numbers = torch.arange(len(edges), device=edges.device)
            touched = (ends[:, :1] <= numbers) & (numbers <= ends[:, 1:]) & (low <= high)
        return torch.cat([touched, ranges.missing[:, j, None]], 1)


def _filled(cells: Tensor) -> Tensor:
    """A missing value as +inf, which no value can be, so that it sorts and equals itself."""
    return cells.nan_to_num(torch.inf)


def _bin_edges(cells: Array, is_discrete: Array) -> Array:
    """`[d, any]` each column's commonest levels, or its bins' upper ends. Padded with +inf."""
    edges = np.full((cells.shape[1], 1 + max(_NUMBER_BINS, _MOST_LEVELS)), np.inf)
    # Fewer bins leave a very wide table room for enough parts.
    most = min(_NUMBER_BINS, _NUMBER_LINES // cells.shape[1])
    for j, column in enumerate(cells.T):
        values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        if is_discrete[j]:
            ends = np.sort(values[np.argsort(-counts, kind="stable")[:_MOST_LEVELS]])
        else:
            ends = np.append(values[:-1] / 2 + values[1:] / 2, values[-1:])
            if len(values) > most:
                # Narrower in the tails. A frequent value's middle rank is far from all others'.
                ranks = (counts.cumsum() - counts / 2) / counts.sum()
                bins = np.floor(most * np.arccos(1 - 2 * ranks) / np.pi)
                ends = ends[np.append(bins[1:] != bins[:-1], True)]
        edges[j, : len(ends)] = ends
    return edges


def _cuts(sample: Array, is_discrete: Array, random: np.random.Generator) -> tuple[Array, ...]:
    """`[cuts, d]` bins near the quartiles, whether each stands alone, and the rows' sides."""
    ranks = (np.arange(_CUTS) + 0.5 + random.random(_CUTS)) / (_CUTS + 1)
    ordered = np.sort(sample, 0)
    cuts = ordered[(ranks * len(sample)).astype(int)]
    # A cut at the greatest value parts it from the others.
    is_level = is_discrete | (cuts == ordered[-1])
    return cuts, is_level, np.where(is_level, sample[:, None] == cuts, sample[:, None] <= cuts)


def _related(bins: Array, is_discrete: Array, random: np.random.Generator) -> Array:
    """The columns to split. In a wide table, the unrelated ones would drown the others."""
    sample = bins[sample_positions(len(bins), _SCREENING_ROWS, random)]
    n, d = sample.shape
    sides = _cuts(sample, is_discrete, random)[2].astype(np.float32)
    sides = (sides - sides.mean(0)) / np.maximum(sides.std(0), 1e-6)
    # The largest correlation of two columns' sides, as nats.
    strengths = np.zeros((d, d), np.float32)
    for one, other in combinations_with_replacement(range(_CUTS), 2):
        strengths = np.maximum(strengths, np.square(sides[:, one].T @ sides[:, other]) / (2 * n))
    np.fill_diagonal(strengths, 0)
    best = np.maximum(strengths.max(0), strengths.max(1))
    count = max(_CANDIDATES // _CUTS, int((best > 2 * np.log(_CUTS * d)).sum()))
    return np.sort(np.argsort(-best, kind="stable")[:count])


def _forest(bins: Array, is_discrete: Array, most: int, random: np.random.Generator) -> Array:
    """`[trees, m]` each row's part in each tree. There are at most `most` parts in all."""
    # A part has about twice the least number of rows, so that about `_FEWEST_TREES` trees fit.
    splits = _WORK // bins.shape[1]
    smallest = max(_SMALLEST_PART, len(bins) * _FEWEST_TREES // (2 * min(most, splits // 2)))
    trees: list[Array] = []
    count = 0
    for _ in range(min(_MOST_TREES, splits * smallest // len(bins))):
        parts, _ = _grown(bins, np.arange(len(bins)), is_discrete, smallest, _DEEPEST, random)
        if trees and count + len(parts) > most:
            break
        numbers = np.empty(len(bins), np.int64)
        sizes = [len(part) for part in parts]
        numbers[np.concatenate(parts)] = count + np.repeat(np.arange(len(parts)), sizes)
        trees.append(numbers)
        count += len(parts)
    return np.stack(trees)


def _grown(
    bins: Array,
    rows: Array,
    is_discrete: Array,
    smallest: int,
    depth: int,
    random: np.random.Generator,
) -> tuple[list[Array], float]:
    """The parts of some rows, and the dependence that they remove, beyond chance.

    A split that gains nothing stays if those below it do, as two columns may decide a third only
    together.
    """
    if len(rows) < 2 * smallest or not depth:
        return [rows], 0.0
    sample = bins[rows[sample_positions(len(rows), _SPLIT_ROWS, random)]]
    cuts, is_level, sides = _cuts(sample, is_discrete, random)
    sizes = sides.sum(0).ravel()
    lesser = np.minimum(sizes, len(sample) - sizes) * len(rows) / len(sample)
    candidates = random.permutation(np.flatnonzero(lesser >= smallest))[:_CANDIDATES]
    if not len(candidates):
        return [rows], 0.0
    real, by_chance = _dependence(sides, candidates, random)
    cut, j = divmod(int(candidates[real.argmax()]), bins.shape[1])
    column = bins[rows, j]
    is_left = column == cuts[cut, j] if is_level[cut, j] else column <= cuts[cut, j]
    parts, gain = [], float(real.max() - by_chance.max()) - _PENALTY
    for half in (rows[is_left], rows[~is_left]):
        below, gain_below = _grown(bins, half, is_discrete, smallest, depth - 1, random)
        parts += below
        gain += gain_below
    return (parts, gain) if gain > 0 else ([rows], 0.0)


def _dependence(sides: Array, candidates: Array, random: np.random.Generator) -> Array:
    """`[2, candidates]` in nats, what each cut says about the other columns; and if it is shuffled.

    Args:
        sides: `[rows, cuts, d]` on which side of each cut each row lies.
    """
    n, _, d = sides.shape
    flat = sides.reshape(n, -1).astype(np.float32)
    chosen = flat[:, candidates].T
    both = (np.stack([chosen, chosen[:, random.permutation(n)]]) @ flat).astype(np.intp)
    right = sides.sum(0).ravel()
    left = right[candidates, None]
    terms = xlogy(np.arange(n + 1), np.arange(n + 1))
    joint = terms[both] + terms[left - both] + terms[right - both] + terms[n - left - right + both]
    information = joint - (terms[left] + terms[n - left]) - (terms[right] + terms[n - right])
    by_column = information.reshape(2, len(candidates), -1, d).max(2) + terms[n]
    by_column[:, np.arange(len(candidates)), candidates % d] = 0
    # About one nat is chance, which many unrelated columns would add up to more than a real tie.
    return np.asarray(np.maximum(by_column - 1, 0).sum(2))


def _log_likelihoods(bins: Array, size: int, is_number: bool, parts: Array) -> Array:
    """`[size + 2, parts]` of one column's bins, with 0 for the last, which is any other value.

    A part's distribution blends its own histogram, the whole column's, and for a number a bell
    over its ranks. The blend is that which best predicts each row from the others of its part.
    """
    width, total = size + 2, int(parts.max()) + 1
    counts = np.bincount((parts * width + bins).ravel(), minlength=total * width)
    counts = counts.reshape(total, width)
    members = counts.sum(1, keepdims=True)
    overall = np.bincount(bins, minlength=width) / len(bins)
    laws = [np.broadcast_to(overall, counts.shape), counts / members]
    if is_number and size > 2:
        laws.append(_bells(counts, overall, size))
    occupied = counts.nonzero()
    seen = counts[occupied]
    held_out = np.stack([law[occupied] for law in laws])
    held_out[1] = (seen - 1) / np.maximum(members[occupied[0], 0] - 1, 1)
    shares = np.full(len(laws), 1 / len(laws))
    for _ in range(30):
        shares *= held_out @ (seen / (shares @ held_out)) / seen.sum()
    shares[0] = max(shares[0], _LEAST_SHRINKAGE)
    blend = sum(share * law for share, law in zip(shares, laws, strict=True))
    # A bin that no row is in favours no part.
    logs = np.log(np.where(overall > 0, blend, 1.0))
    logs[:, -1] = 0
    # Multiples of a power of two add up exactly, so no batch or device changes a weight.
    return np.asarray(np.round(logs.T * 256) / 256, np.float32, order="C")


def _bells(counts: Array, overall: Array, size: int) -> Array:
    """Like `counts`: each part's normal distribution over the ranks, and its share of missing."""
    ends = np.append(0, overall[:size].cumsum())
    middles, numbers = (ends[1:] + ends[:-1]) / 2, counts[:, :size]
    present = np.maximum(numbers.sum(1, keepdims=True), 1)
    mean = numbers @ middles[:, None] / present
    # Within its bin, a row's rank is spread evenly.
    squares = numbers @ (middles**2 + np.diff(ends) ** 2 / 12)[:, None] / present
    variance = np.maximum(squares - mean**2, 1e-12) * (1 + 2 / present)
    masses = np.diff(ndtr((ends - mean) / np.sqrt(variance)))
    shares = counts / counts.sum(1, keepdims=True)
    shares[:, :size] = masses / masses.sum(1, keepdims=True) * (1 - shares[:, size, None])
    return np.asarray(shares)


def _determiners(cells: Array, like: Tensor) -> list[_Determiner]:
    """The columns that decide others in every row, as a level decides its code.

    Parts alone would keep such a tie only for values that are common enough to fill one.
    """
    columns = [
        np.unique(column, return_index=True, return_inverse=True, return_counts=True)
        for column in cells.T
    ]
    # The chance that two rows differ in each column.
    variety = np.array([1 - np.square(counts / len(cells)).sum() for *_, counts in columns])
    distinct_rows = len(np.unique(cells, axis=0))
    found = []
    for j, (values, examples, codes, _) in enumerate(columns):
        count = len(cells) if len(values) * _ROWS_A_LEVEL <= len(cells) else distinct_rows
        others = np.flatnonzero((count - len(values)) * variety >= _EVIDENCE)
        others = others[others != j]
        repeats = np.flatnonzero(examples[codes] != np.arange(len(cells)))
        # A few rows rule out most columns.
        for rows in (repeats[:32], repeats):
            agree = cells[np.ix_(rows, others)] == cells[np.ix_(examples[codes[rows]], others)]
            others = others[agree.all(0)]
        if len(others):
            arrays = values, examples, np.isin(np.arange(len(columns)), others)
            found.append(_Determiner(j, *(to_device(array, like) for array in arrays)))
    return found
