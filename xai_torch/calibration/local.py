"""`CalibratedExplainer`: weights and alternatives from setting one feature at a time."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.alternatives import Alternatives
from xai_torch.calibration.changes import Changes
from xai_torch.calibration.fitted import Fitted, Kinds, OfRows
from xai_torch.calibration.reliability import Reliability, Trial, crossed_trials, reliability_of
from xai_torch.calibration.result import CalibratedExplanation, shared_fields, weight_fields
from xai_torch.calibration.shifts import shifts_of
from xai_torch.calibration.task import Task
from xai_torch.core.explainer import Explainer
from xai_torch.data.layouts import Table
from xai_torch.errors import InputError, require_choice
from xai_torch.rules.conditions import describe
from xai_torch.rules.language import RulesLike

_SETTINGS = {
    "local": "the values that it takes in the calibration rows, by frequency",
    "factual": "values on the other side of the condition, or to the other levels by frequency",
}
_UNDER_RULES = (
    "Settings that break a rule do not count, and a feature that the rules leave no setting gets 0."
)
_WHAT_IF = (
    "An alternative is the mean calibrated prediction with that one feature spread over its new range, or at "
    "its new level. It says what the model would answer, not what a change would cause."
)


class CalibratedExplainer(Explainer):
    """Calibrates a model on rows that it was not trained on, and weighs each feature with an interval.

    Args:
        task: `"classification"` or `"regression"`; needed only for a module or function with one output.
        threshold: Explain a regressor's `P(y <= threshold)` instead of its value.
        confidence: The coverage of a regressor's interval.
        method: `"local"` compares a value with typical ones, and `"factual"` with those beyond a cut.
        rules: Rules on values. The model never sees a row that breaks one.
        difficulty: For regression, `"forest"` or a function from a table to positive numbers. Intervals scale with it.
        groups: For regression, a feature's name or a function from a table to labels. Each group is calibrated alone.
    """

    def __init__(
        self,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None = None,
        *,
        threshold: float | None = None,
        confidence: float = 0.9,
        method: str = "local",
        rules: RulesLike = None,
        difficulty: OfRows = None,
        groups: OfRows = None,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        if method == "fast":
            raise InputError("The fast method has a class of its own, FastCalibratedExplainer.")
        require_choice("method", method, list(_SETTINGS))
        self._task = job = Task(
            model,
            X_cal,
            y_cal,
            task,
            threshold,
            confidence,
            output,
            target,
            scale,
            random_state,
            rules,
        )
        super().__init__(job.game, job.tables, job.rows)
        self._progress = progress
        self._kinds = kinds = Kinds(difficulty, groups)
        kinds.require_fit(job)
        self._changes, self._fitted = Changes(job, method), Fitted(job, kinds)
        for caution in self._fitted.cautions:
            warnings.warn(caution, stacklevel=3)

    def explain(self, rows: Table) -> CalibratedExplanation:
        return weighed_rows(self._fitted, self._changes, self._encode(rows), self._progress)

    def alternatives(self, rows: Table) -> Alternatives:
        """For each number a range below the row's and one above, and each other level, with its prediction."""
        fitted, changes, encoded = self._fitted, self._what_ifs, self._encode(rows)
        found = shifts_of(fitted, changes, encoded, True, self._progress)
        triples = found.means[..., :3].masked_fill(~found.is_set[..., None], torch.nan)
        return Alternatives(
            **shared_fields(self._task, encoded, found.raw, found.decisions, found.own),
            notes=(
                _WHAT_IF,
                *["Changes that break a rule do not count."] * bool(self._task.rules),
                *fitted.notes,
            ),
            conditions=[change.text for change in changes.all],
            features=[self._task.box.schema.names[change.feature] for change in changes.all],
            applies=found.is_set,
            alternative_predictions=triples[..., 1],
            alternative_intervals=triples[..., ::2],
        )

    def reliability(self, X: Table | None = None, y: Any = None) -> Reliability:
        """Calibration error or coverage on other labelled rows; without any, on each fifth of the calibration rows."""
        if (X is None) != (y is None):
            raise InputError("`reliability` takes rows together with their labels, or neither.")
        if X is None:
            return reliability_of(self._task, crossed_trials(self._task, self._kinds), True)
        rows, labels, _ = self._task.labelled(X, y, "y", "held-out set")
        if rows.shape == self._task.rows.shape and rows.allclose(
            self._task.rows, 0, 0, equal_nan=True
        ):
            raise InputError(
                "These are the calibration rows. Pass others, or none to have each left out in turn."
            )
        return reliability_of(self._task, [Trial(self._fitted, rows, labels)], False)

    @cached_property
    def _what_ifs(self) -> Changes:
        return Changes(self._task, "alternatives")


def weighed_rows(
    fitted: Fitted, changes: Changes, rows: Tensor, progress: bool | None
) -> CalibratedExplanation:
    """The `"local"` or `"factual"` explanation of encoded rows."""
    task, method = fitted.task, changes.kind
    found = shifts_of(fitted, changes, rows, False, progress)
    notes = [
        "A weight is the calibrated prediction minus its mean with that one feature set to "
        f"{_SETTINGS[method]}. Weights need not add up."
    ]
    if task.rules:
        notes.append(_UNDER_RULES)
    return CalibratedExplanation(
        **shared_fields(task, rows, found.raw, found.decisions, found.own),
        **weight_fields(found.own, found.own[:, None, :3] + found.means[..., :3]),
        notes=(*notes, *fitted.notes),
        uncalibrated_weights=0.0 - found.means[..., 3],
        method=method,
        conditions=_conditions(task, changes, rows) if method == "factual" else None,
    )


def _conditions(task: Task, changes: Changes, rows: Tensor) -> NDArray[Any]:
    cells, applies = rows.cpu().numpy(), changes.apply_to(rows).cpu().numpy()
    texts, is_open = np.empty(cells.shape, object), np.ones(cells.shape, bool)
    for number, change in enumerate(changes.all):
        if change.opposite:
            own = applies[:, number] & ~np.isnan(cells[:, change.feature])
            texts[own, change.feature], is_open[own, change.feature] = change.opposite, False
    for j in np.flatnonzero(is_open.any(0)):
        codes, places = np.unique(cells[is_open[:, j], j], return_inverse=True)
        words = [describe(task.box.schema.features[j], code) for code in codes.tolist()]
        texts[is_open[:, j], j] = np.array(words, object)[places]
    return texts
