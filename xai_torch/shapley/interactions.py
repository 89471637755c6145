"""What `LogicSHAP.interactions` returns."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.core.explanation import Explanation
from xai_torch.shapley.result import Attribution
from xai_torch.wording import ranked, term_name

_PRINTED_TERMS = 8


@dataclass(frozen=True, eq=False, repr=False)
class Interactions(Explanation):
    """SHAP interaction values (Lundberg, Erion and Lee, arXiv 1802.03888), in shap's convention.

    `to_input()` spreads the Shapley values over the input. `to_frame()` has a line for each row and
    pair, with both halves of the pair added up, so that a row's lines sum to its Shapley values.

    Attributes:
        values: `[n, p, p]`, symmetric. Each side of the diagonal has half of a pair's Shapley
            interaction index, which is positive if the two add more together than apart. The
            diagonal has the main effects, so that each line sums to the player's Shapley value.
        stderr: `[n, p, p]` from the sampling of coalitions and of the background.
        attribution: The Shapley values, with `base_values` and `predictions`.
        exact: Whether no coalition was sampled.

    Example:
        >>> result = xt.LogicSHAP(model, X, background=10).interactions(X[:3])
        >>> torch.allclose(result.values.sum(2), result.attribution.values)
        True
    """

    _weights = "_shapley_values"

    values: Tensor
    stderr: Tensor
    attribution: Attribution
    exact: bool

    @property
    def base_values(self) -> Tensor:
        """`[n]` the value with no player present."""
        return self.attribution.base_values

    @property
    def predictions(self) -> Tensor:
        """`[n]` the base value plus the sum of a row's matrix."""
        return self.attribution.predictions

    @property
    def scale(self) -> str:
        """`"raw"`, `"probability"` or `"sufficiency"`."""
        return self.attribution.scale

    @property
    def _shapley_values(self) -> Tensor:
        return self.attribution.values

    @classmethod
    def _of(
        cls, shapley: Attribution, indices: Tensor, errors: Tensor, exact: bool, notes: list[str]
    ) -> Self:
        """From whole indices and their errors, with each line's sum on the diagonal."""
        halves, errors = indices / 2, errors / 2
        main, main_errors = halves.diagonal(dim1=1, dim2=2), errors.diagonal(dim1=1, dim2=2)
        main.copy_(shapley.values - main)
        main_errors.copy_(torch.hypot(shapley.stderr, main_errors))
        return cls(
            schema=shapley.schema,
            players=shapley.players,
            rows=shapley.rows,
            target=shapley.target,
            predicted_class=shapley.predicted_class,
            notes=(*shapley.notes, *notes),
            values=halves,
            stderr=errors,
            attribution=shapley,
            exact=exact and shapley.exact,
        )

    def _terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each main effect and pair once: its two players, and `[..., terms]` values and errors."""
        first, second = np.triu_indices(len(self.players))
        halves = np.where(first == second, 1, 2)
        values, errors = (part.cpu().numpy() for part in (self.values, self.stderr))
        return (
            first,
            second,
            halves * values[..., first, second],
            halves * errors[..., first, second],
        )

    def _describe(self) -> str:
        labels = self.player_labels()
        first, second, values, errors = self._terms()
        names = [
            f"{labels[i]} alone" if i == j else term_name((labels[i], labels[j]))
            for i, j in zip(first.tolist(), second.tolist(), strict=True)
        ]
        lines = ranked(names, values.tolist(), errors.tolist(), _PRINTED_TERMS)
        return self.attribution._listing("Main effects and pairs in", lines)

    def _frame(self) -> pd.DataFrame:
        first, second, values, errors = self._terms()
        n, names = len(self.rows), np.array(self.feature_names, object)
        columns = {
            "row": np.repeat(np.arange(n), len(first)),
            "feature": np.tile(names[first], n),
            "other": np.tile(names[second], n),
            "target": np.repeat(self.target, len(first)),
            "value": values.ravel(),
            "stderr": errors.ravel(),
        }
        return pd.DataFrame(columns)
