"""A table as one tensor line per row, with one column per feature that the user would name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.errors import InputError, listing
from xai_torch.tables.features import Feature, infer_feature
from xai_torch.tables.layouts import (
    FrameLayout,
    Table,
    TensorLayout,
    as_frame,
    column_of,
    is_named,
    join_tensors,
    require_distinct,
    require_two_axes,
    tensor_parts,
)

MAX_FEATURES = 2000


@dataclass(frozen=True, repr=False)
class Schema:
    """Turns tables into `[rows, features]` and back. A category is its level's code, and a gap is NaN.

    Get one from `wrap(model, data).schema`. Its public members are `names`, `encode` and `decode`.
    """

    features: tuple[Feature, ...]
    layout: FrameLayout | TensorLayout

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    def encode(self, table: Table) -> Tensor:
        """`[rows, features]` in float64. Frames and dicts are matched by name, the rest by position."""
        if (parts := tensor_parts(table)) is not None:
            rows = self._encode_tensors(table, parts)
        else:
            columns = zip(self.features, self._columns(table), strict=True)
            rows = torch.from_numpy(np.stack([feature.encode(column) for feature, column in columns], 1))
        ids = [j for j, feature in enumerate(self.features) if feature.seen_only]
        if ids:
            self._refuse(rows[:, ids] % 1 != 0, ids, "is an integer tensor, but has a fraction or a gap")
        return rows

    def decode(self, rows: Tensor) -> pd.DataFrame:
        """Encoded rows as a frame of the user's own values."""
        require_two_axes(rows.shape)
        self._require_width(rows.shape[1])
        codes = rows.detach().cpu().double().numpy()
        if isinstance(self.layout, FrameLayout):
            return self.layout.frame(self.features, codes)
        return pd.DataFrame(
            {
                feature.name: column_of(feature, column, np.int64 if feature.seen_only else None)
                for feature, column in zip(self.features, codes.T, strict=True)
            }
        )

    def __repr__(self) -> str:
        return f"Schema({listing(self.names)})"

    def _columns(self, table: Table) -> list["pd.Series[Any]"]:
        frame = as_frame(table)
        columns = {str(label): column for label, column in frame.items()}
        absent = [name for name in self.names if name not in columns]
        had_names = isinstance(self.layout, FrameLayout) and self.layout.array_dtype is None
        if is_named(table) and not absent:
            return [columns[name] for name in self.names]
        if is_named(table) and (had_names or len(absent) < len(self.features)):
            raise InputError(f"The table lacks these columns: {listing(map(repr, absent))}.")
        self._require_width(len(columns))
        return list(columns.values())

    def _encode_tensors(self, table: Table, parts: list[Tensor]) -> Tensor:
        if isinstance(table, Tensor) and table.ndim < 2:
            require_two_axes(table.shape)
        if isinstance(table, Mapping):
            keys = (self.layout.keys if isinstance(self.layout, TensorLayout) else None) or self.names
            if absent := [repr(key) for key in keys if key not in table]:
                raise InputError(f"The dict lacks these keys: {listing(absent)}.")
            parts = [table[key] for key in keys]
        rows = join_tensors(parts)
        self._require_width(rows.shape[1])
        self._refuse(rows.isinf(), range(len(self.features)), "has an infinite value")
        for j, feature in enumerate(self.features):
            if feature.levels is not None:
                # A tensor cannot hold text, so it holds a text level's code.
                numbered = replace(feature, levels=tuple(feature.level_numbers or range(len(feature.levels))))
                codes = numbered.encode(pd.Series(rows[:, j].cpu().numpy()))
                rows[:, j] = torch.from_numpy(codes).to(rows.device)
        return rows

    def _require_width(self, width: int) -> None:
        if width != len(self.features):
            raise InputError(f"The table has {width} columns, but the model has {len(self.features)} features.")

    def _refuse(self, wrong: Tensor, columns: Sequence[int], cause: str) -> None:
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            raise InputError(f"Column {self.names[columns[column]]!r} {cause} in row {row}.")


def infer_schema(data: Table, categorical: Sequence[str | int] = (), others: Sequence[Table] = ()) -> Schema:
    """The schema of `data`. Its categories also get the levels that the frames among `others` hold."""
    parts = tensor_parts(data)
    layout: FrameLayout | TensorLayout
    if parts is None:
        frame = as_frame(data)
        _require_size(*frame.shape)
        layout = FrameLayout.of(data, frame)
    else:
        if isinstance(data, Tensor) and data.ndim < 2:
            require_two_axes(data.shape)
        layout = TensorLayout.of(data, parts)
        numbers = join_tensors(parts).cpu().numpy()
        _require_size(*numbers.shape)
        frame = pd.DataFrame(numbers, columns=[name for name, _ in layout.columns()])

    names = [str(label) for label in frame.columns]
    require_distinct(names)
    chosen = _positions(categorical, names)
    other_frames = [as_frame(table) for table in others if is_named(table)]
    features = []
    for j, (label, column) in enumerate(frame.items()):
        feature = infer_feature(names[j], column, j in chosen)
        if feature.levels is not None:
            more = [v for other in other_frames if label in other for v in other[label].dropna().unique().tolist()]
            feature = infer_feature(names[j], column, True, more) if more else feature
        features.append(feature)
    if isinstance(layout, TensorLayout):
        features = [_of_dtype(f, dtype) for f, (_, dtype) in zip(features, layout.columns(), strict=True)]
    return Schema(tuple(features), layout)


def coded(schema: Schema) -> Schema:
    """The schema of a float array of `schema`'s encoded rows, for a model that is trained on codes."""
    features = tuple(
        replace(feature, levels=None if feature.levels is None else tuple(range(len(feature.levels))))
        for feature in schema.features
    )
    floats, width = np.dtype(np.float64), len(features)
    return Schema(features, FrameLayout(tuple(schema.names), (floats,) * width, (None,) * width, floats))


def _of_dtype(feature: Feature, dtype: torch.dtype) -> Feature:
    if dtype == torch.bool:
        return Feature(feature.name, (False, True))
    if dtype.is_floating_point:
        return replace(feature, float32=dtype == torch.float32)
    return replace(feature, seen_only=True, levels=feature.levels and tuple(map(int, feature.levels)))


def _positions(chosen: Sequence[str | int], names: list[str]) -> set[int]:
    positions = set()
    for column in [chosen] if isinstance(chosen, str | int) else chosen:
        if str(column) in names:
            positions.add(names.index(str(column)))
        elif isinstance(column, int | np.integer) and 0 <= column < len(names):
            positions.add(int(column))
        else:
            raise InputError(f"categorical names {column!r}, which is no column. Columns: {listing(names)}.")
    return positions


def _require_size(rows: int, columns: int) -> None:
    if not rows or not columns:
        raise InputError(f"`data` has {rows} rows and {columns} columns. It needs at least one of each.")
    if columns > MAX_FEATURES:
        raise InputError(f"`data` has {columns:,} columns, and the limit is {MAX_FEATURES:,}.")
