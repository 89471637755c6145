"""What the trees' best leaves cannot all have: the branch and bound's bound, and its splits.

If a feature takes a cell outside a tree's best leaves, the tree loses at least the step down to
the next leaf: a *penalty*. A feature's *loss* in a cell sums the penalties of all trees. Its least
loss lowers the bound, but those of two features do not add up, as a tree may pay in both for one
lost leaf. So each tree is shared out among its features, by what it is likely to pay in each. The
least losses of the shares do add up, which makes the search some tens of times smaller.
"""

import math
from typing import Any

import numpy as np

from xai_torch.kernels import inlined
from xai_torch.verification.cells import ZERO, Candidates, Indices, Integers, Words, cut, flag
from xai_torch.verification.tally import (
    HIGH,
    LOW,
    PAIR,
    PENALTY,
    WHOLE,
    Tally,
    add_spans,
    find_runs,
    remove_run,
    sum_losses,
)

_ROUNDS = 2
# As parts of a tree's usual range of gains: how far above the least loss a likely one lies, and
# what each pair claims anyway.
_SPREAD, _LEAST_CLAIM = 0.3, 0.02
_RIVALS_WEIGHT = 0.05
_SPLITS_TRIED = 8


@inlined
def narrow(
    tally: Tally,
    leaves: Candidates,
    alive: Indices,
    firsts: Indices,
    varied: Indices,
    region: Words,
    slack: int,
    point: Indices,
) -> tuple[bool, np.uint64]:
    """Drop the cells that lose more than the slack, and put the cheapest ones into `point`.

    Returns:
        Whether a solution may be left, and the `flag` of each feature that lost cells.
    """
    unit = _list_penalties(tally, leaves, alive, firsts, region, slack)
    find_runs(tally, leaves.words, varied, region)
    tally.shares[: tally.sizes[0]] = 1.0
    changed, limit = ZERO, slack * WHOLE
    for turn in range(1 + _ROUNDS):
        loss = tally.shared_loss if turn else tally.loss
        total = sum_losses(tally, loss, len(varied))
        if turn and total > limit:
            return False, changed
        for k in range(len(varied)):
            if tally.least[k] > limit:
                return False, changed
            most = limit - (total - tally.least[k] if turn else 0)
            for run in range(tally.first_run[k], tally.first_run[k + 1]):
                if loss[run] > most:
                    remove_run(tally, leaves.words, varied[k], run, region)
                    changed |= flag(varied[k])
                elif loss[run] == tally.least[k] and not turn:
                    point[varied[k]] = tally.first_cell[run]
        if not total or turn == _ROUNDS:
            break
        _share_out(tally, loss, len(varied), unit)
    return True, changed


@inlined
def _list_penalties(
    tally: Tally, leaves: Candidates, alive: Indices, firsts: Indices, region: Words, slack: int
) -> float:
    """Fill the pairs and the spans. Return the mean range of a tree's gains."""
    pairs = spans = penalties = steps = 0
    covered, usual = tally.covered, 1.0
    for tree in range(len(firsts) - 1):
        first, end = firsts[tree], firsts[tree + 1]
        best = alive[first]
        if end > first + 1:
            usual += leaves.gain[best] - leaves.gain[alive[end - 1]]
            steps += 1
        for side in range(leaves.start[best], leaves.start[best + 1]):
            feature, entry, before = leaves.feature[side], np.int64(side), spans
            low, high = leaves.words[feature], leaves.words[feature + 1]
            for place in range(first, end):
                # The cells that this leaf and the better ones leave open are the ones that pay.
                is_open, offset = False, leaves.offset[entry]
                for word in range(low, high):
                    earlier = covered[word] if place > first else ZERO
                    covered[word] = earlier | leaves.bits[np.uint32(word + offset)]
                    is_open |= (region[word] & ~covered[word]) != ZERO
                if not is_open:
                    break
                gain, following = leaves.gain[alive[place]], alive[min(place + 1, end - 1)]
                # After the last leaf come those that lose more than the slack.
                lower = leaves.gain[following] if place + 1 < end else leaves.gain[best] - slack - 1
                if gain > lower:
                    spans = add_spans(tally, spans, pairs, penalties, gain - lower, low, high)
                    penalties += 1
                if not leaves.flags[following] & flag(feature):
                    break
                entry, last = np.int64(leaves.start[following]), leaves.start[following + 1]
                while entry < last and leaves.feature[entry] != feature:
                    entry += 1
                if entry == last:
                    break
            tally.pair_tree[pairs] = tree
            pairs += spans > before
    tally.sizes[0], tally.sizes[1] = pairs, spans
    return usual / max(steps, 1)


@inlined
def _share_out(tally: Tally, loss: Integers, features: int, unit: float) -> None:
    """Share each tree by the penalties to expect, if each feature takes one of its cheap runs."""
    chance, claims, shares = tally.chance, tally.claims, tally.shares
    chance[0], rate = 0.0, 1 / (_SPREAD * unit * WHOLE)
    for k in range(features):
        first, end, total = tally.first_run[k], tally.first_run[k + 1], 0.0
        for run in range(first, end):
            above = (loss[run] - tally.least[k]) * rate
            chance[run + 1] = 1 / (1 + above + (above * above) ** 2)
            total += chance[run + 1]
        total = 1 / total
        for run in range(first, end):
            chance[run + 1] = chance[run] + chance[run + 1] * total
    pairs = tally.sizes[0]
    claims[:pairs] = _LEAST_CLAIM * unit
    for span in range(tally.sizes[1]):
        due = chance[tally.spans[span, HIGH]] - chance[tally.spans[span, LOW]]
        claims[tally.spans[span, PAIR]] += tally.amounts[span] * due
    first, total = 0, 0.0
    for pair in range(pairs):
        shares[pair] *= claims[pair]
        total += shares[pair]
        if pair + 1 == pairs or tally.pair_tree[pair + 1] != tally.pair_tree[pair]:
            for other in range(first, pair + 1):
                shares[other] /= total
            first, total = pair + 1, 0.0


@inlined
def split(
    tally: Tally,
    leaves: Candidates,
    varied: Indices,
    slack: int,
    entry: int,
    region: Words,
    other: Words,
) -> int:
    """Part a region and its copy in the feature that loses most, and return that feature.

    The `region` keeps the cheapest point. If that pays nothing, they part at the side `entry`.
    """
    k, cheapest = _costliest_feature(tally, len(varied), slack)
    if k < 0:
        cut(leaves, region, entry, False)
        cut(leaves, other, entry, True)
        return int(leaves.feature[entry])
    first, end = tally.first_run[k], tally.first_run[k + 1]
    spans, count, due = tally.spans, 0, 0
    for span in range(tally.sizes[1]):
        if first <= spans[span, LOW] < end:
            for column in range(4):
                spans[count, column] = spans[span, column]
            tally.amounts[count] = tally.amounts[span]
            due += spans[span, LOW] <= cheapest < spans[span, HIGH]
            count += 1
    # A split parts the cells of one penalty from the rest. The best settles much on both sides.
    best, best_score, seen = 0, -1.0, 0
    for span in range(count):
        if spans[span, LOW] <= cheapest < spans[span, HIGH]:
            if seen % (1 + (due - 1) // _SPLITS_TRIED) == 0:
                _choose(tally, count, spans[span, PENALTY], first, end)
                score = _settled(tally, count, first, end)
                if score > best_score:
                    best, best_score = spans[span, PENALTY], score
            seen += 1
    _choose(tally, count, best, first, end)
    for run in range(first, end):
        is_chosen = tally.chosen[run + 1] > tally.chosen[run]
        remove_run(tally, leaves.words, varied[k], run, other if is_chosen else region)
    return int(varied[k])


@inlined
def _costliest_feature(tally: Tally, features: int, slack: int) -> tuple[int, int]:
    """The place of a feature with a high least loss and few runs near it, and its cheapest run."""
    best, best_run, best_score = -1, 0, -math.inf
    rate = 1 / (WHOLE * (slack + 1.0))
    for k in range(features):
        cheapest = np.int64(tally.first_run[k])
        for run in range(tally.first_run[k], tally.first_run[k + 1]):
            if tally.loss[run] <= tally.loss[cheapest]:
                cheapest = np.int64(run)
        least, rivals = tally.loss[cheapest], 0.0
        if not least:
            continue
        for run in range(tally.first_run[k], tally.first_run[k + 1]):
            rivals += (1 - (tally.loss[run] - least) * rate) ** 4
        score = least * rate - _RIVALS_WEIGHT * math.log(rivals)
        if score > best_score:
            best, best_run, best_score = k, int(cheapest), score
    return best, best_run


@inlined
def _choose(tally: Tally, count: int, penalty: Any, first: Any, end: Any) -> None:
    """Write into `chosen` how many runs before each are in a penalty's spans."""
    chosen = tally.chosen
    chosen[first : end + 1] = 0
    for span in range(count):
        if tally.spans[span, PENALTY] == penalty:
            chosen[tally.spans[span, LOW] + 1 : tally.spans[span, HIGH] + 1] = 1
    for run in range(first, end):
        chosen[run + 1] += chosen[run]


@inlined
def _settled(tally: Tally, count: int, first: Any, end: Any) -> float:
    """The product of the penalties that are certain in the `chosen` runs, and in the others."""
    size, spans = np.int64(tally.chosen[end]), tally.spans
    inside = outside = 1.0
    hits = runs = 0
    for span in range(count):
        low, high = spans[span, LOW], spans[span, HIGH]
        hits += int(np.int64(tally.chosen[high] - tally.chosen[low]))
        runs += int(np.int64(high - low))
        if span + 1 == count or spans[span + 1, PENALTY] != spans[span, PENALTY]:
            inside += tally.amounts[span] * (hits == size)
            outside += tally.amounts[span] * (runs - hits == np.int64(end) - np.int64(first) - size)
            hits = runs = 0
    return inside * outside
