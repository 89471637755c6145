"""How well calibrated predictions hold on rows that did not calibrate them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.calibration.conformal import dealt
from xai_torch.calibration.fitted import Fitted, Kinds
from xai_torch.calibration.rounding import rounding
from xai_torch.calibration.task import Task
from xai_torch.errors import InputError
from xai_torch.models.outputs import pick
from xai_torch.sampling.draws import stream
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.wording import counted, number

FOLDS = 5
_MOST_CROSSED_ROWS = 50_000
_BINS = 10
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

    def to_frame(self) -> pd.DataFrame:
        """The diagram's points: `stage`, `stated`, `observed` and `rows`."""
        return self._points.copy()

    def __repr__(self) -> str:
        rows = f"On {counted(self.n_rows, 'row')} that did not calibrate it"
        if self.crossed:
            rows = f"On {counted(self.n_rows, 'calibration row')}, each judged by a calibrator that left it out"
        if self.confidence is not None and self.width is not None:
            return (
                f"{rows}, the {self.confidence * 100:g}% interval holds {self.coverage:.1%} of the true values. "
                f"Its median width is {number(self.width)}."
            )
        before = "" if self.error_before is None else f"{self.error_before:.3f} before calibration and "
        return (
            f"{rows}, {self.quantity} is off by {before}{self.error_after:.3f}{' after' * bool(before)}, on average. "
            f"Chance alone gives about {self.chance:.3f}."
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
        raise InputError(f"Leaving rows out in turn needs {2 * FOLDS} of them, not {len(task.y)}. Pass other rows.")
    task = task.thinned(_MOST_CROSSED_ROWS)
    fold = dealt(torch.zeros_like(task.y), FOLDS, stream(task.seed, "folds"))
    for is_out in (fold == turn for turn in range(FOLDS)):
        fitted, out = Fitted(task.part(~is_out), kinds), task.part(is_out)
        is_known = fitted.context(out.rows, strict=False).group >= 0
        yield Trial(fitted, out.rows[is_known], out.y[is_known])


def reliability_of(task: Task, trials: Iterable[Trial], crossed: bool) -> Reliability:
    levels = sorted({*_LEVELS, task.confidence})
    frame = pd.concat([_judged(trial, levels) for trial in trials])
    n, target = len(frame), task.readout.target
    quantity = task.quantity.format("the predicted class" if target is None else target)
    if task.is_plain_regression:
        points = pd.DataFrame(
            {"stage": "after", "stated": levels, "observed": frame[levels].mean().tolist(), "rows": n}
        )
        # The calibration rows are a sample too.
        chance = (
            task.confidence * (1 - task.confidence) * (1 / n + 1 / float(frame["calibration_rows"].mean()))
        ) ** 0.5
        figures = task.confidence, float(frame[task.confidence].mean()), float(frame["width"].median())
        return Reliability(quantity, n, crossed, chance, points, None, None, *figures)
    stages = {stage: _binned(frame, stage) for stage in ("before", "after") if stage in frame}
    errors = {stage: float((own.stated - own.observed).abs() @ own.rows / n) for stage, own in stages.items()}
    after = stages["after"]
    chance = float(np.sqrt(2 / np.pi * after.stated * (1 - after.stated) * after.rows).sum() / n)
    points = pd.concat(stages.values(), ignore_index=True)
    return Reliability(quantity, n, crossed, chance, points, errors.get("before"), errors["after"])


def _judged(trial: Trial, levels: list[float]) -> pd.DataFrame:
    fitted, rows, y = trial
    task, context, evaluator = fitted.task, fitted.context(rows), Evaluator(fitted.task.box)
    raw, decisions = evaluator.predictions(rows)
    targets = task.readout.targets(decisions)
    own = evaluator.map(lambda units: fitted.calibrator(raw[units], targets[units], context.at(units))[:, 0], len(raw))
    columns: dict[str | float, Tensor] = {"after": own[:, 1], "width": own[:, 2] - own[:, 0]}
    if task.is_classifier:
        columns |= {"before": pick(task.box.outputs.probabilities(raw), targets), "event": y == targets}
    elif task.threshold is not None:
        columns["event"] = y <= task.threshold
    for level in levels * task.is_plain_regression:
        ends = fitted.at_confidence(level)(raw, targets, context)[:, 0]
        # A label on an end, as whole ones often are, must not fall out by rounding.
        slack = rounding(task.box.outputs) * (y.abs() + fitted.spread[task.output])
        columns[level] = (ends[:, 0] - slack <= y) & (y <= ends[:, 2] + slack)
    return pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()}).assign(
        calibration_rows=len(task.y)
    )


def _binned(frame: pd.DataFrame, stage: str) -> pd.DataFrame:
    bins = frame.groupby(np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], frame[stage]))
    points = bins.agg(stated=(stage, "mean"), observed=("event", "mean"), rows=("event", "size"))
    return points.assign(stage=stage)[["stage", "stated", "observed", "rows"]]
