"""The two passes of the solver over its rows: reading the terms' tables, and the transpose.

All tables lie in one array, `[cells, outputs]`. For each axis and row, `lower` is the node at or
below the row's value, and `fraction` how far it is toward the next. A row of `layout` describes a
term: its first cell, its order, how many of its axes are interpolated, and then each axis with its
stride. The interpolated axes come first.
"""

import numpy as np
from numba import uint64 as u64
from numpy.typing import NDArray

from xai_torch.kernels import compiled, inlined

Integers = NDArray[np.int64]
Nodes = NDArray[np.uint32]
Fractions = NDArray[np.float32]
Numbers = NDArray[np.float64]

# So many rows' cells and weights stay in the first cache, beside a table.
_BLOCK = 512


@inlined
def _first_cells(term: Integers, lower: Nodes, start: int, cells: Nodes) -> None:
    for i in range(len(cells)):
        cells[i] = term[0]
    for k in range(term[1]):
        nodes, stride = lower[term[3 + 2 * k], start:], np.uint32(term[4 + 2 * k])
        for i in range(len(cells)):
            cells[i] += nodes[u64(i)] * stride


@inlined
def _corner(term: Integers, corner: int, fraction: Fractions, start: int, weights: Numbers) -> int:
    """Weigh one corner along the interpolated axes after the first two, and give its offset."""
    offset = 0
    for i in range(len(weights)):
        weights[i] = 1.0
    for k in range(2, term[2]):
        is_upper = (corner >> (k - 2)) & 1
        offset += is_upper * term[4 + 2 * k]
        shares, base, sign = fraction[term[3 + 2 * k], start:], 1.0 - is_upper, 2.0 * is_upper - 1
        for i in range(len(weights)):
            weights[i] *= base + sign * shares[u64(i)]
    return offset


@inlined
def _on_lines(
    table: Numbers, cells: Nodes, step: int, right: Fractions, values: Numbers, is_transposed: bool
) -> None:
    """For one output, and at most one interpolated axis."""
    for i in range(u64(len(cells))):
        first, second = u64(cells[i]), u64(cells[i] + step)
        if is_transposed:
            moved = values[i] * right[i]
            table[first] += values[i] - moved
            table[second] += moved
        else:
            values[i] += table[first] + right[i] * (table[second] - table[first])


@inlined
def _on_squares(
    table: Numbers,
    cells: Nodes,
    steps: tuple[int, int],
    right: Fractions,
    up: Fractions,
    weights: Numbers,
    values: Numbers,
    is_transposed: bool,
) -> None:
    """For one output. The corners `a` and `b` are below `c` and `d`."""
    for i in range(u64(len(cells))):
        a, c = u64(cells[i]), u64(cells[i] + steps[1])
        b, d = a + u64(steps[0]), c + u64(steps[0])
        if is_transposed:
            whole = weights[i] * values[i]
            above = whole * up[i]
            below = whole - above
            at_b, at_d = below * right[i], above * right[i]
            table[a] += below - at_b
            table[b] += at_b
            table[c] += above - at_d
            table[d] += at_d
        else:
            below = table[a] + right[i] * (table[b] - table[a])
            above = table[c] + right[i] * (table[d] - table[c])
            values[i] += weights[i] * (below + up[i] * (above - below))


@inlined
def _on_outputs(
    table: Numbers,
    cells: Nodes,
    steps: tuple[int, int],
    right: Fractions,
    up: Fractions,
    weights: Numbers,
    values: Numbers,
    outputs: int,
    is_transposed: bool,
) -> None:
    """For several outputs. A step is 0 along an axis that is not interpolated."""
    width = u64(outputs)
    for i in range(u64(len(cells))):
        row = i * width
        for y in range(2 if steps[1] else 1):
            height = weights[i] * ((up[i] if y else 1.0 - up[i]) if steps[1] else 1.0)
            for x in range(2 if steps[0] else 1):
                weight = height * ((right[i] if x else 1.0 - right[i]) if steps[0] else 1.0)
                cell = u64(cells[i] + x * steps[0] + y * steps[1]) * width
                if weight and is_transposed:
                    for j in range(width):
                        table[cell + j] += weight * values[row + j]
                elif weight:
                    for j in range(width):
                        values[row + j] += weight * table[cell + j]


@compiled
def pass_over_rows(
    layout: Integers,
    lower: Nodes,
    fraction: Fractions,
    first_row: int,
    tables: Numbers,
    values: Numbers,
    outputs: int,
    is_transposed: bool,
) -> None:
    """Add the terms at some rows to their flat `values`, or the values to the flat `tables`."""
    all_cells, all_weights = np.empty(_BLOCK, np.uint32), np.empty(_BLOCK)
    count = len(values) // outputs
    for t in range(len(layout)):
        term = layout[t]
        steps = term[4] * (term[2] > 0), term[6] * (term[2] > 1)
        for done in range(0, count, _BLOCK):
            start, size = first_row + done, min(_BLOCK, count - done)
            cells, weights, block = all_cells[:size], all_weights[:size], values[done * outputs :]
            right, up = fraction[term[3], start:], fraction[term[5], start:]
            _first_cells(term, lower, start, cells)
            if outputs == 1 and term[2] < 2:
                _on_lines(tables, cells, steps[0], right, block, is_transposed)
                continue
            for corner in range(1 << max(term[2] - 2, 0)):
                table = tables[_corner(term, corner, fraction, start, weights) * outputs :]
                if outputs == 1:
                    _on_squares(table, cells, steps, right, up, weights, block, is_transposed)
                else:
                    _on_outputs(
                        table, cells, steps, right, up, weights, block, outputs, is_transposed
                    )
