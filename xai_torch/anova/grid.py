"""Each feature's nodes: they give a number its rank, and carry the means that purify a NIM."""

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.data.schema import Schema
from xai_torch.distributions.draws import to_device
from xai_torch.distributions.marginals import Marginals

_BLOCK_CELLS = 2**20


class Grid(nn.Module):
    """A number's nodes are knots, and a category's are its levels. The node after the last stands for a gap.

    A *position* is a node's index, with a fraction where a number lies between two knots.

    Attributes:
        knots: `[features, nodes]` padded with +inf.
        counts: `[features]` knots in use.
        mass: `[features, nodes]` each node's share of the data, a value between two knots going partly to both.
    """

    knots: Tensor
    counts: Tensor
    mass: Tensor
    is_category: Tensor

    def __init__(self, schema: Schema, knots: int) -> None:
        super().__init__()
        self._schema, self._most = schema, knots
        shape = (
            len(schema.features),
            1 + max(knots, *(len(feature.levels or ()) for feature in schema.features)),
        )
        self.register_buffer(
            "knots", torch.full(shape, torch.inf, dtype=torch.float64, device="cpu")
        )
        self.register_buffer("counts", torch.ones(shape[0], dtype=torch.long, device="cpu"))
        self.register_buffer("mass", torch.zeros(shape, dtype=torch.float64, device="cpu"))
        is_category = [bool(feature.levels) for feature in schema.features]
        self.register_buffer(
            "is_category", torch.tensor(is_category, device="cpu"), persistent=False
        )

    @property
    def is_fitted(self) -> bool:
        return bool(self.mass.any())

    def fit(self, rows: Tensor) -> None:
        marginals = Marginals(self._schema, rows)
        knots = [self._knots_of(marginals, j) for j in range(rows.shape[1])]
        width = self.knots.shape[1]
        self.knots = torch.stack(
            [torch.cat([own, own.new_full((width - len(own),), torch.inf)]) for own in knots]
        )
        self.counts = torch.tensor([len(own) for own in knots], device=rows.device)
        mass, block = torch.zeros_like(self.knots), max(1, _BLOCK_CELLS // rows.shape[1])
        for start in range(0, len(rows), block):
            positions = self.locate(rows[start : start + block]).T
            lower, fraction = positions.long(), positions % 1
            mass = mass.scatter_add(1, lower, 1 - fraction).scatter_add(
                1, lower + (fraction > 0), fraction
            )
        self.mass = mass / len(rows)

    def locate(self, rows: Tensor) -> Tensor:
        """`[rows, features]` positions. A number beyond the knots counts as the nearest, an unseen level as a gap."""
        x = rows.T.contiguous()
        last = self.counts[:, None] - 1
        lower = (torch.searchsorted(self.knots, x, right=True) - 1).clamp(min=0).minimum(last)
        left, right = self.knots.gather(1, lower), self.knots.gather(1, lower + 1)
        return torch.where(
            x.isnan() | (self.is_category[:, None] & (x > last)),
            last + 1,
            lower + ((x - left) / (right - left)).clamp(0, 1),
        ).T

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """`[count, features]`, each cell a node drawn by its mass."""
        unit = to_device(random.random((len(self.mass), count)), self.mass)
        nodes = torch.searchsorted(self.mass.cumsum(1), unit).minimum(self.counts[:, None])
        return self.knots.gather(1, nodes).nan_to_num(posinf=torch.nan).T

    def _knots_of(self, marginals: Marginals, feature: int) -> Tensor:
        device = marginals.ordered.device
        if levels := self._schema.features[feature].levels:
            return torch.arange(len(levels), device=device).double()
        distinct = marginals.distinct(feature)
        if len(distinct) <= self._most:
            return distinct if len(distinct) else distinct.new_zeros(1)
        # Row quantiles follow the mass; quantiles of distinct values resolve what a frequent value would hide.
        # Even spacing splits a long tail, whose variance would otherwise be put at its two ends.
        even = self._most // 8
        places = torch.arange(1, even + 1, device=device) / (even + 1)
        by_distance = distinct[
            torch.searchsorted(distinct, distinct[0] + places * (distinct[-1] - distinct[0]))
        ]
        half = (self._most - even) // 2
        steps = torch.arange(half, device=device)
        by_row = marginals.ordered[feature][steps * (marginals.present[feature] - 1) // (half - 1)]
        by_value = distinct[(2 * steps + 1) * len(distinct) // (2 * half)]
        knots: Tensor = torch.unique(torch.cat([by_row, by_value, by_distance]))
        return knots
