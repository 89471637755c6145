"""Rows from outside through a bundle's explainer. A bad row fails alone, and is named."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from xai_torch.core.explanation import Explanation
from xai_torch.data.dates import source_of
from xai_torch.data.features import Feature
from xai_torch.data.layouts import Encoded
from xai_torch.errors import ROW, InputError, ModelError
from xai_torch.io.bundles.kinds import WEIGHTS
from xai_torch.io.bundles.loading import Bundle

Column = NDArray[np.float64] | Sequence[Any]
"""Numbers, or a category's levels with None for a gap."""


class Fault(NamedTuple):
    """Why a row cannot be explained. `template` holds `ROW` where it names the row.

    The model's own failure `is_private`: it may show the values of the bundle's rows, which were mixed into this one.
    """

    column: str | None
    template: str
    is_private: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        template = getattr(error, "_template", None) or str(error)
        return cls(getattr(error, "_column", None), template, isinstance(error, ModelError))

    def message(self, row: int) -> str:
        return (
            self.template.replace(ROW, str(row))
            if ROW in self.template
            else f"Row {row}: {self.template}"
        )


class Intake:
    """Use it inside `forgetting(schema)`, from one thread at a time.

    Attributes:
        columns: Those that a row must have.
        sample: The result for the bundle's own stored row, which shows every field.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.kind, self.version = bundle.contents.manifest["explainer"], bundle.contents.version
        if self.kind not in WEIGHTS:
            raise InputError(
                f"This bundle holds a {self.kind}, which explains no single row. Save its NIM, or a local explainer."
            )
        self.explainer = explainer = bundle.explainer
        self._device = explainer.centre.device if self.kind == "NIM" else explainer._box.device
        self.sample: Explanation = explainer.explain(
            Encoded(bundle.contents.tensors["checks"]["row"].to(self._device))
        )
        self.schema = self.sample.schema
        self.columns = [column for column in self.schema.columns if not column.is_date_part]
        self.is_slow = self.kind in ("PAXp", "LogicSHAP")

    def explained(
        self, cells: Sequence[Column], faults: dict[int, Fault]
    ) -> Iterator[tuple[list[int], Explanation]]:
        """Row numbers with their result, for the rows that have no fault. Further faults are added."""
        given: dict[str, Any] = {
            column.name: own for column, own in zip(self.columns, cells, strict=True)
        }
        for part in (own for own in self.schema.columns if own.is_date_part):
            values = self.schema._date_part(part.name, given[source_of(part.name)[0]])
            given[part.name] = (
                values if part.levels is None else [None if pd.isna(own) else own for own in values]
            )
        codes = np.empty((len(cells[0]), len(given)))
        for j, column in enumerate(self.schema.columns):
            own = given[column.name]
            codes[:, j] = (
                own
                if column.levels is None
                else [_code(column, level, row, faults) for row, level in enumerate(own)]
            )
        waiting = [[row for row in range(len(codes)) if row not in faults]]
        while waiting:
            if not (rows := waiting.pop()):
                continue
            try:
                encoded = self.schema._gather(torch.from_numpy(codes[rows]))
                result = self.explainer.explain(Encoded(encoded.to(self._device)))
            except (InputError, ModelError) as error:
                if len(rows) == 1:
                    faults[rows[0]] = Fault.of(error)
                else:
                    waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
            else:
                yield rows, result


def _code(column: Feature, level: Any, row: int, faults: dict[int, Fault]) -> float:
    try:
        return np.nan if level is None or row in faults else column.code(level)
    except InputError as error:
        faults[row] = Fault.of(error)
        return np.nan
