"""A schema as JSON's plain types, so that a saved file holds no class of this package."""

import datetime
import decimal
import math
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from narwhals.dtypes import DType

from xai_torch.data.clocks import Clock
from xai_torch.data.features import Feature
from xai_torch.data.frames import FrameLayout
from xai_torch.data.layouts import TensorLayout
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
}
_OPTIONAL = ("unread", "exact_columns")
# The arguments of narwhals' dtypes, in their order.
_NATIVE = ("categories", "time_unit", "time_zone", "precision", "scale")


def schema_record(schema: Schema) -> Record:
    """All that `encode` and `decode` need."""
    one_hot = schema.one_hot and {
        "columns": [_feature_record(column) for column in schema.one_hot.columns],
        "feature_of": list(schema.one_hot.feature_of),
        "code_of": list(schema.one_hot.code_of),
    }
    features = [_feature_record(feature) for feature in schema.features]
    record = {"features": features, "layout": _layout_record(schema.layout), "one_hot": one_hot}
    return record | {
        name: value_record(getattr(schema, name)) for name in _OPTIONAL if getattr(schema, name)
    }


def schema_from(record: Record) -> Schema:
    if (one_hot := record["one_hot"]) is not None:
        columns = tuple(map(_feature_from, one_hot["columns"]))
        one_hot = OneHot(columns, tuple(one_hot["feature_of"]), tuple(one_hot["code_of"]))
    optional = {name: value_from(record[name]) for name in _OPTIONAL if name in record}
    return Schema(
        tuple(map(_feature_from, record["features"])),
        _layout_from(record["layout"]),
        one_hot,
        **optional,
    )


def value_record(value: Any) -> Any:
    """A level, a label or an option. Whatever JSON lacks becomes a list that begins with its kind."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value
    if isinstance(value, float) and not math.isfinite(value):
        return ["float", str(value)]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping | pd.Series):
        return ["dict", *map(value_record, value.items())]
    if isinstance(value, tuple | list | range):
        return ["tuple", *map(value_record, value)]
    if isinstance(value, pd.Interval):
        return ["interval", value_record(value.left), value_record(value.right), value.closed]
    if isinstance(value, pd.Period):
        return ["period", str(value), value.freqstr]
    for kind, (own_type, _) in _SPELLED.items():
        if isinstance(value, own_type):
            return [kind, str(value)]
    raise InputError(
        f"{value!r} cannot be saved, as it is a {type(value).__name__}. Turn such levels into text."
    )


def value_from(record: Any) -> Any:
    if not isinstance(record, list):
        return record
    kind, parts = record[0], [value_from(part) for part in record[1:]]
    makers: dict[str, Any] = {
        "tuple": lambda *items: items,
        "interval": pd.Interval,
        "period": pd.Period,
    }
    makers |= {"dict": lambda *pairs: dict(pairs), "float": float}
    return (makers.get(kind) or _SPELLED[kind][1])(*parts)


def _feature_record(feature: Feature) -> Record:
    clock = feature.clock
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
        "clock": clock
        and {
            "in_days": clock.in_days,
            "zone": clock.zone and str(clock.zone),
            "is_duration": clock.is_duration,
        },
    }


def _feature_from(record: Record) -> Feature:
    if (clock := record["clock"]) is not None:
        clock = Clock(
            clock["in_days"], pd.Timestamp(0, tz=clock["zone"]).tzinfo, clock["is_duration"]
        )
    levels = None if record["levels"] is None else tuple(map(value_from, record["levels"]))
    flags = {
        name: record[name]
        for name in ("whole", "float32", "seen_only", "is_date_part")
        if name in record
    }
    flags |= {
        name: value_from(record[name])
        for name in ("unknown_levels", "common_levels")
        if name in record
    }
    return Feature(
        record["name"], levels, clock=clock, unseen={} if record["takes_unseen"] else None, **flags
    )


def _layout_record(layout: FrameLayout | TensorLayout) -> Record:
    if isinstance(layout, TensorLayout):
        return {
            "shapes": list(map(list, layout.shapes)),
            "dtypes": [str(dtype).removeprefix("torch.") for dtype in layout.dtypes],
            "keys": value_record(layout.keys),
            "single": layout.single,
        }
    return {
        "labels": value_record(layout.labels),
        "dtypes": [
            [value_record(tuple(dtype.categories)), dtype.ordered]
            if dtype == "category"
            else str(dtype)
            for dtype in layout.dtypes
        ],
        "gap_is_none": [gap is None for gap in layout.gaps],
        "array_dtype": None if layout.array_dtype is None else str(layout.array_dtype),
        "backend": layout.backend and str(layout.backend),
        "native_dtypes": [
            [
                type(dtype).__name__,
                *(value_record(getattr(dtype, name)) for name in _NATIVE if hasattr(dtype, name)),
            ]
            for dtype in layout.native_dtypes
        ],
    }


def _layout_from(record: Record) -> FrameLayout | TensorLayout:
    if "shapes" in record:
        shapes, dtypes = (
            tuple(map(tuple, record["shapes"])),
            tuple(getattr(torch, name) for name in record["dtypes"]),
        )
        return TensorLayout(shapes, dtypes, value_from(record["keys"]), record["single"])
    dtypes = tuple(
        pd.api.types.pandas_dtype(dtype)
        if isinstance(dtype, str)
        else pd.CategoricalDtype(list(value_from(dtype[0])), dtype[1])
        for dtype in record["dtypes"]
    )
    gaps = tuple(None if is_none else np.nan for is_none in record["gap_is_none"])
    native = tuple(_native_dtype(*own) for own in record.get("native_dtypes", ()))
    array_dtype, backend = (
        record["array_dtype"] and np.dtype(record["array_dtype"]),
        record.get("backend"),
    )
    return FrameLayout(
        value_from(record["labels"]),
        dtypes,
        gaps,
        array_dtype,
        backend and nw.Implementation(backend),
        native,
    )


def _native_dtype(name: str, *arguments: Any) -> Any:
    kinds = {
        own.__name__: own
        for own in vars(nw).values()
        if isinstance(own, type) and issubclass(own, DType)
    }
    return kinds[name](*map(value_from, arguments))
