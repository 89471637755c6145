"""The labels of calibration rows, and their Mondrian groups, as numbers."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.calibration.checks import label_array, require_no_gap, require_one_each
from xai_torch.errors import ROW, InputError, cell_error, listing
from xai_torch.models.outputs import Outputs


def encoded_labels(y: Any, count: int, outputs: Outputs, output: int, name: str) -> NDArray[Any]:
    """Class indices, or the values of one of a regressor's outputs."""
    labels = outputs.as_classes(label_array(y))
    if labels.shape == (count, 1):
        labels = labels[:, 0]
    elif labels.shape == (count, outputs.width) and outputs.classes is None:
        labels = labels[:, output]
    if labels.shape != (count,) or not count:
        raise InputError(
            f"There are {count:,} rows, so {name} needs a label for each. Its shape is {list(labels.shape)}."
        )
    require_no_gap(name, labels)
    return (
        _numbers(labels, name)
        if outputs.classes is None
        else _class_indices(labels, outputs.classes.tolist(), name)
    )


def _class_indices(labels: NDArray[Any], classes: list[Any], name: str) -> NDArray[np.int64]:
    positions, seen = pd.factorize(labels)
    if unknown := [repr(label) for label in seen.tolist() if label not in classes]:
        raise InputError(
            f"{name} has {listing(unknown, 5)}, but the model's classes are {listing(map(repr, classes))}. "
            "Name them with `classes=`, as in `wrap`."
        )
    return np.array([classes.index(label) for label in seen.tolist()])[positions]


def _numbers(labels: NDArray[Any], name: str) -> NDArray[np.float64]:
    numbers = pd.to_numeric(pd.Series(labels), errors="coerce").to_numpy(np.float64, copy=True)
    if not (finite := np.isfinite(numbers)).all():
        row = int(finite.argmin())
        raise InputError(
            f"A regressor's labels are finite numbers, but {name} has {labels.tolist()[row]!r} in row {row}."
        )
    return numbers


class Groups:
    """The Mondrian groups that the calibration rows are in. A gap is a group of its own."""

    def __init__(self, labels: Any, count: int) -> None:
        self.names = _distinct(labels, count)[1]
        self._number_of = {name: number for number, name in enumerate(self.names)}

    def numbers(self, labels: Any, count: int, strict: bool = True) -> NDArray[np.int64]:
        """Unless `strict`, an unseen group is -1."""
        positions, seen = _distinct(labels, count)
        if strict and (unseen := [name for name in seen if name not in self._number_of]):
            raise cell_error(
                f"Row {ROW} is in the group {unseen[0]!r}, which no calibration row is in. "
                f"Known groups: {listing(map(repr, self.names))}.",
                int((positions == seen.index(unseen[0])).argmax()),
            )
        return np.array([self._number_of.get(name, -1) for name in seen], np.int64)[positions]


def _distinct(labels: Any, count: int) -> tuple[NDArray[np.intp], list[Any]]:
    array = np.array(labels, object) if isinstance(labels, list) else label_array(labels)
    require_one_each("groups", array.shape, count)
    positions, seen = pd.factorize(array.ravel(), use_na_sentinel=False)
    return positions, [None if pd.isna(name) else name for name in seen.tolist()]
