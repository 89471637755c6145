"""Any estimator, called on the host."""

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
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from torch import Tensor

from xai_torch.data.conversion import as_table, with_unread
from xai_torch.data.frames import labels_of, with_columns
from xai_torch.data.layouts import Table, join_tensors, tensor_parts
from xai_torch.data.schema import Schema
from xai_torch.errors import ModelError, listing
from xai_torch.models import boosters
from xai_torch.models.box import CallingCore, call_core, calling_model
from xai_torch.models.callables import as_tensor, refuse_gradients
from xai_torch.models.outputs import Outputs
from xai_torch.models.roles import estimator_type
from xai_torch.models.watch import Watch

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
        if self.method == "decision_function" and self._scores_pairs:
            return _one_against_rest(as_tensor(answer), len(self.labels))
        return as_tensor(answer)

    @property
    def _scores_pairs(self) -> bool:
        shape = getattr(parts_of(self.estimator)[1], "decision_function_shape", None)
        return shape == "ovo" and self.labels is not None and len(self.labels) > 2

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


def _one_against_rest(margins: Tensor, count: int) -> Tensor:
    """`[rows, classes]` from an SVC's `[rows, pairs]`, as under `decision_function_shape="ovr"`."""
    pairs = torch.triu_indices(count, count, 1, device=margins.device)
    first, second = torch.nn.functional.one_hot(pairs, count).to(margins.dtype)
    wins = (margins >= 0).to(margins.dtype)
    sums: Tensor = margins @ (first - second)
    # The margins only break ties between the votes.
    votes: Tensor = wins @ first + (1 - wins) @ second
    return votes + sums / (3 * (sums.abs() + 1))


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


def role_of_classes(last: Any) -> str:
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
    role = role_of_classes(last)
    return np.array([-1, 1]) if role == "outliers" else _clusters(last) if role else None
