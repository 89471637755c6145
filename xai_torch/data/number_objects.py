"""Numbers that a column holds as Python objects or as text, and that the model gets back so."""

from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

DECIMAL, FRACTION, INTEGER = "decimal", "fraction", "integer"
# Any other type of cell is text, and is named by its format. This one has the fewest digits.
SHORTEST = "%r"
_MOST_DENOMINATOR = 10**7


def as_floats(column: "pd.Series[Any]") -> NDArray[np.float64]:
    """NaN for a cell that stands for no number."""
    if column.dtype.kind not in "fiub":
        try:
            return np.asarray(column.to_numpy(object, na_value=np.nan), np.float64)
        except (TypeError, ValueError, OverflowError):
            column = pd.to_numeric(column.astype(object), errors="coerce")
    return column.to_numpy(np.float64, na_value=np.nan)


def cell_type_of(column: "pd.Series[Any]") -> str | None:
    """Of a column of objects that are numbers, but no floats."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return None
    contents = types.infer_dtype(column, skipna=True)
    if contents in (DECIMAL, INTEGER):
        return contents
    if not contents.startswith("mixed"):
        return None
    found = set(map(type, column.dropna()))
    if bool in found or not all(issubclass(one, Real | Decimal) for one in found):
        return None
    return FRACTION if Fraction in found else DECIMAL if Decimal in found else None


def format_of(texts: "pd.Series[Any]") -> tuple[str, bool] | None:
    """If distinct texts all spell numbers, a format, and whether it spells each as it is."""
    if np.isnan(as_floats(texts[:1])).any() or np.isnan(numbers := as_floats(texts)).any():
        return None
    fixed = f"%.{len(texts.iloc[0].partition('.')[2])}f"
    for candidate in (fixed, SHORTEST):
        if as_objects(numbers, candidate, None).tolist() == texts.tolist():
            return candidate, True
    return SHORTEST, False


def as_objects(numbers: NDArray[np.float64], cell_type: str, missing: Any) -> NDArray[Any]:
    positions, distinct = pd.factorize(numbers)
    cells = [_as_object(number, cell_type) for number in distinct.tolist()]
    return np.array([*cells, missing], object)[positions]


def _as_object(number: float, cell_type: str) -> Any:
    if cell_type == DECIMAL:
        return Decimal(repr(number))
    if cell_type == INTEGER:
        return int(number) if number.is_integer() else number
    if cell_type == FRACTION:
        if not np.isfinite(number):
            return number
        simple = Fraction(number).limit_denominator(_MOST_DENOMINATOR)
        return simple if float(simple) == number else Fraction(number)
    text = cell_type % number
    return text if float(text) == number else repr(number)
