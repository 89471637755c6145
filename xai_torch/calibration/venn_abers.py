"""Venn-Abers calibration as lookup tables, built without a loop over the points."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_BLOCK_BORDERS = 2**16


class Steps(NamedTuple):
    """`p0` and `p1` as step functions. A score has passed a low edge that it equals, but not a high one."""

    low_edges: Tensor
    low_values: Tensor
    high_edges: Tensor
    high_values: Tensor


class StepTables(nn.Module):
    """Several binary calibrators side by side."""

    low_edges: Tensor
    low_values: Tensor
    high_edges: Tensor
    high_values: Tensor

    def __init__(self, columns: Iterable[Steps]) -> None:
        super().__init__()
        for name, table in zip(Steps._fields, zip(*columns, strict=True), strict=True):
            self.register_buffer(name, _side_by_side(table))

    def forward(self, scores: Tensor, slack: Tensor | float = 0.0) -> Tensor:
        """`[n, columns, 3]` low, point and high from `[n, columns]`. Scores within `slack` count as tied."""
        at_most = torch.searchsorted(self.low_edges, (scores + slack).T.contiguous(), right=True)
        below = torch.searchsorted(self.high_edges, (scores - slack).T.contiguous())
        p0, p1 = self.low_values.gather(1, at_most).T, self.high_values.gather(1, below).T
        low, high = p0.minimum(p1), p0.maximum(p1)
        return torch.stack([low, high / (1 - low + high), high], -1)


def fitted_steps(scores: Tensor, labels: Tensor, weight: int) -> Steps:
    """The new point counts for `weight` calibration points."""
    ordered, order = scores.sort()
    ends = torch.cat([ordered[1:] != ordered[:-1], labels.new_ones(1, dtype=torch.bool)]).nonzero()[
        :, 0
    ]
    zero = ends.new_zeros(1)
    counts, ones = (
        torch.cat([zero, ends + 1]),
        torch.cat([zero, labels[order].long().cumsum(0)[ends]]),
    )
    rise, run = _tangents(counts, ones, weight)
    p1 = (rise.double() / run).cummax(0).values
    # p0 is p1 seen in a mirror: the order reversed and the labels swapped.
    rise, run = _tangents(
        counts[-1] - counts.flip(0), (counts - ones)[-1] - (counts - ones).flip(0), weight
    )
    p0 = ((run - rise).double() / run).cummin(0).values.flip(0)
    return Steps(*_steps(ordered[ends], p0), *_steps(ordered[ends], p1))


def _tangents(counts: Tensor, ones: Tensor, weight: int) -> tuple[Tensor, Tensor]:
    """For each border, the least slope (rise, run) to a later hull vertex, with a positive test point added."""
    hull = _lower_hull(counts, ones)
    starts = range(0, len(counts), _BLOCK_BORDERS)
    blocks = (
        torch.arange(start, min(len(counts), start + _BLOCK_BORDERS), device=hull.device)
        for start in starts
    )
    rises, runs = zip(
        *(_bisected(counts, ones, weight, hull, borders) for borders in blocks), strict=True
    )
    return torch.cat(rises), torch.cat(runs)


def _bisected(
    counts: Tensor, ones: Tensor, weight: int, hull: Tensor, borders: Tensor
) -> tuple[Tensor, Tensor]:
    x, y = counts[borders] - weight, ones[borders] - weight
    low = torch.searchsorted(hull, borders)
    high = torch.full_like(low, len(hull) - 1)
    for _ in range(len(hull).bit_length()):
        middle = (low + high) // 2
        here, following = hull[middle], hull[(middle + 1).clamp(max=len(hull) - 1)]
        falls = (ones[following] - y) * (counts[here] - x) < (ones[here] - y) * (
            counts[following] - x
        )
        low, high = torch.where(falls, middle + 1, low), torch.where(falls, high, middle)
    return ones[hull[low]] - y, counts[hull[low]] - x


def _lower_hull(x: Tensor, y: Tensor) -> Tensor:
    hull = torch.arange(len(x), device=x.device)
    while len(hull) > 2:
        run, rise = x[hull].diff(), y[hull].diff()
        convex = rise[:-1] * run[1:] < rise[1:] * run[:-1]
        if convex.all():
            break
        hull = torch.cat([hull[:1], hull[1:-1][convex], hull[-1:]])
    return hull


def _steps(edges: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Only the edges at which the value changes, so that a table is far smaller than its data."""
    changes = values[1:] != values[:-1]
    return edges[changes], torch.cat([values[:1], values[1:][changes]])


def _side_by_side(tables: Sequence[Tensor]) -> Tensor:
    width = 1 + max(len(table) for table in tables)
    return torch.stack(
        [torch.cat([table, table.new_full((width - len(table),), torch.inf)]) for table in tables]
    )
