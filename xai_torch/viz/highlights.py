"""An explained text in words, and as the pieces that a page or a plot highlights."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xai_torch.abductive.result import Reasons, wording
from xai_torch.anova.screening import Screening
from xai_torch.anova.words import WordScreening
from xai_torch.errors import printable, printable_lines
from xai_torch.shapley.result import Attribution, contributions
from xai_torch.shapley.tokens import TokenAttribution
from xai_torch.viz.findings import Findings, RowFindings
from xai_torch.wording import aligned, counted, number, plus_minus, table, term_name

_PAIRS, _VALUES, _UNREAD_CHARACTERS = 5, 8, 200
_TOKENS, _NAME_CHARACTERS = 8, 60


@dataclass(frozen=True, eq=False, repr=False)
class ResponseRow(RowFindings):
    """An explained prompt. Its `prediction` is the response's log-probability."""

    response: str = field(kw_only=True)

    @property
    def verdict(self) -> str:
        return f'Response: "{printable(self.response)}".  Log-probability {number(self.prediction)}'


@dataclass(frozen=True, eq=False)
class ResponseFindings(Findings):
    """The report on a language model's response, which `is_own` if the model would give it."""

    response: str = field(kw_only=True)
    by_token: TokenAttribution = field(kw_only=True)
    is_own: bool = field(kw_only=True)


class Piece(NamedTuple):
    """A stretch of the text.

    Attributes:
        value: A word's Shapley value; None between words.
        heat: That value over the largest in size, or 0 if it is within two standard errors of 0.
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


def unit_of(findings: Findings) -> str:
    assert findings.words is not None
    return findings.words.unit


def shortened(name: str, width: int = _NAME_CHARACTERS) -> str:
    """The start of a long sentence."""
    return name if len(name) <= width else f"{name[: width - 1].rstrip()}…"


def pieces(findings: Findings) -> list[Piece]:
    """The whole text, but for most of a long part that the model did not read."""
    words = findings.words
    assert words is not None
    shapley, reasons = parts_of(findings)
    text, values = words.text, shapley.values.tolist()
    largest = max(map(abs, values)) or 1
    heats = (shapley.values * shapley._is_sure / largest).tolist()
    # That the whole text suffices is no finding, unless all shorter reasons were ruled out.
    reason = reasons.mask & ~(reasons.mask.all() & reasons.out_of_budget)
    marked = {
        (start, stop): Piece(text[start:stop], *marks)
        for (start, stop), *marks in zip(words.spans, values, heats, reason.tolist(), strict=True)
    }
    for start, stop in words.cut:
        unread = text[start:stop]
        if len(unread) > _UNREAD_CHARACTERS:
            half = _UNREAD_CHARACTERS // 2
            unread = f"{unread[:half]} … {unread[-half:]}"
        marked[start, stop] = Piece(unread, is_unread=True)
    found, end = [], len(text) - len(text.lstrip())
    for start, stop in sorted(marked):
        found += [Piece(text[end:start]), marked[start, stop]]
        end = stop
    found.append(Piece(text[end:].rstrip()))
    return [piece for piece in found if piece.text]


def text_recourse(findings: Findings) -> tuple[list[str], str] | None:
    """Of the what-if variants, the fewest hidden words that give another decision, as a contrast.

    None if the model decides nothing.
    """
    (switches,), (row,) = findings.switches, findings.rows
    if switches.decisions is None:
        return None
    options = [
        (len(hidden), -abs(score - row.prediction), place)
        for place, (hidden, score) in enumerate(zip(switches.hidden, switches.scores, strict=True))
        if switches.decisions[place] != switches.decisions[0]
    ]
    if not options:
        tried = counted(switches.combined, f"strongest {unit_of(findings)}")
        return [], f"Hiding any of its {tried} gives no other decision"
    best = min(options)[-1]
    names = [shortened(printable(switches.names[player])) for player in switches.hidden[best]]
    return names, f'Would be "{printable(switches.decisions[best])}" without'


def strongest_pairs(
    screening: Screening | None, most: int = _PAIRS
) -> list[tuple[str, float, float, float]]:
    """(name, score, standard error, mean difference) of the kept pairs."""
    assert isinstance(screening, WordScreening)
    lines = screening.to_frame().query("kept and order == 2").nlargest(most, "score")
    half = _NAME_CHARACTERS // 2
    names = [term_name(tuple(shortened(name, half) for name in term)) for term in lines["term"]]
    return list(zip(names, lines["score"], lines["stderr"], lines["mean_difference"], strict=True))


def highlight_parts(findings: Findings) -> dict[str, Any]:
    """What templates/highlights.html is filled with."""
    values, reasons = parts_of(findings)
    conditions, claim = wording(reasons)
    return {
        "pieces": pieces(findings),
        "unit": unit_of(findings),
        "pairs": strongest_pairs(findings.screening, 3),
        "quantity": values.quantity.format(values.target),
        "conditions": conditions,
        "claim": claim,
    }


def values_heading(findings: Findings) -> str:
    shapley, unit = parts_of(findings)[0], unit_of(findings)
    quantity = shapley.quantity.format(shapley.target)
    start, end = number(float(shapley.base_values)), number(float(shapley.predictions))
    return f"Contributions to {quantity}, from {start} with all {unit}s hidden to {end}"


def summary(findings: Findings) -> str:
    """The sufficient words stand in brackets."""
    shapley, reasons = parts_of(findings)
    read = [piece for piece in pieces(findings) if not piece.is_unread]
    contributed = contributions(shapley, _VALUES)
    largest = max(abs(value) for _, value, _ in contributed)
    values, pairs = [], []
    for name, value, error in contributed:
        remark = plus_minus(aligned(error, largest))
        values.append((shortened(name), aligned(value, largest, signed=True), remark))
    for name, score, error, mean in strongest_pairs(findings.screening):
        remark = plus_minus(f"{error:.1%}")
        pairs.append((name, f"{score:.1%}", f"{remark}  adds {number(mean, signed=True)}".lstrip()))
    lines = [
        "".join(f"[{piece.text}]" if piece.suffices else piece.text for piece in read).strip(),
        findings.rows[0].headline,
        reasons._describe(),
        f"{values_heading(findings)}:",
        table(values),
        "Interactions, with their share of the variance and what the pair adds beyond its two "
        f"{unit_of(findings)}s alone:",
        table(pairs) or "  none",
        *_token_lines(findings),
        *(f"Caution: {check.finding}" for check in findings.checks if not check.passed),
    ]
    return printable_lines("\n".join(lines))


def _token_lines(findings: Findings) -> list[str]:
    """What raises each of the response's first tokens most."""
    if not isinstance(findings, ResponseFindings) or len(findings.by_token) < 2:
        return []
    first = findings.by_token[:_TOKENS]
    values, players = first.values.max(1)
    largest = float(values.abs().max())
    lines = [
        (f'"{token}"', aligned(value, largest, signed=True), shortened(first.feature_names[player]))
        for token, value, player in zip(
            first.tokens, values.tolist(), players.tolist(), strict=True
        )
    ]
    which = "each" if len(first) == len(findings.by_token) else f"each of the first {len(first)}"
    return [f"The {unit_of(findings)} that raises {which} of its tokens most:", table(lines)]
