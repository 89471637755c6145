"""Can a point of a region meet an output constraint? For trees, and for additive models."""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.feature_box import FeatureBox, Region, above
from xai_torch.distributions.draws import to_device
from xai_torch.models.dense import Additive
from xai_torch.models.leaves import Leaves
from xai_torch.models.trees import TreeEnsemble
from xai_torch.verification.decision import Link, OutputConstraint

MAX_LEAVES = 300_000
_GAIN_BITS = 40
_EXACT_BITS = 20
# Float32 steps may move a sum by about this share of its terms.
_ROUNDING = 1e-6
_Floats = NDArray[np.float64]


class Verdict(NamedTuple):
    """A verifier's answer for one output constraint in one region.

    Attributes:
        region: A part with one outcome that may meet the constraint. None if none is known.
        is_sure: Whether that part certainly does, or without one, that nothing does.
    """

    region: Region | None
    is_sure: bool
    nodes: int = 1


class Verifier(Protocol):
    """`is_worst` if a verdict's region is the one point that comes nearest to the constraint."""

    features: list[int]
    link: Link
    is_worst: bool

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict: ...


class TreeVerifier:
    """Branch and bound, in which regions and leaves are sets of cells, and gains are integers.

    A number's cells lie between its thresholds, and a category's are its levels and then any
    other. The missing value is last. A set is a Python integer here, and words in the search.
    """

    is_worst = False

    def __init__(self, core: TreeEnsemble, leaves: Leaves) -> None:
        from xai_torch.verification import branching  # numba takes a second to import

        self.link: Link = core.link
        self.features: list[int] = leaves.feature[1:].unique().tolist()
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
        self._gains = lru_cache(64)(self._gains_of)
        tree = leaves.tree.cpu().numpy()
        feature = leaves.feature.cpu().numpy()
        bits = [b"\xff" * self._bytes[0], *map(self._words_of, feature[1:], leaves.boxes[1:])]
        starts = np.cumsum([0, *map(len, bits[:-1])]) // 8
        indices = np.array(self._starts) // 8, tree, leaves.sides.cpu().numpy(), feature, starts
        self._boxes = branching.Boxes._make(
            [*(index.astype(np.uint32) for index in indices), _array(b"".join(bits))]
        )
        self._values = core.value[leaves.node].cpu().numpy()
        self._base = core.base.cpu().numpy()
        first_outputs = core.first_output.cpu().numpy()[tree, None]
        self._outputs = first_outputs + np.arange(self._values.shape[1])

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict:
        leaves, gains, scale, doubt = self._gains(constraint.direction)
        needed = constraint.limit - self._base @ constraint.direction
        limit = float(np.clip(needed, -(2.0**50) / scale, 2.0**50 / scale)) * scale
        target = math.ceil(limit) if constraint.ties else math.floor(limit) + 1
        target -= int(_is_rounded(self._base, scale).any())
        whole = _array(b"".join(map(self._words, range(len(region)), region)))
        status, nodes, excess = self._branching.search(
            self._boxes, whole, leaves, gains, target, budget
        )
        if status != self._branching.FOUND:
            return Verdict(None, status == self._branching.NONE, nodes)
        found, starts = whole.tobytes(), self._starts
        boxes = (
            self._narrowed(j, box, found[starts[j] : starts[j + 1]]) for j, box in enumerate(region)
        )
        return Verdict(tuple(boxes), excess > doubt, nodes)

    def _gains_of(
        self, direction: tuple[float, ...]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], float, int]:
        """The leaves that matter in order, all gains, their scale, and what may be rounding.

        Gains are rounded up, by one more where the model's sum may round. So no solution is
        missed, and an exact tie of votes is none.
        """
        tree = self._boxes.tree
        parts = self._values * np.array(direction)[self._outputs]
        largest = np.zeros(tree[-1] + 1)
        np.maximum.at(largest, tree, np.abs(parts).sum(1))
        total = largest.sum() + np.abs(self._base * direction).sum()
        scale = 2.0 ** (_GAIN_BITS - math.frexp(total)[1])
        gains = np.ceil(parts.sum(1) * scale).astype(np.int64) + _is_rounded(parts, scale).any(1)
        order = np.lexsort((-gains, tree))
        return order[largest[tree[order]] > 0], gains, scale, 3 * len(largest) + 3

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


def _array(words: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(bytearray(words), "<u8")


def _is_rounded(values: _Floats, scale: float) -> NDArray[np.bool_]:
    return np.asarray(values * (scale / 2**_EXACT_BITS) % 1 != 0)


class AdditiveVerifier:
    """Each feature takes the value at which its term is worst."""

    is_worst = True

    def __init__(self, model: Additive) -> None:
        self.model = model
        self.features = model.features
        self.link = model.link
        self.worst = lru_cache(2**16)(self._worst)
        self._bias = model.bias.cpu().numpy()
        self._candidates = lru_cache(2**14)(self._candidates_of)

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict:
        boxes = list(region)
        total, size = float(self._bias @ constraint.direction), 0.0
        for j in self.features:
            boxes[j], _, term = self.worst(j, region[j], constraint.direction)
            total += term
            size += abs(term)
        excess, doubt = total - constraint.limit, _ROUNDING * size
        return Verdict(None, True) if excess < -doubt else Verdict(tuple(boxes), excess > doubt)

    def _worst(
        self, j: int, box: FeatureBox, direction: tuple[float, ...]
    ) -> tuple[FeatureBox, float, float]:
        """The value with the greatest term, as a box and as a code, and that term."""
        points, terms, middles = self._candidates(j, box)
        gains = terms @ direction
        if pieces := len(middles):
            # A parabola through the ends and the middle of a piece may peak inside it.
            low, high = points[:pieces], points[1 : pieces + 1]
            left, right = gains[:pieces], gains[1 : pieces + 1]
            bend = left - 2 * (middles @ direction) + right
            with np.errstate(all="ignore"):
                place = np.where(bend < 0, (left - right) / (4 * bend) + 0.5, 0.0)
            peaks = (low + place * (high - low))[(place > 0) & (place < 1)]
            if len(peaks):
                peaks = np.concatenate([np.floor(peaks), np.ceil(peaks)]) if box.whole else peaks
                points = np.append(points, peaks)
                gains = np.append(gains, self._terms(j, peaks) @ direction)
        best = gains.argmax()
        code = float(points[best])
        if math.isnan(code):
            return FeatureBox(missing=True), code, gains[best]
        worst = FeatureBox.of_codes([int(code)]) if box.levels else FeatureBox(code, code)
        return worst, code, gains[best]

    def _candidates_of(self, j: int, box: FeatureBox) -> tuple[_Floats, _Floats, _Floats]:
        """Values, their terms, and the terms midway between the numbers among them."""
        ends = [box.low, box.high, *self.model.kinks[j]] if box.has_numbers else []
        numbers = np.clip(np.array(ends), box.low, box.high)
        numbers = np.unique([np.floor(numbers), np.ceil(numbers)] if box.whole else numbers)
        points = np.array([*numbers, *box.codes, *([np.nan] if box.missing else [])])
        terms = self._terms(j, np.append(points, numbers[:-1] / 2 + numbers[1:] / 2))
        return points, terms[: len(points)], terms[len(points) :]

    def _terms(self, j: int, points: _Floats) -> _Floats:
        return self.model.term(j, to_device(points, self.model.bias)).cpu().numpy()
