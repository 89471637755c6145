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
    """Weigh one corner along all interpolated axes but the first, and give its offset."""
    offset = 0
    for i in range(len(weights)):
        weights[i] = 1.0
    for k in range(1, term[2]):
        is_upper = (corner >> (k - 1)) & 1
        offset += is_upper * term[4 + 2 * k]
        shares, base, sign = fraction[term[3 + 2 * k], start:], 1.0 - is_upper, 2.0 * is_upper - 1
        for i in range(len(weights)):
            weights[i] *= base + sign * shares[u64(i)]
    return offset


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
    count, width = len(values) // outputs, u64(outputs)
    for t in range(len(layout)):
        term = layout[t]
        step = u64(term[4] * outputs if term[2] else 0)
        for done in range(0, count, _BLOCK):
            start, size = first_row + done, min(_BLOCK, count - done)
            cells, weights = all_cells[:size], all_weights[:size]
            shares, block = fraction[term[3], start:], values[done * outputs :]
            _first_cells(term, lower, start, cells)
            for corner in range(1 << max(term[2] - 1, 0)):
                table = tables[_corner(term, corner, fraction, start, weights) * outputs :]
                if outputs == 1 and is_transposed:
                    for i in range(u64(size)):
                        whole = weights[i] * block[i]
                        upper = whole * shares[i]
                        table[u64(cells[i])] += whole - upper
                        table[cells[i] + step] += upper
                elif outputs == 1:
                    for i in range(u64(size)):
                        below, above = table[u64(cells[i])], table[cells[i] + step]
                        block[i] += weights[i] * (below + shares[i] * (above - below))
                else:
                    for i in range(u64(size)):
                        upper = weights[i] * shares[i]
                        cell, row = cells[i] * width, i * width
                        for weight, at in ((weights[i] - upper, cell), (upper, cell + step)):
                            if weight == 0:
                                continue
                            if is_transposed:
                                for j in range(width):
                                    table[at + j] += weight * block[row + j]
                            else:
                                for j in range(width):
                                    block[row + j] += weight * table[at + j]
