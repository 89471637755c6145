"""Charts of reasons and contrasts: one row's conditions, or how often each feature takes part."""

from collections import Counter

from matplotlib.axes import Axes

from xai_torch.abductive.contrast import Contrast, contrast_wording
from xai_torch.abductive.result import Enumeration, Reasons, coverage_wording, wording
from xai_torch.viz.bars import OVERALL_BARS, bar_chart, column_means
from xai_torch.viz.canvas import NEUTRAL, Chart, wrapped
from xai_torch.wording import counted

_CONDITIONS = 24


def reasons_chart(result: Reasons) -> Chart:
    if len(result) != 1:
        return _shares_chart("Reasons that hold the feature", result)
    conditions, claim = wording(row := result[0])
    coverage = f". It {coverage_wording(row)}" if row.coverage is not None else ""
    return _conditions_chart(
        f"This alone {claim}{coverage}", conditions or ["No feature is needed"]
    )


def contrast_chart(result: Contrast) -> Chart:
    if len(result) != 1:
        return _shares_chart("Contrasts that change the feature", result)
    changes, outcome = contrast_wording(result[0])
    return _conditions_chart(outcome, changes or ["No contrast"])


def enumeration_chart(result: Enumeration) -> Chart:
    counts = Counter(name for own in result.axps for name in own).most_common(OVERALL_BARS)
    title = f"Features in {counted(len(result.axps), 'minimal reason')}{'' if result.complete else ' found so far'}"
    names, shares = [name for name, _ in counts], [count / len(result.axps) for _, count in counts]
    return bar_chart(title, "Reasons that hold the feature", names, shares, percent=True)


def _shares_chart(label: str, result: Reasons | Contrast) -> Chart:
    return column_means(
        f"{label}, over {counted(len(result), 'row')}",
        label,
        result.feature_names,
        result.mask,
        True,
    )


def _conditions_chart(title: str, conditions: list[str]) -> Chart:
    rest = len(conditions) - _CONDITIONS
    shown = [wrapped(text, 56, 3) for text in conditions[:_CONDITIONS]] + [f"and {rest:,} more"] * (
        rest > 0
    )
    lines = max(text.count("\n") for text in shown)

    def draw(axes: Axes) -> None:
        box = {"boxstyle": "round,pad=0.3", "facecolor": "#eef3f7", "edgecolor": NEUTRAL}
        for place, condition in enumerate(shown):
            axes.text(0.5, place, condition, ha="center", va="center", bbox=box)
        axes.set_ylim(len(shown) - 0.4, -0.6)
        axes.set_axis_off()

    return Chart(title, draw, 0.6 + (0.34 + 0.16 * lines) * len(shown))
