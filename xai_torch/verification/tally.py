"""Sums of penalties over each feature's cells, in time that does not grow with the cells."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import inlined, lowest_bit
from xai_torch.verification.cells import ONE, ZERO, Indices, Integers, Words, next_cell, remove

# A share is counted in so many parts, so that no rounding can prove too much.
WHOLE = 2**12
PAIR, PENALTY, LOW, HIGH = range(4)
# Penalties beyond this room are left out, which only weakens the bound.
_SPANS_A_TREE = 256
_LAST = np.uint64(63)


class Tally(NamedTuple):
    """Room for the penalties of one node of the search.

    A *pair* is a tree and a feature of its best leaf. A *span* is an interval in which a penalty is
    due. A *run* is a stretch of the region's cells that no span parts.

    Attributes:
        sizes: How many pairs, spans and runs there are.
        pair_tree, shares, claims: `[pairs]`.
        spans, amounts: `[spans, 4]` the pair, the penalty's number, and both ends, first in cells
            and then in runs; and `[spans]` the penalty.
        covered: The cells that are spared the penalty that is being added.
        edges, run_at: The cells at which a span ends, and `[cells]` the run that begins there.
        first_run, least: `[varied features + 1]` where each one's runs begin, and its least loss.
        first_cell, loss, shared_loss, chance, chosen: `[runs + 1]`.
    """

    sizes: Integers
    pair_tree: Indices
    shares: NDArray[np.float64]
    claims: NDArray[np.float64]
    spans: Indices
    amounts: Integers
    covered: Words
    edges: Words
    run_at: Indices
    first_run: Indices
    least: Integers
    first_cell: Indices
    loss: Integers
    shared_loss: Integers
    chance: NDArray[np.float64]
    chosen: Indices


def new_tally(features: int, words: int, trees: int, slots: int) -> Tally:
    pairs, spans, cells = trees * slots, _SPANS_A_TREE * (trees + 8), 64 * words + 1
    return Tally(
        np.empty(3, np.int64),
        np.empty(pairs, np.uint32),
        np.empty(pairs, np.float64),
        np.empty(pairs, np.float64),
        np.empty((spans, 4), np.uint32),
        np.empty(spans, np.int64),
        np.empty(words, np.uint64),
        np.zeros(words, np.uint64),
        np.empty(cells, np.uint32),
        np.empty(features + 1, np.uint32),
        np.empty(features + 1, np.int64),
        np.empty(cells, np.uint32),
        np.empty(cells, np.int64),
        np.empty(cells, np.int64),
        np.empty(cells, np.float64),
        np.empty(cells, np.uint32),
    )


@inlined
def add_spans(
    tally: Tally, spans: int, pair: int, penalty: int, amount: int, low: Any, high: Any
) -> int:
    """Add a span for each interval outside `covered`, and return their new number."""
    carry, start = ONE, -1
    for word in range(low, high):
        covered = tally.covered[word] | (ONE << _LAST if word + 1 == high else ZERO)
        edges = covered ^ (covered << ONE | carry)
        carry = covered >> _LAST
        tally.edges[word] |= edges
        while edges:
            cell = 64 * int(np.int64(word)) + lowest_bit(edges)
            edges &= edges - ONE
            if start >= 0 and spans < len(tally.amounts):
                span = np.uint32(spans)
                tally.spans[span, PAIR], tally.spans[span, PENALTY] = pair, penalty
                tally.spans[span, LOW], tally.spans[span, HIGH] = start, cell
                tally.amounts[span] = amount
                spans += 1
            start = cell if start < 0 else -1
    return spans


@inlined
def find_runs(tally: Tally, words: Indices, varied: Indices, region: Words) -> None:
    """Cut the region into runs at the `edges`, and restate the spans in runs."""
    runs = 0
    for k in range(len(varied)):
        low, high = words[varied[k]], words[varied[k] + 1]
        tally.first_run[k], cell = runs, next_cell(region, 64 * low, high)
        tally.edges[high - 1] |= ONE << _LAST
        for word in range(low, high):
            edges, tally.edges[word] = tally.edges[word], ZERO
            while edges:
                edge = np.uint32(64 * np.int64(word) + lowest_bit(edges))
                edges &= edges - ONE
                if cell < edge:
                    tally.first_cell[runs], cell = cell, next_cell(region, edge, high)
                    runs += 1
                tally.run_at[edge] = runs
    tally.first_run[len(varied)], tally.first_cell[runs] = runs, 64 * len(region)
    spans, kept = tally.spans, np.uint32(0)
    for span in range(tally.sizes[1]):
        low, high = tally.run_at[spans[span, LOW]], tally.run_at[spans[span, HIGH]]
        spans[kept, PAIR], spans[kept, PENALTY] = spans[span, PAIR], spans[span, PENALTY]
        spans[kept, LOW], spans[kept, HIGH], tally.amounts[kept] = low, high, tally.amounts[span]
        kept = np.uint32(kept + (low < high))
    tally.sizes[1], tally.sizes[2] = kept, runs


@inlined
def remove_run(tally: Tally, words: Indices, feature: Any, run: Any, region: Words) -> None:
    end = min(np.int64(tally.first_cell[run + 1]), 64 * np.int64(words[feature + 1]))
    remove(region, np.int64(tally.first_cell[run]), end)


@inlined
def sum_losses(tally: Tally, loss: Integers, features: int) -> int:
    """Fill `loss` and `least` from the pairs' shares of their penalties, and sum the least."""
    loss[: tally.sizes[2] + 1] = 0
    for span in range(tally.sizes[1]):
        amount = tally.amounts[span] * int(WHOLE * tally.shares[tally.spans[span, PAIR]])
        loss[tally.spans[span, LOW]] += amount
        loss[tally.spans[span, HIGH]] -= amount
    running = total = 0
    for k in range(features):
        least = 2**62
        for run in range(tally.first_run[k], tally.first_run[k + 1]):
            running += loss[run]
            loss[run], least = running, min(least, running)
        tally.least[k] = least
        total += least
    return total
