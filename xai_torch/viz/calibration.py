"""Charts of calibrated weights and alternatives, and the reliability diagram."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from matplotlib.transforms import Affine2DBase, ScaledTranslation, blended_transform_factory

from xai_torch.calibration.reliability import Reliability
from xai_torch.calibration.results import (
    Alternatives,
    CalibratedExplanation,
    CalibratedPrediction,
    furthest,
    headline,
    largest_weights,
)
from xai_torch.viz.canvas import (
    BARS,
    INK,
    LOWERS,
    NEUTRAL,
    RAISES,
    Chart,
    bar_chart,
    draw_ranges,
    lined_chart,
    mean_size_chart,
    tick_text,
    wrapped,
)
from xai_torch.wording import aligned

_BAND = "#c9d6e0"
_STRIP = 0.6


def weights(result: CalibratedExplanation) -> Chart:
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

    return Chart(bars.title, draw, bars.height + _STRIP)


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


def alternatives(result: Alternatives) -> Chart:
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


def reliability(result: Reliability) -> Chart:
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
