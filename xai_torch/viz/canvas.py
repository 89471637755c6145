"""Figures in one style and their plain charts, without pyplot, which has global state."""

import io
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.viz.dots import INK, LOWERS, NEUTRAL, RAISES
from xai_torch.viz.fonts import settle_texts
from xai_torch.wording import aligned, counted

BARS, OVERALL_BARS = 8, 12
_WIDTH, PICTURE_WIDTH, _MARGIN = 4.3, 3.0, 0.1
_GROUP_VALUES = re.compile(r" \([^()]* = [^()]*\)")
_STYLE: Any = {
    # Column names such as $x^2$ are text, not formulas.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b949e",
    "svg.fonttype": "none",
}


@dataclass(frozen=True)
class Chart:
    """How to draw one plot on given axes, and its height in inches.

    Attributes:
        headroom: How much of that height lies above the axes.
        starts_line: In a figure, it is the first of a line, which then runs to the next such.
        picture: The height of the image that it shows, if it shows one.
    """

    title: str
    draw: Callable[[Axes], None]
    height: float = 3.1
    headroom: float = 0.0
    starts_line: bool = False
    picture: float = 0.0


class NotebookFigure(Figure):
    """Shows itself in a notebook, where a plain one needs pyplot's backend to have been loaded."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        with styled():
            self.savefig(picture, format="png")
        return picture.getvalue()


def wrapped(text: str, width: int, lines: int = 3) -> str:
    # A control character stands in for the spaces around "=", so that no line breaks there.
    text = re.sub(r"[\x00-\x1f]", " ", text)
    if len(text) > 2 * width or "(" in text:
        text = text.replace(" = ", "\0=\0")
    # Chinese, Japanese and Korean letters take the room of two.
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    width = round(width / (1 + wide / len(text))) if wide else width
    parts = textwrap.wrap(text, width, break_on_hyphens=False)
    return "\n".join(parts[:lines]).replace("\0", " ") + ("…" if len(parts) > lines else "")


def figure_of(charts: Sequence[Chart], titled: bool = True) -> Figure:
    """The charts in a grid of up to three columns, unless they say where lines start."""
    starts = [number for number, chart in enumerate(charts) if chart.starts_line]
    starts = sorted({0, *(starts or range(0, len(charts), 2 if len(charts) == 4 else 3))})
    rows = [charts[start:stop] for start, stop in pairwise([*starts, len(charts)])]
    columns = max(map(len, rows))
    tops = [max(_title_height(chart, titled) for chart in row) for row in rows]
    heights = [
        max(
            chart.height + (top if chart.picture else _title_height(chart, titled)) for chart in row
        )
        for row, top in zip(rows, tops, strict=True)
    ]
    layout: Any = None if all(chart.picture for chart in charts) else "constrained"
    with styled():
        figure = NotebookFigure((_WIDTH * columns, sum(heights)), layout=layout)
        FigureCanvasAgg(figure)
        grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        places = [(i, j) for i, row in enumerate(rows) for j in range(len(row))]
        for (i, j), chart in zip(places, charts, strict=True):
            # A subfigure each, so that one chart's long labels do not squeeze its neighbours.
            panel = figure.add_subfigure(grid[i, j]) if len(charts) > 1 else figure
            if chart.picture:
                # Pictures have one size and top edge, whatever stands around each.
                size, top = chart.picture / heights[i], 1 - (tops[i] + _MARGIN) / heights[i]
                frame = (2 * _MARGIN / _WIDTH, top - size, PICTURE_WIDTH / _WIDTH, size)
                chart.draw(panel.add_axes(frame))
            else:
                chart.draw(panel.add_subplot())
            if titled:
                panel.suptitle(_title(chart), fontsize=10.5)
        settle_texts(figure)
    return figure


def draw_into(places: Sequence[Axes], charts: Sequence[Chart]) -> Figure:
    """Each chart in axes of the user's."""
    with styled():
        for axes, chart in zip(places, charts, strict=False):
            others = set(axes.figure.axes) - {axes}
            chart.draw(axes)
            axes.set_title(_title(chart), pad=6 + 72 * chart.headroom)
            # A colour bar may have come with it.
            for drawn in set(axes.figure.axes) - others:
                settle_texts(drawn)
    return places[0].figure.figure


def _title(chart: Chart) -> str:
    return wrapped(chart.title, 48, 8)


def _title_height(chart: Chart, titled: bool) -> float:
    """Each line of a title gets room, or it would squeeze the chart until its labels touch."""
    return 0.35 + 0.18 * _title(chart).count("\n") if titled else 0


def title_figure(chart: Chart) -> Figure:
    """The title alone, to stand above a figure without one."""
    with styled():
        figure = Figure((_WIDTH, _title_height(chart, titled=True)))
        figure.suptitle(_title(chart), y=0.5, va="center", fontsize=10.5)
        settle_texts(figure)
    return figure


def pixels_of(*charts: Chart) -> NDArray[np.uint8]:
    """The charts in one picture, `[height, width, 3]`."""
    return rasterised(figure_of(charts))


def rasterised(figure: Figure) -> NDArray[np.uint8]:
    with styled():
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # type: ignore[no-untyped-call]
        return np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]


@contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # Where the system has no font for a name, a browser may still have one.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def tick_text(value: float, _: int | None = None) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value + 0.0:.6g}"


def draw_colour_bar(axes: Axes, cells: Any, label: str, extend: str = "neither") -> None:
    """Beside the axes and as tall as they are, whatever their aspect."""
    scale = axes.figure.colorbar(cells, cax=axes.inset_axes((1.03, 0, 0.04, 1)), extend=extend)
    scale.locator = MaxNLocator(4, symmetric=cells.norm.vmin < 0)
    scale.formatter = FuncFormatter(tick_text)
    scale.ax.tick_params(labelsize=8)
    scale.set_label(wrapped(label, 32), fontsize=8.5)
    scale.outline.set_visible(False)


def draw_legend(
    axes: Axes, title: str, names: Sequence[str], colours: Sequence[str], marker: str = "o"
) -> None:
    """Above the axes, where it hides nothing. It needs the `legend_height`."""
    marks = [Line2D([], [], color=colour, marker=marker, linewidth=0) for colour in colours]
    legend = axes.legend(
        marks,
        # matplotlib would leave out a name that starts with an underscore.
        ["name"] * len(names),
        title=wrapped(title, 46, 1),
        title_fontsize=8.5,
        fontsize=8.5,
        ncols=_legend_columns(names),
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
        handletextpad=0.1,
        columnspacing=0.6,
        labelspacing=0.3,
        frameon=False,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(wrapped(name, 46, 1))


def _legend_columns(names: Sequence[str]) -> int:
    return max(1, 50 // (max(map(len, names)) + 5))


def legend_height(names: Sequence[str], has_title: bool = True) -> float:
    """In inches."""
    return 0.08 + 0.165 * (-(-len(names) // _legend_columns(names)) + has_title)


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
    """A line for each name, at the heights 0, 1, 2 from the top, with its text at the right."""
    labels = [_line_label(name) for name in names]
    row_height = 0.1 + 0.16 * max([least_lines, *(label.count("\n") + 1 for label in labels)])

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
        axes.set_yticks(range(len(labels)), labels, fontsize=9, linespacing=1.25)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda x, _: f"{x * 100:g}%" if percent else tick_text(x))
        )
        axes.set_xlabel(wrapped(axis_label, 32))

    return Chart(title, draw, 0.9 + row_height * max(len(labels), 2))


def _line_label(name: str) -> str:
    label = wrapped(name, 27)
    # Rather than cut off a term's second player, leave out the values of a group's columns.
    return wrapped(_GROUP_VALUES.sub("", name), 27) if label.endswith("…") else label


def draw_ranges(axes: Axes, places: Iterable[float], ranges: Sequence[tuple[float, float]]) -> None:
    for place, (low, high) in zip(places, ranges, strict=True):
        if np.isfinite([low, high]).all() and low < high:
            axes.plot(
                [low, high], [place, place], color=INK, linewidth=0.9, marker="|", markersize=4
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
