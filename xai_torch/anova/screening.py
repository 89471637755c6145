"""What a screening returns, and its cautions."""

from dataclasses import dataclass, field
from itertools import combinations, compress

import pandas as pd
from torch import Tensor

from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.data.terms import NamedTerm
from xai_torch.errors import listing, printable, printable_lines
from xai_torch.models.targets import Target
from xai_torch.wording import counted, plus_minus, table, term_name

# An interaction with this much of its score in one larger term is really that term.
DOMINANT_SHARE = 0.75
DEFAULT_THRESHOLD = 1e-3
_PRINTED_TERMS = 15
_DWARFED_SHARE = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Screening:
    """Every candidate term's scores, over the model's variance when players vary independently.

    With secants they are shares of that variance, as described below. Derivatives give other sizes,
    but the same zeros.

    Attributes:
        candidates: The terms that were tested, as tuples of names in the players' order.
        scores: `[candidates]` the variance in all terms that contain the candidate.
        stderr: `[candidates]` of `scores`.
        higher_order_scores: `[candidates]` the variance in the terms that strictly contain it.
        higher_order_stderr: `[candidates]` of those.
        kept: `[candidates]`.
        evaluations: Rows that the model was asked about.
        samples: Sampled rows behind each score, which a rare class makes more than were asked for.
        quantity: What was decomposed.
        anchored: Whether absent players took a baseline or the user's distribution. A score is then
            the mean square of those terms' sum on the data, over that of all terms' sum.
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
    anchored: bool = field(default=False, kw_only=True)
    # For images and sequences, what a plot is drawn over: the players, and the data's mean.
    _backdrop: tuple[Schema, Partition, Tensor] | None = field(default=None, kw_only=True)

    @property
    def terms(self) -> list[NamedTerm]:
        """The candidates that were kept."""
        return list(compress(self.candidates, self.kept.tolist()))

    @property
    def order(self) -> int:
        """The most players in a kept term."""
        return max(map(len, self.terms), default=0)

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the candidates.

        Returns:
            The columns `term`, `order`, `score`, `stderr`, `higher_order_score` and `kept`.
        """
        return terms_frame(
            self.candidates,
            score=self.scores,
            stderr=self.stderr,
            higher_order_score=self.higher_order_scores,
            kept=self.kept,
        )

    def __repr__(self) -> str:
        tested = counted(len(self.candidates), "candidate term")
        heading = f"Kept {len(self.terms):,} of {tested} for {printable(self.quantity)}"
        form = ".1%" if self.estimator == "secant" else ".3g"
        cells = [
            (name, f"{score:{form}}", plus_minus(f"{error:{form}}"))
            for name, score, error in strongest(self, _PRINTED_TERMS)
        ]
        body = [f"{heading}. {score_name(self)}:", table(cells)] if cells else [f"{heading}."]
        return printable_lines("\n".join([*body, *(f"Note: {note}" for note in self.notes)]))


def terms_frame(terms: list[NamedTerm], **columns: Tensor) -> pd.DataFrame:
    arrays = {name: column.cpu().numpy() for name, column in columns.items()}
    return pd.DataFrame({"term": terms, "order": list(map(len, terms)), **arrays})


def score_name(screening: Screening) -> str:
    if screening.anchored:
        return "Mean squared effect over that of all players together"
    if screening.estimator == "secant":
        return "Share of the model's variance that involves it"
    return "Mean squared derivative over the model's variance"


def strongest(
    screening: Screening, most: int, least_order: int = 1
) -> list[tuple[str, float, float]]:
    """The `strongest_terms`, by name."""
    lines = strongest_terms(screening, most, least_order)
    return [(term_name(term), score, error) for term, score, error in lines]


def strongest_terms(
    screening: Screening, most: int, least_order: int = 1
) -> list[tuple[NamedTerm, float, float]]:
    """(term, score, standard error) of the kept terms, best first.

    A pair's score includes the triples that contain it. An interaction whose score is mostly that
    of one larger term is left out, so that `a*b*c` shows as one triple and not as three pairs too.
    """
    scores = dict(zip(screening.terms, screening.scores[screening.kept].tolist(), strict=True))
    absorbed = set()
    for term, score in scores.items():
        for part in combinations(term, len(term) - 1):
            if len(part) > 1 and part in scores and score > DOMINANT_SHARE * scores[part]:
                absorbed.add(part)
    lines = [
        (term, scores[term], error)
        for term, error in zip(scores, screening.stderr[screening.kept].tolist(), strict=True)
        if len(term) >= least_order and term not in absorbed
    ]
    return sorted(lines, key=lambda line: -line[1])[:most]


def scale_notes(target: Target, values: Tensor) -> list[str]:
    """A caution if some of a regressor's `[n, outputs]` hardly count in the sum of variances."""
    if target.outputs.classes is not None:
        return []
    variances = (values - values[0]).var(0).tolist()
    least = _DWARFED_SHARE * max(variances)
    small = [target.labels[i] for i, variance in enumerate(variances) if 0 < variance < least]
    if not small:
        return []
    return [
        f"The outputs' variances are summed, and these have under {_DWARFED_SHARE:.0%} of the "
        f"largest, so their terms may be missed: {listing(small)}. Explain each alone with "
        "`target`."
    ]
