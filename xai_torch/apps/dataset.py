"""A labelled table, made ready for a job: its task, its usable rows and columns, and a split."""

import difflib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype
from torch import nn

from xai_torch.apps.default_models import MAX_DEFAULT_MODEL_LEVELS
from xai_torch.apps.options import Options
from xai_torch.data.datetimes import PARTS, date_part, part_name
from xai_torch.data.inference import Hints
from xai_torch.data.level_hashes import level_hash
from xai_torch.data.levels import Spellings
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, listing
from xai_torch.io.tables.columns import TypedTable
from xai_torch.io.tables.reader import matching_columns, open_table
from xai_torch.io.tables.spellings import is_serial
from xai_torch.models.columns import stored_names
from xai_torch.models.estimators import Estimator, estimator_of
from xai_torch.wording import counted

MIN_ROWS = 20
MAX_CLASSES = 100
_FEW_WHOLE_VALUES = 10
_FEW_LEVELS = 20
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|no|nr|number|key|index|uuid))\.?$|[a-z]I[dD]$|^(?i:id)[\W_]"
)
_TIME_NAME = re.compile(r"(?i)(^|[\W_])(year|yr|month|week|day|date|time|age)s?$")


@dataclass(frozen=True)
class Dataset:
    """Its frames are indexed by row number.

    Attributes:
        features, labels: Every row that was read, and those that have a label.
        kept: The features that the user vouches are no identifiers.
    """

    features: pd.DataFrame
    labels: "pd.Series[Any]"
    notes: list[str]
    kept: Sequence[str] = ()

    @classmethod
    def of(cls, frame: pd.DataFrame, label: str, kept: Sequence[str] = ()) -> "Dataset":
        labels = frame[label].dropna().infer_objects()
        if labels.dtype.kind in "mM":
            raise InputError(f"{label!r} holds times. A label is a number or a class.")
        if len(frame.columns) < 2:
            raise InputError(f"The table has no column left besides {label!r}.")
        if len(labels) < MIN_ROWS:
            raise InputError(
                f"Only {counted(len(labels), 'row')} have a value of {label!r}. "
                f"At least {MIN_ROWS} are needed."
            )
        if labels.nunique() < 2:
            raise InputError(
                f"{label!r} is {labels.tolist()[0]!r} in every row, so there is nothing to predict."
            )
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            raise InputError(f"{label!r} is infinite in row {np.isinf(labels).idxmax()}.")
        # A missing value makes whole numbers floats, and a class should still read 1, not 1.0.
        if labels.dtype.kind == "f" and (labels % 1 == 0).all() and labels.abs().max() < 2**53:
            labels = labels.astype(np.int64)
        unlabelled = len(frame) - len(labels)
        note = f"{counted(unlabelled, 'row')} without a value of {label} left out."
        return cls(frame.drop(columns=label), labels, [note] if unlabelled else [], kept)

    def has_classes(self, task: str | None) -> bool:
        """Text, two values, or up to ten whole numbers are classes, unless `task` says not."""
        labels = self.labels
        count = labels.nunique()
        is_number = is_numeric_dtype(labels) and not is_bool_dtype(labels)
        if task == "regression" and not is_number:
            raise InputError(f"Regression needs numbers, but {labels.name!r} holds other values.")
        few = count == 2 or (labels.dtype.kind in "iu" and count <= _FEW_WHOLE_VALUES)
        has_classes = task == "classification" if task else not is_number or few
        if has_classes and count > MAX_CLASSES:
            raise InputError(
                f"{labels.name!r} has {count:,} different values, "
                f"and the limit is {MAX_CLASSES} classes."
            )
        return has_classes

    def for_training(self) -> "Dataset":
        """Without what a model can only learn by heart, and with the parts of dates."""
        useless: dict[str, list[str]] = {}
        for name in self.features:
            column = self.features[name]
            if name not in self.kept:
                useless.setdefault(_why_useless(str(name), column), []).append(str(name))
            elif column.dtype.kind == "O" and column.nunique() > MAX_DEFAULT_MODEL_LEVELS:
                raise InputError(
                    f"--keep {name}: the default model takes text with at most "
                    f"{MAX_DEFAULT_MODEL_LEVELS} values."
                )
        useless.pop("", None)
        notes = [f"Left out as {reason}: {listing(names)}." for reason, names in useless.items()]
        features = self.features.drop(columns=list(chain(*useless.values())))
        if features.columns.empty:
            raise InputError(f"No column is left to learn from. {' '.join(notes)}")
        parts = _date_parts(features)
        if parts:
            notes.append(
                f"Taken from dates, and explained as features of their own: {listing(parts)}."
            )
        return Dataset(features.assign(**parts), self.labels, self.notes + notes)

    def split(self, shares: list[float], by_class: bool, seed: int) -> list["pd.Index[Any]"]:
        """Row numbers for each share. Each class is spread over them, with a row in the first."""
        shuffled = self.labels.iloc[stream(seed, "split").permutation(len(self.labels))]
        groups = shuffled.groupby(shuffled if by_class else np.zeros(len(shuffled)))
        ranks = groups.cumcount() / groups.transform("size")
        part = np.searchsorted(np.cumsum(shares), ranks + 1e-9)
        parts = [shuffled.index[part == number].sort_values() for number in range(len(shares))]
        if min(map(len, parts)) < 2:
            raise InputError(
                f"The classes of {self.labels.name!r} have too few rows each to set some aside."
            )
        return parts


class Extras(NamedTuple):
    """The columns of `--id` and `--cohorts`, which need not be features."""

    ids: "pd.Series[Any] | None" = None
    cohorts: pd.DataFrame | None = None


def read_dataset(
    path: Path, label: str, options: Options, model: Any
) -> tuple[Dataset, list[str], TypedTable, Extras]:
    """Also the features that `--categorical` names, what is amiss in each column, and the extras.

    `model` is None where the default model will be trained.
    """
    file = open_table(path, options.reading, label)
    cells = file.read()
    raw = cells.columns
    is_estimator = hasattr(model, "predict") and not isinstance(model, nn.Module)
    if is_estimator:
        # The file may have the model's columns in another letter case.
        wanted = stored_names(estimator_of(model))
        raw = raw | {copy: raw[name] for copy, name in file.copies.items() if copy in wanted}
        found = matching_columns(raw, wanted)
        renamed = {column: name for name, column in found.items() if column not in wanted}
        raw = {renamed.get(name, name): column for name, column in raw.items()}
    (label,) = _columns(raw, "--label", [label])
    dropped = _columns(raw, "--drop", options.drop)
    categorical = _columns(raw, "--categorical", options.categorical)
    kept = _columns(raw, "--keep", options.keep)
    if label in dropped:
        raise InputError(f"{label!r} is the label, so it cannot be dropped.")
    ids = cohorts = None
    if options.id is not None:
        (name,) = _columns(raw, "--id", [options.id])
        if name == label:
            raise InputError(f"{label!r} is the label, so it cannot name the rows.")
        # As it is spelt, with any leading zeros.
        ids = pd.Series(raw[name], dtype=object).replace("", None)
        if name not in kept and not (is_estimator and name in wanted):
            dropped = [*dropped, name]
    if options.cohorts:
        names = _columns(raw, "--cohorts", options.cohorts)
        some = cells._replace(columns={name: raw[name] for name in names})
        cohorts = TypedTable(file, some, categorical).frame
    raw = {name: column for name, column in raw.items() if name not in dropped}
    table = TypedTable(file, cells._replace(columns=raw), categorical, model is not None)
    frame = table.frame
    features = set(frame.columns) - {label}
    # A model may not read every column. That shows when it is wrapped.
    table.require_typed(frame.columns if model is None else [label])
    if is_estimator:
        texts = {name: column for name, column in raw.items() if isinstance(column, np.ndarray)}
        frame = _in_spelling_of(model, frame, label, texts)
    elif isinstance(model, nn.Module):
        listed = features & file.categories.keys()
        frame = frame.assign(**{name: file.categories[name] for name in listed})
    dataset = Dataset.of(frame, label, [name for name in kept if name in features])
    return dataset, [name for name in categorical if name in features], table, Extras(ids, cohorts)


def _columns(names: Collection[str], flag: str, wanted: Sequence[str]) -> list[str]:
    found = matching_columns(names, wanted)
    for name in wanted:
        if name not in found:
            close = difflib.get_close_matches(name, names, 1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(
                f"{flag} {name!r} is not a column.{guess} Columns: {listing(names, 60)}."
            )
    return [found[name] for name in wanted]


def _in_spelling_of(
    model: Any, frame: pd.DataFrame, label: str, texts: dict[str, Any]
) -> pd.DataFrame:
    """A model may know the levels or classes "?", " Private" or "007" as they stood in the file."""
    known = {label: list(getattr(estimator_of(model), "classes_", ()))}
    done: set[str] = set()
    # A step that fails on the present spelling hides the steps after it, so this is repeated.
    while True:
        estimator = Estimator(model, frame.drop(columns=label), Hints())
        known |= estimator.known_levels()
        if known.keys() <= done:
            return frame
        hashes = estimator.known_hashes()
        for name in (known.keys() - done) & texts.keys():
            if any(isinstance(level, str) for level in known[name]):
                frame = frame.assign(**{name: _respelled(texts[name], frame[name], known[name])})
            elif name in hashes:
                frame = frame.assign(**{name: _as_hashed(texts[name], frame[name], hashes[name])})
        done |= known.keys()


def _as_hashed(cells: Any, typed: "pd.Series[Any]", hashes: set[int]) -> "pd.Series[Any]":
    """The spelling of which CatBoost knows most. It takes no missing level, so "?" is one."""
    texts = pd.Series(cells.astype(object)).infer_objects()
    texts = texts.mask(texts == "") if level_hash("") not in hashes else texts
    spellings = [texts, " " + texts]
    if typed.dtype.kind in "iub":
        spellings.insert(0, typed)
    return max(spellings, key=lambda one: len(hashes & set(map(level_hash, one.dropna().unique()))))


def _respelled(cells: Any, typed: "pd.Series[Any]", levels: Sequence[Any]) -> "pd.Series[Any]":
    texts = pd.Series(cells.astype(object))
    spellings = Spellings(levels)
    matches = {text: spellings.matches(text) for text in texts.unique()}
    # An ambiguous spelling stays, and is refused when it is encoded.
    matched = texts.map({text: found[0] for text, found in matches.items() if len(found) == 1})
    # pandas reads "None" as missing, so a model that does not know the word met it so.
    others = texts.mask(typed.isna() | (texts == "None"))
    return matched.astype(object).fillna(others).infer_objects()


def _why_useless(name: str, column: "pd.Series[Any]") -> str:
    present = column.dropna()
    if present.empty:
        return "empty columns"
    if column.dtype.kind in "mMb":
        return ""
    levels = present.nunique()
    if column.dtype.kind in "fiu":
        counts_rows = levels == len(column) and is_serial(present.to_numpy(float))
        is_like_id = levels > 0.9 * len(present) and (present % 1 == 0).all()
        is_id = (counts_rows and not _TIME_NAME.search(name)) or (
            is_like_id and _ID_NAME.search(name)
        )
        return "identifiers or free text" if is_id else ""
    if levels > max(_FEW_LEVELS, len(present) / 2):
        return "identifiers or free text"
    if levels > MAX_DEFAULT_MODEL_LEVELS:
        return f"text with over {MAX_DEFAULT_MODEL_LEVELS} different values"
    return ""


def _date_parts(features: pd.DataFrame) -> dict[str, "pd.Series[Any]"]:
    """Those that vary, and that the table does not have already under any name and coding."""
    parts = {}
    for name, column in features.items():
        for part in PARTS if column.dtype.kind == "M" else ():
            values = date_part(column, part)
            codes = pd.factorize(values)[0]
            is_known = part_name(name, part) in features or any(
                np.array_equal(codes, pd.factorize(other)[0]) for _, other in features.items()
            )
            if values.nunique() > 1 and not is_known:
                parts[part_name(name, part)] = values
    return parts
