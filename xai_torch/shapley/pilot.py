"""A first look at how the model varies over the data, which tells what a sample of its rows must hold."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream, to_device
from xai_torch.models.box import BlackBox
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target
from xai_torch.rules.values import ValueRules
from xai_torch.shapley.backgrounds import Background
from xai_torch.shapley.bins import Bins, is_category, rarity

Array = NDArray[np.float64]
_CURVES, _WIDE, _RARITY_WEIGHT = 32, 100, 3
_MOST_SCORED_ROWS = 2**17


def unit_of(values: Array) -> float:
    """A power of two near the largest size. Dividing by it rounds nothing, and keeps squares finite."""
    return float(np.ldexp(1.0, np.frexp(np.abs(values).max())[1] - 1))


class Pilot:
    """Each feature's bins, with individual conditional expectation (ICE) curves over them.

    A curve is the output as one feature of a row goes through its bins, less its mean over the data.

    Attributes:
        bins: Of each of the `features`.
        effects: For each of them, `[bins, targets]` the mean of the curves: the partial dependence, in a unit
            of its own.
        squares: Likewise the mean of their squares, which also shows a feature that only interacts.
    """

    def __init__(
        self,
        box: BlackBox,
        readout: Target,
        table: Tensor,
        features: Collection[int],
        rules: ValueRules,
        seed: int,
    ) -> None:
        self._box, self._readout, self._rules = box, readout, rules
        self.table, self.features, self.seed = table, sorted(features), seed
        columns = table.cpu().numpy()
        self.bins = [
            Bins.of(columns[:, j], is_category(box.schema.features[j])) for j in self.features
        ]
        self.effects: list[Array] = []
        self.squares: list[Array] = []
        # For each feature, its curves' rows and `[curves, targets]` their parts in the variance of its interactions.
        self._interactions: list[tuple[NDArray[np.int64], Array]] = []
        evaluator = Game(box)
        self._unit = unit_of(
            readout.columns(evaluator.evaluate(spread_rows(table, _CURVES))).cpu().numpy()
        )
        # A feature may matter only beside another's rare value, so curves start from rare rows more often.
        chances = (1 + _RARITY_WEIGHT * self.rarity) / ((1 + _RARITY_WEIGHT) * len(table))
        order, count = (
            np.argsort(chances, kind="stable"),
            _CURVES if len(self.features) <= _WIDE else _CURVES // 2,
        )
        ends = chances[order].cumsum()
        for feature, bins in zip(self.features, self.bins, strict=True):
            places = (np.arange(count) + stream(seed, "curves", feature).random(count)) / count
            starts = order[np.searchsorted(ends, places).clip(max=len(order) - 1)]
            curves = (
                self._curves(evaluator, table[to_device(starts, table)], feature, bins)
                .cpu()
                .numpy()
                / self._unit
            )
            weights = 1 / chances[starts] / (1 / chances[starts]).sum()
            self.effects.append(np.average(curves, 0, weights))
            self.squares.append(np.average(np.square(curves), 0, weights))
            self._interactions.append(
                (starts, weights[:, None] * (bins.shares @ np.square(curves - self.effects[-1])))
            )

    def scores(self, target: int) -> Array:
        """`[rows]` the explained output. In a very large table the sum of the effects stands in for it."""
        if len(self.table) <= _MOST_SCORED_ROWS:
            return self._scores[:, target]
        return self.by_row(self.effects, target)

    def by_row(self, tables: list[Array], target: int) -> Array:
        """`[rows]` the sum over the features of `effects` or `squares`, at each row's bins."""
        total = np.zeros(len(self.table))
        for bins, table in zip(self.bins, tables, strict=True):
            total += table[bins.of_row, target]
        return total

    def missed_variance(self, sample: Background) -> Tensor:
        """`[targets, d]` how much of the variance of a random sample's Shapley values its own spread cannot show.

        A sample that lacks a feature's tail or rare level has too little spread. The curves tell by how much.
        """
        size, d = sample.rows.shape
        targets = self._readout.columns(self.table.new_zeros(1, self._box.outputs.width)).shape[1]
        missed = np.zeros((targets, d))
        # The share of its spread that the sample's own error bar states, with Student's factor.
        stated = float(sample.groups.square().sum()) / size / (1 - sample.share)
        for feature, bins, effects, squares in zip(
            self.features, self.bins, self.effects, self.squares, strict=True
        ):
            drawn = bins.of_row[sample.positions]
            seen = stated * (squares[drawn].mean(0) - np.square(effects[drawn].mean(0)))
            missed[:, feature] = (bins.shares @ squares - seen).clip(min=0)
        # Twice, as the explained row may be one for which the interaction is stronger than usual.
        missed[:, self.features] += 2 * self._missed_interactions(sample, targets)
        return to_device(missed * self._unit * self._unit * (1 - sample.share) / size, self.table)

    def _missed_interactions(self, sample: Background, targets: int) -> Array:
        """`[targets, features]` the variance of interactions with a level that the sample lacks, for both partners."""
        missed, has_absent_level = (
            np.zeros((targets, len(self.features))),
            np.zeros(len(self.table), bool),
        )
        for j, bins in enumerate(self.bins):
            if bins.numbers is None:
                is_absent = (
                    np.bincount(bins.of_row[sample.positions], minlength=len(bins.shares)) == 0
                )
                has_absent_level |= is_absent[bins.of_row]
                missed[:, j] = (bins.shares * is_absent) @ (
                    self.squares[j] - np.square(self.effects[j])
                ).clip(min=0)
        for j, (starts, variances) in enumerate(self._interactions):
            missed[:, j] += has_absent_level[starts] @ variances
        return missed

    @cached_property
    def rarity(self) -> Array:
        return rarity(self.bins, len(self.table))

    @cached_property
    def _scores(self) -> Array:
        return self._readout.columns(Game(self._box).evaluate(self.table)).cpu().numpy()

    def _curves(self, evaluator: Game, starts: Tensor, feature: int, bins: Bins) -> Tensor:
        """`[starts, bins, targets]`. Where a rule forbids the value, a curve stays at the row's own output."""
        is_moved = torch.arange(starts.shape[1], device=starts.device) == feature
        moved = torch.where(is_moved, to_device(bins.values, starts)[:, None], starts[:, None])
        if self._rules:
            moved = torch.where(self._rules.obeyed(moved)[..., None], moved, starts[:, None])
        scores = self._readout.columns(evaluator.evaluate(moved))
        # Measured from the first bin, the curve of an ignored feature is exactly 0.
        scores = scores - scores[:, :1]
        return scores - (to_device(bins.shares, starts)[:, None] * scores).sum(1, keepdim=True)
