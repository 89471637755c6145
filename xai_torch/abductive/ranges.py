"""The ranges of widened reasons beside a distribution: draws within them, and their ends."""

from dataclasses import replace

import torch
from torch import Tensor

from xai_torch.blocks import in_blocks
from xai_torch.data.feature_box import Regions, below
from xai_torch.distributions.marginals import Marginals

_BLOCK_CELLS = 2**22
# Greater powers of ten are not exact in float64.
_MOST_DECIMALS = 22
_LEAST_DIGITS = 4
_MOST_DIGITS = 12


def draw_within(
    ranges: Regions, feature: int, marginals: Marginals, uniforms: Tensor, fallback: Tensor
) -> Tensor:
    """`[rows, draws]` a feature's values within each range, or `fallback` if that has no mass."""
    missing = (marginals.missing_share[feature] * ranges.missing[:, feature])[:, None]
    if ranges.schema.features[feature].levels is None:
        low, high = (end[:, None] for end in ranges.ends(feature))
        mass = marginals.share_between(feature, low, high)
        start = marginals.share_between(feature, torch.full_like(low, -torch.inf), below(low))
        values = marginals.number_at(feature, start + uniforms * (mass + missing)).clamp(low, high)
    else:
        allowed = ranges.codes(feature)
        running = (allowed * marginals.code_shares(feature, allowed.shape[1])).cumsum(1)
        mass = running[:, -1:]
        values = torch.searchsorted(running, uniforms * (mass + missing), right=True).double()
    values = values.masked_fill(uniforms * (mass + missing) >= mass, torch.nan)
    return torch.where(mass + missing > 0, values, fallback[:, None])


def hold_all(ranges: Regions, marginals: Marginals, proves: bool) -> Tensor:
    """`[rows, features]` whether a range holds all that can be drawn, or a proof's whole domain."""
    is_whole = (ranges.low == -torch.inf) & (ranges.high == torch.inf)
    for j, feature in enumerate(ranges.schema.features):
        if feature.levels is not None:
            is_drawn = marginals.code_shares(j, len(feature.all_levels)) > 0
            is_drawn[: int(marginals.level_counts[j])] |= proves
            is_whole[:, j] = (ranges.codes(j) | ~is_drawn).all(1)
    return is_whole & (ranges.missing | (marginals.missing_share == 0))


def coverage(ranges: Regions, features: Tensor, data: Tensor) -> Tensor:
    """`[rows]` the share of `data` that lies in each row's ranges of its `features`."""

    def share(block: slice) -> Tensor:
        return ranges[block].hold(data, features[block]).sum(1).double() / len(data)

    return in_blocks(share, len(features), max(1, _BLOCK_CELLS // len(data)))


def innermost(ranges: Regions, data: Marginals, rows: Tensor) -> Tensor:
    """`[rows, features, 2]` the least and the greatest value in each range, of data and row."""
    first, stop = _ranks(ranges, data)
    least, greatest = _value_at(data, first), _value_at(data, stop - 1)
    return torch.stack([least.minimum(rows), greatest.maximum(rows)], -1)


def rounded_outward(ranges: Regions, data: Marginals, rows: Tensor, witnesses: Tensor) -> Regions:
    """Short ends for ranges that stop on a value of the data, and so cannot be rounded inward.

    They admit no witness and no further value of the data, so every share stays as it was.
    """
    low, high = ranges.low, ranges.high
    # The other kinds of number are short already.
    is_float64 = [
        one.levels is None and one.datetime is None and not (one.whole or one.float32)
        for one in ranges.schema.features
    ]
    is_span = ranges.missing.new_tensor(is_float64) & (low < high)
    first, stop = _ranks(ranges, data)
    floor, ceiling = _value_at(data, first - 1), _value_at(data, stop)
    floor = torch.where(witnesses < low, floor.maximum(witnesses), floor)
    ceiling = torch.where(witnesses > high, ceiling.minimum(witnesses), ceiling)
    ends = innermost(ranges, data, rows)
    least, greatest = ends[..., 0], ends[..., 1]
    return replace(
        ranges,
        low=torch.where(is_span & (low == least), -_rounded_up(-low, -floor), low),
        high=torch.where(is_span & (high == greatest), _rounded_up(high, ceiling), high),
    )


def _ranks(ranges: Regions, data: Marginals) -> tuple[Tensor, Tensor]:
    """`[features, rows]` where each range begins and stops in the sorted data."""
    first = torch.searchsorted(data.ordered, ranges.low.T.nan_to_num(0.0).contiguous())
    stop = torch.searchsorted(data.ordered, ranges.high.T.nan_to_num(0.0).contiguous(), right=True)
    return first, stop


def _value_at(data: Marginals, ranks: Tensor) -> Tensor:
    """`[rows, features]`, and infinite beyond either end of the data."""
    values = data.ordered.gather(1, ranks.clamp(0, data.count - 1))
    return values.masked_fill(ranks < 0, -torch.inf).masked_fill(ranks == data.count, torch.inf).T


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
