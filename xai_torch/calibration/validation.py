"""The labels, groups and numbers that calibration is given: what it refuses, and warns of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.conformal import rows_needed
from xai_torch.data.layouts import as_array, label_array
from xai_torch.errors import ROW, InputError, cell_error, listing
from xai_torch.models.outputs import Outputs
from xai_torch.wording import counted

_FEW_ROWS = 20
_MIN_ROWS_FOR_THRESHOLD = 4


def finite(name: str, values: Any) -> Tensor:
    """A tensor, array, frame or list as float64, on the device where it is."""
    try:
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.array(values, np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be numbers: {error}.") from error
    numbers: Tensor = values.double()
    if numbers.ndim == 0:
        raise InputError(
            f"`{name}` needs an entry for each row, not the single number {float(numbers):g}."
        )
    is_wrong = ~numbers.isfinite()
    if is_wrong.any():
        row = int(is_wrong.nonzero()[0, 0])
        found = str(float(numbers[is_wrong][0])).replace("nan", "NaN")
        raise InputError(f"`{name}` has {found} in row {row}. Calibration needs finite numbers.")
    return numbers


def column(name: str, values: Any, count: int | None = None) -> Tensor:
    """`[count]` finite numbers."""
    numbers = finite(name, values)
    _require_one_each(name, numbers.shape, len(numbers) if count is None else count)
    return numbers.flatten()


def positive(name: str, values: Any, count: int) -> Tensor:
    numbers = column(name, values, count)
    if (numbers <= 0).any():
        row = int((numbers <= 0).nonzero()[0, 0])
        raise InputError(f"`{name}` has {float(numbers[row]):g} in row {row}, but must be above 0.")
    return numbers


def _require_one_each(name: str, shape: Sequence[int], count: int) -> None:
    if list(shape) not in ([count], [count, 1]):
        raise InputError(
            f"`{name}` needs one entry for each of {counted(count, 'row')}. "
            f"Its shape is {list(shape)}."
        )


def require_both_outcomes(name: str, y: Tensor, threshold: float | None) -> None:
    least = 2 if threshold is None else _MIN_ROWS_FOR_THRESHOLD
    if len(y) < least:
        raise InputError(
            f"Calibration needs at least {least} rows, and far more to be of use. "
            f"There are {len(y)}."
        )
    events, cause = y, "is of one class"
    if threshold is not None:
        events, cause = y <= threshold, f"lies on one side of threshold={threshold}"
    if (events == events[0]).all():
        raise InputError(
            f"All of {name} {cause}, so nothing can be calibrated. Add rows of another kind."
        )


def probability_cautions(y: Tensor, classes: Sequence[Any] = ()) -> list[str]:
    """About the labels that a probability is calibrated on."""
    cautions = []
    if len(y) < _FEW_ROWS:
        cautions.append(
            f"With only {len(y)} calibration rows, every probability is pulled far toward even "
            "odds."
        )
    seen = set(y.tolist()) if len(classes) else set()
    absent = [repr(label) for index, label in enumerate(classes) if index not in seen]
    if absent:
        cautions.append(
            f"No calibration row is of the class {listing(absent)}, so rows like it are calibrated "
            "by the evidence of other classes alone."
        )
    return cautions


def interval_cautions(
    sizes: Sequence[int], groups: "Groups | None", confidence: float
) -> list[str]:
    """About the number of residuals in each group."""
    needed = rows_needed(confidence)
    if min(sizes) >= needed:
        return []
    lack = f"A {confidence * 100:g}% interval needs {needed} calibration rows"
    if groups is None:
        return [f"{lack}. With {sizes[0]} it is infinite."]
    named = zip(groups.names, sizes, strict=True)
    small = [f"{group!r} ({size})" for group, size in named if size < needed]
    return [f"{lack} in a group. It is infinite in these: {listing(small)}."]


def encoded_labels(y: Any, count: int, outputs: Outputs, output: int, name: str) -> NDArray[Any]:
    """Class indices, or the values of one of a regressor's outputs."""
    labels = outputs.as_classes(label_array(y))
    if labels.shape == (count, 1):
        labels = labels[:, 0]
    elif labels.shape == (count, outputs.width) and outputs.classes is None:
        labels = labels[:, output]
    if labels.shape != (count,) or not count:
        raise InputError(
            f"There are {count:,} rows, so {name} needs a label for each. "
            f"Its shape is {list(labels.shape)}."
        )
    is_missing = pd.isna(labels)
    if is_missing.any():
        raise InputError(
            f"{name} is missing in row {is_missing.argmax()}. Leave out the rows without a label."
        )
    if outputs.classes is not None:
        return _class_indices(labels, outputs.classes.tolist(), name)
    numbers = as_numbers(labels)
    if not np.isfinite(numbers).all():
        row = int(np.isfinite(numbers).argmin())
        raise InputError(
            f"A regressor's labels are finite numbers, but {name} has {labels.tolist()[row]!r} "
            f"in row {row}."
        )
    return numbers


def as_numbers(labels: NDArray[Any]) -> NDArray[np.float64]:
    """NaN for what is no number."""
    numbers = pd.to_numeric(pd.Series(labels.ravel()), errors="coerce")
    return numbers.to_numpy(np.float64, copy=True).reshape(labels.shape)


def _class_indices(labels: NDArray[Any], classes: list[Any], name: str) -> NDArray[np.int64]:
    positions, seen = pd.factorize(labels)
    unknown = [repr(label) for label in seen.tolist() if label not in classes]
    if unknown:
        raise InputError(
            f"{name} has {listing(unknown, 5)}, but the model's classes are "
            f"{listing(map(repr, classes))}. Name them with `classes=`, as in `wrap`."
        )
    return np.array([classes.index(label) for label in seen.tolist()])[positions]


class Groups:
    """The Mondrian groups of the calibration rows. A missing value is a group of its own."""

    def __init__(self, labels: Any, count: int) -> None:
        self.names = _factorized(labels, count)[1]
        self._index_of = {name: index for index, name in enumerate(self.names)}

    def indices(self, labels: Any, count: int, strict: bool = True) -> NDArray[np.int64]:
        """Unless `strict`, an unseen group is -1."""
        positions, seen = _factorized(labels, count)
        unseen = [name for name in seen if name not in self._index_of]
        if strict and unseen:
            raise cell_error(
                f"Row {ROW} is in the group {unseen[0]!r}, which no calibration row is in. "
                f"Known groups: {listing(map(repr, self.names))}.",
                int((positions == seen.index(unseen[0])).argmax()),
            )
        return np.array([self._index_of.get(name, -1) for name in seen], np.int64)[positions]


def _factorized(labels: Any, count: int) -> tuple[NDArray[np.intp], list[Any]]:
    array = (
        as_array("`groups`", labels, object) if isinstance(labels, list) else label_array(labels)
    )
    _require_one_each("groups", array.shape, count)
    positions, seen = pd.factorize(array.ravel(), use_na_sentinel=False)
    return positions, [None if pd.isna(name) else name for name in seen.tolist()]
