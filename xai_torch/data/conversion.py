"""Encoded rows in the form that the user's model takes, and rows picked from any table."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from xai_torch.data.containers import SERIES, container_of
from xai_torch.data.features import exact_ids, holds_large_ids
from xai_torch.data.frames import FrameLayout, as_frame, is_named, labels_of, with_columns
from xai_torch.data.layouts import (
    Table,
    TensorLayout,
    batch_shape,
    integer_column,
    map_tensors,
    private_copy,
    tensor_parts,
)
from xai_torch.data.matrices import Matrix, like
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device

_LARGE_INPUT, _MOST_CELLS = 2000, 2**24


def as_numbers(schema: Schema, rows: Tensor) -> Tensor:
    """`[rows, columns]` with a category of numbers back at its values. Text levels stay codes."""
    numbers = rows = schema.spread(rows)
    for j, feature in schema.categorical_columns:
        values = feature.level_numbers
        if values and values != list(range(len(values))):
            numbers = rows.clone() if numbers is rows else numbers
            lookup = to_device(np.array([*values, np.nan]), rows).to(rows.dtype)
            numbers[:, j] = lookup[rows[:, j].nan_to_num(len(values)).long()]
    return numbers


def as_table(schema: Schema, rows: Tensor) -> Table:
    """The same kind of table that the schema was inferred from."""
    if isinstance(schema.layout, TensorLayout):
        table = as_tensors(schema, rows, None, rows.device)
        return table.detach().cpu().numpy() if schema.layout.is_array else table
    cells = schema.spread(rows).detach().cpu().contiguous().numpy()
    return with_unread(schema.unread, schema.layout.build(schema.columns, cells))


def with_unread(unread: Sequence[tuple[int, Any]], table: Table) -> Table:
    """A frame or an array with missing values put in for the columns that the model never reads."""
    if not unread:
        return table
    if isinstance(table, np.ndarray):
        places = [position - i for i, (position, _) in enumerate(unread)]
        return np.insert(table.astype(object), places, np.nan, 1)
    labels = labels_of(table)
    for position, label in unread:
        labels.insert(position, f"(unread {position})" if label is None else label)
    return with_columns(table, labels)


def as_tensors(
    schema: Schema, rows: Tensor, dtype: torch.dtype | None, device: torch.device
) -> Table:
    """What a module takes: the user's tensors, or one tensor for a frame or array."""
    if schema.is_float_tensor:
        if schema.is_bytes:
            rows, dtype = rows.round().clamp(0, 255), torch.uint8
        inputs = private_copy(rows, dtype or schema.dtype).to(device)
        assert isinstance(schema.layout, TensorLayout)
        return schema.layout.holding([inputs.reshape(len(rows), *schema.shape)])
    layout = schema.layout
    if isinstance(layout, FrameLayout) and layout.matrix and layout.matrix.width > rows.shape[1]:
        entries = layout.entries(schema.columns, schema.spread(rows).detach().cpu().numpy())
        return torch.from_numpy(entries.toarray()).to(dtype or torch.float64).to(device)
    numbers = as_numbers(schema, rows)
    if isinstance(layout, TensorLayout):
        table = layout.build(numbers, dtype, device)
    else:
        table = private_copy(numbers, dtype or torch.float64).to(device)
    for j, feature in schema.categorical_columns:
        # The column is a view, as the tensors are contiguous.
        column = integer_column(tensor_parts(table) or (), j) if holds_large_ids(feature) else None
        if column is not None:
            column.copy_(exact_ids(feature, schema.spread(rows)[:, j], column.dtype))
    return table


def bounded_positions(data: Table) -> list[int] | None:
    """A fixed sample of large images or long sequences that fits in memory; None for all."""
    shape = batch_shape(data)
    return None if len(shape) < 3 else fixed_sample(shape[0], math.prod(shape[1:]))


def fixed_sample(count: int, elements: int, most: float = math.inf) -> list[int] | None:
    """Likewise of `count` inputs of so many `elements`, and at `most` so many."""
    if elements > _LARGE_INPUT:
        most = min(most, max(1, _MOST_CELLS // elements))
    if count <= most:
        return None
    return sorted(np.random.default_rng(0).choice(count, int(most), False).tolist())


def bounded(data: Table) -> Table:
    """The inputs at `bounded_positions`."""
    positions = bounded_positions(data)
    return data if positions is None else take_rows(data, positions)


def take_rows_as_they_are(table: Table, positions: list[int]) -> Table:
    """A copy of some rows, in the table's own library."""
    if isinstance(table, pd.DataFrame | pd.Series):
        return table.iloc[positions].copy()
    if is_named(table) or container_of(table) == SERIES:
        return nw.from_native(table, allow_series=True)[positions].to_native()
    if isinstance(table, list | tuple) and tensor_parts(table) is None:
        return [copy(table[position]) for position in positions]
    return take_rows(table, positions)


def take_rows(table: Table, positions: list[int]) -> Table:
    """Some rows of any table. A pandas frame keeps their index labels."""
    if isinstance(table, np.ndarray | pd.Index | pd.api.extensions.ExtensionArray):
        return table[positions]
    if sparse.issparse(table):
        return like(table.tocsr()[positions], Matrix.of(table).kind)
    if container_of(table):
        return take_rows_as_they_are(table, positions)
    if isinstance(table, pd.DataFrame):
        return table.iloc[positions]
    if tensor_parts(table) is not None:
        return map_tensors(lambda part: part[positions], table)
    return as_frame(table).iloc[positions]
