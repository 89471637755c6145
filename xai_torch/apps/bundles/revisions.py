"""Whether an explainer still gives its stored answer, also where its method was corrected since it was saved."""

from typing import Any

import torch
from torch import Tensor

from xai_torch.apps.bundles.kinds import kind_of, sample_answer
from xai_torch.tables.layouts import Encoded

# Raise a method's revision whenever the same model, rows, options and seed give another answer, and say in `_drift`
# how far an earlier answer may be from the present one. A bundle that states no revision has the first.
REVISIONS = {
    "PAXp": 1,
    "LogicSHAP": 2,
    "CalibratedExplainer": 2,
    "FastCalibratedExplainer": 2,
    "NIM": 1,
    "MetaANOVA": 2,
}
_ROUNDING = 1e-3
# Of one estimate. The difference of two has 1.4 of them, and an error from few draws is rough itself.
_STANDARD_ERRORS = 8


def gives_stored_answer(explainer: Any, row: Tensor, stored: Tensor, revision: int) -> bool:
    """Compare the explainer's `sample_answer` for a row with the one that a bundle of that revision holds."""
    answer = sample_answer(explainer, row).cpu()
    allowed = torch.full_like(stored, _ROUNDING * float(stored.abs().max()))
    if revision != REVISIONS[kind_of(explainer)]:
        allowed += _drift(explainer, row, stored)
    return answer.shape == stored.shape and bool(((answer - stored).abs() <= allowed).all())


def _drift(explainer: Any, row: Tensor, stored: Tensor) -> Tensor:
    """How far each stored number may be off: 0 if it was exact, and infinite if it may have been wrong."""
    kind, drift = kind_of(explainer), torch.full_like(stored, torch.inf)
    if kind == "LogicSHAP":
        return _shapley_drift(explainer, row, drift)
    if kind in ("CalibratedExplainer", "FastCalibratedExplainer"):
        classes = explainer._recipe.box.classes
        # The weights, which come first, were corrected, and so was the interval of several classes.
        if classes is None or len(classes) == 2:
            drift[row.shape[1] :] = 0
    return drift


def _shapley_drift(explainer: Any, row: Tensor, drift: Tensor) -> Tensor:
    recipe, result = explainer._recipe, explainer.explain(Encoded(row))
    game, count = recipe.options["value"], recipe.options.get("background")
    has_every_row = not isinstance(count, int) or count >= len(recipe.possible)
    if result.exact and (game == "abductive" or (game == "marginal" and has_every_row)):
        return torch.zeros_like(drift)
    # A sample of the data may have missed its rare rows, but the user's own sampler is drawn from as it was.
    if callable(game) and result.design != "gibbs":
        drift[: row.shape[1]] = _STANDARD_ERRORS * result.stderr[0].cpu()
    return drift
