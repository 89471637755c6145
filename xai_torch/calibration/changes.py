"""The other values that a row's features are set to, one feature at a time."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.cuts import Numbers, cut_text, cuts_of
from xai_torch.calibration.quadrature import bin_means, quartiles_or_bins
from xai_torch.calibration.task import Task
from xai_torch.data.features import Feature
from xai_torch.distributions.draws import to_device
from xai_torch.rules.conditions import describe, describe_exactly

_ALTERNATIVE_DEPTH = 3


class Change(NamedTuple):
    """A feature takes each of `values`, which count for their `masses`.

    Attributes:
        text: What the new values have in common, and `opposite` what the rows that get them do, if that is more than
            their own value.
        above, up_to: It is for rows whose value is in this range, but is not `unless`; and for gaps if `for_gaps`.
    """

    feature: int
    values: Numbers
    masses: Numbers
    text: str = ""
    opposite: str = ""
    above: float = -math.inf
    up_to: float = math.inf
    unless: float = math.nan
    for_gaps: bool = True


class Changes:
    """`kind` is `"local"`, `"factual"` or `"alternatives"`. A *setting* is one value of one change."""

    def __init__(self, task: Task, kind: str) -> None:
        cells, outcomes, like = task.rows.cpu().numpy(), task.outcomes.cpu().numpy(), task.rows
        self.kind = kind
        self.all = every = [
            change
            for j, feature in enumerate(task.box.schema.features)
            for change in (
                _typical(j, feature, cells[:, j])
                if kind == "local"
                else _others(
                    j,
                    feature,
                    cells[:, j],
                    outcomes,
                    _ALTERNATIVE_DEPTH if kind == "alternatives" else 1,
                )
            )
        ]
        settings = [
            (number, change.feature, value, mass)
            for number, change in enumerate(every)
            for value, mass in zip(change.values, change.masses, strict=True)
        ]
        columns = [to_device(np.array(column), like) for column in zip(*settings, strict=True)]
        self.change, self.feature, self.value, self.share = columns
        self._features, self._above, self._up_to, self._unless, self._for_gaps = (
            to_device(np.array([getattr(change, name) for change in every]), like)
            for name in ("feature", "above", "up_to", "unless", "for_gaps")
        )

    def apply_to(self, rows: Tensor) -> Tensor:
        """`[rows, changes]`."""
        x = rows[:, self._features]
        return torch.where(
            x.isnan(), self._for_gaps, (x > self._above) & (x <= self._up_to) & (x != self._unless)
        )


def _typical(position: int, feature: Feature, cells: Numbers) -> list[Change]:
    """A number's bins or each level, and the missing value, by frequency."""
    values = cells[~np.isnan(cells)]
    if feature.levels is not None or not len(values):
        codes, counts = np.unique(cells, return_counts=True)
        return [Change(position, codes, counts / len(cells))]
    means, shares = bin_means(feature, values)
    changes = [Change(position, means, shares * len(values))]
    if len(values) < len(cells):
        changes.append(
            Change(position, np.array([math.nan]), np.array([float(len(cells) - len(values))]))
        )
    return changes


def _others(
    position: int, feature: Feature, cells: Numbers, outcomes: NDArray[np.generic], depth: int
) -> list[Change]:
    """Each other level by frequency; or the values below a number's bin, and those above it."""
    values = cells[is_present := ~np.isnan(cells)]
    if feature.levels is not None or (values == values[:1]).all():
        codes, counts = np.unique(cells, return_counts=True)
        return [
            _to_one_value(position, code, count, describe_exactly(feature, code))
            for code, count in zip(codes.tolist(), counts.tolist(), strict=True)
        ]
    root, *_ = cuts = cuts_of(feature, values, outcomes[is_present], depth)
    edges, changes = [-math.inf, *sorted(cuts), math.inf], []
    for before, cut, after in zip(edges, edges[1:-1], edges[2:], strict=False):
        under, over = (f"{feature.name} {sign} {cut_text(feature, cut)}" for sign in ("<=", ">"))
        # A gap is in no bin, so it gets both sides of the first cut.
        for side, text, opposite, above, up_to in (
            (values[values <= cut], under, over, cut, after),
            (values[values > cut], over, under, before, cut),
        ):
            points, shares = quartiles_or_bins(feature, side)
            changes.append(
                Change(
                    position,
                    points,
                    shares * len(side),
                    text,
                    opposite,
                    above,
                    up_to,
                    for_gaps=cut == root,
                )
            )
    if depth > 1 and not is_present.all():
        changes.append(
            _to_one_value(position, math.nan, len(cells) - len(values), describe(feature, math.nan))
        )
    return changes


def _to_one_value(position: int, code: float, count: int, text: str) -> Change:
    """For the rows that have any other."""
    return Change(
        position,
        np.array([code]),
        np.array([float(count)]),
        text,
        unless=code,
        for_gaps=not math.isnan(code),
    )
