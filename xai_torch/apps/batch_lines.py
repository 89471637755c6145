"""What `batch` writes of a result: its fields, or with `--reasons` the table of reasons."""

from typing import Any

import pandas as pd
from torch import Tensor

from xai_torch.abductive.explainer import PAXp
from xai_torch.abductive.result import Reasons, wording
from xai_torch.apps.deployed import RowExplainer, weight_names
from xai_torch.apps.disclosure import Disclosure, with_round_changes
from xai_torch.apps.options import Batching
from xai_torch.apps.phrases import Phrases
from xai_torch.apps.reason_table import reason_table
from xai_torch.core.explanation import Explanation
from xai_torch.data.layouts import Encoded
from xai_torch.errors import InputError
from xai_torch.rules.language import split_rules
from xai_torch.viz.record import plain, shown_fields

_NULLABLE = {"b": "boolean", "i": "Int64", "u": "Int64", "f": "Float64"}


def field_lines(result: Explanation) -> pd.DataFrame:
    """A line a row. A field with a value for each player has a column each, as `values:age`."""
    columns: dict[str, Any] = {}
    per_row = result._per_row()
    names = weight_names(result)
    for field in filter(per_row.__contains__, shown_fields(result)):
        values = per_row[field]
        values = values.cpu().numpy() if isinstance(values, Tensor) else values
        parts = {field: values}
        if "interval" in field:
            parts = {f"{field}_low": values[..., 0], f"{field}_high": values[..., 1]}
        for prefix, part in parts.items():
            if part.ndim == 1:
                columns[prefix] = _nullable(part)
            else:
                for name, column in zip(names, part.T, strict=True):
                    columns[f"{prefix}:{name}"] = _nullable(column)
    if isinstance(result, Reasons):
        columns["reason"] = pd.array([", ".join(wording(row)[0]) for row in result], "string")
    columns["caution"] = pd.array([text or None for text in result.caution], "string")
    return pd.DataFrame(columns)


def _nullable(values: Any) -> Any:
    if values.dtype.kind in _NULLABLE:
        return pd.array(values, _NULLABLE[values.dtype.kind])
    return pd.array([None if value is None else str(value) for value in plain(values)], "string")


class ReasonLines:
    """The bundle's explainer ranks the reasons. The recourse is sought on its model and rows.

    Attributes:
        notes: Why there is no recourse, if that was not the user's choice.
    """

    def __init__(self, deployed: RowExplainer, options: Batching) -> None:
        self._deployed = deployed
        self._fixed = options.fixed
        sample = deployed.sample
        if sample.predicted_class[0] is None:
            raise InputError(
                "This NIM was fitted to one class of many, or to several labels, so it makes no "
                "decision to give reasons for. Use the bundle of another method."
            )
        self.phrases = Phrases.of(options.phrases, sample.feature_names, deployed.outputs)
        self.notes = []
        self._paxp = self._disclosure = None
        if deployed.kind == "NIM":
            self.notes.append(
                "A NIM's bundle holds no model, so the decisions are the surrogate's own, and "
                "there is no recourse."
            )
        elif options.recourse:
            self._paxp = _recourse_finder(deployed.explainer)
            schema = self._paxp._box.schema
            if not (schema.is_bag or self._paxp._by_entries):
                # Each line may go to another person, so no row counts as known to its reader.
                data = self._paxp._engine.data
                self._disclosure = Disclosure(schema, [data], data[:0])

    @property
    def is_slow(self) -> bool:
        return self._paxp is not None

    def __call__(self, result: Explanation) -> pd.DataFrame:
        contrast = None
        if self._paxp is not None:
            contrast = self._paxp.contrast(Encoded(result.rows), self._fixed)
            contrast = with_round_changes(self._paxp, contrast)
        if self._disclosure is not None:
            contrast = self._disclosure.written({"contrast": contrast})["contrast"]
        deployed = self._deployed
        return reason_table(result, deployed.explainer, deployed.outputs, contrast, self.phrases)


def _recourse_finder(explainer: Any) -> PAXp:
    if isinstance(explainer, PAXp):
        return explainer
    options = explainer._options
    shared = {name: options[name] for name in ("players", "target", "random_state")}
    rules = split_rules(options.get("rules"))[0]
    return PAXp(explainer._box, Encoded(explainer._possible), rules=rules, progress=False, **shared)
