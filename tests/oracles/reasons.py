"""Precision by visiting every point of a small domain."""

from itertools import product

import numpy as np
import pandas as pd


class Domain:
    """All combinations of the values in `frame`'s columns, with the model's outcome and their probability."""

    def __init__(self, frame, predict, uniform=False):
        shares = [column.value_counts(normalize=True, dropna=False, sort=False) for _, column in frame.items()]
        self.values = [share.index for share in shares]
        self.codes = np.array(list(product(*(range(len(share)) for share in shares))))
        points = {name: values[codes] for name, values, codes in zip(frame, self.values, self.codes.T, strict=True)}
        self.points = pd.DataFrame(points).astype(frame.dtypes)
        self.outcomes = predict(self.points)
        weights = [share.index.notna() if uniform else share.to_numpy() for share in shares]
        self.weights = np.stack([w[codes] for w, codes in zip(weights, self.codes.T, strict=True)], 1).astype(float)

    def precision(self, row, mask, tolerance=None, possible=True):
        agrees, same = self._compare(row, mask, tolerance)
        weight = self.weights[:, ~mask].prod(1) * agrees * possible
        return weight[same].sum() / weight.sum()

    def forces(self, row, mask, tolerance=None):
        agrees, same = self._compare(row, mask, tolerance)
        return same[agrees].all()

    def _compare(self, row, mask, tolerance):
        equal = ((self.points == row) | (self.points.isna() & row.isna())).to_numpy()
        own = self.outcomes[equal.all(1)][0]
        same = self.outcomes == own if tolerance is None else abs(self.outcomes - own) <= tolerance
        return equal[:, mask].all(1), same


def deletions(mask):
    return [mask & (np.arange(len(mask)) != j) for j in np.flatnonzero(mask)]
