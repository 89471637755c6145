"""The report as one HTML file that needs no network and runs no script."""

from itertools import compress, count
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.colors import to_hex

from xai_torch import __version__
from xai_torch.abductive.contrast import contrast_wording
from xai_torch.abductive.result import coverage_wording, wording
from xai_torch.calibration.result import estimate
from xai_torch.rules.conditions import value_text
from xai_torch.shapley.comparison import (
    NO_CHANGE,
    Comparison,
    cause,
    impossible_wording,
    largest_changes,
)
from xai_torch.shapley.result import Attribution, contributions
from xai_torch.viz import calibration, highlights, shapley
from xai_torch.viz.canvas import svg_of
from xai_torch.viz.charts import PLOTTED_ROWS, overall_charts
from xai_torch.viz.findings import PART_NAMES, Findings, RowFindings, overview
from xai_torch.viz.text import colour_of
from xai_torch.wording import aligned, counted, number

_MINIMALITY = {
    "none": "A shorter reason may exist.",
    "local": "For this row, none of these features can be left out.",
    "subset": "For this row, no smaller part of these features is enough.",
    "minimum": "For this row, no better set of features is enough.",
}


def render(findings: Findings) -> str:
    shared = {
        "findings": findings,
        "charts": overall_charts(findings),
        "part_names": PART_NAMES,
        "version": __version__,
    }
    if findings.words is not None:
        return _environment().get_template("text.html").render(**shared, **_text(findings))
    rows = [_row(findings, row) for row in findings.rows[:PLOTTED_ROWS]]
    return (
        _environment()
        .get_template("report.html")
        .render(**shared, overview=overview(findings), rows=rows)
    )


def render_highlights(findings: Findings) -> str:
    """The highlighted text alone, for a notebook."""
    return (
        _environment().get_template("highlights.html").render(findings=findings, **_text(findings))
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("xai_torch.viz", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    numbers = count()
    # matplotlib escapes the text inside its SVG.
    environment.filters["svg"] = lambda chart: Markup(svg_of(chart, f"chart{next(numbers)}"))
    environment.filters["signed"] = lambda value: number(value, signed=True)
    environment.filters["colour"] = lambda piece: to_hex(colour_of(piece), keep_alpha=True)
    return environment


def _text(findings: Findings) -> dict[str, Any]:
    values, reasons = highlights.parts_of(findings)
    conditions, claim = wording(reasons)
    return {
        "pieces": highlights.pieces(findings),
        "pairs": highlights.strongest_pairs(findings.screening, 3),
        "quantity": values.quantity.format(values.target),
        "values_heading": highlights.values_heading(values),
        "shapley_chart": shapley.bars(values),
        "conditions": conditions,
        "claim": claim,
    }


def _row(findings: Findings, row: RowFindings) -> dict[str, Any]:
    cells = zip(findings.schema.features, row.row.tolist(), strict=True)
    view: dict[str, Any] = {
        "findings": row,
        "cells": [(feature.name, value_text(feature, code)) for feature, code in cells],
        "prediction": number(row.prediction, 4)
        if row.decision is None
        else f"{row.prediction:.3f}",
    }
    if row.widened is not None:
        view["conditions"], view["claim"] = wording(row.widened)
        view["coverage"], view["minimality"] = (
            coverage_wording(row.widened),
            _MINIMALITY[str(row.widened.minimality)],
        )
    if row.contrast is not None:
        view["changes"], view["outcome"] = contrast_wording(row.contrast)
        view["were"] = [value for _, value in compress(view["cells"], row.contrast.mask.tolist())]
    if row.shapley is not None:
        view["story"], view["shapley_chart"] = _story(row.shapley), shapley.bars(row.shapley)
    if row.comparison is not None:
        view["rules_story"], view["comparison_chart"] = (
            _rules_story(row.comparison),
            shapley.side_by_side(row.comparison),
        )
    if row.calibrated is not None:
        view["estimate"], view["calibrated_chart"] = (
            estimate(row.calibrated),
            calibration.weights(row.calibrated),
        )
    return view


def _story(row: Attribution) -> str:
    """A row's Shapley values in a sentence or two."""
    lines = contributions(row, len(row.feature_names))[: len(row.feature_names)]
    base, largest = float(row.base_values), abs(lines[0][1])
    rows = counted(row.background_rows, "row")
    story = f"Over {rows} of the data, {row.quantity.format(row.target)} averages {aligned(base, largest or base)}."
    for verb, sign in (("raises", 1), ("lowers", -1)):
        # A change that would be written as 0 is not worth a sentence.
        if pulls := [(name, value) for name, value, _ in lines if sign * value > largest / 200]:
            story += f" Here {pulls[0][0]} {verb} it most, by {aligned(abs(pulls[0][1]), largest)}."
    return story if largest else f"{story} No feature moves it."


def _rules_story(row: Comparison) -> str:
    changes = [
        " ".join(filter(None, [row.feature_names[j], cause(row, j)]))
        for j in largest_changes(row, 2)
    ]
    story = f"Changed most: {', and then '.join(changes)}." if changes else NO_CHANGE
    return f"{story} {impossible_wording(row)}".strip()
