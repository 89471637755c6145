"""KernelSHAP's regression on coalitions and their complements, by generalised least squares.

Shapley values read only a game's odd part, `(v(S) - v(not S)) / 2`. What a linear fit leaves of it
is no independent noise: coalitions that share most players leave much the same. So the remainder is
taken as a Gaussian process over coalitions (universal kriging), and its Shapley values are added to
the slopes. Its covariance treats all players alike, so one matrix of weights serves all rows.

The process is fitted to a limited number of pairs, its *anchors*. What it leaves of all the pairs
goes to least squares, so the error keeps falling with their number, in linear time.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import roots_legendre
from torch import Tensor

from xai_torch.blocks import block_size, in_blocks
from xai_torch.devices import to_device
from xai_torch.shapley.backgrounds import student_factor

Array = NDArray[np.float64]
EMPTY, FULL = 0, 1
# The covariance is a sum of `weight * exp(-rate * distance / players)`. The slow term holds
# interactions of a few players, and the fast ones those of many.
_RATES, _WEIGHTS = (3.0, 10.0, 30.0), (1.0, 0.05, 0.01)
_NODES = 24
# Among so few players the bias is well within the error, and removing it only adds noise.
_FEW_PLAYERS = 20
# Inverting the covariance takes the cube of the anchors, and each is kept beside each pair.
_MOST_ANCHORS, _MOST_COVARIANCES = 2048, 2**25
# The slopes would leave too little of fewer anchors to learn from.
_LEAST_ANCHORS_A_PLAYER = 1.5
_SIZE_KNOTS, _PLAYERS_A_KNOT = 4, 10
_LEAST_FREEDOM = 1e-9


class _Kriging(NamedTuple):
    """The Gaussian process, as a sum of one term for each anchor.

    Attributes:
        anchors: `[anchors]` among the pairs, in order.
        covariance: `[anchors, m]` each term at each pair.
        residual_maker: `[anchors, anchors]` from the anchors' remainders to the terms' weights.
        values: `[anchors, p]` each term's Shapley values.
    """

    anchors: Tensor
    covariance: Tensor
    residual_maker: Tensor
    values: Tensor

    @classmethod
    def of(cls, masks: Tensor, design: Tensor, count: int) -> "_Kriging":
        """The anchors are the first pairs of each size: those that a smaller budget would draw."""
        p, sizes = masks.shape[1], masks.sum(1)
        places = torch.arange(len(masks), device=masks.device) - torch.searchsorted(sizes, sizes)
        anchors = places.argsort(stable=True)[:count].sort().values
        covariance, design = _covariance(masks[anchors], masks), design[anchors]
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance[:, anchors]))
        weighted = precision @ design
        hat = torch.linalg.solve(_gram(design, weighted, p), weighted.T).T
        leads = to_device(_leads_of_members(p), design)[sizes[anchors], None]
        residual_maker = precision.addmm_(hat, weighted.T, alpha=-1)
        return cls(anchors, covariance, residual_maker, leads * design[:, :p])


class PairedRegression:
    """The fit for `m` pairs. Its `v` holds both ends, the `masks`, and then their complements.

    Args:
        masks: `[m, p]` the smaller coalition of each pair, by rising size.
        kernel: `[m]` Shapley's weight of each pair's size, shared among the pairs of that size.
        unsampled: `[m]` the share of that size's pairs that were not drawn.
        is_noisy: Whether each value has an error of its own, which listing all does not remove.

    Attributes:
        solver: `[m, p]` turns `remainder` into the values, less an equal share of the total.
        weights: `[2 + 2 m, p]` turns `v` into the values.
        precision: `[m]` by which `residuals` weighs each pair.
    """

    def __init__(self, masks: Tensor, kernel: Tensor, unsampled: Tensor, is_noisy: bool) -> None:
        m, p = masks.shape
        self.masks = masks
        self._tilt = masks.double().mean(1) - 0.5
        self._design = _design(masks)
        self._hat, freedom = _least_squares(self._design, kernel, p)
        self.solver, self._scales, precision = self._hat[:, :p], kernel, kernel * freedom

        self._kriging = None
        count = min(m, _MOST_ANCHORS, _MOST_COVARIANCES // m)
        if not is_noisy and count >= min(m, _LEAST_ANCHORS_A_PLAYER * p):
            self._kriging = kriging = _Kriging.of(masks, self._design, count)
            anchors, sizes = kriging.anchors, masks.sum(1)
            # The process's own Shapley values replace what least squares makes of it.
            missed = kriging.values - kriging.covariance @ self.solver
            self.solver = self.solver.index_add(0, anchors, kriging.residual_maker @ missed)
            if p > _FEW_PLAYERS:
                self.solver = self.solver - self._bias(sizes)
            of_anchors = kriging.residual_maker.diagonal()
            of_anchors = of_anchors.clamp(min=_LEAST_FREEDOM * of_anchors.mean())
            anchors_freedom = _least_squares(self._design[anchors], kernel[anchors], p)[1]
            # Another pair is predicted about as well as an anchor of its size is from the rest.
            self._scales = _ratios(of_anchors, anchors_freedom, sizes[anchors], p)[sizes]
            precision = (self._scales * freedom).index_copy(0, anchors, of_anchors)
            freedom = freedom.index_copy(0, anchors, anchors_freedom)

        self.precision = precision

        through_total = 1 / p - self._tilt @ self.solver
        halves = self.solver / 2
        self.weights = torch.cat([-through_total[None], through_total[None], halves, -halves])

        if is_noisy:
            spare = max(1, m - self._design.shape[1] + 1)
            unsampled = torch.ones_like(kernel) * student_factor(spare) ** 2
        # The jackknife: a residual over its precision is that of a fit without its pair, which is
        # too large by its leverage. A size that was listed whole adds no error.
        self._influence = ((unsampled * freedom).sqrt() / precision)[:, None] * self.solver
        self._squared_influence = self._influence.square()

    def _bias(self, sizes: Tensor) -> Tensor:
        """`[m, p]` the part of `solver` that weighs the sizes otherwise than Shapley does.

        It would bias a player whose effect changes with the size, as in a long conjunction.
        """
        p = self.masks.shape[1]
        centred = self._design[:, :p]
        excess = ((self.solver - self._hat[:, :p]) * centred).sum(1)
        bias = _ratios(excess, centred.square().sum(1), sizes, p)[sizes, None] * centred
        # A linear game stays exact.
        return bias - self._hat @ (self._design.T @ bias)

    def remainder(self, v: Tensor) -> Tensor:
        """`[rows, m]` the odd part of the game, less that of equal shares of the total."""
        m = len(self.masks)
        total = v[:, FULL, None] - v[:, EMPTY, None]
        return (v[:, 2 : 2 + m] - v[:, 2 + m :]) / 2 - self._tilt * total

    def residuals(self, remainder: Tensor) -> Tensor:
        """`[..., m]` what the fit leaves, times its precision."""
        if self._kriging is None:
            return self._left_by_slopes(remainder)
        anchors, covariance, residual_maker, _ = self._kriging
        if len(anchors) == len(self.masks):
            return remainder @ residual_maker
        of_anchors = remainder[..., anchors] @ residual_maker
        left = self._left_by_slopes(remainder - of_anchors @ covariance)
        return left.index_copy(-1, anchors, of_anchors)

    def _left_by_slopes(self, remainder: Tensor) -> Tensor:
        return (remainder - remainder @ self._hat @ self._design.T) * self._scales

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


def _least_squares(design: Tensor, kernel: Tensor, p: int) -> tuple[Tensor, Tensor]:
    """`[m, columns]` from the pairs to the slopes, and `[m]` 1 less each pair's leverage."""
    weighted = kernel[:, None] * design
    hat = torch.linalg.solve(_gram(design, weighted, p), weighted.T).T
    return hat, (1 - (hat * design).sum(1)).clamp(min=_LEAST_FREEDOM)


def _ratios(above: Tensor, below: Tensor, sizes: Tensor, p: int) -> Tensor:
    """By size, one sum over its pairs divided by the other."""
    has_size = (sizes == torch.arange(p // 2 + 1, device=sizes.device)[:, None]).double()
    return has_size @ above / (has_size @ below)


def _covariance(first: Tensor, second: Tensor) -> Tensor:
    """`[first, second]` of the odd part, less the share of the total that `remainder` takes out."""
    p = first.shape[1]
    even_and_odd = np.exp(-np.outer(np.arange(p + 1) / p, _RATES)) @ _WEIGHTS
    by_distance = to_device((even_and_odd - even_and_odd[::-1]) / 2, first)
    signs = 2 * second.double() - 1

    def with_total(masks: Tensor) -> tuple[Tensor, Tensor]:
        means = 2 * masks.double().mean(1) - 1
        return means, by_distance[p - masks.sum(1)] - means * by_distance[0] / 2

    def between(block: slice) -> Tensor:
        distances = ((2 * first[block].double() - 1) @ signs.T).sub_(p).div_(-2).long()
        return by_distance.take(distances)

    covariance = in_blocks(between, len(first), block_size(len(second)))
    left, right = torch.stack(with_total(first), 1), torch.stack(with_total(second)[::-1])
    return covariance.addmm_(left, right, alpha=-1)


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
