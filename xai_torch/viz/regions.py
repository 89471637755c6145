"""Results on images and sequences, drawn over the input: heat maps, reasons and interactions."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.abductive.contrast import Contrast, contrast_wording
from xai_torch.abductive.result import Reasons, wording
from xai_torch.anova.screening import Screening, score_name, strongest_terms
from xai_torch.core.explanation import Explanation
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.viz.arcs import Arc
from xai_torch.viz.canvas import Chart, draw_colour_bar, wrapped
from xai_torch.viz.dots import INK, LOWERS, RAISES
from xai_torch.viz.findings import is_withheld, noun_of, part_of
from xai_torch.viz.images import Flags, ImageView, Numbers, draw_outline
from xai_torch.viz.sequences import SequenceView
from xai_torch.wording import counted, term_name

GRID_ROWS, LINKS = 9, 5
_OPACITY = 0.78
_MANY_PLAYERS = 2000
_SIGNED = LinearSegmentedColormap.from_list(
    "signed",
    [
        (0, to_rgba(LOWERS, _OPACITY)),
        (0.5, to_rgba(LOWERS, 0)),
        (0.5, to_rgba(RAISES, 0)),
        (1, to_rgba(RAISES, _OPACITY)),
    ],
    N=255,
)
_UNSIGNED = "#6b3fa0"
_SIZES = LinearSegmentedColormap.from_list(
    "sizes", [to_rgba(_UNSIGNED, 0), to_rgba(_UNSIGNED, _OPACITY)]
)


class Link(NamedTuple):
    """Players that interact. `is_sure` unless the value could be an error of sampling."""

    players: tuple[int, ...]
    value: float
    text: str
    is_sure: bool = True


class Scene:
    """One image or sequence, and where its players lie in it."""

    def __init__(self, schema: Schema, players: Partition, row: Tensor) -> None:
        self.players = players
        self._ids = _arranged(schema, players.ids)
        cells = _arranged(schema, row.detach().cpu().double().numpy())
        self.view: ImageView | SequenceView
        if (axes := schema.axes) is None or axes.is_image:
            self.view = ImageView(cells)
        else:
            channels, steps = schema.names_along(axes.channel), schema.names_along(axes.extent[0])
            lanes = channels or self._names_along(self._ids.T, "channel")
            self.view = SequenceView(cells, lanes, steps or self._names_along(self._ids, "step"))

    @classmethod
    def typical(cls, schema: Schema, players: Partition, mean: Tensor) -> "Scene":
        """Of many inputs. Their mean sequence is mostly noise, which a lane would blow up."""
        is_image = schema.axes is not None and schema.axes.is_image
        return cls(schema, players, mean if is_image else mean * np.nan)

    @classmethod
    def of(cls, row: Explanation) -> "Scene":
        return cls(row.schema, row.players, row.rows)

    def plane(self, values: Any) -> Numbers:
        """A number for each player, laid out as the view is."""
        numbers = values.detach().cpu() if isinstance(values, Tensor) else values
        return self.view.plane(np.asarray(numbers, np.float64), self._ids)

    def region(self, players: Sequence[int]) -> Flags:
        return self.plane(np.isin(np.arange(len(self.players)), players)) > 0

    def heat_chart(self, title: str, label: str, plane: Numbers, signed: bool = True) -> Chart:
        sizes = np.abs(np.nan_to_num(plane))
        limit, extend = float(sizes.max()) or 1.0, "neither"
        # Among thousands of pixels, a few outliers would wash out all the others.
        if len(self.players) > _MANY_PLAYERS and (usual := float(np.quantile(sizes, 0.99))):
            limit, extend = usual, "both" if signed else "max"
        colours = {"cmap": _SIGNED if signed else _SIZES, "vmin": -limit if signed else 0}

        def draw(axes: Axes) -> None:
            cells = self.view.draw_heat(axes, plane, vmax=limit, **colours)
            draw_colour_bar(axes, cells, label, extend)

        return self.view.chart(title, draw)

    def links_chart(self, title: str, label: str, links: Sequence[Link], signed: bool) -> Chart:
        """Each interaction as a numbered arc between its players, with a legend below."""
        largest = max((abs(link.value) for link in links), default=1.0)
        texts = []
        for number, link in enumerate(links, 1):
            name = term_name(tuple(self.players.names[j] for j in link.players))
            texts.append(wrapped(f"{number}.  {link.text}  {name}", 46, 2))
        heading = label if links else "No interaction was found."
        if not all(link.is_sure for link in links):
            heading += " (dotted: within the error of sampling)"
        heading = wrapped(heading, 48)
        lines = "\n".join([heading, *texts]).count("\n") + 1

        def draw(axes: Axes) -> None:
            # A tint tells a region from the gap between two outlines.
            linked = self.region([player for link in links for player in link.players])
            self.view.draw_faint(axes, linked)
            handles, arc = [], None
            for number, link in enumerate(links, 1):
                colour = (RAISES if link.value > 0 else LOWERS) if signed else _UNSIGNED
                style: dict[str, Any] = {
                    "color": colour,
                    "linewidth": 1 + 2.5 * abs(link.value) / largest,
                    "linestyle": "-" if link.is_sure else ":",
                }
                arc = self._draw_link(axes, link, str(number), style, arc)
                handles.append(Line2D([], [], label=texts[number - 1], **style))
            _legend_below(axes, handles, heading)

        return self.view.chart(title, draw, 0.2 + 0.17 * lines)

    def numbered_chart(self, title: str, players: Sequence[int]) -> Chart:
        """Some players outlined, and numbered from 1."""
        box = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "edgecolor": INK}
        place: dict[str, Any] = {"ha": "center", "va": "center", "annotation_clip": False}

        def draw(axes: Axes) -> None:
            self.view.draw_faint(axes, self.region(players))
            for number, player in enumerate(players, 1):
                region = self.region([player])
                draw_outline(axes, region, INK, 0.7)
                anchor = self.view.anchor(axes, region)
                axes.annotate(str(number), anchor, fontsize=9, bbox=box, zorder=6, **place)

        return self.view.chart(title, draw)

    def _draw_link(
        self, axes: Axes, link: Link, number: str, style: dict[str, Any], arc: Arc | None
    ) -> Arc:
        """Takes the last arc that was drawn, and gives its own."""
        regions = [self.region([player]) for player in link.players]
        for region in regions:
            draw_outline(axes, region, INK, 0.7)
        points = np.array(sorted(self.view.anchor(axes, region) for region in regions))
        halo = [withStroke(linewidth=style["linewidth"] + 1.6, foreground="white")]
        # Arcs that differ in their bend do not hide each other.
        for start, end in pairwise(points):
            bend = (0.2 + 0.05 * int(number)) * _inward(axes, start, end)
            arc = Arc(axes, start, end, bend, arc)
            patch = FancyArrowPatch(
                start,
                end,
                arrowstyle="-",
                connectionstyle=arc,
                shrinkA=0,
                shrinkB=0,
                path_effects=halo,
                zorder=4,
                **style,
            )
            axes.add_artist(patch)
        assert arc is not None
        x, y = points.T
        axes.scatter(x, y, 16, style["color"], edgecolors="white", linewidths=0.6, zorder=5)
        box = {"boxstyle": "circle,pad=0.15", "facecolor": "white", "edgecolor": style["color"]}
        place: dict[str, Any] = {"ha": "center", "va": "center", "annotation_clip": False}
        axes.annotate(
            number, (0, 0), xycoords=arc.at_middle, fontsize=7.5, bbox=box, zorder=6, **place
        ).set_in_layout(False)
        return arc

    def _names_along(self, ids: NDArray[np.int64], word: str) -> list[str] | None:
        """The user's name for each player, at its middle, if they are runs of the last axis."""
        line = ids[0]
        is_runs = (ids == line).all() and np.count_nonzero(np.diff(line)) + 1 == len(self.players)
        is_default = re.fullmatch(rf"({word}s?|region) [\d-]+", self.players.names[0])
        if is_default or not is_runs or len(self.players) == 1:
            return None
        names = [""] * len(line)
        for player, start, size in zip(*np.unique(line, True, return_counts=True), strict=True):
            names[start + (size - 1) // 2] = self.players.names[player]
        return names


def _inward(axes: Axes, start: Numbers, end: Numbers) -> float:
    """A factor for the bend of an arc from left to right, which keeps it inside the axes."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    flattening = max(1.0, 2 * (end[0] - start[0]) / (right - left))
    x, y = (start + end) / 2
    across, down = end - start
    # A positive bend bulges to the right of the way from the start to the end.
    room = across * ((top + bottom) / 2 - y) - down * ((left + right) / 2 - x)
    is_above_lanes = y == -0.5
    return float((1 if room > 0 and not is_above_lanes else -1) / flattening)


def _legend_below(axes: Axes, handles: list[Line2D], title: str) -> None:
    # The ticks and the label of a time axis come first. It is in units of the font's size.
    lines = [label.get_text().count("\n") + 1 for label in axes.get_xticklabels()]
    gap = 0.6 + 1.4 * max(lines, default=0) + 2 * bool(axes.get_xlabel())
    legend = axes.legend(
        handles=handles,
        title=title,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=gap,
        frameon=False,
        fontsize=8,
        title_fontsize=8.5,
        labelspacing=0.3,
    )
    legend.set_alignment("left")


def _arranged(schema: Schema, cells: NDArray[Any]) -> NDArray[Any]:
    """`[features]` as `[channels, height, width]` or `[channels, time]`."""
    axes, shaped = schema.axes, cells.reshape(schema.shape)
    assert axes is not None
    return shaped[None] if axes.channel is None else np.moveaxis(shaped, axes.channel, 0)


def is_drawable(schema: Schema, players: Partition | None = None) -> bool:
    """Whether an input is a flat image or a sequence, and the `players` have places in it."""
    if schema.axes is None:
        return False
    ids = _arranged(schema, np.arange(len(schema.features)) if players is None else players.ids)
    # An image's channels all lie in the same place.
    return ids.ndim == 2 or (ids.ndim == 3 and bool((ids != ids[:, :1, :1]).any()))


def shows(result: Explanation) -> bool:
    """Whether a result is drawn over its inputs."""
    return bool(len(result)) and is_drawable(result.schema, result[0].players)


def grid(result: Explanation, chart_of: Callable[[Any], Chart], label: str | None) -> list[Chart]:
    """A chart for each row, or for the first few and then their mean, whose `label` is given."""
    if len(result) == 1:
        return [chart_of(result[0])]
    last = [mean_chart(result, label)] if label and len(result) > GRID_ROWS else []
    noun = noun_of(result.schema).capitalize()
    total = f" of {len(result):,}" if len(result) > GRID_ROWS else ""
    charts = [chart_of(row) for row in result[: GRID_ROWS - len(last)]]
    numbered = [
        replace(chart, title=f"{noun} {i}{total}. {chart.title}") for i, chart in enumerate(charts)
    ]
    return numbered + last


def mean_chart(result: Explanation, label: str) -> Chart:
    """The mean size of each place's number, over the mean input."""
    total: Any = 0.0
    for row in result:
        total = total + np.abs(Scene.of(row).plane(getattr(row, str(row._weights))))
    scene = Scene.typical(result.schema, result[0].players, result.rows.nanmean(0))
    noun = noun_of(result.schema)
    title = f"{label}, over {counted(len(result), noun)}"
    return scene.heat_chart(title, label, np.asarray(total) / len(result), signed=False)


def input_chart(schema: Schema, row: Tensor) -> Chart:
    view = Scene(schema, schema.partition, row).view
    return view.chart(f"The {noun_of(schema)}", view.draw)


def heat_chart(row: Explanation, title: str, label: str) -> Chart:
    scene = Scene.of(row)
    return scene.heat_chart(title, label, scene.plane(getattr(row, str(row._weights))))


def numbered_chart(row: Explanation, players: Sequence[int]) -> Chart:
    return Scene.of(row).numbered_chart(f"The {part_of(row.schema)}s that can be hidden", players)


def reason_chart(row: Reasons) -> Chart:
    """What is enough for the decision, with the rest hidden."""
    scene = Scene.of(row)
    kept = scene.plane(row._stated) > 0
    size, claim = f"{int(row._stated.sum()):,} of {len(row.players):,}", wording(row)[1]
    part = part_of(row.schema)
    title = f"This alone, {size} {part}s, {claim}"
    if not kept.any():
        title = f"No {part} is needed: the model {claim}"

    def draw(axes: Axes) -> None:
        scene.view.draw(axes, kept)
        draw_outline(axes, kept, INK, 0.8)

    return scene.view.chart(title, draw)


def contrast_chart(row: Contrast) -> Chart:
    """The changed input, with the changes outlined."""
    scene, outcome = Scene(row.schema, row.players, row.witnesses), contrast_wording(row)[1]
    changed, is_blank = scene.plane(row.mask) > 0, is_withheld(row)

    def draw(axes: Axes) -> None:
        scene.view.draw(axes, ~changed if is_blank else None)
        draw_outline(axes, changed, RAISES, 1.6)

    changes = "other values inside the outline" if is_blank else "the outlined changes"
    title = f"{outcome} {changes}" if row.found else outcome
    return scene.view.chart(title, draw)


def screening_charts(screening: Screening) -> list[Chart]:
    """How much each player matters, and the strongest interactions, over the data's mean."""
    assert screening._backdrop is not None
    scene = Scene.typical(*screening._backdrop)
    place = {name: j for j, name in enumerate(scene.players.names)}
    scores = np.zeros(len(place))
    for term, score in zip(screening.candidates, screening.scores.tolist(), strict=True):
        if len(term) == 1:
            scores[place[term[0]]] = score
    form = ".1%" if screening.estimator == "secant" else ".3g"
    links = [
        Link(tuple(place[name] for name in term), score, f"{score:{form}}")
        for term, score, _ in strongest_terms(screening, LINKS, 2)
    ]
    where, label = (
        f"in {screening.quantity}, over all {noun_of(screening._backdrop[0])}s",
        score_name(screening),
    )
    return [
        scene.heat_chart(f"What matters {where}", label, scene.plane(scores), signed=False),
        scene.links_chart(f"Strongest interactions {where}", label, links, signed=False),
    ]
