"""The user's own weights for some features' values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.distributions.draws import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, listing


class Weighted(Marginals):
    """Features without weights are as in the data.

    Args:
        weights: By name, or a list with an entry for each feature. An entry maps values to weights, with None for a
            gap, or lists one for each level or each distinct number of the data, in order.
    """

    def __init__(
        self, schema: Schema, rows: Tensor, weights: Mapping[str, Any] | Sequence[Any]
    ) -> None:
        super().__init__(schema, rows)
        if not isinstance(weights, Mapping) and len(weights) != len(schema.names):
            raise InputError(
                f"distribution lists weights for {len(weights)} features, not for all {len(schema.names)}."
            )
        named = (
            weights
            if isinstance(weights, Mapping)
            else dict(zip(schema.names, weights, strict=True))
        )
        # Each feature's values in order with a gap as +inf, and the weight below each and below none.
        self._atoms: dict[int, tuple[Tensor, Tensor]] = {}
        for name, own in named.items():
            if str(name) not in schema.names:
                raise InputError(
                    f"distribution names {name!r}, which is no feature. Features: {listing(schema.names)}."
                )
            self._atoms[schema.names.index(str(name))] = self._read(
                schema.names.index(str(name)), own
            )
        for j, (values, _) in self._atoms.items():
            if schema.features[j].levels:
                self.level_counts[j] = self.level_counts[j].maximum(
                    values.nan_to_num(posinf=0.0).max().long() + 1
                )

    @property
    def missing_share(self) -> Tensor:
        shares = super().missing_share
        for j, (values, below) in self._atoms.items():
            shares[j] = 1 - below[values.isfinite().sum()]
        return shares

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        rows = super().draw(count, random)
        for j in sorted(self._atoms):
            rows[:, j] = self._value_at(j, to_device(random.random(count), rows))
        return rows

    def level_shares(self) -> Tensor:
        shares = super().level_shares()
        codes = torch.arange(shares.shape[1], device=shares.device).double()
        for j in self._atoms:
            shares[j] = self.share_between(j, codes - 1, codes) * (codes < self.level_counts[j])
        return shares

    def share_between(self, feature: int, low: Tensor, high: Tensor) -> Tensor:
        if feature not in self._atoms:
            return super().share_between(feature, low, high)
        values, below = self._atoms[feature]
        ends = [
            below[torch.searchsorted(values, end.nan_to_num(), right=True)] for end in (low, high)
        ]
        return (ends[1] - ends[0]).clamp(min=0)

    def number_at(self, feature: int, shares: Tensor) -> Tensor:
        return (
            self._value_at(feature, shares)
            if feature in self._atoms
            else super().number_at(feature, shares)
        )

    def _value_at(self, feature: int, shares: Tensor) -> Tensor:
        values, below = self._atoms[feature]
        places = (torch.searchsorted(below, shares, right=True) - 1).clamp(max=len(values) - 1)
        return values[places].nan_to_num(posinf=torch.nan)

    def _read(self, position: int, weights: Any) -> tuple[Tensor, Tensor]:
        feature = self.schema.features[position]
        if isinstance(weights, Mapping | pd.Series):
            values, weights = zip(*weights.items(), strict=True) if len(weights) else ((), ())
            if unknown := [
                v for v in values if feature.levels and not (pd.isna(v) or v in feature.all_levels)
            ]:
                raise feature.refusal(unknown[0])
            codes = feature.encode(pd.Series(values, dtype=object).infer_objects())
        else:
            codes = (
                np.arange(len(feature.levels), dtype=float)
                if feature.levels
                else self.distinct(position).cpu().numpy()
            )
        try:
            sizes = np.array(
                weights.tolist() if isinstance(weights, Tensor) else weights, np.float64
            )
        except (TypeError, ValueError):
            sizes = np.array(np.nan)
        if sizes.shape != codes.shape or not ((sizes >= 0).all() and 0 < sizes.sum() < np.inf):
            raise InputError(
                f"The weights of {feature.name!r} must be numbers of at least 0, and not all 0: a dict from its values "
                f"to their weights, or a list of {len(codes)}."
            )
        order = [i for i in np.argsort(codes) if sizes[i] > 0]
        below = np.cumsum([0, *sizes[order]])
        return to_device(np.nan_to_num(codes[order], nan=np.inf), self.ordered), to_device(
            below / below[-1], self.ordered
        )
