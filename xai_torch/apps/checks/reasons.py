"""The checks of sufficient reasons."""

import pandas as pd
import torch
from torch import Tensor

from xai_torch.abductive.explainer import PAXp, recheck, recount
from xai_torch.abductive.oracles import clopper_pearson
from xai_torch.abductive.result import Reasons
from xai_torch.viz.findings import Check
from xai_torch.wording import counted, percent_at_least

_FRESH_DRAWS = 4000
# The chance of a false alarm on held-out rows, over all of a report's reasons.
_FALSE_ALARM = 0.01


def check_reasons(paxp: PAXp, reasons: Reasons) -> Check:
    observed, refuted = recheck(paxp, reasons, _FRESH_DRAWS)
    if reasons.distribution != "baseline" or reasons.coverage is not None:
        return check_draws(observed, refuted, _FRESH_DRAWS)
    failed = int(refuted.sum())
    outcome = f"{failed} of {len(refuted)} did not keep" if failed else "kept"
    tried = "Each sufficient reason was run again with the rest at the baseline"
    return Check(not failed, f"{tried}, and {outcome} the outcome.")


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
    """On the `others`, encoded tables. One that only repeats rows of `data` is not held out."""
    held_out = [table for table in others if not _hashes(table).isin(_hashes(data)).all()]
    if not held_out:
        return _check_on_data(paxp, reasons, data)
    # The test rows may be the calibration rows again.
    if len(held_out) == 2 and _hashes(held_out[1]).isin(_hashes(held_out[0])).all():
        held_out.pop()
    return _check_held_out(paxp, reasons, torch.cat(held_out), names)


def _hashes(rows: Tensor) -> "pd.Series[int]":
    return pd.util.hash_pandas_object(pd.DataFrame(rows.cpu().numpy()), index=False)


def _check_held_out(paxp: PAXp, reasons: Reasons, rows: Tensor, names: list[object]) -> Check:
    """Whether widened reasons keep `delta` on real `rows` that they were not fitted to."""
    counts = recount(paxp, reasons, rows)
    hits, met = counts[:, 0], counts[:, 1]
    delta, held_out = reasons.delta, counted(len(rows), "held-out row")
    tried = f"Each reason was tried on those of {held_out} that meet it"
    if not met.any():
        return Check(True, f"None of {held_out} meets a reason, so they could test none.")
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


def _check_on_data(paxp: PAXp, reasons: Reasons, data: Tensor) -> Check:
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
        True,
        f"{tried}, and held as stated. The reasons were fitted to those rows; with calibration "
        "rows they are tried on others.",
    )
