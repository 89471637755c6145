"""Any scikit-learn estimator as a `BlackBox`: lowered where that is checked to be right, else on the host."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, is_outlier_detector
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from treelite import TreeliteError

from xai_torch.errors import InputError, listing
from xai_torch.models import probes, sklearn_trees
from xai_torch.models.box import BlackBox, Core, call_core
from xai_torch.models.callables import as_tensor, refuse_gradients
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.trees import TreeEnsemble
from xai_torch.tables.conversion import as_table
from xai_torch.tables.layouts import Table, as_frame, is_named, join_tensors, tensor_parts
from xai_torch.tables.schema import Schema


class EstimatorCall(Core):
    """One of an estimator's methods, called on the host. A classifier's `predict` gives one-hot rows."""

    on_host = True

    def __init__(self, estimator: Any, schema: Schema, method: str) -> None:
        super().__init__()
        self.estimator, self.schema, self.method = estimator, schema, method
        self.labels = _labels(estimator)

    def forward(self, rows: Tensor) -> Tensor:
        refuse_gradients(rows, "runs on the host")
        answer = self._call(self.method, rows)
        if self.method == "predict" and self.labels is not None:
            answer = (np.reshape(answer, (-1, 1)) == self.labels).astype(np.float64)
        return as_tensor(answer).to(rows.device)

    def decisions(self, rows: Tensor) -> Tensor | None:
        # A tuned threshold or an SVC need not pick the most probable class.
        if self.labels is None or self.method == "predict":
            return None
        matches = np.reshape(self._call("predict", rows), (-1, 1)) == self.labels
        return torch.from_numpy(matches.argmax(1)).to(rows.device)

    def _call(self, method: str, rows: Tensor) -> Any:
        table = as_table(self.schema, rows)
        if (parts := tensor_parts(table)) is not None:
            table = join_tensors(parts).cpu().numpy()
        with warnings.catch_warnings():
            # `fitted_columns` has matched the columns already.
            warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
            return getattr(self.estimator, method)(table)


def fitted_columns(estimator: Any, data: Table) -> tuple[Table, list[int]]:
    """`data` cut to the columns that the estimator was fitted on, and which of them it takes as categories."""
    if isinstance(estimator, BaseEstimator):
        try:
            check_is_fitted(estimator)
        except NotFittedError as error:
            raise InputError(f"This {type(estimator).__name__} is not fitted. Call its `fit` first.") from error
    names = list(getattr(estimator, "feature_names_in_", ()))
    if names and is_named(data) and list((frame := as_frame(data)).columns) != names:
        if absent := [repr(name) for name in names if name not in frame.columns]:
            raise InputError(f"The model was fitted on columns that the table lacks: {listing(absent)}.")
        data = frame[names]
    elif names and isinstance(data, np.ndarray) and data.shape[1:] == (len(names),):
        data = pd.DataFrame(data, columns=names).infer_objects()
    is_category = getattr(_inner(estimator), "is_categorical_", None)
    return data, [] if is_category is None else np.flatnonzero(is_category).tolist()


def estimator_box(estimator: Any, schema: Schema, rows: Tensor) -> BlackBox:
    """A box on the CPU. `rows` are encoded rows of the data, to probe with."""
    host, outputs, notes = _host_call(estimator, schema, rows)
    _, verified = probes.probe(host, schema, rows)
    name = type(estimator).__name__
    if sklearn_trees.is_tree_model(inner := _inner(estimator)):
        try:
            lowered = sklearn_trees.lower(inner, schema)
        except (NotImplementedError, TreeliteError) as error:
            cause = f"its trees cannot be read ({error})"
        else:
            ours = outputs
            if isinstance(inner, GradientBoostingClassifier):
                # With the exponential loss, its own margins are not yet logits.
                ours = replace(outputs, kind="logit", width=len(lowered.base), tie_goes_up=True)
            checked = probes.with_thresholds(lowered, schema, rows)
            if not (cause := _mismatch(lowered, host, ours, checked)):
                claim = (
                    f"The tensor copy of the trees matches {name} on {len(checked):,} probe rows, "
                    "which include values on and next to its thresholds."
                )
                return BlackBox(schema, lowered, ours, name, rows.device, (verified, claim), notes)
        notes += (f"{name} runs on the host, which is slower, because {cause}.",)
        warnings.warn(notes[-1], stacklevel=4)
    return BlackBox(schema, host, outputs, name, rows.device, (verified,), notes)


def _inner(estimator: Any) -> Any:
    return getattr(estimator, "best_estimator_", estimator)


def _labels(estimator: Any) -> Any:
    """The labels that `predict` picks from, or None where it gives values."""
    if hasattr(estimator, "classes_"):
        if np.ndim(estimator.classes_[0]) or getattr(estimator, "outputs_2d_", False):
            raise InputError("This classifier predicts several labels a row. Wrap a function that scores one.")
        return np.asarray(estimator.classes_)
    if isinstance(estimator, BaseEstimator) and is_outlier_detector(estimator):
        return np.array([-1, 1])
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    centres = getattr(last, "cluster_centers_", getattr(last, "means_", None))
    return None if centres is None else np.arange(len(centres))


def _host_call(estimator: Any, schema: Schema, rows: Tensor) -> tuple[EstimatorCall, Outputs, tuple[str, ...]]:
    """The estimator on its raw scale: logits where they are what its probabilities come from."""
    predict = EstimatorCall(estimator, schema, "predict")
    if predict.labels is None:
        return predict, Outputs("value", call_core(predict, rows).shape[1]), ()
    if len(predict.labels) < 2:
        raise InputError(f"The model knows only the class {predict.labels.tolist()[0]!r}, so it decides nothing.")
    classes = class_array(predict.labels, len(predict.labels))
    as_probabilities = Outputs("probability", len(classes), classes)
    proba = EstimatorCall(estimator, schema, "predict_proba") if hasattr(estimator, "predict_proba") else None
    if hasattr(estimator, "decision_function"):
        margin = EstimatorCall(estimator, schema, "decision_function")
        scores = call_core(margin, rows).double()
        as_logits = Outputs("logit", scores.shape[1], classes)
        if max(scores.shape[1], 2) == len(classes):
            if proba is None:
                note = "The model gives margins, not probabilities. Each P(...) is a logistic function of them."
                return margin, as_logits, (note,)
            if torch.allclose(as_logits.probabilities(scores), call_core(proba, rows).double(), 1e-4, 1e-6):
                return margin, as_logits, ()
    if proba is None:
        return (predict, as_probabilities, ("The model gives labels alone, so each P(...) of its own is 0 or 1.",))
    return proba, as_probabilities, ()


def _mismatch(lowered: TreeEnsemble, host: EstimatorCall, outputs: Outputs, rows: Tensor) -> str:
    """Why the lowered trees may not stand in for the estimator; empty if they may."""
    ours, theirs = lowered(rows), call_core(host, rows).double()
    if outputs.kind == "logit" and host.method == "predict_proba":
        ours = outputs.probabilities(ours)
    if ours.shape != theirs.shape:
        return f"its tensor copy has {ours.shape[1]} outputs, not {theirs.shape[1]}"
    gap = float((ours - theirs).abs().max())
    if not gap <= 1e-11 * float(theirs.abs().max()):
        return f"its tensor copy differs from it by up to {gap:.3g} on probe rows"
    return ""
