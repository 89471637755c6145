"""A table file as the dataset of a job."""

from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from xai_torch.apps.dataset import Dataset
from xai_torch.apps.options import Options
from xai_torch.errors import InputError
from xai_torch.models.estimators import Estimator
from xai_torch.tables.files.reader import TableFile, open_table
from xai_torch.tables.inference import Hints


def read_dataset(path: Path, label: str, options: Options, model: Any) -> tuple[Dataset, list[str]]:
    """Also the features that `--categorical` names. `model` is None where a teacher will be trained."""
    file = open_table(path, options.reading, label)
    label = file.column(label, "--label")
    dropped = [file.column(name, "--drop") for name in options.drop]
    categorical = [file.column(name, "--categorical") for name in options.categorical]
    if label in dropped:
        raise InputError(f"{label!r} is the label, so it cannot be dropped.")
    frame, notes = file.frame(dropped, categorical, has_model=model is not None)
    if hasattr(model, "predict") and not isinstance(model, nn.Module):
        frame = _in_spelling_of(model, frame, label, file)
    kept = [name for name in (file.column(name, "--keep") for name in options.keep) if name not in (label, *dropped)]
    return Dataset.of(frame, label, notes, kept), [name for name in categorical if name not in (label, *dropped)]


def _in_spelling_of(model: Any, frame: pd.DataFrame, label: str, file: TableFile) -> pd.DataFrame:
    """A model's encoders may know "?", " Private" or "007" as they stood in the file, and its classes likewise."""
    known, done = {label: list(getattr(model, "classes_", ()))}, set[str]()
    # A step that fails on the present spelling hides the steps after it, so this is repeated.
    while (known := known | Estimator(model, frame.drop(columns=label), Hints()).known_levels()).keys() - done:
        for name in known.keys() - done:
            spellings = {level.strip(): level for level in known[name] if isinstance(level, str)}
            if spellings and name in file.grid.columns:
                # pandas reads "None" as a gap, so a model that does not know the word met it as one.
                texts = pd.Series(file.grid.columns[name].astype(object))
                unknown = texts.mask(frame[name].isna() | (texts == "None"))
                frame = frame.assign(**{name: texts.map(spellings).astype(object).fillna(unknown).infer_objects()})
        done |= known.keys()
    return frame
