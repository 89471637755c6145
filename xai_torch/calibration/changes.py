"""The other values that a row's features are set to, one feature at a time."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.cuts import Numbers, cut_text, cuts_of
from xai_torch.calibration.task import Task
from xai_torch.rules.conditions import describe, describe_exactly
from xai_torch.sampling.draws import onto
from xai_torch.tables.features import Feature

_ALTERNATIVE_DEPTH = 3


class Change(NamedTuple):
    """A feature takes each of `values`, which together count for `share`.

    Attributes:
        text: What the new values have in common, and `opposite` what the rows that get them do, if that is more than
            their own value.
        above, up_to: It is for rows whose value is in this range, but is not `unless`; and for gaps if `for_gaps`.
    """

    feature: int
    values: list[float]
    text: str
    share: float = 1.0
    opposite: str = ""
    above: float = -math.inf
    up_to: float = math.inf
    unless: float = math.nan
    for_gaps: bool = True


class Changes:
    """`kind` is `"local"`, `"factual"` or `"alternatives"`. A *setting* is one value of one change."""

    def __init__(self, task: Task, kind: str) -> None:
        cells, outcomes, like = task.rows.cpu().numpy(), task.outcomes.cpu().numpy(), task.rows
        self.all = every = [
            change
            for j, feature in enumerate(task.box.schema.features)
            for change in (
                _typical(j, feature, cells[:, j])
                if kind == "local"
                else _others(j, feature, cells[:, j], outcomes, _ALTERNATIVE_DEPTH if kind == "alternatives" else 1)
            )
        ]
        settings = [(i, c.feature, value, c.share / len(c.values)) for i, c in enumerate(every) for value in c.values]
        columns = [onto(np.array(column), like) for column in zip(*settings, strict=True)]
        self.change, self.feature, self.value, self.share = columns
        self._features, self._above, self._up_to, self._unless, self._for_gaps = (
            onto(np.array([getattr(change, name) for change in every]), like)
            for name in ("feature", "above", "up_to", "unless", "for_gaps")
        )

    def apply_to(self, rows: Tensor) -> Tensor:
        """`[rows, changes]`."""
        x = rows[:, self._features]
        return torch.where(x.isnan(), self._for_gaps, (x > self._above) & (x <= self._up_to) & (x != self._unless))


def _typical(position: int, feature: Feature, cells: Numbers) -> list[Change]:
    """A number's quartiles, or each level and the gap by frequency."""
    if feature.levels is None:
        return [Change(position, _quartiles(feature, cells[~np.isnan(cells)]), "")]
    codes, counts = np.unique(cells, return_counts=True)
    return [Change(position, [code], "", float(count)) for code, count in zip(codes.tolist(), counts, strict=True)]


def _others(position: int, feature: Feature, cells: Numbers, outcomes: NDArray[np.generic], depth: int) -> list[Change]:
    """Each other level; or the quartiles below a number's bin, and those above it."""
    values = cells[is_present := ~np.isnan(cells)]
    if feature.levels is not None or (values == values[:1]).all():
        return [
            Change(position, [code], describe_exactly(feature, code), unless=code, for_gaps=not math.isnan(code))
            for code in np.unique(cells).tolist()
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
            quartiles = _quartiles(feature, side)
            changes.append(
                Change(position, quartiles, text, float(len(side)), opposite, above, up_to, for_gaps=cut == root)
            )
    gap = Change(position, [math.nan], describe(feature, math.nan), for_gaps=False)
    return changes + [gap] * (depth > 1 and not is_present.all())


def _quartiles(feature: Feature, values: Numbers) -> list[float]:
    """A whole column gets values that it holds."""
    if not len(values):
        return [math.nan]
    return list(np.quantile(values, [0.25, 0.5, 0.75], method="nearest" if feature.whole else "linear").tolist())
