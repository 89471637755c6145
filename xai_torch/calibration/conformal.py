"""Conformal predictive systems: a regressor's residuals as a distribution for new rows."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import InputError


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


class Context(NamedTuple):
    """Each row's difficulty, by which its residual is divided, and the number of its Mondrian group."""

    difficulty: Tensor
    group: Tensor

    @classmethod
    def plain(cls, like: Tensor) -> "Context":
        return cls(
            like.new_ones(len(like), dtype=torch.float64),
            like.new_zeros(len(like), dtype=torch.long),
        )

    def at(self, index: Tensor) -> "Context":
        return Context(self.difficulty[index], self.group[index])


class Residuals(nn.Module):
    """The sorted residuals `[copies, rows]` of every group. Ranks count rows, since copies would narrow an interval."""

    ordered: Tensor
    keys: Tensor
    starts: Tensor

    def __init__(self, residuals: Tensor, context: Context, groups: int) -> None:
        super().__init__()
        ordered, order = (residuals / context.difficulty).flatten().sort()
        self.copies = len(residuals)
        self.register_buffer("ordered", ordered)
        # One table for all groups: a key is a residual's group, then its rank among them all.
        keys = context.group.repeat(self.copies)[order] * self._stride + torch.arange(
            len(order), device=order.device
        )
        self.register_buffer("keys", keys.sort().values)
        firsts = torch.arange(groups + 1, device=order.device) * self._stride
        self.register_buffer("starts", torch.searchsorted(self.keys, firsts))

    @property
    def _stride(self) -> int:
        return len(self.ordered) + 1

    def offsets(self, confidence: float) -> Tensor:
        """`[groups, 3]` low, median and high."""
        sizes = self.starts.diff()[:, None] // self.copies
        ranks = [
            (*interval_ranks(n, confidence), (n + 1) // 2, (n + 2) // 2)
            for n in sizes[:, 0].tolist()
        ]
        rank = to_device(np.array(ranks), sizes)
        places = self.starts[:-1, None] + (rank - 1) * self.copies + (self.copies - 1) // 2
        found = self.ordered[self.keys[places.clamp(0, len(self.keys) - 1)] % self._stride]
        found = found.masked_fill(rank < 1, -torch.inf).masked_fill(rank > sizes, torch.inf)
        return torch.stack([found[:, 0], (found[:, 2] + found[:, 3]) / 2, found[:, 1]], 1)

    def forward(self, bounds: Tensor, group: Tensor) -> Tensor:
        """`[n]` the share of each group's residuals up to a bound, with the new row counted among them."""
        rank = torch.searchsorted(self.ordered, bounds, right=True)
        count = torch.searchsorted(self.keys, group * self._stride + rank) - self.starts[group]
        return (count + self.copies).double() / (self.starts.diff()[group] + self.copies)


def dealt(strata: Tensor, hands: int, random: np.random.Generator) -> Tensor:
    """`[rows]` a hand for each, at random, with every stratum spread evenly and dealt to hand 0 first."""
    own = strata.cpu().numpy()
    order = np.lexsort((random.random(len(own)), own))
    turns = np.arange(len(own)) - np.searchsorted(own[order], own[order])
    return to_device((turns % hands)[order.argsort()], strata)


def halves(group: Tensor, seed: int) -> Tensor:
    """`[rows]` flags the half that gives the residuals for a threshold. It has a row of every group."""
    first = dealt(group, 2, stream(seed, "halves")) == 0
    if first.all():
        raise InputError("Every calibration row is in a group of its own. Use far fewer groups.")
    return first
