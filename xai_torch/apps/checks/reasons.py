"""The checks of sufficient reasons."""

from torch import Tensor

from xai_torch.reasons.explainer import PAXp, recheck
from xai_torch.reasons.result import Reasons
from xai_torch.views.findings import Check

_FRESH_DRAWS = 4000


def check_reasons(paxp: PAXp, reasons: Reasons) -> Check:
    return check_draws(*recheck(paxp, reasons, _FRESH_DRAWS), _FRESH_DRAWS)


def check_draws(observed: Tensor, refuted: Tensor, draws: int) -> Check:
    tried = f"Each sufficient reason was tried on {draws:,} fresh draws"
    if refuted.any():
        return Check(False, f"{tried}, and {int(refuted.sum())} of {len(refuted)} fell short of what they claim.")
    least = float(observed.nan_to_num(1.0).min())
    return Check(True, f"{tried}, and none was refuted. The weakest kept the outcome in {least:.1%} of them.")
