"""The design matrix of the solver: the linear map from the terms' coefficients to their sum."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.terms import MAX_ORDER, Term
from xai_torch.kernels import shared_out
from xai_torch.nim.bases import Axis, Numbers, Placed, level_axis, number_axis, places_among
from xai_torch.nim.kernels import pass_over_rows
from xai_torch.nim.network import Grid

# A power of 1/2 on both sides would undo one term's crowding. Crowded rows are so in many terms.
_CROWDING_POWER = 0.7
_LEAST_CROWDING = 2


class Columns:
    """Some features of the rows to be fitted, on the host, with their axes at any resolution.

    Args:
        grid: Its knots are the finest.
        data: The rows on which the functions are orthonormal.
    """

    def __init__(self, grid: Grid, features: Sequence[int], data: Tensor, rows: Tensor) -> None:
        counts, knots = grid.counts.tolist(), grid.knots.cpu().numpy()
        self._knots = {j: knots[j, : counts[j]] for j in features}
        self._is_category = grid.is_category.tolist()
        self._data, self._rows = self._located(data), self._located(rows)
        self._axes: dict[tuple[int, int], Axis] = {}

    def knot_count(self, feature: int, resolution: int) -> int:
        count = len(self._knots[feature])
        return count if self._is_category[feature] else min(count, resolution)

    def axis(self, feature: int, resolution: int) -> Axis:
        """With at most `resolution` of a number's knots, or with all of a category's levels."""
        knots, count = self._knots[feature], self.knot_count(feature, resolution)
        if (feature, count) in self._axes:
            return self._axes[feature, count]
        if self._is_category[feature]:
            sizes = np.bincount(self._data[feature][0], minlength=count + 1)
            axis = level_axis(feature, sizes / sizes.sum())
        else:
            chosen = knots[np.linspace(0, len(knots) - 1, count).round().astype(int)]
            axis = number_axis(feature, chosen, _among(chosen, knots, self._data[feature]))
        self._axes[feature, count] = axis
        return axis

    def rows_on(self, axis: Axis) -> Placed:
        lower, fraction = _among(axis.knots, self._knots[axis.feature], self._rows[axis.feature])
        if not axis.is_interpolated:
            return lower, fraction
        # The kernel reads the next node too, and the missing value has none.
        is_missing = lower == len(axis.knots)
        return lower - is_missing, fraction + is_missing

    def _located(self, rows: Tensor) -> dict[int, Placed]:
        """As `Grid.locate` does."""
        located = {}
        for j, values in zip(self._knots, rows.T[list(self._knots)].cpu().numpy(), strict=True):
            knots = self._knots[j]
            positions = np.interp(values, knots, np.arange(len(knots)))
            positions[np.isnan(values)] = len(knots)
            if self._is_category[j]:
                positions[values > knots[-1]] = len(knots)
            located[j] = _placed(positions)
        return located


def _placed(positions: Numbers) -> Placed:
    lower = positions.astype(np.uint32)
    return lower, (positions - lower).astype(np.float32)


def _among(chosen: Numbers, knots: Numbers, placed: Placed) -> Placed:
    """Rows that are `placed` among the knots, placed among the `chosen` ones."""
    if len(chosen) == len(knots):
        return placed
    places = places_among(chosen, knots)
    nodes, starts = _placed(places)
    slopes = np.append(np.diff(places), 0).astype(np.float32)
    lower, fraction = placed[0].astype(np.intp), placed[1]
    return nodes[lower], starts[lower] + slopes[lower] * fraction


class Design:
    """Each term is a sum of products of its axes' functions, and is read from a table of it.

    Coefficients are one vector, in which a term's are `[outputs, *functions]`.

    Attributes:
        axes: Of each term.
        spans: Each term's part of the coefficients.
        bands: For each coefficient, a number that it shares with those of its term and octaves.
    """

    def __init__(self, columns: Columns, resolutions: Mapping[Term, int], outputs: int) -> None:
        self.outputs = outputs
        self.axes = {
            term: [columns.axis(feature, resolution) for feature in term]
            for term, resolution in resolutions.items()
        }
        distinct = list(dict.fromkeys(axis for axes in self.axes.values() for axis in axes))
        lower, fraction = zip(*map(columns.rows_on, distinct), strict=True)
        self._lower, self._fraction = np.stack(lower), np.stack(fraction)
        self._cells = self._spans([_cell_count(axes) for axes in self.axes.values()])
        self._cell_count = sum(map(_cell_count, self.axes.values()))
        self._layout = np.zeros((len(self.axes), 3 + 2 * MAX_ORDER), np.int64)
        numbers = {axis: number for number, axis in enumerate(distinct)}
        bands, first_band = [], 0
        for line, (term, axes) in zip(self._layout, self.axes.items(), strict=True):
            described = [self._cells[term].start, *_description(axes, numbers)]
            line[: len(described)] = described
            own_bands = _bands(axes)
            bands.append(np.tile(first_band + own_bands, outputs))
            first_band += own_bands.max(initial=0) + 1
        self.bands = np.concatenate(bands)
        self.spans = self._spans(list(map(len, bands)))
        # A column that is constant has no functions.
        self._varying = [term for term, span in self.spans.items() if span.stop > span.start]
        self._nanoseconds_a_row = float((2 ** self._layout[:, 2]).sum()) * (1 + outputs / 4)

    def tables(self, coefficients: Numbers) -> Numbers:
        """`[cells, outputs]` the terms at their nodes, one after another."""
        tables = np.zeros((self._cell_count, self.outputs))
        for term in self._varying:
            functions = [axis.functions for axis in self.axes[term]]
            values = _to_nodes(functions, coefficients[self.spans[term]])
            tables[self._cells[term]] = values.reshape(-1, self.outputs)
        return tables

    def times(self, coefficients: Numbers) -> Numbers:
        """`[rows, outputs]` the sum of the terms."""
        tables = self.tables(coefficients)
        sums = np.zeros((self._lower.shape[1], self.outputs))

        def read(rows: slice) -> None:
            self._pass(self._layout, rows.start, tables, sums[rows], is_transposed=False)

        shared_out(read, len(sums), self._nanoseconds_a_row)
        return sums

    def transposed_times(self, values: Numbers, first_row: int = 0) -> Numbers:
        """For each coefficient, the sum over the rows of its function times `[rows, outputs]`."""
        sums = self._cell_sums(values, first_row)
        coefficients = np.empty(len(self.bands))
        for term in self._varying:
            functions = [axis.functions for axis in self.axes[term]]
            coefficients[self.spans[term]] = _from_nodes(functions, sums[self._cells[term]])
        return coefficients

    def damping(self, weights: Numbers) -> dict[Term, Numbers]:
        """`[cells, 1]` factors for the terms in whose cells the rows' `weights` are crowded.

        Real rows of correlated features lie where shuffled ones seldom do. The functions are far
        from orthonormal there, and conjugate gradients would need hundreds of steps.
        """
        found, factors = self._cell_sums(weights[:, None], 0)[:, 0], {}
        for term in self._varying:
            expected = reduce(np.multiply.outer, [axis.mass for axis in self.axes[term]]).ravel()
            crowding = found[self._cells[term]] / np.where(expected > 0, expected, np.inf)
            if crowding.max() > _LEAST_CROWDING:
                factors[term] = np.maximum(crowding, 1)[:, None] ** -_CROWDING_POWER
        return factors

    def damped(self, coefficients: Numbers, damping: Mapping[Term, Numbers]) -> Numbers:
        """The coefficients of the terms times these factors. The map is symmetric."""
        damped = coefficients.copy()
        for term, factors in damping.items():
            rotations = [axis.rotation for axis in self.axes[term]]
            values = _to_nodes(rotations, coefficients[self.spans[term]]).reshape(-1, self.outputs)
            damped[self.spans[term]] = _from_nodes(rotations, values * factors)
        return damped

    def carried_over(self, earlier: "Design", coefficients: Numbers) -> Numbers:
        """The coefficients here that come closest to those of an `earlier` design."""
        carried = np.zeros(len(self.bands))
        maps: dict[tuple[Axis, Axis], Numbers] = {}
        for term in earlier._varying:
            values = coefficients[earlier.spans[term]].reshape(self.outputs, -1).T
            for old, new in zip(earlier.axes[term], self.axes[term], strict=True):
                values = values.reshape(len(old.octaves), -1).T
                if new is not old:
                    if (old, new) not in maps:
                        maps[old, new] = new.coefficients_from(old)
                    values = values @ maps[old, new].T
            carried[self.spans[term]] = values.ravel()
        return carried

    def _cell_sums(self, values: Numbers, first_row: int) -> Numbers:
        sums = np.zeros((self._cell_count, values.shape[1]))

        def add(terms: slice) -> None:
            self._pass(self._layout[terms], first_row, sums, values, is_transposed=True)

        shared_out(add, len(self.axes), self._nanoseconds_a_row * len(values) / len(self.axes))
        return sums

    def _pass(
        self, layout: Any, first_row: int, tables: Numbers, values: Numbers, is_transposed: bool
    ) -> None:
        placed, outputs = (self._lower, self._fraction, first_row), values.shape[1]
        pass_over_rows(layout, *placed, tables.ravel(), values.ravel(), outputs, is_transposed)

    def _spans(self, sizes: Sequence[int]) -> dict[Term, slice]:
        ends = pairwise(np.cumsum([0, *sizes]).tolist())
        return {term: slice(*pair) for term, pair in zip(self.axes, ends, strict=True)}


def _to_nodes(matrices: Sequence[Any], values: Numbers) -> Numbers:
    """From `[outputs, *functions]` to `[*nodes, outputs]`: each product moves an axis in front."""
    for matrix in reversed(matrices):
        values = matrix @ values.reshape(-1, matrix.shape[1]).T
    return values


def _from_nodes(matrices: Sequence[Any], values: Numbers) -> Numbers:
    """The transpose of `_to_nodes`, flat."""
    for matrix in matrices:
        values = values.reshape(matrix.shape[0], -1).T @ matrix
    return values.ravel()


def _cell_count(axes: Sequence[Axis]) -> int:
    return math.prod(len(axis.mass) for axis in axes)


def _description(axes: Sequence[Axis], numbers: Mapping[Axis, int]) -> list[int]:
    """A term's row of the kernel's layout, after its first cell."""
    described = [len(axes), sum(axis.is_interpolated for axis in axes)]
    # The kernel reads both neighbours along the first, and the last axis has them side by side.
    for k in sorted(range(len(axes)), key=lambda k: (not axes[k].is_interpolated, -k)):
        described += [numbers[axes[k]], _cell_count(axes[k + 1 :])]
    return described


def _bands(axes: Sequence[Axis]) -> NDArray[np.int64]:
    """Flat: one for each pair of octaves, or in a larger term, for each sum of them."""
    bands = np.zeros(1, np.int64)
    for axis in axes:
        if len(axes) <= 2:
            bands = bands * (axis.octaves.max(initial=0) + 1)
        bands = np.add.outer(bands, axis.octaves).ravel()
    return bands
