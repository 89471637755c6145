"""One column as the user would name it, and its values as float64 codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from xai_torch.errors import InputError, listing

MAX_LEVELS = 1000
_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}


@dataclass(frozen=True)
class Feature:
    """A number, or a category whose code is the position of its level."""

    name: str
    levels: tuple[Any, ...] | None = None
    whole: bool = False
    float32: bool = False
    # An integer tensor may feed an Embedding, so no value may be made up for it.
    seen_only: bool = False

    @property
    def kind(self) -> str:
        return "numeric" if self.levels is None else "categorical"

    @property
    def level_numbers(self) -> list[float] | None:
        """The levels of a category of numbers or booleans; None for text, and for a numeric feature."""
        if self.levels is None or not all(isinstance(level, Real) for level in self.levels):
            return None
        return [float(level) for level in self.levels]

    def encode(self, column: "pd.Series[Any]") -> NDArray[np.float64]:
        if self.levels is None:
            return self._numbers(column)
        positions, seen = pd.factorize(column)
        code_of = {level: float(code) for code, level in enumerate(self.levels)}
        for value in seen.tolist():
            if value not in code_of:
                raise InputError(
                    f"Column {self.name!r} has the value {value!r}, which `data` does not have. Known values: "
                    f"{listing(self.levels)}. If the model accepts it, give `data` a row or a category for it."
                )
        return np.array([*(code_of[value] for value in seen.tolist()), np.nan])[positions]

    def decode(self, code: float) -> Any:
        """One value as the user wrote it; None if it is missing."""
        if np.isnan(code):
            return None
        if self.levels is not None:
            return self.levels[int(code)]
        return int(code) if self.whole and code.is_integer() else code

    def _numbers(self, column: "pd.Series[Any]") -> NDArray[np.float64]:
        numbers = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        unusable = ~np.isfinite(numbers) & column.notna().to_numpy()
        if unusable.any():
            row = int(unusable.argmax())
            raise InputError(
                f"Column {self.name!r} holds numbers, but row {row} has {column.tolist()[row]!r}. "
                "Use a finite number, or NaN for a missing value."
            )
        return numbers


def infer_feature(name: str, column: "pd.Series[Any]", categorical: bool, more_levels: Sequence[Any] = ()) -> Feature:
    """Text, bool and categorical columns are categories, and so are numbers where the user says so."""
    contents = types.infer_dtype(column, skipna=True)
    if contents in _NUMBER_KINDS and not categorical:
        numbers = Feature(name).encode(column)
        present = numbers[~np.isnan(numbers)]
        whole = bool((present == np.round(present)).all())
        return Feature(name, whole=whole, float32=str(column.dtype).lower() == "float32")
    if contents == "complex" or contents.startswith(("date", "time", "period")):
        raise InputError(f"Column {name!r} holds {contents} values. Turn them into numbers or text first.")
    levels = tuple(dict.fromkeys([*_levels(name, column), *more_levels]))
    if len(levels) > MAX_LEVELS:
        raise InputError(
            f"Column {name!r} has {len(levels):,} different values, and a category may have {MAX_LEVELS:,}. "
            "Leave out identifiers and free text, or group the rare values."
        )
    return Feature(name, levels)


def _levels(name: str, column: "pd.Series[Any]") -> list[Any]:
    if types.is_bool_dtype(column.dtype) and not isinstance(column.dtype, pd.CategoricalDtype):
        return [False, True]
    try:
        return list(pd.Categorical(column).categories.tolist())
    except TypeError as error:
        raise InputError(f"Column {name!r} holds values that are neither numbers nor text: {error}.") from error
