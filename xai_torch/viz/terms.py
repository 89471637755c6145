"""Charts of Meta-ANOVA: screened terms, and a NIM's importances, shapes and fidelity."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from xai_torch.anova.screening import Screening, score_name, strongest
from xai_torch.data.features import Feature
from xai_torch.data.infinities import INFINITY, is_infinite
from xai_torch.data.terms import NamedTerm
from xai_torch.nim.result import Shape, TermContributions, has_shape, largest_terms, shape_of
from xai_torch.rules.conditions import value_text
from xai_torch.viz.canvas import (
    BARS,
    OVERALL_BARS,
    Chart,
    bar_chart,
    mean_size_chart,
    tick_text,
    wrapped,
)
from xai_torch.viz.dots import INK, NEUTRAL
from xai_torch.viz.places import spread_nodes
from xai_torch.wording import term_name

if TYPE_CHECKING:
    from xai_torch.nim.surrogate import Surrogate

# The parts of a pure interaction hold only training noise, which a plot would blow up to full size.
_LEAST_SHARE = 1e-3
_LEVELS = 12
_CURVES = 4
_SLICES = np.array([0.09, 0.5, 0.91])
# A curve leaves out this much of the data at each end, where outliers would squash the rest.
_TAIL = 0.005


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
        f"The surrogate's terms for {quantity}", f"Change in {quantity}", names, values, signed=True
    )


def importance_chart(nim: "Surrogate") -> Chart:
    shares = dict(islice(nim.importance().items(), OVERALL_BARS))
    names, label = [term_name(term) for term in shares], "Share of the model's variance"
    return bar_chart(
        f"Terms of {nim._target.name}", label, names, list(shares.values()), percent=True
    )


def leading_terms(nim: "Surrogate", counts: Sequence[int]) -> list[NamedTerm]:
    """The most important terms of each order that have a shape, as many as `counts` says."""
    shares = nim.importance()
    terms = [term for term in shares if shares[term] >= _LEAST_SHARE and has_shape(nim.grid, term)]
    leaders = []
    for order, most in enumerate(counts, 1):
        leaders += [term for term in terms if len(term) == order][:most]
    return leaders


def shape_charts(
    nim: "Surrogate", terms: Sequence[NamedTerm], smooth: float = 0.0, target: Any = None
) -> list[Chart]:
    shares = nim.importance()
    charts = []
    for term in terms:
        shape = shape_of(nim._purify(), nim._target, term, target).smoothed(smooth)
        charts += _charts_of_shape(shape, f"{term_name(term)} ({shares[term]:.1%})")
    return charts


@dataclass(frozen=True)
class _Axis:
    """The nodes of one feature that are worth showing, and their names."""

    nodes: NDArray[np.intp]
    names: list[str]
    label: str

    @classmethod
    def of(cls, shape: Shape, position: int) -> "_Axis":
        feature, mass = shape.features[position], shape.mass[position]
        nodes, label = np.flatnonzero(mass > 0), feature.name
        if feature.levels is not None and len(nodes) > _LEVELS:
            nodes = np.sort(np.argsort(-mass, kind="stable")[:_LEVELS])
            label = f"{label}, {_LEVELS} commonest"
        elif len(nodes) > _LEVELS and mass[-1] > 0:
            # Among many ranks, a missing value's one line would be too thin to see.
            nodes = np.append(nodes, [nodes[-1]] * (len(nodes) // 8))
        values = np.append(shape.knots[position], np.nan)[nodes].tolist()
        return cls(nodes, [tick_name(feature, value) for value in values], label)


def tick_name(feature: Feature, value: float) -> str:
    if feature.levels is not None or np.isnan(value) or abs(value) == INFINITY:
        return value_text(feature, value)
    if feature.datetime is not None:
        return value_text(feature, float(round(value)))
    return tick_text(float(f"{value:.4g}"))


def _charts_of_shape(shape: Shape, title: str) -> list[Chart]:
    outputs = shape.outputs[:_CURVES]
    effect = f"Effect on {shape.quantity.format(shape.labels[outputs[0]])}"
    if len(shape.features) > 1:
        return _heat_maps(shape, title, effect)
    if shape.features[0].levels is not None:
        axis = _Axis.of(shape, 0)
        if axis.label != shape.features[0].name:
            title = f"{title}, {_LEVELS} commonest levels"
        values = shape.values[axis.nodes, outputs[0]].tolist()
        return [bar_chart(title, effect, axis.names, values, signed=True)]
    several = f"Effect on {shape.quantity.format('a class')}"
    return [_curves(shape, outputs, title, effect if len(outputs) == 1 else several)]


def _curves(shape: Shape, outputs: list[int], title: str, effect: str) -> Chart:
    feature = shape.features[0]
    knots, mass = shape.knots[0], shape.mass[0]
    marker = "o" if len(knots) <= _LEVELS else None
    rug = shape.quantile_nodes(0, np.linspace(_TAIL, 1 - _TAIL, 100))
    shown = np.arange(len(knots))
    if len(knots) > _LEVELS:
        first, last = spread_nodes(mass[:-1], np.array([_TAIL, 1 - _TAIL]))
        shown = shown[min(first, rug[0]) : max(last, rug[-1]) + 1]
    # A value that has no place on the axis gets a level line.
    apart = {len(knots): ("when missing", ":")} if mass[-1] > 0 else {}
    for node in np.flatnonzero(is_infinite(knots)).tolist():
        apart[node] = ("at inf", "--") if knots[node] > 0 else ("at -inf", "-.")
    shown, rug = (nodes[~is_infinite(knots[nodes])] for nodes in (shown, np.asarray(rug)))

    def draw(axes: Axes) -> None:
        axes.axhline(0, color=INK, linewidth=0.5)
        for number, output in enumerate(outputs):
            colour = f"C{number}" if len(outputs) > 1 else NEUTRAL
            label = f"for {shape.labels[output]}" if len(outputs) > 1 else None
            curve = shape.values[:-1, output]
            axes.plot(knots[shown], curve[shown], color=colour, marker=marker, label=label)
            for node, (name, dashes) in apart.items():
                height, label = shape.values[node, output], None if number else name
                axes.axhline(height, color=colour, linestyle=dashes, label=label)
        along_x = axes.get_xaxis_transform()
        axes.vlines(knots[rug], 0, 0.04, transform=along_x, color=INK, alpha=0.3, linewidth=0.8)
        _label_axes(axes, feature.name, effect, whole=feature.whole)
        if feature.datetime is not None:
            ends = np.linspace(knots[shown][0], knots[shown][-1], 3).tolist()
            axes.set_xticks(ends, [tick_name(feature, end).replace(" ", "\n") for end in ends])
        if axes.get_legend_handles_labels()[0]:
            # Above the axes, where it hides no curve.
            columns = 4 if max(len(str(shape.labels[output])) for output in outputs) < 4 else 2
            place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
            style: dict[str, Any] = {"handlelength": 1.2, "columnspacing": 0.9, **place}
            axes.legend(frameon=False, fontsize=8.5, ncols=columns, **style)

    return Chart(title, draw)


def _heat_maps(shape: Shape, title: str, effect: str) -> list[Chart]:
    """The two features with the most nodes, at a few values of any others, on one colour scale."""
    by_nodes = sorted(
        range(len(shape.features)), key=lambda axis: np.count_nonzero(shape.mass[axis])
    )
    held, shown = sorted(by_nodes[:-2]), sorted(by_nodes[-2:])
    sides = [_Axis.of(shape, axis) for axis in shown]
    values = shape.values[..., shape.outputs[0]].transpose(*held, *shown)
    slices = {
        nodes: values[nodes][np.ix_(sides[0].nodes, sides[1].nodes)]
        for nodes in product(*(_held_nodes(shape, axis) for axis in held))
    }
    limit = max(float(np.abs(cells).max()) for cells in slices.values()) or 1.0

    def condition(axis: int, node: int) -> str:
        feature, value = shape.features[axis], np.append(shape.knots[axis], np.nan)[node]
        return f"{feature.name} = {tick_name(feature, float(value))}"

    charts = []
    for nodes, cells in slices.items():
        name = f"{title} at {', '.join(map(condition, held, nodes))}" if held else title
        charts.append(_heat_map(sides, cells, limit, name, effect))
    return charts


def _held_nodes(shape: Shape, axis: int) -> list[int]:
    mass = shape.mass[axis]
    if shape.features[axis].levels is None and np.count_nonzero(mass) > len(_SLICES):
        return list(dict.fromkeys(spread_nodes(mass[:-1], _SLICES).tolist()))
    return sorted(
        node for node in np.argsort(-mass, kind="stable")[: len(_SLICES)].tolist() if mass[node]
    )


def _heat_map(
    sides: list[_Axis], values: NDArray[np.float64], limit: float, title: str, effect: str
) -> Chart:
    # Long level names fit best on the vertical axis.
    if max(map(len, sides[0].names)) < max(map(len, sides[1].names)):
        sides, values = sides[::-1], values.T

    def draw(axes: Axes) -> None:
        layout: dict[str, Any] = {"aspect": "auto", "origin": "lower", "interpolation": "nearest"}
        image = axes.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, **layout)
        for side, axis in zip(sides, (axes.yaxis, axes.xaxis), strict=True):
            count = len(side.names)
            places = np.linspace(0, count - 1, count if count <= _LEVELS else 6).round().astype(int)
            names = [wrapped(side.names[place], 18, 2 if count < 8 else 1) for place in places]
            tilted = axis is axes.xaxis and sum(map(len, names)) > 16
            tilt: dict[str, Any] = (
                {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if tilted else {}
            )
            axis.set_ticks(places, names, fontsize=8, **tilt)
            axis.set_label_text(wrapped(side.label, 34, 2))
        bar = axes.figure.colorbar(image, ax=axes, format=FuncFormatter(tick_text), aspect=25)
        bar.set_label(wrapped(effect, 34, 2))

    return Chart(title, draw, 3.5)


def _label_axes(axes: Axes, x: str, y: str, whole: bool = False) -> None:
    axes.set_xlabel(wrapped(x, 46, 2))
    axes.set_ylabel(wrapped(y, 34, 2))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=whole))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(tick_text))
