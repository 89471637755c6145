"""Conformal predictive systems: a regressor's residuals as a distribution for new rows."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.calibration.bounds import Anchor
from xai_torch.calibration.venn_abers import Steps, StepTables, each_fitted, fitted_steps
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError
from xai_torch.models.targets import pick


def interval_ranks(count: int, confidence: float) -> tuple[int, int]:
    """The ranks, from 1, of its ends among `count` residuals. 0 and `count + 1` are infinite."""
    tail = _tail(confidence)
    return math.floor(tail * (count + 1)), math.ceil((1 - tail) * (count + 1))


def rows_needed(confidence: float) -> int:
    """The fewest calibration rows that give a finite interval."""
    return math.ceil(1 / _tail(confidence)) - 1


def _tail(confidence: float) -> Fraction:
    # In fractions, since (1 - 0.9) / 2 * 20 falls short of 1 in floats.
    return (1 - Fraction(str(float(confidence)))) / 2


def stratified_folds(strata: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """`[rows]` a random fold for each. Every stratum is spread evenly, from fold 0 on."""
    labels = strata.cpu().numpy()
    order = np.lexsort((random.random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return to_device((ranks % count)[order.argsort()], strata)


def halves(group: Tensor, seed: int) -> Tensor:
    """`[rows]` flags the half that gives a threshold's residuals. It has a row of every group."""
    first = stratified_folds(group, 2, stream(seed, "halves")) == 0
    if first.all():
        raise InputError("Every calibration row is in a group of its own. Use far fewer groups.")
    return first


class Context(NamedTuple):
    """Each row's difficulty, by which its residual is divided, and its Mondrian group's index."""

    difficulty: Tensor
    group: Tensor

    @classmethod
    def plain(cls, like: Tensor) -> "Context":
        difficulty = like.new_ones(len(like), dtype=torch.float64)
        return cls(difficulty, like.new_zeros(len(like), dtype=torch.long))

    def at(self, index: Tensor) -> "Context":
        return Context(self.difficulty[index], self.group[index])


class Residuals(nn.Module):
    """The sorted residuals `[copies, rows]` of every group.

    Ranks count rows, since copies would narrow an interval.
    """

    ordered: Tensor
    keys: Tensor
    starts: Tensor

    def __init__(self, residuals: Tensor, context: Context, groups: int) -> None:
        super().__init__()
        ordered, order = (residuals / context.difficulty).flatten().sort()
        self.copies = len(residuals)
        self.register_buffer("ordered", ordered)
        # One table for all groups: a key is a residual's group, then its rank among them all.
        ranks = torch.arange(len(order), device=order.device)
        keys = context.group.repeat(self.copies)[order] * self._stride + ranks
        self.register_buffer("keys", keys.sort().values)
        firsts = torch.arange(groups + 1, device=order.device) * self._stride
        self.register_buffer("starts", torch.searchsorted(self.keys, firsts))

    @property
    def _stride(self) -> int:
        return len(self.ordered) + 1

    def offsets(self, confidence: float) -> Tensor:
        """`[groups, 3]` low, median and high."""
        sizes = self.starts.diff()[:, None] // self.copies
        ranks = [
            (*interval_ranks(n, confidence), (n + 1) // 2, (n + 2) // 2)
            for n in sizes[:, 0].tolist()
        ]
        rank = to_device(np.array(ranks), sizes)
        places = self.starts[:-1, None] + (rank - 1) * self.copies + (self.copies - 1) // 2
        found = self.ordered[self.keys[places.clamp(0, len(self.keys) - 1)] % self._stride]
        found = found.masked_fill(rank < 1, -torch.inf).masked_fill(rank > sizes, torch.inf)
        return torch.stack([found[:, 0], (found[:, 2] + found[:, 3]) / 2, found[:, 1]], 1)

    def forward(self, bounds: Tensor, group: Tensor) -> Tensor:
        """`[n]` the share of each group's residuals up to a bound, the new row among them."""
        rank = torch.searchsorted(self.ordered, bounds, right=True)
        count = torch.searchsorted(self.keys, group * self._stride + rank) - self.starts[group]
        return (count + self.copies).double() / (self.starts.diff()[group] + self.copies)


class ValueCalibrator(nn.Module):
    """The median and the interval of a conformal predictive system. It has one version.

    Args:
        centre: What was taken from each residual before it was divided by its difficulty.
        median: The point's offset for all rows, in place of one that scales with the difficulty.
        anchor: Gives the value that the residuals are measured from, and has the labels' bounds.
    """

    offsets: Tensor

    def __init__(
        self,
        residuals: Residuals,
        confidence: float,
        centre: float,
        median: float | None,
        anchor: Anchor,
    ) -> None:
        super().__init__()
        self.centre, self.median, self.anchor = centre, median, anchor
        self.register_buffer("offsets", residuals.offsets(confidence)[:, None])

    def forward(self, raw: Tensor, targets: Tensor, context: Context) -> Tensor:
        offsets = self.centre + context.difficulty[:, None, None] * self.offsets[context.group]
        if self.median is not None:
            low, high = offsets[..., 0], offsets[..., 2]
            offsets = torch.stack([low, low.clamp(min=self.median).minimum(high), high], -1)
        return self.anchor.estimates(pick(raw, targets), offsets)


class ThresholdCalibrator(nn.Module):
    """`P(y <= threshold)`: the rows in `first` give a conformal score, the others calibrate it.

    Versions are `[copies, rows]` predictions. With several groups there can be only one.
    """

    def __init__(
        self,
        versions: Iterable[Tensor | None],
        y: Tensor,
        threshold: float,
        first: Tensor,
        context: Context,
        groups: int,
        slack: float,
    ) -> None:
        super().__init__()
        self.threshold = threshold
        self.slack = slack
        self.residuals: Residuals | None = None
        second = context.at(~first)

        def fitted(predictions: Tensor) -> Steps:
            copies = len(predictions)
            residuals = Residuals((y - predictions)[:, first], context.at(first), groups)
            bounds = self._bounds(predictions[:, ~first], second).flatten()
            scores = residuals(bounds, second.group.repeat(copies))
            steps = fitted_steps(scores, (y[~first] <= threshold).repeat(copies), copies)
            if groups == 1:
                return _on_bounds(steps, residuals)
            self.residuals = residuals
            return steps

        self.tables = StepTables(each_fitted(fitted, versions))

    def forward(self, raw: Tensor, targets: Tensor, context: Context) -> Tensor:
        bounds = self._bounds(pick(raw, targets), context)
        scores = bounds if self.residuals is None else self.residuals(bounds, context.group)
        triples: Tensor = self.tables(scores[:, None])
        return triples

    def _bounds(self, predictions: Tensor, context: Context) -> Tensor:
        """The largest residual that stays under the threshold."""
        return (self.threshold - predictions + self.slack * predictions.abs()) / context.difficulty


def _on_bounds(steps: Steps, residuals: Residuals) -> Steps:
    """The same steps over the bound instead of its score, so the residuals need not be kept."""
    ordered, copies = residuals.ordered, residuals.copies
    infinity = ordered.new_full((1,), torch.inf)
    by_count = torch.cat([-infinity, ordered, infinity])
    low = (steps.low_edges * (len(ordered) + copies)).round().long() - copies
    high = (steps.high_edges * (len(ordered) + copies)).round().long() - copies
    just_below = by_count[high + 1].nextafter(-infinity)
    return steps._replace(low_edges=by_count[low], high_edges=just_below)
