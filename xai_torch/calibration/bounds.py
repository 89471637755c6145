"""The range that a regressor's labels cannot leave, such as that of a count or a probability."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xai_torch.errors import InputError
from xai_torch.wording import number

Bounds: TypeAlias = tuple[float, float]
BoundsLike: TypeAlias = str | Sequence[float | None] | None
UNBOUNDED: Bounds = (-math.inf, math.inf)
# If a bound only seems to hold on n labels, it costs under 1 / (e n) of the coverage.
_MIN_ROWS = 20
# Fewer labels than this look like counts or shares too easily, so a residual must reach a bound.
_MANY_ROWS = 50
# So many labels are expected beyond a bound that has none: a chance of 5% if it is no bound.
_MISSING_LABELS = 3
_FAR_SHARE = 0.05


class Anchor(NamedTuple):
    """The value from which a row's residual is measured: its prediction, moved within the bounds.

    An interval around an impossible prediction would be cut to nothing, or nearly.

    Attributes:
        shift: The model's bias. It comes off first, since it may be all that is out of bounds.
    """

    bounds: Bounds
    shift: float
    is_count: bool

    @classmethod
    def fitted(cls, bounds: Bounds, y: Tensor, predictions: Tensor) -> "Anchor":
        if bounds == UNBOUNDED:
            return cls(bounds, 0.0, False)
        shift = float(np.median((y - predictions).cpu().numpy()))
        return cls(bounds, shift, bounds[0] == 0 and _are_whole(y))

    def __call__(self, predictions: Tensor) -> Tensor:
        return (predictions + self.shift).clamp(*self.bounds)

    def estimates(self, predictions: Tensor, offsets: Tensor) -> Tensor:
        """`[n, 1, 3]` low, point and high, from their offsets."""
        found = (self(predictions)[:, None, None] + offsets).clamp(*self.bounds)
        if self.is_count:
            # Small counts are often 0, and an end such as 0.1 would miss all of those.
            low = found[..., :1]
            found = torch.cat([low.masked_fill(low < 1, 0.0), found[..., 1:]], -1)
        return found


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
    top = 1.0 if y.max() <= 1 else 100.0
    residuals = (y - predictions).sort().values
    # How many labels would lie beyond each bound, if any row could have any residual.
    below = torch.searchsorted(residuals, -predictions).sum() / len(y)
    above = (len(y) - torch.searchsorted(residuals, top - predictions, right=True)).sum() / len(y)
    are_many = len(y) >= _MANY_ROWS
    if top == 1 and (are_many or above > 0):
        return 0.0, 1.0
    is_count_or_share = (top == 1 or _are_whole(y)) and (are_many or below > 0)
    low = 0.0 if is_count_or_share or below >= _MISSING_LABELS else -math.inf
    is_percentage = y.max() <= 100 and above >= _MISSING_LABELS
    return (0.0, 100.0) if is_percentage else (low, math.inf)


def _are_whole(y: Tensor) -> bool:
    return bool((y == y.round()).all())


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
