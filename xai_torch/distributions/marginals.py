"""Product distributions over the features: their samples, and their mass in an interval."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.blocks import block_size, blocks_of
from xai_torch.data.elements import own_name
from xai_torch.data.infinities import infinity_coded, is_infinite
from xai_torch.data.schema import Schema
from xai_torch.devices import is_host, to_device
from xai_torch.distributions.base import Unconditional
from xai_torch.errors import InputError, listing


class Marginals(Unconditional):
    """Every feature as it is in the data, independent of the others."""

    description = "values from the data, each from a row of its own"

    def __init__(self, schema: Schema, rows: Tensor) -> None:
        self.schema, self.count = schema, len(rows)
        # Missing values sort last as +inf, which no value can be.
        self.ordered = rows.new_empty(rows.shape[::-1]).copy_(rows.detach().T)
        _sort_lines(self.ordered.nan_to_num_(torch.inf))
        infinity = rows.new_full((rows.shape[1], 1), torch.inf)
        self.present = torch.searchsorted(self.ordered, infinity)[:, 0]
        listed = to_device(np.array([len(one.levels or ()) for one in schema.features]), rows)
        # The rows may hold unseen levels, whose codes follow the listed ones.
        last_codes = (self.greatest.nan_to_num(0.0) * (listed > 0)).long()
        self.level_counts = listed.maximum(last_codes + 1) * (listed > 0)
        self.whole = to_device(np.array([one.whole for one in schema.features]), rows)
        self.seen_only = to_device(np.array([one.seen_only for one in schema.features]), rows)

    def among(self, schema: Schema, columns: Tensor) -> Self:
        """Those of some columns, which are all that `schema` has."""
        some = copy(self)
        some.schema = schema
        for name in ("ordered", "present", "level_counts", "whole", "seen_only"):
            setattr(some, name, getattr(self, name)[columns])
        return some

    @property
    def least(self) -> Tensor:
        """`[features]`; NaN for a column that is all missing."""
        return self._at(torch.zeros_like(self.present)[None])[0]

    @property
    def greatest(self) -> Tensor:
        return self._at((self.present - 1).clamp(min=0)[None])[0]

    @property
    def missing_share(self) -> Tensor:
        return (self.count - self.present).double() / self.count

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """`[count, features]`, each cell drawn on its own."""
        ranks = random.integers(self.count, size=(count, len(self.ordered)))
        return self._at(to_device(ranks, self.ordered))

    def level_shares(self) -> Tensor:
        """`[features, levels]`; 0 past a feature's last level, and for numbers."""
        codes = torch.arange(max(1, int(self.level_counts.max())), device=self.ordered.device)
        edges = codes.double().expand(len(self.ordered), -1).contiguous()
        counts = _count_between(self.ordered, edges, edges)
        return counts / self.count * (codes < self.level_counts[:, None])

    def code_shares(self, feature: int, count: int) -> Tensor:
        """`[count]` one category's shares, with 0 for the levels that are never drawn."""
        shares = self.level_shares()[feature]
        return torch.cat([shares, shares.new_zeros(count)])[:count]

    def share_between(self, feature: int, low: Tensor, high: Tensor) -> Tensor:
        """The probability of `low <= x <= high` for one number, for each pair of bounds."""
        return _count_between(self.ordered[feature], low, high.nan_to_num()) / self.count

    def number_at(self, feature: int, shares: Tensor) -> Tensor:
        """The number above each of these shares of all draws. It undoes `share_between`."""
        last = (self.present[feature] - 1).clamp(min=0)
        ranks = (shares * self.count).long().minimum(last)
        return self.ordered[feature][ranks].nan_to_num(posinf=torch.nan)

    def distinct(self, feature: int) -> Tensor:
        """The values that a column holds, in order."""
        values: Tensor = torch.unique(self.ordered[feature, : int(self.present[feature])])
        return values

    def _at(self, ranks: Tensor) -> Tensor:
        # A feature at a time, so that its values stay in the cache.
        values = self.ordered.gather(1, ranks.T).nan_to_num_(posinf=torch.nan)
        return values.T.clone(memory_format=torch.contiguous_format)


class Uniform(Marginals):
    """Every level alike, and every number in a column's range. Never a missing value."""

    def __init__(self, schema: Schema, rows: Tensor) -> None:
        if schema.infinite_columns and is_infinite(rows).any():
            name = schema.names[int(is_infinite(rows).nonzero()[0, 1])]
            raise InputError(
                f'distribution="uniform" needs a finite range, and {name!r} has an infinity. Use '
                'the default, "marginals".'
            )
        super().__init__(schema, rows)

    @property
    def missing_share(self) -> Tensor:
        return ((self.present == 0) & (self.level_counts == 0)).double()

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        unit = to_device(random.random((count, len(self.ordered))), self.ordered)
        offset = unit * (self.greatest - self.least + self.whole)
        numbers = self.least + torch.where(self.whole, offset.floor(), offset)
        for j, feature in enumerate(self.schema.features):
            if feature.seen_only:
                values = self.distinct(j)
                numbers[:, j] = values[(unit[:, j] * len(values)).long()]
        return torch.where(self.level_counts > 0, (unit * self.level_counts).floor(), numbers)

    def level_shares(self) -> Tensor:
        codes = torch.arange(max(1, int(self.level_counts.max())), device=self.ordered.device)
        counts = self.level_counts[:, None]
        return (codes < counts).double() / counts.clamp(min=1)

    def share_between(self, feature: int, low: Tensor, high: Tensor) -> Tensor:
        least, greatest = self.least[feature], self.greatest[feature]
        if self.seen_only[feature] or not least < greatest:
            values = self.distinct(feature)
            return _count_between(values, low, high) / max(len(values), 1)
        if self.whole[feature]:
            low, high, least = low.ceil() - 1, high.floor(), least - 1
        return (high.minimum(greatest) - low.maximum(least)).clamp(min=0) / (greatest - least)

    def number_at(self, feature: int, shares: Tensor) -> Tensor:
        least, greatest = self.least[feature], self.greatest[feature]
        if self.seen_only[feature]:
            values = self.distinct(feature)
            return values[(shares * len(values)).long().clamp(max=len(values) - 1)]
        offset = shares * (greatest - least + self.whole[feature])
        return (least + (offset.floor() if self.whole[feature] else offset)).minimum(greatest)


class Weighted(Marginals):
    """The user's weights for some features' values. The other features are as in the data.

    Args:
        weights: By name, or a list with an entry for each feature. An entry maps values to
            weights, with None for a missing value, or lists one for each level or each distinct
            number of the data, in order.
    """

    def __init__(
        self, schema: Schema, rows: Tensor, weights: Mapping[str, Any] | Sequence[Any]
    ) -> None:
        super().__init__(schema, rows)
        names = schema.names
        if not isinstance(weights, Mapping):
            if len(weights) != len(names):
                raise InputError(
                    f"distribution lists weights for {len(weights)} features, not for all "
                    f"{len(names)}."
                )
            weights = dict(zip(names, weights, strict=True))
        # Each feature's values in order, a missing one as +inf, and the weight below each and all.
        self._atoms: dict[int, tuple[Tensor, Tensor]] = {}
        for name, entry in weights.items():
            name = own_name(str(name), names)
            if name not in names:
                raise InputError(
                    f"distribution names {name!r}, which is no feature. Features: {listing(names)}."
                )
            j = names.index(name)
            self._atoms[j] = self._read(j, entry)
            if schema.features[j].levels:
                last_code = self._atoms[j][0].nan_to_num(posinf=0.0).max().long()
                self.level_counts[j] = self.level_counts[j].maximum(last_code + 1)

    @property
    def missing_share(self) -> Tensor:
        shares = super().missing_share
        for j, (values, below) in self._atoms.items():
            shares[j] = 1 - below[values.isfinite().sum()]
        return shares

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        rows = super().draw(count, random)
        for j in sorted(self._atoms):
            rows[:, j] = self.number_at(j, to_device(random.random(count), rows))
        return rows

    def level_shares(self) -> Tensor:
        shares = super().level_shares()
        codes = torch.arange(shares.shape[1], device=shares.device).double()
        for j in self._atoms:
            shares[j] = self.share_between(j, codes, codes) * (codes < self.level_counts[j])
        return shares

    def share_between(self, feature: int, low: Tensor, high: Tensor) -> Tensor:
        if feature not in self._atoms:
            return super().share_between(feature, low, high)
        values, below = self._atoms[feature]
        up_to = below[torch.searchsorted(values, high.nan_to_num(), right=True)]
        return (up_to - below[torch.searchsorted(values, low)]).clamp(min=0)

    def number_at(self, feature: int, shares: Tensor) -> Tensor:
        if feature not in self._atoms:
            return super().number_at(feature, shares)
        values, below = self._atoms[feature]
        places = (torch.searchsorted(below, shares, right=True) - 1).clamp(max=len(values) - 1)
        return values[places].nan_to_num(posinf=torch.nan)

    def _read(self, position: int, weights: Any) -> tuple[Tensor, Tensor]:
        feature = self.schema.features[position]
        if isinstance(weights, Mapping | pd.Series):
            values, weights = zip(*weights.items(), strict=True) if len(weights) else ((), ())
            for value in values:
                if feature.levels and not (pd.isna(value) or value in feature.all_levels):
                    raise feature.refusal(value)
            codes = infinity_coded(feature.encode(pd.Series(values, dtype=object).infer_objects()))
        elif feature.levels:
            codes = np.arange(len(feature.levels), dtype=float)
        else:
            codes = self.distinct(position).cpu().numpy()
        try:
            sizes = np.array(weights.tolist() if isinstance(weights, Tensor) else weights, float)
        except (TypeError, ValueError):
            sizes = np.array(np.nan)
        if sizes.shape != codes.shape or not ((sizes >= 0).all() and 0 < sizes.sum() < np.inf):
            raise InputError(
                f"The weights of {feature.name!r} must be numbers of at least 0, and not all 0: a "
                f"dict from its values to their weights, or a list of {len(codes)}."
            )
        order = [i for i in np.argsort(codes) if sizes[i] > 0]
        atoms = np.nan_to_num(codes[order], nan=np.inf)
        below = np.cumsum([0, *sizes[order]])
        return to_device(atoms, self.ordered), to_device(below / below[-1], self.ordered)


def _sort_lines(lines: Tensor) -> None:
    if is_host(lines.device):
        # NumPy's sort is vectorised, and ten times as fast.
        lines.numpy().sort()
        return
    # Sorting takes several times its input's memory, so it is done a few lines at a time.
    for block in blocks_of(len(lines), block_size(lines.shape[1])):
        lines[block] = lines[block].sort().values


def _count_between(ordered: Tensor, low: Tensor, high: Tensor) -> Tensor:
    counts = torch.searchsorted(ordered, high, right=True) - torch.searchsorted(ordered, low)
    return counts.clamp(min=0).double()
