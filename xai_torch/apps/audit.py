"""What a report checks afresh before it is shown, and what it must admit to assuming."""

import math
from typing import TYPE_CHECKING

import pandas as pd
from torch import Tensor

from xai_torch.anova.screening import Screening
from xai_torch.calibration.reliability import Reliability
from xai_torch.models.box import BlackBox
from xai_torch.reasons.explainer import PAXp, recheck
from xai_torch.reasons.result import Reasons
from xai_torch.results import LocalResult
from xai_torch.shapley.result import Attribution
from xai_torch.views.findings import LOCAL_PARTS, PART_NAMES, Check
from xai_torch.wording import counted, number

if TYPE_CHECKING:
    from xai_torch.anova.nim import NIM

GOOD_FIDELITY = 0.8
_FRESH_DRAWS = 4000
_CALIBRATION_ERROR = 0.03


def check_quality(measure: str, score: float, guessing: float, rows: int) -> Check:
    finding = (
        f"The model's {measure} on {counted(rows, 'row')} is {score:.3f}, and a constant guess gets {guessing:.3f}."
    )
    if score >= guessing:
        return Check(True, finding)
    return Check(False, f"{finding} It has learnt little, or gets its columns or classes in another order or coding.")


def check_reasons(paxp: PAXp, reasons: Reasons) -> Check:
    return check_draws(*recheck(paxp, reasons, _FRESH_DRAWS), _FRESH_DRAWS)


def check_draws(observed: Tensor, refuted: Tensor, draws: int) -> Check:
    tried = f"Each sufficient reason was tried on {draws:,} fresh draws"
    if refuted.any():
        return Check(False, f"{tried}, and {int(refuted.sum())} of {len(refuted)} fell short of what they claim.")
    least = float(observed.nan_to_num(1.0).min())
    return Check(True, f"{tried}, and none was refuted. The weakest kept the outcome in {least:.1%} of them.")


def check_shapley(shapley: Attribution, predictions: Tensor, epsilon: float, base: str = "The average") -> Check:
    """Against `predictions` from a separate call of the model."""
    gap = float((shapley.base_values + shapley.values.sum(1) + shapley.residual - predictions).abs().max())
    size = float((predictions.abs() + shapley.values.abs().sum(1)).max())
    parts = "Shapley values and the residual" if shapley.residual.any() else "Shapley values"
    finding = f"{base} plus each row's {parts} differs from a fresh call of the model by at most {number(gap, 2)}."
    return Check(gap <= _rounding(epsilon) * size, finding)


def check_ends(ends: pd.DataFrame, epsilon: float) -> Check:
    """From `LogicSHAP.check_ends`. The full coalition is `check_shapley`'s business."""
    allowed = 4 * ends["sampling_error"] + _rounding(epsilon) * ends["data_mean"].abs()
    excess = (ends["empty"] - ends["data_mean"]).abs() - allowed
    row, passed = ends.iloc[excess.argmax()], excess.max() <= 0
    finding = (
        f"Shapley values start from the background's average, {number(row['empty'], 4)}. That of the data is "
        f"{number(row['data_mean'], 4)}, which is {'' if passed else 'not '}within four sampling errors."
    )
    return Check(bool(passed), finding)


def _rounding(epsilon: float) -> float:
    """The share by which two calls of the model may differ."""
    return max(1e-4, 8 * epsilon)


def check_reliability(result: Reliability) -> Check:
    if result.width == math.inf:
        return Check(False, "There were too few calibration rows to test a finite interval on others.")
    if result.coverage is not None and result.confidence is not None:
        passed = result.coverage >= result.confidence - 3 * result.chance
    else:
        passed = (result.error_after or 0) <= _CALIBRATION_ERROR + 3 * result.chance
    doubt = " That is more than chance explains, so do not rely on the calibrated numbers."
    return Check(passed, f"{result}{'' if passed else doubt}")


def check_surrogate(nim: "NIM") -> Check:
    if nim.fidelity is None:
        return Check(False, "There were too few rows to test the glass-box copy on any that it had not seen.")
    finding = f"The glass-box copy has R² {nim.fidelity:.3f} to the model on held-out rows"
    if nim.fidelity >= GOOD_FIDELITY:
        return Check(True, f"{finding}; the bar is {GOOD_FIDELITY}.")
    return Check(False, f"{finding}, below the bar of {GOOD_FIDELITY}. Read its terms and shapes as a rough sketch.")


def assumptions(
    box: BlackBox,
    notes: list[str],
    has_rules: bool,
    screening: Screening | None,
    order: int,
    local: dict[str, LocalResult],
) -> dict[str, list[str]]:
    sentences = {"Model and data": ["Every finding describes the model, not causes in the world.", *box.notes, *notes]}
    if screening is not None:
        sentences["Terms and the glass-box copy"] = [
            f"Terms decompose {screening.quantity}, with each feature drawn on its own from the data. A term is kept "
            f"if it involves over {screening.threshold:.1%} of the variance in {counted(screening.samples, 'draw')}.",
            f"Interactions of more than {counted(order, 'feature')} count in their parts' scores, "
            "but the copy cannot show them.",
            *["This part steps outside the rules: its draws may break them."] * has_rules,
            *screening.notes,
        ]
    for part in (part for part in LOCAL_PARTS if part in local):
        heading = PART_NAMES[LOCAL_PARTS[part]]
        sentences[heading] = list(dict.fromkeys([*sentences.get(heading, ()), *local[part].notes]))
    return sentences
