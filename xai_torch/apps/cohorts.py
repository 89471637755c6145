"""A report's results for each cohort, and how much the cohorts' own column drives decisions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.apps.columns import CohortColumn
from xai_torch.apps.quality import Scored, log_losses, quality_of
from xai_torch.calibration.reliability import calibration_error, chance_error
from xai_torch.core.game import Game
from xai_torch.data.levels import MIN_ROWS
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.shapley.result import Attribution
from xai_torch.viz import intervals
from xai_torch.viz.aggregates import Cohorts, Quality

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
        shapley, explained: Shapley values, and the codes of their rows' cohorts.
    """

    game: Game
    data: Tensor
    positions: NDArray[np.int64]
    answers: Scored | None
    calibrated: pd.DataFrame | None
    shapley: Attribution | None
    explained: NDArray[Any]
    seed: int


def cohorts_of(column: CohortColumn, evidence: Evidence) -> Cohorts:
    game, answers = evidence.game, evidence.answers
    codes = column.data.codes[evidence.positions]
    raw, decisions = game.table_outputs(evidence.data)
    outputs = game.target.read(raw, game.target.targets(decisions)).cpu().numpy()
    decided = decisions.cpu().numpy()
    lines, members, left_out = [], [], []
    for code, name in enumerate(column.data.categories):
        is_member = codes == code
        if is_member.sum() < MIN_ROWS:
            left_out += [name] if is_member.any() else []
            continue
        line = {"cohort": name, "rows": int(is_member.sum())}
        line |= _mean("mean", outputs[is_member], game.target.scale == "probability")
        if game.box.classes is not None and game.target.index is not None:
            line |= _share("decided", decided[is_member] == game.target.index)
        if answers is not None and column.labelled is not None:
            line |= _on_labels(evidence, answers, column.labelled.codes[answers.positions] == code)
        lines.append(line)
        if evidence.shapley is not None:
            members.append(evidence.explained == code)
            line["explained"] = int(members[-1].sum())
    effects = margins = None
    if evidence.shapley is not None and members:
        effects, margins = _mean_effects(evidence.shapley, members)
    names = game.box.schema.names if game.box.schema.is_table else []
    feature = names.index(column.name) if column.name in names else None
    target = game.target.target
    return Cohorts(
        column.name,
        game.target.quantity.format("the predicted class" if target is None else target),
        "" if target is None else game.box.outputs.class_slot.format(target),
        pd.DataFrame(lines),
        effects,
        margins,
        None if feature is None else int(game.players.ids[feature]),
        None if feature is None else _changed_by(feature, evidence),
        left_out,
    )


def _mean_effects(
    shapley: Attribution, members: list[NDArray[np.bool_]]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """`[cohorts, players]` means and their margins. NaN for a cohort of too few rows."""
    values, errors = shapley.values.cpu().numpy(), shapley.stderr.cpu().numpy()
    means, margins = np.full((2, len(members), values.shape[1]), np.nan)
    large = [k for k, is_member in enumerate(members) if is_member.sum() >= MIN_ROWS]
    if large:
        margins[large] = intervals.group_margins([values[members[k]] for k in large])
    for k in large:
        means[k] = values[members[k]].mean(0)
        margins[k] = intervals.with_errors(margins[k], errors[members[k]])
    return means, margins


def _on_labels(evidence: Evidence, answers: Scored, is_member: NDArray[np.bool_]) -> dict[str, Any]:
    line: dict[str, Any] = {"labelled": int(is_member.sum())}
    if is_member.sum() < MIN_ROWS:
        return line
    quality = quality_of(evidence.game.box, answers, is_member)
    truth, decisions = answers.truth[is_member], answers.decisions[is_member]
    ends = _quality_intervals(quality, truth, decisions, answers.scores[is_member])
    for name, interval in ends.items():
        line |= _figure(name, quality.measures[name], interval)
    target = evidence.game.target.index
    if quality.confusion is not None and target is not None:
        rates = {"true_positive_rate": truth == target, "false_positive_rate": truth != target}
        for name, is_counted in rates.items():
            if is_counted.sum() >= MIN_ROWS:
                line |= _share(name, decisions[is_counted] == target)
    if evidence.calibrated is not None:
        frame = evidence.calibrated[is_member]
        if "event" in frame:
            line |= _mean("calibrated", frame["after"].to_numpy(float), True)
            line |= _share("observed", frame["event"].to_numpy(float))
            # On few rows this error is large by chance, which an interval around it would hide.
            line["calibration_error"] = calibration_error(frame)
            line["chance_error"] = chance_error(frame)
        else:
            widths = frame["width"].to_numpy(float)
            line |= _share("coverage", frame["inside"].to_numpy(float))
            line |= _figure("width", np.median(widths), intervals.of_median(widths))
    return line


def _figure(name: str, value: Any, interval: intervals.Interval) -> dict[str, Any]:
    return {name: float(value), f"{name}_low": interval[0], f"{name}_high": interval[1]}


def _share(name: str, hits: NDArray[Any]) -> dict[str, Any]:
    return _figure(name, hits.mean(), intervals.of_share(hits))


def _mean(name: str, values: NDArray[Any], is_probability: bool) -> dict[str, Any]:
    low, high = intervals.of_mean(values)
    ends = (max(low, 0.0), min(high, 1.0)) if is_probability else (low, high)
    return _figure(name, values.mean(), ends)


def _quality_intervals(
    quality: Quality, truth: NDArray[Any], decisions: NDArray[Any], scores: NDArray[Any]
) -> dict[str, intervals.Interval]:
    """For each of the measures that rests on enough rows."""
    measures, ends = quality.measures, {}
    if quality.confusion is not None:
        ends["accuracy"] = intervals.of_share(decisions == truth)
        counts = np.unique(truth, return_counts=True)[1].tolist()
        if "auc" in measures and min(counts) >= MIN_ROWS:
            ends["auc"] = intervals.of_auc(measures["auc"], counts)
        if "log_loss" in measures:
            ends["log_loss"] = intervals.of_ratio(log_losses(scores, truth))
    if "spearman" in measures:
        ends["spearman"] = intervals.of_correlation(measures["spearman"], len(truth))
    if "rmse" in measures:
        errors = scores - truth
        if "r2" in measures:
            least, most = intervals.of_ratio(np.square(errors), np.square(truth - truth.mean()))
            ends["r2"] = 1 - most, 1 - least
        least, most = intervals.of_ratio(np.square(errors))
        ends["rmse"] = least**0.5, most**0.5
        ends["mae"], ends["bias"] = intervals.of_ratio(np.abs(errors)), intervals.of_mean(errors)
    return ends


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
