"""A table's columns, matched to those that an estimator was fitted on and really reads."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer, text
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import FeatureUnion, Pipeline
from torch import Tensor

from xai_torch.data.containers import COLUMNS, container_of
from xai_torch.data.conversion import take_rows_as_they_are, with_unread
from xai_torch.data.features import infer_feature
from xai_torch.data.frames import as_frame, as_row, is_named, plain_column, with_columns
from xai_torch.data.layouts import Table, require_two_axes, row_count, tensor_parts
from xai_torch.data.matrices import is_sparse
from xai_torch.errors import InputError, listing
from xai_torch.models import boosters
from xai_torch.models.boosters import library_of
from xai_torch.models.callables import as_tensor
from xai_torch.models.host import as_fitted, members_of, parts_of, tensor_array, unwrapped
from xai_torch.models.lowering.steps import Lane, Tracer
from xai_torch.models.trials import text_columns, try_on, unread_by_trial

_SAMPLE_ROWS = 8
Scores = Callable[[Table], Tensor]
"""Calls an estimator on a table as it takes it."""
_LIBRARIES = ("sklearn.", "xgboost", "lightgbm", "catboost", "xai_torch.")
_COLUMN_BY_COLUMN = (
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.Binarizer,
)


@dataclass(frozen=True)
class Matched:
    """`data` holds the estimator's columns in its order.

    Attributes:
        columns: All of the estimator's names, if `data` leaves out some that it never reads, or
            their padding.
        unread: The positions of the estimator's columns that it never reads.
        labels: What the table calls each of the estimator's columns.
    """

    data: Table
    columns: list[Any] | None = None
    unread: tuple[int, ...] = ()
    labels: tuple[Any, ...] = ()

    def sample(self, estimator: Any) -> tuple[Any, list[int]]:
        """A few rows as the estimator takes them, and each column's position in `data`, or -1."""
        if (parts := tensor_parts(self.data)) is not None:
            rows = tensor_array([part[:_SAMPLE_ROWS] for part in parts], estimator)
        elif isinstance(self.data, list) and not container_of(self.data):
            rows = as_frame(self.data[:_SAMPLE_ROWS])
        else:
            rows = first_rows(self.data)
        positions = list(range(_width_of(self.data if container_of(self.data) else rows)))
        for position in self.unread:
            positions.insert(position, -1)
        return self.as_taken(rows), positions

    def as_taken(self, rows: Table) -> Table:
        """Rows like those of `data`, with all of the estimator's columns."""
        if self.columns is not None:
            return as_fitted(rows, self.columns)
        return with_unread([(position, None) for position in self.unread], rows)


def first_rows(table: Table) -> Table:
    return take_rows_as_they_are(table, list(range(min(row_count(table), _SAMPLE_ROWS))))


def _width_of(table: Table) -> int:
    # A few of many lists of tokens may be as long as each other.
    if isinstance(table, list | tuple) and not container_of(table):
        return 1
    return int((as_frame(table) if container_of(table) else table).shape[1])


def stored_names(estimator: Any) -> list[str]:
    steps, last = parts_of(estimator)
    is_booster = not steps and boosters.library_of(last)
    if is_booster:
        return boosters.stored_names(last)
    return list(getattr(estimator, "feature_names_in_", ()))


def match_columns(estimator: Any, scores: Scores, data: Table) -> Matched:
    steps, last = parts_of(estimator)
    library = None if steps else boosters.library_of(last)
    names = stored_names(estimator)
    if container_of(data) in COLUMNS:
        data = _as_fitted_on(estimator, data, names)
    elif is_named(data) and not (names or is_sparse(data) or hasattr(estimator, "n_features_in_")):
        data = _text_alone(scores, data)
    if container_of(data) or is_sparse(data):
        return Matched(data)
    if names and isinstance(data, np.ndarray) and data.shape[1:] == (len(names),):
        data = pd.DataFrame(data, columns=names, copy=False).infer_objects()
    elif is_named(data):
        data = for_estimator(estimator, scores, data)
    else:
        # An array of numbers is read by position, and so are its results: it keeps every column.
        has_text = isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind == "O"
        return _by_position(estimator, scores, data) if has_text else Matched(data)
    if names:
        matched = _by_name(estimator, scores, data, names, library == "lightgbm")
    else:
        matched = _by_position(estimator, scores, data)
    return replace(matched, data=_with_categories(last, matched.data)) if library else matched


def _as_fitted_on(estimator: Any, column: Table, names: list[str]) -> Table:
    """A lone column stays one, unless the estimator was fitted on a table."""
    width = len(names) or getattr(estimator, "n_features_in_", 0)
    if width == 1:
        frame = as_frame(column)
        return frame.set_axis(names, axis=1) if names else frame
    if width and isinstance(column, pd.Series):
        return as_row(column)
    if width:
        require_two_axes([len(column)])
    return column


def _text_alone(scores: Scores, data: Table) -> Table:
    """A frame's column of text, for a model that takes no frame, as one with a vectorizer first."""
    frame = as_frame(data)
    texts = text_columns(frame)
    # A vectorizer takes a frame's names for its texts, so the rows must be of another number.
    count = frame.shape[1] + 1

    def answers_each_row(table: Table) -> bool:
        answer = try_on(scores, take_rows_as_they_are(table, [0] * count))
        return answer is not None and answer.shape[:1] == (count,)

    if not (texts and len(frame)) or answers_each_row(data):
        return data
    texts = [label for label in texts if answers_each_row(frame[label])]
    prose = [label for label in texts if infer_feature(str(label), frame[label]).is_free]
    if len(prose or texts) > 1:
        raise InputError(
            "The model takes one column of text and stores no name for it, but the table has "
            f"{listing(map(repr, prose or texts))}. Pass that one alone, or --drop the others."
        )
    return frame[(prose or texts)[0]] if texts else data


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
    labels: dict[str, Any]
    labels = {str(label).replace(" ", "_"): label for label in frame.columns if has_underscores}
    labels |= {str(label): label for label in frame.columns}
    # XGBoost joins the levels of a MultiIndex.
    for label in frame.columns.tolist():
        if isinstance(label, tuple):
            labels.setdefault(" ".join(map(str, label)), label)
    # A model that was fitted on a padded file knows " age".
    padded = {}
    for name in names:
        bare = name.strip("_" if has_underscores else None)
        if name not in labels and bare in labels and bare not in names:
            padded[name] = labels[bare]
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
        called = tuple(labels.get(name, name) for name in names)
        return Matched(with_columns(data, kept), names, positions, called)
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
    """Of the columns that the first step has `kept`, those that are not read after all."""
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
        names = stored_names(estimator) if hasattr(estimator, "predict") else []
        if names and set(names) <= set(frame.columns):
            reach = reach_of(estimator, frame[names].iloc[:_SAMPLE_ROWS].copy())
            read = {names[j] for j in reach.read}
            return [label for label in frame if label not in read]
    return []


def dropped_columns(function: Any, labels: list[Any]) -> list[Any]:
    """The columns that an estimator's method, such as `pipeline.predict`, is seen to drop."""
    estimator = function.__self__
    is_its_own = getattr(function, "__module__", "").startswith("sklearn.")
    read = _read_positions(estimator) if is_its_own else None
    if read is None:
        return []
    names = stored_names(estimator)
    return [name for j, name in enumerate(names) if j not in read and name in labels]


def _read_positions(estimator: Any) -> set[int] | None:
    """The only columns that an estimator or a step reads, where its make-up shows them."""
    estimator = unwrapped(estimator)
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if not (step is None or isinstance(step, str))]
        return _read_positions(steps[0]) if steps else None
    if isinstance(estimator, ColumnTransformer):
        kept = [name for name, branch, _ in estimator.transformers_ if branch != "drop"]
        return {j for name in kept for j in estimator._transformer_to_input_indices[name]}
    if isinstance(estimator, FeatureUnion):
        members = [branch for _, branch in estimator.transformer_list if branch != "drop"]
    else:
        members = hands_table_on(estimator)
    read: set[int] = set()
    for member in members:
        positions = _read_positions(member)
        if positions is None:
            return None
        read |= positions
    return read or None


def _with_categories(estimator: Any, data: Table) -> Table:
    """A booster needs a categorical dtype for its categories, which a file's table lacks."""
    if not isinstance(data, pd.DataFrame):
        return data
    if boosters.library_of(estimator) == "xgboost":
        # Its levels are slow to read, and are needed only for a column that lacks the dtype.
        positions = boosters.category_positions(boosters.booster_of(estimator))
        if all(j < data.shape[1] and data.dtypes.iloc[j] == "category" for j in positions):
            return data
    dtypes = {}
    for j, known in boosters.CategoryCodes.of(estimator, data).vocabularies.items():
        if j < data.shape[1] and data.dtypes.iloc[j] != "category":
            levels = dict.fromkeys([*known.levels, *data.iloc[:, j].dropna().unique()])
            dtypes[data.columns[j]] = pd.CategoricalDtype(list(levels))
    return data.astype(dtypes) if dtypes else data


class Reach(NamedTuple):
    """Positions of columns. Those in neither set are dropped by some step.

    Attributes:
        read: They reach an estimator that is fitted on them.
        unknown: They enter code that cannot be followed, so only a trial can tell.
        texts: They enter a vectorizer of text, and are among the `unknown` unless they are `read`.
    """

    read: set[int]
    unknown: set[int]
    texts: set[int]


def reach_of(estimator: Any, sample: Any) -> Reach:
    """`sample` is a few rows as the estimator takes them."""
    follower, width = _Follower(), _width_of(sample)
    try:
        with warnings.catch_warnings(action="ignore"):
            follower.run(estimator, [Lane(j) for j in range(width)], sample)
    except Exception:
        # Other people's code runs here.
        return Reach(set(), set(range(width)), follower.texts - {-1})
    read, unknown = follower.read - {-1}, follower.unknown - follower.read - {-1}
    return Reach(read, unknown, follower.texts - {-1})


def text_readings(
    estimator: Any, sample: Any, positions: list[int], may_lower: bool
) -> dict[int, Literal["text", "number"]]:
    """What an estimator makes of the columns that no encoder reads, should they hold text.

    Args:
        sample, positions: From `Matched.sample`.
    """
    reach = reach_of(estimator, sample)
    # Without an encoder, scikit-learn and all that is converted cast a cell to a float.
    casts = may_lower or type(parts_of(estimator)[1]).__module__.startswith("sklearn.")
    readings: dict[int, Literal["text", "number"]] = {}
    readings |= {positions[j]: "number" for j in reach.read if casts}
    return readings | {positions[j]: "text" for j in reach.texts}


def keys_read(estimator: Any) -> list[Any] | None:
    """Those of a dict, if the first step is a `DictVectorizer`."""
    first: Any = next(iter(parts_of(estimator)[0]), None)
    if not isinstance(first, DictVectorizer):
        return None
    # The column of a text value is named `key=value`.
    names = first.feature_names_
    keys = (name.partition(first.separator)[0] if isinstance(name, str) else name for name in names)
    return list(dict.fromkeys(keys))


def hands_table_on(estimator: Any) -> list[Any]:
    """The members that get the table. Only a stack with `passthrough` also reads it itself."""
    is_library = type(estimator).__module__.startswith("sklearn.")
    reads_it = getattr(estimator, "passthrough", False)
    return members_of(estimator) if is_library and not reads_it else []


class _Follower(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.unknown: set[int] = set()
        self.texts: set[int] = set()

    def run(self, estimator: Any, lanes: list[Lane], sample: Any) -> None:
        steps, last = parts_of(estimator)
        lanes, sample = self.follow(steps, lanes, sample)
        # A gradient booster's members are arrays of trees.
        members = [member for member in hands_table_on(last) if hasattr(member, "predict")]
        for member in members:
            self.run(member, lanes, sample)
        if library_of(last) == "catboost" and hasattr(last, "get_text_feature_indices"):
            self.texts.update(lanes[j].column for j in last.get_text_feature_indices())
        if not members:
            is_library = type(last).__module__.startswith(_LIBRARIES)
            (self.read if is_library else self.unknown).update(lane.column for lane in lanes)

    def _through(self, step: Any, lanes: list[Lane], sample: Any) -> list[Lane]:
        if isinstance(step, _COLUMN_BY_COLUMN):
            return lanes
        if isinstance(step, text.CountVectorizer | text.HashingVectorizer):
            self.texts.update(lane.column for lane in lanes)
        if isinstance(step, SelectorMixin):
            # It chooses anew in each fit, as a tree does.
            self.read.update(lane.column for lane in lanes)
        count = len(self.obstacles)
        after = super()._through(step, lanes, sample)
        if len(self.obstacles) > count and not hasattr(step, "transformer_weights"):
            self.unknown.update(lane.column for lane in lanes)
        return after


def for_estimator(estimator: Any, scores: Scores, data: Table) -> Table:
    """A Polars, Arrow or nullable frame as a plain pandas one, unless its own kind may matter.

    An imputer that looks for NaN would pass over their nulls, and several steps refuse them.
    But a booster that takes nullable flags refuses the objects that they would become.
    """
    is_pandas = isinstance(data, pd.DataFrame | pd.Series)
    is_plain = is_pandas and not any(map(_is_nullable, as_frame(data).dtypes))
    if is_plain or any(map(_may_need_original, _parts(estimator))):
        return data
    frame = as_frame(data)
    columns = [one if one.dtype == "category" else plain_column(one) for _, one in frame.items()]
    plain = pd.DataFrame(dict(enumerate(columns)), copy=False).set_axis(frame.columns, axis=1)
    has_objects = len(plain) and (plain.dtypes == np.dtype(object)).any()
    if has_objects and try_on(scores, first_rows(plain)) is None:
        return plain if try_on(scores, first_rows(data)) is None else data
    return plain


def _is_nullable(dtype: Any) -> bool:
    return getattr(dtype, "na_value", None) is pd.NA


def _parts(estimator: Any) -> Iterator[Any]:
    yield estimator
    waiting = list(getattr(estimator, "__dict__", {}).values())
    while waiting:
        member = waiting.pop()
        if isinstance(member, list | tuple):
            waiting += member
        elif hasattr(member, "fit") or hasattr(member, "predict_proba"):
            yield from _parts(member)


def _may_need_original(part: Any) -> bool:
    """Whether it runs the user's code, or has learnt another spelling of a missing value."""
    is_library = library_of(part) or type(part).__module__.startswith("sklearn.")
    if not is_library or getattr(part, "func", None):
        return True
    values = [getattr(part, "missing_values", 0), *chain(*getattr(part, "categories_", ()))]
    return any(value is None or value is pd.NA for value in values)
