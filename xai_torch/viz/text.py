"""Charts of an explained text and of a corpus."""

import re
import unicodedata

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from xai_torch.anova.corpus import CorpusScreening, leaders
from xai_torch.anova.screening import Screening
from xai_torch.anova.word_surrogate import WordSurrogate
from xai_torch.viz.bars import BARS, OVERALL_BARS, bar_chart
from xai_torch.viz.canvas import INK, LOWERS, RAISES, Chart, wrapped
from xai_torch.viz.findings import Findings
from xai_torch.viz.highlights import Piece, parts_of, pieces, strongest_pairs
from xai_torch.wording import term_name

_LINE, _MOST_LINES, _FONT_SIZE = 46, 80, 10


def colour_of(piece: Piece) -> tuple[float, float, float, float]:
    return to_rgba(RAISES if piece.heat > 0 else LOWERS, 0.62 * abs(piece.heat))


def highlight_chart(findings: Findings) -> Chart:
    placed, line, column = [], 0, 0
    for piece in pieces(findings):
        for part in re.findall(rf"\s+|\S{{1,{_LINE}}}", piece.text):
            width = (
                1
                if part.isspace()
                else sum(1 + (unicodedata.east_asian_width(own) in "WF") for own in part)
            )
            line, column = (
                (line + 1, 0) if column + width > _LINE and not part.isspace() else (line, column)
            )
            placed += [(piece, wrapped(part, _LINE), line, column, width)] * (
                not part.isspace() and line < _MOST_LINES
            )
            column += width
    lines = min(line + 1, _MOST_LINES)

    def draw(axes: Axes) -> None:
        for piece, text, line, column, width in placed:
            axes.barh(line, width, 0.8, column, color=colour_of(piece), linewidth=0)
            style = {
                "color": "#8b949e" if piece.is_unread else INK,
                "weight": "bold" if piece.suffices else "normal",
            }
            axes.text(
                column + width / 2,
                line,
                text,
                style,
                ha="center",
                va="center",
                family="monospace",
                size=_FONT_SIZE,
                in_layout=False,
            )
            if piece.suffices:
                axes.plot(
                    [column, column + width],
                    [line + 0.4] * 2,
                    color=INK,
                    linewidth=1.4,
                    solid_capstyle="butt",
                )
        # As many inches a line as the chart's height allows for, however tall its neighbours are.
        axes.set(xlim=(-1, _LINE + 1), ylim=(lines - 0.4, -0.6), aspect=2.7, anchor="N")
        axes.set_axis_off()

    shapley, reasons = parts_of(findings)
    legend = " Underlined words suffice." * bool(reasons.mask.any()) + " Grey went unread." * any(
        own[0].is_unread for own in placed
    )
    rest = " The start of a long text." * (line >= _MOST_LINES)
    title = f"Red raises {shapley.quantity.format(shapley.target)}, blue lowers it.{legend}{rest}"
    return Chart(title, draw, 0.5 + 0.24 * lines)


def pairs_chart(screening: Screening) -> Chart:
    lines = strongest_pairs(screening, BARS)
    names = [f"{name} ({score:.1%})" for name, score, _, _ in lines]
    title, label = (
        "Strongest pairs, with their share of the variance",
        f"Added to {screening.quantity}, beyond the two alone",
    )
    return bar_chart(title, label, names, [line[3] for line in lines], signed=True)


def corpus_charts(screening: CorpusScreening) -> list[Chart]:
    charts = []
    for order, kind in enumerate(("words", "pairs"), 1):
        lines = leaders(screening, order, OVERALL_BARS)
        names, means = (
            [f"{name}, in {support.split()[0]}" for name, _, support in lines],
            [line[1] for line in lines],
        )
        title = f"Strongest {kind}, and in how many sentences"
        charts.append(
            bar_chart(
                title,
                f"Added to {screening.quantity}{', beyond the two alone' * (order > 1)}",
                names,
                means,
                signed=True,
            )
        )
    return charts


def surrogate_chart(surrogate: WordSurrogate) -> Chart:
    lines, is_binary = surrogate.to_frame().head(2 * BARS), len(surrogate.classes) == 2
    names = [
        term_name(term) + f" ({target})" * (not is_binary)
        for term, target in zip(lines["term"], lines["target"], strict=True)
    ]
    label = (
        f"Weight in the log-odds of {surrogate.classes[1]}"
        if is_binary
        else "Weight in the logit of its class"
    )
    fidelity = "" if surrogate.fidelity is None else f" (fidelity {surrogate.fidelity:.0%})"
    return bar_chart(
        f"The logistic copy's largest weights{fidelity}",
        label,
        names,
        lines["weight"].tolist(),
        signed=True,
    )
