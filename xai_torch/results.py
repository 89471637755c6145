"""What the results of all local methods share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.tables.frames import column_of
from xai_torch.tables.schema import Schema
from xai_torch.wording import counted

_PRINTED_ROWS = 5


@dataclass(frozen=True, eq=False, repr=False)
class LocalResult(ABC):
    """Every tensor and array has the rows on its first axis, and `result[i]` drops that axis.

    Attributes:
        rows: `[n, d]` the explained rows, encoded.
        target: `[n]` the class, or a regressor's output index, that was explained.
        predicted_class: `[n]` the model's decision; for a regressor, its prediction.
        notes: What a reader must know to read the numbers rightly.
    """

    schema: Schema
    rows: Tensor
    target: NDArray[Any]
    predicted_class: NDArray[Any]
    notes: tuple[str, ...]

    @property
    def feature_names(self) -> list[str]:
        return self.schema.names

    def __len__(self) -> int:
        return 1 if self.rows.ndim == 1 else len(self.rows)

    def __getitem__(self, index: int | slice) -> Self:
        batch = self._as_batch()
        if not isinstance(index, slice) and not -len(batch) <= index < len(batch):
            raise IndexError(f"Row {index} is not among the {len(batch)} explained rows.")
        return replace(batch, **{name: value[index] for name, value in batch._per_row().items()})

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __str__(self) -> str:
        if self.rows.ndim == 1:
            return "\n".join([self._detached()._describe(), *(f"Note: {note}" for note in self.notes)])
        blocks = [f"Row {i}\n{row._describe()}" for i, row in enumerate(self._detached()[:_PRINTED_ROWS])] or [
            "No rows."
        ]
        if len(self) > _PRINTED_ROWS:
            blocks.append(f"... and {counted(len(self) - _PRINTED_ROWS, 'more row')}")
        return "\n\n".join([*blocks, *(f"Note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {counted(len(self), 'row')}>\n{self}"

    def to_frame(self) -> pd.DataFrame:
        return self._detached()._as_batch()._frame()

    @abstractmethod
    def _describe(self) -> str:
        """One row in words."""

    @abstractmethod
    def _frame(self) -> pd.DataFrame:
        """A batch as a frame."""

    def _per_row(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {field.name for field in fields(self) if "ndarray" in str(field.type).lower()}
        return {
            name: value
            for name, value in values.items()
            if (name in arrays and value is not None) or isinstance(value, Tensor | LocalResult)
        }

    def _detached(self) -> Self:
        parts: dict[str, Any] = {name: own.detach() for name, own in self._per_row().items() if isinstance(own, Tensor)}
        return replace(self, **parts)

    def _as_batch(self) -> Self:
        if self.rows.ndim == 2:
            return self

        def lifted(value: Any) -> Any:
            if isinstance(value, LocalResult):
                return value._as_batch()
            return value[None] if isinstance(value, Tensor) else np.array([value])

        return replace(self, **{name: lifted(value) for name, value in self._per_row().items()})

    def _long_frame(self, **columns: Tensor) -> pd.DataFrame:
        """A line for each row and feature. A column `[n]` repeats over a row's features."""
        n, d = self.rows.shape
        codes = zip(self.schema.features, self.rows.cpu().numpy().T, strict=True)
        values = [column_of(feature, own, np.int64 if feature.whole else None) for feature, own in codes]
        cells = np.stack([column.to_numpy(object) for column in values], 1).ravel()
        index = {"row": np.repeat(np.arange(n), d), "feature": self.feature_names * n, "feature_value": cells}
        numbers = {name: (c if c.ndim == 2 else c[:, None].expand(n, d)) for name, c in columns.items()}
        flat = {name: torch.flatten(column).cpu().numpy() for name, column in numbers.items()}
        return pd.DataFrame({**index, "target": np.repeat(self.target, d), **flat})
