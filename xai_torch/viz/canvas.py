"""Figures in one style and their plain charts, without pyplot, which has global state."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.errors import InputError
from xai_torch.wording import aligned, counted

RAISES, LOWERS, NEUTRAL, INK = "#c8552d", "#2f6db0", "#5f7f94", "#22272e"
BARS, OVERALL_BARS = 8, 12
_WIDTH = 4.3
_CHANNELS = (1, 3, 4)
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
    """How to draw one plot on given axes, and its height in inches."""

    title: str
    draw: Callable[[Axes], None]
    height: float = 3.1


def wrapped(text: str, width: int, lines: int = 3) -> str:
    # A control character stands in for the spaces around "=", so that no line breaks there.
    text = re.sub(r"[\x00-\x1f]", " ", text)
    if len(text) > 2 * width or "(" in text:
        text = text.replace(" = ", "\0=\0")
    parts = textwrap.wrap(text, width, break_on_hyphens=False)
    return "\n".join(parts[:lines]).replace("\0", " ") + ("…" if len(parts) > lines else "")


def figure_of(charts: Sequence[Chart], titled: bool = True) -> Figure:
    """The charts in a grid of up to three columns."""
    columns = min(len(charts), 2 if len(charts) == 4 else 3)
    rows = [charts[start : start + columns] for start in range(0, len(charts), columns)]
    heights = [max(_height(chart, titled) for chart in row) for row in rows]
    with _styled():
        figure = Figure((_WIDTH * columns, sum(heights)), layout="constrained")
        FigureCanvasAgg(figure)
        grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        for number, chart in enumerate(charts):
            # A subfigure each, so that one chart's long labels do not squeeze its neighbours.
            panel = (
                figure.add_subfigure(grid[divmod(number, columns)]) if len(charts) > 1 else figure
            )
            chart.draw(panel.add_subplot())
            if titled:
                panel.suptitle(_title(chart), fontsize=10.5)
    return figure


def _title(chart: Chart) -> str:
    return wrapped(chart.title, 48, 8)


def _height(chart: Chart, titled: bool) -> float:
    """Each line of a title gets room, or it would squeeze the chart until its labels touch."""
    return chart.height + (0.35 + 0.18 * _title(chart).count("\n") if titled else 0)


def svg_of(chart: Chart, prefix: str) -> str:
    """An `<svg>` element whose ids begin with `prefix`, so that many can share a page."""
    stream = io.StringIO()
    with _styled(), mpl.rc_context({"svg.hashsalt": prefix}):
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure_of([chart], titled=False).savefig(
            stream, format="svg", dpi=150, metadata=no_metadata
        )
    svg = stream.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def pixels_of(chart: Chart) -> NDArray[np.uint8]:
    """`[height, width, 3]`."""
    with _styled():
        canvas = FigureCanvasAgg(figure_of([chart]))
        canvas.draw()  # type: ignore[no-untyped-call]
        return np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the report's text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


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


def image_chart(image: Any) -> Chart:
    pixels = _pixels(image)

    def draw(axes: Axes) -> None:
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()

    return Chart("The image", draw, 2.6)


def _pixels(image: Any) -> NDArray[np.float64]:
    """`[height, width]` or `[height, width, colours]`, from 0 to 1."""
    is_tensor = isinstance(image, Tensor)
    array = np.asarray(image.detach().cpu().double() if is_tensor else image)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if (
        array.ndim == 3
        and len(array) in _CHANNELS
        and (is_tensor or array.shape[2] not in _CHANNELS)
    ):
        array = array.transpose(1, 2, 0)
    is_picture = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)
    if not (is_picture and array.size and array.dtype.kind in "fiub" and np.isfinite(array).all()):
        raise InputError(
            "`image` is one picture of finite numbers: [height, width], with 1, 3 or 4 channels "
            f"before or after that. This has the shape {list(array.shape)}."
        )
    pixels = array.astype(np.float64)
    if 0 <= pixels.min() <= pixels.max() <= 1:
        return pixels
    # Images are often standardised for the encoder.
    return np.asarray((pixels - pixels.min()) / (np.ptp(pixels) or 1))
