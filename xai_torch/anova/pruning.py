"""Chooses the few terms that carry a NIM, by a lasso over their outputs."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lars_path_gram

from xai_torch.anova.terms import Term, closure


def lasso_terms(
    covariance: NDArray[np.float64], terms: Sequence[Term], tolerance: float, most: int | None
) -> list[Term]:
    """The first terms on the lasso's path that leave at most `tolerance` of the variance of all terms' sum.

    Args:
        covariance: `[terms, terms]` of their outputs.
        most: A cap, which counts the parts that a term brings along.
    """
    if not covariance.sum() > 0:
        return []
    # The solver's own tolerances are absolute, and suit numbers of this size.
    gram = covariance / covariance.sum() * 1e4
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        options = {"n_samples": 1, "max_iter": 4 * len(terms), "method": "lasso", "positive": True}
        weights = lars_path_gram(gram.sum(1), gram.copy(), **options)[2] > 0
    entries = np.where(weights.any(1), weights.argmax(1), weights.shape[1])
    order = [terms[i] for i in np.lexsort((-gram.diagonal(), entries))]
    position = {term: i for i, term in enumerate(terms)}

    def is_enough(count: int) -> bool:
        chosen = [position[term] for term in closure(order[:count])]
        overlap = gram[chosen].sum(1)
        explained = overlap @ np.linalg.lstsq(gram[np.ix_(chosen, chosen)], overlap)[0]
        return bool(explained >= (1 - tolerance) * gram.sum())

    kept: list[Term] = []
    for term in order[: bisect_left(range(len(order)), True, key=is_enough)]:
        if len(grown := closure([*kept, term])) <= (most or len(terms)):
            kept = grown
    return kept
