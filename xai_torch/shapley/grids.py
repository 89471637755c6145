"""Exact values of oblivious trees against a background of any size, from their `Grids`.

A tree has few axes, so each coalition of them is listed. Its value for a row is a sum over the
background's distinct cells on the other axes, which are counted once. This is host work on every
device.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import blocks_of
from xai_torch.devices import to_device
from xai_torch.shapley.backgrounds import Sample
from xai_torch.shapley.leaf_games import Terms

if TYPE_CHECKING:
    from xai_torch.models.grids import Grids

Array = NDArray[Any]
_MOST_WEIGHTS, _TREES_A_PIECE = 2**25, 32


class _Piece(NamedTuple):
    """The background's marginals for some trees, end to end.

    Attributes:
        trees: Their lines of `Grids.trees`, and the next.
        starts: For each tree and each set of its axes, where the marginal without those begins.
        keys: Places in the grid, with the first cell on the axes that are left out.
        weights: `[keys, parts]` of `Sample.mean_and_deviations`.
    """

    trees: Array
    starts: Array
    keys: Array
    weights: Array


@dataclass(frozen=True)
class GridMarginals:
    """`players` has the player of each axis, and `reached` each node's share of the background."""

    grids: "Grids"
    players: Array
    pieces: list[_Piece]
    reached: Tensor

    @classmethod
    def counted(cls, grids: "Grids", player_of: Array, sample: Sample) -> "GridMarginals | None":
        """None if that takes too much memory."""
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.grid_kernels import count_marginals, most_keys

        rows, weights = devices.arrays(sample.rows.cpu(), sample.mean_and_deviations.cpu())
        bins, reached = grids.bins(rows), np.zeros(len(grids.value))
        firsts = range(0, len(grids.trees) - 1, _TREES_A_PIECE)
        pieces: dict[int, _Piece] = {}

        def work(part: slice) -> None:
            for first in firsts[part]:
                trees = grids.trees[first : first + _TREES_A_PIECE + 1]
                room = _MOST_WEIGHTS - sum(one.weights.size for one in list(pieces.values()))
                size = min(most_keys(trees, grids.axes, len(rows)), room // weights.shape[1])
                starts = np.zeros(1 + (2 ** np.diff(trees[:, 0])).sum(), np.int64)
                keys = np.empty(max(size, 0), np.uint32)
                sums = np.empty((len(keys), weights.shape[1]))
                tables = grids.axes, grids.offsets, grids.leaves
                if not count_marginals(reached, trees, starts, keys, sums, bins, weights, *tables):
                    return
                pieces[first] = _Piece(trees, starts, keys[: starts[-1]], sums[: starts[-1]])

        shared_out(work, len(firsts), 8 * _TREES_A_PIECE * len(rows))
        if len(pieces) < len(firsts):
            return None
        players = player_of[grids.columns[grids.axes[:, 0], 0]]
        in_order = [pieces[first] for first in firsts]
        return cls(grids, players, in_order, to_device(reached, sample.rows))

    def values(self, payoff: Tensor, rows: Tensor, terms: Terms) -> Tensor:
        """`[rows, parts, terms]` from each node's `payoff`."""
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.grid_kernels import add_values

        grids = self.grids
        cells, by_node, shares = devices.arrays(rows.cpu(), payoff.cpu(), terms.shares.cpu())
        tables = grids.bins(cells), grids.axes, grids.offsets, grids.leaves, self.players
        total = np.zeros((len(terms), self.pieces[0].weights.shape[1], len(rows)))
        sums: dict[int, Array] = {}

        def work(pieces: list[_Piece], part: slice) -> None:
            own = sums[part.start] = np.zeros(total.shape) if part.start else total
            for piece in pieces[part]:
                add_values(own, terms.stride, by_node, shares, *piece, *tables)

        # Each thread has sums of its own, which are added up after each round.
        for block in blocks_of(len(self.pieces), _TREES_A_PIECE):
            pieces = self.pieces[block]
            shared_out(partial(work, pieces), len(pieces), len(pieces[0].keys) * len(rows) ** 0.5)
            for start in sorted(sums)[1:]:
                total += sums.pop(start)
        return to_device(total.transpose(2, 1, 0), rows)
