"""Converts an estimator, and compares it with the original on rows that tell them apart.

What it knows of the columns shapes the schema, and then the schema shapes its tensors.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from torch import Tensor

from xai_torch.data.conversion import as_table
from xai_torch.data.schema import Schema, with_unseen
from xai_torch.errors import listing
from xai_torch.models import boosters
from xai_torch.models.arithmetic import SINGLE
from xai_torch.models.box import Core, call_core
from xai_torch.models.host import Host, members_of, parts_of, threshold_classifier
from xai_torch.models.lowering import layers, tree_readers
from xai_torch.models.lowering.heads import (
    Forest,
    Head,
    Inputs,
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


class Plan:
    """An estimator's steps and head. `known` is filled as far as they could be followed.

    Args:
        sample: A few rows as the estimator takes them.
        columns: For each column of `sample`, its position in the table, or -1.
    """

    def __init__(self, estimator: Any, sample: Any, columns: Sequence[int]) -> None:
        self._tracer = Tracer()
        self.known, self.arrivals = self._tracer.known, self._tracer.arrivals
        self._failure: NoTensorForm | None = None
        try:
            with warnings.catch_warnings(action="ignore"):
                lanes = [Lane(j) for j in columns]
                self._steps, self._lanes, self._head = self._read(estimator, lanes, sample)
        except NoTensorForm as failure:
            self._failure = failure
        except Exception as error:
            # Other people's code runs here, and the original can always be called instead.
            self._failure = Unfaithful(f"it cannot be read ({_cause(error)})")

    @property
    def may_lower(self) -> bool:
        return self._failure is None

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
        self, estimator: Any, lanes: list[Lane], sample: Any
    ) -> tuple[list[Any], list[Lane], Head]:
        steps, last = parts_of(estimator)
        lanes, sample = self._tracer.follow(steps, lanes, sample)
        for member in _members(last):
            # They run on the host, but their encoders still know the levels.
            with contextlib.suppress(NoTensorForm):
                self._read(member, lanes, sample)
        built_in_steps = _built_in_steps(last, sample)
        lanes, _ = self._tracer.follow(built_in_steps, lanes, sample)
        head = _head(last, sparse.issparse(sample))
        lanes = self._tracer.encode(lanes, head.categories)
        if self._tracer.obstacles:
            obstacles = listing(dict.fromkeys(self._tracer.obstacles))
            raise NoTensorForm(f"these steps have no tensor form: {obstacles}")
        if not head.takes_missing:
            self._tracer.refuse_missing(lanes)
        return [*steps, *built_in_steps], lanes, head

    def _lower(self, host: Host, rows: Tensor) -> Converted:
        head = self._head
        inputs, schema, refuses_missing = self._inputs(host, rows)
        core: Core
        if isinstance(head.body, Forest):
            core = tree_ensemble(head.body, inputs, head.link)
        else:
            core = dense_model(head.body, inputs, head.link)
        core.refuses_missing = refuses_missing
        outputs = host.outputs.converted(head.kind, core(rows).shape[1], head.border)
        if outputs.cutoff is None and threshold_classifier(host.core.estimator) is not None:
            raise NoTensorForm("its threshold is no probability between 0 and 1")
        probes = probe_rows(core, schema, rows)
        is_float32 = not isinstance(head.body, Forest) and (
            any(SINGLE in chain for chain in inputs.chains)
            or any(feature.float32 for feature in schema.features)
        )
        cause = difference(core, outputs, host.over(schema), probes, is_float32)
        if cause:
            raise Unfaithful(cause)
        is_open = [j for j, feature in enumerate(schema.features) if feature.unseen]
        return Converted(with_unseen(schema, is_open), core, outputs, len(probes), head.notes)

    def _inputs(self, host: Host, rows: Tensor) -> tuple[Inputs, Schema, tuple[int, ...]]:
        """Also a schema with an unseen level wherever it may be, and what may not be missing."""
        schema, lanes = host.core.schema, self._lanes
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
            for step in self._steps:
                table = step.transform(table)
            return table

        outputs, takes_unseen, takes_missing = tabulate(
            transform, trial, rows[:1], set(range(len(counts))) - refusing
        )
        refusing |= set(np.flatnonzero(counts).tolist()) - set(takes_missing)
        if not self._head.takes_missing:
            is_nan = np.isnan(outputs[-2:].toarray()) & (counts[source] > 0)
            takes_unseen = [j for j in takes_unseen if j not in source[is_nan[0]]]
            refusing |= set(source[is_nan[1]].tolist())
        read = np.array([j for j, _ in self._head.inputs])
        chains = [
            chain if counts[source[j]] else (*lanes[j].chain, *chain)
            for j, chain in self._head.inputs
        ]
        inputs = Inputs(source[read], chains, counts, outputs, read)
        return inputs, with_unseen_level(schema, takes_unseen), tuple(sorted(refusing))


def _head(estimator: Any, is_sparse: bool) -> Head:
    if isinstance(estimator, tree_readers.FAMILY):
        return tree_readers.read_sklearn(estimator)
    if isinstance(estimator, layers.FAMILY):
        return layers.read(estimator)
    if boosters.library_of(estimator) == "xgboost":
        return tree_readers.read_xgboost(estimator, is_sparse)
    if boosters.library_of(estimator) == "lightgbm":
        return tree_readers.read_lightgbm(estimator)
    raise NoTensorForm(f"{type(estimator).__name__} has no tensor form")


def _built_in_steps(estimator: Any, sample: Any) -> list[Any]:
    """The encoder that a booster has built in."""
    if boosters.library_of(estimator):
        codes = boosters.CategoryCodes.of(estimator, sample)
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


def probe_rows(core: Core, schema: Schema, rows: Tensor) -> Tensor:
    """`rows`, and copies with mixed columns, each level, missing values, and thresholds."""
    random, data = np.random.default_rng(0), rows.numpy()
    # Beside float32 columns, a fraction or a NaN among integers changes the steps' precision.
    features = schema.features
    has_float32 = any(feature.float32 for feature in features)
    is_integer = np.array([one.whole and not one.float32 for one in features])
    stays_whole = np.array([one.seen_only for one in features]) | (is_integer & has_float32)
    may_miss = ~stays_whole & np.array([one.levels != (False, True) for one in features])
    may_miss[list(core.refuses_missing)] = False

    mixed = random.permuted(np.resize(data, (max(len(data), 64), data.shape[1])), axis=0)
    tried = [data, mixed, np.where(may_miss & (random.random(mixed.shape) < 0.2), np.nan, mixed)]
    counts = np.array([len(feature.all_levels) for feature in schema.features])
    # Counted from the last, so that an unseen level is always among them.
    codes = counts - 1 - np.arange(min(counts.max(), _MOST_LEVELS))[:, None] % counts.clip(1)
    tried.append(np.where(counts > 0, codes, np.resize(data, codes.shape)))
    if isinstance(core, TreeEnsemble):
        tried += _near_thresholds(core, mixed, stays_whole, may_miss, random)
    # The user's dtypes may round a threshold, and both models must see the same number.
    return schema.encode(as_table(schema, torch.from_numpy(np.concatenate(tried))))


def difference(core: Core, outputs: Outputs, host: Host, rows: Tensor, is_float32: bool) -> str:
    """Why the converted model may not stand in for the original; empty if it may."""
    steps, last = parts_of(host.core.estimator)
    size = _BLOCK if steps else _BLOCK_WITHOUT_STEPS
    raw, theirs = core(rows), torch.cat([call_core(host.core, block) for block in rows.split(size)])
    tolerance = _TREE_TOLERANCE if isinstance(core, TreeEnsemble) else _LAYER_TOLERANCE
    tolerance = _FLOAT32_TOLERANCE if is_float32 or theirs.dtype == torch.float32 else tolerance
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
