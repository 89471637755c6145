"""Converts an estimator, and compares it with the original on rows that tell them apart.

What it knows of the columns shapes the schema, and then the schema shapes its tensors.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from torch import Tensor

from xai_torch.data.conversion import as_table
from xai_torch.data.infinities import INFINITY, infinity_apart
from xai_torch.data.schema import Schema, with_unseen
from xai_torch.errors import listing
from xai_torch.models import boosters
from xai_torch.models.arithmetic import SINGLE
from xai_torch.models.blends import ensembles_in
from xai_torch.models.box import Core, call_core
from xai_torch.models.host import Host, members_of, parts_of, threshold_classifier
from xai_torch.models.lowering import layers, tree_readers, wrappers
from xai_torch.models.lowering.catboost_reader import (
    CatBoostTrees,
    read_catboost,
    with_known_levels,
)
from xai_torch.models.lowering.heads import (
    Forest,
    Head,
    Inputs,
    Layers,
    NoTensorForm,
    tabulate,
    with_unseen_level,
)
from xai_torch.models.lowering.layers import dense_model
from xai_torch.models.lowering.steps import Lane, Tracer
from xai_torch.models.lowering.thresholds import tree_ensemble
from xai_torch.models.outputs import Outputs
from xai_torch.models.trees import TreeEnsemble

_MOST_LEVELS = 512
# Steps may make thousands of columns of one, so only a bare model gets all probes at once.
_BLOCK, _BLOCK_WITHOUT_STEPS = 1024, 8192
_CLOSEST_ROWS = 128
# Shares of the largest output. Naive Bayes cancels huge terms, and XGBoost sums in float32.
_TREE_TOLERANCE, _LAYER_TOLERANCE, _FLOAT32_TOLERANCE = 1e-11, 1e-6, 5e-5
_FLOAT32_ROUNDING = 1e-6
_OWN_RULE = "it picks classes by a rule of its own"


class Unfaithful(NoTensorForm):
    """A model of a kind that is converted could not be. That is worth a warning."""


@dataclass(frozen=True)
class Converted:
    schema: Schema
    core: Core
    outputs: Outputs
    probes: int
    notes: tuple[str, ...]
    tolerance: float


@dataclass(frozen=True, eq=False)
class _Model:
    """An estimator that scores, with all the steps before it."""

    estimator: Any
    steps: list[Any]
    lanes: list[Lane]
    head: Head


@dataclass(frozen=True)
class _Wrapper:
    estimator: Any
    members: "list[_Model | _Wrapper]"


_Part = _Model | _Wrapper


class Plan:
    """An estimator's steps and head. `known` is filled as far as they could be followed.

    Args:
        sample: A few rows as the estimator takes them.
        columns: For each column of `sample`, its position in the table, or -1.
        absent_is_missing: Whether the entries that a sparse table leaves out are encoded as
            missing values.

    Attributes:
        hashes: For each column that CatBoost reads as a category, those of some levels it knows.
    """

    def __init__(
        self, estimator: Any, sample: Any, columns: Sequence[int], absent_is_missing: bool = False
    ) -> None:
        self._tracer, self._absent_is_missing = Tracer(), absent_is_missing
        self.known, self.arrivals = self._tracer.known, self._tracer.arrivals
        self._is_integer_array = isinstance(sample, np.ndarray) and sample.dtype.kind in "iu"
        self.hashes: dict[int, set[int]] = {}
        self._failure: NoTensorForm | None = None
        try:
            with warnings.catch_warnings(action="ignore"):
                lanes = [Lane(j) for j in columns]
                self._whole = self._read(estimator, lanes, sample)
        except NoTensorForm as failure:
            self._failure = failure
        except Exception as error:
            # Other people's code runs here, and the original can always be called instead.
            self._failure = Unfaithful(f"it cannot be read ({_cause(error)})")

    @property
    def may_lower(self) -> bool:
        return self._failure is None

    @property
    def tested_columns(self) -> list[int]:
        """Those of the last estimator's columns that its trees test; none for any other model."""
        head = self._whole.head if self.may_lower and isinstance(self._whole, _Model) else None
        if head is None or not isinstance(head.body, Forest):
            return []
        is_split = head.body.children[:, 0] != head.body.children[:, 1]
        return sorted({head.inputs[i][0] for i in head.body.input[is_split].tolist()})

    def lower(self, host: Host, rows: Tensor) -> Converted:
        """Raises `NoTensorForm` unless the result matches the host on probes from `rows`."""
        if self._failure is not None:
            raise self._failure
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._lower(host, rows)
        except NoTensorForm:
            raise
        except Exception as error:
            raise Unfaithful(f"its conversion could not be checked ({_cause(error)})") from error

    def _read(
        self, estimator: Any, lanes: list[Lane], sample: Any, before: Sequence[Any] = ()
    ) -> _Part:
        steps, last = parts_of(estimator)
        lanes, sample = self._tracer.follow(steps, lanes, sample)
        steps, is_wrapper = [*before, *steps], wrappers.is_wrapper(last)
        parts, failures = [], []
        # Also where they run on the host, their encoders know the levels.
        for member in members_of(last) if is_wrapper else _members(last):
            try:
                parts.append(self._read(member, lanes, sample, steps))
            except NoTensorForm as failure:
                failures.append(failure)
        if is_wrapper and failures:
            raise failures[0]
        if is_wrapper:
            return _Wrapper(last, parts)
        unchanged = {j: lane.column for j, lane in enumerate(lanes) if not lane.is_changed}
        built_in_steps, hashed = _built_in_steps(last, sample), {}
        for step in built_in_steps:
            lanes = self._tracer.through_last(step, lanes, sample)
            if isinstance(step, boosters.CategoryHashes):
                for j in unchanged.keys() & step.vocabularies.keys():
                    hashed[j] = self.hashes.setdefault(unchanged[j], set())
        # Then a 0 is a stored one, which XGBoost takes as it is.
        is_blank_already = self._absent_is_missing and boosters.library_of(last) == "xgboost"
        head = _head(last, sparse.issparse(sample) and not is_blank_already, list(unchanged))
        if isinstance(head.body, CatBoostTrees):
            for j, hashes in hashed.items():
                hashes.update(head.body.listed_hashes(j))
        lanes = self._tracer.encode(lanes, head.categories)
        if self._tracer.obstacles:
            obstacles = listing(dict.fromkeys(self._tracer.obstacles))
            raise NoTensorForm(f"these steps have no tensor form: {obstacles}")
        if not head.takes_missing:
            self._tracer.refuse_missing(lanes)
        return _Model(last, [*steps, *built_in_steps], lanes, head)

    def _lower(self, host: Host, rows: Tensor) -> Converted:
        models = list(_models_in(self._whole))
        all_inputs, all_open, all_refusing = zip(
            *(self._inputs(model, host, rows) for model in models), strict=True
        )
        inputs = dict(zip(models, all_inputs, strict=True))
        is_open = sorted(set.intersection(*all_open))
        hashed = [
            (model.head.body, inputs[model])
            for model in models
            if isinstance(model.head.body, CatBoostTrees)
        ]
        schema = with_known_levels(with_unseen(host.core.schema, is_open), hashed)
        core, kind, steepness = _converted(self._whole, inputs, schema, rows)
        core.refuses_missing = tuple(sorted(set.union(*all_refusing)))

        head, is_plain = models[0].head, isinstance(self._whole, _Model)
        outputs = host.outputs.converted(kind, core(rows).shape[1], head.border * is_plain)
        if is_plain and outputs.cutoff is None:
            outputs = outputs.with_own_cutoff(head.cutoff, 1)
        if outputs.cutoff is None and threshold_classifier(host.core.estimator) is not None:
            raise NoTensorForm("its threshold is no probability between 0 and 1")

        trial = with_unseen_level(schema, is_open)
        # CatBoost finds no category in an array that a fraction has turned into floats.
        probes = probe_rows(core, trial, rows, self._is_integer_array and bool(self.hashes))
        tolerance = max(_tolerance(model, inputs[model], schema) for model in models)
        if not is_plain:
            is_float32 = tolerance >= _FLOAT32_TOLERANCE
            tolerance = max(tolerance, _LAYER_TOLERANCE, is_float32 * _FLOAT32_ROUNDING * steepness)
        cause = difference(core, outputs, host.over(trial), probes, tolerance)
        if cause:
            raise Unfaithful(cause)
        notes = tuple(dict.fromkeys(note for model in models for note in model.head.notes))
        return Converted(schema, core, outputs, len(probes), notes, tolerance)

    def _inputs(self, model: _Model, host: Host, rows: Tensor) -> tuple[Inputs, set[int], set[int]]:
        """Also the features that may have an unseen level, and those that may not be missing."""
        schema, lanes, head = host.core.schema, model.lanes, model.head
        if any(feature.levels == () for feature in schema.features):
            raise NoTensorForm("one of its categories has no levels")
        counts = np.array([len(feature.levels or ()) for feature in schema.features])
        feature_of = np.array(schema.one_hot.feature_of if schema.one_hot else range(len(counts)))
        source = feature_of[[lane.column for lane in lanes]]
        # Only behind an encoder does one unseen level stand for all.
        unencoded = set(source[[not lane.is_encoded for lane in lanes]].tolist())
        is_open = {j for j, feature in enumerate(schema.features) if feature.unseen is not None}
        trial = with_unseen_level(schema, is_open - unencoded)
        refusing = {int(feature_of[column]) for column in self._tracer.refuses_missing}

        def transform(encoded: Tensor) -> Any:
            table = host.over(trial).core.table(encoded)
            for step in model.steps:
                table = step.transform(table)
            return table

        outputs, takes_unseen, takes_missing = tabulate(
            transform, trial, rows[:1], set(range(len(counts))) - refusing
        )
        refusing |= set(np.flatnonzero(counts).tolist()) - set(takes_missing)
        if not head.takes_missing:
            is_nan = np.isnan(outputs[-2:].toarray()) & (counts[source] > 0)
            takes_unseen = [j for j in takes_unseen if j not in source[is_nan[0]]]
            refusing |= set(source[is_nan[1]].tolist())
        read = np.array([j for j, _ in head.inputs])
        chains = [
            chain if counts[source[j]] else (*lanes[j].chain, *chain) for j, chain in head.inputs
        ]
        inputs = Inputs(source[read], chains, counts, outputs, read)
        return inputs, set(takes_unseen), refusing


def _models_in(part: _Part) -> Iterator[_Model]:
    if isinstance(part, _Model):
        yield part
    else:
        for member in part.members:
            yield from _models_in(member)


def _converted(
    part: _Part, inputs: Mapping[_Model, Inputs], schema: Schema, rows: Tensor
) -> wrappers.Scores:
    if isinstance(part, _Wrapper):
        members = [_converted(member, inputs, schema, rows) for member in part.members]
        return wrappers.combined(part.estimator, members, rows)
    head, slots = part.head, inputs[part].over(schema)
    if isinstance(head.body, Layers):
        return wrappers.Scores(dense_model(head.body, slots, head.link), head.kind)
    forest = head.body if isinstance(head.body, Forest) else head.body.forest(slots)
    trees = tree_ensemble(forest, slots, head.link)
    if not (rows.abs() > INFINITY).any():
        trees.threshold = infinity_apart(trees.threshold)
    return wrappers.Scores(trees, head.kind)


def _tolerance(model: _Model, inputs: Inputs, schema: Schema) -> float:
    if not isinstance(model.head.body, Layers):
        is_float32 = boosters.library_of(model.estimator) == "xgboost"
        return _FLOAT32_TOLERANCE if is_float32 else _TREE_TOLERANCE
    has_float32 = any(feature.float32 for feature in schema.features)
    is_float32 = has_float32 or any(SINGLE in chain for chain in inputs.chains)
    return _FLOAT32_TOLERANCE if is_float32 else _LAYER_TOLERANCE


def _head(estimator: Any, is_sparse: bool, unchanged: Sequence[int]) -> Head:
    if isinstance(estimator, tree_readers.FAMILY):
        head = tree_readers.read_sklearn(estimator)
        # These trees take a missing value only in a dense table.
        return replace(head, takes_missing=False) if is_sparse else head
    if isinstance(estimator, layers.FAMILY):
        return layers.read(estimator)
    if boosters.library_of(estimator) == "xgboost":
        return tree_readers.read_xgboost(estimator, is_sparse)
    if boosters.library_of(estimator) == "lightgbm":
        return tree_readers.read_lightgbm(estimator, is_sparse)
    if boosters.library_of(estimator) == "catboost":
        return read_catboost(estimator, unchanged)
    raise NoTensorForm(f"{type(estimator).__name__} has no tensor form")


def _built_in_steps(estimator: Any, sample: Any) -> list[Any]:
    """The encoder that a booster has built in."""
    if boosters.library_of(estimator):
        is_hashed = boosters.library_of(estimator) == "catboost"
        encoder = boosters.CategoryHashes if is_hashed else boosters.CategoryCodes
        codes = encoder.of(estimator, sample)
        return [codes] if codes.vocabularies else []
    has_encoder = (
        isinstance(estimator, tree_readers.HISTOGRAM) and estimator._preprocessor is not None
    )
    return [estimator._preprocessor] if has_encoder else []


def _members(estimator: Any) -> Iterator[Any]:
    """The members of a meta-estimator that may hold encoders."""
    kinds = (Pipeline, FrozenEstimator, *tree_readers.HISTOGRAM)
    for member in members_of(estimator):
        if isinstance(member, kinds) or boosters.library_of(member):
            yield member


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def probe_rows(core: Core, schema: Schema, rows: Tensor, keeps_integers: bool = False) -> Tensor:
    """`rows`, and copies with mixed columns, each level, missing values, and thresholds."""
    random, data = np.random.default_rng(0), rows.numpy()
    # Beside float32 columns, a fraction or a NaN among integers changes the steps' precision.
    features = schema.features
    has_float32 = any(feature.float32 for feature in features)
    is_integer = np.array([one.whole and not one.float32 for one in features])
    stays_whole = np.array([one.seen_only for one in features]) | (is_integer & has_float32)
    stays_whole |= keeps_integers
    may_miss = ~stays_whole & np.array([one.levels != (False, True) for one in features])
    may_miss[list(core.refuses_missing)] = False

    mixed = random.permuted(np.resize(data, (max(len(data), 64), data.shape[1])), axis=0)
    tried = [data, mixed, np.where(may_miss & (random.random(mixed.shape) < 0.2), np.nan, mixed)]
    counts = np.array([len(feature.all_levels) for feature in schema.features])
    # Counted from the last, so that an unseen level is always among them.
    codes = counts - 1 - np.arange(min(counts.max(), _MOST_LEVELS))[:, None] % counts.clip(1)
    tried.append(np.where(counts > 0, codes, np.resize(data, codes.shape)))
    for trees in ensembles_in(core):
        tried += _near_thresholds(trees, mixed, stays_whole, may_miss, random)
    # The user's dtypes may round a threshold, and both models must see the same number.
    return schema.encode(as_table(schema, torch.from_numpy(np.concatenate(tried))))


def difference(core: Core, outputs: Outputs, host: Host, rows: Tensor, tolerance: float) -> str:
    """Why the converted model may not stand in for the original; empty if it may."""
    steps, last = parts_of(host.core.estimator)
    size = _BLOCK if steps else _BLOCK_WITHOUT_STEPS
    raw, theirs = core(rows), torch.cat([call_core(host.core, block) for block in rows.split(size)])
    is_float32 = theirs.dtype == torch.float32
    tolerance = max(tolerance, _FLOAT32_TOLERANCE if is_float32 else _TREE_TOLERANCE)
    ours, theirs = raw, theirs.double()
    is_alike = (outputs.kind, outputs.width) == (host.outputs.kind, host.outputs.width)
    if outputs.classes is not None and not is_alike:
        ours, theirs = outputs.probabilities(ours), host.outputs.probabilities(theirs)
    if ours.shape != theirs.shape:
        return f"its conversion has {ours.shape[1]} outputs, not {theirs.shape[1]}"
    distance = float((ours - theirs).abs().max())
    if not distance <= tolerance * float(theirs.abs().max()):
        return f"its conversion differs from it by up to {distance:.3g} on probe rows"
    if outputs.classes is None:
        return ""
    if outputs.width == 1 and outputs.kind == "logit" and boosters.has_library_rule(last):
        # One cut in a score that matches. The rows on each side of ours show if it is the same.
        chosen = _around(raw[:, 0], outputs.top_class(raw))
        rows, raw = rows[chosen], raw[chosen]
    decided = torch.cat([host.core.decisions(block) for block in rows.split(size)])
    if core.picks_classes:
        return "" if (core.decisions(rows) == decided).all() else _OWN_RULE
    # Rounding may settle a tie either way.
    slack = 2 * tolerance * max(float(raw.abs().max()), 1.0)
    if outputs.is_multilabel:
        is_given = outputs.probabilities(raw + slack * (2 * decided - 1)) > 0.5
        return "" if (is_given == decided).all() else _OWN_RULE
    nudge = 2 * decided[:, None] - 1
    if outputs.cutoff is not None:
        nudge = nudge * raw.new_tensor(outputs.cutoff_boundary()[0])
    elif outputs.width > 1:
        nudge = torch.nn.functional.one_hot(decided, outputs.width)
    return "" if (outputs.top_class(raw + slack * nudge) == decided).all() else _OWN_RULE


def _around(scores: Tensor, classes: Tensor) -> Tensor:
    """The positions of the closest scores on each side of the border, and of both extremes."""
    order, below = scores.argsort(), int((classes == 0).sum())
    return torch.cat(
        [order[:1], order[max(below - _CLOSEST_ROWS, 0) : below + _CLOSEST_ROWS], order[-1:]]
    )


def _near_thresholds(
    trees: TreeEnsemble,
    rows: NDArray[np.float64],
    stays_whole: NDArray[np.bool_],
    may_miss: NDArray[np.bool_],
    random: np.random.Generator,
) -> Sequence[NDArray[np.float64]]:
    """Copies of rows that sit on or next to a threshold on their path, or miss a value there."""
    everyone, tried = np.arange(len(rows)), []
    for steps in np.unique(np.linspace(0, max(trees.depth - 1, 0), 4).astype(int)):
        chosen = random.integers(len(trees.roots), size=(len(rows), 1))
        roots = trees.roots[torch.from_numpy(chosen)]
        nodes = trees.walk(torch.from_numpy(rows), steps, roots).numpy()[:, 0]
        feature, threshold = trees.feature.numpy()[nodes], trees.threshold.numpy()[nodes]
        is_cut = np.abs(threshold) < 1e30
        threshold = np.where(is_cut, threshold, 0.0)
        on = np.where(stays_whole[feature], np.floor(threshold), threshold)
        past = np.where(stays_whole[feature], on + 1, np.nextafter(on, np.inf))
        for applies, value in ((is_cut, on), (is_cut, past), (may_miss[feature], np.nan * on)):
            changed = rows.copy()
            changed[everyone, feature] = value
            tried.append(changed[applies])
    return tried
