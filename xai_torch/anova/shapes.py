"""A NIM's terms on their grids."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.anova.terms import NamedTerm
from xai_torch.data.features import Feature
from xai_torch.errors import require_choice

if TYPE_CHECKING:
    from xai_torch.anova.nim import NIM

_FEW_KNOTS = 12


@dataclass(frozen=True, eq=False)
class Shape:
    """A purified term on its grid. Along each feature, the last node stands for a missing value.

    Attributes:
        knots: For each feature, its values or level codes.
        mass: For each feature, each node's share of the data.
        values: `[*nodes, outputs]`.
        labels: The class or index of each output.
        outputs: The outputs that the term moves most, in order. Two classes mirror each other, so one says it all.
    """

    features: list[Feature]
    knots: list[NDArray[np.float64]]
    mass: list[NDArray[np.float64]]
    values: NDArray[np.float64]
    labels: list[Any]
    outputs: list[int]
    quantity: str

    def quantile_nodes(self, axis: int, shares: NDArray[np.float64]) -> NDArray[np.intp]:
        """The knots below which these shares of a feature's present values lie."""
        mass = self.mass[axis][:-1]
        return np.asarray(
            np.searchsorted(np.cumsum(mass), shares * mass.sum()).clip(max=len(mass) - 1)
        )

    def smoothed(self, width: float) -> "Shape":
        """Numbers get a local linear fit, under a Gaussian whose deviation is the share `width` of the data."""
        values = self.values
        for axis, (feature, knots, mass) in enumerate(
            zip(self.features, self.knots, self.mass, strict=True)
        ):
            if width and feature.levels is None and len(knots) > _FEW_KNOTS:
                values = np.moveaxis(
                    np.tensordot(_smoother(knots, mass[:-1], width), values, (1, axis)), 0, axis
                )
        return replace(self, values=values)


def shape_of(nim: "NIM", name: NamedTerm, target: Any = None) -> Shape:
    term, purified, response = nim._terms[nim.terms.index(name)], nim._purify(), nim._response
    counts = nim.grid.counts.tolist()
    is_mirrored = response.is_classifier and len(response.labels) == 2
    outputs = [1] if is_mirrored else purified.variances[term].argsort(descending=True).tolist()
    if target is not None:
        require_choice("target", str(target), labels := list(map(str, response.labels)))
        outputs = [labels.index(str(target))]
    return Shape(
        features=[nim.schema.features[j] for j in term],
        knots=[nim.grid.knots[j, : counts[j]].cpu().numpy() for j in term],
        mass=[nim.grid.mass[j, : counts[j] + 1].cpu().numpy() for j in term],
        values=purified.table(term).cpu().numpy(),
        labels=response.labels,
        outputs=outputs,
        quantity=response.quantity,
    )


def _smoother(
    knots: NDArray[np.float64], mass: NDArray[np.float64], width: float
) -> NDArray[np.float64]:
    """`[nodes, nodes]` weights that keep a straight line as it is, and the gap's node too."""
    rank = (np.cumsum(mass) - mass / 2) / mass.sum()
    # Where one value holds most rows, the others share a sliver of the ranks, and a step among them would be lost.
    distance = np.maximum(
        *(np.abs(own[:, None] - own) for own in (rank, np.linspace(0, 1, len(knots))))
    )
    weights = mass * np.exp(-0.5 * (distance / width) ** 2)
    weights /= weights.sum(1, keepdims=True)
    offsets = knots - knots[:, None]
    mean = (weights * offsets).sum(1, keepdims=True)
    variance = (weights * (offsets - mean) ** 2).sum(1, keepdims=True)
    smoother = np.eye(len(knots) + 1)
    smoother[:-1, :-1] = weights - weights * (offsets - mean) * mean / np.where(
        variance > 0, variance, np.inf
    )
    return smoother
