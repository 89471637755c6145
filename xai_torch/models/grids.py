"""Oblivious trees as tables, for a CPU.

However many nodes such a tree has, it tests few features: its *axes*. Each is cut into the *cells*
that the tree tells apart, and the tree's *grid* has a leaf for each combination of cells.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.kernels import compiled, inlined, shared_out
from xai_torch.models.tree_walk import child_of, links_of

Array = NDArray[Any]
u32, u64 = np.uint32, np.uint64
# A smaller ensemble is quick in any form.
_FEWEST_NODES = 4096
_MOST_AXES, _MOST_CELLS, _BLOCK = 12, 2**26, 2048


class Grids(NamedTuple):
    """A feature's *bins* are a category's slots, or lie between its thresholds, with NaN last.

    Attributes:
        columns: `[columns + 1, 3]` each tested feature, its number of levels, and where its `cuts`
            begin.
        trees: `[trees + 1, 2]` each one's first axis, and where its grid begins in `leaves`.
        axes: `[axes, 4]` the column, the number of cells, the stride of a cell in the grid, and
            where its `offsets` begin.
        offsets: For each bin of each axis, its cell times the stride.
        leaves: The grids, as numbers of nodes.
    """

    columns: Array
    cuts: Array
    trees: Array
    axes: Array
    offsets: Array
    leaves: Array
    value: Array
    base: Array

    def bins(self, rows: Array) -> Array:
        """`[columns, rows]`."""
        bins = np.empty((len(self.columns) - 1, len(rows)), u32)
        _find_bins(bins, rows, self.columns, self.cuts)
        return bins

    def sums(self, rows: Array) -> Array:
        """`[rows, outputs]`, with the trees added in order."""
        totals = np.tile(self.base, (len(rows), 1))

        def work(part: slice) -> None:
            for start in range(part.start, part.stop, _BLOCK):
                block = slice(start, min(start + _BLOCK, part.stop))
                _add_leaves(totals[block], self.bins(rows[block]), *self[2:7])

        shared_out(work, len(rows), len(self.axes))
        return totals


def grids_of(ensemble: Mapping[str, Array]) -> Grids | None:
    """From the buffers of a `TreeEnsemble`, if it is large and its trees are ordered diagrams.

    Such a diagram, as `lowering/diagrams` makes it, tests features by their number of levels, and
    then by their position.
    """
    feature, children, counts = ensemble["feature"], ensemble["branches"], ensemble["level_counts"]
    if len(feature) < _FEWEST_NODES or ensemble["value"].shape[1] < len(ensemble["base"]):
        return None
    by_rank = counts.argsort(stable=True)
    is_split = children[:, 0] != children[:, 1]
    rank = np.where(is_split, by_rank.argsort()[feature], len(counts))
    if (rank[children[:, 0]] < rank).any() or (rank[children[:, 1]] < rank).any():
        return None
    splits = np.flatnonzero(is_split)
    tree = _tree_of(children, ensemble["roots"])[splits]
    splits, tree = splits[tree >= 0], tree[tree >= 0]
    axis, keys = pd.factorize(tree * len(counts) + rank[splits], sort=True)
    tree, axis_rank = np.divmod(keys, len(counts))
    first_axes = np.searchsorted(tree, np.arange(len(ensemble["roots"]) + 1))
    if not 0 < np.diff(first_axes).max() <= _MOST_AXES:
        return None

    # The splits of one feature lie together, and within them those of one axis.
    order = np.argsort(rank[splits] * len(keys) + axis)
    tested, column = np.unique(axis_rank, return_inverse=True)
    parts = np.split(order, np.searchsorted(rank[splits[order]], tested[1:]))
    found = [_cells(ensemble, splits[part], axis[part]) for part in parts]
    by_column = column.argsort(stable=True)
    sizes, bins, starts = np.empty((3, len(keys)), np.int64)
    sizes[by_column] = np.concatenate([cells.max(1) + 1 for _, _, cells in found])
    bins[by_column] = np.concatenate([[len(values)] * len(cells) for _, values, cells in found])
    starts[by_column] = bins[by_column].cumsum() - bins[by_column]
    if np.exp(np.bincount(tree, np.log(sizes))).sum() > _MOST_CELLS:
        return None

    strides, cells = np.empty_like(sizes), np.ones(len(first_axes) - 1, np.int64)
    behind = first_axes[tree + 1] - 1 - np.arange(len(tree))
    for place in range(_MOST_AXES):
        chosen = behind == place
        strides[chosen] = cells[tree[chosen]]
        cells[tree[chosen]] *= sizes[chosen]
    offsets = np.concatenate([cells.ravel() for _, _, cells in found])
    offsets *= strides[by_column].repeat(bins[by_column])
    cuts, features = [cuts for cuts, _, _ in found], np.append(by_rank[tested], 0)
    grids = Grids(
        np.column_stack([features, counts[features], np.cumsum([0, *map(len, cuts)])]),
        np.concatenate(cuts),
        np.column_stack([first_axes, np.append(0, cells.cumsum())]),
        np.column_stack([column, sizes, strides, starts]),
        offsets.astype(u32),
        np.empty(cells.sum(), u32),
        ensemble["value"],
        ensemble["base"],
    )
    # A value from each cell, in the place of the axis' first bins.
    examples = np.empty(len(offsets))
    places = (starts[by_column].repeat(bins[by_column])) + np.concatenate(
        [cells.ravel() for _, _, cells in found]
    )
    examples[places] = np.concatenate([np.tile(values, len(cells)) for _, values, cells in found])
    walk = links_of(ensemble), ensemble["threshold"], ensemble["level_right"], counts
    _fill(grids.leaves, ensemble["roots"], grids.columns, grids.trees, grids.axes, examples, *walk)
    return grids


def _tree_of(children: Array, roots: Array) -> Array:
    """`[nodes]`; -1 for a node that no root reaches."""
    tree, level = np.full(len(children), -1), roots
    tree[roots] = np.arange(len(roots))
    while len(level):
        below = children[level].ravel()
        is_new = tree[below] < 0
        tree[below] = tree[level].repeat(2)
        level = pd.unique(below[is_new])
    return tree


def _cells(ensemble: Mapping[str, Array], splits: Array, axis: Array) -> tuple[Array, Array, Array]:
    """For one feature's splits: its cuts, a value from each bin, and `[axes, bins]` their cells."""
    count = ensemble["level_counts"][ensemble["feature"][splits[0]]]
    if count:
        cuts, values = np.zeros(0), np.append(np.arange(count + 1.0), np.nan)
        test, starts = pd.factorize(ensemble["level_start"][splits])
        right = ensemble["level_right"][starts[:, None] + np.arange(count + 2)]
    else:
        place, cuts = pd.factorize(ensemble["threshold"][splits], sort=True)
        values = np.append(cuts, [np.inf, np.nan])
        test, kinds = pd.factorize(2 * place + ensemble["missing_right"][splits])
        right = np.less.outer(kinds // 2, np.arange(len(values)))
        right[:, -1] = kinds % 2
    axis, test = np.divmod(pd.unique(axis * len(right) + test), len(right))
    # Bins are in one cell if all tests agree on them, which a 64-bit hash of the answers shows.
    salts = np.random.default_rng(0).integers(2**63, size=len(test))
    firsts = np.flatnonzero(np.diff(axis, prepend=-1))
    hashes = np.add.reduceat(right[test] * salts[:, None], firsts)
    order = hashes.argsort(1)
    is_new = np.diff(np.take_along_axis(hashes, order, 1)) != 0
    cells = np.zeros_like(order)
    np.put_along_axis(cells, order[:, 1:], is_new.cumsum(1), 1)
    return cuts, values, cells


@compiled
def _fill(
    leaves: Array,
    roots: Array,
    columns: Array,
    trees: Array,
    axes: Array,
    examples: Array,
    links: Array,
    threshold: Array,
    level_right: Array,
    counts: Array,
) -> None:
    """Axis by axis, each entry so far becomes one for each cell. The last moves first."""
    for tree in range(len(roots)):
        grid, size = leaves[trees[tree, 1] :], 1
        grid[0] = roots[tree]
        for axis in range(trees[tree, 0], trees[tree + 1, 0]):
            feature, cells = columns[axes[axis, 0], 0], axes[axis, 1]
            for entry in range(size - 1, -1, -1):
                start = grid[entry]
                for cell in range(cells):
                    node, x = start, examples[axes[axis, 3] + cell]
                    while links[node, 2] >> 1 == feature and links[node, 0] != node:
                        node = child_of(node, x, links, threshold, level_right, counts)
                    grid[u64(entry * cells + cell)] = node
            size *= cells


@compiled
def _find_bins(bins: Array, rows: Array, columns: Array, cuts: Array) -> None:
    for j in range(len(bins)):
        levels, first, last = columns[j, 1], columns[j, 2], columns[j + 1, 2]
        for r in range(len(rows)):
            x, low, high = rows[r, columns[j, 0]], first, last
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if cuts[middle] < x else (low, middle)
            if levels:
                bins[j, r] = min(x, levels) if x >= 0 else levels + 1
            else:
                bins[j, r] = low - first if x == x else last - first + 1


@inlined
def find_keys(keys: Array, bins: Array, axes: Array, offsets: Array) -> None:
    """Each row's place in the grid that has these axes."""
    for r in range(len(keys)):
        keys[r] = 0
    for axis in range(len(axes)):
        line, offset = bins[axes[axis, 0]], offsets[axes[axis, 3] :]
        for r in range(len(keys)):
            keys[r] += offset[line[r]]


@compiled
def _add_leaves(
    totals: Array,
    bins: Array,
    trees: Array,
    axes: Array,
    offsets: Array,
    leaves: Array,
    value: Array,
) -> None:
    keys = np.empty(len(totals), u32)
    for tree in range(len(trees) - 1):
        find_keys(keys, bins, axes[trees[tree, 0] : trees[tree + 1, 0]], offsets)
        grid = leaves[trees[tree, 1] :]
        for k in range(value.shape[1]):
            for r in range(len(keys)):
                totals[r, k] += value[grid[keys[r]], k]
