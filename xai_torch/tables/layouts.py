"""How the user's kind of table is taken apart into columns, and put together again for their model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.errors import InputError, listing
from xai_torch.tables.features import Feature

Table: TypeAlias = Any
"""A pandas, Polars or Arrow frame, a NumPy array, a tensor, or a tuple or dict of tensors."""


def tensor_parts(table: Table) -> list[Tensor] | None:
    """The tensors that a table consists of, or None if it is another kind of table."""
    if isinstance(table, Tensor):
        return [table]
    parts = list(table.values()) if isinstance(table, Mapping) else table
    if isinstance(parts, tuple | list) and parts and all(isinstance(part, Tensor) for part in parts):
        return list(parts)
    return None


def is_named(table: Table) -> bool:
    """Whether a table is a frame, or one row of a frame."""
    return isinstance(table, pd.DataFrame | pd.Series) or nw.dependencies.is_into_dataframe(table)


def as_frame(table: Table) -> pd.DataFrame:
    """A frame or array as a pandas frame whose column names, as text, are distinct."""
    if isinstance(table, pd.Series):
        frame = table.to_frame().T.infer_objects()
    elif isinstance(table, pd.DataFrame):
        frame = table
    elif is_named(table):
        frame = pd.DataFrame({c.name: c.to_numpy() for c in nw.from_native(table).iter_columns()})
    elif isinstance(table, np.ndarray | list):
        array = np.asarray(table, dtype=object if isinstance(table, list) else None)
        require_two_axes(array.shape)
        frame = pd.DataFrame(array, columns=[f"x{j}" for j in range(array.shape[1])]).infer_objects()
    else:
        raise InputError(
            "A table is a pandas, Polars or Arrow frame, a NumPy array, a tensor, or a tuple or dict of "
            f"tensors, not a {type(table).__name__}."
        )
    require_distinct([str(label) for label in frame.columns])
    return frame


def require_two_axes(shape: Sequence[int]) -> None:
    if len(shape) != 2:
        raise InputError(
            f"A table has the shape [rows, columns], not {list(shape)}. For one row, slice with `X[i : i + 1]`."
        )


def require_distinct(names: Sequence[str]) -> None:
    repeated = [repr(name) for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"These column names occur more than once: {listing(repeated)}. Rename them.")


def join_tensors(parts: Sequence[Tensor]) -> Tensor:
    """`[rows, columns]` in float64, never sharing memory with the user's tensors."""
    if any(part.ndim == 0 or len(part) != len(parts[0]) for part in parts):
        raise InputError(f"The tensors differ in their rows: {listing(list(part.shape) for part in parts)}.")
    device = float64_device(parts[0].device)
    flat = [part.detach().reshape(len(part), math.prod(part.shape[1:])) for part in parts]
    return torch.cat([part.to(device).double() for part in flat], 1)


def float64_device(device: torch.device) -> torch.device:
    """Apple's `mps` has no float64, so its tensors are explained on the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


@dataclass(frozen=True)
class TensorLayout:
    """One tensor, a tuple of them, or a dict with `keys`."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    keys: tuple[Any, ...] | None
    single: bool

    @classmethod
    def of(cls, table: Table, parts: Sequence[Tensor]) -> "TensorLayout":
        keys = tuple(table) if isinstance(table, Mapping) else None
        shapes = tuple(tuple(part.shape[1:]) for part in parts)
        return cls(shapes, tuple(part.dtype for part in parts), keys, isinstance(table, Tensor))

    def columns(self) -> list[tuple[str, torch.dtype]]:
        """The name and dtype of each feature."""
        columns: list[tuple[str, torch.dtype]] = []
        for part, (shape, dtype) in enumerate(zip(self.shapes, self.dtypes, strict=True)):
            width = math.prod(shape)
            if self.keys is None:
                names = [f"x{len(columns) + j}" for j in range(width)]
            else:
                names = [f"{self.keys[part]}_{j}" if width > 1 else str(self.keys[part]) for j in range(width)]
            columns += [(name, dtype) for name in names]
        return columns

    def build(self, numbers: Tensor, float_dtype: torch.dtype | None, device: torch.device) -> Table:
        parts, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stop = start + math.prod(shape)
            cast = (float_dtype or dtype) if dtype.is_floating_point else dtype
            # A copy, since a model may write into its input.
            parts.append(numbers[:, start:stop].to(cast, copy=True).to(device).reshape(len(numbers), *shape))
            start = stop
        if self.keys is not None:
            return dict(zip(self.keys, parts, strict=True))
        return parts[0] if self.single else tuple(parts)


@dataclass(frozen=True)
class FrameLayout:
    """A frame with its labels and dtypes, or an array of `array_dtype`."""

    labels: tuple[Any, ...]
    dtypes: tuple[Any, ...]
    # Encoders tell None from NaN, so each column keeps its own spelling of a gap.
    gaps: tuple[Any, ...]
    array_dtype: np.dtype[Any] | None = None
    backend: nw.Implementation | None = None

    @classmethod
    def of(cls, table: Table, frame: pd.DataFrame) -> "FrameLayout":
        gaps = tuple(next(iter(c[c.isna()]), None) if c.dtype == object else None for _, c in frame.items())
        columns = tuple(frame.columns), tuple(frame.dtypes), gaps
        if not is_named(table):
            return cls(*columns, array_dtype=getattr(table, "dtype", frame.to_numpy().dtype))
        if isinstance(table, pd.DataFrame | pd.Series):
            return cls(*columns)
        return cls(*columns, backend=nw.from_native(table).implementation)

    def frame(self, features: Sequence[Feature], codes: NDArray[np.float64]) -> pd.DataFrame:
        columns = map(column_of, features, codes.T, self.dtypes, self.gaps)
        return pd.DataFrame(dict(zip(self.labels, columns, strict=True)), copy=False)

    def build(self, features: Sequence[Feature], codes: NDArray[np.float64]) -> Table:
        if self.array_dtype is not None:
            if all(feature.levels is None for feature in features):
                return _cast(codes, self.array_dtype)
            array = self.frame(features, codes).to_numpy()
            return _cast(array.astype(float), self.array_dtype) if self.array_dtype.kind in "fiub" else array
        frame = self.frame(features, codes)
        if self.backend is None:
            return frame
        lists = {str(label): c.astype(object).where(c.notna(), None).tolist() for label, c in frame.items()}
        backend: Any = self.backend
        return nw.from_dict(lists, backend=backend).to_native()


def column_of(feature: Feature, codes: NDArray[np.float64], dtype: Any = None, gap: Any = None) -> "pd.Series[Any]":
    """Codes as the user's values, in the user's dtype wherever that can hold them."""
    if feature.levels is None:
        if isinstance(dtype, pd.api.extensions.ExtensionDtype):
            fits = dtype.kind == "f" or (np.nan_to_num(codes) % 1 == 0).all()
            return pd.Series(codes.copy()).astype(dtype if fits else "Float64")
        return pd.Series(_cast(codes, np.dtype(dtype)))
    positions = np.nan_to_num(codes, nan=-1).astype(np.int64)
    if isinstance(dtype, pd.CategoricalDtype):
        if len(dtype.categories) != len(feature.levels):
            dtype = pd.CategoricalDtype(list(feature.levels), dtype.ordered)
        return pd.Series(pd.Categorical.from_codes(positions, dtype=dtype))
    if dtype == np.dtype(object):
        return pd.Series(pd.Series([*feature.levels, gap], dtype=object).to_numpy()[positions], dtype=object)
    return pd.Series(pd.Series(feature.levels, dtype=dtype).array.take(positions, allow_fill=True))


def _cast(numbers: NDArray[np.float64], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        cast = numbers.astype(dtype)
    # An integer dtype must not truncate a fraction or swallow a gap.
    return cast if dtype.kind not in "iub" or (cast == numbers).all() else numbers.copy()


def take_rows(table: Table, positions: list[int]) -> Table:
    """Some rows of any table. A pandas frame keeps their index labels."""
    if isinstance(table, Mapping):
        return {key: part[positions] for key, part in table.items()}
    if isinstance(table, Tensor | np.ndarray):
        return table[positions]
    if (parts := tensor_parts(table)) is not None:
        return tuple(part[positions] for part in parts)
    return as_frame(table).iloc[positions]
