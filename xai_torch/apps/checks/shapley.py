"""The checks of Shapley values."""

import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.layouts import Encoded
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.shapley.result import Attribution, close_gap
from xai_torch.viz.findings import Check
from xai_torch.wording import counted, number

# Two estimates may be apart by so many of their standard errors, and this share of their size.
_STANDARD_ERRORS, _SHARE = 3, 0.05
_RECHECKED_ROWS = 2


def shapley_checks(
    shap: LogicSHAP, values: Attribution, predictions: Tensor, epsilon: float
) -> list[Check]:
    checks = []
    # A baseline or a user's distribution need not have the data's mean.
    if shap._game.distribution is None:
        checks.append(check_ends(shap.check_ends(Encoded(values.rows)), epsilon))
    start = f"The {values._start}"
    checks.append(check_shapley(values, predictions, epsilon, start, bool(shap._membership)))
    some = values[:_RECHECKED_ROWS]
    return [*checks, check_second_estimate(some, shap._second_estimate(some.rows), epsilon)]


def check_shapley(
    shapley: Attribution,
    predictions: Tensor,
    epsilon: float,
    base: str = "The average",
    has_membership: bool = False,
) -> Check:
    """Whether the values add up to `predictions`, which are from a separate call of the model.

    The result's `residual` is whatever is missing, so it proves nothing. Only rules on membership
    may leave one, and its size then follows from the raw values.
    """
    total = predictions - shapley.base_values
    left = torch.zeros_like(total)
    if has_membership:
        raw = shapley.raw_values
        is_scaled = set(shapley.status) <= {"ok", "tied"}
        left = total - (close_gap(raw, total) if is_scaled else raw).sum(1)
    gaps = (total - left - shapley.values.sum(1)).abs()
    sizes = predictions.abs() + shapley.base_values.abs() + shapley.values.abs().sum(1)
    allowed = _rounding(epsilon) * sizes.max()
    finding = (
        f"{base} plus each row's Shapley values differs from a fresh call of the model by at most "
        f"{number(float(gaps.max()), 2)}"
    )
    if left.abs().max() > allowed:
        finding += (
            f", beside up to {number(float(left.abs().max()), 2)} that the rules give to no feature"
        )
    return Check(bool(gaps.max() <= allowed), f"{finding}.")


def check_second_estimate(first: Attribution, second: Attribution, epsilon: float) -> Check:
    """Whether each player got its share. `second` is of the same rows, from other draws."""
    distance = (first.values - second.values).norm(dim=1)
    size = second.values.norm(dim=1)
    allowed = (
        _STANDARD_ERRORS * torch.hypot(first.stderr, second.stderr).norm(dim=1) + _SHARE * size
    )
    passed = bool((distance <= allowed + _rounding(epsilon) * second.predictions.abs()).all())
    share = float(distance.sum() / (size.sum() or 1.0))
    finding = (
        f"The Shapley values of {counted(len(first), 'row')} were worked out again, with other "
        f"random draws. The two differ by {share:.1%} of their size, which is "
        f"{'no ' if passed else ''}more than sampling explains."
    )
    return Check(passed, finding)


def check_ends(ends: pd.DataFrame, epsilon: float) -> Check:
    """From `LogicSHAP.check_ends`. The full coalition is `check_shapley`'s business."""
    allowed = 4 * ends["sampling_error"] + _rounding(epsilon) * ends["data_mean"].abs()
    excess = (ends["empty"] - ends["data_mean"]).abs() - allowed
    row, passed = ends.iloc[excess.argmax()], excess.max() <= 0
    finding = (
        f"Shapley values start from an average of {number(row['empty'], 4)}. That of the data is "
        f"{number(row['data_mean'], 4)}, which is {'' if passed else 'not '}within four sampling "
        "errors."
    )
    return Check(bool(passed), finding)


def _rounding(epsilon: float) -> float:
    """The share by which two calls of the model may differ."""
    return max(1e-4, 8 * epsilon)
