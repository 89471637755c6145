"""What calibration refuses, and what it warns of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.conformal import rows_needed
from xai_torch.errors import InputError, listing
from xai_torch.wording import counted

FEW_ROWS = 20
_LEAST_FOR_THRESHOLD = 4


def finite(name: str, values: Any) -> Tensor:
    """A tensor, array, frame or list as float64, on the device where it is."""
    try:
        numbers = (
            values.double()
            if isinstance(values, Tensor)
            else torch.from_numpy(np.array(values, np.float64))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be numbers: {error}.") from error
    if numbers.ndim == 0:
        raise InputError(
            f"`{name}` needs an entry for each row, not the single number {float(numbers):g}."
        )
    if (is_wrong := ~numbers.isfinite()).any():
        row, found = (
            int(is_wrong.nonzero()[0, 0]),
            str(float(numbers[is_wrong][0])).replace("nan", "NaN"),
        )
        raise InputError(f"`{name}` has {found} in row {row}. Calibration needs finite numbers.")
    return numbers


def column(name: str, values: Any, count: int | None = None) -> Tensor:
    """`[count]` finite numbers."""
    numbers = finite(name, values)
    require_one_each(name, numbers.shape, len(numbers) if count is None else count)
    return numbers.flatten()


def positive(name: str, values: Any, count: int) -> Tensor:
    if (is_wrong := (numbers := column(name, values, count)) <= 0).any():
        row = int(is_wrong.nonzero()[0, 0])
        raise InputError(f"`{name}` has {float(numbers[row]):g} in row {row}, but must be above 0.")
    return numbers


def require_one_each(name: str, shape: Sequence[int], count: int) -> None:
    if list(shape) not in ([count], [count, 1]):
        raise InputError(
            f"`{name}` needs one entry for each of {counted(count, 'row')}. Its shape is {list(shape)}."
        )


def require_both_outcomes(name: str, y: Tensor, threshold: float | None) -> None:
    if len(y) < (least := 2 if threshold is None else _LEAST_FOR_THRESHOLD):
        raise InputError(
            f"Calibration needs at least {least} rows, and far more to be of use. There are {len(y)}."
        )
    events = y if threshold is None else y <= threshold
    if (events == events[0]).all():
        cause = (
            "is of one class" if threshold is None else f"lies on one side of threshold={threshold}"
        )
        raise InputError(
            f"All of {name} {cause}, so nothing can be calibrated. Add rows of another kind."
        )


def on_probabilities(y: Tensor, classes: Sequence[Any] = ()) -> list[str]:
    """Cautions about the labels that a probability is calibrated on."""
    cautions = []
    if len(y) < FEW_ROWS:
        cautions.append(
            f"With only {len(y)} calibration rows, every probability is pulled far toward even odds."
        )
    seen = set(y.tolist()) if len(classes) else set()
    if absent := [repr(label) for number, label in enumerate(classes) if number not in seen]:
        cautions.append(
            f"No calibration row is of the class {listing(absent)}, so rows like it are calibrated by the evidence "
            "of other classes alone."
        )
    return cautions


def on_intervals(
    sizes: Sequence[int], groups: Sequence[Any] | None, confidence: float
) -> list[str]:
    """Cautions about the number of residuals in each group."""
    needed = rows_needed(confidence)
    if min(sizes) >= needed:
        return []
    lack = f"A {confidence * 100:g}% interval needs {needed} calibration rows"
    if groups is None:
        return [f"{lack}. With {sizes[0]} it is infinite."]
    small = (
        f"{group!r} ({size})" for group, size in zip(groups, sizes, strict=True) if size < needed
    )
    return [f"{lack} in a group. It is infinite in these: {listing(small)}."]


def label_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.tolist() if isinstance(values, Tensor) else values)


def require_no_gap(name: str, labels: NDArray[Any]) -> None:
    if (gaps := pd.isna(labels)).any():
        raise InputError(
            f"{name} is missing in row {int(gaps.argmax())}. Leave out the rows without a label."
        )
