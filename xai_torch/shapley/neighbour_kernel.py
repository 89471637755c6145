"""The mean over the nearest rows, for `NeighbourValue` on a CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import compiled

Array = NDArray[Any]
_FEW = 256


@compiled
def nearest_means(
    distances: Array, scores: Array, means: Array, count: int, tied: float, groups: Array
) -> None:
    """Fill `means [coalitions, 1 + groups]` from `distances [coalitions, data]` and `scores`."""
    size = distances.shape[1]
    lanes = min(size, 2 * count + 28)
    least = np.empty(lanes)
    near, places = np.empty(size + 1), np.empty(size + 1, np.int64)
    for coalition in range(len(distances)):
        apart = distances[coalition]
        # Each lane's least distance is some row's, so the count-th shuts out most rows cheaply.
        for lane in range(lanes):
            least[lane] = apart[lane]
        for start in range(lanes, size - lanes + 1, lanes):
            for lane in range(lanes):
                least[lane] = min(least[lane], apart[np.uint64(start + lane)])
        bound, found = _ranked(least, count) * (1 + tied), np.uint64(0)
        for i in range(size):
            places[found] = i
            found += np.uint64(apart[i] <= bound)
        for i in range(found):
            near[i] = apart[places[i]]
        reach = _ranked(near[:found], count) * (1 + tied)
        origin = scores[places[0]]
        total, members = 0.0, 0
        for i in range(found):
            if near[i] <= reach:
                origin = origin if members else scores[places[i]]
                total, members = total + (scores[places[i]] - origin), members + 1
        means[coalition, 0] = mean = origin + total / members
        for i in range(found if groups.shape[1] else 0):
            for group in range(groups.shape[1] if near[i] <= reach else 0):
                means[coalition, 1 + group] += (
                    (scores[places[i]] - mean) / members * groups[places[i], group]
                )


@compiled
def _ranked(values: Array, count: int) -> float:
    """The `count`-th least. Among few, counting in vector lanes beats a partition's branches."""
    if len(values) > _FEW:
        return float(np.partition(values, count - 1)[count - 1])
    low, high = -np.inf, np.inf
    for value in values:
        if low < value < high:
            at_most = 0
            for i in range(len(values)):
                at_most += values[i] <= value
            low, high = (low, value) if at_most >= count else (value, high)
    return high
