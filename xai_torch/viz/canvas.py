"""Figures in one style, made without pyplot so that no global state is touched."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

RAISES, LOWERS, NEUTRAL, INK = "#c8552d", "#2f6db0", "#5f7f94", "#22272e"
_WIDTH = 4.3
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
    text = re.sub(r"[\x00-\x1f]", " ", text).replace(
        " = ", "\0=\0" if len(text) > 2 * width or "(" in text else " = "
    )
    parts = textwrap.wrap(text, width, break_on_hyphens=False)
    return "\n".join(parts[:lines]).replace("\0", " ") + ("…" if len(parts) > lines else "")


def figure_of(charts: Sequence[Chart], titled: bool = True) -> Figure:
    """The charts in a grid of up to three columns."""
    columns = min(len(charts), 2 if len(charts) == 4 else 3)
    rows = [charts[start : start + columns] for start in range(0, len(charts), columns)]
    heights = [max(chart.height for chart in row) + 0.35 * titled for row in rows]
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
                panel.suptitle(wrapped(chart.title, 48), fontsize=10.5)
    return figure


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
