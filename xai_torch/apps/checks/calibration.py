"""The check of calibrated predictions."""

import math

from xai_torch.calibration.reliability import Reliability
from xai_torch.views.findings import Check

_CALIBRATION_ERROR = 0.03


def check_reliability(result: Reliability) -> Check:
    if result.width == math.inf:
        return Check(False, "There were too few calibration rows to test a finite interval on others.")
    if result.coverage is not None and result.confidence is not None:
        passed = result.coverage >= result.confidence - 3 * result.chance
    else:
        passed = (result.error_after or 0) <= _CALIBRATION_ERROR + 3 * result.chance
    doubt = " That is more than chance explains, so do not rely on the calibrated numbers."
    return Check(passed, f"{result}{'' if passed else doubt}")
