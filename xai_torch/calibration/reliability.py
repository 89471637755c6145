"""How well calibrated predictions hold on rows that did not calibrate them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.conformal import dealt
from xai_torch.calibration.fitted import Fitted, Kinds
from xai_torch.calibration.rounding import rounding
from xai_torch.calibration.task import Task
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, printable
from xai_torch.models.targets import pick
from xai_torch.wording import counted, number

FOLDS = 5
_MOST_CROSSED_ROWS = 50_000
_BINS = 10
# In standard errors. A sound calibrator passes each limit on all but about one run in a thousand.
_Z = 3.3
# The same for coverage, which is tested at several levels and on both sides.
_Z_LEVELS = 3.8
_COLUMNS = ["stage", "stated", "observed", "rows"]
_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True, eq=False, repr=False)
class Reliability:
    """A probability has errors, and plain regression a coverage. The other figures are None.

    Attributes:
        crossed: Whether the rows are the calibration rows, each judged by a calibrator that left it out.
        error_before, error_after: The mean gap between stated and observed shares, over ten equal ranges. A regressor
            states no probability before calibration.
        coverage, width: The share of rows inside their `confidence` interval, and its median width.
        chance: The error that exact probabilities would show on so many rows, or the coverage's standard error.
        error_limit: The largest `error_after` that chance explains, in these rows and in the calibration rows.
        rise_limit: The largest rise from `error_before` to `error_after` that chance in these rows alone explains.
        loss_before, loss_after: The Brier score of a classifier, or the mean absolute error of a regressor's value.
        loss_limit: The largest `loss_after` that chance explains. Beyond it, calibration has done harm.
    """

    quantity: str
    n_rows: int
    crossed: bool
    chance: float
    _points: pd.DataFrame
    error_before: float | None = None
    error_after: float | None = None
    confidence: float | None = None
    coverage: float | None = None
    width: float | None = None
    error_limit: float | None = None
    rise_limit: float | None = None
    loss_before: float | None = None
    loss_after: float | None = None
    loss_limit: float | None = None

    def to_frame(self) -> pd.DataFrame:
        """The diagram's points: `stage`, `stated`, `observed` and `rows`."""
        return self._points[_COLUMNS].copy()

    def __repr__(self) -> str:
        rows = f"On {counted(self.n_rows, 'row')} that did not calibrate it"
        if self.crossed:
            rows = f"On {counted(self.n_rows, 'calibration row')}, each judged by a calibrator that left it out"
        if self.confidence is not None and self.width is not None:
            return (
                f"{rows}, the {self.confidence * 100:g}% interval holds {self.coverage:.1%} of the true values. "
                f"Its median width is {number(self.width)}."
            )
        errors = f"{self.error_after:.3f}"
        if self.error_before is not None:
            errors = f"{self.error_before:.3f} before calibration and {errors} after"
        return (
            f"{rows}, the expected calibration error of {printable(self.quantity)} (the mean gap between stated and "
            f"observed shares) is {errors}. "
            f"Chance alone gives about {self.chance:.3f}, and at most {self.error_limit:.3f}."
        )


class Trial(NamedTuple):
    """Labelled rows, and a calibrator that has not seen them."""

    fitted: Fitted
    rows: Tensor
    y: Tensor


def can_cross(task: Task) -> bool:
    return len(task.y) >= 2 * FOLDS


def crossed_trials(task: Task, kinds: Kinds) -> Iterator[Trial]:
    if not can_cross(task):
        raise InputError(
            f"Leaving rows out in turn needs {2 * FOLDS} of them, not {len(task.y)}. Pass other rows."
        )
    task = task.thinned(_MOST_CROSSED_ROWS)
    fold = dealt(torch.zeros_like(task.y), FOLDS, stream(task.seed, "folds"))
    for is_out in (fold == turn for turn in range(FOLDS)):
        fitted, out = Fitted(task.part(~is_out), kinds), task.part(is_out)
        is_known = fitted.context(out.rows, strict=False).group >= 0
        yield Trial(fitted, out.rows[is_known], out.y[is_known])


def reliability_of(task: Task, trials: Iterable[Trial], crossed: bool) -> Reliability:
    levels = sorted({*_LEVELS, task.confidence})
    frame = pd.concat([_judged(trial, levels) for trial in trials])
    target = task.readout.target
    quantity = task.quantity.format("the predicted class" if target is None else target)
    figures = (
        _coverages(frame, levels, task.confidence)
        if task.is_plain_regression
        else _calibration_errors(frame)
    )
    return Reliability(quantity, len(frame), crossed, **figures)


def missed_levels(result: Reliability) -> pd.DataFrame:
    """The points of a regressor's diagram whose coverage is further from the stated one than chance explains."""
    points = result._points
    return points[~points["observed"].between(points["least"], points["most"])]


def _coverages(frame: pd.DataFrame, levels: list[float], confidence: float) -> dict[str, Any]:
    n, calibration_rows = len(frame), float(frame["calibration_rows"].mean())
    # The calibration rows are a sample too.
    noise = math.sqrt(1 / n + 1 / calibration_rows)
    rows_per_table = calibration_rows / float(frame["groups"].max())
    stated = np.array(levels)
    # Ranks are rounded outward, and labels that tie with an end are inside, so a sound interval may hold more.
    highest = (
        stated
        + 2 / (rows_per_table + 1)
        + frame[[f"on an end {level}" for level in levels]].mean().to_numpy()
    )
    points = pd.DataFrame(
        {"stage": "after", "stated": levels, "observed": frame[levels].mean().tolist(), "rows": n}
    )
    points["least"], points["most"] = (
        _moved(stated, -_Z_LEVELS * noise),
        _moved(highest, _Z_LEVELS * noise),
    )
    return {
        "chance": math.sqrt(confidence * (1 - confidence)) * noise,
        "_points": points,
        "confidence": confidence,
        "coverage": float(frame[confidence].mean()),
        "width": float(frame["width"].median()),
        **_losses(frame["error before"], frame["error after"], rows_per_table),
    }


def _moved(shares: NDArray[np.float64], by: float) -> NDArray[np.float64]:
    """Shares moved on the arcsine scale, where the standard error of one from n rows is 1 / sqrt(n) at any size."""
    angles = np.arcsin(np.sqrt(shares.clip(0, 1))) + by / 2
    return np.asarray(np.sin(angles.clip(0, np.pi / 2)) ** 2)


def _calibration_errors(frame: pd.DataFrame) -> dict[str, Any]:
    n, calibration_rows = len(frame), float(frame["calibration_rows"].mean())
    stages = {stage: _binned(frame, stage) for stage in ("before", "after") if stage in frame}
    errors = {
        stage: float((bins.stated - bins.observed).abs() @ bins.rows / n)
        for stage, bins in stages.items()
    }
    bins = stages["after"]
    figures = {
        "chance": float(np.sqrt(2 / np.pi * bins.stated * (1 - bins.stated) * bins.rows).sum() / n),
        "_points": pd.concat(stages.values(), ignore_index=True),
        "error_before": errors.get("before"),
        "error_after": errors["after"],
        "error_limit": _error_limit(bins, calibration_rows),
    }
    if "before" not in frame:
        return figures
    # A step fitted to m rows has an interval about 1 / m wide, and adds p (1 - p) / m to the Brier score.
    cost = float(frame["width"].mean()) / 4
    before, after = ((frame[stage] - frame["event"]) ** 2 for stage in ("before", "after"))
    # The difference of two errors, each a sum of half-normal gaps.
    figures["rise_limit"] = _Z * math.sqrt(2 * (1 - 2 / np.pi) * _outcome_variances(bins).sum() / n)
    return figures | _losses(before, after, calibration_rows, cost)


def _outcome_variances(bins: pd.DataFrame) -> "pd.Series[float]":
    """Each bin's part in the variance of a row's outcome."""
    # From what happened, or a calibrator that wrongly states even odds would widen its own limit.
    rates = (bins["observed"] * bins["rows"] + 1) / (bins["rows"] + 2)
    return rates * (1 - rates) * bins["rows"] / float(bins["rows"].sum())


def _error_limit(bins: pd.DataFrame, calibration_rows: float) -> float:
    """A sound calibrator's error is a sum of half-normal gaps, one for each bin, and its pull toward even odds."""
    variances = _outcome_variances(bins) * (1 / float(bins.rows.sum()) + 1 / calibration_rows)
    # Where the model is always right, the row of rank r gets r / (r + 1). That pull varies by about one row's share.
    mean = np.sqrt(2 / np.pi * variances).sum() + math.log(calibration_rows) / calibration_rows
    deviation = np.sqrt((1 - 2 / np.pi) * variances.sum() + 1 / calibration_rows**2)
    return float(mean + _Z * deviation)


def _losses(
    before: "pd.Series[float]",
    after: "pd.Series[float]",
    calibration_rows: float,
    cost: float = 0.0,
) -> dict[str, float]:
    """From each row's loss. `cost` is what a sound calibrator is expected to add where the model needed none."""
    loss = float(before.mean())
    # A level that is estimated from m rows adds 1 / m of the loss, times a chi-squared variable.
    calibration_noise = loss * _Z**2 / calibration_rows
    test_noise = _Z * float((after - before).std(ddof=0)) / math.sqrt(len(after))
    limit = loss + cost + calibration_noise + test_noise
    return {"loss_before": loss, "loss_after": float(after.mean()), "loss_limit": limit}


def _judged(trial: Trial, levels: list[float]) -> pd.DataFrame:
    fitted, rows, y = trial
    task, context, evaluator = fitted.task, fitted.context(rows), Game(fitted.task.box)
    raw, decisions = evaluator.predictions(rows)
    targets = task.readout.targets(decisions)
    own = evaluator.map(
        lambda units: fitted.calibrator(raw[units], targets[units], context.at(units))[:, 0],
        len(raw),
    )
    columns: dict[str | float, Tensor] = {"after": own[:, 1], "width": own[:, 2] - own[:, 0]}
    calibration_rows = len(task.y)
    if task.is_classifier:
        columns |= {
            "before": pick(task.box.outputs.probabilities(raw), targets),
            "event": y == targets,
        }
    elif task.threshold is not None:
        columns["event"] = y <= task.threshold
        # The other half gives the scores.
        calibration_rows = max(1, calibration_rows // 2)
    else:
        # A label on an end, as whole ones often are, must not fall out by rounding.
        slack = rounding(task.box.outputs) * (y.abs() + fitted.spread[task.output])
        errors = {"error before": y - pick(raw, targets), "error after": y - own[:, 1]}
        columns |= {
            name: error.abs().masked_fill(error.abs() <= slack, 0.0)
            for name, error in errors.items()
        }
        for level in levels:
            ends = fitted.at_confidence(level)(raw, targets, context)[:, 0, ::2]
            columns[level] = (ends[:, 0] - slack <= y) & (y <= ends[:, 1] + slack)
            columns[f"on an end {level}"] = (ends - y[:, None]).abs().amin(1) <= slack
    frame = pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()})
    return frame.assign(calibration_rows=calibration_rows, groups=fitted.group_count)


def _binned(frame: pd.DataFrame, stage: str) -> pd.DataFrame:
    bins = frame.groupby(np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], frame[stage]))
    points = bins.agg(stated=(stage, "mean"), observed=("event", "mean"), rows=("event", "size"))
    return points.assign(stage=stage)[_COLUMNS]
