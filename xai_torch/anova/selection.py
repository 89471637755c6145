"""Level-wise screening: which terms are tested, and which are kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from math import comb
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xai_torch.anova.scores import Scores, Secants
from xai_torch.anova.screening import DOMINANT_SHARE
from xai_torch.data.terms import MAX_ORDER, Term
from xai_torch.devices import to_device
from xai_torch.errors import InputError, require_choice, require_count, require_number

MAX_CANDIDATES = MAX_BLOCKS = 5000
# Unless an order is asked for, a term above order 2 must hold this share of the variance, or
# dominate the score of one of its parts, which would otherwise be reported in its place.
LARGE_SHARE = 0.02
_MANY_PLAYERS = 30
_AT_ONCE = 128
# A block of at most this many pairs costs less to try pair by pair than to split.
_FEW_PAIRS = 32
_TRIED_SHARE, _FEWEST_TRIED = 1 / 8, 32

Block: TypeAlias = tuple[Term, Term]
"""All pairs with one player from each of two sets."""


@dataclass
class Selection:
    """`MetaANOVA`'s arguments. Without `max_order`, a larger term's parts must call for it."""

    rule: str
    threshold: float
    tau: float
    max_order: int | None
    max_terms: Sequence[int]
    pair_search: str
    # For a costly model, how many of each order's strongest terms are parts of larger ones.
    most_extended: int | None = None

    def __post_init__(self) -> None:
        order = 2 if self.max_order is None else self.max_order
        require_count("max_order", order, 1, MAX_ORDER)
        require_number("threshold", self.threshold, "[0, inf)")
        require_choice("selection", self.rule, ["variance", "relative"])
        require_number("tau", self.tau, "[0, 1)")
        searches = ["auto", "direct", "groups"] if self.rule == "variance" else ["auto", "direct"]
        require_choice("pair_search", self.pair_search, searches)
        if not isinstance(self.max_terms, Sequence) or len(self.max_terms) < order - 1:
            raise InputError(
                f"max_terms needs a count for each order from 2 to {order}, not {self.max_terms!r}."
            )
        for cap in self.max_terms:
            require_count("Each of max_terms", cap, 0)
        # Safe from what the caller does to a list later.
        self.max_terms = tuple(self.max_terms[: (self.max_order or MAX_ORDER) - 1])


class Measurement(NamedTuple):
    score: float
    stderr: float
    higher_order: float
    higher_order_stderr: float

    @property
    def upper_bound(self) -> float:
        """No term can score more than the higher-order score of any of its parts."""
        return self.higher_order + 2 * self.higher_order_stderr


@dataclass
class Search:
    """Tests single players, then the sets all of whose subsets were extended.

    Attributes:
        rough: Scores from the first few of the same draws. They suffice for the higher-order score
            of a dropped term, which is below the threshold anyway. None in an anchored
            ANOVA, whose terms are not orthogonal: a set's own term can cancel the larger ones, so
            the set passes by either of its scores.
    """

    selection: Selection
    scores: Scores
    rough: Scores | None
    notes: list[str]
    measured: dict[Term, Measurement] = field(default_factory=dict)
    kept: set[Term] = field(default_factory=set)

    def run(self, players: int) -> "Search":
        kept = self._level([(j,) for j in range(players)], players)
        for cap in self.selection.max_terms:
            kept = self._level(self._candidates(kept), cap) if kept and cap else []
        return self

    def _level(self, candidates: list[Term], cap: int) -> list[Term]:
        self.measured.update(dict.fromkeys(candidates, Measurement(0.0, 0.0, 0.0, 0.0)))
        is_used = self.scores.secants.is_used
        used = [term for term in candidates if all(is_used[j] for j in term)]
        for start in range(0, len(used), _AT_ONCE):
            self._measure(used[start : start + _AT_ONCE])
        if self.rough is None and candidates and len(candidates[0]) == 1:
            # Neighbouring pixels push the same way, so each can be tiny beside all together.
            apart = sum(self.measured[term].score for term in candidates)
            if 0 < apart < 1:
                self.selection = replace(self.selection, threshold=self.selection.threshold * apart)
        passed = [term for term in candidates if self._passes(term, self._strength(term))]
        passed.sort(key=lambda term: -self._strength(term))
        if len(passed) > cap:
            self.notes.append(
                f"{len(passed):,} terms of order {len(passed[0])} passed, and the {cap:,} "
                "strongest were kept."
            )
        self.kept.update(passed[:cap])
        return passed[:cap]

    def _measure(self, terms: list[Term]) -> None:
        total = self.scores.total(terms)
        if self.rough is None:
            higher = self.scores.higher_order(terms)
        else:
            higher = torch.zeros_like(total)
            scores = zip(terms, total[:, 0].tolist(), strict=True)
            dropped = [not self._passes(term, score) for term, score in scores]
            for source, is_dropped in ((self.scores, False), (self.rough, True)):
                chosen = [i for i in range(len(terms)) if dropped[i] == is_dropped]
                if chosen:
                    higher[chosen] = source.higher_order([terms[i] for i in chosen])
            self.rough.secants.forget(terms)
        numbers = torch.cat([total, higher], 1).tolist()
        self.measured.update(zip(terms, map(Measurement._make, numbers), strict=True))
        unneeded = [term for term in terms if not self._passes(term, self._strength(term))]
        self.scores.secants.forget(unneeded)

    def _strength(self, term: Term) -> float:
        measured = self.measured[term]
        return max(measured.score, measured.higher_order) if self.rough is None else measured.score

    def _passes(self, term: Term, score: float) -> bool:
        if self.selection.max_order is None and len(term) > 2:
            return score > self._adaptive_threshold(term)
        if self.selection.rule == "relative" and len(term) > 1:
            return True
        return score > self.selection.threshold

    def _parts(self, term: Term) -> list[Measurement]:
        return [self.measured[part] for part in combinations(term, len(term) - 1)]

    def _adaptive_threshold(self, term: Term) -> float:
        weakest = min(part.score for part in self._parts(term))
        return max(self.selection.threshold, min(LARGE_SHARE, DOMINANT_SHARE * weakest))

    def _is_called_for(self, term: Term) -> bool:
        return min(part.upper_bound for part in self._parts(term)) > self._adaptive_threshold(term)

    def _candidates(self, kept: list[Term]) -> list[Term]:
        selection, order = self.selection, len(kept[0]) + 1
        if selection.most_extended is not None and len(kept) > selection.most_extended:
            kept = sorted(kept, key=lambda term: -self.measured[term].higher_order)
            kept = kept[: selection.most_extended]
            self.notes.append(
                f"To save calls, terms of order {order} were sought among only the "
                f"{len(kept):,} of order {order - 1} that interact most. Set `samples` to try all."
            )
        if selection.rule == "relative":
            higher = {term: self.measured[term].higher_order for term in kept}
            # In an additive model even the largest is rounding error.
            least = max(selection.tau * max(higher.values()), self.scores.secants.rounding)
            candidates = _extensions([term for term in kept if higher[term] > least])
        elif order == 2 and self._bisects(len(kept)):
            candidates = self._pairs_among(kept)
        else:
            candidates = _extensions(kept)
        if selection.max_order is None and order > 2:
            candidates = [term for term in candidates if self._is_called_for(term)]
        if len(candidates) > MAX_CANDIDATES:
            self.notes.append(
                f"Only the {MAX_CANDIDATES:,} likeliest of {len(candidates):,} terms of order "
                f"{order} were tested."
            )
            candidates.sort(key=lambda term: -min(part.higher_order for part in self._parts(term)))
        return sorted(candidates[:MAX_CANDIDATES])

    def _bisects(self, players: int) -> bool:
        search = self.selection.pair_search
        return search == "groups" or (search == "auto" and players > _MANY_PLAYERS)

    def _pairs_among(self, kept: list[Term]) -> list[Term]:
        threshold = self.selection.threshold
        interacting = [term for term in kept if self.measured[term].upper_bound > threshold]
        # In this order the strong pairs share a few blocks, and the others drop out early.
        interacting.sort(key=lambda term: -self.measured[term].upper_bound)
        if self._bisects(len(interacting)):
            players = tuple(j for (j,) in interacting)
            pairs, is_complete = _likely_pairs(self.scores.secants, players, threshold)
        else:
            pairs, is_complete = _extensions(interacting), True
        self.notes.append(
            f"Group tests left {len(pairs):,} of {comb(len(kept), 2):,} pairs to be tested one "
            "by one."
        )
        if not is_complete:
            self.notes.append(
                f"They followed only the {MAX_BLOCKS:,} likeliest blocks, so weak pairs may be "
                "missing."
            )
        return pairs


def _extensions(kept: Sequence[Term]) -> list[Term]:
    """The sets that are one player larger, and all of whose subsets one smaller are `kept`."""
    known = set(kept)
    joined = ((*a, b[-1]) for a, b in combinations(sorted(kept), 2) if a[:-1] == b[:-1])
    return [term for term in joined if known.issuperset(combinations(term, len(term) - 1))]


def _likely_pairs(secants: Secants, players: Term, threshold: float) -> tuple[list[Term], bool]:
    """The pairs that may score above `threshold`, and whether the search was complete.

    No pair scores more than its block, so a block below the threshold is dropped whole, and the
    others are split.
    """
    blocks = list(_halvings(players))
    seen: set[Term] = set()
    pairs: list[Term] = []
    is_complete = True
    least = max(threshold, secants.rounding)
    while blocks:
        seen.update(*blocks)
        large: dict[Block, float] = {}
        for start in range(0, len(blocks), _AT_ONCE):
            tested = blocks[start : start + _AT_ONCE]
            shares = secants.between(tested)
            bounds = (shares.mean(1) + 2 * shares.std(1) / shares.shape[1] ** 0.5).tolist()
            alive = [i for i, bound in enumerate(bounds) if bound > least]
            small = [i for i in alive if len(tested[i][0]) * len(tested[i][1]) <= _FEW_PAIRS]
            if small:
                pairs += _tried(secants, [tested[i] for i in small], shares[small], threshold)
            large |= {tested[i]: bounds[i] for i in alive if i not in small}
        strongest = sorted(large, key=lambda block: -large[block])[: MAX_BLOCKS // 2]
        is_complete &= len(strongest) == len(large)
        blocks = [half for block in strongest for half in _split(block)]
    secants.forget(side for side in seen if len(side) > 1)
    return sorted(pairs), is_complete


def _tried(secants: Secants, blocks: list[Block], shares: Tensor, threshold: float) -> list[Term]:
    """The pairs that show on the samples where their block is strongest.

    A trained model leaves a little interaction in every pair, so small blocks rarely drop out.
    These samples are few, yet they hold the rare rows on which a pair may rest, and they tend to
    overrate a pair.
    """
    count = max(_FEWEST_TRIED, round(_TRIED_SHARE * shares.shape[1]))
    samples = shares.argsort(dim=1, descending=True, stable=True)[:, :count]
    pairs: list[Block] = [((a,), (b,)) for block in blocks for a, b in product(*block)]
    block_of = np.repeat(np.arange(len(blocks)), [len(a) * len(b) for a, b in blocks])
    found: list[Term] = []
    for start in range(0, len(pairs), _AT_ONCE):
        tested = pairs[start : start + _AT_ONCE]
        chosen = samples[to_device(block_of[start : start + _AT_ONCE], samples)]
        means = secants.between(tested, chosen).mean(1).tolist()
        for (a, b), mean in zip(tested, means, strict=True):
            if mean > threshold / 2:
                found.append(tuple(sorted(a + b)))
    return found


def _halvings(players: Term) -> Iterator[Block]:
    """Blocks that hold each pair of the players once."""
    if len(players) > 1:
        halves = _halves(players)
        yield halves
        for half in halves:
            yield from _halvings(half)


def _split(block: Block) -> list[Block]:
    smaller, larger = sorted(block, key=len)
    return [(smaller, half) for half in _halves(larger)]


def _halves(players: Term) -> Block:
    return players[: len(players) // 2], players[len(players) // 2 :]
