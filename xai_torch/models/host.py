"""Any estimator, called on the host on its raw scale."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from sklearn.base import BaseEstimator, is_outlier_detector
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from torch import Tensor

from xai_torch.data.conversion import as_table, with_unread
from xai_torch.data.frames import labels_of, with_columns
from xai_torch.data.layouts import Table, join_tensors, tensor_parts
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models import boosters, probes
from xai_torch.models.box import Core, call_core
from xai_torch.models.callables import as_tensor, refuse_gradients
from xai_torch.models.outputs import Outputs, class_array

# Beyond it, the sigmoid rounds a threshold's digits away.
_LARGEST_LOGIT = 15
_MARGINS = "The model gives margins, not probabilities. Each P(...) is a logistic function of them."
_LABELS_ALONE = "The model gives labels alone, so each P(...) of its own is 0 or 1."
_SEVERAL_LABELS = (
    "This classifier predicts several labels a row. Wrap a function that scores one, or one that "
    "gives [rows, labels] probabilities, with output='multilabel'."
)
_THRESHOLDED = (FixedThresholdClassifier, TunedThresholdClassifierCV)


class EstimatorCall(Core):
    """One of an estimator's methods. A classifier's plain `predict` gives one-hot rows.

    Args:
        columns: All columns that the estimator was fitted on, if the schema leaves out some that it
            never reads.
    """

    on_host = True

    def __init__(
        self,
        estimator: Any,
        schema: Schema,
        columns: Sequence[Any] | None,
        method: str = "predict",
        options: Mapping[str, bool] | None = None,
    ) -> None:
        super().__init__()
        self.estimator, self.schema, self.columns = estimator, schema, columns
        self.method, self.options, self.labels = method, options or {}, _labels(estimator)

    def forward(self, rows: Tensor) -> Tensor:
        refuse_gradients(rows, "runs on the host")
        if self.gives_labels_alone:
            return torch.nn.functional.one_hot(self.decisions(rows), len(self.labels)).double()
        return as_tensor(self._call(self.method, rows, **self.options)).to(rows.device)

    @property
    def gives_labels_alone(self) -> bool:
        return self.labels is not None and self.method == "predict" and not self.options

    @property
    def picks_classes(self) -> bool:
        # A tuned threshold or an SVC need not pick the most probable class.
        return self.labels is not None and not self.gives_labels_alone

    def decisions(self, rows: Tensor) -> Tensor:
        """`[rows]` the indices of the labels that `predict` gives."""
        predicted = np.asarray(self._call("predict", rows)).reshape(len(rows), -1)
        if predicted.shape[1] > 1:
            raise InputError(_SEVERAL_LABELS)
        matches = predicted == self.labels
        is_known = matches.any(1)
        if not is_known.all():
            stray = predicted[~is_known].tolist()[0][0]
            raise ModelError(
                f"The model predicted {stray!r}, which is none of its classes: "
                f"{listing(self.labels)}."
            )
        return torch.from_numpy(matches.argmax(1)).to(rows.device)

    def table(self, rows: Tensor) -> Any:
        """Encoded rows as the estimator takes them."""
        return self._as_taken(as_table(self.schema, rows))

    def direct(self, table: Table) -> Tensor:
        """The outputs on a table of the user's own, with the schema's columns."""
        answer = self._call_on(
            self.method, self._as_taken(with_unread(self.schema.unread, table)), **self.options
        )
        if self.gives_labels_alone:
            answer = np.asarray(answer).reshape(-1, 1) == self.labels
        return as_tensor(answer)

    def _as_taken(self, table: Table) -> Any:
        if (parts := tensor_parts(table)) is not None:
            return tensor_array(parts)
        return table if self.columns is None else as_fitted(table, self.columns)

    def using(
        self, schema: Schema, method: str, options: Mapping[str, bool] | None = None
    ) -> "EstimatorCall":
        core = EstimatorCall(self.estimator, schema, self.columns, method, options)
        core.batch_size = self.batch_size
        return core

    def _call(self, method: str, rows: Tensor, **options: bool) -> Any:
        return self._call_on(method, self.table(rows), **options)

    def _call_on(self, method: str, table: Any, **options: bool) -> Any:
        with warnings.catch_warnings():
            # The columns are matched already.
            warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
            return getattr(self.estimator, method)(table, **options)


@dataclass(frozen=True)
class Host:
    core: EstimatorCall
    outputs: Outputs
    notes: tuple[str, ...] = ()

    def over(self, schema: Schema) -> "Host":
        return replace(self, core=self.core.using(schema, self.core.method, self.core.options))


def host_of(predict: EstimatorCall, rows: Tensor) -> Host:
    """The estimator on its raw scale, with the cutoff of a threshold classifier."""
    host = _on_raw_scale(predict, rows)
    classifier = threshold_classifier(predict.estimator)
    if classifier is None:
        return host
    return replace(host, outputs=_with_own_cutoff(host.outputs, classifier))


def _with_own_cutoff(outputs: Outputs, classifier: Any) -> Outputs:
    """Unchanged if the threshold is no probability, nor the log-odds of one."""
    if isinstance(classifier, FixedThresholdClassifier):
        threshold, positive = classifier.threshold, classifier.pos_label
    else:
        # The positive class is an argument of the scorer, and has no public attribute.
        threshold, positive = classifier.best_threshold_, classifier._curve_scorer._get_pos_label()
    method = classifier.response_method
    if method != "decision_function" and hasattr(classifier, "predict_proba"):
        cutoff = 0.5 if threshold == "auto" else float(threshold)
    elif outputs.kind == "logit" and (threshold == "auto" or threshold <= _LARGEST_LOGIT):
        cutoff = 0.5 if threshold == "auto" else float(expit(threshold))
    else:
        return outputs
    position = 1 if positive is None else classifier.classes_.tolist().index(positive)
    return outputs.with_own_cutoff(cutoff, position)


def _on_raw_scale(predict: EstimatorCall, rows: Tensor) -> Host:
    """Logits, where they are what the estimator's probabilities come from."""
    estimator, schema, labels = predict.estimator, predict.schema, predict.labels
    answers = call_core(predict, rows)
    if labels is None:
        return Host(predict, Outputs("value", answers.shape[1], epsilon=probes.epsilon(answers)))
    if len(labels) < 2:
        raise InputError(
            f"The model knows only the class {labels.tolist()[0]!r}, so it decides nothing."
        )
    as_probabilities = Outputs("probability", len(labels), class_array(labels, len(labels)))
    proba = predict.using(schema, "predict_proba") if hasattr(estimator, "predict_proba") else None
    stated = None if proba is None else call_core(proba, rows)

    margin = None
    last = parts_of(estimator)[1]
    # Only a pipeline hands the options of `predict` on to its booster.
    takes_options = last is estimator or isinstance(estimator, Pipeline)
    if boosters.library_of(last) and takes_options and threshold_classifier(estimator) is None:
        margin = predict.using(schema, "predict", boosters.margin_options(last))
    elif hasattr(estimator, "decision_function"):
        margin = predict.using(schema, "decision_function")
    scores = answers if margin is None else call_core(margin, rows)
    if margin is not None and max(scores.shape[1], 2) == len(labels):
        as_logits = replace(
            as_probabilities, kind="logit", width=scores.shape[1], epsilon=probes.epsilon(scores)
        )
        if stated is None:
            return Host(margin, replace(as_logits, is_margin=True), (_MARGINS,))
        # XGBoost's "probabilities" under binary:logitraw are the margins themselves.
        if torch.equal(stated[:, -1:], scores) and not ((stated == 0) | (stated == 1)).all():
            return Host(margin, as_logits)
        if torch.allclose(as_logits.probabilities(scores.double()), stated.double(), 1e-4, 1e-6):
            return Host(margin, as_logits)
    if proba is None or stated is None:
        return Host(predict, as_probabilities, (_LABELS_ALONE,))
    return Host(proba, replace(as_probabilities, epsilon=probes.epsilon(stated)))


def unwrapped(estimator: Any) -> Any:
    """The model inside a search or a `FrozenEstimator`."""
    if isinstance(estimator, FrozenEstimator):
        return unwrapped(estimator.estimator)
    if hasattr(estimator, "best_estimator_"):
        return unwrapped(estimator.best_estimator_)
    return estimator


def parts_of(estimator: Any) -> tuple[list[Any], Any]:
    """The steps that run at prediction, and the estimator that scores after them."""
    estimator = unwrapped(estimator)
    if type(estimator) in _THRESHOLDED:
        return parts_of(getattr(estimator, "estimator_", estimator.estimator))
    if not isinstance(estimator, Pipeline):
        return [], estimator
    inner, last = parts_of(estimator.steps[-1][1])
    # imbalanced-learn's samplers act only in training.
    steps = [step for _, step in estimator.steps[:-1] if hasattr(step, "transform")]
    return [*map(unwrapped, steps), *inner], last


def threshold_classifier(estimator: Any) -> Any:
    """scikit-learn's threshold classifier, if one makes the estimator's decisions."""
    estimator = unwrapped(estimator)
    if isinstance(estimator, Pipeline):
        return threshold_classifier(estimator.steps[-1][1])
    # A subclass may decide in another way.
    return estimator if type(estimator) in _THRESHOLDED else None


def members_of(estimator: Any) -> list[Any]:
    """The fitted models inside a meta-estimator that are handed its whole table."""
    if hasattr(estimator, "estimators_features_"):
        return []
    members = [part.estimator for part in getattr(estimator, "calibrated_classifiers_", ())]
    names = [name for name in ("estimator_", "regressor_") if hasattr(estimator, name)]
    members += [getattr(estimator, name) for name in names]
    return [*members, *getattr(estimator, "estimators_", ())]


def as_fitted(frame: Any, columns: Sequence[str]) -> Any:
    """A frame with the padding that the estimator's names have, and blank unread columns."""
    labels = labels_of(frame)
    bare = {name.strip(): name for name in columns if name not in labels}
    padded = {
        label: name for label, name in bare.items() if label in labels and label not in columns
    }
    if padded and isinstance(frame, pd.DataFrame):
        frame = frame.rename(columns=padded)
    elif padded:
        frame = nw.from_native(frame).rename(padded).to_native()
    return with_columns(frame, columns)


def tensor_array(parts: Sequence[Tensor]) -> Any:
    array = join_tensors(parts).cpu().numpy()
    return array.astype(np.float32) if all(part.dtype == torch.float32 for part in parts) else array


def _labels(estimator: Any) -> Any:
    """The labels that `predict` picks from, or None where it gives values."""
    if hasattr(estimator, "classes_"):
        if np.ndim(estimator.classes_[0]) or getattr(estimator, "outputs_2d_", False):
            raise InputError(_SEVERAL_LABELS)
        return np.asarray(estimator.classes_)
    if isinstance(estimator, BaseEstimator) and is_outlier_detector(estimator):
        return np.array([-1, 1])
    last = parts_of(estimator)[1]
    centres = getattr(last, "cluster_centers_", getattr(last, "means_", None))
    return None if centres is None else np.arange(len(centres))
