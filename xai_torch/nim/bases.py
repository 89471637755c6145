"""For one feature, functions that have mean 0 and are orthonormal on the data.

Their products across features are then orthonormal on shuffled rows, and each product belongs to
one pure term of the functional ANOVA.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

Numbers = NDArray[np.float64]
Placed = tuple[NDArray[np.uint32], NDArray[np.float32]]
"""For each row, the node at or below its value, and how far it is toward the next."""

_MOST_DENSE_LEVELS = 128


@dataclass(frozen=True, eq=False)
class Axis:
    """A feature at one resolution. As in a `Grid`, the node after the knots is a missing value.

    Attributes:
        mass: `[nodes]` their shares of the data.
        functions: `[nodes, k]` at the nodes, and linear between them; sparse for many levels.
            They are 0 at a node that the data does not hold.
        rotation: `[nodes, k]` the functions times the Cholesky factor of the nodes' Gram matrix.
            Its columns are orthonormal, and each row still stands for one node.
        projection: `[k, nodes]` from a number's values at the nodes to coefficients.
        octaves: `[k]` how rough each function is. Those of one octave share their prior variance.
        is_interpolated: Whether the data has values between the knots.
    """

    feature: int
    knots: Numbers
    mass: Numbers
    functions: Any
    rotation: Any
    projection: Numbers | None
    octaves: NDArray[np.int64]
    is_interpolated: bool

    def coefficients_from(self, other: "Axis") -> Numbers:
        """`[k, other's k]` the projection of a number's functions at another resolution."""
        places = places_among(other.knots, self.knots)
        weights = np.maximum(1 - np.abs(places[:, None] - np.arange(len(other.mass))), 0)
        return np.asarray(self.projection @ (weights @ other.functions))


def places_among(knots: Numbers, other_knots: Numbers) -> Numbers:
    """The positions among `knots` of another axis's nodes, the missing value included."""
    return np.append(np.interp(other_knots, knots, np.arange(len(knots))), len(knots))


def level_axis(feature: int, mass: Numbers) -> Axis:
    """Haar wavelets on the levels in order of their `mass`, so that rare ones share an octave."""
    order = np.argsort(-mass, kind="stable")[: np.count_nonzero(mass)]
    supports, values, rare_mass = [], [], []
    pending = [order]
    for levels in pending:
        if len(levels) < 2:
            continue
        common, rare = levels[: len(levels) // 2], levels[len(levels) // 2 :]
        heights = np.array([1 / mass[common].sum(), -1 / mass[rare].sum()])
        heights /= np.sqrt(np.abs(heights).sum())
        supports.append(levels)
        values.append(np.repeat(heights, [len(common), len(rare)]))
        rare_mass.append(mass[rare].mean())
        pending += [common, rare]
    starts = np.cumsum([0, *map(len, supports)])
    entries = np.concatenate([[], *values]), np.concatenate([order[:0], *supports]), starts
    functions = sparse.csc_array(entries, shape=(len(mass), len(supports)))
    if len(mass) <= _MOST_DENSE_LEVELS:
        functions = functions.toarray()
    return Axis(
        feature=feature,
        knots=np.arange(len(mass) - 1.0),
        mass=mass,
        functions=functions,
        rotation=functions * np.sqrt(mass)[:, None],
        projection=None,
        octaves=_octaves(mass.max() / np.array(rare_mass)),
        is_interpolated=False,
    )


def number_axis(feature: int, knots: Numbers, data: Placed) -> Axis:
    """The eigenfunctions of a difference penalty, smoothest first."""
    gram = _gram(data, len(knots) + 1)
    held = np.flatnonzero(gram.diagonal())
    functions, rotation = np.zeros((2, len(gram), len(held) - 1))
    octaves = np.zeros(0, np.int64)
    if len(held) > 1:
        differences = _differences(knots, has_missing=bool(gram[-1, -1]))[:, held]
        inverse_root = linalg.lapack.dtrtri(linalg.cholesky(gram[np.ix_(held, held)]))[0]
        steps = differences @ inverse_root
        roughness, vectors = np.linalg.eigh(steps.T @ steps)
        # The first is the constant.
        rotation[held] = vectors[:, 1:]
        functions[held] = inverse_root @ vectors[:, 1:]
        octaves = _octaves(roughness[1:] / roughness[1])
    return Axis(
        feature=feature,
        knots=knots,
        mass=gram.sum(1),
        functions=functions,
        rotation=rotation,
        projection=functions.T @ gram,
        octaves=octaves,
        is_interpolated=bool(data[1].any()),
    )


def _gram(data: Placed, nodes: int) -> Numbers:
    """`[nodes, nodes]` the mean product of two nodes' weights in linear interpolation."""
    lower, fraction = data[0].astype(np.intp), data[1].astype(np.float64)
    diagonal = np.bincount(lower, (1 - fraction) ** 2, nodes)
    diagonal[1:] += np.bincount(lower, fraction**2, nodes)[:-1]
    beside = np.bincount(lower, fraction * (1 - fraction), nodes)[:-1]
    return (np.diag(diagonal) + np.diag(beside, 1) + np.diag(beside, -1)) / len(lower)


def _differences(knots: Numbers, has_missing: bool) -> Numbers:
    """`[steps, nodes]` the steps between neighbours, scaled as those of a Brownian motion.

    Trees are even in a number's rank and networks in its value, so distance is the mean of both.
    """
    count = len(knots)
    lengths = (np.diff(knots) / (np.ptp(knots) or 1) + 1 / count) / 2
    steps = np.diff(np.eye(count + 1)[:count], axis=0) / np.sqrt(lengths)[:, None]
    if not has_missing:
        return steps
    # A missing value is as far from the others' mean as the two ends are from each other.
    return np.vstack([steps, np.append(np.full(count, -1 / count), 1)])


def _octaves(roughness: Numbers) -> NDArray[np.int64]:
    """Roughness is a squared frequency. The offset keeps even spacing away from the borders."""
    return (np.log2(roughness) / 2 + 0.27).astype(np.int64)
