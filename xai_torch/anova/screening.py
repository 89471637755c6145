"""What `MetaANOVA.screen` returns."""

from dataclasses import dataclass
from itertools import combinations

import pandas as pd
from torch import Tensor

from xai_torch.anova.terms import DOMINANT_SHARE, NamedTerm
from xai_torch.errors import printable, printable_lines
from xai_torch.wording import counted, table, term_name

_PRINTED_TERMS = 15


@dataclass(frozen=True, eq=False, repr=False)
class Screening:
    """Every candidate term's scores, over the model's variance when features vary independently.

    With secants they are shares of that variance, as described below. Derivatives give other sizes, but the same zeros.

    Attributes:
        candidates: The terms that were tested, as tuples of names in column order.
        scores: `[candidates]` the variance in all terms that contain the candidate.
        stderr: `[candidates]` of `scores`.
        higher_order_scores: `[candidates]` the variance in the terms that strictly contain it.
        higher_order_stderr: `[candidates]` of those.
        kept: `[candidates]`.
        evaluations: Rows sent to the model.
        samples: Sampled rows behind each score, which a rare class makes more than were asked for.
        quantity: What was decomposed.
    """

    candidates: list[NamedTerm]
    scores: Tensor
    stderr: Tensor
    higher_order_scores: Tensor
    higher_order_stderr: Tensor
    kept: Tensor
    evaluations: int
    estimator: str
    samples: int
    threshold: float
    quantity: str
    notes: tuple[str, ...]

    @property
    def terms(self) -> list[NamedTerm]:
        return [
            term for term, kept in zip(self.candidates, self.kept.tolist(), strict=True) if kept
        ]

    @property
    def order(self) -> int:
        """The most features in a kept term."""
        return max(map(len, self.terms), default=0)

    def to_frame(self) -> pd.DataFrame:
        numbers = {
            "score": self.scores,
            "stderr": self.stderr,
            "higher_order_score": self.higher_order_scores,
        }
        columns = {
            name: column.cpu().numpy() for name, column in {**numbers, "kept": self.kept}.items()
        }
        return pd.DataFrame(
            {"term": self.candidates, "order": [len(term) for term in self.candidates], **columns}
        )

    def __repr__(self) -> str:
        quantity = printable(self.quantity)
        heading = f"Kept {len(self.terms):,} of {counted(len(self.candidates), 'candidate term')} for {quantity}"
        form = ".1%" if self.estimator == "secant" else ".3g"
        cells = [
            (name, f"{score:{form}}", f"± {error:{form}}")
            for name, score, error in strongest(self, _PRINTED_TERMS)
        ]
        body = [f"{heading}. {score_name(self)}:", table(cells)] if cells else [f"{heading}."]
        return printable_lines("\n".join([*body, *(f"Note: {note}" for note in self.notes)]))


def score_name(screening: Screening) -> str:
    if screening.estimator == "secant":
        return "Share of the model's variance that involves it"
    return "Mean squared derivative over the model's variance"


def strongest(
    screening: Screening, most: int, least_order: int = 1
) -> list[tuple[str, float, float]]:
    """(name, score, standard error) of the kept terms, best first.

    A pair's score includes the triples that contain it. An interaction whose score is mostly that of one larger
    term is left out, so that `a*b*c` shows as one triple and not as three pairs too.
    """
    columns = (
        screening.candidates,
        screening.scores.tolist(),
        screening.stderr.tolist(),
        screening.kept.tolist(),
    )
    kept = {
        term: (score, error)
        for term, score, error, is_kept in zip(*columns, strict=True)
        if is_kept
    }
    absorbed = {
        part
        for term, (score, _) in kept.items()
        for part in combinations(term, len(term) - 1)
        if len(part) > 1 and part in kept and score > DOMINANT_SHARE * kept[part][0]
    }
    lines = [
        (term_name(term), *kept[term])
        for term in kept
        if len(term) >= least_order and term not in absorbed
    ]
    return sorted(lines, key=lambda line: -line[1])[:most]
