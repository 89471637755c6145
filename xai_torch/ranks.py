"""Agreement between two orders of the same features."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def rank_correlation(one: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    """`[n]` Spearman's, for each row of two `[n, d]`. NaN where a row is all ties."""
    a, b = (
        pd.DataFrame(part).rank(axis=1).to_numpy() - (part.shape[1] + 1) / 2
        for part in (one, other)
    )
    with np.errstate(invalid="ignore"):
        return np.asarray((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1)))
