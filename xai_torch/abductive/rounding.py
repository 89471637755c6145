"""Short ends for ranges that stop on a value of the data, where they cannot be rounded inward."""

from dataclasses import replace

import torch
from torch import Tensor

from xai_torch.abductive.ranges import Ranges
from xai_torch.distributions.marginals import Marginals

# Greater powers of ten are not exact in float64.
_MOST_DECIMALS = 22
_LEAST_DIGITS, _MOST_DIGITS = 4, 12


def rounded_outward(ranges: Ranges, data: Marginals, rows: Tensor, witnesses: Tensor) -> Ranges:
    """Such ends with fewer digits, as far as that admits no further value of the data, and no witness.

    Nothing that is drawn from the data changes sides, so every share stays as it was.
    """
    low, high, ordered = ranges.low, ranges.high, data.ordered
    # The other kinds of number are short already.
    is_float64 = [
        f.levels is None and f.clock is None and not (f.whole or f.float32)
        for f in ranges.schema.features
    ]
    is_span = ranges.gaps.new_tensor(is_float64) & (low < high)
    before = torch.searchsorted(ordered, low.nan_to_num(0.0).T.contiguous()) - 1
    after = torch.searchsorted(ordered, high.nan_to_num(0.0).T.contiguous(), right=True)
    below = ordered.gather(1, before.clamp(min=0)).masked_fill(before < 0, -torch.inf).T
    above = (
        ordered.gather(1, after.clamp(max=data.count - 1))
        .masked_fill(after == data.count, torch.inf)
        .T
    )
    below = torch.where(witnesses < low, below.maximum(witnesses), below)
    above = torch.where(witnesses > high, above.minimum(witnesses), above)
    innermost = ranges.innermost(data, rows)
    least, greatest = innermost[..., 0], innermost[..., 1]
    return replace(
        ranges,
        low=torch.where(is_span & (low == least), -_rounded_up(-low, -below), low),
        high=torch.where(is_span & (high == greatest), _rounded_up(high, above), high),
    )


def _rounded_up(values: Tensor, limits: Tensor) -> Tensor:
    """For each value the shortest number from it up to, but short of, its limit."""
    shortest = values
    for decimals in range(_MOST_DECIMALS, -1, -1):
        scale = float(10**decimals)
        units = (values * scale).round()
        units = units + (units / scale < values)
        has_digits = (units.abs() >= 10 ** (_LEAST_DIGITS - 1)) & (units.abs() < 10**_MOST_DIGITS)
        shortest = torch.where(has_digits & (units / scale < limits), units / scale, shortest)
    return shortest
