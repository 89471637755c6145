"""95% confidence intervals for the figures of a cohort, which may have only a few rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Numbers = NDArray[np.float64]
Interval = tuple[float, float]
_UPPER = 0.975
_Z = float(stats.norm.ppf(_UPPER))
# That of a Laplace distribution. A normal one has 3.
_HEAVY_KURTOSIS = 6
_SHARES = np.linspace(0, 1, 10_001)


def margins(values: NDArray[Any]) -> Numbers:
    """Half the width of Student's interval for the mean along the first axis. NaN for one row."""
    count = len(values)
    if count < 2:
        return np.full(values.shape[1:], np.nan)
    return np.asarray(stats.t.ppf(_UPPER, count - 1) * values.std(0, ddof=1) / np.sqrt(count))


def group_margins(groups: Sequence[Numbers]) -> Numbers:
    """`[groups, columns]` margins, from the `[rows, columns]` of each group.

    Where a few rows have large values, a small group may by chance have none of them, and so show
    no spread. By the rule of three, it could lack three of the largest that any group has.
    """
    found = np.array([margins(group) for group in groups])
    squares = np.square(np.concatenate([group - group.mean(0) for group in groups]))
    has_tails = np.square(squares).mean(0) > _HEAVY_KURTOSIS * np.square(squares.mean(0))
    unseen = 3 * np.sqrt(squares.max(0)) * has_tails
    return np.asarray(np.maximum(found, [unseen / len(group) for group in groups]))


def with_errors(margin: Numbers, stderr: Numbers) -> Numbers:
    """For estimates. They share one background, so their errors need not average out."""
    return np.asarray(np.hypot(margin, _Z * stderr.mean(0)))


def of_mean(values: NDArray[Any]) -> Interval:
    mean, margin = float(values.mean()), float(margins(values))
    return mean - margin, mean + margin


def of_ratio(above: Numbers, below: Numbers | None = None) -> Interval:
    """Of two means of losses, or of one alone. Losses are skewed, so it is made on a log scale."""
    below = np.ones_like(above) if below is None else below
    if not above.any():
        return 0.0, 0.0
    ratio = float(above.mean() / below.mean())
    factor = float(np.exp(margins(above / above.mean() - below / below.mean())))
    return ratio / factor, ratio * factor


def of_share(hits: NDArray[Any]) -> Interval:
    """Wilson's, which is wide also where all of a few rows are hits."""
    return _score_interval(float(hits.mean()), lambda share: share * (1 - share) / len(hits))


def of_auc(area: float, counts: Sequence[int]) -> Interval:
    """The same for the classes' mean area under the ROC curve, with Hanley and McNeil's variance.

    Args:
        counts: The rows of each class. Of two, both have one area, so one class adds nothing.
    """
    total = sum(counts)
    per_pair = float(np.mean([1 / (count * (total - count)) for count in counts]))

    def variance(share: Numbers) -> Numbers:
        pairs = (1 - share) / (2 - share) + share / (1 + share)
        return share * (1 - share) * (1 + (total / 2 - 1) * pairs) * per_pair / (len(counts) - 1)

    return _score_interval(area, variance)


def of_correlation(size: float, count: int) -> Interval:
    """Fisher's, for the size of a rank correlation, whose variance is about 6% larger."""
    centre, margin = np.arctanh(min(size, 1 - 1e-9)), _Z * np.sqrt(1.06 / (count - 3))
    return max(0.0, float(np.tanh(centre - margin))), max(size, float(np.tanh(centre + margin)))


def of_median(values: Numbers) -> Interval:
    ordered = np.sort(values)
    outside = max(int(stats.binom.ppf(1 - _UPPER, len(values), 0.5)) - 1, 0)
    return float(ordered[outside]), float(ordered[-1 - outside])


def _score_interval(seen: float, variance: Callable[[Numbers], Numbers]) -> Interval:
    """The true values from 0 to 1 under which the one `seen` is no surprise."""
    kept = np.r_[seen, _SHARES[np.square(_SHARES - seen) <= _Z**2 * variance(_SHARES)]]
    return float(kept.min()), float(kept.max())
