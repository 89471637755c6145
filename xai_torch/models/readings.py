"""What an estimator's methods give, found out by trial, and the raw scale to explain it on."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import Pipeline
from torch import Tensor

from xai_torch.data.layouts import Table
from xai_torch.errors import InputError, ModelError
from xai_torch.models import boosters, probes
from xai_torch.models.adapters import answering_method
from xai_torch.models.box import call_core, one_line_each
from xai_torch.models.callables import as_tensor
from xai_torch.models.host import (
    EstimatorCall,
    Host,
    label_pairs,
    parts_of,
    role_of_classes,
    threshold_classifier,
)
from xai_torch.models.onnx_sessions import OnnxClassifier
from xai_torch.models.outputs import Outputs, are_shares, class_array, may_be_probabilities
from xai_torch.models.roles import estimator_type, role_of_values

# Beyond it, the sigmoid rounds a threshold's digits away.
_LARGEST_LOGIT = 15
_MARGINS = "The model gives margins, not probabilities."
_LABELS_ALONE = (
    "The model gives labels alone, not probabilities. The indicator of a class is 1 where the "
    "model predicts it, and else 0."
)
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
    if isinstance(estimator, OnnxClassifier):
        host = _with_one_margin(host, rows)
    outputs = replace(
        host.outputs, role="labels" if core.predicts == "labels" else role_of_classes(last)
    )
    if outputs.role == "outliers" and outputs.is_margin:
        return Host(host.core, outputs, (_OUTLIERS,))
    return Host(host.core, outputs, (*notes, *host.notes))


def _with_one_margin(host: Host, rows: Tensor) -> Host:
    """ONNX gives the margin of two classes beside its negative, an SVC's in the wrong order."""
    outputs = host.outputs
    if not (outputs.is_margin and outputs.kind == "logit" and outputs.width == 2):
        return host
    first, second = call_core(host.core, rows).T
    if not first.equal(-second):
        return host
    labels = host.core.labels
    core = host.core.using(host.core.schema, "margin", {"is_first": bool(labels[0] > labels[1])})
    core.labels = np.sort(labels)
    return Host(core, replace(outputs, width=1, classes=class_array(core.labels, 2)), host.notes)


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
    orders = [list(heads), positions, commonest.tolist()]
    if scores.shape[1] == 2 and not are_shares(scores):
        # Where the rows show one class alone, ONNX's two margins may still be swapped.
        orders += [list(heads)[::-1], positions[::-1]]
    for labels in map(np.array, orders):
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
        # CatBoost gives -inf to a class that it was told of but never met.
        if margin is not proba and has_each_class(scores) and scores.isfinite().all():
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
    return Host(
        predict, replace(outputs("probability", answers), is_indicator=True), (_LABELS_ALONE,)
    )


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
