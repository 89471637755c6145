"""Estimators that are a fixed weighted sum over coalitions: enumeration, and paired sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betaln, softmax
from torch import Tensor

from xai_torch.distributions.draws import all_subsets, to_device

Mask = NDArray[np.bool_]
EMPTY, FULL = 0, 1


@dataclass(frozen=True)
class LinearEstimator:
    """Raw Shapley values are `v @ weights`, for a row's value function `v` on the coalitions.

    Attributes:
        coalitions: `[coalitions, players]`. Over all of a game's players, the `EMPTY` and the
            `FULL` one come first.
        weights: `[coalitions, players]`, the same for every row.
        deviations: Turns `v [rows, coalitions]` into `[rows, any, players]` deviations of the raw
            values, whose squares sum to their sampling variance. None if nothing was sampled.
        variance: Gives that `[rows, players]` variance directly, where there is a quicker way.
    """

    coalitions: Tensor
    weights: Tensor
    deviations: Callable[[Tensor], Tensor] | None = None
    variance: Callable[[Tensor], Tensor] | None = None


def distinct(masks: Mask) -> tuple[Mask, NDArray[np.int64]]:
    """The different rows in the order of their first appearance, and each row's place in them."""
    numbers: dict[bytes, int] = {}
    places = np.array(
        [numbers.setdefault(key.tobytes(), len(numbers)) for key in np.packbits(masks, 1)]
    )
    return masks[np.unique(places, return_index=True)[1]], places


def enumeration(patterns: Mask, free: int, like: Tensor) -> LinearEstimator:
    """Each of the bound players' `patterns` with each set of the `free` ones.

    A player's weights sum to 1 over the pairs `S`, `S + i` that are both feasible.
    """
    keys = [int.from_bytes(key.tobytes(), "little") for key in np.packbits(patterns, 1, "little")]
    feasible, bound = set(keys), patterns.shape[1]
    can_flip = np.array(
        [[key ^ (1 << player) in feasible for player in range(bound)] for key in keys], bool
    )
    subsets = all_subsets(free)
    known = np.hstack([patterns.repeat(len(subsets), 0), np.tile(subsets, (len(patterns), 1))])
    has_pair = np.hstack([can_flip.repeat(len(subsets), 0), np.ones((len(known), free), bool)])
    others = known.sum(1, keepdims=True) - known
    # In logarithms, since s! (m - s - 1)! / m! underflows for many players.
    weight = betaln(others + 1, bound + free - others)
    if known.size:
        weight = softmax(np.where(has_pair, weight, -1e300), axis=0) * has_pair
    return LinearEstimator(to_device(known, like), to_device(2 * weight * (2 * known - 1), like))


def paired_sampling(
    players: int, budget: int, random: np.random.Generator, like: Tensor
) -> LinearEstimator:
    """KernelSHAP's least squares on coalitions that are drawn with their complements.

    There are at most `budget`, equally many of each size, and none of them twice.
    """
    sizes = range(1, players // 2 + 1)
    available = [comb(players, size) // (2 if 2 * size == players else 1) for size in sizes]
    counts = _allocate(available, (budget - 2) // 2)
    kernel = [(0.5 if 2 * size == players else 1) / (size * (players - size)) for size in sizes]
    weight = to_device(np.repeat(np.divide(kernel, counts), counts), like)
    unsampled = [1 - count / most for count, most in zip(counts, available, strict=True)]
    while True:
        drawn = [
            _of_one_size(players, size, count, most, random)
            for size, count, most in zip(sizes, counts, available, strict=True)
        ]
        masks = to_device(np.vstack(drawn), like)
        share = masks.double().mean(1)
        centred = masks.double() - share[:, None]
        # The constant fills the one direction that efficiency fixes, and leaves the solution alone.
        gram = centred.T @ (weight[:, None] * centred) + 1 / players
        # A very small budget can miss a direction.
        if torch.linalg.matrix_rank(gram, hermitian=True) == players:
            break
    solver = weight[:, None] * torch.linalg.solve(gram, centred.T).T
    leverage = (solver * centred).sum(1)
    through_total = 1 / players - (share - 0.5) @ solver
    weights = torch.cat([-through_total[None], through_total[None], solver / 2, -solver / 2])

    # A fit shrinks each residual by its leverage, and a size that was listed whole adds no error.
    correction = to_device(np.repeat(unsampled, counts), like) / (1 - leverage).clamp(min=1e-9)
    errors = _FitErrors(share, centred, solver, correction.sqrt())
    empty = torch.zeros_like(masks[:1])
    coalitions = torch.cat([empty, ~empty, masks, ~masks])
    return LinearEstimator(coalitions, weights, errors.deviations, errors.variance)


@dataclass(frozen=True)
class _FitErrors:
    """The fit's sampling error, from its residuals. Each tensor has a line for each pair."""

    share: Tensor
    centred: Tensor
    solver: Tensor
    widening: Tensor

    def deviations(self, v: Tensor) -> Tensor:
        return self._residuals(v)[..., None] * self.solver

    def variance(self, v: Tensor) -> Tensor:
        return self._residuals(v).square() @ self.solver.square()

    def _residuals(self, v: Tensor) -> Tensor:
        pairs = len(self.share)
        total = v[:, FULL, None] - v[:, EMPTY, None]
        odd = (v[:, 2 : 2 + pairs] - v[:, 2 + pairs :]) / 2 - (self.share - 0.5) * total
        return (odd - odd @ self.solver @ self.centred.T) * self.widening


def _allocate(available: list[int], pairs: int) -> list[int]:
    """An equal count for each size. A size that has fewer gives its surplus to the others."""
    counts = [0] * len(available)
    for done, size in enumerate(sorted(range(len(available)), key=available.__getitem__)):
        counts[size] = min(available[size], -(-pairs // (len(available) - done)))
        pairs -= counts[size]
    return counts


def _of_one_size(
    players: int, size: int, count: int, available: int, random: np.random.Generator
) -> Mask:
    """`[count, players]`. Of two complements of equal size, that with player 0 stands for both."""
    if available <= 4 * count:
        members = np.array(list(combinations(range(players), size)))[:available]
        masks = np.zeros((count, players), bool)
        np.put_along_axis(masks, members[random.choice(available, count, replace=False)], True, 1)
        return masks
    found: dict[bytes, Mask] = {}
    while len(found) < count:
        drawn = random.permuted(np.tile(np.arange(players) < size, (count - len(found), 1)), axis=1)
        if 2 * size == players:
            drawn = drawn == drawn[:, :1]
        found |= {mask.tobytes(): mask for mask in drawn}
    return np.array(list(found.values()))
