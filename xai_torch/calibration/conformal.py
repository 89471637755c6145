"""Conformal predictive systems: a regressor's residuals as a distribution for new rows."""

import math
from collections.abc import Iterable
from fractions import Fraction

import torch
from torch import Tensor, nn


def interval_ranks(count: int, confidence: float) -> tuple[int, int]:
    """The ranks, from 1, of an interval's ends among `count` residuals. 0 and `count + 1` are infinite."""
    tail = _tail(confidence)
    return math.floor(tail * (count + 1)), math.ceil((1 - tail) * (count + 1))


def rows_needed(confidence: float) -> int:
    """The fewest calibration rows that give a finite interval."""
    return math.ceil(1 / _tail(confidence)) - 1


def _tail(confidence: float) -> Fraction:
    # In fractions, since (1 - 0.9) / 2 * 20 falls short of 1 in floats.
    return (1 - Fraction(str(float(confidence)))) / 2


class ConformalIntervals(nn.Module):
    """One predictive system for each vector of `residuals`, in which every row stands `copies` times."""

    offsets: Tensor

    def __init__(self, residuals: Iterable[Tensor], confidence: float, copies: int = 1) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.stack([_offsets(r, confidence, copies) for r in residuals]))

    def forward(self, predictions: Tensor) -> Tensor:
        """`[n, systems, 3]` low, median and high from `[n]`."""
        return predictions[:, None, None] + self.offsets


class ConformalProbability(nn.Module):
    """`P(y <= threshold)` by each of the same systems."""

    residuals: Tensor

    def __init__(self, residuals: Iterable[Tensor], threshold: float, copies: int = 1) -> None:
        super().__init__()
        self.threshold, self.copies = threshold, copies
        self.register_buffer("residuals", torch.stack([r.sort().values for r in residuals]))

    def forward(self, predictions: Tensor) -> Tensor:
        """`[n, systems]` from `[n, systems]`."""
        count = torch.searchsorted(self.residuals, (self.threshold - predictions).T.contiguous(), right=True).T
        return (count + self.copies).double() / (self.residuals.shape[1] + self.copies)


def _offsets(residuals: Tensor, confidence: float, copies: int) -> Tensor:
    # Ranks count original rows: copies would otherwise narrow the interval.
    ordered = residuals.sort().values[(copies - 1) // 2 :: copies]
    by_rank = torch.cat([ordered.new_full((1,), -torch.inf), ordered, ordered.new_full((1,), torch.inf)])
    low, high = interval_ranks(len(ordered), confidence)
    median = (by_rank[(len(ordered) + 1) // 2] + by_rank[(len(ordered) + 2) // 2]) / 2
    return torch.stack([by_rank[low], median, by_rank[high]])
