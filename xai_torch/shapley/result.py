"""What `LogicSHAP.explain` returns."""

from dataclasses import dataclass

import pandas as pd
from torch import Tensor

from xai_torch.results import LocalResult
from xai_torch.rules.conditions import describe_row
from xai_torch.wording import aligned, ranked, table


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(LocalResult):
    """Shapley values. `base_values + values.sum(1) + residual == predictions`.

    Attributes:
        values: `[n, d]`.
        raw_values: `[n, d]` before the gap that membership rules open is shared out.
        stderr: `[n, d]` from the sampling of coalitions and of the background.
        base_values, predictions, residual: `[n]`.
        status: For each feature `"ok"`, `"tied"`, `"no_pair"`, `"always_in"` or `"always_out"`.
        exact: Whether every feasible coalition was evaluated.
        background_rows: How many rows `base_values` averages.
        scale: `"raw"` or `"probability"`.
        quantity: What the values add up to, with `{}` for the target.
    """

    values: Tensor
    raw_values: Tensor
    stderr: Tensor
    base_values: Tensor
    predictions: Tensor
    residual: Tensor
    status: list[str]
    exact: bool
    background_rows: int
    scale: str
    quantity: str

    def _describe(self) -> str:
        lines = contributions(self, 6)
        base, prediction = float(self.base_values), float(self.predictions)
        largest = max(abs(value) for _, value, _ in lines)
        cells = [
            (name, aligned(value, largest, signed=True), f"± {aligned(error, largest)}" if error else "")
            for name, value, error in lines
        ]
        ends = [aligned(end, largest or prediction) for end in (base, prediction)]
        heading = f"Contributions to {self.quantity.format(self.target)}, from the average {ends[0]} to {ends[1]}:"
        return f"{heading}\n{table(cells)}"

    def _frame(self) -> pd.DataFrame:
        frame = self._long_frame(value=self.values, raw_value=self.raw_values, stderr=self.stderr)
        return frame.assign(status=self.status * len(self))


def contributions(row: Attribution, most: int) -> list[tuple[str, float, float]]:
    """One row's largest (condition, value, standard error), then the others' sum and any residual."""
    lines = ranked(describe_row(row.schema, row.rows), row.values.tolist(), row.stderr.tolist(), most)
    return lines + ([("left unassigned by the rules", float(row.residual), 0.0)] if row.residual else [])
