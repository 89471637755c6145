"""Each feature's own distribution: where donors come from, and how much of it lies in a range."""

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.distributions.base import Unconditional
from xai_torch.distributions.draws import to_device

# Sorting takes several times its input's memory, so a long table is sorted a few columns at a time.
_SORTED_CELLS = 2**22


class Marginals(Unconditional):
    """Every feature as it is in the data, independent of the others."""

    description = "values from the data, each from a row of its own"

    def __init__(self, schema: Schema, rows: Tensor) -> None:
        self.schema, self.count = schema, len(rows)
        # Gaps sort last as +inf, which no value can be.
        self.ordered = rows.new_empty(rows.shape[::-1])
        step = max(1, _SORTED_CELLS // max(len(rows), 1))
        for j in range(0, rows.shape[1], step):
            self.ordered[j : j + step] = (
                rows[:, j : j + step].T.nan_to_num(torch.inf).sort(1).values
            )
        self.present = torch.searchsorted(
            self.ordered, rows.new_full((rows.shape[1], 1), torch.inf)
        )[:, 0]
        listed = to_device(
            np.array([len(feature.levels or ()) for feature in schema.features]), rows
        )
        # The rows may hold unseen levels, whose codes follow the listed ones.
        self.level_counts = listed.maximum(
            (self.greatest.nan_to_num(0.0) * (listed > 0)).long() + 1
        ) * (listed > 0)
        self.whole = to_device(np.array([feature.whole for feature in schema.features]), rows)
        self.seen_only = to_device(
            np.array([feature.seen_only for feature in schema.features]), rows
        )

    @property
    def least(self) -> Tensor:
        """`[features]`; NaN for a column that is all gaps."""
        return self._at(torch.zeros_like(self.present)[None])[0]

    @property
    def greatest(self) -> Tensor:
        return self._at((self.present - 1).clamp(min=0)[None])[0]

    @property
    def missing_share(self) -> Tensor:
        return (self.count - self.present).double() / self.count

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """`[count, features]`, each cell drawn on its own."""
        return self._at(
            to_device(random.integers(self.count, size=(count, len(self.ordered))), self.ordered)
        )

    def level_shares(self) -> Tensor:
        """`[features, levels]`; 0 past a feature's last level, and for numbers."""
        codes = torch.arange(max(1, int(self.level_counts.max())), device=self.ordered.device)
        edges = codes.double().expand(len(self.ordered), -1).contiguous()
        counts = torch.searchsorted(self.ordered, edges, right=True) - torch.searchsorted(
            self.ordered, edges
        )
        return counts.double() / self.count * (codes < self.level_counts[:, None])

    def share_between(self, feature: int, low: Tensor, high: Tensor) -> Tensor:
        """The probability of `low < x <= high` for one number, for each pair of bounds."""
        values = self.ordered[feature]
        ranks = [
            torch.searchsorted(values, bound, right=True).minimum(self.present[feature])
            for bound in (low, high)
        ]
        return (ranks[1] - ranks[0]).clamp(min=0).double() / self.count

    def number_at(self, feature: int, shares: Tensor) -> Tensor:
        """The number above each of these shares of all draws. It undoes `share_between`."""
        last = (self.present[feature] - 1).clamp(min=0)
        return self.ordered[feature][(shares * self.count).long().minimum(last)].nan_to_num(
            posinf=torch.nan
        )

    def distinct(self, feature: int) -> Tensor:
        """The values that a column holds, in order."""
        values: Tensor = torch.unique(self.ordered[feature, : int(self.present[feature])])
        return values

    def _at(self, ranks: Tensor) -> Tensor:
        values = self.ordered.T.gather(0, ranks)
        return torch.where(values.isinf(), torch.nan, values)


class Uniform(Marginals):
    """Every level alike, and every number between a column's least and greatest value. Never a gap."""

    @property
    def missing_share(self) -> Tensor:
        return ((self.present == 0) & (self.level_counts == 0)).double()

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        unit = to_device(random.random((count, len(self.ordered))), self.ordered)
        offset = unit * (self.greatest - self.least + self.whole)
        numbers = self.least + torch.where(self.whole, offset.floor(), offset)
        for j, feature in enumerate(self.schema.features):
            if feature.seen_only:
                values = self.distinct(j)
                numbers[:, j] = values[(unit[:, j] * len(values)).long()]
        return torch.where(self.level_counts > 0, (unit * self.level_counts).floor(), numbers)

    def level_shares(self) -> Tensor:
        codes = torch.arange(max(1, int(self.level_counts.max())), device=self.ordered.device)
        return (codes < self.level_counts[:, None]).double() / self.level_counts.clamp(min=1)[
            :, None
        ]

    def share_between(self, feature: int, low: Tensor, high: Tensor) -> Tensor:
        least, greatest = self.least[feature], self.greatest[feature]
        if self.seen_only[feature] or not least < greatest:
            values = self.distinct(feature)
            inside = torch.searchsorted(values, high, right=True) - torch.searchsorted(
                values, low, right=True
            )
            return inside.clamp(min=0).double() / max(len(values), 1)
        if self.whole[feature]:
            low, high, least = low.floor(), high.floor(), least - 1
        return (high.minimum(greatest) - low.maximum(least)).clamp(min=0) / (greatest - least)

    def number_at(self, feature: int, shares: Tensor) -> Tensor:
        least, greatest = self.least[feature], self.greatest[feature]
        if self.seen_only[feature]:
            values = self.distinct(feature)
            return values[(shares * len(values)).long().clamp(max=len(values) - 1)]
        offset = shares * (greatest - least + self.whole[feature])
        return (least + (offset.floor() if self.whole[feature] else offset)).minimum(greatest)
