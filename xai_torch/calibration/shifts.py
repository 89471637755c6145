"""How a row's calibrated prediction moves when one of its features is set anew."""

from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.blocks import blocks_of
from xai_torch.calibration.changes import Changes
from xai_torch.calibration.conformal import Context
from xai_torch.calibration.fitted import Fitted
from xai_torch.calibration.rounding import settled
from xai_torch.core.game import Game
from xai_torch.models.box import is_used

_BLOCK_SETTINGS = 2**18


class Shifts(NamedTuple):
    """The model's answers for some rows, and what their settings change.

    Attributes:
        own: `[n, 4]` low, point, high and the uncalibrated prediction.
        means: `[n, owners, 4]` the mean change in each, or for changes its new mean; 0 where `is_set` is not.
        is_set: `[n, owners]` whether any setting was possible.
    """

    raw: Tensor
    decisions: Tensor
    own: Tensor
    means: Tensor
    is_set: Tensor


def shifts_of(
    fitted: Fitted, changes: Changes, rows: Tensor, by_change: bool, progress: bool | None
) -> Shifts:
    """The owners are the features, and a row keeps its difficulty and group; or `by_change`, the changes."""
    task, context, settings = fitted.task, fitted.context(rows), len(changes.change)
    owner, owners = (
        (changes.change, len(changes.all)) if by_change else (changes.feature, rows.shape[1])
    )
    columns = torch.arange(rows.shape[1], device=rows.device)

    def calibrated(outputs: Tensor, at: Tensor, own_context: Context) -> Tensor:
        triples = fitted.calibrator(outputs, targets[at], own_context)[:, 0]
        return torch.cat([triples, task.readout.read(outputs, targets[at])[:, None]], 1)

    def weighed(row: Tensor, setting: Tensor) -> Tensor:
        """`[pairs, 5]` the four shifts times their share, and that share."""
        mixed = torch.where(
            changes.feature[setting, None] == columns, changes.value[setting, None], rows[row]
        )
        possible = task.rules.obeyed(mixed)
        mixed = torch.where(possible[:, None], mixed, rows[row])
        around = fitted.context(mixed, strict=False) if by_change else context.at(row)
        outputs = settled(task.box.outputs, evaluator.evaluate(mixed), raw[row], fitted.spread)
        found = calibrated(outputs, row, around)
        # An infinite end of an interval stays where it is.
        shift = torch.cat(
            [
                found if by_change else (found - own[row]).nan_to_num(0.0),
                torch.ones_like(found[:, :1]),
            ],
            1,
        )
        return torch.where(
            (possible & (around.group >= 0))[:, None], shift * changes.share[setting, None], 0.0
        )

    def averaged(block: slice) -> tuple[Tensor, Tensor]:
        start, count = block.start, len(rows[block])
        pairs = (changes.apply_to(rows[block])[:, changes.change] & counts).nonzero()
        row, setting = pairs[:, 0], pairs[:, 1]
        terms = evaluator.map(lambda units: weighed(start + row[units], setting[units]), len(pairs))
        sums = terms.new_zeros(count * owners, 5).index_add(0, row * owners + owner[setting], terms)
        sums = sums.reshape(count, owners, 5)
        return torch.where(sums[..., 4:] > 0, sums[..., :4] / sums[..., 4:], 0.0), sums[..., 4] > 0

    counts = is_used(task.box)[changes.feature] | by_change
    calls = len(rows) + int((changes.apply_to(rows[:1])[:, changes.change] & counts).sum()) * len(
        rows
    )
    with Game(task.box).job("Calibrated explanations", progress, calls) as evaluator:
        raw, decisions = evaluator.predictions(rows)
        targets, n, step = (
            task.readout.targets(decisions),
            len(rows),
            max(1, _BLOCK_SETTINGS // settings),
        )
        own = calibrated(raw, torch.arange(n, device=rows.device), context)
        means, is_set = own.new_empty(n, owners, 4), own.new_empty(n, owners, dtype=torch.bool)
        for block in blocks_of(n, step):
            means[block], is_set[block] = averaged(block)
    return Shifts(raw, decisions, own, means, is_set)
