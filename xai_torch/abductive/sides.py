"""How much of a distribution, a domain or a range lies inside each side of a tree's leaves."""

import torch
from torch import Tensor

from xai_torch.abductive.ranges import Ranges, after, before, code_shares
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.leaves import Leaves


def side_masses(leaves: Leaves, distribution: Marginals) -> Tensor:
    """`[sides]`."""
    shares = distribution.level_shares()
    mass = (leaves.admit_codes(shares.shape[1]) * shares[leaves.feature]).sum(1)
    for feature in set(leaves.feature[~leaves.is_category].tolist()):
        is_own = (leaves.feature == feature) & ~leaves.is_category
        mass = torch.where(
            is_own, distribution.share_between(feature, leaves.low, leaves.high), mass
        )
    mass = mass + leaves.admits_gap * distribution.missing_share[leaves.feature]
    return torch.cat([mass.new_ones(1), mass[1:]])


def sides_in_domain(leaves: Leaves, data: Marginals, rows: Tensor) -> Tensor:
    """`[rows, sides]` whether a side holds any value that its feature can take."""
    widens = (
        (rows < data.least)
        | (rows > data.greatest)
        | (data.whole & (rows % 1 > 0))
        | (data.least.isnan() & ~rows.isnan())
    )
    # Most rows lie inside the data's domain, and share one answer.
    unusual = widens.any(1).nonzero()[:, 0]
    found = _sides_in_widened(leaves, data, torch.cat([data.least[None], rows[unusual]]))
    return found[:1].expand(len(rows), -1).index_copy(0, unusual, found[1:])


def _sides_in_widened(leaves: Leaves, data: Marginals, rows: Tensor) -> Tensor:
    feature = leaves.feature
    least, greatest = (
        torch.fmin(data.least, rows)[:, feature],
        torch.fmax(data.greatest, rows)[:, feature],
    )
    whole = (data.whole & (rows.nan_to_num(0.0) % 1 == 0))[:, feature]
    first = torch.where(whole, leaves.low.floor() + 1, after(leaves.low))
    number = first.maximum(least) <= leaves.high.minimum(greatest)
    codes = torch.arange(max(1, int(data.level_counts.max())), device=rows.device)
    level = (leaves.admit_codes(len(codes)) & (codes < data.level_counts[feature, None])).any(1)
    value = torch.where(leaves.is_category, level, number)
    return value | (leaves.admits_gap & (data.present < data.count)[feature])


def sides_of(leaves: Leaves, feature: int) -> Tensor:
    """Side 0, which admits everything, and then a feature's own."""
    numbers = torch.arange(len(leaves.feature), device=leaves.feature.device)
    return ((leaves.feature == feature) | (numbers == 0)).nonzero()[:, 0]


def cell_weights(
    leaves: Leaves, distribution: Marginals, feature: int, ranges: Ranges, cells: Tensor
) -> Tensor:
    """`[rows, sides_of, cells + 1]` how each row's range is shared among a feature's cells, and last its gap.

    A range without mass, such as one value, has weight 1 wherever it reaches.

    Args:
        cells: For a number, each cell's greatest value. For a category, each level's cell.
    """
    sides, gaps = sides_of(leaves, feature), ranges.gaps[:, feature, None]
    if ranges.schema.features[feature].levels is None:
        ends = (
            end[:, feature, None, None].nan_to_num(-torch.inf, torch.inf, -torch.inf)
            for end in ranges.parts[:2]
        )
        starts = torch.cat([cells.new_full((1,), -torch.inf), cells[:-1]])
        low = leaves.low[sides, None].maximum(starts).maximum(before(next(ends)))
        high = leaves.high[sides, None].minimum(cells).minimum(next(ends))
        mass, reach = distribution.share_between(feature, low, high), (low < high).double()
    else:
        allowed = ranges.codes(feature).double()
        admitted = (leaves.admit_codes(len(cells))[sides] | (sides == 0)[:, None]).double()
        members = (
            cells[:, None] == torch.arange(int(cells.max()) + 1, device=cells.device)
        ).double()
        shares = code_shares(distribution, feature, len(cells))
        mass, reach = (
            torch.einsum("rl,sl,lc->rsc", own, admitted, members)
            for own in (allowed * shares, allowed)
        )
    gap = (gaps & leaves.admits_gap[sides]).double()[..., None]
    mass, reach = (
        torch.cat([mass, gap * distribution.missing_share[feature]], -1),
        torch.cat([reach, gap], -1),
    )
    total = mass[:, :1].sum(-1, keepdim=True)
    return torch.where(total > 0, mass / total, reach)


class RangeWeights:
    """Each side's share of some rows' ranges. Widening moves one feature at a time, so the others' are remembered."""

    def __init__(self, leaves: Leaves, distribution: Marginals, rows: Tensor) -> None:
        self._leaves, self._distribution = leaves, distribution
        self._last, self._shares = Ranges.at(distribution.schema, rows), leaves.admit(rows).double()

    def __call__(self, rows: Tensor, ranges: Ranges) -> Tensor:
        """`[rows, sides]` for positions of rows, none of which repeats."""
        shares = self._shares[rows]
        for j in ranges.changed_from(self._last.of(rows)):
            count = len(ranges.schema.features[j].all_levels)
            cells = shares.new_zeros(count) if count else shares.new_full((1,), torch.inf)
            weights = (
                cell_weights(self._leaves, self._distribution, j, ranges, cells)
                .sum(-1)
                .clamp(max=1)
            )
            shares = shares.index_copy(1, sides_of(self._leaves, j), weights)
        parts = zip(self._last.parts, ranges.parts, strict=True)
        self._last = Ranges(ranges.schema, *(old.index_copy(0, rows, new) for old, new in parts))
        self._shares = self._shares.index_copy(0, rows, shares)
        return shares
