"""Each player's mean attribution in each cohort of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from pandas.api.types import is_hashable, is_list_like
from torch import Tensor

from xai_torch.data.layouts import as_array
from xai_torch.errors import InputError
from xai_torch.viz.canvas import BARS, Chart, draw_legend, legend_height, lined_chart
from xai_torch.viz.dependence import Weighted, column_named, weights_of
from xai_torch.viz.dots import INK
from xai_torch.viz.findings import Findings
from xai_torch.viz.intervals import group_margins
from xai_torch.viz.shapley import Numbers, quantity_of
from xai_torch.viz.splits import COLOURS, Split


def cohorts_chart(batch: Weighted, cohorts: Any) -> Chart:
    """By a column's name, by a label for each row, or else by the model's decision."""
    column, split = _split(batch, cohorts)
    noun, weights = weights_of(batch)
    members = [split.ids == place for place in range(len(split.names))]
    groups = [weights[rows] for rows in members]
    means = np.stack([[group.mean(0) for group in groups], group_margins(groups)], 1)
    names = [
        f"{name} (n = {rows.sum():,})" for name, rows in zip(split.names, members, strict=True)
    ]
    quantity = quantity_of(batch)
    return _means_chart(noun, quantity, column, names, batch.feature_names, means, split.colours)


def report_cohort_charts(findings: Findings, quantity: str, column: Any) -> list[Chart]:
    """The report's own breakdowns, by one `column` or by all. Those rest on more than its rows."""
    charts = []
    for found in findings.cohorts:
        is_wanted = column is None or str(column) == found.column
        if found.effects is None or found.margins is None or not is_wanted:
            continue
        # A cohort of too few rows has no means. Of many, the largest are drawn.
        has_means = np.asarray(np.isfinite(found.effects).all(1))
        sizes = found.groups["rows"].where(has_means).dropna()
        shown = sorted(sizes.nlargest(len(COLOURS)).index)
        lines = found.groups.iloc[shown].to_dict("records")
        names = [f"{line['cohort']} (n = {line['explained']:,})" for line in lines]
        means, colours = np.stack([found.effects, found.margins], 1)[shown], COLOURS[: len(shown)]
        title = found.column
        if len(shown) < len(found.groups):
            title += f", for {len(shown)} of {len(found.groups)} cohorts"
        if shown:
            players = list(findings.players.names)
            charts.append(
                _means_chart("Shapley value", quantity, title, names, players, means, colours)
            )
    return charts


def _split(batch: Weighted, cohorts: Any) -> tuple[str, Split]:
    most = len(COLOURS)
    if cohorts is None:
        is_regression = (batch.target.dtype.kind, batch.predicted_class.dtype.kind) == ("i", "f")
        split = Split.of_labels(batch.predicted_class, most, are_classes=not is_regression)
        return "prediction" if is_regression else "decision", split
    if not is_list_like(cohorts):
        column = column_named(batch, "cohorts", cohorts)
        feature = batch.schema.features[column]
        return feature.name, Split.of_feature(feature, batch.rows[:, column].cpu().numpy(), most)
    labels = cohorts.tolist() if isinstance(cohorts, Tensor) else cohorts
    if as_array("`cohorts`", labels).ndim != 1 or len(labels) != len(batch):
        raise InputError(
            f"`cohorts` is a column's name, or a label for each of the {len(batch):,} rows. This "
            f"has the shape {list(np.shape(labels))}."
        )
    if not all(map(is_hashable, labels)):
        raise InputError("Each label in `cohorts` must be one value, such as a text or a number.")
    return str(getattr(cohorts, "name", None) or "cohort"), Split.of_labels(labels, most)


def _means_chart(
    noun: str,
    quantity: str,
    column: str,
    cohorts: Sequence[str],
    players: Sequence[str],
    estimates: Numbers,
    colours: Sequence[str],
) -> Chart:
    """The players that move some cohort most, from `[cohorts, 2, players]` means and margins."""
    means, errors = estimates[:, 0], estimates[:, 1]
    shown = np.argsort(-np.abs(means).max(0), kind="stable")[:BARS]
    thickness = 0.8 / len(cohorts)

    def draw(axes: Axes) -> None:
        for place, colour in enumerate(colours):
            heights = np.arange(len(shown)) - 0.4 + thickness * (place + 0.5)
            axes.barh(heights, means[place, shown], thickness, color=colour)
            ends = means[place, shown] + [[-1], [1]] * errors[place, shown]
            axes.hlines(heights, *ends, color=INK, linewidth=0.8)
        axes.axvline(0, color=INK, linewidth=0.7)
        draw_legend(axes, "", cohorts, colours, "s")

    title, label = f"Mean {noun}s by {column}", f"Mean change in {quantity}, with 95% intervals"
    names = [players[j] for j in shown]
    chart = lined_chart(title, label, names, [], draw, least_lines=(len(cohorts) + 2) // 2)
    room = legend_height(cohorts, has_title=False)
    return Chart(title, chart.draw, chart.height + room, room)
