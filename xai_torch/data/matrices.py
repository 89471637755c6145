"""Sparse tables, which are taken apart and rebuilt without ever being dense at their full width.

A narrow one is a table like any other. A wide one is a *bag*: it has one column, whose cells are
whole rows, and each row is explained in a table of its own entries alone. A narrow one that
*has words* keeps its columns, and its rows are explained in that way by default.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from xai_torch.data.containers import DICTS, container_of, keys_of
from xai_torch.data.features import MAX_FEATURES
from xai_torch.data.layouts import Table, require_two_axes
from xai_torch.errors import InputError, listing

FRAME = "frame"
FORMATS = ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
# The name of a bag's one column.
ENTRIES = "entries"
# Up to the first width any table is quick to explain as a whole, and beyond the second none is.
_FEW_COLUMNS, _MANY_COLUMNS = 100, 1000
_ENTRY = np.dtype([("column", np.int32), ("value", np.float64)])


def is_sparse(table: Table, keys: Sequence[Any] = ()) -> bool:
    """Whether it is SciPy's, or else sparse columns or dicts with too many names for a frame.

    Args:
        keys: Further ones that dicts may have.
    """
    if isinstance(table, pd.DataFrame):
        is_wide = table.shape[1] > MAX_FEATURES
        return is_wide and all(map(_leaves_nothing_out, set(table.dtypes)))
    if container_of(table) == DICTS:
        return len({*keys_of(table), *keys}) > MAX_FEATURES
    return bool(sparse.issparse(table))


def _leaves_nothing_out(dtype: Any) -> bool:
    """Whether a column is sparse, and only its stored cells have a value other than 0."""
    return isinstance(dtype, pd.SparseDtype) and (
        dtype.fill_value == 0 or pd.isna(dtype.fill_value)
    )


def like(matrix: Any, kind: str) -> Any:
    """In SciPy's class of that name."""
    with warnings.catch_warnings(action="ignore", category=sparse.SparseEfficiencyWarning):
        return getattr(sparse, kind)(matrix)


@dataclass(frozen=True)
class Matrix:
    """The form of a sparse table.

    Attributes:
        kind: The name of SciPy's class, `FRAME` or `DICTS`.
        dtypes: SciPy's one dtype, or that of each column of a frame.
        labels: Those of all columns, if they have any.
        columns: Those that a schema has, if not all. The others have no entries.
        has_words: Whether it is no bag, but like one: see `is_like_words`.
    """

    kind: str
    width: int
    dtypes: tuple[Any, ...] = field(repr=False)
    labels: tuple[Any, ...] | None = field(default=None, repr=False)
    columns: tuple[int, ...] | None = None
    has_words: bool = False

    @classmethod
    def of(cls, table: Table, keys: Sequence[Any] = ()) -> "Matrix":
        """Dicts also get a column for each of the `keys`."""
        if isinstance(table, pd.DataFrame):
            return cls(FRAME, table.shape[1], tuple(table.dtypes), tuple(table.columns))
        if not sparse.issparse(table):
            labels = tuple(dict.fromkeys([*keys_of(table), *keys]))
            return cls(DICTS, len(labels), (np.dtype(np.float64),), labels)
        require_two_axes(table.shape)
        family = "array" if isinstance(table, sparse.sparray) else "matrix"
        return cls(f"{table.format}_{family}", table.shape[1], (table.dtype,))

    @property
    def is_bag(self) -> bool:
        return self.width > MAX_FEATURES and self.columns is None

    def name_of(self, column: int) -> str:
        return f"x{column}" if self.labels is None else str(self.labels[column])

    def read(self, table: Table, absent: float) -> Any:
        """Any table of these columns as a CSR array, in which each entry stands once."""
        if isinstance(table, pd.DataFrame):
            table = self._of_frame(table, absent)
        elif container_of(table) == DICTS:
            table = self._of_dicts(table)
        elif not sparse.issparse(table):
            table = _of_dense(_numbers(table), absent)
        require_two_axes(table.shape)
        if table.shape[1] != self.width:
            raise InputError(
                f"The table has {table.shape[1]:,} columns, but the model has {self.width:,}."
            )
        if table.dtype.kind == "c":
            raise InputError("The table holds complex numbers. Turn them into real ones first.")
        matrix = sparse.csr_array(table, copy=True)
        matrix.sum_duplicates()
        return matrix

    def frame(self, table: Table, absent: float) -> pd.DataFrame:
        """With a column for each of the schema's."""
        matrix = self.read(table, absent)
        if self.is_bag:
            entries = np.empty(matrix.nnz, _ENTRY)
            entries["column"], entries["value"] = matrix.indices, matrix.data
            rows = [entries[start:stop].tobytes() for start, stop in pairwise(matrix.indptr)]
            return pd.DataFrame({ENTRIES: pd.Series(rows, dtype=object)})
        stored = (matrix if self.columns is None else matrix[:, list(self.columns)]).tocoo()
        cells = np.full(stored.shape, absent, np.float32 if stored.dtype == np.float32 else float)
        cells[stored.coords] = stored.data
        names = list(map(self.name_of, self.columns or range(self.width)))
        return pd.DataFrame(cells, columns=names, copy=False)

    def of_rows(self, rows: Sequence[bytes]) -> Any:
        """A CSR array from a bag's cells."""
        entries = entries_of(b"".join(rows))
        starts = np.cumsum([0, *map(len, rows)]) // _ENTRY.itemsize
        parts = entries["value"].copy(), entries["column"].copy(), starts.astype(np.int32)
        return sparse.csr_array(parts, (len(rows), self.width))

    def of_cells(self, cells: NDArray[np.float64], absent: float) -> Any:
        """A CSR array from the numbers in the schema's columns."""
        matrix = _of_dense(cells, absent)
        if self.columns is None:
            return matrix
        parts = matrix.data, np.array(self.columns, np.int32)[matrix.indices], matrix.indptr
        return sparse.csr_array(parts, (len(cells), self.width))

    def build(self, matrix: Any) -> Table:
        """A CSR array as the user's kind of table."""
        if self.kind == FRAME:
            return self._as_frame(matrix.tocsc())
        if self.kind == DICTS:
            assert self.labels is not None
            keys, values = [self.labels[j] for j in matrix.indices.tolist()], matrix.data.tolist()
            ends = pairwise(matrix.indptr.tolist())
            return [dict(zip(keys[a:b], values[a:b], strict=True)) for a, b in ends]
        matrix.data = cast_if_exact(matrix.data, self.dtypes[0])
        return like(matrix, self.kind)

    def at_full_width(self, values: Tensor) -> Tensor:
        """`[..., width]` from one for each of the schema's columns: sparse, if those are few."""
        if self.columns is None:
            return values
        stored = values.to_sparse()
        places = stored.indices().clone()
        places[-1] = places.new_tensor(self.columns)[places[-1]]
        shape = (*values.shape[:-1], self.width)
        return torch.sparse_coo_tensor(
            places, stored.values(), shape, check_invariants=False, is_coalesced=True
        )

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {label: j for j, label in enumerate(self.labels or ())}

    def _of_dicts(self, dicts: Table) -> Any:
        positions = self._positions
        rows = [[key for key in row if key in positions] for row in dicts]
        values = _numbers([row[key] for row, keys in zip(dicts, rows, strict=True) for key in keys])
        columns = np.array([positions[key] for keys in rows for key in keys], np.int32)
        starts = np.cumsum([0, *map(len, rows)]).astype(np.int32)
        return sparse.csr_array((values, columns, starts), (len(rows), self.width))

    def _of_frame(self, frame: pd.DataFrame, absent: float) -> Any:
        if self.labels is not None and tuple(frame.columns) != self.labels:
            labels = {str(label): label for label in frame.columns}
            names = list(map(str, self.labels))
            if lacking := [repr(name) for name in names if name not in labels]:
                raise InputError(f"The table lacks these columns: {listing(lacking)}.")
            frame = frame[[labels[name] for name in names]]
        if not all(map(_leaves_nothing_out, set(frame.dtypes))):
            return _of_dense(_numbers(frame), absent)
        columns: list[Any] = [column.array for _, column in frame.items()]
        values = np.concatenate([column.sp_values for column in columns])
        rows = np.concatenate([column.sp_index.to_int_index().indices for column in columns])
        starts = np.cumsum([0, *(len(column.sp_values) for column in columns)])
        return sparse.csc_array((values, rows, starts), frame.shape)

    def _as_frame(self, matrix: Any) -> pd.DataFrame:
        count = matrix.shape[0]

        def column_of(dtype: Any, entries: slice) -> Any:
            cells = np.full(count, dtype.fill_value, np.float64)
            cells[matrix.indices[entries]] = matrix.data[entries]
            cells = cast_if_exact(cells, dtype.subtype)
            return pd.arrays.SparseArray(cells, fill_value=dtype.fill_value)

        # Most columns have no entry in a batch, and can share one array.
        empty = {dtype: column_of(dtype, slice(0)) for dtype in set(self.dtypes)}
        columns = [
            column_of(dtype, slice(start, stop)) if start < stop else empty[dtype]
            for dtype, (start, stop) in zip(self.dtypes, pairwise(matrix.indptr), strict=True)
        ]
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        return frame.set_axis(pd.Index(self.labels or ()), axis=1)


def is_like_words(matrix: Any) -> bool:
    """Whether a CSR array's rows have few of many features, as in a bag of words.

    Adjacent columns that no row has two of count as one feature. So a table of one-hot columns,
    however sparse, has most of its features in every row.
    """
    count, width = matrix.shape
    features = width
    if _FEW_COLUMNS < width <= _MANY_COLUMNS:
        rows, columns = matrix.tocoo().coords
        is_same_row = rows[1:] == rows[:-1]
        # For each column, the nearest before it with which it shares a row.
        shares_with = np.full(width, -1)
        np.maximum.at(shares_with, columns[1:][is_same_row], columns[:-1][is_same_row])
        features, start = 1, 0
        for column, other in enumerate(shares_with.tolist()):
            if other >= start:
                features, start = features + 1, column
    return bool(width > _FEW_COLUMNS and matrix.nnz < count * features / 2)


def entries_of(row: bytes) -> NDArray[Any]:
    """A bag's cell as records with a `column` and a `value`."""
    return np.frombuffer(row, _ENTRY)


def is_entry(values: NDArray[Any], absent: float) -> NDArray[np.bool_]:
    return np.asarray(~np.isnan(values) if np.isnan(absent) else values != absent)


def cast_if_exact(numbers: NDArray[np.float64], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        cast = numbers.astype(dtype)
    # An integer dtype must not truncate a fraction or swallow a missing value.
    return cast if dtype.kind not in "iub" or (cast == numbers).all() else numbers.copy()


def _of_dense(cells: NDArray[np.float64], absent: float) -> Any:
    require_two_axes(cells.shape)
    is_stored = is_entry(cells, absent)
    places = np.flatnonzero(is_stored)
    starts = np.searchsorted(places, np.arange(len(cells) + 1) * cells.shape[1])
    # scikit-learn's trees refuse wider indices.
    indices = (places % cells.shape[1]).astype(np.int32), starts.astype(np.int32)
    return sparse.csr_array((cells.ravel()[places], *indices), cells.shape)


def _numbers(cells: Any) -> NDArray[np.float64]:
    try:
        return np.asarray(cells, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A sparse table, or one of over {MAX_FEATURES:,} keys, holds numbers alone: {error}."
        ) from error
