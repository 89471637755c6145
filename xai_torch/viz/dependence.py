"""Dependence plots: a player's attribution in each row against the value of its feature."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from xai_torch.calibration.results import CalibratedExplanation
from xai_torch.data.features import Feature
from xai_torch.data.infinities import is_infinite
from xai_torch.errors import InputError, listing
from xai_torch.shapley.result import Attribution
from xai_torch.viz.canvas import (
    Chart,
    draw_colour_bar,
    draw_legend,
    legend_height,
    tick_text,
    wrapped,
)
from xai_torch.viz.dots import INK, NEUTRAL
from xai_torch.viz.shapley import LOW_TO_HIGH, VECTOR_DOTS, Numbers, quantity_of
from xai_torch.viz.splits import COLOURS, PALE, Split
from xai_torch.viz.terms import tick_name
from xai_torch.wording import counted

Weighted = Attribution | CalibratedExplanation
_LEVELS, _BINS, _CANDIDATES = 12, 12, 30
# A feature colours the dots if it leaves at most this share of their spread unexplained.
_MOST_LEFT = 0.75
_ROUNDING = 1e-6
_GOLDEN = (5**0.5 - 1) / 2


def weights_of(batch: Weighted) -> tuple[str, Numbers]:
    """What one weight is called, and the weights `[n, players]`."""
    if isinstance(batch, Attribution):
        return batch._noun, batch.values.cpu().numpy()
    return "calibrated weight", batch.feature_weights.cpu().numpy()


def column_named(batch: Weighted, argument: str, name: Any) -> int:
    names = batch.schema.names
    if str(name) not in names:
        raise InputError(f"`{argument}` names {name!r}, which is no column: {listing(names)}.")
    return names.index(str(name))


def dependence_chart(batch: Weighted, name: Any, by: Any) -> Chart:
    """For a column or a group, by default the strongest. `by` is a column, or whether to find one.

    A group is drawn along that of its columns which tells the most about its attribution.
    """
    if not batch.schema.is_table:
        raise InputError(
            'kind="dependence" is for tables, as a region has no one value. Leave out `kind`.'
        )
    noun, weights = weights_of(batch)
    codes, players, features = batch.rows.cpu().numpy(), batch.players, batch.schema.features
    order = np.argsort(-np.abs(weights).sum(0), kind="stable")
    if name is None or str(name) in players.names:
        player = int(order[0]) if name is None else players.names.index(str(name))
        members = players.features[player][:_CANDIDATES]
        column = min(members, key=lambda j: _spread(weights[:, player], [_bins(batch, j)]))
    else:
        column = column_named(batch, "feature", name)
        player = int(players.ids[column])
    # Rounding would fill the plot of a feature that has no effect.
    is_rounding = np.abs(weights[:, player]) < _ROUNDING * np.abs(weights).max()
    values = np.where(is_rounding, 0.0, weights[:, player])
    if isinstance(by, bool):
        others = [j for other in order for j in players.features[other] if j != column]
        colour = _partner(batch, values, column, others[:_CANDIDATES]) if by else None
    else:
        colour = column_named(batch, "by", by)

    split = None
    if colour is not None and _has_few_values(features[colour], codes[:, colour]):
        split = Split.of_feature(features[colour], codes[:, colour], len(COLOURS))

    def draw(axes: Axes) -> None:
        places = _draw_axis(axes, features[column], codes[:, column])
        size = float(np.clip(2500 / len(values), 5, 18))
        style: dict[str, Any] = {"linewidths": 0, "rasterized": len(values) > VECTOR_DOTS}
        axes.axhline(0, color=INK, linewidth=0.5)
        if colour is None:
            axes.scatter(places, values, size, NEUTRAL, alpha=0.8, **style)
        elif split is not None:
            axes.scatter(places, values, size, np.array(split.colours)[split.ids], **style)
            draw_legend(axes, features[colour].name, split.names, split.colours)
        else:
            _draw_shaded(axes, (places, values, size), features[colour], codes[:, colour], style)
        axes.set_xlabel(wrapped(features[column].name, 46, 2))
        axes.set_ylabel(wrapped(f"Change in {quantity_of(batch)}", 34, 2))
        axes.yaxis.set_major_formatter(FuncFormatter(tick_text))

    heading = f"{noun[0].upper()}{noun[1:]}s of {players.names[player]}"
    room = 0.0 if split is None else legend_height(split.names)
    return Chart(f"{heading}, in {counted(len(batch), 'row')}", draw, 3.2 + room, room)


def _has_few_values(feature: Feature, codes: Numbers) -> bool:
    return feature.levels is not None or pd.Series(codes).nunique() <= len(COLOURS)


def _bins(batch: Weighted, column: int) -> NDArray[Any]:
    """`[n]` a category's levels, or a number's quantile bins. Missing values are one more."""
    codes = pd.Series(batch.rows[:, column].cpu().numpy())
    if batch.schema.features[column].levels is None and codes.nunique() > _BINS:
        codes = pd.Series(np.ceil(codes.rank(pct=True) * _BINS))
    return np.asarray(pd.factorize(codes)[0])


def _spread(values: Numbers, keys: Sequence[NDArray[Any]]) -> float:
    """The pooled variance among rows with the same keys; infinite if too few rows share theirs."""
    groups = pd.Series(values).groupby(list(keys))
    freedom = len(values) - groups.ngroups
    if 2 * freedom < len(values):
        return np.inf
    return float(np.square(values - groups.transform("mean")).sum() / freedom)


def _partner(batch: Weighted, values: Numbers, column: int, others: list[int]) -> int | None:
    """The column that best tells why rows with like values of `column` differ, if any does."""
    bins, codes = _bins(batch, column), batch.rows.cpu().numpy()
    alone = _spread(values, [bins])
    spreads = {
        j: _spread(values, [bins, Split.of_feature(batch.schema.features[j], codes[:, j], 4).ids])
        for j in others
    }
    best = min(spreads, key=spreads.__getitem__, default=None)
    is_spread = alone > 1e-6 * values.var()
    return best if best is not None and is_spread and spreads[best] < _MOST_LEFT * alone else None


def _draw_axis(axes: Axes, feature: Feature, codes: Numbers) -> Numbers:
    """Label the horizontal axis, and give each row's place on it."""
    # Evenly spread, with no random state.
    jitter = np.arange(len(codes)) * _GOLDEN % 1 - 0.5
    is_apart = np.isnan(codes) | is_infinite(codes)
    if feature.levels is not None or len(np.unique(codes[~is_apart])) <= 2:
        split = Split.of_feature(feature, codes, _LEVELS)
        names = [wrapped(name, 18, 1) for name in split.names]
        tilt: dict[str, Any] = {}
        if len(names) * max(map(len, names)) > 36:
            tilt = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(names)), names, fontsize=8.5, **tilt)
        axes.set_xlim(-0.6, len(names) - 0.4)
        return np.asarray(split.ids + 0.5 * jitter)

    low, high = codes[~is_apart].min(), codes[~is_apart].max()
    count = 3 if is_apart.any() else 5
    locator = MaxNLocator(count + 1, steps=[1, 2, 5, 10], integer=feature.whole)
    ticks = np.array(locator.tick_values(low, high))
    ticks = ticks[(low <= ticks) & (ticks <= high)]
    labels = list(map(tick_text, ticks))
    if feature.datetime is not None:
        ticks = np.array([low, (low + high) / 2 if is_apart.any() else high])
        labels = [tick_name(feature, tick).replace(" ", "\n") for tick in ticks.tolist()]
    # A value that has no place on the axis gets a strip of its own, beyond a dotted line.
    places, width = codes.copy(), (high - low) / 4
    for number, code in enumerate(np.unique(codes[is_apart]).tolist(), 1):
        centre = high + width * number
        rows = np.isnan(codes) if np.isnan(code) else codes == code
        places[rows] = centre + 0.4 * width * jitter[rows]
        axes.axvline(centre - width / 2, color=PALE, linewidth=0.8, linestyle=":")
        ticks, labels = np.append(ticks, centre), [*labels, tick_name(feature, code)]
    axes.set_xticks(ticks, labels, fontsize=8.5)
    return places


def _draw_shaded(
    axes: Axes, dots: tuple[Any, ...], feature: Feature, codes: Numbers, style: dict[str, Any]
) -> None:
    """Dots in the colour of a number. Outliers would leave all the others in one shade."""
    finite = codes[~np.isnan(codes) & ~is_infinite(codes)]
    low, high = np.quantile(finite, [0.05, 0.95])
    if low == high:
        low, high = finite.min(), finite.max()
    shades: dict[str, Any] = {"cmap": LOW_TO_HIGH, "vmin": low, "vmax": high, "plotnonfinite": True}
    places, values, size = dots
    drawn = axes.scatter(places, values, size, codes.clip(low, high), **shades, **style)
    grey = " (grey: missing)" if np.isnan(codes).any() else ""
    draw_colour_bar(axes, drawn, feature.name + grey, "both")
    if feature.datetime is not None:
        ends = [tick_name(feature, end).partition(" ")[0] for end in (low, high)]
        drawn.colorbar.set_ticks([low, high], labels=ends)  # type: ignore[union-attr]
