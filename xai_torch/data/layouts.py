"""What every table must obey, and how tensors are taken apart into columns and rebuilt."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from pandas.api.types import is_list_like
from torch import Tensor

from xai_torch.data.elements import AxisNames, element_names
from xai_torch.devices import float64_device
from xai_torch.errors import InputError, PositionError, listing

Table: TypeAlias = Any
"""A frame, a column, an array, a sparse matrix, records, or a tensor or several."""


@dataclass(frozen=True)
class Encoded:
    """A table that is `[rows, features]` already, in the schema that it is given to."""

    rows: Tensor


def is_stacked_array(table: Table) -> bool:
    """Whether it is a NumPy array of images or sequences, which is read as a tensor is."""
    return isinstance(table, np.ndarray) and table.ndim > 2 and table.dtype.kind in "fiub"


def tensor_parts(table: Table) -> list[Tensor] | None:
    """The tensors that a table consists of, or None if it is another kind of table."""
    if isinstance(table, Tensor):
        return [table]
    if is_stacked_array(table):
        # torch takes no array that is read-only, reversed or in another byte order.
        return [torch.from_numpy(np.require(table, table.dtype.newbyteorder("="), ["C", "W"]))]
    parts = list(table.values()) if isinstance(table, Mapping) else table
    if (
        isinstance(parts, tuple | list)
        and parts
        and all(isinstance(part, Tensor) for part in parts)
    ):
        return list(parts)
    return None


def batch_shape(table: Table) -> tuple[int, ...]:
    """That of a tensor or an array, also if a tuple or dict holds it alone. Else empty."""
    if isinstance(table, Tensor | np.ndarray):
        return tuple(table.shape)
    parts = tensor_parts(table) or ()
    return tuple(parts[0].shape) if len(parts) == 1 else ()


def row_count(table: Table) -> int:
    """Of any table. A sparse matrix has no `len`."""
    first = (tensor_parts(table) or [table])[0]
    return int(first.shape[0]) if hasattr(first, "nnz") else len(first)


def is_input_list(table: Table) -> bool:
    """Whether it is a list that may hold one input after another. Other lists are of cells."""
    if not isinstance(table, list) or not table:
        return False
    return all(
        isinstance(one, Tensor) or (isinstance(one, np.ndarray) and one.ndim > 1) for one in table
    )


def stacked(inputs: Sequence[Any]) -> Table:
    """A list of inputs as one tensor, or as one array if all are arrays."""
    for position, one in enumerate(inputs):
        if one.shape != inputs[0].shape:
            raise InputError(
                f"The inputs in a list need one shape, but the first has {list(inputs[0].shape)} "
                f"and input {position} has {list(one.shape)}. Resize or pad them to one size. For "
                "a model of several tensors, pass a tuple."
            )
        if one.dtype != inputs[0].dtype:
            raise InputError(
                f"The inputs in a list need one dtype, but the first has {inputs[0].dtype} and "
                f"input {position} has {one.dtype}. Prepare them all in the same way."
            )
    return torch.stack(list(inputs)) if isinstance(inputs[0], Tensor) else np.stack(inputs)


def map_tensors(change: Callable[[Tensor], Tensor], table: Table) -> Table:
    """A tensor, or a tuple or dict of them, with each tensor changed."""
    if is_stacked_array(table):
        return change(*tensor_parts(table) or ())
    if isinstance(table, Mapping):
        return {key: change(part) for key, part in table.items()}
    return change(table) if isinstance(table, Tensor) else tuple(map(change, table))


def require_two_axes(shape: Sequence[int]) -> None:
    if len(shape) != 2:
        raise InputError(
            f"A table has the shape [rows, columns], not {list(shape)}. For one row, slice with "
            "`X[i : i + 1]`."
        )


def as_array(name: str, values: Any, dtype: type | None = None) -> NDArray[Any]:
    """An argument of the user's as an array."""
    try:
        return np.asarray(values, dtype)
    except ValueError:
        raise ragged_error(name, values) from None


def label_array(values: Any) -> NDArray[Any]:
    return as_array("The list of labels", values.tolist() if isinstance(values, Tensor) else values)


def ragged_error(name: str, entries: Collection[Any]) -> InputError:
    """For nested lists that make no array."""
    sizes = [
        list(getattr(one, "shape", [len(one)] if is_list_like(one) else [])) for one in entries
    ]
    odd = next((i for i, size in enumerate(sizes) if size != sizes[0]), None)
    cause = "the lists inside its entries differ in length"
    if odd is not None:
        cause = f"entry 0 has the shape {sizes[0]}, and entry {odd} has {sizes[odd]}"
    return InputError(f"{name} is ragged: {cause}. Give all entries one shape.")


def require_distinct(names: Sequence[str]) -> None:
    repeated = [repr(name) for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(
            f"These column names occur more than once: {listing(repeated)}. Rename them."
        )


def require_equal_rows(parts: Sequence[Tensor]) -> None:
    if any(part.ndim == 0 or len(part) != len(parts[0]) for part in parts):
        raise InputError(
            f"The tensors differ in their rows: {listing(list(part.shape) for part in parts)}."
        )


def row_positions(index: Any, count: int) -> Any:
    """One position, or a list of them from a mask or from positions."""
    chosen = as_array("The index", index.cpu() if isinstance(index, Tensor) else index)
    if chosen.ndim > 1 or (chosen.dtype.kind not in "biu" and chosen.size):
        raise PositionError(
            "Index a result by a row, a slice, a list of rows or a mask of the rows."
        )
    if chosen.dtype.kind == "b":
        if chosen.shape != (count,):
            raise PositionError(f"A mask needs an entry for each of the {count} explained rows.")
        chosen = np.flatnonzero(chosen)
    outside = chosen[(chosen < -count) | (chosen >= count)]
    if outside.size:
        raise PositionError(f"Row {outside[0]} is not among the {count} explained rows.")
    return chosen.tolist()


def join_tensors(parts: Sequence[Tensor], traced: bool = False) -> Tensor:
    """`[rows, columns]` in float64, never sharing memory with the user's tensors."""
    require_equal_rows(parts)
    device = float64_device(parts[0].device)
    flat = [
        (part if traced else part.detach()).reshape(len(part), math.prod(part.shape[1:]))
        for part in parts
    ]
    # Joining with an empty float64 tensor casts each part as it is copied.
    empty = torch.empty(len(parts[0]), 0, dtype=torch.float64, device=device)
    return torch.cat([empty, *(part.to(device) for part in flat)], 1)


def integer_column(parts: Sequence[Tensor], position: int) -> Tensor | None:
    """One of the columns that `join_tensors` gives, in its own dtype, if that is an integer one."""
    for part in parts:
        if position < (width := math.prod(part.shape[1:])):
            return None if part.is_floating_point() else part.reshape(len(part), width)[:, position]
        position -= width
    return None


@dataclass(frozen=True)
class TensorLayout:
    """One tensor, a tuple of them, or a dict with `keys`.

    Attributes:
        single: The model takes a bare tensor, and no tuple or dict.
        is_array: The one tensor is a NumPy array.
        axis_names: The user's names along each axis of one image or sequence.
        time_axis: Of one input's two axes, the one that is known to be time.
    """

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    keys: tuple[Any, ...] | None
    single: bool
    is_array: bool = False
    axis_names: AxisNames = ()
    time_axis: int | None = None

    @classmethod
    def of(cls, table: Table, parts: Sequence[Tensor]) -> "TensorLayout":
        keys = tuple(table) if isinstance(table, Mapping) else None
        shapes = tuple(tuple(part.shape[1:]) for part in parts)
        dtypes, is_array = tuple(part.dtype for part in parts), isinstance(table, np.ndarray)
        return cls(shapes, dtypes, keys, is_array or isinstance(table, Tensor), is_array)

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes))

    def integer_columns(self) -> list[int]:
        is_integer = [not (one.is_floating_point or one == torch.bool) for one in self.dtypes]
        widths = [math.prod(shape) for shape in self.shapes]
        positions: list[int] = np.flatnonzero(np.repeat(is_integer, widths)).tolist()
        return positions

    def columns(self) -> list[tuple[str, torch.dtype]]:
        """The name and dtype of each feature."""
        if len(self.shapes) == 1 and len(self.shapes[0]) > 1:
            names = element_names(self.shapes[0], self.axis_names, self.time_axis)
            return [(name, self.dtypes[0]) for name in names]
        columns: list[tuple[str, torch.dtype]] = []
        for part, (shape, dtype) in enumerate(zip(self.shapes, self.dtypes, strict=True)):
            width = math.prod(shape)
            if self.keys is None:
                names = [f"x{len(columns) + j}" for j in range(width)]
            else:
                names = [
                    f"{self.keys[part]}_{j}" if width > 1 else str(self.keys[part])
                    for j in range(width)
                ]
            columns += [(name, dtype) for name in names]
        return columns

    def build(
        self, numbers: Tensor, float_dtype: torch.dtype | None, device: torch.device
    ) -> Table:
        parts, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stop = start + math.prod(shape)
            cast = (float_dtype or dtype) if dtype.is_floating_point else dtype
            parts.append(
                private_copy(numbers[:, start:stop], cast).to(device).reshape(len(numbers), *shape)
            )
            start = stop
        return self.holding(parts)

    def holding(self, parts: Sequence[Tensor]) -> Table:
        """The tensor, the tuple or the dict of these parts."""
        if self.keys is not None:
            return dict(zip(self.keys, parts, strict=True))
        return parts[0] if self.single else tuple(parts)


def private_copy(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """A model may write into its input, and call `view` on it."""
    return numbers.to(dtype, copy=True, memory_format=torch.contiguous_format)
