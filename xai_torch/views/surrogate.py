"""Charts of a NIM: its terms by importance, each term's shape, and its fidelity."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from xai_torch.anova.nim import NIM, held_out_outputs, quantity_of, shape_of
from xai_torch.anova.result import Shape
from xai_torch.rules.conditions import value_text
from xai_torch.tables.features import Feature
from xai_torch.views.bars import OVERALL_BARS, bar_chart, tick_text
from xai_torch.views.canvas import INK, NEUTRAL, Chart, wrapped
from xai_torch.wording import term_name

_LEVELS = 12
_CURVES = 4
_POINTS = 1000
# A curve leaves out this much of the data at each end, where outliers would squash the rest.
_TAIL = 0.005


def importance_chart(nim: NIM) -> Chart:
    shares = dict(islice(nim.importance().items(), OVERALL_BARS))
    names, label = [term_name(term) for term in shares], "Share of the copy's variance"
    return bar_chart(f"Terms of {quantity_of(nim)}", label, names, list(shares.values()), percent=True)


def shape_charts(nim: NIM, singles: int, pairs: int) -> list[Chart]:
    """The most important single features, then the most important pairs."""
    shares = {term: share for term, share in nim.importance().items() if share > 0}
    terms = [t for order, most in ((1, singles), (2, pairs)) for t in [t for t in shares if len(t) == order][:most]]
    return [_shape_chart(shape_of(nim, term), f"{term_name(term)} ({shares[term]:.1%})") for term in terms]


def fidelity_chart(nim: NIM) -> Chart | None:
    if (outputs := held_out_outputs(nim)) is None:
        return None
    copied, actual = (output.cpu().numpy().ravel()[:_POINTS] for output in outputs)

    def draw(axes: Axes) -> None:
        axes.scatter(actual, copied, s=9, color=NEUTRAL, alpha=0.5, linewidths=0, rasterized=True)
        ends = [actual.min(), actual.max()]
        axes.plot(ends, ends, color=INK, linewidth=0.8)
        _label(axes, f"Model: {quantity_of(nim)}", "Glass-box copy")

    return Chart(f"Copy against model on held-out rows, R² {nim.fidelity:.3f}", draw)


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
            nodes, label = (np.sort(np.argsort(-mass, kind="stable")[:_LEVELS]), f"{label}, {_LEVELS} commonest")
        elif len(nodes) > _LEVELS and mass[-1] > 0:
            # Among many ranks, a gap's one line would be too thin to see.
            nodes = np.append(nodes, [nodes[-1]] * (len(nodes) // 8))
        values = np.append(shape.knots[position], np.nan)[nodes].tolist()
        return cls(nodes, [_tick_name(feature, value) for value in values], label)


def _tick_name(feature: Feature, value: float) -> str:
    if feature.levels is not None or np.isnan(value):
        return value_text(feature, value)
    return tick_text(float(f"{value:.4g}")) if feature.clock is None else value_text(feature, float(round(value)))


def _shape_chart(shape: Shape, title: str) -> Chart:
    # Two classes mirror each other, so one says it all.
    outputs = [1] if shape.mirrored else np.argsort(-shape.variances)[:_CURVES].tolist()
    effect = f"Effect on {shape.quantity.format(shape.labels[outputs[0]])}"
    if len(shape.features) == 2:
        return _heat_map(shape, outputs[0], title, effect)
    if shape.features[0].levels is not None:
        axis = _Axis.of(shape, 0)
        title = title if axis.label == shape.features[0].name else f"{title}, {_LEVELS} commonest levels"
        return bar_chart(title, effect, axis.names, shape.values[axis.nodes, outputs[0]].tolist(), signed=True)
    return _curves(
        shape, outputs, title, effect if len(outputs) == 1 else f"Effect on {shape.quantity.format('a class')}"
    )


def _curves(shape: Shape, outputs: list[int], title: str, effect: str) -> Chart:
    knots, mass = shape.knots[0], shape.mass[0]
    below = np.cumsum(mass[:-1]) / max(mass[:-1].sum(), 1e-300)
    rug = np.searchsorted(below, np.linspace(_TAIL, 1 - _TAIL, 100)).clip(max=len(knots) - 1)
    shown = slice(None) if len(knots) <= _LEVELS else slice(rug[0], rug[-1] + 1)

    def draw(axes: Axes) -> None:
        axes.axhline(0, color=INK, linewidth=0.5)
        for number, output in enumerate(outputs):
            colour, label = (f"C{number}", f"for {shape.labels[output]}") if len(outputs) > 1 else (NEUTRAL, None)
            marker = "o" if len(knots) <= _LEVELS else None
            axes.plot(knots[shown], shape.values[:-1, output][shown], color=colour, marker=marker, label=label)
            if mass[-1] > 0:
                gap = None if number else "when missing"
                axes.axhline(shape.values[-1, output], color=colour, linestyle=":", label=gap)
        axes.vlines(knots[rug], 0, 0.04, transform=axes.get_xaxis_transform(), color=INK, alpha=0.3, linewidth=0.8)
        _label(axes, shape.features[0].name, effect, whole=shape.features[0].whole)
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


def _heat_map(shape: Shape, output: int, title: str, effect: str) -> Chart:
    sides = [_Axis.of(shape, 0), _Axis.of(shape, 1)]
    values = shape.values[..., output][np.ix_(sides[0].nodes, sides[1].nodes)]
    # Long level names fit best on the vertical axis.
    if max(map(len, sides[0].names)) < max(map(len, sides[1].names)):
        sides, values = sides[::-1], values.T
    limit = float(np.abs(values).max()) or 1.0

    def draw(axes: Axes) -> None:
        image = axes.imshow(
            values, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower", interpolation="nearest"
        )
        for side, axis in zip(sides, (axes.yaxis, axes.xaxis), strict=True):
            count = len(side.names)
            places = np.arange(count) if count <= _LEVELS else np.linspace(0, count - 1, 6).round().astype(int)
            names = [wrapped(side.names[place], 18, 2 if count < 8 else 1) for place in places]
            tilted = axis is axes.xaxis and sum(map(len, names)) > 16
            tilt: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if tilted else {}
            axis.set_ticks(places, names, fontsize=8, **tilt)
            axis.set_label_text(wrapped(side.label, 34, 2))
        bar = axes.figure.colorbar(image, ax=axes, format=FuncFormatter(tick_text), aspect=25)
        bar.set_label(wrapped(effect, 34, 2))

    return Chart(title, draw, 3.5)


def _label(axes: Axes, x: str, y: str, whole: bool = False) -> None:
    axes.set_xlabel(wrapped(x, 46, 2))
    axes.set_ylabel(wrapped(y, 34, 2))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=whole))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(tick_text))
