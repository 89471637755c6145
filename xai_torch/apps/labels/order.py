"""Whether a classifier's outputs belong to other classes than it says."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special, stats

FALSE_ALARM = 0.001
# With many rows, a model that is merely useless is significantly below 0.5 on one table or another.
_REVERSED_AUC = 0.45


def true_order(probabilities: NDArray[np.float64], labels: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each output, the class whose rows it picks out. That is its own, unless the labels prove otherwise.

    The evidence is in ranks, so neither rare classes nor class weights can look like a swap.

    Args:
        probabilities: `[rows, classes]`.
        labels: `[rows]` each row's true class, as a position.
    """
    count = probabilities.shape[1]
    members = [probabilities[labels == label] for label in range(count)]
    # A class without rows keeps its output if no other class needs it.
    means = np.array(
        [rows.mean(0) if len(rows) else 1e-9 * np.eye(count)[i] for i, rows in enumerate(members)]
    )
    _, matched = optimize.linear_sum_assignment(means.T, maximize=True)
    links = sparse.coo_array((np.ones(count), (np.arange(count), matched)))
    cycles = sparse.csgraph.connected_components(links, directed=False)[1]
    order = np.arange(count)
    for cycle in (np.flatnonzero(cycles == number) for number in np.unique(cycles)):
        if len(cycle) > 1 and _is_reversed(members, cycle, matched):
            order[cycle] = matched[cycle]
    return order


def _is_reversed(
    members: list[NDArray[np.float64]], cycle: NDArray[np.intp], matched: NDArray[np.intp]
) -> bool:
    """Mann-Whitney tests that the model ranks each class of a cycle below the one whose output it would get."""
    areas, scores = [], []
    for first, second in {tuple(sorted((output, matched[output]))) for output in cycle}:
        margins = [
            members[label][:, first] - members[label][:, second] for label in (first, second)
        ]
        n, m = map(len, margins)
        if n and m:
            ranks = stats.rankdata(np.concatenate(margins))
            areas.append((ranks[:n].mean() - (n + 1) / 2) / m)
            # The spread of the ranks allows for ties.
            error = ranks.std(ddof=1) / math.sqrt(n * m * (n + m))
            scores.append((areas[-1] - 0.5) / error if error else 0.0)
    if not areas or np.mean(areas) > _REVERSED_AUC:
        return False
    # The cycle was picked from all of its length.
    log_choices = math.log(math.perm(len(members), len(cycle)) // len(cycle))
    return bool(
        special.log_ndtr(sum(scores) / math.sqrt(len(scores))) + log_choices < math.log(FALSE_ALARM)
    )
