"""Follows each column of a table through a pipeline's steps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import compose, impute, pipeline, preprocessing
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import _safe_indexing, check_array, get_tags

from xai_torch.data.features import Vocabulary
from xai_torch.data.frames import as_frame
from xai_torch.models.arithmetic import SINGLE, Chain, Op
from xai_torch.models.boosters import CategoryCodes, CategoryHashes
from xai_torch.models.trials import Arrival

_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)
_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)


@dataclass(frozen=True)
class Lane:
    """A column between two steps.

    Attributes:
        column: The table's column that it depends on; -1 after a step that cannot be followed.
        chain: What has been done to it, if it is a number. A category's values are found by running
            the steps.
        is_changed: It no longer holds the user's own values.
        is_encoded: It has passed an encoder, so all unknown levels look alike.
        keeps_missing: A missing value in the table is still missing here.
        placeholders: The values, such as "?", that an imputer has replaced.
    """

    column: int
    chain: Chain = ()
    is_changed: bool = False
    is_encoded: bool = False
    keeps_missing: bool = True
    placeholders: tuple[Any, ...] = ()


class Tracer:
    """Collects what the steps know of the table's columns.

    Attributes:
        known: What each encoder knows of the column that it reads.
        refuses_missing: Columns whose missing values reach a step that takes none.
        obstacles: Steps that have no tensor form.
        arrivals: For each column that an encoder reads behind such a step, its levels and what it
            got of the sample.
    """

    def __init__(self) -> None:
        self.known: dict[int, list[Vocabulary]] = defaultdict(list)
        self.refuses_missing: set[int] = set()
        self.obstacles: list[str] = []
        self.arrivals: list[Arrival] = []

    def follow(
        self, steps: Iterable[Any], lanes: list[Lane], sample: Any
    ) -> tuple[list[Lane], Any]:
        """The lanes after the steps, and what the steps make of a few rows."""
        for step in steps:
            if isinstance(step, pipeline.Pipeline):
                lanes, sample = self.follow([part for _, part in step.steps], lanes, sample)
            elif not (step is None or isinstance(step, str)):
                lanes, sample = self._through(step, lanes, sample), step.transform(sample)
        return lanes, sample

    def encode(self, lanes: Sequence[Lane], vocabularies: Mapping[int, Vocabulary]) -> list[Lane]:
        """Record that some lanes are read as categories."""
        lanes = list(lanes)
        for j, vocabulary in vocabularies.items():
            lane = lanes[j]
            levels = [level for level in vocabulary.levels if not pd.isna(level)]
            if lane.column >= 0:
                known = replace(vocabulary, levels=(*levels, *lane.placeholders))
                self.known[lane.column].append(Vocabulary() if lane.is_changed else known)
            is_encoded = lane.is_encoded or not lane.is_changed
            lanes[j] = replace(lane, is_changed=True, is_encoded=is_encoded)
        return lanes

    def refuse_missing(self, lanes: Iterable[Lane]) -> None:
        self.refuses_missing |= {lane.column for lane in lanes if lane.keeps_missing}

    def through_last(self, step: Any, lanes: list[Lane], sample: Any) -> list[Lane]:
        """The lanes after a step whose output is not needed, so that it may refuse the sample."""
        return self._through(step, lanes, sample)

    def _through(self, step: Any, lanes: list[Lane], sample: Any) -> list[Lane]:
        if isinstance(step, compose.ColumnTransformer | pipeline.FeatureUnion):
            return self._branched(step, lanes, sample)
        if isinstance(step, _ENCODERS):
            self._note_arrivals(dict(enumerate(step.categories_)), lanes, sample)
            return self._encoded(step, lanes)
        if isinstance(step, CategoryCodes):
            levels = {j: vocabulary.levels for j, vocabulary in step.vocabularies.items()}
            self._note_arrivals(levels, lanes, sample)
            if isinstance(step, CategoryHashes):
                self.refuse_missing(lanes[j] for j in levels)
            return self.encode(lanes, step.vocabularies)
        if isinstance(step, _SCALERS):
            return _scaled(step, lanes, sample)
        if isinstance(step, impute.SimpleImputer | impute.MissingIndicator):
            if not pd.isna(step.missing_values):
                self.refuse_missing(lanes)
            is_imputer = isinstance(step, impute.SimpleImputer)
            return _imputed(step, lanes, sample) if is_imputer else _flags(step, lanes)
        if isinstance(step, SelectorMixin):
            if not get_tags(step).input_tags.allow_nan:
                self.refuse_missing(lanes)
            return [lanes[j] for j in step.get_support(indices=True)]
        # A fitted ColumnTransformer spells "passthrough" so, and a histogram booster its own.
        if isinstance(step, preprocessing.FunctionTransformer) and (
            getattr(step.func, "func", step.func) in (None, check_array)
        ):
            return lanes
        self.obstacles.append(type(step).__name__)
        return [Lane(-1)] * (*np.shape(step.transform(sample))[1:], 1)[0]

    def _note_arrivals(self, levels: Mapping[int, Any], lanes: list[Lane], sample: Any) -> None:
        lost = [j for j in levels if lanes[j].column < 0]
        if lost and not sparse.issparse(sample):
            frame = as_frame(sample)
            self.arrivals += [
                Arrival(tuple(np.array(levels[j], object)), frame.iloc[:, j].to_numpy(object))
                for j in lost
            ]

    def _branched(self, step: Any, lanes: list[Lane], sample: Any) -> list[Lane]:
        joined = []
        is_union = isinstance(step, pipeline.FeatureUnion)
        for name, branch, *columns in step.transformer_list if is_union else step.transformers_:
            positions = range(len(lanes)) if is_union else step._transformer_to_input_indices[name]
            if (isinstance(branch, str) and branch == "drop") or not len(positions):
                continue
            part = sample if is_union else _safe_indexing(sample, columns[0], axis=1)
            after, part = self.follow([branch], [lanes[j] for j in positions], part)
            weight = (step.transformer_weights or {}).get(name, 1)
            if weight <= 0:
                self.obstacles.append("transformer_weights")
            if weight != 1:
                after = _changed(after, [("multiply", weight)], _is_single(part))
            joined += after
        return joined

    def _encoded(self, step: Any, lanes: list[Lane]) -> list[Lane]:
        is_closed = getattr(step, "handle_unknown", None) == "error"
        known = [Vocabulary(tuple(levels.tolist()), is_closed) for levels in step.categories_]
        if is_closed:
            pairs = zip(lanes, step.categories_, strict=True)
            self.refuse_missing(lane for lane, levels in pairs if not pd.isna(levels).any())
        is_multiclass = getattr(step, "target_type_", "") == "multiclass"
        widths = [len(step.classes_) if is_multiclass else 1] * len(lanes)
        if isinstance(step, preprocessing.OneHotEncoder):
            widths = step._n_features_outs
        encoded = zip(self.encode(lanes, dict(enumerate(known))), widths, strict=True)
        return [replace(lane, keeps_missing=False) for lane, width in encoded for _ in range(width)]


def _scaled(step: Any, lanes: list[Lane], sample: Any) -> list[Lane]:
    """The very operations of each scaler, since their rounding decides a tree's route."""
    is_single = _is_single(step.transform(sample))
    ops: list[tuple[str, Any]] = []
    if isinstance(step, preprocessing.MinMaxScaler):
        ops = [("multiply", step.scale_), ("add", step.min_)]
    else:
        centre = step.mean_ if getattr(step, "with_mean", False) else getattr(step, "center_", None)
        casts = is_single and isinstance(step, preprocessing.StandardScaler)
        dtype = np.float32 if casts else np.float64
        if centre is not None:
            ops.append(("add", -centre.astype(dtype)))
        if step.scale_ is not None and sparse.issparse(sample):
            ops.append(("multiply", 1 / step.scale_))
        elif step.scale_ is not None:
            ops.append(("divide", step.scale_.astype(dtype)))
    if getattr(step, "clip", False):
        ops += zip(("at_least", "at_most"), getattr(step, "feature_range", (-1, 1)), strict=True)
    return _changed(lanes, ops, is_single)


def _changed(lanes: list[Lane], ops: Sequence[tuple[str, Any]], is_single: bool) -> list[Lane]:
    """Each of `ops` has one constant for all lanes, or one for each."""
    rounding = [SINGLE] if is_single else []
    constants = [(kind, np.broadcast_to(values, len(lanes)).tolist()) for kind, values in ops]
    changed = []
    for j, lane in enumerate(lanes):
        chain = [*lane.chain, *rounding]
        for kind, values in constants:
            chain += [(kind, values[j]), *rounding]
        changed.append(replace(lane, chain=tuple(chain), is_changed=True))
    return changed


def _imputed(step: Any, lanes: list[Lane], sample: Any) -> list[Lane]:
    rounding = [SINGLE] if _is_single(step.transform(sample)) else []
    placeholders = () if pd.isna(step.missing_values) else (step.missing_values,)
    filled = [
        replace(
            lane,
            chain=(*lane.chain, *_blank(step), ("fill", _number(value)), *rounding),
            keeps_missing=False,
            placeholders=(*lane.placeholders, *placeholders),
        )
        for lane, value in zip(lanes, step.statistics_.tolist(), strict=True)
        # A column that was empty in training is dropped.
        if step.keep_empty_features or value == value
    ]
    return filled + (_flags(step.indicator_, lanes) if step.add_indicator else [])


def _flags(step: Any, lanes: list[Lane]) -> list[Lane]:
    chain = (*_blank(step), ("flag", 0.0))
    # Whatever the level, the flag is the same.
    flags = [Lane(lanes[j].column, (*lanes[j].chain, *chain)) for j in step.features_]
    return [replace(one, is_changed=True, is_encoded=True, keeps_missing=False) for one in flags]


def _blank(step: Any) -> list[Op]:
    placeholder = _number(step.missing_values)
    return [] if np.isnan(placeholder) else [("blank", placeholder)]


def _number(value: Any) -> float:
    return float(value) if isinstance(value, Real) else np.nan


def _is_single(block: Any) -> bool:
    return bool((block if sparse.issparse(block) else np.asarray(block)).dtype == np.float32)
