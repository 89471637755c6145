"""The range that a regressor's labels cannot leave, such as that of a count or a probability."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import TypeAlias

import torch
from torch import Tensor

from xai_torch.errors import InputError
from xai_torch.wording import number

Bounds: TypeAlias = tuple[float, float]
BoundsLike: TypeAlias = str | Sequence[float | None] | None
UNBOUNDED: Bounds = (-math.inf, math.inf)
# If a bound only seems to hold on n labels, it costs under 1 / (e n) of the coverage.
_MIN_ROWS = 50
# So many labels are expected beyond a bound that has none: a chance of 5% if it is no bound.
_MISSING_LABELS = 3
_FAR_SHARE = 0.05


def given_bounds(bounds: BoundsLike, y: Tensor) -> Bounds | None:
    """The user's argument as two numbers, or None if they are to be found from the labels."""
    if isinstance(bounds, str) and bounds == "auto":
        return None
    if bounds is None:
        return UNBOUNDED
    low = high = math.nan
    match bounds:
        case [Real() | None as first, Real() | None as second]:
            low = -math.inf if first is None else float(first)
            high = math.inf if second is None else float(second)
    if not low < high:
        raise InputError(
            '`bounds` is "auto", None, or the least and the greatest possible label, such as '
            f"(0, 100) or (0, None), not {bounds!r}."
        )
    if y.min() < low or y.max() > high:
        raise InputError(
            f"y_cal runs from {float(y.min()):g} to {float(y.max()):g}, which is outside "
            f"bounds={bounds!r}. Widen them, or leave those rows out."
        )
    return low, high


def natural_bounds(y: Tensor, predictions: Tensor) -> Bounds:
    """0 for counts, 0 and 1 for shares, and 0 or 100 for other labels that are seen to stop there.

    The least and the greatest label are never bounds: new rows pass those.
    """
    if len(y) < _MIN_ROWS or y.min() < 0:
        return UNBOUNDED
    # A model that is often far outside the labels does not share their scale, or their bounds.
    span = y.max() - y.min()
    is_far = (predictions < y.min() - span) | (predictions > y.max() + span)
    if is_far.double().mean() > _FAR_SHARE:
        return UNBOUNDED
    if y.max() <= 1:
        return 0.0, 1.0
    residuals = (y - predictions).sort().values
    # How many labels would lie beyond each bound, if any row could have any residual.
    below = torch.searchsorted(residuals, -predictions).sum() / len(y)
    above = (len(y) - torch.searchsorted(residuals, 100 - predictions, right=True)).sum() / len(y)
    is_count = bool((y == y.round()).all())
    low = 0.0 if is_count or below >= _MISSING_LABELS else -math.inf
    is_percentage = y.max() <= 100 and above >= _MISSING_LABELS
    return (0.0, 100.0) if is_percentage else (low, math.inf)


def bounds_notes(bounds: Bounds, is_given: bool) -> list[str]:
    low, high = bounds
    if bounds == UNBOUNDED:
        return []
    within = f"between {number(low)} and {number(high)}"
    if high == math.inf:
        within = f"at or above {number(low)}"
    elif low == -math.inf:
        within = f"at or below {number(high)}"
    cause = "" if is_given else ", as all calibration labels are"
    return [f"Calibrated predictions and their intervals are kept {within}{cause}."]
