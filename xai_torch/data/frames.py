"""Frames and arrays: taken apart by pandas, and rebuilt in the user's library and dtypes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types
from scipy import sparse

from xai_torch.data import containers
from xai_torch.data.cells import Cell, column_of_cells, holds_collections, thawed
from xai_torch.data.containers import COLUMNS, DICTS, RECORDS, SERIES, container_of
from xai_torch.data.features import LARGE, Feature, has_large_integers
from xai_torch.data.infinities import infinity_decoded
from xai_torch.data.layouts import Table, as_array, ragged_error, require_distinct, require_two_axes
from xai_torch.data.matrices import Matrix, cast_if_exact, is_sparse
from xai_torch.data.number_objects import as_objects
from xai_torch.errors import InputError, listing


def is_named(table: Table) -> bool:
    """Whether a table is a frame, or one row of a frame."""
    return isinstance(table, pd.DataFrame | pd.Series) or nw.dependencies.is_into_dataframe(table)


def as_frame(table: Table) -> pd.DataFrame:
    """Any table but tensors as a pandas frame whose column names, as text, are distinct."""
    container = container_of(table)
    if is_sparse(table):
        frame = Matrix.of(table).frame(table, 0.0)
    elif isinstance(table, pd.DataFrame):
        frame = table
    elif container == DICTS:
        frame = containers.frame_of_dicts(table, containers.keys_of(table))
    elif container in RECORDS:
        frame = _of_structured(table)
    elif container is not None:
        frame = _of_column(table)
    elif is_named(table):
        require_distinct(getattr(table, "column_names", ()))
        columns = nw.from_native(table).iter_columns()
        frame = pd.DataFrame({one.name: _from_native(one) for one in columns}, copy=False)
    elif isinstance(table, np.ndarray | list):
        array = as_array("The table", table, object if isinstance(table, list) else None)
        if array.ndim == 1 and any(map(types.is_list_like, array)):
            raise ragged_error("The table", table)
        require_two_axes(array.shape)
        names = [f"x{j}" for j in range(array.shape[1])]
        frame = pd.DataFrame(array, columns=names, copy=False).infer_objects()
    elif isinstance(table, tuple | Mapping):
        raise InputError(
            f"A {type(table).__name__} is a table only if all its parts are tensors. Use "
            '`torch.as_tensor`, or `return_tensors="pt"` in a Hugging Face processor.'
        )
    else:
        raise InputError(
            "A table is a pandas, Polars or Arrow frame, a column, a NumPy array, a sparse matrix, "
            "a list of dicts or of texts, a tensor, or a tuple or dict of tensors, not a "
            f"{type(table).__name__}."
        )
    require_distinct([str(label) for label in frame.columns])
    return frame


def _of_structured(records: NDArray[Any]) -> pd.DataFrame:
    names = records.dtype.names or ()
    if nested := [repr(name) for name in names if records.dtype[name].kind == "V"]:
        raise InputError(
            f"These fields hold several values a row: {listing(nested)}. Give each its own field."
        )
    return pd.DataFrame({name: pd.Series(records[name]) for name in names})


def _of_column(cells: Table) -> pd.DataFrame:
    if isinstance(cells, list | tuple):
        column = column_of_cells(cells)
        column = column if column.hasnans else column.infer_objects()
    elif container_of(cells) == SERIES and not isinstance(cells, pd.Series):
        native = nw.from_native(cells, series_only=True)
        column = _from_native(native).rename(native.name or None)
    else:
        column = pd.Series(cells)
    unnamed = "text" if types.infer_dtype(column, skipna=True) == "string" else "x0"
    return column.to_frame(unnamed if column.name is None else column.name)


def as_row(cells: "pd.Series[Any]") -> pd.DataFrame:
    """A row that was taken out of a frame."""
    return as_frame(cells.to_frame().T.infer_objects())


def index_labels(frame: pd.DataFrame) -> list[str]:
    """A name for each level of the rows' index that no column has."""
    taken, labels = {str(label) for label in frame.columns}, []
    for level, name in enumerate(frame.index.names):
        label = str(name or ("index" if frame.index.nlevels == 1 else f"index {level}"))
        while label in taken:
            label += " (index)"
        taken.add(label)
        labels.append(label)
    return labels


def with_index(frame: pd.DataFrame, labels: Sequence[str]) -> pd.DataFrame:
    """With the levels of its index as further columns, unless it has those, as a file does."""
    if set(labels) <= set(frame.columns):
        return frame
    if frame.index.nlevels != len(labels):
        raise InputError(
            f"The model reads the table's index, which needs the levels {listing(labels)}."
        )
    return frame.assign(
        **{label: frame.index.get_level_values(j) for j, label in enumerate(labels)}
    )


def labels_of(frame: Table) -> list[Any]:
    return list(frame.columns if isinstance(frame, pd.DataFrame) else nw.from_native(frame).columns)


def with_columns(frame: Table, labels: Sequence[Any]) -> Table:
    """A frame of any library with just these columns. Those that it lacks hold missing values."""
    if isinstance(frame, pd.DataFrame | pd.Series):
        frame = frame if isinstance(frame, pd.DataFrame) else as_frame(frame)
        return frame.reindex(columns=list(labels))
    native = nw.from_native(frame)
    blanks = [
        nw.lit(None, nw.Float64()).alias(label) for label in labels if label not in native.columns
    ]
    return (native.with_columns(blanks) if blanks else native).select(list(labels)).to_native()


def plain_column(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """In the dtype that `read_csv` would give the same values, with NaN for a missing one."""
    is_numpy = isinstance(column.dtype, np.dtype) and column.dtype != object
    if is_numpy or column.dtype.kind in "mM" or isinstance(column.dtype, pd.SparseDtype):
        return column
    if types.infer_dtype(column) == "decimal":
        return column.astype(float)
    if column.hasnans and has_large_integers(column):
        return column.astype(object).where(column.notna(), np.nan)
    if column.dtype.kind in "fiu":
        return column.astype(float if column.hasnans else column.dtype.numpy_dtype)  # type: ignore[union-attr]
    return column.astype(object).where(column.notna(), np.nan).infer_objects()


@dataclass(frozen=True)
class FrameLayout:
    """A frame with its labels and dtypes, or an array of `array_dtype`.

    Attributes:
        missing: Each column's own missing value, as encoders tell None from NaN.
        backend, native_dtypes: Those of a frame that is not from pandas.
        level_names: Those of the index of a frame's columns, if it has any, or several levels.
        container: One of `containers`, if the table is one column or a record for each row.
        nullable_keys: Those that dicts have also for a missing value.
        ignores_other_keys: Whether the model is known to read no further key of a dict.
        matrix: The form of a sparse table.
        absent_is_missing: Whether an entry that a sparse table leaves out is missing, and not 0.
        holds_collections: Whether it is one column of those, so that a list of lists is no table.
        index_names: Those of the levels of the rows' index, if the model reads it. They are then
            the last columns.
    """

    labels: tuple[Any, ...]
    dtypes: tuple[Any, ...]
    missing: tuple[Any, ...]
    array_dtype: np.dtype[Any] | None = None
    backend: nw.Implementation | None = None
    native_dtypes: tuple[Any, ...] = ()
    level_names: tuple[Any, ...] = ()
    container: str | None = None
    nullable_keys: tuple[Any, ...] = ()
    ignores_other_keys: bool = False
    matrix: Matrix | None = None
    absent_is_missing: bool = False
    holds_collections: bool = False
    index_names: tuple[Any, ...] = ()

    @classmethod
    def of(cls, table: Table, frame: pd.DataFrame) -> "FrameLayout":
        missing = []
        for _, column in frame.items():
            spellings = column[column.isna()] if column.dtype == object else ()
            missing.append(next(iter(spellings), np.nan))
        container = container_of(table)
        layout = cls(tuple(frame.columns), tuple(frame.dtypes), tuple(missing), container=container)
        if container in COLUMNS:
            layout = replace(layout, holds_collections=holds_collections(frame.iloc[:, 0]))
        if isinstance(table, pd.DataFrame | pd.Series):
            names = tuple(frame.columns.names)
            return replace(layout, level_names=() if names == (None,) else names)
        if container == DICTS:
            return replace(layout, nullable_keys=containers.keys_with_missing_values(table))
        if is_named(table) or container == SERIES:
            native = nw.from_native(table, allow_series=True)
            dtypes = [native.dtype] if container else native.schema.dtypes()
            return replace(layout, backend=native.implementation, native_dtypes=tuple(dtypes))
        dtype = getattr(table, "dtype", None)
        return replace(
            layout, array_dtype=dtype if isinstance(dtype, np.dtype) else frame.to_numpy().dtype
        )

    @property
    def has_names(self) -> bool:
        """Whether a table's columns are matched by name alone."""
        is_frame = self.array_dtype is None and self.container is None
        return is_frame or self.container in RECORDS

    @property
    def is_bag(self) -> bool:
        return self.matrix is not None and self.matrix.is_bag

    @property
    def absent(self) -> float:
        """The code of an entry that a sparse table leaves out."""
        return np.nan if self.absent_is_missing else 0.0

    def frame_of(self, table: Table) -> pd.DataFrame:
        """`as_frame` for a table that is meant to have these columns."""
        container = container_of(table)
        if self.holds_collections and isinstance(table, list | tuple):
            return _of_column(table).set_axis(self._index, axis=1)
        if self.index_names and isinstance(table, pd.DataFrame | pd.Series):
            frame = as_row(table) if isinstance(table, pd.Series) else as_frame(table)
            return with_index(frame, self.labels[-len(self.index_names) :])
        if container == DICTS and (self.container == DICTS or self.is_bag):
            self._require_known_keys(table)
        if self.is_bag or (self.matrix is not None and sparse.issparse(table)):
            assert self.matrix is not None
            return self.matrix.frame(table, self.absent)
        if sparse.issparse(table):
            return replace(Matrix.of(table), width=len(self.labels)).frame(table, self.absent)
        if container == self.container == DICTS:
            return containers.frame_of_dicts(table, self.labels)
        is_one_column = len(self.labels) == 1
        may_be_row = isinstance(table, pd.Series) and self.container not in COLUMNS
        if may_be_row and (not is_one_column or self.labels[0] in table.index):
            return as_row(table)
        is_no_row = isinstance(table, list) and not table
        if is_no_row and self.container is not None:
            return pd.DataFrame(columns=self._index)
        if container not in COLUMNS:
            return as_frame(table)
        if not is_one_column:
            require_two_axes([len(table)])
        return _of_column(table).set_axis(self._index, axis=1)

    def _require_known_keys(self, dicts: Table) -> None:
        labels = self.labels if self.matrix is None else self.matrix.labels or ()
        others = [] if self.ignores_other_keys else set(containers.keys_of(dicts)) - set(labels)
        if others:
            raise InputError(
                f"No dict in `data` has the keys {listing(sorted(map(repr, others)))}, and the "
                "model may read them. Give `data` a row with each, or take them out."
            )

    @cached_property
    def _index(self) -> "pd.Index[Any]":
        if len(self.level_names) > 1:
            return pd.MultiIndex.from_tuples(self.labels, names=self.level_names)
        name = self.level_names[0] if self.level_names else None
        index: pd.Index[Any] = pd.Index(list(self.labels), name=name, tupleize_cols=False)
        return index

    def lists_levels(self, position: int) -> bool:
        """Whether a column's dtype fixes its levels and their order, whatever the rows."""
        if self.backend is not None:
            return isinstance(self.native_dtypes[position], nw.Enum)
        return isinstance(self.dtypes[position], pd.CategoricalDtype)

    def frame(self, features: Sequence[Feature], codes: NDArray[np.float64]) -> pd.DataFrame:
        frame = self._columns(features, codes)
        if not self.index_names:
            return frame
        indexed = frame.set_index(list(self.labels[-len(self.index_names) :]))
        return indexed.rename_axis(list(self.index_names))

    def _columns(self, features: Sequence[Feature], codes: NDArray[np.float64]) -> pd.DataFrame:
        dtype = self.dtypes[0]
        is_float = isinstance(dtype, np.dtype) and dtype.kind == "f"
        if is_float and all(other == dtype for other in self.dtypes) and _are_numbers(features):
            # Going column by column would take far longer than a small model.
            return pd.DataFrame(codes.astype(dtype), columns=self._index.copy(), copy=False)
        columns = map(column_of, features, codes.T, self.dtypes, self.missing)
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = self._index.copy()
        return frame

    def build(self, features: Sequence[Feature], codes: NDArray[np.float64]) -> Table:
        """The kind of table that the user gave."""
        if self.matrix is not None:
            return self.matrix.build(self.entries(features, codes))
        container, dtype = self.container, self.array_dtype
        if container is None and dtype is not None:
            return self._array(features, codes, dtype)
        frame = self.frame(features, codes)
        if self.backend is not None:
            pairs = zip(frame.items(), self.native_dtypes, strict=True)
            native = nw.from_dict({str(n): _to_native(c, t, self.backend) for (n, c), t in pairs})
            return (native[:, 0] if container else native).to_native()
        if container is None:
            return frame
        if container == DICTS:
            return containers.as_dicts(frame, self.nullable_keys)
        if dtype is not None and container in RECORDS:
            return containers.as_structured(frame, dtype, container == containers.RECARRAY)
        if dtype is not None and container == containers.VECTOR:
            return containers.as_vector(frame.iloc[:, 0], dtype)
        return COLUMNS[container](frame.iloc[:, 0])

    def entries(self, features: Sequence[Feature], codes: NDArray[np.float64]) -> Any:
        """A sparse table as a CSR array of its full width."""
        assert self.matrix is not None
        if self.matrix.is_bag:
            rows = features[0].all_levels
            return self.matrix.of_rows([rows[code] for code in codes[:, 0].astype(int).tolist()])
        cells = codes if _are_numbers(features) else self.frame(features, codes).to_numpy(float)
        return self.matrix.of_cells(cells, self.absent)

    def _array(
        self, features: Sequence[Feature], codes: NDArray[np.float64], dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        if _are_numbers(features) and dtype.kind != "O":
            return cast_if_exact(codes, dtype)
        frame = self.frame(features, codes)
        if (frame.dtypes == dtype).all() or dtype.kind == "O":
            return frame.to_numpy(dtype, copy=True)
        if dtype.kind in "fiub":
            return cast_if_exact(frame.to_numpy().astype(float), dtype)
        return np.column_stack([containers.as_vector(cells, dtype) for _, cells in frame.items()])


def column_of(
    feature: Feature, codes: NDArray[np.float64], dtype: Any = None, missing: Any = np.nan
) -> "pd.Series[Any]":
    """Codes as the user's values, in the user's dtype wherever that can hold them."""
    if isinstance(dtype, pd.SparseDtype):
        dense = column_of(feature, codes, dtype.subtype, missing).to_numpy()
        return pd.Series(pd.arrays.SparseArray(dense, fill_value=dtype.fill_value))
    if feature.datetime is not None:
        times = feature.datetime.times(codes)
        if feature.datetime.period is not None:
            times = times.dt.to_period(feature.datetime.period)
        is_dates = feature.datetime.in_days and not np.nan_to_num(codes % 1).any()
        if dtype == np.dtype(object) and is_dates and feature.datetime.period is None:
            return pd.Series(times.dt.date)
        return times if dtype in (None, np.int64) else times.astype(dtype)
    if feature.levels is None:
        return _number_column(feature, infinity_decoded(codes), dtype, missing)
    # Only the levels in use count, since one that the dtype cannot hold changes the whole column's.
    positions, used = pd.factorize(codes, use_na_sentinel=False)
    levels = feature.all_levels
    if isinstance(dtype, pd.CategoricalDtype):
        return _categorical(
            [None if math.isnan(code) else levels[int(code)] for code in used], positions, dtype
        )
    chosen = [missing if math.isnan(code) else levels[int(code)] for code in used]
    if feature.is_free and any(isinstance(level, Cell) for level in chosen):
        cells = column_of_cells(column_of_cells(map(thawed, chosen)).to_numpy()[positions])
        return cells.astype(dtype) if isinstance(dtype, pd.ArrowDtype) else cells
    values = pd.Series(chosen, dtype=object)
    cast = _in_dtype(values, dtype)
    return pd.Series(cast.array.take(positions), dtype=cast.dtype, copy=False)


def _number_column(
    feature: Feature, numbers: NDArray[np.float64], dtype: Any, missing: Any
) -> "pd.Series[Any]":
    holds_objects = getattr(dtype, "kind", "f") in "OU"
    if holds_objects and feature.cell_type is not None:
        objects = as_objects(numbers, feature.cell_type, missing)
        return _in_dtype(pd.Series(objects, dtype=object), dtype)
    if not isinstance(dtype, pd.api.extensions.ExtensionDtype):
        cells = cast_if_exact(numbers, np.dtype(dtype))
        if holds_objects:
            cells[np.isnan(numbers)] = missing
        return pd.Series(cells, dtype=cells.dtype, copy=False)
    known = numbers[~np.isnan(numbers)]
    fits = dtype.kind == "f" or cast_if_exact(known, dtype.numpy_dtype).dtype.kind != "f"  # type: ignore[attr-defined]
    return pd.Series(numbers).astype(dtype if fits else "Float64")


def _are_numbers(features: Sequence[Feature]) -> bool:
    return all(one.levels is None and not (one.datetime or one.cell_type) for one in features)


def _categorical(
    values: list[Any], positions: NDArray[np.intp], dtype: pd.CategoricalDtype
) -> "pd.Series[Any]":
    """`values[positions]`, where None is missing. New values become the last categories."""
    code_of = {level: code for code, level in enumerate(dtype.categories.tolist())}
    if new := [value for value in values if value is not None and value not in code_of]:
        dtype = pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered)
        code_of |= {value: len(code_of) + i for i, value in enumerate(new)}
    codes = np.array([code_of.get(value, -1) for value in values], np.int64)
    return pd.Series(
        pd.Categorical.from_codes(codes[positions], dtype=dtype, validate=False), copy=False
    )


def _in_dtype(values: "pd.Series[Any]", dtype: Any) -> "pd.Series[Any]":
    if isinstance(dtype, pd.StringDtype) and types.infer_dtype(values, skipna=True) == "string":
        return values.astype(dtype)
    is_extension = isinstance(dtype, pd.api.extensions.ExtensionDtype)
    if values.hasnans and has_large_integers(values) and not is_extension:
        # Beside a missing value, pandas would make floats of them.
        return values
    try:
        cast: pd.Series[Any] = values.astype(dtype) if dtype is not None else values.infer_objects()
    except (TypeError, ValueError, OverflowError):
        return values.infer_objects()
    is_faithful = cast.isna().equals(values.isna())
    is_faithful = is_faithful and cast.dropna().tolist() == values.dropna().tolist()
    return cast if is_faithful else values.infer_objects()


def _from_native(column: "nw.Series[Any]") -> "pd.Series[Any]":
    dtype = column.dtype
    if isinstance(dtype, nw.Enum | nw.Categorical):
        text = column.cast(nw.String).to_numpy()
        categories = dtype.categories if isinstance(dtype, nw.Enum) else None
        return pd.Series(pd.Categorical(text, categories))
    has_null = dtype.is_integer() and column.null_count()
    if has_null and max(column.max() or 0, -(column.min() or 0)) >= LARGE:
        # Beside a null, NumPy would make floats of them.
        return pd.Series(column.to_list(), dtype=object)
    cells: pd.Series[Any] = pd.Series(column.to_numpy(), copy=False)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        cells = cells.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    return cells


def _to_native(cells: "pd.Series[Any]", dtype: Any, backend: Any) -> "nw.Series[Any]":
    if cells.dtype.kind in "fiu" and dtype.is_numeric():
        numbers = cells.to_numpy()
        column = nw.new_series("", numbers, backend=backend)
        column = column.fill_nan(None) if cells.hasnans else column
        has_fraction = (
            dtype.is_integer() and ((np.floor(numbers) < numbers) | np.isinf(numbers)).any()
        )
        return column if has_fraction else column.cast(dtype)
    values = cells.astype(object).where(cells.notna(), None).tolist()
    if isinstance(dtype, nw.List | nw.Array | nw.Struct):
        lists = [one.tolist() if isinstance(one, np.ndarray) else one for one in values]
        return nw.new_series("", lists, dtype, backend=backend)
    if isinstance(dtype, nw.Enum | nw.Categorical):
        text = nw.new_series("", values, nw.String(), backend=backend)
        if backend.is_pyarrow():
            return nw.from_native(text.to_native().dictionary_encode(), series_only=True)  # type: ignore[no-any-return]
        return text.cast(nw.Enum(cells.cat.categories) if isinstance(dtype, nw.Enum) else dtype)
    column = nw.new_series("", values, dtype if dtype.is_integer() else None, backend=backend)
    return column if dtype == nw.Unknown else column.cast(dtype)
