"""Trees as a `Solver`: regions and leaves become sets of cells, and gains become integers."""

import math
from bisect import bisect_left
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from xai_torch.models.leaves import Leaves
from xai_torch.models.trees import TreeEnsemble
from xai_torch.rules.conditions import Condition
from xai_torch.rules.regions import Region
from xai_torch.verification.cases import Attempt
from xai_torch.verification.goal import Link, Threat

MAX_LEAVES = 300_000
_GAIN_BITS, _EXACT_BITS = 40, 20


def thresholds_of(leaves: Leaves, features: int) -> list[list[float]]:
    feature, ends = (
        leaves.feature.cpu().numpy(),
        np.stack([leaves.low.cpu().numpy(), leaves.high.cpu().numpy()]),
    )
    cuts = [np.unique(ends[:, feature == j]) for j in range(features)]
    return [own[np.isfinite(own)].tolist() for own in cuts]


class Ensemble:
    """A number's cells lie between its thresholds, and a category's are its levels and then any other. A gap is last.

    Sets of cells are Python integers here, and words in the search.
    """

    is_worst = False

    def __init__(self, core: TreeEnsemble, leaves: Leaves) -> None:
        from xai_torch.verification import branching  # numba takes a second to import

        self.link: Link = core.link
        self._branching, self._level_counts = branching, core.level_counts.tolist()
        self.thresholds = thresholds_of(leaves, len(self._level_counts))
        self.features: list[int] = leaves.feature[1:].unique().tolist()
        self._gap_cell = [
            (count or len(cuts)) + 1
            for count, cuts in zip(self._level_counts, self.thresholds, strict=True)
        ]
        self._bytes = [8 * ((cell + 1) // 64 + 1) for cell in self._gap_cell]
        self._starts = np.cumsum([0, *self._bytes]).tolist()
        self._words, self._narrowed = (
            lru_cache(2**14)(self._words_of),
            lru_cache(2**14)(self._narrow),
        )
        self._gains = lru_cache(64)(self._gains_of)
        bits = self._side_words(leaves)
        tree, sides, feature = (
            part.cpu().numpy() for part in (leaves.tree, leaves.sides, leaves.feature)
        )
        starts = np.cumsum([0, *map(len, bits[:-1])]) // 8
        indices = (np.array(self._starts) // 8, tree, sides, feature, starts)
        self._boxes = branching.Boxes._make(
            [*(own.astype(np.uint32) for own in indices), _array(b"".join(bits))]
        )
        self._values, self._base = core.value[leaves.node].cpu().numpy(), core.base.cpu().numpy()
        self._outputs = core.first_output.cpu().numpy()[tree, None] + np.arange(
            self._values.shape[1]
        )

    def attempt(self, region: Region, threat: Threat, budget: int) -> Attempt:
        leaves, gains, scale, doubt = self._gains(threat.direction)
        limit = (
            float(
                np.clip(
                    threat.limit - self._base @ threat.direction,
                    -(2.0**50) / scale,
                    2.0**50 / scale,
                )
            )
            * scale
        )
        target = (math.ceil(limit) if threat.ties else math.floor(limit) + 1) - int(
            _is_rounded(self._base, scale).any()
        )
        whole = _array(b"".join(map(self._words, range(len(region)), region)))
        verdict, nodes, excess = self._branching.search(
            self._boxes, whole, leaves, gains, target, budget
        )
        if verdict != self._branching.FOUND:
            return Attempt(None, verdict == self._branching.NONE, nodes)
        found, starts = whole.tobytes(), self._starts
        parts = (
            self._narrowed(j, own, found[starts[j] : starts[j + 1]]) for j, own in enumerate(region)
        )
        return Attempt(tuple(parts), excess > doubt, nodes)

    def _gains_of(
        self, direction: tuple[float, ...]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], float, int]:
        """The leaves that matter in the search's order, all gains, their scale, and the excess that may be rounding.

        Gains are rounded up, by one more where the model's own sum may round. So no solution is missed, and an exact
        tie of votes is none.
        """
        tree = self._boxes.tree
        parts = self._values * np.array(direction)[self._outputs]
        largest = np.zeros(tree[-1] + 1)
        np.maximum.at(largest, tree, np.abs(parts).sum(1))
        scale = 2.0 ** (
            _GAIN_BITS - math.frexp(largest.sum() + np.abs(self._base * direction).sum())[1]
        )
        gains = np.ceil(parts.sum(1) * scale).astype(np.int64) + _is_rounded(parts, scale).any(1)
        order = np.lexsort((-gains, tree))
        return order[largest[tree[order]] > 0], gains, scale, 3 * len(largest) + 3

    def _side_words(self, leaves: Leaves) -> list[bytes]:
        levels = np.packbits(leaves.admits_level.cpu().numpy(), 1, "little")
        columns = zip(
            *(
                part.tolist()
                for part in (leaves.feature, leaves.low, leaves.high, leaves.admits_gap)
            ),
            strict=True,
        )
        words = [b"\xff" * self._bytes[0]]
        for side, (j, low, high, gap) in enumerate(columns):
            if side:
                is_category = self._level_counts[j] > 0
                cells = (
                    int.from_bytes(levels[side], "little")
                    if is_category
                    else self._span(j, _next(low), high)
                )
                words.append((cells | gap << self._gap_cell[j]).to_bytes(self._bytes[j], "little"))
        return words

    def _span(self, j: int, low: float, high: float) -> int:
        cuts = self.thresholds[j]
        return (2 << bisect_left(cuts, high)) - (1 << bisect_left(cuts, low)) if low <= high else 0

    def _words_of(self, j: int, own: Condition) -> bytes:
        cells, cuts = (
            self._span(j, own.low, own.high) | own.gap << self._gap_cell[j],
            self.thresholds[j],
        )
        for code in own.levels:
            cells |= 1 << min(code, self._level_counts[j])
        if own.whole:
            cells &= ~sum(
                1 << c
                for c in range(1, len(cuts))
                if math.floor(cuts[c - 1]) == math.floor(cuts[c])
            )
        return cells.to_bytes(self._bytes[j], "little")

    def _narrow(self, j: int, own: Condition, words: bytes) -> Condition:
        if words == self._words(j, own):
            return own
        gap, cells = divmod(int.from_bytes(words, "little"), 1 << self._gap_cell[j])
        levels = frozenset(
            code for code in own.levels if cells >> min(code, self._level_counts[j]) & 1
        )
        if not (cells and own.has_numbers):
            return Condition(gap=bool(gap), levels=levels)
        ends = [-math.inf, *self.thresholds[j], math.inf]
        return own.between(
            _next(ends[(cells & -cells).bit_length() - 1]), ends[cells.bit_length()]
        )._replace(gap=bool(gap))


def _next(number: float) -> float:
    return math.nextafter(number, math.inf)


def _array(words: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(bytearray(words), "<u8")


def _is_rounded(values: NDArray[np.float64], scale: float) -> NDArray[np.bool_]:
    return np.asarray(values * (scale / 2**_EXACT_BITS) % 1 != 0)
