"""Cells that hold several values, such as tokens, tags or an embedding, as levels of a category."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from xai_torch.errors import listing

_KINDS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
}
_SHOWN = 3


class Cell(tuple[Any, ...]):
    """The values in a form that can be hashed.

    Attributes:
        kind: What held them: the name of one of Python's collections, or an array's dtype.
    """

    kind = "list"

    @classmethod
    def of(cls, kind: str, *values: Any) -> "Cell":
        cell = cls(values)
        cell.kind = kind
        return cell

    def __repr__(self) -> str:
        texts = (f"{one:.3g}" if isinstance(one, float) else repr(one) for one in self)
        return f"[{listing(texts, _SHOWN)}]"


def is_collection(cell: Any) -> bool:
    is_array = isinstance(cell, np.ndarray) and cell.ndim > 0
    return is_array or isinstance(cell, list | tuple | set | frozenset | Mapping)


def holds_collections(column: "pd.Series[Any]") -> bool:
    return column.dtype.kind == "O" and any(map(is_collection, column))


def frozen(cell: Any) -> Any:
    """A collection as a `Cell`, and any other value as it is."""
    if isinstance(cell, Cell) or not is_collection(cell):
        return cell
    if isinstance(cell, np.ndarray):
        return Cell.of(cell.dtype.str, *map(frozen, cell.tolist()))
    if isinstance(cell, Mapping):
        return Cell.of("dict", *map(frozen, cell.items()))
    kind = next(name for name, build in _KINDS.items() if isinstance(cell, build))  # type: ignore[arg-type]
    # The order of a set differs from run to run.
    values: Iterable[Any] = sorted(cell, key=repr) if isinstance(cell, set | frozenset) else cell
    return Cell.of(kind, *map(frozen, values))


def thawed(level: Any) -> Any:
    """Undo `frozen`."""
    if not isinstance(level, Cell):
        return level
    values = list(map(thawed, level))
    return _KINDS[level.kind](values) if level.kind in _KINDS else np.array(values, level.kind)


def column_of_cells(cells: Iterable[Any]) -> "pd.Series[Any]":
    """NumPy would make a further axis of collections that are as long as each other."""
    return pd.Series(np.fromiter(cells, object), dtype=object, copy=False)
