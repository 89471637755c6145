"""From the ids or the groups that a user gives to a `Partition` of a schema's features."""

import math
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xai_torch.data import regions
from xai_torch.data.elements import label_texts
from xai_torch.data.layouts import TensorLayout, as_array
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.data.superpixels import Superpixels
from xai_torch.errors import InputError, listing

Names: TypeAlias = Sequence[str] | Mapping[int, str] | None


def integer_ids(ids: Any) -> Tensor:
    cells = as_array("`ids`", ids.detach().cpu() if isinstance(ids, Tensor) else ids)
    if cells.dtype.kind not in "iub":
        raise InputError(f"The ids of players must be integers, not {cells.dtype}.")
    return torch.from_numpy(cells.astype(np.int64))


def by_ids(ids: Any, names: Names, schema: Schema) -> Partition:
    """A player for each distinct id, in ascending order."""
    given = integer_ids(ids)
    try:
        # A leading axis of 1 is the batch's.
        cells = given.broadcast_to(1, *schema.input_shape).flatten().numpy()
    except RuntimeError:
        raise InputError(
            f"The ids of players have the shape {list(given.shape)}, which does not broadcast to "
            f"that of one input, {list(schema.input_shape)}."
        ) from None
    names = {} if names is None else names
    if not isinstance(names, Mapping):
        every = np.unique(cells).tolist()
        if isinstance(names, str) or len(names) != len(every):
            raise InputError(f"There are {len(every):,} players, so `names` must list as many.")
        names = dict(zip(every, names, strict=True))
    distinct, places = np.unique(schema.ids_of_features(cells), return_inverse=True)
    return Partition([str(names.get(one, f"region {one}")) for one in distinct.tolist()], places)


def by_patches(size: int, schema: Schema) -> Partition:
    return _by_regions(lambda shape: regions.patches(shape, size), "patches", schema)


def by_superpixels(count: int, schema: Schema) -> Partition:
    if len(_shapes_of(schema)) > 1:
        raise _several_tensors("superpixels", schema)
    return Superpixels(schema.shape, count)


def by_axis(dim: int, size: int, names: Sequence[Any] | None, schema: Schema) -> Partition:
    """Without `names`, the players take those that `wrap` was given for this axis."""
    shape = schema.input_shape
    if names is not None:
        names = names if isinstance(names, str) else label_texts(names)
    elif 0 < abs(dim) <= len(shape):
        names = schema.names_along(dim - 1 if dim > 0 else dim)

    def windows(shape: Sequence[int]) -> regions.Regions:
        return regions.windows(shape, regions.axes_of(shape, schema.time_axis), dim, size, names)

    return _by_regions(windows, "axis", schema)


def _by_regions(
    split: Callable[[Sequence[int]], regions.Regions], kind: str, schema: Schema
) -> Partition:
    """Of several tensors, the image or the sequence is split. The other columns stay players."""
    shapes = _shapes_of(schema)
    if len(shapes) == 1:
        return by_ids(*split(schema.input_shape), schema)
    shaped = {shapes[part] for part in schema.shaped_parts}
    if len(shaped) != 1:
        raise _several_tensors(kind, schema)
    found = split(shaped.pop())
    names, ids = list(found.names), []
    start = 0
    for part, shape in enumerate(shapes):
        width = math.prod(shape)
        if part in schema.shaped_parts:
            ids.append(found.ids.broadcast_to(shape).flatten().numpy())
        else:
            ids.append(len(names) + np.arange(width))
            names += schema.names[start : start + width]
        start += width
    return Partition(names, np.concatenate(ids))


def _shapes_of(schema: Schema) -> Sequence[tuple[int, ...]]:
    layout = schema.layout
    return layout.shapes if isinstance(layout, TensorLayout) else [schema.input_shape]


def _several_tensors(kind: str, schema: Schema) -> InputError:
    shapes = listing(list(shape) for shape in _shapes_of(schema))
    return InputError(
        f"Players.{kind} cannot split an input of several tensors with the shapes {shapes}. Give "
        f"xt.Players.mask an id for each of the {schema.input_shape.numel():,} elements, tensor "
        "after tensor. Or pass one tensor as `data`, with a function that holds the others fixed, "
        "as in `lambda x: model(x, other.expand(len(x), -1))`."
    )


def by_groups(groups: Mapping[str, Sequence[str | int]], schema: Schema) -> Partition:
    """Each group stands where its first column does."""
    group_of: dict[int, str] = {}
    for group, columns in groups.items():
        if isinstance(columns, str) or not isinstance(columns, Sized) or not len(columns):
            raise InputError(f"The group {group!r} needs a list of columns, not {columns!r}.")
        for j in schema.features_named(f"The group {group!r}", columns):
            if group_of.setdefault(j, group) != group:
                both = listing(map(repr, (group_of[j], group)))
                raise InputError(f"{schema.features[j].name!r} is in two groups: {both}.")
    keys = [(j in group_of, group_of.get(j, name)) for j, name in enumerate(schema.names)]
    player_of = {key: player for player, key in enumerate(dict.fromkeys(keys))}
    ids = np.array([player_of[key] for key in keys])
    return Partition([str(name) for _, name in player_of], ids)
