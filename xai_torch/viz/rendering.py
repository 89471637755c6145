"""Which figures a report has, and each as SVG for the page and as pixels for TensorBoard."""

import base64
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

import numpy as np
import vl_convert
from numpy.typing import NDArray
from PIL import Image

from xai_torch.data.levels import MIN_ROWS
from xai_torch.data.terms import NamedTerm
from xai_torch.nim.result import Shape, has_shape, shape_of
from xai_torch.viz import figures
from xai_torch.viz.aggregates import Domain, Switches
from xai_torch.viz.figures import Figure
from xai_torch.viz.findings import LOCAL_PARTS, PLAIN_ROWS, Findings, RowFindings, term_shares
from xai_torch.viz.record import plain

if TYPE_CHECKING:
    from xai_torch.viz.canvas import Chart

# So many features and pairs are drawn in advance, and so many by the script. The others are tables.
DRAWN_FEATURES, DRAWN_PAIRS = 24, 3
SCRIPTED_FEATURES, _PIECES, _PAIRS = 200, 12, 30
# A smaller share of the variance is the fit's noise, which a plot would blow up to full size.
_LEAST_SHARE = 5e-4
_NO_LAYOUT: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False}
_EMBEDDED_PNG = re.compile(r"data:image/png;base64,([^\"]{20000,})")
_VEGA_ID = re.compile(r'(id="|url\(#)(gradient_|clip)(\d+)')


class FeatureFigures(NamedTuple):
    dependence: Figure | None
    shape: Figure | None


class ReportCharts:
    """The figures of one report.

    Attributes:
        overall: Those of the whole model, by their heading.
        features: By player, the strongest first.
        interactions: The shares of the terms of several players, and `pairs` their shapes.
        rows: The pictures of the first rows, by their part.
        switches: For those with what-if switches, where those lie in the input, if it is drawn.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._svgs: dict[Figure, str] = {}
        self._pixels: dict[Figure, NDArray[np.uint8]] = {}
        shares = {} if findings.words is not None else term_shares(findings)
        self.interactions = {
            term: share for term, share in shares.items() if len(term) > 1 and share >= _LEAST_SHARE
        }
        pairs: dict[NamedTerm, float] = {
            term: share for term, share in self.interactions.items() if len(term) == 2
        }
        self.pairs = {pair: self._pair(pair) for pair in list(pairs)[:_PAIRS]}
        self.pair_links = {pair: f"pair-{rank}" for rank, pair in enumerate(self.pairs)}
        self.features = self._features(shares)
        # The surrogate's pairs have numbers of their own, and a pair gets only one.
        self.overall = _overall_pictures(findings, bool(pairs) and findings.surrogate is None)
        if findings.effects is not None and any(map(len, findings.effects.dots.values())):
            self.overall["beeswarm"] = [figures.beeswarm(findings.effects, findings.players.names)]
        if pairs:
            self.overall["map"] = [figures.interaction_map(pairs, self.pair_links)]
        if findings.reliability is not None:
            self.overall["reliability"] = [figures.reliability(findings.reliability)]
        self.rows = [_row_pictures(findings, row) for row in findings.rows[:PLAIN_ROWS]]
        self.switches = list(map(_switches_picture, findings.rows, findings.switches))

    def svg(self, figure: Figure) -> str:
        """An `<svg>` element without the title. No two figures share an id."""
        if figure not in self._svgs:
            salt = f"chart{len(self._svgs)}"
            if figure.chart is not None:
                self._svgs[figure], self._pixels[figure] = _drawn(figure.chart, salt)
            else:
                # No address is allowed, so nothing is ever fetched.
                spec = figures.with_room(plain(figure.spec))
                svg = figures.at_usual_size(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]))
                self._svgs[figure] = _VEGA_ID.sub(rf"\1{salt}\2\3", svg)
        return self._svgs[figure]

    def pixels(self, figure: Figure) -> NDArray[np.uint8]:
        """`[height, width, 3]`."""
        svg = self.svg(figure)
        if figure.chart is None:
            return np.asarray(Image.open(io.BytesIO(vl_convert.svg_to_png(svg))).convert("RGB"))
        from xai_torch.viz.canvas import rasterised, title_figure

        return np.vstack([rasterised(title_figure(figure.chart)), self._pixels[figure]])

    def why_no_shape(self, term: NamedTerm) -> str:
        """For a term that has no figure of its shape."""
        nim = self._findings.surrogate
        if nim is None:
            return "Shapes come from a surrogate, and this report has none."
        if not has_shape(nim.grid, term):
            return "A group of several values has no axis to draw a shape along."
        if term not in nim.terms:
            return "Its effect is so small that the surrogate leaves it out."
        return "Its values are too rare to be shown."

    def _features(self, shares: dict[NamedTerm, float]) -> dict[int, FeatureFigures]:
        findings = self._findings
        effects, players = findings.effects, findings.players
        dots = {} if effects is None else effects.dots
        shaped = [] if findings.surrogate is None else [term for term in shares if len(term) == 1]
        order = dict.fromkeys([*dots, *(players.names.index(name) for (name,) in shaped)])
        found = {}
        for player in list(order)[: None if findings.domains else _PIECES]:
            name, (first, *others) = players.names[player], players.features[player]
            dependence = None
            if effects is not None and len(dots.get(player, ())):
                feature = None if others else findings.schema.features[first]
                dependence = figures.dependence(effects, player, name, feature)
            shape = self._shape((name,))
            drawn = None if shape is None else figures.shape_of_one(shape, self._domain(name))
            if dependence or drawn:
                found[player] = FeatureFigures(dependence, drawn)
        return found

    def _pair(self, pair: NamedTerm) -> Figure | None:
        shape = self._shape(pair)
        domains = list(map(self._domain, pair))
        return None if shape is None else figures.shape_of_pair(shape, domains)

    def _shape(self, term: NamedTerm) -> Shape | None:
        nim = self._findings.surrogate
        if nim is None or term not in nim.terms or not has_shape(nim.grid, term):
            return None
        return shape_of(nim._purify(), nim._target, term)

    def _domain(self, name: str) -> Domain | None:
        players, domains = self._findings.players, self._findings.domains
        return domains[players.features[players.names.index(name)][0]] if domains else None


@cache
def vega_script() -> str:
    """Vega, Vega-Lite and Vega-Embed, which vl-convert carries with it."""
    # Bundling takes seconds, so the result is kept where numba keeps its kernels.
    kept = Path(__file__).with_name("__pycache__") / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError):
        return kept.read_bytes().decode()
    script = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    with suppress(OSError):
        kept.parent.mkdir(exist_ok=True)
        # Whole or not at all, as another process may be reading.
        aside = kept.with_suffix(f".{uuid4().hex}")
        aside.write_bytes(script.encode())
        aside.replace(kept)
    return script


def _wrapped(charts: "Iterable[Chart]") -> list[Figure]:
    return [Figure(chart.title, chart=chart) for chart in charts]


def _overall_pictures(findings: Findings, has_pairs: bool) -> dict[str, list[Figure]]:
    if findings.screening is None or (findings.words is None and findings.schema.axes is None):
        return {}
    # matplotlib is slow to import, and a table needs none of it.
    from xai_torch.viz import charts, text

    if findings.words is not None:
        return {name: _wrapped(found) for name, found in text.text_charts(findings).items()}
    screening = findings.screening
    if findings.n_rows < MIN_ROWS and screening._backdrop is not None:
        # The mean of so few inputs would show each of them.
        schema, players, mean = screening._backdrop
        screening = replace(screening, _backdrop=(schema, players, 0 * mean))
    return {"regions": _wrapped(charts.pictures_of(screening)[: 1 + has_pairs])}


def _row_pictures(findings: Findings, row: RowFindings) -> dict[str, list[Figure]]:
    """An image or a sequence itself, and its results drawn over it."""
    if findings.schema.axes is None and row.image is None:
        return {}
    from xai_torch.viz import charts

    results = {part: getattr(row, part) for part in LOCAL_PARTS if part != "comparison"}
    results["reasons"] = results.pop("widened") or row.reasons
    found = {"picture": list(filter(None, [charts.row_picture(row)]))}
    for part, result in results.items():
        if result is not None and (part != "contrast" or result.found):
            draw = charts.charts_of if part == "interactions" else charts.pictures_of
            found[part] = draw(result)
    return {part: _wrapped(pictures) for part, pictures in found.items() if pictures}


def _switches_picture(row: RowFindings, switches: Switches) -> Figure | None:
    if row.shapley is None or row.shapley.schema.axes is None:
        return None
    from xai_torch.viz import regions

    if not regions.shows(row.shapley):
        return None
    return _wrapped([regions.numbered_chart(row.shapley, list(switches.names))])[0]


def _drawn(chart: "Chart", salt: str) -> tuple[str, NDArray[np.uint8]]:
    """A matplotlib chart as SVG and as pixels, laid out once for both."""
    import matplotlib as mpl

    from xai_torch.viz.canvas import figure_of, rasterised, styled

    figure = figure_of([chart], titled=False)
    pixels = rasterised(figure)
    stream = io.StringIO()
    with styled(), mpl.rc_context(_NO_LAYOUT | {"svg.hashsalt": salt}):
        # The layout takes longer than the drawing, and is done.
        figure.set_layout_engine(None)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(stream, format="svg", dpi=150, metadata=no_metadata)
    svg = _EMBEDDED_PNG.sub(_as_jpeg, stream.getvalue())
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]), pixels


def _as_jpeg(found: re.Match[str]) -> str:
    """A photograph takes a tenth of the room as a JPEG, which cannot be transparent."""
    picture = Image.open(io.BytesIO(base64.b64decode(found[1]))).convert("RGBA")
    if np.asarray(picture)[..., 3].min() < 255:
        return found[0]
    stream = io.BytesIO()
    picture.convert("RGB").save(stream, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
