"""How much each player speaks for the decision that was made, by any local method."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from xai_torch.abductive.result import Reasons
from xai_torch.core.explanation import Explanation
from xai_torch.data.conversion import as_table
from xai_torch.data.layouts import Encoded
from xai_torch.models.outputs import Outputs
from xai_torch.nim.result import TermContributions
from xai_torch.shapley.result import Attribution

Numbers = NDArray[np.float64]
# A weight below this share of a row's largest is the model's rounding.
_ROUNDING = 1e-4


class Support(NamedTuple):
    """Players by their weight for each row's decision.

    Attributes:
        weights: `[n, players]`, and NaN for a player that does not speak for the decision.
        basis: For each row, what the weights are, in words.
        is_higher: `[n]` whether a regressor's prediction is above the average.
    """

    weights: Numbers
    basis: list[str]
    is_higher: NDArray[np.bool_] | None = None


def support_of(result: Explanation, explainer: Any, outputs: Outputs) -> Support:
    """The `explainer` of the result is asked again where that is not about the decision."""
    if isinstance(result, Reasons):
        return _of_sufficient_reasons(result, explainer)
    values, errors = _weights(result)
    labels, lead = result.target, [""] * len(result)
    is_up = np.ones(len(result), bool)
    if getattr(result, "scale", "") == "sufficiency":
        # That game is about keeping the decision.
        pass
    elif outputs.classes is None:
        is_up = _departures(result, values) >= 0
    elif _has_free_logits(result, outputs) and not explainer._box.schema.is_bag:
        labels, rivals = result.predicted_class, _runners_up(result, explainer, outputs)
        values, errors = _weights_for(labels, result, explainer, outputs)
        rival_values, rival_errors = _weights_for(rivals, result, explainer, outputs)
        values, errors = values - rival_values, errors + rival_errors
        lead = [f" over that of {outputs.class_slot.format(rival)}" for rival in rivals]
    elif len(outputs.classes) == 2 or isinstance(result, TermContributions):
        # What lowers one of two classes raises the other.
        is_up = result.target == result.predicted_class
    else:
        labels = result.predicted_class
        values, errors = _weights_for(labels, result, explainer, outputs)

    values = np.where(is_up[:, None], values, -values)
    least = np.maximum(2 * errors, _ROUNDING * np.abs(values).max(1, keepdims=True))
    quantity: str = result.quantity  # type: ignore[attr-defined]
    basis = [
        f"{_noun(result)} that {'raise' if up else 'lower'} {quantity.format(label)}{over}"
        for up, label, over in zip(is_up, labels, lead, strict=True)
    ]
    return Support(np.where(values > least, values, np.nan), basis, is_up)


def _noun(result: Explanation) -> str:
    if isinstance(result, Attribution):
        return f"{result._noun}s"
    return "surrogate terms" if isinstance(result, TermContributions) else "calibrated weights"


def _weights(result: Explanation) -> tuple[Numbers, Numbers]:
    """Each player's value and its standard error."""
    values = getattr(result, str(result._weights)).detach().double().cpu().numpy()
    if isinstance(result, Attribution):
        return values, result.stderr.detach().cpu().numpy()
    return values, np.zeros_like(values)


def _departures(result: Explanation, values: Numbers) -> Numbers:
    """`[n]` how far each prediction is above the average."""
    if isinstance(result, Attribution | TermContributions):
        return (result.predictions - result.base_values).detach().cpu().numpy()
    return np.asarray(values.sum(1))


def _has_free_logits(result: Explanation, outputs: Outputs) -> bool:
    """A feature may raise a class's logit, and yet speak against it by raising another's more.

    Images and sequences keep the class's own logit, as is usual, since they are costly.
    """
    is_raw = isinstance(result, Attribution) and result.scale == "raw"
    return is_raw and result.schema.is_table and outputs.kind == "logit" and outputs.width > 1


def _runners_up(result: Explanation, explainer: Any, outputs: Outputs) -> NDArray[Any]:
    logits, decisions = explainer._game.using().predictions(result.rows)
    return outputs.labels(logits.scatter(1, decisions[:, None], -torch.inf).argmax(1))


def _weights_for(
    labels: NDArray[Any], result: Explanation, explainer: Any, outputs: Outputs
) -> tuple[Numbers, Numbers]:
    """`_weights` with each row's label as its target."""
    values, errors = (part.copy() for part in _weights(result))
    others = np.flatnonzero(labels != result.target)
    if len(others):
        rows: Any = Encoded(result[others].rows)
        if explainer._box.schema.is_bag:
            # Its players are the entries of all its rows, so only those give the same players.
            others, rows = np.arange(len(result)), as_table(result.schema, result.rows)
        targets = labels[others].tolist()
        if outputs.step is not None:
            targets = [(outputs.step, label) for label in targets]
        again = explainer.explain(rows, target=targets)
        values[others], errors[others] = _weights(again)
    return values, errors


def _of_sufficient_reasons(reasons: Reasons, paxp: Any) -> Support:
    """A reason's players, by the precision that it loses without each."""
    mask = reasons.mask.cpu().numpy()
    weights = np.where(mask, 0.0, np.nan)
    rows, players = mask.nonzero()
    if len(rows) and reasons.schema.is_table and not paxp._box.schema.is_bag:
        without = mask[rows]
        without[np.arange(len(rows)), players] = False
        whole = paxp.precision(Encoded(reasons.rows), mask).cpu().numpy()
        rest = paxp.precision(Encoded(reasons[rows].rows), without).cpu().numpy()
        losses = whole[rows] - rest
        # A player of a minimal reason is needed, even if too rarely to show in the draws.
        is_needed = (losses > 0) | (reasons.minimality[rows] != "none")
        weights[rows, players] = np.where(is_needed, losses, np.nan)
    basis = [f"a sufficient reason of size {size}" for size in mask.sum(1)]
    return Support(weights, basis)
