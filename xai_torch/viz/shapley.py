"""Charts of Shapley values. Each shows the residual where there is one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.offsetbox import AnchoredOffsetbox, HPacker, TextArea
from numpy.typing import NDArray

from xai_torch.calibration.results import CalibratedExplanation
from xai_torch.errors import InputError
from xai_torch.evaluation.result import Faithfulness
from xai_torch.shapley.result import (
    RESIDUAL,
    Attribution,
    Comparison,
    contributions,
    largest_changes,
    player_cells,
)
from xai_torch.viz.canvas import (
    BARS,
    OVERALL_BARS,
    Chart,
    bar_chart,
    draw_ranges,
    lined_chart,
    wrapped,
)
from xai_torch.viz.dots import INK, LOWERS, NEUTRAL, RAISES, swarm_offsets, value_ranks
from xai_torch.viz.regions import Scene
from xai_torch.viz.splits import PALE, Split
from xai_torch.wording import aligned, counted

Numbers = NDArray[np.float64]
LOW_TO_HIGH = LinearSegmentedColormap.from_list(
    "low to high", [LOWERS, "#9a7aa8", RAISES]
).with_extremes(bad=PALE)
VECTOR_DOTS = 300
_SWARM_LEVELS, _LEVEL_LETTERS = 4, 40


def bars(result: Attribution) -> Chart:
    if len(result) != 1:
        sizes = np.abs(_with_residual(result)).sum(0) / max(len(result), 1)
        shown = _leaders(sizes, result)
        label, names = (
            f"Mean size of the {result._noun}",
            [*result.feature_names, result._residual_name],
        )
        title = f"{label}, over {counted(len(result), 'row')}"
        return bar_chart(title, label, [names[j] for j in shown], sizes[shown].tolist())
    names, values, errors = map(list, zip(*contributions(result[0], BARS), strict=True))
    ranges, quantity = _ranges(np.array(values), np.array(errors)), quantity_of(result)
    title = f"{_heading(result)} for {quantity}"
    return bar_chart(title, f"Change in {quantity}", names, values, ranges, signed=True)


def heat_map(row: Attribution) -> Chart:
    """One image's or sequence's values, drawn over it. A colour cannot show an error bar."""
    quantity, scene = quantity_of(row), Scene.of(row)
    title = f"{_heading(row)} for {quantity}"
    if not row._is_sure.all():
        title += ". Blank: within two standard errors of 0"
    plane = scene.plane(row.values * row._is_sure)
    return scene.heat_chart(title, f"Change in {quantity}", plane)


def waterfall(result: Attribution) -> Chart:
    if len(result) != 1:
        raise InputError(
            f"A waterfall shows one row, not {len(result):,}. Pick one, as in `result[0]`."
        )
    row = result[0]
    names, values, errors = zip(*contributions(row, BARS), strict=True)
    base, prediction = float(row.base_values), float(row.predictions)
    largest = max(map(abs, values))
    levels, places = base + np.cumsum([0, *values]), np.arange(1, len(values) + 1)
    colours = [RAISES if value > 0 else LOWERS for value in values]
    colours[-1] = PALE if row.residual else colours[-1]

    def draw(axes: Axes) -> None:
        axes.use_sticky_edges = False
        axes.barh(places, values, 0.66, levels[:-1], color=colours)
        tops = np.arange(len(levels))
        axes.vlines(levels, tops, tops + 1, PALE, linewidth=0.8, zorder=0)
        axes.plot([base, prediction], [0, len(levels)], "D", color=INK, markersize=4)
        draw_ranges(axes, places, _ranges(levels[1:], np.array(errors)))

    ends = [aligned(end, largest or prediction) for end in (base, prediction)]
    texts = [ends[0], *(aligned(value, largest, signed=True) for value in values), ends[1]]
    quantity = quantity_of(row)
    return lined_chart(
        f"{_heading(row)} for {quantity}", quantity, [row._start, *names, "this row"], texts, draw
    )


def beeswarm(result: Attribution) -> Chart:
    batch = result[:]
    values = _with_residual(batch)
    shown = _leaders(np.abs(values).sum(0), batch)
    heat = _value_ranks(batch)[:, shown]
    grey = "missing" if batch.players.is_identity else "a group, or missing"
    splits = {place: split for place, j in enumerate(shown) if (split := _levels_of(batch, j))}

    def draw(axes: Axes) -> None:
        offsets = swarm_offsets([values[:, j] for j in shown])
        heights = np.array([place + 0.38 * line for place, line in enumerate(offsets)])
        for place in splits:
            # The upper part of the line is for the levels' names.
            heights[place] = place + 0.15 + 0.65 * (heights[place] - place)
        dots = axes.scatter(
            values[:, shown].T.ravel(),
            heights.ravel(),
            9,
            heat.T.ravel(),
            cmap=LOW_TO_HIGH,
            vmin=0,
            vmax=1,
            linewidths=0,
            plotnonfinite=True,
            rasterized=len(values) > VECTOR_DOTS,
        )
        for place, split in splits.items():
            colours = np.array(split.colours)[split.ids]
            style: dict[str, Any] = {"linewidths": 0, "rasterized": len(values) > VECTOR_DOTS}
            axes.scatter(values[:, shown[place]], heights[place], 9, colours, zorder=2, **style)
            _name_levels(axes, place - 0.3, split)
        axes.axvline(0, color=INK, linewidth=0.7, zorder=0)
        if np.isnan(heat).all():
            return
        scale = axes.figure.colorbar(dots, ax=axes, aspect=40, pad=0.03)
        scale.set_ticks([0, 1], labels=["low", "high"], fontsize=8)
        # On a tall bar the label fits between the two ticks.
        padding = -14 if len(shown) > 5 else 2
        scale.set_label(f"Value (grey: {grey})", fontsize=8, labelpad=padding)
        scale.outline.set_visible(False)

    names = [*batch.feature_names, batch._residual_name]
    title = f"{_heading(batch)} of {counted(len(batch), 'row')}"
    return lined_chart(
        title, f"Change in {quantity_of(batch)}", [names[j] for j in shown], [], draw, least_lines=2
    )


def _levels_of(batch: Attribution, player: int) -> Split | None:
    """The rows by their level, for a player that is one category with no order."""
    if player == len(batch.players) or len(batch.players.features[player]) > 1:
        return None
    (column,) = batch.players.features[player]
    feature = batch.schema.features[column]
    if feature.levels is None or feature.level_numbers:
        return None
    return Split.of_feature(feature, batch.rows[:, column].cpu().numpy(), _SWARM_LEVELS)


def _name_levels(axes: Axes, height: float, split: Split) -> None:
    """Side by side at that height, each in its colour."""
    letters = _LEVEL_LETTERS // len(split.names)
    words: list[Any] = [
        TextArea(wrapped(name, letters, 1), textprops={"color": colour, "fontsize": 7})
        for name, colour in zip(split.names, split.colours, strict=True)
    ]
    place: dict[str, Any] = {"bbox_to_anchor": (0.5, height), "pad": 0, "borderpad": 0}
    line = HPacker(children=words, sep=5, pad=0)
    box = AnchoredOffsetbox(
        "center", child=line, bbox_transform=axes.get_yaxis_transform(), **place
    )
    # Its white ground keeps the line at 0 from striking through a name.
    box.patch.set(edgecolor="none", facecolor="white")
    axes.add_artist(box).set_in_layout(False)


KINDS: dict[str, Callable[[Attribution], Chart]] = {
    "bar": bars,
    "waterfall": waterfall,
    "beeswarm": beeswarm,
}


def side_by_side(result: Comparison) -> Chart:
    """One row's largest changes, or over several the mean sizes of the values that change most."""
    batch, is_one = result[:], len(result) == 1
    sides = np.stack([_with_residual(side) for side in (batch.ordinary, batch.ruled)])
    if is_one:
        shown = largest_changes(batch[0], BARS) or _leaders(np.abs(sides[1, 0]), batch.ruled)[:BARS]
        residual = len(batch.players)
        if sides[1, 0, residual] and residual not in shown:
            shown.append(residual)
        names = [*batch[0].player_labels(), RESIDUAL]
        label = f"Change in {quantity_of(batch.ruled)}"
    else:
        shown = _leaders(np.abs(sides[1] - sides[0]).sum(0), batch.ruled)
        names = [*batch.feature_names, RESIDUAL]
        label = f"Mean size, over {counted(len(batch), 'row')}"
    values = (sides[:, 0] if is_one else np.abs(sides).sum(1) / max(len(batch), 1))[:, shown]
    largest = float(np.abs(values).max(initial=0))

    def draw(axes: Axes) -> None:
        styles = (
            (-0.19, PALE, "ordinary", batch.ordinary),
            (0.19, NEUTRAL, "with rules", batch.ruled),
        )
        for lengths, (shift, colour, name, side) in zip(values, styles, strict=True):
            places = np.arange(len(shown)) + shift
            axes.barh(places, lengths, 0.38, color=colour, label=name)
            if is_one:
                errors = np.append(side.stderr[0].cpu().numpy(), 0)[shown]
                draw_ranges(axes, places, _ranges(lengths, errors))
        axes.axvline(0, color=INK, linewidth=0.7)
        place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1.2, 1)}
        axes.legend(ncols=2, frameon=False, fontsize=8.5, borderaxespad=0, **place)

    texts = [
        "\n".join(aligned(value, largest, signed=is_one) for value in pair)
        for pair in values.T.tolist()
    ]
    title = "Shapley values without and with the rules"
    chart = lined_chart(title, label, [names[j] for j in shown], texts, draw, least_lines=2)
    return Chart(chart.title, chart.draw, chart.height + 0.3, 0.2)


def _heading(result: Attribution) -> str:
    return f"{result._noun[0].upper()}{result._noun[1:]}s"


def _with_residual(batch: Attribution) -> Numbers:
    return np.column_stack([batch.values.cpu().numpy(), batch.residual.cpu().numpy()])


def _leaders(sizes: Numbers, batch: Attribution) -> list[int]:
    """The largest players, then the residual's place."""
    if not len(batch):
        return []
    leaders = np.argsort(-sizes[:-1], kind="stable")[:OVERALL_BARS].tolist()
    return [*leaders, len(sizes) - 1] if batch.residual.any() else list(leaders)


def quantity_of(result: Attribution | CalibratedExplanation | Faithfulness) -> str:
    batch = result[:]
    targets = batch.target.tolist()
    if len(set(targets)) == 1:
        return result.quantity.format(targets[0])
    if targets == batch.predicted_class.tolist():
        return result.quantity.format("the predicted class").replace(
            "output the", "the output of the"
        )
    return result.quantity.format("the row's target").replace("output the", "the")


def _ranges(centres: Numbers, errors: Numbers) -> list[tuple[float, float]]:
    return list(zip(centres - errors, centres + errors, strict=True))


def _value_ranks(batch: Attribution) -> Numbers:
    """`[n, p + 1]` from 0 to 1. Text, groups, missing values and the residual have no order."""
    cells = np.c_[player_cells(batch), np.full(len(batch), np.nan)]
    for player, members in enumerate(batch.players.features):
        feature = batch.schema.features[members[0]]
        if feature.levels is not None:
            numbers = dict(enumerate(feature.level_numbers or ()))
            cells[:, player] = [numbers.get(code, np.nan) for code in cells[:, player]]
    return value_ranks(cells)
