"""Encoded rows in the form that the user's model takes, and rows picked from a table of any kind."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from xai_torch.tables.frames import as_frame
from xai_torch.tables.layouts import Table, TensorLayout, private_copy, tensor_parts
from xai_torch.tables.schema import Schema


def as_numbers(schema: Schema, rows: Tensor) -> Tensor:
    """`[rows, columns]` with a category of numbers back at its values. Text levels stay codes."""
    numbers = rows = schema.spread(rows)
    for j, feature in enumerate(schema.columns):
        values = feature.level_numbers
        if values and values != list(range(len(values))):
            numbers = rows.clone() if numbers is rows else numbers
            lookup = rows.new_tensor([*values, torch.nan])
            numbers[:, j] = lookup[rows[:, j].nan_to_num(len(values)).long()]
    return numbers


def as_table(schema: Schema, rows: Tensor) -> Table:
    """The same kind of table that the schema was inferred from."""
    if isinstance(schema.layout, TensorLayout):
        return schema.layout.build(as_numbers(schema, rows), None, rows.device)
    return schema.layout.build(schema.columns, schema.spread(rows).detach().cpu().contiguous().numpy())


def as_tensors(schema: Schema, rows: Tensor, dtype: torch.dtype | None, device: torch.device) -> Table:
    """What a module of `dtype` on `device` takes: the user's tensors, or one tensor for a frame or array."""
    numbers = as_numbers(schema, rows)
    if isinstance(schema.layout, TensorLayout):
        return schema.layout.build(numbers, dtype, device)
    return private_copy(numbers, dtype or torch.float64).to(device)


def take_rows(table: Table, positions: list[int]) -> Table:
    """Some rows of any table. A pandas frame keeps their index labels."""
    if isinstance(table, Mapping):
        return {key: part[positions] for key, part in table.items()}
    if isinstance(table, Tensor | np.ndarray):
        return table[positions]
    if (parts := tensor_parts(table)) is not None:
        return tuple(part[positions] for part in parts)
    return as_frame(table).iloc[positions]
