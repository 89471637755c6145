"""The report as one HTML file that needs no network and runs no script."""

from itertools import compress
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.colors import to_hex

from xai_torch.abductive.contrast import Contrast, contrast_wording
from xai_torch.abductive.result import coverage_wording, wording
from xai_torch.calibration.results import estimate
from xai_torch.data.feature_box import differs
from xai_torch.errors import listing
from xai_torch.rules.conditions import value_text
from xai_torch.shapley.result import (
    NO_CHANGE,
    Attribution,
    Comparison,
    cause,
    contributions,
    impossible_wording,
    largest_changes,
)
from xai_torch.version import VERSION
from xai_torch.viz.canvas import Chart
from xai_torch.viz.findings import (
    PART_NAMES,
    Findings,
    RowFindings,
    noun_of,
    overview,
    part_of,
    share_text,
)
from xai_torch.viz.regions import shows
from xai_torch.viz.rendering import ReportCharts
from xai_torch.viz.text import colour_of, page_parts
from xai_torch.wording import aligned, counted, number

# A smaller share of a value is left out of a sentence.
_NOTABLE_ERROR = 0.1
_MINIMALITY = {
    "none": "A shorter reason may exist.",
    "local": "For this {noun}, none of these {part}s can be left out.",
    "subset": "For this {noun}, no smaller part of these {part}s is enough.",
    "minimum": "For this {noun}, no better set of {part}s is enough.",
}


def render(findings: Findings, charts: ReportCharts) -> str:
    environment = _environment()
    # matplotlib escapes the text inside its SVG.
    environment.filters["svg"] = lambda chart: Markup(charts.svg(chart))
    shared = {
        "findings": findings,
        "charts": charts.overall,
        "part_names": PART_NAMES,
        "version": VERSION,
    }
    if findings.words is not None:
        return environment.get_template("text.html").render(**shared, **page_parts(findings))
    rows = [_row(findings, findings.rows[i], parts) for i, parts in enumerate(charts.rows)]
    words = {"noun": noun_of(findings.schema), "part": part_of(findings.schema)}
    return environment.get_template("report.html").render(
        **shared, **words, overview=overview(findings), rows=rows, groups=_groups(findings)
    )


def render_highlights(findings: Findings) -> str:
    """The highlighted text alone, for a notebook."""
    return (
        _environment()
        .get_template("highlights.html")
        .render(findings=findings, **page_parts(findings))
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("xai_torch.viz", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["signed"] = lambda value: number(value, signed=True)
    environment.filters["share"] = share_text
    environment.filters["colour"] = lambda piece: to_hex(colour_of(piece), keep_alpha=True)
    return environment


def _groups(findings: Findings) -> list[tuple[str, str]]:
    """The name and the members of each player that is not just one feature."""
    players, schema = findings.players, findings.schema
    groups: list[tuple[str, str]] = []
    if len(schema.shape) > 1:
        # The pictures show where the players lie, and a layer's elements say nothing.
        return groups
    for name, members in zip(players.names, players.features, strict=True):
        if len(members) > 1 or name != schema.features[members[0]].name:
            groups.append((name, listing(schema.features[j].name for j in members)))
    return groups


def _row(findings: Findings, row: RowFindings, charts: dict[str, list[Chart]]) -> dict[str, Any]:
    prediction = number(row.prediction, 4) if row.decision is None else f"{row.prediction:.3f}"
    view: dict[str, Any] = {"findings": row, "prediction": prediction, "cells": []}
    view["picture"] = charts["picture"][0] if "picture" in charts else None
    # The elements of an image or a sequence are too many to list, and say little.
    if len(findings.schema.shape) == 1:
        cells = zip(findings.schema.features, row.row.tolist(), strict=True)
        view["cells"] = [(feature.name, value_text(feature, code)) for feature, code in cells]
    # Regions have no ranges to widen.
    reasons = row.widened or row.reasons
    if reasons is not None:
        view["conditions"], view["claim"] = wording(reasons)
        view["coverage"] = None if reasons.coverage is None else coverage_wording(reasons)
        words = {"noun": noun_of(findings.schema), "part": part_of(findings.schema)}
        view["minimality"] = _MINIMALITY[str(reasons.minimality)].format(**words)
        view["reason_pictures"] = charts["reasons"] if shows(reasons) else []
    if row.contrast is not None:
        view["changes"], view["outcome"] = contrast_wording(row.contrast)
        view["were"] = _present_values(row.contrast, view["cells"])
        has_pictures = row.contrast.found and shows(row.contrast)
        view["contrast_pictures"] = charts["contrast"] if has_pictures else []
    shown = np.arange(len(view["cells"]))[findings.schema.shown_features(row.row)]
    view["cells"] = [view["cells"][j] for j in shown]
    if row.shapley is not None:
        view["story"], view["shapley_chart"] = _story(row.shapley), charts["shapley"][0]
        view["is_drawn_over"] = shows(row.shapley)
        view["start"] = row.shapley._start
    if row.comparison is not None:
        view["rules_story"] = _rules_story(row.comparison)
        view["comparison_chart"] = charts["comparison"][0]
    if row.calibrated is not None:
        view["estimate"] = estimate(row.calibrated)
        view["calibrated_chart"] = charts["calibrated"][0]
        view["is_drawn_over"] = shows(row.calibrated)
    if row.interactions is not None:
        view["interactions_chart"] = charts["interactions"][0]
    return view


def _present_values(row: Contrast, cells: list[tuple[str, str]]) -> list[str]:
    """For each player that a contrast changes, what its changed features are now, if listed."""
    is_changed = differs(row.witnesses, row.rows).tolist()
    return [
        ", ".join(cells[j][1] for j in members if cells and is_changed[j])
        for members in compress(row.players.features, row.mask.tolist())
    ]


def _story(row: Attribution) -> str:
    """A row's Shapley values in a sentence or two."""
    lines = contributions(row, len(row.feature_names))[: len(row.feature_names)]
    base, largest = float(row.base_values), abs(lines[0][1])
    quantity, start = row.quantity.format(row.target), aligned(base, largest or base)
    if row._start == "baseline":
        story = f"At the baseline, {quantity} is {start}."
    else:
        rows = counted(row.background_rows, noun_of(row.schema))
        story = f"Over {rows} of the data, {quantity} averages {start}."
    for verb, sign in (("raises", 1), ("lowers", -1)):
        # A change that would be written as 0 is not worth a sentence.
        pulls = [line for line in lines if sign * line[1] > max(largest / 200, 2 * line[2])]
        if pulls:
            name, value, error = pulls[0]
            doubt = f" ± {aligned(error, largest)}" if error > _NOTABLE_ERROR * abs(value) else ""
            story += f" Here {name} {verb} it most, by {aligned(abs(value), largest)}{doubt}."
    if not row._is_sure.any():
        return f"{story} No {part_of(row.schema)} moves it by more than the error of sampling."
    return story if largest else f"{story} No {part_of(row.schema)} moves it."


def _rules_story(row: Comparison) -> str:
    changes = [
        " ".join(filter(None, [row.feature_names[j], cause(row, j)]))
        for j in largest_changes(row, 2)
    ]
    story = f"Changed most: {', and then '.join(changes)}." if changes else NO_CHANGE
    return f"{story} {impossible_wording(row)}".strip()
