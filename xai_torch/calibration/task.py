"""The calibration rows, their labels, and what is to be predicted from them."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch.calibration.calibrators import ClassCalibrator, ThresholdCalibrator, ValueCalibrator
from xai_torch.calibration.conformal import rows_needed
from xai_torch.calibration.result import CalibratedExplanation
from xai_torch.errors import InputError, listing, require_choice, require_count, require_number
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.outputs import Readout
from xai_torch.models.probes import spread_rows
from xai_torch.models.wrapping import box_for
from xai_torch.rules.language import RulesLike, value_rules_only
from xai_torch.rules.values import ValueRules
from xai_torch.sampling.draws import onto, stream
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.tables.layouts import Table
from xai_torch.wording import number


class Task:
    """What the local and the fast method share."""

    def __init__(
        self,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None,
        threshold: float | None,
        confidence: float,
        output: str | None,
        target: Any,
        scale: str,
        seed: int,
        rules: RulesLike = None,
    ) -> None:
        require_number("confidence", confidence, "(0, 1)")
        require_count("random_state", seed, 0)
        self.box = box = _box_for_task(box_for(model, X_cal, output), X_cal, task, threshold)
        self.threshold, self.confidence, self.seed = threshold, confidence, seed
        self.is_classifier = box.classes is not None
        self.is_plain_regression = not self.is_classifier and threshold is None
        require_choice("scale", scale, ("raw", "probability"))
        # Calibration turns any classifier's scores into probabilities, whatever the scale.
        self.readout = Readout(box.outputs, target, "probability" if self.is_classifier else "raw")
        self.rows = encode(box, X_cal)
        labels = _label_column(y_cal, len(self.rows), box, self.readout.index or 0)
        self.y = onto(_class_indices(labels, box) if self.is_classifier else _numbers(labels), self.rows)
        self.rules = ValueRules(value_rules_only(rules, "CalibratedExplainer"), box.schema)
        possible = self.rules.obeyed(self.rows)
        self.rows, dropped = self.rules.possible_rows(self.rows, "calibration set")
        self.y = self.y[possible]
        self.notes = (*self._notes(), *dropped)

    def calibrator(self, versions: Iterable[Tensor], copies: int) -> nn.Module:
        """Fitted on versions `[copies, rows, outputs]` of the model's outputs on the calibration rows."""
        if self.is_classifier:
            return ClassCalibrator(versions, self.y, copies, self.box.outputs)
        output = self.readout.index or 0
        if self.threshold is None:
            return ValueCalibrator(versions, self.y, copies, output, self.confidence)
        first = stream(self.seed, "halves").permutation(len(self.y)) < len(self.y) // 2
        return ThresholdCalibrator(versions, self.y, copies, output, self.threshold, onto(first, self.y))

    def result(
        self,
        rows: Tensor,
        raw: Tensor,
        decisions: Tensor,
        own: Tensor,
        without: Tensor,
        uncalibrated: Tensor | None,
        method: str,
        notes: tuple[str, ...],
    ) -> CalibratedExplanation:
        """From (low, point, high) for each row, `own [n, 3]`, and `without [n, d, 3]` each feature."""
        targets = self.readout.targets(decisions)
        weights = own[:, 1, None, None] - without.flip(-1)
        threshold = self.threshold
        return CalibratedExplanation(
            schema=self.box.schema,
            rows=rows,
            target=self.box.outputs.labels(targets),
            predicted_class=self.readout.decided(raw, decisions),
            notes=(*notes, *self.notes),
            prediction=own[:, 1],
            prediction_interval=own[:, ::2],
            model_prediction=self.readout.read(raw, targets),
            feature_weights=weights[..., 1],
            feature_intervals=weights[..., ::2],
            uncalibrated_weights=uncalibrated,
            method=method,
            confidence=self.confidence if self.is_plain_regression else None,
            quantity=self.readout.quantity if threshold is None else f"P(y <= {number(threshold, 6)})",
        )

    def _notes(self) -> tuple[str, ...]:
        count, percent = len(self.y), f"{self.confidence * 100:g}%"
        if self.is_plain_regression:
            if count < (needed := rows_needed(self.confidence)):
                message = f"A {percent} interval needs {needed} calibration rows. With {count} it is infinite."
                warnings.warn(message, stacklevel=4)
                return (message,)
            return (
                f"The interval holds the true value for {percent} of new rows, if they are like the {count:,} "
                "calibration rows. That is an average over rows, not a promise for each kind of row.",
            )
        events = self.y if self.threshold is None else self.y <= self.threshold
        if (events == events[0]).all():
            cause = "is of one class" if self.is_classifier else f"lies on one side of threshold={self.threshold}"
            raise InputError(f"All of y_cal {cause}, so nothing can be calibrated. Add rows of another kind.")
        return (
            f"The interval shows how much of the {count:,} calibration rows' evidence stands behind the "
            "probability. It is not a confidence interval for the true probability.",
        )


def _box_for_task(box: BlackBox, data: Table, task: str | None, threshold: float | None) -> BlackBox:
    if threshold is not None:
        require_number("threshold", threshold, "(-inf, inf)")
        if task == "classification":
            raise InputError("`threshold` is for regression, not for task='classification'.")
        task = "regression"
    if task is None:
        if box.outputs.guessed and box.outputs.width == 1:
            raise InputError("The model gives one number a row. Pass task='classification' or task='regression'.")
        return box
    require_choice("task", task, ("classification", "regression"))
    if (task == "classification") == (box.classes is not None):
        return box
    if not box.outputs.guessed:
        raise InputError(f"The task is {task}, but {box.name} gives output={box.output!r}.")
    if task == "regression":
        return box_for(box, data, "value")
    raw = Evaluator(box).outputs(spread_rows(encode(box, data), 10_000))
    return box_for(box, data, "probability" if ((raw >= 0) & (raw <= 1)).all() else "logit")


def _label_column(y: Any, count: int, box: BlackBox, output: int) -> NDArray[Any]:
    labels = np.asarray(y.tolist() if isinstance(y, torch.Tensor) else y)
    if labels.shape == (count, 1):
        labels = labels[:, 0]
    elif labels.shape == (count, box.outputs.width) and box.classes is None:
        labels = labels[:, output]
    if labels.shape != (count,) or not count:
        raise InputError(
            f"X_cal has {count:,} rows, so y_cal needs a label for each. Its shape is {list(labels.shape)}."
        )
    if (gaps := pd.isna(labels)).any():
        raise InputError(f"y_cal is missing in row {int(gaps.argmax())}. Leave out the rows without a label.")
    return labels


def _class_indices(labels: NDArray[Any], box: BlackBox) -> NDArray[np.int64]:
    classes = [] if box.classes is None else box.classes.tolist()
    positions, seen = pd.factorize(labels)
    if unknown := [repr(label) for label in seen.tolist() if label not in classes]:
        raise InputError(
            f"y_cal has {listing(unknown, 5)}, but the model's classes are {listing(map(repr, classes))}. "
            "Name them with `wrap(..., classes=)`."
        )
    return np.array([classes.index(label) for label in seen.tolist()])[positions]


def _numbers(labels: NDArray[Any]) -> NDArray[np.float64]:
    numbers = pd.to_numeric(pd.Series(labels), errors="coerce").to_numpy(np.float64, copy=True)
    if not (finite := np.isfinite(numbers)).all():
        row = int(finite.argmin())
        raise InputError(
            f"A regressor's labels are finite numbers, but y_cal has {labels.tolist()[row]!r} in row {row}."
        )
    return numbers
