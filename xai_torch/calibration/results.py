"""What the calibrated explainers return."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.task import Task
from xai_torch.core.explanation import Explanation
from xai_torch.errors import printable
from xai_torch.wording import aligned, number, table

_PRINTED_LINES = 6
Line = tuple[str, float, float, float]
"""A condition, its number, and the ends of that number's interval."""


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedPrediction(Explanation):
    """What weights and alternatives both start from.

    Attributes:
        prediction: `[n]` calibrated.
        prediction_interval: `[n, 2]`.
        model_prediction: `[n]` the model's own probability or value, or its margin's sigmoid.
        confidence: The coverage of a regressor's interval; None for a probability.
        quantity: What is predicted, with `{}` for the target.
    """

    prediction: Tensor
    prediction_interval: Tensor
    model_prediction: Tensor
    confidence: float | None
    quantity: str


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedExplanation(CalibratedPrediction):
    """A calibrated prediction, and how much of it each of `p` players accounts for.

    Attributes:
        prediction, prediction_interval: `[n]` and `[n, 2]`, calibrated.
        model_prediction: `[n]` the model's own probability or value, or its margin's sigmoid.
        feature_weights: `[n, p]` the prediction minus the prediction without the player.
        feature_intervals: `[n, p, 2]`.
        uncalibrated_weights: `[n, p]` the same in `model_prediction`; None for the fast method.
        method: `"local"`, `"factual"` or `"fast"`.
        conditions: `[n, p]` from `"factual"`, what each weight is for, such as `age > 50`.
    """

    _weights = "feature_weights"

    feature_weights: Tensor
    feature_intervals: Tensor
    uncalibrated_weights: Tensor | None
    method: str
    conditions: NDArray[Any] | None = None

    def _describe(self) -> str:
        lines = largest_weights(self, _PRINTED_LINES)
        largest = max(abs(weight) for _, weight, _, _ in lines)
        return f"{headline(self)}\nWeights:\n{_table(lines, largest, signed=True)}"

    def _frame(self) -> pd.DataFrame:
        frame = self._long_frame(
            weight=self.feature_weights,
            weight_low=self.feature_intervals[..., 0],
            weight_high=self.feature_intervals[..., 1],
            prediction=self.prediction,
            prediction_low=self.prediction_interval[:, 0],
            prediction_high=self.prediction_interval[:, 1],
        )
        return frame if self.conditions is None else frame.assign(condition=self.conditions.ravel())


@dataclass(frozen=True, eq=False, repr=False)
class Alternatives(CalibratedPrediction):
    """What the calibrated prediction would be if one feature were otherwise.

    Attributes:
        conditions, features: Each what-if rule, such as `age > 50`, and the name of its feature.
        applies: `[n, rules]` which of them are a row's alternatives.
        alternative_predictions: `[n, rules]`; NaN for one that does not apply.
        alternative_intervals: `[n, rules, 2]`.
    """

    conditions: list[str]
    features: list[str]
    applies: Tensor
    alternative_predictions: Tensor
    alternative_intervals: Tensor

    def _describe(self) -> str:
        lines = furthest(self, _PRINTED_LINES)
        if not lines:
            return f"{headline(self)}\nNo feature can be changed on its own."
        size = 1.0 if self.confidence is None else max(abs(point) for _, point, _, _ in lines)
        return f"{headline(self)}\nWith one change, it would be:\n{_table(lines, size / 10)}"

    def _frame(self) -> pd.DataFrame:
        row, rule = self.applies.cpu().numpy().nonzero()
        points = self.alternative_predictions.cpu().numpy()[row, rule]
        intervals = self.alternative_intervals.cpu().numpy()[row, rule]
        columns = {
            "row": row,
            "feature": np.array(self.features, object)[rule],
            "condition": np.array(self.conditions, object)[rule],
            "target": self.target[row],
            "prediction": points,
            "prediction_low": intervals[:, 0],
            "prediction_high": intervals[:, 1],
            "change": points - self.prediction.cpu().numpy()[row],
        }
        return pd.DataFrame(columns)


class Predicted(NamedTuple):
    """The model's answers for some rows, and the column of each that is explained."""

    rows: Tensor
    raw: Tensor
    decisions: Tensor
    targets: Tensor

    def fields(self, task: Task, estimates: Tensor) -> dict[str, Any]:
        """Those of a `CalibratedPrediction` but notes and players, from low, point and high."""
        return {
            "schema": task.box.schema,
            "rows": self.rows,
            "target": task.box.outputs.labels(self.targets),
            "predicted_class": task.target.decided(self.raw, self.decisions),
            "prediction": estimates[:, 1],
            "prediction_interval": estimates[:, 0:3:2],
            "model_prediction": task.target.read(self.raw, self.targets),
            "confidence": task.confidence if task.is_plain_regression else None,
            "quantity": task.quantity,
        }


def weight_fields(estimates: Tensor, without: Tensor) -> dict[str, Any]:
    """From low, point and high of each row, `[n, 3]`, and `without` each player, `[n, p, 3]`."""
    weights = without.flip(-1).neg_().add_(estimates[:, 1, None, None])
    return {"feature_weights": weights[..., 1], "feature_intervals": weights[..., ::2]}


def headline(row: CalibratedPrediction) -> str:
    return f"Calibrated, {printable(row.quantity.format(row.target))} is {estimate(row)}"


def estimate(row: CalibratedPrediction) -> str:
    """One row's prediction and interval."""
    low, high = row.prediction_interval.tolist()
    if row.confidence is None:
        return f"{float(row.prediction):.3f} [{low:.3f}, {high:.3f}]"
    interval = f"{row.confidence * 100:g}% interval {number(low, 4)} to {number(high, 4)}"
    return f"{number(float(row.prediction), 4)}, {interval}"


def largest_weights(row: CalibratedExplanation, most: int) -> list[Line]:
    """Of one row. Calibration has plateaus, so the model's own change breaks ties."""
    weights, intervals = row.feature_weights.tolist(), row.feature_intervals.tolist()
    tie_breaks = weights if row.uncalibrated_weights is None else row.uncalibrated_weights.tolist()
    shown = np.arange(len(weights))[row.schema.shown_features(row.rows)].tolist()
    order = sorted(shown, key=lambda j: (-abs(weights[j]), -abs(tie_breaks[j])))
    conditions = row.player_labels() if row.conditions is None else row.conditions.tolist()
    return [(conditions[j], weights[j], intervals[j][0], intervals[j][1]) for j in order[:most]]


def furthest(row: Alternatives, most: int) -> list[Line]:
    """The alternatives that move one row's prediction most."""
    frame = row.to_frame().sort_values("change", key=lambda change: -change.abs(), kind="stable")
    columns = ["condition", "prediction", "prediction_low", "prediction_high"]
    return list(frame[:most][columns].itertuples(False, None))


def _table(lines: list[Line], size: float, signed: bool = False) -> str:
    cells = []
    for text, value, low, high in lines:
        interval = f"[{aligned(low, size)}, {aligned(high, size)}]"
        cells.append((text, aligned(value, size, signed=signed), interval))
    return table(cells)
