"""What `PAXp.explain` returns."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.results import LocalResult
from xai_torch.rules.conditions import describe_row
from xai_torch.wording import number, percent_at_least


@dataclass(frozen=True, eq=False, repr=False)
class Reasons(LocalResult):
    """For each row, features whose values are enough for the model's decision.

    Attributes:
        mask: `[n, d]` the features in each reason.
        precision: `[n]` the chance of the same decision with those fixed; a lower bound unless `exact`.
        exact: `[n]`.
        minimality: `[n]` what was proved: `"none"`, `"local"` (no one feature can go) or `"subset"`.
        delta, confidence, distribution: As asked for.
        tolerance: For a regressor, how far a prediction may move and still count as the same.
    """

    mask: Tensor
    precision: Tensor
    exact: Tensor
    minimality: NDArray[Any]
    delta: float
    confidence: float
    distribution: str
    tolerance: float | None

    def _describe(self) -> str:
        conditions, claim = wording(self)
        if not conditions:
            return f"No feature is needed: the model {claim}"
        return f"Enough on its own: {', '.join(conditions)}\n  {claim}"

    def _frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "row": range(len(self)),
                "predicted_class": self.predicted_class,
                "reason": [", ".join(wording(row)[0]) for row in self],
                "size": self.mask.sum(1).cpu().numpy(),
                "precision": self.precision.cpu().numpy(),
                "exact": self.exact.cpu().numpy(),
                "minimality": self.minimality,
            }
        )


def wording(reason: Reasons) -> tuple[list[str], str]:
    """One row's conditions, and what they are claimed to do."""
    cells = zip(describe_row(reason.schema, reason.rows), reason.mask.tolist(), strict=True)
    conditions = [condition for condition, kept in cells if kept]
    outcome = f'"{reason.predicted_class}"'
    if reason.tolerance is not None:
        outcome = f"{number(float(reason.predicted_class), 4)} ± {number(reason.tolerance)}"
    if reason.delta == 1:
        return (conditions, f"gives {outcome} whatever values in the data's range the other features take (proved)")
    if len(conditions) == len(reason.mask):
        return (conditions, f"gives {outcome}; this is the whole row, as no shorter reason was shown to be enough")
    share = "100%" if reason.precision == 1 else f"at least {percent_at_least(float(reason.precision))}"
    basis = "exact" if reason.exact else f"{reason.confidence * 100:g}% confidence"
    drawn = "rows drawn feature by feature" + (", uniformly" if reason.distribution == "uniform" else "")
    return (conditions, f"gives {outcome} for {share} of {drawn}{'' if conditions else ' anyway'} ({basis})")
