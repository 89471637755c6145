"""Polars, Arrow and nullable frames as the plain pandas frames that estimators are nearly always fitted on.

An imputer that looks for NaN would pass over their nulls, and several steps refuse them outright.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from xai_torch.data.frames import as_frame, plain_column
from xai_torch.data.layouts import Table
from xai_torch.models.boosters import library_of


def for_estimator(estimator: Any, data: Table) -> Table:
    """A frame as it is if that is plain already, or if the estimator may depend on its own kind."""
    if isinstance(data, pd.DataFrame | pd.Series) and not any(
        map(_is_nullable, as_frame(data).dtypes)
    ):
        return data
    if any(map(_may_need_original, _parts(estimator))):
        return data
    columns = {
        name: c if c.dtype == "category" else plain_column(c) for name, c in as_frame(data).items()
    }
    return pd.DataFrame(columns, copy=False)


def _is_nullable(dtype: Any) -> bool:
    return getattr(dtype, "na_value", None) is pd.NA


def _parts(estimator: Any) -> Iterator[Any]:
    yield estimator
    waiting = list(getattr(estimator, "__dict__", {}).values())
    while waiting:
        if isinstance(member := waiting.pop(), list | tuple):
            waiting += member
        elif hasattr(member, "fit") or hasattr(member, "predict_proba"):
            yield from _parts(member)


def _may_need_original(part: Any) -> bool:
    """Whether it runs the user's code, or has learnt another spelling of a gap."""
    is_users = not (library_of(part) or type(part).__module__.startswith("sklearn.")) or getattr(
        part, "func", None
    )
    marks = [
        getattr(part, "missing_values", 0),
        *(level for own in getattr(part, "categories_", ()) for level in own),
    ]
    return bool(is_users) or any(mark is None or mark is pd.NA for mark in marks)
