"""The columns that a teacher learns from."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from xai_torch.apps.teachers import MAX_TEACHER_LEVELS
from xai_torch.data.dates import PARTS, date_part, part_name
from xai_torch.errors import InputError, listing
from xai_torch.io.tables.numbers import is_serial

_FEW_LEVELS = 20
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|no|nr|number|key|index|uuid))\.?$|[a-z]I[dD]$|^(?i:id)[\W_]"
)
_TIME_NAME = re.compile(r"(?i)(^|[\W_])(year|yr|month|week|day|date|time|age)s?$")


def for_training(features: pd.DataFrame, kept: Collection[str]) -> tuple[pd.DataFrame, list[str]]:
    """Without what a teacher can only learn by heart, and with the parts of dates; and notes that say so."""
    doubted = {str(name): column for name, column in features.items() if name not in kept}
    reasons = {
        name: reason for name, column in doubted.items() if (reason := _why_useless(name, column))
    }
    if too_many := [
        n
        for n in kept
        if features[n].dtype.kind == "O" and features[n].nunique() > MAX_TEACHER_LEVELS
    ]:
        raise InputError(
            f"--keep {listing(too_many)}: a teacher takes text with at most {MAX_TEACHER_LEVELS} values."
        )
    notes = [
        f"Left out as {reason}: {listing(name for name in reasons if reasons[name] == reason)}."
        for reason in dict.fromkeys(reasons.values())
    ]
    if len(reasons) == len(features.columns):
        raise InputError(f"No column is left to learn from. {' '.join(notes)}")
    features = features.drop(columns=list(reasons))
    parts = {
        part_name(name, part): values
        for name, column in features.items()
        if column.dtype.kind == "M"
        for part, values in _date_parts(column).items()
        if part_name(name, part) not in features
        and not any(_says_the_same(values, c) for _, c in features.items())
    }
    if parts:
        notes.append(f"Taken from dates, and explained as features of their own: {listing(parts)}.")
    return features.assign(**parts), notes


def _why_useless(name: str, column: "pd.Series[Any]") -> str:
    present = column.dropna()
    if present.empty:
        return "empty columns"
    levels = present.nunique()
    if column.dtype.kind in "mMb":
        return ""
    if column.dtype.kind in "fiu":
        counts_rows = (
            levels == len(column)
            and is_serial(present.to_numpy(float))
            and not _TIME_NAME.search(name)
        )
        is_named_id = (
            _ID_NAME.search(name) and levels > 0.9 * len(present) and (present % 1 == 0).all()
        )
        return "identifiers or free text" if counts_rows or is_named_id else ""
    if levels > max(_FEW_LEVELS, len(present) / 2):
        return "identifiers or free text"
    return (
        f"text with over {MAX_TEACHER_LEVELS} different values"
        if levels > MAX_TEACHER_LEVELS
        else ""
    )


def _date_parts(times: "pd.Series[Any]") -> dict[str, "pd.Series[Any]"]:
    parts = {part: date_part(times, part) for part in PARTS}
    return {part: values for part, values in parts.items() if values.nunique() > 1}


def _says_the_same(part: "pd.Series[Any]", column: "pd.Series[Any]") -> bool:
    """Whether the table has this part already, under any name and coding."""
    return bool(np.array_equal(pd.factorize(part)[0], pd.factorize(column)[0]))
