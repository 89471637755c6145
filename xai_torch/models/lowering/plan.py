"""Lowers an estimator in two stages: what it knows of the columns shapes the schema, and the schema its tensors."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from torch import Tensor

from xai_torch.data.schema import Schema, with_unseen
from xai_torch.errors import listing
from xai_torch.models import boosters
from xai_torch.models.arithmetic import SINGLE
from xai_torch.models.box import Core
from xai_torch.models.host import Host, members_of, parts_of
from xai_torch.models.lowering import booster_trees, comparison, sklearn_layers, sklearn_trees
from xai_torch.models.lowering.first_layer import dense_model
from xai_torch.models.lowering.heads import Forest, Head, NoTensorForm
from xai_torch.models.lowering.levels import Inputs, tabulate, with_stranger
from xai_torch.models.lowering.steps import Lane, Tracer
from xai_torch.models.lowering.thresholds import tree_ensemble
from xai_torch.models.outputs import Outputs


class Unfaithful(NoTensorForm):
    """The model is of a kind that is lowered, but this one could not be. That is worth a warning."""


@dataclass(frozen=True)
class Lowered:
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
                self._steps, self._lanes, self._head = self._read(
                    estimator, [Lane(j) for j in columns], sample
                )
        except NoTensorForm as failure:
            self._failure = failure
        except Exception as error:
            # Other people's code runs here, and the original can always be called instead.
            self._failure = Unfaithful(f"it cannot be read ({_cause(error)})")

    @property
    def may_lower(self) -> bool:
        return self._failure is None

    def lower(self, host: Host, rows: Tensor) -> Lowered:
        """Raises `NoTensorForm` unless the copy matches the host on probes made from `rows` of the data."""
        if self._failure is not None:
            raise self._failure
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._lower(host, rows)
        except NoTensorForm:
            raise
        except Exception as error:
            raise Unfaithful(f"its tensor copy could not be checked ({_cause(error)})") from error

    def _read(
        self, estimator: Any, lanes: list[Lane], sample: Any
    ) -> tuple[list[Any], list[Lane], Head]:
        steps, last = parts_of(estimator)
        lanes, sample = self._tracer.follow(steps, lanes, sample)
        for member in _members(last):
            # They run on the host, but their encoders still know the levels.
            with contextlib.suppress(NoTensorForm):
                self._read(member, lanes, sample)
        own_steps = _own_steps(last, sample)
        lanes, _ = self._tracer.follow(own_steps, lanes, sample)
        head = _head(last, sparse.issparse(sample))
        lanes = self._tracer.encode(lanes, head.categories)
        if self._tracer.obstacles:
            raise NoTensorForm(
                f"these steps have no tensor form: {listing(dict.fromkeys(self._tracer.obstacles))}"
            )
        if not head.takes_gaps:
            self._tracer.refuse_gaps(lanes)
        return [*steps, *own_steps], lanes, head

    def _lower(self, host: Host, rows: Tensor) -> Lowered:
        head = self._head
        inputs, schema, refuses_missing = self._inputs(host, rows)
        core: Core
        if isinstance(head.body, Forest):
            core = tree_ensemble(head.body, inputs, head.link)
        else:
            core = dense_model(head.body, inputs, head.link)
        core.refuses_missing = refuses_missing
        outputs = Outputs(head.kind, core(rows).shape[1], host.outputs.classes, border=head.border)
        probes = comparison.probe_rows(core, schema, rows)
        is_float32 = not isinstance(head.body, Forest) and (
            any(SINGLE in chain for chain in inputs.chains)
            or any(feature.float32 for feature in schema.features)
        )
        if cause := comparison.difference(core, outputs, host.over(schema), probes, is_float32):
            raise Unfaithful(cause)
        is_open = [j for j, feature in enumerate(schema.features) if feature.unseen]
        return Lowered(with_unseen(schema, is_open), core, outputs, len(probes), head.notes)

    def _inputs(self, host: Host, rows: Tensor) -> tuple[Inputs, Schema, tuple[int, ...]]:
        """Also a schema with a stranger in each category that takes one, and the features that take no gap."""
        schema, lanes = host.core.schema, self._lanes
        if any(feature.levels == () for feature in schema.features):
            raise NoTensorForm("one of its categories has no levels")
        counts = np.array([len(feature.levels or ()) for feature in schema.features])
        feature_of = np.array(schema.one_hot.feature_of if schema.one_hot else range(len(counts)))
        source = feature_of[[lane.column for lane in lanes]]
        # Only behind an encoder does one stranger stand for all.
        unencoded = set(source[[not lane.is_encoded for lane in lanes]].tolist())
        trial = with_stranger(
            schema, {j for j, f in enumerate(schema.features) if f.unseen is not None} - unencoded
        )
        refusing = {int(feature_of[column]) for column in self._tracer.refuses_missing}

        def transform(encoded: Tensor) -> Any:
            table = host.over(trial).core.table(encoded)
            for step in self._steps:
                table = step.transform(table)
            return table

        outputs, takes_unseen, takes_gaps = tabulate(
            transform, trial, rows[:1], set(range(len(counts))) - refusing
        )
        refusing |= set(np.flatnonzero(counts).tolist()) - set(takes_gaps)
        if not self._head.takes_gaps:
            is_nan = np.isnan(outputs[-2:].toarray()) & (counts[source] > 0)
            takes_unseen = [j for j in takes_unseen if j not in source[is_nan[0]]]
            refusing |= set(source[is_nan[1]].tolist())
        read = np.array([j for j, _ in self._head.inputs])
        chains = [
            own if counts[source[j]] else (*lanes[j].chain, *own) for j, own in self._head.inputs
        ]
        return (
            Inputs(source[read], chains, counts, outputs, read),
            with_stranger(schema, takes_unseen),
            (*sorted(refusing),),
        )


def _head(estimator: Any, is_sparse: bool) -> Head:
    if isinstance(estimator, sklearn_trees.FAMILY):
        return sklearn_trees.read(estimator)
    if isinstance(estimator, sklearn_layers.FAMILY):
        return sklearn_layers.read(estimator)
    if library := boosters.library_of(estimator):
        is_xgboost = library == "xgboost"
        return (
            booster_trees.read_xgboost(estimator, is_sparse)
            if is_xgboost
            else booster_trees.read_lightgbm(estimator)
        )
    raise NoTensorForm(f"{type(estimator).__name__} has no tensor form")


def _own_steps(estimator: Any, sample: Any) -> list[Any]:
    """The encoder that a booster has built in."""
    if boosters.library_of(estimator):
        codes = boosters.CategoryCodes.of(estimator, sample)
        return [codes] if codes.vocabularies else []
    has_encoder = (
        isinstance(estimator, sklearn_trees.HISTOGRAM) and estimator._preprocessor is not None
    )
    return [estimator._preprocessor] if has_encoder else []


def _members(estimator: Any) -> Iterator[Any]:
    """The members of a meta-estimator that may hold encoders."""
    for member in members_of(estimator):
        if isinstance(
            member, (Pipeline, FrozenEstimator, *sklearn_trees.HISTOGRAM)
        ) or boosters.library_of(member):
            yield member


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
