"""The report's checks: of the model, its surrogate, reasons, Shapley values and calibration."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from xai_torch.abductive.explainer import PAXp, recheck, recheck_on, recount
from xai_torch.abductive.oracles import clopper_pearson
from xai_torch.abductive.result import Reasons, too_few_inputs
from xai_torch.calibration.reliability import Reliability, missed_levels
from xai_torch.core.players import MAX_PLAYERS
from xai_torch.data.layouts import Encoded
from xai_torch.errors import listing, printable
from xai_torch.models.cost import affordable_calls
from xai_torch.models.probes import spread_rows
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.shapley.result import Attribution, close_gap
from xai_torch.viz.aggregates import Quality
from xai_torch.viz.findings import Check, noun_of, part_of
from xai_torch.wording import counted, number, percent_at_least

if TYPE_CHECKING:
    from xai_torch.nim.surrogate import Surrogate

GOOD_FIDELITY = 0.8
_FRESH_DRAWS = 4000
# A costly model spends one call in so many on them.
_LEAST_FRESH_DRAWS, _CHECKED_SHARE = 32, 10
# The chance of a false alarm on held-out rows, over all of a report's reasons.
_FALSE_ALARM = 0.01
# Two estimates may be apart by so many of their standard errors, and this share of their size.
_STANDARD_ERRORS, _SHARE = 3, 0.05
# With larger errors, a value of the usual size is under three standard errors from 0.
_LARGEST_ERROR = 1 / _STANDARD_ERRORS
# An advised budget is so much more than just enough, as the errors are estimates too.
_BUDGET_MARGIN, _NAMED_PLAYERS = 1.5, 6
_RECHECKED_ROWS, _RECHECKED_REASONS = 2, 200
# A calibrator that adds this much error is of no use, even if unlucky calibration rows explain it.
_LARGE_RISE = 0.075


DOUBTS = {
    "quality": "The model does no better than giving the same answer every time.",
    "surrogate": "The simpler imitation of the model, which draws the shapes and the pairs, may "
    "not match it well. Read those as a sketch.",
    "calibrated": "The calibrated numbers did not hold up on other cases. Do not rely on them.",
    "reasons": "The reasons that are called enough for an answer may not always be enough.",
    "shapley": "The amounts by which each part moves an answer are uncertain.",
}


def on_part(part: str, checks: Iterable[Check]) -> list[Check]:
    """With what their failure means in plain words."""
    return [replace(check, doubt=check.doubt or DOUBTS[part]) for check in checks]


def quality_checks(quality: Quality | None, has_cutoff: bool) -> list[Check]:
    """Whether the model beats a constant guess. None if the labelled rows cannot show that."""
    if quality is None:
        return []
    measures, rival = quality.measures, "a constant guess gets"
    if has_cutoff and "auc" in measures:
        # A cutoff gives accuracy up on purpose.
        measure, score, guessing = "area under the ROC curve", measures["auc"], 0.5
    elif "accuracy" in measures and quality.guess is not None and quality.guess < 1:
        measure, score, guessing = "accuracy", measures["accuracy"], quality.guess
    elif "r2" in measures:
        measure, score, guessing = "R²", measures["r2"], 0.0
    elif "spearman" in measures:
        # It is a size, which chance alone lifts above 0.
        measure, score = "rank correlation", measures["spearman"]
        rival, guessing = "a random guess gets up to", min(1, 2 / math.sqrt(quality.rows))
    else:
        return []
    finding = (
        f"The model's {measure} on {counted(quality.rows, 'row')} is {score:.3f}, and {rival} "
        f"{guessing:.3f}."
    )
    if score > guessing:
        return [Check(True, finding)]
    cause = "It has learnt little, or gets its columns or classes in another order or coding."
    return [Check(False, f"{finding} {cause}")]


def check_surrogate(nim: "Surrogate") -> Check:
    if nim.fidelity is None:
        return Check(
            False, "There were too few rows to test the surrogate on any that it had not seen."
        )
    finding = f"The surrogate has R² {nim.fidelity:.3f} to the model on held-out rows"
    if nim.fidelity >= GOOD_FIDELITY:
        return Check(True, f"{finding}; the threshold is {GOOD_FIDELITY}.")
    return Check(
        False,
        f"{finding}, below the threshold of {GOOD_FIDELITY}. Read its terms and shapes as a rough "
        "sketch.",
    )


def reason_checks(
    paxp: PAXp, reasons: Reasons, others: list[Tensor], names: list[object]
) -> list[Check]:
    """`others` are encoded tables that may be held out."""
    if len(reasons) > _RECHECKED_REASONS:
        some = [i * len(reasons) // _RECHECKED_REASONS for i in range(_RECHECKED_REASONS)]
        checks = reason_checks(paxp, reasons[some], others, [names[i] for i in some])
        scope = f"Of {len(reasons):,} reasons, {len(some)} were checked."
        return [replace(check, finding=f"{scope} {check.finding}") for check in checks]
    checks = [check_reasons(paxp, reasons)]
    if reasons.coverage is not None:
        checks.append(check_real_rows(paxp, reasons, paxp._engine.data, others, names))
    if reasons.background_rows and (check := check_other_inputs(paxp, reasons, others)):
        checks.append(check)
    return checks


def check_reasons(paxp: PAXp, reasons: Reasons) -> Check:
    draws = _fresh_draws(paxp)
    observed, refuted = recheck(paxp, reasons, draws)
    if reasons.distribution != "baseline" or reasons.coverage is not None:
        return check_draws(observed, refuted, draws)
    failed = int(refuted.sum())
    outcome = f"{failed} of {len(refuted)} did not keep" if failed else "kept"
    tried = "Each sufficient reason was run again with the rest at the baseline"
    return Check(not failed, f"{tried}, and {outcome} the outcome.")


def check_other_inputs(paxp: PAXp, reasons: Reasons, others: list[Tensor]) -> Check | None:
    """Whether reasons that were fitted to real inputs hold beyond them, as on the `others`."""
    data, noun = paxp._engine.possible, noun_of(reasons.schema)
    held_out = _held_out(others, data)
    if held_out is None:
        caution = too_few_inputs(reasons)
        return None if caution is None else Check(False, f"Of the reasons, {caution}.")
    counts = recheck_on(paxp, reasons, spread_rows(held_out, _fresh_draws(paxp)))
    hits, tried = counts[:, 0], counts[:, 1]
    short = int((clopper_pearson(counts, _FALSE_ALARM / len(counts))[1] < reasons.delta).sum())
    worst = int((hits / tried).nan_to_num(2.0).argmin())
    return Check(
        not short,
        f"Each reason was completed from held-out {noun}s, and {short or 'none'} fell short of "
        f"{reasons.delta:.0%} beyond chance. The weakest held for {int(hits[worst]):,} of "
        f"{int(tried[worst]):,}.",
    )


def _fresh_draws(paxp: PAXp) -> int:
    if not paxp._engine.is_frugal:
        return _FRESH_DRAWS
    affordable = affordable_calls(paxp._box) // _CHECKED_SHARE
    return min(_FRESH_DRAWS, max(_LEAST_FRESH_DRAWS, affordable))


def check_draws(observed: Tensor, refuted: Tensor, draws: int) -> Check:
    tried = f"Each sufficient reason was tried on {draws:,} fresh draws"
    if refuted.any():
        failed = f"{int(refuted.sum())} of {len(refuted)}"
        return Check(False, f"{tried}, and {failed} fell short of what they claim.")
    least = percent_at_least(float(observed.nan_to_num(1.0).min()))
    return Check(
        True, f"{tried}, and none was refuted. The weakest kept the outcome in {least} of them."
    )


def check_real_rows(
    paxp: PAXp, reasons: Reasons, data: Tensor, others: list[Tensor], names: list[object]
) -> Check:
    """On the `others`, encoded tables, or else on the `data`."""
    held_out = _held_out(others, data)
    if held_out is None:
        return _check_on_data(paxp, reasons, data, "with calibration rows they are tried on others")
    check = _check_held_out(paxp, reasons, held_out, names)
    untested = f"none of {counted(len(held_out), 'held-out row')} meets a reason"
    return check or _check_on_data(paxp, reasons, data, untested)


def _held_out(tables: list[Tensor], data: Tensor) -> Tensor | None:
    """The rows of the `tables`. One that only repeats rows of `data` is not held out."""
    if not tables:
        return None
    known = row_hashes(data)
    held_out = [table for table in tables if not row_hashes(table).isin(known).all()]
    # The test rows may be the calibration rows again.
    if len(held_out) == 2 and row_hashes(held_out[1]).isin(row_hashes(held_out[0])).all():
        held_out.pop()
    return torch.cat(held_out) if len(held_out) > 1 else next(iter(held_out), None)


def row_hashes(rows: Tensor) -> "pd.Series[int]":
    """Equal for equal encoded rows."""
    if rows.shape[1] > MAX_PLAYERS:
        # pandas hashes a column at a time, and an image has very many.
        return pd.Series([hash(row.tobytes()) for row in rows.cpu().numpy()])
    return pd.util.hash_pandas_object(pd.DataFrame(rows.cpu().numpy(), copy=False), index=False)


def _check_held_out(
    paxp: PAXp, reasons: Reasons, rows: Tensor, names: list[object]
) -> Check | None:
    """Whether widened reasons keep `delta` on `rows` that they were not fitted to, if any can."""
    counts = recount(paxp, reasons, rows)
    hits, met = counts[:, 0], counts[:, 1]
    delta, held_out = reasons.delta, counted(len(rows), "held-out row")
    tried = f"Each reason was tried on those of {held_out} that meet it"
    if not met.any():
        return None
    upper = clopper_pearson(counts, _FALSE_ALARM / len(met))[1]
    short = int((upper < delta).sum())
    worst = int((upper if short else (hits / met).nan_to_num(2.0)).argmin())
    held = f"{int(hits[worst]):,} of {int(met[worst]):,}"
    weakest = f"The weakest, for row {names[worst]}, held for {held}."
    if short:
        return Check(
            False,
            f"{tried}. Of {len(met)}, {short} fell short of {delta:.0%} beyond chance. {weakest}",
        )
    untested = int((met == 0).sum())
    rest = f" No such row meets {untested} of the {len(met)} reasons." if untested else ""
    return Check(
        True, f"{tried}, and none fell short of {delta:.0%} beyond chance. {weakest}{rest}"
    )


def _check_on_data(paxp: PAXp, reasons: Reasons, data: Tensor, why: str) -> Check:
    """Without held-out rows: whether a fresh count on the `data` gives the printed shares."""
    assert reasons.data_precision is not None
    counts = recount(paxp, reasons, data)
    shares = counts[:, 0] / counts[:, 1]
    is_wrong = (shares < reasons.delta) | ~shares.isclose(
        reasons.data_precision, atol=1e-3, equal_nan=True
    )
    tried = "Each reason was counted again on the rows of the data that meet it"
    if is_wrong.any():
        return Check(
            False, f"{tried}, and {int(is_wrong.sum())} of {len(shares)} did not hold as stated."
        )
    return Check(
        True, f"{tried}, and held as stated. The reasons were fitted to those rows; {why}."
    )


def shapley_checks(
    shap: LogicSHAP, values: Attribution, predictions: Tensor, epsilon: float
) -> list[Check]:
    if shap._box.schema.is_bag or shap._by_entries:
        return [check_shapley(values, predictions, epsilon, f"The {values._start}")]
    checks = []
    # A baseline or a user's distribution need not have the data's mean, nor a bypassed layer.
    is_costly = shap._solver.is_costly
    if shap._game.distribution is None and not (is_costly or shap._game.players.has_bypass):
        checks.append(check_ends(shap.check_ends(Encoded(values.rows)), epsilon))
    start = f"The {values._start}"
    checks.append(check_shapley(values, predictions, epsilon, start, bool(shap._membership)))
    if is_costly:
        return [*checks, check_sampling_error(values, shap._solver.estimator.calls)]
    some = values[:_RECHECKED_ROWS]
    return [*checks, check_second_estimate(some, shap._second_estimate(some), epsilon)]


def check_shapley(
    shapley: Attribution,
    predictions: Tensor,
    epsilon: float,
    base: str = "The average",
    has_membership: bool = False,
) -> Check:
    """Whether the values add up to `predictions`, which are from a separate call of the model.

    The result's `residual` is whatever is missing, so it proves nothing. Only rules on membership
    may leave one, and its size then follows from the raw values.
    """
    total = predictions - shapley.base_values
    left = torch.zeros_like(total)
    if has_membership:
        raw = shapley.raw_values
        is_scaled = set(shapley.status) <= {"ok", "tied"}
        left = total - (close_gap(raw, total) if is_scaled else raw).sum(1)
    errors = (total - left - shapley.values.sum(1)).abs()
    sizes = predictions.abs() + shapley.base_values.abs() + shapley.values.abs().sum(1)
    allowed = _rounding(epsilon) * sizes.max()
    finding = (
        f"{base} plus each row's Shapley values differs from a fresh call of the model by at most "
        f"{number(float(errors.max()), 2)}"
    )
    if left.abs().max() > allowed:
        finding += (
            f", beside up to {number(float(left.abs().max()), 2)} that the rules give to no feature"
        )
    return Check(bool(errors.max() <= allowed), f"{finding}.")


def check_sampling_error(shapley: Attribution, calls: int = 0, unit: str | None = None) -> Check:
    """In place of a second estimate, which a costly model cannot pay for.

    Args:
        calls: What a row took.
        unit: What a player is, if the row is a text.
    """
    finding = (
        f"The Shapley values' standard errors are up to {float(shapley._error_share.max()):.0%} "
        f"of their size; the limit is {_LARGEST_ERROR:.0%}."
    )
    unsure = int((shapley._error_share > _LARGEST_ERROR).sum())
    if not unsure:
        return Check(True, finding)
    verdict = "only the largest values are sure"
    if noisy := int(shapley._is_noise.sum()):
        unsure, verdict = noisy, "they are mostly noise"
    noun, part = ("text", unit) if unit else (noun_of(shapley.schema), part_of(shapley.schema))
    worst = shapley[int(shapley._error_share.argmax())]
    subject = f"this {noun}" if len(shapley) == 1 else f"the least certain {noun}"
    scope = "So" if len(shapley) == 1 else f"For {unsure} of {counted(len(shapley), noun)}"
    reliable = f"In {subject}, {_what_is_sure(worst, part)}"
    advice = f"A larger `budget`{'' if unit else ' (--budget)'} narrows the errors"
    if calls:
        advice += f": try budget={_passing_budget(float(shapley._error_share.max()), calls)}"
    return Check(
        False,
        f"{finding} {scope} {verdict}. {reliable} {advice}.",
        f"The amounts by which each {part} moves an answer are rough, as the "
        f"model is slow to ask. {reliable}",
    )


def _what_is_sure(row: Attribution, part: str) -> str:
    """The players whose sign is beyond what the largest of so many errors would reach."""
    sizes = row.values.abs()
    is_sure = sizes > row.stderr * max(2, math.sqrt(2 * math.log(len(sizes))))
    order = (sizes * is_sure).argsort(descending=True, stable=True)[: int(is_sure.sum())].tolist()
    if not order:
        return f"no {part} is sure to raise or to lower the answer."
    names = listing((printable(row.feature_names[j]) for j in order), _NAMED_PLAYERS)
    return (
        f"you can rely on the direction of {len(order):,} of {counted(len(sizes), part)}, but not "
        f"on their order: {names}."
    )


def _passing_budget(share: float, calls: int) -> int:
    """One that should bring this share of error under the limit, to two digits."""
    # The values' size includes their error, whose variance falls as 1 / calls.
    now, wanted = (one**2 / (1 - one**2) for one in (min(share, 0.9), _LARGEST_ERROR))
    return int(float(f"{_BUDGET_MARGIN * calls * now / wanted:.2g}"))


def check_second_estimate(first: Attribution, second: Attribution, epsilon: float) -> Check:
    """Whether each player got its share. `second` is of the same rows, from other draws."""
    distance = (first.values - second.values).norm(dim=1)
    size = second.values.norm(dim=1)
    allowed = (
        _STANDARD_ERRORS * torch.hypot(first.stderr, second.stderr).norm(dim=1) + _SHARE * size
    )
    rounding = _rounding(epsilon) * second.predictions.abs()
    passed = bool((distance <= allowed + rounding).all())
    share = float(distance.sum() / (size.sum() or 1.0))
    finding = (
        f"The Shapley values of {counted(len(first), 'row')} were worked out again, with other "
        f"random draws. The two differ by {share:.1%} of their size, which is "
        f"{'no ' if passed else ''}more than sampling explains."
    )
    # Two estimates differ by √2 of the error of each.
    if passed and (distance - rounding).sum() > math.sqrt(2) * _LARGEST_ERROR * size.sum():
        return Check(False, f"{finding} But that is too much to rely on any but the largest.")
    return Check(passed, finding)


def check_ends(ends: pd.DataFrame, epsilon: float) -> Check:
    """From `LogicSHAP.check_ends`. The full coalition is `check_shapley`'s business."""
    allowed = 4 * ends["sampling_error"] + _rounding(epsilon) * ends["data_mean"].abs()
    excess = (ends["empty"] - ends["data_mean"]).abs() - allowed
    row, passed = ends.iloc[excess.argmax()], excess.max() <= 0
    finding = (
        f"Shapley values start from an average of {number(row['empty'], 4)}. That of the data is "
        f"{number(row['data_mean'], 4)}, which is {'' if passed else 'not '}within four sampling "
        "errors."
    )
    return Check(bool(passed), finding)


def _rounding(epsilon: float) -> float:
    """The share by which two calls of the model may differ."""
    return max(1e-4, 8 * epsilon)


def check_reliability(result: Reliability) -> Check:
    """Fails if calibration leaves an error, or does harm, beyond what chance explains."""
    if result.width == math.inf:
        return Check(
            False, "There were too few calibration rows to test a finite interval on others."
        )
    fault = _remaining_error(result) or _raised_error(result) or _harm(result) or _uneven(result)
    if fault is None:
        return Check(True, str(result))
    return Check(False, f"{result} {fault}, so do not rely on the calibrated numbers.")


def _remaining_error(result: Reliability) -> str | None:
    if result.error_after is not None and result.error_limit is not None:
        if result.error_after <= result.error_limit:
            return None
        return "The error is more than chance explains"
    missed = missed_levels(result)
    if missed.empty:
        return None
    worst = missed.iloc[int((missed["observed"] - missed["stated"]).abs().argmax())]
    return (
        f"The {worst['stated'] * 100:g}% interval holds {worst['observed']:.1%}, where chance "
        f"explains {worst['least']:.1%} to {worst['most']:.1%}"
    )


def _uneven(result: Reliability) -> str | None:
    ranges = result.by_range
    if ranges is None or (ranges["coverage"] >= ranges["least"]).all():
        return None
    worst = ranges.iloc[int((ranges["coverage"] - ranges["least"]).argmin())]
    return (
        f"For predictions from {number(worst['low'])} to {number(worst['high'])} it holds only "
        f"{worst['coverage']:.0%}"
    )


def _raised_error(result: Reliability) -> str | None:
    before, after, limit = result.error_before, result.error_after, result.rise_limit
    if before is None or after is None or after - before <= max(limit or 0, _LARGE_RISE):
        return None
    return f"Calibration raises the error by {after - before:.3f}, and needs more rows"


def _harm(result: Reliability) -> str | None:
    before, after, limit = result.loss_before, result.loss_after, result.loss_limit
    if before is None or after is None or limit is None or after <= limit:
        return None
    loss = "mean absolute error"
    if result.coverage is None:
        loss = "mean squared error of the probability (Brier score)"
    return (
        f"Calibration raises the {loss} from {number(before)} to {number(after)}, which is more "
        "than chance explains"
    )
