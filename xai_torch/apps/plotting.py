"""`plot`: any result as a figure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas.api.types import is_list_like

from xai_torch.anova.screening import Screening
from xai_torch.apps.report import Report
from xai_torch.calibration.reliability import Reliability
from xai_torch.core.explanation import Explanation
from xai_torch.errors import InputError, require_choice, require_number
from xai_torch.nim.surrogate import Surrogate
from xai_torch.shapley.interactions import Interactions
from xai_torch.shapley.result import Attribution
from xai_torch.viz import interactions
from xai_torch.viz.canvas import Chart, draw_into, figure_of
from xai_torch.viz.charts import (
    charts_of,
    nim_charts,
    pictures_of,
    plain_charts,
    require_same_players,
    row_picture,
)
from xai_torch.viz.cohort_bars import cohorts_chart, report_cohort_charts
from xai_torch.viz.dependence import Weighted, dependence_chart
from xai_torch.viz.findings import Findings, RowFindings, noun_of
from xai_torch.viz.images import image_chart
from xai_torch.viz.shapley import KINDS, quantity_of
from xai_torch.viz.text import text_charts

_USUAL_SMOOTHING = 0.05
_KINDS = [*KINDS, "dependence", "cohorts", "heatmap", "interactions", "matrix"]
_PICTURED_ROWS = 5


def plot(
    result: object,
    *,
    kind: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    feature: str | Sequence[str] | None = None,
    by: str | bool | None = True,
    cohorts: Any = None,
    terms: Sequence[Sequence[str]] | None = None,
    smooth: float = 0.0,
    target: Any = None,
    image: Any = None,
) -> Figure:
    """Draw a method's result, a NIM, a `Report` or one of its rows.

    Args:
        result: One row gives its own explanation, and several give each player's mean size.
            A result on images or sequences is drawn over them, up to nine in a grid.
        kind: `"bar"` for the chart that a table would get; `"waterfall"` or `"beeswarm"` for
            Shapley values; `"dependence"` or `"cohorts"` for those or calibrated weights;
            `"heatmap"` over an image or a sequence; `"interactions"` for the pairs of
            `Interactions`, a screening or a report, which `"matrix"` draws as a matrix also for an
            image or a sequence.
        ax: Your own axes to draw into, one for each chart. In one, several images or sequences
            are drawn as their mean, and a NIM as its importances.
        feature: For a dependence plot, a column or a group, or a list for a chart each; by default
            the strongest.
        by: The column that colours its dots. True takes the one that best explains their spread,
            if any does, and False none.
        cohorts: For a cohort plot, a column's name or a label for each row; by default a report's
            own cohorts, or else the model's decision.
        terms: Of a NIM, the shapes to draw; by default the importances and the leading terms of
            each order. A term with a group of features has no shape.
        smooth: For those, the width of a smoothing kernel, as a share of the data. True is 0.05.
        target: The class or output to draw; by default those that each term moves most.
        image: A picture to show beside one row's explanation: a tensor, an array or a PIL image.

    Returns:
        A matplotlib figure that pyplot does not know of, or that of `ax`. Save it with `savefig`.

    Example:
        >>> values = xt.LogicSHAP(model, X, background=10).explain(X[:1])
        >>> len(xt.plot(values, kind="waterfall").axes)
        1
    """
    if image is not None and isinstance(result, Explanation | Report) and len(result) != 1:
        raise InputError(
            f"An image goes with one row, not {len(result):,}. Pick one, as in `result[0]`."
        )
    result = result._detached() if isinstance(result, Explanation) else result
    width = _USUAL_SMOOTHING * smooth if isinstance(smooth, bool) else smooth
    require_number("smooth", width, "[0, 1]")
    places = None if ax is None else _axes_list(ax)
    as_one = places is not None and len(places) == 1
    kind = _kind_of_arguments(kind, feature is not None or by is not True, cohorts is not None)
    if terms is not None or width or target is not None:
        charts = nim_charts(result, terms, width, target)
    elif kind == "dependence":
        batch = _weighted_rows(result, kind)
        names: Any = feature if is_list_like(feature) else [feature]
        charts = [dependence_chart(batch, name, False if by is None else by) for name in names]
    elif kind == "cohorts":
        charts = _of_cohorts(result, cohorts)
    elif kind is not None:
        charts = _of_kind(result, kind, as_one)
    elif isinstance(result, Report):
        charts = _of_report(result)
    else:
        charts = pictures_of(result, as_one) or plain_charts(result)
        # Their first chart is the summary, and the others are details.
        if as_one and isinstance(result, Surrogate | Reliability):
            charts = charts[:1]
    if not charts:
        raise InputError("There is nothing to plot: no method explained this, or `terms` is empty.")
    charts = charts if image is None else [image_chart(image), *charts]
    if places is None:
        return figure_of(charts)
    if len(places) < len(charts):
        raise InputError(
            f"This makes {len(charts)} charts, so `ax` needs as many axes, not {len(places)}. Or "
            "plot one part, as in `report.shapley[0]`."
        )
    return draw_into(places, charts)


def _kind_of_arguments(kind: str | None, has_feature: bool, has_cohorts: bool) -> str | None:
    """An argument that only one kind has implies that kind."""
    if kind is not None:
        require_choice("kind", kind, _KINDS)
    owners = (
        ("dependence", "`feature` and `by` go", has_feature),
        ("cohorts", "`cohorts` goes", has_cohorts),
    )
    for owner, subject, is_given in owners:
        if is_given and kind not in (None, owner):
            raise InputError(f'{subject} with kind="{owner}", not "{kind}".')
        kind = owner if is_given else kind
    return kind


def _shapley_part(result: object) -> object:
    """The Shapley values that a larger result holds, or else the result."""
    if isinstance(result, Report | RowFindings) and result.shapley is not None:
        return result.shapley
    return result.attribution if isinstance(result, Interactions) else result


def _weighted_rows(result: object, kind: str) -> Weighted:
    result = _shapley_part(result)
    if not isinstance(result, Weighted):
        raise InputError(
            f'kind="{kind}" needs Shapley values, integrated gradients or calibrated weights, and '
            f"this {type(result).__name__} has none. For a NIM's shapes, pass `terms`."
        )
    if not len(result):
        raise InputError("There is nothing to plot: the result has no rows.")
    require_same_players(result)
    return result[:]


def _of_cohorts(result: object, cohorts: Any) -> list[Chart]:
    batch, charts = _weighted_rows(result, "cohorts"), []
    if isinstance(result, Report) and not is_list_like(cohorts):
        charts = report_cohort_charts(result._findings, quantity_of(batch), cohorts)
    return charts or [cohorts_chart(batch, cohorts)]


def _axes_list(ax: Any) -> list[Axes]:
    places: list[Any] = np.ravel(np.array(ax, object)).tolist()
    if not places or not all(isinstance(place, Axes) for place in places):
        raise InputError(f"`ax` is matplotlib's Axes or a list of them, not a {type(ax).__name__}.")
    return places


def _of_kind(result: object, kind: str, as_one: bool) -> list[Chart]:
    name = type(result).__name__
    if kind in ("interactions", "matrix"):
        return _of_pairs(result, kind, as_one)
    if kind == "heatmap":
        charts = pictures_of(result, as_one and not isinstance(result, Screening))
        if not charts:
            raise InputError(
                'kind="heatmap" is for one method\'s result on images or sequences, with players '
                f"that have a place in them. This {name} is none."
            )
        return charts[:1] if isinstance(result, Screening) else charts
    if kind == "bar" and isinstance(result, Explanation | Screening):
        return plain_charts(result)
    result = _shapley_part(result)
    if not isinstance(result, Attribution):
        raise InputError(f"`kind` is for Shapley values, such as `report.shapley`, not a {name}.")
    require_same_players(result)
    return [KINDS[kind](result)]


def _of_pairs(result: object, kind: str, as_one: bool) -> list[Chart]:
    nim = result._findings.surrogate if isinstance(result, Report) else None
    if nim is not None and not getattr(result, "interactions", None):
        # As on the page, a pair's one number is its share in the surrogate.
        return [interactions.surrogate_matrix(nim)]
    if isinstance(result, Report | RowFindings):
        result = result.interactions or getattr(result, "screening", None) or result
    if not isinstance(result, Interactions | Screening):
        raise InputError(
            f"kind={kind!r} needs pairs, and this {type(result).__name__} has none. Get them from "
            "`LogicSHAP.interactions(rows)` or `MetaANOVA.screen()`."
        )
    is_overall = isinstance(result, Screening)
    if kind == "interactions" and (pictures := pictures_of(result, as_one or is_overall)):
        return pictures
    if isinstance(result, Screening):
        return [interactions.screening_matrix(result)]
    return plain_charts(result)


def _of_report(report: Report) -> list[Chart]:
    findings = report._findings
    if findings.words is not None:
        overall = text_charts(findings)
        charts = [*overall["text"], *charts_of(report.shapley), *overall["interactions"]]
        return charts + overall.get("tokens", [])
    if len(report) and report[0].image is None and row_picture(report[0]) is not None:
        charts = []
        for row in findings.rows[:_PICTURED_ROWS]:
            picture, *others = charts_of(row)
            title = f"{noun_of(findings.schema).capitalize()} {row.name}. {row.verdict}"
            charts += [replace(picture, title=title, starts_line=True), *others]
        last = _of_screening(findings)
        if findings.surrogate is not None:
            last.append(interactions.surrogate_matrix(findings.surrogate))
        last += [] if report.reliability is None else charts_of(report.reliability)
        return charts + [replace(chart, starts_line=not i) for i, chart in enumerate(last)]
    reasons = report.widened or report.reasons
    results: list[Any] = [findings.surrogate, reasons, report.contrast]
    results += [report.shapley, report.comparison, report.calibrated, report.reliability]
    charts = [chart for part in results if part is not None for chart in charts_of(part)]
    return _of_screening(findings) + charts


def _of_screening(findings: Findings) -> list[Chart]:
    """Beside a surrogate, only the map of an input: its terms would get a second number."""
    if findings.screening is None:
        return []
    if findings.surrogate is None:
        return charts_of(findings.screening)
    return pictures_of(findings.screening)[:1]
