"""What a page shows of one explained row, and where its methods disagree."""

from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from xai_torch.abductive.contrast import Contrast, contrast_wording
from xai_torch.abductive.result import coverage_wording, wording
from xai_torch.calibration.results import CalibratedExplanation, estimate, largest_weights
from xai_torch.data.feature_box import differs
from xai_torch.errors import listing, printable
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
from xai_torch.viz.aggregates import Switches
from xai_torch.viz.findings import Findings, RowFindings
from xai_torch.viz.highlights import shortened, text_recourse
from xai_torch.viz.summary import plain_quantity, words_of
from xai_torch.wording import aligned, counted, number, plus_minus

_STEPS, _WEIGHTS, _NAMED = 8, 5, 4
_MINIMALITY = {
    "none": "A shorter reason may exist.",
    "local": "For this {noun}, none of these {part}s can be left out.",
    "subset": "For this {noun}, no smaller part of these {part}s is enough.",
    "minimum": "For this {noun}, no better set of {part}s is enough.",
}


class Step(NamedTuple):
    """A line of a waterfall. Its bar's `left` edge and `width` are in percent."""

    name: str
    amount: str
    error: str
    left: float
    width: float
    kind: str


def card_of(findings: Findings, row: RowFindings, switches: Switches | None) -> dict[str, Any]:
    """The values that templates/card.html is filled with."""
    prediction = _score_text(row, row.prediction)
    card: dict[str, Any] = {"row": row, "prediction": prediction, "cells": []}
    card["name"] = printable(row.name)
    # The elements of an image or a sequence are too many to list, and say little.
    if len(findings.schema.shape) == 1 and findings.words is None:
        cells = zip(findings.schema.features, row.row.tolist(), strict=True)
        card["cells"] = [(feature.name, value_text(feature, code)) for feature, code in cells]
    # Regions have no ranges to widen.
    reasons = row.widened or row.reasons
    if reasons is not None:
        card["conditions"], card["claim"] = wording(reasons)
        card["coverage"] = (
            None if reasons.coverage is None else findings.of_the_part(coverage_wording(reasons))
        )
        card["minimality"] = _MINIMALITY[str(reasons.minimality)].format(**words_of(findings))
    if row.contrast is not None:
        card["changes"], card["outcome"] = contrast_wording(row.contrast)
        card["were"] = _present_values(row.contrast, card["cells"])
    if findings.words is not None and (recourse := text_recourse(findings)):
        card["changes"], card["outcome"] = recourse
    shown = np.arange(len(card["cells"]))[findings.schema.shown_features(row.row)]
    card["cells"] = [card["cells"][j] for j in shown]
    if row.shapley is not None:
        start = row.shapley._start.capitalize() if findings.words is None else "All hidden"
        card["steps"], card["start"] = waterfall(row.shapley, start), _start(findings, row.shapley)
    if row.comparison is not None:
        card["rules_story"], card["ruled"] = _rules_story(row.comparison), _ruled(row.comparison)
    if row.calibrated is not None:
        card["estimate"], card["weights"] = estimate(row.calibrated), _weights(row.calibrated)
    if switches is not None:
        card["switches"] = _switches(findings, row, switches)
    return card | _agreement(findings, row)


def _score_text(row: RowFindings, score: float) -> str:
    is_probability = row.decision is not None and row.quantity.startswith("P(")
    return f"{score:.3f}" if is_probability else number(score, 4)


def waterfall(row: Attribution, origin: str) -> list[Step]:
    """From the start, by each of the largest Shapley values, to the model's output."""
    lines = contributions(row, _STEPS)
    values = [value for _, value, _ in lines]
    levels = float(row.base_values) + np.cumsum([0.0, *values])
    places = (100 * (levels - levels.min()) / (np.ptp(levels) or 1)).round(1).tolist()
    largest = max(map(abs, values)) or abs(float(row.predictions))
    start, end = (aligned(float(one), largest) for one in (row.base_values, row.predictions))
    steps = [Step(origin, start, "", places[0], 0, "end")]
    for (name, value, error), before, after in zip(lines, places, places[1:], strict=False):
        amount, doubt = aligned(value, largest, signed=True), plus_minus(aligned(error, largest))
        extent = min(before, after), round(abs(after - before), 1)
        steps.append(
            Step(shortened(name, 120), amount, doubt, *extent, "up" if value > 0 else "down")
        )
    return [*steps, Step("The model's answer", end, "", places[-1], 0, "end")]


def _start(findings: Findings, row: Attribution) -> str:
    """Where a waterfall starts, in words."""
    words = words_of(findings)
    if findings.words is not None:
        start = f"with every {words['part']} hidden"
    elif row._start == "baseline":
        start = "at the baseline"
    else:
        start = findings.of_the_part(
            f"on average over {counted(row.background_rows, words['noun'])} of the data"
        )
    sentence = f"From {printable(row.quantity.format(row.target))} {start}."
    if not row._is_sure.any():
        sentence += f" No {words['part']} moves it by more than the error of sampling."
    return sentence


def _switches(findings: Findings, row: RowFindings, switches: Switches) -> dict[str, Any]:
    """What templates/switches.html is filled with."""
    quantity = plain_quantity(findings, row.quantity)
    start = f"{quantity[0].upper()}{quantity[1:]}: {_score_text(row, row.prediction)}"
    players, answers = list(switches.names), []
    for place, hidden in enumerate(switches.hidden):
        text = f"{start} → {_score_text(row, switches.scores[place])}" if hidden else start
        is_flipped = False
        if switches.decisions is not None:
            is_flipped = switches.decisions[place] != switches.decisions[0]
            decision = printable(row.class_slot.format(switches.decisions[place]))
            text += f". {'The decision becomes' if is_flipped else 'Decision:'} {decision}"
        ticks = [player in hidden for player in players[: switches.combined]]
        answers.append({"text": text, "is_flipped": is_flipped, "ticks": ticks})
    names = [shortened(printable(name)) for name in switches.names.values()]
    count = 2**switches.combined
    singles = list(zip(names[switches.combined :], answers[count:], strict=True))
    shown = {"names": names[: switches.combined], "answers": answers[:count], "singles": singles}
    return {"hiding": switches.hiding, **shown}


def _weights(row: CalibratedExplanation) -> list[tuple[str, str, str]]:
    lines = largest_weights(row, _WEIGHTS)
    size = max(abs(weight) for _, weight, _, _ in lines)
    return [
        (name, aligned(weight, size, signed=True), f"{aligned(low, size)} to {aligned(high, size)}")
        for name, weight, low, high in lines
    ]


def _agreement(findings: Findings, row: RowFindings) -> dict[str, Any]:
    """What each method points to, and how that stands to the largest Shapley value."""
    leader = _leader(row.shapley.values.tolist()) if row.shapley is not None else None
    named: dict[str, list[int]] = {}
    if row.calibrated is not None:
        weights, breaks = row.calibrated.feature_weights, row.calibrated.uncalibrated_weights
        first = _leader(weights.tolist(), None if breaks is None else breaks.tolist())
        named["calibrated"] = [] if first is None else [first]
    if (reasons := row.widened or row.reasons) is not None:
        named["reasons"] = reasons._stated.nonzero()[:, 0].tolist()
    if row.contrast is not None:
        named["contrast"] = row.contrast.mask.nonzero()[:, 0].tolist() if row.contrast.found else []
    agrees = {part: leader in some for part, some in named.items() if some and leader is not None}
    if row.shapley is not None:
        named = {"shapley": [] if leader is None else [leader], **named}
    # Superpixels are the row's own.
    result = row.shapley or row.reasons or row.calibrated
    names = findings.players.names if result is None else result.players.names
    pointed = {
        part: listing((shortened(printable(names[j])) for j in some), _NAMED)
        for part, some in named.items()
    }
    # A recourse names what is easiest to change, and makes no claim about what matters most.
    differing = [part for part, same in agrees.items() if not same and part != "contrast"]
    return {"pointed": pointed, "agrees": agrees, "differing": differing}


def _leader(values: list[float], breaks: list[float] | None = None) -> int | None:
    """The largest in size, as `largest_weights` has it. None if all are 0."""
    sizes = list(zip(map(abs, values), map(abs, breaks or values), strict=True))
    return sizes.index(max(sizes)) if any(values) else None


def _present_values(row: Contrast, cells: list[tuple[str, str]]) -> list[str]:
    """For each player that a contrast changes, what its changed features are now, if listed."""
    is_changed = differs(row.witnesses, row.rows).tolist()
    texts = []
    for members in compress(row.players.features, row.mask.tolist()):
        # A player whose new values are withheld shows no change.
        changed = [j for j in members if is_changed[j]] or members
        texts.append(", ".join(cells[j][1] for j in changed if cells))
    return texts


def _ruled(row: Comparison) -> list[tuple[str, str, str]]:
    """The players whose values change most, without the rules and with them."""
    before, after = row.ordinary.values.tolist(), row.ruled.values.tolist()
    size, labels = max(map(abs, [*before, *after])), row.player_labels()
    return [
        (labels[j], aligned(before[j], size, signed=True), aligned(after[j], size, signed=True))
        for j in largest_changes(row, _WEIGHTS)
    ]


def _rules_story(row: Comparison) -> str:
    changes = [
        " ".join(filter(None, [row.feature_names[j], cause(row, j)]))
        for j in largest_changes(row, 2)
    ]
    story = f"Changed most: {', and then '.join(changes)}." if changes else NO_CHANGE
    return f"{story} {impossible_wording(row)}".strip()
