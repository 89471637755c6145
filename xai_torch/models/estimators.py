"""Any estimator as a `BlackBox`: converted where that is checked to be right, else on the host."""

import copy
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from xai_torch.data.frames import as_frame, is_named
from xai_torch.data.inference import Hints, require_size, without_hints_on
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema, infer_schema, opened
from xai_torch.errors import InputError
from xai_torch.models import boosters, probes
from xai_torch.models.box import BlackBox
from xai_torch.models.callables import in_batches
from xai_torch.models.columns import match_columns, scores_of
from xai_torch.models.host import EstimatorCall, host_of, parts_of, unwrapped
from xai_torch.models.lowering.heads import NoTensorForm
from xai_torch.models.lowering.plan import Plan, Unfaithful
from xai_torch.models.lowering.steps import Arrival
from xai_torch.models.probes import require_same_data
from xai_torch.models.trees import TreeEnsemble
from xai_torch.models.trials import levels_behind_steps, levels_by_trial, unread_note

_SOME_ROWS = 0.05


class Estimator:
    """A fitted estimator, Pipeline or booster, matched to a table."""

    def __init__(self, model: Any, data: Table, hints: Hints) -> None:
        if isinstance(model, BaseEstimator):
            try:
                check_is_fitted(model.estimator if _skips_its_fit(model) else model)
            except NotFittedError as error:
                raise InputError(
                    f"This {type(model).__name__} is not fitted. Call its `fit` first."
                ) from error
        self._model = estimator_of(model)
        self._name = _name_of(model)
        if not is_named(data):
            require_size(data, hints)
        self._scores = partial(in_batches, partial(scores_of, self._model), hints.batch_size)
        self._matched = match_columns(self._model, self._scores, data)
        self.hints = without_hints_on(hints, self._matched.labels, self._matched.unread)
        require_size(self._matched.data, hints)
        sample, positions = self._matched.sample()
        self._plan = Plan(self._model, sample, positions)
        if not self._plan.may_lower:
            self._find_other_levels(positions)

    def _find_other_levels(self, positions: list[int]) -> None:
        """Those of the columns that no encoder is seen to read directly."""
        known, is_array = self._plan.known, isinstance(self.data, np.ndarray)
        if not (is_array or is_named(self.data)):
            return

        def taken(rows: Table) -> Table:
            return self._matched.as_taken(rows.to_numpy(object) if is_array else rows)

        def arrivals_of(rows: pd.DataFrame) -> list[Arrival]:
            return Plan(self._model, taken(rows), positions).arrivals

        def settled() -> list[int]:
            return [
                j for j, vocabularies in known.items() if any(one.levels for one in vocabularies)
            ]

        frame = as_frame(self.data)
        if self._plan.arrivals:
            known.update(levels_behind_steps(arrivals_of, frame, settled()))
        data = frame if is_array else self.data
        known.update(levels_by_trial(lambda rows: self._scores(taken(rows)), data, settled()))

    @property
    def data(self) -> Table:
        """The table, cut to the estimator's columns."""
        return self._matched.data

    def known_levels(self) -> dict[str, list[Any]]:
        """The levels that the model's encoders know, for a frame's columns."""
        names, known = list(as_frame(self.data).columns), self._plan.known
        return {
            names[j]: [level for vocabulary in known[j] for level in vocabulary.levels]
            for j in known
            if j < len(names)
        }

    def schema(self) -> Schema:
        known = self._plan.known
        closed = [
            column
            for column, vocabularies in known.items()
            if any(one.closed for one in vocabularies)
        ]
        unread = [(position, None) for position in self._matched.unread]
        # Whatever is converted makes floats of all the numbers that no encoder reads.
        schema = infer_schema(
            self.data, self.hints, known, takes_integers=not self._plan.may_lower, unread=unread
        )
        return opened(schema, closed)

    def require_same_data(self, schema: Schema, rows: Tensor) -> None:
        """`rows` are all of the data, encoded. A conversion is checked on the same decoded rows."""
        core = self._host.over(schema).core
        require_same_data(core, core.direct, schema, self.data, rows)

    def box(self, schema: Schema, rows: Tensor) -> BlackBox:
        """A box on the CPU. `rows` are encoded rows of the data, to probe with."""
        name, cpu = self._name, rows.device
        predict = EstimatorCall(self._model, schema, self._matched.columns)
        predict.batch_size = self.hints.batch_size
        self._host = host = host_of(predict, rows)
        _, verified = probes.probe(host.core, schema, rows)
        notes = (*host.notes, *self._unseen_notes(schema, rows), *unread_note(len(schema.unread)))
        try:
            converted = self._plan.lower(host, rows)
        except NoTensorForm as cause:
            note = f"{name} runs on the host, which is slower, because {cause}."
            if isinstance(cause, Unfaithful):
                warnings.warn(note, stacklevel=4)
            return BlackBox(schema, host.core, host.outputs, name, cpu, (verified,), (*notes, note))
        claim = f"The converted {name} matches the original on {converted.probes:,} probe rows"
        if isinstance(converted.core, TreeEnsemble):
            claim += ", which include values on and next to its thresholds"
        checks = verified, f"{claim}."
        notes += converted.notes
        return BlackBox(
            converted.schema, converted.core, converted.outputs, name, cpu, checks, notes
        )

    def _unseen_notes(self, schema: Schema, rows: Tensor) -> list[str]:
        """An encoder that ignores unknown levels hides a misspelt or miscoded column."""
        notes, cells = [], schema.spread(rows)
        for j, vocabularies in self._plan.known.items():
            column = schema.columns[j]
            known = [level for one in vocabularies if not one.partial for level in one.levels]
            values = [column.decode(code) for code in cells[:, j].tolist()]
            is_known = {*known, None}
            share = sum(value not in is_known for value in values) / len(values)
            if known and share >= _SOME_ROWS:
                levels = replace(column, levels=tuple(known)).level_listing(repr)
                notes.append(
                    f"In about {share:.0%} of the rows, column {column.name!r} has a value that "
                    f"the model never met, and it treats all those alike. It knows {levels}."
                )
                if share > 0.5:
                    warnings.warn(notes[-1], stacklevel=5)
        return notes


def _skips_its_fit(model: Any) -> bool:
    """A fixed threshold works without a fit of its own, if its model has had one."""
    return type(model) is FixedThresholdClassifier and not hasattr(model, "estimator_")


def estimator_of(model: Any) -> Any:
    if _skips_its_fit(model):
        # A copy with what a fit would have set.
        model = copy.copy(model)
        model.estimator_ = model.estimator
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(model.estimator, name):
                setattr(model, name, getattr(model.estimator, name))
    return boosters.BareBooster(model) if boosters.is_bare(model) else unwrapped(model)


def _name_of(model: Any) -> str:
    if boosters.is_bare(model):
        libraries = {"xgboost": "XGBoost", "lightgbm": "LightGBM", "catboost": "CatBoost"}
        return f"{libraries[str(boosters.library_of(model))]} booster"
    steps, last = parts_of(model)
    return f"{type(last).__name__} pipeline" if steps else type(last).__name__
