"""Charts of an explained text and of a corpus."""

import re
import unicodedata

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba

from xai_torch.anova.corpus import CorpusScreening, leaders
from xai_torch.anova.screening import Screening
from xai_torch.anova.word_surrogate import WordSurrogate
from xai_torch.errors import printable
from xai_torch.shapley.tokens import TokenAttribution
from xai_torch.viz.canvas import BARS, OVERALL_BARS, Chart, bar_chart, wrapped
from xai_torch.viz.dots import INK, LOWERS, RAISES
from xai_torch.viz.findings import Findings
from xai_torch.viz.highlights import (
    Piece,
    ResponseFindings,
    parts_of,
    pieces,
    shortened,
    strongest_pairs,
    unit_of,
)
from xai_torch.viz.shapley import bars
from xai_torch.wording import plus_minus, term_name

_LINE, _MOST_LINES, _FONT_SIZE = 46, 80, 10
_MOST_TOKENS, _MOST_PLAYERS, _LABEL = 24, 30, 26


def colour_of(piece: Piece) -> tuple[float, float, float, float]:
    return to_rgba(RAISES if piece.heat > 0 else LOWERS, 0.62 * abs(piece.heat))


def _laid_out(findings: Findings) -> list[tuple[Piece, str, int, int, int]]:
    """(piece, text, line, column, width) of each run of characters, wrapped like a paragraph."""
    placed = []
    line = column = 0
    for piece in pieces(findings):
        for part in re.findall(rf"\s+|\S{{1,{_LINE}}}", piece.text):
            if "\n" in part and column:
                line, column = line + 1, 0
            elif part.isspace() and column:
                # The spaces inside a sentence are highlighted with it.
                if piece.value is not None and column < _LINE:
                    placed.append((piece, "", line, column, 1))
                column += 1
            if part.isspace():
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

    shapley, _ = parts_of(findings)
    title = f"Red raises {shapley.quantity.format(shapley.target)}, blue lowers it."
    if isinstance(findings, ResponseFindings):
        title = f'Response: "{shortened(printable(findings.response), 100)}". {title}'
    if any(piece.value and not piece.heat for piece, *_ in placed):
        title += " Blank: within two standard errors of 0."
    if any(piece.suffices for piece, *_ in placed):
        title += f" Underlined {unit_of(findings)}s suffice."
    if any(piece.is_unread for piece, *_ in placed):
        title += " Grey went unread."
    if len(placed) < len(whole):
        title += " The start of a long text."
    return Chart(title, draw, 0.5 + 0.24 * lines)


def tokens_chart(result: TokenAttribution) -> Chart:
    """A heat map with a line for each player, and a column for each token of the response."""
    if len(result) == 1:
        return bars(result)
    values = result.values[:_MOST_TOKENS].cpu().numpy().T
    shown = np.sort(np.argsort(-np.abs(values).max(1), kind="stable")[:_MOST_PLAYERS])
    names = [shortened(printable(result.feature_names[j]), _LABEL) for j in shown]
    tokens = [shortened(printable(token.strip(" ") or "␣"), 14) for token in result.tokens]
    largest = float(np.abs(values).max(initial=0)) or 1

    def draw(axes: Axes) -> None:
        colours = LinearSegmentedColormap.from_list("signed", [LOWERS, "white", RAISES])
        cells = axes.pcolormesh(
            values[shown], cmap=colours, vmin=-largest, vmax=largest, edgecolors="#eef0f2", lw=0.3
        )
        places = np.arange(values.shape[1]) + 0.5
        axes.set_xticks(places, tokens[:_MOST_TOKENS], rotation=90, fontsize=8)
        axes.set_yticks(np.arange(len(names)) + 0.5, names, fontsize=8)
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        bar = axes.figure.colorbar(cells, ax=axes, aspect=30, pad=0.03)
        bar.ax.tick_params(labelsize=8)

    title = "What each part of the prompt adds to the log-probability of each response token"
    if len(shown) < len(values):
        title += f". The {len(shown)} strongest of {len(values):,} parts"
    if len(result) > _MOST_TOKENS:
        title += f". The first {_MOST_TOKENS} of {len(result):,} tokens"
    return Chart(title, draw, 1.0 + 0.15 * max(len(names), 8))


def text_charts(findings: Findings) -> dict[str, list[Chart]]:
    """The charts of one text besides its Shapley values, by their heading."""
    assert findings.screening is not None
    charts = {
        "text": [highlight_chart(findings)],
        "interactions": [pairs_chart(findings.screening)],
    }
    if isinstance(findings, ResponseFindings) and len(findings.by_token) > 1:
        charts["tokens"] = [tokens_chart(findings.by_token)]
    return charts


def pairs_chart(screening: Screening) -> Chart:
    lines = strongest_pairs(screening, BARS)
    shares = [f"{score:.1%} {plus_minus(f'{error:.1%}')}".strip() for _, score, error, _ in lines]
    # No line breaks between a share and its error.
    shares = [share.replace(" ", "\N{NO-BREAK SPACE}") for share in shares]
    names = [f"{name} ({share})" for (name, *_), share in zip(lines, shares, strict=True)]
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
