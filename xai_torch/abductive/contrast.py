"""Counterfactuals: what `PAXp.contrast` returns, and how proofs improve on a search."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.abductive.duality import Features, shrunk_contrast, smallest_contrast
from xai_torch.abductive.judges import MINIMUM, NOTHING, SUBSET
from xai_torch.abductive.range_words import near
from xai_torch.core.explanation import Explanation
from xai_torch.errors import printable
from xai_torch.rules.conditions import describe_exactly
from xai_torch.verification.cases import Case, Point


@dataclass(frozen=True, eq=False, repr=False)
class Contrast(Explanation):
    """For each row, a few changes that give another decision. Each was run on the model, and obeys the rules.

    Attributes:
        mask: `[n, d]` the features that change.
        found: `[n]`.
        impossible: `[n]` whether it was proved that no change does.
        minimality: `[n]` as for reasons.
        witnesses: `[n, d]` the changed rows, encoded; the row itself where none was found.
        counterfactual_class: `[n]` the model's decision on those.
    """

    _weights = "mask"

    mask: Tensor
    found: Tensor
    impossible: Tensor
    minimality: NDArray[Any]
    witnesses: Tensor
    counterfactual_class: NDArray[Any]
    is_regression: bool

    @property
    def counterfactuals(self) -> pd.DataFrame:
        return self.schema.decode(self._as_batch().witnesses)

    def _describe(self) -> str:
        changes, outcome = contrast_wording(self)
        return f"{outcome}: {', '.join(changes)}" if changes else outcome

    def _frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "row": range(len(self)),
                "predicted_class": self.predicted_class,
                "found": self.found.cpu().numpy(),
                "counterfactual_class": self.counterfactual_class,
                "changes": [", ".join(contrast_wording(row)[0]) for row in self],
                "size": self.mask.sum(1).cpu().numpy(),
                "minimality": self.minimality,
            }
        )


def contrast_wording(row: Contrast) -> tuple[list[str], str]:
    """One row's changes, and the words before them."""
    if not row.found:
        other = (
            "moves the prediction beyond the tolerance"
            if row.is_regression
            else "gives another decision"
        )
        return (
            [],
            f"No allowed change {other} (proved)"
            if row.impossible
            else f"No change was found that {other}",
        )
    cells = zip(
        map(describe_exactly, row.schema.features, row.witnesses.tolist()),
        row.mask.tolist(),
        strict=True,
    )
    outcome = f'"{printable(row.counterfactual_class)}"'
    if row.is_regression:
        # With the digits that show the move, however large the prediction is.
        new = float(row.counterfactual_class)
        outcome = f"{near(new, new - float(row.predicted_class)):,f}"
    return [change for change, is_changed in cells if is_changed], f"Would be {outcome} with"


def proved_contrast(case: Case, witness: Point, movable: Features) -> tuple[Point, int, bool]:
    """A witness with no more changes than the one given, its minimality, and whether none exists."""
    if not case.changes(witness):
        answer = case.release(movable)
        if answer.witness is None:
            return witness, NOTHING, answer.is_sure
        witness = answer.witness
    shrunk, is_minimal = shrunk_contrast(case, witness)
    smallest, is_smallest = smallest_contrast(case, shrunk, movable)
    return smallest, MINIMUM if is_smallest else SUBSET if is_minimal else NOTHING, False
