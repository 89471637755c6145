"""Whether an explainer still gives its stored answer, also where its method was corrected since it was saved."""

from typing import Any

from torch import Tensor

from xai_torch.io.bundles.kinds import kind_of, sample_answer
from xai_torch.rules.language import split_rules

# Raise a method's revision whenever the same model, rows, options and seed give another answer, and say in
# `_uncorrected` what has stayed. A bundle that states no revision has the first.
REVISIONS = {
    "PAXp": 1,
    "LogicSHAP": 2,
    "CalibratedExplainer": 2,
    "FastCalibratedExplainer": 2,
    "NIM": 1,
    "MetaANOVA": 2,
}
_ROUNDING = 1e-3


def gives_stored_answer(explainer: Any, row: Tensor, stored: Tensor, revision: int) -> bool:
    """Compare the explainer's `sample_answer` for a row with the one that a bundle of that revision holds."""
    answer = sample_answer(explainer, row).cpu()
    if answer.shape != stored.shape:
        return False
    part = (
        slice(None)
        if revision == REVISIONS[kind_of(explainer)]
        else _uncorrected(explainer, row.shape[1])
    )
    return bool(((answer - stored).abs()[part] <= _ROUNDING * stored.abs().max()).all())


def _uncorrected(explainer: Any, features: int) -> slice:
    """The part of a `sample_answer` that is as it was at the first revision."""
    kind, nothing = kind_of(explainer), slice(0)
    if kind == "LogicSHAP":
        # A bundle states its background, so only the Gibbs chains, which rules on membership may need, have changed.
        options = explainer._options
        return (
            nothing
            if options["design"] == "gibbs" or split_rules(options["rules"])[1]
            else slice(None)
        )
    if kind in ("CalibratedExplainer", "FastCalibratedExplainer"):
        classes = explainer._box.classes
        # The weights, which come first, were corrected, and so was the interval of several classes.
        return slice(features, None) if classes is None or len(classes) == 2 else nothing
    return nothing
