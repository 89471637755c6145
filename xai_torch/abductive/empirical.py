"""A reason's precision on real rows, whose features do not vary on their own as those of the draws do."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from xai_torch.abductive.ranges import Ranges, differs
from xai_torch.abductive.sampled import bounds
from xai_torch.blocks import in_blocks
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream, to_device
from xai_torch.verification.goal import Goal

_BLOCK_CELLS = 2**22
_SCORED_ROWS = 2048
_MOST_CUTS = 8
# The chance that a fixed reason whose precision is just under delta passes on the strength of its lower bound.
_RISK = 0.01


def keeps_delta(counts: Tensor, delta: float) -> Tensor:
    """`[n]` from `RealRows.counts`: whether no row is a miss, or there are so many that delta is a safe bound.

    A range that grew until the plain share reached delta would fall short on half of all new samples.
    """
    hits, met = counts[:, 0], counts[:, 1]
    return (hits == met) | (bounds(hits, met, _RISK)[0] >= delta)


@dataclass(frozen=True)
class RealRows:
    """Rows `[m, d]` that obey the rules, and the model's `outcomes` `[m]` on them."""

    goal: Goal
    rows: Tensor
    outcomes: Tensor

    @classmethod
    def of(cls, goal: Goal, rows: Tensor) -> "RealRows":
        return cls(goal, rows, goal.outcomes(Game(goal.box), rows))

    def counts(self, ranges: Ranges, mask: Tensor, outcomes: Tensor) -> Tensor:
        """`[n, 2]` how many rows meet each reason and have its outcome, and how many meet it."""

        def of_block(block: slice) -> Tensor:
            met = ranges.of(block).are_met(mask[block], self._columns.T)
            hits = met & self.goal.agree(self.outcomes, outcomes[block, None])
            return torch.stack([hits.count_nonzero(1), met.count_nonzero(1)], 1).double()

        return in_blocks(of_block, len(mask), max(1, _BLOCK_CELLS // max(len(self.rows), 1)))

    def separating(
        self,
        ranges: Ranges,
        mask: Tensor,
        rows: Tensor,
        outcomes: Tensor,
        weights: Tensor,
        delta: float,
    ) -> Tensor:
        """`[n, d]` features that tell the hits from the misses among the rows that meet each reason.

        As in FOIL (Quinlan, 1990), the cut with the highest gain is made until the rows that are left keep delta.

        Args:
            rows: `[n, d]` the explained rows, which every cut keeps.
            weights: `[d]` factors on the gains; 0 for a feature that may not be used.
        """
        shuffled = to_device(stream(0, "separating").permutation(len(self.rows)), rows)
        features = torch.arange(rows.shape[1], device=rows.device)
        is_category = mask.new_tensor(
            [feature.levels is not None for feature in ranges.schema.features]
        )

        def of_block(block: slice) -> Tensor:
            met = ranges.of(block).are_met(mask[block], self._columns.T)[:, shuffled]
            places = (~met).byte().argsort(dim=1, stable=True)[:, :_SCORED_ROWS]
            is_left, sample = met.gather(1, places), shuffled[places]
            is_hit = self.goal.agree(self.outcomes[sample], outcomes[block, None])
            distances, order = _distances(self.rows[sample], rows[block, None], is_category).sort(
                dim=1, stable=True
            )
            # A cut keeps the rows up to some distance, so it lies at the end of a run of equal ones.
            is_last = distances != torch.cat([distances[:, 1:], distances[:, -1:]], 1)
            chosen = torch.zeros_like(mask[block])
            for _ in range(_MOST_CUTS):
                counts = torch.stack([(is_left & is_hit).sum(1), is_left.sum(1)], 1).double()
                hits, kept = (
                    flags[..., None].expand_as(order).gather(1, order).cumsum(1).double()
                    for flags in (is_left & is_hit, is_left)
                )
                gains = hits * (hits / kept / (counts[:, 0] / counts[:, 1])[:, None, None]).log()
                gain, place = (
                    (gains.nan_to_num(0.0) * is_last * weights.repeat(2)).round(decimals=9).max(1)
                )
                side = gain.argmax(1, keepdim=True)
                is_cut = (gain.gather(1, side) > 0) & ~keeps_delta(counts, delta)[:, None]
                if not is_cut.any():
                    break
                ranks = order.take_along_dim(side[..., None], 2)[..., 0].argsort(1)
                is_left = is_left & ((ranks <= place.gather(1, side)) | ~is_cut)
                chosen = chosen | (is_cut & (features == side % len(features)))
            return chosen

        cells = max(len(self.rows), 4 * min(len(self.rows), _SCORED_ROWS) * len(features))
        return in_blocks(of_block, len(mask), max(1, _BLOCK_CELLS // cells))

    @cached_property
    def _columns(self) -> Tensor:
        """Widening reads a few whole columns at every step."""
        return self.rows.T.contiguous()


def _distances(points: Tensor, rows: Tensor, is_category: Tensor) -> Tensor:
    """`[..., 2 d]` how far each value lies above the row's, then below it. Another level, or a gap, is far off."""
    is_other = differs(points, rows)
    is_unordered = is_category | points.isnan() | rows.isnan()
    far = torch.zeros_like(points).masked_fill(is_other, torch.inf)
    sides = [
        torch.where(is_unordered, far, (sign * (points - rows)).clamp(min=0)) for sign in (1, -1)
    ]
    return torch.cat(sides, -1)
