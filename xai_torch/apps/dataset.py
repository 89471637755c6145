"""A labelled table, made ready for a job: its task, its usable rows and columns, and their split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from xai_torch.apps.features import for_training
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError
from xai_torch.wording import counted

MIN_ROWS = 20
MAX_CLASSES = 100
_FEW_WHOLE_VALUES = 10


@dataclass(frozen=True)
class Dataset:
    """`features` has every row that was read, and `labels` those that have one; both are indexed by row number.

    `kept` names the features that the user vouches are no identifiers.
    """

    features: pd.DataFrame
    labels: "pd.Series[Any]"
    notes: list[str]
    kept: Sequence[str] = ()

    @classmethod
    def of(cls, frame: pd.DataFrame, label: str, kept: Sequence[str] = ()) -> "Dataset":
        labels = frame[label].dropna().infer_objects()
        if labels.dtype.kind in "mM":
            raise InputError(f"{label!r} holds times. A label is a number or a class.")
        if len(frame.columns) < 2:
            raise InputError(f"The table has no column left besides {label!r}.")
        if len(labels) < MIN_ROWS:
            raise InputError(
                f"Only {counted(len(labels), 'row')} have a value of {label!r}. At least {MIN_ROWS} are needed."
            )
        if labels.nunique() < 2:
            raise InputError(
                f"{label!r} is {labels.tolist()[0]!r} in every row, so there is nothing to predict."
            )
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            raise InputError(f"{label!r} is infinite in row {np.isinf(labels).idxmax()}.")
        # A gap makes whole numbers floats, and a class should still read 1, not 1.0.
        if labels.dtype.kind == "f" and (labels % 1 == 0).all() and labels.abs().max() < 2**53:
            labels = labels.astype(np.int64)
        unlabelled = len(frame) - len(labels)
        note = f"{counted(unlabelled, 'row')} without a value of {label} left out."
        return cls(frame.drop(columns=label), labels, [note] if unlabelled else [], kept)

    def has_classes(self, task: str | None) -> bool:
        """Text, two values, or up to ten whole numbers are classes, unless `task` says otherwise."""
        labels, count = self.labels, self.labels.nunique()
        is_number = is_numeric_dtype(labels) and not is_bool_dtype(labels)
        if task == "regression" and not is_number:
            raise InputError(f"Regression needs numbers, but {labels.name!r} holds other values.")
        few = count == 2 or (labels.dtype.kind in "iu" and count <= _FEW_WHOLE_VALUES)
        has_classes = task == "classification" if task else not is_number or few
        if has_classes and count > MAX_CLASSES:
            raise InputError(
                f"{labels.name!r} has {count:,} different values, and the limit is {MAX_CLASSES} classes."
            )
        return has_classes

    def for_training(self) -> "Dataset":
        features, notes = for_training(self.features, self.kept)
        return Dataset(features, self.labels, self.notes + notes)

    def split(self, shares: list[float], by_class: bool, seed: int) -> list["pd.Index[Any]"]:
        """Row numbers for each share. Every class is spread over them, and has a row in the first."""
        shuffled = self.labels.iloc[stream(seed, "split").permutation(len(self.labels))]
        groups = shuffled.groupby(shuffled if by_class else np.zeros(len(shuffled)))
        part = np.searchsorted(
            np.cumsum(shares), groups.cumcount() / groups.transform("size") + 1e-9
        )
        parts = [shuffled.index[part == number].sort_values() for number in range(len(shares))]
        if min(map(len, parts)) < 2:
            raise InputError(
                f"The classes of {self.labels.name!r} have too few rows each to set some aside."
            )
        return parts
