"""The rows that stand in for absent players, their weights, and the error of a mean over them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit
from torch import Tensor

from xai_torch.distributions.draws import sample_positions, to_device

GROUPS = 32


@dataclass(frozen=True)
class Sample:
    """A background table, or a weighted sample of one.

    Attributes:
        rows: `[size, d]`.
        positions: `[size]` in the table.
        weights: `[size]`, which sum to 1.
        groups: `[size, groups]` turns a mean's terms, less their share of it, into deviations whose
            squares sum to its variance. There are no groups if the rows are the whole table.
        share: Of the table, if the rows were drawn without replacement, and else 0.
    """

    rows: Tensor
    positions: NDArray[np.int64]
    weights: Tensor
    groups: Tensor
    share: float = 0.0

    @classmethod
    def simple(
        cls, table: Tensor, size: int, random: np.random.Generator, most_groups: int = GROUPS
    ) -> "Sample":
        """A simple random sample, or the whole table if that has no more rows."""
        positions = sample_positions(len(table), size, random)
        rows = table if size >= len(table) else table[to_device(positions, table)]
        weights = rows.new_full((len(rows),), 1 / len(rows))
        groups = grouping(len(rows), len(table), rows, most_groups)
        return cls(rows, positions, weights, groups, len(rows) / len(table))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def mean_and_deviations(self) -> Tensor:
        """`[size, 1 + groups]` the weights of the mean, and then those of its deviations."""
        deviations = self.weights[:, None] * (self.groups - self.weights @ self.groups)
        return torch.cat([self.weights[:, None], deviations], 1)

    def mean(self, values: Tensor) -> Tensor:
        """`[..., 1 + groups]` the mean of `[..., size]`, and then its deviations."""
        flat = values.reshape(-1, len(self))
        means = weighted_mean(flat, self.weights.expand_as(flat), self.groups)
        return means.reshape(*values.shape[:-1], means.shape[1])


def grouping(
    size: int, population: float, like: Tensor, most: int = GROUPS, together: int = 1
) -> Tensor:
    """`Sample.groups` of a simple random sample, in which runs of `together` draws are linked."""
    groups = min(size // together, most) if together < size < population else 0
    flags = np.arange(size)[:, None] // together % max(groups, 1) == np.arange(groups)
    factor = 1.0
    if groups:
        unbiased = groups / (groups - 1) * (1 - size / population)
        factor = student_factor(groups - 1) * unbiased**0.5
    return to_device(flags * factor, like)


def weighted_mean(scores: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """`[units, 1 + groups]` from `[units, draws]`."""
    weights = weights / weights.sum(1, keepdim=True)
    # Measured from one of the scores, a constant model's mean has no rounding error.
    origin = scores.gather(1, weights.argmax(1, keepdim=True))
    mean = origin + (weights * (scores - origin)).sum(1, keepdim=True)
    return torch.cat([mean, (weights * (scores - mean)) @ groups], 1)


def student_factor(freedom: int) -> float:
    """Widens an error from few samples. Two plain standard errors from five cover only 88%."""
    return float(stdtrit(freedom, ndtr(2)) / 2)


def systematic_draws(
    order: NDArray[np.int64], chances: NDArray[np.float64], places: NDArray[np.float64]
) -> NDArray[np.int64]:
    """The rows at these `places` in [0, 1), when each takes up its chance, laid out in `order`."""
    found = np.searchsorted(chances[order].cumsum(), places)
    return np.asarray(order[found.clip(max=len(order) - 1)])
