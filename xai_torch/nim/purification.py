"""Splits a sum of subnets into pure terms, and picks the few terms that carry it."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.blocks import CACHED_CELLS, block_size, in_blocks
from xai_torch.data.terms import Term, closure, subsets
from xai_torch.nim.network import Encoder, Grid, Subnets
from xai_torch.nim.tables import Tables


class Purified:
    """The functional ANOVA of `centre + spread * sum(subnets)`, for independent players.

    Whatever a subnet does with fewer players moves into the term of those players, so that each
    term has mean 0 along each of its own.

    Attributes:
        terms: The subnets' terms with all their parts.
        mean: `[outputs]` the constant term.
        variances: Each term's `[outputs]` variance.
    """

    def __init__(
        self, grid: Grid, encoder: Encoder, subnets: Subnets, centre: Tensor, spread: Tensor
    ) -> None:
        self.grid, self._encoder, self._subnets, self._spread = grid, encoder, subnets, spread
        self.terms = closure(subnets.terms)
        positions, self._mass = grid.nodes()
        encodings = encoder(positions, grid.counts)
        self._nodes = [encodings[j, :, : len(mass)] for j, mass in enumerate(self._mass)]
        # A subnet's own term is what remains of it, so only the smaller parts are stored.
        self._parts: list[dict[Term, Tensor]] = []
        self._tables: dict[Term, Tensor] = {(): centre}
        self.variances: dict[Term, Tensor] = {}
        for subnet, players in enumerate(subnets.terms):
            parts = self._split(subnet)
            self.variances[players] = self._variance(parts.pop(players), players)
            self._parts.append(parts)
            for term, table in parts.items():
                self._tables[term] = self._tables.get(term, 0) + table
        self.mean = self._tables.pop(())
        for term, table in self._tables.items():
            self.variances[term] = self._variance(table, term)
        for number, player in enumerate(grid.groups):
            is_thinned = grid.group_mass[number].count_nonzero() > len(self._mass[player])
            if is_thinned and (player,) in self.variances:
                self.variances[(player,)] = self._main_variance(player, grid.group_mass[number])

    def table(self, term: Term) -> Tensor:
        """`[*nodes, outputs]` a term on the grid."""
        if term in self._tables:
            return self._tables[term]
        return self._split(self._subnets.terms.index(term))[term]

    @torch.no_grad()
    def values(self, rows: Tensor) -> Tensor:
        """`[rows, terms, outputs]`. With `mean` they add up to the prediction."""
        positions = self.grid.locate(rows)
        encodings = self._encoder(positions, self.grid.counts)
        totals = self._scaled(self._subnets(encodings))
        values: dict[Term, Tensor] = {}
        for subnet, players in enumerate(self._subnets.terms):
            parts: dict[Term, Tensor] = {(): self._parts[subnet][()]}
            for term in subsets(players)[1:]:
                if term != players and self.grid.groups.keys().isdisjoint(term):
                    columns = [positions[:, self.grid.first_feature[j]] for j in term]
                    parts[term] = _interpolate(self._parts[subnet][term], columns)
                else:
                    # Nothing lies between a group's nodes, so the subnet runs on the rows.
                    is_whole = term == players
                    mean = totals[subnet] if is_whole else self._mean(subnet, term, encodings)
                    parts[term] = mean - sum(parts[part] for part in subsets(term)[:-1])
                values[term] = values[term] + parts[term] if term in values else parts[term]
        nothing = positions.new_zeros(len(rows), 0, len(self.mean))
        return torch.cat([nothing, *(values[term][:, None] for term in self.terms)], 1)

    def blocks(self, rows: Tensor) -> Iterator[slice]:
        return self._subnets.blocks(rows, 8)

    def covariance(self, rows: Tensor) -> Tensor:
        """`[terms, terms]` on the rows, summed over the outputs."""
        products = sums = rows.new_zeros(())
        for block in self.blocks(rows):
            values = self.values(rows[block])
            products = products + torch.einsum("rak,rbk->ab", values, values)
            sums = sums + values.sum(0)
        return (products - sums @ sums.T / len(rows)) / len(rows)

    def _main_variance(self, group: int, shares: Tensor) -> Tensor:
        """On the group's whole sample. The few nodes of a triple would leave it a tenth off."""
        encodings = self._encoder(self.grid.locate(self.grid.group_rows), self.grid.counts)
        subnets = [subnet for subnet, term in enumerate(self._subnets.terms) if group in term]
        effect = torch.stack([self._mean(subnet, (group,), encodings) for subnet in subnets]).sum(0)
        return shares @ (effect - shares @ effect).square()

    @torch.no_grad()
    def _split(self, subnet: int) -> dict[Term, Tensor]:
        """For each subset, apply `1 - E` along its players and `E` along the others."""
        players = self._subnets.terms[subnet]
        values = self._scaled(self._subnets.on_grid(subnet, self._axes(subnet, players)))
        parts: dict[Term, Tensor] = {(): values}
        for player in players:
            split: dict[Term, Tensor] = {}
            for term, table in parts.items():
                # The axes of the players in `term` come first, then this player's.
                split[term] = self._expect(table, len(term), player)
                split[(*term, player)] = table - split[term].unsqueeze(len(term))
            parts = split
        return parts

    def _mean(self, subnet: int, term: Term, encodings: Tensor) -> Tensor:
        """`[rows, outputs]` a subnet's mean over the nodes of its players outside `term`."""
        absent = [j for j in self._subnets.terms[subnet] if j not in term]
        axes = self._axes(subnet, absent)
        layers = [self._subnets.first_layer(subnet, j, encodings[j]) for j in term]
        present = torch.stack(layers).sum(0)

        def integrate(block: slice) -> Tensor:
            values = self._scaled(self._subnets.on_grid(subnet, [present[:, block], *axes]))
            for player in absent:
                values = self._expect(values, 1, player)
            return values

        cells = math.prod(axis.shape[1] for axis in axes)
        return in_blocks(integrate, present.shape[1], block_size(cells, CACHED_CELLS))

    def _scaled(self, values: Tensor) -> Tensor:
        """A subnet's values in the target's units: in float64, and beside the grid."""
        return self._spread * values.to(self._spread.device)

    def _axes(self, subnet: int, players: Sequence[int]) -> list[Tensor]:
        return [self._subnets.first_layer(subnet, j, self._nodes[j]) for j in players]

    def _expect(self, table: Tensor, axis: int, player: int) -> Tensor:
        return table.movedim(axis, -1) @ self._mass[player]

    def _variance(self, table: Tensor, term: Term) -> Tensor:
        squares = table.square()
        for player in term:
            squares = self._expect(squares, 0, player)
        return squares


class PurifiedWithTables(Purified):
    """That of solved tables, which are pure as they are, plus any `networks` trained after them."""

    def __init__(
        self,
        grid: Grid,
        subnets: Subnets,
        tables: Tables,
        centre: Tensor,
        networks: Purified | None,
    ) -> None:
        self.grid, self._subnets, self._solved, self._networks = grid, subnets, tables, networks
        self.terms = closure(subnets.terms)
        self.mean = centre if networks is None else networks.mean
        self.variances = dict(zip(self.terms, tables.variances, strict=True))
        if networks is None:
            return
        for term in self.terms:
            # A table's own variance is exact, and the grid measures only what the networks change.
            solved = tables.on_grid(term, grid)
            change = networks._variance(solved + networks.table(term), term)
            change = change - networks._variance(solved, term)
            self.variances[term] = (self.variances[term] + change).clamp(min=0)

    def table(self, term: Term) -> Tensor:
        solved = self._solved.on_grid(term, self.grid)
        return solved if self._networks is None else solved + self._networks.table(term)

    @torch.no_grad()
    def values(self, rows: Tensor) -> Tensor:
        solved: Tensor = self._solved(rows).transpose(0, 1)
        return solved if self._networks is None else solved + self._networks.values(rows)


def _interpolate(table: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """`[rows, outputs]` multilinear in each axis's positions, which keeps the mean on the data."""
    total = table.new_zeros(len(positions[0]), table.shape[-1])
    for corner in product((False, True), repeat=len(positions)):
        weight = torch.ones_like(positions[0])
        nodes = []
        for position, is_upper in zip(positions, corner, strict=True):
            weight = weight * (position % 1 if is_upper else 1 - position % 1)
            nodes.append((position.ceil() if is_upper else position).long())
        total = total + weight[:, None] * table[tuple(nodes)]
    return total


def lasso_terms(
    covariance: NDArray[np.float64], terms: Sequence[Term], tolerance: float, most: int | None
) -> list[Term]:
    """The first terms on the lasso's path that leave at most `tolerance` of the sum's variance.

    Args:
        covariance: `[terms, terms]` of their outputs.
        most: A cap, which counts the parts that a term brings along.
    """
    # They take a second to import.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lars_path_gram

    if not covariance.sum() > 0:
        return []
    # The solver's own tolerances are absolute, and suit numbers of this size.
    gram = covariance / covariance.sum() * 1e4
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        options = {"n_samples": 1, "max_iter": 4 * len(terms), "method": "lasso", "positive": True}
        weights = lars_path_gram(gram.sum(1), gram.copy(), **options)[2] > 0
    entries = np.where(weights.any(1), weights.argmax(1), weights.shape[1])
    order = [terms[i] for i in np.lexsort((-gram.diagonal(), entries))]
    position = {term: i for i, term in enumerate(terms)}

    def is_enough(count: int) -> bool:
        chosen = [position[term] for term in closure(order[:count])]
        overlap = gram[chosen].sum(1)
        explained = overlap @ np.linalg.lstsq(gram[np.ix_(chosen, chosen)], overlap)[0]
        return bool(explained >= (1 - tolerance) * gram.sum())

    kept: list[Term] = []
    for term in order[: bisect_left(range(len(order)), True, key=is_enough)]:
        grown = closure([*kept, term])
        if len(grown) <= (most or len(terms)):
            kept = grown
    return kept
