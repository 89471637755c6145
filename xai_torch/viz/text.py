"""Charts of an explained text and of a corpus."""

import re
import unicodedata

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from xai_torch.anova.corpus import CorpusScreening, WordSurrogate, leaders
from xai_torch.anova.screening import Screening
from xai_torch.viz.canvas import BARS, INK, LOWERS, OVERALL_BARS, RAISES, Chart, bar_chart, wrapped
from xai_torch.viz.findings import Findings
from xai_torch.viz.highlights import Piece, parts_of, pieces, strongest_pairs
from xai_torch.wording import term_name

_LINE, _MOST_LINES, _FONT_SIZE = 46, 80, 10


def colour_of(piece: Piece) -> tuple[float, float, float, float]:
    return to_rgba(RAISES if piece.heat > 0 else LOWERS, 0.62 * abs(piece.heat))


def _laid_out(findings: Findings) -> list[tuple[Piece, str, int, int, int]]:
    """(piece, text, line, column, width) of each run of characters, wrapped like a paragraph."""
    placed = []
    line = column = 0
    for piece in pieces(findings):
        for part in re.findall(rf"\s+|\S{{1,{_LINE}}}", piece.text):
            if part.isspace():
                column += 1
                continue
            width = sum(2 if unicodedata.east_asian_width(sign) in "WF" else 1 for sign in part)
            if column + width > _LINE:
                line, column = line + 1, 0
            placed.append((piece, wrapped(part, _LINE), line, column, width))
            column += width
    return placed


def highlight_chart(findings: Findings) -> Chart:
    whole = _laid_out(findings)
    placed = [run for run in whole if run[2] < _MOST_LINES]
    lines = placed[-1][2] + 1

    def draw(axes: Axes) -> None:
        for piece, text, line, column, width in placed:
            axes.barh(line, width, 0.8, column, color=colour_of(piece), linewidth=0)
            font = {
                "color": "#8b949e" if piece.is_unread else INK,
                "weight": "bold" if piece.suffices else "normal",
                "family": "monospace",
                "size": _FONT_SIZE,
            }
            axes.text(
                column + width / 2, line, text, font, ha="center", va="center", in_layout=False
            )
            if piece.suffices:
                ends, height = [column, column + width], [line + 0.4] * 2
                axes.plot(ends, height, color=INK, linewidth=1.4, solid_capstyle="butt")
        # As many inches a line as the chart's height allows for, however tall its neighbours are.
        axes.set(xlim=(-1, _LINE + 1), ylim=(lines - 0.4, -0.6), aspect=2.7, anchor="N")
        axes.set_axis_off()

    shapley, reasons = parts_of(findings)
    title = f"Red raises {shapley.quantity.format(shapley.target)}, blue lowers it."
    if reasons.mask.any():
        title += " Underlined words suffice."
    if any(piece.is_unread for piece, *_ in placed):
        title += " Grey went unread."
    if len(placed) < len(whole):
        title += " The start of a long text."
    return Chart(title, draw, 0.5 + 0.24 * lines)


def pairs_chart(screening: Screening) -> Chart:
    lines = strongest_pairs(screening, BARS)
    names = [f"{name} ({score:.1%})" for name, score, _, _ in lines]
    title = "Strongest pairs, with their share of the variance"
    label = f"Added to {screening.quantity}, beyond the two alone"
    return bar_chart(title, label, names, [mean for *_, mean in lines], signed=True)


def corpus_charts(screening: CorpusScreening) -> list[Chart]:
    charts = []
    for order, kind, beyond in ((1, "words", ""), (2, "pairs", ", beyond the two alone")):
        lines = leaders(screening, order, OVERALL_BARS)
        names = [f"{name}, in {support:,}" for name, _, support in lines]
        title = f"Strongest {kind}, and in how many sentences"
        label = f"Added to {screening.quantity}{beyond}"
        charts.append(bar_chart(title, label, names, [mean for _, mean, _ in lines], signed=True))
    return charts


def surrogate_chart(surrogate: WordSurrogate) -> Chart:
    lines = surrogate.to_frame().head(2 * BARS)
    names = list(map(term_name, lines["term"]))
    if len(surrogate.classes) == 2:
        label = f"Weight in the log-odds of {surrogate.classes[1]}"
    else:
        label = "Weight in the logit of its class"
        names = [f"{name} ({target})" for name, target in zip(names, lines["target"], strict=True)]
    title = "The logistic surrogate's largest weights"
    if surrogate.fidelity is not None:
        title += f" (fidelity {surrogate.fidelity:.0%})"
    return bar_chart(title, label, names, lines["weight"].tolist(), signed=True)
