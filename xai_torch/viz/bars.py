"""Charts with a line for each feature or term."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from torch import Tensor

from xai_torch.anova.screening import Screening, score_name, strongest
from xai_torch.nim.result import TermContributions, largest_terms
from xai_torch.viz.canvas import INK, LOWERS, NEUTRAL, RAISES, Chart, wrapped
from xai_torch.wording import aligned, counted, term_name

BARS = 8
OVERALL_BARS = 12


def tick_text(value: float, _: int | None = None) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value + 0.0:.6g}"


def bar_chart(
    title: str,
    axis_label: str,
    names: Sequence[str],
    values: Sequence[float],
    ranges: Sequence[tuple[float, float]] = (),
    *,
    signed: bool = False,
    percent: bool = False,
) -> Chart:
    """Horizontal bars, with each value written beside them."""

    def draw(axes: Axes) -> None:
        colours = [(RAISES if value > 0 else LOWERS) if signed else NEUTRAL for value in values]
        axes.barh(np.arange(len(names)), values, 0.66, color=colours)
        draw_ranges(axes, range(len(ranges)), ranges)
        axes.axvline(0, color=INK, linewidth=0.7)

    largest = max(map(abs, values), default=0)
    texts = [
        f"{value:.1%}" if percent else aligned(value, largest, signed=signed) for value in values
    ]
    return lined_chart(title, axis_label, names, texts, draw, percent)


def lined_chart(
    title: str,
    axis_label: str,
    names: Sequence[str],
    texts: Sequence[str],
    draw_marks: Callable[[Axes], None],
    percent: bool = False,
    least_lines: int = 1,
) -> Chart:
    """A line for each name from the top down, at heights 0, 1, 2, with its text in a column at the right."""
    labels = [wrapped(name, 27) for name in names]
    row_height = 0.13 + 0.13 * max([least_lines, *(label.count("\n") + 1 for label in labels)])

    def draw(axes: Axes) -> None:
        if not labels:
            axes.text(0.5, 0.5, "Nothing to show", ha="center", va="center")
            axes.set_axis_off()
            return
        draw_marks(axes)
        for place, text in enumerate(texts):
            axes.text(
                1.03, place, text, transform=axes.get_yaxis_transform(), va="center", fontsize=9
            )
        axes.set_yticks(range(len(labels)), labels, fontsize=9, linespacing=1.0)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda x, _: f"{x * 100:g}%" if percent else tick_text(x))
        )
        axes.set_xlabel(wrapped(axis_label, 32))

    return Chart(title, draw, 0.9 + row_height * max(len(labels), 2))


def draw_ranges(axes: Axes, places: Iterable[float], ranges: Sequence[tuple[float, float]]) -> None:
    for place, (low, high) in zip(places, ranges, strict=True):
        if np.isfinite([low, high]).all() and low < high:
            axes.plot(
                [low, high], [place, place], color=INK, linewidth=0.9, marker="|", markersize=4
            )


def screening_chart(screening: Screening, least_order: int = 1) -> Chart:
    lines = strongest(screening, OVERALL_BARS, least_order)
    return bar_chart(
        f"Strongest {'interactions' if least_order > 1 else 'terms'} in {screening.quantity}",
        score_name(screening),
        [name for name, _, _ in lines],
        [score for _, score, _ in lines],
        [(max(score - error, 0), score + error) for _, score, error in lines],
        percent=screening.estimator == "secant",
    )


def terms_chart(result: TermContributions) -> Chart:
    if len(result) != 1:
        return mean_size_chart("term", [term_name(term) for term in result.terms], result.values)
    row = result[0]
    lines, quantity = largest_terms(row, BARS), row.quantity.format(row.target)
    names, values = [line[0] for line in lines], [line[1] for line in lines]
    return bar_chart(
        f"The copy's terms for {quantity}", f"Change in {quantity}", names, values, signed=True
    )


def mean_size_chart(noun: str, names: Sequence[str], values: Tensor) -> Chart:
    label = f"Mean size of the {noun}"
    return column_means(f"{label}, over {counted(len(values), 'row')}", label, names, values.abs())


def column_means(
    title: str, label: str, names: Sequence[str], values: Tensor, percent: bool = False
) -> Chart:
    sizes = values.double().mean(0).tolist() if len(values) else []
    order = sorted(range(len(sizes)), key=lambda j: -sizes[j])[:OVERALL_BARS]
    return bar_chart(
        title, label, [names[j] for j in order], [sizes[j] for j in order], percent=percent
    )
