"""The check of calibrated predictions."""

import math

from xai_torch.calibration.reliability import Reliability, missed_levels
from xai_torch.viz.findings import Check
from xai_torch.wording import number

# A calibrator that adds this much error is of no use, even if unlucky calibration rows explain it.
_LARGE_RISE = 0.075


def check_reliability(result: Reliability) -> Check:
    """Fails if calibration leaves an error, or does harm, beyond what chance explains."""
    if result.width == math.inf:
        return Check(
            False, "There were too few calibration rows to test a finite interval on others."
        )
    fault = _remaining_error(result) or _raised_error(result) or _harm(result)
    if fault is None:
        return Check(True, str(result))
    return Check(False, f"{result} {fault}, so do not rely on the calibrated numbers.")


def _remaining_error(result: Reliability) -> str | None:
    if result.error_after is not None and result.error_limit is not None:
        if result.error_after <= result.error_limit:
            return None
        return "The error is more than chance explains"
    if (missed := missed_levels(result)).empty:
        return None
    worst = missed.iloc[int((missed["observed"] - missed["stated"]).abs().argmax())]
    return (
        f"The {worst['stated'] * 100:g}% interval holds {worst['observed']:.1%}, where chance explains "
        f"{worst['least']:.1%} to {worst['most']:.1%}"
    )


def _raised_error(result: Reliability) -> str | None:
    before, after, limit = result.error_before, result.error_after, result.rise_limit
    if (
        before is None
        or after is None
        or limit is None
        or after - before <= max(limit, _LARGE_RISE)
    ):
        return None
    return f"Calibration raises the error by {after - before:.3f}, and needs more rows"


def _harm(result: Reliability) -> str | None:
    before, after, limit = result.loss_before, result.loss_after, result.loss_limit
    if before is None or after is None or limit is None or after <= limit:
        return None
    loss = (
        "mean squared error of the probability (Brier score)"
        if result.coverage is None
        else "mean absolute error"
    )
    return f"Calibration raises the {loss} from {number(before)} to {number(after)}, which is more than chance explains"
