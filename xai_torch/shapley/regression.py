"""KernelSHAP's regression on coalitions and their complements, by generalised least squares.

Shapley values read only a game's odd part, `(v(S) - v(not S)) / 2`. What a linear fit leaves of it
is no independent noise: coalitions that share most players leave much the same. So the remainder is
taken as a Gaussian process over coalitions (universal kriging), and its Shapley values are added to
the slopes. Its covariance treats all players alike, so one matrix of weights serves all rows.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import roots_legendre
from torch import Tensor

from xai_torch.devices import to_device
from xai_torch.shapley.backgrounds import student_factor

Array = NDArray[np.float64]
EMPTY, FULL = 0, 1
# The covariance is a sum of `weight * exp(-rate * distance / players)`. The slow term holds
# interactions of a few players, and the fast ones those of many.
_RATES, _WEIGHTS = (3.0, 10.0, 30.0), (1.0, 0.05, 0.01)
_NODES = 24
# Inverting the covariance takes the cube of the pairs. More are fitted as if independent.
_MOST_CORRELATED_PAIRS = 2048
_SIZE_KNOTS, _PLAYERS_A_KNOT = 4, 10
_LEAST_FREEDOM = 1e-9


class PairedRegression:
    """The fit for `m` pairs. Its `v` holds both ends, the `masks`, and then their complements.

    Args:
        masks: `[m, p]` the smaller coalition of each pair.
        kernel: `[m]` Shapley's weight of each pair's size, shared among the pairs of that size.
        unsampled: `[m]` the share of that size's pairs that were not drawn.
        is_noisy: Whether each value has an error of its own, which listing all does not remove.

    Attributes:
        solver: `[m, p]` turns `remainder` into the values, less an equal share of the total.
        weights: `[2 + 2 m, p]` turns `v` into the values.
        is_kriged: Whether the remainder has a covariance.
    """

    _residual_maker: Tensor
    _hat: Tensor
    _influence: Tensor
    _squared_influence: Tensor

    def __init__(self, masks: Tensor, kernel: Tensor, unsampled: Tensor, is_noisy: bool) -> None:
        m, p = masks.shape
        self.masks = masks
        self.is_kriged = m <= _MOST_CORRELATED_PAIRS and not is_noisy
        self._tilt = masks.double().mean(1) - 0.5
        design = _design(masks)

        weighted = kernel[:, None] * design
        hat = torch.linalg.solve(_gram(design, weighted, p), weighted.T).T
        freedom = (1 - (hat * design).sum(1)).clamp(min=_LEAST_FREEDOM)
        if self.is_kriged:
            self.solver, self._residual_maker = _kriged(masks, design)
            precision = self._residual_maker.diagonal()
            precision = precision.clamp(min=_LEAST_FREEDOM * precision.mean())
        else:
            self.solver, precision = hat[:, :p], kernel * freedom
            self._kernel, self._hat, self._weighted = kernel, hat, weighted

        through_total = 1 / p - self._tilt @ self.solver
        halves = self.solver / 2
        self.weights = torch.cat([-through_total[None], through_total[None], halves, -halves])

        if is_noisy:
            unsampled = torch.ones_like(kernel) * student_factor(max(1, m - hat.shape[1] + 1)) ** 2
        # The jackknife: a residual over its precision is that of a fit without its pair, which is
        # too large by its leverage. A size that was listed whole adds no error.
        self._influence = ((unsampled * freedom).sqrt() / precision)[:, None] * self.solver
        self._squared_influence = self._influence.square()

    def remainder(self, v: Tensor) -> Tensor:
        """`[rows, m]` the odd part of the game, less that of equal shares of the total."""
        m = len(self.masks)
        total = v[:, FULL, None] - v[:, EMPTY, None]
        return (v[:, 2 : 2 + m] - v[:, 2 + m :]) / 2 - self._tilt * total

    def residuals(self, remainder: Tensor) -> Tensor:
        """`[..., m]` what the fit leaves, times its precision."""
        if self.is_kriged:
            return remainder @ self._residual_maker
        return remainder * self._kernel - remainder @ self._hat @ self._weighted.T

    def variance_of(self, residuals: Tensor) -> Tensor:
        """`[rows, p]` the sampling variance of the values."""
        return residuals.square() @ self._squared_influence

    def variance(self, v: Tensor) -> Tensor:
        return self.variance_of(self.residuals(self.remainder(v)))

    def deviations(self, v: Tensor) -> Tensor:
        """`[rows, m, p]`, whose squares sum to the variance."""
        return self.residuals(self.remainder(v))[..., None] * self._influence


def is_determined(masks: Tensor) -> bool:
    """Whether these pairs tell all the players apart."""
    design = _design(masks)
    rank = torch.linalg.matrix_rank(_gram(design, design, masks.shape[1]), hermitian=True)
    return bool(rank == design.shape[1])


def _design(masks: Tensor) -> Tensor:
    """`[m, p + knots]` the centred masks, and a basis of piecewise linear curves in their size.

    Such a curve is no part of any player's value, but would pass for noise.
    """
    share = masks.double().mean(1, keepdim=True)
    knots = min(_SIZE_KNOTS, masks.shape[1] // _PLAYERS_A_KNOT)
    distances = (1 - 2 * share) * knots - torch.arange(1, knots + 1, device=masks.device)
    return torch.cat([masks.double() - share, (1 - distances.abs()).clamp(min=0)], 1)


def _gram(design: Tensor, weighted: Tensor, p: int) -> Tensor:
    gram = design.T @ weighted
    # The constant fills the one direction that efficiency fixes, and leaves the solution alone.
    gram[:p, :p] += gram[:p, :p].diagonal().mean() / p
    return gram


def _kriged(masks: Tensor, design: Tensor) -> tuple[Tensor, Tensor]:
    """The `[m, p]` solver, and the `[m, m]` matrix that makes the residuals."""
    p = masks.shape[1]
    precision = torch.cholesky_inverse(torch.linalg.cholesky(_covariance(masks)))
    weighted = precision @ design
    hat = torch.linalg.solve(_gram(design, weighted, p), weighted.T).T
    residual_maker = precision.addmm_(hat, weighted.T, alpha=-1)
    leads = to_device(_leads_of_members(p), design)[masks.sum(1), None]
    return hat[:, :p] + residual_maker @ (leads * design[:, :p]), residual_maker


def _covariance(masks: Tensor) -> Tensor:
    """`[m, m]` of the odd part, less the share of the total that `remainder` takes out."""
    p = masks.shape[1]
    signs, shares = 2 * masks.double() - 1, np.arange(p + 1) / p
    even_and_odd = np.exp(-np.outer(shares, _RATES)) @ _WEIGHTS
    by_distance = to_device((even_and_odd - even_and_odd[::-1]) / 2, signs)
    distances = (signs @ signs.T).sub_(p).div_(-2).long()
    covariance = by_distance.take(distances)
    means = signs.mean(1)
    with_total = by_distance[p - masks.sum(1)] - means * by_distance[0] / 2
    return covariance.addr_(means, with_total, alpha=-1).addr_(with_total, means, alpha=-1)


def _leads_of_members(p: int) -> Array:
    """`[p + 1]` by size: in a coalition's covariance, a member's Shapley value less another's.

    Each term is a product over the players, so Owen's integral gives its values.
    """
    roots, weights = roots_legendre(_NODES)
    t, sizes = (roots + 1) / 2, np.arange(p + 1)[:, None]
    leads = np.zeros(p + 1)
    for rate, weight in zip(_RATES, _WEIGHTS, strict=True):
        kept = np.exp(-rate / p)
        member, other = t + (1 - t) * kept, 1 - t + t * kept
        products = member**sizes * other ** (p - sizes) * (1 / member + 1 / other)
        leads += weight * (1 - kept) * (products @ weights) / 2
    return leads
