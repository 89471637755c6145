"""Finds the few pairs worth testing among many features, by testing whole groups against each other."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TypeAlias

import numpy as np
from torch import Tensor

from xai_torch.anova.secants import Secants
from xai_torch.anova.terms import Term
from xai_torch.distributions.draws import to_device

MAX_BLOCKS = 5000
_AT_ONCE = 128
# A block of at most this many pairs costs less to try pair by pair than to split.
_FEW_PAIRS = 32
_TRIED_SHARE, _FEWEST_TRIED = 1 / 8, 32

Block: TypeAlias = tuple[Term, Term]
"""All pairs with one feature from each of two groups."""


def likely_pairs(
    secants: Secants, features: Sequence[int], threshold: float
) -> tuple[list[Term], bool]:
    """The pairs that may score above `threshold`, and whether the search was complete.

    No pair scores more than its block, so a block below the threshold is dropped whole, and the others are split.
    """
    blocks, groups = list(_halvings(tuple(features))), set[Term]()
    pairs: list[Term] = []
    is_complete = True
    while blocks:
        groups.update(*blocks)
        large: dict[Block, float] = {}
        for start in range(0, len(blocks), _AT_ONCE):
            tested = blocks[start : start + _AT_ONCE]
            shares = secants.between(tested)
            bounds = (shares.mean(1) + 2 * shares.std(1) / shares.shape[1] ** 0.5).tolist()
            alive = [
                i for i, bound in enumerate(bounds) if bound > max(threshold, secants.rounding)
            ]
            small = [i for i in alive if len(tested[i][0]) * len(tested[i][1]) <= _FEW_PAIRS]
            pairs += (
                _tried(secants, [tested[i] for i in small], shares[small], threshold)
                if small
                else []
            )
            large |= {tested[i]: bounds[i] for i in alive if i not in small}
        strongest = sorted(large, key=lambda block: -large[block])[: MAX_BLOCKS // 2]
        is_complete &= len(strongest) == len(large)
        blocks = [half for block in strongest for half in _split(block)]
    secants.forget(group for group in groups if len(group) > 1)
    return sorted(pairs), is_complete


def _tried(secants: Secants, blocks: list[Block], shares: Tensor, threshold: float) -> list[Term]:
    """The pairs that show on the samples where their block is strongest.

    A trained model leaves a little interaction in every pair, so small blocks rarely drop out. These samples are
    few, yet they hold the rare rows on which a pair may rest, and they tend to overrate a pair.
    """
    count = max(_FEWEST_TRIED, round(_TRIED_SHARE * shares.shape[1]))
    samples = shares.argsort(dim=1, descending=True, stable=True)[:, :count]
    pairs = [
        (number, (a,), (b,)) for number, block in enumerate(blocks) for a, b in product(*block)
    ]
    found: list[Term] = []
    for start in range(0, len(pairs), _AT_ONCE):
        owners, firsts, seconds = zip(*pairs[start : start + _AT_ONCE], strict=True)
        tested = list(zip(firsts, seconds, strict=True))
        means = (
            secants.between(tested, samples[to_device(np.array(owners), samples)]).mean(1).tolist()
        )
        found += [
            tuple(sorted(a + b))
            for (a, b), mean in zip(tested, means, strict=True)
            if mean > threshold / 2
        ]
    return found


def _halvings(group: Term) -> Iterator[Block]:
    """Blocks that hold each pair of a group once."""
    if len(group) > 1:
        halves = _halves(group)
        yield halves
        for half in halves:
            yield from _halvings(half)


def _split(block: Block) -> list[Block]:
    smaller, larger = sorted(block, key=len)
    return [(smaller, half) for half in _halves(larger)]


def _halves(group: Term) -> Block:
    return group[: len(group) // 2], group[len(group) // 2 :]
