"""Exact precision and reasons on one tree, as sums over the boxes of its leaves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xai_torch.models.leaves import Leaves
from xai_torch.sampling.marginals import Marginals

_BLOCK_CELLS = 2**20
# Sums of masses are rounded, so that a precision of exactly delta counts as delta.
_DECIMALS = 13


@dataclass(frozen=True)
class Threats:
    """The leaves that would overturn each row's decision, and how far each feature admits them.

    Attributes:
        wrong: `[rows, leaves]`.
        fixed: `[rows, sides]` 1 where the row's own value lies in the side.
        free: `[rows, sides]` the side's weight when its feature is released.
    """

    leaves: Leaves
    wrong: Tensor
    fixed: Tensor
    free: Tensor

    def of(self, rows: Tensor) -> "Threats":
        return Threats(self.leaves, self.wrong[rows], self.fixed[rows], self.free[rows])

    def total(self, mask: Tensor) -> Tensor:
        """`[rows]` the weight of wrong leaves when the features in `mask` are fixed."""
        return (self._factors(mask).prod(-1) * self.wrong).sum(1)

    def after_each_flip(self, mask: Tensor) -> Tensor:
        """`[rows, features]` the same, with one feature moved into or out of the mask."""
        factors = self._factors(mask)
        one = torch.ones_like(factors[..., :1])
        # Products from both ends leave out one factor without dividing by a zero.
        before = torch.cat([one, factors[..., :-1]], -1).cumprod(-1)
        after = torch.cat([one, factors.flip(-1)[..., :-1]], -1).cumprod(-1).flip(-1)
        change = (self._factors(~mask) - factors) * before * after * self.wrong[..., None]
        features = self.leaves.feature[self.leaves.sides.flatten()]
        changes = factors.new_zeros(mask.shape).index_add(1, features, change.flatten(1))
        total = (before[..., -1] * factors[..., -1] * self.wrong).sum(1, keepdim=True)
        return (total + changes).round(decimals=_DECIMALS)

    def _factors(self, mask: Tensor) -> Tensor:
        return torch.where(mask[:, self.leaves.feature], self.fixed, self.free)[:, self.leaves.sides]


class TreeReasons:
    """`agrees(rows)` says, as `[rows, leaves]`, which leaves give each row's decision."""

    def __init__(self, leaves: Leaves, distribution: Marginals, agrees: Callable[[Tensor], Tensor]) -> None:
        self._leaves, self._distribution, self._agrees = leaves, distribution, agrees
        self._mass = _side_masses(leaves, distribution)

    def blocks(self, count: int) -> Iterator[slice]:
        size = max(1, _BLOCK_CELLS // self._leaves.sides.numel())
        return (slice(start, start + size) for start in range(0, count or 1, size))

    def precision(self, rows: Tensor, mask: Tensor) -> Tensor:
        return (1 - self._threats(rows, certain=False).total(mask)).round(decimals=_DECIMALS).clamp(0, 1)

    def search(self, rows: Tensor, delta: float) -> Tensor:
        """`[rows, features]` locally minimal reasons: the shortest that three greedy searches find."""
        # Certainty is decided by counting reachable leaves, which no rounding can blur.
        threats = self._threats(rows, certain=delta == 1)
        allowance = 0.5 if delta == 1 else 1 - delta + 10.0**-_DECIMALS / 2
        leaves = self._leaves
        own_leaf = threats.fixed[:, leaves.sides].prod(-1).argmax(1)
        on_path = self._features_of(leaves.sides[own_leaf], rows)
        tested = self._features_of(leaves.sides.reshape(1, -1), rows).expand_as(on_path)
        starts = (_grown(threats, tested, allowance), on_path, tested)
        found = [_shrunk(threats, start, allowance) for start in starts]
        masks = torch.stack(found)
        errors = torch.stack([threats.total(mask) for mask in found]).round(decimals=_DECIMALS - 3)
        best = (masks.sum(-1) + errors).argmin(0)
        return masks[best, torch.arange(len(rows), device=rows.device)]

    def _features_of(self, sides: Tensor, rows: Tensor) -> Tensor:
        counts = rows.new_zeros(len(sides), rows.shape[1])
        return counts.scatter_add(1, self._leaves.feature[sides], (sides > 0).double()) > 0

    def _threats(self, rows: Tensor, certain: bool) -> Threats:
        inside = self._leaves.admit(rows)
        free = (inside | self._in_domain(rows)).double() if certain else self._mass.expand(len(rows), -1)
        return Threats(self._leaves, (~self._agrees(rows)).double(), inside.double(), free)

    def _in_domain(self, rows: Tensor) -> Tensor:
        """`[rows, sides]` whether a side holds any value that its feature can take."""
        leaves, data, feature = self._leaves, self._distribution, self._leaves.feature
        least, greatest = (torch.fmin(data.least, rows)[:, feature], torch.fmax(data.greatest, rows)[:, feature])
        whole = (data.whole & (rows.nan_to_num(0.0) % 1 == 0))[:, feature]
        first = torch.where(whole, leaves.low.floor() + 1, leaves.low.nextafter(leaves.low.new_full((), torch.inf)))
        number = first.maximum(least) <= leaves.high.minimum(greatest)
        number = torch.where(data.seen_only[feature], self._mass > 0, number)
        codes = torch.arange(max(1, int(data.level_counts.max())), device=rows.device)
        level = (leaves.admit_codes(len(codes)) & (codes < data.level_counts[feature, None])).any(1)
        value = torch.where(leaves.is_category, level, number)
        return value | (leaves.admits_gap & (data.present < data.count)[feature])


def _side_masses(leaves: Leaves, distribution: Marginals) -> Tensor:
    shares = distribution.level_shares()
    mass = (leaves.admit_codes(shares.shape[1]) * shares[leaves.feature]).sum(1)
    for feature in set(leaves.feature[~leaves.is_category].tolist()):
        is_own = (leaves.feature == feature) & ~leaves.is_category
        mass = torch.where(is_own, distribution.share_between(feature, leaves.low, leaves.high), mass)
    mass = mass + leaves.admits_gap * distribution.gap_share[leaves.feature]
    return torch.cat([mass.new_ones(1), mass[1:]])


def _grown(threats: Threats, tested: Tensor, allowance: float) -> Tensor:
    """From nothing, add the feature that helps most until the reason is good enough."""
    mask = torch.zeros_like(tested)
    active = (threats.total(mask) > allowance).nonzero()[:, 0]
    while len(active):
        errors = threats.of(active).after_each_flip(mask[active])
        error, best = errors.masked_fill(mask[active] | ~tested[active], torch.inf).min(1)
        mask = _flipped(mask, active, best)
        active = active[(error > allowance) & error.isfinite()]
    return mask


def _shrunk(threats: Threats, mask: Tensor, allowance: float) -> Tensor:
    """Drop the feature that is missed least, until none can go."""
    active = torch.arange(len(mask), device=mask.device)
    while len(active):
        error, best = threats.of(active).after_each_flip(mask[active]).masked_fill(~mask[active], torch.inf).min(1)
        active, best = active[error <= allowance], best[error <= allowance]
        mask = _flipped(mask, active, best)
    return mask


def _flipped(mask: Tensor, rows: Tensor, features: Tensor) -> Tensor:
    return mask.index_put((rows, features), ~mask[rows, features])
