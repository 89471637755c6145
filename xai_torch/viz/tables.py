"""A page's tables of figures: a validator's facts, and the cohorts."""

import math
from typing import Any, NamedTuple

import numpy as np

from xai_torch.errors import printable
from xai_torch.viz.aggregates import Cohorts
from xai_torch.viz.findings import Findings
from xai_torch.wording import aligned, counted, number, plus_minus

_MATRIX_CLASSES, _CONFUSIONS, _COHORT_PLAYERS = 12, 10, 6
# Each figure's name, its format, and what it means.
_FIGURES = {
    "accuracy": ("Accuracy", ".1%", "the share of decisions that were right"),
    "auc": ("AUC", ".3f", "how well it ranks: 0.5 is chance, and 1 is perfect"),
    "log_loss": ("Log loss", ".3f", "punishes confident mistakes: 0 is perfect"),
    "r2": ("R²", ".3f", "0 is no better than the average, and 1 is perfect"),
    "rmse": ("Root mean squared error", "", "weighs large misses more"),
    "mae": ("Mean absolute error", "", "the average miss"),
    "bias": ("Mean error", "", "above 0, it estimates too high on the whole"),
    "spearman": ("Rank correlation", ".3f", "0 is chance, and 1 is perfect"),
}
_COHORT_FIGURES = {
    "rows": ("{data}", ",.0f"),
    "mean": ("Mean of {quantity}", ""),
    "decided": ("Decided “{target}”", ".1%"),
    "labelled": ("{labelled} with known answers", ",.0f"),
    **{key: (name, form) for key, (name, form, _) in _FIGURES.items()},
    "true_positive_rate": ("True “{target}” that it found", ".1%"),
    "false_positive_rate": ("Others that it called “{target}”", ".1%"),
    "calibrated": ("Mean calibrated probability", ".3f"),
    "observed": ("How often that came true", ".3f"),
    "calibration_error": ("Expected calibration error", ".3f"),
    "chance_error": ("That error by chance alone", ".3f"),
    "coverage": ("True values inside the interval", ".1%"),
    "width": ("Median width of the interval", ""),
}


class Cell(NamedTuple):
    """`heat` from -1 to 1 colours it."""

    text: str
    heat: float = 0.0
    interval: str = ""


class Table(NamedTuple):
    """The first heading stands over the lines' names."""

    headings: list[str]
    lines: list[tuple[str, list[Cell]]]

    def part(self, columns: list[int]) -> "Table":
        """The names, and these columns of cells."""
        headings = [self.headings[0], *(self.headings[j + 1] for j in columns)]
        return Table(headings, [(name, [cells[j] for j in columns]) for name, cells in self.lines])


def _text(value: float, form: str) -> str:
    if math.isnan(value):
        return "too few"
    return format(value, form) if form else number(value)


def measures(findings: Findings) -> list[tuple[str, str, str]]:
    """The name, the value and the meaning of each measure of quality."""
    found = {} if findings.quality is None else findings.quality.measures
    lines = []
    for key, value in found.items():
        name, form, meaning = _FIGURES[key]
        if key == "auc" and len(_classes(findings)) > 2:
            meaning += "; the mean of each class against the rest"
        lines.append((name, _text(value, form), meaning))
    return lines


def _classes(findings: Findings) -> list[str]:
    outputs = findings.outputs
    labels = [] if outputs.classes is None else outputs.classes.tolist()
    return [printable(outputs.class_slot.format(label)) for label in labels]


def confusion(findings: Findings) -> Table | None:
    """The matrix, or of many classes the commonest mistakes."""
    if findings.quality is None or findings.quality.confusion is None:
        return None
    counts, names = findings.quality.confusion, _classes(findings)
    if len(names) <= _MATRIX_CLASSES:
        heats = counts / counts.sum(1, keepdims=True).clip(1) * (1 - 2 * np.eye(len(names)))
        lines = [
            (name, [Cell(f"{n:,}", heat) for n, heat in zip(line, heat, strict=True)])
            for name, line, heat in zip(names, counts, heats, strict=True)
        ]
        return Table(["Truly ↓ decided →", *names], lines)
    wrong = counts - np.diag(counts.diagonal())
    worst = np.argsort(-wrong, axis=None, kind="stable")[:_CONFUSIONS]
    lines = [
        (f"{names[i]} taken for {names[j]}", [Cell(f"{wrong[i, j]:,} of {counts[i].sum():,}")])
        for i, j in zip(*np.unravel_index(worst, wrong.shape), strict=True)
        if wrong[i, j]
    ]
    return Table(["The commonest mistakes", "Rows"], lines) if lines else None


def coverage_by_range(findings: Findings) -> Table | None:
    ranges = None if findings.reliability is None else findings.reliability.by_range
    if ranges is None or len(ranges) < 2:
        return None
    lines = [
        (
            " to ".join(dict.fromkeys([number(line["low"]), number(line["high"])])),
            [
                Cell(f"{line['coverage']:.0%}", float(line["coverage"] < line["least"])),
                Cell(number(line["width"])),
            ],
        )
        for line in ranges.to_dict("records")
    ]
    return Table(["Coverage by range of the prediction", "Inside", "Width"], lines)


def cohort_view(findings: Findings, cohorts: Cohorts) -> dict[str, Any]:
    groups, effects = cohorts.groups, findings.effects
    names = [printable(cohorts.column), *groups.get("cohort", ())]
    words = {"quantity": printable(cohorts.quantity), "target": printable(cohorts.target)}
    words |= {"data": "Rows of the data", "labelled": "Rows"}
    if findings.split:
        words["data"] = f"{next(iter(findings.split)).capitalize()} rows"
        # A user's own model is tested on the rows that serve as the data.
        words["labelled"] = "Test rows" if "test" in findings.split else words["data"]
    lines = []
    for key, (name, form) in _COHORT_FIGURES.items():
        if key in groups:
            form = ".3f" if key == "mean" and cohorts.quantity.startswith("P(") else form
            cells = [_figure_cell(line, key, form) for line in groups.to_dict("records")]
            lines.append((name.format(**words), cells))
    view = {"name": names[0], "figures": Table(names, lines), "effects": None}
    if cohorts.effects is not None and effects is not None and effects.order:
        assert cohorts.margins is not None
        own = [] if cohorts.player is None else [cohorts.player]
        players = list(dict.fromkeys([*effects.order[:_COHORT_PLAYERS], *own]))
        values, margins = cohorts.effects[:, players].T, cohorts.margins[:, players].T
        largest = float(np.nan_to_num(np.abs(values)).max()) or 1.0
        means = [
            [_effect_cell(value, margin, largest) for value, margin in zip(*line, strict=True)]
            for line in zip(values, margins, strict=True)
        ]
        labels = [printable(findings.players.names[j]) for j in players]
        counts = [
            _count_cell(used, rows)
            for used, rows in zip(groups["explained"], groups["rows"], strict=True)
        ]
        view["effects"] = Table(
            names, [("Rows averaged", counts), *zip(labels, means, strict=True)]
        )
    return view | {"influence": _influence(findings, cohorts), "left_out": cohorts.left_out}


def _figure_cell(line: dict[Any, Any], key: str, form: str) -> Cell:
    ends = line.get(f"{key}_low", math.nan), line.get(f"{key}_high", math.nan)
    low, high = (_text(end, form) for end in ends)
    # Rows that are all alike show no spread, which is no certainty.
    return Cell(_text(line[key], form), interval="" if low == high else f"{low} to {high}")


def _count_cell(used: int, rows: int) -> Cell:
    """The explained rows may be more than the `rows` of the part of a file that is the data."""
    if used < rows:
        return Cell(f"{used:,} of {rows:,}")
    return Cell(f"all {used:,}", interval="in the file" if used > rows else "")


def _effect_cell(value: float, margin: float, largest: float) -> Cell:
    if math.isnan(value):
        return Cell("too few")
    heat = value / largest if abs(value) > margin else 0.0
    return Cell(aligned(value, largest, signed=True), heat, plus_minus(aligned(margin, largest)))


def _influence(findings: Findings, cohorts: Cohorts) -> str:
    """How much the column itself drives decisions."""
    name, effects, player = printable(cohorts.column), findings.effects, cohorts.player
    indirect = "differ through other features that go together with it."
    if player is None or cohorts.changed is None:
        return f"The model does not read {name}, so its cohorts {indirect}"
    change = f"changes {cohorts.changed:.1%} of the decisions"
    if findings.outputs.classes is None:
        change = f"moves the prediction by {number(cohorts.changed)} on average"
    sentence = f"The model reads {name}. Giving each row another row's {name} {change}."
    if effects is not None and effects.is_sample and player in effects.order:
        is_group = len(findings.players.features[player]) > 1
        subject = f"Its group, {printable(findings.players.names[player])}," if is_group else "It"
        size = aligned(float(effects.sizes[player]), float(effects.sizes.max()))
        sentence += (
            f" {subject} is number {effects.order.index(player) + 1} of "
            f"{counted(len(effects.sizes), 'feature')}, with an average effect of {size}."
        )
    return f"{sentence} Cohorts also {indirect}"
