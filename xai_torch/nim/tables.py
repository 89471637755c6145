"""The part of a NIM that is solved for: a table of each pure term, linear between its knots.

The names of persistent buffers are part of the saved format.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.data.schema import Schema
from xai_torch.data.terms import Term
from xai_torch.nim.network import Grid, locate


class Tables(nn.Module):
    """An *axis* is a feature with some of its knots. As in a `Grid`, a missing value follows them.

    Args:
        terms: With all their parts, by order.
        state: The attributes.

    Attributes:
        features: `[axes]`.
        knots: `[axes, nodes]` padded with +inf.
        members: The axes of each term in turn.
        cells: `[cells, outputs]` each term's values at its nodes in turn, in the model's units.
        variances: `[terms, outputs]` for independent features.
        network_scale: The size of what the networks add, as a share of the NIM's `spread`.
    """

    features: Tensor
    knots: Tensor
    members: Tensor
    cells: Tensor
    variances: Tensor
    network_scale: Tensor
    counts: Tensor
    is_category: Tensor
    strides: Tensor
    starts: Tensor

    def __init__(self, schema: Schema, terms: Sequence[Term], state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in ("features", "knots", "members", "cells", "variances", "network_scale"):
            self.register_buffer(name, state[name].to("cpu", copy=True))
        self._orders = [(order, len(list(same))) for order, same in groupby(terms, len)]
        counts = self.knots.isfinite().sum(1).numpy()
        members, strides, start = iter(self.members.tolist()), [], 0
        # Each term's axes and their nodes, and its first cell.
        self._layout: dict[Term, tuple[list[int], list[int], int]] = {}
        for term in terms:
            axes = [next(members) for _ in term]
            shape = (counts[axes] + 1).tolist()
            self._layout[term] = axes, shape, start
            strides += [int(np.prod(shape[k + 1 :])) for k in range(len(term))]
            start += int(np.prod(shape))
        derived = {
            "counts": counts,
            "is_category": [bool(schema.features[j].levels) for j in self.features.tolist()],
            "strides": strides,
            "starts": [start for _, _, start in self._layout.values()],
        }
        for name, values in derived.items():
            self.register_buffer(name, torch.from_numpy(np.array(values)), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """`[terms, rows, outputs]`."""
        positions = locate(rows.T[self.features], self.knots, self.counts, self.is_category)
        lower = positions.long()
        fraction = positions - lower
        # For each axis of each term and each row, the two neighbours.
        weights = torch.stack([1 - fraction, fraction], 1).index_select(0, self.members)
        offsets = torch.stack([lower, positions.ceil().long()], 1).index_select(0, self.members)
        offsets = offsets * self.strides[:, None, None]
        values, first_term, first = [], 0, 0
        for order, count in self._orders:
            stop = first + order * count
            starts = self.starts[first_term : first_term + count, None, None]
            cells, shares = starts + offsets[first:stop:order], weights[first:stop:order]
            for k in range(first + 1, first + order):
                cells = (cells[:, :, None] + offsets[k:stop:order, None]).flatten(1, 2)
                shares = (shares[:, :, None] * weights[k:stop:order, None]).flatten(1, 2)
            values.append(_weighted_sums(self.cells, cells, shares))
            first_term, first = first_term + count, stop
        return torch.cat(values)

    def on_grid(self, term: Term, grid: Grid) -> Tensor:
        """`[*nodes, outputs]` a term at the grid's nodes."""
        axes, shape, start = self._layout[term]
        table = self.cells[start : start + int(np.prod(shape))].reshape(*shape, -1)
        counts = grid.counts.tolist()
        for k, axis in enumerate(axes):
            j, one = grid.first_feature[term[k]], slice(axis, axis + 1)
            nodes = grid.knots[j : j + 1, : counts[j] + 1].nan_to_num(posinf=torch.nan)
            positions = locate(nodes, self.knots[one], self.counts[one], self.is_category[one])[0]
            table = table.movedim(k, -1)
            below, above = table[..., positions.long()], table[..., positions.ceil().long()]
            table = below.lerp(above, positions % 1).movedim(-1, k)
        return table


def _weighted_sums(table: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
    """`[terms, rows, outputs]` from `[terms, corners, rows]`, without a copy of each corner."""
    if table.shape[1] == 1:
        # A bag of single numbers is several times slower.
        return (table.take(cells) * weights).sum(1)[..., None]
    cells, weights = cells.mT, weights.mT
    sums = nn.functional.embedding_bag(
        cells.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
    return sums.reshape(*cells.shape[:2], table.shape[1])
