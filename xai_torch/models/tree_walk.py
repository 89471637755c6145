"""The compiled walk that sums an ensemble's leaves on a CPU."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

_BLOCK = 64
# Below this many (row, tree) pairs a thread costs more to start than it saves.
_WORK_PER_THREAD = 100_000


def sum_leaves(rows: NDArray[np.float64], ensemble: Mapping[str, NDArray[Any]], threads: int) -> NDArray[np.float64]:
    """`[rows, outputs]` from the buffers of a `TreeEnsemble`."""
    totals = np.tile(ensemble["base"], (len(rows), 1))
    # Unsigned indices spare numba its test for negative ones.
    indices = ("feature", "branches", "level_start", "roots", "depths", "first_output")
    tables = ("threshold", "missing_right", "level_right", "level_counts", "value")
    arguments: list[Any] = [ensemble[name].ravel().view(np.uint64) for name in indices]
    arguments += [ensemble[name] for name in tables]
    threads = min(threads, len(rows) * len(ensemble["roots"]) // _WORK_PER_THREAD)
    if threads <= 1:
        _walk(rows, totals, *arguments)
        return totals
    # Plain threads: numba's own pool is safe neither across forks nor between callers.
    with ThreadPoolExecutor(threads) as pool:
        shares = zip(np.array_split(rows, threads), np.array_split(totals, threads), strict=True)
        list(pool.map(lambda share: _walk(*share, *arguments), shares))
    return totals


@numba.njit(cache=True, nogil=True)
def _walk(
    rows: NDArray[np.float64],
    totals: NDArray[np.float64],
    feature: NDArray[np.uint64],
    branches: NDArray[np.uint64],
    level_start: NDArray[np.uint64],
    roots: NDArray[np.uint64],
    depths: NDArray[np.uint64],
    first_output: NDArray[np.uint64],
    threshold: NDArray[np.float64],
    missing_right: NDArray[np.bool_],
    level_right: NDArray[np.bool_],
    level_counts: NDArray[np.int64],
    value: NDArray[np.float64],
) -> None:
    # A block of rows steps down each tree together, so that the processor overlaps their loads.
    numbers = np.empty((_BLOCK, rows.shape[1], 2))
    codes = np.zeros((_BLOCK, rows.shape[1]), np.uint64)
    nodes = np.empty(_BLOCK, np.uint64)
    has_levels = len(level_right) > 1
    for start in range(0, len(rows), _BLOCK):
        size = min(_BLOCK, len(rows) - start)
        for r in range(size):
            for j in range(rows.shape[1]):
                x = rows[start + r, j]
                numbers[r, j, 0] = -np.inf if np.isnan(x) else x
                numbers[r, j, 1] = np.inf if np.isnan(x) else x
                if level_counts[j]:
                    codes[r, j] = min(x, level_counts[j]) if x >= 0 else level_counts[j] + 1
        for tree in range(len(roots)):
            nodes[:] = roots[tree]
            for _ in range(depths[tree]):
                moved = np.uint64(0)
                for r in range(size):
                    node = nodes[r]
                    column = feature[node]
                    right = numbers[r, column, np.uint64(missing_right[node])] > threshold[node]
                    if has_levels:
                        first = level_start[node]
                        right |= level_right[first + codes[r, column] * np.uint64(first > 0)]
                    nodes[r] = branches[node + node + np.uint64(right)]
                    moved |= nodes[r] ^ node
                if not moved:
                    break
            for r in range(size):
                for k in range(value.shape[1]):
                    totals[start + r, first_output[tree] + np.uint64(k)] += value[nodes[r], k]
