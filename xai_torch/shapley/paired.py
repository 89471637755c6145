"""Shapley values without rules, by least squares on coalitions that are drawn with their complements."""

from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.distributions.draws import to_device
from xai_torch.shapley.design import EMPTY, FULL, Design


def paired_design(d: int, budget: int, random: np.random.Generator, like: Tensor) -> Design:
    """At most `budget` coalitions of `d` features, equally many of each size, none of them twice."""
    sizes = range(1, d // 2 + 1)
    available = [comb(d, size) // (2 if 2 * size == d else 1) for size in sizes]
    counts = _allocate(available, (budget - 2) // 2)
    kernel = [(0.5 if 2 * size == d else 1) / (size * (d - size)) for size in sizes]
    weight = to_device(np.repeat(np.divide(kernel, counts), counts), like)
    unsampled = to_device(
        np.repeat(
            [1 - count / most for count, most in zip(counts, available, strict=True)], counts
        ),
        like,
    )
    while True:
        masks = to_device(
            np.vstack(
                [_distinct(d, *plan, random) for plan in zip(sizes, counts, available, strict=True)]
            ),
            like,
        )
        share = masks.double().mean(1)
        centred = masks.double() - share[:, None]
        # The constant fills the one direction that efficiency fixes, and leaves the solution alone.
        gram = centred.T @ (weight[:, None] * centred) + 1 / d
        # A very small budget can miss a direction.
        if torch.linalg.matrix_rank(gram, hermitian=True) == d:
            break
    solver = weight[:, None] * torch.linalg.solve(gram, centred.T).T
    leverage = (solver * centred).sum(1)
    through_total = 1 / d - (share - 0.5) @ solver
    weights = torch.cat([-through_total[None], through_total[None], solver / 2, -solver / 2])

    # A fit shrinks each residual by its leverage, and a size that was listed whole adds no error.
    widening = (unsampled / (1 - leverage).clamp(min=1e-9)).sqrt()
    errors = _Errors(share, centred, solver, widening)
    nothing = torch.zeros_like(masks[:1])
    return Design(
        torch.cat([nothing, ~nothing, masks, ~masks]), weights, errors.deviations, errors.variance
    )


@dataclass(frozen=True)
class _Errors:
    """The sampling error of the fit, from its residuals. Each tensor has a line for each pair of coalitions."""

    share: Tensor
    centred: Tensor
    solver: Tensor
    widening: Tensor

    def deviations(self, worth: Tensor) -> Tensor:
        return self._residuals(worth)[..., None] * self.solver

    def variance(self, worth: Tensor) -> Tensor:
        return self._residuals(worth).square() @ self.solver.square()

    def _residuals(self, worth: Tensor) -> Tensor:
        total, pairs = worth[:, FULL, None] - worth[:, EMPTY, None], len(self.share)
        odd = (worth[:, 2 : 2 + pairs] - worth[:, 2 + pairs :]) / 2 - (self.share - 0.5) * total
        return (odd - odd @ self.solver @ self.centred.T) * self.widening


def _allocate(available: list[int], pairs: int) -> list[int]:
    """An equal count for each size. A size that has fewer gives its surplus to the others."""
    counts = [0] * len(available)
    for done, size in enumerate(sorted(range(len(available)), key=available.__getitem__)):
        counts[size] = min(available[size], -(-pairs // (len(available) - done)))
        pairs -= counts[size]
    return counts


def _distinct(
    d: int, size: int, count: int, available: int, random: np.random.Generator
) -> NDArray[np.bool_]:
    """`[count, d]` coalitions of one size. Of two complements of equal size, the one with feature 0 stands for both."""
    if available <= 4 * count:
        members = np.array(list(combinations(range(d), size)))[:available]
        masks = np.zeros((count, d), bool)
        np.put_along_axis(masks, members[random.choice(available, count, replace=False)], True, 1)
        return masks
    found: dict[bytes, NDArray[np.bool_]] = {}
    while len(found) < count:
        drawn = random.permuted(np.tile(np.arange(d) < size, (count - len(found), 1)), axis=1)
        found |= {
            mask.tobytes(): mask for mask in (drawn == drawn[:, :1] if 2 * size == d else drawn)
        }
    return np.array(list(found.values()))
