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

from xai_torch.data.frames import column_of
from xai_torch.data.schema import Schema
from xai_torch.errors import listing, printable, printable_lines
from xai_torch.wording import counted

_PRINTED_ROWS, _SHOWN_CHARACTERS = 5, 60
_EMPTY_ROW = "Every value of this row is missing, so its result says nothing about it."


def cautions_of(schema: Schema, rows: Tensor) -> list[str]:
    """For each of the encoded `[n, d]` rows, why its result may not be trusted. Empty for an ordinary row."""
    cells = rows.detach().cpu().numpy()
    sentences: list[list[str]] = [[] for _ in cells]
    is_blank = np.isnan(cells)
    for j, feature in enumerate(schema.features):
        if feature.levels is None:
            continue
        for i in np.flatnonzero(feature.is_unknown(cells[:, j])):
            level = feature.decode(cells[i, j])
            is_blank[i, j] = isinstance(level, str) and not level.strip()
            shown = repr(level[:_SHOWN_CHARACTERS] if isinstance(level, str) else level)
            sentences[i].append(
                f"Column {feature.name!r} has the value {shown}, which is unknown to the model."
            )
    return [
        _EMPTY_ROW if is_empty else " ".join(row)
        for row, is_empty in zip(sentences, is_blank.all(1), strict=True)
    ]


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(ABC):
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

    @property
    def caution(self) -> list[str] | str:
        """`[n]` a sentence for each row that has an unknown level or no value at all, and `""` for any other."""
        cautions = cautions_of(self.schema, torch.atleast_2d(self.rows))
        return cautions if self.rows.ndim == 2 else cautions[0]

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
        notes = [f"Note: {printable(note)}" for note in self.notes]
        if self.rows.ndim == 1:
            return printable_lines("\n".join([self._detached()._with_caution(), *notes]))
        blocks = [
            f"Row {i}\n{row._with_caution()}"
            for i, row in enumerate(self._detached()[:_PRINTED_ROWS])
        ]
        if len(self) > _PRINTED_ROWS:
            blocks.append(f"... and {counted(len(self) - _PRINTED_ROWS, 'more row')}")
            if cautioned := [
                i for i, caution in enumerate(self.caution) if caution and i >= _PRINTED_ROWS
            ]:
                blocks.append(
                    f"Caution: of those, these have an unknown level or no value: {listing(cautioned)}."
                )
        return printable_lines("\n\n".join([*(blocks or ["No rows."]), *notes]))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {counted(len(self), 'row')}>\n{self}"

    def to_frame(self) -> pd.DataFrame:
        """The result as a frame. It has the column `caution` if any row has one."""
        batch = self._detached()._as_batch()
        frame, cautions = batch._frame(), batch.caution
        if not any(cautions):
            return frame
        return frame.assign(caution=np.array(cautions, object)[frame["row"].to_numpy()])

    def _with_caution(self) -> str:
        caution = self.caution
        return f"{self._describe()}\nCaution: {caution}" if caution else self._describe()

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
            if (name in arrays and value is not None) or isinstance(value, Tensor | Explanation)
        }

    def _detached(self) -> Self:
        parts: dict[str, Any] = {
            name: own.detach() for name, own in self._per_row().items() if isinstance(own, Tensor)
        }
        return replace(self, **parts)

    def _as_batch(self) -> Self:
        if self.rows.ndim == 2:
            return self

        def lifted(value: Any) -> Any:
            if isinstance(value, Explanation):
                return value._as_batch()
            return value[None] if isinstance(value, Tensor) else np.array([value])

        return replace(self, **{name: lifted(value) for name, value in self._per_row().items()})

    def _long_frame(self, **columns: Tensor) -> pd.DataFrame:
        """A line for each row and feature. A column `[n]` repeats over a row's features."""
        n, d = self.rows.shape
        codes = zip(self.schema.features, self.rows.cpu().numpy().T, strict=True)
        values = [
            column_of(feature, own, np.int64 if feature.whole else None) for feature, own in codes
        ]
        cells = np.stack([column.to_numpy(object) for column in values], 1).ravel()
        index = {
            "row": np.repeat(np.arange(n), d),
            "feature": self.feature_names * n,
            "feature_value": cells,
        }
        numbers = {
            name: (c if c.ndim == 2 else c[:, None].expand(n, d)) for name, c in columns.items()
        }
        flat = {name: torch.flatten(column).cpu().numpy() for name, column in numbers.items()}
        return pd.DataFrame({**index, "target": np.repeat(self.target, d), **flat})
