"""What the calibrated explainers return."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.task import Task
from xai_torch.core.explanation import Explanation
from xai_torch.errors import printable
from xai_torch.rules.conditions import describe_row
from xai_torch.wording import aligned, number, table


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedPrediction(Explanation):
    """What weights and alternatives both start from.

    Attributes:
        prediction: `[n]` calibrated.
        prediction_interval: `[n, 2]`.
        model_prediction: `[n]` the model's own probability or value.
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
    """A calibrated prediction, and how much of it each feature's value accounts for.

    Attributes:
        feature_weights: `[n, d]` the prediction minus the prediction without the feature.
        feature_intervals: `[n, d, 2]`.
        uncalibrated_weights: `[n, d]` the same difference in `model_prediction`; None for the fast method.
        method: `"local"`, `"factual"` or `"fast"`.
        conditions: `[n, d]` from `"factual"`, what each weight is for, such as `age > 50`.
    """

    _weights = "feature_weights"

    feature_weights: Tensor
    feature_intervals: Tensor
    uncalibrated_weights: Tensor | None
    method: str
    conditions: NDArray[Any] | None = None

    def _describe(self) -> str:
        lines = largest_weights(self, 6)
        largest = max(abs(weight) for _, weight, _, _ in lines)
        cells = [
            (
                name,
                aligned(weight, largest, signed=True),
                f"[{aligned(low, largest)}, {aligned(high, largest)}]",
            )
            for name, weight, low, high in lines
        ]
        return f"{headline(self)}\nWeights:\n{table(cells)}"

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


def shared_fields(
    task: Task, rows: Tensor, raw: Tensor, decisions: Tensor, own: Tensor
) -> dict[str, Any]:
    """Those of a `CalibratedPrediction` but its notes, from each row's `own` low, point and high."""
    targets = task.readout.targets(decisions)
    return {
        "schema": task.box.schema,
        "rows": rows,
        "target": task.box.outputs.labels(targets),
        "predicted_class": task.readout.decided(raw, decisions),
        "prediction": own[:, 1],
        "prediction_interval": own[:, 0:3:2],
        "model_prediction": task.readout.read(raw, targets),
        "confidence": task.confidence if task.is_plain_regression else None,
        "quantity": task.quantity,
    }


def weight_fields(own: Tensor, without: Tensor) -> dict[str, Any]:
    """From low, point and high for each row, `own [n, 3]`, and `without [n, d, 3]` each feature."""
    weights = without.flip(-1).neg_().add_(own[:, 1, None, None])
    return {"feature_weights": weights[..., 1], "feature_intervals": weights[..., ::2]}


def headline(row: CalibratedPrediction) -> str:
    return f"Calibrated, {printable(row.quantity.format(row.target))} is {estimate(row)}"


def estimate(row: CalibratedPrediction) -> str:
    """One row's prediction and interval."""
    low, high = row.prediction_interval.tolist()
    if row.confidence is None:
        return f"{float(row.prediction):.3f} [{low:.3f}, {high:.3f}]"
    return f"{number(float(row.prediction), 4)}, {row.confidence * 100:g}% interval {number(low, 4)} to {number(high, 4)}"


def largest_weights(row: CalibratedExplanation, most: int) -> list[tuple[str, float, float, float]]:
    """One row's (condition, weight, low, high). Calibration has plateaus, so the model's own change breaks ties."""
    weights, intervals = row.feature_weights.tolist(), row.feature_intervals.tolist()
    tie_breaks = weights if row.uncalibrated_weights is None else row.uncalibrated_weights.tolist()
    order = sorted(range(len(weights)), key=lambda j: (-abs(weights[j]), -abs(tie_breaks[j])))
    conditions = (
        describe_row(row.schema, row.rows) if row.conditions is None else row.conditions.tolist()
    )
    return [(conditions[j], weights[j], intervals[j][0], intervals[j][1]) for j in order[:most]]
