"""A table's features, from its contents and from what the user and the model know of it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api import types

from xai_torch.data.containers import COLUMNS, DICTS, RECORDS, container_of, frame_of_dicts, keys_of
from xai_torch.data.elements import axis_names_of, own_name, time_axis_of
from xai_torch.data.features import (
    LARGE,
    MAX_LEVELS,
    Feature,
    Vocabulary,
    has_large_integers,
    infer_feature,
)
from xai_torch.data.features import MAX_FEATURES as MAX_FEATURES
from xai_torch.data.frames import FrameLayout, as_frame, index_labels, is_named, with_index
from xai_torch.data.layouts import (
    Table,
    TensorLayout,
    as_array,
    batch_shape,
    integer_column,
    join_tensors,
    require_distinct,
    require_two_axes,
    row_count,
    tensor_parts,
)
from xai_torch.data.matrices import Matrix, is_like_words, is_sparse
from xai_torch.data.one_hot import OneHot, grouped
from xai_torch.data.regions import axes_of
from xai_torch.data.scales import ValueRange, value_range
from xai_torch.errors import InputError, listing, require_list

MAX_COLUMNS = 20_000
# Of an image or a sequence, whose elements `players=` joins into fewer.
MAX_ELEMENTS = 2**20

Columns = Sequence[str | int]
FeatureNames = Sequence[str] | Sequence[Sequence[str]] | Mapping[Any, Sequence[str]] | None


@dataclass(frozen=True)
class Hints:
    """What the user says of a table.

    Attributes:
        others: Frames that will be explained too.
        rules: The texts of the rules.
        feature_names, batch_size: As for `wrap`.
        numbered: How many columns, from the first, rules count on that name features by position.
        is_for_report: A report shows the rows' cells, so it does without any text that a function
            ignores. Elsewhere such a column stays unless it looks identifying, as callers read
            results by position.
        time_axis: Of one input's two axes, the one that the model shows to be time.
        reads_as: By position, what the model makes of a column of text.
        keys: All that the model reads of a dict, if that is known.
        absent_is_missing: Whether the model takes an entry that a sparse table leaves out for a
            missing value.
        reads_index: Whether the model reads the index of a pandas frame, which is then a feature.
    """

    categorical: Columns = ()
    one_hot: Mapping[str, Columns] | None = None
    others: Sequence[Table] = ()
    rules: Sequence[str] = ()
    numbered: int = 0
    is_for_report: bool = False
    feature_names: FeatureNames = None
    batch_size: int | None = None
    time_axis: int | None = None
    reads_as: Mapping[int, Literal["text", "number"]] = field(default_factory=dict)
    keys: Sequence[Any] | None = None
    absent_is_missing: bool = False
    reads_index: bool = False

    def __post_init__(self) -> None:
        require_list("categorical", self.categorical, "columns")

    def needs(self, position: int, label: Any) -> bool:
        """Whether the rules need a column."""
        name = rf"(?<!\w){re.escape(str(label))}(?!\w)"
        return position < self.numbered or any(re.search(name, rule) for rule in self.rules)


class Inferred(NamedTuple):
    """The fields of a `Schema` that follow from a table."""

    features: tuple[Feature, ...]
    layout: FrameLayout | TensorLayout
    one_hot: OneHot | None = None
    exact_columns: tuple[int, ...] = ()
    value_range: ValueRange | None = None
    infinite_columns: set[int] | None = None


def without_hints_on(hints: Hints, names: Sequence[Any], unread: Sequence[int]) -> Hints:
    """Hints for the columns `names`, restated for a table without the positions `unread`."""
    if not unread:
        return hints
    texts = _column_names([str(name) for name in names], hints.feature_names)

    def read_names(argument: str, columns: Columns) -> list[str]:
        return [texts[j] for j in _positions(argument, columns, texts) if j not in unread]

    one_hot = hints.one_hot
    if isinstance(one_hot, Mapping):
        groups = {name: read_names("one_hot", members) for name, members in one_hot.items()}
        one_hot = {name: members for name, members in groups.items() if members}
    return replace(hints, categorical=read_names("categorical", hints.categorical), one_hot=one_hot)


def inferred(
    data: Table,
    hints: Hints | None,
    known: Mapping[int, Sequence[Vocabulary]] | None,
    takes_integers: bool,
    unread: Sequence[tuple[int, Any]],
) -> Inferred:
    """The arguments are those of `infer_schema`."""
    hints, known = hints or Hints(), known or {}
    require_size(data, hints)
    if _is_float_tensor(data, hints):
        return _of_float_tensor(data, hints)
    frame, layout = _frame_and_layout(data, hints, unread)
    names = [str(label) for label in frame.columns]
    require_distinct(names)
    if isinstance(layout, FrameLayout) and layout.is_bag:
        if len(hints.categorical) or hints.one_hot:
            raise InputError(
                f"A sparse table of over {MAX_FEATURES:,} columns is explained on each row's own "
                "entries, so it takes no `categorical` or `one_hot`."
            )
        return Inferred((infer_feature(names[0], frame.iloc[:, 0], reads_as="text"),), layout)
    if not isinstance(hints.one_hot, Mapping | None):
        raise InputError(
            'one_hot maps names to columns, as in {"colour": ["red", "green", "blue"]}.'
        )
    groups = {
        name: _positions("one_hot", members, names)
        for name, members in (hints.one_hot or {}).items()
    }
    members = {j for group in groups.values() for j in group}
    chosen = _positions("categorical", hints.categorical, names)
    others = [as_frame(table) for table in hints.others if is_named(table) and not is_sparse(table)]

    columns, exact = [], []
    integer_tensors = set(layout.integer_columns() if isinstance(layout, TensorLayout) else ())
    for j, (label, cells) in enumerate(frame.items()):
        if j in members:
            is_flag = types.infer_dtype(cells, skipna=True) == "boolean"
            columns.append(Feature(names[j], (False, True) if is_flag else None, whole=not is_flag))
            continue
        vocabularies = list(known.get(j, ()))
        if j in chosen:
            # No encoder vouches for these numbers, so only the tables can list them.
            tables = [other[label].dropna() for other in others if label in other]
            more = [value for column in tables for value in column.unique().tolist()]
            vocabularies.append(Vocabulary(tuple(more), partial=True))
        is_integer = j in integer_tensors or types.infer_dtype(cells) in ("integer", "integer-na")
        if takes_integers and is_integer and not vocabularies:
            if not has_large_integers(cells):
                exact.append(j)
            elif cells.nunique() <= MAX_LEVELS or j in integer_tensors:
                vocabularies.append(Vocabulary(partial=True))
        is_alone = getattr(layout, "container", None) in COLUMNS
        reads_as = hints.reads_as.get(j, "text" if is_alone else None)
        columns.append(infer_feature(names[j], cells, vocabularies, reads_as))
    if isinstance(layout, TensorLayout):
        columns = [
            _of_dtype(column, dtype)
            for column, (_, dtype) in zip(columns, layout.columns(), strict=True)
        ]
    for j in range(-len(getattr(layout, "index_names", ())), 0):
        # A number there may be a key to look something up by.
        is_key = columns[j].whole and not columns[j].datetime
        columns[j] = replace(columns[j], seen_only=is_key)
    infinite = _infinite_columns(frame, columns) or None
    if not groups:
        return Inferred(tuple(columns), layout, None, tuple(exact), infinite_columns=infinite)
    flags = {
        j: torch.from_numpy(columns[j].encode(frame.iloc[:, j]).astype(np.float32)) for j in members
    }
    features, one_hot = grouped(columns, groups, flags)
    require_distinct([feature.name for feature in features])
    _require_size(len(frame), len(features), MAX_FEATURES)
    return Inferred(features, layout, one_hot, tuple(exact), infinite_columns=infinite)


def _infinite_columns(frame: pd.DataFrame, columns: Sequence[Feature]) -> set[int]:
    pairs = enumerate(zip(columns, frame.items(), strict=True))
    return {
        j
        for j, (column, (_, cells)) in pairs
        if column.levels is None and not column.datetime and np.isinf(column.encode(cells)).any()
    }


def require_size(data: Table, hints: Hints) -> None:
    """Refuse what is no table, or an empty or too wide one, before anything is copied."""
    if isinstance(data, torch.Tensor) and data.ndim < 2:
        require_two_axes(data.shape)
    if (parts := tensor_parts(data)) is not None:
        shape = (len(parts[0]) if parts[0].ndim else 1, TensorLayout.of(data, parts).width)
    elif is_sparse(data):
        shape = row_count(data), min(Matrix.of(data).width, MAX_FEATURES)
    else:
        is_matrix = is_named(data) or getattr(data, "ndim", 0) == 2
        has_shape = is_matrix and not container_of(data)
        shape = data.shape if has_shape and hasattr(data, "__array__") else as_frame(data).shape
    most = MAX_COLUMNS if hints.one_hot else MAX_FEATURES
    most = MAX_ELEMENTS if _is_float_tensor(data, hints) else most
    if parts is not None and shape[1] > most:
        _refuse_large_tensors(parts, most)
    _require_size(*shape, most)


def _refuse_large_tensors(parts: Sequence[torch.Tensor], most: int) -> None:
    """In the words for images and sequences, if the largest part holds those."""
    shape = max((part.shape[1:] for part in parts), key=math.prod)
    if (axes := axes_of(shape)) is None:
        return
    noun, count = axes.noun, sum(math.prod(part.shape[1:]) for part in parts)
    each = f"Each {noun} of {' × '.join(map(str, shape))}"
    if len(parts) > 1:
        raise InputError(
            f"{each} has {count:,} elements with the other tensors, and the limit for several "
            f"tensors is {most:,}. Pass the {noun}s alone as `data`, with a function that holds "
            "the others fixed, as in `lambda x: model(x, other.expand(len(x), -1))`."
        )
    if most < MAX_ELEMENTS:
        raise InputError(
            f"{each} has {count:,} elements, and the limit for ids and categories is {most:,}. "
            "If these are plain numbers, pass them as floats."
        )
    way_out = "Resize the images, as to 3 × 512 × 512" if axes.is_image else "Shorten them"
    raise InputError(f"{each} has {count:,} elements, and the limit is {most:,}. {way_out}.")


def _is_float_tensor(data: Table, hints: Hints) -> bool:
    """Whether the inputs are images or sequences of plain numbers."""
    axes = axes_of(batch_shape(data)[1:])
    if len(hints.categorical) or hints.one_hot or axes is None:
        return False
    if (parts := tensor_parts(data[:0] if isinstance(data, np.ndarray) else data)) is None:
        return False
    # The bytes of an image are brightnesses, but other integers may be ids.
    return parts[0].is_floating_point() or (axes.is_image and parts[0].dtype == torch.uint8)


def _named_layout(
    data: Table, parts: list[torch.Tensor], hints: Hints
) -> tuple[TensorLayout, list[str]]:
    """Also the name of each element."""
    layout = replace(TensorLayout.of(data, parts), time_axis=hints.time_axis)
    given = hints.feature_names
    if len(parts) == 1:
        if isinstance(given, Mapping) and tuple(given) == layout.keys:
            (given,) = given.values()
        names = axis_names_of(given, layout.shapes[0])
        time = time_axis_of(layout.shapes[0], names) if hints.time_axis is None else hints.time_axis
        layout, given = replace(layout, axis_names=names, time_axis=time), None if names else given
    return layout, _column_names([name for name, _ in layout.columns()], given, layout)


def _of_float_tensor(data: Table, hints: Hints) -> Inferred:
    """What going column by column would find, which would take a minute for a photograph."""
    (cells,) = tensor_parts(data) or [data]
    layout, names = _named_layout(data, [cells], hints)
    require_distinct(names)
    is_whole = [True] * len(names)
    if cells.is_floating_point():
        is_whole = (~(cells.detach().frac().abs() > 0).any(0)).flatten().tolist()
    is_float32 = cells.dtype == torch.float32
    features = (
        Feature(name, whole=whole, float32=is_float32)
        for name, whole in zip(names, is_whole, strict=True)
    )
    axes = axes_of(cells.shape[1:], layout.time_axis)
    # A sequence far outside the data's range may be just what is to be explained.
    usual = value_range(cells) if axes is not None and axes.is_image else None
    return Inferred(tuple(features), layout, value_range=usual)


def _column_names(
    default: list[str], given: FeatureNames, layout: TensorLayout | None = None
) -> list[str]:
    """The user's `feature_names` as one list."""
    if given is None:
        return default
    lists: list[Any] = [given]
    widths = [len(default)]
    if isinstance(given, Mapping):
        if layout is None or set(given) != set(layout.keys or ()):
            raise InputError("A dict of `feature_names` needs the same keys as `data`.")
        lists = [given[key] for key in layout.keys or ()]
        widths = [math.prod(shape) for shape in layout.shapes]
    elif layout is not None and types.is_list_like(given) and any(map(types.is_list_like, given)):
        lists = list(given)
        widths = [math.prod(shape) for shape in layout.shapes]
    names = [as_array("`feature_names`", part, object).ravel().tolist() for part in lists]
    if [len(part) for part in names] != widths:
        raise InputError(
            f"`feature_names` needs a name for each column, {' + '.join(map(str, widths))} in all, "
            f"not {' + '.join(str(len(part)) for part in names)}."
        )
    return [str(name) for part in names for name in part]


def _frame_and_layout(
    data: Table, hints: Hints, unread: Sequence[tuple[int, Any]]
) -> tuple[pd.DataFrame, FrameLayout | TensorLayout]:
    if (parts := tensor_parts(data)) is None:
        container = container_of(data)
        has_names = container in RECORDS if container else is_named(data)
        if has_names and hints.feature_names is not None:
            raise InputError(
                "`feature_names` is for tensors and arrays. A frame has its own names."
            )
        if is_sparse(data, hints.keys or ()):
            frame, found = _sparse(data, hints)
        else:
            frame, found = _dense(data, hints, unread)
        return frame, replace(
            found,
            ignores_other_keys=hints.keys is not None,
            absent_is_missing=hints.absent_is_missing,
        )
    layout, names = _named_layout(data, parts, hints)
    cells = join_tensors(parts).cpu().numpy()
    frame = pd.DataFrame(cells, columns=names, copy=False)
    for j in layout.integer_columns():
        integers = integer_column(parts, j)
        if integers is not None and np.abs(cells[:, j]).max() >= LARGE:
            frame.isetitem(j, integers.cpu().numpy())
    return frame, layout


def _dense(
    data: Table, hints: Hints, unread: Sequence[tuple[int, Any]]
) -> tuple[pd.DataFrame, FrameLayout]:
    container = container_of(data)
    if container == DICTS:
        keys = list(dict.fromkeys([*keys_of(data), *(hints.keys or ())]))
        frame = frame_of_dicts(data, keys)
    else:
        frame = as_frame(data)
    if hints.feature_names is not None or not (container or is_named(data)):
        # An array's columns keep their numbers.
        numbered = [f"x{j}" for j in range(frame.shape[1] + len(unread))]
        names = _column_names(numbered, hints.feature_names)
        frame.columns = pd.Index(np.delete(names, [position for position, _ in unread]).tolist())
    if hints.reads_index:
        indexed = with_index(frame, index_labels(frame))
        return indexed, replace(FrameLayout.of(data, indexed), index_names=tuple(frame.index.names))
    return frame, FrameLayout.of(data, frame)


def _sparse(data: Table, hints: Hints) -> tuple[pd.DataFrame, FrameLayout]:
    matrix = Matrix.of(data, hints.keys or ())
    if hints.feature_names is not None:
        names = _column_names([""] * matrix.width, hints.feature_names)
        matrix = replace(matrix, labels=tuple(names))
    if matrix.labels is not None:
        require_distinct(list(map(str, matrix.labels)))
    absent = np.nan if hints.absent_is_missing else 0.0
    if not (matrix.is_bag or len(hints.categorical) or hints.one_hot):
        matrix = replace(matrix, has_words=is_like_words(matrix.read(data, absent)))
    frame = matrix.frame(data, absent)
    layout = FrameLayout.of(frame, frame)
    return frame, replace(layout, array_dtype=np.dtype(np.float64), matrix=matrix)


def _of_dtype(feature: Feature, dtype: torch.dtype) -> Feature:
    if dtype == torch.bool:
        return Feature(feature.name, (False, True))
    if dtype.is_floating_point:
        return replace(feature, float32=dtype == torch.float32)
    levels = feature.levels and tuple(map(int, feature.levels))
    return replace(feature, seen_only=True, levels=levels)


def _positions(argument: str, chosen: Any, names: list[str]) -> list[int]:
    positions = []
    chosen = [chosen] if isinstance(chosen, str | int) else chosen
    require_list(argument, chosen, "columns")
    for column in chosen:
        if (name := own_name(str(column), names)) in names:
            positions.append(names.index(name))
        elif isinstance(column, int | np.integer) and 0 <= column < len(names):
            positions.append(int(column))
        else:
            raise InputError(
                f"{argument} names {column!r}, which is no column. Columns: {listing(names)}."
            )
    return positions


def _require_size(rows: int, columns: int, most: int) -> None:
    if not rows or not columns:
        raise InputError(
            f"`data` has {rows} rows and {columns} columns. It needs at least one of each."
        )
    if columns > most:
        raise InputError(f"`data` has {columns:,} columns, and the limit is {most:,}.")
