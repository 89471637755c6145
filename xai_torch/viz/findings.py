"""What a page, a TensorBoard run or a JSON file shows: the results, and the facts around them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from xai_torch.abductive.contrast import Contrast
from xai_torch.abductive.result import Reasons, coverage_wording
from xai_torch.anova.screening import Screening, strongest_terms
from xai_torch.calibration.reliability import Reliability
from xai_torch.calibration.results import CalibratedExplanation, estimate
from xai_torch.data.feature_box import differs
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.data.terms import NamedTerm
from xai_torch.errors import printable, printable_lines
from xai_torch.models.outputs import Outputs
from xai_torch.rules.ties import Tie
from xai_torch.shapley.interactions import Interactions
from xai_torch.shapley.result import Attribution, Comparison
from xai_torch.viz.aggregates import Cohorts, Domain, Effects, Provenance, Quality, Switches, WhatIf
from xai_torch.wording import aligned, counted, number, plus_minus, table, term_name

if TYPE_CHECKING:
    from xai_torch.models.text import Words
    from xai_torch.nim.surrogate import Surrogate

# So many rows stand in a page in full. Its script unpacks the others, which else are brief.
PLAIN_ROWS = 50
_PRINTED_GROUPS_LENGTH, _PRINTED_PAIRS = 400, 3
# A pair below this share of the largest effect is the model's rounding.
_ROUNDING = 1e-4
PART_NAMES = {
    "screening": "Screening",
    "surrogate": "Surrogate",
    "reasons": "Sufficient reasons",
    "shapley": "Shapley values",
    "calibrated": "Calibration",
}
# Each local result, and the part that it belongs to.
LOCAL_PARTS = {
    "reasons": "reasons",
    "widened": "reasons",
    "contrast": "reasons",
    "shapley": "shapley",
    "comparison": "shapley",
    "interactions": "shapley",
    "calibrated": "calibrated",
}


def noun_of(schema: Schema) -> str:
    """What one input is called."""
    return "row" if schema.axes is None else schema.axes.noun


def part_of(schema: Schema) -> str:
    """What one of its players is called."""
    return {"row": "feature", "image": "region", "sequence": "piece"}[noun_of(schema)]


class WithheldContrast(Contrast):
    """One in which a changed player keeps the row's own values, if its new ones are another row's.

    It is then written as "other values in" that player.
    """

    def option(self, number: int) -> Self:
        """Give its only option, whose mask cannot be read from its values.

        Args:
            number: 0.

        Returns:
            The contrast itself.
        """
        return self


def withheld_players(row: Contrast) -> Tensor:
    """`[players]` those that one row's contrast changes without giving their new values."""
    return row.mask & ~row.players.any(differs(row.witnesses, row.rows))


def is_withheld(row: Contrast) -> bool:
    return isinstance(row, WithheldContrast) and bool(withheld_players(row).any())


class Pair(NamedTuple):
    """Two players' whole interaction index. `is_sure` unless it could be an error of sampling."""

    players: tuple[int, int]
    value: float
    stderr: float
    is_sure: bool


def leading_pairs(row: Interactions, most: int) -> list[Pair]:
    """The largest of one row, those beyond their error first."""
    first, second = np.triu_indices(len(row.players), 1)
    values, errors = (2 * part.cpu().numpy()[first, second] for part in (row.values, row.stderr))
    sizes = np.abs(values)
    is_seen = sizes > _ROUNDING * float(row.values.abs().max())
    # The largest of this many errors alone lies about so many standard errors out.
    is_sure = is_seen & (sizes > errors * max(2, math.sqrt(2 * math.log(max(len(values), 1)))))
    return [
        Pair((int(first[k]), int(second[k])), float(values[k]), float(errors[k]), bool(is_sure[k]))
        for k in np.lexsort((-sizes, ~is_sure))[:most]
        if is_seen[k]
    ]


def _on_pairs(row: Interactions) -> str:
    pairs = [pair for pair in leading_pairs(row, _PRINTED_PAIRS) if pair.is_sure]
    if not pairs:
        return "No pair interacts by more than its error."
    names, largest = row.feature_names, abs(pairs[0].value)
    cells = [
        (
            term_name(tuple(names[j] for j in pair.players)),
            aligned(pair.value, largest, signed=True),
            plus_minus(aligned(pair.stderr, largest)),
        )
        for pair in pairs
    ]
    return f"What the strongest pairs add beyond their two parts:\n{table(cells)}"


@dataclass(frozen=True)
class Check:
    """Something that was tested for this report, and whether it held.

    Attributes:
        doubt: What a failure means, for a reader outside the field.
    """

    passed: bool
    finding: str
    doubt: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class RowFindings:
    """One explained row.

    Attributes:
        name: The row's id, or else its index label or number.
        decision: The predicted label; None for a regressor.
        class_slot: A template that names it.
        prediction: The model's own value of `quantity`.
        reasons, widened, contrast, shapley, comparison, calibrated: The row's results, or None.
        caution: Why the row's result may not be trusted, such as an unknown level.
        interactions: The signed interactions of an image's or a sequence's players, or None.
        image: The picture behind a row of concepts, or None.
        number: Its index label or number, if it is named by an id; else None.
        cohorts: Its cohort in each column that results are broken down by.
    """

    name: Any
    row: Tensor
    decision: Any
    class_slot: str
    quantity: str
    prediction: float
    remark: str
    reasons: Reasons | None
    widened: Reasons | None
    contrast: Contrast | None
    shapley: Attribution | None
    comparison: Comparison | None
    calibrated: CalibratedExplanation | None
    caution: str = ""
    interactions: Interactions | None = None
    image: Any = None
    number: Any = None
    cohorts: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        """The decision or the prediction, in words."""
        if self.decision is None:
            name = self.quantity.removeprefix("the ").capitalize()
            return f"{name}: {number(self.prediction, 4)}"
        return f"Decision: {printable(self.class_slot.format(self.decision))}"

    @property
    def raw_score(self) -> str:
        """What the Shapley values add up to, if not `quantity`: `the log-odds of good is 1.66`."""
        if self.shapley is None:
            return ""
        quantity = self.shapley.quantity.format(self.shapley.target)
        if quantity == self.quantity:
            return ""
        return f"{quantity} is {number(float(self.shapley.predictions))}"

    @property
    def calibrated_quantity(self) -> str:
        """What was calibrated, if not `quantity`: a probability, where the model gives margins."""
        if self.calibrated is None or self.decision is None:
            return ""
        quantity = self.calibrated.quantity.format(self.calibrated.target)
        return "" if quantity == self.quantity else quantity

    @property
    def headline(self) -> str:
        """The verdict, with the model's own and the calibrated number."""
        calibrated = ""
        if self.calibrated is not None:
            parts = "calibrated", self.calibrated_quantity, estimate(self.calibrated)
            calibrated = " ".join(filter(None, parts))
        if self.decision is None:
            return ", ".join(filter(None, [self.verdict, calibrated]))
        model = f"Model {self.quantity} {self.prediction:.3f}"
        if not self.quantity.startswith("P("):
            model = f"For the model, {self.quantity} is {number(self.prediction)}"
        if self.raw_score:
            model += f" ({self.raw_score})"
        return printable(", ".join(filter(None, [f"{self.verdict}.  {model}", calibrated])))

    def __repr__(self) -> str:
        shown = self.widened or self.reasons, self.contrast, self.shapley, self.comparison
        parts = [part._describe() for part in shown if part is not None]
        if self.interactions is not None:
            parts.append(_on_pairs(self.interactions))
        if self.shapley is None and self.calibrated is not None:
            parts.append(self.calibrated._describe())
        caution = self.caution and f"Caution: {self.caution}"
        return printable_lines(
            "\n".join(filter(None, [self.headline, caution, *parts, self.remark]))
        )


@dataclass(frozen=True, eq=False)
class TieFindings:
    """The relations between columns that the data keeps.

    Attributes:
        broken: For each part, the share of its masked inputs that break each tie, and last any.
        players: Groups to pass as `players=`, for columns that cannot be told apart.
    """

    ties: list[Tie] = field(default_factory=list)
    broken: dict[str, list[float]] = field(default_factory=dict)
    players: dict[str, list[str]] = field(default_factory=dict)

    def records(self, schema: Schema) -> list[dict[str, Any]]:
        return [
            {
                "tie": tie.text,
                "kind": tie.kind,
                "columns": [schema.names[j] for j in tie.features],
                "exceptions": tie.exceptions,
                **{part: shares[k] for part, shares in self.broken.items()},
            }
            for k, tie in enumerate(self.ties)
        ]

    def lines(self, most: int | None = None) -> list[str]:
        """In words, with the strongest `most` ties."""
        lines = []
        if self.ties:
            lines += ["Ties between the columns:"]
            lines += [f"  {tie.text}" for tie in self.ties[:most]]
        if len(self.ties[:most]) < len(self.ties):
            lines.append(f"  ... and {len(self.ties) - len(self.ties[:most])} more")
        if self.broken:
            shares = (
                f"{PART_NAMES[part]} {share_text(shares[-1])}"
                for part, shares in self.broken.items()
            )
            lines.append(f"Masked inputs that broke a tie: {', '.join(shares)}.")
        if self.players:
            groups = f"players={self.players!r}"
            if most is not None and len(groups) > _PRINTED_GROUPS_LENGTH:
                groups = f"{counted(len(self.players), 'group')}, which results.json lists."
            lines.append(f"To keep together what cannot be told apart: {groups}")
        return lines


def share_text(share: float) -> str:
    """Only none at all is 0%, and only all is 100%."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


@dataclass(frozen=True, eq=False)
class Findings:
    """A whole report.

    Attributes:
        facts: What was explained, as headings and sentences.
        model: The same about the model, for programs.
        local_parts: Those of `LOCAL_PARTS` that the rows have.
        assumptions: Sentences under the name of the part that they qualify.
        skipped: Why each absent part is absent.
        words: Those of the one text, if that is what was explained.
        outputs: What the model's outputs mean.
        domains: For a table, what may be shown of each feature's values.
        switches: What-if answers for the first rows, if those are texts, images or sequences.
        split: The sizes of the parts that a file was split into. The first served as the data.
        unchecked: A sentence on a usual check that was left out.
        id_column: The name of the column that names the rows.
    """

    title: str
    facts: dict[str, str]
    model: dict[str, Any]
    schema: Schema
    players: Partition
    n_rows: int
    rules: list[str]
    screening: Screening | None
    surrogate: "Surrogate | None"
    reliability: Reliability | None
    rows: list[RowFindings]
    local_parts: list[str]
    checks: list[Check]
    assumptions: dict[str, list[str]]
    skipped: dict[str, str]
    words: "Words | None" = None
    has_baseline: bool = False
    ties: TieFindings = field(default_factory=TieFindings)
    outputs: Outputs = field(kw_only=True)
    provenance: Provenance = field(kw_only=True)
    quality: Quality | None = None
    effects: Effects | None = None
    cohorts: list[Cohorts] = field(default_factory=list)
    domains: list[Domain] = field(default_factory=list)
    what_if: WhatIf | None = None
    switches: list[Switches] = field(default_factory=list)
    split: dict[str, int] = field(default_factory=dict)
    unchecked: str = ""
    id_column: str | None = None

    def of_the_part(self, text: str) -> str:
        """`text` with "the data" called what it is, where that is only a part of a file."""
        return of_the_part(self.split, text)

    def described(self, row: RowFindings) -> str:
        """One row in words. Its values are the user's, and stay as they are."""
        if row.widened is None or row.widened.coverage is None:
            return str(row)
        coverage = coverage_wording(row.widened)
        return str(row).replace(coverage, self.of_the_part(coverage))


def of_the_part(split: Mapping[str, int], text: str) -> str:
    """Likewise, given the sizes of the parts."""
    if not split:
        return text
    name = next(iter(split))
    text = re.sub(r"the data's ([\d,]+) (rows?)", rf"the \1 {name} \2", text)
    text = re.sub(r"(rows?) of the data\b(?!')", rf"{name} \1", text)
    text = re.sub(r"% of the data\b(?!')", f"% of the {split[name]:,} {name} rows", text)
    return re.sub(r"\b([Tt]he) data\b", rf"\1 {name} data", text)


def term_shares(findings: Findings) -> dict[NamedTerm, float]:
    """Each term's share of the variance, largest first: the one number that a report gives it.

    A screened score also counts the larger terms that hold the term, so it only serves where there
    is no surrogate.
    """
    if findings.surrogate is not None:
        return findings.surrogate.importance()
    if findings.screening is None:
        return {}
    lines = strongest_terms(findings.screening, len(findings.screening.terms))
    return {term: score for term, score, _ in lines}


def overview(findings: Findings) -> list[str]:
    """What the model does overall, in a few sentences."""
    nim, screening = findings.surrogate, findings.screening
    shares = {} if nim is None else nim.importance()
    sentences = []
    if any(shares.values()):
        first, *next_two = list(shares)[:3]
        named = [first, *(term for term in next_two if round(shares[term], 2) > 0)]
        leaders = ", ".join(f"{term_name(term)} ({shares[term]:.1%})" for term in named)
        alone = sum(share for term, share in shares.items() if len(term) == 1)
        together = max(sum(shares.values()) - alone, 0)
        singles = "features" if findings.players.is_identity else "features and groups"
        singles = singles if findings.schema.axes is None else f"{part_of(findings.schema)}s"
        sentences += [
            "In a surrogate, a readable imitation of the model, the terms that matter most are "
            f"{leaders}.",
            f"Its single {singles} carry {alone:.0%} of the model's variance, and its interactions "
            f"{together:.0%}.",
        ]
    if screening is not None:
        sentences.append(_on_screening(screening, term_shares(findings)))
    if nim is not None and nim.fidelity is not None:
        sentences.append(
            f"The surrogate matches the model with R² {nim.fidelity:.3f} on held-out rows."
        )
    return sentences


def _on_screening(screening: Screening, shares: dict[NamedTerm, float]) -> str:
    if not screening.terms:
        return "No feature changed the model's output enough to be kept."
    kept = set(screening.terms)
    pairs = [term for term in shares if len(term) > 1 and term in kept]
    whole = "the mean squared effect" if screening.anchored else "the model's variance"
    if not pairs:
        return f"No interaction reached {100 * screening.threshold:.2g}% of {whole}."
    name, share = term_name(pairs[0]), shares[pairs[0]]
    return (
        f"Screening kept {counted(len(pairs), 'interaction')}; the strongest is {name} "
        f"({share:.1%} of {whole})."
    )
