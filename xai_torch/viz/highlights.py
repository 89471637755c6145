"""An explained text in words, and as the pieces that a page or a plot highlights."""

from typing import NamedTuple

from xai_torch.abductive.result import Reasons
from xai_torch.anova.screening import Screening
from xai_torch.anova.sentence import WordScreening
from xai_torch.errors import printable_lines
from xai_torch.shapley.result import Attribution, contributions
from xai_torch.viz.findings import Findings
from xai_torch.wording import aligned, number, table, term_name

_PAIRS, _VALUES, _UNREAD_CHARACTERS = 5, 8, 200


class Piece(NamedTuple):
    """A stretch of the text.

    Attributes:
        value: A word's Shapley value; None between words.
        heat: That value over the largest in size.
    """

    text: str
    value: float | None = None
    heat: float = 0.0
    suffices: bool = False
    is_unread: bool = False


def parts_of(findings: Findings) -> tuple[Attribution, Reasons]:
    (row,) = findings.rows
    assert row.shapley is not None and row.reasons is not None
    return row.shapley, row.reasons


def pieces(findings: Findings) -> list[Piece]:
    """The whole text, but for most of a long part that the model did not read."""
    words = findings.words
    assert words is not None
    (shapley, reasons), text, spans = parts_of(findings), words.text, words.spans
    values, found = shapley.values.tolist(), []
    largest = max(map(abs, values)) or 1
    for j, (start, stop) in enumerate(spans):
        found += [Piece(text[spans[j - 1][1] : start])] * (j > 0)
        found.append(Piece(text[start:stop], values[j], values[j] / largest, bool(reasons.mask[j])))
    before, after = text[: spans[0][0]].lstrip(), text[spans[-1][1] :].rstrip()
    before = "…" * (len(before) > _UNREAD_CHARACTERS) + before[-_UNREAD_CHARACTERS:]
    after = after[:_UNREAD_CHARACTERS] + "…" * (len(after) > _UNREAD_CHARACTERS)
    return [
        piece
        for piece in (Piece(before, is_unread=True), *found, Piece(after, is_unread=True))
        if piece.text
    ]


def strongest_pairs(
    screening: Screening | None, most: int = _PAIRS
) -> list[tuple[str, float, float, float]]:
    """(name, score, standard error, mean difference) of the kept pairs."""
    assert isinstance(screening, WordScreening)
    lines = screening.to_frame().query("kept and order == 2").nlargest(most, "score")
    return list(
        zip(
            map(term_name, lines["term"]),
            lines["score"],
            lines["stderr"],
            lines["mean_difference"],
            strict=True,
        )
    )


def values_heading(shapley: Attribution) -> str:
    ends = (number(float(end)) for end in (shapley.base_values, shapley.predictions))
    return "Contributions to {}, from {} with all words hidden to {}".format(
        shapley.quantity.format(shapley.target), *ends
    )


def summary(findings: Findings) -> str:
    """The sufficient words stand in brackets."""
    shapley, reasons = parts_of(findings)
    marked = "".join(
        f"[{own.text}]" if own.suffices else own.text
        for own in pieces(findings)
        if not own.is_unread
    )
    lines = contributions(shapley, _VALUES)
    largest = max(abs(value) for _, value, _ in lines)
    values = [
        (name, aligned(value, largest, signed=True), f"± {aligned(error, largest)}" * bool(error))
        for name, value, error in lines
    ]
    pairs = [
        (
            name,
            f"{score:.1%}",
            f"{f'± {error:.1%}  ' * bool(error)}adds {number(mean, signed=True)}",
        )
        for name, score, error, mean in strongest_pairs(findings.screening)
    ]
    text = "\n".join(
        [
            marked,
            findings.rows[0].headline,
            reasons._describe(),
            f"{values_heading(shapley)}:",
            table(values),
            "Interactions, with their share of the variance and what the pair adds beyond its two words alone:",
            table(pairs) or "  none",
            *(f"Caution: {check.finding}" for check in findings.checks if not check.passed),
        ]
    )
    return printable_lines(text)
