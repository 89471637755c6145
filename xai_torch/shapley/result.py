"""What `LogicSHAP.explain` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.core.explanation import Explanation
from xai_torch.errors import InputError, printable
from xai_torch.rules.conditions import describe_row, value_text
from xai_torch.shapley.measures import agreement
from xai_torch.wording import aligned, ranked, table

RESIDUAL = "left unassigned by the rules"


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Explanation):
    """Shapley values. `base_values + values.sum(1) + residual == predictions`.

    Attributes:
        values: `[n, d]`.
        raw_values: `[n, d]` before the gap that membership rules open is shared out.
        stderr: `[n, d]` from the sampling of coalitions and of the background.
        base_values, predictions, residual: `[n]`.
        status: For each feature `"ok"`, `"tied"`, `"no_pair"`, `"always_in"` or `"always_out"`.
        exact: Whether every feasible coalition was evaluated.
        design: `"trees"`, `"permutations"`, `"enumeration"`, `"paired"`, `"flips"` or `"gibbs"`.
        convergence: The R-hat of Gibbs chains, which is near 1 if they agree; otherwise None.
        background_rows: How many rows or draws `base_values` is the average of.
        scale: `"raw"`, `"probability"` or `"sufficiency"`.
        quantity: What the values add up to, with `{}` for the target.
        refined: `[n, d]` from `two_stage`, which values are rule-aware.
    """

    _weights = "values"

    values: Tensor
    raw_values: Tensor
    stderr: Tensor
    base_values: Tensor
    predictions: Tensor
    residual: Tensor
    status: list[str]
    exact: bool
    design: str
    convergence: float | None
    background_rows: int
    scale: str
    quantity: str
    refined: Tensor | None = None

    def to_shap(self) -> Any:
        """A `shap.Explanation` for shap's own plots. Those add the values up, so any residual is one more column."""
        try:
            import shap
        except ImportError as error:
            raise ImportError(
                "to_shap() needs the package shap. Install it with `pip install shap`."
            ) from error

        batch, features = self._detached()._as_batch(), self.schema.features
        data, values, errors = (
            part.cpu().numpy() for part in (batch.rows, batch.values, batch.stderr)
        )
        texts = np.array(
            [list(map(value_text, features, row)) for row in data.tolist()], object
        ).reshape(data.shape)
        names = self.feature_names
        if batch.residual.any():
            values, names = np.c_[values, batch.residual.cpu().numpy()], [*names, RESIDUAL]
            data, errors, texts = (
                np.c_[part, np.full(len(data), blank, part.dtype)]
                for part, blank in ((data, np.nan), (errors, 0), (texts, ""))
            )
        base = batch.base_values.cpu().numpy()
        explanation = shap.Explanation(
            values, base, data, texts, feature_names=names, error_std=errors
        )
        return explanation if self.rows.ndim == 2 else explanation[0]

    def recovery(self, truth: Any) -> pd.DataFrame:
        """A line a row: how the values agree with known true contributions of the same shape."""
        try:
            known = (
                truth
                if isinstance(truth, Tensor)
                else torch.from_numpy(np.array(truth, np.float64))
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"truth must be numbers, one for each value: {error}.") from error
        if known.shape != self.values.shape:
            raise InputError(
                f"truth must have the values' shape {list(self.values.shape)}, not {list(known.shape)}."
            )
        return agreement(torch.atleast_2d(self.values.detach()), torch.atleast_2d(known.detach()))

    def _describe(self) -> str:
        lines = contributions(self, 6)
        base, prediction = float(self.base_values), float(self.predictions)
        largest = max(abs(value) for _, value, _ in lines)
        cells = [
            (
                name,
                aligned(value, largest, signed=True),
                f"± {aligned(error, largest)}" if error else "",
            )
            for name, value, error in lines
        ]
        ends = [aligned(end, largest or prediction) for end in (base, prediction)]
        heading = f"Contributions to {self.quantity.format(self.target)}, from the average {ends[0]} to {ends[1]}:"
        return f"{printable(heading)}\n{table(cells)}"

    def _frame(self) -> pd.DataFrame:
        frame = self._long_frame(value=self.values, raw_value=self.raw_values, stderr=self.stderr)
        frame = frame.assign(status=self.status * len(self))
        return (
            frame
            if self.refined is None
            else frame.assign(refined=self.refined.flatten().cpu().numpy())
        )


def contributions(row: Attribution, most: int) -> list[tuple[str, float, float]]:
    """One row's largest (condition, value, standard error), then the others' sum and any residual."""
    lines = ranked(
        describe_row(row.schema, row.rows), row.values.tolist(), row.stderr.tolist(), most
    )
    return lines + ([(RESIDUAL, float(row.residual), 0.0)] if row.residual else [])
