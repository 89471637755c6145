"""The table of reasons, for the report and for `batch`: a decision, why, and what would change it.

These are the "principal reasons" of an adverse-action notice.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xai_torch.abductive.contrast import Contrast
from xai_torch.apps.phrases import HIGHER, LOWER, VALUE, Phrases
from xai_torch.apps.support import support_of
from xai_torch.core.explanation import Explanation
from xai_torch.models.outputs import Outputs
from xai_torch.models.roles import class_name
from xai_torch.rules.conditions import describe_player, value_text

REASONS = [f"reason_{rank}" for rank in (1, 2, 3, 4)]
_NO_REASON = "No feature speaks for this decision more than it does in other rows."
# The parts of a report that can give the reasons, the best first, and their explainers.
_SOURCES = {"shapley": "shapley", "reasons": "reasons", "calibrated": "calibration"}


def report_table(
    ids: Sequence[Any], local: Mapping[str, Any], explainers: Mapping[str, Any], phrases: Phrases
) -> pd.DataFrame | None:
    """From a report's results by their part, and its explainers. None without a local method."""
    part = next((part for part in _SOURCES if part in local), None)
    if part is None:
        return None
    explainer = explainers[_SOURCES[part]]
    outputs = explainer._game.target.outputs
    table = reason_table(local[part], explainer, outputs, local.get("contrast"), phrases)
    table.insert(0, "id", pd.Series(list(ids)))
    return table


def reason_table(
    result: Explanation,
    explainer: Any,
    outputs: Outputs,
    contrast: Contrast | None,
    phrases: Phrases,
) -> pd.DataFrame:
    """A line for each row of the `result` that the `explainer` gave."""
    support = support_of(result, explainer, outputs)
    decisions: Any
    if outputs.classes is None:
        decisions = pd.array(result.predicted_class, "Float64")
        sides = [""] * len(result)
        if support.is_higher is not None:
            sides = np.where(support.is_higher, HIGHER, LOWER).tolist()
    else:
        sides = list(map(str, result.predicted_class))
        decisions = _texts([class_name(outputs.naming_role, side) for side in sides])

    codes = result.rows.detach().cpu().numpy()
    reasons = np.full((len(result), len(REASONS)), None)
    for row, weights in enumerate(support.weights):
        # NaN is sorted last.
        ranked = np.argsort(-weights, kind="stable")[: np.isfinite(weights).sum()]
        found: list[str] = []
        for player in ranked.tolist():
            text = _wording(result, player, codes[row], phrases, sides[row])
            # Several features may share a phrase.
            if text not in found:
                found.append(text)
            if len(found) == len(REASONS):
                break
        reasons[row, : len(found)] = found

    recourse = [""] * len(result)
    if contrast is not None:
        recourse = [row._describe() for row in contrast]
    cautions = [
        caution if first else f"{caution} {_NO_REASON}".strip()
        for caution, first in zip(result.caution, reasons[:, 0], strict=True)
    ]
    columns = dict(zip(REASONS, reasons.T.tolist(), strict=True))
    columns |= {"recourse": recourse, "basis": support.basis, "caution": cautions}
    texts = {name: _texts(cells) for name, cells in columns.items()}
    return pd.DataFrame({"decision": decisions, **texts})


def _texts(cells: Sequence[str | None]) -> Any:
    return pd.array([cell or None for cell in cells], "string")


def _wording(result: Explanation, player: int, row: Any, phrases: Phrases, side: str) -> str:
    """The user's phrase, or else a condition such as `housing = rent`."""
    schema, players = result.schema, result.players
    name = players.names[player]
    phrase = phrases.get(name, side)
    if players.varies:
        return phrase or name
    features = players.features[player]
    codes = row[features].tolist()
    if phrase is None:
        return describe_player(schema, players, player, codes)
    if VALUE not in phrase:
        return phrase
    values = map(value_text, (schema.features[j] for j in features), codes)
    return phrase.replace(VALUE, ", ".join(values))
