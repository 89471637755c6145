"""Any estimator, called on the host on its raw scale."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit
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
from xai_torch.models.adapters import answering_method
from xai_torch.models.box import CallingCore, call_core, calling_model, one_line_each
from xai_torch.models.callables import as_tensor, refuse_gradients
from xai_torch.models.outputs import Outputs, are_shares, class_array, may_be_probabilities
from xai_torch.models.roles import estimator_type, role_of_values
from xai_torch.models.watch import Watch

# Beyond it, the sigmoid rounds a threshold's digits away.
_LARGEST_LOGIT = 15
_MARGINS = "The model gives margins, not probabilities. Each P(...) is a logistic function of them."
_LABELS_ALONE = "The model gives labels alone, so each P(...) of its own is 0 or 1."
_OUTLIERS = (
    "The model's label -1 is an outlier, and 1 an inlier. Its anomaly score is its "
    "`decision_function`, and no probability."
)
_UNNAMED = (
    "The model does not state its classes, and `data` does not show them all, so some are "
    "numbered. Name them with `classes=`."
)
_LABELLED_ROWS = 20_000
# The share of rows on which a class's score must be the highest where it is predicted.
_LEAST_AGREEMENT = 0.8
_THRESHOLDED = (FixedThresholdClassifier, TunedThresholdClassifierCV)


class EstimatorCall(CallingCore):
    """One of an estimator's methods. A classifier's plain `predict` gives one-hot rows.

    Args:
        columns: All columns that the estimator was fitted on, if the schema leaves out some that it
            never reads.
        predicts: What its `predict` was found to give: a `"class"`, several `"labels"` a row, or
            `"numbers"`. By default a class, if it has classes.
        labels: Its classes as they were found, if it does not state them.
    """

    on_host = True

    def __init__(
        self,
        estimator: Any,
        schema: Schema,
        columns: Sequence[Any] | None,
        method: str = "predict",
        options: Mapping[str, bool] | None = None,
        predicts: str | None = None,
        labels: Any = None,
    ) -> None:
        super().__init__()
        self.estimator, self.schema, self.columns = estimator, schema, columns
        self.method, self.options = method, options or {}
        self.labels = _stated_labels(estimator)
        if self.labels is None and labels is not None:
            self.labels = np.asarray(labels)
        self.predicts = predicts or ("numbers" if self.labels is None else "class")

    def forward(self, rows: Tensor) -> Tensor:
        refuse_gradients(rows, "runs on the host")
        return self.as_numbers(self.answer(self.table(rows))).to(rows.device)

    @property
    def may_round_by_batch(self) -> bool:
        # An ill-conditioned Gaussian process does. The user's own steps may read other rows.
        return all(
            type(part).__module__.startswith(("sklearn.", "xai_torch."))
            and getattr(part, "func", None) is None
            for part in Watch(self.estimator).estimators
        )

    @property
    def gives_labels_alone(self) -> bool:
        return self.predicts != "numbers" and self.method == "predict" and not self.options

    @property
    def picks_classes(self) -> bool:
        # A tuned threshold or an SVC need not pick the most probable class.
        is_class = self.predicts == "class"
        return self.predicts == "labels" or (is_class and not self.gives_labels_alone)

    def decisions(self, rows: Tensor) -> Tensor:
        if self.predicts == "numbers":
            margins = call_core(self, rows)
            return margins.argmax(1) if margins.shape[1] > 1 else (margins[:, 0] > 0).long()
        chosen = self._chosen(self.predictions(rows)).long().to(rows.device)
        return chosen if self.predicts == "labels" else chosen.argmax(1)

    def predictions(self, rows: Tensor) -> NDArray[Any]:
        return self.using(self.schema, "predict").answers(rows)

    def as_numbers(self, answer: Any) -> Tensor:
        """The outputs, from what the method returned."""
        if self.gives_labels_alone:
            return self._chosen(_array(answer)).double()
        if self.predicts == "labels" and isinstance(answer, list):
            # Each output has a table of its own classes. One that never occurred has no column.
            pairs = label_pairs(self.estimator, len(answer))
            classes = getattr(self.estimator, "classes_", [np.arange(2)] * len(answer))
            answer = np.column_stack([answer[j][:, classes[j] == one].sum(1) for j, one in pairs])
        return as_tensor(answer)

    def _chosen(self, predicted: NDArray[Any]) -> Tensor:
        """`[rows, classes or labels]` whether `predict` gave each."""
        if self.predicts == "labels":
            pairs = label_pairs(self.estimator, predicted.shape[1])
            return torch.from_numpy(np.column_stack([predicted[:, j] == one for j, one in pairs]))
        matches = predicted.reshape(-1, 1) == self.labels
        if not matches.any(1).all():
            stray = predicted.ravel()[~matches.any(1)].tolist()[0]
            raise ModelError(
                f"The model predicted {stray!r}, which is none of its classes: "
                f"{listing(self.labels)}."
            )
        return torch.from_numpy(matches)

    def table(self, rows: Tensor) -> Any:
        """Encoded rows as the estimator takes them."""
        return self._as_taken(as_table(self.schema, rows))

    def direct(self, table: Table) -> Tensor:
        """The outputs on a table of the user's own, with the schema's columns."""
        return self.as_numbers(self.answer(self._as_taken(with_unread(self.schema.unread, table))))

    def _as_taken(self, table: Table) -> Any:
        if (parts := tensor_parts(table)) is not None:
            return tensor_array(parts, self.estimator)
        return table if self.columns is None else as_fitted(table, self.columns)

    def using(
        self, schema: Schema, method: str, options: Mapping[str, bool] | None = None
    ) -> "EstimatorCall":
        found = self.predicts, self.labels
        core = EstimatorCall(self.estimator, schema, self.columns, method, options, *found)
        core.batch_size = self.batch_size
        return core

    def answer(self, table: Any) -> Any:
        """What the method returns."""
        with warnings.catch_warnings():
            # The columns are matched already.
            warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
            # LightGBM's margins are read as such.
            warnings.filterwarnings("ignore", "Cannot compute class probabilities")
            return getattr(self.estimator, self.method)(table, **self.options)

    answer_as_given = answer

    def answers(self, rows: Tensor) -> NDArray[Any]:
        """The same on encoded rows, before it is known to be numbers."""
        with calling_model(self, rows):
            blocks = rows.split(self.batch_size or len(rows))
            return np.concatenate([_array(self.answer(self.table(block))) for block in blocks])


@dataclass(frozen=True)
class Host:
    core: EstimatorCall
    outputs: Outputs
    notes: tuple[str, ...] = ()

    def over(self, schema: Schema) -> "Host":
        return replace(self, core=self.core.using(schema, self.core.method, self.core.options))


def host_of(predict: EstimatorCall, rows: Tensor, data: Table = None) -> Host:
    """The estimator on its raw scale, with the cutoff of a threshold classifier.

    Args:
        data: The user's table, in which to look for classes that the estimator does not state.
    """
    host = _as_found(predict, rows, data)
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


def _as_found(predict: EstimatorCall, rows: Tensor, data: Table) -> Host:
    """Read an estimator by what its methods give, since their names do not say."""
    estimator, last = predict.estimator, parts_of(predict.estimator)[1]
    core = predict.using(predict.schema, answering_method(estimator) or "predict")
    answer = core.answers(rows)
    kind = estimator_type(last)
    has_scores = hasattr(estimator, "predict_proba") and not boosters.library_of(last)
    is_classifier = (
        core.labels is not None or kind == "classifier" or (has_scores and kind != "regressor")
    )
    if not (is_classifier or answer.dtype.kind in "OUb"):
        return _of_numbers(core, last, one_line_each(as_tensor(answer), len(rows)))
    has_fractions = answer.dtype.kind == "f" and bool((answer % 1 != 0).any())
    classes = [] if core.labels is None else core.labels.tolist()
    notes: tuple[str, ...] = ()
    if core.method != "predict" or (has_fractions and not set(answer.flat) <= set(classes)):
        # Such as LightGBM's margins under a custom loss.
        core.predicts = "numbers"
        core.labels = np.arange(max(answer[0].size, 2)) if core.labels is None else core.labels
    elif answer[0].size > 1:
        core.predicts = "labels"
    elif core.labels is None:
        many = rows if data is None else core.schema.encode(data).cpu()
        notes = _find_classes(core, probes.spread_rows(many, _LABELLED_ROWS))
        answer = core.answers(rows) if notes else answer
    host = _on_raw_scale(core, rows, answer)
    outputs = replace(host.outputs, role="labels" if core.predicts == "labels" else _role(last))
    if outputs.role == "outliers" and outputs.is_margin:
        return Host(host.core, outputs, (_OUTLIERS,))
    return Host(host.core, outputs, (*notes, *host.notes))


def _of_numbers(core: EstimatorCall, last: Any, raw: Tensor) -> Host:
    """An estimator without classes. Unless it says what it is, its numbers may."""
    role = "density" if core.method == "score_samples" else role_of_values(last)
    outputs = Outputs("value", raw.shape[1], epsilon=probes.epsilon(raw), role=role)
    if role or estimator_type(last) or boosters.library_of(last):
        return Host(core, outputs)
    if raw.shape[1] > 1 and are_shares(raw):
        outputs = replace(outputs, kind="probability", classes=np.arange(raw.shape[1]))
    return Host(core, replace(outputs, guessed=may_be_probabilities(raw)))


def _find_classes(core: EstimatorCall, rows: Tensor) -> tuple[str, ...]:
    """Give the core the labels that `predict` has for the columns of `predict_proba`.

    Returns:
        A note, if they could not be found.
    """
    predicted = core.answers(rows).ravel()
    core.predicts, core.labels = "class", np.unique(predicted)
    if not hasattr(core.estimator, "predict_proba"):
        return ()
    proba = core.using(core.schema, "predict_proba")
    scores = call_core(proba, rows)
    top, positions = _top(scores), np.arange(max(scores.shape[1], 2))
    heads = getattr(proba.answer(proba.table(rows[:2][: core.batch_size])), "columns", ())
    commonest = pd.Series(predicted).groupby(top).agg(lambda group: group.mode()[0])
    for labels in map(np.array, (list(heads), positions, commonest.tolist())):
        is_whole = len(labels) == len(set(labels)) == len(positions)
        if is_whole and set(predicted) <= set(labels) and _mostly(labels[top] == predicted):
            core.labels = labels
            return ()
    if len(core.labels) > 1 and not are_shares(scores):
        # They are no scores of classes, but such as the distances to clusters.
        return ()
    names = [commonest.get(j, f"class {j}") for j in positions]
    is_named = predicted.dtype.kind == "U" and len(set(names)) == len(names)
    core.method, core.predicts = "predict_proba", "numbers"
    core.labels = np.array(names) if is_named else positions
    return (_UNNAMED,)


def _on_raw_scale(predict: EstimatorCall, rows: Tensor, answer: NDArray[Any]) -> Host:
    """A classifier's logits, where they are what its probabilities come from.

    Args:
        answer: That of `predict` on the rows.
    """
    classes, is_multilabel = predict.labels, predict.predicts == "labels"
    if is_multilabel:
        pairs = label_pairs(predict.estimator, answer.shape[1])
        is_flags = len(pairs) == answer.shape[1]
        classes = [j if is_flags else f"output {j} = {label}" for j, label in pairs]
    elif len(classes) < 2:
        raise InputError(
            f"The model knows only the class {classes.tolist()[0]!r}, so it decides nothing."
        )

    def outputs(kind: str, raw: Tensor) -> Outputs:
        if is_multilabel:
            kind = "multilabel_logit" if kind == "logit" else "multilabel"
        named = class_array(classes, len(classes))
        return Outputs(kind, raw.shape[1], named, epsilon=probes.epsilon(raw))

    def has_each_class(raw: Tensor) -> bool:
        return raw.shape[1] == len(classes) or (raw.shape[1], len(classes)) == (1, 2)

    answers = one_line_each(predict.as_numbers(answer), len(rows))
    proba, stated = _tried(predict.using(predict.schema, "predict_proba"), rows) or (
        predict,
        answers,
    )
    margin, scores = _tried(_margin_call(predict), rows) or (proba, stated)
    as_logits = outputs("logit", scores)
    # A booster's "probabilities" may be its margins: under binary:logitraw, or a custom loss.
    is_raw = bool(margin.options) and stated[:, -1:].equal(scores) and bool((scores % 1).any())
    if is_raw and stated.shape[1] == 2:
        return Host(margin, as_logits)

    def fits_decisions(raw: Tensor) -> bool:
        return predict.predicts == "class" and _mostly(_top(raw) == _top(answers))

    # Scores of each class against the rest need not add up to 1.
    is_of_classes = is_multilabel or stated.shape[1] == 1 or are_shares(stated)
    is_of_classes = has_each_class(stated) and (is_of_classes or fits_decisions(stated))
    if is_of_classes and may_be_probabilities(stated) and not (is_raw or proba.gives_labels_alone):
        if margin is not proba and has_each_class(scores):
            implied = as_logits.probabilities(scores.double())[:, -stated.shape[1] :]
            if torch.allclose(implied, stated.double(), 1e-4, 1e-6):
                return Host(margin, as_logits)
        return Host(proba, outputs("probability", stated))
    if has_each_class(scores) and not margin.gives_labels_alone:
        # An SVC may score pairs of classes, of which three classes have three.
        is_one_of_many = predict.predicts == "class" and scores.shape[1] > 1
        if not is_one_of_many or fits_decisions(scores):
            return Host(margin, replace(as_logits, is_margin=True), (_MARGINS,))
    if not predict.gives_labels_alone:
        raise ModelError(
            f"The model has {len(classes)} classes, but gives neither one of them nor a score for "
            f"each: its `{predict.method}` has {answers.shape[1]} numbers a row. Wrap a function "
            "that gives the scores, with `output=` and `classes=`."
        )
    return Host(predict, outputs("probability", answers), (_LABELS_ALONE,))


def _tried(core: EstimatorCall, rows: Tensor) -> tuple[EstimatorCall, Tensor] | None:
    """With its outputs, unless the estimator lacks that method, or it fails where another works."""
    try:
        return core, call_core(core, rows)
    except ModelError:
        return None


def _margin_call(predict: EstimatorCall) -> EstimatorCall:
    estimator, schema = predict.estimator, predict.schema
    last = parts_of(estimator)[1]
    # Only a pipeline hands the options of `predict` on to its booster.
    takes_options = last is estimator or isinstance(estimator, Pipeline)
    if boosters.library_of(last) and takes_options and threshold_classifier(estimator) is None:
        return predict.using(schema, "predict", boosters.margin_options(last))
    return predict.using(schema, "decision_function")


def _top(scores: Tensor) -> NDArray[np.int64]:
    """The position of the class that scores `[n, k]` favour. One score is the second class's."""
    if scores.shape[1] > 1:
        return scores.argmax(1).numpy()
    return (scores[:, 0] > (0.5 if may_be_probabilities(scores) else 0)).long().numpy()


def _mostly(agrees: NDArray[np.bool_]) -> bool:
    return bool(agrees.mean() >= _LEAST_AGREEMENT)


def _array(answer: Any) -> NDArray[Any]:
    """Labels or numbers, whatever holds them."""
    if isinstance(answer, Tensor | tuple | Mapping):
        return as_tensor(answer).detach().cpu().numpy()
    array = np.atleast_1d(answer.toarray() if sparse.issparse(answer) else np.asarray(answer))
    # Beside text, NumPy would make text of numbers.
    is_plain = array.dtype.kind == "O" and len({isinstance(one, str) for one in array.flat}) == 1
    return np.array(array.tolist()) if is_plain else array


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


def tensor_array(parts: Sequence[Tensor], estimator: Any) -> Any:
    """Images and sequences keep their axes, unless the estimator was fitted on them flattened."""
    first = parts[0].detach().cpu()
    is_flat = getattr(estimator, "n_features_in_", None) == first.shape[1:].numel()
    if len(parts) == 1 and first.ndim > 2 and not (is_flat or boosters.library_of(estimator)):
        return (first.float() if first.dtype == torch.bfloat16 else first).numpy()
    array = join_tensors(parts).cpu().numpy()
    return array.astype(np.float32) if all(part.dtype == torch.float32 for part in parts) else array


def label_pairs(estimator: Any, count: int) -> list[tuple[int, Any]]:
    """Of a classifier with `count` outputs, the output and the class that each label stands for.

    Outputs of 0s and 1s are a label each. Any others have a label for each of their classes.
    """
    classes = [
        np.asarray(one).tolist() for one in getattr(estimator, "classes_", ()) if np.ndim(one)
    ]
    if all(set(one) <= {0, 1} for one in classes):
        return [(j, 1) for j in range(count)]
    return [(j, label) for j, one in enumerate(classes) for label in one]


def _role(last: Any) -> str:
    """That of a pipeline's last estimator, which has classes."""
    kind = estimator_type(last)
    if kind == "outlier_detector" and not hasattr(last, "predict_proba"):
        return "outliers"
    is_clustering = kind in (None, "clusterer", "density_estimator") and _clusters(last) is not None
    return "clusters" if is_clustering and not hasattr(last, "classes_") else ""


def _clusters(last: Any) -> Any:
    centres = getattr(last, "cluster_centers_", getattr(last, "means_", None))
    if centres is not None:
        return np.arange(len(centres))
    labels = getattr(last, "subcluster_labels_", getattr(last, "labels_", None))
    return None if labels is None or hasattr(last, "predict_proba") else np.unique(labels)


def _stated_labels(estimator: Any) -> Any:
    """The classes that `predict` picks one of, where the estimator shows them."""
    classes = getattr(estimator, "classes_", None)
    if classes is not None and len(classes):
        return None if np.ndim(classes[0]) else np.asarray(classes)
    last = parts_of(estimator)[1]
    role = _role(last)
    return np.array([-1, 1]) if role == "outliers" else _clusters(last) if role else None
