"""A model of a wide sparse table, as a model of one row's own entries.

An absent player is an entry that is taken out, so the other columns never change. Each row is
explained in a narrow table of its own, and the results are then joined over the columns that any
of the rows has. A table that has words keeps all its columns in them, and has the row without
entries as its baseline. So whatever cannot be done on entries is done on the whole table.
"""

import copy
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import fields, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.features import MAX_FEATURES, Feature
from xai_torch.data.frames import FrameLayout
from xai_torch.data.infinities import infinity_coded, infinity_decoded
from xai_torch.data.layouts import Encoded
from xai_torch.data.matrices import entries_of, is_entry
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.errors import ROW, InputError, cell_error
from xai_torch.models.bag_cores import core_on_entries
from xai_torch.models.bag_trees import BagTrees
from xai_torch.models.box import BlackBox, CallingCore
from xai_torch.progress import progress_bar

NOTE = (
    "The players are each row's own entries, and the baseline is the row with all of them taken "
    "out. No entry is ever added, so a column in which a row has none gets nothing."
)
_CALLS = ("explain", "interactions", "contrast")
_LIMITS = ("rules", "fixed", "increase", "decrease")
_AMONG = "the ways to take some of the row's entries out"
# Numbers in one tensor of a joined result.
_MOST_CELLS = 2**26
# The options that would say otherwise what a player is, or what an absent one becomes.
_USUAL_OPTIONS = {
    "players": (None,),
    "value": ("marginal",),
    "distribution": (None,),
    "baseline": (None, 0),
    "costs": (None,),
    "method": ("local",),
    "groups": (None,),
    "difficulty": (None, "auto"),
}
# The fields of results that hold cells, and those that hold a number for each player.
_CELLS = {"rows", "witnesses", "_witnesses"}
_BY_PLAYER = {"values", "raw_values", "stderr", "mask"}
_BY_PLAYER |= {"feature_weights", "feature_intervals", "uncalibrated_weights"}


class OneRow(NamedTuple):
    """A row of a bag in the table of its own entries.

    Attributes:
        row, empty: `[1, entries]` with all of them, and with none.
    """

    box: BlackBox
    row: Tensor
    empty: Tensor

    @property
    def ends(self) -> Encoded:
        """Both rows, as an explainer's `data`."""
        return Encoded(torch.cat([self.empty, self.row]))

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a bag's explainer, for this row's."""
        return {**given, "baseline": Encoded(self.empty), "progress": False}


def entries_baseline(box: BlackBox, baseline: Any, *others: Any) -> Encoded | None:
    """The row without entries, if an explainer of a table that has words is to start from it.

    Args:
        baseline, others: Its options that would ask for the whole table, unless they are None.
    """
    if not box.schema.has_words or any(one is not None for one in others):
        return None
    absent = _layout_of(box.schema).absent
    if isinstance(baseline, Encoded):
        baseline = baseline.rows.cpu().numpy()
    elif not isinstance(baseline, Real | None):
        return None
    if baseline is not None and is_entry(np.asarray(baseline), absent).any():
        return None
    shape = 1, len(box.schema.features)
    return Encoded(torch.full(shape, absent, dtype=torch.float64, device=box.device))


def takes_entries(explainer: Any, method: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a call on a table that has words needs no more than each row's own entries."""
    others = *_LIMITS, "costs", "differentiable"
    is_usual = all(_is_unset(arguments.get(name)) for name in others)
    return explainer._by_entries and method in _CALLS and is_usual


def _is_unset(argument: Any) -> bool:
    return not (len(argument) if isinstance(argument, Sized) else argument)


def by_entries(
    method: Callable[..., Any], explainer: Any, rows: Tensor, arguments: Sequence[dict[str, Any]]
) -> Any:
    """Join a method's results on each row's own entries. Each row has its own `arguments`."""
    box = explainer._box
    _require_usual(box.schema, explainer, method.__name__, explainer._options | arguments[0])
    entries = [_entries(box.schema, row) for row in rows.cpu().numpy()]
    schemas: list[Any] = [None] * len(rows)
    parts: list[Any] = [None] * len(rows)
    with progress_bar("Explaining rows", len(rows), explainer._progress) as bar:
        # Rows with as many entries follow each other, so that they can share a plan.
        for i in sorted(range(len(rows)), key=lambda i: len(entries[i][0])):
            one = _one_row(box, *entries[i], i)
            narrow = arguments[i] | {"rows": Encoded(one.row)}
            parts[i], schemas[i] = method(explainer._on_entries(one), **narrow), one.box.schema
            bar.update(1)
    result = joined(box.schema, schemas, parts)
    return explainer._as_own(result) if hasattr(result, "_origin") else result


def _require_usual(schema: Schema, explainer: Any, method: str, options: Mapping[str, Any]) -> None:
    """Refuse what cannot be done on a row's own entries."""
    if not hasattr(explainer, "_on_entries"):
        schema.require_no_bag(type(explainer).__name__)
    if method not in _CALLS:
        schema.require_no_bag(f"`{method}`")
    for name in _LIMITS:
        if not _is_unset(options.get(name)):
            schema.require_no_bag(f"`{name}`")
    for name, usual in _USUAL_OPTIONS.items():
        given = options.get(name, usual[0])
        if not (isinstance(given, str | int | float | None) and given in usual):
            schema.require_no_bag(f"`{name}`")


def with_schema(box: BlackBox, schema: Schema) -> BlackBox:
    """A model that is called as it is, on rows of another schema for the same kind of table."""
    core: Any = copy.copy(box.core)
    core.schema = schema
    return BlackBox(schema, core, box.outputs, box.name, box.device, box.verified, box.notes)


def _entries(schema: Schema, row: NDArray[np.float64]) -> tuple[list[int], NDArray[np.float64]]:
    """The columns and the values of an encoded row's entries."""
    columns, values = np.arange(len(row)), row
    if schema.is_bag:
        entries = entries_of(schema.features[0].decode(row[0]))
        columns, values = entries["column"], entries["value"]
    is_kept = is_entry(values, _layout_of(schema).absent)
    return columns[is_kept].tolist(), infinity_decoded(values[is_kept])


def _one_row(box: BlackBox, columns: list[int], values: NDArray[np.float64], number: int) -> OneRow:
    """The row with these entries, which messages call row `number`."""
    layout = _layout_of(box.schema)
    if len(columns) > MAX_FEATURES:
        raise cell_error(
            f"Row {ROW} has {len(columns):,} entries, and the limit is {MAX_FEATURES:,}. Explain a "
            "shorter row.",
            number,
        )
    # A game needs a player, even if that can change nothing.
    columns, values = (columns, values) if columns else ([0], np.array([layout.absent]))
    row = torch.from_numpy(infinity_coded(values)[None]).to(box.device)
    schema = on_columns(box.schema, columns, np.isinf(values).any())
    narrow = with_schema(box, schema)
    if isinstance(trees := getattr(box.core, "bag_trees", None), BagTrees):
        narrow.core = trees.on_entries(columns, layout.absent).to(box.device)
    elif not (box.schema.is_bag or (isinstance(box.core, CallingCore) and box.on_host)):
        width = len(box.schema.features)
        narrow.core = core_on_entries(box.full_core, width, columns, layout.absent, row)
    return OneRow(narrow, row, torch.full_like(row, layout.absent))


def joined(bag: Schema, schemas: Sequence[Schema], parts: Sequence[Any]) -> Any:
    """The results of single rows as one, whose players are the columns that any of them has.

    Args:
        schemas: Those of the rows' own tables.
    """
    columns = [_columns_of(schema) for schema in schemas]
    every = np.unique(np.concatenate(columns))
    has_infinity = any(schema.infinite_columns for schema in schemas)
    # Interactions grow with the square of the width.
    cells = len(parts) * len(bag.features) ** 2
    if not (bag.is_bag or (hasattr(parts[0], "attribution") and cells > _MOST_CELLS)):
        every = np.arange(len(bag.features))
    schema = on_columns(bag, every.tolist(), has_infinity)
    if not bag.is_bag:
        schema = replace(schema, features=tuple(bag.features[j] for j in every))
    places = [np.searchsorted(every, some) for some in columns]
    result = _joined(schema, parts, places)
    # The data of a row's own table is that row, with its entries and without.
    notes = [note for note in result.notes if "data's range" not in note]
    among = {"among": _AMONG} if hasattr(result, "among") else {}
    return replace(result, notes=(NOTE, *notes), **among)


def _joined(schema: Schema, parts: Sequence[Any], places: Sequence[NDArray[np.intp]]) -> Any:
    # The longest row's notes and estimator stand for all, as the others' are at least as exact.
    longest = parts[int(np.argmax(list(map(len, places))))]
    changes: dict[str, Any] = {"schema": schema, "players": schema.partition}
    for name in {field.name for field in fields(longest)} - changes.keys():
        values = [getattr(part, name) for part in parts]
        if isinstance(values[0], Tensor):
            is_wide = name in _CELLS | _BY_PLAYER
            changes[name] = _spread(name, values, places, schema) if is_wide else torch.cat(values)
        elif isinstance(values[0], np.ndarray):
            changes[name] = np.concatenate(values)
        elif hasattr(values[0], "players"):
            changes[name] = _joined(schema, values, places)
        elif name == "status":
            changes[name] = ["ok"] * len(schema.features)
        elif name == "exact":
            changes[name] = all(values)
        elif name in ("quantity", "tolerance") and len(set(values)) > 1:
            raise InputError(
                f"These targets differ in their {name}, so one result cannot hold them. Explain "
                "each target's rows in a call of their own."
            )
    return replace(longest, **changes)


def _spread(
    name: str, parts: Sequence[Tensor], places: Sequence[NDArray[np.intp]], schema: Schema
) -> Tensor:
    """Each row's numbers at its own columns, with no entry or no credit at the others."""
    first = parts[0]
    # Cells have their columns last, and interactions have players on both axes.
    axes = [first.ndim - 1] if name in _CELLS else [1]
    axes = [1, 2] if first.ndim == 3 and name in ("values", "stderr") else axes
    shape = [len(schema.features) if axis in axes else n for axis, n in enumerate(first.shape)]
    shape[0] = len(parts)
    if np.prod(shape) > _MOST_CELLS and _layout_of(schema).matrix.width > MAX_FEATURES:  # type: ignore[union-attr]
        raise InputError(
            f"These {len(parts):,} rows have entries in {len(schema.features):,} columns, which is "
            "too many for one result. Explain fewer rows at a time."
        )
    whole = first.new_full(shape, _layout_of(schema).absent if name in _CELLS else 0)
    for i, (part, some) in enumerate(zip(parts, places, strict=True)):
        at = to_device(some, first)
        index: Any = (at[:, None], at) if len(axes) == 2 else (*[slice(None)] * (axes[0] - 1), at)
        whole[(i, *index)] = part[0]
    return whole


def on_columns(bag: Schema, columns: list[int], has_infinity: Any) -> Schema:
    """The schema of the table that has entries in these columns alone."""
    layout = _layout_of(bag)
    assert layout.matrix is not None
    dtype = getattr(layout.matrix.dtypes[0], "subtype", layout.matrix.dtypes[0])
    names = tuple(map(layout.matrix.name_of, columns))
    # An entry stays or goes, and takes no value in between.
    is_whole, is_float32 = dtype.kind != "f", dtype == np.float32
    features = (Feature(name, None, is_whole, is_float32, seen_only=True) for name in names)
    narrow = replace(
        layout,
        labels=names,
        dtypes=(np.dtype(np.float64),) * len(names),
        missing=(np.nan,) * len(names),
        matrix=replace(layout.matrix, columns=tuple(columns), has_words=False),
    )
    infinite = set(range(len(names)) if has_infinity else ())
    return Schema(tuple(features), narrow, infinite_columns=infinite)


def _layout_of(schema: Schema) -> FrameLayout:
    assert isinstance(schema.layout, FrameLayout)
    return schema.layout


def _columns_of(schema: Schema) -> tuple[int, ...]:
    matrix = _layout_of(schema).matrix
    assert matrix is not None and matrix.columns is not None
    return matrix.columns
