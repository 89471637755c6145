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
    gap: Array,
    counts: Array,
    levels: Array,
) -> Array:
    """`[sides, rows]` from `[features, rows]`."""
    inside = np.empty((len(feature), columns.shape[1]), np.bool_)
    for side in range(len(feature)):
        j, above, up_to, takes_gap, count = (
            feature[side],
            low[side],
            high[side],
            gap[side],
            counts[side],
        )
        if count:
            for r in range(columns.shape[1]):
                x = columns[j, r]
                inside[side, r] = (
                    takes_gap if np.isnan(x) else levels[side, int(min(max(x, 0), count))]
                )
        else:
            for r in range(columns.shape[1]):
                x = columns[j, r]
                inside[side, r] = ((above < x) & (x <= up_to)) | (takes_gap & (x != x))
    return inside
