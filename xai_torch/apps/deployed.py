"""A bundle at work in `serve` and `batch`. A bad row fails alone, and is named."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from xai_torch.apps.options import Opening
from xai_torch.core.explanation import Explanation
from xai_torch.data.datetimes import source_of
from xai_torch.data.elements import is_default_name
from xai_torch.data.features import Feature
from xai_torch.data.layouts import Encoded
from xai_torch.errors import ROW, InputError, ModelError
from xai_torch.io.bundles.checks import WEIGHTS
from xai_torch.io.bundles.explainers import Bundle, open_bundle
from xai_torch.io.models import load_model
from xai_torch.models.outputs import Outputs
from xai_torch.wording import term_name

Column = NDArray[np.float64] | Sequence[Any]
"""Numbers, or a category's levels with None for a missing value."""
T = TypeVar("T")


def open_from_flags(options: Opening, device: str) -> Bundle:
    model = None if options.model is None else load_model(options.model, options.trust)
    bundle = open_bundle(options.bundle, model, device, {}, progress=False)
    saved = bundle.contents.manifest.get("model", {}).get("outputs", {}).get("kind", options.output)
    if options.output not in (None, saved):
        raise InputError(
            f"--output {options.output} does not fit: the bundle was saved with {saved}."
        )
    return bundle


def weight_names(result: Explanation) -> list[str]:
    """The players, or a NIM's terms."""
    return list(map(term_name, result.terms)) if hasattr(result, "terms") else result.feature_names


class RowError(NamedTuple):
    """Why a row cannot be explained.

    Attributes:
        template: It holds `ROW` where it names the row.
        is_private: It is the model's own failure, and may show the values of the bundle's rows,
            which were mixed into this one.
    """

    column: str | None
    template: str
    is_private: bool = False

    @classmethod
    def of(cls, error: Exception) -> "RowError":
        template = getattr(error, "_template", None) or str(error)
        return cls(getattr(error, "_column", None), template, isinstance(error, ModelError))

    def message(self, row: int) -> str:
        if ROW in self.template:
            return self.template.replace(ROW, str(row))
        return f"Row {row}: {self.template}"


class RowExplainer:
    """Explains rows from outside. Use it inside `forgetting(schema)`, from one thread at a time.

    Attributes:
        columns: Those that a row must have.
        sample: The result for the bundle's own stored row, which shows every field.
        middles: For each feature of times, the middle of their range in the bundle's data.
        outputs: What the model's outputs mean.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.explainer, contents = bundle
        self.kind = contents.manifest["explainer"]
        self.version = contents.version
        if self.kind not in WEIGHTS:
            raise InputError(
                f"This bundle holds a {self.kind}, which explains no single row. Save its NIM, or "
                "a local explainer."
            )
        self._device = (self.explainer if self.kind == "NIM" else self.explainer._box).device
        target = self.explainer._target if self.kind == "NIM" else self.explainer._game.target
        self.outputs: Outputs = target.outputs
        self.sample = self._explain(contents.tensors["checks"]["row"])
        self.schema = self.sample.schema
        self._own_columns = [column for column in self.schema.columns if not column.is_date_part]
        # In requests and files, the elements of an image or a sequence go by position.
        are_elements = not self.schema.is_table
        self.columns = [
            replace(column, name=f"x{j}")
            if are_elements and is_default_name(column.name)
            else column
            for j, column in enumerate(self._own_columns)
        ]
        self.middles = {}
        for j, feature in enumerate(self.schema.features if self.schema.is_table else ()):
            edges = contents.tensors.get("reference", {}).get(f"edges.{j}")
            if feature.datetime and edges is not None and len(edges):
                self.middles[feature.name] = float(edges[0] + edges[-1]) / 2
        self.is_slow = self.kind in ("PAXp", "LogicSHAP", "IntegratedGradients")

    def explained(
        self, cells: Sequence[Column], errors: dict[int, RowError], read: Callable[[Explanation], T]
    ) -> Iterator[tuple[list[int], T]]:
        """Row numbers with what is `read` of their result, for the rows without an error.

        New errors are added, also those of `read`, which may call the model.
        """
        codes = self._codes(cells, errors)
        # A part that fails is halved, until the bad rows stand alone.
        waiting = [[row for row in range(len(codes)) if row not in errors]]
        while waiting and waiting[-1]:
            rows = waiting.pop()
            try:
                found = read(self._explain(self.schema._gather(torch.from_numpy(codes[rows]))))
            except (InputError, ModelError) as error:
                if len(rows) == 1:
                    errors[rows[0]] = RowError.of(error)
                else:
                    waiting += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
            else:
                yield rows, found

    def _explain(self, rows: torch.Tensor) -> Explanation:
        result: Explanation = self.explainer.explain(Encoded(rows.to(self._device)))
        return result

    def _codes(self, cells: Sequence[Column], errors: dict[int, RowError]) -> NDArray[np.float64]:
        names = (column.name for column in self._own_columns)
        given: dict[str, Any] = dict(zip(names, cells, strict=True))
        codes = np.empty((len(cells[0]), len(self.schema.columns)))
        for j, column in enumerate(self.schema.columns):
            values: Any
            if column.is_date_part:
                values = self.schema._date_part(column.name, given[source_of(column.name)[0]])
            else:
                values = given[column.name]
            if column.levels is not None:
                values = [_code(column, level, row, errors) for row, level in enumerate(values)]
            codes[:, j] = values
        return codes


def _code(column: Feature, level: Any, row: int, errors: dict[int, RowError]) -> float:
    try:
        return np.nan if row in errors or pd.isna(level) else column.code(level)
    except InputError as error:
        errors[row] = RowError.of(error)
        return np.nan
