"""Which charts show which result, and those of reasons, contrasts and calibration."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from matplotlib.transforms import Affine2DBase, ScaledTranslation, blended_transform_factory

from xai_torch.abductive.contrast import Contrast, contrast_wording, each_option, moves
from xai_torch.abductive.result import Enumeration, Reasons, coverage_wording, wording
from xai_torch.anova.corpus import CorpusScreening
from xai_torch.anova.screening import Screening
from xai_torch.anova.word_surrogate import WordSurrogate
from xai_torch.anova.words import WordScreening
from xai_torch.calibration.reliability import Reliability
from xai_torch.calibration.results import (
    Alternatives,
    CalibratedExplanation,
    CalibratedPrediction,
    furthest,
    headline,
    largest_weights,
)
from xai_torch.core.explanation import Explanation
from xai_torch.data.terms import named, positions_of
from xai_torch.errors import InputError, listing
from xai_torch.evaluation.concept_report import ConceptReport
from xai_torch.evaluation.interventions import InterventionCurve
from xai_torch.evaluation.result import Faithfulness
from xai_torch.nim.result import TermContributions, has_shape
from xai_torch.nim.surrogate import Surrogate
from xai_torch.shapley.interactions import Interactions
from xai_torch.shapley.result import Attribution, Comparison
from xai_torch.shapley.tokens import TokenAttribution
from xai_torch.viz import concepts, interactions, regions, shapley, terms, text
from xai_torch.viz.canvas import (
    BARS,
    OVERALL_BARS,
    Chart,
    bar_chart,
    column_means,
    draw_ranges,
    lined_chart,
    mean_size_chart,
    tick_text,
    wrapped,
)
from xai_torch.viz.dots import INK, LOWERS, NEUTRAL, RAISES
from xai_torch.viz.faithfulness import curves_chart
from xai_torch.viz.findings import LOCAL_PARTS, RowFindings, WithheldContrast, is_withheld
from xai_torch.viz.images import image_chart, is_picture
from xai_torch.wording import aligned, counted, number, term_name

PLOTTED_TERMS = 60
_CONDITIONS, _CARD_LINES = 24, 8
_BAND = "#c9d6e0"
_STRIP = 0.6


def require_one_unit(result: object) -> None:
    """A regressor's outputs have different units, so a chart of several rows is for one of them."""
    if not isinstance(result, Explanation) or len(result) < 2:
        return
    # A classifier's target is a label, as its prediction is.
    is_regression = (result.target.dtype.kind, result.predicted_class.dtype.kind) == ("i", "f")
    are_steps = result.step is not None and np.array_equal(result.step, result.target)
    outputs = sorted(set(result.target.tolist())) if is_regression and not are_steps else []
    if len(outputs) > 1:
        raise InputError(
            f"These rows explain different outputs ({listing(outputs)}), which one chart cannot "
            f"average. Plot one at a time, as in `result[result.target == {outputs[0]}]`."
        )


def charts_of(result: object) -> list[Chart]:
    """The usual charts: over the input for an image or a sequence, and else the plain ones."""
    return pictures_of(result) or plain_charts(result)


def pictures_of(result: object, as_one: bool = False) -> list[Chart]:
    """A result drawn over its images or sequences; none if it has no such picture.

    Args:
        as_one: Several rows give the mean of them, and not a grid.
    """
    if isinstance(result, Screening):
        is_drawable = result._backdrop and regions.is_drawable(*result._backdrop[:2])
        charts = regions.screening_charts(result) if is_drawable else []
        return charts[-1:] if as_one else charts
    if type(result) not in _PICTURES or not regions.shows(cast(Explanation, result)):
        return []
    rows = cast(Explanation, result)
    chart_of, label = _PICTURES[type(result)]
    if len(rows) > (1 if as_one else regions.GRID_ROWS):
        require_one_unit(result)
    if as_one and label and len(rows) > 1:
        return [regions.mean_chart(rows, label)]
    return regions.grid(rows, chart_of, label)


def row_picture(row: RowFindings) -> Chart | None:
    """The explained image or sequence itself, or the image behind a row of concepts."""
    if row.image is not None:
        return image_chart(row.image) if is_picture(row.image) else None
    parts = (getattr(row, part) for part in LOCAL_PARTS)
    schema = next((part.schema for part in parts if part is not None), None)
    is_drawable = schema is not None and regions.is_drawable(schema)
    return regions.input_chart(schema, row.row) if schema and is_drawable else None


def require_same_players(result: object) -> None:
    """For a chart with a line for each player over several rows."""
    require_one_unit(result)
    if isinstance(result, Explanation) and len(result) > 1 and result.players.varies:
        raise InputError(
            "Superpixels differ from image to image, so this chart cannot join them. Plot one "
            "image, as in `result[0]`, or leave out `kind`."
        )


def plain_charts(result: object) -> list[Chart]:
    require_same_players(result)
    if type(result) in _CHARTS:
        return [_CHARTS[type(result)](result)]
    if isinstance(result, Reliability):
        return [_reliability_chart(result), *_range_charts(result)]
    if isinstance(result, ConceptReport):
        return concepts.report_charts(result)
    if isinstance(result, CorpusScreening):
        return text.corpus_charts(result)
    if isinstance(result, RowFindings):
        return list(chain.from_iterable(row_charts(result).values()))
    return nim_charts(result, None, 0.0, None)


def row_charts(row: RowFindings) -> dict[str, list[Chart]]:
    """A row's own `picture`, if it has one, and the charts of each part that it has."""
    parts = {
        "reasons": row.widened or row.reasons,
        "contrast": row.contrast,
        "shapley": row.shapley,
        "comparison": row.comparison,
        "interactions": row.interactions,
        "calibrated": row.calibrated,
    }
    charts = {name: charts_of(part) for name, part in parts.items() if part is not None}
    picture = row_picture(row)
    return charts if picture is None else {"picture": [picture], **charts}


def nim_charts(
    nim: object, wanted: Sequence[Sequence[str]] | None, smooth: float, target: Any
) -> list[Chart]:
    if not isinstance(nim, Surrogate):
        raise InputError(
            f"plot takes a method's result, a NIM or a Report, not a {type(nim).__name__}."
            if wanted is None and not smooth and target is None
            else "`terms`, `smooth` and `target` are for a NIM, such as `report.surrogate`."
        )
    if wanted is None:
        leaders = terms.leading_terms(nim, (3, 2, 1, 1))
        return [
            terms.importance_chart(nim),
            *terms.shape_charts(nim, leaders, smooth, target),
        ]
    chosen = [named(term, nim.players.names) for term in positions_of(wanted, nim.players.names)]
    absent = [term_name(term) for term in chosen if term not in nim.terms]
    if absent:
        present = listing(map(term_name, nim.terms))
        raise InputError(f"This NIM has no term {listing(absent)}. Its terms: {present}.")
    shapeless = [term_name(term) for term in chosen if not has_shape(nim.grid, term)]
    if shapeless:
        raise InputError(
            f"A group of features has no axis to plot along, so {listing(shapeless)} has no shape. "
            "Plot `nim.explain(rows)` for the terms' values."
        )
    if len(chosen) > PLOTTED_TERMS:
        raise InputError(f"A figure holds up to {PLOTTED_TERMS} terms, not {len(chosen)}.")
    return terms.shape_charts(nim, chosen, smooth, target)


def _reasons_chart(result: Reasons) -> Chart:
    if len(result) != 1:
        return _shares_chart("Reasons that hold the feature", result)
    row = result[0]
    conditions, claim = wording(row)
    coverage = f". It {coverage_wording(row)}" if row.coverage is not None else ""
    return _conditions_chart(
        f"This alone {claim}{coverage}", conditions or ["No feature is needed"]
    )


def _contrast_chart(result: Contrast) -> Chart:
    if len(result) != 1:
        return _shares_chart("Contrasts that change the feature", result)
    options = each_option(result[0])
    outcome = contrast_wording(options[0])[1]
    if len(options) == 1:
        changes = contrast_wording(options[0])[0] if is_withheld(options[0]) else moves(options[0])
        return _conditions_chart(outcome, changes or ["No contrast"])
    cards = []
    for place, option in enumerate(options):
        lines = [wrapped(text, 56, 2) for text in moves(option)]
        if len(lines) > _CARD_LINES:
            lines[_CARD_LINES - 1 :] = [f"and {len(lines) - _CARD_LINES + 1:,} more"]
        heading = wrapped(f"{place + 1}. {contrast_wording(option)[1]}", 56, 2)
        cards.append("\n".join([heading, *lines]))
    return _cards_chart(f"Any one of these {len(options)} options is enough", cards)


def _enumeration_chart(result: Enumeration) -> Chart:
    counts = Counter(chain.from_iterable(result.axps)).most_common(OVERALL_BARS)
    title = f"Features in {counted(len(result.axps), 'minimal reason')}"
    if not result.complete:
        title += " found so far"
    names, shares = [name for name, _ in counts], [count / len(result.axps) for _, count in counts]
    return bar_chart(title, "Reasons that hold the feature", names, shares, percent=True)


def _shares_chart(label: str, result: Reasons | Contrast) -> Chart:
    title = f"{label}, over {counted(len(result), 'row')}"
    return column_means(title, label, result.feature_names, result.mask, percent=True)


def _conditions_chart(title: str, conditions: list[str]) -> Chart:
    shown = [wrapped(text, 56, 3) for text in conditions[:_CONDITIONS]]
    if len(conditions) > _CONDITIONS:
        shown.append(f"and {len(conditions) - _CONDITIONS:,} more")
    return _cards_chart(title, shown)


def _cards_chart(title: str, shown: list[str]) -> Chart:
    lines = max(text.count("\n") for text in shown)

    def draw(axes: Axes) -> None:
        box = {"boxstyle": "round,pad=0.3", "facecolor": "#eef3f7", "edgecolor": NEUTRAL}
        for place, condition in enumerate(shown):
            axes.text(0.5, place, condition, ha="center", va="center", bbox=box)
        axes.set_ylim(len(shown) - 0.4, -0.6)
        axes.set_axis_off()

    return Chart(title, draw, 0.6 + (0.34 + 0.16 * lines) * len(shown))


def weights_chart(result: CalibratedExplanation) -> Chart:
    if len(result) != 1:
        return mean_size_chart("calibrated weight", result.feature_names, result.feature_weights)
    row = result[0]
    names, values, lows, highs = zip(*largest_weights(row, BARS + 1), strict=True)
    label = f"Weight in {row.quantity.format(row.target)}{_on_infinity(lows)}"
    bars = bar_chart(
        headline(row), label, names, values, list(zip(lows, highs, strict=True)), signed=True
    )

    def draw(axes: Axes) -> None:
        bars.draw(axes)
        # It is placed in inches, or the layout would leave a short chart too little room for it.
        inches_above = axes.figure.dpi_scale_trans + ScaledTranslation(
            0, 1, cast(Affine2DBase, axes.transAxes)
        )
        strip = axes.inset_axes(
            (0, 0.35, 1, 0.2), transform=blended_transform_factory(axes.transAxes, inches_above)
        )
        _draw_prediction(strip, row)

    return Chart(bars.title, draw, bars.height + _STRIP, _STRIP)


def _weights_map(row: CalibratedExplanation) -> Chart:
    label = f"Calibrated weight in {row.quantity.format(row.target)}"
    return regions.heat_chart(row, headline(row), label)


def _on_infinity(ends: Sequence[float]) -> str:
    return "" if np.isfinite(ends).all() else " (no line: an infinite interval)"


def _draw_prediction(strip: Axes, row: CalibratedPrediction) -> None:
    point, ends = float(row.prediction), np.array(row.prediction_interval.tolist())
    reach = float(np.abs(ends - point)[np.isfinite(ends)].max(initial=0)) or abs(point) or 1.0
    limits = (0, 1) if row.confidence is None else (point - 1.3 * reach, point + 1.3 * reach)
    strip.axvspan(*ends.clip(*limits), color=_BAND)
    strip.plot([point], [0], "D", color=INK, markersize=5, clip_on=False)
    strip.set_xlim(*limits)
    strip.set_yticks([0], ["calibrated prediction"], fontsize=9, fontweight="bold")
    strip.tick_params(axis="y", length=0)
    strip.spines["left"].set_visible(False)
    strip.xaxis.set_major_locator(MaxNLocator(3 if row.confidence else 2))
    strip.xaxis.set_major_formatter(FuncFormatter(tick_text))
    text = aligned(point, 0.1 if row.confidence is None else point)
    strip.text(
        1.03, 0.5, text, transform=strip.transAxes, va="center", fontsize=9, fontweight="bold"
    )


def _alternatives_chart(result: Alternatives) -> Chart:
    if len(result) != 1:
        changes = result.alternative_predictions - result.prediction[:, None]
        sizes = changes.abs().nanmean(0).nan_to_num(0.0)
        return mean_size_chart("change", result.conditions, sizes.expand(len(result), -1))
    row = result[0]
    present = float(row.prediction)
    lines = [("as it is", present, *row.prediction_interval.tolist()), *furthest(row, BARS + 1)]
    names, points, lows, highs = zip(*lines, strict=True)

    def draw(axes: Axes) -> None:
        if np.isfinite([lows[0], highs[0]]).all():
            axes.axvspan(lows[0], highs[0], color=_BAND, alpha=0.6, linewidth=0)
        axes.axvline(present, color=NEUTRAL, linewidth=0.8)
        draw_ranges(axes, range(len(lines)), list(zip(lows, highs, strict=True)))
        colours = [
            RAISES if point > present else LOWERS if point < present else INK for point in points
        ]
        axes.scatter(points, range(len(lines)), 34, colours, zorder=3)

    size = 0.1 if row.confidence is None else max(map(abs, points))
    texts = [aligned(point, size) for point in points]
    quantity = row.quantity.format(row.target)
    label = f"Calibrated, {quantity}{_on_infinity(lows)}"
    return lined_chart(f"With one change, {quantity} would be", label, names, texts, draw)


def _reliability_chart(result: Reliability) -> Chart:
    points, is_coverage = result.to_frame(), result.coverage is not None
    styles = {"before": (RAISES, result.error_before), "after": (LOWERS, result.error_after)}

    def draw(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color=INK, linewidth=0.8, linestyle=":")
        for stage, curve in points.groupby("stage", sort=False):
            colour, error = styles[str(stage)]
            stated, observed = curve["stated"], curve["observed"]
            label = f"{stage}: mean error {error or 0:.3f}"
            axes.plot(stated, observed, color=colour, linewidth=1, alpha=0.4, label=label)
            areas = 20 if is_coverage else 6 + 90 * np.sqrt(curve["rows"] / result.n_rows)
            axes.scatter(stated, observed, areas, colour, linewidths=0, zorder=3)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel(
            "Stated coverage" if is_coverage else wrapped(f"Stated {result.quantity}", 44)
        )
        axes.set_ylabel("True values inside" if is_coverage else "How often it came true")
        if not is_coverage:
            axes.legend(
                loc="lower left", bbox_to_anchor=(-0.15, 1), ncols=2, frameon=False, fontsize=8.5
            )

    title = f"{'Coverage' if is_coverage else 'Reliability'} on {result.n_rows:,} held-out rows"
    return Chart(title, draw, 3.4)


def _range_charts(result: Reliability) -> list[Chart]:
    """A regressor's coverage in each range of its predictions, if there are several."""
    ranges, stated = result.by_range, result.confidence
    if ranges is None or stated is None or len(ranges) < 2:
        return []
    ends = zip(ranges["low"], ranges["high"], strict=True)
    names = [" to ".join(dict.fromkeys([number(low), number(high)])) for low, high in ends]
    figures = zip(ranges["coverage"], ranges["width"], strict=True)
    texts = [f"{share:.0%}, width {number(width)}" for share, width in figures]

    def draw(axes: Axes) -> None:
        colours = np.where(ranges["coverage"] < ranges["least"], RAISES, LOWERS).tolist()
        # Dots, since the axis starts near the stated coverage and bars would have to start at 0.
        places, shares = range(len(ranges)), ranges["coverage"]
        axes.hlines(places, stated, shares, colours, linewidth=2)
        axes.scatter(shares, places, 45, colours, zorder=3, clip_on=False)
        axes.axvline(stated, color=INK, linewidth=1, linestyle=":")
        reach = max(min(0.14, 2 * (1 - stated)), 1.15 * (shares - stated).abs().max())
        axes.set_xlim(max(0, stated - reach), min(1 + reach / 10, stated + reach))

    label = f"True values inside the {stated * 100:g}% interval (dotted)"
    return [lined_chart("Coverage by range of the prediction", label, names, texts, draw, True)]


_CHARTS: dict[type, Any] = {
    Screening: terms.screening_chart,
    WordScreening: text.pairs_chart,
    TokenAttribution: text.tokens_chart,
    WordSurrogate: text.surrogate_chart,
    TermContributions: terms.terms_chart,
    Reasons: _reasons_chart,
    Contrast: _contrast_chart,
    WithheldContrast: _contrast_chart,
    Enumeration: _enumeration_chart,
    Attribution: shapley.bars,
    Interactions: interactions.matrix,
    Faithfulness: curves_chart,
    Comparison: shapley.side_by_side,
    CalibratedExplanation: weights_chart,
    Alternatives: _alternatives_chart,
    InterventionCurve: concepts.curve_chart,
}
# The picture of one row, and the label of the mean over several.
_PICTURES: dict[type, tuple[Any, str | None]] = {
    Attribution: (shapley.heat_map, "Mean size of the attribution"),
    CalibratedExplanation: (_weights_map, "Mean size of the calibrated weight"),
    Interactions: (interactions.links_chart, None),
    Reasons: (regions.reason_chart, "Share of the reasons that hold it"),
    Contrast: (regions.contrast_chart, "Share of the contrasts that change it"),
}
_PICTURES[WithheldContrast] = _PICTURES[Contrast]
