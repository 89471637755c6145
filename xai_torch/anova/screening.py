"""Level-wise screening, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import pandas as pd
import torch
from torch import Tensor

from xai_torch.anova.secants import Secants
from xai_torch.anova.terms import NamedTerm, Term, extensions
from xai_torch.wording import counted, table, term_name

MAX_CANDIDATES = 5000
_MANY_FEATURES = 30
_BLOCK = 128
_PRINTED_TERMS = 15


@dataclass(frozen=True, eq=False, repr=False)
class Screening:
    """Every candidate term's scores, as shares of the model's variance when features vary independently.

    Attributes:
        candidates: The terms that were tested, as tuples of names in column order.
        scores: `[candidates]` the variance in all terms that contain the candidate.
        stderr: `[candidates]` of `scores`.
        higher_order_scores: `[candidates]` the variance in the terms that strictly contain it.
        kept: `[candidates]`.
        evaluations: Rows sent to the model.
        quantity: What was decomposed.
    """

    candidates: list[NamedTerm]
    scores: Tensor
    stderr: Tensor
    higher_order_scores: Tensor
    kept: Tensor
    evaluations: int
    samples: int
    threshold: float
    quantity: str
    notes: tuple[str, ...]

    @property
    def terms(self) -> list[NamedTerm]:
        return [term for term, kept in zip(self.candidates, self.kept.tolist(), strict=True) if kept]

    def to_frame(self) -> pd.DataFrame:
        numbers = {"score": self.scores, "stderr": self.stderr, "higher_order_score": self.higher_order_scores}
        columns = {name: column.cpu().numpy() for name, column in {**numbers, "kept": self.kept}.items()}
        return pd.DataFrame({"term": self.candidates, "order": [len(term) for term in self.candidates], **columns})

    def __repr__(self) -> str:
        heading = f"Kept {len(self.terms):,} of {counted(len(self.candidates), 'candidate term')} for {self.quantity}"
        cells = [(name, f"{score:.1%}", f"± {error:.1%}") for name, score, error in strongest(self, _PRINTED_TERMS)]
        body = [f"{heading}. Share of variance that involves each:", table(cells)] if cells else [f"{heading}."]
        return "\n".join([*body, *(f"Note: {note}" for note in self.notes)])


def strongest(screening: Screening, most: int, least_order: int = 1) -> list[tuple[str, float, float]]:
    """(name, score, standard error) of the kept terms, best first."""
    columns = (screening.candidates, screening.scores.tolist(), screening.stderr.tolist(), screening.kept.tolist())
    lines = zip(*columns, strict=True)
    kept = [(term_name(term), score, error) for term, score, error, kept in lines if kept and len(term) >= least_order]
    return sorted(kept, key=lambda line: -line[1])[:most]


def screen(
    secants: Secants, rough: Secants, features: int, threshold: float, caps: Sequence[int]
) -> tuple[list[Term], Tensor, Tensor, list[str]]:
    """Test single features, then the sets whose subsets were all kept, with at most `caps` kept per level.

    Args:
        rough: The first few of the same draws. They suffice for the higher-order score of a dropped
            interaction, which is below the threshold anyway.

    Returns:
        The candidates, `[candidates, 3]` score, standard error and higher-order score, which were kept, and notes.
    """
    tested: list[Term] = []
    parts, notes = [], []
    kept: dict[Term, float] = {}
    candidates: list[Term] = [(j,) for j in range(features)]
    for order, cap in enumerate([features, *caps], 1):
        if len(candidates) > MAX_CANDIDATES:
            notes.append(
                f"Only the {MAX_CANDIDATES:,} likeliest of {len(candidates):,} terms of order {order} were tested."
            )
            # No term can score more than the weakest of its parts.
            candidates.sort(key=lambda term: -min(kept[part] for part in combinations(term, order - 1)))
            candidates = sorted(candidates[:MAX_CANDIDATES])
        if not candidates:
            break
        blocks = (candidates[start : start + _BLOCK] for start in range(0, len(candidates), _BLOCK))
        level = torch.cat([_scores(secants, rough, block, threshold) for block in blocks])
        scores, higher = (dict(zip(candidates, level[:, column].tolist(), strict=True)) for column in (0, 2))
        passed = sorted((term for term in candidates if scores[term] > threshold), key=lambda term: -scores[term])
        if len(passed) > cap:
            notes.append(
                f"{len(passed):,} terms of order {order} passed the threshold, and the {cap:,} strongest were kept."
            )
        passed = passed[:cap]
        kept |= {term: scores[term] for term in passed}
        tested += candidates
        parts.append(level)
        if order == 1 and len(passed) > _MANY_FEATURES:
            passed = [term for term in passed if higher[term] > threshold]
        candidates = extensions(passed) if order <= len(caps) else []
    numbers = torch.cat(parts)
    return tested, numbers, torch.tensor([term in kept for term in tested], device=numbers.device), notes


def _scores(secants: Secants, rough: Secants, terms: list[Term], threshold: float) -> Tensor:
    score, stderr = secants.score(terms)
    dropped = [len(term) > 1 and not passes for term, passes in zip(terms, (score > threshold).tolist(), strict=True)]
    higher = torch.zeros_like(score)
    for source, is_dropped in ((secants, False), (rough, True)):
        if chosen := [i for i, drop in enumerate(dropped) if drop == is_dropped]:
            higher[chosen] = source.higher_order_score([terms[i] for i in chosen])
    secants.forget(term for term, drop in zip(terms, dropped, strict=True) if drop)
    rough.forget(terms)
    return torch.stack([score, stderr, higher], 1)
