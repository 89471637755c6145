"""Moves whatever a subnet does with fewer features into the terms of those features."""

from collections.abc import Callable, Sequence
from itertools import product

from torch import Tensor

from xai_torch.anova.terms import Term


class Purified:
    """The functional ANOVA of a sum of subnets: each term has mean 0 along each of its features.

    Args:
        subnets: The features of each subnet.
        on_grid: Gives a subnet's `[*nodes, outputs]` values by its number.
        mass: For each feature, its nodes' shares of the data.

    Attributes:
        mean: `[outputs]` the constant term.
        variances: Each term's `[outputs]` variance when the features vary independently.
    """

    def __init__(
        self,
        subnets: Sequence[Term],
        on_grid: Callable[[int], Tensor],
        mass: Sequence[Tensor],
        mean: Tensor,
    ) -> None:
        self._subnets, self._on_grid, self._mass = subnets, on_grid, mass
        # A subnet's own term is what remains of it, so only the smaller parts are stored.
        self._parts: list[dict[Term, Tensor]] = []
        self._tables: dict[Term, Tensor] = {(): mean}
        self.variances: dict[Term, Tensor] = {}
        for number, features in enumerate(subnets):
            parts = self._split(on_grid(number), features)
            self.variances[features] = self._variance(parts.pop(features), features)
            self._parts.append(parts)
            for term, table in parts.items():
                self._tables[term] = self._tables.get(term, 0) + table
        self.mean = self._tables.pop(())
        self.variances |= {
            term: self._variance(table, term) for term, table in self._tables.items()
        }

    def table(self, term: Term) -> Tensor:
        """`[*nodes, outputs]` a term on the grid."""
        if term in self._tables:
            return self._tables[term]
        return self._split(self._on_grid(self._subnets.index(term)), term)[term]

    def values(self, positions: Tensor, subnet_values: Tensor) -> dict[Term, Tensor]:
        """Each term's `[rows, outputs]`. With `mean` they add up to the subnets' `[subnets, rows, outputs]`."""
        values = {
            term: _interpolate(table, positions, term) for term, table in self._tables.items()
        }
        for number, (features, parts) in enumerate(zip(self._subnets, self._parts, strict=True)):
            values[features] = subnet_values[number] - sum(
                _interpolate(t, positions, u) for u, t in parts.items()
            )
        return values

    def _split(self, values: Tensor, features: Term) -> dict[Term, Tensor]:
        """For each subset, apply `1 - E` along its features and `E` along the others."""
        parts: dict[Term, Tensor] = {(): values}
        for feature in features:
            split: dict[Term, Tensor] = {}
            for term, table in parts.items():
                # The axes of the features in `term` come first, then this feature's.
                split[term] = self._expect(table, len(term), feature)
                split[(*term, feature)] = table - split[term].unsqueeze(len(term))
            parts = split
        return parts

    def _expect(self, table: Tensor, axis: int, feature: int) -> Tensor:
        return table.movedim(axis, -1) @ self._mass[feature]

    def _variance(self, table: Tensor, term: Term) -> Tensor:
        squares = table.square()
        for feature in term:
            squares = self._expect(squares, 0, feature)
        return squares


def _interpolate(table: Tensor, positions: Tensor, term: Term) -> Tensor:
    """`[rows, outputs]` multilinear in the positions, which keeps a table's mean on the data."""
    own = [positions[:, feature] for feature in term]
    total = table.new_zeros(len(positions), table.shape[-1])
    for corner in product((False, True), repeat=len(term)):
        weight, nodes = positions.new_ones(len(positions)), []
        for position, is_upper in zip(own, corner, strict=True):
            weight = weight * (position % 1 if is_upper else 1 - position % 1)
            nodes.append((position.ceil() if is_upper else position).long())
        total = total + weight[:, None] * table[tuple(nodes)]
    return total
