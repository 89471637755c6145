"""How well calibrated predictions hold on rows that did not calibrate them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.conformal import stratified_folds
from xai_torch.calibration.difficulty import ranges_of
from xai_torch.calibration.task import Calibration, Task
from xai_torch.calibration.venn_abers import rounding
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, printable
from xai_torch.models.targets import pick
from xai_torch.wording import counted, number

_FOLDS = 5
_MAX_CROSS_VALIDATED_ROWS = 50_000
_BINS = 10
# In standard errors. A sound calibrator passes each limit on all but about one run in a thousand.
_Z = 3.3
# The same for coverage, which is tested at several levels and on both sides.
_Z_LEVELS = 3.8
_COLUMNS = ["stage", "stated", "observed", "rows"]
_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_RANGES, _ROWS_PER_RANGE = 5, 20


@dataclass(frozen=True, eq=False, repr=False)
class Reliability:
    """A probability has errors, and plain regression a coverage. The other figures are None.

    Attributes:
        crossed: Whether the figures are from cross-validation of the calibration rows.
        error_before, error_after: The expected calibration error, over ten equal ranges. A
            regressor, or a model of margins or labels alone, has none before calibration.
        coverage, width: The share of rows inside their `confidence` interval, and its median width.
        chance: The error that exact probabilities would show on so many rows, or the coverage's
            standard error.
        error_limit: The largest `error_after` that chance in these and the calibration rows gives.
        rise_limit: The largest rise of the error that chance in these rows alone explains.
        loss_before, loss_after: A classifier's Brier score, or a regressor's mean absolute error.
        loss_limit: The largest `loss_after` that chance explains. Beyond it, calibration did harm.
        by_range: For plain regression, a line for each fifth of the model's predictions, kept
            within the bounds: its `low` and `high` end, `rows`, `coverage` and median `width`, and
            the `least` coverage that passes the report's check. Few rows or many ties give fewer.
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
    by_range: pd.DataFrame | None = None

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the reliability diagram.

        Returns:
            Its points, with the columns `stage`, `stated`, `observed` and `rows`.
        """
        return self._points[_COLUMNS].copy()

    def __repr__(self) -> str:
        rows = f"On {counted(self.n_rows, 'row')} that did not calibrate it"
        if self.crossed:
            rows = f"By cross-validation on {counted(self.n_rows, 'calibration row')}"
        if self.confidence is not None and self.width is not None:
            return (
                f"{rows}, the {self.confidence * 100:g}% interval holds {self.coverage:.1%} of the "
                f"true values. Its median width is {number(self.width)}.{self._on_ranges()}"
            )
        errors = f"{self.error_after:.3f}"
        if self.error_before is not None:
            errors = f"{self.error_before:.3f} before calibration and {errors} after"
        return (
            f"{rows}, the expected calibration error of {printable(self.quantity)} (the mean "
            f"difference between stated and observed shares) is {errors}. Chance alone gives about "
            f"{self.chance:.3f}, and at most {self.error_limit:.3f}."
        )

    def _on_ranges(self) -> str:
        if self.by_range is None or len(self.by_range) < 2:
            return ""
        *shares, last = (f"{share:.0%}" for share in self.by_range["coverage"])
        return (
            f" In {len(self.by_range)} ranges from the lowest predictions to the highest, it holds "
            f"{', '.join(shares)} and {last}."
        )


def can_cross_validate(task: Task) -> bool:
    return len(task.y) >= 2 * _FOLDS


def cross_validated(task: Task) -> Reliability:
    """Each fold is scored by a calibrator of the others."""
    if not can_cross_validate(task):
        raise InputError(
            f"Cross-validation needs {2 * _FOLDS} calibration rows, not {len(task.y)}. "
            "Pass other rows."
        )
    task = task.for_scoring().thinned(_MAX_CROSS_VALIDATED_ROWS)
    return _reliability(task, cross_scored(task), crossed=True)


def cross_scored(task: Task) -> pd.DataFrame:
    """A line for each calibration row, indexed by its position."""
    folds = stratified_folds(torch.zeros_like(task.y), _FOLDS, stream(task.seed, "folds"))
    frames = []
    for fold in range(_FOLDS):
        calibration = Calibration(task.subset(folds != fold))
        held_out = task.subset(folds == fold)
        is_known = calibration.group_of(held_out.rows, strict=False) >= 0
        known = held_out.subset(is_known)
        frame = _scored(calibration, known.rows, known.y, *known.predictions())
        frames.append(frame.set_axis((folds == fold).nonzero()[is_known, 0].tolist()))
    return pd.concat(frames)


def row_scores(calibration: Calibration, rows: Tensor, y: Tensor) -> pd.DataFrame:
    """A line for each of some other labelled rows."""
    return _scored(calibration, rows, y, *calibration.task.game.using().predictions(rows))


def on_held_out(calibration: Calibration, rows: Tensor, y: Tensor) -> Reliability:
    return _reliability(calibration.task, row_scores(calibration, rows, y), crossed=False)


def calibration_error(frame: pd.DataFrame, stage: str = "after") -> float:
    """The expected calibration error of scored rows."""
    bins = _binned(frame, stage)
    return float((bins.stated - bins.observed).abs() @ bins.rows / len(frame))


def chance_error(frame: pd.DataFrame) -> float:
    """The expected calibration error that exact probabilities would show on so many rows."""
    bins = _binned(frame, "after")
    deviations = np.sqrt(2 / np.pi * bins.stated * (1 - bins.stated) * bins.rows)
    return float(deviations.sum() / len(frame))


def _levels(task: Task) -> list[float]:
    return sorted({*_LEVELS, task.confidence})


def _reliability(task: Task, frame: pd.DataFrame, crossed: bool) -> Reliability:
    target = task.target.target
    quantity = task.quantity.format("the predicted class" if target is None else target)
    if task.is_plain_regression:
        figures = _coverages(frame, _levels(task), task.confidence)
    else:
        figures = _calibration_errors(frame)
    return Reliability(quantity, len(frame), crossed, **figures)


def missed_levels(result: Reliability) -> pd.DataFrame:
    """The points of a regressor's diagram that miss their coverage by more than chance."""
    points = result._points
    return points[~points["observed"].between(points["least"], points["most"])]


def _coverages(frame: pd.DataFrame, levels: list[float], confidence: float) -> dict[str, Any]:
    n, calibration_rows = len(frame), float(frame["calibration_rows"].mean())
    # The calibration rows are a sample too.
    noise = math.sqrt(1 / n + 1 / calibration_rows)
    rows_per_table = calibration_rows / float(frame["groups"].max())
    stated = np.array(levels)
    # Ranks are rounded outward and ties with an end are inside, so a sound interval may hold more.
    ties = frame[[f"on an end {level}" for level in levels]].mean().to_numpy()
    highest = stated + 2 / (rows_per_table + 1) + ties
    observed = frame[levels].mean().tolist()
    points = pd.DataFrame({"stage": "after", "stated": levels, "observed": observed, "rows": n})
    points["least"] = _moved(stated, -_Z_LEVELS * noise)
    points["most"] = _moved(highest, _Z_LEVELS * noise)
    return {
        "chance": math.sqrt(confidence * (1 - confidence)) * noise,
        "_points": points,
        "confidence": confidence,
        "coverage": float(frame[confidence].mean()),
        "width": float(frame["width"].median()),
        "by_range": _by_range(frame, confidence, calibration_rows),
        **_losses(frame["error before"], frame["error after"], rows_per_table),
    }


def _by_range(frame: pd.DataFrame, confidence: float, calibration_rows: float) -> pd.DataFrame:
    ranges = ranges_of(frame["prediction"].to_numpy(), _RANGES, _ROWS_PER_RANGE)
    lines = (
        frame.rename(columns={confidence: "inside"})
        .groupby(ranges)
        .agg(
            low=("prediction", "min"),
            high=("prediction", "max"),
            rows=("prediction", "size"),
            coverage=("inside", "mean"),
            width=("width", "median"),
        )
    )
    # No range is promised its coverage, so it may miss half as often again, and more by chance.
    tolerated = np.array(1 - 1.5 * (1 - confidence))
    noise = np.sqrt(1 / lines["rows"].to_numpy() + 1 / calibration_rows)
    return lines.assign(least=_moved(tolerated, -_Z * noise))


def _moved(shares: NDArray[np.float64], by: float | NDArray[np.float64]) -> NDArray[np.float64]:
    """On the arcsine scale, where any share of n rows has the standard error 1 / sqrt(n)."""
    angles = np.arcsin(np.sqrt(shares.clip(0, 1))) + by / 2
    return np.asarray(np.sin(angles.clip(0, np.pi / 2)) ** 2)


def _calibration_errors(frame: pd.DataFrame) -> dict[str, Any]:
    n, calibration_rows = len(frame), float(frame["calibration_rows"].mean())
    stages = {stage: _binned(frame, stage) for stage in ("before", "after") if stage in frame}
    errors = {stage: calibration_error(frame, stage) for stage in stages}
    bins = stages["after"]
    figures = {
        "chance": chance_error(frame),
        "_points": pd.concat(stages.values(), ignore_index=True),
        "error_before": errors.get("before"),
        "error_after": errors["after"],
        "error_limit": _error_limit(bins, calibration_rows),
    }
    if "before" not in frame:
        return figures
    # A step of m rows has an interval about 1 / m wide, and adds p (1 - p) / m to the Brier score.
    cost = float(frame["width"].mean()) / 4
    before, after = ((frame[stage] - frame["event"]) ** 2 for stage in ("before", "after"))
    # The difference of two errors, each a sum of half-normal deviations.
    figures["rise_limit"] = _Z * math.sqrt(2 * (1 - 2 / np.pi) * _outcome_variances(bins).sum() / n)
    return figures | _losses(before, after, calibration_rows, cost)


def _outcome_variances(bins: pd.DataFrame) -> "pd.Series[float]":
    """Each bin's part in the variance of a row's outcome."""
    # From what happened, or a calibrator that wrongly states even odds would widen its own limit.
    rates = (bins["observed"] * bins["rows"] + 1) / (bins["rows"] + 2)
    return rates * (1 - rates) * bins["rows"] / float(bins["rows"].sum())


def _error_limit(bins: pd.DataFrame, calibration_rows: float) -> float:
    """A sound calibrator's error: a half-normal deviation a bin, and its pull to even odds."""
    variances = _outcome_variances(bins) * (1 / float(bins.rows.sum()) + 1 / calibration_rows)
    # If the model is always right, rank r gets r / (r + 1). That varies by about one row's share.
    mean = np.sqrt(2 / np.pi * variances).sum() + math.log(calibration_rows) / calibration_rows
    deviation = np.sqrt((1 - 2 / np.pi) * variances.sum() + 1 / calibration_rows**2)
    return float(mean + _Z * deviation)


def _losses(
    before: "pd.Series[float]",
    after: "pd.Series[float]",
    calibration_rows: float,
    cost: float = 0.0,
) -> dict[str, float]:
    """From each row's loss. `cost` is what a sound calibrator adds if the model needed none."""
    loss = float(before.mean())
    # A level that is estimated from m rows adds 1 / m of the loss, times a chi-squared variable.
    calibration_noise = loss * _Z**2 / calibration_rows
    test_noise = _Z * float((after - before).std(ddof=0)) / math.sqrt(len(after))
    limit = loss + cost + calibration_noise + test_noise
    return {"loss_before": loss, "loss_after": float(after.mean()), "loss_limit": limit}


def _scored(
    calibration: Calibration, rows: Tensor, y: Tensor, raw: Tensor, decisions: Tensor
) -> pd.DataFrame:
    """A line for each of some labelled rows that the calibrator has not seen."""
    task = calibration.task
    game = task.game.using()
    context = calibration.context(rows, raw)
    targets = task.target.targets(decisions)
    estimates = game.map(
        lambda at: calibration.calibrator(raw[at], targets[at], context.at(at))[:, 0], len(raw)
    )
    columns: dict[str | float, Tensor] = {"after": estimates[:, 1]}
    columns["width"] = estimates[:, 2] - estimates[:, 0]
    calibration_rows = len(task.y)
    if task.is_classifier:
        columns["event"] = y == targets
        if not task.box.outputs.lacks_probabilities:
            columns["before"] = pick(task.box.outputs.probabilities(raw), targets)
    elif task.threshold is not None:
        columns["event"] = y <= task.threshold
        # The other half gives the scores.
        calibration_rows = max(1, calibration_rows // 2)
    else:
        # A label on an end, as whole ones often are, must not fall out by rounding.
        slack = rounding(task.box.outputs) * (y.abs() + calibration.spread[task.output])
        columns["prediction"] = pick(raw, targets).clamp(*calibration.anchor.bounds)
        errors = {"error before": y - pick(raw, targets), "error after": y - estimates[:, 1]}
        columns |= {
            name: error.abs().masked_fill(error.abs() <= slack, 0.0)
            for name, error in errors.items()
        }
        for level in _levels(task):
            ends = calibration.at_confidence(level)(raw, targets, context)[:, 0, ::2]
            columns[level] = (ends[:, 0] - slack <= y) & (y <= ends[:, 1] + slack)
            columns[f"on an end {level}"] = (ends - y[:, None]).abs().amin(1) <= slack
    frame = pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()})
    return frame.assign(calibration_rows=calibration_rows, groups=calibration.group_count)


def _binned(frame: pd.DataFrame, stage: str) -> pd.DataFrame:
    bins = frame.groupby(np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], frame[stage]))
    points = bins.agg(stated=(stage, "mean"), observed=("event", "mean"), rows=("event", "size"))
    return points.assign(stage=stage)[_COLUMNS]
