"""Encoded rows in the form that the user's model takes."""

import torch
from torch import Tensor

from xai_torch.tables.layouts import Table, TensorLayout
from xai_torch.tables.schema import Schema


def as_numbers(schema: Schema, rows: Tensor) -> Tensor:
    """`[rows, features]` with a category of numbers back at its values. Text levels stay codes."""
    numbers = rows
    for j, feature in enumerate(schema.features):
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
    return schema.layout.build(schema.features, rows.detach().cpu().numpy())


def as_tensors(schema: Schema, rows: Tensor, dtype: torch.dtype | None, device: torch.device) -> Table:
    """What a module of `dtype` on `device` takes: the user's tensors, or one tensor for a frame or array."""
    numbers = as_numbers(schema, rows)
    if isinstance(schema.layout, TensorLayout):
        return schema.layout.build(numbers, dtype, device)
    return numbers.to(dtype or torch.float64, copy=True).to(device)
