"""The other values that a row's players are set to, one player at a time."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.task import Task
from xai_torch.data.feature_box import FeatureBox, above, differs
from xai_torch.data.features import Feature
from xai_torch.data.infinities import INFINITY
from xai_torch.devices import to_device
from xai_torch.distributions.base import Background
from xai_torch.distributions.draws import stratified_positions, stream
from xai_torch.models.cost import affordable_calls
from xai_torch.rules.conditions import describe, describe_exactly, value_text

Numbers = NDArray[np.float64]
_BINS = 12
# Narrower toward the ends, where a model's thresholds are often passed by few rows.
_QUANTILES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
_ATOM_SHARE = 0.05
# In interquartile ranges: how far a tail may pull the mean, and how wide the range may be.
_MAX_PULL, _MAX_RANGE = 0.25, 20
# How far a printed cut may lie from the midpoint, as a share of the two values' distance.
_LEEWAY = 0.01
_ALTERNATIVE_DEPTH = 3
_TIED = 1e-12
_MOST_COMPARED = 128
# Samples of a group or a distribution. A model of images or sequences costs more a call.
_TABLE_SAMPLES, _TENSOR_SAMPLES, _LEAST_SAMPLES = 256, 32, 4


class Perturbation(NamedTuple):
    """A player takes each of `values`, which count for their `masses`.

    Attributes:
        values: A feature's own; or if `of_rows`, the positions of calibration rows to copy from.
        text: What the new values have in common.
        opposite: What the rows that get them have in common, if that is more than their value.
        applies, unless: It is for rows whose value is in this box, but is not `unless`.
    """

    player: int
    values: Numbers
    masses: Numbers
    text: str = ""
    opposite: str = ""
    applies: FeatureBox = FeatureBox(-math.inf, math.inf, missing=True)
    unless: float = math.inf
    of_rows: bool = False


class Perturbations:
    """All of one `kind`: `"local"`, `"factual"` or `"alternatives"`, which are by feature.

    A *setting* is one value of one perturbation, or with a distribution all its draws for a player.

    Attributes:
        parent, player, mass: `[settings]`, of which the first is the perturbation's index.
        draws: The masked inputs of one setting.
    """

    def __init__(self, task: Task, kind: str) -> None:
        self.kind = kind
        self.game = game = task.game
        if kind == "alternatives":
            self.game = game = game.using(players=task.box.schema.partition, distribution=None)
        self._rows = rows = task.rows
        self.samples = _TENSOR_SAMPLES if len(task.box.schema.shape) > 1 else _TABLE_SAMPLES
        affordable = affordable_calls(task.box) // len(game.players)
        self.samples = min(self.samples, max(_LEAST_SAMPLES, affordable))
        self.draws = 1
        self._drawn: Background | None = None
        if game.distribution is None:
            self.all = self._from_data(task)
        else:
            self.draws = 1 if game.distribution.is_constant else self.samples
            self._drawn = game.draw(self.draws, stream(task.seed, "perturbations"))
            self.all = [Perturbation(j, np.zeros(1), np.ones(1)) for j in range(len(game.players))]

        def column(name: str) -> Tensor:
            return to_device(np.array([getattr(one, name) for one in self.all]), rows)

        sizes = [len(one.values) for one in self.all]
        self.parent = to_device(np.repeat(np.arange(len(sizes)), sizes), rows)
        self.player = column("player")[self.parent]
        self.mass = to_device(np.concatenate([one.masses for one in self.all]), rows)
        self._value = to_device(np.concatenate([one.values for one in self.all]), rows)
        self.has_groups = any(one.of_rows for one in self.all)
        self._of_rows = column("of_rows")[self.parent]
        firsts = [game.players.features[one.player][0] for one in self.all]
        self._feature = to_device(np.array(firsts), rows)
        self._unless = column("unless")
        boxes = to_device(np.array([one.applies[:3] for one in self.all]), rows)
        self._low, self._high, self._missing = boxes[:, 0], boxes[:, 1], boxes[:, 2] > 0

    def apply_to(self, rows: Tensor) -> Tensor:
        """`[rows, perturbations]`."""
        x = rows[:, self._feature]
        is_inside = torch.where(x.isnan(), self._missing, (self._low <= x) & (x <= self._high))
        return is_inside & differs(x, self._unless)

    def background(self, settings: Tensor) -> Background:
        """What the absent player becomes in each of these settings."""
        if self._drawn is not None:
            return self._drawn
        values = self._value[settings, None, None]
        if not self.has_groups:
            return values
        of_rows = self._of_rows[settings]
        copied = self._rows[torch.where(of_rows, self._value[settings], 0).long(), None]
        return torch.where(of_rows[:, None, None], copied, values)

    def _from_data(self, task: Task) -> list[Perturbation]:
        cells, outcomes = task.rows.cpu().numpy(), task.outcomes.cpu().numpy()
        depth = _ALTERNATIVE_DEPTH if self.kind == "alternatives" else 1
        found = []
        for player, features in enumerate(self.game.players.features):
            feature, values = task.box.schema.features[features[0]], cells[:, features[0]]
            if len(features) > 1:
                random = stream(task.seed, "groups")
                chosen, masses = _typical_rows(cells[:, features], self.samples, random)
                found.append(Perturbation(player, chosen, masses, of_rows=True))
            elif self.kind == "local":
                found += _typical(player, feature, values)
            else:
                found += _others(player, feature, values, outcomes, depth)
        return found


def _typical_rows(
    cells: Numbers, count: int, random: np.random.Generator
) -> tuple[Numbers, Numbers]:
    """At most `count` rows with masses, which stand for a group's joint distribution."""
    keys: NDArray[Any] = np.nan_to_num(cells, nan=np.inf)
    if cells.shape[1] > _MOST_COMPARED:
        # Sorting rows of thousands of numbers is slow.
        keys = pd.factorize(np.array([row.tobytes() for row in keys], object))[0]
    _, firsts, sizes = np.unique(keys, axis=0, return_index=True, return_counts=True)
    if len(firsts) <= count:
        return firsts.astype(float), sizes.astype(float)
    # Of a region, a few evenly spaced elements are enough to tell its rows apart.
    filled = np.nan_to_num(cells, nan=np.inf).T[:: -(-cells.shape[1] // _MOST_COMPARED)]
    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in filled], 1)
    order = random.permutation(len(cells))
    chosen, sizes = stratified_positions(ranks, order, np.std, count, random)
    return chosen.astype(float), sizes.astype(float)


def _typical(player: int, feature: Feature, cells: Numbers) -> list[Perturbation]:
    """A number's bins or each level, and the missing value, by frequency."""
    values = cells[~np.isnan(cells)]
    if feature.levels is not None or not len(values):
        codes, counts = np.unique(cells, return_counts=True)
        return [Perturbation(player, codes, counts / len(cells))]
    means, shares = bin_means(feature, values)
    found = [Perturbation(player, means, shares * len(values))]
    missing = float(len(cells) - len(values))
    if missing:
        found.append(Perturbation(player, np.array([math.nan]), np.array([missing])))
    return found


def _others(
    player: int, feature: Feature, cells: Numbers, outcomes: NDArray[np.generic], depth: int
) -> list[Perturbation]:
    """Each other level by frequency; or the values below a number's bin, and those above it."""
    is_present = ~np.isnan(cells)
    values = cells[is_present]
    if feature.levels is not None or (values == values[:1]).all():
        codes, counts = np.unique(cells, return_counts=True)
        return [
            _to_one_value(player, code, count, describe_exactly(feature, code))
            for code, count in zip(codes.tolist(), counts.tolist(), strict=True)
        ]
    cuts = _cuts(feature, values, outcomes[is_present], depth)
    edges = [-math.inf, *sorted(cuts), math.inf]
    found = []
    for before, cut, after in zip(edges, edges[1:-1], edges[2:], strict=False):
        is_exact = feature.datetime or feature.whole
        number = value_text(feature, cut) if is_exact else repr(cut).removesuffix(".0")
        under, over = f"{feature.name} <= {number}", f"{feature.name} > {number}"
        sides = [
            (values[values <= cut], under, over, cut, after),
            (values[values > cut], over, under, before, cut),
        ]
        for side, text, opposite, low, high in sides:
            points, shares = _quartiles_or_bins(feature, side)
            # A missing value is in no bin, so it gets both sides of the first cut.
            applies = FeatureBox(above(low), high, missing=cut == cuts[0])
            found.append(Perturbation(player, points, shares * len(side), text, opposite, applies))
    if depth > 1 and not is_present.all():
        count = len(cells) - len(values)
        found.append(_to_one_value(player, math.nan, count, describe(feature, math.nan)))
    return found


def _to_one_value(player: int, code: float, count: int, text: str) -> Perturbation:
    """For the rows that have any other."""
    return Perturbation(player, np.array([code]), np.array([float(count)]), text, unless=code)


def _cuts(
    feature: Feature, values: Numbers, outcomes: NDArray[np.generic], depth: int
) -> list[float]:
    """Those of a small tree for the labels, the root's first. If it has none, the middle."""
    order = values.argsort()
    values, outcomes = values[order], outcomes[order]

    def places(start: int, stop: int, depth: int) -> list[int]:
        """The first position above each cut."""
        borders = 1 + np.flatnonzero(values[start + 1 : stop] != values[start : stop - 1])
        labels = outcomes[start:stop]
        if not depth or not len(borders) or (labels == labels[0]).all():
            return []
        purity = _purity(labels)[borders - 1] + _purity(labels[::-1])[len(labels) - borders - 1]
        # The first of the best, whatever their rounding.
        is_best = purity >= purity.max() - _TIED * np.abs(purity).max()
        best = start + int(borders[is_best.argmax()])
        return [best, *places(start, best, depth - 1), *places(best, stop, depth - 1)]

    ends = [values[place - 1 : place + 1] for place in places(0, len(values), depth)]
    if not ends:
        distinct = np.unique(values)
        ends = [distinct[(len(distinct) - 1) // 2 :]]
    return [_midpoint(feature, float(pair[0]), float(pair[1])) for pair in ends]


def _purity(labels: NDArray[Any]) -> Numbers:
    """Of each start of the labels: minus its total entropy, or what its mean explains."""
    sizes = np.arange(1, len(labels) + 1)
    if labels.dtype.kind == "f":
        return np.asarray(np.cumsum(labels - labels.mean()) ** 2 / sizes)
    # The `k`th label of a class raises that class's `k log k`.
    order = labels.argsort(kind="stable")
    counts = np.empty_like(sizes)
    counts[order] = sizes - np.searchsorted(labels[order], labels[order])
    k_log_k = np.concatenate([[0], sizes * np.log(sizes)])
    return np.asarray(np.cumsum(k_log_k[counts] - k_log_k[counts - 1]) - k_log_k[1:])


def _midpoint(feature: Feature, low: float, high: float) -> float:
    """With as few digits as leave it there. A condition then holds as it is printed."""
    middle = low / 2 + high / 2
    if INFINITY in (-low, high) and -low != high:
        # The cut stays at the finite side.
        return low if high == INFINITY else _midpoint(feature, high - 1 - abs(high), high)
    if feature.whole or feature.datetime:
        return max(float(math.floor(middle)), low)
    for digits in range(17):
        cut = float(f"{middle:.{digits}e}")
        if abs(cut - middle) <= _LEEWAY * (high - low) and cut < high:
            return cut
    return low


def bin_means(feature: Feature, values: Numbers) -> tuple[Numbers, Numbers]:
    """Each bin's mean, and its share of the values. Whole numbers get values that occur.

    A frequent value has a bin to itself. After cuts at quantiles, the bin with the largest sum of
    squares is split until there are enough. That resolves a tail, and leaves few values exact.
    """
    distinct, counts = np.unique(values, return_counts=True)
    masses = counts / len(values)
    atoms = np.flatnonzero(masses >= _ATOM_SHARE)
    quantiles = np.searchsorted(masses.cumsum(), _QUANTILES) + 1
    edges = np.unique([0, *quantiles, *atoms, *(atoms + 1), len(distinct)]).tolist()
    bins = [slice(*ends) for ends in pairwise(edges)]
    scaled = distinct / (np.abs(distinct).max() or 1.0)

    def mean(numbers: Numbers, part: slice) -> float:
        # Measured from its first value, a bin of one value has exactly that mean.
        first = numbers[part.start]
        return float(first + (numbers[part] - first) @ masses[part] / masses[part].sum())

    def sum_of_squares(part: slice) -> float:
        return float(masses[part] @ (scaled[part] - mean(scaled, part)) ** 2)

    while len(bins) < min(_BINS, len(distinct)):
        widest = max((part for part in bins if part.stop - part.start > 1), key=sum_of_squares)
        middle = int(np.searchsorted(distinct, mean(distinct, widest)))
        middle = min(max(middle, widest.start + 1), widest.stop - 1)
        place = bins.index(widest)
        bins[place : place + 1] = slice(widest.start, middle), slice(middle, widest.stop)
    means = np.array([mean(distinct, part) for part in bins])
    if feature.whole or feature.seen_only:
        means = np.array([distinct[np.abs(distinct - point).argmin()] for point in means])
    return means, np.array([masses[part].sum() for part in bins])


def _quartiles_or_bins(feature: Feature, values: Numbers) -> tuple[Numbers, Numbers]:
    """The three quartiles with equal shares if they stand for the values, and else `bin_means`."""
    if is_irregular(values):
        return bin_means(feature, values)
    points = np.quantile(values, [0.25, 0.5, 0.75], method="nearest" if feature.whole else "linear")
    return points, np.full(3, 1 / 3)


def is_irregular(values: Numbers) -> bool:
    """Whether a value is so frequent that quartiles coincide, or they miss a heavy tail."""
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="nearest")
    spread = quartiles[2] - quartiles[0]
    has_atom = (np.diff(quartiles) == 0).any()
    is_pulled = abs(values.mean() - quartiles.mean()) > _MAX_PULL * spread
    return bool(has_atom or is_pulled or np.ptp(values) > _MAX_RANGE * spread)
