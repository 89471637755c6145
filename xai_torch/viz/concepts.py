"""Charts of the experiments on a concept model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator, PercentFormatter

from xai_torch.evaluation.concept_report import ConceptReport, leakage_wording
from xai_torch.evaluation.interventions import POLICIES, InterventionCurve
from xai_torch.viz.canvas import (
    OVERALL_BARS,
    Chart,
    bar_chart,
    draw_colour_bar,
    lined_chart,
    wrapped,
)
from xai_torch.viz.dots import INK, LOWERS, NEUTRAL, RAISES

_STYLES = {"random": (NEUTRAL, ":"), "uncertainty": (LOWERS, "-"), "shapley": (RAISES, "--")}
_SHARES = LinearSegmentedColormap.from_list("shares", ["white", INK])
_SIGNED = LinearSegmentedColormap.from_list("signed", [LOWERS, "white", RAISES])
_MOST_CLASSES, _MOST_CONCEPTS = 20, 16


def report_charts(report: ConceptReport) -> list[Chart]:
    return [
        curves_chart(list(report.curves.values())),
        _accuracy_chart(report.accuracy),
        _leakage_chart(report),
        _matrix_chart(report.found, "Where the model finds each concept", "Share of the class"),
        _matrix_chart(
            report.annotated, "Where each concept truly is", "Share of the class", report.found
        ),
        _matrix_chart(
            report.shapley,
            "What each concept adds to the true class",
            f"Mean Shapley value, in {report.quantity}",
            signed=True,
        ),
    ]


def curve_chart(curve: InterventionCurve) -> Chart:
    return curves_chart([curve])


def curves_chart(curves: Sequence[InterventionCurve]) -> Chart:
    def draw(axes: Axes) -> None:
        for curve in curves:
            colour, line = _STYLES[curve.policy]
            accuracy, error = np.asarray(curve), curve.stderr.cpu().numpy()
            counts = np.arange(len(accuracy))
            axes.fill_between(
                counts, accuracy - error, accuracy + error, color=colour, alpha=0.12, linewidth=0
            )
            axes.plot(counts, accuracy, line, color=colour, label=POLICIES[curve.policy])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel="Concepts corrected in each image", ylabel="Accuracy of the label")
        axes.legend(frameon=False, fontsize=8.5)

    return Chart("Accuracy as concepts are corrected", draw)


def _accuracy_chart(accuracy: pd.DataFrame) -> Chart:
    lines = accuracy.dropna(subset="accuracy").nsmallest(OVERALL_BARS, "accuracy")

    def draw(axes: Axes) -> None:
        places = range(len(lines))
        colours = np.where(lines["accuracy"] > lines["majority"], LOWERS, RAISES).tolist()
        axes.hlines(places, lines["majority"], lines["accuracy"], colours, linewidth=1.5)
        axes.scatter(lines["majority"], places, 60, INK, marker="|", zorder=3)
        axes.scatter(lines["accuracy"], places, 40, colours, zorder=3, clip_on=False)
        axes.set_xlim(right=1)

    title = (
        "Accuracy of each concept" if len(lines) == len(accuracy) else "The least accurate concepts"
    )
    texts = [f"{share:.1%}" for share in lines["accuracy"]]
    label = "From always guessing the commoner state"
    return lined_chart(title, label, list(lines.index), texts, draw, True)


def _leakage_chart(report: ConceptReport) -> Chart:
    if report.leakage is None:
        return bar_chart(leakage_wording(report), "", [], [])
    bits, stderr, most = report.leakage
    title = "The concepts leak the label" if report.leaks else "No leakage was found"
    names = ["leaked by the model's concepts", "left open by the true concepts"]
    ranges = [(bits - stderr, bits + stderr)]
    return bar_chart(title, "Bits about the label", names, [bits, most], ranges)


def _matrix_chart(
    matrix: pd.DataFrame,
    title: str,
    label: str,
    like: pd.DataFrame | None = None,
    signed: bool = False,
) -> Chart:
    """Of a large one, the lines that stand out most, in it or in the one that it is `like`."""
    guide = matrix if like is None else like
    sizes = (guide if signed else guide - guide.mean()).abs()
    classes = np.sort(np.argsort(-sizes.max(axis=1).to_numpy(), kind="stable")[:_MOST_CLASSES])
    concepts = np.sort(
        np.argsort(-sizes.iloc[classes].mean().to_numpy(), kind="stable")[:_MOST_CONCEPTS]
    )
    shown = matrix.iloc[classes, concepts]
    reach = float(shown.abs().to_numpy().max()) or 1.0

    def draw(axes: Axes) -> None:
        colours, low, high = (_SIGNED, -reach, reach) if signed else (_SHARES, 0.0, 1.0)
        cells = axes.imshow(
            shown, colours.with_extremes(bad="#f3e3c3"), aspect="auto", vmin=low, vmax=high
        )
        names = [wrapped(name, 18, 1) for name in shown.columns]
        axes.set_xticks(
            range(len(names)), names, rotation=60, ha="right", rotation_mode="anchor", fontsize=8.5
        )
        axes.set_yticks(
            range(len(shown)), [wrapped(str(one), 18, 1) for one in shown.index], fontsize=8.5
        )
        axes.set_ylabel("True class")
        draw_colour_bar(axes, cells, label)

    if shown.shape != matrix.shape:
        title += f" ({len(classes)} × {len(concepts)} of {len(matrix)} × {matrix.shape[1]})"
    return Chart(title, draw, 2.4 + 0.1 * len(shown))
