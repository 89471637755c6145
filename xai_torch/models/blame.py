"""Whose fault it is when a model fails in `wrap`: the model's own, or that of rebuilt rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.conversion import take_rows_as_they_are
from xai_torch.data.features import has_large_integers
from xai_torch.data.frames import as_frame, is_named
from xai_torch.data.layouts import Table, tensor_parts
from xai_torch.errors import ModelError, listing
from xai_torch.models.box import CallingCore, Core, Failure, call_core

OUR_FAULT = "The fault lies with xai_torch, not with the model."
_ANY_BATCH = (
    "An explanation calls it with any number of rows. Wrap a function that takes any, and that "
    "reads all it needs from the table's own cells."
)


@contextmanager
def blaming(data: Table, rows: Tensor, positions: list[int]) -> Iterator[None]:
    """Add to a failure inside it what the model does on the user's own table.

    Args:
        rows, positions: Those of `data` that the model is tried on, encoded, and their places.
    """
    try:
        yield
    except Failure as failure:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            verdict = _verdict(failure.core, data, rows, positions)
        raise ModelError(f"{str(failure).rstrip('.')}. {verdict}".strip()) from failure.__cause__


def _verdict(core: Core, data: Table, rows: Tensor, positions: list[int]) -> str:
    if not (isinstance(core, CallingCore) and core.takes_tables):
        return ""
    # The rows as they are, which only the model's own limit on a batch may cut.
    rows, positions = rows[: core.batch_size], positions[: core.batch_size]
    theirs = partial(take_rows_as_they_are, data, positions)
    if _works(lambda: core.answer_as_given(theirs())):
        if _works(lambda: call_core(core, rows)):
            return f"It did answer {len(rows):,} rows of `data`. {_ANY_BATCH}"
        return (
            "It answers the same rows of `data` as you gave them, and fails on those that are "
            f"rebuilt from their values. {OUR_FAULT} {what_differs(theirs(), core.table(rows))}"
        )
    if core.batch_size is None and _works(lambda: core.answer_as_given(data)):
        return f"It answers `data` as a whole, but not the part that xai_torch took. {_ANY_BATCH}"
    return (
        "It does so on `data` as you gave it too, so the cause is in the model or in that table. "
        "Pass the kind of table that it was trained on, without rows that it has no answer for."
    )


def _works(call: Callable[[], Any]) -> bool:
    try:
        answer = call()
    except Exception:
        # Whatever the model raises is a failure.
        return False
    if isinstance(answer, Tensor):
        return bool(answer.isfinite().all())
    numbers = np.asarray(answer) if hasattr(answer, "__array__") else np.zeros(1)
    return numbers.dtype.kind != "f" or bool(np.isfinite(numbers).all())


def what_differs(theirs: Table, ours: Table) -> str:
    """How rebuilt rows differ from the user's own, and the way out."""
    if type(theirs) is not type(ours):
        kinds = type(ours).__name__, type(theirs).__name__
        return "It got a {} for your {}. Wrap a function that converts it.".format(*kinds)
    if tensor_parts(theirs) is not None:
        return "Give the tensors the dtypes that the model takes, and ids an integer dtype."
    if not (is_named(theirs) or isinstance(theirs, np.ndarray)):
        return "Pass the table as a frame or an array."
    given, rebuilt = as_frame(theirs), as_frame(ours)
    # A column is blank only where the model was found not to read it.
    shared = [label for label in given if label in rebuilt and rebuilt[label].notna().any()]
    changed = [label for label in shared if _texts(given[label]) != _texts(rebuilt[label])]
    large = [repr(label) for label in changed if has_large_integers(given[label])]
    if large:
        return (
            f"Whole numbers above 2^53 are rounded in {listing(large)}, which has too many of them "
            "to be a category. Pass fewer rows, or number them anew."
        )
    if changed:
        return (
            "The values or their types change in "
            f"{listing(_change(label, given[label], rebuilt[label]) for label in changed)}. Give "
            "such a column a plain dtype, round times to microseconds, and spell all its missing "
            "values alike."
        )
    if list(given) != list(rebuilt):
        return (
            f"It got the columns {listing(map(repr, rebuilt))}, which it was fitted on. Wrap a "
            "function that calls it, to give it all of yours."
        )
    lost = "`attrs` or index" if given.attrs else "index"
    return (
        f"It seems to read more than a row's cells, such as the table's {lost}, which rebuilt rows "
        "lack. Make that a column."
    )


def _change(label: Any, given: "pd.Series[Any]", rebuilt: "pd.Series[Any]") -> str:
    if given.dtype == rebuilt.dtype:
        return repr(label)
    return f"{label!r} (from {given.dtype} to {rebuilt.dtype})"


def _texts(cells: "pd.Series[Any]") -> list[str]:
    return [str(cells.dtype), *map(repr, cells.tolist())]
