"""Draws that are each exactly random, but balance each other within a group."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xai_torch.shapley.sat import Mask

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Rounds:
    """`count` draws for each of some owners. Groups are independent, so their spread gives the error."""

    count: int
    groups: int
    random: np.random.Generator

    @property
    def group(self) -> NDArray[np.int64]:
        return np.arange(self.count) % self.groups

    @property
    def size(self) -> NDArray[np.int64]:
        """`[count]` of each draw's group."""
        return np.bincount(self.group)[self.group]

    def strata(self) -> Numbers:
        """`[count]` numbers in [0, 1), with one of each group in each equal slice."""
        return (np.arange(self.count) // self.groups + self.random.random(self.count)) / self.size

    def coins(self, chances: Numbers) -> Mask:
        """`[owners, count]` with these chances. Each group has its expected number of heads, give or take one.

        A gain depends on the other players mostly through their sum, so this removes most of its noise.
        """
        order = np.lexsort((self.random.random(self.count), self.group))
        own, offsets = (
            chances[:, order],
            self.random.random((len(chances), self.groups))[:, self.group[order]],
        )
        heads = np.empty(chances.shape, bool)
        heads[:, order] = (own.cumsum(1) + offsets) % 1 < own
        return heads
