"""`Leaves.admit`, compiled for a CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import compiled

Array = NDArray[Any]


@compiled
def admitted(
    columns: Array,
    feature: Array,
    low: Array,
    high: Array,
    missing: Array,
    counts: Array,
    levels: Array,
) -> Array:
    """`[sides, rows]` from `[features, rows]`."""
    inside = np.empty((len(feature), columns.shape[1]), np.bool_)
    for side in range(len(feature)):
        j, count = feature[side], counts[side]
        least, greatest = low[side], high[side]
        takes_missing = missing[side]
        if count:
            for r in range(columns.shape[1]):
                x = columns[j, r]
                inside[side, r] = (
                    takes_missing if np.isnan(x) else levels[side, int(min(max(x, 0), count))]
                )
        else:
            for r in range(columns.shape[1]):
                x = columns[j, r]
                inside[side, r] = ((least <= x) & (x <= greatest)) | (takes_missing & (x != x))
    return inside
