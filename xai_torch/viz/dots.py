"""What the page's charts and those of `plot` share: colours, and where a beeswarm's dots go."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
RAISES, LOWERS, NEUTRAL, INK = "#c8552d", "#2f6db0", "#5f7f94", "#22272e"
_BINS, _LEAST_PILE = 60, 4


def value_ranks(codes: Numbers) -> Numbers:
    """From 0 to 1 along the first axis, for a dot's colour. Missing values stay NaN."""
    # Among the distinct values, so that the least is low however many rows have it.
    places = pd.DataFrame(codes).rank(method="dense") - 1
    ranks = places / places.max()
    # A constant is neither low nor high, and not missing either.
    return ranks.mask(ranks.isna() & places.notna(), 0.5).to_numpy().reshape(codes.shape)


def swarm_offsets(lines: list[Numbers]) -> list[Numbers]:
    """From -1 to 1, for each line's values. Near dots pile up, to each side in turn."""
    values = np.concatenate([np.zeros(0), *lines])
    width = (float(np.ptp(values)) if len(values) else 0.0) / _BINS or 1.0
    offsets = []
    for line in lines:
        turns = pd.Series(line).groupby(np.round(line / width)).cumcount().to_numpy()
        steps = (turns + 1) // 2 * (-1.0) ** turns
        offsets.append(steps / np.abs(steps).max(initial=_LEAST_PILE))
    return offsets
