"""One term of a NIM as a curve, bars, a heat map, or a row of heat maps."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from xai_torch.data.features import Feature
from xai_torch.nim.result import Shape
from xai_torch.rules.conditions import value_text
from xai_torch.viz.bars import bar_chart, tick_text
from xai_torch.viz.canvas import INK, NEUTRAL, Chart, wrapped

_LEVELS = 12
_CURVES = 4
_SLICES = np.array([0.1, 0.5, 0.9])
# A curve leaves out this much of the data at each end, where outliers would squash the rest.
_TAIL = 0.005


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
            nodes, label = (
                np.sort(np.argsort(-mass, kind="stable")[:_LEVELS]),
                f"{label}, {_LEVELS} commonest",
            )
        elif len(nodes) > _LEVELS and mass[-1] > 0:
            # Among many ranks, a gap's one line would be too thin to see.
            nodes = np.append(nodes, [nodes[-1]] * (len(nodes) // 8))
        values = np.append(shape.knots[position], np.nan)[nodes].tolist()
        return cls(nodes, [_tick_name(feature, value) for value in values], label)


def _tick_name(feature: Feature, value: float) -> str:
    if feature.levels is not None or np.isnan(value):
        return value_text(feature, value)
    return (
        tick_text(float(f"{value:.4g}"))
        if feature.clock is None
        else value_text(feature, float(round(value)))
    )


def charts_of_shape(shape: Shape, title: str) -> list[Chart]:
    outputs = shape.outputs[:_CURVES]
    effect = f"Effect on {shape.quantity.format(shape.labels[outputs[0]])}"
    if len(shape.features) > 1:
        return _heat_maps(shape, title, effect)
    if shape.features[0].levels is not None:
        axis = _Axis.of(shape, 0)
        title = (
            title
            if axis.label == shape.features[0].name
            else f"{title}, {_LEVELS} commonest levels"
        )
        return [
            bar_chart(
                title,
                effect,
                axis.names,
                shape.values[axis.nodes, outputs[0]].tolist(),
                signed=True,
            )
        ]
    several = f"Effect on {shape.quantity.format('a class')}"
    return [_curves(shape, outputs, title, effect if len(outputs) == 1 else several)]


def _curves(shape: Shape, outputs: list[int], title: str, effect: str) -> Chart:
    knots, mass = shape.knots[0], shape.mass[0]
    rug = shape.quantile_nodes(0, np.linspace(_TAIL, 1 - _TAIL, 100))
    shown = slice(None) if len(knots) <= _LEVELS else slice(rug[0], rug[-1] + 1)

    def draw(axes: Axes) -> None:
        axes.axhline(0, color=INK, linewidth=0.5)
        for number, output in enumerate(outputs):
            colour, label = (
                (f"C{number}", f"for {shape.labels[output]}")
                if len(outputs) > 1
                else (NEUTRAL, None)
            )
            marker = "o" if len(knots) <= _LEVELS else None
            axes.plot(
                knots[shown],
                shape.values[:-1, output][shown],
                color=colour,
                marker=marker,
                label=label,
            )
            if mass[-1] > 0:
                gap = None if number else "when missing"
                axes.axhline(shape.values[-1, output], color=colour, linestyle=":", label=gap)
        axes.vlines(
            knots[rug],
            0,
            0.04,
            transform=axes.get_xaxis_transform(),
            color=INK,
            alpha=0.3,
            linewidth=0.8,
        )
        label_axes(axes, shape.features[0].name, effect, whole=shape.features[0].whole)
        if (feature := shape.features[0]).clock is not None:
            ends = np.linspace(knots[shown][0], knots[shown][-1], 3).tolist()
            axes.set_xticks(ends, [_tick_name(feature, end).replace(" ", "\n") for end in ends])
        if axes.get_legend_handles_labels()[0]:
            # Above the axes, where it hides no curve.
            columns = 4 if max(len(str(shape.labels[output])) for output in outputs) < 4 else 2
            place: dict[str, Any] = {
                "loc": "lower left",
                "bbox_to_anchor": (0, 1),
                "borderaxespad": 0,
                "ncols": columns,
            }
            axes.legend(frameon=False, fontsize=8.5, handlelength=1.2, columnspacing=0.9, **place)

    return Chart(title, draw)


def _heat_maps(shape: Shape, title: str, effect: str) -> list[Chart]:
    """The two features with the most nodes, at a few values of any others, all on one colour scale."""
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
    limit = max(float(np.abs(own).max()) for own in slices.values()) or 1.0

    def condition(axis: int, node: int) -> str:
        feature = shape.features[axis]
        return f"{feature.name} = {_tick_name(feature, float(np.append(shape.knots[axis], np.nan)[node]))}"

    titles = [
        f"{title} at {', '.join(map(condition, held, nodes))}" if held else title
        for nodes in slices
    ]
    return [
        _heat_map(sides, own, limit, name, effect)
        for name, own in zip(titles, slices.values(), strict=True)
    ]


def _held_nodes(shape: Shape, axis: int) -> list[int]:
    mass = shape.mass[axis]
    if shape.features[axis].levels is None and np.count_nonzero(mass) > len(_SLICES):
        return list(dict.fromkeys(shape.quantile_nodes(axis, _SLICES).tolist()))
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
        image = axes.imshow(
            values,
            "RdBu_r",
            vmin=-limit,
            vmax=limit,
            aspect="auto",
            origin="lower",
            interpolation="nearest",
        )
        for side, axis in zip(sides, (axes.yaxis, axes.xaxis), strict=True):
            count = len(side.names)
            places = (
                np.arange(count)
                if count <= _LEVELS
                else np.linspace(0, count - 1, 6).round().astype(int)
            )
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


def label_axes(axes: Axes, x: str, y: str, whole: bool = False) -> None:
    axes.set_xlabel(wrapped(x, 46, 2))
    axes.set_ylabel(wrapped(y, 34, 2))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=whole))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(tick_text))
