"""What `NIM.explain` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from xai_torch.anova.terms import NamedTerm
from xai_torch.core.explanation import Explanation
from xai_torch.rules.conditions import describe_row
from xai_torch.wording import aligned, ranked, table


@dataclass(frozen=True, eq=False, repr=False)
class TermContributions(Explanation):
    """The NIM's prediction as a sum. It is exact for the NIM, and as true of the model as `fidelity` says.

    Attributes:
        values: `[n, terms]`.
        base_values, predictions: `[n]`.
        quantity: What the values add up to, with `{}` for the target.
    """

    terms: list[NamedTerm]
    values: Tensor
    base_values: Tensor
    predictions: Tensor
    quantity: str

    def _describe(self) -> str:
        lines = largest_terms(self, 6)
        largest = max((abs(value) for _, value, _ in lines), default=0.0)
        cells = [(name, aligned(value, largest, signed=True), "") for name, value, _ in lines]
        ends = [aligned(float(end), largest) for end in (self.base_values, self.predictions)]
        return f"The copy's terms take {self.quantity.format(self.target)} from {ends[0]} to {ends[1]}:\n{table(cells)}"

    def _frame(self) -> pd.DataFrame:
        rows = np.repeat(np.arange(len(self)), len(self.terms))
        values = self.values.cpu().numpy().ravel()
        return pd.DataFrame(
            {
                "row": rows,
                "term": self.terms * len(self),
                "target": self.target[rows],
                "value": values,
            }
        )


def largest_terms(row: TermContributions, most: int) -> list[tuple[str, float, float]]:
    condition = dict(zip(row.feature_names, describe_row(row.schema, row.rows), strict=True))
    names = [" and ".join(condition[name] for name in term) for term in row.terms]
    return ranked(names, row.values.tolist(), [0.0] * len(names), most)
