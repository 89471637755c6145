"""Rows split into a few named groups, by a feature's values or by labels of the user's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import Feature
from xai_torch.rules.conditions import value_text
from xai_torch.viz.terms import tick_name

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#22272e")
PALE = "#b9c2cb"
_RANGES = 4


class Split(NamedTuple):
    """`ids` `[n]` are places in `names`. With `has_missing`, the last is that of missing values."""

    ids: NDArray[np.intp]
    names: list[str]
    has_missing: bool

    @classmethod
    def of_feature(cls, feature: Feature, codes: NDArray[np.float64], most: int) -> "Split":
        if feature.levels is not None:
            return cls._of(codes, lambda code: value_text(feature, code), False, most)
        return cls._of(codes, lambda code: tick_name(feature, code), True, most)

    @classmethod
    def of_labels(cls, labels: Any, most: int, are_classes: bool = False) -> "Split":
        column = pd.Series(labels).infer_objects()
        # In a category's own order, if it has one.
        codes, levels = pd.factorize(column, sort=column.dtype != object)
        is_ordered = column.dtype.kind in "iufmM" and not are_classes

        def name(code: float) -> str:
            level = levels[int(code)]
            return f"{level:.6g}" if isinstance(level, float) else str(level)

        return cls._of(np.where(codes < 0, np.nan, codes), name, is_ordered, most)

    @classmethod
    def _of(
        cls, codes: NDArray[Any], name: Callable[[float], str], is_ordered: bool, most: int
    ) -> "Split":
        """Over `most` values become quartiles if they are ordered, or else the commonest stay."""
        is_present = ~np.isnan(codes)
        values, places, counts = np.unique(codes[is_present], False, True, True)
        groups = np.arange(len(values))
        if len(values) > most and is_ordered:
            middles = (np.cumsum(counts) - counts / 2) / counts.sum()
            groups = np.unique((middles * _RANGES).astype(int), return_inverse=True)[1]
        elif len(values) > most:
            commonest = np.sort(np.argsort(-counts, kind="stable")[: most - 1])
            groups = np.full(len(values), most - 1)
            groups[commonest] = range(most - 1)
        names = []
        for group in np.unique(groups):
            members = values[groups == group].tolist()
            if len(members) == 1:
                names.append(name(members[0]))
            elif is_ordered:
                names.append(f"{name(members[0])} to {name(members[-1])}")
            else:
                names.append(f"({len(members):,} others)")
        ids = np.full(len(codes), len(names))
        ids[is_present] = groups[places]
        has_missing = not is_present.all()
        return cls(ids, [*names, "(missing)"] if has_missing else names, has_missing)

    @property
    def colours(self) -> list[str]:
        """For at most as many groups as there are `COLOURS`, and missing values."""
        present = list(COLOURS[: len(self.names) - self.has_missing])
        return [*present, PALE] if self.has_missing else present
