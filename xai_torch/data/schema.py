"""A table as one tensor line per row, with a column for each feature that the user would name."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.containers import RECORDS, container_of
from xai_torch.data.datetimes import date_part, source_of
from xai_torch.data.elements import AxisNames, own_name
from xai_torch.data.features import LARGE, MAX_FEATURES, Feature, Vocabulary, holds_large_ids
from xai_torch.data.frames import FrameLayout, as_frame, as_row, column_of, is_named
from xai_torch.data.inference import Hints, inferred
from xai_torch.data.infinities import infinity_coded, infinity_decoded
from xai_torch.data.layouts import (
    Encoded,
    Table,
    TensorLayout,
    integer_column,
    is_input_list,
    join_tensors,
    require_two_axes,
    stacked,
    tensor_parts,
)
from xai_torch.data.matrices import is_entry
from xai_torch.data.one_hot import OneHot
from xai_torch.data.partition import Entries, Partition
from xai_torch.data.regions import Axes, axes_of
from xai_torch.data.scales import ValueRange, scale_cautions
from xai_torch.errors import ROW, InputError, cell_error, listing, require_type

_SHOWN_CHARACTERS = 60
_EMPTY_ROW = "Every value of this row is missing, so its result says nothing about it."


@dataclass(frozen=True, repr=False)
class Schema:
    """Turns tables into `[rows, features]` and back.

    A category is the code of its level, a missing value is NaN, and an infinity is about ±1.7e38.
    Get a schema from `wrap(model, data).schema`. Its public members are `infer`, `names`, `encode`
    and `decode`.

    Example:
        >>> schema = xt.Schema.infer(X)
        >>> schema.decode(schema.encode(X)).equals(X)
        True
    """

    features: tuple[Feature, ...]
    layout: FrameLayout | TensorLayout
    one_hot: OneHot | None = None
    # The columns that the model never reads: positions, and labels if it cannot do without.
    unread: tuple[tuple[int, Any], ...] = field(default=(), compare=False)
    # Integer columns that are numbers here, though the model can tell apart what float64 cannot.
    exact_columns: tuple[int, ...] = field(default=(), compare=False)
    # The names in the user's frame that are no features. Groups may name them, but no file does.
    ignored: tuple[str, ...] = field(default=(), compare=False)
    # The least and the greatest value in the data, if that is images.
    value_range: ValueRange | None = field(default=None, compare=False)
    # The length of the inputs' token ids `[n, time]`, if they have any.
    token_steps: int = field(default=0, compare=False)
    # The columns in which an infinity was met so far. None if the model takes none.
    infinite_columns: set[int] | None = field(default=None, compare=False)
    # Whether the features are a hidden layer's activations.
    is_hidden = False

    @staticmethod
    def infer(
        data: Table,
        *,
        categorical: Sequence[str | int] = (),
        one_hot: Mapping[str, Sequence[str | int]] | None = None,
    ) -> "Schema":
        """Find the schema of a table that has no model yet.

        Args:
            data, categorical, one_hot: As for `wrap`.

        Returns:
            A schema with a feature for each column or one-hot group.
        """
        return opened(infer_schema(data, Hints(categorical, one_hot)))

    @property
    def names(self) -> list[str]:
        """The features' names."""
        return [feature.name for feature in self.features]

    @cached_property
    def partition(self) -> Partition:
        """Each feature as a player of its own."""
        return Entries(self.names) if self.is_bag else Partition(self.names)

    @property
    def is_bag(self) -> bool:
        """Whether it is of a wide sparse table, whose one feature is the whole row (`matrices`)."""
        return isinstance(self.layout, FrameLayout) and self.layout.is_bag

    @property
    def has_words(self) -> bool:
        """Whether it is of a sparse table that keeps its columns, but is like a bag."""
        matrix = getattr(self.layout, "matrix", None)
        return matrix is not None and matrix.has_words and not self.categorical_columns

    @cached_property
    def shape(self) -> torch.Size:
        """Of one input. That of a table, or of several tensors, is `[features]`."""
        layout = self.layout
        if isinstance(layout, TensorLayout) and len(layout.shapes) == 1 and self.one_hot is None:
            return torch.Size(layout.shapes[0])
        return torch.Size([len(self.features)])

    @cached_property
    def shaped_parts(self) -> list[int]:
        """Which of an input's tensors are images, sequences, or token ids and their masks."""
        layout = self.layout
        if not isinstance(layout, TensorLayout):
            return [0] if self.token_steps else []
        if self.one_hot is not None:
            return []
        return [
            part
            for part, (shape, dtype) in enumerate(zip(layout.shapes, layout.dtypes, strict=True))
            if len(shape) > 1 or (shape == (self.token_steps,) and not dtype.is_floating_point)
        ]

    @property
    def is_table(self) -> bool:
        """False for a bag, and for an image, a sequence or tokens, whose elements go together."""
        return not (self.shaped_parts or self.is_bag)

    @property
    def time_axis(self) -> int | None:
        """That of one sequence, if names or the model's first layer show which it is."""
        return getattr(self.layout, "time_axis", None)

    @property
    def axes(self) -> Axes | None:
        """Those of an image or a sequence; None for a table."""
        return axes_of(self.shape, self.time_axis)

    @property
    def is_bytes(self) -> bool:
        """Whether it is an image of bytes, which is masked as floats and rounded for the model."""
        return self.is_float_tensor and getattr(self.layout, "dtypes", ()) == (torch.uint8,)

    def names_along(self, axis: int | None) -> tuple[str, ...] | None:
        """The user's names along one axis of an image or a sequence."""
        names: AxisNames = getattr(self.layout, "axis_names", ())
        return names[axis] if names and axis is not None else None

    @cached_property
    def is_float_tensor(self) -> bool:
        """Whether an input is an image or a sequence of plain numbers, and needs no encoding."""
        layout = self.layout
        return (
            isinstance(layout, TensorLayout)
            and len(self.shape) > 1
            and (layout.dtypes[0].is_floating_point or layout.dtypes[0] == torch.uint8)
            and not any(one.is_discrete for one in self.features)
        )

    @cached_property
    def dtype(self) -> torch.dtype:
        """In which inputs are masked: an image's or a sequence's own, and else float64."""
        if self.is_float_tensor and isinstance(self.layout, TensorLayout):
            own = self.layout.dtypes[0]
            return own if own.is_floating_point else torch.float32
        return torch.float64

    @cached_property
    def input_shape(self) -> torch.Size:
        """`shape`, but with the user's own columns: unread ones, and each of a one-hot group."""
        if self.is_bag:
            return torch.Size([self.layout.matrix.width])  # type: ignore[union-attr]
        is_plain = not self.unread and self.one_hot is None
        return self.shape if is_plain else torch.Size([len(self.feature_of)])

    @cached_property
    def feature_of(self) -> NDArray[np.int64]:
        """For each of those columns, its feature's position, or -1."""
        features = np.full(len(self.columns) + len(self.unread), -1)
        read = self._read_positions(len(features))
        links = self.one_hot.feature_of if self.one_hot else np.arange(len(read))
        features[read if self.unread else slice(None)] = links
        return features

    def features_named(self, argument: str, columns: Iterable[Any]) -> list[int]:
        """The features behind names or positions of the user's columns, but for unread ones."""
        self.require_no_bag(argument)
        known: dict[Any, int] = dict(enumerate(self.feature_of.tolist()))
        known |= dict.fromkeys(self.ignored, -1)
        read = self.feature_of[self.feature_of >= 0].tolist()
        known |= {column.name: j for column, j in zip(self.columns, read, strict=True)}
        known |= {name: j for j, name in enumerate(self.names)}
        positions = []
        for column in columns.tolist() if hasattr(columns, "tolist") else columns:
            key = column if isinstance(column, int) and str(column) not in known else str(column)
            if key not in known and isinstance(key, str):
                key = own_name(key, self.names)
            if key not in known:
                raise InputError(
                    f"{argument} names {column!r}, which is no column. "
                    f"Columns: {listing(self.names)}."
                )
            positions.append(known[key])
        return [j for j in positions if j >= 0]

    def shown_features(self, row: Tensor) -> NDArray[np.bool_] | slice:
        """Picks one row's own features: all, or in a result on a bag, the row's entries."""
        layout = self.layout
        if not (isinstance(layout, FrameLayout) and layout.matrix and layout.matrix.columns):
            return slice(None)
        has_entry = is_entry(row.detach().cpu().numpy(), layout.absent)
        return has_entry if has_entry.any() else slice(1)

    def require_no_bag(self, what: str) -> None:
        if self.is_bag:
            raise InputError(
                f"{what} is not available for a sparse table of over {MAX_FEATURES:,} columns, "
                "where each row is explained by taking its own entries out. For it, use a model of "
                f"up to {MAX_FEATURES:,} columns."
            )

    def ids_of_features(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """`[features]` from an id for each of the user's columns."""
        self.require_no_bag("`players`")
        is_read = self.feature_of >= 0
        features, ids = self.feature_of[is_read], ids[is_read]
        found = ids[np.unique(features, return_index=True)[1]]
        if (found[features] != ids).any():
            name = self.names[features[(found[features] != ids).argmax()]]
            raise InputError(
                f"The one-hot columns of {name!r} need one id, as they are one feature."
            )
        return found

    def as_input(self, values: Tensor) -> Table:
        """`[..., features]` in the shape of the user's inputs, with 0 for an unread column."""
        batch, layout = values.shape[:-1], self.layout
        padded = torch.cat([values, values.new_zeros(*batch, 1)], -1)
        cells = padded[..., torch.from_numpy(self.feature_of).to(values.device)]
        if isinstance(layout, FrameLayout):
            return cells if layout.matrix is None else layout.matrix.at_full_width(cells)
        edges = pairwise(accumulate(map(math.prod, layout.shapes), initial=0))
        pairs = zip(edges, layout.shapes, strict=True)
        parts = [cells[..., a:b].reshape((*batch, *shape)) for (a, b), shape in pairs]
        return parts[0] if len(parts) == 1 else layout.holding(parts)

    def cannot_hold(self, cells: Tensor) -> Tensor:
        """Which of `[..., columns]` belong to an integer tensor, and do not fit its dtype."""
        is_wrong = torch.zeros_like(cells, dtype=torch.bool)
        if isinstance(self.layout, TensorLayout):
            edges = pairwise(accumulate(map(math.prod, self.layout.shapes), initial=0))
            for (start, stop), dtype in zip(edges, self.layout.dtypes, strict=True):
                if not (dtype.is_floating_point or dtype == torch.bool):
                    part, limits = cells[..., start:stop], torch.iinfo(dtype)
                    is_outside = (part < float(limits.min)) | (part > float(limits.max))
                    is_wrong[..., start:stop] = is_outside | (part % 1 != 0)
        return is_wrong

    @cached_property
    def categorical_columns(self) -> list[tuple[int, Feature]]:
        """Those of `columns`, with their positions. Each call of a model goes through them."""
        return [(j, column) for j, column in enumerate(self.columns) if column.levels is not None]

    @property
    def columns(self) -> tuple[Feature, ...]:
        """The table's own columns, of which a one-hot group has several."""
        if self.one_hot is None:
            return self.features
        links = zip(
            self.one_hot.columns, self.one_hot.feature_of, self.one_hot.code_of, strict=True
        )
        return tuple(
            self.features[feature] if code < 0 else column for column, feature, code in links
        )

    def encode(self, table: Table) -> Tensor:
        """Encode a table.

        Args:
            table: Frames and dicts are matched by name, and anything else by position.

        Returns:
            `[rows, features]` in float64.
        """
        return self._encode(table, traced=False)

    def as_batch(self, table: Table) -> Table:
        """A list of single inputs stacked, and any other table as it is."""
        if not is_input_list(table):
            return table
        if isinstance(self.layout, TensorLayout) and len(self.layout.shapes) > 1:
            return table
        axes = len(self.input_shape)
        if axes == 1:
            # These may also be a table's columns, one tensor each.
            is_rows = isinstance(self.layout, TensorLayout) and table[0].shape == self.input_shape
            return stacked(table) if is_rows else table
        return table if len(table) == 1 and table[0].ndim != axes else stacked(table)

    def _encode(self, table: Table, traced: bool) -> Tensor:
        """If `traced`, gradients reach the numbers in the table's tensors."""
        if isinstance(table, Encoded):
            return table.rows
        table = self.as_batch(table)
        parts = None if self.is_bag else tensor_parts(table)
        if len(self.shape) > 1 and isinstance(table, np.ndarray) and table.dtype.kind in "fiub":
            parts = parts or [torch.tensor(np.ascontiguousarray(table))]
        if parts is None:
            return self._gather(self._encode_frame(table))
        return self._gather(self._encode_tensors(table, parts, traced))

    def _gather(self, cells: Tensor) -> Tensor:
        """`[rows, features]` from the codes of the table's own columns."""
        if isinstance(self.layout, TensorLayout) and self.layout.integer_columns():
            cause = "is an integer tensor, but has a fraction, a missing value or an overflow"
            self._refuse(self.cannot_hold(cells), range(cells.shape[1]), cause)
        is_infinite = cells.isinf()
        if is_infinite.any():
            cells = self._with_infinities_coded(cells, is_infinite)
        exact = list(self.exact_columns)
        if exact:
            cause = (
                "would be rounded, unless `data` has such a value too: it has a whole number above "
                "2^53"
            )
            self._refuse((cells[:, exact].abs() >= LARGE) & ~is_infinite[:, exact], exact, cause)
        return cells if self.one_hot is None else self.one_hot.gather(cells, self.features)

    def _with_infinities_coded(self, cells: Tensor, is_infinite: Tensor) -> Tensor:
        if self.infinite_columns is not None:
            self.infinite_columns.update(is_infinite.any(0).nonzero()[:, 0].tolist())
            return infinity_coded(cells)
        if self.axes is not None:
            self._refuse(is_infinite, range(cells.shape[1]), "has an infinite value")
        row, column = is_infinite.nonzero()[0].tolist()
        name = self.columns[column].name
        message = (
            f"Column {name!r} holds numbers, but row {ROW} has {float(cells[row, column])}, which "
            "the model is not known to take. Use a finite number, or NaN for a missing value."
        )
        raise cell_error(message, row, name)

    def decode(self, rows: Tensor) -> pd.DataFrame:
        """Undo `encode`.

        Args:
            rows: `[rows, features]`.

        Returns:
            A pandas frame of the user's own columns and values; for a sparse table of over 2,000
            columns, such a table.
        """
        require_type("rows", rows, Tensor, "a tensor from `encode`")
        require_two_axes(rows.shape)
        _require_width(rows.shape[1], len(self.features))
        codes = self.spread(rows.detach().cpu().double()).numpy()
        if isinstance(self.layout, FrameLayout):
            return (self.layout.build if self.is_bag else self.layout.frame)(self.columns, codes)
        return pd.DataFrame(
            {
                column.name: column_of(column, cells, np.int64 if column.seen_only else None)
                for column, cells in zip(self.columns, codes.T, strict=True)
            }
        )

    def spread(self, rows: Tensor) -> Tensor:
        """`[rows, columns]` from `[rows, features]`, with infinities as themselves."""
        cells = rows if self.one_hot is None else self.one_hot.spread(rows)
        return infinity_decoded(cells) if self.infinite_columns else cells

    def __repr__(self) -> str:
        return f"Schema({listing(self.names)})"

    @cached_property
    def _number_labels(self) -> list[str] | None:
        """The columns' names, if all are plain numbers."""
        if any(column.levels is not None or column.datetime for column in self.columns):
            return None
        return [column.name for column in self.columns]

    def _plain_numbers(self, table: Table) -> NDArray[np.float64] | None:
        """A table that needs only a cast. Column by column, it would take longer than a model."""
        if (labels := self._number_labels) is None:
            return None
        if isinstance(table, pd.DataFrame) and table.columns.tolist() == labels:
            table = table.to_numpy()
        if (
            type(table) is not np.ndarray
            or table.dtype.kind not in "fiub"
            or table.shape[1:] != (len(labels),)
        ):
            return None
        return table.astype(np.float64, order="C")

    def _encode_frame(self, table: Table) -> Tensor:
        if (numbers := self._plain_numbers(table)) is not None:
            return torch.from_numpy(numbers)
        columns, layout = self.columns, self.layout
        if isinstance(layout, FrameLayout):
            frame = layout.frame_of(table)
        else:
            frame = as_row(table) if isinstance(table, pd.Series) else as_frame(table)
        if frame is not table and (numbers := self._plain_numbers(frame)) is not None:
            return torch.from_numpy(numbers)
        given = {str(label): cells for label, cells in frame.items()}
        for column in columns:
            source = source_of(column.name)[0] if column.is_date_part else None
            if source in given and column.name not in given:
                dates = self.features[self.names.index(source)]
                given[column.name] = self._date_part(column.name, dates.encode(given[source]))
        absent = [column.name for column in columns if column.name not in given]
        had_names = isinstance(layout, FrameLayout) and layout.has_names
        has_names = is_named(table) or container_of(table) in RECORDS
        matched: list[pd.Series[Any]] = list(given.values())
        if has_names and not absent:
            matched = [given[column.name] for column in columns]
        elif has_names and (had_names or len(absent) < len(columns)):
            raise InputError(f"The table lacks these columns: {listing(map(repr, absent))}.")
        matched = [matched[j] for j in self._read_positions(len(matched))]
        codes = np.empty((len(frame), len(columns)))
        for j, (column, cells) in enumerate(zip(columns, matched, strict=True)):
            codes[:, j] = column.encode(cells)
        return torch.from_numpy(codes)

    def _read_positions(self, width: int) -> Sequence[int]:
        """Where the columns are in a table of this width, which may also have unread ones."""
        if self.unread and width == len(self.columns) + len(self.unread):
            return sorted(set(range(width)) - {position for position, _ in self.unread})
        _require_width(width, len(self.columns))
        return range(width)

    def _date_part(self, name: str, numbers: NDArray[np.float64]) -> "pd.Series[Any]":
        """From the encoded column of times that it is a part of."""
        source, part = source_of(name)
        encoder = self.features[self.names.index(source)].datetime
        assert encoder is not None
        return date_part(encoder.times(numbers), part)

    def _encode_tensors(self, table: Table, parts: list[Tensor], traced: bool) -> Tensor:
        columns = self.columns
        if isinstance(table, Tensor | np.ndarray) and table.ndim < 2:
            require_two_axes(table.shape)
        is_alone = len(parts) == 1 and len(self.shape) > 1
        if isinstance(table, Mapping) and not is_alone:
            keys = self.layout.keys if isinstance(self.layout, TensorLayout) else None
            keys = keys or tuple(column.name for column in columns)
            if absent := [repr(key) for key in keys if key not in table]:
                raise InputError(f"The dict lacks these keys: {listing(absent)}.")
            parts = [table[key] for key in keys]
        self._require_shape(parts[0])
        cells = join_tensors(parts, traced)
        positions = self._read_positions(cells.shape[1])
        cells = cells[:, positions] if len(positions) < cells.shape[1] else cells
        self._require_scale(parts[0].dtype, cells)
        for j, column in enumerate(() if self.is_float_tensor else columns):
            if column.levels is not None:
                if column.level_numbers is None:
                    # A tensor cannot hold text, so it holds a text level's code.
                    column = replace(column, levels=tuple(range(len(column.levels))), unseen=None)
                integers = integer_column(parts, positions[j])
                values = (
                    cells[:, j] if integers is None or integers.dtype == torch.bool else integers
                )
                codes = column.encode(pd.Series(values.detach().cpu().numpy()))
                cells[:, j] = torch.from_numpy(codes).to(cells.device)
        return cells

    def _require_shape(self, given: Tensor) -> None:
        """Inputs with swapped axes have as many elements, and would be scrambled."""
        sizes = [[size for size in shape if size != 1] for shape in (given.shape[1:], self.shape)]
        if len(self.shape) > 1 and sizes[0] not in (sizes[1], [len(self.features)]):
            raise InputError(
                f"The inputs need the shape [n, {', '.join(map(str, self.shape))}], as in `data`, "
                f"not {list(given.shape)}. For one input, slice with `X[i : i + 1]`."
            )

    def _require_scale(self, dtype: torch.dtype, cells: Tensor) -> None:
        """Bytes for floats, or the reverse, are a mistake unless their values fit."""
        if self.value_range is None or dtype.is_floating_point != self.is_bytes:
            return
        cautions = scale_cautions(self.value_range, cells.detach().cpu().numpy())
        for row, caution in enumerate(cautions):
            if caution:
                given, usual = ("floats", "bytes") if self.is_bytes else ("integers", "floats")
                raise InputError(f"Image {row} holds {given}, and `data` {usual}. {caution}")

    def _refuse(self, wrong: Tensor, columns: Sequence[int], cause: str) -> None:
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            name = self.columns[columns[column]].name
            message = f"Column {name!r} {cause} in row {ROW}."
            if self.axes is not None:
                message = f"The {self.axes.noun} in row {ROW} {cause} at {name!r}."
            raise cell_error(message, row, name)


def infer_schema(
    data: Table,
    hints: Hints | None = None,
    known: Mapping[int, Sequence[Vocabulary]] | None = None,
    *,
    takes_integers: bool = False,
    unread: Sequence[tuple[int, Any]] = (),
) -> Schema:
    """The schema of a table, as a model reads it.

    Args:
        known: By position, what the model's encoders know of the columns that they read.
        takes_integers: The model may compute with integers, so those above 2^53 become levels.
        unread: The model's further columns, as in `Schema`, which `data` leaves out.
    """
    found = inferred(data, hints, known, takes_integers, unread)
    return Schema(**found._asdict(), unread=tuple(unread))


def opened(schema: Schema, closed: Sequence[int] = ()) -> Schema:
    """For a model that is asked about infinities, and unseen levels but in the `closed` columns."""
    if schema.is_float_tensor:
        return schema
    refusing = {schema.columns[j].name for j in closed}
    groups = set(schema.names) - {column.name for column in schema.columns}
    positions = []
    for j, feature in enumerate(schema.features):
        if feature.levels is None or feature.name in refusing or feature.name in groups:
            continue
        is_flag = any(isinstance(level, bool) for level in feature.levels)
        if not is_flag and (not feature.seen_only or holds_large_ids(feature)):
            positions.append(j)
    infinite = set(schema.infinite_columns or ())
    return replace(with_unseen(schema, positions), infinite_columns=infinite)


def with_unseen(schema: Schema, positions: Sequence[int]) -> Schema:
    """The same schema, in which just these categories take unseen levels, and have met none."""
    chosen = set(positions)
    features = (
        replace(feature, unseen={} if j in chosen else None)
        # An image has too many features to copy each.
        if j in chosen or feature.unseen is not None
        else feature
        for j, feature in enumerate(schema.features)
    )
    return replace(schema, features=tuple(features))


@contextmanager
def forgetting(schema: Schema) -> Iterator[None]:
    """Unseen levels that are met inside are forgotten, so a long job's memory does not grow."""
    before = [
        (feature.unseen, len(feature.unseen))
        for feature in schema.features
        if feature.unseen is not None
    ]
    try:
        yield
    finally:
        for unseen, count in before:
            while len(unseen) > count:
                unseen.popitem()


def coded(schema: Schema) -> Schema:
    """That of a float array of `schema`'s encoded rows, for a model trained on codes."""
    features = tuple(
        Feature(
            feature.name,
            None if feature.levels is None else tuple(range(len(feature.levels))),
            feature.whole,
        )
        for feature in schema.features
    )
    floats, width = np.dtype(np.float64), len(features)
    return Schema(
        features, FrameLayout(tuple(schema.names), (floats,) * width, (np.nan,) * width, floats)
    )


def _require_width(width: int, expected: int) -> None:
    if width != expected:
        raise InputError(f"The table has {width} columns, but the model has {expected}.")


def cautions_of(schema: Schema, rows: Tensor) -> list[str]:
    """For each encoded row, why its result may not be trusted. Empty for an ordinary row."""
    cells = rows.detach().cpu().numpy()
    sentences: list[list[str]] = [[] for _ in cells]
    if schema.value_range is not None:
        sentences = [[caution] for caution in scale_cautions(schema.value_range, cells)]
    is_blank = np.isnan(cells)
    for j, feature in enumerate(() if schema.is_float_tensor else schema.features):
        if feature.levels is None:
            continue
        for i in np.flatnonzero(feature.is_unknown(cells[:, j])):
            level = feature.decode(cells[i, j])
            is_blank[i, j] = isinstance(level, str) and not level.strip()
            shown = repr(level[:_SHOWN_CHARACTERS] if isinstance(level, str) else level)
            sentences[i].append(
                f"Column {feature.name!r} has the value {shown}, which is unknown to the model."
            )
    return [
        _EMPTY_ROW if is_empty else " ".join(row)
        for row, is_empty in zip(sentences, is_blank.all(1), strict=True)
    ]
