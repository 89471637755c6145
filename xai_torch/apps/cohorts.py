"""A report's results for each cohort, and how much the cohorts' own column drives decisions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.apps.columns import CohortColumn
from xai_torch.apps.quality import Scored, quality_of
from xai_torch.calibration.reliability import calibration_error
from xai_torch.core.game import Game
from xai_torch.data.levels import MIN_ROWS
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.viz.aggregates import Cohorts

_ROWS_A_COHORT, _SWAPPED_ROWS = 40, 5000


def with_each_cohort(
    sample: NDArray[np.int64], order: NDArray[np.int64], cohorts: list[NDArray[Any]]
) -> NDArray[np.int64]:
    """The `sample`, and then the further rows that a small cohort needs, taken in this `order`."""
    extra = [
        order[codes[order] == code][:_ROWS_A_COHORT]
        for codes in cohorts
        for code in np.unique(codes)
    ]
    return np.asarray(pd.unique(np.concatenate([sample, *extra])))


@dataclass(frozen=True)
class Evidence:
    """What cohorts are compared on.

    Attributes:
        data, positions: The data's possible rows, and their places in the user's table.
        calibrated: A line for each row of `answers`, from a calibrator that has not seen it.
        shapley, explained: Shapley values, and their rows' places in `data`.
    """

    game: Game
    data: Tensor
    positions: NDArray[np.int64]
    answers: Scored | None
    calibrated: pd.DataFrame | None
    shapley: NDArray[np.float64] | None
    explained: NDArray[np.int64]
    seed: int


def cohorts_of(column: CohortColumn, evidence: Evidence) -> Cohorts:
    game, answers = evidence.game, evidence.answers
    codes = column.data.codes[evidence.positions]
    raw, decisions = game.table_outputs(evidence.data)
    outputs = game.target.read(raw, game.target.targets(decisions)).cpu().numpy()
    decided = decisions.cpu().numpy()
    lines, effects = [], []
    for code, name in enumerate(column.data.categories):
        is_member = codes == code
        if is_member.sum() < MIN_ROWS:
            continue
        line = {"cohort": name, "rows": int(is_member.sum()), "mean": outputs[is_member].mean()}
        if game.box.classes is not None and game.target.index is not None:
            line["decided"] = (decided[is_member] == game.target.index).mean()
        if answers is not None and column.labelled is not None:
            line |= _on_labels(evidence, answers, column.labelled.codes[answers.positions] == code)
        lines.append(line)
        if evidence.shapley is not None:
            values = evidence.shapley[is_member[evidence.explained]]
            is_enough = len(values) >= MIN_ROWS
            effects.append(values.mean(0) if is_enough else np.full(values.shape[1], np.nan))
    names = game.box.schema.names if game.box.schema.is_table else []
    feature = names.index(column.name) if column.name in names else None
    target = game.target.target
    return Cohorts(
        column.name,
        game.target.quantity.format("the predicted class" if target is None else target),
        "" if target is None else game.box.outputs.class_slot.format(target),
        pd.DataFrame(lines),
        np.array(effects) if effects else None,
        None if feature is None else int(game.players.ids[feature]),
        None if feature is None else _changed_by(feature, evidence),
    )


def _on_labels(evidence: Evidence, answers: Scored, is_member: NDArray[np.bool_]) -> dict[str, Any]:
    line: dict[str, Any] = {"labelled": int(is_member.sum())}
    if is_member.sum() < MIN_ROWS:
        return line
    quality = quality_of(evidence.game.box, answers, is_member)
    line |= quality.measures
    # A rate rests on the rows of one class, and the AUC on those of each.
    if quality.confusion is not None and any(0 < n < MIN_ROWS for n in quality.confusion.sum(1)):
        line.pop("auc", None)
    target = evidence.game.target.index
    if quality.confusion is not None and target is not None:
        found, members = quality.confusion[:, target], quality.confusion.sum(1)
        others = members.sum() - members[target]
        if members[target] >= MIN_ROWS:
            line["true_positive_rate"] = found[target] / members[target]
        if others >= MIN_ROWS:
            line["false_positive_rate"] = (found.sum() - found[target]) / others
    if evidence.calibrated is not None:
        frame = evidence.calibrated[is_member]
        if "event" in frame:
            line["calibrated"] = frame["after"].mean()
            line["observed"] = frame["event"].mean()
            line["calibration_error"] = calibration_error(frame)
        else:
            line["coverage"], line["width"] = frame["inside"].mean(), frame["width"].median()
    return line


def _changed_by(feature: int, evidence: Evidence) -> float:
    """The effect of giving each row another row's value, and leaving all else."""
    game, data = evidence.game, evidence.data
    order = stream(evidence.seed, "cohorts").permutation(len(data))[:_SWAPPED_ROWS]
    rows = data[to_device(order, data)]
    is_swapped = torch.arange(rows.shape[1], device=rows.device) == feature
    swapped = torch.where(is_swapped, rows.roll(1, 0), rows)
    if game.rules:
        swapped = torch.where(game.rules.obeyed(swapped)[:, None], swapped, rows)
    (before, old), (after, new) = game.using().predictions(rows), game.using().predictions(swapped)
    if game.box.classes is not None:
        return float((old != new).double().mean())
    return float((game.target.vector(after) - game.target.vector(before)).abs().mean())
