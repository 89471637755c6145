"""The values that a widened reason allows each feature, for many rows at once."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from xai_torch.blocks import in_blocks
from xai_torch.data.schema import Schema
from xai_torch.distributions.marginals import Marginals
from xai_torch.rules.conditions import Condition

_BLOCK_CELLS = 2**22


def before(numbers: Tensor) -> Tensor:
    return numbers.nextafter(numbers.new_full((), -torch.inf))


def after(numbers: Tensor) -> Tensor:
    return numbers.nextafter(numbers.new_full((), torch.inf))


def differs(points: Tensor, rows: Tensor) -> Tensor:
    return (points != rows) & ~(points.isnan() & rows.isnan())


@dataclass(frozen=True)
class Ranges:
    """A value is allowed if it is from `low` to `high`, among `levels`, or a gap where `gaps` says so.

    Attributes:
        low, high, gaps: `[rows, features]`. A category has the row's own code as both ends, and a gap has NaN.
        levels: `[rows, levels]` for the listed levels of all categories, one category after the other.
        unseen: Whether all unseen levels are allowed too.
    """

    schema: Schema
    low: Tensor
    high: Tensor
    gaps: Tensor
    levels: Tensor
    unseen: bool = field(default=False, kw_only=True)

    @classmethod
    def at(cls, schema: Schema, rows: Tensor) -> "Ranges":
        """Each row's own values alone."""
        count = sum(len(feature.levels or ()) for feature in schema.features)
        return cls(
            schema,
            rows.clone(),
            rows.clone(),
            rows.isnan(),
            rows.new_zeros(len(rows), count, dtype=torch.bool),
        )

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.low, self.high, self.gaps, self.levels

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(len(feature.levels or ()) for feature in self.schema.features)]

    def of(self, rows: Tensor | slice) -> "Ranges":
        return Ranges(self.schema, *(part[rows] for part in self.parts))

    def changed_from(self, other: "Ranges") -> list[int]:
        """The features whose range differs in any row."""
        low, high, gaps, levels = (
            differs(*pair).any(0).tolist() for pair in zip(self.parts, other.parts, strict=True)
        )
        spans = enumerate(pairwise(self.starts))
        return [
            j
            for j, (start, stop) in spans
            if low[j] or high[j] or gaps[j] or any(levels[start:stop])
        ]

    def codes(self, feature: int) -> Tensor:
        """`[rows, all levels]` which codes of a category are allowed, unseen ones included."""
        listed = self.levels[:, self.starts[feature] : self.starts[feature + 1]]
        codes = torch.arange(len(self.schema.features[feature].all_levels), device=listed.device)
        unseen = listed.new_full((len(listed), len(codes) - listed.shape[1]), self.unseen)
        return torch.cat([listed, unseen], 1) | (codes == self.low[:, feature, None])

    def admit(self, feature: int, values: Tensor) -> Tensor:
        """`[rows, values]`."""
        if self.schema.features[feature].levels is None:
            inside = (self.low[:, feature, None] <= values) & (
                values <= self.high[:, feature, None]
            )
        else:
            inside = self.codes(feature)[:, values.nan_to_num(0.0).long()]
        return torch.where(values.isnan(), self.gaps[:, feature, None], inside)

    def admit_each(self, points: Tensor) -> Tensor:
        """`[rows, features]` whether each row's ranges allow the values of its own point."""
        inside = (self.low <= points) & (points <= self.high)
        if self.levels.shape[1]:
            starts = torch.tensor(self.starts, device=points.device)
            places = starts[:-1] + points.nan_to_num(0.0).clamp(0, self.starts[-1]).long()
            inside = inside | (
                (places < starts[1:]) & self.levels.gather(1, places.clamp(max=self.starts[-1] - 1))
            )
        return torch.where(points.isnan(), self.gaps, inside)

    def are_met(self, mask: Tensor, data: Tensor) -> Tensor:
        """`[rows, len(data)]` whether a row of `data` lies in all of a row's masked ranges."""
        met = mask.new_ones(len(mask), len(data))
        for j in mask.any(0).nonzero()[:, 0].tolist():
            met = met & (self.admit(j, data[:, j]) | ~mask[:, j, None])
        return met

    def coverage(self, mask: Tensor, data: Tensor) -> Tensor:
        """`[rows]` the share of `data` that meets each row's reason."""

        def share(block: slice) -> Tensor:
            return self.of(block).are_met(mask[block], data).sum(1).double() / len(data)

        return in_blocks(share, len(mask), max(1, _BLOCK_CELLS // len(data)))

    def innermost(self, data: Marginals, rows: Tensor) -> Tensor:
        """`[rows, features, 2]` the least and the greatest value in each range, of the data's and the row's own."""
        ordered = data.ordered
        first = torch.searchsorted(ordered, self.low.T.nan_to_num(0.0).contiguous())
        stop = torch.searchsorted(ordered, self.high.T.nan_to_num(0.0).contiguous(), right=True)
        least = ordered.gather(1, first.clamp(max=data.count - 1)).masked_fill(
            first == data.count, torch.inf
        )
        greatest = ordered.gather(1, (stop - 1).clamp(min=0)).masked_fill(stop == 0, -torch.inf)
        return torch.stack([least.T.minimum(rows), greatest.T.maximum(rows)], -1)

    def hold_all(self, distribution: Marginals) -> Tensor:
        """`[rows, features]` whether a range shuts out nothing that can be drawn."""
        is_whole = (self.low == -torch.inf) & (self.high == torch.inf)
        for j, feature in enumerate(self.schema.features):
            if feature.levels is not None:
                is_whole[:, j] = (
                    self.codes(j) | (code_shares(distribution, j, len(feature.all_levels)) == 0)
                ).all(1)
        return is_whole & (self.gaps | (distribution.missing_share == 0))

    def draw(self, feature: int, distribution: Marginals, unit: Tensor, own: Tensor) -> Tensor:
        """`[rows, draws]` from the distribution within each range, or the row's `own` value where that has no mass."""
        gap = (distribution.missing_share[feature] * self.gaps[:, feature])[:, None]
        if self.schema.features[feature].levels is None:
            low, high = (
                end[:, feature, None].nan_to_num(-torch.inf, torch.inf, -torch.inf)
                for end in self.parts[:2]
            )
            mass = distribution.share_between(feature, before(low), high)
            below = distribution.share_between(
                feature, torch.full_like(low, -torch.inf), before(low)
            )
            values = distribution.number_at(feature, below + unit * (mass + gap)).clamp(low, high)
        else:
            allowed = self.codes(feature)
            running = (allowed * code_shares(distribution, feature, allowed.shape[1])).cumsum(1)
            mass = running[:, -1:]
            values = torch.searchsorted(running, unit * (mass + gap), right=True).double()
        values = values.masked_fill(unit * (mass + gap) >= mass, torch.nan)
        return torch.where(mass + gap > 0, values, own[:, None])

    def conditions(self, row: int) -> list[Condition]:
        low, high, gaps, levels = (part[row].tolist() for part in self.parts)
        found = []
        for j, feature in enumerate(self.schema.features):
            own = Condition.only(feature, low[j])
            listed = {
                code
                for code, is_in in enumerate(levels[self.starts[j] : self.starts[j + 1]])
                if is_in
            }
            found.append(
                Condition(
                    own.low, high[j] if own.has_numbers else own.high, gaps[j], own.levels | listed
                )
            )
        return found


def code_shares(distribution: Marginals, feature: int, count: int) -> Tensor:
    """`[count]`, with 0 for the levels that the distribution never met."""
    shares = distribution.level_shares()[feature]
    return torch.cat([shares, shares.new_zeros(count)])[:count]
