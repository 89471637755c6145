"""A table's columns, matched to those that an estimator was fitted on."""

from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer

from xai_torch.errors import InputError, listing
from xai_torch.models import boosters
from xai_torch.models.host import as_fitted, parts_of, tensor_array
from xai_torch.models.plain_frames import for_estimator
from xai_torch.tables.features import MAX_LEVELS
from xai_torch.tables.frames import as_frame, is_named
from xai_torch.tables.layouts import Table, tensor_parts

_SAMPLE_ROWS = 8


@dataclass(frozen=True)
class Matched:
    """`data` holds the estimator's columns in its order.

    Attributes:
        columns: All of the estimator's columns, if `data` leaves out some that it never reads, or their padding.
    """

    data: Table
    columns: list[Any] | None = None
    notes: tuple[str, ...] = ()

    def sample(self) -> tuple[Any, list[int]]:
        """A few rows as the estimator takes them, and the position in `data` of each of their columns, or -1."""
        if (parts := tensor_parts(self.data)) is not None:
            rows = tensor_array([part[:_SAMPLE_ROWS] for part in parts])
        elif isinstance(self.data, pd.DataFrame | pd.Series | list):
            rows = as_frame(self.data).iloc[:_SAMPLE_ROWS]
        else:
            rows = self.data[:_SAMPLE_ROWS]
        if self.columns is None:
            return rows, list(range(rows.shape[1]))
        positions = as_fitted(pd.DataFrame([range(rows.shape[1])], columns=rows.columns), self.columns)
        return as_fitted(rows, self.columns), positions.iloc[0].fillna(-1).astype(int).tolist()


def stored_names(estimator: Any) -> list[str]:
    steps, last = parts_of(estimator)
    is_booster = not steps and boosters.library_of(last)
    return boosters.stored_names(last) if is_booster else list(getattr(estimator, "feature_names_in_", ()))


def match_columns(estimator: Any, data: Table) -> Matched:
    steps, last = parts_of(estimator)
    library, names = None if steps else boosters.library_of(last), stored_names(estimator)
    if names and isinstance(data, np.ndarray) and data.shape[1:] == (len(names),):
        return Matched(pd.DataFrame(data, columns=names, copy=False).infer_objects())
    if not is_named(data):
        return Matched(data)
    data = for_estimator(estimator, data)
    matched = _by_name(data, names, _unread(steps, names), library == "lightgbm") if names else Matched(data)
    return replace(matched, data=_with_categories(last, matched.data)) if library else matched


def _by_name(data: Table, names: list[str], unread: set[str], has_underscores: bool) -> Matched:
    frame = as_frame(data)
    # LightGBM stores a space in a name as an underscore.
    labels = {str(label).replace(" ", "_"): label for label in frame.columns if has_underscores}
    labels |= {str(label): label for label in frame.columns}
    # A model that was fitted on a padded file knows " age".
    bare = {name: name.strip("_" if has_underscores else None) for name in names if name not in labels}
    padded = {name: labels[own] for name, own in bare.items() if own in labels and own not in names}
    labels |= padded
    if absent := [repr(name) for name in names if name not in labels and name not in unread]:
        raise InputError(f"The model was fitted on columns that the table lacks: {listing(absent)}.")
    skipped = [name for name in names if name in unread and name in labels and _is_unwieldy(frame[labels[name]])]
    kept = [labels[name] for name in names if name in labels and name not in skipped]
    if len(kept) < len(names) or (padded and not has_underscores):
        note = f"Left out as identifiers or free text that the model never reads: {listing(skipped)}."
        return Matched(frame[kept], names, (note,) * bool(skipped))
    if kept == list(frame.columns):
        return Matched(data)
    is_pandas = isinstance(data, pd.DataFrame | pd.Series)
    return Matched(frame[kept] if is_pandas else nw.from_native(data).select(kept).to_native())


def _unread(steps: list[Any], names: list[str]) -> set[str]:
    """The columns that a pipeline's first step drops."""
    if not steps or not isinstance(first := steps[0], ColumnTransformer):
        return set()
    branches = [name for name, branch, _ in first.transformers_ if not (isinstance(branch, str) and branch == "drop")]
    return set(names) - {names[j] for branch in branches for j in first._transformer_to_input_indices[branch]}


def _is_unwieldy(column: "pd.Series[Any]") -> bool:
    return column.dtype.kind not in "fiubmM" and column.astype(str).nunique() > MAX_LEVELS


def _with_categories(estimator: Any, data: Table) -> Table:
    """A booster takes its categories only in a categorical dtype, which a table read from a file lacks."""
    if not isinstance(data, pd.DataFrame):
        return data
    dtypes = {}
    for j, known in boosters.CategoryCodes.of(estimator, data).vocabularies.items():
        if j < data.shape[1] and (column := data.iloc[:, j]).dtype != "category":
            dtypes[data.columns[j]] = pd.CategoricalDtype(
                list(dict.fromkeys([*known.levels, *column.dropna().unique()]))
            )
    return data.astype(dtypes) if dtypes else data
