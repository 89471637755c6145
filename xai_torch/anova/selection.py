"""Level-wise screening: which terms are tested, and which are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import comb

import torch
from torch import Tensor

from xai_torch.anova.bisection import MAX_BLOCKS, likely_pairs
from xai_torch.anova.scores import Scores
from xai_torch.anova.terms import DOMINANT_SHARE, Term, extensions

MAX_CANDIDATES = 5000
_MANY_FEATURES = 30
_BLOCK = 128
# Unless an order is asked for, a term above order 2 must hold this share of the variance, or dominate the score of
# one of its parts, which would otherwise be reported in its place.
LARGE_SHARE = 0.02


@dataclass(frozen=True)
class Selection:
    """`MetaANOVA`'s arguments. `caps` has a count for each order from 2 to the highest.

    If `is_adaptive`, terms above order 2 are tested only where their parts' higher-order scores call for it.
    """

    rule: str
    threshold: float
    tau: float
    caps: Sequence[int]
    pair_search: str
    is_adaptive: bool


@dataclass
class Search:
    """Tests single features, then the sets all of whose subsets were extended.

    Attributes:
        rough: Scores from the first few of the same draws. They suffice for the higher-order score of a dropped
            interaction, which is below the threshold anyway.
        measured: Each tested term's score, its error, its higher-order score and that one's error.
    """

    selection: Selection
    scores: Scores
    rough: Scores
    measured: dict[Term, list[float]] = field(default_factory=dict)
    kept: set[Term] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def run(self, features: int) -> "Search":
        kept = self._level([(j,) for j in range(features)], features)
        for cap in self.selection.caps:
            kept = self._level(self._candidates(kept), cap) if kept and cap else []
        return self

    def _level(self, candidates: list[Term], cap: int) -> list[Term]:
        for start in range(0, len(candidates), _BLOCK):
            block = candidates[start : start + _BLOCK]
            self.measured.update(zip(block, self._measure(block).tolist(), strict=True))
        passed = [term for term in candidates if self._passes(term, self.measured[term][0])]
        passed.sort(key=lambda term: -self.measured[term][0])
        if len(passed) > cap:
            order = len(passed[0])
            self.notes.append(
                f"{len(passed):,} terms of order {order} passed, and the {cap:,} strongest were kept."
            )
        self.kept.update(passed[:cap])
        return passed[:cap]

    def _passes(self, term: Term, score: float) -> bool:
        if self.selection.is_adaptive and len(term) > 2:
            return score > self._adaptive_threshold(term)
        return score > self.selection.threshold or (
            self.selection.rule == "relative" and len(term) > 1
        )

    def _adaptive_threshold(self, term: Term) -> float:
        weakest = min(self.measured[part][0] for part in combinations(term, len(term) - 1))
        return max(self.selection.threshold, min(LARGE_SHARE, DOMINANT_SHARE * weakest))

    def _is_called_for(self, term: Term) -> bool:
        """No term can score more than the higher-order score of any of its parts."""
        parts = (self.measured[part] for part in combinations(term, len(term) - 1))
        return min(higher + 2 * error for _, _, higher, error in parts) > self._adaptive_threshold(
            term
        )

    def _measure(self, terms: list[Term]) -> Tensor:
        total = self.scores.total(terms)
        scores = zip(terms, total[:, 0].tolist(), strict=True)
        dropped = [len(term) > 1 and not self._passes(term, score) for term, score in scores]
        higher = torch.zeros_like(total)
        for source, is_dropped in ((self.scores, False), (self.rough, True)):
            if chosen := [i for i, drop in enumerate(dropped) if drop == is_dropped]:
                higher[chosen] = source.higher_order([terms[i] for i in chosen])
        self.scores.secants.forget(term for term, drop in zip(terms, dropped, strict=True) if drop)
        self.rough.secants.forget(terms)
        return torch.cat([total, higher], 1)

    def _candidates(self, kept: list[Term]) -> list[Term]:
        selection, order = self.selection, len(kept[0]) + 1
        if selection.rule == "relative":
            # In an additive model even the largest is rounding error.
            least = max(
                selection.tau * max(self.measured[term][2] for term in kept),
                self.scores.secants.rounding,
            )
            candidates = extensions([term for term in kept if self.measured[term][2] > least])
        elif order == 2 and self._uses_groups(len(kept)):
            candidates = self._pairs_among(kept)
        else:
            candidates = extensions(kept)
        if selection.is_adaptive and order > 2:
            candidates = [term for term in candidates if self._is_called_for(term)]
        if len(candidates) > MAX_CANDIDATES:
            self.notes.append(
                f"Only the {MAX_CANDIDATES:,} likeliest of {len(candidates):,} terms of order {order} were tested."
            )
            # No term can score more than the higher-order score of any of its parts.
            candidates.sort(
                key=lambda term: (
                    -min(self.measured[part][2] for part in combinations(term, order - 1))
                )
            )
        return sorted(candidates[:MAX_CANDIDATES])

    def _uses_groups(self, features: int) -> bool:
        search = self.selection.pair_search
        return search == "groups" or (search == "auto" and features > _MANY_FEATURES)

    def _pairs_among(self, kept: list[Term]) -> list[Term]:
        threshold = self.selection.threshold
        bounds = {term: self.measured[term][2] + 2 * self.measured[term][3] for term in kept}
        # In this order the strong pairs share a few blocks, and the others drop out early.
        interacting = sorted(
            (term for term in kept if bounds[term] > threshold), key=lambda term: -bounds[term]
        )
        if self._uses_groups(len(interacting)):
            pairs, is_complete = likely_pairs(
                self.scores.secants, [j for (j,) in interacting], threshold
            )
        else:
            pairs, is_complete = extensions(interacting), True
        self.notes.append(
            f"Group tests left {len(pairs):,} of {comb(len(kept), 2):,} pairs to be tested one by one."
        )
        if not is_complete:
            self.notes.append(
                f"They followed only the {MAX_BLOCKS:,} likeliest blocks, so weak pairs may be missing."
            )
        return pairs
