"""A table file as the dataset of a job."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torch import nn

from xai_torch.apps.dataset import Dataset
from xai_torch.apps.options import Options
from xai_torch.data.inference import Hints
from xai_torch.data.spelling import Spellings
from xai_torch.errors import InputError
from xai_torch.io.tables.reader import TableFile, TypedTable, open_table
from xai_torch.models.columns import stored_names
from xai_torch.models.estimators import Estimator, estimator_of


class Loaded(NamedTuple):
    """`categorical` has the features that `--categorical` names, and `table` what is amiss in each column."""

    dataset: Dataset
    categorical: list[str]
    table: TypedTable


def read_dataset(path: Path, label: str, options: Options, model: Any) -> Loaded:
    """`model` is None where a teacher will be trained."""
    file = open_table(path, options.reading, label)
    is_estimator = hasattr(model, "predict") and not isinstance(model, nn.Module)
    if is_estimator:
        file = file.with_names(stored_names(estimator_of(model)))
    label = file.column(label, "--label")
    dropped = [file.column(name, "--drop") for name in options.drop]
    categorical = [file.column(name, "--categorical") for name in options.categorical]
    if label in dropped:
        raise InputError(f"{label!r} is the label, so it cannot be dropped.")
    table = file.typed(dropped, categorical, has_model=model is not None)
    frame = table.frame
    # A model may not read every column. That shows when it is wrapped.
    table.require_typed(frame.columns if model is None else [label])
    if is_estimator:
        frame = _in_spelling_of(model, frame, label, file)
    elif isinstance(model, nn.Module):
        frame = frame.assign(
            **{
                name: cells
                for name, cells in file.categories.items()
                if name in frame and name != label
            }
        )
    features = set(frame.columns) - {label}
    kept = [
        name for name in (file.column(name, "--keep") for name in options.keep) if name in features
    ]
    return Loaded(
        Dataset.of(frame, label, kept), [name for name in categorical if name in features], table
    )


def _in_spelling_of(model: Any, frame: pd.DataFrame, label: str, file: TableFile) -> pd.DataFrame:
    """A model's encoders may know "?", " Private" or "007" as they stood in the file, and its classes likewise."""
    known, done = {label: list(getattr(model, "classes_", ()))}, set[str]()
    # A step that fails on the present spelling hides the steps after it, so this is repeated.
    while (
        known := known | Estimator(model, frame.drop(columns=label), Hints()).known_levels()
    ).keys() - done:
        for name in known.keys() - done:
            if name in file.grid.columns and any(isinstance(level, str) for level in known[name]):
                texts = pd.Series(file.grid.columns[name].astype(object))
                spellings = Spellings(known[name])
                matches = {text: spellings.matches(text) for text in texts.unique()}
                # An ambiguous spelling stays, and is refused when it is encoded.
                levels = texts.map(
                    {text: found[0] for text, found in matches.items() if len(found) == 1}
                )
                # pandas reads "None" as a gap, so a model that does not know the word met it as one.
                unknown = texts.mask(frame[name].isna() | (texts == "None"))
                frame = frame.assign(
                    **{name: levels.astype(object).fillna(unknown).infer_objects()}
                )
        done |= known.keys()
    return frame
