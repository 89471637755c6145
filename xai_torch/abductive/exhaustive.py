"""Subset-minimal and minimum reasons below `delta = 1`, by trying the cheaper feature sets in order."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np
from torch import Tensor

from xai_torch.abductive.judges import MINIMUM, SUBSET, Found, Judge, Test, bar
from xai_torch.distributions.draws import to_device

_FIRST_ROUND, _LARGEST_ROUND = 16, 512


def improve(
    judge: Judge,
    found: Found,
    useful: Sequence[int] | None,
    costs: list[float],
    delta: float,
    risk: float,
    left: list[int],
) -> Found:
    """The cheapest reason among the `useful` features, or with None among each reason's own.

    Args:
        left: How many more sets each row may try. It is counted down.
    """
    masks, precision, proved = (part.cpu().numpy().copy() for part in found)
    own = [np.flatnonzero(mask).tolist() for mask in masks]
    waiting = {
        i: _cheaper(own[i] if useful is None else useful, own[i], costs) for i in range(len(masks))
    }
    level, is_clear, share = (
        SUBSET if useful is None else MINIMUM,
        [True] * len(masks),
        risk / (2 * max([1, *left])),
    )
    for number in count():
        size = min(_FIRST_ROUND << number, _LARGEST_ROUND)
        sets = {i: list(islice(source, min(size, left[i]))) for i, source in waiting.items()}
        lows, highs = _judged(judge, sets, found.mask, share, (level, number))
        for i, tried in sets.items():
            low, high, left[i] = lows[i], highs[i], left[i] - len(tried)
            first = next(iter(np.flatnonzero(low >= bar(delta))), len(tried))
            is_clear[i] &= bool((high[:first] < bar(delta)).all())
            if first < len(tried):
                masks[i], precision[i], proved[i] = (
                    np.isin(np.arange(masks.shape[1]), tried[first]),
                    low[first],
                    0,
                )
            elif len(tried) == size and left[i]:
                continue
            elif next(waiting[i], None) is not None:
                is_clear[i] = False
            proved[i] = level if is_clear[i] else proved[i]
            del waiting[i]
        if not waiting:
            break
    return Found(*(to_device(part, found.mask) for part in (masks, precision, proved)))


def _judged(
    judge: Judge,
    sets: dict[int, list[tuple[int, ...]]],
    like: Tensor,
    risk: float,
    steps: tuple[int, ...],
) -> list[dict[int, np.ndarray]]:
    """The lower and the upper bounds of each row's sets."""
    sizes = [len(own) for own in sets.values()]
    flat = [members for own in sets.values() for members in own]
    masks = np.zeros((len(flat), like.shape[1]), bool)
    masks[
        np.repeat(np.arange(len(flat)), list(map(len, flat))),
        [j for members in flat for j in members],
    ] = True
    test = Test(
        to_device(np.repeat(np.array(list(sets), int), sizes), like),
        to_device(masks, like),
        None,
        risk,
        steps,
    )
    bounds = [bound.cpu().numpy() for bound in judge(test)] if flat else [np.zeros(0)] * 2
    return [dict(zip(sets, np.split(bound, np.cumsum(sizes)), strict=False)) for bound in bounds]


def _cheaper(
    features: Sequence[int], best: Sequence[int], costs: list[float]
) -> Iterator[tuple[int, ...]]:
    """The sets of `features` that cost less than `best`, or as much with fewer members; cheapest first."""
    order = sorted(features, key=lambda j: costs[j])

    def entry(places: tuple[int, ...]) -> tuple[float, int, tuple[int, ...]]:
        return sum(costs[order[place]] for place in places), len(places), places

    heap, limit = [entry(())], (sum(sorted(costs[j] for j in best)), len(best))
    while heap and heap[0][:2] < limit:
        places = heapq.heappop(heap)[2]
        yield tuple(order[place] for place in places)
        # Each set has one parent: without its last member, or with the one before in its place.
        if (following := places[-1] + 1 if places else 0) < len(order):
            for start in {places, places[:-1]}:
                heapq.heappush(heap, entry((*start, following)))
