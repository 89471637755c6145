"""A report's charts as SVG for the page and as pixels for TensorBoard, laid out once for both."""

import base64
import io
import re
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from xai_torch.viz.canvas import Chart, figure_of, rasterised, styled, title_figure
from xai_torch.viz.charts import PLOTTED_ROWS, overall_charts, row_charts
from xai_torch.viz.findings import Findings

_NO_LAYOUT: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False}
_EMBEDDED_PNG = re.compile(r"data:image/png;base64,([^\"]{20000,})")


class _Rendering(NamedTuple):
    svg: str
    pixels: NDArray[np.uint8]


class ReportCharts:
    """The charts of one report.

    Attributes:
        overall: Those of the whole model, by their heading.
        rows: Those of each plotted row, by their part.
    """

    def __init__(self, findings: Findings) -> None:
        self.overall = overall_charts(findings)
        self.rows = [row_charts(row) for row in findings.rows[:PLOTTED_ROWS]]
        self._renderings: dict[Chart, _Rendering] = {}

    def svg(self, chart: Chart) -> str:
        """An `<svg>` element without the title. No two charts share an id."""
        return self._rendering(chart).svg

    def pixels(self, chart: Chart) -> NDArray[np.uint8]:
        """`[height, width, 3]`, with the title."""
        return np.vstack([rasterised(title_figure(chart)), self._rendering(chart).pixels])

    def _rendering(self, chart: Chart) -> _Rendering:
        if chart not in self._renderings:
            self._renderings[chart] = _rendered(chart, f"chart{len(self._renderings)}")
        return self._renderings[chart]


def _rendered(chart: Chart, salt: str) -> _Rendering:
    figure = figure_of([chart], titled=False)
    pixels = rasterised(figure)
    stream = io.StringIO()
    with styled(), mpl.rc_context(_NO_LAYOUT | {"svg.hashsalt": salt}):
        # The layout takes longer than the drawing, and is done.
        figure.set_layout_engine(None)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(stream, format="svg", dpi=150, metadata=no_metadata)
    svg = _EMBEDDED_PNG.sub(_as_jpeg, stream.getvalue())
    return _Rendering(re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]), pixels)


def _as_jpeg(found: re.Match[str]) -> str:
    """A photograph takes a tenth of the room as a JPEG, which cannot be transparent."""
    picture = Image.open(io.BytesIO(base64.b64decode(found[1]))).convert("RGBA")
    if np.asarray(picture)[..., 3].min() < 255:
        return found[0]
    stream = io.BytesIO()
    picture.convert("RGB").save(stream, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
