"""A schema as JSON's plain types, for bundles and the NIM's checkpoints.

Each key is written out here, and never changes: saved files hold it.
"""

import datetime
import decimal
import fractions
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from narwhals.dtypes import DType

from xai_torch.data.cells import Cell
from xai_torch.data.containers import COLUMNS, DICTS, RECORDS
from xai_torch.data.datetimes import DatetimeEncoder
from xai_torch.data.features import Feature
from xai_torch.data.frames import FrameLayout
from xai_torch.data.layouts import TensorLayout
from xai_torch.data.matrices import FORMATS, FRAME, Matrix
from xai_torch.data.one_hot import OneHot
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError

Record = Mapping[str, Any]

# In this order, as a Timestamp is a datetime, and that is a date.
_SPELLED: dict[str, tuple[Any, Any]] = {
    "time": (datetime.datetime, pd.Timestamp),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time of day": (datetime.time, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, pd.Timedelta),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "fraction": (fractions.Fraction, fractions.Fraction),
}
_COMPOUND: dict[str, Any] = {
    "tuple": lambda *items: items,
    "dict": lambda *pairs: dict(pairs),
    "cell": Cell.of,
    "interval": pd.Interval,
    "period": pd.Period,
    "float": float,
    "bytes": bytes.fromhex,
}
# The arguments of narwhals' dtypes, in their order.
_NATIVE = ("categories", "time_unit", "time_zone", "precision", "scale")
# A file must not name any other format, class or container.
_CELL_TYPE = re.compile(r"decimal|fraction|integer|%r|%\.\d{1,3}f")
_MATRIX = re.compile(f"({'|'.join(FORMATS)})_(array|matrix)|{FRAME}|{DICTS}")


def schema_record(schema: Schema) -> Record:
    """All that `encode` and `decode` need."""
    one_hot = schema.one_hot and {
        "columns": [_feature_record(column) for column in schema.one_hot.columns],
        "feature_of": list(schema.one_hot.feature_of),
        "code_of": list(schema.one_hot.code_of),
    }
    features = [_feature_record(feature) for feature in schema.features]
    layout = _layout_record(schema.layout)
    record: dict[str, Any] = {"features": features, "layout": layout, "one_hot": one_hot}
    if len(schema.shape) > 1 and schema.names == _element_names(schema.layout):
        # By position, so that a bundle can hold a run of them as one entry.
        record["features"] = [one | {"name": f"x{j}"} for j, one in enumerate(features)]
        record["named_by_axes"] = True
    if schema.infinite_columns is not None:
        record["infinite_columns"] = sorted(schema.infinite_columns)
    optional = {
        "unread": schema.unread,
        "exact_columns": schema.exact_columns,
        "value_range": schema.value_range,
        "token_steps": schema.token_steps,
    }
    return record | {key: value_record(value) for key, value in optional.items() if value}


def schema_from(record: Record) -> Schema:
    one_hot = record["one_hot"]
    if one_hot is not None:
        columns = tuple(map(_feature_from, one_hot["columns"]))
        one_hot = OneHot(columns, tuple(one_hot["feature_of"]), tuple(one_hot["code_of"]))
    features, layout = record["features"], _layout_from(record["layout"])
    if record.get("named_by_axes"):
        pairs = zip(features, _element_names(layout), strict=True)
        features = [feature | {"name": name} for feature, name in pairs]
    return Schema(
        tuple(map(_feature_from, features)),
        layout,
        one_hot,
        unread=value_from(record.get("unread", ())),
        exact_columns=value_from(record.get("exact_columns", ())),
        value_range=value_from(record.get("value_range")),
        token_steps=record.get("token_steps", 0),
        infinite_columns=set(record["infinite_columns"]) if "infinite_columns" in record else None,
    )


def _element_names(layout: FrameLayout | TensorLayout) -> list[str]:
    return [name for name, _ in layout.columns()] if isinstance(layout, TensorLayout) else []


def value_record(value: Any) -> Any:
    """A level, a label or an option. What JSON lacks becomes a list that begins with its kind."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value
    if isinstance(value, float) and not math.isfinite(value):
        return ["float", str(value)]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping | pd.Series):
        return ["dict", *map(value_record, value.items())]
    if isinstance(value, Cell):
        return ["cell", value.kind, *map(value_record, value)]
    if isinstance(value, tuple | list | range):
        return ["tuple", *map(value_record, value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, pd.Interval):
        return ["interval", value_record(value.left), value_record(value.right), value.closed]
    if isinstance(value, pd.Period):
        return ["period", str(value), value.freqstr]
    for kind, (python_type, _) in _SPELLED.items():
        if isinstance(value, python_type):
            return [kind, str(value)]
    raise InputError(
        f"{value!r} cannot be saved, as it is a {type(value).__name__}. Turn such levels into text."
    )


def value_from(record: Any) -> Any:
    if not isinstance(record, list):
        return record
    kind, *parts = record
    return (_COMPOUND.get(kind) or _SPELLED[kind][1])(*map(value_from, parts))


def _feature_record(feature: Feature) -> dict[str, Any]:
    encoder = feature.datetime
    times = encoder and {
        "in_days": encoder.in_days,
        "zone": encoder.zone and str(encoder.zone),
        "is_duration": encoder.is_duration,
        **_if_set(period=encoder.period),
    }
    return {
        "name": feature.name,
        "levels": None if feature.levels is None else list(map(value_record, feature.levels)),
        "whole": feature.whole,
        "float32": feature.float32,
        "seen_only": feature.seen_only,
        "is_date_part": feature.is_date_part,
        "unknown_levels": value_record(feature.unknown_levels),
        "common_levels": value_record(feature.common_levels),
        "takes_unseen": feature.unseen is not None,
        "clock": times,
        **({"level_hashes": list(feature.hashes)} if feature.hashes else {}),
        **_if_set(cell_type=feature.cell_type, is_free=feature.is_free),
    }


def _if_set(**values: Any) -> dict[str, Any]:
    return {key: value_record(value) for key, value in values.items() if value}


def _feature_from(record: Record) -> Feature:
    times = record["clock"]
    if times is not None:
        zone = pd.Timestamp(0, tz=times["zone"]).tzinfo
        times = DatetimeEncoder(times["in_days"], zone, times["is_duration"], times.get("period"))
    cell_type = record.get("cell_type")
    if cell_type is not None and not _CELL_TYPE.fullmatch(cell_type):
        raise ValueError(f"{cell_type} is no type of cell")
    return Feature(
        name=record["name"],
        levels=None if record["levels"] is None else tuple(map(value_from, record["levels"])),
        whole=record["whole"],
        float32=record["float32"],
        seen_only=record["seen_only"],
        is_date_part=record.get("is_date_part", False),
        unknown_levels=value_from(record.get("unknown_levels", ())),
        common_levels=value_from(record.get("common_levels")),
        unseen={} if record["takes_unseen"] else None,
        datetime=times,
        hashes=tuple(record.get("level_hashes", ())),
        cell_type=cell_type,
        is_free=record.get("is_free", False),
    )


def _layout_record(layout: FrameLayout | TensorLayout) -> Record:
    if isinstance(layout, TensorLayout):
        return {
            "shapes": list(map(list, layout.shapes)),
            "dtypes": [str(dtype).removeprefix("torch.") for dtype in layout.dtypes],
            "keys": value_record(layout.keys),
            "single": layout.single,
            **({"is_array": True} if layout.is_array else {}),
            **({"axis_names": value_record(layout.axis_names)} if layout.axis_names else {}),
            **({} if layout.time_axis is None else {"time_axis": layout.time_axis}),
        }
    dtype, matrix = layout.array_dtype, layout.matrix
    fields = [] if dtype is None else [(name, str(dtype[name])) for name in dtype.names or ()]
    return {
        "labels": value_record(layout.labels),
        "dtypes": list(map(_dtype_record, layout.dtypes)),
        "gap_is_none": [missing is None for missing in layout.missing],
        "array_dtype": None if dtype is None or dtype.names else str(dtype),
        "backend": layout.backend and str(layout.backend),
        "native_dtypes": list(map(_native_record, layout.native_dtypes)),
        **({"bag": _bag_record(matrix)} if matrix and layout.is_bag else {}),
        **_if_set(
            fields=fields,
            level_names=layout.level_names,
            container=layout.container,
            nullable_keys=layout.nullable_keys,
            ignores_other_keys=layout.ignores_other_keys,
            matrix=matrix
            and not layout.is_bag
            and (matrix.kind, str(matrix.dtypes[0]), matrix.labels is not None),
            holds_collections=layout.holds_collections,
            index_names=layout.index_names,
            has_words=matrix and matrix.has_words,
            absent_is_missing=layout.absent_is_missing,
        ),
    }


def _bag_record(matrix: Matrix) -> Record:
    return {
        "kind": matrix.kind,
        "width": matrix.width,
        "dtypes": list(map(_dtype_record, matrix.dtypes)),
        "labels": value_record(matrix.labels),
    }


def _bag_from(record: Record) -> Matrix:
    dtypes = tuple(map(_dtype_from, record["dtypes"]))
    return Matrix(record["kind"], record["width"], dtypes, value_from(record["labels"]))


def _layout_from(record: Record) -> FrameLayout | TensorLayout:
    if "shapes" in record:
        shapes = tuple(map(tuple, record["shapes"]))
        dtypes = tuple(getattr(torch, name) for name in record["dtypes"])
        keys, names = value_from(record["keys"]), value_from(record.get("axis_names", ()))
        is_array, time = record.get("is_array", False), record.get("time_axis")
        return TensorLayout(shapes, dtypes, keys, record["single"], is_array, names, time)
    backend, container = record.get("backend"), record.get("container")
    if container not in (None, *COLUMNS, *RECORDS):
        raise ValueError(f"{container} is no container")
    labels, matrix = value_from(record["labels"]), value_from(record.get("matrix"))
    if matrix is not None:
        kind, dtype, has_labels = matrix
        matrix = Matrix(kind, len(labels), (np.dtype(dtype),), labels if has_labels else None)
        matrix = replace(matrix, has_words=record.get("has_words", False))
    if "bag" in record:
        matrix = _bag_from(record["bag"])
    if matrix is not None and not _MATRIX.fullmatch(matrix.kind):
        raise ValueError(f"{matrix.kind} is no sparse matrix")
    array_dtype = list(value_from(record.get("fields", ()))) or record["array_dtype"]
    return FrameLayout(
        labels,
        tuple(map(_dtype_from, record["dtypes"])),
        tuple(None if is_none else np.nan for is_none in record["gap_is_none"]),
        array_dtype and np.dtype(array_dtype),
        backend and nw.Implementation(backend),
        tuple(map(_native_from, record.get("native_dtypes", ()))),
        value_from(record.get("level_names", ())),
        container,
        value_from(record.get("nullable_keys", ())),
        record.get("ignores_other_keys", False),
        matrix,
        record.get("absent_is_missing", False),
        record.get("holds_collections", False),
        value_from(record.get("index_names", ())),
    )


def _dtype_record(dtype: Any) -> Any:
    if isinstance(dtype, pd.SparseDtype):
        return {"sparse": str(dtype.subtype), "fill": value_record(dtype.fill_value)}
    if isinstance(dtype, pd.ArrowDtype):
        import pyarrow as pa

        # pandas cannot read most of these dtypes' names.
        return {"arrow": pa.schema([("", dtype.pyarrow_dtype)]).serialize().hex().decode()}
    if dtype == "category":
        return [value_record(tuple(dtype.categories)), dtype.ordered]
    return str(dtype)


def _dtype_from(record: Any) -> Any:
    if isinstance(record, str):
        return pd.api.types.pandas_dtype(record)
    if isinstance(record, Mapping) and "arrow" in record:
        import pyarrow as pa

        stored = pa.py_buffer(bytes.fromhex(record["arrow"]))
        return pd.ArrowDtype(pa.ipc.read_schema(stored).field(0).type)
    if isinstance(record, Mapping):
        return pd.SparseDtype(record["sparse"], value_from(record["fill"]))
    return pd.CategoricalDtype(list(value_from(record[0])), record[1])


def _native_record(dtype: Any) -> list[Any]:
    arguments = [getattr(dtype, name) for name in _NATIVE if hasattr(dtype, name)]
    return [type(dtype).__name__, *map(value_record, arguments)]


def _native_from(record: list[Any]) -> Any:
    kind = getattr(nw, record[0])
    # A file must not name any other callable.
    if not (isinstance(kind, type) and issubclass(kind, DType)):
        raise ValueError(f"{record[0]} is no dtype")
    return kind(*map(value_from, record[1:]))
