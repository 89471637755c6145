"""States questions about trees in the cells and the integers of the branch and bound."""

import math
from bisect import bisect_left
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.blocks import block_size
from xai_torch.data.feature_box import FeatureBox, Region, above
from xai_torch.devices import HOST, arrays
from xai_torch.models.leaves import Leaves
from xai_torch.models.trees import TreeEnsemble
from xai_torch.verification.decision import Link, OutputConstraint, Verdict

if TYPE_CHECKING:
    from xai_torch.verification.branching import Gains, Searches

_GAIN_BITS = 40
_EXACT_BITS = 20
# No sum comes near this, and the search can still multiply it by a share.
_FARTHEST_TARGET = 2.0**44
_CACHED_GAINS = 2**24
_Floats = NDArray[np.float64]
_Integers = NDArray[np.int64]
_Words = NDArray[np.uint64]
# The bits below each place in a word.
_BELOW = np.array([2**place - 1 for place in range(65)], np.uint64)
_ONLY = np.zeros(1, np.int64)


class _Direction(NamedTuple):
    """The gains of one direction, and how a sum of outputs becomes a sum of them.

    Attributes:
        start: The part that the ensemble's base has.
        step, remainder: Any sum of gains is the `remainder` and a multiple of the `step`.
    """

    gains: "Gains"
    scale: float
    start: float
    is_start_rounded: bool
    step: int
    remainder: int


class TreeVerifier:
    """Branch and bound, in which regions and leaves are sets of cells, and gains are integers.

    A number's cells lie between its thresholds, and a category's are its levels and then any
    other. The missing value is last. A set is a Python integer here, and words in the search.

    Attributes:
        doubt: An excess over a target that may be rounding.
    """

    # Whether a verdict's region is the one point that comes nearest to the constraint.
    is_worst = False

    def __init__(self, core: TreeEnsemble, leaves: Leaves) -> None:
        from xai_torch.verification import branching  # numba takes a second to import

        self.link: Link = core.link
        self.features: list[int] = leaves.feature[1:].unique().tolist()
        self.doubt = 3 * len(core.roots) + 3
        self._branching = branching
        self._level_counts = core.level_counts.tolist()
        self._thresholds = leaves.thresholds(len(self._level_counts))
        self._missing_cell = [
            (count or len(cuts)) + 1
            for count, cuts in zip(self._level_counts, self._thresholds, strict=True)
        ]
        self._bytes = [8 * ((cell + 1) // 64 + 1) for cell in self._missing_cell]
        self._starts = np.cumsum([0, *self._bytes]).tolist()
        self._words = lru_cache(2**14)(self._words_of)
        self._narrowed = lru_cache(2**14)(self._narrow)
        self._direction = lru_cache(block_size(len(leaves.tree), _CACHED_GAINS))(self._direction_of)
        parts = leaves.feature, leaves.tree, leaves.sides, leaves.step_side
        feature, tree, sides, step_side = (part.cpu().numpy().astype(np.uint32) for part in parts)
        forks, step_leaf = arrays(leaves.forks.to(HOST), leaves.step_leaf.to(HOST))
        # Side 0 is as long as a region, so that no offset is negative.
        bits = [b"\xff" * self._starts[-1], *map(self._words_of, feature[1:], leaves.boxes[1:])]
        words = (np.array(self._starts) // 8).astype(np.uint32)
        offset = (np.cumsum([0, *map(len, bits[:-1])]) // 8 - words[feature]).astype(np.uint32)
        self.boxes = branching.Boxes(
            words, feature, offset, _array(b"".join(bits)), tree, sides, forks, step_side, step_leaf
        )
        self._roots = np.flatnonzero(~np.isin(np.arange(len(forks)), forks)).astype(np.uint32)
        self._values = core.value[leaves.node].cpu().numpy()
        self._base = core.base.cpu().numpy()
        first_outputs = core.first_output.cpu().numpy()[tree, None]
        self._outputs = first_outputs + np.arange(self._values.shape[1])

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict:
        searches = self.searches(self.words(region)[None], np.array([budget]))
        self.search(searches, constraint.direction, _ONLY, np.array([self.target(constraint)]))
        verdict, nodes = int(searches.verdicts[0]), budget - int(searches.left[0])
        if verdict != self._branching.FOUND:
            return Verdict(None, verdict == self._branching.NONE, nodes)
        found, starts = searches.regions.tobytes(), self._starts
        boxes = (
            self._narrowed(j, box, found[starts[j] : starts[j + 1]]) for j, box in enumerate(region)
        )
        return Verdict(tuple(boxes), int(searches.excess[0]) > self.doubt, nodes)

    def words(self, region: Region) -> _Words:
        return _array(b"".join(map(self._words, range(len(region)), region)))

    def lines(self, points: _Floats, j: int, low: _Floats, high: _Floats) -> _Words:
        """`[n, words]` each point, with its number `j` anywhere from `low` to `high`."""
        regions = np.zeros((len(points), self.boxes.words[-1]), np.uint64)
        for k, codes in enumerate(points.T):
            word, place = np.divmod(self._cells(k, codes), 64)
            regions[np.arange(len(points)), word] = _BELOW[place] + np.uint64(1)
        words = np.arange(*self.boxes.words[j : j + 2].tolist())
        first = (self._cells(j, low)[:, None] - 64 * words).clip(0, 64)
        end = (self._cells(j, high)[:, None] + 1 - 64 * words).clip(0, 64)
        regions[:, words] = _BELOW[end] & ~_BELOW[first]
        return regions

    def searches(self, regions: _Words, budgets: _Integers) -> "Searches":
        points = np.zeros((len(regions), len(self._bytes)), np.uint32)
        verdicts = np.full(len(regions), self._branching.NONE)
        return self._branching.Searches(regions, budgets, verdicts, points, np.zeros_like(budgets))

    def search(
        self,
        searches: "Searches",
        direction: tuple[float, ...],
        tests: _Integers,
        targets: _Integers,
    ) -> None:
        gains = self._direction(direction).gains
        self._branching.search(self.boxes, gains, searches, tests, targets)

    def target(self, constraint: OutputConstraint) -> int:
        """The least sum of gains that may meet a constraint."""
        _, scale, start, is_rounded, step, remainder = self._direction(constraint.direction)
        limit = min(max((constraint.limit - start) * scale, -_FARTHEST_TARGET), _FARTHEST_TARGET)
        target = (math.ceil(limit) if constraint.ties else math.floor(limit) + 1) - is_rounded
        # Where trees vote, a part of a vote that must be lost costs the whole vote.
        return target + (remainder - target) % step

    @cached_property
    def cell_ends(self) -> _Floats:
        """`[2, cells]` each cell's least and greatest code, which are NaN for a missing value."""
        ends = np.full((2, 8 * self._starts[-1]), np.nan)
        for j, (count, cuts) in enumerate(zip(self._level_counts, self._thresholds, strict=True)):
            cells = ends[:, 8 * self._starts[j] :][:, : self._missing_cell[j]]
            cells[0] = range(count + 1) if count else [-math.inf, *map(above, cuts)]
            cells[1] = [*(range(count) if count else cuts), math.inf]
        return ends

    def _cells(self, j: int, codes: _Floats) -> _Integers:
        count = self._level_counts[j]
        cells = np.fmin(codes, count) if count else np.searchsorted(self._thresholds[j], codes)
        cells = np.where(np.isnan(codes), self._missing_cell[j], cells)
        return 8 * int(self._starts[j]) + cells.astype(np.int64)

    def _direction_of(self, direction: tuple[float, ...]) -> _Direction:
        """Gains are rounded up, by one more where the model's sum may round.

        So no solution is missed, and an exact tie of votes is none.
        """
        tree = self.boxes.tree
        firsts = np.searchsorted(tree, np.arange(len(self._roots)))
        parts = self._values * np.array(direction)[self._outputs]
        largest = np.maximum.reduceat(np.abs(parts).sum(1), firsts)
        total = largest.sum() + np.abs(self._base * direction).sum()
        scale = 2.0 ** (_GAIN_BITS - math.frexp(total)[1])
        gain = np.ceil(parts.sum(1) * scale).astype(np.int64) + _is_rounded(parts, scale).any(1)
        order = np.lexsort((-gain, tree)).astype(np.uint32)
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        return _Direction(
            self._branching.Gains(gain, self._roots[largest > 0], order, rank),
            scale,
            float(self._base @ direction),
            bool(_is_rounded(self._base, scale).any()),
            max(1, int(np.gcd.reduce(gain - gain[firsts][tree]))),
            int(gain[firsts].sum()),
        )

    def _words_of(self, j: int, box: FeatureBox) -> bytes:
        cuts = self._thresholds[j]
        other = 1 << self._level_counts[j]
        cells: int = box.levels % other | (other if box.levels >= other else 0)
        cells |= box.missing << self._missing_cell[j]
        if box.has_numbers:
            cells |= (2 << bisect_left(cuts, box.high)) - (1 << bisect_left(cuts, box.low))
        if box.whole:
            for cell in range(1, len(cuts)):
                if math.floor(cuts[cell - 1]) == math.floor(cuts[cell]):
                    cells &= ~(1 << cell)
        return cells.to_bytes(self._bytes[j], "little")

    def _narrow(self, j: int, box: FeatureBox, words: bytes) -> FeatureBox:
        if words == self._words(j, box):
            return box
        missing, cells = divmod(int.from_bytes(words, "little"), 1 << self._missing_cell[j])
        if not (cells and box.has_numbers):
            # The cell for any other level stands for all later codes.
            others = -(cells >> self._level_counts[j]) << self._level_counts[j]
            return FeatureBox(missing=bool(missing), levels=box.levels & (cells | others))
        ends = [-math.inf, *self._thresholds[j], math.inf]
        first, last = (cells & -cells).bit_length(), cells.bit_length()
        return box.between(above(ends[first - 1]), ends[last])._replace(missing=bool(missing))


def _array(words: bytes) -> _Words:
    return np.frombuffer(bytearray(words), "<u8")


def _is_rounded(values: _Floats, scale: float) -> NDArray[np.bool_]:
    return np.asarray(values * (scale / 2**_EXACT_BITS) % 1 != 0)
