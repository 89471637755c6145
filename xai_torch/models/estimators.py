"""Any estimator as a `BlackBox`: converted where that is checked to be right, else on the host."""

import copy
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.preprocessing import MaxAbsScaler, RobustScaler, StandardScaler
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from xai_torch.data.containers import DICTS, container_of
from xai_torch.data.frames import FrameLayout, as_frame, is_named
from xai_torch.data.inference import MAX_FEATURES, Hints, require_size, without_hints_on
from xai_torch.data.infinities import INFINITY
from xai_torch.data.layouts import Table, tensor_parts
from xai_torch.data.matrices import is_sparse
from xai_torch.data.schema import Schema, infer_schema, opened
from xai_torch.errors import InputError, ModelError
from xai_torch.models import boosters, probes
from xai_torch.models.bag_trees import BagTrees
from xai_torch.models.bags import on_columns
from xai_torch.models.blends import ensembles_in
from xai_torch.models.box import BlackBox
from xai_torch.models.callables import in_batches
from xai_torch.models.columns import keys_read, match_columns, scores_of, text_readings
from xai_torch.models.host import EstimatorCall, Host, parts_of, unwrapped
from xai_torch.models.lowering.heads import NoTensorForm
from xai_torch.models.lowering.plan import Converted, Plan, Unfaithful, difference
from xai_torch.models.probes import require_same_data
from xai_torch.models.readings import host_of
from xai_torch.models.trees import TreeEnsemble
from xai_torch.models.trials import (
    Arrival,
    levels_behind_steps,
    levels_by_trial,
    tells_zero_from_absent,
    text_columns,
    unread_note,
)

_SOME_ROWS, _BAG_ROWS = 0.05, 64
_WHOLE_TEXT = "A text is one feature here. `xt.explain_text` explains it word by word."
# They leave a sparse matrix with the entries that it has.
_SCALERS = (MaxAbsScaler, RobustScaler, StandardScaler)
_INFINITE_ROWS, _INFINITE_SHARE = 64, 0.3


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
        keys = keys_read(self._model) if container_of(self.data) == DICTS else None
        self.hints = replace(self.hints, keys=keys, absent_is_missing=self._absent_is_missing())
        sample, positions = self._matched.sample(self._model)
        if not parts_of(self._model)[0]:
            sample = _as_last_step_gets(self._model, sample)
        # A bag has too many columns to follow each, unless there are trees to convert.
        is_bag = len(positions) > MAX_FEATURES and is_sparse(self.data)
        self._sample = sample
        self._plan = Plan(
            self._model, sample, [] if is_bag else positions, self.hints.absent_is_missing
        )
        if tensor_parts(self.data) is not None or is_sparse(self.data):
            return
        frame = as_frame(self.data)
        if not self._plan.may_lower:
            self._find_other_levels(frame, positions)
        texts = set(text_columns(frame))
        if any(label in texts and j not in self._plan.known for j, label in enumerate(frame)):
            readings = text_readings(self._model, sample, positions, self._plan.may_lower)
            self.hints = replace(self.hints, reads_as=readings)

    def _absent_is_missing(self) -> bool:
        """Whether an entry that a sparse matrix leaves out is something else than a stored 0."""
        if is_sparse(self.data) and not sparse.issparse(self.data):
            # XGBoost fills sparse columns in.
            return False
        steps, last = parts_of(self._model)
        keeps_entries = sparse.issparse(self.data) and all(type(one) in _SCALERS for one in steps)
        is_xgboost = boosters.library_of(last if keeps_entries else self._model) == "xgboost"
        return is_xgboost or tells_zero_from_absent(self._scores, self.data)

    def _find_other_levels(self, frame: pd.DataFrame, positions: list[int]) -> None:
        """Those of the columns that no encoder is seen to read directly."""
        known, is_array = self._plan.known, isinstance(self.data, np.ndarray)
        if container_of(self.data) or not (is_array or is_named(self.data)):
            return

        def taken(rows: Table) -> Table:
            return self._matched.as_taken(rows.to_numpy(object) if is_array else rows)

        def arrivals_of(rows: pd.DataFrame) -> list[Arrival]:
            return Plan(self._model, taken(rows), positions).arrivals

        def settled() -> list[int]:
            return [
                j for j, vocabularies in known.items() if any(one.levels for one in vocabularies)
            ]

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

    def known_hashes(self) -> dict[str, set[int]]:
        """The same for CatBoost's categories, whose levels it keeps as hashes."""
        names = list(as_frame(self.data).columns)
        return {names[j]: hashes for j, hashes in self._plan.hashes.items() if 0 <= j < len(names)}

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

    def require_same_data(self, schema: Schema, rows: Tensor, positions: list[int]) -> None:
        """`rows` are all of the data, encoded. A conversion is checked on the same decoded rows."""
        core = self._host.over(schema).core
        require_same_data(core, core.direct, schema, self.data, rows, positions)

    def box(self, schema: Schema, rows: Tensor) -> BlackBox:
        """A box on the CPU. `rows` are encoded rows of the data, to probe with."""
        name, cpu = self._name, rows.device
        predict = EstimatorCall(self._model, schema, self._matched.columns)
        predict.batch_size = self.hints.batch_size
        self._host = host = host_of(predict, rows, self.data)
        _, verified = probes.probe(host.core, schema, rows)
        notes = unread_note(len(schema.unread))
        if "text" in self.hints.reads_as.values():
            notes += (_WHOLE_TEXT,)
        if schema.is_bag:
            claims = verified, *self._add_trees(host, rows)
            return BlackBox(schema, host.core, host.outputs, name, cpu, claims, host.notes)
        try:
            converted = self._plan.lower(host, rows)
        except NoTensorForm as cause:
            note = f"{name} runs on the host, which is slower, because {cause}."
            if isinstance(cause, Unfaithful):
                warnings.warn(note, stacklevel=4)
            notes = (*host.notes, *self._unseen_notes(schema, rows), *notes, note)
            return BlackBox(schema, host.core, host.outputs, name, cpu, (verified,), notes)
        checks = verified, _claim(name, converted)
        notes = (*host.notes, *self._unseen_notes(converted.schema, rows), *notes, *converted.notes)
        schema = converted.schema
        if not (schema.infinite_columns or _takes_infinities(converted, host, rows)):
            schema = replace(schema, infinite_columns=None)
        return BlackBox(schema, converted.core, converted.outputs, name, cpu, checks, notes)

    def _add_trees(self, host: Host, rows: Tensor) -> list[str]:
        """Give a bag's core its trees, converted on the columns that they test, and say so."""
        bag, tested = host.core.schema, getattr(self._plan, "tested_columns", [])
        is_direct = sparse.issparse(self.data) and not parts_of(self._model)[0]
        if not (is_direct and 0 < len(tested) <= MAX_FEATURES):
            return []
        schema = on_columns(bag, tested, False)
        features = tuple(replace(feature, seen_only=False) for feature in schema.features)
        schema, positions = replace(schema, features=features), np.full(bag.input_shape[0], -1)
        positions[tested] = np.arange(len(tested))
        assert isinstance(bag.layout, FrameLayout)
        cells = schema.encode(bag.layout.entries(bag.features, rows[:_BAG_ROWS].numpy()))
        try:
            plan = Plan(self._model, self._sample, positions.tolist())
            converted = plan.lower(host.over(schema), cells)
        except NoTensorForm:
            return []
        ours, theirs = converted.outputs, host.outputs
        is_alike = (ours.kind, ours.width, ours.border) == (
            theirs.kind,
            theirs.width,
            theirs.border,
        )
        if not (is_alike and type(converted.core) is TreeEnsemble):
            return []
        vars(host.core)["bag_trees"] = BagTrees(converted.core, np.array(tested))
        return [_claim(self._name, converted)]

    def _unseen_notes(self, schema: Schema, rows: Tensor) -> list[str]:
        """An encoder that ignores unknown levels hides a misspelt or miscoded column."""
        notes, cells = [], schema.spread(rows)
        for j, vocabularies in self._plan.known.items():
            column = schema.columns[j]
            known = [level for one in vocabularies if not one.partial for level in one.levels]
            if j in self._plan.hashes and column.unknown_levels:
                # CatBoost lists no levels, but its conversion shows which of them it never met.
                known += [one for one in column.levels or () if one not in column.unknown_levels]
            values = [column.decode(code) for code in cells[:, j].tolist()]
            is_known = {*known, None}
            share = sum(value not in is_known for value in values) / len(values)
            if (known or column.unknown_levels) and share >= _SOME_ROWS:
                levels = replace(column, levels=tuple(known)).level_listing(repr)
                notes.append(
                    f"In about {share:.0%} of the rows, column {column.name!r} has a value that "
                    "the model never met, and it treats all those alike."
                    + (f" It knows {levels}." if known else "")
                )
                if share > 0.5:
                    warnings.warn(notes[-1], stacklevel=5)
        return notes


def _claim(name: str, converted: Converted) -> str:
    claim = f"The converted {name} matches the original on {converted.probes:,} probe rows"
    if ensembles_in(converted.core):
        claim += ", which include values on and next to its thresholds"
    return f"{claim}."


def _as_last_step_gets(estimator: Any, sample: Table) -> Table:
    """Whether it is sparse decides what a conversion makes of a 0 and of a missing value."""
    if boosters.library_of(estimator):
        # XGBoost's absent entries are encoded as missing values already.
        is_xgboost = boosters.library_of(estimator) == "xgboost"
        return sample.tocsr()[:1].toarray() if is_xgboost and sparse.issparse(sample) else sample
    # scikit-learn makes a matrix of a frame whose columns are all sparse.
    return sparse.csr_array(sample.to_numpy(float)) if hasattr(sample, "sparse") else sample


def _takes_infinities(converted: Converted, host: Host, rows: Tensor) -> bool:
    """Whether the original does, and the conversion then agrees. The data has none to show it."""
    if not ensembles_in(converted.core):
        return False
    schema, random = host.core.schema, np.random.default_rng(0)
    cells = rows[:_INFINITE_ROWS].numpy()
    is_number = np.array([not (one.is_discrete or one.datetime) for one in schema.features])
    is_changed = is_number & (random.random(cells.shape) < _INFINITE_SHARE)
    infinities = random.choice([-INFINITY, INFINITY], cells.shape)
    tried = torch.from_numpy(np.where(is_changed, infinities, cells))
    host = host.over(replace(schema, infinite_columns=set(range(len(schema.columns)))))
    try:
        with warnings.catch_warnings(action="ignore"):
            return not difference(
                converted.core, converted.outputs, host, tried, converted.tolerance
            )
    except ModelError:
        return False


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
