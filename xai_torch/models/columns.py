"""A table's columns, matched to those that an estimator was fitted on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline
from torch import Tensor

from xai_torch.data.conversion import with_unread
from xai_torch.data.frames import as_frame, is_named, with_columns
from xai_torch.data.layouts import Table, tensor_parts
from xai_torch.errors import InputError, listing
from xai_torch.models import boosters
from xai_torch.models.callables import as_tensor
from xai_torch.models.host import as_fitted, parts_of, tensor_array, unwrapped
from xai_torch.models.plain_frames import for_estimator
from xai_torch.models.reach import hands_table_on, reach_of
from xai_torch.models.unread import unread_by_trial

_SAMPLE_ROWS = 8
Scores = Callable[[Table], Tensor]
"""Calls an estimator on a table as it takes it."""


@dataclass(frozen=True)
class Matched:
    """`data` holds the estimator's columns in its order.

    Attributes:
        columns: All of the estimator's names, if `data` leaves out some that it never reads, or their padding.
        unread: The positions of the estimator's columns that it never reads.
        labels: What the table calls each of the estimator's columns.
    """

    data: Table
    columns: list[Any] | None = None
    unread: tuple[int, ...] = ()
    labels: tuple[Any, ...] = ()

    def sample(self) -> tuple[Any, list[int]]:
        """A few rows as the estimator takes them, and the position in `data` of each of their columns, or -1."""
        if (parts := tensor_parts(self.data)) is not None:
            rows = tensor_array([part[:_SAMPLE_ROWS] for part in parts])
        elif isinstance(self.data, pd.DataFrame | pd.Series | list):
            rows = as_frame(self.data).iloc[:_SAMPLE_ROWS]
        else:
            rows = self.data[:_SAMPLE_ROWS]
        positions = list(range(rows.shape[1]))
        for position in self.unread:
            positions.insert(position, -1)
        return self.as_taken(rows), positions

    def as_taken(self, rows: Table) -> Table:
        """Rows like those of `data`, with all of the estimator's columns."""
        if self.columns is not None:
            return as_fitted(rows, self.columns)
        return with_unread([(position, None) for position in self.unread], rows)


def stored_names(estimator: Any) -> list[str]:
    steps, last = parts_of(estimator)
    is_booster = not steps and boosters.library_of(last)
    return (
        boosters.stored_names(last)
        if is_booster
        else list(getattr(estimator, "feature_names_in_", ()))
    )


def match_columns(estimator: Any, scores: Scores, data: Table) -> Matched:
    steps, last = parts_of(estimator)
    library, names = None if steps else boosters.library_of(last), stored_names(estimator)
    if names and isinstance(data, np.ndarray) and data.shape[1:] == (len(names),):
        data = pd.DataFrame(data, columns=names, copy=False).infer_objects()
    elif is_named(data):
        data = for_estimator(estimator, data)
    else:
        # An array of numbers is read by position, and so are its results: it keeps every column.
        has_text = isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind == "O"
        return _by_position(estimator, scores, data) if has_text else Matched(data)
    matched = (
        _by_name(estimator, scores, data, names, library == "lightgbm")
        if names
        else _by_position(estimator, scores, data)
    )
    return replace(matched, data=_with_categories(last, matched.data)) if library else matched


def _by_position(estimator: Any, scores: Scores, data: Table) -> Matched:
    frame = as_frame(data)
    if getattr(estimator, "n_features_in_", None) != frame.shape[1]:
        return Matched(data)
    read = _read_positions(estimator) or set(range(frame.shape[1]))
    if len(frame) and isinstance(data, pd.DataFrame | np.ndarray):
        is_array = isinstance(data, np.ndarray)

        def answer(rows: pd.DataFrame) -> Tensor:
            return scores(rows.to_numpy(object) if is_array else rows)

        read -= _unread_later(estimator, answer, frame, data[:_SAMPLE_ROWS].copy(), read)
    if len(read) == frame.shape[1]:
        return Matched(data)
    unread, kept = tuple(j for j in range(frame.shape[1]) if j not in read), sorted(read)
    cut = with_columns(data, list(frame.columns[kept])) if is_named(data) else data[:, kept]
    return Matched(cut, None, unread, tuple(frame.columns))


def _by_name(
    estimator: Any, scores: Scores, data: Table, names: list[str], has_underscores: bool
) -> Matched:
    frame = as_frame(data)
    # LightGBM stores a space in a name as an underscore.
    labels = {str(label).replace(" ", "_"): label for label in frame.columns if has_underscores}
    labels |= {str(label): label for label in frame.columns}
    # A model that was fitted on a padded file knows " age".
    bare = {
        name: name.strip("_" if has_underscores else None) for name in names if name not in labels
    }
    padded = {name: labels[own] for name, own in bare.items() if own in labels and own not in names}
    labels |= padded
    unread = _unread(
        estimator, scores, frame[[labels[name] for name in names if name in labels]], names
    )
    if absent := [repr(name) for name in names if name not in labels and name not in unread]:
        raise InputError(
            f"The model was fitted on columns that the table lacks: {listing(absent)}."
        )
    kept = [labels[name] for name in names if name not in unread]
    if unread or (padded and not has_underscores):
        positions = tuple(j for j, name in enumerate(names) if name in unread)
        return Matched(
            with_columns(data, kept),
            names,
            positions,
            tuple(labels.get(name, name) for name in names),
        )
    return Matched(data if kept == list(frame.columns) else with_columns(data, kept))


def _unread(estimator: Any, scores: Scores, frame: pd.DataFrame, names: list[str]) -> set[str]:
    """The columns that the first step is seen to drop, and those that a trial shows unread."""
    read = _read_positions(estimator)
    dropped = set() if read is None else set(names) - {names[j] for j in read}
    if not len(frame) or boosters.library_of(estimator):
        return dropped
    table = as_fitted(frame, names)
    kept = {j for j, name in enumerate(names) if name not in dropped}
    later = _unread_later(estimator, scores, table, table.iloc[:_SAMPLE_ROWS].copy(), kept)
    return dropped | {names[j] for j in later}


def _unread_later(
    estimator: Any,
    answer: Callable[[Table], Tensor],
    frame: pd.DataFrame,
    sample: Any,
    kept: set[int],
) -> set[int]:
    """Of the columns that the first step has `kept`, those that the estimator does not read after all."""
    reach, labels = reach_of(estimator, sample), list(frame.columns)
    suspects = [labels[j] for j in sorted(kept & reach.unknown)]
    discarded = [labels[j] for j in sorted(kept - reach.read - reach.unknown)]
    unread = {labels.index(label) for label in unread_by_trial(answer, frame, suspects, discarded)}
    # An explanation needs at least one feature.
    return unread if unread < kept else set()


def scores_of(estimator: Any, rows: Any) -> Tensor:
    methods = ("predict_proba", "decision_function", "predict")
    return as_tensor(
        getattr(estimator, next(name for name in methods if hasattr(estimator, name)))(rows)
    )


def doubtful_columns(estimators: list[Any], frame: pd.DataFrame) -> list[Any]:
    """The columns that a function's estimator may not read. The function itself still may."""
    for estimator in estimators:
        if (
            hasattr(estimator, "predict")
            and (names := stored_names(estimator))
            and set(names) <= set(frame.columns)
        ):
            reach = reach_of(estimator, frame[names].iloc[:_SAMPLE_ROWS].copy())
            read = {names[j] for j in reach.read}
            return [label for label in frame if label not in read]
    return []


def dropped_columns(function: Any, labels: list[Any]) -> list[Any]:
    """The columns that an estimator's own method, such as `pipeline.predict_proba`, is seen to drop."""
    estimator = function.__self__
    is_its_own = getattr(function, "__module__", "").startswith("sklearn.")
    if not is_its_own or (read := _read_positions(estimator)) is None:
        return []
    return [
        name for j, name in enumerate(stored_names(estimator)) if j not in read and name in labels
    ]


def _read_positions(estimator: Any) -> set[int] | None:
    """The only columns that an estimator or a step reads, where its make-up shows them."""
    estimator = unwrapped(estimator)
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if not (step is None or isinstance(step, str))]
        return _read_positions(steps[0]) if steps else None
    if isinstance(estimator, ColumnTransformer):
        kept = [
            name
            for name, branch, _ in estimator.transformers_
            if not isinstance(branch, str) or branch != "drop"
        ]
        return {j for name in kept for j in estimator._transformer_to_input_indices[name]}
    if isinstance(estimator, FeatureUnion):
        members = [branch for _, branch in estimator.transformer_list if branch != "drop"]
    else:
        members = hands_table_on(estimator)
    read: set[int] = set()
    for member in members:
        if (positions := _read_positions(member)) is None:
            return None
        read |= positions
    return read or None


def _with_categories(estimator: Any, data: Table) -> Table:
    """A booster takes its categories only in a categorical dtype, which a table read from a file lacks."""
    if not isinstance(data, pd.DataFrame):
        return data
    if boosters.library_of(estimator) == "xgboost":
        # Its levels are slow to read, and are needed only for a column that lacks the dtype.
        positions = boosters.category_positions(boosters.booster_of(estimator))
        if all(j < data.shape[1] and data.dtypes.iloc[j] == "category" for j in positions):
            return data
    dtypes = {}
    for j, known in boosters.CategoryCodes.of(estimator, data).vocabularies.items():
        if j < data.shape[1] and (column := data.iloc[:, j]).dtype != "category":
            dtypes[data.columns[j]] = pd.CategoricalDtype(
                list(dict.fromkeys([*known.levels, *column.dropna().unique()]))
            )
    return data.astype(dtypes) if dtypes else data
