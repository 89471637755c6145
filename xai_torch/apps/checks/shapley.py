"""The checks of Shapley values."""

import pandas as pd
from torch import Tensor

from xai_torch.shapley.result import Attribution
from xai_torch.views.findings import Check
from xai_torch.wording import number


def check_shapley(shapley: Attribution, predictions: Tensor, epsilon: float, base: str = "The average") -> Check:
    """Against `predictions` from a separate call of the model."""
    gap = float((shapley.base_values + shapley.values.sum(1) + shapley.residual - predictions).abs().max())
    size = float((predictions.abs() + shapley.values.abs().sum(1)).max())
    parts = "Shapley values and the residual" if shapley.residual.any() else "Shapley values"
    finding = f"{base} plus each row's {parts} differs from a fresh call of the model by at most {number(gap, 2)}."
    return Check(gap <= _rounding(epsilon) * size, finding)


def check_ends(ends: pd.DataFrame, epsilon: float) -> Check:
    """From `LogicSHAP.check_ends`. The full coalition is `check_shapley`'s business."""
    allowed = 4 * ends["sampling_error"] + _rounding(epsilon) * ends["data_mean"].abs()
    excess = (ends["empty"] - ends["data_mean"]).abs() - allowed
    row, passed = ends.iloc[excess.argmax()], excess.max() <= 0
    finding = (
        f"Shapley values start from the background's average, {number(row['empty'], 4)}. That of the data is "
        f"{number(row['data_mean'], 4)}, which is {'' if passed else 'not '}within four sampling errors."
    )
    return Check(bool(passed), finding)


def _rounding(epsilon: float) -> float:
    """The share by which two calls of the model may differ."""
    return max(1e-4, 8 * epsilon)
