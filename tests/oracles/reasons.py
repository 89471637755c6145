"""Precision by visiting every point of a small domain."""

from itertools import product

import numpy as np
import pandas as pd


class Domain:
    """All combinations of the columns' values, with the model's outcome and their chance."""

    def __init__(self, frame, predict, uniform=False):
        shares = [
            column.value_counts(normalize=True, dropna=False, sort=False)
            for _, column in frame.items()
        ]
        self.values = [share.index for share in shares]
        self.codes = np.array(list(product(*(range(len(share)) for share in shares))))
        points = {
            name: values[codes]
            for name, values, codes in zip(frame, self.values, self.codes.T, strict=True)
        }
        self.points = pd.DataFrame(points).astype(frame.dtypes)
        self.outcomes = predict(self.points)
        weights = [share.index.notna() if uniform else share.to_numpy() for share in shares]
        self.weights = np.stack(
            [w[codes] for w, codes in zip(weights, self.codes.T, strict=True)], 1
        ).astype(float)

    def precision(self, row, mask, tolerance=None, possible=True):
        agrees, same = self._compare(row, mask, tolerance)
        weight = self.weights[:, ~mask].prod(1) * agrees * possible
        return weight[same].sum() / weight.sum()

    def _compare(self, row, mask, tolerance):
        equal = ((self.points == row) | (self.points.isna() & row.isna())).to_numpy()
        outcome = self.outcomes[equal.all(1)][0]
        same = (
            self.outcomes == outcome
            if tolerance is None
            else abs(self.outcomes - outcome) <= tolerance
        )
        return equal[:, mask].all(1), same


class Subsets:
    """Every feature set of one row, with its precision and whether it forces the outcome."""

    def __init__(self, domain, row, tolerance=None, possible=True):
        self.features = frozenset(range(len(row)))
        self.equal = ((domain.points == row) | (domain.points.isna() & row.isna())).to_numpy()
        self.same = domain._compare(row, np.ones(len(row), bool), tolerance)[1]
        self.domain, self.possible = domain, possible
        self.precision, self.forcing = {}, set()
        for mask in map(np.array, product([False, True], repeat=len(row))):
            self.precision[members(mask)], forces = self.within(mask, self.equal)
            self.forcing |= {members(mask)} if forces else set()

    def within(self, mask, allowed):
        """The precision with masked features in `allowed [points, d]`, and if it is a proof."""
        inside, weights = allowed[:, mask].all(1) & self.possible, self.domain.weights
        has_mass = (weights * allowed).any(0)
        weight = np.where(mask & ~has_mass, 1, weights).prod(1) * inside
        return weight[self.same].sum() / weight.sum() if weight.any() else 0.0, self.same[
            inside
        ].all()

    def enough(self, delta):
        return (
            self.forcing
            if delta == 1
            else {players for players, p in self.precision.items() if p >= delta - 1e-12}
        )

    def is_as_claimed(self, reason, minimality, delta, costs):
        enough = self.enough(delta)
        rivals = {
            "none": [],
            "local": [
                players
                for players in enough
                if players < reason and len(players) == len(reason) - 1
            ],
            "subset": [players for players in enough if players < reason],
            "minimum": [
                players
                for players in enough
                if players < reason or costs[list(players)].sum() < costs[list(reason)].sum()
            ],
        }
        return reason in enough and not rivals[minimality]

    @property
    def axps(self):
        return minimal(self.forcing)

    @property
    def cxps(self):
        return minimal(
            {self.features - players for players in self.precision if players not in self.forcing}
        )


def members(mask):
    return frozenset(np.flatnonzero(np.asarray(mask)).tolist())


def minimal(sets):
    return {players for players in sets if not any(other < players for other in sets)}


def deletions(mask):
    return [mask & (np.arange(len(mask)) != j) for j in np.flatnonzero(mask)]
