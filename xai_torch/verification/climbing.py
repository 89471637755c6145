"""Hill climbing, which finds most solutions long before the branch and bound would."""

from typing import Any

import numpy as np

from xai_torch.kernels import inlined
from xai_torch.verification.cells import Candidates, Indices, Words, has
from xai_torch.verification.tally import Tally, add_spans, find_runs, sum_losses


@inlined
def climb(
    tally: Tally,
    leaves: Candidates,
    count: int,
    varied: Indices,
    region: Words,
    point: Indices,
    target: int,
    reached: Indices,
) -> int:
    """Make the best move of one feature until the point reaches the target, or no move gains.

    Returns:
        The excess over the target. `reached` then has the point's leaf in each tree.
    """
    before = -(2**62)
    while True:
        excess = _list_moves(tally, leaves, count, point, reached) - target
        find_runs(tally, leaves.words, varied, region)
        # If the tally had no room for some spans, the last move may have gained nothing.
        if excess >= 0 or excess <= before or not sum_losses(tally, tally.loss, len(varied)):
            return excess
        before = excess
        best = 0
        for k in range(len(varied)):
            if tally.least[k] < tally.least[best]:
                best = k
        for run in range(tally.first_run[best], tally.first_run[best + 1]):
            if tally.loss[run] == tally.least[best]:
                point[varied[best]] = tally.first_cell[run]


@inlined
def _list_moves(
    tally: Tally, leaves: Candidates, count: int, point: Indices, reached: Indices
) -> int:
    """Add spans for what it costs to enter each leaf that is one move away. Return the sum."""
    spans = first = tree = total = 0
    for leaf in range(count):
        misses = missed = 0
        for entry in range(leaves.start[leaf], leaves.start[leaf + 1]):
            is_missed = not has(leaves.bits, point[leaves.feature[entry]], leaves.offset[entry])
            misses += is_missed
            missed += is_missed * int(np.int64(entry))
        leaves.only_miss[leaf] = missed if misses == 1 else -1
        if not misses:
            reached[tree] = leaf
        if leaf + 1 < count and leaves.tree[leaf + 1] == leaves.tree[leaf]:
            continue
        gain = leaves.gain[reached[tree]]
        for other in range(first, leaf + 1):
            if leaves.only_miss[other] >= 0 and leaves.gain[other] != gain:
                spans = _add_move(tally, leaves, spans, other, gain - leaves.gain[other])
        first, tree, total = leaf + 1, tree + 1, total + gain
    tally.sizes[1], tally.shares[0] = spans, 1.0
    return total


@inlined
def _add_move(tally: Tally, leaves: Candidates, spans: int, leaf: int, cost: Any) -> int:
    entry = leaves.only_miss[leaf]
    low, high = leaves.words[leaves.feature[entry]], leaves.words[leaves.feature[entry] + 1]
    for word in range(low, high):
        tally.covered[word] = ~leaves.bits[np.uint32(word + leaves.offset[entry])]
    return add_spans(tally, spans, 0, 0, cost, low, high)
