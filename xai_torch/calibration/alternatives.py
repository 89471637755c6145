"""What `CalibratedExplainer.alternatives` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from xai_torch.calibration.result import CalibratedPrediction, headline
from xai_torch.wording import aligned, table

_PRINTED = 6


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
        if not (lines := furthest(self, _PRINTED)):
            return f"{headline(self)}\nNo feature can be changed on its own."
        size = 0.1 if self.confidence is None else max(abs(point) for _, point, _, _ in lines) / 10
        cells = [
            (text, aligned(p, size), f"[{aligned(low, size)}, {aligned(high, size)}]")
            for text, p, low, high in lines
        ]
        return f"{headline(self)}\nWith one change, it would be:\n{table(cells)}"

    def _frame(self) -> pd.DataFrame:
        row, rule = self.applies.cpu().numpy().nonzero()
        points, intervals = (
            part.cpu().numpy()[row, rule]
            for part in (self.alternative_predictions, self.alternative_intervals)
        )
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


def furthest(row: Alternatives, most: int) -> list[tuple[str, float, float, float]]:
    """One row's (condition, prediction, low, high) that move its prediction most."""
    frame = row.to_frame().sort_values("change", key=lambda change: -change.abs(), kind="stable")[
        :most
    ]
    return list(
        frame[["condition", "prediction", "prediction_low", "prediction_high"]].itertuples(
            False, None
        )
    )
