"""A page's charts, as Vega-Lite specifications.

Users' words stand only in data, in explicit domains and in axis titles. No field is named after
them, so none of them reaches an expression.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.calibration.reliability import Reliability
from xai_torch.data.features import Feature
from xai_torch.data.infinities import is_infinite
from xai_torch.data.terms import NamedTerm
from xai_torch.errors import printable
from xai_torch.nim.result import Shape
from xai_torch.rules.conditions import value_text
from xai_torch.viz.aggregates import MISSING, OTHER, Domain, Effects
from xai_torch.viz.dots import INK, LOWERS, NEUTRAL, RAISES, swarm_offsets
from xai_torch.viz.highlights import shortened
from xai_torch.viz.places import around, nearest, resampled, spread_nodes
from xai_torch.viz.tables import Cell, Table
from xai_torch.wording import aligned, number, term_name

if TYPE_CHECKING:
    from xai_torch.viz.canvas import Chart

Spec = dict[str, Any]
GREY = "#a5aeb7"
SWARMS, MAPPED_PLAYERS = 12, 12
_LEVEL_COLOURS = (
    *("#1b9e77", "#e6ab02", "#7b52ab", "#e7549c", "#17b2cf", "#8c5a2b"),
    *("#8fb82e", "#22272e", "#f2915a", "#b9a0e0", "#0b5c4a", "#8e1f4f"),
)
_WIDTH, _HEIGHT, _LINE, _SWARM_HEIGHT = 440, 210, 26, 50
_LABEL, _TITLE, _LEVELS, _NODES, _CURVES, _COLUMNS = 130, 52, 12, 10, 4, 6
_USUAL, _ROOMY = 12, 16
_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_CONFIG = {
    "aria": False,
    "font": _FONT,
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "labelLimit": _LABEL,
        # A reader's font may be wider than the one that the drawn charts were laid out with.
        "titlePadding": 10,
        "gridColor": "#eef0f2",
        "domainColor": GREY,
        "tickColor": GREY,
    },
    "axisX": {"titleLimit": {"expr": "width + 10"}},
    "axisY": {"titleLimit": {"expr": "height + 20"}},
    "axisQuantitative": {"tickCount": 5},
    "axisTemporal": {"tickCount": 4},
    "axisDiscrete": {"ticks": False, "domain": False, "labelPadding": 6},
    "legend": {
        "orient": "top",
        "labelFontSize": 12,
        "title": None,
        "labelLimit": 110,
        "columnPadding": 20,
    },
}
_TIP = {"tooltip": {"field": "tip", "type": "nominal"}}
_OWN_COLOUR = {"color": {"field": "colour", "type": "nominal", "scale": None}}
# The members of every JavaScript object, which Vega's lookup tables take for entries of their own.
_INHERITED = re.compile(
    r"(constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|to(Locale)?String|valueOf"
    r"|__(proto|(define|lookup)[GS]etter)__) *"
)


@dataclass(frozen=True, eq=False)
class Figure:
    """A Vega-Lite `spec`, or for a picture a matplotlib `chart`.

    Attributes:
        table: Its gist in numbers, for a reader to whom it is not drawn.
    """

    title: str
    spec: Spec | None = None
    chart: "Chart | None" = None
    table: Table | None = None


def _figure(
    title: str, layers: list[Spec], height: float, table: Table | None = None, **meta: Any
) -> Figure:
    spec = {"layer": layers, "width": _WIDTH, "height": height, "config": _CONFIG}
    spec |= {"autosize": {"type": "fit-x", "contains": "padding"}, "usermeta": meta}
    return Figure(printable(title), _as_text(spec), table=table)


def _as_text(part: Any) -> Any:
    """A word such as `constructor` gets a space after it, which Vega does not draw."""
    if isinstance(part, dict):
        return {key: _as_text(value) for key, value in part.items()}
    if isinstance(part, list):
        return list(map(_as_text, part))
    return f"{part} " if isinstance(part, str) and _INHERITED.fullmatch(part) else part


def _table(corner: str, headings: Sequence[str], lines: Mapping[str, Sequence[float]]) -> Table:
    largest = max(abs(value) for line in lines.values() for value in line)
    cells = [
        (name, [Cell(aligned(value, largest, signed=True)) for value in line])
        for name, line in lines.items()
    ]
    return Table([printable(corner), *headings], cells)


def _dependence_table(dots: pd.DataFrame, name: str, feature: Feature | None) -> Table:
    """The dots of each level, or of a few ranges of a number."""
    numbers, groups = dots.dropna(subset="value").sort_values("value"), {}
    if feature is not None and len(numbers):
        # Equal values stay together.
        ranges = np.ceil(numbers["value"].rank(method="dense", pct=True) * _COLUMNS)
        for _, group in numbers.groupby(ranges):
            ends = group["value"].iloc[[0, -1]].tolist()
            groups[" to ".join(dict.fromkeys(_place_text(feature, end) for end in ends))] = group
    groups |= {str(level): group for level, group in dots.groupby("level", sort=False)}
    values = [group["shapley"].to_numpy(float) for group in groups.values()]
    figures = np.array([(one.max(), one.mean(), one.min()) for one in values]).T.tolist()
    return _table(
        name, list(groups), dict(zip(("Highest", "Mean", "Lowest"), figures, strict=True))
    )


def _place_text(feature: Feature, code: float) -> str:
    """Of a mean of several values."""
    return number(code, 4) if feature.datetime is None else value_text(feature, round(code, 0))


def _layer(lines: Sequence[Spec] | str, mark: Spec, **encoding: Any) -> Spec:
    """`lines` may be the name of data that the page's script brings."""
    data = {"name": lines} if isinstance(lines, str) else {"values": list(lines)}
    return {"data": data, "mark": mark, "encoding": encoding}


def _amount(field: str, title: str | None, **axis: Any) -> Spec:
    title = title and shortened(printable(title), _TITLE)
    return {"field": field, "type": "quantitative", "axis": {"title": title, **axis}}


def _labels(field: str, names: Sequence[str], title: str | None = None, **axis: Any) -> Spec:
    title = title and shortened(printable(title), _TITLE)
    scale = {"domain": list(names)}
    return {"field": field, "type": "nominal", "scale": scale, "axis": {"title": title, **axis}}


def _zero(channel: str) -> Spec:
    mark = {"type": "rule", "color": INK, "strokeWidth": 0.7}
    return _layer([{}], mark, **{channel: {"datum": 0, "type": "quantitative"}})


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def milliseconds(feature: Feature) -> float | None:
    """Those in one unit of a date's code; None for any other feature."""
    if feature.datetime is None or feature.datetime.is_duration:
        return None
    return feature.datetime._unit / 1000


def _along(feature: Feature) -> Spec:
    """The axis of a number or a date."""
    if milliseconds(feature):
        return _amount("value", feature.name) | {"type": "temporal", "scale": {"type": "utc"}}
    whole = {"tickMinStep": 1} if feature.whole else {}
    return _amount("value", feature.name, **whole) | {"scale": {"zero": False}}


def with_room(part: Any) -> Any:
    """A spec whose names are laid out a third larger than `at_usual_size` draws them.

    A chart that is drawn in advance cannot know the reader's font, which may be that much wider.
    """
    if isinstance(part, list):
        return list(map(with_room, part))
    if not isinstance(part, dict):
        return part
    part = {key: value if key == "data" else with_room(value) for key, value in part.items()}
    if "labelLimit" in part:
        part["labelLimit"] *= _ROOMY / _USUAL
    if "axisDiscrete" in part:
        for names in ("axisDiscrete", "legend"):
            part[names]["labelFontSize"] = _ROOMY
    return part


def at_usual_size(svg: str) -> str:
    return svg.replace(f'font-size="{_ROOMY}px"', f'font-size="{_USUAL}px"')


def level_colours(dots: pd.DataFrame) -> dict[str, str]:
    """Of the levels among a feature's dots."""
    levels = dots["level"].dropna().unique().tolist()
    named = [level for level in levels if level not in (OTHER, MISSING)]
    colours = dict(zip(named, _LEVEL_COLOURS, strict=False))
    return {level: colours.get(level, GREY if level == OTHER else "#d5dae0") for level in levels}


def _rank_colour(rank: float) -> str:
    low, high = (np.array(list(bytes.fromhex(colour[1:]))) for colour in (LOWERS, RAISES))
    # Through a light middle, or the mixture would be mud.
    middle = np.array([200, 190, 200])
    end = low if rank < 0.5 else high
    return "#" + bytes((middle + abs(2 * rank - 1) * (end - middle)).astype(np.uint8)).hex()


def beeswarm(effects: Effects, names: Sequence[str]) -> Figure:
    players = list(effects.dots)[:SWARMS]
    offsets = swarm_offsets([effects.dots[j]["shapley"].to_numpy(float) for j in players])
    points, headings, largest = [], [], float(effects.sizes.max())
    for line, player in enumerate(players):
        dots, name = effects.dots[player], shortened(printable(names[player]), 40)
        colours, link = level_colours(dots), f"feature-{player}"
        for dot, height in zip(dots.to_dict("records"), 0.26 * offsets[line], strict=True):
            is_level = dot["level"] in colours
            points.append(
                {
                    "shapley": _short(dot["shapley"]),
                    "line": round(line + 0.62 + height, 3),
                    "colour": colours[dot["level"]] if is_level else _rank_colour(dot["rank"]),
                    "tip": f"{name}: {dot['level']}" if is_level else name,
                    "link": link,
                }
            )
        size = aligned(float(effects.sizes[player]), largest)
        headings.append({"line": line + 0.16, "tip": f"{name}  ({size})", "link": link})
    scale = {"domain": [len(players), 0], "nice": False}
    y = {"field": "line", "type": "quantitative", "axis": None, "scale": scale}
    x = _amount("shapley", f"Shapley value: change in {effects.quantity}")
    dot_mark = {"type": "circle", "size": 30, "opacity": 0.9, "cursor": "pointer"}
    text = {"type": "text", "align": "left", "fontSize": 13, "color": "#1f5c9e"}
    text |= {"cursor": "pointer", "limit": {"expr": "width"}}
    layers = [
        _zero("x") | {"mark": {"type": "rule", "color": GREY, "strokeWidth": 0.7}},
        _layer(points, dot_mark, x=x, y=y, **_OWN_COLOUR, **_TIP),
        _layer(headings, text, x={"value": 0}, y=y, text={"field": "tip"}),
    ]
    return _figure("How each feature moves the answer", layers, _SWARM_HEIGHT * len(players))


def dependence(effects: Effects, player: int, name: str, feature: Feature | None) -> Figure:
    """A feature's values against their Shapley values. The script adds the explained rows."""
    dots, title = effects.dots[player], f"Dependence plot of {name}"
    amount = _amount("shapley", f"Change in {effects.quantity}")
    numbers, table = dots.dropna(subset="value"), _dependence_table(dots, name, feature)
    dot = {"type": "circle", "size": 34, "opacity": 0.65}
    ring = {"type": "point", "size": 60, "color": INK, "strokeWidth": 1.4, "cursor": "pointer"}
    if feature is None or numbers.empty:
        colours = level_colours(dots)
        lines = [
            {"level": level, "shapley": _short(value), "colour": colours[level]}
            for level, value in zip(dots["level"], dots["shapley"], strict=True)
        ]
        y = _labels("level", list(colours))
        layers = [
            _zero("x"),
            _layer(lines, dot, x=amount, y=y, **_OWN_COLOUR),
            _layer("rows", ring, x=amount, y=y, **_TIP),
        ]
        height = max(3, len(colours)) * _LINE * 1.3
        return _figure(title, layers, height, table, player=player, levels=list(colours))
    values = numbers["value"].to_numpy(float) * (milliseconds(feature) or 1)
    digits = 3 - int(np.floor(np.log10(np.ptp(values) or 1)))
    lines = [
        {"value": round(float(value), digits), "shapley": _short(shapley)}
        for value, shapley in zip(values, numbers["shapley"], strict=True)
    ]
    layers = [
        _zero("y"),
        _layer(lines, dot | {"color": NEUTRAL}, x=_along(feature), y=amount),
        _layer("rows", ring, x=_along(feature), y=amount, **_TIP),
    ]
    if len(numbers) < len(dots):
        layers += _when_missing(float(dots["shapley"][dots["value"].isna()].mean()), amount)
    return _figure(title, layers, _HEIGHT, table, player=player)


def _when_missing(value: float, y: Spec) -> list[Spec]:
    line = [{y["field"]: _short(value)}]
    text = {"type": "text", "text": "when missing", "align": "right", "dy": -7, "fontSize": 12}
    return [
        _layer(line, {"type": "rule", "strokeDash": [4, 3], "color": INK}, y=y),
        _layer(line, text, x={"value": "width"}, y=y),
    ]


def _nodes(shape: Shape, axis: int, domain: Domain | None) -> NDArray[np.intp]:
    """The knots of one feature that may be shown."""
    knots, mass = shape.knots[axis], shape.mass[axis][:-1]
    if shape.features[axis].levels is not None:
        common = np.argsort(-mass, kind="stable").tolist() if domain is None else domain.levels
        return np.sort(np.array([k for k in common if k < len(knots)][:_LEVELS], np.intp))
    is_shown = ~is_infinite(knots)
    if domain is not None and domain.span is not None:
        is_shown &= (domain.span[0] <= knots) & (knots <= domain.span[1])
    return np.flatnonzero(is_shown)


def _places(knots: NDArray[np.float64], domain: Domain | None) -> NDArray[np.float64]:
    """The elements of an image or a sequence have no domain, and are only rounded."""
    if domain is not None:
        return domain.places
    return np.unique(knots.round(2 - int(np.floor(np.log10(np.ptp(knots) or 1)))))


def _effect(shape: Shape) -> str:
    return f"Effect on {shape.quantity.format(shape.labels[shape.outputs[0]])}"


def shape_of_one(shape: Shape, domain: Domain | None) -> Figure | None:
    """None if no value of the feature may be shown."""
    feature, nodes = shape.features[0], _nodes(shape, 0, domain)
    title, has_missing = f"Shape of {feature.name}", shape.mass[0][-1] > 0
    if not len(nodes):
        return None
    if feature.levels is not None:
        names = [value_text(feature, code) for code in shape.knots[0][nodes]]
        if has_missing:
            names, nodes = [*names, MISSING], np.append(nodes, -1)
        effects = shape.values[nodes, shape.outputs[0]].tolist()
        table = _table(feature.name, names, {printable(_effect(shape)): effects})
        return replace(bars(title, _effect(shape), names, effects), table=table)
    outputs = shape.outputs[:_CURVES]
    classes = [printable(shape.labels[output]) for output in outputs]
    knots, unit = shape.knots[0][nodes], milliseconds(feature) or 1
    places = around(knots, _places(knots, domain))
    lines = [
        {"value": float(place * unit), "effect": _short(value), "label": label}
        for output, label in zip(outputs, classes, strict=True)
        for place, value in zip(
            places, np.interp(places, knots, shape.values[nodes, output]), strict=True
        )
    ]
    several = f"Effect on {shape.quantity.format('a class')}"
    y = _amount("effect", _effect(shape) if len(outputs) == 1 else several)
    colour: Spec = {"value": NEUTRAL}
    if len(outputs) > 1:
        scale = {"domain": classes, "range": _LEVEL_COLOURS}
        colour = {"field": "label", "type": "nominal", "scale": scale}
    mark = {"type": "line", "point": len(places) <= _LEVELS, "strokeWidth": 2}
    layers = [_zero("y"), _layer(lines, mark, x=_along(feature), y=y, color=colour)]
    if has_missing and len(outputs) == 1:
        layers += _when_missing(float(shape.values[-1, outputs[0]]), y)
    few = np.unique(nearest(np.linspace(places[0], places[-1], _COLUMNS), places))
    headings = [value_text(feature, place) for place in few.tolist()]
    curves = {}
    for output in outputs:
        curve = np.interp(few, knots, shape.values[nodes, output]).tolist()
        name = printable(f"Effect on {shape.quantity.format(shape.labels[output])}")
        curves[name] = [*curve, shape.values[-1, output]] if has_missing else curve
    table = _table(feature.name, [*headings, MISSING] if has_missing else headings, curves)
    return _figure(title, layers, _HEIGHT, table)


def _side(shape: Shape, axis: int, domain: Domain | None) -> NDArray[np.float64]:
    """The codes of a few values of one feature."""
    nodes = _nodes(shape, axis, domain)
    if shape.features[axis].levels is not None or not len(nodes):
        return shape.knots[axis][nodes]
    if len(nodes) > _NODES:
        nodes = nodes[spread_nodes(shape.mass[axis][nodes], (np.arange(_NODES) + 0.5) / _NODES)]
    codes = shape.knots[axis][nodes]
    return np.unique(nearest(codes, _places(codes, domain)))


def shape_of_pair(shape: Shape, domains: Sequence[Domain | None]) -> Figure | None:
    """None if no value of one of the features may be shown."""
    values, names = shape.values[..., shape.outputs[0]], [one.name for one in shape.features]
    sides = []
    for axis, domain in enumerate(domains):
        codes = _side(shape, axis, domain)
        values = resampled(values, axis, shape.knots[axis], codes)
        side = {value_text(shape.features[axis], code): k for k, code in enumerate(codes)}
        sides.append(side | ({MISSING: -1} if shape.mass[axis][-1] > 0 else {}))
    if not all(sides):
        return None
    title, features = f"Shape of {term_name(tuple(names))}", shape.features
    # Long names fit best on the vertical axis.
    if max(map(len, sides[0])) < max(map(len, sides[1])):
        sides, names, values, features = sides[::-1], names[::-1], values.T, features[::-1]
    cells: list[Spec] = [
        {"y": y, "x": x, "effect": _short(values[i, j]), "tip": number(values[i, j], signed=True)}
        for y, i in sides[0].items()
        for x, j in sides[1].items()
    ]
    limit = max(abs(cell["effect"]) for cell in cells) or 1.0
    scale = {"domain": [-limit, 0, limit], "range": [LOWERS, "#f7f7f7", RAISES]}
    legend = {"title": shortened(printable(_effect(shape)), 40), "titleFontWeight": "normal"}
    colour = {"field": "effect", "type": "quantitative", "scale": scale | {"interpolate": "rgb"}}
    colour["legend"] = {
        **legend,
        "titleLimit": {"expr": "width"},
        "gradientLength": 170,
        "tickCount": 3,
    }
    upward = list(sides[0]) if features[0].levels is not None else list(sides[0])[::-1]
    x = _labels("x", list(sides[1]), names[1], labelAngle=-40, labelLimit=100)
    y = _labels("y", upward, names[0])
    layer = _layer(cells, {"type": "rect"}, x=x, y=y, color=colour, **_TIP)
    lines = {label: values[sides[0][label], list(sides[1].values())].tolist() for label in upward}
    table = _table(f"{names[0]} ↓ {names[1]} →", list(sides[1]), lines)
    return _figure(title, [layer], max(len(upward) * _LINE, 130), table)


def interaction_map(pairs: dict[NamedTerm, float], links: dict[NamedTerm, str]) -> Figure:
    """Each pair's share of the variance, among the players of the strongest pairs."""
    players = list(dict.fromkeys(name for pair in pairs for name in pair))[:MAPPED_PLAYERS]
    cells = [
        {
            "x": printable(first),
            "y": printable(second),
            "share": share,
            "tip": f"{printable(term_name(pair))}: {share:.1%}",
            "link": links.get(pair),
        }
        for pair, share in pairs.items()
        if set(pair) <= set(players)
        for first, second in (pair, pair[::-1])
    ]
    names = list(map(printable, players))
    x = _labels("x", names, labelAngle=-45, labelLimit=110, grid=True, tickBand="extent")
    y = _labels("y", names, grid=True, tickBand="extent")
    scale = {"domain": [0, max(pairs.values())], "range": ["#f1eef7", "#4d2c85"]}
    colour = {"field": "share", "type": "quantitative", "scale": scale}
    colour["legend"] = {"format": ".1%", "gradientLength": 170, "tickCount": 3}
    layer = _layer(cells, {"type": "rect", "cursor": "pointer"}, x=x, y=y, color=colour, **_TIP)
    return _figure("Interaction map", [layer], max(len(names) * _LINE, 90))


def bars(title: str, label: str, names: Sequence[str], values: Sequence[float]) -> Figure:
    largest = max(map(abs, values), default=0)
    lines = [
        {
            "name": name,
            "amount": _short(value),
            "colour": RAISES if value > 0 else LOWERS,
            "tip": f"{name}: {aligned(value, largest, signed=True)}",
        }
        for name, value in zip(names, values, strict=True)
    ]
    x, y = _amount("amount", label), _labels("name", names)
    mark = {"type": "bar", "height": {"band": 0.65}}
    layers = [_layer(lines, mark, x=x, y=y, **_OWN_COLOUR, **_TIP), _zero("x")]
    return _figure(title, layers, max(3, len(names)) * _LINE * 1.3)


def reliability(result: Reliability) -> Figure:
    is_coverage = result.coverage is not None
    stages = {"before": "the model's own", "after": "calibrated"}
    lines = [
        {
            "stage": stages[point["stage"]],
            "stated": _short(point["stated"]),
            "observed": _short(point["observed"]),
            "area": 40 if is_coverage else round(12 + 260 * (point["rows"] / result.n_rows) ** 0.5),
            "tip": f"Stated {point['stated']:.0%}, observed {point['observed']:.0%}",
        }
        for point in result.to_frame().to_dict("records")
    ]
    stated = "Stated coverage" if is_coverage else f"Stated {result.quantity}"
    observed = "True values inside" if is_coverage else "How often it came true"
    x, y = _amount("stated", stated, format="%"), _amount("observed", observed, format="%")
    scale = {"domain": list(stages.values()), "range": [RAISES, LOWERS]}
    colour: Spec = {"field": "stage", "type": "nominal", "scale": scale}
    colour |= {"legend": None} if is_coverage else {}
    size = {"field": "area", "type": "quantitative", "scale": None}
    diagonal = [{"stated": end, "observed": end} for end in (0, 1)]
    layers = [
        _layer(diagonal, {"type": "line", "color": GREY, "strokeDash": [3, 3]}, x=x, y=y),
        _layer(lines, {"type": "line", "opacity": 0.4, "strokeWidth": 1}, x=x, y=y, color=colour),
        _layer(lines, {"type": "circle", "opacity": 1}, x=x, y=y, color=colour, size=size, **_TIP),
    ]
    title = f"{'Coverage' if is_coverage else 'Reliability'} on {result.n_rows:,} held-out rows"
    return _figure(title, layers, _HEIGHT + 30)
