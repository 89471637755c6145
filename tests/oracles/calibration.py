"""Calibrators that are fitted anew for every query."""

import numpy as np
from sklearn.isotonic import IsotonicRegression


def venn_abers(scores, labels, score, weight=1):
    """Low, point and high."""
    # Ranks, since scikit-learn merges scores that are merely close.
    ranks = np.unique([*scores, score], return_inverse=True)[1].astype(float)
    fits = (
        IsotonicRegression().fit(ranks, [*labels, y], [1] * len(scores) + [weight]) for y in (0, 1)
    )
    low, high = (fit.predict(ranks[-1:])[0] for fit in fits)
    return np.array([low, high / (1 - low + high), high])


def top_label(shares, labels, row, score=np.max):
    """`[classes, 3]` for one row of probabilities, from those of the calibration rows."""
    top = venn_abers([score(other) for other in shares], shares.argmax(1) == labels, score(row))
    rest = np.where(np.arange(len(row)) == row.argmax(), 0, row)
    triples = np.outer(rest / rest.sum(), 1 - top[::-1])
    triples[row.argmax()] = top
    return triples
